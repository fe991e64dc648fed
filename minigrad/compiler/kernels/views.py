"""Buffers, and strided views of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from minigrad.compiler.cpu.ir import ARENA
from minigrad.core.graph import Shape

ALIGNMENT = 64  # bytes: a cache line, and the widest vector


@dataclass(eq=False)
class Buffer:
    """Memory at an offset from the address in a slot. The arena is one slot; each argument and result has its own."""

    nbytes: int
    slot: int = ARENA
    offset: int = 0
    merged_into: Buffer | None = None
    value: np.ndarray | None = None  # of a small constant

    @property
    def root(self) -> Buffer:
        """The buffer that this one turned out to be."""
        root = self
        while root.merged_into is not None:
            root = root.merged_into
        if root is not self:
            self.merged_into = root
        return root


@lru_cache(maxsize=1024)
def _c_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class View(NamedTuple):
    """An array inside a buffer. Offset and strides count elements."""

    buffer: Buffer
    dtype: np.dtype
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def new(cls, shape: Shape, dtype: np.dtype, slot: int = ARENA) -> View:
        return cls(Buffer(math.prod(shape) * dtype.itemsize, slot), dtype, shape, _c_strides(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def layout(self) -> tuple[Any, ...]:
        """Equal for views that walk the same positions of their buffers in the same order."""
        return self.offset, self.dtype, [pair for pair in zip(self.shape, self.strides) if pair[0] != 1]

    @property
    def is_contiguous(self) -> bool:
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, _c_strides(self.shape)))

    @property
    def is_whole(self) -> bool:
        return self.is_contiguous and self.size * self.dtype.itemsize == self.buffer.nbytes

    @property
    def distinct(self) -> View:
        """The view without the axes along which it repeats itself."""
        return self.sliced([range(n) if stride and n != 1 else 0 for n, stride in zip(self.shape, self.strides)])

    def broadcast(self, shape: Shape) -> View:
        strides = tuple(0 if n == 1 else stride for n, stride in zip(self.shape, self.strides))
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(strides)) + strides)

    def transposed(self, axes: Sequence[int]) -> View:
        return self._replace(shape=tuple(self.shape[i] for i in axes), strides=tuple(self.strides[i] for i in axes))

    def sliced(self, window: Sequence[int | range]) -> View:
        lead = len(self.shape) - len(window)
        shape, strides, offset = self.shape[:lead], self.strides[:lead], self.offset
        for part, stride in zip(window, self.strides[lead:]):
            offset += stride * (part.start if isinstance(part, range) else part)
            if isinstance(part, range):
                shape, strides = (*shape, len(part)), (*strides, stride * part.step)
        return self._replace(shape=shape, strides=strides, offset=offset)

    def along(self, axis: int, part: int | range) -> View:
        return self.sliced([part, *map(range, self.shape[axis:][1:])])

    def reshaped(self, shape: Shape) -> View | None:
        """The view in another shape, or None if that takes a copy. NumPy knows, given an array that is never read."""
        if self.is_contiguous:
            return self._replace(shape=shape, strides=_c_strides(shape))
        try:
            strides = as_strided(np.empty(1, np.uint8), self.shape, self.strides).reshape(shape, copy=False).strides
        except ValueError:
            return None
        return self._replace(shape=shape, strides=strides)
