"""The tables of equivalents in the pages on fitting and on models, row by row against the other library."""

import numpy as np
import pytest
import sklearn
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn import linear_model
from statsmodels.base.model import GenericLikelihoodModel

import optim
from models import GLM, LinearRegression, LogisticRegression

N = 200
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 4))
A, Z = sm.add_constant(X, prepend=False), X @ [0.8, -0.5, 0, 0] + 0.3
WEIGHTS, EXPOSURE, TRIALS = rng.integers(1, 4, N), rng.uniform(1, 3, N), rng.integers(1, 20, N)
Y, LABELS = Z + rng.standard_t(2, N), (Z + rng.logistic(size=N) > 0).astype(int)
COUNTS, AMOUNTS, SUCCESSES = rng.poisson(EXPOSURE * np.exp(Z)), rng.gamma(3, np.exp(Z)), rng.binomial(TRIALS, expit(Z))
GAMMA, OFFSET = sm.families.Gamma(sm.families.links.Log()), np.log(EXPOSURE)
ALPHA = np.array([1, 1, 1, 1, 0])

TABLES = {
    "OLS": (lambda: sm.OLS(Y, A).fit(), lambda: LinearRegression().fit(X, Y).summary(cov="model")),
    "HC3": (lambda: sm.OLS(Y, A).fit(cov_type="HC3", use_t=True), lambda: LinearRegression().fit(X, Y).summary()),
    "WLS": (
        lambda: sm.WLS(Y, A, EXPOSURE).fit(),
        lambda: LinearRegression().fit(X, Y, EXPOSURE).summary(cov="model", weights="sampling"),
    ),
    "Logit": (
        lambda: sm.Logit(LABELS, A).fit(disp=0),
        lambda: LogisticRegression(l2=0).fit(X, LABELS).summary("model"),
    ),
    "Poisson": (
        lambda: sm.Poisson(COUNTS, A, exposure=EXPOSURE).fit(disp=0),
        lambda: GLM("poisson").fit(X, COUNTS, offset=OFFSET).summary("model"),
    ),
    "GLM": (
        lambda: sm.GLM(COUNTS, A, sm.families.Poisson(), offset=OFFSET, freq_weights=WEIGHTS).fit(tol=1e-13),
        lambda: GLM("poisson").fit(X, COUNTS, WEIGHTS, offset=OFFSET).summary("model"),
    ),
    "gamma": (
        lambda: sm.GLM(AMOUNTS, A, GAMMA, offset=OFFSET, freq_weights=WEIGHTS).fit(tol=1e-13, use_t=True),
        lambda: GLM("gamma").fit(X, AMOUNTS, WEIGHTS, offset=OFFSET).summary("model"),
    ),
    "successes and failures": (
        lambda: sm.GLM(np.column_stack([SUCCESSES, TRIALS - SUCCESSES]), A, sm.families.Binomial()).fit(tol=1e-13),
        lambda: GLM("binomial").fit(X, SUCCESSES / TRIALS, TRIALS).summary("model"),
    ),
}


@pytest.mark.parametrize("row", TABLES)
def test_tables_are_those_of_statsmodels(row):
    theirs, ours = (fit() for fit in TABLES[row])
    assert_allclose([ours.estimate, ours.stderr], [theirs.params, theirs.bse], atol=1e-7)
    assert_allclose(ours.pvalue, theirs.pvalues, rtol=1e-4)
    assert_allclose([ours.low, ours.high], theirs.conf_int().T, atol=1e-7)
    assert_allclose(ours.cov, theirs.cov_params(), atol=1e-8)


def test_many_classes_are_statsmodels_once_the_first_is_subtracted():
    classes = LABELS + (Y > 1)
    ours = LogisticRegression(l2=0).fit(X, classes).summary("model").estimate.reshape(5, 3)
    assert_allclose(ours[:, 1:] - ours[:, :1], sm.MNLogit(classes, A).fit(disp=0).params, atol=1e-7)


def test_a_whole_likelihood_is_statsmodels():
    def misfit(p):  # of Student's t with 3 degrees of freedom
        return np.sum(2 * np.log1p(((Y - A @ p[:5]) / np.exp(p[5])) ** 2 / 3) + p[5])

    class Student(GenericLikelihoodModel):
        def loglike(self, p):
            return -misfit(p)

    theirs = Student(Y, A, extra_params_names=["scale"]).fit(np.zeros(6), "bfgs", gtol=1e-7, disp=0)
    ours = optim.summary(optim.minimize(misfit, np.zeros(6)), cov="model")
    assert_allclose([ours.estimate, ours.stderr, ours.low], [theirs.params, theirs.bse, theirs.conf_int()[:, 0]], 1e-3)


def parameters(model):
    return np.append(model.coef_, model.intercept_)


def by_sklearn(C, r):
    penalty = (
        {} if sklearn.utils.fixes.parse_version(sklearn.__version__).release >= (1, 8) else {"penalty": "elasticnet"}
    )
    model = linear_model.LogisticRegression(C=C, l1_ratio=r, solver="saga", tol=1e-10, max_iter=10**4, **penalty)
    return parameters(model.fit(X, LABELS))


CLOSELY = {"cnvrg_tol": 1e-12, "maxiter": 500}
QUIETLY = {"disp": 0, "acc": 1e-14, "maxiter": 500, "qc_verbose": False}
COEFFICIENTS = {
    "RLM": (lambda: sm.RLM(Y, A, sm.robust.norms.HuberT()).fit(tol=1e-12, conv="coefs").params, GLM("huber"), Y),
    "regularized OLS": (
        lambda: sm.OLS(Y, A).fit_regularized(alpha=0.2 * ALPHA, L1_wt=0.75, **CLOSELY).params,
        LinearRegression(l1=0.15, l2=0.05),
        Y,
    ),
    "regularized GLM": (
        lambda: (
            sm.GLM(COUNTS, A, sm.families.Poisson()).fit_regularized(alpha=0.4 * ALPHA, L1_wt=0.75, **CLOSELY).params
        ),
        GLM(l1=0.3, l2=0.1),
        COUNTS,
    ),
    "regularized Logit": (
        lambda: sm.Logit(LABELS, A).fit_regularized(alpha=8 * ALPHA, **QUIETLY).params,
        LogisticRegression(l1=8 / N),
        LABELS,
    ),
    "regularized Poisson": (
        lambda: sm.Poisson(COUNTS, A).fit_regularized(alpha=60 * ALPHA, **QUIETLY).params,
        GLM(l1=60 / N),
        COUNTS,
    ),
    "Ridge": (lambda: parameters(linear_model.Ridge(30).fit(X, Y)), LinearRegression(l2=30 / N), Y),
    "Lasso": (lambda: parameters(linear_model.Lasso(0.2, tol=1e-12).fit(X, Y)), LinearRegression(l1=0.2), Y),
    "ElasticNet": (
        lambda: parameters(linear_model.ElasticNet(0.2, l1_ratio=0.75, tol=1e-12).fit(X, Y)),
        LinearRegression(l1=0.15, l2=0.05),
        Y,
    ),
    "LogisticRegression": (lambda: by_sklearn(0.1, 0.75), LogisticRegression(l1=7.5 / N, l2=2.5 / N), LABELS),
}


@pytest.mark.parametrize("row", COEFFICIENTS)
def test_coefficients_are_those_of_the_peer(row):
    theirs, model, y = COEFFICIENTS[row]
    assert_allclose(parameters(model.fit(X, y)), theirs(), atol=1e-5)
