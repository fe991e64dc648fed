"""Exercises for lesson 5: risks and complexities. Grade with `python -m tutorials.check 05`."""

import itertools

import numpy as np


def three_errors(population, empirical, allowed, returned):
    """Split an excess risk as the lesson does, and return (approximation, estimation, optimization).

    Imagine that all the functions there are have been numbered. The arrays `population` and `empirical` hold their
    two risks. Our class is the list of numbers `allowed`, and the optimizer gave us the function numbered `returned`.
    """
    raise NotImplementedError


def best_shrinkage(mean, variance, n):
    """The sample mean minimizes the empirical risk, but a little less of it has a smaller population risk.

    Estimate the mean of z by s·z̄, from n independent draws with this mean and this positive variance. Return the
    factor s that makes the expected excess risk ½·E(s·z̄ − mean)² least. This is what an L2 penalty does.
    """
    raise NotImplementedError


def rademacher_l1_ball(X, radius):
    """The Rademacher complexity of the linear functions x ↦ ⟨w, x⟩ with ‖w‖₁ ≤ radius, on the rows xᵢ of X:

        the mean over all signs s of  sup over w of  (1/n) Σᵢ sᵢ⟨w, xᵢ⟩.

    X has at most 10 rows, so you can go through all 2ⁿ signs. The supremum needs no optimizer.
    """
    raise NotImplementedError


def fit_signs_with_interval(x, signs):
    """How well can an interval fit noise? Return the greatest (1/n) Σᵢ signs[i]·h(x[i]) over all intervals.

    h is 1 inside the interval and 0 outside, and the interval may be empty. The points x are distinct and in no
    order. There may be 5,000 of them, so do better than a sum for each pair of ends.
    """
    raise NotImplementedError
