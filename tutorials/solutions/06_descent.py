"""Solutions for lesson 6."""

import numpy as np


def logistic_smoothness(X, l2):
    # The Hessian is XᵀDX/n + l2, where D holds p(1 − p) ≤ ¼, with equality in every row at w = 0.
    return np.linalg.norm(X, 2) ** 2 / (4 * len(X)) + l2


def lojasiewicz_constant(A):
    # Along the null space of A neither side changes, so only the other singular values count.
    return np.linalg.svd(A, compute_uv=False)[np.linalg.matrix_rank(A) - 1] ** 2


def gradient_flow(H, b, x0, t):
    # Along an eigenvector of curvature c the gradient decays as exp(−ct). Its integral tends to t as c tends to 0.
    curvatures, basis = np.linalg.eigh(H)
    travel = np.array([-np.expm1(-c * t) / c if c else t for c in curvatures])
    return x0 - basis @ (travel * (basis.T @ (H @ x0 - b)))


def backtrack(f, x, gradient, step):
    value, slope = f(x), gradient @ gradient
    while not f(x - step * gradient) <= value - step / 2 * slope:  # every comparison with NaN is false
        step /= 2
    return step
