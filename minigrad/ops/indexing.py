"""Indexing. All of NumPy's forms come down to a strided slice and a gather of rows, and their transposes."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from minigrad.core.graph import Op, Shape, Spec, is_traced
from minigrad.core.tensor import Tensor, as_tensor, bind, unchanged
from minigrad.ops.base import Parts, infer_bundle, linear, primitive, register, unbundle
from minigrad.ops.pointwise import astype, require, where
from minigrad.ops.shapes import broadcast_to, filled, moveaxis, or_zeros, reshape, with_batch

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


SLICE: Op = linear(
    "slice",
    value=lambda x, window: x[_numpy_index(window)],
    infer=_sliced_shape,
    transpose=lambda g, x, window: bind(EMBED, g, window=window, shape=x.shape[x.ndim - len(window) :]),
)
EMBED: Op = linear(
    "embed",  # zeros, with x in the window
    value=_embed,
    infer=_embedded_shape,
    transpose=lambda g, x, window, shape: bind(SLICE, g, window=window),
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
    transpose=lambda g, x, rows: bind(SCATTER, filled(x.shape, 0, g.dtype), rows, g, add=True),
    batch=_batch_take,
)


def _scatter(x: Any, rows: Any, values: Any, add: bool) -> np.ndarray:
    out = np.array(x, order="C")
    if add:
        np.add.at(out, rows, values)
    else:  # flat and contiguous, so that NumPy writes in order and the last of repeated rows wins
        out[np.ravel(rows)] = np.ascontiguousarray(values).reshape(rows.size, *out.shape[1:])
    return out


def _pull_scatter(g: Any, out: Any, inputs: Any, wanted: Any, add: bool) -> list[Any]:
    x, rows, values = inputs
    if add:
        return [g, None, bind(TAKE, g, rows)]
    # Of values written to one row only the last counts: write their positions, and see which survive.
    positions = np.arange(rows.size).reshape(rows.shape)
    survives = bind(TAKE, bind(SCATTER, filled(x.shape[:1], 0, int), rows, positions, add=False), rows) == positions
    survives = survives.reshape(rows.shape + (1,) * (x.ndim - 1))
    return [bind(SCATTER, g, rows, or_zeros(None, values), add=False), None, np.where(survives, bind(TAKE, g, rows), 0)]


def _batch_scatter(inputs: Any, batched: Any, size: int, add: bool) -> Tensor:
    x, rows, values = with_batch(inputs, batched, size)
    return reshape(bind(SCATTER, *_merge_batch(x, rows), values, add=add), x.shape)


SCATTER: Op = primitive(
    "scatter",  # a copy of x after x[rows] = values, or x[rows] += values
    value=_scatter,
    infer=lambda x, rows, values, add: (x.shape, x.dtype),
    pull=_pull_scatter,
    push=lambda t, out, xs, add: bind(SCATTER, or_zeros(t[0], xs[0]), xs[1], or_zeros(t[2], xs[2]), add=add),
    batch=_batch_scatter,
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

    def rows(self) -> Tensor:
        """The advanced indices as one, into the indexed axes flattened."""
        if len(self.axes) == 1:
            return self.parts[self.axes[0]]
        shapes = [self.parts[axis].shape for axis in self.axes]
        try:
            np.broadcast_shapes(*shapes)
        except ValueError:
            raise IndexError(f"index arrays of shapes {shapes} could not be broadcast together") from None
        rows: Any = 0
        for axis in self.axes:
            rows = rows * self.shape[axis] + _checked(self.parts[axis], self.shape[axis])
        return rows

    def window(self, x: Tensor) -> Tensor:
        """Apply the slices and integers."""
        window = tuple(range(n) if isinstance(part, Tensor) else part for n, part in zip(self.shape, self.parts))
        x = x if x.shape == tuple(self.shape) else reshape(x, self.shape)
        return unchanged(x) if window == tuple(map(range, self.shape)) else bind(SLICE, x, window=window)

    def table(self, x: Tensor) -> Tensor:
        """x with the indexed axes moved to the front and flattened into rows."""
        moved = moveaxis(x, self.axes, range(len(self.axes)))
        return reshape(moved, (math.prod(moved.shape[: len(self.axes)]), *moved.shape[len(self.axes) :]))


def _take(x: Tensor, index: _Index) -> Tensor:
    x = index.window(x)
    if not index.axes:
        return x
    rows = index.rows()
    gathered = bind(TAKE, index.table(x), rows)
    return moveaxis(gathered, range(rows.ndim), range(index.place, index.place + rows.ndim))


@register()
def getitem(x: Tensor, index: Any) -> Tensor:
    if type(index) is int and x.shape and -x.shape[0] <= index < x.shape[0]:  # the commonest cases, kept cheap
        return bind(SLICE, x, window=(index % x.shape[0], *map(range, x.shape[1:])))
    if type(index) is slice and x.shape:
        return bind(SLICE, x, window=(range(x.shape[0])[index], *map(range, x.shape[1:])))
    return _take(x, _Index(index, x.shape))


def _stack_parts(parts: Parts, x: Any) -> Any:
    zero = filled(x.shape[1:], 0, x.dtype)
    return np.stack([parts.get(i, zero) for i in range(len(x))])


UNSTACK = Op(
    "unstack",
    value=tuple,
    infer=infer_bundle,
    pull=lambda g, out, xs, wanted: [_stack_parts(g, xs[0])],
    push=lambda tangents, out, inputs: Parts(enumerate(tangents[0])),
)


@register()
def unstack(x: Tensor, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The rows of x. Many are taken by one op, since the derivative of each separate slice would be as large as x."""
    x = moveaxis(x, axis, 0) if axis else x
    if len(x) < 100 or is_traced(x.node):
        return tuple(x[i] for i in range(len(x)))
    return tuple(unbundle(bind(UNSTACK, x), [Spec(x.shape[1:], x.dtype)] * len(x)))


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
        else:  # in general, index the elements' positions to learn which ones are meant
            table, rows = reshape(x, -1), _take(as_tensor(np.arange(x.size).reshape(x.shape)), index)
        shape = rows.shape + table.shape[1:]
        while values.ndim > len(shape) and values.shape[0] == 1:
            values = values[0]
        return reshape(bind(SCATTER, table, rows, broadcast_to(astype(values, x.dtype), shape), add=add), x.shape)
