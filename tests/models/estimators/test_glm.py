"""Generalized linear models, against statsmodels, scikit-learn and the conditions for an optimum."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

import minigrad as mg
import models
import optim
from models import GLM

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
THEIRS = {
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
    "binomial": sm.families.Binomial(),
}
RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 4)) * (RNG.random((300, 4)) < 0.6)
OFFSET, WEIGHTS = RNG.normal(size=300) / 2, RNG.integers(4, size=300)
Z = X @ [0.5, -0.3, 0, 0.1] + OFFSET
TARGETS = {
    "poisson": RNG.poisson(np.exp(Z)),
    "gamma": RNG.gamma(3, np.exp(Z) / 3),
    "binomial": RNG.random(300) < expit(Z),
    "huber": Z + RNG.standard_cauchy(300),
}
SLOPES = {
    "poisson": lambda z, y: np.exp(z) - y,
    "gamma": lambda z, y: 1 - y * np.exp(-z),
    "binomial": lambda z, y: expit(z) - y,
    "huber": lambda z, y: np.clip(z - y, -1, 1),
}


def parameters(model):
    return np.append(model.coef_, model.intercept_)


@parametrize_with_checks([GLM(), GLM("huber", l2=0.01)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name, family", [("cpunish", "poisson"), ("scotland", "gamma"), ("spector", "binomial")])
def test_raw_tables_match_statsmodels(name, family):
    data = getattr(sm.datasets, name).load_pandas()
    theirs = sm.GLM(data.endog, sm.add_constant(data.exog, prepend=False), THEIRS[family]).fit(tol=1e-13)
    model = GLM(family).fit(data.exog, data.endog)
    assert_allclose(parameters(model), theirs.params, rtol=1e-7)
    assert_allclose(model.predict(data.exog), theirs.mu, rtol=1e-7)
    assert model.score(data.exog, data.endog) == pytest.approx(1 - theirs.deviance / theirs.null_deviance)


@pytest.mark.parametrize("family", THEIRS)
def test_offsets_and_weights_match_statsmodels(family):
    y, A = TARGETS[family], sm.add_constant(X, prepend=False)
    theirs = sm.GLM(1.0 * y, A, THEIRS[family], offset=OFFSET, freq_weights=WEIGHTS).fit(tol=1e-13)
    model = GLM(family).fit(X.tolist(), pd.Series(y), WEIGHTS, pd.Series(OFFSET))
    assert_allclose(parameters(model), theirs.params, atol=1e-7)
    assert_allclose(model.predict(X, offset=OFFSET), theirs.mu, rtol=1e-6)


@pytest.mark.parametrize("form", [np.asarray, sparse.csc_matrix])
@pytest.mark.parametrize("family", TARGETS)
def test_penalized_fits_are_optimal(family, form):
    l1 = 0.08 if family == "poisson" else 0.03
    model = GLM(family, l1=l1, l2=0.01, delta=1).fit(form(X), TARGETS[family], WEIGHTS, OFFSET)
    w = model.coef_
    slopes = SLOPES[family](X @ w + model.intercept_ + OFFSET, TARGETS[family]) * WEIGHTS / WEIGHTS.sum()
    grad = X.T @ slopes + 0.01 * w
    assert 0 in w and w.any()
    assert_allclose(np.where(w == 0, grad - np.clip(grad, -l1, l1), grad + l1 * np.sign(w)), 0, atol=1e-9)
    assert slopes.sum() == pytest.approx(0, abs=1e-9)


def test_l2_is_scikit_learns_alpha():
    theirs = linear_model.PoissonRegressor(alpha=0.1, solver="newton-cholesky", tol=1e-12).fit(X, TARGETS["poisson"])
    model = GLM(l2=0.1).fit(X, TARGETS["poisson"])
    assert_allclose(parameters(model), parameters(theirs), rtol=1e-7)
    assert model.score(X, TARGETS["poisson"], WEIGHTS) == pytest.approx(theirs.score(X, TARGETS["poisson"], WEIGHTS))


@pytest.mark.parametrize("unit", [1e-12, 1e12])
@pytest.mark.parametrize("family", ["poisson", "gamma"])
def test_the_unit_of_y_moves_only_the_intercept(family, unit):
    plain, scaled = (GLM(family).fit(X, factor * TARGETS[family]) for factor in (1, unit))
    assert_allclose(parameters(scaled), parameters(plain) + [0, 0, 0, 0, np.log(unit)], atol=1e-8)


def test_huber_goes_from_least_squares_to_the_median():
    y = 1e5 * TARGETS["huber"]
    assert_allclose(parameters(GLM("huber", delta=1e12).fit(X, y)), parameters(models.LinearRegression().fit(X, y)))
    assert_allclose(
        parameters(GLM("huber", delta=1).fit(X, y)),
        parameters(linear_model.QuantileRegressor(alpha=0).fit(X, y)),
        atol=10,
    )


def test_a_users_loss_needs_no_derivative_and_no_link():
    y = 1 + TARGETS["gamma"]
    tweedie = lambda z, y: 2 * y * np.exp(-z / 2) + 2 * np.exp(z / 2)
    theirs = linear_model.TweedieRegressor(power=1.5, alpha=0, solver="newton-cholesky", tol=1e-12).fit(X, y)
    assert_allclose(parameters(GLM(tweedie).fit(X, y)), parameters(theirs), atol=1e-8)
    assert_allclose(GLM(tweedie).fit(X, y, offset=3).predict(X, offset=3), np.log(theirs.predict(X)), atol=1e-8)
    on_the_mean = GLM(lambda z, y: z - y * mg.log(z)).fit(X, y)  # it is undefined at z = 0
    assert_allclose(X.T @ (1 - y / on_the_mean.predict(X)) / len(y), 0, atol=1e-8)


def test_a_users_loss_may_have_a_kink():
    y, pinball = TARGETS["huber"], lambda z, y: mg.maximum(0.8 * (y - z), 0.2 * (z - y))
    theirs = linear_model.QuantileRegressor(quantile=0.8, alpha=0).fit(X[:, :2], y)
    assert_allclose(parameters(GLM(pinball).fit(X[:, :2], y)), parameters(theirs), atol=1e-6)


def test_other_solvers_and_dask_take_offsets():
    y = TARGETS["poisson"]
    exact = GLM().fit(X, y, offset=OFFSET)
    assert_allclose(parameters(GLM(solver=optim.LBFGS()).fit(X, y, offset=OFFSET)), parameters(exact), atol=1e-7)
    lazy = da.from_array(X, chunks=(150, 4))
    model = GLM().fit(lazy, y, offset=OFFSET)
    assert_allclose(model.predict(lazy, OFFSET).compute(), exact.predict(X, OFFSET))


def test_it_is_saved_and_loaded(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = GLM("huber", delta=2.0, l1=0.01).fit(frame, TARGETS["huber"], offset=OFFSET)
    models.save(tmp_path / "model", model)
    for loaded in models.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert loaded.get_params() == model.get_params() and vars(loaded).keys() == vars(model).keys()
        assert_array_equal(loaded.predict(frame, OFFSET), model.predict(frame, OFFSET))
    with pytest.raises(TypeError, match="cannot save family"):
        models.save(tmp_path / "own", GLM(lambda z, y: z * y))


@pytest.mark.parametrize(
    "family, y, offset, message",
    [
        ("poisson", [1, -2, 3], None, "not negative, but y is -2 in row 1"),
        ("poisson", [0, 0, 0], None, "y is 0 in every row"),
        ("gamma", [1, 2, 0], None, "positive amounts.*y is 0 in row 2"),
        ("binomial", [0, 1, 5], None, "between 0 and 1.*trials.*y is 5 in row 2"),
        ("binomial", [-1, 1, 1], None, "between 0 and 1"),
        ("binomial", [1, 1, 1], None, "y is 1 in every row"),
        ("binomial", ["no", "yes", "no"], None, "y holds text"),
        ("poisson", [1, None, 3], None, "missing"),
        ("poisson", [1, 2, 3], [0, 1], "offset must have one number for each of the 3 rows"),
        ("poisson", [1, 2, 3], [0, 1, -np.inf], "offset contains infinity"),
        ("poisson", [1, 2, 3], [365, 900, 20], r"np.log\(exposure\)"),
        ("normal", [1, 2, 3], None, "family must be one of"),
    ],
)
def test_bad_input_is_named(family, y, offset, message):
    model = GLM(family)
    with pytest.raises(ValueError, match=message):
        model.fit([[0], [1], [2]], y, offset=offset)
    with pytest.raises(NotFittedError):
        model.predict([[0]])


def test_separable_classes_warn():
    with pytest.warns(ConvergenceWarning, match="separable"):
        GLM("binomial").fit(X, X[:, 0] > 0.1, offset=OFFSET)


def test_a_row_of_weight_zero_may_lie_anywhere():
    model = GLM().fit([[0], [1], [2], [1e6]], [1, 2, 4, 0], [1, 1, 1, 0])
    assert_allclose(parameters(model), [np.log(2), 0], atol=1e-9)
