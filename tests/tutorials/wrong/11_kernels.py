"""Typical wrong answers for lesson 11."""

import numpy as np


def averaged_coefficients(kernel, X, y, lr):
    # Leaves g₀ out of the mean.
    n = len(y)
    a = np.zeros(n)
    for i in range(n):
        a[i] = -lr * (kernel(X[i : i + 1], X)[0] @ a - y[i])
    return a * np.arange(n, 0, -1) / n


def smoothness(eigenvalues, coefficients):
    # Asks only that the terms tend to 0.
    return np.polyfit(np.log(eigenvalues), np.log(np.abs(coefficients)), 1)[0]


def rate(a, r, p):
    # Forgets that the bias of an average saturates.
    return min(2 * r * (1 - p), 1 - (1 - p) / a)
