"""Exercises for lesson 8: Robbins-Monro and SGD. Grade with `python -m tutorials.check 08`."""

from dataclasses import dataclass

import numpy as np

import minigrad as mg
import optim


def stock_reading(x, demand, shortage):
    """A baker makes x loaves a day. Each one left over costs 1, and each one too few costs `shortage`.

    For an array of daily demands, return one reading a day, such that the expected reading is the derivative in x of
    the expected cost. `optim.find_root` can then learn the best x, a day at a time. Which quantile is it?
    """
    raise NotImplementedError


def mean_squared_error(x0, mu, sigma, lrs):
    """E[x²], exactly, after SGD has taken the steps `lrs` from x0 on f(x) = mu·x²/2.

    Each gradient has independent noise of mean 0 and deviation `sigma`. Draw no random numbers.
    """
    raise NotImplementedError


def plan(target, L, mu, sigma, gap):
    """Return `(lr, steps)`, with which the lesson's bound for a constant step promises an expected gap of `target`.

    `lr` is the longest step that the theorem allows and whose floor is at most half the target. `steps` is the least
    whole number for which the bound is then at most `target`. `gap` is Δ₀, and mu < L.
    """
    raise NotImplementedError


@dataclass(frozen=True)
class AMSGrad(optim.Rule):
    """Adam soon forgets a rare, large gradient, and that can make it converge to the wrong point.

    Mend it, after Reddi, Kale and Kumar (2018). Keep Adam's moving averages m of g and v of g², with the decays
    `beta1` and `beta2`. Correct both for their start at 0, so that a constant g gives m̂ = g and v̂ = g² from the first
    step, k = 0. Then step by lr·m̂/(eps + √peak), where `peak` is the largest v̂ that this coordinate has had.
    """

    lr: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

    def init(self, x):
        """Return the state: a tensor, or a tuple of them."""
        raise NotImplementedError

    def update(self, x, g, state, lr, k):
        """Return the new x and the new state."""
        raise NotImplementedError
