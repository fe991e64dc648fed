"""Typical wrong answers for lesson 5."""

import itertools

import numpy as np


def three_errors(population, empirical, allowed, returned):
    # Judges the fitted model by its empirical risk.
    best_in_class, fitted = population[allowed].min(), empirical[allowed].min()
    return best_in_class - population.min(), fitted - best_in_class, population[returned] - fitted


def best_shrinkage(mean, variance, n):
    # The variance of one draw, not of their mean.
    return mean**2 / (mean**2 + variance)


def rademacher_l1_ball(X, radius):
    # Pairs the L1 ball with the L1 norm.
    signs = np.array(list(itertools.product([-1, 1], repeat=len(X))))
    return radius * np.abs(signs @ X).sum(axis=1).mean() / len(X)


def fit_signs_with_interval(x, signs):
    # The lowest running sum may come after the highest.
    running = np.concatenate([[0], np.cumsum(signs[np.argsort(x)])])
    return (running.max() - running.min()) / len(x)
