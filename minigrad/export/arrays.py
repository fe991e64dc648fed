"""The rules for shapes, indexing, reductions and products."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from minigrad.core.graph import Node, Shape, Spec
from minigrad.core.tensor import Tensor
from minigrad.export.runtime import has_kernel
from minigrad.export.writer import COMPOSITES, INT64, RULES, FixedRows, Rule, Value, Writer
from minigrad.ops.indexing import Window
from minigrad.ops.pointwise import ASTYPE, where
from minigrad.ops.shapes import moveaxis
from minigrad.transforms.control import scan

BEFORE_FIRST = -(2**63)  # where a slice with a negative step stops, to take in element 0


def _slice(w: Writer, node: Node, x: Value, window: Window) -> Value:
    shape = node.inputs[0].shape
    cuts = []
    for axis, part in enumerate(window, len(shape) - len(window)):
        whole = range(shape[axis])
        if part == whole[::-1] != whole:
            cuts.append((-1, BEFORE_FIRST, axis, -1))
        elif part != whole:
            if w.file.is_free(shape[axis]):
                raise FixedRows
            kept = part if isinstance(part, range) else range(part, part + 1)
            cuts.append((kept.start, kept.stop if kept.stop >= 0 else BEFORE_FIRST, axis, kept.step))
    x = w.op("Slice", x, *map(w.integers, zip(*cuts))) if cuts else x
    dropped = [axis for axis, part in enumerate(window, -len(window)) if not isinstance(part, range)]
    return w.op("Squeeze", x, w.integers(dropped)) if dropped else x


def _embed(w: Writer, node: Node, x: Value, window: Window, shape: Shape, own: Shape | None = None) -> Value:
    """Zeros round x, and between its elements where the window has a step. `own` is x's shape."""
    if 0 in (node.inputs[0].shape if own is None else own):
        return w.zeros(Spec(node.shape, x.dtype))
    parts = [part if isinstance(part, range) else range(part, part + 1) for part in window]
    lead = len(node.shape) - len(window)
    x = w.reshape(x, (*node.shape[:lead], *map(len, parts))) if parts != list(window) else x
    before, after = [0] * len(node.shape), [0] * len(node.shape)
    gathers = []
    for axis, (part, length) in enumerate(zip(parts, shape), lead):
        if part != range(length) and w.file.is_free(length):
            raise FixedRows
        if part.step == 1:
            before[axis], after[axis] = part.start, length - part.start - len(part)
        else:  # one zero at the end, which every gap takes
            after[axis] = 1
            sources = np.full(length, len(part))
            sources[list(part)] = np.arange(len(part))
            gathers.append((axis, sources))
    x = w.op("Pad", x, w.integers(before + after))
    for axis, sources in gathers:
        x = w.op("Gather", x, w.constant(sources), axis=axis)
    return x


def _update(w: Writer, node: Node, x: Value, values: Value, window: Window) -> Value:
    embedded = lambda x: _embed(w, node, x, window, node.shape[len(node.shape) - len(window) :], node.inputs[1].shape)
    inside = embedded(w.op("Expand", w.constant(np.True_), w.shape(node.inputs[1].shape)))
    return w.op("Where", inside, embedded(values), x, like=1)


def _scatter(w: Writer, node: Node, x: Value, rows: Value, values: Value, add: bool) -> Value:
    """ScatterElements writes in order. ScatterND shares its rows among threads, which collide on repeated ones."""
    count, row = math.prod(node.inputs[1].shape), node.shape[1:]
    if not count:
        return x
    rows = w.op("Expand", w.reshape(rows, (count, *[1] * len(row))), w.shape((count, *row)))
    return w.op("ScatterElements", x, rows, w.reshape(values, (count, *row)), reduction="add" if add else "none")


def _reduce(kind: str, w: Writer, node: Node, x: Value, axes: Shape, keepdims: bool) -> Value:
    if 0 in node.inputs[0].shape:
        return w.zeros(node)
    if not axes:
        return x
    reduce = lambda kind, x: w.op(kind, x, w.integers(axes), keepdims=int(keepdims))
    counts_flags = node.inputs[0].op is ASTYPE and node.inputs[0].inputs[0].dtype == bool
    if kind == "ReduceSum" and node.dtype.kind in "iu" and not counts_flags:  # the runtime adds these as floats
        for axis in axes:
            x = w.op("Gather", w.op("CumSum", x, w.constant(np.int32(axis))), w.integers([-1]), axis=axis)
        return w.reshape(x, node.shape)
    if kind == "ReduceSum" or node.dtype.kind != "f":
        return reduce(kind, x)
    # The runtime's extrema skip a NaN, so it is added again.
    nans = w.expand(lambda x: where(x == x, 0, x), node.inputs, [x])
    return w.op("Add", reduce(kind, x), reduce("ReduceSum", nans))


def _argsort(w: Writer, node: Node, x: Value) -> Value:
    def order(keys: Value) -> Value:
        keys = keys if has_kernel("TopK", keys.dtype) else w.cast(keys, INT64)
        return w.several("TopK", [keys, w.length(node.shape[-1])], [keys.dtype, INT64], largest=0)[1]

    if x.dtype.kind != "f":
        return order(x)
    # TopK is stable, but has no place for a NaN. Sort with NaN as infinity, and then move the NaNs to the end.
    numbers, is_nan = w.expand(lambda x: (where(x == x, x, math.inf), x != x), node.inputs, [x])
    first = order(numbers)
    return w.op("GatherElements", first, order(w.op("GatherElements", is_nan, first, axis=-1)), axis=-1)


def _searchsorted(table: Tensor, values: Tensor, side: str) -> Tensor:
    a, v = table[..., None, :], values[..., None]
    is_before = (a < v) | ((v != v) & (a == a)) if side == "left" else (a <= v) | (v != v)
    return is_before.sum(-1)


def _cumprod(x: Tensor) -> Tensor:
    step = lambda total, row: (total * row, total * row)
    return moveaxis(scan(step, np.ones(x.shape[:-1], x.dtype), moveaxis(x, -1, 0))[1], 0, -1)


def _softmax(kind: str, node: Node, x: Node, axis: object = -1) -> tuple[list[Node], Rule] | None:
    if not isinstance(axis, int) or not x.shape or x.dtype != np.float32:
        return None
    return [x], lambda w, node, x: w.op(kind, x, axis=axis)


def _pick(w: Writer, node: Node, results: list[Value], index: int, spec: Spec) -> Value:
    return results[index]


RULES.update(
    reshape=lambda w, node, x, shape: w.reshape(x, node.shape),
    transpose=lambda w, node, x, axes: w.op("Transpose", x, perm=[axis % len(axes) for axis in axes]) if axes else x,
    broadcast_to=lambda w, node, x, shape: w.op("Expand", x, w.shape(node.shape)),
    concatenate=lambda w, node, *xs, axis: w.op("Concat", *xs, axis=axis),
    slice=_slice,
    embed=_embed,
    update=_update,
    take=lambda w, node, x, rows: w.op("Gather", x, rows),
    scatter=_scatter,
    sum=partial(_reduce, "ReduceSum"),
    max=partial(_reduce, "ReduceMax"),
    min=partial(_reduce, "ReduceMin"),
    cumsum=lambda w, node, x, axis: w.op("CumSum", x, w.constant(np.int32(axis))),
    matmul=lambda w, node, a, b: w.op("MatMul", a, b) if 0 not in node.inputs[0].shape else w.zeros(node),
    argsort=_argsort,
    searchsorted=lambda w, node, *inputs, side: w.expand(partial(_searchsorted, side=side), node.inputs, inputs),
    cumprod=lambda w, node, x: w.expand(_cumprod, node.inputs, [x]),
    pick=_pick,
    barrier=lambda w, node, *inputs, specs: list(inputs),
    room=lambda w, node, count, **params: w.zeros(node),
)
COMPOSITES.update(softmax=partial(_softmax, "Softmax"), log_softmax=partial(_softmax, "LogSoftmax"))
