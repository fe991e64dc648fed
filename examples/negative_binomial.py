"""Regress overdispersed counts by a negative binomial likelihood, written with SciPy's gammaln and fitted compiled.

The reference maximizes `scipy.stats.nbinom`'s likelihood with SciPy's optimizer and finite differences.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize
from scipy import special, stats

import minigrad as mg
import optim

TRUTH = np.array([1.5, 0.8, -0.4, 0.2, np.log(3)])  # an intercept, three slopes and log r


def law(theta, X):
    """Counts with mean μ = exp(Xβ) and variance μ + μ² / r."""
    mean, r = np.exp(X @ theta[:-1]), np.exp(theta[-1])
    return stats.nbinom(r, r / (r + mean))


def data(n):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(n), rng.standard_normal((n, 3))])
    return X, law(TRUTH, X).rvs(random_state=rng).astype(float)


def loss(theta, X, y):
    log_mean, log_r = np.dot(X, theta[:-1]), theta[-1]
    r, log_total = np.exp(log_r), np.logaddexp(log_mean, log_r)
    log_choices = special.gammaln(y + r) - special.gammaln(r) - special.gammaln(y + 1)
    return -np.sum(log_choices + r * (log_r - log_total) + y * (log_mean - log_total))


def main(out: Path = Path("out"), n: int = 500):
    X, y = data(n)
    objective = lambda theta: loss(theta, X, y)
    result = optim.minimize(objective, np.zeros(5), tol=1e-6, jit=True)
    errors = np.sqrt(np.diag(np.linalg.inv(mg.hessian(objective)(result.x))))
    reference = scipy.optimize.minimize(lambda theta: -law(theta, X).logpmf(y).mean(), np.zeros(5), jac="3-point")
    print("coefficients and log r:", result.x.round(4), result.status)
    print("standard errors:       ", errors.round(4))
    print("SciPy:                 ", reference.x.round(4))

    order = np.argsort(X @ result.x[:-1])
    fitted = law(result.x, X[order])
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    axes.fill_between(fitted.mean(), *fitted.interval(0.9), alpha=0.25, label="90% of the fitted law")
    axes.plot(fitted.mean(), y[order], "k.", markersize=3, label="data")
    axes.set(xscale="log", xlabel="fitted mean", ylabel="count", title="A negative binomial regression")
    axes.legend()
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "negative_binomial.png")
    plt.close(figure)
    return {"status": result.status, "difference": abs(result.x - reference.x).max()}


if __name__ == "__main__":
    main()
