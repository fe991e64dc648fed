"""Kernels that move numbers: copies, transposes, and rows taken from a table or put into it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from minigrad.compiler.cpu import ir
from minigrad.compiler.cpu.ir import INT64, SLOTS, Index, Kernel, Pointer, Value
from minigrad.compiler.cpu.target import target
from minigrad.compiler.kernels.functions import Function, offset_of
from minigrad.compiler.kernels.loops import INLINED_SIZE, FusedLoop, merged_axes
from minigrad.compiler.kernels.steps import Cut, Inline, Step
from minigrad.compiler.kernels.unrolling import instructions
from minigrad.compiler.kernels.views import ALIGNMENT, View
from minigrad.ops.base import OPS

CACHED_TABLE = 1 << 19  # bytes; the rows of a larger table are worth prefetching
ROWS_AHEAD = 10  # so many are on their way at a time
PREFETCHED_LINES = 32  # of a row; the processor guesses the rest
MOVE_CYCLES = 3  # as `nests.py` counts them for a copy
UNROLLED_ROWS = 16  # numbers in all the rows


def copy(source: View, to: View) -> list[Step]:
    if not to.size:
        return []
    step = _transposition(source, to)
    if step is None:
        step = _copying(source, to).step()
    elif to.size <= INLINED_SIZE:
        write = partial(_copying(source, to).write_into, cycles=MOVE_CYCLES)
        step.inline = Inline(write, instructions(to.size, MOVE_CYCLES))
    step.copies = True
    return [step]


def _copying(source: View, to: View) -> FusedLoop:
    loop = FusedLoop(to.shape)
    loop.write(to, loop.read(source))
    return loop


def adding(a: View, b: View, to: View) -> FusedLoop:
    loop = FusedLoop(to.shape)
    loop.write(to, loop.compute(OPS["add"].lower, loop.read(a), loop.read(b)))
    return loop


def _transposition(source: View, to: View) -> Step | None:
    """The copy as squares that are turned over in registers, if the two views are contiguous along different axes."""
    axes = merged_axes(to.shape, [source, to])
    read = [axis for axis in axes if axis[1][0] == 1 != axis[1][1] and axis[0] >= 4]
    written = [axis for axis in axes if axis[1][1] == 1 != axis[1][0] and axis[0] >= 4]
    if not (read and written) or len(axes) > 4 or to.dtype.itemsize < 4:
        return None
    others = [axis for axis in axes if axis is not read[0] and axis is not written[0]]
    axes = [*others, *[(1, [0, 0])] * (2 - len(others)), read[0], written[0]]
    lengths = tuple(n for n, _ in axes)
    source, to = (x._replace(shape=lengths, strides=tuple(s[i] for _, s in axes)) for i, x in enumerate([source, to]))
    cuts = [Cut(i, n, [i if source.strides[i] else None, i], n if i < 2 else n // 16) for i, n in enumerate(lengths)]
    numbers = [*lengths, *source.strides[:2], source.strides[3], *to.strides[:3]]
    lanes = min(target().lanes(to.dtype), 1 << (min(lengths[2:]) - 1).bit_length())
    return Step(_transpose(to.dtype, lanes), [source], [to], numbers, work=to.size / 2, cuts=lambda: cuts)


@cache
def _transpose(dtype: np.dtype, lanes: int) -> Kernel:
    k = Kernel("transpose")
    x, y = k.array("x", dtype), k.array("y", dtype)
    n0, n1, rows, columns = map(k.number, ["n0", "n1", "rows", "columns"])
    x0, x1, x_across, y0, y1, y_down = map(k.number, ["x0", "x1", "x_across", "y0", "y1", "y_down"])
    riffles = [[half + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for half in (0, lanes // 2)]
    for i0 in k.range("i0", n0):
        for i1 in k.range("i1", n1):
            for j in k.range("j", columns, step=lanes):
                for i in k.range("i", rows, step=lanes):
                    source, to = k.let("source", x.at(i0 * x0 + i1 * x1 + i)), k.let("to", y.at(i0 * y0 + i1 * y1 + j))
                    high, wide = k.let("high", rows - i), k.let("wide", columns - j)
                    # Past the edge, the last column is read again and the last row is written last.
                    column = lambda c, j=j: ir.instruction("smin", j + c, columns - 1) * x_across
                    square = [k.let(f"a{c}", source.load(column(c), lanes, high, steady=True)) for c in range(lanes)]
                    for stage in range(lanes.bit_length() - 1):  # so many riffle shuffles make a transpose
                        pairs = zip(square[: lanes // 2], square[lanes // 2 :])
                        square = [a.shuffle(order, b) for a, b in pairs for order in riffles]
                        square = [k.let(f"{'bcde'[stage]}{c}", vector) for c, vector in enumerate(square)]
                    for r in reversed(range(lanes)):
                        k.store(to, ir.instruction("smin", i + r, rows - 1) * y_down, square[r], wide)
    return k


def take(table: View, rows: View, out: View, counter: int, move: int) -> Step:
    """out = table[rows], for matrices with contiguous rows. In a loop, `rows` goes on by `move` in each iteration."""
    (length, width), count = table.shape, rows.size
    iterations_ahead = max(1, ROWS_AHEAD // count) if move and table.size * table.dtype.itemsize > CACHED_TABLE else 0
    numbers = [count, length, width, table.strides[0], counter, iterations_ahead, iterations_ahead * move]
    cuts = [Cut(0, count, [None, 0, 0])]
    kernel = _take(table.dtype, _lanes(width))
    step = Step(kernel, [table, rows], [out], numbers, [_bad_index(length)], count * (4 + width / 8), lambda: cuts)

    def write(f: Function) -> None:
        for i, row in _fixed_rows(f, rows, table):
            if iterations_ahead:
                with f.when(f.remaining.get(counter, SLOTS[counter]) > iterations_ahead):
                    later = f.get(rows, i + iterations_ahead * move) * table.strides[0] + table.offset
                    _prefetch(f, f.pointer(table).at(later), width)
            _copying(row, f.row(out, i)).write_into(f, MOVE_CYCLES)

    return _with_inline(step, write, out)


def scatter(table: View, rows: View, values: View, add: bool) -> Step:
    """table[rows] = values, or += values, in the order of the rows."""
    (length, width), count = table.shape, rows.size
    kernel, numbers = _scatter(table.dtype, _lanes(width), add), [count, length, width, values.strides[0]]
    step = Step(kernel, [values, rows], [table], numbers, [_bad_index(length)], count * (4 + width / 8))

    def write(f: Function) -> None:
        for i, row in _fixed_rows(f, rows.along(0, 0), table):
            new = f.row(values, i)
            (adding(row, new, row) if add else _copying(new, row)).write_into(f, MOVE_CYCLES)

    return _with_inline(step, write, values)


def _with_inline(step: Step, write: Callable[[Function], None], moved: View) -> Step:
    if moved.size <= INLINED_SIZE:
        step.inline = Inline(write, instructions(moved.size, 2 * MOVE_CYCLES))
    return step


def _fixed_rows(f: Function, rows: View, table: View) -> Iterator[tuple[Index, View]]:
    """Each place among the indices, and the row of the table that it names."""
    length, indices = f.argument(table.shape[0]), f.pointer(rows, is_index=True)
    known = rows.buffer.value
    if known is not None and np.all((known >= 0) & (known < table.shape[0])):
        length = ir.value(table.shape[0])  # so LLVM drops the checks
    for i in f.count(0, rows.size, unrolled=rows.size == 1 or rows.size * table.shape[1] <= UNROLLED_ROWS):
        row = f.let("index", indices[offset_of([i], rows.strides, rows.offset)])
        row = f.let("index", ir.where(row < 0, row + length, row))
        f.fail_if(row.view(np.uint64) >= length.view(np.uint64), _bad_index(table.shape[0]))
        yield i, f.row(table, row)


def _prefetch(f: Function, row: Pointer, width: int) -> None:
    line = ALIGNMENT // row.dtype.itemsize
    last = min(width, PREFETCHED_LINES * line) - 1
    for j in sorted({*range(0, last, line), last}):
        f.do(ir.call("prefetch", row.at(j), returns=None))


def _lanes(width: int) -> int:
    """A lone number gets no mask: a load must wait long for a masked store."""
    return 1 if width == 1 else target().lanes(np.dtype(np.float32))


def _bad_index(length: int) -> partial[IndexError]:
    return partial(IndexError, f"an index is out of bounds for an axis of size {length}")


def _checked_row(k: Kernel, rows: Pointer, i: Value, length: Value) -> Value:
    row = k.let("row", ir.where(rows[i] < 0, rows[i] + length, rows[i]))
    with k.when((row < 0) | (row >= length)):
        k.leave(1)
    return row


@cache
def _take(dtype: np.dtype, lanes: int) -> Kernel:
    k, line = Kernel("take"), ALIGNMENT // dtype.itemsize
    table, rows, out = k.array("table", dtype), k.array("rows", INT64), k.array("out", dtype)
    count, length, width, stride = map(k.number, ["count", "length", "width", "stride"])
    counter, iterations_ahead, ahead = map(k.number, ["counter", "iterations_ahead", "ahead"])
    for i in k.range("i", count):
        # The rows of a later iteration are fetched meanwhile: waiting for memory would cost more than a step.
        with k.when((iterations_ahead > 0) & (SLOTS[counter] > iterations_ahead)):
            for j in k.range("j", ir.instruction("smin", width, PREFETCHED_LINES * line) + (line - 1), step=line):
                k.do(ir.call("prefetch", table.at(rows[ahead + i] * stride + j), returns=None))
        row = _checked_row(k, rows, i, length)
        for j in k.range("j", width, step=lanes):
            live = width - j if lanes > 1 else None
            k.store(out, i * width + j, table.load(row * stride + j, lanes, live), live)
    return k


@cache
def _scatter(dtype: np.dtype, lanes: int, add: bool) -> Kernel:
    k = Kernel("scatter")
    values, rows, table = k.array("values", dtype), k.array("rows", INT64), k.array("table", dtype)
    count, length, width, stride = map(k.number, ["count", "length", "width", "stride"])
    for i in k.range("i", count):
        row = _checked_row(k, rows, i, length)
        for j in k.range("j", width, step=lanes):
            live = width - j if lanes > 1 else None
            new = values.load(i * stride + j, lanes, live)
            k.store(table, row * width + j, table.load(row * width + j, lanes, live) + new if add else new, live)
    return k
