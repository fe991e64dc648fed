"""`x[index]`: NumPy's forms of index, resolved into the ops of `indexing`, and the views that they give."""

from __future__ import annotations

import math
import operator
from functools import lru_cache
from typing import Any

import numpy as np

from minigrad.core.graph import Node, Shape, apply, is_traced
from minigrad.core.tensor import Array, Tensor, as_tensor, bind, unchanged, wrap
from minigrad.ops.base import register
from minigrad.ops.drafts import is_small_part
from minigrad.ops.indexing import (
    SCATTER,
    SLICE,
    TAKE,
    UPDATE,
    Window,
    checked_index,
    kept_shape,
    numpy_index,
    positions_of,
)
from minigrad.ops.pointwise import astype
from minigrad.ops.shapes import RESHAPE, broadcast_to, moveaxis, reshape
from minigrad.ops.views import View, is_written_in_parts, read_from_base, strided, strides_of, view_of


def _parse_item(item: object) -> Any:
    """One item of an index as None, Ellipsis, a slice, an int, a boolean array or an int64 Tensor."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, (int, np.integer)) and not isinstance(item, bool):
        return operator.index(item)
    array = as_tensor(item)
    if array.dtype.kind == "b":
        return array._known("a mask, whose result has a shape that depends on values")
    if array.dtype.kind == "f" and (array.size or not isinstance(item, (list, tuple))):
        raise IndexError(f"an index must be an integer, a slice or an array of integers or booleans, not {array.dtype}")
    if array is item and not array.shape and not array.node.tags and not is_traced(array.node):
        return int(array)
    if array.dtype == np.uint64:  # the cast must not turn a huge index into a negative one
        array = array.clip(max=2**63 - 1)
    return astype(array, np.int64)


def as_items(index: object) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _plain_window(index: object, shape: Shape) -> Window | None:
    """The window of an index that has only slices and integers in bounds. Most have, so this is kept cheap."""
    items = index if type(index) is tuple else (index,)
    if len(items) > len(shape):
        return None
    window: list[Any] = list(_whole(shape))
    for axis, item in enumerate(items):
        if type(item) is slice or (type(item) is int and -shape[axis] <= item < shape[axis]):
            window[axis] = window[axis][item]
        else:
            return None
    return tuple(window)


@lru_cache(maxsize=1024)
def _whole(shape: Shape) -> Window:
    return tuple(map(range, shape))


class Index:
    """A NumPy index, resolved against a shape."""

    def __init__(self, index: object, shape: Shape) -> None:
        self.shape: list[int] = []  # of the array, once it has the new axes
        self.parts: list[Any] = []  # for each of those axes, a range, an int or a Tensor
        self.axes: list[int] = []  # those that are indexed by Tensors
        self.place = 0  # of the axes that these make, in the result
        self.has_ellipsis = False
        self.is_basic = True  # whether NumPy would give a view or a scalar; a 0-d Tensor stands for an integer
        if (window := _plain_window(index, shape)) is not None:
            self.shape, self.parts = list(shape), list(window)
        else:
            self._resolve(as_items(index), shape)

    def _resolve(self, given: tuple[Any, ...], shape: Shape) -> None:
        items = [_parse_item(item) for item in given]
        used = sum(x.ndim if isinstance(x, np.ndarray) else x is not None and x is not Ellipsis for x in items)
        ellipses = sum(item is Ellipsis for item in items)
        if used > len(shape) or ellipses > 1:
            raise IndexError(f"too many indices for an array of shape {shape}")
        arrays = [(old, new) for old, new in zip(given, items) if isinstance(new, (Tensor, np.ndarray))]
        self.is_basic = all(
            isinstance(old, Tensor) and isinstance(new, Tensor) and not new.shape for old, new in arrays
        )
        self.has_ellipsis = bool(ellipses)
        advanced = []  # the positions of the advanced items, among which NumPy counts integers too
        lengths = iter(shape)
        for position, item in enumerate(items if ellipses else [*items, ...]):
            if arrays and isinstance(item, (Tensor, np.ndarray, int)):
                advanced.append(position)
            if item is None:
                self._add(1, slice(None))
            elif item is Ellipsis:
                for _ in range(len(shape) - used):
                    self._add(next(lengths), slice(None))
            elif isinstance(item, np.ndarray):
                covered = tuple(next(lengths) for _ in item.shape)
                if covered != item.shape:
                    raise IndexError(f"a mask of shape {item.shape} does not match axes of shape {covered}")
                for length, rows in zip(covered or (1,), np.nonzero(np.atleast_1d(item))):
                    self._add(length, as_tensor(rows))
            else:
                self._add(next(lengths), as_tensor(np.int64(item)) if arrays and isinstance(item, int) else item)
        self.axes = [axis for axis, part in enumerate(self.parts) if isinstance(part, Tensor)]
        # The gathered axes replace adjacent advanced items, and otherwise come first.
        if advanced and advanced[-1] - advanced[0] < len(advanced):
            self.place = self.axes[0]

    def _add(self, length: int, item: slice | int | Tensor) -> None:
        self.shape.append(length)
        if isinstance(item, slice):
            self.parts.append(range(length)[item])
            return
        if isinstance(item, int) or not is_traced(item.node):
            known = np.asarray(item if isinstance(item, int) else item.node.value)
            if (outside := (known < -length) | (known >= length)).any():
                raise IndexError(f"index {np.extract(outside, known)[0]} is out of bounds for an axis of size {length}")
        self.parts.append(item % length if isinstance(item, int) else item)

    def rows_shape(self) -> Shape:
        """That of the advanced indices together."""
        shapes = [self.parts[axis].shape for axis in self.axes]
        try:
            return np.broadcast_shapes(*shapes) if shapes else ()
        except ValueError:
            raise IndexError(f"index arrays of shapes {shapes} could not be broadcast together") from None

    def selected_shape(self) -> Shape:
        sliced = [len(part) for part in self.parts if type(part) is range]
        return (*sliced[: self.place], *self.rows_shape(), *sliced[self.place :])

    def selected_size(self) -> int:
        return math.prod(self.selected_shape())

    def window(self) -> Window:
        """What the slices and integers keep. The axes that Tensors index stay whole."""
        return tuple([range(n) if isinstance(part, Tensor) else part for n, part in zip(self.shape, self.parts)])

    def rows(self, lengths: list[int]) -> Tensor:
        """The advanced indices as one, into the flattened array whose axes have these lengths."""
        self.rows_shape()
        terms = [
            checked_index(self.parts[axis], self.shape[axis]) * math.prod(lengths[axis + 1 :]) for axis in self.axes
        ]
        return sum(terms[1:], terms[0])

    def placed(self, gathered: Tensor, ndim: int) -> Tensor:
        """Move the first axes, which the advanced indices made, to where NumPy has them."""
        if not self.place or not ndim:
            return gathered
        return moveaxis(gathered, range(ndim), range(self.place, self.place + ndim))

    def positions(self) -> Array:
        """Where the selected elements lie in the flattened array."""
        sliced = positions_of(self.shape, [0 if isinstance(part, Tensor) else part for part in self.parts])
        if not self.axes:
            return sliced
        rows = self.rows(self.shape)
        return self.placed(np.add.outer(rows, sliced), rows.ndim)

    def view(self, x: Tensor) -> Tensor:
        """The selected elements of a basic index, as a view."""
        has_new_axes = len(self.shape) > x.ndim
        if has_new_axes:
            x = reshape(x, tuple(self.shape))
        window = self.window()
        if window != _whole(x.shape) or not (self.axes or has_new_axes):
            x = view_of(x, _Sliced(window), kept_shape(window))
        for axis in reversed(self.axes):
            x = view_of(x, _Picked(axis, self.parts[axis]), x.shape[:axis] + x.shape[axis + 1 :])
        return x

    def take(self, x: Tensor) -> Tensor:
        """A copy of the selected elements: first a slice, then rows of a table that has the indexed axes in front."""
        window = self.window()
        x = x if x.shape == tuple(self.shape) else reshape(x, self.shape)
        x = x if window == tuple(map(range, self.shape)) else bind(SLICE, x, window=window)
        if not self.axes:
            return unchanged(x)
        count = len(self.axes)
        table = x if self.axes == list(range(count)) else moveaxis(x, self.axes, range(count))
        if count == 1:
            rows = self.parts[self.axes[0]]
        else:
            rows = self.rows([n if axis in self.axes else 1 for axis, n in enumerate(self.shape)])
            table = reshape(table, (math.prod(table.shape[:count]), *table.shape[count:]))
        return self.placed(bind(TAKE, table, rows), rows.ndim)

    def fitted(self, values: Tensor) -> Tensor:
        """Values to write, in the shape of the selection."""
        shape = self.selected_shape()
        while values.ndim > len(shape) and values.shape[0] == 1:
            values = values[0]
        return values if values.shape == shape else broadcast_to(values, shape)

    def _selects_rows(self, shape: Shape) -> bool:
        """Whether an integer or a Tensor indexes the first axis, and the others stay whole."""
        if not shape or tuple(self.shape) != shape or self.axes not in ([], [0]):
            return False
        return type(self.parts[0]) is not range and self.parts[1:] == list(map(range, shape[1:]))

    def updated(self, x: Tensor, values: Tensor, add: bool = False) -> Tensor:
        """A copy of x in which the selected elements are `fitted` values of x's dtype, or have had them added."""
        if not self.axes and not add and not is_small_part(values.size, x.size):
            window = tuple(self.parts)
            if window == tuple(map(range, self.shape)):
                return _reshaped(unchanged(values), x.shape)
            return _reshaped(bind(UPDATE, _reshaped(x, tuple(self.shape)), values, window=window), x.shape)
        if self._selects_rows(x.shape):
            return bind(SCATTER, x, self.parts[0], values, add=add)
        return scattered(x, self.positions(), values, add)


def scattered(x: Tensor, positions: Array, values: Tensor, add: bool = False) -> Tensor:
    """A copy of x after a write to these positions of the flattened array."""
    return _reshaped(bind(SCATTER, _reshaped(x, (x.size,)), positions, values, add=add), x.shape)


def _reshaped(x: Tensor, shape: Shape) -> Tensor:
    """Cheaper than `reshape`, as it makes no view."""
    return x if x.shape == shape else bind(RESHAPE, x, shape=shape)


class _Sliced(View):
    __slots__ = ("window",)
    has_sparse_cotangent = True

    def __init__(self, window: Window) -> None:
        self.window = window

    def read(self, parent: Node) -> Node:
        return apply(SLICE, (parent,), {"window": self.window})

    def of_array(self, parent: np.ndarray) -> np.ndarray:
        return parent[numpy_index(self.window)]

    def locate(self, positions: Array) -> Array:
        axes = list(zip(self.window, strides_of(self.parent.shape)))
        offset = sum(stride * (part.start if isinstance(part, range) else part) for part, stride in axes)
        strides = [stride * part.step for part, stride in axes if isinstance(part, range)]
        return strided(positions, self.shape, strides, offset)

    def put(self, values: Tensor) -> Tensor:
        return Index(numpy_index(self.window)[1:], self.parent.shape).updated(self.parent, values)


class _Picked(View):
    """One axis, indexed by an integer that may be traced."""

    __slots__ = ("axis", "row")

    def __init__(self, axis: int, row: Tensor) -> None:
        self.axis = axis
        self.row = row

    def read(self, parent: Node) -> Node:
        table = moveaxis(wrap(parent), self.axis, 0) if self.axis else wrap(parent)
        return bind(TAKE, table, self.row).node

    def of_array(self, parent: np.ndarray) -> np.ndarray:
        return parent[(slice(None),) * self.axis + (0, ...)]

    def locate(self, positions: Array) -> Array:
        strides = strides_of(self.parent.shape)
        offset = checked_index(self.row, self.parent.shape[self.axis]) * strides.pop(self.axis)
        return strided(positions, self.shape, strides, offset)

    def put(self, values: Tensor) -> Tensor:
        return Index((slice(None),) * self.axis + (self.row,), self.parent.shape).updated(self.parent, values)


@register()
def getitem(x: Tensor, index: object) -> Tensor:
    """`x[index]`: a view if the index is basic, but a copy for one element and for an advanced index."""
    window = _plain_window(index, x._shape)
    if window is not None:  # the commonest cases, kept cheap
        if shape := kept_shape(window):
            return view_of(x, _Sliced(window), shape)
        if x._source is None:
            return wrap(apply(SLICE, (x.node,), {"window": window}))
    selection = Index(index, x._shape)
    if selection.is_basic and (selection.has_ellipsis or range in map(type, selection.parts)):
        return selection.view(x)
    if is_written_in_parts(x) and is_small_part(selection.selected_size(), x.size):
        return read_from_base(x, selection.positions())
    return selection.take(x)


def shows(view: Tensor, x: Tensor, selection: Index) -> bool:
    """Whether a Tensor is the view `x[selection]`, as in the second half of `x[i] += v`."""
    how = view._source
    if not isinstance(how, (_Sliced, _Picked)) or how.parent is not x or len(selection.shape) != x.ndim:
        return False
    if isinstance(how, _Sliced):
        return not selection.axes and how.window == selection.window()
    is_same_row = selection.axes == [how.axis] and selection.parts[how.axis].node is how.row.node
    return is_same_row and selection.window() == tuple(map(range, x.shape))


@register()
def unstack(x: Tensor, *, axis: int = 0) -> tuple[Tensor, ...]:
    return tuple(moveaxis(x, axis, 0) if axis else x)
