"""Solutions for lesson 10."""

import numpy as np

import minigrad as mg


def update_mean(mean, x, k):
    total = (k + 1) * (k + 2) * (2 * k + 3) / 6  # 1² + 2² + … + (k + 1)²
    return mean + (k + 1) ** 2 / total * (x - mean)


def exact_bias(spectrum, error, lr, n):
    # A direction without curvature adds no risk. In the others, the errors form a geometric series.
    curved = spectrum > 0
    rate = lr * spectrum[curved]
    left = (1 - (1 - rate) ** (n + 1)) / ((n + 1) * rate)  # near 1 until n reaches 1/rate, and then 1/(n·rate)
    return spectrum[curved] @ (left * error[curved]) ** 2


def sandwich_errors(loss, theta, X, y):
    def each_row(f):
        return mg.vmap(f, in_axes=(None, 0, 0))(theta, X, y)

    n = len(y)
    gradients = each_row(mg.grad(loss))  # their mean is 0 at the minimum
    bread = np.linalg.inv(each_row(mg.hessian(loss)).mean(axis=0))
    filling = gradients.T @ gradients / n
    return np.sqrt(np.diag(bread @ filling @ bread) / n)


def random_scaling(iterates):
    n = len(iterates)
    k = np.arange(1, n + 1)[:, None]
    means = np.cumsum(iterates, axis=0) / k
    V = np.sum(k**2 * (means - means[-1]) ** 2, axis=0) / n**2
    half_width = 6.747 * np.sqrt(V / n)
    return means[-1] - half_width, means[-1] + half_width
