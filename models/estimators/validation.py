"""Estimates of the error on new rows, by which the networks choose their penalty and when to stop."""

import math

import numpy as np

HELD_OUT = 10  # early stopping holds out one row in this many
FOLDS = 3
ENOUGH = 512  # held-out rows, to compare penalties
_SAMPLE = 1000  # rows, to estimate the noise


def held_out(y: np.ndarray, rng: np.random.Generator, are_labels: bool) -> np.ndarray:
    """A mask of the rows to validate on: a random sample that is spread evenly over the values of y."""
    order = np.lexsort((rng.random(len(y)), y.reshape(len(y), -1)[:, 0]))
    if len(y) < 2 * HELD_OUT:
        raise ValueError(f"early_stopping holds out a tenth of the rows and needs {2 * HELD_OUT} of them, not {len(y)}")
    if are_labels:  # one row of each class is always trained on
        order = np.delete(order, np.unique(y[order], return_index=True)[1])
    if len(order) <= HELD_OUT // 2:
        raise ValueError("early_stopping has no rows to hold out, as nearly every class has only one")
    return np.isin(np.arange(len(y)), order[HELD_OUT // 2 :: HELD_OUT])


def folds(X: np.ndarray, y: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """For each fold, the weight that it holds out of each row. Large tables need only some of the folds.

    Equal rows stay together, so that none vouches for its copy. If they are much of the data, all folds share them.
    """
    group = np.unique(X, axis=0, return_inverse=True)[1].ravel()
    totals = np.bincount(group, weights)
    labels = np.round(np.bincount(group, weights * y) / totals, 6)
    fold = np.lexsort((np.random.default_rng(0).random(len(totals)), labels)).argsort() % FOLDS
    is_shared = totals > max(totals.sum() / 30, 1.5)
    needed = min(math.ceil(ENOUGH * FOLDS / len(totals)), FOLDS)
    folds = [weights * np.where(is_shared, 1 / FOLDS, fold == k)[group] for k in range(needed)]
    return [held for held in folds if held.any() and (held < weights).any()]


def noise_variance(X: np.ndarray, y: np.ndarray) -> float:
    """The share of a standardized y that X cannot explain. Of two estimates that err upwards, the smaller."""
    rows = np.random.default_rng(0).permutation(len(y))[:_SAMPLE]
    distinct = np.unique(np.column_stack([X[rows], y[rows]]), axis=0)  # a repeated row would predict itself
    X, y = np.hsplit(distinct, [X.shape[1]])
    gram = X @ X.T
    distances = gram.diagonal() / 2 - gram  # half the squares, but for a constant in each row
    np.fill_diagonal(distances, np.inf)
    by_neighbours = np.mean((y - y[distances.argmin(axis=1)]) ** 2) / 2
    # The leave-one-out error of ridge regression, from whichever of XᵀX and XXᵀ is smaller.
    if X.shape[1] < len(X):
        pulls = np.linalg.solve(X.T @ X + np.eye(X.shape[1]), X.T)
        residuals, rests = y - X @ (pulls @ y), 1 - np.sum(X * pulls.T, axis=1)
    else:
        inverse = np.linalg.inv(gram + np.eye(len(y)))
        residuals, rests = inverse @ y, inverse.diagonal()
    by_ridge = np.mean((residuals / rests[:, None]) ** 2)
    return float(min(by_neighbours, by_ridge))
