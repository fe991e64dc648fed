"""An expectation over fresh rows, and how the rows are read."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import length_hint
from typing import Any

import numpy as np

import minigrad as mg
from optim import methods
from optim.data.checks import as_plain, as_table, column_names, in_order, is_sparse
from optim.data.sources import BLOCK, BLOCK_NUMBERS, Batch, Blocks, Draws, Source, by_step, join
from optim.leaves import Layout, Leaves, as_tensor
from optim.penalties import Penalty
from optim.problems.base import Load, Problem, as_function, as_penalty
from optim.problems.sums import FEW_ROWS, FiniteSum, total_loss, try_on_rows
from optim.schedules import power


class Stream(Problem):
    """The expected loss on fresh rows, plus a penalty.

    `sample(rng, n)` returns a tuple of arrays of n new rows, drawn from the NumPy generator `rng` and from
    nothing else. Or `sample` is an iterable of such tuples, of any lengths, which is read once.
    """

    is_exact, is_endless = False, True

    def __init__(
        self, loss: Callable[..., Any], sample: Callable[..., Any] | Iterable[Any], penalty: Penalty | None = None
    ) -> None:
        if not callable(sample) and not isinstance(sample, Iterable):
            raise TypeError(f"sample must be a function sample(rng, n) or an iterable of chunks, not {sample!r}")
        if isinstance(sample, tuple) and any(isinstance(chunk, np.ndarray) for chunk in sample):
            raise TypeError("sample is one chunk, not an iterable of them: wrap it in a list, or use a FiniteSum")
        self.loss = as_function("loss", loss)
        self.sample, self.runs_dry = sample, not callable(sample)
        self.penalty = as_penalty(penalty)
        self.total = partial(total_loss, loss, False)

    def blocks(self, rows: int | None = None) -> Iterator[Batch]:
        raise TypeError("a Stream has no fixed rows to evaluate; put a sample of it in a FiniteSum")

    def first_blocks(self, head: Batch, rows: int | None) -> Iterator[Batch]:
        yield tuple(array[:rows] for array in head)

    def default_method(self, objective: Any, batch_size: int | None) -> Any:
        is_network = objective.layout.is_network and objective.penalty.smooth
        return methods.Adam() if is_network else super().default_method(objective, batch_size)

    def batch_size(self, asked: int | None, default: int | None) -> int | None:
        if not (asked or default):
            raise ValueError("this method uses all rows at every step, and a Stream has no end; use SGD or Adam")
        return asked or default

    def source(self, x: Leaves, batch_size: int, sampling: str, seed: int) -> Source:
        sample = self.sample
        return SampleSource(sample, batch_size, seed) if callable(sample) else ChunkSource(sample, batch_size)

    def sample_of(self, rows: int) -> FiniteSum:
        """A fixed sample that stands in for the population."""
        if not callable(self.sample):
            raise ValueError("a Stream over an iterable is read only once; put a sample of its rows in a FiniteSum")
        return FiniteSum(self.loss, *_as_tuple(self.sample(np.random.default_rng(0), rows)), penalty=self.penalty)

    def stand_in(self, head: Batch = ()) -> Problem:
        return FiniteSum(self.loss, *head, penalty=self.penalty) if head else self.sample_of(4096)

    def try_loss(self, points: Callable[[], Iterator[Any]], head: Batch) -> Load:
        few = tuple(array[:FEW_ROWS] for array in head)
        return try_on_rows(self.loss, points, [few, head]) if self.has_objective else Load()


class Equation(Stream):
    """E h(x, *batch) = 0, the problem of `find_root`. h stands in for the loss and for its gradient."""

    has_objective, saved_as = False, "Equation"

    def __init__(self, h: Callable[..., Any], sample: Callable[..., Any] | Iterable[Any]) -> None:
        super().__init__(h, sample)
        self.total = lambda x, batch: h(x, *batch)

    def default_method(self, objective: Any, batch_size: int | None) -> Any:
        return methods.Averaged(methods.SGD(power(1.0, 0.6)), weights="linear")

    def gradient(self, layout: Layout, x: Leaves, batch: Batch) -> tuple[Any, Leaves]:
        h = layout.structure.leaves_of(self.total(layout.build(x), batch))
        means = [_mean_row(part, leaf, len(batch[0])) for part, leaf in zip(h, x)]
        return mg.concatenate([part.reshape(-1) for part in means]), means

    def stand_in(self, head: Batch = ()) -> Problem:
        raise TypeError("an equation has no objective, and so no smoothness constants")


class FreshSource(Source):
    """Rows that come in chunks, each of which must be like the first."""

    like: Batch = ()  # some of the first rows

    def head(self) -> Batch:
        return self.like

    def checked(self, chunk: Any) -> Batch:
        """The chunk as plain arrays, with the columns and the types of the first."""
        arrays = _as_tuple(chunk)
        if not arrays or any(is_sparse(array) for array in arrays):
            raise TypeError("a stream must give tuples of dense arrays")
        if not self.like:
            self.columns = column_names(arrays)
        elif len(arrays) == len(self.like):
            arrays = tuple(map(in_order, arrays, self.columns))
        named = {f"the stream's array {i + 1}": array for i, array in enumerate(arrays)}
        arrays = tuple(map(as_plain, as_table(named)))
        self.like = self.like or tuple(array[:1024].copy() for array in arrays)
        shapes, expected = ([array.shape[1:] for array in rows] for rows in (arrays, self.like))
        if shapes != expected:
            raise ValueError(f"the rows of the stream changed shape, from {expected} to {shapes}")
        cast = tuple(array.astype(first.dtype, copy=False) for array, first in zip(arrays, self.like))
        if any(new.dtype.kind != "f" and not np.array_equal(new, array) for new, array in zip(cast, arrays)):
            raise ValueError("the stream began with integers and went on with other numbers; make it floats throughout")
        return cast


class SampleSource(FreshSource):
    """Fresh rows from a function `sample(rng, n)`."""

    def __init__(self, sample: Callable[..., Any], batch_size: int, seed: int) -> None:
        super().__init__(batch_size)
        self.sample, self.seed = sample, seed
        width = sum(array[0].size for array in self._sample(2, 0))
        size = min(max(BLOCK_NUMBERS // max(width, 1), 1), BLOCK // 2)
        self.rows = Blocks(partial(self._sample, size), size)
        self.most_steps = max(size // batch_size, 1)
        self.like = tuple(array.copy() for array in self.rows.take(0, min(size, 1024)))

    def _sample(self, n: int, block: int) -> Batch:
        chunk = self.checked(self.sample(np.random.default_rng([self.seed, block]), n))
        if len(chunk[0]) != n:
            raise ValueError(f"sample(rng, n) must return n rows, but returned {len(chunk[0])} for n = {n}")
        return chunk

    def draw(self, start: int, count: int, compiled: bool = False) -> tuple[int, Draws]:
        count = min(count, self.rows.steps_left(start * self.batch_size, self.batch_size))
        rows = self.rows.take(start * self.batch_size, (start + count) * self.batch_size)
        return count, {"batch": by_step(rows, count)}


class ChunkSource(FreshSource):
    """Rows from an iterable of chunks, cut into batches without regard to where the chunks end."""

    in_order = True

    def __init__(self, chunks: Iterable[Any], batch_size: int) -> None:
        super().__init__(batch_size)
        self.chunks = iter(chunks)
        first = self._next_chunk()
        if first is None:
            raise ValueError("the stream is empty; an iterator can be read only once")
        self.expected_steps = (1 + length_hint(self.chunks, 2**40)) * len(first[0]) // batch_size
        self.held, self.position = first, 0  # the rows in hand, and how many came before them

    def _next_chunk(self) -> Batch | None:
        for chunk in self.chunks:
            if any(np.shape(array)[:1] != (0,) for array in _as_tuple(chunk)):
                return self.checked(chunk)
        return None

    def draw(self, start: int, count: int, compiled: bool = False) -> tuple[int, Draws]:
        wanted = start * self.batch_size
        spare = 2 if self.joins_last and self.batch_size > 1 else 0  # rows that show a batch not to be the last
        while True:
            passed = min(wanted - self.position, len(self.held[0]))
            self.held, self.position = tuple(array[passed:] for array in self.held), self.position + passed
            if (ready := len(self.held[0]) - spare) >= self.batch_size:
                count = min(count, ready // self.batch_size)
                return count, {"batch": by_step(tuple(array[: count * self.batch_size] for array in self.held), count)}
            self.held = tuple(array.copy() for array in self.held)  # a reader may refill its buffer
            if (chunk := self._next_chunk()) is None:  # the last batch is short, or has one row more
                taken = 1 if spare and start else 0
                return (1, {"batch": by_step(self.held, 1)}) if len(self.held[0]) > taken else (0, {})
            self.held = join([self.held, chunk]) if len(self.held[0]) else chunk


def _mean_row(h: Any, x: Any, rows: int) -> Any:
    h = as_tensor(h).astype(x.dtype)
    if h.shape == (rows, *x.shape) or (x.size == 1 and h.shape == (rows,)):
        return h.reshape(rows, *x.shape).mean(axis=0)
    if h.shape != x.shape:
        raise ValueError(f"h must return one value like x for each row, shape {(rows, *x.shape)}, not {h.shape}")
    return h


def _as_tuple(chunk: Any) -> Batch:
    return tuple(chunk) if isinstance(chunk, tuple | list) else (chunk,)
