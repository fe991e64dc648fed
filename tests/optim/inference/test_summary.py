import functools
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit

import minigrad as mg
import optim
from optim import losses, summary

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 3))
LABELS = 1.0 * (rng.random(200) < expit(X[:, 0]))
Y = X @ [1.0, 0.0, -2.0] + 3 + rng.normal(size=200) * (1 + abs(X[:, 0]))
WEIGHTS = rng.exponential(size=200)
GAMMA = losses.Loss(lambda z, y: y * mg.exp(-z) + z, (0, np.inf), strictly_convex=True, likelihood="scaled")


def fitted(X, y, loss=losses.squared, outputs=(), method=None, steps=None, **options):
    problem = optim.LinearSum(loss, X, y, intercept=True, **options)
    start = np.zeros((X.shape[1], *outputs)), np.zeros(outputs)
    return optim.minimize(problem, start, method, steps=steps, jit=False)


def with_ones(X):
    return np.column_stack([X, np.ones(len(X))])


def bundled(name):
    data = getattr(sm.datasets, name).load_pandas()
    return data.exog, data.endog


def assert_same(table, reference, rtol=1e-6):
    assert_allclose(table.estimate, reference.params, rtol)
    assert_allclose(table.stderr, reference.bse, rtol)
    assert_allclose(table.pvalue, reference.pvalues, 100 * rtol, atol=1e-100)
    assert_allclose(table.high - table.low, np.ptp(reference.conf_int(), axis=1), rtol)
    assert_allclose(table.cov, reference.cov_params(), 10 * rtol)


@pytest.mark.parametrize("name", ["longley", "stackloss", "statecrime", "copper", "engel", "ccard"])
def test_least_squares_on_raw_columns_matches_statsmodels(name):
    X, y = bundled(name)
    result, reference = fitted(X, y, method=optim.ProximalNewton(unit_free=True)), sm.OLS(y.values, with_ones(X))
    assert_same(summary(result), reference.fit(cov_type="HC3", use_t=True))
    assert_same(summary(result, cov="model"), reference.fit())
    assert list(summary(result).names) == [*X.columns, "intercept"]


@pytest.mark.parametrize(
    "name, loss, family",
    [
        ("spector", losses.logistic, sm.families.Binomial()),
        ("cpunish", losses.poisson, sm.families.Poisson()),
        ("scotland", GAMMA, sm.families.Gamma(sm.families.links.Log())),
    ],
)
def test_the_inverse_information_matches_statsmodels(name, loss, family):
    X, y = bundled(name)
    reference = sm.GLM(y.values, with_ones(X), family).fit(tol=1e-13, use_t=loss is GAMMA)
    assert_same(summary(fitted(X, y, loss), cov="model"), reference, 1e-5)


def test_a_softmax_is_reported_in_contrasts_that_give_those_of_statsmodels():
    X, y = bundled("anes96")
    table = summary(fitted(X, y, losses.cross_entropy, (7,)), cov="model", labels=["a", "b", "c", "d", "e", "f", "g"])
    reference = sm.MNLogit(y.values, with_ones(X)).fit(disp=0)
    against_first = np.kron(np.eye(6), np.column_stack([-np.ones(6), np.eye(6)]))
    assert_allclose(against_first @ table.estimate, reference.params.ravel(), 1e-5)
    assert_allclose(np.diag(against_first @ table.cov @ against_first.T), reference.bse.ravel() ** 2, 1e-5)
    assert_allclose(table.estimate.reshape(6, 7).sum(axis=1), 0, atol=1e-12)
    assert list(table.names[[0, 1, -1]]) == ["logpopul[a]", "logpopul[b]", "intercept[g]"]


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("weights", ["frequency", "sampling"])
def test_hc3_follows_its_formula_with_weights_and_a_penalty(form, weights):
    w = 3 * WEIGHTS * (np.arange(200) % 9 > 0)
    table = summary(fitted(form(X), LABELS, losses.logistic, weights=w, penalty=optim.L2(0.1)), weights=weights)
    A = with_ones(X)
    p = expit(A @ table.estimate)
    inverse = np.linalg.inv(A.T * w * p * (1 - p) @ A + w.sum() * np.diag([0.1, 0.1, 0.1, 0]))
    importance = w if weights == "sampling" else 1
    leverages = importance * p * (1 - p) * np.sum(A @ inverse * A, axis=1)
    spread = A.T * (w * importance * (p - LABELS) ** 2 / (1 - leverages) ** 2) @ A
    assert_allclose(table.cov, inverse @ spread @ inverse, 1e-9)
    assert table.df == pytest.approx((np.count_nonzero(w) if weights == "sampling" else w.sum()) - 4)


@pytest.mark.parametrize("cov", ["robust", "model"])
def test_weights_are_repeated_rows_or_else_those_of_weighted_least_squares(cov):
    counts = np.arange(200) % 4
    repeated = summary(fitted(X.repeat(counts, axis=0), Y.repeat(counts)), cov)
    weighted = summary(fitted(X, Y, weights=counts), cov)
    assert_allclose([weighted.low, weighted.pvalue], [repeated.low, repeated.pvalue], 1e-7)
    reference = sm.WLS(Y, with_ones(X), WEIGHTS).fit(cov_type="HC3" if cov == "robust" else "nonrobust", use_t=True)
    assert_same(summary(fitted(X, Y, weights=1e-4 * WEIGHTS), cov, weights="sampling"), reference)


def test_any_finite_sum_has_the_sandwich_and_the_inverse_information():
    problem = optim.FiniteSum(lambda p, X, y: losses.logistic(X @ p["w"] + p["b"], y), X, LABELS)
    result = optim.minimize(problem, {"w": np.zeros(3), "b": 0.0})
    reference = sm.Logit(LABELS, with_ones(X))
    assert list(summary(result).names) == ["w[0]", "w[1]", "w[2]", "b"]
    assert_allclose(summary(result).cov, summary(fitted(X, LABELS, losses.logistic)).cov, 1e-5)
    assert_same(summary(result, "model"), reference.fit(disp=0), 1e-5)


def test_several_outputs_are_each_as_if_fitted_alone():
    both = fitted(X, np.column_stack([Y, 100 * LABELS]), outputs=(2,))
    reference = sm.OLS(100 * LABELS, with_ones(X))
    assert_allclose(summary(both, "model").pvalue[1::2], reference.fit().pvalues, 1e-6)
    assert_allclose(summary(both).stderr[1::2], reference.fit(cov_type="HC3").bse, 1e-6)


def test_least_squares_written_by_hand_is_recognized():
    by_hand = summary(fitted(X, Y, lambda z, y: 3 * (z - y) ** 2), "model")
    assert_same(by_hand, sm.OLS(Y, with_ones(X)).fit())


def test_the_origin_and_the_unit_of_a_column_leave_its_p_value_alone():
    moved = fitted(X * [1e-9, 1e3, 1e9] + [0, 1.7e9, 0], Y, method=optim.ProximalNewton(unit_free=True))
    assert_allclose(summary(moved).pvalue[:3], summary(fitted(X, Y)).pvalue[:3], 1e-5)


def test_rows_in_chunks_give_the_same_table():
    da = pytest.importorskip("dask.array")
    X_, y, w = (da.from_array(array, chunks=70) for array in (X, Y, WEIGHTS))
    assert_allclose(summary(fitted(X_, y, weights=w)).cov, summary(fitted(X, Y, weights=WEIGHTS)).cov, 1e-7)


def coverage(simulate, runs):
    tables = [simulate(np.random.default_rng([1, run])) for run in range(runs)]
    return np.mean([(table.low <= truth) & (truth <= table.high) for table, truth in tables])


def test_intervals_cover_at_fifteen_rows():
    def simulate(rng):
        X = rng.normal(size=(15, 3))
        return summary(fitted(X, X @ [1, 0, -2] + 3 + rng.normal(size=15))), [1, 0, -2, 3]

    assert coverage(simulate, 200) >= 0.93


TIMES = np.linspace(0, 4, 15)
CURVES = {
    "decay": (lambda p, t: p[0] * np.exp(-p[1] * t), [2.5, 1.3]),
    "peak": (lambda p, t: p[0] * np.exp(-((t - p[1]) ** 2) / p[2]), [3.0, 2.0, 0.8]),
}


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("by_hand", [False, True])
def test_intervals_of_a_curve_cover_at_fifteen_points(curve, by_hand):
    f, truth = CURVES[curve]

    def simulate(rng):
        y = f(truth, TIMES) + 0.05 * rng.normal(size=15)
        if by_hand:
            return summary(optim.minimize(optim.FiniteSum(lambda p, t, y: (f(p, t) - y) ** 2, TIMES, y), truth)), truth
        return summary(optim.minimize(optim.LeastSquares(lambda p, t, y: f(p, t) - y, TIMES, y), truth)), truth

    assert coverage(simulate, 100) >= 0.93


def test_a_trajectory_has_the_errors_of_its_closed_form():
    y = 2 * 0.9 ** np.arange(30) + 0.05 * X[:30, 0]
    stepped = lambda p, y: mg.scan(lambda u, _: (p[1] * u, u), p[0], np.zeros(30))[1] - y
    closed = optim.LeastSquares(lambda p, k, y: p[0] * p[1] ** k - y, np.arange(30.0), y)
    results = [optim.minimize(problem, [1.5, 0.8], jit=False) for problem in (optim.LeastSquares(stepped, y), closed)]
    for cov in "robust", "model":
        assert_allclose(*(summary(result, cov).cov for result in results), 1e-6)


def test_a_plain_function_is_a_whole_likelihood():
    misfit = lambda p: np.sum((Y - p["mean"]) ** 2 / p["spread"] ** 2 / 2 + np.log(p["spread"]))
    result = optim.minimize(misfit, {"mean": 0.0, "spread": 2.0})
    assert_allclose(summary(result, "model").stderr, Y.std() / np.sqrt([200, 400]), 1e-6)
    with pytest.raises(ValueError, match='no rows.*cov="model"'):
        summary(result)
    with pytest.raises(ValueError, match="singular"):
        summary(optim.minimize(lambda p: (p.sum() - 1) ** 2, np.zeros(2)), "model")


def test_rows_that_depend_on_each_other_have_no_robust_errors():
    result = optim.minimize(optim.FiniteSum(lambda m, y: np.log(np.mean((m - y) ** 2)) / 2, Y), 0.0)
    assert_allclose(summary(result, "model").stderr, Y.std() / np.sqrt(200), 1e-6)
    with pytest.raises(ValueError, match="one row alone"):
        summary(result)


@pytest.mark.parametrize("make", [optim.LeastSquares, optim.FiniteSum])
def test_a_compiled_run_has_the_same_table(make):
    power = 1 if make is optim.LeastSquares else 2
    problem = make(lambda w, X, y: (X @ w - y) ** power, with_ones(X), Y)
    for jit in False, True:
        table = summary(optim.minimize(problem, np.zeros(4), jit=jit))
        assert_same(table, sm.OLS(Y, with_ones(X)).fit(cov_type="HC3", use_t=True))


def test_intervals_cover_with_unequal_noise():
    def simulate(rng):
        X = rng.normal(size=(2000, 4))
        return summary(fitted(X, X.sum(axis=1) + rng.normal(size=2000) * np.abs(X[:, 0]))), [1, 1, 1, 1, 0]

    assert 0.93 <= coverage(simulate, 150) <= 0.97


def test_intervals_cover_with_class_weights():
    def simulate(rng):
        X = rng.normal(size=(3000, 4))
        y = rng.random(3000) < expit(X @ [1, -0.5, 0, 0] - 3)
        result = fitted(X, y, losses.logistic, weights=np.where(y, 12.0, 1.0))
        return summary(result, weights="sampling"), [1, -0.5, 0, 0, -3 + np.log(12)]

    assert 0.93 <= coverage(simulate, 150) <= 0.97


FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
RARE = FRAME.assign(rare=(np.arange(200) < 30) & (LABELS == 1))
MM = np.float32(40 + 5 * X[:, 0])
REFUSALS = {
    "an L1 penalty": lambda: fitted(X, Y, penalty=optim.ElasticNet(0.01, 0.1)),
    "collinear columns: a, c, d. ": lambda: fitted(FRAME.assign(d=X[:, 0] - 1e3 * X[:, 2]), Y),
    "collinear columns: b, intercept": lambda: fitted(FRAME.assign(b=7), Y),
    "collinear columns: b. ": lambda: fitted(FRAME.assign(b=0), Y),
    "collinear columns: x0, x1. ": lambda: fitted(np.column_stack([MM, MM / np.float32(25.4)]), Y),
    "separable": lambda: fitted(X, X[:, 0] + X[:, 1] > 0, losses.logistic),
    "rare. .*separable": lambda: fitted(RARE, LABELS, losses.logistic),
    "rare. .*[Cc]lasses .* separable": lambda: fitted(RARE, LABELS, losses.logistic, method=optim.LBFGS()),
    "rare. .*counts are all 0": lambda: fitted(RARE, 3 * (1 - LABELS), losses.poisson),
    "classes are separable": lambda: fitted(X, X.argmax(axis=1), losses.cross_entropy, (3,)),
    "4 rows are too few for 4 parameters": lambda: fitted(X[:4], Y[:4]),
    "2 rows are too few": lambda: fitted(X[:2], Y[:2], penalty=optim.L2(1)),
    'too few.*weights="sampling"': lambda: fitted(X, Y, weights=np.full(200, 1 / 200)),
    "active at x2,": lambda: fitted(X, Y, penalty=optim.Box(-1, 5)),
    "constraint is active": lambda: fitted(X, Y, penalty=optim.Ball(1)),
    "not converged.*budget of 3": lambda: fitted(X, Y, method=optim.GD(0.1), steps=3),
    "not converged.*budget of 1": lambda: fitted(X, LABELS, losses.logistic, method=optim.GD(0.1), steps=1),
    "straight between kinks": lambda: fitted(X, Y, lambda z, y: abs(z - y), steps=20),
    "no minimum": lambda: optim.minimize(optim.FiniteSum(lambda m, y: y * y * mg.cos(m), Y), 0.0, steps=0),
    "singular": lambda: optim.minimize(optim.FiniteSum(lambda p, y: (p.sum() - y) ** 2, Y), np.ones(2)),
    "fixed rows": lambda: optim.minimize(optim.Noisy(lambda x: x * x, 1.0), 1.0, steps=5),
    "no longer has its data": lambda: pickle.loads(pickle.dumps(fitted(X, Y))),
}


@pytest.mark.filterwarnings("ignore::optim.ConvergenceWarning")
@pytest.mark.parametrize("cause", REFUSALS)
def test_a_table_that_would_be_wrong_is_refused_by_its_cause(cause):
    result = REFUSALS[cause]()
    for cov in ("robust", "model"):
        with pytest.raises(ValueError, match=cause):
            summary(result, cov)


@pytest.mark.parametrize("y", [Y, np.column_stack([Y, Y**2])])
def test_a_row_that_determines_a_parameter_has_no_robust_error(y):
    result = fitted(FRAME.assign(once=np.arange(200) == 5), y, outputs=y.shape[1:])
    with pytest.raises(ValueError, match="leverage of 1.* once|once.*leverage of 1"):
        summary(result)
    assert summary(result, "model").stderr.min() > 0.01


@pytest.mark.parametrize("loss", [functools.partial(losses.huber, delta=2), lambda z, y: losses.huber(z, y)])
def test_what_is_no_likelihood_has_only_robust_errors(loss):
    result = fitted(X, Y, loss)
    assert_allclose(summary(result).stderr, summary(fitted(X, Y)).stderr, rtol=0.35)
    for refused in (result, fitted(X, LABELS, losses.logistic, weights=WEIGHTS)):
        with pytest.raises(ValueError, match="needs a likelihood"):
            summary(refused, "model", weights="sampling")


def test_a_bound_that_is_not_met_changes_nothing():
    assert_allclose(summary(fitted(X, Y, penalty=optim.Box(-5, 5))).low, summary(fitted(X, Y)).low, 1e-6)


@pytest.mark.parametrize("cov", ["robust", "model"])
def test_a_parameter_that_equal_bounds_fix_is_as_if_written_into_the_model(cov):
    fixed, start = ([None, 0.5, None], [None, 0.5, None]), np.zeros(3)
    for make in optim.LeastSquares, optim.FiniteSum, optim.LinearSum:
        power = 1 if make is optim.LeastSquares else 2
        loss = losses.squared if make is optim.LinearSum else lambda w, X, y, power=power: (X @ w - y) ** power
        table = summary(optim.minimize(make(loss, X, Y), start, bounds=fixed), cov)
        others = summary(optim.minimize(make(loss, X[:, ::2], Y - 0.5 * X[:, 1]), start[::2]), cov)
        assert_allclose([table.low[::2], table.pvalue[::2]], [others.low, others.pvalue], 1e-5)
        assert table.low[1] == table.high[1] == 0.5 and np.isnan(table.pvalue[1]) and "fix x" in table.notes[0]


def test_notes_say_what_the_numbers_do_not():
    exact = summary(fitted(X, X @ [1.0, 0.0, -2.0]))
    assert "exact" in exact.notes[0] and np.isnan(exact.pvalue).all() and exact.stderr.max() < 1e-8
    assert "much of a, d:" in summary(fitted(FRAME.assign(d=X[:, 0]), Y, penalty=optim.L2(1e-3))).notes[1]
    assert "separable" in summary(fitted(X, X[:, 0] > 0, losses.logistic, penalty=optim.L2(1 / 200))).notes[1]
    assert "overdispersed" in summary(fitted(X, np.round(Y**2), losses.poisson), "model").notes[0]
    assert summary(fitted(X, LABELS, losses.logistic), "model").notes == ()


def test_names_stay_text():
    table = summary(fitted(X, Y), level=0.9, names=["<b>a</b>", "two\nlines", 3])
    assert "<b>" not in table._repr_html_() and "<th>&lt;b&gt;a&lt;/b&gt;</th>" in table._repr_html_()
    assert [line.split()[0] for line in str(table).splitlines()[1:]] == [
        "estimate",
        "<b>a</b>",
        "two",
        "3",
        "intercept",
    ]
    assert str(table).splitlines()[1].split()[-2:] == ["5%", "95%"]


@pytest.mark.parametrize("bad", [{"cov": "HC3"}, {"level": 95}, {"weights": "survey"}, {"names": ["a"]}])
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        summary(fitted(X, Y), **bad)
