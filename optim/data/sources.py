"""Where each step's rows, noise and step size come from.

Everything random is drawn in fixed blocks, each from a generator seeded by (seed, block). What step k
sees is then a function of k alone, whatever the backend and wherever the run was cut.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from operator import length_hint
from typing import Any

import numpy as np

from optim.data.checks import as_dense, as_plain, as_table, column_names, in_order, is_plain, is_sparse
from optim.leaves import Leaves
from optim.problems.base import Batch, FiniteSum, Noisy, Problem, Stream
from optim.schedules import Schedule

Draws = dict[str, Any]  # trees of arrays with one entry a step

_BLOCK = 2**15  # row numbers in a block. Changing a block size changes every seeded run.
_BLOCK_NUMBERS = 2**19  # numbers in a block of rows or of noise


class Blocks:
    """An endless table, made `size` rows at a time by `make(block) -> tuple of arrays`."""

    def __init__(self, make: Callable[[int], Batch], size: int) -> None:
        self.make, self.size = make, size
        self.latest: tuple[int, Batch] = (-1, ())

    def take(self, start: int, stop: int) -> Batch:
        parts = []
        for block in range(start // self.size, (stop - 1) // self.size + 1):
            if self.latest[0] != block:
                self.latest = block, self.make(block)
            offset = block * self.size
            parts.append(tuple(array[max(start - offset, 0) : stop - offset] for array in self.latest[1]))
        return _join(parts)


def timetable(name: str, schedule: float | Schedule, start: int, stop: int) -> np.ndarray:
    """The values of a number or a schedule at these steps. It is asked about no others: a callback may change it."""
    if not callable(schedule):
        return np.full(stop - start, schedule, np.float64)
    try:
        steps = np.append(np.arange(start, stop, dtype=np.float64), start)  # never one alone, which would pass an `if`
        with np.errstate(all="ignore"):
            values = np.asarray(schedule(steps), np.float64)
        is_elementwise = values.shape == steps.shape and math.isclose(values[0], schedule(start), rel_tol=1e-9)
    except Exception:  # it branches on k, say. A real fault comes back when it is called step by step.
        is_elementwise = False
    values = values[:-1] if is_elementwise else np.array([schedule(k) for k in range(start, stop)], np.float64)
    if values.shape != (stop - start,):
        raise ValueError(f"the schedule for {name} must return one number")
    if not (valid := np.isfinite(values) & (values >= 0)).all():
        k = int(np.argmin(valid))
        raise ValueError(f"{name} must be finite and not negative, but is {values[k]} at step {start + k}")
    return values


class Source:
    """Supplies the steps with data. This base supplies all of it to every step."""

    most_steps = _BLOCK  # in one draw, to bound its memory
    fixed: Batch = ()  # arrays that the steps read in place

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.batch_size, self.columns = problem.n, problem.columns

    def draw(self, start: int, count: int, compiled: bool = False) -> tuple[int, Draws]:
        """How many of these steps there is data for, and what they need. Asking again gives the same."""
        return count, {}

    def head(self) -> Batch:
        """The first rows of a stream."""
        return ()

    def batch(self, draw: Draws, fixed: Batch) -> Batch:
        """The batch of one step, from its entry of the draws."""
        return draw.get("batch", fixed)


class NoiseSource(Source):
    """The noise of a `Noisy` problem."""

    def __init__(self, problem: Noisy, x: Leaves, batch_size: int, seed: int) -> None:
        super().__init__(problem)
        self.batch_size = batch_size
        self.sigma = problem.sigma
        steps = self.most_steps = max(_BLOCK // sum(leaf.size for leaf in x), 1)

        def make(block: int) -> Batch:
            rng = np.random.default_rng([seed, block])
            return tuple(rng.standard_normal((steps, *leaf.shape)).astype(leaf.dtype) for leaf in x)

        self.noise = Blocks(make, steps)

    def draw(self, start: int, count: int, compiled: bool = False) -> tuple[int, Draws]:
        sigma = timetable("sigma", self.sigma, start, start + count) / math.sqrt(self.batch_size)
        return count, {"noise": list(self.noise.take(start, start + count)), "sigma": sigma}


class RowSource(Source):
    """Rows of a finite sum. With `mark_repeats`, each also says whether it is its first copy in the batch."""

    def __init__(self, problem: FiniteSum, batch_size: int, sampling: str, seed: int, mark_repeats: bool) -> None:
        super().__init__(problem)
        self.rows_at, self.batch_size = problem.rows, batch_size
        self.mark_repeats = mark_repeats and batch_size > 1
        n = problem.n
        size = n * math.ceil(_BLOCK / n) if sampling == "shuffle" else _BLOCK
        self.rows = Blocks(partial(_row_numbers, sampling, n, size, seed), size)
        self.most_steps = max(_BLOCK // batch_size, 1)
        if all(is_plain(array) for array in problem.data):
            self.fixed = problem.data
        self.dense_width = sum(math.prod(array.shape[1:]) for array in problem.data)

    def draw(self, start: int, count: int, compiled: bool = False) -> tuple[int, Draws]:
        gathers = compiled and not self.fixed  # kernels cannot read these arrays in place, so they get copies
        if gathers:
            count = min(count, max(_BLOCK_NUMBERS // (self.dense_width * self.batch_size), 1))
        (rows,) = self.rows.take(start * self.batch_size, (start + count) * self.batch_size)
        draws = {"rows": rows.reshape(count, self.batch_size)}
        if self.mark_repeats:
            draws["first"] = _first_copies(draws["rows"])
        if gathers:
            draws["batch"] = _by_step(as_dense(self.rows_at(rows)), count)
        return count, draws

    def batch(self, draw: Draws, fixed: Batch) -> Batch:
        if "batch" in draw:
            return draw["batch"]
        return tuple(array[draw["rows"]] for array in fixed) if fixed else self.rows_at(draw["rows"])


class FreshSource(Source):
    """Rows that come in chunks, each of which must be like the first."""

    like: Batch = ()  # some of the first rows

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

    def __init__(self, problem: Stream, batch_size: int, seed: int) -> None:
        super().__init__(problem)
        self.batch_size, self.seed = batch_size, seed
        self.sample: Any = problem.sample
        width = sum(array[0].size for array in self._sample(2, 0))
        size = min(max(_BLOCK_NUMBERS // max(width, 1), 1), _BLOCK // 2)
        self.rows = Blocks(partial(self._sample, size), size)
        self.most_steps = max(size // batch_size, 1)

    def _sample(self, n: int, block: int) -> Batch:
        chunk = self.checked(self.sample(np.random.default_rng([self.seed, block]), n))
        if len(chunk[0]) != n:
            raise ValueError(f"sample(rng, n) must return n rows, but returned {len(chunk[0])} for n = {n}")
        return chunk

    def head(self) -> Batch:
        return self.rows.take(0, min(self.rows.size, 1024))

    def draw(self, start: int, count: int, compiled: bool = False) -> tuple[int, Draws]:
        rows = self.rows.take(start * self.batch_size, (start + count) * self.batch_size)
        return count, {"batch": _by_step(rows, count)}


class ChunkSource(FreshSource):
    """Rows from an iterable of chunks, cut into batches without regard to where the chunks end."""

    def __init__(self, problem: Stream, batch_size: int) -> None:
        super().__init__(problem)
        self.batch_size = batch_size
        chunks: Any = problem.sample
        self.chunks: Iterator[Any] = iter(chunks)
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

    def head(self) -> Batch:
        return self.like

    def draw(self, start: int, count: int, compiled: bool = False) -> tuple[int, Draws]:
        wanted = start * self.batch_size
        while True:
            passed = min(wanted - self.position, len(self.held[0]))
            self.held, self.position = tuple(array[passed:] for array in self.held), self.position + passed
            if len(self.held[0]) >= self.batch_size:
                count = min(count, len(self.held[0]) // self.batch_size)
                return count, {"batch": _by_step(tuple(array[: count * self.batch_size] for array in self.held), count)}
            self.held = tuple(array.copy() for array in self.held)  # a reader may refill its buffer
            if (chunk := self._next_chunk()) is None:  # the last batch is short
                return (1, {"batch": _by_step(self.held, 1)}) if len(self.held[0]) else (0, {})
            self.held = _join([self.held, chunk]) if len(self.held[0]) else chunk


def _row_numbers(sampling: str, n: int, size: int, seed: int, block: int) -> Batch:
    if sampling == "order":
        return (np.arange(block * size, (block + 1) * size) % n,)
    rng = np.random.default_rng([seed, block])
    if sampling == "replace":
        return (rng.integers(n, size=size),)
    epochs = np.tile(np.arange(n), (size // n, 1))
    return (rng.permuted(epochs, axis=1, out=epochs).ravel(),)


def _first_copies(rows: np.ndarray) -> np.ndarray:
    order = np.argsort(rows, axis=1, kind="stable")
    is_new = np.diff(np.take_along_axis(rows, order, axis=1), axis=1, prepend=-1) != 0
    first = np.empty(rows.shape, bool)
    np.put_along_axis(first, order, is_new, axis=1)
    return first


def _join(parts: list[Batch]) -> Batch:
    return parts[0] if len(parts) == 1 else tuple(np.concatenate(arrays) for arrays in zip(*parts))


def _by_step(rows: Batch, count: int) -> Batch:
    return tuple(array.reshape(count, len(array) // count, *array.shape[1:]) for array in rows)


def _as_tuple(chunk: Any) -> Batch:
    return tuple(chunk) if isinstance(chunk, tuple | list) else (chunk,)
