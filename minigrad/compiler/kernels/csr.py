"""The product of a sparse matrix, in compressed rows, with a dense one."""

from __future__ import annotations

from functools import cache, partial

import numpy as np

from minigrad.compiler.cpu.ir import INT64, Kernel, Pointer, Value, value
from minigrad.compiler.cpu.target import target
from minigrad.compiler.kernels.steps import Cut, Step
from minigrad.compiler.kernels.views import View

_OUTSIDE = partial(IndexError, "a sparse matrix has an entry outside its shape")
_REGISTERS = 4  # that hold a stretch of a row's sums


def product(x: View, data: View, indices: View, indptr: View, out: View, transposed: bool) -> Step:
    """out = A @ x, or out += Aᵀ @ x. The vectors are contiguous, and so are the rows of x and out."""
    count, width = indptr.size - 1, x.shape[1]
    lanes = min(1 << (width - 1).bit_length(), _REGISTERS * target().lanes(x.dtype))
    kernel = _kernel(x.dtype, indices.dtype, indptr.dtype, lanes, width % lanes == 0, transposed)
    starts, stops = indptr.along(0, range(count)), indptr.along(0, range(1, count + 1))
    numbers = [count, (out if transposed else x).shape[0], width, x.strides[0]]
    cuts = [] if transposed else [Cut(0, count, [None, None, None, 0, 0, 0])]
    work = (data.size + count) * (3 + width / 4)
    return Step(kernel, [x, data, indices, starts, stops], [out], numbers, [_OUTSIDE], work, lambda: cuts)


def _column(k: Kernel, indices: Pointer, entry: Value, columns: Value) -> Value:
    column = k.let("column", indices[entry].astype(INT64))
    with k.when(column.view(np.uint64) >= columns.view(np.uint64)):  # as unsigned, a negative one is too large
        k.leave(1)
    return column


@cache
def _kernel(
    dtype: np.dtype, index: np.dtype, pointer: np.dtype, lanes: int, is_whole: bool, transposed: bool
) -> Kernel:
    """Each row of A gathers rows of x into one of the result; transposed, it scatters its row of x."""
    k = Kernel("sparse_scatter" if transposed else "sparse_gather")
    x, data, indices = k.array("x", dtype), k.array("data", dtype), k.array("indices", index)
    starts, stops, out = k.array("starts", pointer), k.array("stops", pointer), k.array("out", dtype)
    count, columns, width, stride = map(k.number, ["count", "columns", "width", "stride"])
    for i in k.range("i", count):
        start, stop = k.let("start", starts[i].astype(INT64)), k.let("stop", stops[i].astype(INT64))
        for j in k.range("j", width, step=lanes):
            live = None if is_whole else k.let("live", width - j)
            if transposed:
                row = k.let("row", x.load(i * stride + j, lanes, live))
                for entry in k.range("entry", stop, start=start):
                    place = k.let("place", _column(k, indices, entry, columns) * width + j)
                    k.store(out, place, out.load(place, lanes, live, steady=True) + data[entry] * row, live)
            else:
                total = k.variable("total", value(0, dtype).spread(lanes))
                for entry in k.range("entry", stop, start=start):
                    place = _column(k, indices, entry, columns) * stride + j
                    k.set(total, total + data[entry] * x.load(place, lanes, live, steady=True))
                k.store(out, i * width + j, total, live)
    return k
