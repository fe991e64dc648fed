"""`KernelRegressor`: its objective, its choices, its limits and scikit-learn's interface."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.utils.estimator_checks import parametrize_with_checks

import models
import optim
from models import KernelRegressor, kernels
from models.kernels.pairwise import Pairwise
from models.kernels.ridge import Rows, nystrom_basis
from models.kernels.selection import Selector

NAMED = ["exact", "nystrom", "features", "asgd", "accelerated"]


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    X = rng.random((60, 2))
    return X, 5 + np.sin(4 * X[:, 0]) * X[:, 1] + 0.1 * rng.normal(size=60)


def squared_error(model, X, y):
    return np.mean((model.predict(X) - y) ** 2)


def python(code, *args):
    """What the code prints in a new process."""
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.run(
        command, cwd=Path(models.__file__).parents[1], capture_output=True, text=True, check=True
    ).stdout


def expected_failures(model):
    names = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    return dict.fromkeys(names, "one step is not several") if model.solver in ("asgd", "accelerated") else {}


@parametrize_with_checks(
    [KernelRegressor(), *(KernelRegressor(solver=solver, n_components=100) for solver in NAMED[1:])],
    expected_failed_checks=expected_failures,
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("solver", ["exact", "nystrom", optim.LBFGS(), optim.Newton(), optim.SAGA()], ids=str)
def test_solvers_reach_the_minimum_of_the_objective(data, solver, intercept):
    X, y = data
    kernel, l2, weights = kernels.Matern(0.5), 0.01, np.linspace(1, 2, 60)
    # The conditions for a minimum: K·a + b + l2·a/shares = y, and Σa = 0 or else b = 0.
    system = np.zeros((61, 61))
    system[:60, :60] = kernel(X) + np.diag(l2 * weights.sum() / weights)
    system[60, :60] = system[:60, 60] = intercept
    system[60, 60] = not intercept
    *a, b = np.linalg.solve(system, np.append(y, 0))
    model = KernelRegressor(kernel, l2, solver, fit_intercept=intercept, random_state=0).fit(X, y, weights)
    np.testing.assert_allclose(model.predict(X / 2), kernel(X / 2, X) @ a + b, atol=1e-5)
    assert model.result_.success
    if isinstance(solver, str):
        value = np.average((kernel(X) @ a + b - y) ** 2, weights=weights) / 2 + l2 / 2 * (a @ kernel(X) @ a)
        assert model.result_.value == pytest.approx(value)


def test_many_fourier_features_come_close_to_the_exact_fit(data):
    X, y = data
    exact = KernelRegressor(kernels.Gaussian(0.4), 1e-3).fit(X, y)
    features = KernelRegressor(kernels.Gaussian(0.4), 1e-3, "features", random_state=0).fit(X, y)
    np.testing.assert_allclose(features.predict(X), exact.predict(X), atol=0.03)


def test_blocks_of_rows_add_up_to_ridge_regression():
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(5000, 3)) + 10, rng.random(5000)
    y = X @ rng.normal(size=(3, 2)) + rng.normal(size=(5000, 2))
    model = KernelRegressor(lambda s, t: s @ t, l2=0.3).fit(X, y, weights)
    x_mean, y_mean = np.average(X, 0, weights), np.average(y, 0, weights)
    weighted = (X - x_mean).T * weights / weights.sum()
    w = np.linalg.solve(weighted @ (X - x_mean) + 0.3 * np.eye(3), weighted @ y)
    assert (model.solver_, len(model.centres_)) == ("nystrom", 3)
    np.testing.assert_allclose(model.predict(X), (X - x_mean) @ w + y_mean, atol=1e-9)


@pytest.mark.parametrize("solver", ["exact", "nystrom"])
def test_without_a_penalty_the_fit_interpolates_or_is_least_squares(data, solver):
    X, y = data
    np.testing.assert_allclose(KernelRegressor(kernels.Laplacian(1), 0, solver).fit(X, y).predict(X), y, atol=1e-8)
    design = np.column_stack([X, np.ones(60)])
    line = KernelRegressor(kernels.Polynomial(1), 0, solver).fit(X, y)
    np.testing.assert_allclose(line.predict(X), design @ np.linalg.lstsq(design, y)[0], atol=1e-9)


def test_the_estimated_error_equals_refitting_without_each_row(data):
    X, y = data
    kernel, weights = kernels.Laplacian(1), np.linspace(0.5, 1, 60)
    residuals = []
    for i in range(60):
        others = np.where(np.arange(60) == i, 0, weights)
        model = KernelRegressor(kernel, 0.01 * weights.sum() / others.sum()).fit(X, y, others)
        residuals.append(model.predict(X[[i]])[0] - y[i])
    basis = nystrom_basis(Pairwise(kernel.pair, 1, 2), X)
    choice = Selector(fit_intercept=True, l2=0.01).penalty(basis, Rows(X, y[:, None], weights))
    assert choice.error == pytest.approx(np.average(np.square(residuals), weights=weights))


@pytest.mark.parametrize("scaled", [False, True], ids=["raw", "scaled"])
@pytest.mark.parametrize("name", ["diabetes", "wine", "iris", "breast_cancer"])
def test_the_default_is_as_good_as_a_grid_search_of_kernel_ridge(name, scaled):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True, **({"scaled": False} if name == "diabetes" else {}))
    X, X_test, y, y_test = train_test_split(scale(X) if scaled else X, y, random_state=0)
    grid = {"alpha": np.logspace(-5, 1, 7), "gamma": np.logspace(-2, 2, 5) / X.var(0).sum()}
    peer = GridSearchCV(KernelRidge(kernel="rbf"), grid, scoring="neg_mean_squared_error").fit(X, y)
    assert squared_error(KernelRegressor().fit(X, y), X_test, y_test) < 1.1 * squared_error(peer, X_test, y_test)


@pytest.mark.parametrize(("columns", "frequency"), [(1, 3), (1, 200), (2, 35)])
def test_bandwidth_and_basis_follow_the_detail_of_the_target(columns, frequency):
    rng = np.random.default_rng(0)
    X = rng.random((7000, columns))
    y = np.sin(frequency * X).prod(1) + 0.1 * rng.normal(size=7000)
    assert squared_error(KernelRegressor().fit(X[:5000], y[:5000]), X[5000:], y[5000:]) < 1.25 * 0.1**2


@pytest.mark.parametrize("solver", ["auto", "nystrom", "features"])
def test_weights_are_repeated_rows_even_for_the_choices(data, solver):
    X, y = data
    weights = np.random.default_rng(1).integers(0, 4, 60)
    model = KernelRegressor(solver=solver, n_components=None if solver == "auto" else 20, random_state=0)
    weighted = model.fit(X, y, weights).predict(X)
    np.testing.assert_allclose(model.fit(X.repeat(weights, 0), y.repeat(weights)).predict(X), weighted, rtol=1e-8)


def test_a_few_distinct_rows_with_many_copies_are_learned():
    corners, xor = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0, 1, 1, 0])
    model = KernelRegressor().fit(corners.repeat(100, 0), xor.repeat(100))
    np.testing.assert_allclose(model.predict(corners), xor, atol=1e-3)


@pytest.mark.parametrize("solver", ["exact", "nystrom", "asgd", "accelerated"])
def test_the_units_of_the_data_do_not_matter(data, solver):
    X, y = data
    model = KernelRegressor(solver=solver, random_state=0)
    moved = model.fit(1e12 + 1e6 * X, 7 + 1e-6 * y).predict(1e12 + 1e6 * X)
    np.testing.assert_allclose((moved - 7) / 1e-6, model.fit(X, y).predict(X), rtol=1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("solver", [*NAMED, optim.LBFGS()], ids=str)
@pytest.mark.parametrize(("X", "y"), [([[1.0]], [3.0]), ([[0.0]] * 4, [3.0] * 4), ([[0], [1], [2], [4]], [3] * 4)])
def test_constant_data_gives_the_constant(solver, X, y):
    model = KernelRegressor(solver=solver, n_components=20).fit(X, y)
    assert model.predict([[1.0]])[0] == pytest.approx(3)


@pytest.mark.parametrize(
    "hold", [np.ndarray.tolist, np.asfortranarray, pd.DataFrame, scipy.sparse.csc_array, np.float32]
)
def test_data_may_be_held_in_any_form(data, hold):
    X, y = np.round(50 * data[0]).astype(int), data[1]
    expected = KernelRegressor().fit(X.astype(float), y).predict(X)
    np.testing.assert_allclose(KernelRegressor().fit(hold(X), y).predict(hold(X)), expected, rtol=1e-9)


def test_the_fit_does_not_share_the_callers_rows(data):
    X, y = data
    for model in KernelRegressor().fit(X, y), KernelRegressor().partial_fit(X, y):
        assert not np.shares_memory(model.centres_, X)


def test_a_grid_search_reaches_the_bandwidth_through_a_pipeline(data):
    X, y = pd.DataFrame(data[0], columns=["a", "b"]), data[1]
    grid = {"kernelregressor__kernel__bandwidth": [0.01, 1.0, 100.0]}
    search = GridSearchCV(make_pipeline(StandardScaler(), KernelRegressor(l2=1e-3)), grid, n_jobs=2).fit(X, y)
    assert search.best_estimator_[-1].kernel_ == kernels.Gaussian(1.0)


def test_reordered_columns_are_refused(data):
    X = pd.DataFrame(data[0], columns=["a", "b"])
    with pytest.raises(ValueError, match="same order"):
        KernelRegressor().fit(X, data[1]).predict(X[["b", "a"]])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"solver": "cholesky"}, "solver must"),
        ({"solver": optim.SAGA}, "solver must"),
        ({"kernel": "rbf"}, "kernel must"),
        ({"kernel": kernels.Gaussian}, "kernel must"),
        ({"kernel": lambda s, t: np.sum((s - t) ** 2)}, "not positive semi-definite"),
        ({"kernel": lambda s, t: s[0], "solver": "asgd"}, "not symmetric"),
        ({"kernel": kernels.Min(), "solver": "features"}, "no Fourier features"),
        ({"l2": -1}, "l2"),
        ({"lr": 0, "solver": "asgd"}, "lr"),
        ({"lr": lambda k: -1, "solver": "asgd"}, "negative"),
        ({"lr": 0.1, "solver": optim.SGD()}, "solver__lr"),
        ({"n_components": 0}, "n_components"),
        ({"n_components": 10**6, "solver": "features"}, "at most"),
    ],
)
def test_bad_arguments_are_named_and_leave_nothing_fitted(data, options, cause):
    model = KernelRegressor(**options)
    with pytest.raises(ValueError, match=cause):
        model.fit(*data)
    assert vars(model) == model.get_params(deep=False)


def test_a_run_that_falls_short_warns(data):
    with pytest.warns(ConvergenceWarning):
        KernelRegressor(solver=optim.GD(), epochs=2).fit(*data)


def test_too_many_rows_for_the_exact_solver_are_refused_before_any_work():
    with pytest.raises(ValueError, match="15,000 .*nystrom"):
        KernelRegressor(solver="exact").fit(np.arange(200_000)[:, None], np.zeros(200_000))


def test_many_rows_are_fitted_and_predicted_in_blocks():
    X, y = datasets.make_friedman1(200_000, noise=1, random_state=0)
    tracemalloc.start()
    try:
        error = squared_error(KernelRegressor(kernels.Gaussian(2), n_components=400).fit(X, y), X, y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 200_000 * 400 * 8 / 3
    assert error < 1.15


def test_a_tiny_fit_loads_no_compiler():
    code = "import sys, models; models.KernelRegressor().fit([[0], [1], [3]], [0, 1, 2]); print('numba' in sys.modules)"
    assert python(code).strip() == "False"


def test_saved_fits_predict_identically_in_a_new_process(data, tmp_path):
    X, y = data
    fits = [KernelRegressor(kernels.Matern(), solver=solver).fit(X, y) for solver in [*NAMED, optim.LBFGS()]]
    paths = [tmp_path / f"{i}.npz" for i in range(len(fits))]
    for path, model in zip(paths, fits):
        models.save(path, model)
    code = "import sys, models; print([models.load(path).predict([[0.2, 0.7]]).item() for path in sys.argv[1:]])"
    assert python(code, *paths).strip() == str([model.predict([[0.2, 0.7]]).item() for model in fits])


def test_a_loaded_fit_goes_on_learning(data, tmp_path):
    X, y = data
    model = KernelRegressor(lr=kernels.online_step(2, 0.5)).partial_fit(X[:30], y[:30])
    models.save(tmp_path / "fit.npz", model)
    loaded = models.load(tmp_path / "fit.npz").partial_fit(X[30:], y[30:])
    np.testing.assert_array_equal(loaded.predict(X), model.partial_fit(X[30:], y[30:]).predict(X))


def test_a_users_kernel_is_not_saved(data, tmp_path):
    with pytest.raises(TypeError, match="kernel"):
        models.save(tmp_path / "fit.npz", KernelRegressor(lambda s, t: s @ t).fit(*data))
