"""What no estimator may do: change its input, depend on units, or fit the rounding in its columns."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone, is_classifier

import optim
from models import GLM, KernelRegressor, LinearRegression, LogisticRegression, MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore:column 1 of X varies")
rng = np.random.default_rng(0)
COUNTS = rng.integers(5, size=(40, 3)) * rng.integers(2, size=(40, 3)) + [0, 0, 200]
X = rng.normal(size=(60, 3))
Y = X @ [1, -2, 0.5] + rng.normal(size=60)
NETWORK = {"hidden": (4,), "l2": 0.01, "epochs": 5, "tol": 0, "random_state": 0}
ESTIMATORS = [
    LinearRegression(),
    LogisticRegression(class_weight={1: 2}),
    MLPRegressor(**NETWORK),
    MLPClassifier(**NETWORK),
    KernelRegressor(),
]
each_estimator = pytest.mark.parametrize("model", ESTIMATORS, ids=lambda model: type(model).__name__)
each_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])
each_form = pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, da.from_array], ids=["dense", "csr", "dask"])


def scores(model, X):
    return np.asarray(model.decision_function(X) if is_classifier(model) else model.predict(X))


def read_only(array):
    array = array.copy()
    for part in [array.data, array.indices, array.indptr] if sparse.issparse(array) else [array]:
        part.flags.writeable = False
    return array


def unsorted(array):
    return sparse.csr_array(array[:, ::-1])[:, [2, 1, 0]]


def duplicated(array):
    """Each entry as a sum of two."""
    A = sparse.csr_matrix(array)
    parts = np.column_stack([A.data - 1, np.ones_like(A.data)]).ravel()
    return sparse.csr_matrix((parts, A.indices.repeat(2), 2 * A.indptr), A.shape)


FORMS = {
    "C": np.array,
    "Fortran": np.asfortranarray,
    "read-only": read_only,
    "frame": pd.DataFrame,
    "unsorted": unsorted,
    "unsorted and read-only": lambda array: read_only(unsorted(array)),
    "unsorted CSC": lambda array: sparse.csc_array(array[::-1])[np.arange(len(array))[::-1]],
    "duplicates": duplicated,
    "duplicates in COO": lambda array: duplicated(array).tocoo(),
    "LIL": sparse.lil_array,
}


def contents(*inputs):
    """Every stored byte, so that a mere reordering of a sparse matrix shows too."""
    names = ("data", "indices", "indptr", "coords", "rows")
    return pickle.dumps(
        [[getattr(x, name, 0) for name in names] if sparse.issparse(x) else np.array(x) for x in inputs]
    )


@each_estimator
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_no_call_changes_its_input_and_every_form_gives_one_result(model, dtype):
    def calls(X):
        y, weights = (Y[:40] > 0).astype(int if is_classifier(model) else float), 1.0 + np.arange(40) % 3
        before = contents(X, y, weights)
        fitted = clone(model).fit(X, y, weights)
        results = [scores(fitted, X), fitted.predict(X), fitted.score(X, y, weights)]
        results.append(scores(fitted.partial_fit(X, y, sample_weight=weights), X))
        assert contents(X, y, weights) == before
        return np.hstack(results)

    expected = calls(COUNTS.astype(dtype))
    for name, form in FORMS.items():
        assert_allclose(calls(form(COUNTS.astype(dtype))), expected, rtol=1e-4, atol=1e-5, err_msg=name)


@each_float
@pytest.mark.parametrize(
    "model",
    [
        LinearRegression(),
        LogisticRegression(l2=0),
        MLPRegressor(**NETWORK),
        MLPClassifier(**NETWORK),
        KernelRegressor(),
    ],
    ids=lambda model: type(model).__name__,
)
def test_units_change_neither_the_status_nor_the_predictions(model, dtype):
    def fit(x_unit, y_unit):
        rows = (X * x_unit).astype(dtype)
        y_unit = 1 if is_classifier(model) else y_unit
        fitted = clone(model).fit(rows, Y > 0 if is_classifier(model) else (Y * y_unit).astype(dtype))
        return fitted.result_.status, scores(fitted, rows) / y_unit

    status, expected = fit(1, 1)
    limit, rng = 25 if dtype == np.float32 else 140, np.random.default_rng(1)
    for reach in (4, 4, 12, 12, limit, limit):
        x_units, y_unit = 10.0 ** rng.integers(-reach, reach + 1, 3), 10.0 ** rng.integers(-reach, reach + 1)
        found = fit(x_units[0] if isinstance(model, KernelRegressor) else x_units, y_unit)  # it has one bandwidth
        assert found[0] == status
        assert_allclose(found[1], expected, atol=1e-4 if dtype == np.float32 else 1e-7)


@pytest.mark.parametrize(
    "model, y, follows_y",
    [
        (LinearRegression(), Y, True),
        (GLM("huber"), Y**3, True),
        (MLPRegressor(**NETWORK), Y, True),
        (KernelRegressor(), Y, True),
        (GLM("poisson"), np.round(np.abs(Y)), False),
        (GLM("gamma"), np.exp(Y), False),
        (GLM("binomial"), Y > 0, False),
        (LogisticRegression(l2=0), np.arange(60) % 3, False),
        (MLPClassifier(**NETWORK), Y > 0, False),
    ],
)
def test_neither_does_an_origin_beside_them(model, y, follows_y):
    expected, rng = scores(clone(model).fit(X, y), X), np.random.default_rng(2)
    for reach in 2, 4, 6:
        units = 10.0 ** rng.uniform(-9, 9, 1 if isinstance(model, KernelRegressor) else 3)
        rows = (X + rng.normal(size=3) * 10**reach) * units
        y_unit, y_origin = (10.0 ** rng.uniform(-9, 9), 10**reach) if follows_y else (1, 0)
        found = scores(clone(model).fit(rows, (y + y_origin) * y_unit), rows) / y_unit - y_origin
        assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@each_estimator
@pytest.mark.parametrize("unit", [1e-170, 1e170])
def test_a_scale_that_cannot_be_squared_is_refused(model, unit):
    signs = np.resize([1.0, -1.0], (60, 1))  # with a mean of exactly 0
    with pytest.raises(ValueError, match=r"of X.*1e±150"):
        clone(model).fit(unit * signs, Y > 0)
    if not is_classifier(model):
        with pytest.raises(ValueError, match=r"of y.*1e±150"):
            clone(model).fit(X, unit * signs[:, 0])


@each_estimator
@pytest.mark.parametrize("gap", [np.nan, np.inf])
def test_the_column_with_a_gap_is_named(model, gap):
    frame = pd.DataFrame(X, columns=["age", "height", "weight"])
    holed = frame.copy()
    holed.loc[7, "height"] = gap
    for call in lambda X: clone(model).fit(X, Y > 0), clone(model).fit(frame, Y > 0).predict:
        with pytest.raises(ValueError, match="column 'height'"):
            call(holed)
    with pytest.raises(ValueError, match="column 1 of X"):
        clone(model).fit(sparse.csr_array(holed.to_numpy()), Y > 0)


def nearly_constant(dtype, unit=1.0):
    level = dtype(0.3 * unit)
    return np.column_stack([np.arange(8, dtype=dtype), np.resize([level, np.nextafter(level, dtype(np.inf))], 8)])


NOISY_LINE = 2 * np.arange(8) + np.resize([0.1, -0.1], 8)


@each_form
@each_float
@pytest.mark.parametrize("unit", [1e-20, 1, 1e20])
@pytest.mark.parametrize("solver", ["auto", optim.LBFGS()], ids=str)
def test_a_spread_within_rounding_is_none(form, dtype, unit, solver):
    model = LinearRegression(solver=solver).fit(form(nearly_constant(dtype, unit)), NOISY_LINE)
    assert_allclose(model.predict([[3, 0.31 * unit]]), np.polyval(np.polyfit(np.arange(8), NOISY_LINE, 1), 3))


@each_float
def test_the_other_estimators_ignore_it_too(dtype):
    rows, labels = nearly_constant(dtype), [0, 1, 0, 1, 0, 1, 1, 1]
    assert abs(MLPRegressor(random_state=0).fit(rows, NOISY_LINE).predict([[3, 0.31]]).item() - 6) < 0.3
    for model in LogisticRegression(l2=0), MLPClassifier(random_state=0):
        assert_allclose(*model.fit(rows, labels).predict_proba([[3, 0.3], [3, 0.31]]), atol=0.01)


def test_a_constant_target_is_predicted_exactly():
    model = MLPRegressor(**NETWORK).fit(X, np.full(60, 1e-9))
    assert_array_equal(model.predict(X), 1e-9)
    assert np.ptp(model.partial_fit(X, Y).predict(X)) > 0


def test_a_column_that_only_a_sample_finds_constant_counts():
    rows = np.ones((6000, 1))
    rows[1] = 2
    assert_allclose(LinearRegression().fit(rows, 3 * rows[:, 0]).coef_, [3])


@each_form
def test_rank_is_judged_at_the_precision_of_the_input(form):
    mm = np.array([39.1, 42.7, 36.3, 48.9, 45.2, 51.4], np.float32)
    y = 2 * mm + [1, -1, -1, 1, 1, -1]
    slope, both = np.polyfit(mm.astype(float), y, 1)[0], np.array([1, 1 / 25.4])
    model = LinearRegression().fit(form(np.column_stack([mm, mm / np.float32(25.4)])), y)
    assert_allclose(model.coef_, slope * both / (both @ both), rtol=1e-5)


@pytest.mark.parametrize("n, d", [(60, 3), (5000, 3), (20, 30), (20, 3100)])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_rounded_columns_give_the_shortest_fit_of_the_exact_ones(n, d, fit_intercept):
    rng = np.random.default_rng(0)
    free = rng.normal(size=(n, 4)) + [0, 5, 20, 0]
    exact = np.column_stack([free[:, :3], free[:, :3] @ rng.normal(size=(3, d)), 1e-3 * free[:, 3]])
    y = free.sum(axis=1) + rng.normal(size=n)
    shortest = np.linalg.lstsq(exact - fit_intercept * exact.mean(0), y, rcond=1e-11)[0]
    frame = pd.DataFrame(exact).astype({1: np.float32, 3: np.float32})
    for rows in exact.astype(np.float32), frame:
        model = LinearRegression(fit_intercept=fit_intercept).fit(rows, y)
        assert_allclose(model.coef_[-1], shortest[-1], rtol=1e-2)
        # With few rows the tiny column's large coefficient leaks into the rest, as in any truncated SVD.
        assert_allclose(model.coef_[:-1], shortest[:-1], atol=1e-3 if n > d else 3e-3 * abs(shortest[-1]))
        assert_allclose((exact - exact.mean(0)) @ (model.coef_ - shortest), 0, atol=0.02)


def test_logistic_regression_and_far_columns_in_float64_judge_rank_alike():
    celsius = 1e8 + X[:, :1]
    for rows in np.hstack([celsius, 1.8 * celsius + 32]), np.hstack([X[:, :1], 1.8 * X[:, :1]]).astype(np.float32):
        single = LogisticRegression(l2=0).fit(X[:, :1], Y > 0).coef_[0]
        assert_allclose(LogisticRegression(l2=0).fit(rows, Y > 0).coef_[0], single * [1, 1.8] / 4.24, rtol=1e-5)


@pytest.mark.parametrize("base", [1, 10])
def test_an_exact_polynomial_is_recovered_to_nine_digits(base):
    """Wampler's first two problems, from NIST's reference data."""
    powers, coef = np.arange(21.0)[:, None] ** np.arange(1, 6), float(base) ** -np.arange(1, 6)
    model = LinearRegression().fit(powers, 1 + powers @ coef)
    assert_allclose(np.append(model.coef_, model.intercept_), [*coef, 1], rtol=1e-9)
