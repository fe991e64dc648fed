"""The estimators' tables, against statsmodels on its own data, and what they refuse."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse

import models
from models import GLM, LinearRegression, LogisticRegression

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(60, 2)), columns=["dose", "age"])
Y = FRAME["dose"] + RNG.normal(size=60)


def bundled(name):
    data = getattr(sm.datasets, name).load_pandas()
    return data.exog, data.endog, sm.add_constant(data.exog, prepend=False)


def assert_agrees(table, theirs):
    assert list(table.names) == [*theirs.params.index[:-1], "intercept"]
    assert_allclose([table.estimate, table.stderr], [theirs.params, theirs.bse], rtol=1e-6)
    assert_allclose(table.pvalue, theirs.pvalues, rtol=1e-4, atol=1e-200)
    assert_allclose((np.array([table.low, table.high]) - theirs.conf_int().to_numpy().T) / table.stderr, 0, atol=1e-5)


@pytest.mark.parametrize("name", ["longley", "stackloss", "copper", "statecrime"])
def test_least_squares(name):
    X, y, A = bundled(name)
    model = LinearRegression().fit(X, y)
    assert_agrees(model.summary("model"), sm.OLS(y, A).fit())
    assert_agrees(model.summary(), sm.OLS(y, A).fit(cov_type="HC3", use_t=True))
    weights = np.arange(1, len(y) + 1)
    table = model.fit(X, y, weights).summary(weights="sampling")
    assert_agrees(table, sm.WLS(y, A, weights).fit(cov_type="HC3", use_t=True))


@pytest.mark.parametrize("name", ["spector", "fair"])
def test_logistic_regression(name):
    X, y, A = bundled(name)
    for model in LogisticRegression(l2=0), GLM("binomial"):
        assert_agrees(model.fit(X, y > 0).summary("model"), sm.Logit(y > 0, A).fit(disp=0))


def test_counts_with_an_exposure():
    X, y, A = bundled("cpunish")
    offset = np.log(X["INCOME"])
    assert_agrees(GLM().fit(X, y, offset=offset).summary("model"), sm.Poisson(y, A, offset).fit(disp=0, maxiter=200))


@pytest.mark.parametrize("offset", [None, np.linspace(0, 1, 32)])
def test_gamma_has_pearsons_dispersion(offset):
    X, y, A = bundled("scotland")
    theirs = sm.GLM(y, A, sm.families.Gamma(sm.families.links.Log()), offset).fit(tol=1e-13, use_t=True)
    assert_agrees(GLM("gamma").fit(X, y, offset=offset).summary("model"), theirs)


def test_shares_of_trials():
    X, y, A = bundled("star98")
    trials = y.sum(axis=1)
    model = GLM("binomial").fit(X, y.iloc[:, 0] / trials, trials)
    assert_agrees(model.summary("model"), sm.GLM(y, A, sm.families.Binomial()).fit(tol=1e-13))
    assert_allclose(model.summary().cov, model.summary(weights="sampling").cov)


def test_many_classes_are_named_and_their_contrasts_agree():
    X, y, A = bundled("anes96")
    theirs = sm.MNLogit(y, A).fit(disp=0)
    table = LogisticRegression(l2=0).fit(X, ["abcdefg"[int(k)] for k in y]).summary("model")
    assert list(table.names[[0, 1, -1]]) == [f"{X.columns[0]}[a]", f"{X.columns[0]}[b]", "intercept[g]"]
    contrasts = np.kron(np.eye(A.shape[1]), np.column_stack([-np.ones(6), np.eye(6)]))
    assert_allclose(contrasts @ table.estimate, np.ravel(theirs.params), rtol=1e-6)
    assert_allclose(np.diag(contrasts @ table.cov @ contrasts.T), np.ravel(theirs.bse) ** 2, rtol=1e-6)


def test_class_weights_are_sampling_weights():
    weighted = LogisticRegression(l2=0, class_weight={True: 5}).fit(FRAME, Y > 1)
    by_row = LogisticRegression(l2=0).fit(sparse.csr_array(FRAME), Y > 1, 1 + 4 * (Y > 1))
    assert_allclose(weighted.summary().cov, by_row.summary(weights="sampling").cov, rtol=1e-7)
    with pytest.raises(ValueError, match="class weights"):
        weighted.summary("model")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "model, X, y, message",
    [
        (LogisticRegression(l2=0), FRAME, FRAME["dose"] > 0, "separable"),
        (GLM("binomial"), FRAME.assign(rare=Y > 2), Y > 0, "rare.*separable"),
        (GLM(), FRAME.assign(rare=Y < -1), np.ceil(Y.clip(0)), "rare.*counts are all 0"),
        (LinearRegression(), FRAME.assign(months=12 * FRAME["age"]), Y, "collinear columns: age, months"),
        (
            LinearRegression(),
            FRAME.assign(inches=(FRAME["age"] / 2.54).astype("float32")),
            Y,
            "collinear columns: age, inches",
        ),
        (
            LinearRegression(),
            sparse.csr_array(FRAME.assign(x=FRAME["age"] / 3), dtype="float32"),
            Y,
            "collinear columns: x1, x2",
        ),
        (GLM("gamma"), FRAME.assign(one=1), np.exp(Y), "collinear columns: one, intercept"),
        (LinearRegression(), FRAME[:2], Y[:2], "2 rows are too few for 3 parameters"),
        (LinearRegression(l1=0.01), FRAME, Y, "L1 penalty"),
        (LinearRegression(l1="cv"), FRAME, Y, "L1 penalty"),
    ],
)
def test_no_table_where_none_would_be_right(model, X, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y).summary()


def test_huber_has_only_robust_errors():
    model = GLM("huber", delta=100).fit(FRAME, Y)
    assert_allclose(model.summary().cov, LinearRegression().fit(FRAME, Y).summary().cov, rtol=1e-7)
    with pytest.raises(ValueError, match="Huber"):
        model.summary("model")


def test_a_loaded_estimator_has_no_rows_to_read(tmp_path):
    models.save(tmp_path / "model", LinearRegression().fit(FRAME, Y))
    with pytest.raises(ValueError, match="no longer has its data"):
        models.load(tmp_path / "model").summary()


def test_names_tell_the_columns_apart():
    for labels, names in ([1, 0], ["x1", "x0", "intercept"]), (["intercept", "a"], ["intercept", "a", "(intercept)"]):
        assert list(LinearRegression().fit(FRAME.set_axis(labels, axis=1), Y).summary().names) == names


@pytest.mark.parametrize("slope", [0, 2])
def test_an_exact_fit_is_called_so_and_covers_the_truth(slope):
    table = LinearRegression().fit(FRAME, slope * FRAME["age"]).summary()
    assert "exact" in table.notes[0] and np.all((table.low <= [0, slope, 0]) & (table.high >= [0, slope, 0]))
