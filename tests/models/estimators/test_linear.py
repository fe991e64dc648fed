"""The linear estimators, against exact solvers and the conditions for an optimum."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from scipy.stats import t
from sklearn import datasets, linear_model
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import scale

import optim
from models import LinearRegression, LogisticRegression

pytestmark = pytest.mark.filterwarnings("error")
FORMS = pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix], ids=["dense", "sparse"])
PENALTIES = pytest.mark.parametrize("l1, l2", [(0, 1e-3), (1e-2, 0), (1e-3, 1e-3)])


def table(n=200, d=5, seed=0):
    """Columns, a real target and a binary one."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    z = X[:, :3] @ [1.0, -2.0, 0.5]
    return X, z + rng.normal(size=n), (rng.random(n) < expit(z)).astype(int)


def awkward(X, gap):
    """The same information in columns that are nearly collinear, of all scales, and far from 0."""
    X = X.copy()
    X[:, 1] = X[:, 0] + gap * X[:, 1]
    return (X + np.resize([0, 3, 1e4], X.shape[1])) * np.logspace(-4, 5, X.shape[1])


def violation(model, X, y, l1, l2):
    """The largest entry of the least subgradient, in units of each column's spread. It is 0 at an optimum only."""
    w = np.atleast_2d(model.coef_).T
    if hasattr(model, "classes_"):
        residual = (model.predict_proba(X) - (y[:, None] == model.classes_))[:, -w.shape[1] :]
    else:
        residual = (model.predict(X) - y).reshape(len(y), -1)
    X = X.toarray() if sparse.issparse(X) else X
    grad = (X - X.mean(0)).T @ residual / len(y) + l2 * w
    least = np.where(w == 0, np.maximum(np.abs(grad) - l1, 0), grad + l1 * np.sign(w))
    return max(np.abs(least.T / np.where(X.std(0) > 0, X.std(0), 1)).max(), np.abs(residual.mean(0)).max())


@pytest.mark.parametrize("prepare", [np.asarray, scale], ids=["raw", "scaled"])
@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits"])
def test_logistic_matches_an_exact_solver(name, prepare):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    X, y = prepare(X[:600]), y[:600]
    exact = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-13).fit(X, y)
    model = LogisticRegression().fit(X, y)
    assert_allclose(model.coef_, exact.coef_, rtol=1e-6, atol=1e-7)
    assert_allclose(model.intercept_, exact.intercept_, rtol=1e-6, atol=1e-6)
    assert_allclose(model.predict_proba(X), exact.predict_proba(X), atol=1e-7)


@FORMS
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("l1, l2", [(0, 0), (0, 0.01), (0.5, 0), (0.25, 0.25)])
def test_regression_matches_an_exact_solver(form, scaled, l1, l2):
    X, y = datasets.load_diabetes(return_X_y=True, scaled=scaled)
    if l1:
        exact = linear_model.ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), tol=1e-15, max_iter=10**6).fit(X, y)
    else:
        exact = linear_model.Ridge(l2 * len(y), solver="svd").fit(X, y)
    model = LinearRegression(l2, l1).fit(form(X), y)
    assert_allclose(model.coef_, exact.coef_, rtol=1e-6)  # so zeros are exact
    assert_allclose(model.intercept_, exact.intercept_, rtol=1e-6)
    w = model.coef_
    objective = np.mean((model.predict(X) - y) ** 2) / 2 + l2 / 2 * w @ w + l1 * np.abs(w).sum()
    assert model.result_.value == pytest.approx(objective)


@FORMS
@pytest.mark.parametrize("gap", [1e-2, 1e-5, 1e-7])
def test_least_squares_on_awkward_columns(form, gap):
    X, y, _ = table()
    X = awkward(X, gap)
    exact = np.linalg.lstsq((X - X.mean(0)) / X.std(0), y - y.mean())[0] / X.std(0)
    assert_allclose(LinearRegression().fit(form(X), y).coef_, exact, rtol=1e-6)


@FORMS
@PENALTIES
@pytest.mark.parametrize("gap", [1e-3, 1e-7, 0])
def test_penalized_fits_are_optimal_on_awkward_columns(form, l1, l2, gap):
    X, y, labels = table()
    X = form(awkward(X, gap))
    classes = labels + (y > 1)
    for kind, target in (LinearRegression, y), (LogisticRegression, labels), (LogisticRegression, classes):
        assert violation(kind(l2, l1).fit(X, target), X, target, l1, l2) < 1e-8


@FORMS
@PENALTIES
def test_more_columns_than_rows(form, l1, l2):
    X, y, labels = table(n=40, d=400)
    for kind, target in (LinearRegression, y), (LogisticRegression, labels):
        assert violation(kind(l2, l1).fit(form(X), target), X, target, l1, l2) < 1e-8


@FORMS
@pytest.mark.parametrize("shape", [(100, 5), (20, 60)])
def test_of_many_optima_the_shortest_is_chosen(form, shape):
    X, y, labels = table(*shape)
    X = np.column_stack([X, 10 * X[:, 0], labels, 1 - labels, np.full(len(y), 0.1)])
    shortest = np.linalg.lstsq(X - X.mean(0), y - y.mean())[0]
    assert_allclose(LinearRegression().fit(form(X), y).coef_, shortest, atol=1e-8)


@PENALTIES
def test_a_large_sparse_table_stays_sparse(l1, l2):
    rng = np.random.default_rng(0)
    X = sparse.random_array((3000, 4000), density=0.002, random_state=rng) * rng.lognormal(0, 2, 4000)
    X = sparse.hstack([X, rng.normal(1e6, 1, (3000, 1))], format="csr")
    labels = (X[:, :-1] @ rng.normal(size=4000) + rng.normal(size=3000) > 0).astype(int)
    tracemalloc.start()
    model = LogisticRegression(l2, l1 / 10).fit(X, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 3000 * 4000 / 4
    assert violation(model, X, labels, l1 / 10, l2) < 1e-7


def test_well_scaled_data_is_not_copied():
    X, _, labels = table(n=1000)
    assert np.shares_memory(LogisticRegression().fit(X, labels).result_.problem.X, X)


def test_many_outputs_on_collinear_columns():
    X, _, _ = table(n=150, d=70)
    X[:, 1] = X[:, 0] + 1e-4 * X[:, 1]
    Y = np.random.default_rng(1).normal(size=(150, 50))
    exact = linear_model.Ridge(1e-6 * 150, solver="svd").fit(X, Y)
    model = LinearRegression(l2=1e-6).fit(X, Y)
    assert_allclose(model.coef_, exact.coef_, atol=1e-6)
    assert_allclose(model.intercept_, exact.intercept_, atol=1e-6)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_the_unit_of_y_does_not_matter(unit):
    X, y, _ = table()
    assert_allclose(LinearRegression().fit(X, unit * y).coef_, unit * LinearRegression().fit(X, y).coef_)


@FORMS
@pytest.mark.parametrize("solver", ["auto", optim.GD(), optim.LBFGS(), optim.Newton(), optim.SAGA()], ids=str)
def test_offsets(form, solver):
    model = LinearRegression(solver=solver, random_state=0)
    model.fit(form(np.array([[0.0], [0], [1], [2]])), [100, 100, 102, 104])
    assert_allclose([model.coef_[0], model.intercept_], [2, 100], rtol=1e-6)
    k = np.arange(10)
    assert_allclose(model.fit(form(1.6e12 + 1000.0 * k[:, None]), 3 + k / 2).coef_, [5e-4], rtol=1e-6)


@pytest.mark.parametrize("solver", [optim.GD(), optim.Nesterov(), optim.SAGA(), optim.SVRG()], ids=str)
def test_other_solvers_minimize_the_same_objective(solver):
    X, y, _ = table(n=50)
    X = 1000 * X + 5000
    exact = LinearRegression(l2=1e5, l1=200).fit(X, y)
    model = LinearRegression(l2=1e5, l1=200, solver=solver, random_state=0).fit(X, y)
    assert 0 in exact.coef_
    assert_allclose(model.coef_, exact.coef_, rtol=1e-5)


def test_weights_count_as_rows():
    model = LogisticRegression(l2=0, fit_intercept=False).fit([[1], [1]], [1, 0], sample_weight=[200, 100])
    assert_allclose(model.coef_, [[np.log(2)]])


@pytest.mark.parametrize("class_weight", ["balanced", {"b": 3}])
def test_class_weights(class_weight):
    X, y, _ = table()
    labels, weights = np.where(y > 2, "b", "a"), np.arange(200) % 3
    exact = linear_model.LogisticRegression(class_weight=class_weight, solver="newton-cholesky", tol=1e-12)
    exact.fit(X.repeat(weights, axis=0), labels.repeat(weights))
    assert_allclose(LogisticRegression(class_weight=class_weight).fit(X, labels, weights).coef_, exact.coef_, rtol=1e-6)


def test_saga_does_not_stop_at_zero_before_it_has_seen_the_one_informative_row():
    for seed in range(100):
        model = LinearRegression(l1=0.5, fit_intercept=False, solver=optim.SAGA(), random_state=seed)
        assert_allclose(model.fit([[0], [0], [0], [2]], [0, 0, 0, 4]).coef_, [1.5], rtol=1e-6)


def test_the_penalty_may_raise_the_data_term():
    model = LinearRegression(fit_intercept=False).fit([[1], [2]], [2, 4])
    model.set_params(l2=2.5, solver=optim.SGD(0.1), batch_size=2)
    for _ in range(40):
        model.partial_fit([[1], [2]], [2, 4])
    assert_allclose(model.coef_, [1])


def test_multinomial_without_a_penalty_gives_coefficients_that_sum_to_zero():
    X, y, labels = table()
    X, classes = awkward(X, 1e-5), labels + (y > 1)
    model = LogisticRegression(l2=0).fit(X, classes)
    assert violation(model, X, classes, 0, 0) < 1e-8
    assert_allclose(model.coef_.sum(axis=0) * X.std(0), 0, atol=1e-6)


def test_separable_classes_without_a_penalty_warn():
    with pytest.warns(ConvergenceWarning, match="separable"):
        model = LogisticRegression(l2=0).fit([[0], [1], [2], [3]], [0, 0, 1, 1])
    assert_array_equal(model.predict([[0], [3]]), [0, 1])


def test_intervals_are_those_of_the_sandwich_formula():
    X, y, _ = table()
    X = X * [1, 10, 100, 0.1, 1] + 300
    model = LinearRegression().fit(X, y)
    A = np.column_stack([X, np.ones(len(y))])
    influence = np.linalg.pinv(A) * (y - model.predict(X)) / (1 - np.diag(A @ np.linalg.pinv(A)))
    half = t.ppf(0.975, 194) * np.linalg.norm(influence, axis=1)
    low, high = (np.append(*end) for end in optim.confidence_interval(model.result_))
    assert_allclose([low + half, high - half], [np.append(model.coef_, model.intercept_)] * 2, rtol=1e-4)


def test_multinomial_intervals_are_those_of_the_sandwich_formula():
    X, y, labels = table()
    classes = labels + (y > 1)
    model = LogisticRegression(l2=0).fit(X, classes)
    A, P = np.column_stack([X, np.ones(len(y))]), model.predict_proba(X)
    hessians = np.array([np.kron(np.outer(a, a), np.diag(p) - np.outer(p, p)) for a, p in zip(A, P)])
    gradients = np.array([np.kron(a, residual) for a, residual in zip(A, P - np.eye(3)[classes])])
    pulls = gradients @ np.linalg.pinv(hessians.sum(axis=0), 1e-10)
    leverages = np.einsum("ni,nij,nj->n", pulls, hessians, pulls) / np.sum(pulls * gradients, axis=1)
    half = t.ppf(0.975, 194) * np.linalg.norm(pulls.T / (1 - leverages), axis=1)
    low, high = (np.append(*end) for end in optim.confidence_interval(model.result_))
    assert_allclose((high - low) / 2, half, rtol=1e-5)


@FORMS
def test_partial_fit_is_sgd_on_the_rows_in_order(form):
    X, y, _ = table(n=20)
    weights, w, b = 1 + np.arange(20) % 4, np.zeros(5), 0.0
    for row, target, weight in zip(X, y, weights):
        slope = weight * (row @ w + b - target)
        w, b = w - 0.01 * slope * row, b - 0.01 * slope
    model = LinearRegression(solver=optim.SGD(0.01))
    for part in slice(1), slice(1, 7), slice(7, 20):
        model.partial_fit(form(X[part]), y[part], weights[part])
    assert_allclose(np.append(model.coef_, model.intercept_), np.append(w, b))


@pytest.mark.parametrize(
    "model, form",
    [
        (LinearRegression(l2=0.1, fit_intercept=False), np.asarray),
        (LogisticRegression(l1=0.05), sparse.csr_array),
    ],
)
def test_small_pieces_take_the_steps_of_minimize(model, form):
    """A `batch_size` sends a piece through `minimize`. The two ways also go on from each other's state."""
    X, y, labels = table(n=60)
    target, classes = (labels + (y > 1), {"classes": [0, 1, 2]}) if is_classifier(model) else (y, {})
    short, long = clone(model), clone(model).set_params(batch_size=1)
    for part, batch_size in (slice(30), None), (slice(30, 40), 1), (slice(40, 60), None):
        for each in short.set_params(batch_size=batch_size), long:
            each.partial_fit(form(X[part]), target[part], sample_weight=1 + labels[part], **classes)
        assert_allclose(np.append(short.coef_, short.intercept_), np.append(long.coef_, long.intercept_), atol=1e-12)
        assert short.result_.value == pytest.approx(long.result_.value)
        assert short.result_.state.keys() == long.result_.state.keys()


def test_partial_fit_by_default_approaches_the_optimum():
    X, y, labels = table(n=10_000)
    regression, logistic = LinearRegression(), LogisticRegression()
    for part in np.split(np.arange(10_000), 2):
        regression.partial_fit(X[part], y[part])
        logistic.partial_fit(X[part], labels[part], classes=[0, 1])
    assert_allclose(regression.coef_, LinearRegression().fit(X, y).coef_, atol=0.05)
    assert_allclose(logistic.coef_, LogisticRegression().fit(X, labels).coef_, atol=0.1)


def test_class_weights_are_importance_and_sample_weights_are_rows_in_an_interval():
    X, y, _ = table()
    labels, counts = (y > 2).astype(int), 1 + np.arange(200) % 3
    model = LogisticRegression(l2=0, class_weight={1: 5}).fit(X, labels, counts)
    A, p, factors = np.column_stack([X, np.ones(200)]), model.predict_proba(X)[:, 1], 1 + 4 * labels
    pulls = np.linalg.solve(A.T * (counts * factors * p * (1 - p)) @ A, A.T * factors)
    leverages = p * (1 - p) * np.sum(A.T * pulls, axis=0)
    for options, importance, rows in ({}, 1, counts.sum()), ({"weights": "sampling"}, counts, 200):
        influence = pulls * (p - labels) / (1 - importance * leverages)
        half = t.ppf(0.975, rows - 6) * np.sqrt(influence**2 @ (counts * importance))
        low, high = (np.append(*end) for end in model.confidence_interval(**options))
        assert_allclose((high - low) / 2, half, rtol=1e-5)
    assert model.result_.problem(model.result_.x) == pytest.approx(model.result_.value)


def test_intervals_cover_under_balanced_class_weights():
    rng, slopes, hits = np.random.default_rng(0), np.array([1.0, -0.5]), []
    for _ in range(150):
        X = rng.normal(size=(2000, 2))
        model = LogisticRegression(l2=0, class_weight="balanced").fit(X, rng.random(2000) < expit(X @ slopes - 3.5))
        (low, _), (high, _) = optim.confidence_interval(model.result_)
        hits.append((low < slopes) & (slopes < high))
    assert abs(np.mean(hits) - 0.95) < 3 * np.sqrt(0.95 * 0.05 / 300)


@pytest.mark.parametrize("shape", [(200, 5), (30, 80)])
def test_a_warm_start_goes_on_from_the_last_fit(shape):
    X, y, labels = table(*shape)
    X = X + np.eye(shape[1])[0] * 1e4
    for kind, target in (
        (LinearRegression, y + 50),
        (LogisticRegression, labels),
        (LogisticRegression, labels + (y > 1)),
    ):
        model = kind(l2=0.1, warm_start=True, tol=1e-8).fit(X, target)
        assert model.result_.steps > 0 and model.fit(X, target).result_.steps == 0
        assert_allclose(model.set_params(l2=0.2).fit(X, target).coef_, kind(l2=0.2).fit(X, target).coef_, atol=1e-6)
        assert_allclose(model.fit(X[:, :3], target).coef_, kind(l2=0.2).fit(X[:, :3], target).coef_, atol=1e-6)


@pytest.mark.parametrize("l2", [0, 1e-9, 0.1])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("kind", ["plain", "centred", "offset", "repeated rows", "uneven"])
def test_wide_ridge_is_exact_however_the_rows_lie(kind, intercept, l2):
    X, y, _ = table(n=30, d=100)
    forms = {"centred": X - X.mean(0), "offset": X + 1e3, "repeated rows": X[np.arange(30) % 20]}
    X = (forms | {"uneven": X * np.logspace(-6, 0, 100) ** 3}).get(kind, X)
    if kind == "uneven" and not l2:
        l2 = 1e-12
    u, s, v = np.linalg.svd(X - X.mean(0) * intercept, full_matrices=False)
    exact = v.T @ (s / (s**2 + 30 * l2) * (s > 1e-11) * (u.T @ (y - y.mean() * intercept)))
    model = LinearRegression(l2, fit_intercept=intercept).fit(X, y)
    assert_allclose(model.coef_, exact, atol=1e-7 * np.abs(exact).max())
    assert model.intercept_ == pytest.approx((y.mean() - X.mean(0) @ model.coef_) * intercept, abs=1e-6)


def test_many_outputs_on_dependent_columns_get_the_shortest_optimum():
    X, Y = table(n=100, d=8)[0], table(n=100, d=20, seed=1)[0]
    X[:, 1] = 10 * X[:, 0]
    assert_allclose(LinearRegression().fit(X, Y).coef_.T, np.linalg.lstsq(X - X.mean(0), Y)[0], atol=1e-9)
