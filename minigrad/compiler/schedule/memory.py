"""The lifetimes of buffers, and their layout in one arena."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from minigrad.compiler.cpu.ir import ARENA
from minigrad.compiler.kernels.steps import Step
from minigrad.compiler.kernels.views import ALIGNMENT, Buffer, View
from minigrad.core.graph import Shape


class Lifetimes:
    """The first and the last of some steps to touch each buffer."""

    def __init__(self, steps: Sequence[Step], survivors: Iterable[View] = ()) -> None:
        self.steps = steps
        self.first: dict[Buffer, int] = {}
        self.last: dict[Buffer, int] = {}
        for time, step in enumerate(steps):
            for view in step.views:
                self.first.setdefault(view.buffer.root, time)
                self.last[view.buffer.root] = time
        self.last.update((view.buffer.root, len(steps)) for view in survivors)

    def overwrite(self, old: Buffer, new: Buffer) -> bool:
        """Put the new buffer in the place of the old, if nothing needs the old one by then."""
        born, dies = self.first[new], self.last.get(old, -1)
        if dies == born:
            step = self.steps[born]
            layouts = [view.layout for view in step.views if view.buffer.root in (old, new)]
            if not step.in_place or any(layout != layouts[0] for layout in layouts):
                return False
        if dies > born:
            return False
        new.merged_into, self.last[old] = old, self.last[new]
        return True


def lay_out(steps: Sequence[Step], slot: int = ARENA) -> int:
    """Give each buffer of a slot the lowest offset that is free during its life. Returns the bytes that they need."""
    lifetimes = Lifetimes(steps)
    deaths: dict[int, list[tuple[int, int]]] = defaultdict(list)
    taken: list[tuple[int, int]] = []
    size = now = 0
    for buffer, born in lifetimes.first.items():
        if buffer.slot != slot or not buffer.nbytes:
            continue
        for time in range(now, born):
            for span in deaths.pop(time, ()):
                del taken[bisect.bisect_left(taken, span)]
        now, length, buffer.offset = born, -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT, 0
        if length % 2048 == 0:  # a loop over several such arrays would use the same few lines of the cache for all
            length += 5 * ALIGNMENT
        if len(taken) > 256:  # look for a gap only among the highest buffers, so that planning stays linear
            buffer.offset = taken[-257][1]
        for start, stop in taken[-256:]:
            if buffer.offset + length <= start:
                break
            buffer.offset = stop
        span = (buffer.offset, buffer.offset + length)
        bisect.insort(taken, span)
        deaths[lifetimes.last[buffer]].append(span)
        size = max(size, span[1])
    return size


def aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """An array that starts at a cache line, so that no vector straddles two."""
    nbytes = math.prod(shape) * dtype.itemsize
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + nbytes].view(dtype).reshape(shape)
