"""Arrays that a function closes over become inputs of its graph, which compiled code reads where they lie.

An op copies a NumPy array that it is given, and the graph would hold that copy as a constant: one for each trace, and
blind to later changes. So each constant that is such a copy, or a view of one, is traced back to its array.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from minigrad.core.graph import Node, Spec
from minigrad.core.tensor import Tensor
from minigrad.transforms.guards.checks import Guards, Ref
from minigrad.transforms.guards.contents import SHARED_BYTES

FEW_ELEMENTS = 16  # so small an array stays a constant, which the compiler can fold


class _Copy(NamedTuple):
    value: np.ndarray
    source: np.ndarray  # the array, or a view of it
    array: Ref


class Layout(NamedTuple):
    """How a view is made from one whose axes go forward through memory, each with a smaller stride than the last."""

    flips: tuple[slice, ...]
    order: tuple[int, ...]
    shape: tuple[int, ...]

    def is_plain(self, shape: tuple[int, ...]) -> bool:
        is_in_order = list(self.order) == sorted(self.order)
        return shape == self.shape and is_in_order and not any(flip.step for flip in self.flips)

    def restore(self, plain: Tensor) -> Tensor:
        x = plain
        if list(self.order) != sorted(self.order):
            x = x.transpose(*np.argsort(self.order).tolist())
        if x.shape != self.shape:
            x = np.broadcast_to(x, self.shape)  # type: ignore[assignment]
        return x[self.flips] if any(flip.step for flip in self.flips) else x


def _straightened(view: np.ndarray) -> tuple[np.ndarray, Layout]:
    flips = tuple(slice(None, None, -1) if stride < 0 else slice(None) for stride in view.strides)
    forward = view[flips][tuple(slice(None) if stride else slice(1) for stride in view.strides)]
    order = sorted(range(view.ndim), key=lambda axis: -forward.strides[axis])
    order = list(range(view.ndim)) if forward.flags.c_contiguous else order
    return forward.transpose(order), Layout(flips, tuple(order), view.shape)


def _owner(array: np.ndarray) -> int:
    """The id of the array whose memory a view shows."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return id(array)


def _is_same(a: np.ndarray, b: np.ndarray) -> bool:
    return (a.ctypes.data, a.shape, a.strides, a.dtype) == (b.ctypes.data, b.shape, b.strides, b.dtype)


def _lies_in(view: np.ndarray, array: np.ndarray) -> bool:
    """Whether `_view` can make the one from the other."""
    if view.dtype != array.dtype or not array.flags.forc:
        return _is_same(view, array)
    low, high = np.lib.array_utils.byte_bounds(view)
    return array.ctypes.data <= low and high <= array.ctypes.data + array.nbytes


def _view(array: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    return np.ndarray(shape, array.dtype, array.ravel("K"), offset, strides)


class References:
    """The arrays that a call reaches, and the copies that its trace has made of them."""

    def __init__(self, guards: Guards, arrays: list[Ref], only_written: set[Hashable]) -> None:
        self.only_written = only_written
        self.guards = guards
        self.shared: set[Ref] = set()  # the arrays that have become inputs
        self._copies: dict[int, list[_Copy]] = {}  # by the owner of their memory
        self._loaded: dict[tuple[object, ...], Ref] = {}
        for ref in arrays:  # an op takes a read-only array, or the value of a Tensor, as it is
            self._copies.setdefault(_owner(ref.value), []).append(_Copy(ref.value, ref.value, ref))

    def copied(self, value: np.ndarray, source: np.ndarray) -> None:
        arrays = [copy.array for copy in self._copies.get(_owner(source), ()) if copy.value is copy.array.value]
        arrays = [ref for ref in arrays if ref.value is source] or arrays
        array = next((ref for ref in arrays if _lies_in(source, ref.value)), None)
        if array is not None and value.dtype == source.dtype and _owner(value) != _owner(source):
            self._copies.setdefault(_owner(value), []).append(_Copy(value, source, array))

    def _origin(self, constant: Node) -> _Copy | None:
        value = constant.value
        if not isinstance(value, np.ndarray) or value.size <= FEW_ELEMENTS or constant.tags:
            return None
        for copy in self._copies.get(_owner(value), ()):
            # To gather a scattered array at each call costs more than to compare it, if that can be done whole.
            is_in_place = copy.source.flags.forc and _straightened(value)[0].flags.c_contiguous
            is_worth = is_in_place or copy.array.value.nbytes > SHARED_BYTES
            if is_worth and _lies_in(value, copy.value) and (copy.value is copy.source or _is_intact(copy)):
                return copy
        return None

    def __contains__(self, constant: Node) -> bool:
        return self._origin(constant) is not None

    def input_for(self, constant: Node) -> tuple[Ref, Spec, Layout | None]:
        """What a check must fetch for a constant, and how the graph gets the constant's layout from that."""
        copy = self._origin(constant)
        assert copy is not None
        if copy.array not in self.shared:
            self.shared.add(copy.array)
            self.guards.require(f"{copy.array}.strides == {copy.array.value.strides}", copy.array)
        base = self._load_view(copy.array, copy.array.value, copy.source)
        if copy.source.strides != copy.value.strides:
            base = self._load(("copy", base), f"{base}.copy('K')", copy.value, base.name)
        plain, layout = _straightened(constant.value) if copy.value.flags.forc else (constant.value, None)
        return self._load_view(base, copy.value, plain), Spec(plain.shape, plain.dtype), layout

    def _load_view(self, ref: Ref, array: np.ndarray, view: np.ndarray) -> Ref:
        """Fetch the view that lies in `ref` as `view` lies in `array`."""
        if _is_same(view, array):
            return ref
        place = view.ctypes.data - array.ctypes.data, view.shape, view.strides
        expression = f"{self.guards.constant(_view)}({ref}, *{place})"
        return self._load((ref, place), expression, _view(ref.value, *place), ref.name)

    def _load(self, key: tuple[object, ...], expression: str, value: np.ndarray, name: str) -> Ref:
        if key not in self._loaded:
            self._loaded[key] = self.guards.load(expression, value, name)
        return self._loaded[key]


def _is_intact(copy: _Copy) -> bool:
    """Whether a copy has the layout that a check would give it, and the function has not written to its source."""
    is_alike = copy.value.strides == copy.source.strides or all(copy.source.strides)
    return is_alike and np.array_equal(copy.value, copy.source, equal_nan=copy.value.dtype.kind == "f")
