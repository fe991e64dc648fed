"""Solutions for lesson 11."""

import numpy as np


def averaged_coefficients(kernel, X, y, lr):
    n = len(y)
    a = np.zeros(n)
    for i in range(n):
        prediction = kernel(X[i : i + 1], X)[0] @ a  # the later bumps are still 0
        a[i] = -lr * (prediction - y[i])
    # The first bump is in n of the n + 1 iterates, and the last in only one.
    return a * np.arange(n, 0, -1) / (n + 1)


def smoothness(eigenvalues, coefficients):
    log_ranks = np.log(np.arange(1, len(eigenvalues) + 1))
    a = -np.polyfit(log_ranks, np.log(eigenvalues), 1)[0]
    k = -np.polyfit(log_ranks, np.log(np.abs(coefficients)), 1)[0]
    # The terms are of order i^(2ar − 2k), and such a series converges while its exponent is below −1.
    return (2 * k - 1) / (2 * a)


def rate(a, r, p):
    # γn is n^(1 − p). The slower of the two terms sets the rate.
    bias = 2 * min(r, 1) * (1 - p)
    variance = 1 - (1 - p) / a
    return min(bias, variance)
