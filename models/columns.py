"""Statistics of the columns of X, and changes of variables that ease a linear fit without moving its optimum."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from models import blockwise


def as_array(X: Any) -> Any:
    """A sparse X with NumPy's operators, and in float64, since SciPy would convert it at every product."""
    return sparse.csr_array(X, dtype=np.float64) if sparse.issparse(X) else X


@np.errstate(over="ignore", invalid="ignore")
def moments(X: Any, weights: Any) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean and standard deviation of each column. The deviation of a constant column is exactly 0."""
    n = X.shape[0]
    shares = np.broadcast_to(1 / n, n) if weights is None else weights / float(weights.sum())
    mean, square = _power_sums(X, shares, None)
    if not np.isfinite(square).all() or np.any((square < 1e-300) & (mean != 0)):
        raise ValueError("a column is too large or too small to be squared (beyond 1e±150); rescale it")
    variance = square - mean**2
    if np.any(variance < 1e-6 * square):  # the subtraction cancelled most digits: measure again, from a typical row
        origin = np.where(
            variance < 1e-6 * square, _dense(X[[0 if weights is None else int(weights.argmax())]])[0], 0.0
        )
        mean, square = _power_sums(X, shares, origin)
        mean, variance = origin + mean, square - mean**2
    return mean, np.sqrt(np.maximum(variance, 0))


def _power_sums(X: Any, shares: np.ndarray, origin: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    if blockwise.is_chunked(X):  # one graph, so that X is read once
        X = X.astype(np.float64) - (0 if origin is None else origin)
        weights = shares if blockwise.is_chunked(shares) else None
        return tuple(np.asarray(np.stack([np.average(power, 0, weights) for power in (X, X**2)])))
    first, second = np.zeros((2, X.shape[1]))
    for rows in [slice(None)] if sparse.issparse(X) else blockwise.spans(X):
        block = X if sparse.issparse(X) else X[rows]
        block = block.astype(np.float64, copy=False) if origin is None else _shifted(block, origin)
        share = np.ascontiguousarray(shares[rows])
        first += share @ block
        second += share @ block**2
    return first, second


def _dense(X: Any) -> np.ndarray:
    return X.toarray() if sparse.issparse(X) else np.asarray(X)


def _shifted(X: Any, shift: np.ndarray) -> Any:
    """X − shift. In a sparse X, only the shifted columns fill up."""
    if not sparse.issparse(X):
        return X - shift
    return X - sparse.csr_array(np.ones((X.shape[0], 1))) @ sparse.csr_array(shift[None])


@dataclass(frozen=True)
class Change:
    """New columns Z = (X − shift) / scale @ axes. A part that is None is left out, and with none Z is X itself."""

    shift: np.ndarray | None = None
    scale: np.ndarray | None = None
    axes: np.ndarray | None = None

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
        """The w and b for which X @ w + b equals Z @ v + c."""
        w = v if self.axes is None else self.axes @ v
        if self.scale is not None:
            w = (w.T / self.scale).T
        return w, c if self.shift is None else c - self.shift @ w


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


def principal_axes(X: Any) -> np.ndarray:
    """Orthonormal directions that span the rows of a dense X, and along which its columns are orthogonal."""
    if X.shape[0] >= X.shape[1]:
        return np.linalg.eigh(np.asarray(X.T @ X, np.float64))[1]
    _, values, axes = np.linalg.svd(np.asarray(X, np.float64), full_matrices=False)
    return axes[values >= np.finfo(float).eps * X.shape[1] * values[0]].T
