"""Matrix products. One kernel serves small, thin and stacked matrices, and the windows of a convolution.

It holds a tile of the result in registers: some rows, each some vectors wide. For each term of the sums it loads a
piece of a row of b, and multiplies it by one number of a for each row. So a may lie in memory in any way, even by
tables of offsets, while b must have contiguous rows, which a table may find too.
A panel is the part of b that one tile needs.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from minigrad.compiler.cpu import ir
from minigrad.compiler.cpu.arithmetic import fma
from minigrad.compiler.cpu.ir import INT64, Kernel, Pointer, Value
from minigrad.compiler.cpu.target import target
from minigrad.compiler.kernels.loops import INLINED_SIZE, FusedLoop, merged_axes
from minigrad.compiler.kernels.moves import copy
from minigrad.compiler.kernels.steps import Cut, Step
from minigrad.compiler.kernels.views import View
from minigrad.core.graph import Shape
from minigrad.ops.base import OPS

PANEL_BYTES = 1 << 15  # of the first cache. The sums go so deep at a time that a panel takes half of it,
LEAST_DEPTH = 128  # but not less than this, since a tile is stored and loaded again in between
LEAST_TILED = 256  # multiplications
CLEAR_GAIN = 0.9  # another form of a product must promise this share of the cycles, or less
TRANSPOSE_CYCLES = 3  # for a pixel with a few channels
# Each piece of rows reads all of b. So the larger b is, in bytes, and the slower its cache, the more rows.
PIECE_ROWS = [(1 << 16, 8), (1 << 20, 24), (math.inf, 72)]


class Planner(Protocol):
    """What a product asks of the plan that it joins."""

    def offsets(self, shape: Shape, strides: Shape) -> View: ...

    def packed(self, b: View, width: int) -> View: ...

    def is_fixed(self, view: View) -> bool: ...


class Windows(NamedTuple):
    """Matrices that no strides describe: the rows run over some axes of a view, and the columns over others."""

    view: View  # the two axes of the stack, then those of the rows, then those of the columns
    row_axes: int

    @property
    def shape(self) -> Shape:
        shape, split = self.view.shape, 2 + self.row_axes
        return *shape[:2], math.prod(shape[2:split]), math.prod(shape[split:])


def as_windows(matrix: View, original: View) -> Windows | None:
    """A matrix that is a reshaped copy of `original`, or the transpose of one, as a way through the original."""
    is_turned = not matrix.is_contiguous
    rows = matrix.shape[is_turned]
    sizes = [math.prod(original.shape[:split]) for split in range(len(original.shape))]
    if not matrix.transposed([is_turned, not is_turned]).is_whole or rows not in sizes[1:]:
        return None
    split, axes = sizes.index(rows, 1), range(len(original.shape))
    view = original.transposed([*axes[split:], *axes[:split]]) if is_turned else original
    return Windows(view.broadcast((1, 1, *view.shape)), len(axes) - split if is_turned else split)


def as_stacks(lead: Shape, *views: View) -> list[View] | None:
    """The views, whose first axes are `lead`, with exactly two such axes; None if that takes a copy."""
    axes = merged_axes(lead, views)
    axes += [(1, [0] * len(views))] * (2 - len(axes))
    if len(axes) > 2:
        return None
    (n0, first), (n1, second) = axes
    return [
        x._replace(shape=(n0, n1, *x.shape[len(lead) :]), strides=(s0, s1, *x.strides[len(lead) :]))
        for x, s0, s1 in zip(views, first, second)
    ]


def product(plan: Planner, a: View | Windows, b: View, out: View) -> list[Step]:
    """The steps for out = a @ b, on stacks with two axes. The last panel, if it is narrower, has a step of its own."""
    if isinstance(a, Windows) and (steps := _by_planes(plan, a, b, out) or _by_runs(plan, a, b, out)):
        return steps
    if isinstance(a, View):  # the transposed product, bᵀaᵀ, may fill the vectors better or need no copy of b
        turned = [x.transposed([0, 1, 3, 2]) for x in (b, a, out)]
        if _cycles(plan, *turned[:2]) + out.size / 2 + 50 < CLEAR_GAIN * _cycles(plan, a, b):
            between = View.new(turned[2].shape, out.dtype)
            return product(plan, turned[0], turned[1], between) + copy(between, turned[2])
    return _in_panels(plan, a, b, out)


def _in_panels(plan: Planner, a: View | Windows, b: View, out: View) -> list[Step]:
    """The rows of b may run over several axes."""
    n, width = out.shape[3], target().lanes(out.dtype) * (4 if target().registers == 32 else 2)
    whole = n - n % width
    parts = [part for part in (range(whole), range(whole, n)) if part]
    return [_panels(a, b.along(-1, part), out.along(3, part), width, plan) for part in parts]


def _tile_cycles(rows: int, columns: int, dtype: np.dtype) -> float:
    """For one term of the sums."""
    vectors = -(-columns // target().lanes(dtype))
    return -(-rows // 4) * max(2 * vectors, 3)


def _by_planes(plan: Planner, a: Windows, b: View, out: View) -> list[Step] | None:
    """A convolution with so few channels that they would leave a vector mostly empty: let the pixels fill it.

    Each channel becomes a plane. The transposed product then runs over all pixels of a plane, with its margins.
    """
    (count, *lengths, channels), (apart, *strides, last) = a.view.shape[2:], a.view.strides[2:]
    rank, (_, _, terms, n) = a.row_axes - 1, b.shape
    if not rank or (last != 1 and channels > 1) or any(stride < 0 or stride % channels for stride in strides):
        return None
    steps = [stride // channels for stride in strides]
    reaches = [(length - 1) * step for length, step in zip(lengths, steps)]
    columns, pixels = 1 + sum(reaches[:rank]), 1 + sum(reaches)
    moving = TRANSPOSE_CYCLES * (pixels * (channels > 1) + columns)
    cycles = count * (terms * _tile_cycles(n, columns, b.dtype) + moving)
    if cycles > CLEAR_GAIN * terms * _tile_cycles(a.shape[2], n, b.dtype):
        return None
    source = a.view._replace(shape=(count, channels, pixels), strides=(apart, 1, channels))
    planes = View.new(source.shape, b.dtype) if channels > 1 else source
    shape = (count, 1, *lengths[rank:], channels, columns)
    shifted = planes._replace(shape=shape, strides=(planes.strides[0], 0, *steps[rank:], pixels, 1))
    results = View.new((count, 1, n, columns), b.dtype)
    weights = b.transposed([0, 1, 3, 2]).broadcast((count, 1, n, terms))
    wanted = results._replace(shape=(count, *lengths[:rank], n), strides=(n * columns, *steps[:rank], columns))
    return [
        *(copy(source, planes) if channels > 1 else []),
        *_in_panels(plan, weights, shifted, results),
        *copy(wanted, View.new(wanted.shape, b.dtype)._replace(buffer=out.buffer)),
    ]


def _by_runs(plan: Planner, a: Windows, b: View, out: View) -> list[Step] | None:
    """The gradient of such a convolution's weights, transposed: a window's row, with its channels, fills a vector."""
    split = 2 + a.row_axes
    row_axes = merged_axes(a.view.shape[2:split], [a.view._replace(strides=a.view.strides[2:])])
    *stack, (run, (stride,)) = row_axes or [(1, [1])]
    (_, _, terms, n), count = b.shape, math.prod(length for length, _ in stack)
    if len(stack) > 2 or stride != 1 or len(a.view.shape) - split < 2:
        return None
    if count * _tile_cycles(n, run, b.dtype) > CLEAR_GAIN * _tile_cycles(a.shape[2], n, b.dtype):
        return None
    (n0, (s0,)), (n1, (s1,)) = stack + [(1, [0])] * (2 - len(stack))
    runs = a.view._replace(shape=(n0, n1, *a.view.shape[split:], run), strides=(s0, s1, *a.view.strides[split:], 1))
    results = View.new((n0, n1, n, run), b.dtype)
    left = b.transposed([0, 1, 3, 2]).broadcast((n0, n1, n, terms))
    steps = _in_panels(plan, left, runs, results)
    by_runs = View.new((n0, n1, run, n), b.dtype)._replace(buffer=out.buffer)
    return steps + copy(results.transposed([0, 1, 3, 2]), by_runs)


def is_better_as_loop(plan: Planner, a: View, b: View, out: View) -> bool:
    """Whether a product in a loop is too small for tiles, or for the copy of b that they would need each time."""
    terms = out.size * a.shape[-1]
    is_copied = b.strides[-1] != 1 and not plan.is_fixed(b)
    return terms <= LEAST_TILED or (is_copied and terms <= INLINED_SIZE / 2)


def as_loop(a: View, b: View, out: View) -> Step:
    """A tiny product as a fused loop over rows, terms and columns, which can be inlined."""
    shape = (*out.shape[:-1], a.shape[-1], out.shape[-1])

    def along_all(x: View, missing: int) -> View:
        place = len(x.shape) + 1 + missing
        lengths, strides = ((*part[:place], filler, *part[place:]) for part, filler in ((x.shape, 1), (x.strides, 0)))
        return x._replace(shape=lengths, strides=strides).broadcast(shape)

    loop = FusedLoop(shape)
    terms = loop.compute(OPS["multiply"].lower, loop.read(along_all(a, -1)), loop.read(along_all(b, -3)))
    loop.write(along_all(out, -2), terms, "sum")
    return loop.step()


def _cycles(plan: Planner, a: View, b: View) -> float:
    n0, n1, m, k = a.shape
    vectors = -(-b.shape[3] // target().lanes(b.dtype))
    is_copied = b.strides[3] != 1 and not plan.is_fixed(b)  # what no iteration changes is copied once
    return n0 * n1 * k * max(m, 4) * max(vectors, 1.5) / 2 + is_copied * b.distinct.size / 2


def _panels(a: View | Windows, b: View, out: View, width: int, plan: Planner) -> Step:
    (n0, n1, m, k), n, size = a.shape, b.shape[-1], b.dtype.itemsize
    lanes, panels = target().lanes(b.dtype), -(-n // width)
    vectors = -(-min(n, width) // lanes)
    width, rows = vectors * lanes, _heights(vectors)[0]
    # Rows of b that are far apart crowd each other out of the cache. If they are read often, they are copied together.
    is_crowded = panels > 1 and m > 8 * rows and k * abs(b.strides[2]) * size > PANEL_BYTES
    is_tall = k > 4 * max(m, n)  # as a weight's gradient is; a copy of b would then double an activation
    line_table = [plan.offsets(b.shape[2:-1], b.strides[2:-1])] if len(b.shape) > 4 else []
    if not line_table and (b.strides[3] != 1 or (is_crowded and not is_tall)):
        b = plan.packed(b, width)
    else:
        shape = (n0, n1, panels, *b.shape[2:-1], min(n, width))
        b = b._replace(shape=shape, strides=(*b.strides[:2], width, *b.strides[2:]))
    depth = -(-k // -(-k // max(LEAST_DEPTH, PANEL_BYTES // 2 // (width * size))))

    if isinstance(a, Windows):
        split, tables = 2 + a.row_axes, []
        for part in slice(2, split), slice(split, None):
            tables.append(plan.offsets(a.view.shape[part], a.view.strides[part]))
        row_axis, column_axis, a_strides = 2, split, [*a.view.strides[:2], 0, 0]
        a = a.view
    else:
        row_axis, column_axis, a_strides, tables = 2, 3, list(a.strides), []

    def cuts() -> list[Cut]:
        def cut(number: int, slices: int, axes: list[int | None], most: int) -> Cut:
            axes = [axis if axis is not None and x.strides[axis] else None for x, axis in zip((a, b, out), axes)]
            return Cut(number, slices, [*axes[:2], *[None] * len(tables + line_table), axes[2]], most, ["sum"])

        least_rows = next(rows for most, rows in PIECE_ROWS if k * n * size <= most)
        by_rows = cut(2, a.shape[row_axis], [row_axis, None, 2], m // least_rows)
        by_columns = cut(3, panels, [None, 2, 3], panels)
        by_terms = cut(4, math.gcd(a.shape[column_axis], b.shape[3]), [column_axis, 3, None], k)
        within = [by_terms, by_rows] if is_tall else [by_rows, by_columns, by_terms]
        stacked = cut(0, n0, [0, 0, 0], n0)
        return [by_terms, stacked] if line_table and is_tall else [stacked, *within]

    numbers = [n0, n1, m, n, k, depth, *a_strides, *b.strides[:4], *out.strides[:3]]
    work = n0 * n1 * panels * -(-m // rows) * (k * max(rows * vectors / 2, 4) + rows * vectors + 10)
    kernel = _tiles(b.dtype, vectors, n % lanes > 0, bool(tables), bool(line_table))
    step = Step(kernel, [a, b, *tables, *line_table], [out], numbers, work=work, cuts=cuts)
    if panels == 1 and not tables and not line_table and out.size * k <= INLINED_SIZE:
        step.inline = as_loop(a, b.along(2, 0), out).inline
    return step


def _heights(vectors: int) -> tuple[int, int]:
    """The rows of a tile, and of those that finish a column. It takes eight sums to keep the processor busy."""
    return (8, 4) if vectors == 1 else (6, 4)


@cache
def _tiles(dtype: np.dtype, vectors: int, is_ragged: bool, by_tables: bool, has_line_table: bool) -> Kernel:
    k, lanes = Kernel("product"), target().lanes(dtype)
    a, b = k.array("a", dtype), k.array("b", dtype)
    tables = [k.array(name, INT64) for name in ("row_at", "column_at") if by_tables]
    line_table = k.array("line_at", INT64) if has_line_table else None
    out, numbers = k.array("out", dtype), lambda names: map(k.number, names.split())
    n0, n1, m, n, terms, depth = numbers("n0 n1 m n k depth")
    a0, a1, a_down, a_across = numbers("a0 a1 a_down a_across")
    b0, b1, b_panel, b_down = numbers("b0 b1 b_panel b_down")
    out0, out1, out_down = numbers("out0 out1 out_down")
    row_at: Callable[..., Any] = tables[0].load if by_tables else a_down.__rmul__
    column_at: Callable[..., Any] = tables[1].load if by_tables else a_across.__rmul__
    width, (high, low) = vectors * lanes, _heights(vectors)

    def tile(
        rows: int, a: Pointer, panel: Pointer, out: Pointer, i: Value, top: Value, live: list[Value | None]
    ) -> None:
        row = [k.let(f"i{r}", ir.instruction("smin", i + r, m - 1)) for r in range(rows)]  # past the end, rows repeat
        starts = [k.let(f"row{r}", a.at(row_at(row[r]))) for r in range(rows)]
        zeros = ir.value(0, dtype).spread(lanes)
        sums = {(r, v): k.variable(f"c{r}{v}", zeros) for r in range(rows) for v in range(vectors)}
        for p in k.range("p", ir.instruction("smin", top + depth, terms), start=top):
            column, line = (
                k.let("column", column_at(p)),
                k.let("line", panel.at(p * b_down if line_table is None else line_table[p])),
            )
            right = [k.let(f"right{v}", line.load(v * lanes, lanes, live[v], steady=True)) for v in range(vectors)]
            for r in range(rows):
                left = k.let(f"left{r}", starts[r][column].spread(lanes))
                for v in range(vectors):
                    k.set(sums[r, v], fma(left, right[v], sums[r, v]))
        ends = [k.let(f"to{r}", out.at(row[r] * out_down)) for r in range(rows)]
        with k.when(top > 0):
            for (r, v), total in sums.items():
                k.set(total, total + ends[r].load(v * lanes, lanes, live[v], steady=True))
        for (r, v), total in sorted(sums.items(), key=lambda item: item[0][1]):
            k.store(ends[r], v * lanes, total, live[v])

    # Low tiles take the last rows, and as many more as makes them come out even.
    rest = k.let("rest", m - m / high * high)
    lows = ir.where(rest > low, 0, ir.where(rest > 2 * low - high, rest, ir.where(rest > 0, rest + high, rest)))
    split = k.let("split", ir.instruction("smax", m - lows, 0))
    for s0 in k.range("s0", n0):
        for s1 in k.range("s1", n1):
            matrix = k.let("matrix", a.at(s0 * a0 + s1 * a1))
            for j in k.range("j", n, step=width):
                panel = k.let("panel", b.at(s0 * b0 + s1 * b1 + j / width * b_panel))
                corner = k.let("corner", out.at(s0 * out0 + s1 * out1 + j))
                live = [*[None] * (vectors - 1), k.let("live", n - j - (width - lanes)) if is_ragged else None]
                for top in k.range("top", terms, step=depth):
                    for i in k.range("i", split, step=high):
                        tile(high, matrix, panel, corner, i, top, live)
                    for i in k.range("i", m, start=split, step=low):
                        tile(low, matrix, panel, corner, i, top, live)
    return k
