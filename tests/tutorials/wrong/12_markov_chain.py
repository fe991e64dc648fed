"""Typical wrong answers for lesson 12."""

import numpy as np

import minigrad as mg


def stationary_covariance(H, C, lr):
    # The formula for one dimension, which holds for matrices only if H and C commute.
    return lr * np.linalg.solve(2 * H - lr * H @ H, C)


def drift(loss, x_star, data):
    # Takes the covariance of the noise for that of the iterates.
    def each_row(f):
        return mg.vmap(f, in_axes=(None, 0))(x_star, data)

    curvature = mg.grad(mg.grad(loss))
    return -each_row(mg.grad(curvature)).mean() * each_row(mg.grad(loss)).var() / (2 * each_row(curvature).mean())


def richardson_weights(multiples):
    # Fits a straight line, and so cancels only the first order.
    return np.linalg.pinv(np.vander(multiples, 2, increasing=True))[0]
