"""Solutions for lesson 12."""

import numpy as np

import minigrad as mg


def stationary_covariance(H, C, lr):
    # P = (I − γH) P (I − γH) + γ²C. In the basis of H's eigenvectors, that is one equation for each entry of P.
    values, vectors = np.linalg.eigh(H)
    shrink = 1 - lr * values
    rotated = lr**2 * (vectors.T @ C @ vectors) / (1 - np.outer(shrink, shrink))
    return vectors @ rotated @ vectors.T


def drift(loss, x_star, data):
    def each_row(f):
        return mg.vmap(f, in_axes=(None, 0))(x_star, data)

    slope = mg.grad(loss)
    curvature = mg.grad(slope)
    C, H, third = each_row(slope).var(), each_row(curvature).mean(), each_row(mg.grad(curvature)).mean()
    S = C / (2 * H)  # HS + SH = C
    return -third * S / (2 * H)


def richardson_weights(multiples):
    # The weights sum to 1, which keeps θ*, and cancel each power of γ from 1 to m − 1. Close steps need large weights
    # of both signs, which magnify whatever noise the chains do not share.
    powers = np.vander(multiples, increasing=True).T
    return np.linalg.solve(powers, np.eye(len(multiples))[0])
