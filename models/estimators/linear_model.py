"""The base of the linear estimators: a fit changes variables, solves, and changes back."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

import optim
from models.checks import check_count, check_flag, check_number
from models.estimators import blockwise, columns, inputs, paths
from models.estimators.base import RandomState, draw_seed, gathered_shortfalls, report
from models.estimators.classifier import Classifier
from models.estimators.conditioning import NO_CHANGE, Change, Intercept, Strength, suitable_change
from models.estimators.inputs import Data
from models.estimators.minimizer import Loss, Minimizer
from models.runs import Solver, chosen_solver, default_budget, run, sampling_solver
from models.tables import Matrix, Table
from optim.inference.table import listed
from optim.leaves import Tree
from optim.linear import direct
from optim.linear.passes import Passes
from optim.linear.separation import endless_descent

COMPILED_SCORES = 20_000  # rows × outputs; on fewer, the few passes of the default solver do not repay the compiler
SLIGHT = 1e-300  # stands for a penalty that is yet to be chosen


class Targets(NamedTuple):
    """What a fit should know of y beforehand."""

    level: np.ndarray | None  # to be subtracted, where y is far from 0
    intercept: Intercept  # from which to start, with that level gone
    unit: float = 1.0  # of the decrement, and so of `tol`


class Setting(NamedTuple):
    """The problem as a solver gets it."""

    data: Data  # with the changed columns, and with y less its level
    change: Change
    targets: Targets
    method: Solver | None


@dataclass(eq=False, repr=False)
class LinearModel(Minimizer):
    """Minimizes mean loss(X @ w + b, y) + l2/2·‖w‖² + l1·‖w‖₁. A subclass supplies the loss."""

    _reads_blocks = True

    l2: float | str | None = 0
    l1: float | str = 0
    fit_intercept: bool = True
    solver: Solver | str = "auto"
    _: KW_ONLY
    tol: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    random_state: RandomState = None
    cv: paths.Folds = 5
    warm_start: bool = False

    @property
    def penalty(self) -> str | None:
        """scikit-learn's name for it. `SelectFromModel` reads this, and under "l1" keeps every column in use."""
        return ("elasticnet" if self.l2 else "l1") if self.l1 else None if self.l2 == 0 else "l2"

    def summary(self, cov: str = "robust", level: float = 0.95, *, weights: str | None = None) -> optim.Summary:
        """The table of coefficients, standard errors, p-values and intervals; see `optim.summary`.

        `cov="robust"` holds even if the noise is unequal, and `"model"` is the textbook's. `weights="sampling"` reads
        `sample_weight` as importance, not as repeated rows. Class weights always are that.
        """
        self._check_has_errors()
        return optim.summary(self.result_, cov, level, weights=weights, labels=getattr(self, "classes_", None))

    def confidence_interval(self, level: float = 0.95, weights: str | None = None) -> tuple[Tree, Tree]:
        """The intervals of `summary` as `(low, high)`, each shaped like `result_.x`: (w, b), or w alone."""
        table = self.summary(level=level, weights=weights)
        return direct.unflattened(table.low, self.result_.x), direct.unflattened(table.high, self.result_.x)

    def _check_has_errors(self) -> None:
        if "result_" not in vars(self):
            check_is_fitted(self)
        if self.result_.problem is None:
            raise ValueError("an estimator that was loaded, or trained by partial_fit, no longer has its data to read")
        if dependent := self._seen_.get("dependent"):  # only the fit knew how precise each column was
            names = self._names(self.result_.problem.columns[0])
            raise ValueError(
                f"collinear columns: {listed(names[dependent])}. A combination of them is constant up to their "
                "rounding, so the data do not determine them: drop one, or add an L2 penalty"
            )

    def _names(self, given: ArrayLike | None) -> np.ndarray:
        return np.array([f"x{j}" for j in range(self.n_features_in_)] if given is None else given)

    def _fit(self, data: Data) -> None:
        data = data._replace(X=columns.as_array(data.X))
        self._count(data)
        l1, l2 = self._strengths()
        setting = self._setting(data, SLIGHT if l1 is None else l1, SLIGHT if l2 is None else l2)
        if l1 is None or l2 is None:
            l1, l2 = self._tune(data, setting)
        self.l1_, self.l2_ = l1, l2

        problem = self._problem(self._loss_on(data), setting.data, *setting.change.strengths(l1, l2))
        result = self._solve(problem, self._start(problem, setting), setting)
        self._store(*self._restored(result.x, setting))

        # The result is to describe the user's problem, for example to `optim.summary`.
        loss, stated = self._for_inference(data)
        if setting.data is not data or loss is not problem.loss:
            del setting, problem  # the changed columns may take much memory
            problem = self._problem(loss, stated, l1, l2)
        problem.columns = [None if data.names is None else list(data.names), None]
        result.x, result.problem = self._point(*self._coefficients()), problem
        result.x0 = result.last = result.state = None
        result.history.pop("x", None)
        self.result_ = result

    def _setting(self, data: Data, l1: float, l2: float) -> Setting:
        method, targets = chosen_solver(self.solver) or self._default_method(data), self._targets(data)
        change = NO_CHANGE  # a step size that the user chose refers to the columns as they are
        if getattr(method, "lr", None) is None:
            change = suitable_change(data, self.fit_intercept, l1, l2, isinstance(method, optim.ProximalNewton))
        if change.flat is not None and len(data.y) > len(change.flat) + 1:
            self._seen_["dependent"] = np.flatnonzero(change.flat.any(axis=1)).tolist()
        X = change.apply(data.X)
        if X is not data.X or targets.level is not None:
            data = data._replace(X=X, y=data.y if targets.level is None else data.y - targets.level)
        return Setting(data, change, targets, method)

    def _origin(self, setting: Setting) -> Tree:
        """The point from which a cold fit starts."""
        return self._point(np.zeros((setting.data.X.shape[1], *setting.data.shape)), setting.targets.intercept)

    def _start(self, problem: optim.LinearSum, setting: Setting) -> Tree:
        """The origin or, if there is one and it is better, the last fit."""
        origin = self._origin(setting)
        if not hasattr(self, "coef_"):
            return origin
        w, b = self._coefficients()
        if w.shape != (self.n_features_in_, *setting.data.shape):
            return origin
        level = setting.targets.level
        warm = self._point(*setting.change.redo(w, b if level is None else b - level))
        with np.errstate(all="ignore"):
            return warm if problem(warm) < problem(origin) else origin  # on other data, it may be far off

    def _restored(self, x: Tree, setting: Setting) -> tuple[np.ndarray, Intercept]:
        """A solver's point as w and b for the user's columns and y."""
        w, b = setting.change.undo(*self._pair(x))
        return w, b if setting.targets.level is None else b + setting.targets.level

    def _tune(self, data: Data, setting: Setting) -> tuple[float, float]:
        """l1 and l2, one of them by cross-validation. This sets `path_`, and leaves its best point for a warm start."""
        if blockwise.is_chunked(data.X):
            raise TypeError(
                'a penalty of "cv" holds X in memory; choose it on a sample, and give the Dask fit a number'
            )
        l1, l2 = self._strengths()
        name, change = "l1" if l1 is None else "l2", setting.change
        changed = setting.data._replace(X=setting.data.X[:]) if blockwise.is_mapped(data.X) else setting.data
        problem = self._problem(self._loss_on(data), changed, 0, 0)
        w, b = self._pair(self._origin(setting))
        if self.fit_intercept and not problem.is_quadratic:
            b = paths.best_intercept(problem, b, self._default_method(data), setting.targets.unit)
        steepest, curvature = paths.at_null_model(problem, b)
        steepest /= float(change.strengths(1, 0)[0])
        strongest, weakest = paths.penalty_range(name, data, self.fit_intercept, steepest, curvature)
        # A rough path chooses as well, and the choice is then fitted in full. On few columns the digits are free.
        tol = max(self.tol, 1e-9) if self.tol else 1e-7 if w.size <= 100 else 1e-4

        def both(strength: Strength) -> tuple[Strength, Strength]:
            return strength if l1 is None else l1, strength if l2 is None else l2

        def follow(problem: optim.LinearSum, penalties: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            on_l1, on_l2 = change.strengths(*both(penalties))
            closer = max(tol * penalties[-1] / weakest, paths.LEAST_TOL)  # a deeper path must show smaller effects
            found = optim.penalty_path(problem, self._point(w, b), l1=on_l1, l2=on_l2, tol=closer)
            return found if self.fit_intercept else (found, np.zeros((len(found), *found.shape[2:])))

        with gathered_shortfalls(self, "Some fits on the path of penalties did not converge. Scale the columns."):
            penalties, losses, errors = paths.cross_validated(problem, follow, strongest, weakest, self.cv)
            vs, cs = follow(problem, penalties)
        ws, bs = change.undo(np.moveaxis(vs, 0, 1).reshape(len(w), -1), cs.ravel())
        ws, bs = np.moveaxis(ws.reshape(-1, *cs.shape), 1, 0), np.reshape(bs, cs.shape)
        if setting.targets.level is not None:
            bs = bs + setting.targets.level
        coefs, intercepts = map(np.array, zip(*map(self._as_attributes, ws, bs)))
        self.path_ = path = paths.PenaltyPath(name, penalties, coefs, intercepts, losses, errors, data.names)
        self._store(ws[path.best], bs[path.best])
        on_l1, on_l2 = both(penalties[path.best])
        return float(on_l1), float(on_l2)

    def _kept_by_fit(self) -> tuple[str, ...]:
        return ("coef_", "intercept_") if self.warm_start else ()

    def _loss_on(self, data: Data) -> Loss:
        return self._loss()

    def _targets(self, data: Data) -> Targets:
        return Targets(None, np.zeros(data.shape))

    def _default_method(self, data: Data) -> Solver | None:
        return direct.METHOD

    def _solve(self, problem: optim.LinearSum, start: Tree, setting: Setting) -> optim.Result:
        """Run the solver within the user's budget or its own, and warn if it falls short."""
        method, unit = setting.method, setting.targets.unit
        tol, epochs = default_budget(method)
        tol = unit * (tol if self.tol is None else self.tol)
        epochs = epochs if self.epochs is None else self.epochs
        passes, result = Passes(problem, setting.data.shape, "auto"), None
        if method is direct.METHOD and passes.is_small and self.batch_size is None and tol:
            result = direct.minimize_directly(passes, start, tol, math.ceil(epochs))
        if result is None:
            result = self._minimize(problem, start, setting, tol if method or self.tol is not None else None, epochs)

        advice = "Raise `epochs` or `tol`, or scale the columns." if self.solver == "auto" else 'Try solver="auto".'
        if problem.penalty is None and not passes.is_quadratic and problem.loss_shape(start).strictly_convex:
            way = endless_descent(passes, direct.flattened(self._origin(setting)), direct.flattened(result.x))
            if way is not None:
                message, advice = self._why_no_optimum(way, setting), "Drop or merge those columns, or set l2 > 0."
                result.status, result.success, result.message = "stopped", False, message
        report(self, result, advice)
        return result

    def _minimize(
        self, problem: optim.LinearSum, start: Tree, setting: Setting, tol: float | None, epochs: int
    ) -> optim.Result:
        method = setting.method
        is_brief = problem.n * np.size(setting.targets.intercept) < COMPILED_SCORES
        is_brief |= problem.is_quadratic and not (self.l1 or problem.sparse)  # a pass or two
        is_eager = isinstance(method, optim.ProximalNewton) and is_brief and not blockwise.is_chunked(problem.X)
        options = {"batch_size": self.batch_size, "seed": draw_seed(self.random_state)}
        result = run(problem, start, method, tol=tol, epochs=epochs, jit=False if is_eager else "auto", **options)

        aims_at_exact = self.tol is None and method is direct.METHOD and problem.is_quadratic and not problem.penalty
        if aims_at_exact and result.success and result.grad_norm > 1e-14 * setting.targets.unit:
            # Correlated columns made the Newton step inexact. One more restores the digits of small coefficients.
            last = run(problem, result.x, method, steps=1, tol=0, jit=False)
            result.x, result.value, result.grad_norm = last.x, last.value, last.grad_norm
        return result

    def _why_no_optimum(self, way: np.ndarray, setting: Setting) -> str:
        w = setting.change.undo(*self._pair(direct.unflattened(way, self._origin(setting))))[0]
        effects = np.abs(w).reshape(len(w), -1).max(axis=1)
        if setting.change.axes is None:  # in the units of the scores
            spreads = columns.moments(setting.data.X, setting.data.weights)[1]
            effects = np.abs(way).reshape(len(w) + self.fit_intercept, -1).max(axis=1)[: len(w)] * spreads
        involved = listed(self._names(setting.data.names)[effects > 0.05 * effects.max()]) or "the intercept"
        return (
            f"It cannot converge: without a penalty there is no optimum, as the loss keeps falling along {involved}. "
            "That happens when the classes are separable, also by one category alone, or a category's counts are all 0."
        )

    def _for_inference(self, data: Data) -> tuple[Loss, Data]:
        """The same objective, with weights that say only how often each row was seen."""
        return self._loss_on(data), data

    def _partial_fit(self, data: Data) -> None:
        """One pass over the rows in order, on the columns as they are: their statistics are not known yet."""
        method = sampling_solver(self.solver)
        if "cv" in (self.l1, self.l2) and not hasattr(self, "result_"):  # the first rows choose the penalty
            return self._fit(data)
        data = data._replace(X=columns.as_array(data.X))
        self._count(data)
        self.l1_, self.l2_ = self._strengths_so_far()
        l1, l2 = self.l1_ * self._mean_weight(), self.l2_ * self._mean_weight()
        piece = self._problem(self._loss(), data, l1, l2).as_piece()
        if hasattr(self, "result_"):
            start, is_edited = self._point(*self._coefficients()), self._is_edited()
        else:
            start, is_edited = self._point(np.zeros((data.X.shape[1], *data.shape)), np.zeros(data.shape)), False

        is_default = method is None and self.batch_size is None
        if method is None:
            self._seen_["smoothness"] = max(_steepest_row(piece), self._seen_.get("smoothness", 0.0))
            method = direct.averaged_sgd(0.5 / (self._seen_["smoothness"] + l2 or 1.0))
        state = None if is_edited else self._state_for(method)
        if is_default and (result := direct.pass_directly(piece, start, method, state)):
            self.result_ = result
        else:
            batch_size = self.batch_size or min(method.rule.default_batch or 1, len(data.y))
            self._pass_over(piece, start, method, batch_size, state)
        self._store(*self._pair(self.result_.x))

    def _is_edited(self) -> bool:
        """Whether the user has set coefficients, or `fit_intercept`, which the solver's state would override."""
        last = self.result_.x
        if isinstance(last, tuple) != self.fit_intercept:
            return True
        coef, intercept = self._as_attributes(*self._pair(last))
        return _bytes(coef, intercept) != _bytes(self.coef_, self.intercept_)

    def _strengths_so_far(self) -> tuple[float, float]:
        """l1 and l2, with the one that cross-validation chose."""
        l1, l2 = self._strengths()
        if l1 is not None and l2 is not None:
            return l1, l2
        name = "l1" if l1 is None else "l2"
        if not hasattr(self, "path_") or self.path_.name != name:
            raise ValueError(f'{name}="cv" was set after the first rows, which choose the penalty; call fit again')
        chosen = float(self.path_.penalties[self.path_.best])
        return chosen if l1 is None else l1, chosen if l2 is None else l2

    def _strengths(self) -> tuple[float | None, float | None]:
        """l1 and l2, with None for one that is left to cross-validation. It checks the other arguments too."""
        for name, strength in ("l1", self.l1), ("l2", self.l2):
            if not isinstance(strength, str):
                check_number(name, strength, optional=name == "l2" and isinstance(self, Classifier))
            elif strength != "cv":
                raise ValueError(f'{name} must be a non-negative number or "cv", not {strength!r}')
        if self.l1 == self.l2 == "cv":
            raise ValueError(
                'only one of l1 and l2 can be "cv"; give the other a number, or try several by GridSearchCV'
            )
        check_number("tol", self.tol, optional=True)
        check_number("epochs", self.epochs, optional=True)
        check_count("batch_size", self.batch_size, optional=True)
        check_flag("fit_intercept", self.fit_intercept)
        check_flag("warm_start", self.warm_start)
        l2 = (0.0 if self.l1 else 1 / self._seen_["weight"]) if self.l2 is None else self.l2
        return None if self.l1 == "cv" else float(self.l1), None if l2 == "cv" else float(l2)

    def _problem(self, loss: Loss, data: Data, l1: Strength, l2: Strength) -> optim.LinearSum:
        penalty = optim.ElasticNet(l1, float(l2)) if l1 else optim.L2(float(l2)) if l2 else None
        return optim.LinearSum(loss, data.X, data.y, data.weights, penalty, self.fit_intercept)

    def _point(self, w: np.ndarray, b: Intercept) -> Tree:
        """x, as `optim` takes it. `_pair` is the inverse."""
        return (w, b) if self.fit_intercept else w

    def _pair(self, x: Tree) -> tuple[np.ndarray, Intercept]:
        return x if isinstance(x, tuple) else (x, np.zeros(x.shape[1:]))

    def _scores(self, X: Table) -> np.ndarray:
        return self._forward_scores(inputs.for_prediction(self, X))

    def _forward_scores(self, X: Matrix) -> Matrix:
        w, b = self._coefficients()
        return X @ w + b

    def _coefficients(self) -> tuple[np.ndarray, Intercept]:
        """w and b, from `coef_` and `intercept_` in scikit-learn's shapes. `_as_attributes` is the inverse."""
        return self.coef_.T, self.intercept_

    def _score_shape(self) -> tuple[int, ...]:
        return self._coefficients()[0].shape[1:]

    def _store(self, w: np.ndarray, b: Intercept) -> None:
        self.coef_, self.intercept_ = self._as_attributes(w, b)

    def _as_attributes(self, w: np.ndarray, b: Intercept) -> tuple[np.ndarray, Intercept]:
        return w.T.copy(), np.array(b) if w.ndim == 2 else float(b)


def _bytes(*arrays: Intercept) -> list[bytes]:
    return [np.asarray(array).tobytes() for array in arrays]


def _steepest_row(piece: optim.LinearSum) -> float:
    """The greatest curvature of any row's loss, times its weight."""
    X, weights = piece.X, piece.relative_weights(piece.data)
    squares = X.power(2).sum(axis=1) if piece.sparse else np.einsum("ij,ij->i", X, X, dtype=np.float64)
    return float(piece.loss_shape(None).curvature[1] * ((squares + piece.intercept) * weights).max())
