"""Exercises for lesson 12: SGD as a Markov chain. Grade with `python -m tutorials.check 12`."""

import numpy as np

import minigrad as mg


def stationary_covariance(H, C, lr):
    """The exact covariance of the cloud of SGD on f(x) = xᵀHx/2, when the gradient's noise has the covariance C.

    The lesson dropped a term to get lr·S. Keep it, and solve with NumPy alone. H is symmetric and positive definite,
    and the step is short enough for the chain to be stable.
    """
    raise NotImplementedError


def drift(loss, x_star, data):
    """Δ, such that the average of SGD with the step γ tends to x_star + γΔ + O(γ²), without `optim.theory`.

    x is one number, and `x_star` minimizes the mean of `loss(x, z)` over the numbers z in the array `data`. Each step
    draws one z. Take every derivative with minigrad.
    """
    raise NotImplementedError


def richardson_weights(multiples):
    """m chains run with the steps multiples[i]·γ, which are all different. Return the weights of their averages.

    An average tends to θ* + γΔ₁ + γ²Δ₂ + …, for its own step γ. Your combination must tend to θ* + O(γᵐ). When you are
    done, compare the weights for (1, 2) and for (1, 1.1). Why not take the steps close together?
    """
    raise NotImplementedError
