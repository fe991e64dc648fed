"""Penalties chosen by cross-validation, against fitting each penalty on each fold by itself."""

import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LassoCV
from sklearn.model_selection import KFold, StratifiedKFold

import models
import optim
from models import GLM, LinearRegression, LogisticRegression

pytestmark = pytest.mark.filterwarnings("error")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(90, 6)) * (RNG.random((90, 6)) < 0.7) + [0, 0, 0, 0, 0, 1e4]
Z, OFFSET = X[:, :3] @ [1.0, -1.0, 0.5], RNG.normal(size=90) / 3
Y, COUNTS = 100 + Z + RNG.normal(size=90), RNG.poisson(np.exp(Z + OFFSET))
CLASSES = np.digitize(Z + RNG.logistic(size=90), [-0.7, 0.7])


def squared(model, X, y, offset):
    return np.sum((model.predict(X) - y).reshape(len(y), -1) ** 2, axis=1).mean() / 2


def log_loss(model, X, y, offset):
    return -model.predict_log_proba(X)[np.arange(len(y)), y].mean()


def poisson(model, X, y, offset):
    return np.mean((mean := model.predict(X, offset)) - y * np.log(mean))


CASES = {
    "least squares": (LinearRegression(), Y, squared),
    "two targets": (LinearRegression(), np.column_stack([Y, Z**2]), squared),
    "two classes": (LogisticRegression(l2=0), np.minimum(CLASSES, 1), log_loss),
    "three classes": (LogisticRegression(l2=0), CLASSES, log_loss),
    "counts": (GLM(), COUNTS, poisson),
}


@pytest.mark.parametrize("name", ["l1", "l2"])
@pytest.mark.parametrize("case", CASES)
def test_the_path_is_what_single_fits_give(case, name):
    plain, y, loss = CASES[case]
    fit = lambda rows, **params: (
        clone(plain)
        .set_params(**params)
        .fit(X[rows], y[rows], **({"offset": OFFSET[rows]} if case == "counts" else {}))
    )
    model, folds = fit(..., cv=3, **{name: "cv"}), (StratifiedKFold if loss is log_loss else KFold)(3)
    path, chosen = model.path_, getattr(model, name + "_")
    assert path.penalties.shape == path.losses.shape == (100,) and path.coefs.shape == (100, *model.coef_.shape)
    assert path.losses.argmin() > 0 and chosen == path.penalties[path.losses.argmin()]
    assert_allclose(model.coef_, fit(..., **{name: chosen}).coef_, atol=1e-8)
    for i in 20, 99:
        params = {name: path.penalties[i]}
        held_out = [loss(fit(train, **params), X[test], y[test], OFFSET[test]) for train, test in folds.split(X, y)]
        assert path.losses[i] == pytest.approx(np.mean(held_out), rel=1e-4)
        assert_allclose(path.coefs[i], fit(..., **params).coef_, atol=1e-4)
    if name == "l1":
        assert not path.coefs[0].any() and path.coefs[1].any()


@pytest.mark.parametrize("intercept", [True, False])
def test_the_lasso_chooses_as_scikit_learn_does(intercept):
    X, y = load_diabetes(return_X_y=True)
    theirs = LassoCV(fit_intercept=intercept, tol=1e-12, max_iter=10**5).fit(X, y)
    model = LinearRegression(l1="cv", fit_intercept=intercept).fit(X, y)
    assert_allclose(model.path_.penalties, theirs.alphas_)
    assert_allclose(2 * model.path_.losses, theirs.mse_path_.mean(axis=1), rtol=1e-5)
    assert (model.l1_, model.l2_) == (pytest.approx(theirs.alpha_), 0)


@pytest.mark.parametrize("name", ["l1", "l2"])
def test_a_huge_column_does_not_silence_the_others(name):
    raw = X * [1, 1, 1, 1e6, 1, 1]
    assert_allclose(LinearRegression(**{name: "cv"}).fit(raw, Y).coef_[:3], [1, -1, 0.5], atol=0.35)


@pytest.mark.parametrize("name", ["l1", "l2"])
def test_weights_sparsity_and_solver_change_nothing_else(name):
    counts, fold = 1 + np.arange(90) % 3, np.arange(90) // 30
    splits = lambda fold: [(fold != k, fold == k) for k in range(3)]
    wide = np.hstack([X, np.random.default_rng(1).normal(size=(90, 100))]) * 1000
    model = LinearRegression(cv=splits(fold.repeat(counts)), tol=1e-9, **{name: "cv"})
    repeated = clone(model).fit(wide.repeat(counts, axis=0), Y.repeat(counts))
    model.set_params(cv=splits(fold), solver=optim.CoordinateDescent()).fit(sparse.csr_array(wide), Y, counts)
    assert_allclose(model.path_.penalties, repeated.path_.penalties)
    assert_allclose(model.path_.losses, repeated.path_.losses, rtol=1e-6)
    assert_allclose(model.coef_, repeated.coef_, atol=1e-9)


def test_a_path_is_saved_and_plotted_and_learning_goes_on(tmp_path):
    frame = pd.DataFrame(X[:, :3], columns=["_id", "$ to $", "age"])
    model = LinearRegression(l1="cv", cv=KFold(3, shuffle=True, random_state=1)).fit(frame, Y)
    models.save(tmp_path / "model", model)
    loaded = models.load(tmp_path / "model")
    assert vars(loaded).keys() == vars(model).keys() and repr(loaded.path_) == repr(model.path_)
    assert repr(loaded) == repr(model)
    assert_array_equal(loaded.partial_fit(frame, Y).coef_, model.partial_fit(frame, Y).coef_)
    above, below = loaded.path_.plot()
    above.figure.savefig(tmp_path / "path.png")
    assert {text.get_text() for text in above.get_legend().get_texts()} == {"_id", r"\$ to \$", "age"}
    assert_array_equal(below.lines[0].get_ydata(), model.path_.losses)
    plt.close(above.figure)
    assert not hasattr(model.set_params(l1=0.1).fit(frame, Y), "path_")


@pytest.mark.parametrize(
    "params, message",
    [
        ({"l1": "cv", "l2": "cv"}, "only one of l1 and l2"),
        ({"l1": "auto"}, 'l1 must be a non-negative number or "cv"'),
        ({"l1": "cv", "cv": 1}, "n_splits=2 or more"),
        ({"l2": "cv", "cv": 100}, "greater than the number of samples"),
        ({"l2": "cv", "cv": []}, "no fold"),
    ],
)
def test_bad_arguments_are_named(params, message):
    with pytest.raises(ValueError, match=message):
        LinearRegression(**params).fit(X, Y)


def test_the_first_piece_chooses_the_penalty():
    model = LinearRegression(l1="cv").partial_fit(X[:60, :5], Y[:60]).partial_fit(X[60:, :5], Y[60:])
    assert model.l1_ == LinearRegression(l1="cv").fit(X[:60, :5], Y[:60]).l1_


@pytest.mark.parametrize("name", ["l1", "l2"])
def test_constant_columns_leave_the_mean(name):
    assert_allclose(LinearRegression(**{name: "cv"}).fit(np.ones((90, 2)), Y).predict([[1, 1]]), Y.mean())


def test_a_fold_that_lacks_a_class_trains_on_one_of_its_rows():
    first, rest = np.arange(30), np.arange(30, 90)
    y = np.where(np.isin(np.arange(90), [40, 50]), 2, np.minimum(CLASSES, 1))
    mended = np.append(first, 40), np.setdiff1d(rest, [40, 50])
    fits = [LogisticRegression(l2="cv", cv=[fold]).fit(X, y) for fold in ((first, rest), mended)]
    assert_allclose(fits[0].path_.losses, fits[1].path_.losses)


def test_it_needs_all_rows_at_hand():
    with pytest.raises(TypeError, match="holds X in memory"):
        LinearRegression(l1="cv").fit(da.from_array(X), Y)
