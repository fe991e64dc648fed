"""Two helpers for tables of rows, which the kernels and the estimators share."""

from collections.abc import Iterator
from typing import Any

import numpy as np


def dense(X: Any, dtype: Any = None) -> np.ndarray:
    """A NumPy array, also for a sparse matrix."""
    return np.asarray(X.toarray() if hasattr(X, "toarray") else X, dtype)


def spans(n: int, size: int) -> Iterator[slice]:
    """Consecutive slices of at most `size` rows that cover n rows."""
    return (slice(start, min(start + size, n)) for start in range(0, n, size))
