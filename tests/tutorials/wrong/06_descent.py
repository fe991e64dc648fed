"""Typical wrong answers for lesson 6."""

import numpy as np
from scipy.linalg import expm


def logistic_smoothness(X, l2):
    # The Frobenius norm gives a valid L, but not the least.
    return np.linalg.norm(X) ** 2 / (4 * len(X)) + l2


def lojasiewicz_constant(A):
    # The constant of strong convexity, which is 0 for a wide matrix.
    return np.linalg.eigvalsh(A.T @ A)[0]


def gradient_flow(H, b, x0, t):
    # Assumes that there is a minimizer.
    minimizer = np.linalg.pinv(H) @ b
    return minimizer + expm(-t * H) @ (x0 - minimizer)


def backtrack(f, x, gradient, step):
    # NaN is not greater than anything, so it ends the loop.
    while f(x - step * gradient) > f(x) - step / 2 * (gradient @ gradient):
        step /= 2
    return step
