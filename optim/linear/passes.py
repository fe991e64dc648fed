"""Passes over a linear model's rows, wherever they lie: the mean loss, its gradient, and its Hessian XᵀDX.

The engine gives the slopes and D, the curvature of each row's loss in its scores. The rest is products with X.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from optim.data.checks import as_plain
from optim.data.rows import OnDask
from optim.linear.blocks import Block, Matrix, ScoreLoss

if TYPE_CHECKING:
    from optim.linear.problem import LinearSum

Term = Callable[..., Sequence[Any]]  # from a block and further arguments to some arrays

SMALL = 2**19  # numbers in an X that is copied, so that its many passes cost next to no Python
_BLOCK_NUMBERS = 2**18  # so many stay in the processor's cache between a pass's two products
_PRODUCT_ROWS = 1024  # a product of matrices is slow on fewer rows
_MOST_NUMBERS = 2**22  # in a block, however wide the rows are


class Passes:
    """The mean loss of a `LinearSum`, without its penalty, as a function of x = (w, b) flattened.

    `outputs` is the shape of one row's scores, and `count` counts the passes. With `by_columns`, X is held in memory
    in the order of its columns, which pays where few of them are in use.
    """

    def __init__(
        self, problem: "LinearSum", outputs: tuple[int, ...], jit: bool | str = False, by_columns: bool = False
    ) -> None:
        self.problem = problem
        self.loss = ScoreLoss(problem.loss, problem.stated, outputs, jit)
        self.n, self.d = problem.X.shape
        self.k = math.prod(outputs)
        self.intercept = problem.intercept
        self.size = (self.d + self.intercept) * self.k
        self.is_quadratic = self.loss.constant_curvature is not None
        self.is_softmax = bool(problem.stated and problem.stated.shift_invariant) and self.k > 1
        self.is_distributed = isinstance(problem.rows, OnDask)
        most = SMALL // 4 if problem.sparse else SMALL  # the copy is dense, which makes its products dearer
        self.is_small = self.n * (self.d + self.k) <= most and not self.is_distributed
        self.count = 0
        self.held: Block | None = None  # all the rows, where they are at hand as one block
        if self.is_small:
            self.held = _small_block(problem, self.loss)
        elif by_columns:
            X = problem.X.tocsc() if problem.sparse else np.asfortranarray(problem.X[:])
            rest = tuple(map(as_plain, problem.data[1:]))
            self.held = Block(self.loss, X.astype(np.float64, copy=False), rest, self.intercept)

    def mean(self, term: Term, *args: Any, rows: int | None = None) -> list[np.ndarray]:
        """The mean over the rows of each of term(block, *args). A sparse X is cut up only if `rows` asks for it."""
        self.count += 1
        if self.held is not None and (rows is None or self.is_small or self.n <= rows):
            return [part / self.n for part in term(self.held, *args)]
        sums = self.fold(lambda block: term(block, *args), _add, rows)
        return [part / self.n for part in sums]

    def fold(self, f: Callable[[Block], Any], combine: Callable[[Any, Any], Any], rows: int | None = None) -> Any:
        """f(block) for each block, combined."""
        if self.is_small and self.held is not None:
            return f(self.held)
        return self.problem.fold(partial(_fold_blocks, self.loss, f, combine, rows), combine)

    def value_and_grad(self, x: np.ndarray) -> tuple[np.float64, np.ndarray]:
        value, grad = self.mean(Block.value_and_grad, x.reshape(-1, self.k), self.is_small)
        return np.float64(value), grad.ravel()

    def hessian_times(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        (product,) = self.mean(_hessian_times, x.reshape(-1, self.k), u.reshape(-1, self.k))
        return product.ravel()

    def hessian(
        self, x: np.ndarray, columns: np.ndarray | None = None, rows: np.ndarray | None = None, damping: float = 0.0
    ) -> np.ndarray:
        """The Hessian in the coefficients of some `columns` of X, or only the part that the columns `rows` make of it.

        The intercept counts as column d, and comes last.
        """
        width = self.d if columns is None else len(columns)
        block_rows = max(_MOST_NUMBERS // (width + 1), 1) if self.problem.sparse else None  # they may be made dense
        (hessian,) = self.mean(_hessian, x.reshape(-1, self.k), rows, columns, damping, rows=block_rows)
        return hessian

    # What passes cost, in nanoseconds. These need only be right within a factor of two.

    def gradient_time(self) -> float:
        fixed = 2e7 if self.is_distributed else 5e4 if self.is_small else 5e5
        each_entry = 2 * (1 + self.k / 4) if self.problem.sparse else 0.5 + self.k / 10
        each_row = 15 + 5 * self.k
        return fixed + self.n * (self.problem.width * each_entry + each_row)

    def products_time(self, columns: int) -> float:
        """Of XᵀDX for so many columns and one pair of outputs."""
        by_blas = columns**2 / 20 + 3 * columns
        by_entries = 10 * self.problem.width**2 + 300
        return 1e4 + self.n * min(by_blas, by_entries)


def _hessian_times(block: Block, x: np.ndarray, u: np.ndarray) -> tuple[np.ndarray]:
    return (block.transposed_times(block.curvature(x)(block.scores(u))),)


def _hessian(
    block: Block, x: np.ndarray, rows: np.ndarray | None, columns: np.ndarray | None, damping: float
) -> tuple[np.ndarray]:
    right = block.columns(columns)
    return (block.hessian(x, right if rows is None else block.columns(rows), right, damping),)


def _add(sums: Sequence[np.ndarray], parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    return list(map(operator.add, sums, parts))


def _fold_blocks(
    loss: ScoreLoss, f: Callable[[Block], Any], combine: Callable[[Any, Any], Any], rows: int | None, part: "LinearSum"
) -> Any:
    blocks = _blocks(loss, part, rows)
    total = f(next(blocks))
    for block in blocks:
        total = combine(total, f(block))
    return total


def _blocks(loss: ScoreLoss, part: "LinearSum", rows: int | None) -> Iterator[Block]:
    if not part.sparse:
        width = max(part.width, 4 * math.prod(loss.outputs))  # the loss makes a few arrays as large as the scores
        usual = math.ceil(min(max(_BLOCK_NUMBERS / width, _PRODUCT_ROWS), _MOST_NUMBERS / width))
        rows = min(rows or usual, usual)
    if rows is None or part.in_one_piece:
        rows = part.n
    for start in range(0, part.n, rows):
        span = slice(start, start + rows)
        X: Matrix = part.X if part.sparse and rows >= part.n else part.X[span]  # a sparse slice is a copy
        rest = tuple(as_plain(array[span]) for array in part.data[1:])
        yield Block(loss, X.astype(np.float64, copy=False), rest, part.intercept, part.rows.first_row + start)


def _small_block(problem: "LinearSum", loss: ScoreLoss) -> Block:
    """A dense copy with the intercept's column.

    Compiled code serves one shape. So that tables of many lengths share it, copies of the first row round the length
    up, with a weight of 0. That needs one loss for each row, which a loss that states its likelihood has.
    """
    n, d = problem.X.shape
    is_padded = problem.stated is not None and problem.stated.likelihood is not None
    multiple = 2 ** max(n.bit_length() - 3, 5) if is_padded else 1
    length = math.ceil(n / multiple) * multiple
    X = np.empty((length, d + problem.intercept), order="F")
    X[:n, :d] = problem.X.toarray() if problem.sparse else problem.X[:]
    X[:n, d:] = 1
    X[n:] = X[0]
    rest = tuple(map(as_plain, problem.data[1:]))
    if is_padded:
        weights = np.zeros(length)
        weights[:n] = problem.relative_weights(problem.data)
        rest = np.concatenate([rest[0], rest[0][:1].repeat(length - n, axis=0)]), weights
    return Block(loss, X, rest, has_intercept=False)
