"""The base of the linear estimators: a fit changes variables, solves, and changes back."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

import optim
from models.checks import check_count, check_flag, check_number
from models.estimators import blockwise, columns, inputs, paths
from models.estimators.base import draw_seed, gathered_shortfalls, report
from models.estimators.classifier import Classifier
from models.estimators.conditioning import Change, suitable_change
from models.estimators.inputs import Data
from models.estimators.minimizer import Loss, Minimizer
from models.runs import chosen_solver, default_budget, run

COMPILED_SCORES = 20_000  # rows × outputs; on fewer, the few passes of the default solver do not repay the compiler
SLIGHT = 1e-300  # stands for a penalty that is yet to be chosen


@dataclass(eq=False, repr=False)
class LinearModel(Minimizer):
    """Minimizes mean loss(X @ w + b, y) + l2/2·‖w‖² + l1·‖w‖₁. A subclass supplies the loss."""

    _reads_blocks = True

    l2: float | str | None = 0
    l1: float | str = 0
    fit_intercept: bool = True
    solver: Any = "auto"
    _: KW_ONLY
    tol: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    random_state: Any = None
    cv: Any = 5
    warm_start: bool = False

    def summary(self, cov: str = "robust", level: float = 0.95, *, weights: str = "frequency") -> optim.Summary:
        """The table of coefficients, standard errors, p-values and intervals; see `optim.summary`.

        `cov="robust"` holds even if the noise is unequal, and `"model"` is the textbook's. `weights="sampling"` reads
        `sample_weight` as importance, not as repeated rows. It reads the training data again, so do not change X.
        """
        check_is_fitted(self)
        names, labels = getattr(self, "feature_names_in_", None), getattr(self, "classes_", None)
        if self.result_.problem is None:
            raise ValueError("an estimator that was loaded, or trained by partial_fit, no longer has its data to read")
        if dependent := self._seen_.get("dependent"):  # only the fit knew how precise each column was
            listed = ", ".join(f"x{j}" if names is None else names[j] for j in dependent)
            raise ValueError(
                f"collinear columns: {listed}. A combination of them is constant up to their rounding, so the data do "
                "not determine them: drop one, or add an L2 penalty"
            )
        return optim.summary(self.result_, cov, level, weights=weights, names=names, labels=labels)

    def confidence_interval(self, level: float = 0.95, weights: str = "frequency") -> tuple[Any, Any]:
        """`(low, high)` for the coefficients, each shaped like `result_.x`; see `optim.confidence_interval`.

        `weights="sampling"` reads `sample_weight` as importance, not as repeated rows. Class weights always are that.
        """
        check_is_fitted(self)
        return optim.confidence_interval(self.result_, level, weights=weights)

    def _fit(self, data: Data, level: Any = 0, unit: float = 1) -> None:
        """Fit the scores to y − level. The gradient is measured in `unit`s."""
        method = chosen_solver(self.solver) or self._default_method(data)
        data = data._replace(X=columns.as_array(data.X))
        self._count(data)
        strengths = self._strengths()
        change = Change()  # a step size that the user chose refers to the columns as they are
        if getattr(method, "lr", None) is None:
            l1, l2 = (SLIGHT if strength is None else strength for strength in strengths)
            change = suitable_change(data, self.fit_intercept, l1, l2, isinstance(method, optim.ProximalNewton))
        if change.flat is not None and len(data.y) > len(change.flat) + 1:
            self._seen_["dependent"] = np.flatnonzero(change.flat.any(axis=1)).tolist()
        changed = data._replace(X=change.apply(data.X), y=data.y - level)
        l1, l2 = self._tune(data, changed, change, level, unit) if None in strengths else strengths
        self.l1_, self.l2_ = l1, l2

        problem = self._problem(self._loss_on(data), changed, *change.strengths(l1, l2))
        start = self._point(*self._origin(changed))
        if hasattr(self, "coef_") and (earlier := self._coefficients())[0].shape == _zeros(data)[0].shape:
            warm = self._point(*change.redo(earlier[0], earlier[1] - level))
            with np.errstate(all="ignore"):
                start = warm if problem(warm) < problem(start) else start  # on other data, it may be far off
        result = self._solve(problem, start, method, unit)
        w, b = change.undo(*self._pair(result.x))
        self._store(w, b + level)

        # The result is to describe the user's problem, for example to `optim.confidence_interval`.
        loss, stated = self._for_inference(data)
        if changed.X is not data.X or np.any(level) or loss is not problem.loss:
            del changed, problem
            problem = self._problem(loss, stated, l1, l2)
        history = {name: values for name, values in result.history.items() if name != "x"}
        x = self._point(*self._coefficients())
        self.result_ = replace(result, x=x, problem=problem, history=history, x0=None, last=None, state=None)

    def _tune(self, data: Data, changed: Data, change: Change, level: Any, unit: float) -> tuple[float, float]:
        """l1 and l2, one of them by cross-validation. This sets `path_`, and leaves its best point for a warm start."""
        if blockwise.is_chunked(data.X):
            raise TypeError(
                'a penalty of "cv" holds X in memory; choose it on a sample, and give the Dask fit a number'
            )
        strengths = dict(zip(("l1", "l2"), self._strengths()))
        name = "l1" if strengths["l1"] is None else "l2"
        changed = changed._replace(X=changed.X[:]) if blockwise.is_mapped(data.X) else changed
        problem, (w, b) = self._problem(self._loss_on(data), changed, 0, 0), self._origin(changed)
        b, steepest, curvature = paths.at_null_model(problem, b, self._default_method(data), unit)
        steepest /= change.strengths(1, 0)[0]
        penalties = strengths[name] = paths.candidates(name, data, self.fit_intercept, steepest, curvature)
        l1, l2 = change.strengths(**strengths)
        # A rough path chooses as well, and the choice is then fitted in full. On few columns the digits are free.
        tol = max(self.tol, 1e-9) if self.tol else 1e-7 if w.size <= 100 else 1e-4

        def follow(problem: optim.LinearSum) -> tuple[np.ndarray, np.ndarray]:
            found = optim.penalty_path(problem, self._point(w, b), l1=l1, l2=l2, tol=tol)
            return found if self.fit_intercept else (found, np.zeros((len(found), *found.shape[2:])))

        with gathered_shortfalls(self, "Some fits on the path of penalties did not converge. Scale the columns."):
            losses, errors = paths.cross_validated(problem, follow, self.cv)
            vs, cs = follow(problem)
        ws, bs = change.undo(np.moveaxis(vs, 0, 1).reshape(len(w), -1), cs.ravel())
        ws, bs = np.moveaxis(ws.reshape(-1, *cs.shape), 1, 0), bs.reshape(cs.shape) + level
        coefs, intercepts = map(np.array, zip(*map(self._as_attributes, ws, bs)))
        names = getattr(self, "feature_names_in_", None)
        self.path_ = paths.PenaltyPath(name, penalties, coefs, intercepts, losses, errors, names)
        self._store(ws[self.path_.best], bs[self.path_.best])
        strengths[name] = float(penalties[self.path_.best])
        return strengths["l1"], strengths["l2"]

    def _kept_by_fit(self) -> tuple[str, ...]:
        return ("coef_", "intercept_") if self.warm_start else ()

    def _loss_on(self, data: Data) -> Loss:
        return self._loss()

    def _origin(self, data: Data) -> tuple[np.ndarray, Any]:
        """The w and b from which a cold fit starts."""
        return _zeros(data)

    def _default_method(self, data: Data) -> Any:
        return optim.ProximalNewton(unit_free=True)

    def _solve(self, problem: optim.LinearSum, start: Any, method: Any, unit: float) -> optim.Result:
        """Run the solver within the user's budget or its own, and warn if it falls short."""
        tol, epochs = default_budget(method)
        free_loss = problem.stated if problem.penalty is None else None
        may_separate = free_loss is not None and free_loss.saturates
        is_brief = problem.n * np.size(self._pair(start)[1]) < COMPILED_SCORES
        is_brief |= problem.is_quadratic and not (self.l1 or problem.sparse)  # a pass or two
        result = run(
            problem,
            start,
            method,
            tol=unit * (tol if self.tol is None else self.tol) if method or self.tol is not None else None,
            epochs=epochs if self.epochs is None else self.epochs,
            batch_size=self.batch_size,
            seed=draw_seed(self.random_state),
            callback=(lambda so_far: so_far.value < 1e-6 / problem.n) if may_separate else None,
            jit=False if isinstance(method, optim.ProximalNewton) and is_brief and not problem.chunked else "auto",
        )
        aims_at_exact = self.tol is None and self.solver == "auto" and free_loss is optim.losses.squared
        if aims_at_exact and result.success and result.grad_norm > 1e-14 * unit:
            # Correlated columns made the Newton step inexact. One more restores the digits of small coefficients.
            last = run(problem, result.x, method, steps=1, tol=0, jit=False)
            result = replace(result, x=last.x, value=last.value, grad_norm=last.grad_norm)
        advice = "Raise `epochs` or `tol`, or scale the columns." if self.solver == "auto" else 'Try solver="auto".'
        if result.status == "stopped":
            message = "It cannot converge: the classes are separable, so without a penalty there is no optimum."
            result, advice = replace(result, success=False, message=message), "Set l2 > 0."
        report(self, result, advice)
        return result

    def _for_inference(self, data: Data) -> tuple[Loss, Data]:
        """The same objective with one optimum, and with weights that say only how often each row was seen."""
        return self._loss_on(data), data

    def _partial_fit(self, data: Data) -> None:
        """One pass over the rows in order, on the columns as they are: their statistics are not known yet."""
        method = chosen_solver(self.solver, sampling=True)
        if "cv" in (self.l1, self.l2) and not hasattr(self, "path_"):  # the first rows choose the penalty
            return self._fit(data)
        data = data._replace(X=columns.as_array(data.X))
        start = self._coefficients() if hasattr(self, "result_") else _zeros(data)
        self._count(data)
        if None in (strengths := self._strengths()):
            strengths = self.l1_, self.l2_
        self.l1_, self.l2_ = strengths
        l1, l2 = np.multiply(strengths, self._mean_weight())
        if method is None:
            steepest = float(optim.theory.constants(self._problem(self._loss(), data, 0, 0)).L_max)
            steepest *= 1 if data.weights is None else data.weights.mean()
            self._seen_["smoothness"] = max(float(steepest), self._seen_.get("smoothness", 0.0))
            method = optim.Averaged(optim.SGD(0.5 / (self._seen_["smoothness"] + l2 or 1.0)), weights="linear")
        check_count("batch_size", self.batch_size, optional=True)
        batch_size = self.batch_size or min(method.default_batch, len(data.y))
        piece = self._problem(self._loss(), data, l1, l2).as_piece(self._loss())
        # The solver's state would override coefficients that the user has assigned since the last call.
        last = self.result_.x if hasattr(self, "result_") else None
        stored = None if last is None else self._as_attributes(*self._pair(last))
        is_edited = stored is not None and not all(map(np.array_equal, stored, (self.coef_, self.intercept_)))
        self._pass_over(piece, self._point(*start), method, batch_size, afresh=is_edited)
        self._store(*self._pair(self.result_.x))

    def _strengths(self) -> tuple[Any, Any]:
        """l1 and l2, with None for one that is left to cross-validation."""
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
        check_flag("fit_intercept", self.fit_intercept)
        check_flag("warm_start", self.warm_start)
        l2 = (0.0 if self.l1 else 1 / self._seen_["weight"]) if self.l2 is None else self.l2
        return None if self.l1 == "cv" else float(self.l1), None if l2 == "cv" else float(l2)

    def _problem(self, loss: Loss, data: Data, l1: float, l2: float) -> optim.LinearSum:
        penalty = optim.ElasticNet(l1, l2) if l1 else optim.L2(l2) if l2 else None
        return optim.LinearSum(loss, data.X, data.y, data.weights, penalty, self.fit_intercept)

    def _point(self, w: np.ndarray, b: Any) -> Any:
        return (w, b) if self.fit_intercept else w

    def _pair(self, x: Any) -> tuple[np.ndarray, Any]:
        return x if self.fit_intercept else (x, np.zeros(x.shape[1:]))

    def _scores(self, X: Any) -> np.ndarray:
        X = inputs.for_prediction(self, X)
        w, b = self._coefficients()
        return X @ w + b

    def _coefficients(self) -> tuple[np.ndarray, Any]:
        """w and b, from `coef_` and `intercept_` in scikit-learn's shapes. `_as_attributes` is the inverse."""
        return self.coef_.T, self.intercept_

    def _score_shape(self) -> tuple[int, ...]:
        return self._coefficients()[0].shape[1:]

    def _store(self, w: np.ndarray, b: Any) -> None:
        self.coef_, self.intercept_ = self._as_attributes(w, b)

    def _as_attributes(self, w: np.ndarray, b: Any) -> tuple[np.ndarray, Any]:
        return w.T.copy(), np.array(b) if w.ndim == 2 else float(b)


def _zeros(data: Data) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros((data.X.shape[1], *data.shape)), np.zeros(data.shape)
