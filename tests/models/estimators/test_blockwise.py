"""The linear estimators on Dask arrays and memory maps: the answer on arrays in memory, without holding X whole."""

import pickle
import tracemalloc

import dask.array as da
import numpy as np
import pytest

import models
import optim
from models import LinearRegression, LogisticRegression

rng = np.random.default_rng(0)
X = rng.normal(size=(90, 3)) * [1, 30, 1] + [0, 0, 1e6]
Y = X @ [1, 0.1, 2] + rng.normal(size=90)
LABELS = np.array(["a", "bb", "ccc"])[np.argsort(np.argsort(Y + 3 * rng.normal(size=90))) // 35]
WEIGHTS = rng.integers(4, size=90)


def chunked(array, rows=(40, 0, 1, 49)):
    return da.from_array(array, (rows, *array.shape[1:]))


def of_unknown_length(array):
    return chunked(array, 30)[da.ones(90, dtype=bool, chunks=30)]


FORMS = {
    "chunked differently": lambda y: (chunked(X), chunked(y, 25), chunked(WEIGHTS, 60)),
    "NumPy beside Dask": lambda y: (da.from_array(X, (50, 2)), y.tolist(), None),
    "only y in Dask": lambda y: (X, chunked(y), 2.0),
    "unknown sizes": lambda y: (of_unknown_length(X), of_unknown_length(y), WEIGHTS),
}
CASES = {
    "least squares": (LinearRegression, {}, Y),
    "lasso on two columns": (LinearRegression, {"l1": 0.1}, np.column_stack([Y, -X[:, 0]])),
    "binary": (LogisticRegression, {"class_weight": {True: 3}}, LABELS == "a"),
    "text": (LogisticRegression, {"class_weight": "balanced"}, LABELS),
    "objects": (LogisticRegression, {}, LABELS.astype(object)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", CASES)
def test_dask_arrays_give_the_fit_and_the_predictions_of_numpy_arrays(case, form):
    kind, options, y = CASES[case]
    rows, targets, weights = FORMS[form](y)
    plain_weights = None if weights is None else np.broadcast_to(np.asarray(weights), 90)
    ours, plain = kind(**options).fit(rows, targets, weights), kind(**options).fit(X, y, plain_weights)
    np.testing.assert_allclose(ours.coef_, plain.coef_, atol=1e-8)
    assert ours.score(rows, targets, weights) == pytest.approx(plain.score(X, y, plain_weights))
    for name in {"predict", "predict_proba", "decision_function"} & set(dir(kind)):
        lazy, expected = getattr(ours, name)(rows), getattr(ours, name)(X)
        assert type(lazy) is type(rows) and (lazy.dtype, lazy.shape[1:]) == (expected.dtype, expected.shape[1:])
        assert np.asarray(lazy).ravel().tolist() == pytest.approx(expected.ravel().tolist())
    assert np.array_equal(getattr(ours, "classes_", 0), getattr(plain, "classes_", 0))


@pytest.mark.parametrize("solver", [optim.LBFGS(), optim.LocalSGD(optim.SVRG(), 50)], ids=repr)
def test_other_solvers_and_files(solver, tmp_path):
    model = LinearRegression(solver=solver, tol=1e-8, epochs=500, random_state=0).fit(chunked(X, 45), Y)
    np.testing.assert_allclose(model.coef_, LinearRegression().fit(X, Y).coef_, atol=1e-6)
    models.save(tmp_path / "model", model)
    for copy in (models.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict(X), model.predict(X))


def test_a_lazy_prediction_is_that_of_the_fit_at_the_time():
    model = LinearRegression().fit(X, Y)
    lazy, expected = model.predict(chunked(X)), model.predict(X)
    model.fit(X, -Y)
    np.testing.assert_allclose(lazy.compute(), expected)


GAP = np.arange(90) == 70


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: LinearRegression().fit(chunked(np.where(GAP[:, None], np.nan, X)), Y), "NaN"),
        (lambda: LinearRegression().fit(chunked(X), chunked(LABELS)), "text"),
        (lambda: LinearRegression().fit(chunked(X[:, 0]), Y), "shape"),
        (lambda: LinearRegression().fit(chunked(X), Y, -WEIGHTS), "negative"),
        (lambda: LogisticRegression().fit(chunked(X), chunked(Y)), "continuous"),
        (lambda: LogisticRegression().fit(chunked(X), chunked(np.where(GAP, np.nan, WEIGHTS))), "NaN"),
        (lambda: LogisticRegression().fit(chunked(X), chunked(np.where(GAP, None, LABELS))), "missing"),
        (lambda: LogisticRegression().fit(chunked(X), da.ones(90)), "one class"),
        (lambda: LogisticRegression().fit(chunked(X), LABELS[1:]), "same number of rows"),
        (lambda: LogisticRegression(solver=optim.SAGA()).fit(chunked(X), LABELS), "LocalSGD"),
        (lambda: LinearRegression().fit(X, Y).predict(chunked(X[:, :2])), "features"),
        (lambda: LinearRegression().partial_fit(chunked(X), Y), "Dask array whole"),
        (lambda: models.MLPClassifier().fit(X, chunked(LABELS)), "Dask array whole"),
        (lambda: models.KernelRegressor().fit(chunked(X), Y), "Dask array whole"),
    ],
)
def test_refusals_name_their_cause(call, named):
    with pytest.raises((ValueError, TypeError), match=named):
        call()


@pytest.mark.parametrize("solver", ["auto", optim.SAGA()], ids=repr)
@pytest.mark.parametrize(("order", "dtype"), [("C", np.float64), ("F", np.float32), ("C", np.int16)])
def test_a_memory_map_is_never_copied_whole(order, dtype, solver, tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", dtype, (100_000, 100), order == "F")
    mapped[:] = np.random.default_rng(0).integers(1000, 1004, mapped.shape, np.int16)  # far from 0, so it is centred
    y = 2.0 + 3.0 * mapped[:, 1]
    model = LinearRegression(solver=solver, random_state=0).fit(mapped[:25_000], y[:25_000])  # imports and kernels
    tracemalloc.start()
    try:
        predicted = model.fit(mapped, y).predict(mapped)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(predicted, y, atol=1e-4)
    assert peak < 35e6  # of 80 MB as float64
