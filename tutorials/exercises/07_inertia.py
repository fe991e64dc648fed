"""Exercises for lesson 7: inertia. Grade with `python -m tutorials.check 07`."""

import numpy as np

import minigrad as mg


def nesterov(f, x0, lr, alpha, steps):
    """Run Nesterov's method with βₖ = k/(k + alpha), for k = 0, 1, …, without `optim`.

    Return the iterates x₀, …, x_steps as the rows of an array.
    """
    raise NotImplementedError


def contraction(curvature, lr, beta):
    """By what factor does |xₖ| shrink in a step, in the long run, when f(x) = curvature·x²/2 and β is constant?

    That is the limit of |xₖ|^(1/k) for Nesterov's method. Work it out from the recurrence, without running it.
    When you are done, plot it against β: the best β is where the iterates begin to swing.
    """
    raise NotImplementedError


def restarted(gradient, x0, tol):
    """Converge at about Nesterov's best linear rate, without being told μ. Return an x with ‖gradient(x)‖ ≤ tol.

    f is 1-smooth and μ-strongly convex, for some μ between 1e-5 and 0.1. To shrink the gradient 1e9 times, you may
    call `gradient` 40/√μ times. Start from the method with α = 3, and decide as you go when to throw its inertia away.
    """
    raise NotImplementedError


def least_gap(k, d):
    """The least gap that any method can have after k steps from 0 on the lesson's chain, with d links.

    The chain is f(x) = (Σxᵢ² − Σxᵢxᵢ₊₁ − x₁)/4, and the method stays in the span of its gradients.
    """
    raise NotImplementedError
