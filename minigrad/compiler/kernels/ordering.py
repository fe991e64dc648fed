"""Kernels that sort rows and search in them. The order is NumPy's, with NaN last."""

from __future__ import annotations

from functools import cache

import numpy as np

from minigrad.compiler.cpu import ir
from minigrad.compiler.cpu.ir import INT64, Kernel, Value
from minigrad.compiler.kernels.steps import Cut, Step
from minigrad.compiler.kernels.views import View


def argsort(rows: View, out: View) -> Step:
    """For matrices with contiguous rows."""
    count, n = rows.shape
    keys, places = View.new((2 * n + 1,), rows.dtype), View.new((2 * n + 1,), INT64)
    return Step(_merge_sort(rows.dtype), [rows], [out, keys, places], [count, n, rows.strides[0]])


def search(tables: View, values: View, out: View, side: str) -> Step:
    """Where the values of each row go in that row's table, for matrices with contiguous rows."""
    (count, n), m = tables.shape, values.shape[1]
    numbers, cuts = [count, m, n, tables.strides[0], values.strides[0]], [Cut(1, m, [None, 1, 1])] * (count == 1)
    work = out.size * 8 * n.bit_length()
    return Step(_bisection(tables.dtype, side), [tables, values], [out], numbers, work=work, cuts=lambda: cuts)


def _precedes(a: Value, b: Value) -> Value:
    return (a < b) | ((b != b) & (a == a)) if a.dtype.kind == "f" else a < b


@cache
def _merge_sort(dtype: np.dtype) -> Kernel:
    """Runs of doubling width go back and forth between the halves of `keys` and `places`. No branch depends on data."""
    k = Kernel("argsort")
    rows, out, keys, places = map(k.array, ["rows", "out", "keys", "places"], [dtype, INT64, dtype, INT64])
    count, n, stride = map(k.number, ["count", "n", "stride"])
    for row in k.range("row", count):
        for i in k.range("i", n):
            k.store(keys, i, rows[row * stride + i])
            k.store(places, i, i)
        width, half = k.variable("width", 1), k.variable("half", 0)
        with k.as_long_as(width < n):
            for start in k.range("start", n, step=2 * width):
                middle = k.let("middle", half + ir.instruction("smin", start + width, n))
                stop = k.let("stop", ir.instruction("smin", start + 2 * width, n))
                left, right = k.variable("left", half + start), k.variable("right", middle)
                for j in k.range("j", stop, start=start):
                    is_ahead = (left >= middle) | _precedes(keys[right], keys[left])  # a tie goes to the left
                    from_right = k.let("from_right", (right < half + stop) & is_ahead)
                    source = k.let("source", ir.where(from_right, right, left))
                    k.store(keys, n - half + j, keys[source])
                    k.store(places, n - half + j, places[source])
                    k.set(right, right + from_right.astype(INT64))
                    k.set(left, left + (~from_right).astype(INT64))
            k.set(width, 2 * width)
            k.set(half, n - half)
        for i in k.range("i", n):
            k.store(out, row * n + i, places[half + i])
    return k


@cache
def _bisection(dtype: np.dtype, side: str) -> Kernel:
    k = Kernel(f"search_{side}")
    tables, values, out = k.array("tables", dtype), k.array("values", dtype), k.array("out", INT64)
    count, m, n, tables_down, values_down = map(k.number, ["count", "m", "n", "tables_down", "values_down"])
    for row in k.range("row", count):
        for j in k.range("j", m):
            x, low, high = k.let("x", values[row * values_down + j]), k.variable("low", 0), k.variable("high", n)
            with k.as_long_as(low < high):
                middle = k.let("middle", (low + high) >> 1)
                entry = k.let("entry", tables[row * tables_down + middle])
                is_after = k.let("is_after", _precedes(entry, x) if side == "left" else ~_precedes(x, entry))
                k.set(low, ir.where(is_after, middle + 1, low))
                k.set(high, ir.where(is_after, high, middle))
            k.store(out, row * m + j, low)
    return k
