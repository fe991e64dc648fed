"""Statistics of the columns of X, wherever it lies, and without a temporary as large as it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from models.estimators import blockwise
from models.tables import dense


def as_array(X: Any) -> Any:
    """A sparse X with NumPy's operators, and in float64, since SciPy would convert it at every product."""
    if not sparse.issparse(X):
        return X
    array = sparse.csr_array(X, dtype=np.float64)
    array.has_canonical_format = X.format == "csr" and X.has_canonical_format  # or SciPy would look again
    return array


@np.errstate(over="ignore", invalid="ignore")
def moments(X: Any, weights: Any, precision: Any = 0.0, name: str = "X") -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean and standard deviation of each column. A deviation within the relative `precision` is 0."""
    mean, square = averages(X, weights, lambda rows: (rows, _squares(rows)))
    tiny = square < 1e-300
    if sparse.issparse(X) and tiny.any() and np.abs(X.data).min(initial=1) > 1e-100:
        tiny[:] = False  # those columns are empty
    if tiny.any():
        tiny &= averages(X, weights, lambda rows: (rows != 0,))[0] > 0
    if (bad := tiny | ~np.isfinite(square)).any():
        raise ValueError(
            f"column {bad.argmax()} of {name} is too large or too small to be squared (beyond 1e±150); rescale it"
        )
    variance = square - mean**2
    cancelled = variance < 1e-6 * square
    if cancelled.any():  # the subtraction lost most digits: measure again, from a typical row
        origin = np.where(cancelled, dense(X[[0 if weights is None else int(weights.argmax())]])[0], 0.0)
        mean, square = averages(X, weights, lambda rows: (near := shifted(rows, origin), near**2))
        mean, variance = origin + mean, square - mean**2
    deviation = np.sqrt(np.maximum(variance, 0))
    return mean, np.where(deviation > precision * np.abs(mean), deviation, 0.0)


def _squares(rows: Any) -> Any:
    return type(rows)((rows.data**2, rows.indices, rows.indptr), rows.shape) if sparse.issparse(rows) else rows**2


def averages(X: Any, weights: Any, terms: Callable[[Any], tuple[Any, ...]]) -> Any:
    """The weighted means over the rows of each of `terms(rows)`."""
    return total(X, weights, lambda rows, shares: np.stack([shares @ term for term in terms(rows)]))


def total(X: Any, weights: Any, term: Callable[[Any, Any], Any], numbers: int = 2**16) -> np.ndarray:
    """The sum of term(rows, their shares of the weight) over blocks of X that hold about so many numbers."""
    n = X.shape[0]
    if blockwise.is_chunked(X):  # one graph, so that X is read once
        shares = np.ones_like(X[:, 0], dtype=float) / n if weights is None else weights / float(weights.sum())
        return np.asarray(term(X.astype(np.float64), shares))
    shares = np.broadcast_to(1 / n, n) if weights is None else weights / weights.sum()
    if sparse.issparse(X):
        return term(X, np.ascontiguousarray(shares))
    blocks = blockwise.row_spans(X, numbers)
    return np.asarray(sum(term(np.asarray(X[rows], np.float64), np.ascontiguousarray(shares[rows])) for rows in blocks))


def shifted(X: Any, shift: np.ndarray) -> Any:
    """X − shift. In a sparse X, only the shifted columns fill up."""
    if not sparse.issparse(X):
        return X - shift
    return X - sparse.csr_array(np.ones((X.shape[0], 1))) @ sparse.csr_array(shift[None])
