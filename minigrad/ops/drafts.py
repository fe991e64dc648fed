"""Small writes to a large array that cost no copy of it, although no value ever changes.

The result of a write takes over the memory of the array that was written to, which keeps only a note of how to undo
the write. A loop of writes never looks back, so it takes linear time and memory. Whoever does look back gets a copy
with the writes undone. These are the version arrays of Baker (1991).
"""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minigrad.core.graph import Shape

NOTE_COST = 128  # the elements that can be copied in about the time and memory of one note
SPARSE_COST = 16  # roughly, of reaching one element by its index, in elements of a pass over the array


def is_small_part(size: int, whole: int) -> bool:
    """Whether so many elements are better handled alone than by a pass over the whole array."""
    return whole > 2 * NOTE_COST and SPARSE_COST * size <= whole


@dataclass(eq=False, slots=True)
class _Version:
    memory: Any  # an array, or None once the next version has taken it
    lock: threading.Lock  # one for all versions that hand the memory on, since threads may share a Tensor
    credit: int  # elements that may yet be written in place. A fresh copy then ends the chain of notes
    undo: Any = None  # the next version, the shape that it wrote in, the rows, and what they held

    def restored(self) -> np.ndarray:
        """This version's own memory. The caller holds the lock."""
        if self.memory is None:
            version, notes = self, []
            while version.memory is None:
                version, *note = version.undo
                notes.append(note)
            memory = version.memory.copy()
            for shape, rows, old in reversed(notes):
                memory.reshape(shape)[rows] = old
            self.memory, self.undo = memory, None
        return self.memory


class Draft(np.lib.mixins.NDArrayOperatorsMixin):
    """The value of a write. It can be reshaped and read in small parts; for anything else it becomes a plain array."""

    def __init__(self, version: _Version, shape: Shape, dtype: np.dtype) -> None:
        self.version, self.shape, self.dtype = version, shape, dtype
        self.ndim, self.size = len(shape), math.prod(shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        with self.version.lock:
            self.version.credit = 0  # the memory is seen from outside, so it must never be written again
            return np.array(self.version.restored().reshape(self.shape), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **kwargs: object) -> Any:
        return getattr(ufunc, method)(*(x.__array__() if type(x) is Draft else x for x in args), **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__array__(), name)

    def __getitem__(self, index: Any) -> Any:
        with self.version.lock:
            part = self.version.restored().reshape(self.shape)[index]
            if is_small_part(part.size, self.size):
                return part.copy()
            self.version.credit = 0
            return part

    def reshape(self, shape: Shape) -> Draft:
        """The same version in another shape."""
        return Draft(self.version, np.empty(self.shape, []).reshape(shape).shape, self.dtype)


def written(x: np.ndarray | Draft, rows: np.ndarray, values: np.ndarray, add: bool) -> np.ndarray | Draft:
    """x after `x[rows] = values` or `x[rows] += values`, as a new value."""
    rows, values = np.array(rows), np.asarray(values)
    cost = max(values.size, NOTE_COST)
    if type(x) is Draft:
        old = x.version
        with old.lock:
            if old.memory is not None and old.credit >= cost:
                table = old.memory.reshape(x.shape)
                new = _Version(table, old.lock, old.credit - cost)
                old.undo, old.memory = (new, x.shape, rows, table[rows]), None
                _write(table, rows, values, add)
                return Draft(new, x.shape, x.dtype)
    table = np.array(x, order="C")
    _write(table, rows, values, add)
    if is_small_part(values.size, table.size):
        return Draft(_Version(table, threading.Lock(), table.size), table.shape, table.dtype)
    return table


def _write(table: np.ndarray, rows: np.ndarray, values: np.ndarray, add: bool) -> None:
    if not add:  # flat and contiguous, so that NumPy writes in order and the last of repeated rows wins
        table[rows.ravel()] = np.ascontiguousarray(values).reshape(rows.size, *table.shape[1:])
    elif rows.ndim:
        np.add.at(table, rows, values)
    else:
        table[int(rows), ...] += values
