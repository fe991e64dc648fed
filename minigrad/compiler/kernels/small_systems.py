"""Factorizations and solves of small matrices, inside a `Function`, where calling LAPACK costs more than they do.

Each works in place, and gives what its routine of LAPACK gives.
"""

from __future__ import annotations

from functools import partial

from numpy.linalg import LinAlgError

from minigrad.compiler.cpu import ir
from minigrad.compiler.cpu.arithmetic import absolute, fma, sqrt
from minigrad.compiler.cpu.ir import Index
from minigrad.compiler.kernels.functions import Function
from minigrad.compiler.kernels.views import View

LARGEST = 16  # rows; beyond them LAPACK's vectors win
UNROLLED = 6  # rows
NOT_POSITIVE = "Matrix is not positive definite"


def instructions(n: int) -> int:
    return 50 + 3 * n**3 if n <= UNROLLED else 150


def cholesky(f: Function, a: View) -> None:
    """The lower triangle becomes L with L Lᵀ = a."""
    n = a.shape[0]
    count = partial(f.count, unrolled=n <= UNROLLED)
    for j in count(0, n):
        pivot = f.get(a, j, j)
        f.fail_if(pivot <= 0, partial(LinAlgError, NOT_POSITIVE))
        root = f.let("root", sqrt(pivot))
        f.put(a, (j, j), root)
        for i in count(j + 1, n):
            f.put(a, (i, j), f.get(a, i, j) / root)
            for k in count(j + 1, i + 1):
                f.put(a, (i, k), fma(-f.get(a, i, j), f.get(a, k, j), f.get(a, i, k)))


def clear_above_diagonal(f: Function, a: View) -> None:
    rows, columns = a.shape
    for i in f.count(0, rows, rows <= UNROLLED):
        for j in f.count(i + 1, columns, rows <= UNROLLED):
            f.put(a, (i, j), 0)


def lu(f: Function, a: View, pivots: View) -> None:
    """Gaussian elimination with partial pivoting. Row j was swapped with row pivots[j] − 1."""
    n = a.shape[0]
    count = partial(f.count, unrolled=n <= UNROLLED)
    for j in count(0, n):
        best, largest = f.variable("best", j), f.variable("largest", absolute(f.get(a, j, j)))
        for i in count(j + 1, n):
            size = f.let("size", absolute(f.get(a, i, j)))
            f.set(best, ir.where(size > largest, ir.value(i), best))
            f.set(largest, ir.where(size > largest, size, largest))
        f.put(pivots, [j], (best + 1).astype(pivots.dtype))
        _swap_rows(f, a, j, best)
        pivot = f.get(a, j, j)
        divisor = f.let("divisor", ir.where(pivot == 0, 1, pivot))  # the rest of the column is 0 too
        for i in count(j + 1, n):
            factor = f.let("factor", f.get(a, i, j) / divisor)
            f.put(a, (i, j), factor)
            for k in count(j + 1, n):
                f.put(a, (i, k), fma(-factor, f.get(a, j, k), f.get(a, i, k)))


def substitute(f: Function, a: View, x: View, is_lower: bool, is_unit: bool = False) -> None:
    """x becomes a⁻¹ x, for a triangular a. With `is_unit` its diagonal counts as 1."""
    n, columns = x.shape
    if not is_lower:
        backwards = range(n)[::-1]
        a, x = a.sliced([backwards, backwards]), x.along(0, backwards)
    count = partial(f.count, unrolled=n <= UNROLLED)
    for column in f.count(0, columns, max(n, columns) <= UNROLLED):
        for j in count(0, n):
            known = f.let("known", f.get(x, j, column) if is_unit else f.get(x, j, column) / f.get(a, j, j))
            f.put(x, (j, column), known)
            for i in count(j + 1, n):
                f.put(x, (i, column), fma(-known, f.get(a, i, j), f.get(x, i, column)))


def solve_lu(f: Function, factors: View, pivots: View, x: View, transposed: bool) -> None:
    n = x.shape[0]
    if transposed:
        substitute(f, factors.transposed([1, 0]), x, is_lower=True)
        substitute(f, factors.transposed([1, 0]), x, is_lower=False, is_unit=True)
    for step in f.count(0, n, n <= UNROLLED):
        j = n - 1 - step if transposed else step
        _swap_rows(f, x, j, f.let("other", f.get(pivots, j).astype(ir.INT64) - 1))
    if not transposed:
        substitute(f, factors, x, is_lower=True, is_unit=True)
        substitute(f, factors, x, is_lower=False)


def _swap_rows(f: Function, a: View, j: Index, other: ir.Value) -> None:
    """The other row is j or a later one. Unrolled code tries each, since an unknown index would keep a in memory."""
    rows, columns = a.shape

    def swap(i: Index) -> None:
        for k in f.count(0, columns, columns <= UNROLLED):
            upper, lower = f.get(a, j, k), f.get(a, i, k)
            f.put(a, (j, k), lower)
            f.put(a, (i, k), upper)

    if isinstance(j, ir.Value):
        swap(other)
        return
    for i in range(j + 1, rows):
        with f.when(other == i):
            swap(i)
