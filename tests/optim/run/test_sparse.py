"""The just-in-time sparse step against the plain one, which moves every coordinate at every step."""

import numpy as np
import pytest
import scipy.sparse

import minigrad as mg
import optim
from optim import losses
from optim.schedules import power

rng = np.random.default_rng(0)
N, D = 40, 25
DENSE = rng.normal(size=(N, D)) * (rng.random((N, D)) < 0.1)
SPARSE = scipy.sparse.csr_array(DENSE)
TASKS = {
    "binary": (losses.logistic, rng.integers(2, size=N), ()),
    "classes": (losses.cross_entropy, rng.integers(3, size=N), (3,)),
    "own loss": (lambda z, y: mg.log(mg.cosh(z - y)).sum(axis=1), rng.normal(size=(N, 2)), (2,)),
}
METHODS = [optim.SGD(power(0.5, 0.3)), optim.SVRG(0.3, 33), optim.SAGA(0.3), optim.SAG(0.2)]


def run(X, method, task="binary", penalty=None, dtype=np.float64, **options):
    loss, y, outputs = TASKS[task]
    start = np.random.default_rng(1).normal(size=(D + 1, *outputs)).astype(dtype) / 3
    problem = optim.LinearSum(loss, X.astype(dtype), y, weights=np.arange(N) % 4, penalty=penalty, intercept=True)
    w, b = optim.minimize(problem, (start[:-1], start[-1]), method, **{"steps": 150, "jit": True} | options).x
    return np.append(w, b)


@pytest.mark.parametrize("penalty", [None, optim.L2(0.1), optim.L1(0.004), optim.ElasticNet(0.002, 0.3)], ids=repr)
@pytest.mark.parametrize("method", METHODS, ids=repr)
@pytest.mark.parametrize(("task", "batch_size"), [("binary", 1), ("classes", 6), ("own loss", 1)])
def test_lazy_steps_equal_dense_steps(task, batch_size, method, penalty):
    lazy, dense = (run(X, method, task, penalty, batch_size=batch_size, record=2) for X in (SPARSE, DENSE))
    np.testing.assert_allclose(lazy, dense, rtol=1e-9, atol=1e-12)
    np.testing.assert_array_equal(lazy == 0, dense == 0)


@pytest.mark.parametrize(
    ("method", "l2", "steps"),
    [
        (optim.SAGA(0.3), 1e-3, 10_000),  # the clock fills up
        (optim.SAGA(0.3), 2.0, 1000),  # the scale would underflow
        (optim.SGD(power(1.0, 1)), 1.0, 100),  # the first step wipes x out
        (optim.SGD(0.3), 5.0, 100),  # every step flips its sign
        (optim.SAGA(optim.schedules.cosine(0.3, 50)), 0.1, 100),  # the clock stands still
    ],
)
def test_extreme_shrinkage(method, l2, steps):
    lazy, dense = (run(X, method, penalty=optim.ElasticNet(0.002, l2), steps=steps) for X in (SPARSE, DENSE))
    np.testing.assert_allclose(lazy, dense, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_looking_and_resuming_change_nothing(method, tmp_path):
    options = {"penalty": optim.ElasticNet(0.002, 0.1)}
    whole = run(SPARSE, method, record=2, **options)
    np.testing.assert_array_equal(run(SPARSE, method, record=50, **options), whole)
    run(SPARSE, method, steps=70, checkpoint=tmp_path / "run", **options)
    np.testing.assert_array_equal(run(SPARSE, method, checkpoint=tmp_path / "run", **options), whole)


def test_float32():
    single = run(SPARSE, optim.SAGA(0.3), dtype=np.float32)
    assert single.dtype == np.float32
    np.testing.assert_allclose(single, run(SPARSE, optim.SAGA(0.3)), atol=1e-5)


def test_a_million_columns():
    """At a cost of d a step, this would be 10¹¹ operations."""
    n, d = 1000, 10**6
    X = scipy.sparse.csr_array((np.ones(n), np.arange(n) * (d // n), np.arange(n + 1)), shape=(n, d))
    problem = optim.LinearSum(losses.squared, X, np.full(n, 4.0), penalty=optim.ElasticNet(1 / n, 1 / n))
    result = optim.minimize(problem, np.zeros(d), optim.SAGA(), epochs=100)
    np.testing.assert_allclose(result.x[:: d // n], 1.5, atol=1e-6)
    assert np.count_nonzero(result.x) == n


@pytest.mark.parametrize("labels", [bool, np.uint8, np.int16, np.int64, np.float16, np.float32, ">f8"])
@pytest.mark.parametrize("entries", [bool, np.int8, np.float32])
def test_labels_and_entries_of_any_dtype_are_compiled(entries, labels):
    X, y = DENSE != 0, TASKS["binary"][1]
    fit = lambda X, y, jit: optim.minimize(
        optim.LinearSum(losses.logistic, X, y), np.zeros(D), optim.SAGA(0.3), steps=20, record=2, jit=jit
    )
    lazy = fit(scipy.sparse.csr_array(X.astype(entries)), y.astype(labels), True)
    np.testing.assert_allclose(lazy.x, fit(X, y, False).x, rtol=1e-6)


def test_each_column_may_have_its_own_l1():
    penalty = optim.L1(np.linspace(0, 0.01, D)[:, None])
    lazy, dense = (run(X, optim.SAGA(0.3), "classes", penalty, batch_size=6, record=2) for X in (SPARSE, DENSE))
    np.testing.assert_allclose(lazy, dense, rtol=1e-9, atol=1e-12)
