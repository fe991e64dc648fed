"""The solvers of `KernelRegressor`, each from the settings and the rows to a fitted function."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import optim
from models.kernels import iterative
from models.kernels.functions import Kernel
from models.kernels.one_pass import Progress, averaged_sgd, unsorted
from models.kernels.pairwise import Pairwise
from models.kernels.ridge import BLOCK, Basis, Expansion, Rows, fourier_basis, nystrom_basis, solve_exactly
from models.kernels.selection import Choice, Selector, merged
from models.runs import Solver, default_budget

NAMES = ("auto", "exact", "nystrom", "features", "asgd", "accelerated")
MAX_EXACT_ROWS = 15_000  # a kernel matrix of 1.8 GB; OpenBLAS's threaded Cholesky crashes on one of 20,000 rows
MAX_COMPONENTS = 10_000
MAX_NUMBERS = 150_000_000  # 1.2 GB: the most that a sparse X, or the features for an optim method, may expand to
_SIZES = (600, 1200, 2400)  # of the bases that are tried in turn


class Fit(NamedTuple):
    solver: Solver | str
    kernel: Kernel
    l2: float
    function: Expansion
    result: optim.Result
    progress: Progress | None = None  # where the function is an average, and not the last iterate


@dataclass(frozen=True)
class Solvers:
    """The estimator's checked arguments, and one method for each value of `solver`."""

    kernel: Kernel
    l2: float | None
    n_components: int | None
    lr: Any
    fit_intercept: bool
    tol: float | None
    epochs: int | None
    rng: np.random.Generator

    def fit(self, solver: Solver | str, given: Rows) -> Fit:
        if not isinstance(solver, str):
            return self.by_method(merged(given, self.rng), solver)
        if solver in ("asgd", "accelerated"):
            return getattr(self, solver)(unsorted(given, self.rng))
        rows = merged(given, self.rng)
        if solver == "auto":
            solver = "exact" if len(rows.X) <= BLOCK and self.n_components is None else "nystrom"
        return getattr(self, solver)(rows)

    def exact(self, rows: Rows) -> Fit:
        n, columns = rows.X.shape
        if n > MAX_EXACT_ROWS:
            raise ValueError(
                f"solver='exact' takes at most {MAX_EXACT_ROWS:,} distinct rows, as the kernel matrix of these {n:,} "
                f"would need {8e-9 * n * n:,.1f} GB; use solver='nystrom' (or 'auto'), 'features' or 'asgd'"
            )
        selector, size = Selector(self.fit_intercept, self.l2), min(n, BLOCK)
        if self.l2 is None:
            kernel, _, (_, l2, _) = selector.nystrom(self.kernel, rows, [size])
        else:
            kernel, l2 = selector.bandwidth(self.kernel, rows, size), self.l2
        pairwise = Pairwise(kernel.pair, n * n, columns)
        if n <= MAX_COMPONENTS and l2 < 1e-13 * kernel(rows.X[:32]).max():
            # So small a penalty leaves a singular matrix singular. Keep only the rows that are independent.
            basis = nystrom_basis(pairwise, rows.X)
            if len(basis.centres) < n:
                return _ridge("exact", kernel, basis, Selector(self.fit_intercept, l2).penalty(basis, rows))
        function, value = solve_exactly(pairwise, rows, l2, self.fit_intercept)
        return Fit("exact", kernel, l2, function, _direct(function, value, pairwise))

    def nystrom(self, rows: Rows) -> Fit:
        n = len(rows.X)
        affordable = [size for size in _SIZES[1:] if size < 2 * n and n * size**2 < 6e11]
        sizes = [self.n_components] if self.n_components else [_SIZES[0], *affordable]
        return _ridge("nystrom", *Selector(self.fit_intercept, self.l2).nystrom(self.kernel, rows, sizes))

    def features(self, rows: Rows) -> Fit:
        selector, size = Selector(self.fit_intercept, self.l2), self.n_components or _SIZES[0]
        kernel = selector.bandwidth(self.kernel, rows, size)
        basis = fourier_basis(kernel, rows.X, size, self.rng)
        return _ridge("features", kernel, basis, selector.penalty(basis, rows))

    def by_method(self, rows: Rows, method: Solver) -> Fit:
        n = len(rows.X)
        size = min(self.n_components or min(_SIZES[0], max(MAX_NUMBERS // n, 1)), n)
        if n * size > MAX_NUMBERS:
            raise ValueError(
                f"a method of optim needs all features at once, and {n:,} rows of {size:,} would take "
                f"{8e-9 * n * size:,.1f} GB; lower n_components, or use solver='nystrom'"
            )
        # A first-order method would take for ever on the tiny penalties that suit the others.
        least = 0.1 / n if hasattr(method, "lr") else 0.0
        kernel, basis, choice = Selector(self.fit_intercept, self.l2, least).nystrom(self.kernel, rows, [size])
        tol, epochs = default_budget(method)
        options = {"tol": tol if self.tol is None else self.tol, "epochs": self.epochs or epochs}
        options["seed"] = int(self.rng.integers(2**31))
        function, result = iterative.minimize(basis, choice.spectrum, rows, choice.l2, method, **options)
        return Fit(method, kernel, choice.l2, function, result)

    def accelerated(self, sequence: Rows) -> Fit:
        rows, epochs = merged(sequence, self.rng), self.epochs or 1
        steps = epochs * len(sequence.X)
        selector = Selector(self.fit_intercept, self.l2, least=1 / steps)
        kernel, basis, (spectrum, _, _) = selector.nystrom(self.kernel, rows, [self.n_components or _SIZES[0]])
        if self.l2 is None and self.lr is not None:
            l2 = 1 / (self.lr * steps**2)
        else:
            penalties = Selector(self.fit_intercept, self.l2).candidates(spectrum)
            l2 = iterative.accelerated_penalty(spectrum, sequence, penalties)
        return Fit("accelerated", kernel, l2, *iterative.accelerate(basis, spectrum, sequence, l2, self.lr, epochs))

    def asgd(self, sequence: Rows) -> Fit:
        return self.resume(sequence, *self.start(sequence), self.epochs or 1)

    def start(self, sequence: Rows) -> tuple[Kernel, Expansion, Progress]:
        """Averaged SGD before its first step. Stopping after n steps acts much like the penalty 2/n."""
        rows = merged(sequence, self.rng)
        selector = Selector(self.fit_intercept, None, (self.l2 or 0) + 2 / (len(sequence.X) * (self.epochs or 1)))
        # The start is part of the average, so an intercept of 0 would leave a bias where y is far from 0.
        first = Expansion(rows.X[:0], rows.y[:0], sequence.y[0] * self.fit_intercept)
        return selector.bandwidth(self.kernel, rows, _SIZES[0]), first, Progress(first.coef, first.intercept)

    def resume(self, rows: Rows, kernel: Kernel, average: Expansion, last: Progress, epochs: int = 1) -> Fit:
        """Go on with averaged SGD."""
        n, columns = rows.X.shape
        l2, pairwise = self.l2 or 0.0, Pairwise(kernel.pair, epochs * n * (n + len(average.centres)), columns)
        average, last = averaged_sgd(pairwise, rows, average, last, self.lr, l2, self.fit_intercept, epochs)
        result = _result(average, last.loss, pairwise, "budget", f"took {last.steps} steps", last.steps, epochs)
        return Fit("asgd", kernel, l2, average, result, last)


def _ridge(solver: str, kernel: Kernel, basis: Basis, choice: Choice) -> Fit:
    spectrum, l2, _ = choice
    theta = spectrum.solve(l2)
    function = spectrum.expansion(basis, theta)
    value = (spectrum.y_variance - np.sum(theta * spectrum.moments)) / 2
    return Fit(solver, kernel, l2, function, _direct(function, value, basis.pairwise))


def _direct(function: Expansion, value: float, pairwise: Pairwise) -> optim.Result:
    return _result(function, value, pairwise, "converged", "solved by a factorization", steps=1, epochs=1)


def _result(
    function: Expansion, value: float, pairwise: Pairwise, status: str, message: str, steps: int, epochs: int
) -> optim.Result:
    """The record of a run that `optim` did not make."""
    history = {"step": steps, "passes": epochs, "time": math.nan, "value": value, "grad_norm": math.nan}
    return optim.Result(
        function.coef,
        float(value),
        math.nan,
        steps,
        epochs,
        status,
        success=True,
        message=message,
        history={name: np.array([entry]) for name, entry in history.items()},
        backend="numba" if pairwise.compiled else "numpy",
    )
