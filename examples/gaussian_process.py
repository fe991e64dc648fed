"""Choose a Gaussian process's hyperparameters by the marginal likelihood, written in NumPy and fitted compiled.

scikit-learn, which has the same gradient worked out by hand, is the reference.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

import optim
from minigrad import linalg  # scipy.linalg takes only arrays; these functions have its arguments


def data(n):
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 10, n))
    return x, np.sin(x) + 0.5 * np.sin(2.3 * x) + 0.2 * rng.standard_normal(n)


def kernel(log_theta, a, b):
    variance, length = np.exp(log_theta[0]), np.exp(log_theta[1])
    return variance * np.exp(-0.5 * (a[:, None] - b) ** 2 / length**2)


def loss(log_theta, x, y):
    """-log p(y), given the logarithms of the signal's variance, the length scale and the noise's variance."""
    factor = np.linalg.cholesky(kernel(log_theta, x, x) + np.exp(log_theta[2]) * np.eye(len(x)))
    z = linalg.solve_triangular(factor, y, lower=True)
    return 0.5 * np.sum(z**2) + np.sum(np.log(np.diag(factor))) + 0.5 * len(x) * np.log(2 * np.pi)


def main(out: Path = Path("out"), n: int = 100):
    x, y = data(n)
    result = optim.minimize(lambda log_theta: loss(log_theta, x, y), np.zeros(3), tol=1e-6, jit=True)
    reference = GaussianProcessRegressor(ConstantKernel() * RBF() + WhiteKernel(), alpha=0).fit(x[:, None], y)
    print("variance, length scale and noise:", np.exp(result.x).round(4), result.status)
    print("scikit-learn:                    ", np.exp(reference.kernel_.theta).round(4))

    grid = np.linspace(-1, 11, 300)
    across = kernel(result.x, x, grid)
    weights = np.linalg.solve(kernel(result.x, x, x) + np.exp(result.x[2]) * np.eye(n), across)
    mean, deviation = y @ weights, np.sqrt(np.exp(result.x[0]) - np.sum(across * weights, 0))
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    axes.fill_between(grid, mean - 2 * deviation, mean + 2 * deviation, alpha=0.25, label="± 2 standard deviations")
    axes.plot(grid, mean, label="posterior mean")
    axes.plot(x, y, "k.", markersize=4, label="data")
    axes.set(xlabel="x", ylabel="y", title="A Gaussian process at its most likely hyperparameters")
    axes.legend()
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "gaussian_process.png")
    plt.close(figure)
    return {"status": result.status, "difference": abs(result.x - reference.kernel_.theta).max()}


if __name__ == "__main__":
    main()
