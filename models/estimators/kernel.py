"""`KernelRegressor`: its arguments, its data and what it keeps. The solvers are in `models.kernels`."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if

import minigrad as mg
from minigrad import Tensor
from models.checks import check_count, check_flag, check_number, check_scale
from models.estimators import inputs
from models.estimators.base import Estimator, RandomState, all_or_nothing, draw_seed, report
from models.kernels.functions import Gaussian, Kernel, Radial, as_kernel, check_definite, wave
from models.kernels.one_pass import Progress, Step
from models.kernels.pairwise import Pair, Pairwise
from models.kernels.ridge import BLOCK, Expansion, Rows
from models.kernels.solvers import MAX_COMPONENTS, MAX_NUMBERS, NAMES, Fit, Solvers
from models.runs import Solver
from models.tables import Table, dense, spans


def _learns_online(self: "KernelRegressor") -> bool:
    if self.solver not in ("auto", "asgd"):
        raise AttributeError(f"partial_fit needs solver='asgd' or 'auto', not {self.solver!r}")
    return True


def _stands_for(given: Kernel, fitted: Kernel) -> bool:
    if isinstance(given, Radial) and isinstance(fitted, Radial) and given.bandwidth is None:
        given = replace(given, bandwidth=fitted.bandwidth)
    return given == fitted


@dataclass(eq=False, repr=False)
class KernelRegressor(MultiOutputMixin, RegressorMixin, Estimator):
    """Minimize the mean of ½(g(x) + b − y)², plus l2/2·‖g‖², over the functions g of a kernel's space.

    `kernel` is one of `models.kernels` or a function of two rows; None is `Gaussian()`. A bandwidth or an `l2` left
    at None is chosen by cross-validation. `solver` is one of

    - "exact": a Cholesky factorization of the kernel matrix;
    - "nystrom", "features": the same objective in a basis of `n_components` rows, or of Fourier features;
    - "auto": "exact" up to 2,048 distinct rows, and "nystrom" beyond or if `n_components` is given;
    - "asgd", "accelerated": one pass of averaged SGD, plain or accelerated, with the step `lr`;
    - a method of `optim`, which runs in the Nyström basis until `tol` is met or `epochs` are spent.

    The fit is Σᵢ dual_coef_[i]·kernel_(x, centres_[i]) + intercept_. It also sets `l2_`, `solver_` and `result_`.

    >>> X = np.linspace(0, 6, 40)[:, None]
    >>> KernelRegressor().fit(X, np.sin(X[:, 0])).predict([[np.pi / 2], [np.pi / 6]]).round(3)
    array([1. , 0.5])
    """

    kernel: Kernel | Pair | None = None
    l2: float | None = None
    solver: Solver | str = "auto"
    n_components: int | None = None
    lr: Step = None
    fit_intercept: bool = True
    tol: float | None = None
    epochs: int | None = None
    random_state: RandomState = None

    def set_params(self, **params: object) -> Self:
        """Change arguments or their fields. `kernel__bandwidth` applies to the default kernel too."""
        if params.get("kernel", self.kernel) is None and any(name.startswith("kernel__") for name in params):
            params["kernel"] = Gaussian()
        return super().set_params(**params)

    @all_or_nothing
    def fit(self, X: Table, y: Table, sample_weight: Table | None = None) -> Self:
        """Learn from the rows of X and the targets y. A row of weight 2 counts as two rows."""
        solvers = self._solvers(self.solver)
        rows, shape = self._rows(X, y, sample_weight, reset=True)
        solvers.kernel.check(rows.X)
        check_definite(solvers.kernel, rows.X)
        self._keep(solvers.fit(self.solver, rows), rows, shape)
        report(self, self.result_)
        return self

    @available_if(_learns_online)
    @all_or_nothing
    def partial_fit(self, X: Table, y: Table, sample_weight: Table | None = None) -> Self:
        """Take one step of averaged SGD on each row, in order, going on from all that has been learned."""
        solvers, first = self._solvers("asgd"), not hasattr(self, "dual_coef_")
        rows, shape = self._rows(X, y, sample_weight, reset=first)
        (solvers.kernel if first else self.kernel_).check(rows.X)
        if first:
            check_definite(solvers.kernel, rows.X)
            start = solvers.start(rows)
        else:
            shape, last = self.dual_coef_.shape[1:], Progress(**self._progress_)
            if self.solver_ == "features":
                raise ValueError("partial_fit cannot go on from a fit by solver='features'; fit again")
            if not _stands_for(solvers.kernel, self.kernel_):
                raise ValueError(f"partial_fit goes on with {self.kernel_!r}, but kernel has changed; call fit")
            if rows.y.shape[1] != len(last.intercept):
                raise ValueError(f"y has {rows.y.shape[1]} columns, but it had {len(last.intercept)} before")
            coef, intercept = self.dual_coef_.reshape(last.coef.shape), np.atleast_1d(self.intercept_)
            if not self.fit_intercept:
                intercept, last = 0 * intercept, last._replace(intercept=0 * last.intercept)
            start = self.kernel_, Expansion(self.centres_, coef, intercept), last
        self._keep(solvers.resume(rows, *start), rows, shape)
        return self

    def predict(self, X: Table) -> np.ndarray:
        """The fitted function at the rows of X, computed in small blocks."""
        X = inputs.for_prediction(self, X)
        pairwise = Pairwise(self._pair(), X.shape[0] * len(self.centres_), X.shape[1])
        parts = []
        for span in spans(X.shape[0], min(BLOCK, MAX_NUMBERS // X.shape[1] + 1)):
            block = dense(X[span], np.float64)
            self.kernel_.check(block)
            parts.append(pairwise.times(block, self.centres_, self.dual_coef_))
        return np.concatenate(parts) + self.intercept_

    def _forward(self, X: Tensor) -> Tensor:
        one_row = mg.vmap(self._pair(), in_axes=(None, 0))
        values = mg.vmap(one_row, in_axes=(0, None))(X.astype(np.float64), self.centres_)
        return values @ self.dual_coef_ + self.intercept_

    def _pair(self) -> Pair:
        return wave if self.solver_ == "features" else self.kernel_.pair

    def _solvers(self, solver: Solver | str) -> Solvers:
        """The arguments, once they have been checked."""
        is_method = solver not in NAMES
        if is_method and (isinstance(solver, (str, type)) or not hasattr(solver, "__dict__")):
            raise ValueError(f"solver must be one of {NAMES} or a method of optim such as LBFGS(), not {solver!r}")
        check_number("l2", self.l2, optional=True)
        check_number("tol", self.tol, optional=True)
        check_flag("fit_intercept", self.fit_intercept)
        check_count("n_components", self.n_components, optional=True)
        check_count("epochs", self.epochs, optional=True)
        if (self.n_components or 0) > MAX_COMPONENTS:
            raise ValueError(f"n_components must be at most {MAX_COMPONENTS:,}; solver='asgd' needs no basis")
        if self.lr is not None and is_method:
            raise ValueError("lr is the step of 'asgd' and 'accelerated'; a method of optim has its own, solver__lr")
        if self.lr is not None and not (callable(self.lr) and solver != "accelerated"):
            check_number("lr", self.lr, positive=True)
        # What aims at the exact answer gives the same one every time.
        repeatable = self.random_state is None and self.solver in ("auto", "exact")
        rng = np.random.default_rng(0 if repeatable else draw_seed(self.random_state))
        l2 = None if self.l2 is None else float(self.l2)
        kernel = as_kernel(self.kernel)
        return Solvers(kernel, l2, self.n_components, self.lr, self.fit_intercept, self.tol, self.epochs, rng)

    def _rows(self, X: Table, y: Table, sample_weight: Table | None, reset: bool) -> tuple[Rows, tuple[int, ...]]:
        """The rows that have any weight, and the shape of one row of y."""
        X, y, weights, *_ = inputs.for_training(self, X, y, sample_weight, reset)
        if hasattr(X, "toarray") and X.shape[0] * X.shape[1] > MAX_NUMBERS:
            raise ValueError(
                f"kernels work on dense rows, and a sparse X of shape {X.shape} is too large to expand; "
                "reduce its columns, for example with sklearn.decomposition.TruncatedSVD, or use LinearRegression"
            )
        # Always float64: the coefficients of a smooth kernel are large, and cancel.
        rows = Rows(dense(X, np.float64), y.reshape(len(y), -1), np.ones(len(y)) if weights is None else weights)
        rows = rows if rows.weights.all() else rows.take(rows.weights > 0)
        if reset:
            check_scale("the size of X", max(rows.X.max(), -rows.X.min()))
            check_scale("the size of y", np.abs(rows.y).max())
        return rows, y.shape[1:]

    def _keep(self, fit: Fit, rows: Rows, shape: tuple[int, ...]) -> None:
        centres, coef, intercept = fit.function
        self.solver_, self.kernel_, self.l2_, self.result_ = fit.solver, fit.kernel, fit.l2, fit.result
        self.centres_, self.dual_coef_ = centres, coef.reshape(-1, *shape)
        self.intercept_ = intercept if shape else float(intercept[0])
        # After another solver, `partial_fit` goes on as if every step so far had stood at its answer.
        progress = fit.progress or Progress(coef, intercept, len(rows.X), float(rows.weights.max()))
        self._progress_ = progress._asdict()
