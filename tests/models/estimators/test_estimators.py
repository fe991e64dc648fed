"""What the linear and neural estimators promise alike: scikit-learn's interface, and clear refusals."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import models
import optim
from minigrad.extend import is_tracing
from models import LinearRegression, LogisticRegression, MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
IRIS = load_iris(as_frame=True)
FRAME, SPECIES = IRIS.data, pd.Series(IRIS.target_names[IRIS.target])
SMALL = {"hidden": (16,), "epochs": 30, "random_state": 0}
ESTIMATORS = [LinearRegression(), LogisticRegression(), MLPClassifier(**SMALL), MLPRegressor(**SMALL)]


@pytest.fixture(params=ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
def model(request):
    return clone(request.param)


@pytest.fixture
def y(model):
    return SPECIES if is_classifier(model) else IRIS.target


@parametrize_with_checks(ESTIMATORS)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_grid_search_in_two_processes_over_a_nested_parameter():
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(epochs=50))
    grid = {"logisticregression__solver": [optim.GD()], "logisticregression__solver__lr": [1e-9, 1.0]}
    search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=3, n_jobs=2, error_score="raise")
    assert search.fit(FRAME, SPECIES).best_estimator_[-1].solver == optim.GD(1.0)
    assert search.predict(FRAME[:1]).tolist() == ["setosa"]


def test_nested_parameters_replace_the_method():
    solver = optim.Averaged(optim.SGD(0.1))
    model = LinearRegression(solver=solver).set_params(solver__method__lr=0.5, solver__start=3)
    assert model.solver == optim.Averaged(optim.SGD(0.5), start=3) and solver.lr == 0.1
    assert model.get_params()["solver__method__lr"] == 0.5
    with pytest.raises(ValueError, match="Invalid parameter 'rate'"):
        model.set_params(solver__rate=1)
    with pytest.raises(ValueError, match="while solver='auto'"):
        LinearRegression().set_params(solver__lr=1)


def test_tiny_fits_do_not_import_numba():
    code = (
        "import sys, models; from sklearn.datasets import load_iris; X, y = load_iris(return_X_y=True)\n"
        "for name in 'LinearRegression', 'LogisticRegression', 'MLPClassifier', 'MLPRegressor':\n"
        "    getattr(models, name)().fit(X, y)\n"
        "print('numba' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(models.__file__).parents[1], text=True)
    assert output.strip() == "False"


@pytest.mark.parametrize(
    "X, message",
    [
        (FRAME.mask(FRAME > 7.8), "NaN"),
        (FRAME.assign(town="Lyon"), "column 'town' of X holds text"),
        (FRAME.assign(day=pd.Timestamp("2020-01-01")), "column 'day'"),
        (np.ma.masked_greater(FRAME.to_numpy(), 7.8), "masked"),
        (FRAME * 1e200, "too large or too small"),
        (FRAME * 1e-200, "too large or too small"),
        (FRAME[:100], "inconsistent numbers of samples"),
    ],
)
def test_bad_data_is_refused_and_leaves_no_trace(model, y, X, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)
    with pytest.raises(NotFittedError):
        model.predict(FRAME)


@pytest.mark.parametrize(
    "name, value",
    [("l2", -1), ("l2", np.nan), ("tol", "small"), ("epochs", -1), ("solver", "saga"), ("solver", optim.SGD)],
)
def test_bad_arguments_are_named(model, y, name, value):
    with pytest.raises(ValueError, match=name):
        model.set_params(**{name: value}).fit(FRAME, y)


def test_reordered_columns_are_refused(model, y):
    with pytest.raises(ValueError, match="same order"):
        model.fit(FRAME, y).predict(FRAME.iloc[:, ::-1])


@pytest.mark.parametrize("kind", [LogisticRegression, MLPClassifier])
def test_bad_labels_are_refused(kind):
    with pytest.raises(ValueError, match="only one class"):
        kind().fit(FRAME[:50], SPECIES[:50])
    with pytest.raises(ValueError, match="missing"):
        kind().fit(FRAME, SPECIES.mask(SPECIES == "setosa"))
    with pytest.raises(ValueError, match="missing"):
        kind().fit(FRAME[:3], ["a", np.nan, "b"])
    with pytest.raises(ValueError, match="needs `classes`"):
        kind().partial_fit(FRAME, SPECIES)
    with pytest.raises(ValueError, match="virginica.*not in classes"):
        kind().partial_fit(FRAME, SPECIES, classes=["setosa", "versicolor"])


def test_a_diverged_fit_names_the_step_and_keeps_the_earlier_fit(model, y):
    before = model.fit(FRAME, y).predict(FRAME)
    with pytest.raises(ValueError, match=r"Diverged.*step size \(lr=1e\+09\)"):
        model.set_params(solver=optim.GD(1e9), l2=0.1, epochs=100).fit(FRAME.iloc[:, :2], y)
    assert_array_equal(model.predict(FRAME), before)


def test_an_unfinished_fit_warns(model, y):
    with pytest.warns(ConvergenceWarning, match="did not converge") as caught:
        model.set_params(solver=optim.SGD(1e-3), epochs=1).fit(FRAME, y)
    assert not model.result_.success
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("solver", [optim.Adam(0.01), optim.Averaged(optim.SGD(optim.schedules.power(0.01, 0.5)))])
def test_two_calls_of_partial_fit_equal_one(model, y, solver):
    model.set_params(solver=solver, l2=0.01, batch_size=1)
    X, y = FRAME[::5], y[::5]
    classes = {"classes": np.unique(y)} if is_classifier(model) else {}
    once = clone(model).partial_fit(X, y, **classes)
    twice = model.partial_fit(X[:7], y[:7], **classes).partial_fit(X[7:], y[7:])
    scores = "decision_function" if is_classifier(model) else "predict"
    assert_allclose(getattr(twice, scores)(X), getattr(once, scores)(X), rtol=1e-10)


def test_partial_fit_refuses_a_full_batch_method():
    with pytest.raises(ValueError, match="sampling method"):
        LinearRegression(solver=optim.LBFGS()).partial_fit(FRAME, IRIS.target)


def test_a_series_of_partial_fits_is_compiled_and_traced_once(model, y, monkeypatch):
    model.set_params(batch_size=2)
    classes = {"classes": np.unique(y)} if is_classifier(model) else {}
    assert model.partial_fit(FRAME, y, sample_weight=1, **classes).result_.backend == "numba"
    model.partial_fit(FRAME, y, sample_weight=2)
    calls = []

    def counted(losses, rule):
        if is_tracing():  # the value of a small piece is found eagerly, until compiling that repays too
            calls.append(rule)
        return losses

    monkeypatch.setattr("optim.problems.sums.alone", counted)
    for least in np.linspace(0, 0.5, 6):
        assert model.partial_fit(FRAME[::-1], y, sample_weight=np.linspace(least, 1, len(y))).result_.backend == "numba"
    assert len(calls) <= 2  # the loss was traced at most for a check that the first pieces did not need


@pytest.mark.parametrize(
    "make, change",
    [
        (MLPRegressor, lambda model: model.set_params(l2=0.5, batch_size=5)),
        (MLPRegressor, lambda model: model.set_params(solver=optim.Adam(0.1, eps=0.1))),
        (MLPRegressor, lambda model: setattr(model.result_.x, "activation", "tanh")),
        (LinearRegression, lambda model: model.set_params(l1=0.05)),
    ],
)
def test_partial_fit_sees_what_has_changed_since_its_last_call(make, change, monkeypatch):
    def predictions():
        model = make(random_state=0).set_params(**{"hidden": 3} if make is MLPRegressor else {})
        change(model.partial_fit(FRAME, IRIS.target))
        return model.partial_fit(FRAME[:77], IRIS.target[:77]).predict(FRAME)

    compiled = predictions()
    monkeypatch.setattr(optim, "minimize", partial(optim.minimize, jit=False))
    np.testing.assert_allclose(compiled, predictions(), atol=1e-9)


@pytest.mark.parametrize("X, y", [(np.nan, 0.0), (1.0, np.inf), (1.0, "a"), ([1.0] * 3, 0.0)])
def test_later_pieces_are_checked_like_the_first(X, y):
    model = LinearRegression().partial_fit(np.eye(2), np.ones(2))
    with pytest.raises(ValueError, match="NaN|infinity|text|3 features"):
        model.partial_fit(np.full((2, np.size(X) if np.ndim(X) else 2), X), np.full(2, y))


def test_partial_fit_goes_on_from_coefficients_that_were_assigned():
    model = LinearRegression(solver=optim.SGD(0.5), fit_intercept=False).partial_fit([[1.0]], [4.0])
    model.coef_ = np.array([100.0])
    assert model.partial_fit([[1.0]], [4.0]).coef_ == [52]
    model.coef_[0] = 0
    assert model.partial_fit([[1.0]], [4.0]).coef_ == [2]


def test_partial_fit_stays_eager_for_an_activation_that_branches():
    model = MLPRegressor(2, lambda x: x if x.sum() > 0 else -x, batch_size=1, random_state=0)
    for _ in range(3):
        model.partial_fit(FRAME, IRIS.target)
    assert model.result_.backend == "numpy" and "cannot be compiled" in model.result_.backend_reason


@pytest.mark.parametrize(
    "held",
    [
        list,
        lambda X: list(map(list, X)),
        lambda X: X.astype(">f4"),
        lambda X: pd.DataFrame(X).astype(pd.SparseDtype("float32", 0)),
    ],
)
def test_rank_is_judged_at_single_precision_however_the_numbers_are_held(held):
    mm = np.float32([39.1, 42.7, 36.3, 48.9, 45.2, 51.4])
    model = LinearRegression().fit(held(np.c_[mm, mm / np.float32(25.4)]), 2 * mm + [1, -1, -1, 1, 1, -1])
    assert_allclose(model.coef_, [2.0138, 0.0793], atol=1e-4)
