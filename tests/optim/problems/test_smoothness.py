import tracemalloc
from functools import partial

import numpy as np
import pytest
import scipy.sparse
from scipy.special import expit, softmax

import minigrad as mg
import optim
from optim import losses
from optim.theory import constants

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 5)) * (rng.random((60, 5)) < 0.6)
Y, LABELS, WEIGHTS, W = rng.normal(size=60), rng.integers(3, size=60), rng.integers(4, size=60), rng.normal(size=5)


def of_hessians(rows, ridge=0.0):
    """L, L_max and μ from each row's Hessian."""
    values = np.linalg.eigvalsh(np.mean(rows, axis=0) + ridge)
    return {"L": values[-1], "L_max": np.linalg.eigvalsh(rows).max() + np.max(ridge), "mu": max(values[0], 0)}


def outer(X, factors=1.0):
    return np.einsum("i,ij,ik->ijk", factors * np.ones(len(X)), X, X)


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, scipy.sparse.csc_matrix])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("intercept", [False, True])
def test_least_squares_is_exact(form, weights, intercept):
    found = constants(optim.LinearSum(losses.squared, form(X), Y, weights, optim.ElasticNet(5, 0.1), intercept))
    design = np.column_stack([X, np.ones(60)]) if intercept else X
    ridge = np.diag([0.1] * 5 + [0] * intercept)
    assert dict(found) == pytest.approx(
        of_hessians(outer(design, 1 if weights is None else weights / weights.mean()), ridge)
    )
    assert found.L.kind == found.mu.kind == "exact"


@pytest.mark.parametrize(
    "loss, y, factor",
    [(losses.logistic, Y > 0, 0.25), (losses.cross_entropy, LABELS, 0.5), (partial(losses.huber, delta=0.1), Y, 1)],
)
def test_the_other_built_in_losses_are_bounded_everywhere(loss, y, factor):
    problem = optim.LinearSum(loss, X, y, penalty=optim.L2(0.1))
    found = constants(problem)
    assert dict(found) == pytest.approx(of_hessians(outer(X, factor), 0.1 * np.eye(5)) | {"mu": 0.1})
    assert {value.kind for value in found.values()} == {"bound"}
    for w in np.random.default_rng(1).normal(size=(5, 5, 3) if loss is losses.cross_entropy else (5, 5)):
        values = np.linalg.eigvalsh(mg.hessian(problem)(w).reshape(w.size, w.size))
        assert found.mu - 1e-12 <= values[0] <= values[-1] <= found.L


def branching(w, X, y):
    return losses.logistic(X @ w, y) if w[0] < 100 and X.sum() < 1e3 else 0 * y


@pytest.mark.parametrize(
    "make",
    [
        lambda **more: optim.LinearSum(lambda z, y: losses.logistic(z, y), X, Y > 0, **more),
        lambda **more: optim.LinearSum(lambda z, y: losses.logistic(z, y), scipy.sparse.csr_array(X), Y > 0, **more),
        lambda **more: optim.FiniteSum(lambda w, X, y: losses.logistic(X @ w, y), X, Y > 0, **more),
        lambda **more: optim.FiniteSum(branching, X, Y > 0, **more),
    ],
)
def test_a_users_loss_is_measured_at_x(make):
    found = constants(make(weights=WEIGHTS, penalty=optim.L2(0.1)), W)
    p = expit(X @ W)
    assert dict(found) == pytest.approx(of_hessians(outer(X, p * (1 - p) * WEIGHTS / WEIGHTS.mean()), 0.1 * np.eye(5)))
    assert {value.kind for value in found.values()} == {"local"}


def test_a_users_loss_of_several_classes():
    w, b = np.random.default_rng(1).normal(size=(5, 3)), np.arange(3.0)
    problem = optim.LinearSum(lambda z, y: losses.cross_entropy(z, y), X, LABELS, intercept=True)
    rows = [np.kron(np.outer([*x, 1], [*x, 1]), np.diag(p) - np.outer(p, p)) for x, p in zip(X, softmax(X @ w + b, 1))]
    assert dict(constants(problem, (w, b))) == pytest.approx(of_hessians(np.array(rows)), rel=1e-3)


def test_one_steep_row_among_many_is_found():
    rows = np.random.default_rng(1).normal(size=(4000, 500))
    rows[1234] *= 10
    found = constants(optim.FiniteSum(lambda w, X: (X @ w) ** 2 / 2, rows), np.zeros(500))
    assert found.L_max == pytest.approx(rows[1234] @ rows[1234])


def test_a_large_function_is_measured_by_products_and_on_the_safe_side():
    curvatures = np.linspace(0.5, 7, 3000)
    found = constants(optim.Noisy(lambda x: (curvatures * x * x).sum() / 2, 1.0), np.zeros(3000))
    assert 7 - 1e-9 <= found.L == found.L_max < 7.01
    assert 0.49 < found.mu <= 0.5 + 1e-9


def test_negative_and_zero_curvature():
    assert dict(constants(lambda x: x["a"] ** 2 - 3 * x["b"] ** 2, {"a": 1, "b": 1})) == pytest.approx(
        {"L": 6, "L_max": 6, "mu": 0}
    )
    assert dict(constants(lambda x: x.sum(), np.ones(3))) == {"L": 0, "L_max": 0, "mu": 0}
    assert constants(optim.LinearSum(losses.squared, X[:, [0, 1, 1]], Y)).mu == 0


def test_small_integers_do_not_overflow():
    assert constants(optim.LinearSum(losses.squared, np.full((3, 2), 200, np.uint8), np.ones(3))).L_max == 80_000


def test_a_stream_is_judged_by_a_sample():
    stream = optim.Stream(lambda w, X: (X @ w) ** 2 / 2, lambda rng, n: (rng.normal(size=(n, 2)) * [1, 3],))
    found = constants(stream, np.zeros(2))
    assert (found.L, found.mu) == pytest.approx((9, 1), rel=0.1)


@pytest.mark.parametrize("loss", [losses.logistic, losses.poisson])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_the_smoothness_of_rows_does_not_copy_the_data(loss, form):
    data = np.ones((100_000, 50))
    problem = optim.LinearSum(loss, form(data), np.ones(100_000), intercept=True)
    tracemalloc.start()
    try:
        assert constants(problem).L_max == pytest.approx(51 if loss is losses.poisson else 51 / 4)
        assert tracemalloc.get_traced_memory()[1] < data.nbytes / 4
    finally:
        tracemalloc.stop()


def test_refusals():
    with pytest.raises(ValueError, match=r"constants\(problem, x\)"):
        constants(lambda x: x**4)
    with pytest.raises(ValueError, match="not finite"):
        dict(constants(mg.sqrt, -1.0))
    with pytest.raises(ValueError, match="read only once"):
        constants(optim.Stream(lambda w, y: w * y, iter([(Y,)])), 0.0)
