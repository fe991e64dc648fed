"""Buffers, strided views of them, the steps that use them, and their layout in one arena."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from minigrad.core.graph import Shape

ALIGNMENT = 64  # bytes: a cache line, and the widest vector
ARENA = 0  # the slot that holds the arena's address


@dataclass(eq=False)
class Buffer:
    """Memory at an offset from the address in a slot. The arena is one slot; each argument and result has its own."""

    nbytes: int
    slot: int = ARENA
    offset: int = 0
    merged_into: Buffer | None = None

    @property
    def root(self) -> Buffer:
        """The buffer that this one turned out to be."""
        root = self
        while root.merged_into is not None:
            root = root.merged_into
        if root is not self:
            self.merged_into = root
        return root


@dataclass(frozen=True)
class View:
    """An array inside a buffer. Offset and strides count elements."""

    buffer: Buffer
    dtype: np.dtype
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def new(cls, shape: Shape, dtype: np.dtype, slot: int = ARENA) -> View:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(Buffer(math.prod(shape) * dtype.itemsize, slot), dtype, shape, strides)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def layout(self) -> tuple[Any, ...]:
        """Equal for views that walk the same positions of their buffers in the same order."""
        return self.offset, self.dtype, [pair for pair in zip(self.shape, self.strides) if pair[0] != 1]

    @property
    def is_contiguous(self) -> bool:
        return self.layout[2] == View.new(self.shape, self.dtype).layout[2]

    @property
    def is_whole(self) -> bool:
        return self.is_contiguous and self.size * self.dtype.itemsize == self.buffer.nbytes

    def broadcast(self, shape: Shape) -> View:
        strides = tuple(0 if n == 1 else stride for n, stride in zip(self.shape, self.strides))
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(strides)) + strides)

    def transposed(self, axes: Sequence[int]) -> View:
        return replace(self, shape=tuple(self.shape[i] for i in axes), strides=tuple(self.strides[i] for i in axes))

    def sliced(self, window: Sequence[int | range]) -> View:
        lead = len(self.shape) - len(window)
        shape, strides, offset = self.shape[:lead], self.strides[:lead], self.offset
        for part, stride in zip(window, self.strides[lead:]):
            offset += stride * (part.start if isinstance(part, range) else part)
            if isinstance(part, range):
                shape, strides = (*shape, len(part)), (*strides, stride * part.step)
        return replace(self, shape=shape, strides=strides, offset=offset)

    def along(self, axis: int, part: int | range) -> View:
        return self.sliced([part, *map(range, self.shape[axis:][1:])])

    def reshaped(self, shape: Shape) -> View | None:
        """The view in another shape, or None if that takes a copy. NumPy knows, given an array that is never read."""
        try:
            strides = as_strided(np.empty(1, np.uint8), self.shape, self.strides).reshape(shape, copy=False).strides
        except ValueError:
            return None
        return replace(self, shape=shape, strides=strides)


@dataclass
class Split:
    """How a loop is cut into pieces that can run at the same time."""

    level: int  # of the loop that is cut, which is also the place of its length among the step's numbers
    length: int  # of a piece; the last may be shorter
    pieces: int
    moves: list[int]  # for each array, the bytes from one piece to the next

    @classmethod
    def of(cls, level: int, total: int, least: int, multiple: int, strides: Sequence[int]) -> Split:
        """Pieces of at least `least` turns, in multiples. `strides` are the bytes that each array moves in a turn."""
        length = least + -least % multiple
        return cls(level, length, -(-total // length), [length * stride for stride in strides])


@dataclass(eq=False)
class Step:
    """One call: of a kernel, given by its source, or of a Python function of the arrays."""

    code: str | Callable[..., None]
    reads: list[View]
    writes: list[View]
    numbers: list[int] = field(default_factory=list)
    errors: list[Callable[[], Exception]] = field(default_factory=list)  # for the statuses 1, 2, … of the kernel
    in_place: bool = False  # it reads each element before it writes the same one
    copies: bool = False
    split: Split | None = None
    keeps: list[View] = field(default_factory=list)  # not arguments, but needed until this step
    jumps_to: Step | None = None  # the step that opened the loop which this one closes

    @property
    def views(self) -> list[View]:
        return self.reads + self.writes + self.keeps

    @property
    def is_native(self) -> bool:
        """Whether the driver never returns to Python for it. A shared step may, to call helper threads."""
        return isinstance(self.code, str) and self.split is None

    @property
    def is_idle(self) -> bool:
        """Whether it copies something onto itself."""
        source, target = self.reads[:1], self.writes[:1]
        return self.copies and source[0].buffer.root is target[0].buffer.root and source[0].layout == target[0].layout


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


def lay_out(steps: Sequence[Step]) -> int:
    """Give each buffer of the arena the lowest offset that is free during its life. Returns the arena's size."""
    lifetimes = Lifetimes(steps)
    deaths: dict[int, list[tuple[int, int]]] = defaultdict(list)
    taken: list[tuple[int, int]] = []
    size = now = 0
    for buffer, born in lifetimes.first.items():
        if buffer.slot != ARENA or not buffer.nbytes:
            continue
        for time in range(now, born):
            for span in deaths.pop(time, ()):
                del taken[bisect.bisect_left(taken, span)]
        now, length, buffer.offset = born, -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT, 0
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
