"""A mean over fixed rows."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import RowUse, copy_of, flatten
from optim import methods
from optim.data import chunks
from optim.data.checks import as_dense, as_plain, as_rows, column_names, is_sparse
from optim.data.rows import Data, Expanded, InMemory, OnDask, Table, checked, on_arrays, table_of, take_apart
from optim.data.sampling import RowSource
from optim.data.sources import BLOCK_NUMBERS, Batch, Source, join
from optim.leaves import Layout, Leaves, Tree
from optim.penalties import Penalty
from optim.problems import rowwise
from optim.problems.base import Problem, alone, as_function, as_penalty, at_point
from optim.problems.survey import MORE_TRIAL_ROWS, Loss, Survey, adds_up, remembered, row_use, survey_rows

if TYPE_CHECKING:
    from optim.problems.objective import Objective

ONE_PIECE = (
    2**25
)  # numbers that the loss may compute on all rows at once, where they cannot be cut and there is a choice
ROWS_TIMES_PARAMETERS = 2**18  # below this no pass is cut into blocks, not even that of a Hessian
_APART = (RowUse.APART, RowUse.MEAN, RowUse.SHARED)


class FiniteSum(Problem):
    """The mean over rows of `loss(x, *batch)`, plus a penalty.

    `loss` gets b rows of each array and returns their b losses or, if there are no weights, one number for the batch.
    A row of weight 2 counts as two rows. An array may be a dict or a tuple of arrays, a memory map, a Dask array,
    or a sparse matrix, which is made dense a batch at a time. Arrays are borrowed, not copied.

    >>> problem = FiniteSum(lambda m, y: (m - y) ** 2, [0.0, 4.0], weights=[3, 1])
    >>> float(problem(1.0))
    3.0
    """

    rows: Table
    is_piece = False  # see `as_piece`
    pass_rows: int | None = None  # in a block, where the loss computes too much for `block_rows`
    in_one_piece = False  # whether a pass takes all rows at once, whatever is asked

    def __init__(self, loss: Loss, *arrays: Data, weights: Data = None, penalty: Penalty | None = None) -> None:
        named, nesting = take_apart(arrays)
        if not named:
            raise TypeError("FiniteSum needs at least one array of rows: FiniteSum(loss, X, y)")
        self.loss = as_function("loss", loss)
        self._hold(on_arrays(loss, nesting), named, weights, penalty)

    def _hold(self, row_loss: Loss, arrays: dict[str, Data], weights: Data, penalty: Penalty | None) -> None:
        self.penalty = as_penalty(penalty)
        self.row_loss = row_loss
        self.columns = column_names(arrays.values())
        self.total = partial(total_loss, row_loss, weights is not None)
        data = checked(arrays if weights is None else arrays | {"weights": weights})
        self.arrays = data[: len(arrays)]
        self.weights = None if weights is None else data[-1]
        self.rows = table_of(self.arrays if weights is None else (*self.arrays, _relative(data[-1])))
        self.n = self.rows.n

    @property
    def data(self) -> Batch:
        """The arrays, followed by the weights as the loss gets them."""
        return self.rows.data

    @property
    def width(self) -> float:
        return self.rows.width

    @property
    def block_rows(self) -> int:
        """As many rows as stay in the processor's cache, but not too many, since a model's layers may be wide."""
        least = 16 if Expanded in map(type, self.arrays) else 128
        return min(max(int(BLOCK_NUMBERS / max(self.width, 1)), least), 2048)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))  # the general way takes as long as a small pass
        vars(twin).update(vars(self))
        return twin

    def part(self, data: Batch, first_row: int) -> Self:
        """The problem on some of its rows, which have been checked and are at hand."""
        part = copy.copy(self)
        part.rows = InMemory(data, first_row)
        part.n = part.rows.n
        part.arrays = data[: len(self.arrays)]
        part.weights = None if self.weights is None else data[-1]
        return part

    def as_piece(self) -> Self:
        """This problem as one of a series on rows after rows, each run with the `state` of the last.

        Its weights are not scaled to mean 1, since their size matters beside those of other pieces. Its steps are
        compiled as a long series repays, into a loop that suits any number of rows.
        """
        piece = copy.copy(self)
        piece.is_piece = True
        if self.weights is not None:
            piece.rows = table_of((*self.arrays, self.weights.astype(np.float64)))
        return piece

    # Full passes

    def blocks(self, rows: int | None = None) -> Iterator[Batch]:
        size = self._block_size(rows)
        return self.rows.blocks(size, joins_last=size > 1)  # batch norm could not take a last row that is left alone

    def _block_size(self, asked: int | None) -> int:
        return self.n if self.in_one_piece else min(asked or self.n, self.pass_rows or self.n, self.block_rows)

    def whole(self) -> Batch | None:
        if isinstance(self.rows, OnDask) or self._block_size(None) < self.n - 1 or is_sparse(self.data[0]):
            return None
        return next(self.rows.blocks(self.n))

    def first_blocks(self, head: Batch, rows: int | None) -> Iterator[Batch]:
        return self.rows.blocks(min(rows or self.n, self.block_rows))  # saved checksums depend on these cuts

    def survey(self, layout: Layout, head: Batch = ()) -> Survey:
        n = self.n
        look = lambda part: survey_rows(part.row_loss, layout, part._spread(MORE_TRIAL_ROWS), n)
        return remembered(self.loss, self.total, layout, self.data, partial(self.probe, look))

    def example(self, head: Batch) -> Batch:
        return tuple(_like(array, self._block_size(None)) for array in self.data)

    def mixes_rows(self, layout: Layout) -> bool:
        """Whether the loss of a batch is other than the mean of its rows' own losses.

        Where the graph cannot tell, as for a loss that branches on values, a sample of the rows does.
        """
        survey = self.survey(layout)
        use = self._row_use(layout, survey)
        return use not in _APART and (bool(use and survey.is_scalar) or not self._sample_adds_up(layout))

    def _row_use(self, layout: Layout, survey: Survey) -> RowUse | None:
        key = "row use", self.n
        if key not in survey.notes:
            survey.notes[key] = row_use(self.row_loss, layout, tuple(_like(array, self.n) for array in self.arrays))
        return survey.notes[key]

    def _spread(self, count: int) -> Batch:
        """So many rows of the arrays, from first to last."""
        return as_dense(self.rows[np.arange(count) * self.n // count][: len(self.arrays)])

    def in_blocks(self, layout: Layout, survey: Survey, is_sampled: bool = False) -> Self:
        """Rows are cut only where the graph of the loss shows that this changes nothing."""
        problem = copy.copy(self)
        if not is_sparse(self.data[0]):
            problem.pass_rows = survey.block_rows(layout.size, self.n)
        is_shared_out = self.rows.chunks > 1
        is_small = problem._block_size(ROWS_TIMES_PARAMETERS // layout.size or 1) >= self.n
        if not is_shared_out and (is_small or (survey.writes_state and not is_sampled)):
            problem.in_one_piece = True
            return problem
        if self._row_use(layout, survey) in _APART:
            return problem
        if not is_shared_out and self.n * (survey.numbers + self.width) <= ONE_PIECE:
            problem.in_one_piece = True
        elif not is_sampled and self.mixes_rows(layout):
            if not isinstance(self.rows, InMemory):
                raise ValueError(
                    "the loss combines its rows in another way than by a mean, so it needs them all at once, but they "
                    "are on Dask or on disk; return one loss a row that depends on that row alone, or load the arrays"
                )
            problem.in_one_piece = True
        return problem

    def _sample_adds_up(self, layout: Layout) -> bool:
        count = max(256 // self.rows.chunks, 2)
        sample = self.fold(lambda part: part.rows[np.arange(count) * part.n // count], lambda a, b: join([a, b]))
        return adds_up(self.total, layout, sample)

    def _for_point(self, x: Tree) -> Self:
        if isinstance(self.rows, OnDask):
            if isinstance(at_point(lambda x: sum(map(mg.sum, flatten(x)[0])), x), Tensor):
                raise TypeError("a derivative cannot be traced through Dask workers; give the problem to minimize")
        elif self.in_one_piece or self._block_size(None) >= self.n:
            return self
        layout = Layout.like(x)
        survey = self.survey(layout)
        return self.in_blocks(layout, survey, is_sampled=survey.writes_state)

    def relative_weights(self, block: Batch) -> Any:
        return 1.0 if self.weights is None else block[-1]

    def pass_cost(self, size: int) -> tuple[int, float]:
        arithmetic = self.n * (1e-9 * (self.width + 10) + 1e-10 * size)  # each parameter meets each row
        scheduling = 0.02 + 0.002 * self.rows.chunks if isinstance(self.rows, OnDask) else 0.0  # a graph, each task
        return math.ceil(self.n / self._block_size(None)), arithmetic + scheduling

    # Sampling

    def default_method(self, objective: "Objective", batch_size: int | None) -> methods.Method | methods.SearchMethod:
        if objective.layout.is_network and objective.penalty.smooth:
            method: methods.Method = methods.Adam()
        elif batch_size:
            method = methods.SVRG()
        else:
            return super().default_method(objective, batch_size)
        return methods.LocalSGD(method) if isinstance(self.rows, OnDask) else method

    def batch_size(self, asked: int | None, default: int | None) -> int | None:
        return asked or (default and min(default, self.n))

    def source(self, x: Leaves, batch_size: int, sampling: str, seed: int) -> Source:
        # A loop that reads the rows in place is tied to their number, which differs from piece to piece.
        return RowSource(self.rows, batch_size, sampling, seed, in_place=self.rows.is_plain and not self.is_piece)

    def row_gradients(self, layout: Layout, x: Leaves, batch: Batch) -> tuple[Leaves, Callable[[Leaves], Leaves]]:
        """Each row's gradient in its most compact form, and the linear function that adds such rows up."""
        gradient = mg.grad(lambda x, batch: self.total(layout.build(x), batch))
        if batch[0].shape[0] == 1:  # without vmap, the loss is free to branch on values
            return [leaf[None] for leaf in gradient(x, batch)], lambda rows: [leaf[0] for leaf in rows]
        each = mg.vmap(lambda *row: gradient(x, tuple(array[None] for array in row)))(*batch)
        return each, lambda rows: [leaf.sum(axis=0) for leaf in rows]

    def table_size(self, x: Leaves) -> int:
        """The bytes of `new_table`, found without making it."""
        one_row = copy.copy(self)
        one_row.n = 1
        return self.n * sum(table.nbytes for table in one_row.new_table(x))

    def new_table(self, x: Leaves) -> Leaves:
        """Zeros, with room for the `row_gradients` of all rows."""
        return [np.zeros((self.n, *leaf.shape), leaf.dtype) for leaf in x]

    def row_curvature(self, objective: "Objective", v: np.ndarray) -> float:
        return self.fold(partial(rowwise.steepest_curvature, objective, v), max)


def total_loss(loss: Callable[..., Any], weighted: bool, x: Tree, batch: Batch) -> Any:
    """The sum of the rows' losses, each times its weight."""
    rows = batch[0].shape[0]
    batch = tuple([copy_of(array) if type(array) is Tensor else array for array in batch])  # the loss may write to it
    values = alone(loss(x, *(batch[:-1] if weighted else batch)), "the loss must return one value a row")
    shape = np.shape(values)
    if shape == (rows,):
        return (values * batch[-1].astype(values.dtype) if weighted else values).sum()
    if shape == () and not weighted and values is not None:
        return values * rows
    allowed = "as there are weights" if weighted else "or their mean"
    raise ValueError(f"the loss must return one value a row, shape ({rows},), {allowed}; it returned shape {shape}")


def _like(array: np.ndarray, rows: int) -> np.ndarray:
    """So many rows of the array's shape and dtype, which take no memory."""
    return np.broadcast_to(np.zeros((), as_plain(np.zeros(1, array.dtype)).dtype), (rows, *array.shape[1:]))


def _relative(weights: np.ndarray) -> np.ndarray:
    """The weights scaled to mean 1, so that a uniformly drawn row gives an unbiased gradient."""
    if weights.ndim != 1:
        raise ValueError(f"weights must be one number a row, not of shape {weights.shape}")
    if weights.min() < 0 or not weights.any():
        raise ValueError("weights must not be negative, and not all zero")
    relative = weights.astype(np.float64)
    relative /= float(weights.max())
    relative /= float(relative.mean())
    return relative if chunks.is_chunked(relative) else as_rows("weights", relative)
