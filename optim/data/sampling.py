"""Drawing batches from a fixed set of rows."""

import math
from functools import lru_cache, partial

import numpy as np

from optim.data.checks import as_dense
from optim.data.rows import Table
from optim.data.sources import BLOCK, BLOCK_NUMBERS, Batch, Blocks, Draws, Source, by_step


class RowSource(Source):
    """Draws row numbers. The steps read those rows `in_place`, or else get copies."""

    def __init__(self, table: Table, batch_size: int, sampling: str, seed: int, in_place: bool) -> None:
        super().__init__(batch_size, table.data if in_place else ())
        self.table = table
        self.in_order = sampling == "order"
        size = table.n * math.ceil(BLOCK / table.n) if sampling == "shuffle" else BLOCK
        self.numbers = None if self.in_order else Blocks(partial(_block, sampling, table.n, size, seed), size)
        self.most_steps = max(BLOCK // batch_size, 1)

    def draw(self, start: int, count: int, compiled: bool = False) -> tuple[int, Draws]:
        gathers = compiled and not self.fixed
        if gathers:
            width = sum(math.prod(array.shape[1:]) for array in self.table.data)
            count = min(count, max(BLOCK_NUMBERS // (width * self.batch_size), 1))
        first = start * self.batch_size
        if self.numbers is None:
            rows = np.arange(first, first + count * self.batch_size) % self.table.n
        else:
            count = min(count, self.numbers.steps_left(first, self.batch_size))
            (rows,) = self.numbers.take(first, first + count * self.batch_size)
        draws: Draws = {"rows": rows.reshape(count, self.batch_size)}
        if gathers:
            draws["batch"] = by_step(as_dense(self.table[rows]), count)
        return count, draws

    def batch(self, draw: Draws, fixed: Batch) -> Batch:
        if "batch" in draw:
            return draw["batch"]
        return tuple(array[draw["rows"]] for array in fixed) if fixed else self.table[draw["rows"]]


def _block(sampling: str, n: int, size: int, seed: int, block: int) -> Batch:
    """Short runs on equally many rows all draw the same first block, which would take longer than their steps."""
    is_kept = block == 0 and size <= 2 * BLOCK
    return (_kept_row_numbers if is_kept else _row_numbers)(sampling, n, size, seed, block)


def _row_numbers(sampling: str, n: int, size: int, seed: int, block: int) -> Batch:
    rng = np.random.default_rng([seed, block])
    if sampling == "replace":
        numbers = rng.integers(n, size=size)
    else:
        epochs = np.tile(np.arange(n), (size // n, 1))
        numbers = rng.permuted(epochs, axis=1, out=epochs).ravel()
    numbers.setflags(write=False)
    return (numbers,)


_kept_row_numbers = lru_cache(maxsize=4)(_row_numbers)
