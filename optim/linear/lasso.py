"""The inner solver for an L1 penalty: the quadratic model on a working set of columns, with the rest held at 0.

Columns that are not centred all lean on the intercept, which would make steps in one coefficient tiny. So the
intercept is eliminated: it follows each step, which leaves the Hessian H = XᵀDX − CCᵀ in the coefficients. There
`root`·`root`ᵀ inverts the intercepts' own Hessian, and the `coupling` C is their block of XᵀDX times `root`.
"""

from typing import NamedTuple

import numpy as np

from optim.linear.active_set import l1_change, lasso_step
from optim.linear.blocks import Matrix
from optim.linear.passes import Passes
from optim.linear.quasi_newton import Aim
from optim.linear.sweeps import sweep_columns, sweep_hessian
from optim.methods.search.box import least_subgradient

MAX_SIZE = 3000  # the side of the largest Hessian that is formed
FEW = 256  # among so few coefficients, choosing would cost more than it saves
_LEAST_JOINING, _FIRST_JOINING = 20, 100  # columns
ENTRY_COST = 10  # of a sparse entry in a sweep by columns, beside an entry of the Hessian
_MOST_SWEEPS = 2000
_EXTRAPOLATED = 5  # sweeps


class Gram(NamedTuple):
    """A working set with its Hessian formed. D is that at x = `anchor`, plus `damping`, also for later columns."""

    columns: np.ndarray
    anchor: np.ndarray
    damping: float
    root: np.ndarray
    coupling: np.ndarray
    hessian: np.ndarray

    @property
    def diagonal(self) -> np.ndarray:
        return self.hessian.diagonal()

    def minimize(
        self, passes: Passes, slope: np.ndarray, w: np.ndarray, l1: np.ndarray, l2: float, tol: float | None
    ) -> np.ndarray:
        """The step from w to the model's minimum: by sweeps to within `tol` or, if that is None, exactly.

        Sweeps crawl on nearly collinear columns. Once they have cost as much as an exact solution, that takes over.
        """
        size, moved = w.size, w
        if tol is not None:
            slope, moved = slope.copy(), w.copy()
            most = 20 + size // 4 + 10**6 // (size**2 + 100)
            if sweep_hessian(self.hessian, slope, moved, l1, float(l2), size, float(tol), most):
                return moved - w
        hessian = self.hessian + l2 * np.eye(size) if l2 else self.hessian
        step = lasso_step(hessian, slope, moved, l1)
        return step if moved is w else moved + step - w


class Columns(NamedTuple):
    """A working set whose Hessian would be too large, or dearer to sweep than its columns, which it holds as rows."""

    columns: np.ndarray
    anchor: np.ndarray
    damping: float
    root: np.ndarray
    coupling: np.ndarray
    diagonal: np.ndarray
    entries: Matrix
    D: np.ndarray  # of shape (outputs, outputs, rows)

    def minimize(
        self, passes: Passes, slope: np.ndarray, w: np.ndarray, l1: np.ndarray, l2: float, tol: float | None
    ) -> np.ndarray:
        """The same by sweeps over the columns. Every few are extrapolated (Bertrand and Massias, 2021)."""
        size, k, intercepts, entries = w.size, passes.k, len(self.root), self.entries
        model = entries.indptr, entries.indices, entries.data, self.D, self.coupling, self.diagonal, slope, w, l1
        sizes = len(self.columns), k, intercepts, self.D.shape[-1]
        # All that a sweep updates is linear in the step, so it is kept in one vector with it.
        points = np.zeros((_EXTRAPOLATED + 1, size + intercepts + self.D[0].size))
        parts = lambda point: (point[:size], point[size : size + intercepts], point[size + intercepts :])

        def height(point: np.ndarray) -> float:
            step, shift, pulls = parts(point)
            curved = np.vdot(entries.T @ step.reshape(-1, k), pulls.reshape(k, -1).T) - shift @ shift
            return slope @ step + (curved + l2 * step @ step) / 2 + l1_change(w, step, l1)

        sweep_cost = ENTRY_COST * entries.nnz * k**2 + 10**5
        for _ in range(0, _MOST_SWEEPS if size > MAX_SIZE else 20 + size**3 // sweep_cost, _EXTRAPOLATED):
            for before, point in zip(points, points[1:]):
                point[:] = before
                if sweep_columns(*model, float(l2), *sizes, float(tol or 0), *parts(point)):
                    return point[:size].copy()
            # The mean of the last points whose weights would best cancel their moves.
            moves = np.diff(points[:, :size], axis=0) * np.sqrt(self.diagonal + l2)
            weights = np.linalg.lstsq(moves @ moves.T, np.ones(_EXTRAPOLATED))[0]
            points[0] = min(points[-1], weights / weights.sum() @ points[1:], key=height)
        step = points[-1, :size].copy()
        if size > MAX_SIZE:
            return step
        gram = form_gram(passes, self.anchor, self.columns, self.damping)
        moved = w + step
        return moved + gram.minimize(passes, slope + gram.hessian @ step + l2 * step, moved, l1, l2, None) - w


WorkingSet = Gram | Columns


def newcomers(passes: Passes, members: np.ndarray, x: np.ndarray, grad: np.ndarray, l1: np.ndarray) -> np.ndarray:
    """The columns that are to join: all that are in use and, of those that the penalty cannot hold, the steepest."""
    d, size = passes.d, passes.d * passes.k
    if members.size == d or (not members.size and size <= FEW):
        return np.arange(members.size, d)
    excess = np.abs(grad[:size]) - l1[:size]
    excess[(x[:size] != 0) | (l1[:size] == 0)] = np.inf
    if passes.k > 1:
        excess = excess.reshape(d, -1).max(axis=1)
    used = int(np.count_nonzero(excess == np.inf))
    excess[members] = -np.inf
    wanted = int(np.count_nonzero(excess > 0))
    if not wanted:
        return members[:0]
    # Those that come next join now too, since one extension costs less than many. But the set at most doubles.
    most = int(np.count_nonzero(excess == np.inf)) + max(used, _FIRST_JOINING)
    count = min(max(wanted, members.size // 10, _LEAST_JOINING), most, d - members.size)
    return np.sort(np.argpartition(-excess, count - 1)[:count])


def working_set(passes: Passes, x: np.ndarray, columns: np.ndarray, damping: float, may_sweep: bool) -> WorkingSet:
    """The model on these columns, with the curvature at x."""
    if may_sweep and _suits_columns(passes, columns):
        return _hold_columns(passes, x, columns, damping)
    return form_gram(passes, x, columns, damping)


def extended(passes: Passes, old: WorkingSet, new: np.ndarray, may_sweep: bool) -> WorkingSet:
    """The working set with more columns. A Hessian gets their rows, and keeps its own."""
    columns = np.append(old.columns, new)
    if isinstance(old, Columns) or (may_sweep and _suits_columns(passes, columns)):
        return working_set(passes, old.anchor, columns, old.damping, may_sweep)
    size, kept = columns.size * passes.k, len(old.hessian)
    rows = passes.hessian(old.anchor, _with_intercept(passes, columns), new, old.damping)
    coupling = np.concatenate([old.coupling, rows[:, size:] @ old.root])
    hessian = np.empty((size, size))
    hessian[:kept, :kept] = old.hessian
    hessian[kept:] = rows[:, :size] - coupling[kept:] @ coupling.T
    hessian[:kept, kept:] = hessian[kept:, :kept].T
    hessian.flat[kept * (size + 1) :: size + 1] = _positive(hessian.diagonal()[kept:], rows.diagonal(kept))
    return old._replace(columns=columns, coupling=coupling, hessian=hessian)


def aim(
    passes: Passes, model: WorkingSet, x: np.ndarray, grad: np.ndarray, l1: np.ndarray, l2: float, tol: float | None
) -> Aim:
    """The way to the model's minimum. It is exact if `tol` is None, and otherwise as close as is of use."""
    k, first_intercept = passes.k, passes.d * passes.k
    entries = model.columns if k == 1 else (model.columns[:, None] * k + np.arange(k)).ravel()
    level = grad[first_intercept:] @ model.root
    w, strengths = x[entries], l1[entries]
    slope = grad[entries] - model.coupling @ level  # as it will be once the intercept has moved
    if tol is not None and not (passes.is_quadratic and tol):  # the model is not exact, so a rough minimum will do
        least = least_subgradient(w, slope, strengths)
        tol = 0.3 * max(tol, 0.05 * (least @ (least / (model.diagonal + l2))) ** 0.5)
    step = model.minimize(passes, slope, w, strengths, l2, tol)
    direction = np.zeros(x.size)
    direction[entries] = step
    direction[first_intercept:] = -model.root @ (level + step @ model.coupling)
    return Aim(direction, abs(level @ level - slope @ step - l1_change(w, step, strengths)) ** 0.5)


def form_gram(passes: Passes, x: np.ndarray, columns: np.ndarray, damping: float = 0.0) -> Gram:
    is_all = columns.size == passes.d and bool((columns[1:] > columns[:-1]).all())
    whole = passes.hessian(x, None if is_all else _with_intercept(passes, columns), damping=damping)
    size = columns.size * passes.k
    root = _inverse_root(whole[size:, size:])
    coupling = whole[:size, size:] @ root
    hessian = whole[:size, :size] - coupling @ coupling.T
    hessian.flat[:: size + 1] = _positive(hessian.diagonal(), whole.diagonal()[:size])
    return Gram(columns, x, damping, root, coupling, hessian)


def _suits_columns(passes: Passes, columns: np.ndarray) -> bool:
    X, size = passes.held.X, columns.size * passes.k  # type: ignore[union-attr]
    if size > MAX_SIZE or isinstance(X, np.ndarray):
        return size > MAX_SIZE
    entries = np.sum(X.indptr[columns + 1] - X.indptr[columns])
    return size**2 > ENTRY_COST * entries * passes.k**2


def _hold_columns(passes: Passes, x: np.ndarray, columns: np.ndarray, damping: float) -> Columns:
    from scipy.sparse import csr_array

    block, k = passes.held, passes.k
    assert block is not None
    passes.count += 1
    D = np.array([curvatures.T for curvatures in block.curvatures(x.reshape(-1, k), damping)]) / passes.n
    entries = csr_array(block.X[:, columns].T)
    intercepts = k * passes.intercept
    root = _inverse_root(D.sum(axis=2)[:intercepts, :intercepts])
    coupling = (entries @ D.reshape(k * k, -1).T).reshape(-1, k)[:, :intercepts] @ root
    squares = (entries.power(2) @ D[np.diag_indices(k)].T).ravel()
    diagonal = _positive(squares - np.sum(coupling**2, axis=1), squares)
    return Columns(columns, x, damping, root, coupling, diagonal, entries, np.ascontiguousarray(D))


def _with_intercept(passes: Passes, columns: np.ndarray) -> np.ndarray:
    return np.append(columns, passes.d) if passes.intercept else columns


def _inverse_root(hessian: np.ndarray) -> np.ndarray:
    """Of the intercepts' Hessian, where it is curved. In a softmax, adding one number to all of them does nothing."""
    if len(hessian) <= 1:
        return np.maximum(hessian, 1e-300) ** -0.5
    values, vectors = np.linalg.eigh(hessian)
    return vectors / np.sqrt(np.where(values > 1e-12 * values[-1], values, np.inf))


def _positive(diagonal: np.ndarray, uncentred: np.ndarray) -> np.ndarray:
    """H's diagonal, which the subtraction of CCᵀ must not leave at 0 or below."""
    return np.maximum(diagonal, 1e-12 * uncentred + 1e-300)
