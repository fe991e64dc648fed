"""Whole calls of the estimators, with default arguments and new data at each call, as in a bootstrap."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import models
from benchmarks.harness import OURS, Race

WARM_UP = 100  # calls, after which a series has been compiled


class Sample(NamedTuple):
    X: np.ndarray
    amounts: np.ndarray
    labels: np.ndarray
    counts: np.ndarray


def samples(count: int, n: int, d: int) -> list[Sample]:
    rng = np.random.default_rng(0)

    def draw() -> Sample:
        X = rng.standard_normal((n, d))
        z = X[:, :3] @ [1.0, -0.5, 0.3]
        return Sample(X, z + rng.standard_normal(n), (z + rng.logistic(size=n) > 0) * 1, rng.poisson(np.exp(z / 2)))

    return [draw() for _ in range(count)]


def calls(
    title: str,
    ours: Callable[[Sample], Any],
    peer: str,
    theirs: Callable[[Sample], Any],
    target: float,
    atol: float,
    shape: tuple[int, int] = (300, 10),
    count: int = WARM_UP,
) -> Race:
    """Each entrant makes its call on so many samples. Their answers must agree to within `atol`."""
    data = samples(count, *shape)

    def on_each(call: Callable[[Sample], Any]) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):
            return np.array([call(sample) for sample in data])

    def check(answers: dict[str, Any]) -> None:
        for answer in answers.values():
            np.testing.assert_allclose(answer, answers[OURS], atol=atol)

    entrants = {OURS: lambda: partial(on_each, ours), peer: lambda: partial(on_each, theirs)}
    return Race(f"{title}, {shape[0]:,} × {shape[1]:,}; a call", entrants, check, {peer: target}, count, rounds=5)


def least_squares() -> Race:
    from sklearn.linear_model import LinearRegression

    fit = lambda make, sample: make().fit(sample.X, sample.amounts).coef_
    ours, theirs = partial(fit, models.LinearRegression), partial(fit, LinearRegression)
    return calls("`LinearRegression`", ours, "scikit-learn", theirs, 1, 1e-9)


def lasso() -> Race:
    from sklearn.linear_model import Lasso

    fit = lambda make, sample: make().fit(sample.X, sample.amounts).coef_
    ours, theirs = partial(fit, partial(models.LinearRegression, l1=0.05)), partial(fit, partial(Lasso, 0.05))
    return calls("`LinearRegression(l1=0.05)`", ours, "scikit-learn", theirs, 1, 1e-3)


def poisson_table() -> Race:
    def ours(sample: Sample) -> np.ndarray:
        return models.GLM("poisson").fit(sample.X, sample.counts).summary("model").stderr

    def theirs(sample: Sample) -> np.ndarray:
        import statsmodels.api as sm

        fit = sm.GLM(sample.counts, sm.add_constant(sample.X, prepend=False), sm.families.Poisson()).fit()
        fit.summary()
        return fit.bse

    return calls("A Poisson `GLM` with its `summary`", ours, "statsmodels", theirs, 1.5, 1e-5)


def cross_validation() -> Race:
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_score

    score = lambda make, sample: cross_val_score(make(), sample.X, sample.labels).mean()
    ours, theirs = partial(score, models.LogisticRegression), partial(score, LogisticRegression)
    return calls("`cross_val_score` of `LogisticRegression`", ours, "scikit-learn", theirs, 1.5, 0.01, count=20)


def network_fit() -> Race:
    from sklearn.neural_network import MLPClassifier

    (unseen,) = samples(1, 1000, 10)
    fit = lambda make, sample: make().fit(sample.X, sample.labels).score(unseen.X, unseen.labels)
    ours, theirs = partial(fit, models.MLPClassifier), partial(fit, MLPClassifier)
    return calls("`MLPClassifier.fit`", ours, "scikit-learn", theirs, 3, 0.1, count=4)


def network_row() -> Race:
    """Both have the weights that ours has learned."""
    from sklearn.neural_network import MLPClassifier

    (known,) = samples(1, 300, 10)
    X = (known.X - known.X.mean(axis=0)) / known.X.std(axis=0)
    ours = models.MLPClassifier(random_state=0).fit(X, known.labels)
    theirs = MLPClassifier().partial_fit(X, known.labels, classes=[0, 1])
    layers = ours.result_.x.layers
    theirs.coefs_ = [layer.weight.detach().numpy() for layer in layers]
    theirs.intercepts_ = [layer.bias.detach().numpy() for layer in layers]
    predict = lambda model, sample: model.predict(sample.X)
    title = "`MLPClassifier.predict`"
    return calls(title, partial(predict, ours), "scikit-learn", partial(predict, theirs), 3, 0, (1, 10), 2000)


def pieces() -> Race:
    from sklearn.linear_model import SGDClassifier

    learn = lambda model, sample: model.partial_fit(sample.X, sample.labels, classes=[0, 1]).classes_
    ours, theirs = partial(learn, models.LogisticRegression()), partial(learn, SGDClassifier("log_loss"))
    return calls("`partial_fit` of `LogisticRegression`", ours, "scikit-learn", theirs, 2, 0, (30, 10), 300)


def lasso_path(*shape: int) -> Race:
    from sklearn.linear_model import LassoCV

    ours = lambda sample: models.LinearRegression(l1="cv").fit(sample.X, sample.amounts).coef_
    theirs = lambda sample: LassoCV().fit(sample.X, sample.amounts).coef_
    return calls("Lasso by cross-validation", ours, "scikit-learn", theirs, 1, 0.05, shape, count=3)


def wide_logistic(*shape: int) -> Race:
    """scikit-learn's default stops at a gradient of 1e-4, and ours at a decrement of 1e-10."""
    from sklearn.linear_model import LogisticRegression

    fit = lambda make, sample: make().fit(sample.X, sample.labels).coef_
    ours, theirs = partial(fit, models.LogisticRegression), partial(fit, LogisticRegression)
    return calls("`LogisticRegression`", ours, "scikit-learn", theirs, 1, 0.05, shape, count=20)


RACES = [
    least_squares,
    lasso,
    poisson_table,
    cross_validation,
    network_fit,
    network_row,
    pieces,
    *(partial(lasso_path, *shape) for shape in [(300, 10), (300, 100), (100, 1000)]),
    *(partial(wide_logistic, *shape) for shape in [(100, 500), (200, 2000), (100, 10_000)]),
]
