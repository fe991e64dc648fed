"""Derivatives of single rows, which the analysis of sampling methods needs and their steps do not."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

import minigrad as mg
from minigrad.extend import sandbox
from optim.data.checks import as_dense, is_sparse
from optim.data.sources import Batch
from optim.leaves import FIXED

if TYPE_CHECKING:
    from optim.problems.objective import Objective
    from optim.problems.sums import FiniteSum

BLOCK_NUMBERS = 2**20  # rows × parameters held at once
_POWER_STEPS = 30


def row_loss(objective: "Objective") -> Callable[..., Any]:
    """The loss of one row, times its relative weight, as a function of the flat parameters and that row."""
    layout, total = objective.layout, objective.problem.total
    return lambda v, *row: total(layout.build(layout.split(v)), tuple(entry[None] for entry in row))


def map_rows(f: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    """f of each row of the arrays: in one batched sweep, or one by one if f branches on values."""
    with mg.no_grad():
        try:
            return np.asarray(mg.vmap(f)(*arrays), np.float64)
        except mg.TraceError:
            return np.array([f(*row) for row in zip(*arrays)], np.float64)


def gradient_covariance(objective: "Objective", v: np.ndarray, as_sampled: bool = False) -> np.ndarray:
    """The covariance of the rows' gradients at v, where a row of weight 2 counts as two rows.

    With `as_sampled`, that of what a sampling method sees instead: a uniformly drawn row's gradient times its weight.
    """
    problem: Any = objective.problem
    gradient = mg.grad(row_loss(objective))
    repeated = problem.weights is not None and not as_sampled

    def moments(block: Batch) -> tuple[np.ndarray, np.ndarray]:
        weighted = map_rows(lambda *row: gradient(v, *row), *as_dense(block))
        plain = weighted / np.where(block[-1] > 0, block[-1], 1)[:, None] if repeated else weighted
        return weighted.sum(axis=0), weighted.T @ plain

    first, second = (total / problem.n for total in problem.reduce(moments, rows=max(1, BLOCK_NUMBERS // v.size)))
    return second - np.outer(first, first)


def triangle(
    problem: "FiniteSum",
    matrix: Callable[[Batch], np.ndarray],
    rows: int | None = None,
    key: tuple[int, int] = (0, FIXED),
) -> np.ndarray:
    """A square R with RᵀR = AᵀA/n, where A stacks matrix(block) for all blocks of so many rows.

    It comes from QR factorizations, one block at a time. Forming AᵀA would lose half of A's digits.
    """
    joined: Any = lambda upper, more: np.linalg.qr(np.vstack([upper, more]), mode="r")

    def of_part(part: "FiniteSum") -> Any:
        upper = None
        for index, block in enumerate(part.blocks(rows)):
            with sandbox((*key, part.rows.first_row, index)):  # the draws that `Problem.reduce` gives this block
                more = matrix(as_dense(block))
            upper = joined(np.zeros((more.shape[1],) * 2) if upper is None else upper, more)
        return upper

    return problem.fold(of_part, joined) / np.sqrt(problem.n)


def steepest_curvature(objective: "Objective", v: np.ndarray, problem: "FiniteSum") -> float:
    """The greatest curvature at v of any row or, of many, among the longest and heaviest and an even spread."""
    rows, half = np.arange(problem.n), max(BLOCK_NUMBERS // v.size, 16) // 2
    if problem.n > 2 * half:
        sizes = [(1 + squared_lengths(block[0])) * problem.relative_weights(block) for block in problem.blocks()]
        longest = np.argpartition(np.concatenate(sizes), -half)[-half:]
        rows = np.union1d(longest, np.linspace(0, problem.n - 1, half, dtype=int))
    loss, batch = row_loss(objective), problem.rows[rows]
    one_row = lambda u, *row: mg.hvp(lambda v: loss(v, *row), v, u)
    return float(np.max(row_curvatures(lambda u: map_rows(one_row, u, *batch), len(rows), v.size)))


def row_curvatures(product: Callable[[np.ndarray], np.ndarray], rows: int, size: int) -> np.ndarray:
    """The norm of each row's Hessian, by power iterations side by side. `product` applies each to its row of u."""
    if size == 1:
        return np.abs(product(np.ones((rows, 1)))).reshape(rows)
    u = np.random.default_rng(0).standard_normal((rows, size))
    norms = np.linalg.norm(u, axis=1)
    for _ in range(_POWER_STEPS):
        u = product(u / np.where(norms > 0, norms, 1)[:, None]).reshape(rows, size)
        norms, before = np.linalg.norm(u, axis=1), norms
        if np.abs(norms - before).max() <= 1e-3 * norms.max():
            break
    return norms


def squared_lengths(rows: Any) -> np.ndarray:
    if is_sparse(rows):
        return rows.power(2).sum(axis=1)
    rows = rows.reshape(len(rows), -1)
    return np.einsum("ij,ij->i", rows, rows, dtype=np.result_type(rows, np.float32))
