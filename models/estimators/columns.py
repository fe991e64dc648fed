"""Statistics of the columns of X, wherever it lies, and without a temporary as large as it."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

from models.estimators import blockwise
from models.estimators.base import warn
from models.estimators.inputs import EPSILONS, ROUNDINGS, Data
from models.tables import Column, Matrix, dense

_LEAST_SQUARE = 1e-300
_CANCELLED = 1e-6  # a variance below this share of the mean square has lost most of its digits


def as_array(X: Matrix) -> Matrix:
    """A sparse X with NumPy's operators, and in float64, since SciPy would convert it at every product."""
    if type(X) is np.ndarray or not sparse.issparse(X):
        return X
    array = sparse.csr_array(X, dtype=np.float64)
    array.has_canonical_format = X.format == "csr" and X.has_canonical_format  # or SciPy would look again
    return array


@np.errstate(over="ignore", invalid="ignore")
def moments(X: Matrix, weights: Column | None, name: str = "X") -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean and standard deviation of each column."""
    # Measured from a typical row, a column far from 0 keeps its digits. But a sparse one would fill up.
    typical = 0 if weights is None else int(weights.argmax())
    if type(X) is np.ndarray or not sparse.issparse(X):
        mean, variance = _about(np.asarray(X[typical], np.float64), X, weights)
    else:
        mean, square = averages(X, weights, lambda rows: (rows, _squares(rows)))
        variance = square - mean**2
        if (is_far := variance < _CANCELLED * square).any():
            mean, variance = _about(np.where(is_far, dense(X[[typical]])[0], 0.0), X, weights)
    square = variance + mean**2
    if not _LEAST_SQUARE <= square.min() <= square.max() < np.inf:
        _check_squares(X, weights, square, name)
    return mean, np.sqrt(np.maximum(variance, 0))


def _about(origin: np.ndarray, X: Matrix, weights: Column | None) -> tuple[np.ndarray, np.ndarray]:
    mean, square = averages(X, weights, lambda rows: (near := shifted(rows, origin), _squares(near)))
    return origin + mean, square - mean**2


def _squares(rows: Matrix) -> Matrix:
    return type(rows)((rows.data**2, rows.indices, rows.indptr), rows.shape) if hasattr(rows, "indptr") else rows * rows


def _check_squares(X: Matrix, weights: Column | None, squares: np.ndarray, name: str) -> None:
    is_tiny = squares < _LEAST_SQUARE
    if sparse.issparse(X) and np.abs(X.data).min(initial=1) > 1e-100:
        is_tiny[:] = False  # those columns are empty
    if is_tiny.any():
        is_tiny &= averages(X, weights, lambda rows: (rows != 0,))[0] > 0
    if (is_bad := is_tiny | ~np.isfinite(squares)).any():
        raise ValueError(
            f"column {is_bad.argmax()} of {name} is too large or too small to be squared (beyond 1e±150); rescale it"
        )


def beyond_rounding(mean: np.ndarray, deviation: np.ndarray, data: Data) -> np.ndarray:
    """The deviations, with 0 for those that the rounding of a constant could make."""
    return np.where(deviation > data.precision * np.abs(mean), deviation, 0.0)


def report_rounding(mean: np.ndarray, deviation: np.ndarray, data: Data) -> None:
    """Name a column that varies, but only in its last digits. It is left out, or refused if it may hold real values."""
    is_lost = deviation != beyond_rounding(mean, deviation, data)
    if not is_lost.any():
        return
    epsilon = np.broadcast_to(data.precision / ROUNDINGS, mean.shape)
    is_doubtful = is_lost & (epsilon >= min(EPSILONS.values())) & (deviation > epsilon * np.abs(mean))
    j = int((is_doubtful if is_doubtful.any() else is_lost).argmax())
    found = (
        f"column {j if data.names is None else data.names[j]!r} of X varies by {deviation[j]:.3g} around "
        f"{mean[j]:.6g}, which its dtype cannot tell from rounding"
    )
    if is_doubtful.any():
        raise ValueError(f"{found}; if the values are exact, convert X to float64, and otherwise drop the column")
    warn(f"{found}, so it is left out; if the values are exact, subtract their mean first")


def averages(X: Matrix, weights: Column | None, terms: Callable[[Matrix], Sequence[Matrix]]) -> np.ndarray:
    """The weighted means over the rows of each of `terms(rows)`."""
    stack = np.stack if blockwise.is_chunked(X) else np.array
    return total(X, weights, lambda rows, shares: stack([shares @ term for term in terms(rows)]))


def total(
    X: Matrix, weights: Column | None, term: Callable[[Matrix, Column], Matrix], numbers: int = blockwise.CACHED
) -> np.ndarray:
    """The sum of term(rows, their shares of the weight) over blocks of X that hold about so many numbers."""
    n = X.shape[0]
    if blockwise.is_chunked(X):  # one graph, so that X is read once
        shares = np.ones_like(X[:, 0], dtype=float) / n if weights is None else weights / float(weights.sum())
        return np.asarray(term(X.astype(np.float64), shares))
    shares = np.full(n, 1 / n) if weights is None else weights / weights.sum()
    if not isinstance(X, np.ndarray):
        return term(X, shares)
    if X.size <= numbers:
        return term(np.asarray(X, np.float64), shares)
    blocks = blockwise.row_spans(X, numbers)
    return np.asarray(sum(term(np.asarray(X[rows], np.float64), shares[rows]) for rows in blocks))


def shifted(X: Matrix, shift: np.ndarray) -> Matrix:
    """X − shift. In a sparse X, only the shifted columns fill up."""
    if type(X) is np.ndarray or not sparse.issparse(X):
        return X - shift
    return X - sparse.csr_array(np.ones((X.shape[0], 1))) @ sparse.csr_array(shift[None])


def median(values: np.ndarray, weights: np.ndarray | None) -> float:
    """That of the values, each repeated as often as its weight says."""
    if weights is None:
        return float(np.median(values))
    order = np.argsort(values)
    below = np.cumsum(weights[order])
    middles = np.searchsorted(below, below[-1] * np.array([0.5 - 1e-12, 0.5 + 1e-12]))
    return float(values[order[middles]].mean())
