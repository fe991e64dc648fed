"""Data that must never be held whole: memory maps, and Dask arrays, of which only the methods are used here."""

import copy
import functools
from collections.abc import Callable, Iterator
from numbers import Real

import numpy as np
from numpy.typing import DTypeLike
from sklearn.utils.validation import check_is_fitted, validate_data

import optim
from models.estimators.base import Estimator, Method
from models.tables import Column, Matrix, Table, spans

CACHED = 2**16  # numbers that fit the processor's cache


def is_chunked(*arrays: Table) -> bool:
    """Whether any of these is a Dask collection."""
    return any(hasattr(a, "__dask_graph__") and a.__dask_graph__() is not None for a in arrays)


def is_mapped(X: Table) -> bool:
    """Whether X is a matrix of numbers in a memory map, or a view of one."""
    base = X
    while isinstance(base, np.ndarray) and not isinstance(base, np.memmap):
        base = base.base
    return isinstance(base, np.memmap) and X.ndim == 2 and X.size > 0 and X.dtype.kind in "biuf"


def row_spans(X: Matrix, numbers: int = CACHED) -> Iterator[slice]:
    """The rows of X in blocks of so many numbers, so that no temporary is as large as the data."""
    return spans(X.shape[0], max(numbers // X.shape[1], 1))


def as_array(data: Table) -> Matrix:
    """A Dask array for a Dask collection, and otherwise a NumPy array."""
    if not is_chunked(data):
        return np.asarray(data)
    array = data.to_dask_array() if hasattr(data, "to_dask_array") else getattr(data, "data", data)
    if not hasattr(array, "map_blocks"):
        raise TypeError(f"expected a Dask array or data frame, not a {type(data).__name__}")
    return array


def each_chunk(f: Callable[[np.ndarray], np.ndarray], vector: Column, dtype: DTypeLike) -> Column:
    """f(vector), which for a Dask array is lazy and goes chunk by chunk."""
    return vector.map_blocks(f, meta=np.empty(0, dtype)) if is_chunked(vector) else f(vector)


def aligned(X: Table, y: Table, sample_weight: Table | None) -> tuple[Matrix, Column, Column | None]:
    """X, y and the weights or None, as checked Dask arrays that are cut at the same rows."""
    if isinstance(sample_weight, Real):
        y = as_array(y)
        sample_weight = np.ones_like(y if y.ndim == 1 else y[:, 0], dtype=float) * sample_weight
    problem = optim.LinearSum(optim.losses.squared, X, y, sample_weight)
    if problem.X.shape[1] == 0 or problem.y.ndim > 2:
        raise ValueError(
            f"X needs a column and y at most two axes, but they are {problem.X.shape} and {problem.y.shape}"
        )
    return problem.X, problem.y, problem.weights


def check_columns(estimator: Estimator, X: Table, reset: bool) -> None:
    """Remember the number and the names of X's columns, or compare them with those remembered."""
    validate_data(estimator, X.head(0) if hasattr(X, "head") else X, reset=reset, skip_check_array=True)


def by_blocks(predict: Method) -> Method:
    """Decorate a method from rows to rows, so that it reads a memory map in pieces and maps a Dask array lazily."""

    @functools.wraps(predict)
    def blockwise(self: Estimator, X: Table) -> Matrix:
        if not (is_mapped(X) or is_chunked(X)):
            return predict(self, X)
        check_is_fitted(self)
        array = as_array(X)
        if array.ndim != 2:
            raise ValueError(f"X must have shape (rows, columns), not {array.shape}")
        check_columns(self, X, reset=False)
        # A copy, since a lazy result must not follow a later fit. It will see plain arrays, without names.
        model = copy.copy(self)
        model.__dict__.pop("feature_names_in_", None)
        empty = predict(model, np.zeros((1, array.shape[1]), array.dtype if array.dtype.kind == "f" else float))[:0]
        if is_mapped(X):
            return np.concatenate([predict(model, np.array(X[rows])) for rows in row_spans(X)])
        return array.rechunk({1: -1}).map_blocks(
            lambda block: predict(model, np.array(block) if is_mapped(block) else block) if block.shape[0] else empty,
            chunks=(array.chunks[0], *empty.shape[1:]),
            drop_axis=[1] if empty.ndim == 1 else [],
            meta=empty,
        )

    return blockwise  # type: ignore[return-value]
