"""A mean over fixed rows, and how its rows are drawn."""

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, Self

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import evaluating, sandbox, tally
from optim import methods
from optim.data import chunks
from optim.data.checks import as_dense, as_plain, as_rows, as_table, column_names, is_plain, is_sparse
from optim.data.sources import BLOCK, BLOCK_NUMBERS, Batch, Blocks, Draws, Source, by_step
from optim.leaves import Layout, Leaves
from optim.penalties import Penalty
from optim.problems import rowwise
from optim.problems.base import Load, Problem, alone, as_function, as_penalty

FEW_ROWS = 13  # to try a loss on. A prime, so that an array's size tells whether it grows with the rows


class FiniteSum(Problem):
    """The mean over rows of `loss(x, *batch)`, plus a penalty.

    `loss` gets b rows of each array and returns their b losses or, if there are no weights, the mean.
    A row of weight 2 counts as two rows. The arrays are borrowed, not copied: do not change them meanwhile.
    They may be memory maps, or Dask arrays, whose rows stay on the workers.

    >>> problem = FiniteSum(lambda m, y: (m - y) ** 2, [0.0, 4.0], weights=[3, 1])
    >>> float(problem(1.0))
    3.0
    """

    has_rows = True

    def __init__(
        self, loss: Callable[..., Any], *arrays: Any, weights: Any = None, penalty: Penalty | None = None
    ) -> None:
        if not arrays:
            raise TypeError("FiniteSum needs at least one array of rows: FiniteSum(loss, X, y)")
        if any(is_sparse(array) for array in arrays):
            raise TypeError("FiniteSum takes dense arrays; for a sparse X use LinearSum, or X.toarray()")
        self.loss = as_function("loss", loss)
        self._hold(loss, {f"array {i + 1}": array for i, array in enumerate(arrays)}, weights, penalty)

    def _hold(self, row_loss: Callable[..., Any], arrays: dict[str, Any], weights: Any, penalty: Any) -> None:
        self.penalty = as_penalty(penalty)
        self.row_loss, self.columns = row_loss, column_names(arrays.values())
        self.total = partial(total_loss, row_loss, weights is not None)
        named = arrays if weights is None else arrays | {"weights": weights}
        self.chunked = any(map(chunks.is_chunked, named.values()))
        table = chunks.as_chunks(named) if self.chunked else as_table(named)
        self.parts = table[0].npartitions if self.chunked else 1
        self.arrays = table[: len(arrays)]
        self.n = table[0].shape[0]
        self.weights = None if weights is None else table[-1]
        self.data: Batch = self.arrays if weights is None else (*self.arrays, _relative(table[-1]))
        # How many numbers a row holds, on average.
        self.width = sum(a.nnz if is_sparse(a) else a.size for a in self.data) / self.n
        self.block_rows = min(max(int(BLOCK_NUMBERS / max(self.width, 1)), 128), 2048)  # a model's layers may be wide

    def part(self, data: Batch, first_row: int) -> Self:
        """The problem on some of its rows, which have been checked and are at hand."""
        part = copy.copy(self)
        part.chunked, part.parts, part.first_row, part.n = False, 1, first_row, data[0].shape[0]
        part.data, part.arrays = data, data[: len(self.arrays)]
        part.weights = None if self.weights is None else data[-1]
        return part

    def as_piece(self, loss_name: Hashable = None) -> Self:
        """This problem as one of a series on rows after rows, each run with the `state` of the last.

        Its weights are not scaled to mean 1, since their size matters beside those of other pieces. Its steps are
        compiled as a long series repays, into a loop that suits any number of rows. A `loss_name` promises that the
        loss reads nothing but its arguments, and is that of every piece of this name. It is then traced only once.
        """
        piece = copy.copy(self)
        piece.is_piece = True
        if self.weights is not None:
            piece.data = (*self.arrays, self.weights.astype(np.float64))
        if loss_name is not None:
            piece.loss_name = type(self).__name__, loss_name, len(self.arrays), len(self.data)
        return piece

    def rows(self, index: Any) -> Batch:
        """The batch at a slice or an array of row numbers."""
        return tuple(array[index] if is_sparse(array) else as_plain(array[index]) for array in self.data)

    def blocks(self, rows: int | None = None) -> Iterator[Batch]:
        return self._cut(rows, joins_last=rows != 1)  # batch norm could not take a last row that is left alone

    def first_blocks(self, head: Batch, rows: int | None) -> Iterator[Batch]:
        return self._cut(rows, joins_last=False)  # saved checksums depend on these cuts

    def _cut(self, rows: int | None, joins_last: bool) -> Iterator[Batch]:
        rows = min(rows or self.n, self.block_rows)
        if rows >= self.n and is_sparse(self.data[0]):
            yield self.data[0], *(as_plain(array) for array in self.data[1:])  # a slice of X would be a copy
            return
        for start in range(0, self.n - joins_last or 1, rows):
            yield self.rows(slice(start, None if joins_last and start + rows == self.n - 1 else start + rows))

    def relative_weights(self, block: Batch) -> Any:
        return 1.0 if self.weights is None else block[-1]

    def pass_cost(self, size: int) -> tuple[int, float]:
        arithmetic = self.n * (1e-9 * (self.width + 10) + 1e-10 * size)  # each parameter meets each row
        scheduling = 0.02 + 0.002 * self.parts if self.chunked else 0.0  # by Dask, of a graph and of each task
        return math.ceil(self.n / self.block_rows), arithmetic + scheduling

    def default_method(self, objective: Any, batch_size: int | None) -> Any:
        if objective.layout.is_network and objective.penalty.smooth:
            return methods.LocalSGD(methods.Adam()) if self.chunked else methods.Adam()
        if batch_size:
            return methods.LocalSGD(methods.SVRG()) if self.chunked else methods.SVRG()
        return super().default_method(objective, batch_size)

    def batch_size(self, asked: int | None, default: int | None) -> int | None:
        return asked or (default and min(default, self.n))

    def source(self, x: Leaves, batch_size: int, sampling: str, seed: int) -> Source:
        return RowSource(self, batch_size, sampling, seed)

    def row_gradients(self, layout: Layout, x: Leaves, batch: Batch) -> tuple[Leaves, Callable[[Leaves], Leaves]]:
        """Each row's gradient in its most compact form, and the linear function that adds such rows up."""
        gradient = mg.grad(lambda x, batch: self.total(layout.build(x), batch))
        if batch[0].shape[0] == 1:  # without vmap, the loss is free to branch on values
            return [leaf[None] for leaf in gradient(x, batch)], lambda rows: [leaf[0] for leaf in rows]
        each = mg.vmap(lambda *row: gradient(x, tuple(array[None] for array in row)))(*batch)
        return each, lambda rows: [leaf.sum(axis=0) for leaf in rows]

    def new_table(self, x: Leaves) -> Leaves:
        """Zeros, with room for the `row_gradients` of all rows."""
        return [np.zeros((self.n, *leaf.shape), leaf.dtype) for leaf in x]

    def row_curvature(self, objective: Any, v: np.ndarray) -> float:
        return self.fold(partial(rowwise.steepest_curvature, objective, v), max)

    def try_loss(self, points: Callable[[], Iterator[Any]], head: Batch) -> Load:
        def trial(part: FiniteSum) -> Load:
            blocks = (block[: len(part.arrays)] for block in chain([part.rows(slice(FEW_ROWS))], part.blocks(256)))
            return try_on_rows(part.row_loss, points, map(as_dense, blocks))

        return self.probe(trial)


class RowSource(Source):
    """Rows of a finite sum."""

    def __init__(self, problem: FiniteSum, batch_size: int, sampling: str, seed: int) -> None:
        in_place = all(map(is_plain, problem.data)) and not problem.is_piece  # that ties a loop to the number of rows
        super().__init__(batch_size, problem.data if in_place else ())
        self.rows_at, self.in_order = problem.rows, sampling == "order"
        size = problem.n * math.ceil(BLOCK / problem.n) if sampling == "shuffle" else BLOCK
        if self.in_order and problem.is_piece:  # its run is one pass, and the order owes nothing to the blocks
            size = min(size, problem.n + batch_size)
        self.rows = Blocks(partial(_row_numbers, sampling, problem.n, size, seed), size)
        self.most_steps = max(BLOCK // batch_size, 1)
        self.dense_width = sum(math.prod(array.shape[1:]) for array in problem.data)

    def draw(self, start: int, count: int, compiled: bool = False) -> tuple[int, Draws]:
        count = min(count, self.rows.steps_left(start * self.batch_size, self.batch_size))
        gathers = compiled and not self.fixed  # kernels cannot read these arrays in place, so they get copies
        if gathers:
            count = min(count, max(BLOCK_NUMBERS // (self.dense_width * self.batch_size), 1))
        (rows,) = self.rows.take(start * self.batch_size, (start + count) * self.batch_size)
        draws = {"rows": rows.reshape(count, self.batch_size)}
        if gathers:
            draws["batch"] = by_step(as_dense(self.rows_at(rows)), count)
        return count, draws

    def batch(self, draw: Draws, fixed: Batch) -> Batch:
        if "batch" in draw:
            return draw["batch"]
        return tuple(array[draw["rows"]] for array in fixed) if fixed else self.rows_at(draw["rows"])


def _row_numbers(sampling: str, n: int, size: int, seed: int, block: int) -> Batch:
    if sampling == "order":
        return (np.arange(block * size, (block + 1) * size) % n,)
    rng = np.random.default_rng([seed, block])
    if sampling == "replace":
        return (rng.integers(n, size=size),)
    epochs = np.tile(np.arange(n), (size // n, 1))
    return (rng.permuted(epochs, axis=1, out=epochs).ravel(),)


def total_loss(loss: Callable[..., Any], weighted: bool, x: Any, batch: Batch) -> Any:
    """The sum of the rows' losses, each times its weight."""
    rows = batch[0].shape[0]
    values = alone(loss(x, *(batch[:-1] if weighted else batch)), "the loss must return one value a row")
    shape = np.shape(values)
    if shape == (rows,):
        return (values * batch[-1].astype(values.dtype) if weighted else values).sum()
    if shape == () and not weighted and values is not None:
        return values * rows
    allowed = "as there are weights" if weighted else "or their mean"
    raise ValueError(f"the loss must return one value a row, shape ({rows},), {allowed}; it returned shape {shape}")


def try_on_rows(loss: Callable[..., Any], points: Callable[[], Iterator[Any]], batches: Iterable[Batch]) -> Load:
    """Weigh a loss, and refuse one that adds its rows up where it should average them: it doubles when they repeat.

    A loss of 0 does not tell, so this goes on through the batches and the points until it finds another.
    """
    load = Load()
    with np.errstate(all="ignore"), mg.no_grad(), sandbox((0,)), evaluating():  # dropout would hide the doubling
        for rows, x in ((rows, x) for rows in batches for x in points()):
            try:
                with tally() as shapes:
                    once = loss(x, *rows)
            except (ValueError, ArithmeticError):  # outside the domain; at x0 the run itself will report that
                continue
            by_row = [size / len(rows[0]) for size in map(math.prod, shapes) if size % len(rows[0]) == 0]
            load = load if load.ops else Load(len(shapes), sum(by_row))
            if not isinstance(once, Tensor | np.generic | np.ndarray | float) or np.ndim(once):
                break
            if 0 < abs(once := float(once)) < math.inf:
                twice = float(loss(x, *(np.concatenate([array, array]) for array in rows)))
                if math.isclose(twice, 2 * once, rel_tol=1e-4):
                    raise ValueError("the loss returns the sum over the batch; return one loss a row, or their mean")
                break
    return load


def _relative(weights: Any) -> Any:
    """The weights scaled to mean 1, so that a uniformly drawn row gives an unbiased gradient."""
    if weights.ndim != 1:
        raise ValueError(f"weights must be one number a row, not of shape {weights.shape}")
    if weights.min() < 0 or not weights.any():
        raise ValueError("weights must not be negative, and not all zero")
    relative = weights.astype(np.float64)
    relative /= float(weights.max())
    relative /= float(relative.mean())
    return relative if chunks.is_chunked(relative) else as_rows("weights", relative)
