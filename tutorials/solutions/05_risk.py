"""Solutions for lesson 5."""

import itertools

import numpy as np


def three_errors(population, empirical, allowed, returned):
    best_in_class = population[allowed].min()
    fitted = population[allowed[np.argmin(empirical[allowed])]]  # chosen by one risk, judged by the other
    return best_in_class - population.min(), fitted - best_in_class, population[returned] - fitted


def best_shrinkage(mean, variance, n):
    # Twice the risk is the squared bias (1 − s)²·mean² plus the variance s²·variance/n.
    return mean**2 / (mean**2 + variance / n)


def rademacher_l1_ball(X, radius):
    # A linear function of w is greatest at a corner of the ball, where all the weight is on one coordinate.
    signs = np.array(list(itertools.product([-1, 1], repeat=len(X))))
    return radius * np.abs(signs @ X).max(axis=1).mean() / len(X)


def fit_signs_with_interval(x, signs):
    # An interval's sum is a difference of two running sums, so for each right end take the lowest one before it.
    running = np.concatenate([[0], np.cumsum(signs[np.argsort(x)])])
    return np.max(running - np.minimum.accumulate(running)) / len(x)
