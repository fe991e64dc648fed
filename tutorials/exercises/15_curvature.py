"""Exercises for lesson 15: curvature. Grade with `python -m tutorials.check 15`."""

import numpy as np

import minigrad as mg


def saddle_free_step(H, g, floor):
    """Return Newton's step, mended so that it always leads downhill.

    H is symmetric, and may be singular or have negative eigenvalues. Along each of its eigenvectors, divide by the size
    of the curvature, or by `floor` if that is larger. The step is what you add to x.
    """
    raise NotImplementedError


def damped_step(residuals, x, damping):
    """Return the step s that minimizes ‖r + Js‖² + damping·‖s‖², where r = residuals(x) and J is its Jacobian at x.

    Take J with minigrad. The damping is positive, and there may be fewer residuals than variables.
    """
    raise NotImplementedError


def inverse_times(pairs, g):
    """Return Bg, where B starts as the identity and gets the lesson's BFGS update for each (s, y) of `pairs` in turn.

    There may be 200,000 variables, so form no matrix. This is the heart of L-BFGS.
    """
    raise NotImplementedError


def newton_schulz(G, rounds):
    """Return the matrix with G's singular vectors, whose singular values have been through `rounds` of s ← (3s − s³)/2.

    First divide G by its Frobenius norm, so that none is above 1. Use only products of matrices. G need not be square,
    and a G of zeros stays as it is.
    """
    raise NotImplementedError


def soap_direction(gradients, eps):
    """Return the matrix against which SOAP steps, with plain means in place of its moving averages.

    `gradients` has shape (count, m, n). Turn each G into PᵀGQ, with the P and Q of the lesson. There, take Adam's ratio
    for each entry, mean/(eps + √(mean square)). Then turn the result back.
    """
    raise NotImplementedError
