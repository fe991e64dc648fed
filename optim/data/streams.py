"""Reading fresh rows: from a function that samples them, or from an iterable of chunks."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import length_hint

import numpy as np

from optim.data.checks import as_plain, as_table, column_names, in_order
from optim.data.rows import Data, Nesting, take_apart
from optim.data.sources import BLOCK, BLOCK_NUMBERS, RECENT, Batch, Blocks, Draws, Source, by_step, join

HEAD_ROWS = 1024


def arguments_of(chunk: Data) -> tuple[Data, ...]:
    """What a chunk gives the loss. An array or a dict alone is one argument."""
    return tuple(chunk) if isinstance(chunk, tuple | list) else (chunk,)


class FreshSource(Source):
    """Rows that come in chunks, each of which must be like the first."""

    runs_users_code = True
    like: Batch = ()  # some of the first rows
    nesting: Nesting | None = None

    def head(self) -> Batch:
        return self.like

    def checked(self, chunk: Data) -> Batch:
        """The chunk as plain arrays, in the order and with the columns and the dtypes of the first."""
        named, nesting = take_apart(arguments_of(chunk))
        if not named:
            raise TypeError("a stream must give tuples of arrays")
        if not self.like:
            self.names, self.nesting = list(named), nesting
            self.columns = column_names(named.values())
        elif named.keys() != set(self.names):
            raise ValueError(f"the stream's chunks changed from {self.names} to {list(named)}")
        table = {f"the stream's {name}": in_order(named[name], own) for name, own in zip(self.names, self.columns)}
        arrays = tuple(as_plain(array[:]) for array in as_table(table))
        self.like = self.like or tuple(array[:HEAD_ROWS].copy() for array in arrays)
        if any(array.ndim != first.ndim for array, first in zip(arrays, self.like)):
            raise _changed_shape(self.like, arrays)
        cast = tuple(array.astype(first.dtype, copy=False) for array, first in zip(arrays, self.like))
        if any(new.dtype.kind != "f" and not np.array_equal(new, array) for new, array in zip(cast, arrays)):
            raise ValueError("the stream began with integers and went on with other numbers; make it floats throughout")
        return cast


class SampleSource(FreshSource):
    """Fresh rows from a function `sample(rng, n)`."""

    def __init__(self, sample: Callable[[np.random.Generator, int], Data], batch_size: int, seed: int) -> None:
        super().__init__(batch_size)
        self.sample = sample
        self.seed = seed
        width = sum(array[0].size for array in self._sample(2, 0))
        size = min(max(BLOCK_NUMBERS // max(width, 1), 1), BLOCK // 2)
        self.rows = Blocks(partial(self._sample, size), size)
        self.most_steps = max(size // batch_size, 1)
        self.like = tuple(array.copy() for array in self.rows.take(0, min(size, HEAD_ROWS)))

    def _sample(self, n: int, block: int) -> Batch:
        chunk = self.checked(self.sample(np.random.default_rng([self.seed, block]), n))
        if len(chunk[0]) != n:
            raise ValueError(f"sample(rng, n) must return n rows, but returned {len(chunk[0])} for n = {n}")
        if row_shapes(chunk) != row_shapes(self.like):
            raise _changed_shape(self.like, chunk)
        return chunk

    def draw(self, start: int, count: int, compiled: bool = False) -> tuple[int, Draws]:
        count = min(count, self.rows.steps_left(start * self.batch_size, self.batch_size))
        rows = self.rows.take(start * self.batch_size, (start + count) * self.batch_size)
        return count, {"batch": by_step(rows, count)}


class ChunkSource(FreshSource):
    """Rows from an iterable of chunks. A batch runs on into the next chunk, unless its rows have another shape."""

    in_order = True

    def __init__(self, chunks: Iterable[Data], batch_size: int) -> None:
        super().__init__(batch_size)
        self.epoch_rows = math.inf  # known once the iterable has been read through
        self.chunks = self._read(chunks)
        first = next(self.chunks, None)
        if first is None:
            raise ValueError("the stream is empty; an iterator can be read only once")
        self.expected_steps = (length_hint(chunks, 2**40) or 1) * len(first[0]) // batch_size
        self.held = first  # the rows in hand
        self.waiting: Batch | None = None  # a chunk that has been read, and cannot join them
        self.step = 0  # that takes the first of the rows in hand
        self.used_rows = 0  # before that step
        self.used: deque[Batch] = deque(maxlen=RECENT)

    def _read(self, chunks: Iterable[Data]) -> Iterator[Batch]:
        epoch = 0
        while epoch < max(self.epochs, 1):
            rows = 0
            for chunk in chunks:
                if not all(map(_is_empty, take_apart(arguments_of(chunk))[0].values())):
                    batch = self.checked(chunk)
                    rows += len(batch[0])
                    yield batch
            if epoch and not rows:
                raise ValueError("the stream gave no rows when it was read again, so it cannot take epochs")
            self.epoch_rows, epoch = rows, epoch + 1

    def draw(self, start: int, count: int, compiled: bool = False) -> tuple[int, Draws]:
        self._skip_to(start)
        ready, size = self._ready()
        count = min(count, ready)
        # A run with more epochs would fill this batch up.
        self.is_cut_short |= self.epochs > 0 and self.waiting is None and size not in (0, self.batch_size)
        return count, {"batch": by_step(tuple(array[: count * size] for array in self.held), count)} if count else {}

    def recent(self, stop: int) -> list[Batch]:
        self._skip_to(stop)
        return list(self.used)

    def epochs_at(self, steps: int) -> float:
        self._skip_to(steps)
        return self.used_rows / self.epoch_rows

    def _skip_to(self, step: int) -> None:
        while self.step < step and (ready := self._ready())[0]:
            count, size = min(step - self.step, ready[0]), ready[1]
            for start in range(0, count * size, size)[-RECENT:] if self.serves_states else ():
                self.used.append(tuple(array[start : start + size].copy() for array in self.held))
            self.held = tuple(array[count * size :] for array in self.held)
            self.step += count
            self.used_rows += count * size

    def _ready(self) -> tuple[int, int]:
        """Read on until a batch is in hand. Returns how many are, and their size."""
        spare = 2 if self.serves_states and self.batch_size > 1 else 0  # rows that show a batch not to be the last
        while (count := len(self.held[0])) - spare < self.batch_size:
            if self.waiting is None:
                self.held = tuple(array.copy() for array in self.held)  # a reader may refill its buffer
                self.waiting = next(self.chunks, None)
            if self.waiting is None or (count and row_shapes(self.waiting) != row_shapes(self.held)):
                return min(count, 1), count  # a short batch, or one with a row more
            self.held = join([self.held, self.waiting]) if count else self.waiting
            self.waiting = None
        return (count - spare) // self.batch_size, self.batch_size


def _is_empty(array: Data) -> bool:
    return len(array) == 0 if isinstance(array, list | tuple) else getattr(array, "shape", ())[:1] == (0,)


def row_shapes(batch: Batch) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in batch]


def _changed_shape(first: Batch, now: Batch) -> ValueError:
    return ValueError(f"the rows of the stream changed shape, from {row_shapes(first)} to {row_shapes(now)}")
