"""Exercises for lesson 10: averaging, and confidence intervals. Grade with `python -m tutorials.check 10`."""

import numpy as np

import minigrad as mg


def update_mean(mean, x, k):
    """Keep an average that soon forgets the start, in constant memory: the iterate xᵢ has the weight (i + 1)².

    `mean` is that weighted mean of x₀, …, xₖ₋₁, and x is xₖ, with k ≥ 1. Return the one of x₀, …, xₖ.
    """
    raise NotImplementedError


def exact_bias(spectrum, error, lr, n):
    """The excess risk of the mean of θ₀, …, θₙ, for gradient descent without noise: θ ← θ − lr·Σ(θ − θ*).

    Σ is diagonal, with the entries `spectrum`, of which some may be 0. `error` is θ₀ − θ*. Find a formula with no loop
    over the steps, and see in it why the bias falls as 1/n² in the end, but need not before.
    """
    raise NotImplementedError


def sandwich_errors(loss, theta, X, y):
    """The standard error of each coordinate of `theta`, which minimizes the mean loss on the rows of X and y.

    `loss(theta, x, y)` is the loss of one row. Use the sandwich, with means over the n rows for both H and C, and
    take every derivative with minigrad.
    """
    raise NotImplementedError


def random_scaling(iterates):
    """Return `(low, high)`, the 95% interval of random scaling, from the iterates θ₁, …, θₙ as the rows of an array."""
    raise NotImplementedError
