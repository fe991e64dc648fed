"""Rewrite gathers, scatters and sums with arrays that are mostly zero, as the gradients of slices and of rows are."""

from __future__ import annotations

import math

import numpy as np

from minigrad.compiler.kernels.views import View
from minigrad.compiler.passes.rewriter import Rewriter
from minigrad.compiler.schedule.lowering import Block
from minigrad.core.graph import NO_PARAMS, Node, Op, ancestors
from minigrad.core.tensor import Tensor, bind
from minigrad.ops.base import OPS
from minigrad.ops.indexing import EMBED, SCATTER, TAKE, Window
from minigrad.ops.pointwise import Elementwise
from minigrad.ops.shapes import BROADCAST, concatenate
from minigrad.transforms.control.scan import scan_flat

INT64 = np.dtype(np.int64)
FEW_ROWS = 6  # times fewer than the table has. A row that is looked up costs about as much as six in a plain loop
MANY_ROWS, WIDEST_ROW = 1024, 512  # fewer rows stay in the cache from pass to pass, and wider ones are not inlined
COMBINING = {"add", "subtract", "multiply", "chain", "negative", "divide", "maximum", "minimum"}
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
    if isinstance(x.op, Elementwise):  # every row is computed anyway, and in that loop the change costs less
        return None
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


def as_loop_over_rows(rewriter: Rewriter, node: Node) -> Node | None:
    """Rows that are gathered, combined and added into others, as in message passing, take one pass and no memory.

    It is a loop over the indices, whose small body is then inlined.
    """
    if node.op is not SCATTER or not node.params["add"] or len(node.inputs[1].shape) != 1:
        return None
    x, rows, values = node.inputs
    if not (rows.shape[0] >= MANY_ROWS and 1 < math.prod(x.shape[1:]) <= WIDEST_ROW):
        return None
    is_combined = lambda y: y.op is not None and y.op.name in COMBINING and y.shape == values.shape
    is_gathered = lambda y: y.op is TAKE and y.shape == values.shape and y.inputs[1].shape == rows.shape
    parts = ancestors([values], is_combined)
    leaves = [y for y in parts if not is_combined(y)]
    if not any(map(is_gathered, leaves)) or len(parts) > MOST_PARTS:
        return None
    # Each leaf varies along the loop by its index or by its own rows, or does not vary.
    has_rows = lambda y: len(y.shape) == len(values.shape) and y.shape[0] == rows.shape[0]
    scanned = {y: y.inputs[1] if is_gathered(y) else y for y in leaves if has_rows(y)}
    fixed = {y: y.inputs[0] if is_gathered(y) else y for y in leaves if is_gathered(y) or not has_rows(y)}

    def loop(x: Tensor, rows: Tensor, *arrays: Tensor) -> Tensor:
        outside = dict(zip(fixed, arrays[len(scanned) :]))

        def iteration(flat: list[Tensor]) -> list[Tensor]:
            total, row, *own = flat
            known = outside | {y: outside[y][part] if y in outside else part for y, part in zip(scanned, own)}
            for y in filter(is_combined, parts):
                known[y] = bind(y.op, *(known[z] for z in y.inputs))
            return [total.at[row].add(known[values])]

        return scan_flat(iteration, [x], [rows, *arrays[: len(scanned)]])[0]

    return rewriter.expand(loop, x, rows, *scanned.values(), *fixed.values())
