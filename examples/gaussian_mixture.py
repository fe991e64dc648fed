"""Fit a mixture of Gaussians with full covariances by its likelihood, written on stacks of matrices and compiled.

The reference is scikit-learn's EM algorithm, from the same start.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.mixture import GaussianMixture

import optim
from minigrad import logsumexp  # SciPy's takes only arrays

CENTERS = np.array([[-3.0, 0.0], [2.0, 2.5], [2.0, -2.0]])
ROOTS = np.array([[[1.0, 0.0], [0.9, 0.6]], [[1.2, 0.0], [-0.5, 0.5]], [[0.5, 0.0], [0.0, 1.0]]])


def data(n):
    rng = np.random.default_rng(0)
    labels = rng.choice(3, n, p=[0.5, 0.3, 0.2])
    return CENTERS[labels] + np.einsum("nij,nj->ni", ROOTS[labels], rng.standard_normal((n, 2)))


def start():
    means = np.array([[-1.0, 0.0], [1.0, 1.0], [1.0, -1.0]])
    return {"logits": np.zeros(3), "means": means, "roots": np.tile(np.eye(2), (3, 1, 1))}


def loss(params, X):
    """The mean of -log p(x). Each covariance is R Rᵀ, so that any R is allowed."""
    covariances = params["roots"] @ np.swapaxes(params["roots"], 1, 2)
    deviations = X.T - params["means"][:, :, None]  # components × dimensions × points
    distances = np.sum(deviations * (np.linalg.inv(covariances) @ deviations), axis=1)
    log_scales = np.linalg.slogdet(2 * np.pi * covariances)[1]
    log_weights = params["logits"] - logsumexp(params["logits"])
    return -np.mean(logsumexp((log_weights - 0.5 * log_scales)[:, None] - 0.5 * distances, axis=0))


def main(out: Path = Path("out"), n: int = 1000):
    X = data(n)
    result = optim.minimize(lambda params: loss(params, X), start(), jit=True)
    weights = np.exp(result.x["logits"]) / np.exp(result.x["logits"]).sum()
    means, roots = result.x["means"], result.x["roots"]
    first = {"weights_init": np.ones(3) / 3, "means_init": start()["means"], "precisions_init": start()["roots"]}
    reference = GaussianMixture(3, tol=1e-14, reg_covar=0, max_iter=1000, init_params="random", **first).fit(X)
    pairs = [(weights, reference.weights_), (means, reference.means_), (roots @ roots.mT, reference.covariances_)]
    difference = max(abs(ours - theirs).max() for ours, theirs in pairs)
    print(f"mean log likelihood: {-result.value:.6f}, {result.status}; scikit-learn: {reference.score(X):.6f}")
    print(f"weights: {weights.round(3)}; largest difference of any parameter: {difference:.1e}")

    angles = np.linspace(0, 2 * np.pi, 100)
    figure, axes = plt.subplots(figsize=(6, 5), layout="constrained")
    axes.plot(*X.T, ".", color="gray", markersize=3)
    for weight, mean, root in zip(weights, means, roots):
        axes.plot(*(mean[:, None] + 2 * root @ [np.cos(angles), np.sin(angles)]), label=f"weight {weight:.2f}")
    axes.set(aspect="equal", title="A Gaussian mixture, at two standard deviations")
    axes.legend()
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "gaussian_mixture.png")
    plt.close(figure)
    return {"status": result.status, "difference": difference}


if __name__ == "__main__":
    main()
