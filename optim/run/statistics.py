"""Running statistics, such as batch norm's, for a point that no step has visited.

The States of a run follow its iterates. An average of those has other activations, so it needs statistics of its own
(Izmailov et al., 2018). A State is a running statistic if a pass moves it part of the way towards some value:
new = keep·old + (1 − keep)·target. Two passes from different old values show `keep`, and then each pass its target.
"""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from optim.data.sources import Batch
from optim.leaves import FIXED, Leaves
from optim.problems.objective import Objective

Point = TypeVar("Point")
_ROUNDING = 1e-5  # of `keep` in float32. A counter keeps all of its value, and what is overwritten none


def estimated_at(
    objective: Objective, x: np.ndarray, iterate: np.ndarray, cells: Leaves, batches: list[Batch]
) -> Leaves:
    """The cells of the iterate, where each running statistic that depends on x has its mean target on these batches."""

    def after_pass(number: int, point: np.ndarray, old: Leaves) -> Leaves:
        key = objective.seed, FIXED, 0, number
        return objective.terms.cells_after(batches[number], objective.layout.split(point), old, key)

    return estimated_by(after_pass, x, iterate, cells, len(batches))


@np.errstate(all="ignore")
def estimated_by(
    after_pass: Callable[[int, Point, Leaves], Leaves], x: Point, iterate: Point, cells: Leaves, count: int
) -> Leaves:
    """The same, where `after_pass(number, point, old)` gives the cells after a pass over one of `count` batches."""
    shifted = [cell + 1 + abs(cell) if cell.dtype.kind == "f" else cell for cell in cells]
    from_shifted = after_pass(0, x, shifted)
    at_iterate = after_pass(0, iterate, cells)
    passes = [after_pass(number, x, cells) for number in range(count)]
    estimates = list(cells)
    for i, old in enumerate(cells):
        new = [after[i] for after in passes]
        if old.dtype.kind != "f" or np.array_equal(new[0], at_iterate[i]):
            continue
        keep = (from_shifted[i] - new[0].astype(np.float64)) / (shifted[i] - old)
        follows_rows = len(new) == 1 or not np.array_equal(new[0], new[-1])
        if np.all(abs(keep) < 1 - _ROUNDING) and (follows_rows or np.all(keep > _ROUNDING)):
            target = (np.mean(new, axis=0, dtype=np.float64) - keep * old) / (1 - keep)
            is_rounding = abs(target) <= _ROUNDING * abs(old) / (1 - keep)  # which must not make a variance negative
            estimates[i] = np.where(is_rounding, np.copysign(target, old), target).astype(old.dtype)
    return estimates
