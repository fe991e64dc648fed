"""Matrix products. BLAS does the small and the huge; those between get a kernel that our own threads can share.

On a product of some hundred microseconds, BLAS's threads lose a third of the time to copying and waiting, and then
they spin on the cores that the next fused loop wants.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from minigrad.compiler.access import SCRATCH_BYTES
from minigrad.compiler.kernels.loops import PIECES
from minigrad.compiler.lanes import LANES
from minigrad.compiler.memory import Split, Step, View

TILED_WORK = range(1_000_001, 2**27)  # multiplications; below, BLAS copies nothing, and above, its copies pay
ROWS, ROW_BYTES = 6, 256  # a tile of the result, which fills 24 of the 32 registers of AVX-512
PIECE_ROWS = 16 * ROWS  # at least: each piece of rows copies all of b

# BLAS takes everything by address, so it reads its sizes straight from the tape.
GEMM = """\
def blas_gemm(args, slots):
    a, b = operand(args, slots, 0, {dtype}), operand(args, slots, 1, {dtype})
    one_and_zero, out = operand(args, slots, 2, {dtype}), operand(args, slots, 3, {dtype})
    gemm, count, a_step, b_step, out_step = args[8], args[9], args[10], args[11], args[12]
    flip_a, flip_b, lda, ldb = address_of(args, 13), address_of(args, 14), address_of(args, 15), address_of(args, 16)
    m, n, k = address_of(args, 17), address_of(args, 18), address_of(args, 19)
    for i in range(count):
        call_address(gemm, flip_b, flip_a, n, m, k, one_and_zero, address_of(b, i * b_step), ldb,
                     address_of(a, i * a_step), lda, address_of(one_and_zero, 1), address_of(out, i * out_step), n)
    return 0
"""

# A panel of b is copied to where it stays in the first cache, and each tile of the result adds its share in registers.
# A line with {r} is repeated for each row of the tile, and one with {v} for each vector. Past the end, rows repeat.
TILED = """\
def tiled_product(args, slots):
    a, b, out = operand(args, slots, 0, {dtype}), operand(args, slots, 1, {dtype}), operand(args, slots, 2, {dtype})
    m, n, k, a_down, a_across = args[6], args[7], args[8], args[9], args[10]
    b_down, b_across, out_down = args[11], args[12], args[13]
    panel = scratch(b)
    for j in range(0, n, {width}):
        for top in range(0, k, {depth}):
            depth = min(k - top, {depth})
            for v in range(0, {width}, LANES):
                live, corner = n - j - v, top * b_down + (j + v) * b_across
                if b_across == 1 or live <= 0:
                    for p in range(depth):
                        store(panel, p * {width} + v, load(b, corner + p * b_down, live), LANES)
                else:
                    for p in range(0, depth, LANES):
                        transpose(panel, p * {width} + v, {width}, b, corner + p, b_across, live, depth - p)
            so_far = n - j if top else 0
            for i in range(0, m, {rows}):
                i{r} = min(i + {r}, m - 1)
                c{r}_{v} = load(out, i{r} * out_down + j + {v}, so_far - {v})
                for p in range(depth):
                    b{v} = load(panel, p * {width} + {v}, LANES)
                    c{r}_{v} = fma(load(a, i{r} * a_down + (top + p) * a_across), b{v}, c{r}_{v})
                store(out, i{r} * out_down + j + {v}, c{r}_{v}, n - j - {v})
    return 0
"""


def blas_product(a: View, b: View, one_and_zero: View, out: View) -> Step:
    """The products of two stacks of matrices, each of which has a `blas_layout`."""
    (count, m, k), n = a.shape, b.shape[2]
    (flip_a, lda), (flip_b, ldb) = blas_layout(a), blas_layout(b)
    numbers = [_gemm(a.dtype), count, a.strides[0], b.strides[0], m * n, flip_a, flip_b, lda, ldb, m, n, k]
    return Step(GEMM.format(dtype=a.dtype), [a, b, one_and_zero], [out], numbers)


def blas_layout(stack: View) -> tuple[int, ...]:
    """Whether BLAS must see the matrices transposed, and the distance between their lines. Empty if it cannot."""
    for flag, along, across in ("N", 2, 1), ("T", 1, 2):
        if stack.strides[along] == 1 and stack.shape[along] <= stack.strides[across] < 2**31:
            return ord(flag), stack.strides[across]
    return ()


def suits_tiles(a: View, b: View) -> bool:
    """Whether the product of these stacks is one of middling size, which fills its tiles."""
    (count, m, k), n, width = a.shape, b.shape[2], ROW_BYTES // a.dtype.itemsize
    filled = m * n >= 0.7 * (m + -m % ROWS) * (n + -n % width)
    return count == 1 and m * n * k in TILED_WORK and filled and _has_avx512()


def tiled_product(a: View, b: View, out: View) -> Step:
    """The product of two stacks of one matrix, cut by rows or by columns: whichever gives more pieces."""
    (_, m, k), n, size = a.shape, b.shape[2], a.dtype.itemsize
    rows = Split.of(0, m, max(PIECE_ROWS, -(-m // PIECES)), ROWS, [a.strides[1] * size, 0, n * size])
    columns = Split.of(1, n, -(-n // PIECES), ROW_BYTES // size, [0, b.strides[2] * size, size])
    split = max(columns, rows, key=lambda split: split.pieces)
    numbers = [m, n, k, *a.strides[1:], *b.strides[1:], n]
    return Step(_tiled_source(a.dtype), [a, b], [out], numbers, split=split if split.pieces > 1 else None)


@cache
def _tiled_source(dtype: np.dtype) -> str:
    width = ROW_BYTES // dtype.itemsize
    return "".join(
        line.format(dtype=dtype, rows=ROWS, width=width, depth=SCRATCH_BYTES // ROW_BYTES, r=r, v=v)
        for line in TILED.splitlines(keepends=True)
        for r in range(ROWS if "{r}" in line else 1)
        for v in range(0, width if "{v}" in line else 1, LANES)
    )


@cache
def _has_avx512() -> bool:
    from numba.core.registry import cpu_target

    return "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]


@cache
def _gemm(dtype: np.dtype) -> int:
    """The address of SciPy's matrix product. It is an argument of the kernel, which can therefore be cached."""
    from numba.extending import get_cython_function_address

    return get_cython_function_address("scipy.linalg.cython_blas", "sgemm" if dtype == np.float32 else "dgemm")
