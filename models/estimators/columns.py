"""Statistics of the columns of X, and changes of variables that ease a linear fit without moving its optimum."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg, sparse

from models.estimators import blockwise

EPSILONS = {"float16": 2.0**-10, "float32": 2.0**-23}  # every other type becomes float64
ROUNDINGS = 4  # a column is taken to be exact but for this many units in its last place
MAX_DEPENDENT = 3000  # the most columns among which dependences are sought, at a cost of their number squared


def precision(X: Any) -> np.ndarray:
    """The relative error that rounding may have left in X as the user holds it: one number, or one for each column."""
    dtypes = list(X.dtypes) if hasattr(X, "columns") and hasattr(X, "dtypes") else [getattr(X, "dtype", float)]
    epsilons = [EPSILONS.get(str(dtype).lower(), 2.0**-52) for dtype in dtypes]
    return ROUNDINGS * np.array(epsilons)


def as_array(X: Any) -> Any:
    """A sparse X with NumPy's operators, and in float64, since SciPy would convert it at every product."""
    return sparse.csr_array(X, dtype=np.float64) if sparse.issparse(X) else X


@np.errstate(over="ignore", invalid="ignore")
def moments(X: Any, weights: Any, precision: Any = 0.0, name: str = "X") -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean and standard deviation of each column. A deviation within the relative `precision` is 0."""
    mean, square = _averages(X, weights, lambda rows: (rows, rows**2))
    tiny = square < 1e-300
    if tiny.any():
        tiny &= _averages(X, weights, lambda rows: (rows != 0,))[0] > 0
    if (bad := tiny | ~np.isfinite(square)).any():
        raise ValueError(
            f"column {bad.argmax()} of {name} is too large or too small to be squared (beyond 1e±150); rescale it"
        )
    variance = square - mean**2
    cancelled = variance < 1e-6 * square
    if cancelled.any():  # the subtraction lost most digits: measure again, from a typical row
        origin = np.where(cancelled, _dense(X[[0 if weights is None else int(weights.argmax())]])[0], 0.0)
        mean, square = _averages(X, weights, lambda rows: (near := _shifted(rows, origin), near**2))
        mean, variance = origin + mean, square - mean**2
    deviation = np.sqrt(np.maximum(variance, 0))
    return mean, np.where(deviation > precision * np.abs(mean), deviation, 0.0)


def _averages(X: Any, weights: Any, terms: Callable[[Any], tuple[Any, ...]]) -> Any:
    """The weighted means over the rows of each of `terms(rows)`."""
    return _total(X, weights, lambda rows, shares: np.stack([shares @ term for term in terms(rows)]))


def _total(X: Any, weights: Any, term: Callable[[Any, Any], Any], numbers: int = 2**16) -> np.ndarray:
    """The sum of term(rows, their shares of the weight) over blocks of X that hold about so many numbers."""
    n = X.shape[0]
    if blockwise.is_chunked(X):  # one graph, so that X is read once
        shares = np.ones_like(X[:, 0], dtype=float) / n if weights is None else weights / float(weights.sum())
        return np.asarray(term(X.astype(np.float64), shares))
    shares = np.broadcast_to(1 / n, n) if weights is None else weights / weights.sum()
    if sparse.issparse(X):
        return term(X, np.ascontiguousarray(shares))
    blocks = blockwise.spans(X, numbers)
    return np.asarray(sum(term(np.asarray(X[rows], np.float64), np.ascontiguousarray(shares[rows])) for rows in blocks))


def _dense(X: Any) -> np.ndarray:
    return X.toarray() if sparse.issparse(X) else np.asarray(X)


def _shifted(X: Any, shift: np.ndarray) -> Any:
    """X − shift. In a sparse X, only the shifted columns fill up."""
    if not sparse.issparse(X):
        return X - shift
    return X - sparse.csr_array(np.ones((X.shape[0], 1))) @ sparse.csr_array(shift[None])


@dataclass(frozen=True)
class Change:
    """New columns Z = (X − shift) / scale @ axes. A part that is None is left out, and with none Z is X itself.

    A column with an infinite scale is dropped. Along the columns of `flat`, w does not change (X − centre) @ w.
    """

    shift: np.ndarray | None = None
    scale: np.ndarray | None = None
    axes: np.ndarray | None = None
    flat: np.ndarray | None = None
    centre: Any = None

    def apply(self, X: Any) -> Any:
        """Z. That of a memory map is computed whenever its rows are read."""
        is_change = any(part is not None for part in (self.shift, self.scale, self.axes))
        return _Changed(X, self) if is_change and blockwise.is_mapped(X) else self.compute(X)

    def compute(self, X: Any) -> Any:
        if self.shift is not None:
            X = _shifted(X, self.shift)
        if self.scale is not None:
            X = X * (1 / self.scale)
        return X if self.axes is None else X @ self.axes

    def undo(self, v: np.ndarray, c: Any) -> tuple[np.ndarray, Any]:
        """The shortest w, and the b, for which X @ w + b equals Z @ v + c."""
        w = v if self.axes is None else self.axes @ v
        if self.scale is not None:
            w = (w.T / self.scale).T
        b = c if self.shift is None else c - self.shift @ w
        if self.flat is None:
            return w, b
        idle = self.flat @ np.linalg.lstsq(self.flat, w)[0]
        return w - idle, b + self.centre @ idle


class _Changed:
    """As much of an array as a problem needs to read rows."""

    rows_on_demand, ndim, dtype = True, 2, np.dtype(np.float64)

    def __init__(self, X: np.ndarray, change: Change) -> None:
        self.X, self.change = X, change
        self.shape = (len(X), self[:1].shape[1])
        self.size = self.shape[0] * self.shape[1]

    def __len__(self) -> int:
        return len(self.X)

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.change.compute(np.asarray(self.X[rows], np.float64))


def offsets(mean: np.ndarray, deviation: np.ndarray, beyond: float) -> np.ndarray | None:
    """What to subtract from the columns that lie more than `beyond` deviations from 0; None if there are none.

    Such a column nearly repeats the intercept. For `beyond` ≥ 1 most of its entries are not 0, so sparsity is kept.
    """
    far = np.abs(mean) > beyond * deviation
    return np.where(far, mean, 0.0) if far.any() else None


def scales(size: np.ndarray, alike: bool) -> np.ndarray | None:
    """What to divide columns of these sizes by, the same for all if `alike`; None if they are near enough to 1."""
    size = np.full_like(size, np.sqrt(np.mean(size**2))) if alike else size
    size = np.where(size > 0, size, 1.0)
    return None if np.all((size > 0.5) & (size < 2)) else size


def principal_axes(X: Any, noise: np.ndarray) -> np.ndarray:
    """Orthonormal directions that span the rows of a dense X, and along which its columns are orthogonal.

    Where X is wide, those that hold no more than the columns' `noise` are left out.
    """
    if X.shape[0] >= X.shape[1]:
        return np.linalg.eigh(np.asarray(X.T @ X, np.float64))[1]
    _, values, axes = np.linalg.svd(np.asarray(X, np.float64), full_matrices=False)
    reach = X.shape[0] + X.shape[1] / 10  # the largest singular value of pure noise grows with both sides
    floor = np.maximum(np.finfo(float).eps * X.shape[1] * values[0], np.sqrt(reach * axes**2 @ noise**2))
    return axes[(values >= floor) | (values == values[0])].T


def dependences(X: Any, weights: Any, centre: np.ndarray, size: np.ndarray, noise: np.ndarray) -> tuple[Any, Any]:
    """The columns that the others determine to within the `noise` of rounding, and a w for each with X @ w constant.

    `size` is the root mean square of each column about `centre`; columns of size 0 are ignored.
    """
    # The covariance squares the noise, so it cannot tell less than 1e-7 of a column from nothing.
    units = np.where(size > 0, np.maximum(noise, 1e-7 * size), np.inf)
    shift = offsets(centre, size, beyond=1)
    change, rest = Change(shift, units), (centre if shift is None else centre - shift) / units

    def products(rows: Any, shares: Any) -> Any:
        rows = change.compute(rows) * np.sqrt(shares)[:, None]
        return (rows.T @ rows).toarray() if sparse.issparse(rows) else rows.T @ rows

    covariance = _total(X, weights, products, 2**20) - np.outer(rest, rest)
    upper, order, rank, _ = linalg.lapack.dpstrf(covariance, tol=1.0)
    is_used = size[order[rank:] - 1] > 0
    kept, suspects = order[:rank] - 1, order[rank:][is_used] - 1
    if not (kept.size and suspects.size):
        return suspects[:0], None
    inverse = linalg.solve_triangular(upper[:rank, :rank], np.eye(rank))
    fitted = np.zeros((len(size), len(suspects)))
    fitted[kept], fitted[suspects, np.arange(len(suspects))] = -inverse @ upper[:rank, rank:][:, is_used], 1
    # A column that explains less than the noise has no part in a dependence, though its coefficient is not quite 0.
    pruned = fitted.copy()
    pruned[kept] *= np.abs(fitted[kept]) > np.linalg.norm(inverse, axis=1)[:, None]

    def residuals(w: np.ndarray, rows: Any) -> tuple[np.ndarray]:
        return ((change.compute(rows) @ w - rest @ w) ** 2,)

    def holds(w: np.ndarray) -> np.ndarray:
        """Measured on the rows themselves, which is accurate."""
        step = max(2**24 // X.shape[0], 1) if sparse.issparse(X) else w.shape[1]
        parts = np.hsplit(w, range(step, w.shape[1], step))
        squares = [_averages(X, weights, partial(residuals, part))[0] for part in parts]
        return np.concatenate(squares) <= (np.maximum(noise, 1e-10 * size) / units) ** 2 @ w**2

    w = np.where(holds(pruned), pruned, fitted)
    found = holds(w)
    flat = w[:, found] / units[:, None]
    return suspects[found], flat / np.abs(flat).max(axis=0) if found.any() else None
