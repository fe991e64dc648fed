"""Typical wrong answers for lesson 10."""

import numpy as np

import minigrad as mg


def update_mean(mean, x, k):
    # Gives the whole past the weight of its last iterate.
    return (k**2 * mean + (k + 1) ** 2 * x) / (k**2 + (k + 1) ** 2)


def exact_bias(spectrum, error, lr, n):
    # Counts n iterates, where there are n + 1.
    rate = lr * spectrum
    return spectrum @ ((1 - (1 - rate) ** n) / (n * rate) * error) ** 2


def sandwich_errors(loss, theta, X, y):
    # The inverse Hessian alone, which is right only if the loss is the true negative log-likelihood.
    hessian = mg.vmap(mg.hessian(loss), in_axes=(None, 0, 0))(theta, X, y).mean(axis=0)
    return np.sqrt(np.diag(np.linalg.inv(hessian)) / len(y))


def random_scaling(iterates):
    # Uses the iterates in place of their running means.
    n, mean = len(iterates), iterates.mean(axis=0)
    V = np.arange(1, n + 1) ** 2 @ (iterates - mean) ** 2 / n**2
    return mean - 6.747 * np.sqrt(V / n), mean + 6.747 * np.sqrt(V / n)
