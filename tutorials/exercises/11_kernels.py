"""Exercises for lesson 11: SGD in a kernel's function space. Grade with `python -m tutorials.check 11`."""

import numpy as np


def averaged_coefficients(kernel, X, y, lr):
    """Make one pass of SGD over the n rows in order, from g₀ = 0, without `KernelRegressor`.

    Return the n numbers c for which the mean of g₀, g₁, …, gₙ is Σᵢ c[i]·K(X[i], ·). `kernel(A, B)` gives the matrix of
    K between the rows of two 2-d arrays. Keep to O(n) memory: ask it for at most n values at a time.
    """
    raise NotImplementedError


def smoothness(eigenvalues, coefficients):
    """Estimate r, the limit up to which Σ coefficients[i]² / eigenvalues[i]^(2r) would be finite if it went on.

    Both arrays follow power laws in the rank 1, 2, …, up to unknown factors and some scatter. The coefficients have
    either sign. Be right to within 0.03.
    """
    raise NotImplementedError


def rate(a, r, p):
    """Averaged SGD makes one pass over n rows with the constant step n^(−p), where 0 ≤ p < 1.

    The kernel has the decay a, and the target has the smoothness r > 0, which may be large. Return the q for which the
    risk is of order n^(−q). When you are done, check that the lesson's step rule has the p with the greatest q.
    """
    raise NotImplementedError
