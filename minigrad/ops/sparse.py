"""Sparse matrices. They are constants to every derivative, so their product with a Tensor is one linear op."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from minigrad.core.arrays import check_dtype
from minigrad.core.graph import Op, Shape
from minigrad.core.tensor import Tensor, TensorLike, as_tensor, bind, wrap
from minigrad.core.trees import Container
from minigrad.ops.base import linear
from minigrad.ops.pointwise import promote
from minigrad.ops.shapes import concatenate, moveaxis, reshape, with_batch

if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix


class Sparse(Container):
    """A copy of any SciPy sparse matrix, for the products `S @ t`, `t @ S` and `S.T @ t` with a dense t.

    They cost what the entries do, and work under every transform. The matrix is a constant to every derivative.
    As an argument of a jitted function, another of the same shape and number of entries needs no new trace.

    >>> import scipy.sparse
    >>> from minigrad import grad
    >>> S = Sparse(scipy.sparse.csr_array([[0.0, 2.0], [1.0, 0.0]]))
    >>> grad(lambda x: (S @ x).sum())(np.ones(2))
    array([1., 2.])
    """

    __array_priority__ = 100  # so that NumPy leaves `array @ S` to us
    ndim = 2
    # Compressed rows, of the matrix or of its transpose: row i has data[k] in column indices[k], for k from indptr[i].
    data: Tensor
    indices: Tensor
    indptr: Tensor
    is_transposed: bool
    shape: Shape

    def __init__(self, A: sparray | spmatrix | Sparse) -> None:
        if isinstance(A, Sparse):
            vars(self).update(vars(A))
            return
        if not hasattr(A, "tocsr"):
            raise TypeError(f"Sparse takes a SciPy sparse matrix, not {type(A).__name__}; a dense one needs no wrapper")
        if len(A.shape) != 2:
            raise ValueError(f"Sparse takes a matrix, but the shape is {A.shape}")
        check_dtype(A.dtype)
        self.shape = tuple(map(int, A.shape))
        self.is_transposed = A.format == "csc"
        rows = (A.T if self.is_transposed else A).tocsr(copy=True)
        rows.check_format()
        self.data, self.indices, self.indptr = (Tensor(x) for x in (rows.data, rows.indices, rows.indptr))

    @property
    def dtype(self) -> np.dtype:
        """NumPy's type of the entries."""
        return self.data.dtype

    @property
    def nnz(self) -> int:
        """The number of stored entries."""
        return self.data.size

    @property
    def T(self) -> Sparse:
        """The transpose, which shares the entries."""
        transpose = copy.copy(self)
        transpose.shape = self.shape[::-1]
        transpose.is_transposed = not self.is_transposed
        return transpose

    def __matmul__(self, x: TensorLike) -> Tensor:
        return self._along(_dense(x), -2)

    def __rmatmul__(self, x: TensorLike) -> Tensor:
        return self.T._along(_dense(x), -1)

    dot = __matmul__

    def __repr__(self) -> str:
        return f"Sparse(shape={self.shape}, nnz={self.nnz}, dtype={self.dtype})"

    def _along(self, x: Tensor, axis: int) -> Tensor:
        """The matrix applied to one axis of x. All other axes become the columns of a single product."""
        axis = axis if x.ndim > 1 else -1
        if not x.ndim or x.shape[axis] != self.shape[1]:
            raise ValueError(f"matmul: shape {x.shape} does not fit the sparse matrix's inner length {self.shape[1]}")
        data, x = map(wrap, promote([self.data, moveaxis(x, axis, 0)])[0])
        columns = reshape(x, (len(x), math.prod(x.shape[1:])))
        matrix = data, self.indices, self.indptr
        product = bind(SPARSE_PRODUCT, columns, *matrix, rows=self.shape[0], transposed=self.is_transposed)
        return moveaxis(reshape(product, (self.shape[0], *x.shape[1:])), 0, axis)


def _dense(x: TensorLike) -> Tensor:
    if isinstance(x, Sparse) or hasattr(x, "tocsr"):
        raise TypeError("one factor of a product must be dense: multiply two sparse matrices in SciPy, then wrap that")
    return as_tensor(x)


def _product(
    x: np.ndarray, data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, rows: int, transposed: bool
) -> np.ndarray:
    from scipy.sparse import csc_array, csr_array

    if indices.size and indices.max() >= (rows if transposed else len(x)):  # SciPy would not look
        raise IndexError("a sparse matrix has an entry outside its shape")
    return (csc_array if transposed else csr_array)((data, indices, indptr), (rows, len(x))) @ x


def _batch(inputs: Sequence[Tensor], batched: Sequence[bool], size: int, rows: int, transposed: bool) -> Tensor:
    length, width = inputs[0].shape[-2:]
    if not any(batched[1:]):  # the examples stand side by side
        x = reshape(moveaxis(inputs[0], 0, 1), (length, size * width))
        product = bind(SPARSE_PRODUCT, x, *inputs[1:], rows=rows, transposed=transposed)
        return moveaxis(reshape(product, (rows, size, width)), 1, 0)
    x, data, indices, indptr = with_batch(inputs, batched, size)  # their matrices stand along one diagonal
    example = np.arange(size)[:, None]
    indices = reshape(indices + example * (rows if transposed else length), -1)
    indptr = concatenate([indptr[:, :-1] + example * data.shape[1], [data.size]], None)
    stacked = reshape(x, (size * length, width)), reshape(data, -1), indices, indptr
    return reshape(bind(SPARSE_PRODUCT, *stacked, rows=size * rows, transposed=transposed), (size, rows, width))


SPARSE_PRODUCT: Op = linear(
    "sparse_product",  # with a dense matrix x, into so many rows
    value=_product,
    infer=lambda x, *matrix, rows, transposed: ((rows, x.shape[1]), x.dtype),
    transpose=lambda g, x, *matrix, rows, transposed: bind(
        SPARSE_PRODUCT, g, *matrix, rows=x.shape[0], transposed=not transposed
    ),
    batch=_batch,
    lower=lambda to, x, *matrix, rows, transposed: to.sparse_product(x, *matrix, transposed),
)
