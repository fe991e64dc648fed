"""The ops of indexing. All of NumPy's forms come down to a strided slice and a gather of rows, and their transposes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from types import EllipsisType
from typing import Any

import numpy as np

from minigrad.core.arrays import Shaped, filled, or_zeros
from minigrad.core.graph import Op, Patch, Shape
from minigrad.core.tensor import FUNCTIONS, Array, Tensor, bind
from minigrad.ops.base import linear, primitive
from minigrad.ops.drafts import is_small_part, written
from minigrad.ops.pointwise import require, where
from minigrad.ops.shapes import moveaxis, reshape, with_batch

Window = tuple[int | range, ...]  # what to keep of each of the last axes; unlike slices, ranges are hashable


@lru_cache(maxsize=1024)
def numpy_index(window: Window) -> tuple[EllipsisType | slice | int, ...]:
    as_slice = lambda r: slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0)
    return (..., *[as_slice(part) if type(part) is range else part for part in window])


@lru_cache(maxsize=1024)
def kept_shape(window: Window) -> Shape:
    """The lengths of the axes that a window keeps."""
    return tuple([len(part) for part in window if type(part) is range])


def _sliced_shape(x: Shaped, window: Window) -> tuple[Shape, np.dtype]:
    return x.shape[: len(x.shape) - len(window)] + kept_shape(window), x.dtype


def _embedded_shape(x: Shaped, window: Window, shape: Shape) -> tuple[Shape, np.dtype]:
    return x.shape[: len(x.shape) - len(kept_shape(window))] + shape, x.dtype


def _embed(x: np.ndarray, window: Window, shape: Shape) -> np.ndarray:
    out = np.zeros(*_embedded_shape(x, window, shape))
    out[numpy_index(window)] = x
    return out


def _lower_embed(to: Any, x: Any, window: Window, shape: Shape) -> Any:
    out = to.zeros()
    to.copy(x, out.sliced(window))
    return out


def positions_of(shape: Sequence[int], parts: Sequence[int | range]) -> np.ndarray:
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
    rows, table = positions_of(x.shape[:cut], parts), (math.prod(x.shape[:cut]), *x.shape[cut:])
    return Patch(g, lambda total: bind(SCATTER, total.reshape(table), rows, g, add=True).reshape(x.shape))


SLICE: Op = linear(
    "slice",
    value=lambda x, window: x[numpy_index(window)],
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
    out[numpy_index(window)] = values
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


def checked_index(index: Tensor, length: int) -> Tensor:
    """Indices into an axis, known to be in bounds and counted from its start."""
    message = f"an index is out of bounds for an axis of size {length}"
    index = require(index, (index >= -length) & (index < length), message, IndexError)
    return where(index < 0, index + length, index)


def _merge_batch(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Stack the examples of a batch into one table, and shift each example's rows to match."""
    size, length = x.shape[:2]
    starts = (length * np.arange(size)).reshape((size,) + (1,) * (rows.ndim - 1))
    return reshape(x, (size * length, *x.shape[2:])), checked_index(rows, length) + starts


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


def _batch_gather(inputs: Sequence[Tensor], batched: Sequence[bool], size: int) -> Tensor:
    x, positions = inputs
    if not batched[0]:
        return bind(GATHER, x, positions)
    positions = with_batch([positions], batched[1:], size)[0]
    starts = math.prod(x.shape[1:]) * np.arange(size).reshape((size,) + (1,) * (positions.ndim - 1))
    return bind(GATHER, x, positions + starts)


# Elements of the flattened array. As a reshape and a take, each read's cotangent would be spelled out in full.
GATHER: Op = Op(
    "gather",
    value=_take_flat,
    infer=lambda x, positions: (positions.shape, x.dtype),
    pull=lambda g, out, inputs, wanted: [_transpose_gather(g, *inputs), None],
    push=lambda tangents, out, inputs: bind(GATHER, tangents[0], inputs[1]),
    batch=_batch_gather,
    code=_take_flat,
)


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


FUNCTIONS["gather"] = lambda x, positions: bind(GATHER, x, positions)  # for the views, which this file is built on
