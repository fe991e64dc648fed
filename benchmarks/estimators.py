"""The linear estimators, from `fit` to the coefficients, against scikit-learn and glum."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

import models
import optim
from benchmarks.harness import OURS, Race
from benchmarks.solvers import GAP, TOLERANCES, fastest, sparse_data

LEVEL = {"scikit-learn": 1}


def table(n: int, d: int, correlation: float) -> np.ndarray:
    X = np.random.default_rng(0).standard_normal((n, d))
    for j in range(1, d if correlation else 0):
        X[:, j] = correlation * X[:, j - 1] + np.sqrt(1 - correlation**2) * X[:, j]
    return X


def scattered(n: int, d: int, entries: int) -> Any:
    """A sparse table whose columns are all equally common."""
    return scipy.sparse.random_array((n, d), density=entries / d, format="csr", rng=np.random.default_rng(0))


def words(n: int, d: int, entries: int) -> Any:
    return sparse_data(n, d, entries)[0]


def signal(X: Any, used: int) -> np.ndarray:
    """Scores of variance 1, from some of the columns."""
    rng, w = np.random.default_rng(1), np.zeros(X.shape[1])
    w[rng.choice(len(w), used, replace=False)] = rng.standard_normal(used)
    return X @ w / np.std(X @ w)


def describe(X: Any) -> str:
    return f"{'sparse ' * scipy.sparse.issparse(X)}{X.shape[0]:,} × {X.shape[1]:,}"


def fitted(make: Callable[..., Any], X: Any, y: Any, solver: str = "auto", **options: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return make(solver=solver, **options).fit(X, y)


def to_gap(title: str, X: Any, y: Any, objective: Any, ours: Any, peers: dict[str, Any], loosest: float = 1) -> Race:
    """Each library enters its fastest solver, with the loosest tolerance at which that one reaches the gap."""
    least = objective(fitted(ours, X, y))
    reaches = lambda model: objective(model) - least <= GAP

    def check(answers: dict[str, Any]) -> None:
        assert all(abs(objective(model) - least) <= GAP for model in answers.values())

    entrants = {
        name: partial(fastest, partial(fitted, make, X, y), solvers, reaches, TOLERANCES[loosest > TOLERANCES])
        for name, (make, solvers) in ({OURS: (ours, ["auto"])} | peers).items()
    }
    return Race(f"{title}, {describe(X)}, to a gap of 1e-8", entrants, check, LEVEL, rounds=3)


def logistic(n: int, d: int, classes: int, correlation: float) -> Race:
    from sklearn.linear_model import LogisticRegression

    X, rng = table(n, d, correlation), np.random.default_rng(1)
    y = np.argmax(X @ rng.normal(0, 2 / np.sqrt(d), (d, classes)) + rng.gumbel(size=(n, classes)), axis=1)

    def objective(model: Any) -> float:
        own = model.predict_log_proba(X)[np.arange(n), np.searchsorted(model.classes_, y)]
        return np.sum(model.coef_**2) / (2 * n) - own.mean()

    peers = {"scikit-learn": (partial(LogisticRegression, max_iter=10_000), ["newton-cg", "lbfgs"])}
    return to_gap(f"Logistic regression, {classes} classes", X, y, objective, models.LogisticRegression, peers, 2e-4)


def ridge(make: Callable[..., Any], *shape: int) -> Race:
    from sklearn.linear_model import Ridge

    X, n = make(*shape), shape[0]
    y = signal(X, shape[1]) + np.random.default_rng(2).standard_normal(n) / 2
    objective = lambda model: np.mean((model.predict(X) - y) ** 2) / 2 + model.coef_ @ model.coef_ / (2 * n)
    peers = {"scikit-learn": (Ridge, ["sparse_cg", "lsqr"])}
    return to_gap("Ridge regression", X, y, objective, partial(models.LinearRegression, l2=1 / n), peers)


def lasso(make: Callable[..., Any], *shape: Any) -> Race:
    """Both with their defaults: the same 100 penalties and 5 folds. Ours then solves each more closely."""
    from sklearn.linear_model import LassoCV

    X = make(*shape)
    y = signal(X, 30) + np.random.default_rng(2).standard_normal(X.shape[0]) / 2

    def theirs() -> float:
        with warnings.catch_warnings(action="ignore"):
            return LassoCV().fit(X, y).alpha_

    def check(answers: dict[str, Any]) -> None:
        assert np.ptp(np.log(list(answers.values()))) < 0.15, f"the choices are over two steps apart: {answers}"

    entrants = {OURS: lambda: lambda: models.LinearRegression(l1="cv").fit(X, y).l1_, "scikit-learn": lambda: theirs}
    return Race(f"Lasso by cross-validation, {describe(X)}", entrants, check, LEVEL, rounds=3)


def counts(n: int, d: int) -> tuple[np.ndarray, np.ndarray]:
    X = table(n, d, 0.7)
    return X, np.random.default_rng(2).poisson(np.exp(signal(X, 30) / 2)).astype(float)


def by_glum(tol: float, **options: Any) -> Any:
    from glum import GeneralizedLinearRegressor

    return GeneralizedLinearRegressor(family="poisson", gradient_tol=tol, **options)


def poisson(n: int = 50_000, d: int = 100) -> Race:
    from sklearn.linear_model import PoissonRegressor

    X, y = counts(n, d)

    def objective(model: Any) -> float:
        z = X @ model.coef_ + model.intercept_
        return np.mean(np.exp(z) - y * z) + model.coef_ @ model.coef_ / (2 * n)

    peers = {
        "scikit-learn": (partial(PoissonRegressor, alpha=1 / n, max_iter=1000), ["newton-cholesky", "lbfgs"]),
        "glum": (partial(by_glum, alpha=1 / n, l1_ratio=0), ["irls-ls", "lbfgs"]),
    }
    return to_gap("Poisson regression", X, y, objective, partial(models.GLM, l2=1 / n), peers)


def poisson_path(n: int = 2000, d: int = 100) -> Race:
    X, y = counts(n, d)
    l1 = np.abs(X.T @ (y - y.mean())).max() / n * np.geomspace(1, 1e-3, 100)

    def ours(solver: str, tol: float) -> Any:
        problem = optim.LinearSum(optim.losses.poisson, X, y, intercept=True)
        return optim.penalty_path(problem, (np.zeros(d), 0.0), l1=l1, tol=tol)

    def theirs(solver: str, tol: float) -> Any:
        model = fitted(partial(by_glum, tol, alpha=l1, alpha_search=True, l1_ratio=1), X, y, solver)
        return model.coef_path_, model.intercept_path_

    def objectives(w: np.ndarray, b: np.ndarray) -> np.ndarray:
        z = X @ w.T + b
        return np.mean(np.exp(z) - y[:, None] * z, axis=0) + l1 * np.abs(w).sum(axis=1)

    least = objectives(*ours("auto", 1e-8))
    reaches = lambda path: np.all(np.abs(objectives(*path) - least) <= GAP)

    def check(answers: dict[str, Any]) -> None:
        assert all(map(reaches, answers.values()))

    entrants = {
        OURS: partial(fastest, ours, ["auto"], reaches),
        "glum": partial(fastest, theirs, ["irls-cd"], reaches),
    }
    return Race(f"Poisson lasso, 100 penalties, {describe(X)}, each to a gap of 1e-8", entrants, check, rounds=3)


RACES = {
    "logistic": [
        partial(logistic, 20_000, 100, 10, 0.0),
        partial(logistic, 5000, 300, 10, 0.7),
        partial(logistic, 3000, 30, 300, 0.0),
        partial(logistic, 1000, 15_000, 2, 0.0),
    ],
    "ridge": [
        partial(ridge, words, 50_000, 30_000, 50),
        partial(ridge, scattered, 100_000, 10_000, 20),
        partial(ridge, scattered, 10_000, 100_000, 50),
    ],
    "lasso": [
        partial(lasso, table, 5000, 200, 0.7),
        partial(lasso, table, 200, 3000, 0.5),
        partial(lasso, scattered, 3000, 500, 20),
    ],
    "poisson": [poisson, poisson_path],
}
