"""Tables of rows, which the kernels and the estimators share: their types, and two helpers."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

# Data frames, sparse matrices and Dask arrays share no base class, and their libraries are imported late or never.
Table: TypeAlias = Any  # rows as a user holds them, which may be lists too
Matrix: TypeAlias = Any  # checked ones: a NumPy array, a CSR matrix or a Dask array
Column: TypeAlias = Any  # one entry for each row, in a NumPy array or a Dask array


def dense(X: Table, dtype: DTypeLike | None = None) -> np.ndarray:
    """A NumPy array, also for a sparse matrix."""
    return np.asarray(X.toarray() if hasattr(X, "toarray") else X, dtype)


def spans(n: int, size: int) -> Iterator[slice]:
    """Consecutive slices of at most `size` rows that cover n rows."""
    return (slice(start, min(start + size, n)) for start in range(0, n, size))
