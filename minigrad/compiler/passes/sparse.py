"""Rewrite sums with arrays that are mostly zero, as the gradients of slices and of looked-up rows are."""

from __future__ import annotations

import math

import numpy as np

from minigrad.compiler.kernels.views import View
from minigrad.compiler.passes.rewriter import Rewriter
from minigrad.compiler.schedule.lowering import Block
from minigrad.core.graph import NO_PARAMS, Node, Op
from minigrad.ops.base import OPS
from minigrad.ops.indexing import EMBED, SCATTER, TAKE, Window
from minigrad.ops.shapes import BROADCAST, concatenate

INT64 = np.dtype(np.int64)
FEW_ROWS = 6  # times fewer than the table has. A row that is looked up costs about as much as six in a plain loop
MOST_PARTS = 32  # of a patchwork, since each new one is compared with all the others


def _lower_patchwork(to: Block, *parts: View, windows: tuple[Window, ...]) -> View:
    out = to.new() if sum(part.size for part in parts) == math.prod(to.node.shape) else to.zeros()
    for part, window in zip(parts, windows):
        to.copy(part, out.sliced(window))
    return out


def _lower_last_place(to: Block, rows: View, order: View, length: int) -> View:
    table = to.scatter(to.new((length,), INT64), rows, order, add=False)  # the other entries are never read
    return to.take(table, rows)


def _lower_update(to: Block, x: View, rows: View, values: View, zero: View, is_nan: View) -> View:
    out = to.copied(x)
    with to.plan.only_if(is_nan):
        to.add(out, zero.broadcast(out.shape), out)
    return to.scatter(out, rows, values, add=False)


PATCHWORK = Op("patchwork", None, None, lower=_lower_patchwork)  # zeros, with parts in windows that do not overlap
LAST_PLACE = Op("last_place", None, None, lower=_lower_last_place)  # for each index, where it stands for the last time
UPDATE = Op("update_rows", None, None, lower=_lower_update)  # x + zero, with some rows set; inf · 0 is a NaN "zero"


def as_patchwork(rewriter: Rewriter, node: Node) -> Node | None:
    """a + b, if both are zeros around some parts, and none of those overlap."""
    if node.op is not OPS["add"]:
        return None
    a, b = node.inputs
    if a.shape != b.shape or a.op not in (EMBED, PATCHWORK) or b.op not in (EMBED, PATCHWORK):
        return None
    whole = lambda window: (*map(range, a.shape[: len(a.shape) - len(window)]), *window)
    left, right = (x.params.get("windows") or (whole(x.params["window"]),) for x in (a, b))
    if len(left + right) > MOST_PARTS or not all(any(map(_are_apart, v, w)) for v in left for w in right):
        return None
    return rewriter.shared(PATCHWORK, [*a.inputs, *b.inputs], {"windows": left + right}, a.shape, a.dtype)


def _are_apart(*parts: int | range) -> bool:
    (a, b), (c, d) = (sorted([x[0], x[-1]] if isinstance(x, range) else [x, x]) for x in parts)
    return b < c or d < a


def as_row_update(rewriter: Rewriter, update: Node) -> Node | None:
    """x ± change, where the change is a multiple of a few rows that were added into zeros. No bit of it differs."""
    if update.op not in (OPS["add"], OPS["subtract"]) or update.dtype.kind != "f":
        return None
    x, change = update.inputs
    scalings: list[Node] = []
    scatters: list[Node] = []
    node = change
    while node.op in (OPS["multiply"], OPS["chain"], OPS["negative"], OPS["divide"]):
        whole = [y for y in node.inputs if y.shape]
        if len(whole) != 1 or (node.op is OPS["divide"] and node.inputs[1].shape):
            return None
        scalings.append(node)
        node = whole[0]
    while node.op is SCATTER and node.params["add"]:
        scatters.append(node)
        node = node.inputs[0]
    count = sum(math.prod(y.inputs[1].shape) for y in scatters)
    is_zero = node.op is BROADCAST and node.inputs[0].weak and node.inputs[0].value == 0
    if not (is_zero and x.shape == change.shape and x.op is not BROADCAST and 0 < FEW_ROWS * count <= x.shape[0]):
        return None

    def scaled(y: Node) -> Node:
        for step in reversed(scalings):
            y = rewriter.emit(step.op, [y if z.shape else z for z in step.inputs], NO_PARAMS, y.shape, y.dtype)
        return y

    def joined(place: int, shape: tuple[int, ...]) -> Node:
        parts = [y.inputs[place] for y in reversed(scatters)]
        return rewriter.expand(lambda *ys: concatenate([y.reshape((-1, *shape)) for y in ys]), *parts)

    # Equal rows are added up in the place of the last of them, whose write is the one that stays.
    rows, values, shape = joined(1, ()), joined(2, x.shape[1:]), (count, *x.shape[1:])
    places = rewriter.shared(
        LAST_PLACE, [rows, rewriter.constant(np.arange(count))], {"length": x.shape[0]}, (count,), INT64
    )
    sums = rewriter.shared(SCATTER, [rewriter.broadcast(node, shape), places, values], {"add": True}, shape, x.dtype)
    old = rewriter.shared(TAKE, [x, rows], NO_PARAMS, shape, x.dtype)
    new, zero = rewriter.emit(update.op, [old, scaled(sums)], NO_PARAMS, shape, x.dtype), scaled(node.inputs[0])
    if zero.value is not None and zero.value == 0:
        return rewriter.shared(SCATTER, [x, rows, new], {"add": False}, x.shape, x.dtype)
    return rewriter.shared(UPDATE, [x, rows, new, zero, rewriter.expand(np.isnan, zero)], NO_PARAMS, x.shape, x.dtype)
