"""Where each step's rows, noise and step size come from.

Everything random is drawn in fixed blocks, each from a generator seeded by (seed, block). What step k
sees is then a function of k alone, whatever the backend and wherever the run was cut.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

import numpy as np

import minigrad as mg
from optim.schedules import Schedule

Batch = tuple[Any, ...]  # rows of each array, followed by their weights if there are any
Draws = dict[str, Any]  # trees of arrays with one entry a step

BLOCK = 2**15  # row numbers in a block. Changing a block size changes every seeded run.
BLOCK_NUMBERS = 2**19  # numbers in a block of rows, which then stays in the processor's cache
RECENT = 32  # batches, from which running statistics are estimated anew


class Source:
    """Supplies the steps with data. This base gives every step the same batch, `fixed`.

    A subclass overrides `draw`. Of what it draws, a step reads "batch", a tuple of arrays; "noise", which is
    added to the gradient times "sigma"; and "rows", the row numbers, where a rule keeps a table.
    """

    most_steps = BLOCK  # in one draw, to bound its memory
    expected_steps = math.inf  # until the data ends
    in_order = False  # whether it starts at the top of its data, also in a run that continues another
    in_blocks = False  # whether each step takes a full pass instead, block by block
    serves_states = False  # whether x has States, as batch norm does, which takes no lone row and needs `recent`
    epochs = 0  # how often an iterable is to be read, if that was asked for
    runs_users_code = False  # whether a draw may change what the loss reads
    is_cut_short = False  # whether it has given a last batch that a longer run would not
    columns: Sequence[list[Any] | None] = ()  # their names, where only the first rows tell

    def __init__(self, batch_size: int, fixed: Batch = ()) -> None:
        self.batch_size, self.fixed = batch_size, fixed  # the steps read `fixed` in place

    def draw(self, start: int, count: int, compiled: bool = False) -> tuple[int, Draws]:
        """How many of these steps there is data for, and what they need. Asking again gives the same."""
        return count, {}

    def head(self) -> Batch:
        """The first rows of a stream."""
        return ()

    def recent(self, stop: int) -> list[Batch]:
        """The batches of the last few steps before this one."""
        draws = [self.draw(step, 1, compiled=True)[1] for step in range(max(stop - RECENT, 0), stop)]
        batches = [self.batch(mg.tree_map(itemgetter(0), draw), self.fixed) for draw in draws]
        return batches if draws and draws[0].keys() & {"rows", "batch"} else batches[:1]

    def epochs_at(self, steps: int) -> float:
        """How often an iterable has been read through after so many steps."""
        return 0.0

    def batch(self, draw: Draws, fixed: Batch) -> Batch:
        """The batch of one step, from its entry of the draws."""
        return draw.get("batch", fixed)


class Blocks:
    """An endless table, made `size` rows at a time by `make(block) -> tuple of arrays`."""

    def __init__(self, make: Callable[[int], Batch], size: int) -> None:
        self.make, self.size = make, size
        self.latest: tuple[int, Batch] = (-1, ())

    def steps_left(self, start: int, batch_size: int) -> int:
        """How many batches from there fit in the block, and so need no copy. At least one."""
        return max((self.size - start % self.size) // batch_size, 1)

    def take(self, start: int, stop: int) -> Batch:
        parts = []
        for block in range(start // self.size, (stop - 1) // self.size + 1):
            if self.latest[0] != block:
                self.latest = block, self.make(block)
            offset = block * self.size
            parts.append(tuple(array[max(start - offset, 0) : stop - offset] for array in self.latest[1]))
        return join(parts)


def constant(value: float, count: int) -> np.ndarray:
    """The same value for each step. A long table is kept, since fresh memory would cost a tenth of a short step."""
    return _long_constant(value)[:count] if 1024 < count <= BLOCK else np.full(count, value, np.float64)


@lru_cache(maxsize=4)
def _long_constant(value: float) -> np.ndarray:
    table = np.full(BLOCK, value, np.float64)
    table.flags.writeable = False
    return table


def timetable(name: str, schedule: float | Schedule, start: int, stop: int) -> np.ndarray:
    """The values of a number or a schedule at these steps. It is asked about no others: a callback may change it."""
    if not callable(schedule):
        return constant(float(schedule), stop - start)
    try:
        steps = np.append(np.arange(start, stop, dtype=np.float64), start)  # never one alone, which would pass an `if`
        with np.errstate(all="ignore"):
            values = np.asarray(schedule(steps), np.float64)
        is_elementwise = values.shape == steps.shape and all(
            math.isclose(values[k - start], schedule(k), rel_tol=1e-9) for k in {start, stop - 1}
        )
    except Exception:  # it branches on k, say. A real fault comes back when it is called step by step.
        is_elementwise = False
    values = values[:-1] if is_elementwise else np.array([schedule(k) for k in range(start, stop)], np.float64)
    if values.shape != (stop - start,):
        raise ValueError(f"the schedule for {name} must return one number")
    if not (valid := np.isfinite(values) & (values >= 0)).all():
        k = int(np.argmin(valid))
        raise ValueError(f"{name} must be finite and not negative, but is {values[k]} at step {start + k}")
    return values


def join(parts: list[Batch]) -> Batch:
    return parts[0] if len(parts) == 1 else tuple(np.concatenate(arrays) for arrays in zip(*parts))


def by_step(rows: Batch, count: int) -> Batch:
    return tuple(array.reshape(count, len(array) // count, *array.shape[1:]) for array in rows)
