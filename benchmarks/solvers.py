"""Linear models, against scikit-learn and Cyanure."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import scipy.sparse
import scipy.special

import minigrad as mg
import optim
from benchmarks.harness import OURS, Race, seconds

GAP = 1e-8
TOLERANCES = 10 ** -np.arange(3, 11, 0.5)


def labelled(X: Any) -> tuple[Any, np.ndarray]:
    """Labels ±1 from a logistic model, for rows of norm 1."""
    rng = np.random.default_rng(1)
    chance = scipy.special.expit(X @ (3 * rng.standard_normal(X.shape[1])))
    return X, np.where(rng.random(len(chance)) < chance, 1.0, -1.0)


def dense_data(n: int = 100_000, d: int = 100) -> tuple[Any, np.ndarray]:
    """Neighbouring columns are correlated, as in real tables."""
    X = np.random.default_rng(0).standard_normal((n, d))
    for j in range(1, d):
        X[:, j] = 0.7 * X[:, j - 1] + np.sqrt(1 - 0.7**2) * X[:, j]
    return labelled(X / np.linalg.norm(X, axis=1, keepdims=True))


def sparse_data(n: int = 100_000, d: int = 50_000, entries: int = 50) -> tuple[Any, np.ndarray]:
    """Some columns are far commoner than others, as words are."""
    rng = np.random.default_rng(0)
    columns = (d * rng.random(n * entries) ** 3).astype(np.int32)
    starts = np.arange(0, n * entries + 1, entries, dtype=np.int32)
    X = scipy.sparse.csr_matrix((rng.random(n * entries), columns, starts), shape=(n, d))
    X.sum_duplicates()
    X.data /= np.repeat(np.sqrt(np.add.reduceat(X.data**2, X.indptr[:-1])), np.diff(X.indptr))
    return labelled(X)


def objective(X: Any, y: np.ndarray, w: np.ndarray) -> float:
    return float(np.mean(np.logaddexp(0, -y * (X @ w))) + w @ w / (2 * len(y)))


def minimized(X: Any, y: np.ndarray, method: Any = None, loss: Any = optim.losses.logistic, **options: Any) -> Any:
    problem = optim.LinearSum(loss, X, y, penalty=optim.L2(1 / len(y)))
    return optim.minimize(problem, np.zeros(X.shape[1]), method, progress=False, **options).x


def by_sklearn(X: Any, y: np.ndarray, solver: str, tol: float, max_iter: int = 1000) -> np.ndarray:
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(solver=solver, tol=tol, max_iter=max_iter, fit_intercept=False, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        return model.fit(X, y).coef_[0]


def by_cyanure(X: Any, y: np.ndarray, solver: str, tol: float) -> np.ndarray:
    from cyanure.estimators import Classifier

    model = Classifier(loss="logistic", penalty="l2", lambda_1=1 / len(y), fit_intercept=False, solver=solver)
    model.set_params(tol=tol, verbose=False, duality_gap_interval=2, safe=False)
    with warnings.catch_warnings(action="ignore"):
        return np.ravel(model.fit(X, y).coef_)


def saga(epochs: int = 20) -> Race:
    X, y = dense_data()
    own_loss = lambda z, y: mg.softplus(-y * z)

    def check(answers: dict[str, Any]) -> None:
        values = [objective(X, y, w) for w in answers.values()]
        assert np.ptp(values) < 1e-6, f"the objectives differ: {values}"

    return Race(
        f"SAGA, a user's logistic loss, dense 100,000 × 100, float64; an epoch of {epochs}",
        {
            OURS: lambda: partial(minimized, X, y, optim.SAGA(), own_loss, epochs=epochs, record=2),
            "scikit-learn": lambda: partial(by_sklearn, X, y, "saga", 0, epochs),
        },
        check,
        {"scikit-learn": 8},
        units=epochs,
        rounds=5,
    )


def in_pieces(title: str, ours: Callable[[], Any], theirs: Callable[[], Any], calls: int = 30, rows: int = 200) -> Race:
    X = np.random.default_rng(0).standard_normal((calls * rows, 20))
    y = X[:, :3].sum(axis=1) > 0

    def accuracy(make: Callable[[], Any]) -> float:
        model = make()
        for part in np.split(np.arange(len(y)), calls):
            model.partial_fit(X[part], y[part], classes=[False, True])
        return model.score(X[:rows], y[:rows])

    def check(answers: dict[str, Any]) -> None:
        assert min(answers.values()) > 0.85, f"a model has not learned: {answers}"

    entrants = {OURS: lambda: partial(accuracy, ours), "scikit-learn": lambda: partial(accuracy, theirs)}
    return Race(f"`partial_fit` of {title} on {rows} rows; a call", entrants, check, {"scikit-learn": 1}, calls, 5)


def partial_fits() -> Race:
    """A network with 100 hidden units, with Adam on batches of 32."""
    from sklearn.neural_network import MLPClassifier

    import models

    ours = partial(models.MLPClassifier, hidden=(100,), batch_size=32, random_state=0)
    return in_pieces("an MLP 20-100-1", ours, partial(MLPClassifier, (100,), batch_size=32, random_state=0))


def linear_partial_fits() -> Race:
    from sklearn.linear_model import SGDClassifier

    import models

    theirs = partial(SGDClassifier, "log_loss", random_state=0)
    return in_pieces("logistic regression with 20 columns", models.LogisticRegression, theirs)


def fastest(
    fit: Callable[..., Any], solvers: list[Any], reaches: Callable[[Any], Any], tolerances: Any = TOLERANCES
) -> Callable[[], Any]:
    """`fit(solver, tol=...)` for the fastest solver, with the loosest tolerance at which its answer `reaches`."""
    least_time, best = np.inf, partial(fit)
    for solver in solvers:
        for tol in tolerances:
            run, start = partial(fit, solver, tol=float(tol)), time.perf_counter()
            answer, elapsed = run(), time.perf_counter() - start
            if reaches(answer):
                elapsed = min(elapsed, seconds(run)) if len(solvers) > 1 and elapsed < 1 else elapsed
                least_time, best = min((least_time, best), (elapsed, run), key=itemgetter(0))
                break
            if elapsed > 2 * least_time:  # too slow already, and not there yet
                break
    print(f"  {best.args[-1]}, tol {best.keywords['tol']:.1g}", file=sys.stderr)
    return best


def to_optimum(title: str, X: Any, y: np.ndarray) -> Race:
    """Each library enters its fastest solver, with the loosest tolerance at which that one reaches the gap."""
    least = objective(X, y, by_sklearn(X, y, "newton-cg", 1e-12))
    reaches = lambda w: objective(X, y, w) - least <= GAP

    def check(answers: dict[str, Any]) -> None:
        assert all(map(reaches, answers.values()))

    ours = [optim.ProximalNewton(), optim.LBFGS(), optim.SAGA()]
    theirs = ["newton-cholesky"] * (X.shape[1] < 1000) + ["newton-cg", "liblinear", "lbfgs", "sag"]
    return Race(
        f"Logistic regression to a gap of 1e-8, {title}",
        {
            OURS: partial(fastest, partial(minimized, X, y), ours, reaches),
            "scikit-learn": partial(fastest, partial(by_sklearn, X, y), theirs, reaches),
            "Cyanure": partial(fastest, partial(by_cyanure, X, y), ["miso", "auto", "qning-ista"], reaches),
        },
        check,
        {"scikit-learn": 1.5, "Cyanure": 1.5},
        rounds=5,
    )


def dense() -> Race:
    return to_optimum("dense 100,000 × 100", *dense_data())


def sparse() -> Race:
    return to_optimum("sparse 100,000 × 50,000, 50 entries a row", *sparse_data())
