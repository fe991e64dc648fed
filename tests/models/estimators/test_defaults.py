"""Inputs on which a default could mislead: each gets the right answer, or a message that names the cause."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn import linear_model
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import SelectFromModel
from sklearn.metrics import d2_pinball_score, d2_tweedie_score

import minigrad as mg
import models
import optim
from models import GLM, KernelRegressor, LinearRegression, LogisticRegression, MLPClassifier, MLPRegressor, kernels

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
rng = np.random.default_rng(0)
X = rng.normal(size=(200, 3))
NOISE, EXPOSURE = rng.normal(size=200), rng.uniform(1, 200, 200)
Y = X @ [1, -0.5, 0] + NOISE
NETWORK = {"hidden": (4,), "l2": 0.01, "epochs": 3, "tol": 0, "random_state": 0}
ESTIMATORS = [
    LinearRegression(),
    LogisticRegression(),
    GLM("binomial"),
    MLPRegressor(**NETWORK),
    MLPClassifier(**NETWORK),
    KernelRegressor(kernels.Gaussian(1.0), l2=0.01),
]
each_estimator = pytest.mark.parametrize("model", ESTIMATORS, ids=lambda model: type(model).__name__)


@pytest.mark.parametrize("family", ["poisson", "gamma", "binomial"])
def test_a_score_gives_no_credit_for_the_offset(family):
    draw, offset = np.random.default_rng(1), np.log(EXPOSURE) - 4
    y, theirs = {
        "poisson": (draw.poisson(EXPOSURE), sm.families.Poisson()),
        "gamma": (draw.gamma(20, EXPOSURE), sm.families.Gamma(sm.families.links.Log())),
        "binomial": (draw.binomial(50, expit(offset)) / 50, sm.families.Binomial()),
    }[family]
    weights = np.arange(200) % 3
    deviance = lambda A: sm.GLM(y, A, theirs, offset=offset, freq_weights=weights).fit(tol=1e-13).deviance
    model = GLM(family).fit(X, y, weights, offset)
    expected = 1 - deviance(sm.add_constant(X)) / deviance(np.ones(200))
    assert expected < 0.1 and model.score(X, y, weights, offset) == pytest.approx(expected, abs=1e-8)


def test_a_score_needs_the_offset_that_the_fit_had(tmp_path):
    model = GLM("huber").fit(X, NOISE + EXPOSURE, offset=EXPOSURE)
    assert abs(model.score(X, NOISE + EXPOSURE, offset=EXPOSURE)) < 0.05
    models.save(tmp_path / "model", model)
    for fitted in model, models.load(tmp_path / "model"):
        with pytest.raises(ValueError, match="fitted with an offset"):
            fitted.score(X, NOISE + EXPOSURE)
    assert model.fit(X, Y).score(X, Y) > 0.4


def test_a_users_loss_is_scored_by_its_own_deviance():
    y = np.exp(Y) * (NOISE > -1)
    model = GLM(lambda z, y: 2 * y * np.exp(-z / 2) + 2 * np.exp(z / 2)).fit(X, y)
    assert model.score(X, y) == pytest.approx(d2_tweedie_score(y, np.exp(model.predict(X)), power=1.5))
    model = GLM(lambda z, y: mg.maximum(0.8 * (y - z), 0.2 * (z - y))).fit(X[:40, :1], Y[:40])
    expected = d2_pinball_score(Y[:40], model.predict(X[:40, :1]), alpha=0.8)
    assert model.score(X[:40, :1], Y[:40]) == pytest.approx(expected, abs=0.01)


IS_RARE = np.arange(200) < 20
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
CLASSES = np.digitize(Y, [-0.5, 0.5])
NO_OPTIMUM = {
    "counts": (GLM(), np.round(np.exp(Y)) * ~IS_RARE),
    "huge counts": (GLM(), 1e12 * np.exp(Y) * ~IS_RARE),
    "shares": (GLM("binomial"), np.where(IS_RARE, 1, expit(Y))),
    "two classes": (LogisticRegression(l2=0), (Y > 0) | IS_RARE),
    "three classes": (LogisticRegression(l2=0), np.where(IS_RARE, CLASSES % 2, CLASSES)),
    "another solver": (GLM(solver=optim.LBFGS()), np.round(np.exp(Y)) * ~IS_RARE),
    "a user's loss": (GLM(lambda z, y: np.exp(z) - y * z), np.round(np.exp(Y)) * ~IS_RARE),
}


@pytest.mark.parametrize("dummy", [IS_RARE, 1e-6 * ~IS_RARE], ids=["the category", "all others"])
@pytest.mark.parametrize("case", NO_OPTIMUM)
def test_a_category_without_an_optimum_is_named(case, dummy):
    model, y = NO_OPTIMUM[case]
    with pytest.warns(ConvergenceWarning, match=r"falling along rare\. "):
        assert not clone(model).fit(FRAME.assign(rare=dummy), y).result_.success


@pytest.mark.parametrize("form", [sparse.csr_array, da.from_array])
def test_it_is_named_wherever_the_rows_lie(form):
    with pytest.warns(ConvergenceWarning, match=r"falling along x3\. "):
        GLM().fit(form(np.column_stack([X, IS_RARE])), NO_OPTIMUM["counts"][1])


def test_rows_that_are_merely_extreme_are_no_cause_for_alarm():
    far = np.vstack([X, [[40, 0, 0], [-40, 0, 0]]])
    assert LogisticRegression(l2=0).fit(far, [*(Y > 0), True, False]).result_.success
    assert GLM().fit(IS_RARE[:, None], np.where(IS_RARE, 1, 1e7)).coef_ == pytest.approx(np.log(1e-7))


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_shares_and_rates_get_the_errors_of_their_trials(family):
    draw, trials = np.random.default_rng(1), 50 + np.arange(200)
    counts = draw.binomial(trials, expit(X[:, 0])) if family == "binomial" else draw.poisson(trials * np.exp(X[:, 0]))
    model = GLM(family).fit(X, counts / trials, trials, offset=np.zeros(200))
    table = model.summary()
    assert_allclose(table.stderr, model.summary("model").stderr, rtol=0.3)
    assert_allclose(np.append(*model.confidence_interval()[0]), table.low)
    assert_allclose(optim.summary(model.result_).low, table.low)
    assert model.summary(weights="frequency").stderr.max() < table.stderr.min() / 3


@pytest.mark.parametrize("unit, origin", [(1e-3, 0), (1e9, 0), (1, 1e7)])
def test_huber_resists_outliers_in_any_units(unit, origin):
    y = X[:, 0] + 0.1 * NOISE + 50 * (X[:, 0] > 1.3)
    plain, moved = GLM("huber").fit(X, y), GLM("huber").fit(X, unit * y + origin)
    assert abs(plain.coef_[0] - 1) < 0.1
    assert_allclose([*moved.coef_, moved.delta_], unit * np.append(plain.coef_, plain.delta_), atol=1e-6 * unit)


def test_hubers_scale_counts_weights_as_rows_and_survives_an_exact_fit():
    counts, y = np.arange(200) % 3, Y + 20 * IS_RARE
    repeated = GLM("huber").fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert GLM("huber").fit(X, y, counts).delta_ == pytest.approx(repeated.delta_)
    assert_allclose(GLM("huber").fit(X, X @ [1, 2, 3] + 20 * IS_RARE).coef_, [1, 2, 3], atol=1e-6)
    assert_allclose(GLM("huber", l1="cv", cv=3).fit(X, y / 1000).coef_, [0.001, -0.0005, 0], atol=3e-4)


@pytest.mark.parametrize("model", [LinearRegression(l1="cv"), LinearRegression(l2="cv"), GLM("huber", l1="cv", cv=3)])
def test_a_path_goes_on_while_the_loss_falls(model):
    model.fit(X, 100 * X[:, 0] + 0.05 * X[:, 1] + 0.001 * NOISE)
    assert_allclose(model.coef_, [100, 0.05, 0], atol=5e-4)


def test_classes_that_are_seen_once_do_not_stop_cross_validation():
    labels = np.append(np.arange(2, 7), Y[5:60] > 0)
    model = LogisticRegression(l2="cv").fit(X[:60], labels)
    assert len(model.classes_) == 7 and np.isfinite(model.path_.losses).all() and model.score(X[60:], Y[60:] > 0) > 0.7


def test_nor_do_classes_that_are_all_smaller_than_the_number_of_folds():
    assert np.isfinite(LogisticRegression(l2="cv").fit(X[:9], np.arange(9) % 3).path_.losses).all()


def test_a_solver_with_another_kind_of_state_starts_afresh():
    model = LinearRegression(solver=optim.SGD(0.01)).partial_fit(X, Y)
    for solver in optim.SGD(0.01, momentum=0.5), optim.Averaged(optim.SGD(0.01)), "auto":
        assert model.set_params(solver=solver).partial_fit(X, Y).result_.state["k"] == len(Y)


def test_cross_validation_works_where_numba_is_switched_off():
    code = (
        "import models; print(models.LinearRegression(l1='cv', cv=2).fit([[0], [1], [2], [3]], [0, 2, 4, 6]).coef_[0])"
    )
    options = {"cwd": Path(models.__file__).parents[1], "env": os.environ | {"NUMBA_DISABLE_JIT": "1"}}
    assert float(subprocess.check_output([sys.executable, "-c", code], **options)) == pytest.approx(2, abs=0.01)


@each_estimator
def test_a_category_is_never_taken_for_a_number(model):
    numbers = FRAME.assign(ward=np.arange(200) % 3)
    labels = numbers.astype({"ward": "category"})
    for call in lambda X: clone(model).fit(X, Y > 0), clone(model).fit(numbers, Y > 0).predict:
        with pytest.raises(ValueError, match="column 'ward' of X.*categorical"):
            call(labels)
    if not is_classifier(model):
        with pytest.raises(ValueError, match="y .*categorical"):
            clone(model).fit(X, pd.Series(CLASSES % 2, dtype="category"))


@pytest.mark.parametrize("model", ESTIMATORS[:5], ids=lambda model: type(model).__name__)
def test_a_column_that_varies_in_its_last_digits_is_named(model):
    with pytest.raises(ValueError, match="column 'day' of X.*float64"):
        clone(model).fit(FRAME.assign(day=np.float32(1e7 + np.arange(200) % 10)), Y > 0)
    with pytest.warns(UserWarning, match="column 'day' of X.*left out"):
        clone(model).fit(FRAME.assign(day=np.float32(1e7 + np.arange(200) % 2)), Y > 0)
    with warnings.catch_warnings(action="error"):
        clone(model).fit(FRAME.assign(day=np.float32(0.1)), Y > 0)


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    "model", [ESTIMATORS[0], ESTIMATORS[1], ESTIMATORS[-1]], ids=lambda model: type(model).__name__
)
def test_the_intercept_may_come_and_go_between_pieces(model, first):
    model = clone(model).set_params(fit_intercept=first)
    classes = {"classes": [False, True]} if is_classifier(model) else {}
    model.partial_fit(X[:20], Y[:20] > -1, **classes).set_params(fit_intercept=not first).partial_fit(X, Y > -1)
    assert np.all(model.intercept_ == 0) == first


@pytest.mark.parametrize(
    "model, change",
    [
        (MLPRegressor(**NETWORK), {"hidden": (5,)}),
        (MLPRegressor(**NETWORK), {"activation": "tanh"}),
        (KernelRegressor(), {"kernel__bandwidth": 0.123}),
        (LinearRegression(), {"l1": "cv"}),
    ],
)
def test_a_change_that_later_pieces_cannot_follow_is_refused(model, change):
    model.partial_fit(X[:20], Y[:20]).partial_fit(X[:20], Y[:20]).set_params(**change)
    with pytest.raises(ValueError, match="call fit"):
        model.partial_fit(X, Y)


def test_selection_keeps_what_the_lasso_keeps():
    y = X @ [10, 0.5, 0.2] + 0.1 * NOISE
    ours, theirs = (SelectFromModel(lasso).fit(X, y) for lasso in (LinearRegression(l1=0.05), linear_model.Lasso(0.05)))
    assert ours.get_support().all() and theirs.get_support().all()
    for model in LogisticRegression(l1=0.03), GLM("binomial", l1=0.03):
        selector = SelectFromModel(model).fit(X, Y > 0)
        assert_array_equal(selector.get_support(), np.ravel(selector.estimator_.coef_) != 0)


@pytest.mark.parametrize("model", [*ESTIMATORS, GLM("poisson"), KernelRegressor(solver="features", n_components=20)])
def test_predictions_are_tensor_code_too(model):
    model = clone(model).fit(X[:50], CLASSES[:50] if isinstance(model, MLPClassifier) else Y[:50] > 0)
    with mg.no_grad():
        found = mg.jit(model._forward)(X[50:60])
    if is_classifier(model):
        assert_array_equal(model.classes_[found[0]], model.predict(X[50:60]))
        assert_allclose(found[1], model.predict_proba(X[50:60]))
    else:
        assert_allclose(found, model.predict(X[50:60]))
