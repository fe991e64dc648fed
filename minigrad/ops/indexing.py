"""Indexing. All of NumPy's forms come down to a strided slice and a gather of rows, and their transposes."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from types import EllipsisType
from typing import Any

import numpy as np

from minigrad.core.arrays import Shaped, filled, or_zeros
from minigrad.core.graph import Node, Op, Patch, Shape, apply, is_traced
from minigrad.core.tensor import FUNCTIONS, Array, Tensor, as_tensor, bind, unchanged, wrap
from minigrad.ops.base import linear, primitive, register
from minigrad.ops.drafts import is_small_part, written
from minigrad.ops.pointwise import astype, require, where
from minigrad.ops.shapes import RESHAPE, broadcast_to, moveaxis, reshape, with_batch
from minigrad.ops.views import View, is_written_in_parts, read_from_base, strided, strides_of, view_of

Window = tuple[int | range, ...]  # what to keep of each of the last axes; unlike slices, ranges are hashable


@lru_cache(maxsize=1024)
def _numpy_index(window: Window) -> tuple[EllipsisType | slice | int, ...]:
    as_slice = lambda r: slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0)
    return (..., *[as_slice(part) if type(part) is range else part for part in window])


@lru_cache(maxsize=1024)
def _kept(window: Window) -> Shape:
    """The lengths of the axes that a window keeps."""
    return tuple([len(part) for part in window if type(part) is range])


def _sliced_shape(x: Shaped, window: Window) -> tuple[Shape, np.dtype]:
    return x.shape[: len(x.shape) - len(window)] + _kept(window), x.dtype


def _embedded_shape(x: Shaped, window: Window, shape: Shape) -> tuple[Shape, np.dtype]:
    return x.shape[: len(x.shape) - len(_kept(window))] + shape, x.dtype


def _embed(x: np.ndarray, window: Window, shape: Shape) -> np.ndarray:
    out = np.zeros(*_embedded_shape(x, window, shape))
    out[_numpy_index(window)] = x
    return out


def _lower_embed(to: Any, x: Any, window: Window, shape: Shape) -> Any:
    out = to.zeros()
    to.copy(x, out.sliced(window))
    return out


def _positions(shape: Sequence[int], parts: Sequence[int | range]) -> np.ndarray:
    """Where the elements that an integer or a range for each axis selects lie in the flattened array."""
    positions = np.zeros((), np.int64)
    for length, part in zip(shape, parts):
        steps = np.arange(part.start, part.stop, part.step) if isinstance(part, range) else part
        positions = np.add.outer(positions * length, steps)
    return np.asarray(positions)


def _transpose_slice(g: Array, x: Array, window: Window) -> Array | Patch:
    batch, shape = x.shape[: x.ndim - len(window)], x.shape[x.ndim - len(window) :]
    if not is_small_part(g.size, x.size):
        return bind(EMBED, g, window=window, shape=shape)
    parts = (*map(range, batch), *window)
    cut = 1  # the axes from here on are taken whole, and make up a row
    while parts[cut:] != tuple(map(range, x.shape[cut:])):
        cut += 1
    rows, table = _positions(x.shape[:cut], parts), (math.prod(x.shape[:cut]), *x.shape[cut:])
    return Patch(g, lambda total: bind(SCATTER, total.reshape(table), rows, g, add=True).reshape(x.shape))


SLICE: Op = linear(
    "slice",
    value=lambda x, window: x[_numpy_index(window)],
    infer=_sliced_shape,
    transpose=_transpose_slice,
    lower=lambda to, x, window: x.sliced(window),
)
EMBED: Op = linear(
    "embed",  # zeros, with x in the window
    value=_embed,
    infer=_embedded_shape,
    transpose=lambda g, x, window, shape: bind(SLICE, g, window=window),
    lower=_lower_embed,
)


def _update(x: np.ndarray, values: np.ndarray, window: Window) -> np.ndarray:
    out = np.array(x, order="C")
    out[_numpy_index(window)] = values
    return out


def _pull_update(
    g: Array, out: Array, inputs: Sequence[Array], wanted: Sequence[bool], window: Window
) -> list[Array | None]:
    to_x = bind(UPDATE, g, or_zeros(None, inputs[1]), window=window) if wanted[0] else None
    return [to_x, bind(SLICE, g, window=window) if wanted[1] else None]


def _lower_update(to: Any, x: Any, values: Any, window: Window) -> Any:
    out = to.copied(x)
    to.copy(values, out.sliced(window))
    return out


UPDATE: Op = Op(
    "update",  # a copy of x, with values in the window. For small parts of large arrays there is `SCATTER`
    value=_update,
    infer=lambda x, values, window: (x.shape, x.dtype),
    pull=_pull_update,
    push=lambda tangents, out, inputs, window: bind(UPDATE, *map(or_zeros, tangents, inputs), window=window),
    batch=lambda inputs, batched, size, window: bind(UPDATE, *with_batch(inputs, batched, size), window=window),
    lower=_lower_update,
)


def _checked(index: Tensor, length: int) -> Tensor:
    """Indices into an axis, known to be in bounds and counted from its start."""
    message = f"an index is out of bounds for an axis of size {length}"
    index = require(index, (index >= -length) & (index < length), message, IndexError)
    return where(index < 0, index + length, index)


def _merge_batch(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Stack the examples of a batch into one table, and shift each example's rows to match."""
    size, length = x.shape[:2]
    starts = (length * np.arange(size)).reshape((size,) + (1,) * (rows.ndim - 1))
    return reshape(x, (size * length, *x.shape[2:])), _checked(rows, length) + starts


def _batch_take(inputs: Sequence[Tensor], batched: Sequence[bool], size: int) -> Tensor:
    x, rows = inputs
    if not batched[1]:
        return moveaxis(bind(TAKE, moveaxis(x, 0, 1), rows), rows.ndim, 0)
    return bind(TAKE, *(_merge_batch(x, rows) if batched[0] else inputs))


TAKE: Op = linear(
    "take",  # x[rows]
    value=lambda x, rows: x[rows],
    infer=lambda x, rows: (rows.shape + x.shape[1:], x.dtype),
    transpose=lambda g, x, rows: Patch(g, lambda total: bind(SCATTER, total, rows, g, add=True)),
    batch=_batch_take,
    lower=lambda to, x, rows: to.take(x, rows),
)


def _take_flat(x: Array, positions: Array) -> Array:
    return bind(TAKE, x.reshape((x.size,)), positions)


def _transpose_gather(g: Array, x: Array, positions: Array) -> Patch:
    return Patch(g, lambda total: bind(SCATTER, total.reshape((x.size,)), positions, g, add=True).reshape(x.shape))


# Elements of the flattened array. As a reshape and a take, each read's cotangent would be spelled out in full.
GATHER: Op = Op(
    "gather",
    value=_take_flat,
    infer=lambda x, positions: (positions.shape, x.dtype),
    pull=lambda g, out, inputs, wanted: [_transpose_gather(g, *inputs), None],
    push=lambda tangents, out, inputs: bind(GATHER, tangents[0], inputs[1]),
    batch=lambda inputs, batched, size: _batch_gather(*inputs, batched, size),
    code=_take_flat,
)


def _batch_gather(x: Tensor, positions: Tensor, batched: Sequence[bool], size: int) -> Tensor:
    if not batched[0]:
        return bind(GATHER, x, positions)
    positions = with_batch([positions], batched[1:], size)[0]
    starts = math.prod(x.shape[1:]) * np.arange(size).reshape((size,) + (1,) * (positions.ndim - 1))
    return bind(GATHER, x, positions + starts)


def _last_writes(rows: Array, length: int) -> Array:
    """Which of the writes to these rows no later one overwrites."""
    if rows.size**2 <= length:  # so few are compared in pairs
        flat = rows.reshape(-1) % length
        return ~np.triu(flat[:, None] == flat, 1).any(1).reshape(rows.shape)
    order = np.arange(rows.size).reshape(rows.shape)  # write their numbers, and see which survive
    return bind(TAKE, bind(SCATTER, filled((length,), 0, int), rows, order, add=False), rows) == order


def _pull_scatter(
    g: Array, out: Array, inputs: Sequence[Array], wanted: Sequence[bool], add: bool
) -> list[Array | None]:
    x, rows, values = inputs
    to_values: Any = bind(TAKE, g, rows) if wanted[2] else None
    if add:
        return [g, None, to_values]
    if wanted[2] and rows.size > 1:
        to_values = np.where(_last_writes(rows, x.shape[0]).reshape(rows.shape + (1,) * (x.ndim - 1)), to_values, 0)
    return [bind(SCATTER, g, rows, or_zeros(None, values), add=False) if wanted[0] else None, None, to_values]


def _batch_scatter(inputs: Sequence[Tensor], batched: Sequence[bool], size: int, add: bool) -> Tensor:
    x, rows, values = with_batch(inputs, batched, size)
    return reshape(bind(SCATTER, *_merge_batch(x, rows), values, add=add), x.shape)


SCATTER: Op = primitive(
    "scatter",  # a copy of x after x[rows] = values, or x[rows] += values
    value=written,
    infer=lambda x, rows, values, add: (x.shape, x.dtype),
    pull=_pull_scatter,
    push=lambda t, out, xs, add: bind(SCATTER, or_zeros(t[0], xs[0]), xs[1], or_zeros(t[2], xs[2]), add=add),
    batch=_batch_scatter,
    lower=lambda to, x, rows, values, add: to.scatter(x, rows, values, add),
)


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
        terms = [_checked(self.parts[axis], self.shape[axis]) * math.prod(lengths[axis + 1 :]) for axis in self.axes]
        return sum(terms[1:], terms[0])

    def placed(self, gathered: Tensor, ndim: int) -> Tensor:
        """Move the first axes, which the advanced indices made, to where NumPy has them."""
        if not self.place or not ndim:
            return gathered
        return moveaxis(gathered, range(ndim), range(self.place, self.place + ndim))

    def positions(self) -> Array:
        """Where the selected elements lie in the flattened array."""
        sliced = _positions(self.shape, [0 if isinstance(part, Tensor) else part for part in self.parts])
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
            x = view_of(x, _Sliced(window), _kept(window))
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
        return parent[_numpy_index(self.window)]

    def locate(self, positions: Array) -> Array:
        axes = list(zip(self.window, strides_of(self.parent.shape)))
        offset = sum(stride * (part.start if isinstance(part, range) else part) for part, stride in axes)
        strides = [stride * part.step for part, stride in axes if isinstance(part, range)]
        return strided(positions, self.shape, strides, offset)

    def put(self, values: Tensor) -> Tensor:
        return Index(_numpy_index(self.window)[1:], self.parent.shape).updated(self.parent, values)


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
        offset = _checked(self.row, self.parent.shape[self.axis]) * strides.pop(self.axis)
        return strided(positions, self.shape, strides, offset)

    def put(self, values: Tensor) -> Tensor:
        return Index((slice(None),) * self.axis + (self.row,), self.parent.shape).updated(self.parent, values)


@register()
def getitem(x: Tensor, index: object) -> Tensor:
    """`x[index]`: a view if the index is basic, but a copy for one element and for an advanced index."""
    window = _plain_window(index, x._shape)
    if window is not None:  # the commonest cases, kept cheap
        if shape := _kept(window):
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


FUNCTIONS["gather"] = lambda x, positions: bind(GATHER, x, positions)


@register()
def unstack(x: Tensor, *, axis: int = 0) -> tuple[Tensor, ...]:
    return tuple(moveaxis(x, axis, 0) if axis else x)
