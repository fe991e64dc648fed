"""Saved estimators: what comes back, and what is refused."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.model_selection import KFold

import minigrad as mg
import models
import optim

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
DATA = Path(__file__).parents[1] / "data"
FRAME = pd.DataFrame({"größe": np.linspace(0, 3, 12), "age": np.arange(12) % 4})
TARGET = np.sin(FRAME["größe"]) + FRAME["age"]
LABELS = pd.Series(["low", "mid", "high"] * 4)
ESTIMATORS = {
    "linear": models.LinearRegression(l1=0.1, solver=optim.SGD(optim.schedules.power(0.05, 0.5)), epochs=2),
    "logistic": models.LogisticRegression(class_weight={"low": 2}),
    "classifier": models.MLPClassifier((3,), "tanh", epochs=3, random_state=0),
    "regressor": models.MLPRegressor(3, solver=optim.Averaged(optim.Adam()), epochs=3, random_state=0),
    "kernel": models.KernelRegressor(models.kernels.Matern(), l2=0.01),
}


def fitted(name):
    model = clone(ESTIMATORS[name])
    return model.fit(FRAME, LABELS if is_classifier(model) else TARGET)


def scores(model):
    return model.predict_proba(FRAME) if is_classifier(model) else model.predict(FRAME)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_estimator_comes_back_whole_and_can_learn_on(name, tmp_path):
    model = fitted(name)
    models.save(tmp_path / "model", model)
    loaded = models.load(tmp_path / "model")
    assert loaded.get_params() == model.get_params() and vars(loaded).keys() == vars(model).keys()
    assert repr(loaded.result_) == repr(model.result_)
    assert_array_equal(loaded.result_.history["value"], model.result_.history["value"])
    assert_array_equal(loaded.predict(FRAME), model.predict(FRAME), strict=True)
    with pytest.raises(ValueError, match="same order"):
        loaded.predict(FRAME[["age", "größe"]])
    y = LABELS if is_classifier(model) else TARGET
    assert_array_equal(scores(loaded.partial_fit(FRAME, y)), scores(model.partial_fit(FRAME, y)))


def test_a_new_process_predicts_identically(tmp_path):
    estimators = {name: fitted(name) for name in ESTIMATORS}
    FRAME.to_pickle(tmp_path / "frame")
    for name, model in estimators.items():
        models.save(tmp_path / name, model)
    code = (
        "import sys, models, pandas; folder, *names = sys.argv[1:]; X = pandas.read_pickle(folder + '/frame')\n"
        "print([models.load(folder + '/' + name).predict(X).tolist() for name in names])"
    )
    command = [sys.executable, "-c", code, tmp_path, *estimators]
    output = subprocess.check_output(command, cwd=Path(models.__file__).parents[1], text=True)
    assert output.strip() == str([model.predict(FRAME).tolist() for model in estimators.values()])


@pytest.mark.parametrize("name", ESTIMATORS)
def test_files_of_the_first_release_still_open(name):
    """Never rewrite these files: users have others like them."""
    model = models.load(DATA / f"{name}.npz")
    assert_allclose(scores(model), mg.load(DATA / "predictions.npz")[name], rtol=1e-9)
    assert np.isfinite(scores(model.partial_fit(FRAME, LABELS if is_classifier(model) else TARGET))).all()


@pytest.mark.parametrize("name", ESTIMATORS)
def test_files_of_format_2_open_and_learn_on(name):
    """Never rewrite these either."""
    model, (before, after) = models.load(DATA / f"format2/{name}.npz"), mg.load(DATA / "format2/predictions.npz")[name]
    assert_allclose(scores(model), before, rtol=1e-9)
    assert_allclose(scores(model.partial_fit(FRAME, LABELS if is_classifier(model) else TARGET)), after, rtol=1e-7)


def test_a_glm_and_its_path_open_from_format_2():
    model = models.load(DATA / "format2/glm.npz")
    fresh = models.GLM("gamma", l1="cv", cv=KFold(3), delta=1.0).fit(FRAME, 1 + TARGET)
    assert repr(model) == repr(fresh) and model.path_.columns.tolist() == list(FRAME)
    assert model.l1_ == model.path_.penalties[model.path_.best]
    assert_allclose(model.path_.coefs[model.path_.best], model.coef_, atol=1e-5)
    assert_allclose(model.predict(FRAME), fresh.set_params(l1=model.l1_).fit(FRAME, 1 + TARGET).predict(FRAME))


def test_format_1_keeps_the_penalty_that_a_fit_chose():
    model = models.load(DATA / "regressor.npz")
    value = model.result_.value
    assert model.set_params(solver=optim.SGD(1e-12)).partial_fit(FRAME, TARGET).result_.value == pytest.approx(value)


def names_in(tree):
    if isinstance(tree, dict):
        return {*tree, tree.get("type", "")}.union(*map(names_in, tree.values()))
    return set().union(*map(names_in, tree)) if isinstance(tree, (list, tuple)) else set()


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_file_holds_no_private_name(name, tmp_path):
    models.save(tmp_path / "model", fitted(name))
    names = names_in(mg.load(tmp_path / "model"))
    public = {*optim.__all__, *models.__all__, *models.kernels.__all__}
    assert {name for name in names if name[:1].isupper() or name[:1] == "_"} <= public


def test_every_schedule_comes_back(tmp_path):
    lr = optim.schedules.warmup(optim.schedules.cosine(0.1, 50), 5)
    models.save(tmp_path / "model", models.LinearRegression(solver=optim.SGD(lr)))
    assert models.load(tmp_path / "model").solver == optim.SGD(lr)


def test_a_missing_field_takes_its_default(tmp_path):
    tree = mg.load(DATA / "format2/linear.npz")
    saved = tree["estimator"]
    del saved["fields"]["epochs"], saved["fields"]["solver"]["fields"]["momentum"], saved["memory"]
    saved["attributes"]["result_"]["fields"] = {"status": "converged", "unknown": 1}
    mg.save(tmp_path / "model", tree)
    model = models.load(tmp_path / "model")
    assert (model.epochs, model.solver.momentum, model.result_.status, model.result_.history) == (
        None,
        0,
        "converged",
        {},
    )
    assert_array_equal(model.predict(FRAME), models.load(DATA / "format2/linear.npz").predict(FRAME))
    assert np.isfinite(model.partial_fit(FRAME, TARGET).coef_).all()


class Adam(optim.Adam):
    """A user's class under a built-in name."""


@pytest.mark.parametrize(
    "model, place",
    [
        (models.MLPRegressor(activation=mg.sin), "activation"),
        (models.LinearRegression(solver=optim.SGD(lambda k: 0.1)), "solver.lr"),
        (models.LinearRegression(solver=Adam()), "solver"),
        (models.KernelRegressor(lambda s, t: s @ t), "kernel"),
        (models.MLP([1, 1]), "minigrad.save"),
    ],
)
def test_code_is_refused(model, place, tmp_path):
    with pytest.raises((TypeError, ValueError), match=place):
        models.save(tmp_path / "model", model)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "change, message",
    [
        ({"format": "checkpoint"}, "holds no estimator"),
        ({"version": 3}, "newer format"),
        ({"estimator": {"type": "print", "fields": {}}}, "damaged"),
        ({"estimator": 3}, "damaged"),
    ],
)
def test_other_files_are_refused(change, message, tmp_path):
    models.save(tmp_path / "model", models.LinearRegression())
    mg.save(tmp_path / "model", mg.load(tmp_path / "model") | change)
    with pytest.raises(ValueError, match=message):
        models.load(tmp_path / "model")
