"""Changes of variables that ease a linear fit without moving its optimum, and keep it from fitting rounding."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator

from models.estimators import blockwise, columns
from models.estimators.inputs import Data
from models.tables import Column, Matrix, dense

MAX_DEPENDENT = 3000  # the most columns among which dependences are sought, at a cost of their number squared
MAX_ROTATED = 2000  # the most rows of a wide X that are turned into as many columns
_UNBLOCKED = 400  # rows
_SAMPLE = 2000  # rows
_FAR = 100  # a column this many deviations from 0 costs Newton's method four digits
_RESOLVED = 1e-10  # columns that agree to this share of their spread are dependent, however exact they are

Intercept = float | np.ndarray  # one for each output
Strength = float | np.ndarray  # of a penalty, or of each on a path


@dataclass(frozen=True)
class Change:
    """New columns Z = (X − shift) / scale @ axes. A part that is None is left out, and with none Z is X itself.

    A column with an infinite scale is dropped. Along the columns of `flat`, w does not change (X − centre) @ w.
    """

    shift: np.ndarray | None = None
    scale: np.ndarray | None = None
    axes: np.ndarray | LinearOperator | None = None
    flat: np.ndarray | None = None
    centre: np.ndarray | None = None
    rotated: np.ndarray | None = None  # Z, where finding the axes gave it too

    def apply(self, X: Matrix) -> Matrix:
        """Z. That of a memory map is computed whenever its rows are read."""
        if self.rotated is not None:
            return self.rotated
        if self.shift is None and self.scale is None and self.axes is None:
            return X
        return _Changed(X, self) if blockwise.is_mapped(X) else self.compute(X)

    def compute(self, X: Matrix) -> Matrix:
        if self.shift is not None:
            X = columns.shifted(X, self.shift)
        if self.scale is not None:
            X = X * (1 / self.scale)
        return X if self.axes is None else X @ self.axes

    def strengths(self, l1: Strength, l2: Strength) -> tuple[Strength, Strength]:
        """The same penalties on the new columns. Under a penalty, those in use have one scale."""
        factor = 1.0 if self.scale is None or np.isinf(self.scale).all() else float(self.scale.min())
        return l1 / factor, l2 / factor**2

    def redo(self, w: np.ndarray, b: Intercept) -> tuple[np.ndarray, Intercept]:
        """The v and c that `undo` takes to w and b, as far as the new columns reach."""
        v = w if self.scale is None else (w.T * np.where(self.scale < np.inf, self.scale, 0)).T
        return v if self.axes is None else self.axes.T @ v, b if self.shift is None else b + self.shift @ w

    def undo(self, v: np.ndarray, c: Intercept) -> tuple[np.ndarray, Intercept]:
        """The shortest w, and the b, for which X @ w + b equals Z @ v + c."""
        w = v if self.axes is None else self.axes @ v
        if self.scale is not None:
            w = (w.T / self.scale).T
        b = c if self.shift is None else c - self.shift @ w
        if self.flat is None:
            return w, b
        idle = self.flat @ np.linalg.lstsq(self.flat, w)[0]
        return w - idle, b + self.centre @ idle


NO_CHANGE = Change()


class _Changed:
    """As much of an array as a problem needs to read rows."""

    rows_on_demand, ndim, dtype = True, 2, np.dtype(np.float64)

    def __init__(self, X: np.ndarray, change: Change) -> None:
        self.X, self.change = X, change
        self.shape = (len(X), self[:1].shape[1])
        self.size = self.shape[0] * self.shape[1]

    def __len__(self) -> int:
        return len(self.X)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return self.change.compute(np.asarray(self.X[rows], np.float64))


def suitable_change(data: Data, intercept: bool, l1: float, l2: float, newton: bool) -> Change:
    """The change that helps the solver. Each part copies X, so it is used only where it matters.

    A `newton` method is indifferent to scale and correlation, but a huge offset would cost it digits.
    """
    X, weights, (n, d) = data.X, data.weights, data.X.shape
    # A rotation leaves an L2 penalty alone, and n rows span only n directions.
    in_memory = isinstance(X, np.ndarray) and not blockwise.is_mapped(X)
    rotates = newton and in_memory and l1 == 0 and n < d and n <= MAX_ROTATED
    # The solver would fit the rounding in dependent columns, unless a penalty or its own tolerance hides it.
    seeks_dependences = l1 + l2 == 0 and d <= MAX_DEPENDENT and not rotates

    # What all rows show, a sample shows too. So all are read only if the sample gives a reason.
    stride = max(n // max(_SAMPLE, 2 * d), 1) if newton and weights is None else 1
    for rows in [X[::stride], X] if stride > 1 else [X]:
        mean, measured = columns.moments(rows, weights)
        is_exact = not seeks_dependences or data.precision.max() < _RESOLVED / _FAR
        if newton and not rotates and is_exact and (np.abs(mean) < _FAR * measured).all():
            return NO_CHANGE
        centre, deviation = mean * bool(intercept), columns.beyond_rounding(mean, measured, data)
        size = np.hypot(deviation, mean - centre)
        noise = data.precision * np.hypot(deviation, mean)
        dropped, flat = (size == 0) & (mean != 0), None
        if seeks_dependences and np.any((noise > _RESOLVED * size) & (size > 0)):
            dependent, flat = _dependences(rows, weights, centre, size, noise)
            dropped[dependent] = True
        if not dropped.any():
            break
    if intercept and dropped.any():
        columns.report_rounding(mean, measured, data)

    shift = _offsets(centre, deviation, beyond=_FAR if newton else 1)
    scale = None if newton else _scales(np.hypot(deviation, mean if shift is None else mean - shift), l1 + l2 > 0)
    if dropped.any():
        scale = np.where(dropped, np.inf, 1.0 if scale is None else scale)
    if rotates:
        near, change = Change(_offsets(centre, deviation, beyond=3), scale), Change(centre, scale)
        noise = noise * ~dropped
        return _by_gram(X, near, intercept, l2, noise) or replace(change, axes=_principal_axes(change.apply(X), noise))
    return Change(shift, scale, flat=flat, centre=centre)


def _offsets(mean: np.ndarray, deviation: np.ndarray, beyond: float) -> np.ndarray | None:
    """What to subtract from the columns that lie more than `beyond` deviations from 0; None if there are none.

    Such a column nearly repeats the intercept. For `beyond` ≥ 1 most of its entries are not 0, so sparsity is kept.
    """
    far = np.abs(mean) > beyond * deviation
    return np.where(far, mean, 0.0) if far.any() else None


def _scales(size: np.ndarray, alike: bool) -> np.ndarray | None:
    """What to divide columns of these sizes by, the same for all if `alike`; None if they are near enough to 1."""
    size = np.full_like(size, np.sqrt(np.mean(size**2))) if alike else size
    size = np.where(size > 0, size, 1.0)
    return None if np.all((size > 0.5) & (size < 2)) else size


def _by_gram(X: np.ndarray, near: Change, intercept: bool, l2: float, noise: np.ndarray) -> Change | None:
    """The change to the span of the rows, from the Cholesky factor L of their products: then Z is L itself.

    That is many times faster than an SVD, but squares the rounding. None where the penalty would not hide it.
    """
    rows, n = np.asarray(near.compute(X), np.float64), len(X)
    centred = lambda a: a - a.mean(axis=0) if intercept else a
    gram = centred(centred(rows @ rows.T).T)
    least = max(1e-6 * np.diag(gram).max(), 100 * n * noise @ noise)
    # The unblocked routine, on few rows, wakes none of SciPy's threads, which would spin against NumPy's.
    factorize = linalg.lapack.dpstf2 if n <= _UNBLOCKED else linalg.lapack.dpstrf
    lower, order, rank, _ = factorize(gram, lower=True, tol=1e-13 * np.diag(gram).max())
    is_independent = rank == n - intercept and lower[rank - 1, rank - 1] ** 2 > least
    if rank == 0 or not (is_independent or n * l2 > least):
        return None
    lower, order = np.tril(lower[:, :rank]), order - 1
    solve = partial(linalg.solve_triangular, lower[:rank], lower=True, check_finite=False)

    def forth(w: np.ndarray) -> np.ndarray:
        return solve(centred(rows @ w)[order[:rank]])

    def back(v: np.ndarray) -> np.ndarray:
        shares = np.zeros((n, *v.shape[1:]))
        shares[order[:rank]] = solve(v, trans="T")
        return rows.T @ centred(shares)

    axes = LinearOperator((X.shape[1], rank), back, forth, back, np.float64, forth)
    shift = np.full(n, 1 / n) @ rows + (0 if near.shift is None else near.shift) if intercept else None
    return Change(shift, near.scale, axes, rotated=lower[np.argsort(order)])


def _principal_axes(X: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Orthonormal directions that span the rows of a wide X, but for those that hold only the columns' `noise`."""
    _, values, axes = np.linalg.svd(np.asarray(X, np.float64), full_matrices=False)
    reach = X.shape[0] + X.shape[1] / 10  # the largest singular value of pure noise grows with both sides
    floor = np.maximum(np.finfo(float).eps * X.shape[1] * values[0], np.sqrt(reach * axes**2 @ noise**2))
    return axes[(values >= floor) | (values == values[0])].T


def _dependences(
    X: Matrix, weights: Column | None, centre: np.ndarray, size: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """The columns that the others determine to within the `noise` of rounding, and a w for each with X @ w constant.

    `size` is the root mean square of each column about `centre`; columns of size 0 are ignored.
    """
    # The covariance squares the noise, so it cannot tell less than 1e-7 of a column from nothing.
    units = np.where(size > 0, np.maximum(noise, 1e-7 * size), np.inf)
    shift = _offsets(centre, size, beyond=1)
    change, rest = Change(shift, units), (centre if shift is None else centre - shift) / units

    def products(rows: Matrix, shares: Column) -> np.ndarray:
        rows = change.compute(rows) * np.sqrt(shares)[:, None]
        return dense(rows.T @ rows)

    covariance = columns.total(X, weights, products, 2**20) - np.outer(rest, rest)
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

    def residuals(w: np.ndarray, rows: Matrix) -> tuple[np.ndarray]:
        return ((change.compute(rows) @ w - rest @ w) ** 2,)

    def holds(w: np.ndarray) -> np.ndarray:
        """Measured on the rows themselves, which is accurate."""
        step = max(2**24 // X.shape[0], 1) if sparse.issparse(X) else w.shape[1]
        parts = np.hsplit(w, range(step, w.shape[1], step))
        squares = [columns.averages(X, weights, partial(residuals, part))[0] for part in parts]
        return np.concatenate(squares) <= (np.maximum(noise, _RESOLVED * size) / units) ** 2 @ w**2

    w = np.where(holds(pruned), pruned, fitted)
    found = holds(w)
    flat = w[:, found] / units[:, None]
    return suspects[found], flat / np.abs(flat).max(axis=0) if found.any() else None
