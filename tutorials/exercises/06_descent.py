"""Exercises for lesson 6: constants, flows and steps, in plain NumPy. Grade with `python -m tutorials.check 06`."""

import numpy as np


def logistic_smoothness(X, l2):
    """The least L for which f(w) = mean over rows of log(1 + exp(−yᵢ⟨xᵢ, w⟩)) + l2/2·‖w‖² is L-smooth.

    The xᵢ are the rows of X. The labels yᵢ are ±1, and you will find that you do not need them.
    """
    raise NotImplementedError


def lojasiewicz_constant(A):
    """The greatest μ with ‖∇f(x)‖² ≥ 2μ(f(x) − min f) for all x, where f(x) = ½‖Ax − b‖².

    A is not zero, but may be wide or have dependent columns, so that f is not strongly convex. b does not matter.
    """
    raise NotImplementedError


def gradient_flow(H, b, x0, t):
    """The exact position at time t of the gradient flow of f(x) = ½xᵀHx − bᵀx that starts from x0.

    H is symmetric with no negative eigenvalue, but it may be singular, and then f may have no minimum.
    """
    raise NotImplementedError


def backtrack(f, x, gradient, step):
    """Return the first γ of step, step/2, step/4, … at which f falls by at least γ/2·‖gradient‖².

    That is the fall which the descent lemma promises for γ ≤ 1/L. `gradient` is ∇f(x), and the trial point is
    x − γ·gradient. Outside its domain f returns NaN or inf, and such a point is never acceptable.
    """
    raise NotImplementedError
