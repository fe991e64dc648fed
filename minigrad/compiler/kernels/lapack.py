"""Factorizations in compiled code: one kernel calls a routine of SciPy's LAPACK or BLAS on each matrix of a stack.

The work is in float64, as NumPy's is. Fortran reads a matrix by columns, so it sees the transpose of our rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from minigrad.compiler.cpu import ir
from minigrad.compiler.cpu.ir import INT32, Kernel, Value
from minigrad.compiler.cpu.symbols import lapack_integer
from minigrad.compiler.kernels import small_systems
from minigrad.compiler.kernels.functions import Function
from minigrad.compiler.kernels.loops import FusedLoop
from minigrad.compiler.kernels.steps import Inline
from minigrad.compiler.kernels.views import Buffer, View
from minigrad.core.graph import Shape

FLOAT64 = np.dtype(np.float64)
INFO = "info"  # stands for the argument in which a routine reports a failure
BLOCK = 64  # columns; no routine of the QR decomposition works on more at a time
CALL_CYCLES = 300  # that a routine spends on the smallest matrix


@cache
def _each_matrix(routine: str, dtypes: tuple[np.dtype, ...], order: tuple[int, ...], checked: bool) -> Kernel:
    """Fortran takes every argument by address. Each moves on by its own step, and the last may report a failure."""
    k = Kernel(routine.partition(".")[2])
    arrays = {i: k.array(f"a{i}", dtypes[i]) for i in order}
    count, steps = k.number("count"), [k.number(f"step{i}") for i in range(len(dtypes))]
    for matrix in k.range("i", count):
        k.do(ir.call(routine, *(arrays[i].at(matrix * step) for i, step in enumerate(steps)), returns=None))
        if checked:
            with k.when(arrays[len(dtypes) - 1][0] != 0):
                k.leave(1)
    return k


def _fortran_dtype(x: View) -> np.dtype:
    return FLOAT64 if x.dtype.kind == "f" else lapack_integer()


def _transposed(x: View) -> View:
    last = len(x.shape) - 1
    return x.transposed([*range(last - 1), last, last - 1])


def _converted(k: ModuleType, x: Value, dtype: np.dtype) -> Value:
    return x.astype(dtype)


def _is_nonzero(k: ModuleType, x: Value) -> Value:
    return x != 0


class Lapack:
    """The lowering of one op on a stack of matrices a, with right-hand sides b. Inside, the stack has one axis."""

    def __init__(self, to: Any, a: View, b: View | None = None) -> None:
        self.to, self.a, self.b = to, a, b or a
        self.dtype, self.lead = self.b.dtype, np.broadcast_shapes(a.shape[:-2], self.b.shape[:-2])
        self.count = math.prod(self.lead)
        self.written: set[Buffer] = set()

    def cholesky(self) -> View:
        n, factor = self.a.shape[-1], self._copy(self.a)
        self._call("lapack.dpotrf", b"U", n, factor, n, INFO, error=small_systems.NOT_POSITIVE)
        self._or_inline(small_systems.cholesky, factor)
        self._clear_below_diagonal(factor, n, n)
        return self._result(factor)

    def solve_lower(self, transposed: bool) -> View:
        a, (n, columns), x = self.a, self.b.shape[-2:], self._copy(self.b)
        self._require_regular(a)
        by_columns = a.strides[-2] == 1  # then Fortran sees a itself, and otherwise aᵀ
        matrix, triangle = self._read(_transposed(a) if by_columns else a), b"L" if by_columns else b"U"
        if columns == 1:
            self._call("blas.dtrsv", triangle, b"T" if transposed == by_columns else b"N", b"N", n, matrix, n, x, 1)
        else:  # xᵀ aᵀ = bᵀ
            trans = b"N" if transposed == by_columns else b"T"
            self._call("blas.dtrsm", b"R", triangle, trans, b"N", columns, n, 1.0, matrix, n, x, columns)
        system = _transposed(matrix) if transposed != by_columns else matrix
        self._or_inline(partial(small_systems.substitute, is_lower=not transposed), system, x)
        return self._result(x)

    def lu(self) -> list[View]:
        """The transpose of L and U in one matrix, and the pivots. A singular matrix has them too."""
        n, factors = self.a.shape[-1], self._copy(_transposed(self.a))
        pivots = self._new((n,), lapack_integer())
        self._call("lapack.dgetrf", n, n, factors, n, pivots, INFO)
        self._or_inline(small_systems.lu, _transposed(factors), pivots)
        return [self._result(factors, FLOAT64), self._result(pivots, INT32)]

    def solve_lu(self, pivots: View, transposed: bool) -> View:
        """Here a holds the factors that `lu` gave."""
        (n, columns), x = self.b.shape[-2:], self._copy(_transposed(self.b))
        self._require_regular(self.a)
        factors, pivots = self._read(self.a), self._read(pivots, rank=1)
        self._call("lapack.dgetrs", b"T" if transposed else b"N", n, columns, factors, n, pivots, x, n, INFO)
        self._or_inline(
            partial(small_systems.solve_lu, transposed=transposed), _transposed(factors), pivots, _transposed(x)
        )
        return self._result(_transposed(x))

    def eigh(self) -> list[View]:
        from scipy.linalg.lapack import dsyevd_lwork

        n, vectors = self.a.shape[-1], self._copy(self.a)
        values, (floats, integers, _) = self._new((n,)), dsyevd_lwork(n, lower=1)
        work = *self._work(floats), *self._work(integers, lapack_integer())
        self._call(
            "lapack.dsyevd", b"V", b"L", n, vectors, n, values, *work, INFO, error="Eigenvalues did not converge"
        )
        return [self._result(values), self._result(_transposed(vectors))]

    def svd(self, full: bool) -> list[View]:
        from scipy.linalg.lapack import dgesdd_lwork

        (m, n), k = self.a.shape[-2:], min(self.a.shape[-2:])
        left, right = (m, n) if full else (k, k)
        a, u, s, vt = self._copy(_transposed(self.a)), self._new((left, m)), self._new((k,)), self._new((n, right))
        work = *self._work(dgesdd_lwork(m, n, full_matrices=full)[0]), self._work(8 * k, lapack_integer())[0]
        job = b"A" if full else b"S"
        self._call("lapack.dgesdd", job, m, n, a, m, s, u, m, vt, right, *work, INFO, error="SVD did not converge")
        return [self._result(_transposed(u)), self._result(s), self._result(_transposed(vt))]

    def qr(self, full: bool) -> list[View]:
        (m, n), k = self.a.shape[-2:], min(self.a.shape[-2:])
        inner = m if full else k
        reflectors, scales, work = self._copy(_transposed(self.a)), self._new((k,)), self._work(BLOCK * max(n, inner))
        self._call("lapack.dgeqrf", m, n, reflectors, m, scales, *work, INFO)
        q, r = self._new((inner, m)), self._new((n, inner))
        self.to.copy(reflectors.along(1, range(k)), q.along(1, range(k)))
        self.to.copy(reflectors.along(2, range(inner)), r)
        self._call("lapack.dorgqr", m, inner, k, q, m, scales, *work, INFO)
        self._clear_below_diagonal(r, inner, n)
        return [self._result(_transposed(q)), self._result(_transposed(r))]

    def _clear_below_diagonal(self, x: View, rows: int, columns: int) -> None:
        """Of the matrix that Fortran sees."""
        if rows > 1:
            self._call("lapack.dlaset", b"L", rows - 1, columns, 0.0, 0.0, x.along(2, range(1, rows)), rows)
            self._or_inline(small_systems.clear_above_diagonal, x)

    def _require_regular(self, triangle: View) -> None:
        diagonal = triangle._replace(
            shape=triangle.shape[:-1], strides=(*triangle.strides[:-2], sum(triangle.strides[-2:]))
        )
        loop = FusedLoop(diagonal.shape)
        loop.check(loop.compute(_is_nonzero, loop.read(diagonal)), partial(LinAlgError, "Singular matrix"))
        self.to.plan.steps.append(loop.step(in_order=True))

    def _new(self, shape: Shape, dtype: np.dtype = FLOAT64) -> View:
        """An array for each matrix, which routines may write."""
        view = self.to.new((self.count, *shape), dtype)
        self.written.add(view.buffer)
        return view

    def _work(self, size: float, dtype: np.dtype = FLOAT64) -> tuple[View, int]:
        """Memory that all matrices share, and its length."""
        view = self.to.new((1, int(size)), dtype)
        self.written.add(view.buffer)
        return view.broadcast((self.count, int(size))), int(size)

    def _move(self, source: View, target: View) -> None:
        if source.dtype == target.dtype:
            self.to.copy(source, target)
        else:
            loop = FusedLoop(target.shape)
            loop.write(target, loop.compute(_converted, loop.read(source), dtype=target.dtype))
            self.to.plan.steps.append(loop.step())

    def _copy(self, x: View, rank: int = 2) -> View:
        shape = x.shape[-rank:]
        copy = self._new(shape, _fortran_dtype(x))
        self._move(x.broadcast(self.lead + shape), copy.reshaped(self.lead + shape))  # type: ignore[arg-type]
        return copy

    def _read(self, x: View, rank: int = 2) -> View:
        """An argument that the routine leaves alone: x where it lies, if Fortran can read it there."""
        stack = x.broadcast(self.lead + x.shape[-rank:]).reshaped((self.count, *x.shape[-rank:]))
        if stack is not None and stack.along(0, 0).is_contiguous and x.dtype == _fortran_dtype(x):
            return stack
        return self._copy(x, rank)

    def _result(self, stack: View, dtype: np.dtype | None = None) -> View:
        dtype = self.dtype if dtype is None else dtype
        result = self.to.reshaped(stack, self.lead + stack.shape[1:])
        if result.dtype != dtype:
            self._move(result, result := self.to.new(result.shape, dtype))
        return result

    def _call(self, routine: str, *args: View | bytes | float | str, error: str | None = None) -> None:
        views = [
            x if isinstance(x, View) else self._work(1, lapack_integer())[0] if x is INFO else self._scalar(x)
            for x in args
        ]
        reads = [i for i, x in enumerate(views) if x.buffer not in self.written]
        writes = [i for i, x in enumerate(views) if x.buffer in self.written]
        kernel = _each_matrix(routine, tuple(x.dtype for x in views), (*reads, *writes), error is not None)
        numbers, errors = [self.count, *(x.strides[0] for x in views)], [partial(LinAlgError, error)]
        self.to.call(kernel, [views[i] for i in reads], [views[i] for i in writes], numbers, errors=errors)

    def _or_inline(self, routine: Callable[..., None], *stacks: View) -> None:
        """For small matrices, the last call can also be this routine of `small_systems.py`."""
        n = max(length for stack in stacks for length in stack.shape[1:])
        if n > small_systems.LARGEST:
            return

        def write(f: Function) -> None:
            for i in [0] if self.count == 1 else f.range("matrix", f.argument(self.count)):
                routine(f, *(f.row(stack, i) for stack in stacks))

        step = self.to.plan.steps[-1]
        step.work = self.count * (10 * n + n**3 / 3)
        step.inline = Inline(write, small_systems.instructions(n), self.count * CALL_CYCLES)

    def _scalar(self, x: bytes | float | str) -> View:
        value = (
            np.frombuffer(x, np.uint8)
            if isinstance(x, bytes)
            else np.array([x], lapack_integer() if type(x) is int else float)
        )
        return self.to.plan.constant(value).broadcast((self.count,))
