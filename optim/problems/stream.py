"""An expectation over fresh rows."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

import minigrad as mg
from minigrad import Tensor
from optim import methods
from optim.data.rows import Data, Streamed, on_arrays
from optim.data.sources import Batch, Source
from optim.data.streams import ChunkSource, SampleSource, arguments_of
from optim.leaves import Layout, Leaves, Tree, as_tensor
from optim.penalties import Penalty
from optim.problems.base import Problem, as_function, as_penalty
from optim.problems.sums import FiniteSum, total_loss
from optim.problems.survey import MORE_TRIAL_ROWS, Loss, Survey, remembered, survey_rows
from optim.schedules import power

if TYPE_CHECKING:
    from optim.problems.objective import Objective

Sample = Callable[[np.random.Generator, int], Data] | Iterable[Data]


class Stream(Problem):
    """The expected loss on fresh rows, plus a penalty.

    `sample(rng, n)` returns a tuple of arrays of n new rows, drawn from the NumPy generator `rng` and from nothing
    else. Or `sample` is an iterable of such tuples, which is read in constant memory. Its end is the budget, unless
    it can be iterated again and is given `epochs`.

    Chunks may have any lengths, and may differ in their further axes, as padded sequences do. A batch is short where
    those change, and at the end; if x holds States, as batch norm does, a lone last row joins the batch before it.
    Keys of dicts and columns of data frames are matched by name with those of the first chunk.
    """

    rows: Streamed
    is_exact = False

    def __init__(self, loss: Loss, sample: Sample, penalty: Penalty | None = None) -> None:
        if not callable(sample) and not isinstance(sample, Iterable):
            raise TypeError(f"sample must be a function sample(rng, n) or an iterable of chunks, not {sample!r}")
        is_tuple_of_arrays = isinstance(sample, tuple) and any(isinstance(chunk, np.ndarray) for chunk in sample)
        if is_tuple_of_arrays or isinstance(sample, dict):
            raise TypeError("sample is one chunk, not an iterable of them: wrap it in a list, or use a FiniteSum")
        self.loss = self.row_loss = as_function("loss", loss)
        self.rows = Streamed(sample)
        self.penalty = as_penalty(penalty)
        self.total = self._total(loss)

    @property
    def sample(self) -> Sample:
        return self.rows.sample

    def _total(self, row_loss: Loss) -> Callable[[Tree, Batch], Any]:
        return partial(total_loss, row_loss, False)

    def blocks(self, rows: int | None = None) -> Iterator[Batch]:
        raise TypeError("a Stream has no fixed rows to evaluate; put a sample of it in a FiniteSum")

    def first_blocks(self, head: Batch, rows: int | None) -> Iterator[Batch]:
        yield tuple(array[:rows] for array in head)

    def survey(self, layout: Layout, head: Batch = ()) -> Survey:
        n = len(head[0])
        rows = tuple(array[np.arange(MORE_TRIAL_ROWS) * n // MORE_TRIAL_ROWS] for array in head)
        return remembered(self.loss, self.total, layout, head, partial(survey_rows, self.row_loss, layout, rows, n))

    def default_method(self, objective: "Objective", batch_size: int | None) -> methods.Method | methods.SearchMethod:
        is_network = objective.layout.is_network and objective.penalty.smooth
        return methods.Adam() if is_network else super().default_method(objective, batch_size)

    def batch_size(self, asked: int | None, default: int | None) -> int | None:
        if not (asked or default):
            raise ValueError("this method uses all rows at every step, and a Stream has no end; use SGD or Adam")
        return asked or default

    def source(self, x: Leaves, batch_size: int, sampling: str, seed: int) -> Source:
        sample = self.sample
        source = SampleSource(sample, batch_size, seed) if callable(sample) else ChunkSource(sample, batch_size)
        # Only the first chunk tells whether the arrays come in dicts or tuples.
        self.row_loss = on_arrays(self.loss, source.nesting)
        self.total = self._total(self.row_loss)
        return source

    def sample_of(self, rows: int) -> FiniteSum:
        """A fixed sample that stands in for the population."""
        if not callable(self.sample):
            raise ValueError("a Stream over an iterable is read only once; put a sample of its rows in a FiniteSum")
        return FiniteSum(self.loss, *arguments_of(self.sample(np.random.default_rng(0), rows)), penalty=self.penalty)

    def stand_in(self, head: Batch = ()) -> Problem:
        return FiniteSum(self.row_loss, *head, penalty=self.penalty) if head else self.sample_of(4096)


class Equation(Stream):
    """E h(x, *batch) = 0, the problem of `find_root`. h stands in for the loss and for its gradient."""

    saved_as = "Equation"

    def _total(self, row_loss: Loss) -> Callable[[Tree, Batch], Any]:
        return lambda x, batch: row_loss(x, *batch)

    def survey(self, layout: Layout, head: Batch = ()) -> Survey:
        return Problem.survey(self, layout, head)

    def default_method(self, objective: "Objective", batch_size: int | None) -> methods.Method:
        return methods.Averaged(methods.SGD(power(1.0, 0.6)), weights="linear")

    def gradient(self, layout: Layout, x: Leaves, batch: Batch) -> tuple[Any, Leaves]:
        h = layout.structure.leaves_of(self.total(layout.build(x), batch))
        means = [_mean_row(part, leaf, len(batch[0])) for part, leaf in zip(h, x)]
        return mg.concatenate([part.reshape(-1) for part in means]), means

    def stand_in(self, head: Batch = ()) -> Problem:
        raise TypeError("an equation has no objective, and so no smoothness constants")


def _mean_row(h: Any, x: Tensor, rows: int) -> Tensor:
    h = as_tensor(h).astype(x.dtype)
    if h.shape == (rows, *x.shape) or (x.size == 1 and h.shape == (rows,)):
        return h.reshape(rows, *x.shape).mean(axis=0)
    if h.shape != x.shape:
        raise ValueError(f"h must return one value like x for each row, shape {(rows, *x.shape)}, not {h.shape}")
    return h
