"""Indexing. All of NumPy's forms come down to a strided slice and a gather of rows, and their transposes."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from minigrad.core.arrays import filled, or_zeros
from minigrad.core.graph import Op, Patch, Shape, is_traced
from minigrad.core.tensor import Tensor, as_tensor, bind, unchanged
from minigrad.ops.base import linear, primitive, register
from minigrad.ops.drafts import is_small_part, written
from minigrad.ops.pointwise import astype, require, stored_as, where
from minigrad.ops.shapes import broadcast_to, moveaxis, reshape, with_batch

Window = tuple[int | range, ...]  # what to keep of each of the last axes; unlike slices, ranges are hashable


def _numpy_index(window: Window) -> tuple[Any, ...]:
    as_slice = lambda r: slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0)
    return (..., *(as_slice(part) if isinstance(part, range) else part for part in window))


def _sliced_shape(x: Any, window: Window) -> tuple[Shape, np.dtype]:
    kept = tuple(len(part) for part in window if isinstance(part, range))
    return x.shape[: len(x.shape) - len(window)] + kept, x.dtype


def _embedded_shape(x: Any, window: Window, shape: Shape) -> tuple[Shape, np.dtype]:
    return x.shape[: len(x.shape) - sum(isinstance(part, range) for part in window)] + shape, x.dtype


def _embed(x: Any, window: Window, shape: Shape) -> np.ndarray:
    out = np.zeros(*_embedded_shape(x, window, shape))
    out[_numpy_index(window)] = x
    return out


def _lower_embed(to: Any, x: Any, window: Window, shape: Shape) -> Any:
    out = to.zeros()
    to.copy(x, out.sliced(window))
    return out


def _positions(shape: Any, parts: Any) -> np.ndarray:
    """Where the elements that an integer or a range for each axis selects lie in the flattened array."""
    positions = np.zeros((), np.int64)
    for length, part in zip(shape, parts):
        steps = np.arange(part.start, part.stop, part.step) if isinstance(part, range) else part
        positions = np.add.outer(positions * length, steps)
    return np.asarray(positions)


def _transpose_slice(g: Any, x: Any, window: Window) -> Any:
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


def _checked(index: Any, length: int) -> Tensor:
    """Indices into an axis, known to be in bounds and counted from its start."""
    message = f"an index is out of bounds for an axis of size {length}"
    index = require(index, (index >= -length) & (index < length), message, IndexError)
    return where(index < 0, index + length, index)


def _merge_batch(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Stack the examples of a batch into one table, and shift each example's rows to match."""
    size, length = x.shape[:2]
    starts = (length * np.arange(size)).reshape((size,) + (1,) * (rows.ndim - 1))
    return reshape(x, (size * length, *x.shape[2:])), _checked(rows, length) + starts


def _batch_take(inputs: Any, batched: Any, size: int) -> Tensor:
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


def _last_writes(rows: Any, length: int) -> Any:
    """Which of the writes to these rows no later one overwrites."""
    if rows.size**2 <= length:  # so few are compared in pairs
        flat = rows.reshape(-1) % length
        return ~np.triu(flat[:, None] == flat, 1).any(1).reshape(rows.shape)
    order = np.arange(rows.size).reshape(rows.shape)  # write their numbers, and see which survive
    return bind(TAKE, bind(SCATTER, filled((length,), 0, int), rows, order, add=False), rows) == order


def _pull_scatter(g: Any, out: Any, inputs: Any, wanted: Any, add: bool) -> list[Any]:
    x, rows, values = inputs
    to_values: Any = bind(TAKE, g, rows) if wanted[2] else None
    if add:
        return [g, None, to_values]
    if wanted[2] and rows.size > 1:
        to_values = np.where(_last_writes(rows, x.shape[0]).reshape(rows.shape + (1,) * (x.ndim - 1)), to_values, 0)
    return [bind(SCATTER, g, rows, or_zeros(None, values), add=False) if wanted[0] else None, None, to_values]


def _batch_scatter(inputs: Any, batched: Any, size: int, add: bool) -> Tensor:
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


def _parse_item(item: Any) -> Any:
    """One item of an index as None, Ellipsis, a slice, an int, a boolean array or an int64 Tensor."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, (int, np.integer)) and not isinstance(item, bool):
        return operator.index(item)
    array = as_tensor(item)
    if array.dtype.kind == "b":
        array._known("a mask, whose result has a shape that depends on values")
        return array.numpy()
    if array.dtype.kind == "f" and (array.size or not isinstance(item, (list, tuple))):
        raise IndexError(f"an index must be an integer, a slice or an array of integers or booleans, not {array.dtype}")
    if array.dtype == np.uint64:  # the cast must not turn a huge index into a negative one
        array = array.clip(max=2**63 - 1)
    return astype(array, np.int64)


class _Index:
    """A NumPy index, resolved against a shape."""

    def __init__(self, index: Any, shape: Shape) -> None:
        items = [_parse_item(item) for item in (index if isinstance(index, tuple) else (index,))]
        used = sum(x.ndim if isinstance(x, np.ndarray) else x is not None and x is not Ellipsis for x in items)
        ellipses = sum(item is Ellipsis for item in items)
        if used > len(shape) or ellipses > 1:
            raise IndexError(f"too many indices for an array of shape {shape}")
        advanced = any(isinstance(item, (Tensor, np.ndarray)) for item in items)
        self.shape: list[int] = []  # of the array, once it has the new axes
        self.parts: list[Any] = []  # for each of those axes, a range, an int or a Tensor
        positions = []  # of the advanced items, among which NumPy counts integers too
        lengths = iter(shape)
        for position, item in enumerate(items if ellipses else [*items, ...]):
            if advanced and isinstance(item, (Tensor, np.ndarray, int)):
                positions.append(position)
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
                self._add(next(lengths), as_tensor(np.int64(item)) if advanced and isinstance(item, int) else item)
        self.axes = [axis for axis, part in enumerate(self.parts) if isinstance(part, Tensor)]
        # The gathered axes replace adjacent advanced items, and otherwise come first.
        self.place = self.axes[0] if positions and positions[-1] - positions[0] < len(positions) else 0

    def _add(self, length: int, item: Any) -> None:
        if isinstance(item, slice):
            item = range(*item.indices(length))
        elif isinstance(item, int) or not is_traced(item.node):
            known = item if isinstance(item, int) else item.node.value
            if np.any(outside := (known < -length) | (known >= length)):
                raise IndexError(f"index {np.extract(outside, known)[0]} is out of bounds for an axis of size {length}")
        self.shape.append(length)
        self.parts.append(item % length if isinstance(item, int) else item)

    def rows(self, lengths: list[int]) -> Tensor:
        """The advanced indices as one, into the flattened array whose axes have these lengths."""
        shapes = [self.parts[axis].shape for axis in self.axes]
        try:
            np.broadcast_shapes(*shapes)
        except ValueError:
            raise IndexError(f"index arrays of shapes {shapes} could not be broadcast together") from None
        terms = [_checked(self.parts[axis], self.shape[axis]) * math.prod(lengths[axis + 1 :]) for axis in self.axes]
        return sum(terms[1:], terms[0])

    def placed(self, gathered: Tensor, ndim: int) -> Tensor:
        """Move the first axes, which the advanced indices made, to where NumPy has them."""
        return moveaxis(gathered, range(ndim), range(self.place, self.place + ndim))

    def positions(self) -> Tensor:
        """Where the selected elements lie in the flattened array."""
        sliced = _positions(self.shape, [0 if isinstance(part, Tensor) else part for part in self.parts])
        if not self.axes:
            return as_tensor(sliced)
        rows = self.rows(self.shape)
        return self.placed(np.add.outer(rows, sliced), rows.ndim)

    def take(self, x: Tensor) -> Tensor:
        """The selected elements: first a slice, then rows of a table that has the indexed axes in front."""
        window = tuple(range(n) if isinstance(part, Tensor) else part for n, part in zip(self.shape, self.parts))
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


@register()
def getitem(x: Tensor, index: Any) -> Tensor:
    if type(index) is int and x.shape and -x.shape[0] <= index < x.shape[0]:  # the commonest cases, kept cheap
        return bind(SLICE, x, window=(index % x.shape[0], *map(range, x.shape[1:])))
    if type(index) is slice and x.shape:
        return bind(SLICE, x, window=(range(x.shape[0])[index], *map(range, x.shape[1:])))
    return _Index(index, x.shape).take(x)


@register()
def unstack(x: Tensor, *, axis: int = 0) -> tuple[Tensor, ...]:
    x = moveaxis(x, axis, 0) if axis else x
    return tuple(x[i] for i in range(len(x)))


@register("at")
class At:
    """`x.at[index]`: updates that return a changed copy."""

    def __init__(self, x: Tensor, index: Any = ...) -> None:
        self.x, self.index = x, index

    def __getitem__(self, index: Any) -> At:
        return At(self.x, index)

    def set(self, values: Any) -> Tensor:
        """A copy with `x[index] = values`. Of repeated indices, the last wins."""
        return self._update(values, add=False)

    def add(self, values: Any) -> Tensor:
        """A copy with `x[index] += values`. Repeated indices add up."""
        return self._update(values, add=True)

    def _update(self, values: Any, add: bool) -> Tensor:
        x, values = self.x, as_tensor(values)
        if values.dtype.kind == "f" and x.dtype.kind != "f":
            raise TypeError(
                f"writing floats into a Tensor of dtype {x.dtype} would cut them; call .astype(float) first"
            )
        first, *others = (self.index or (...,)) if isinstance(self.index, tuple) else (self.index,)
        first = _parse_item(first)
        whole_rows = all(item is Ellipsis or (isinstance(item, slice) and item == slice(None)) for item in others)
        index = _Index(self.index, x.shape)
        if whole_rows and isinstance(first, (int, Tensor)):
            table, rows = x, astype(first, np.int64)
        else:
            table, rows = reshape(x, -1), index.positions()
        shape = rows.shape + table.shape[1:]
        while values.ndim > len(shape) and values.shape[0] == 1:
            values = values[0]
        return reshape(bind(SCATTER, table, rows, broadcast_to(stored_as(values, x.dtype), shape), add=add), x.shape)
