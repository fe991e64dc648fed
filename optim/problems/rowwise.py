"""Derivatives of single rows, which the analysis of sampling methods needs and their steps do not."""

from collections.abc import Callable
from typing import Any

import numpy as np

import minigrad as mg
from optim.data.checks import is_sparse
from optim.problems.base import Batch, FiniteSum, Stream
from optim.problems.objective import Objective

BLOCK_NUMBERS = 2**20  # rows × parameters held at once


def sample_of(stream: Stream, rows: int) -> FiniteSum:
    """A fixed sample that stands in for the population."""
    if not callable(stream.sample):
        raise ValueError("a Stream over an iterable is read only once; put a sample of its rows in a FiniteSum")
    arrays = stream.sample(np.random.default_rng(0), rows)
    return FiniteSum(stream.loss, *(arrays if isinstance(arrays, tuple | list) else [arrays]), penalty=stream.penalty)


def densify(block: Batch) -> Batch:
    return tuple(array.toarray() if is_sparse(array) else array for array in block)


def row_loss(objective: Objective) -> Callable[..., Any]:
    """The loss of one row, times its relative weight, as a function of the flat parameters and that row."""
    layout, total = objective.layout, objective.problem.total
    return lambda v, *row: total(layout.structure.build(layout.split(v)), tuple(entry[None] for entry in row))


def map_rows(f: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    """f of each row of the arrays: in one batched sweep, or one by one if f branches on values."""
    with mg.no_grad():
        try:
            return np.asarray(mg.vmap(f)(*arrays), np.float64)
        except mg.TraceError:
            return np.array([f(*row) for row in zip(*arrays)], np.float64)


def gradient_covariance(objective: Objective, v: np.ndarray, as_sampled: bool = False) -> np.ndarray:
    """The covariance of the rows' gradients at v, where a row of weight 2 counts as two rows.

    With `as_sampled`, that of what a sampling method sees instead: a uniformly drawn row's gradient times its weight.
    """
    problem = objective.problem
    assert isinstance(problem, FiniteSum)
    gradient = mg.grad(row_loss(objective))
    repeated = problem.weights is not None and not as_sampled

    def moments(block: Batch) -> tuple[np.ndarray, np.ndarray]:
        weighted = map_rows(lambda *row: gradient(v, *row), *densify(block))
        plain = weighted / np.where(block[-1] > 0, block[-1], 1)[:, None] if repeated else weighted
        return weighted.sum(axis=0), weighted.T @ plain

    first, second = (total / problem.n for total in problem.reduce(moments, rows=max(1, BLOCK_NUMBERS // v.size)))
    return second - np.outer(first, first)
