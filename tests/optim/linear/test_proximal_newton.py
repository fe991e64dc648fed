"""The proximal Newton method, its Hessians and its inner lasso."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.linear_model import Ridge

import optim
from optim.linear import newton
from optim.linear.active_set import lasso_step
from optim.linear.passes import Passes
from optim.linear.quasi_newton import pool
from optim.problems.objective import Objective

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 6)) * (RNG.random((60, 6)) < 0.7)
LABELS = RNG.integers(3, size=60)
WEIGHTS = RNG.random(60)


@pytest.mark.parametrize("seed", range(20))
def test_the_lasso_step_is_the_best_over_all_sign_patterns(seed):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(6, 4)) + 3 * rng.normal(size=(6, 1))
    H, grad, x, l1 = A.T @ A, 3 * rng.normal(size=4), rng.normal(size=4) * [0, 0, 1, 1], np.array([1.0, 2, 3, 0])
    candidates = []
    for signs in map(np.array, product([-1, 0, 1], repeat=4)):
        point, face = np.zeros(4), signs != 0
        point[face] = np.linalg.solve(H[np.ix_(face, face)], (H @ x - grad - l1 * signs)[face])
        candidates.append(point)
    best = min(candidates, key=lambda p: grad @ (p - x) + (p - x) @ H @ (p - x) / 2 + l1 @ np.abs(p))
    assert_allclose(x + lasso_step(H, grad, x, l1), best, rtol=1e-7)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, lambda X: sparse.csr_array(X * (X > 2))])
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("is_small", [False, True])
def test_hessian_blocks_equal_those_of_autodiff(form, intercept, is_small, monkeypatch):
    if not is_small:
        monkeypatch.setattr("optim.linear.passes.SMALL", 0)
    problem = optim.LinearSum(optim.losses.cross_entropy, form(X), LABELS, WEIGHTS, intercept=intercept)
    objective = Objective(problem, (np.zeros((6, 3)), np.zeros(3)) if intercept else np.zeros((6, 3)))
    x, columns, rows = np.linspace(-1, 1, objective.size), np.array([3, 0, 5 + intercept]), np.array([4, 1])
    entries = lambda columns: (3 * columns[:, None] + np.arange(3)).ravel()
    whole, passes = objective.hessian(x), Passes(problem, (3,))
    assert_allclose(passes.hessian(x), whole, atol=1e-14)
    assert_allclose(passes.hessian(x, columns, rows), whole[np.ix_(entries(rows), entries(columns))], atol=1e-14)


@pytest.mark.parametrize("max_size", [0, 3000], ids=["diagonal", "hessian"])
@pytest.mark.parametrize("loss", [optim.losses.poisson, optim.losses.huber])
@pytest.mark.parametrize("penalty", [None, optim.ElasticNet(0.05, 0.01)])
def test_it_finds_what_gradient_descent_finds(loss, penalty, max_size, monkeypatch):
    monkeypatch.setattr(newton, "MAX_SIZE", max_size)
    problem, start = optim.LinearSum(loss, X, 2.0 * LABELS, WEIGHTS, penalty, intercept=True), (np.zeros(6), -3.0)
    result = optim.minimize(problem, start, optim.ProximalNewton(), tol=1e-10)
    expected = optim.minimize(problem, start, optim.GD(), tol=1e-10, jit=False)
    assert result.success and result.value == pytest.approx(expected.value)
    assert_allclose(np.append(*result.x), np.append(*expected.x), rtol=1e-6)


@pytest.mark.parametrize(
    "problem", [lambda w: w @ w, optim.LinearSum(optim.losses.squared, X, LABELS, penalty=optim.Ball(1.0))]
)
def test_other_problems_are_refused(problem):
    with pytest.raises(ValueError, match="needs a LinearSum with no constraint"):
        optim.minimize(problem, np.zeros(6), optim.ProximalNewton())


def test_tol_bounds_the_proximal_gradient_whatever_the_units():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 4)) * [1e4, 1e3, 1, 1]
    y = X @ [1e-4, 1e-3, 1, 0] + rng.logistic(size=200) > 0
    result = optim.minimize(optim.LinearSum(optim.losses.logistic, X, y, penalty=optim.L1(0.01)), np.zeros(4), tol=1e-3)
    moved = result.x - X.T @ (1 / (1 + np.exp(-X @ result.x)) - y) / 200
    norm = np.linalg.norm(result.x - np.sign(moved) * np.maximum(np.abs(moved) - 0.01, 0))
    assert isinstance(result.method, optim.ProximalNewton)
    assert result.success and norm <= 1e-3 and result.grad_norm == pytest.approx(norm, rel=1e-3, abs=1e-10)


@pytest.mark.parametrize("intercept", [False, True])
def test_the_pooled_hessian_is_exact_for_least_squares(intercept):
    problem = optim.LinearSum(optim.losses.squared, X + 1, X[:, :3] ** 2, WEIGHTS, optim.L2(0.1), intercept)
    objective = Objective(problem, (np.zeros((6, 3)), np.zeros(3)) if intercept else np.zeros((6, 3)))
    x = np.linspace(-1, 1, objective.size)
    assert_allclose(pool(Passes(problem, (3,)), x, 0.1).solve(objective.hvp(x, x)), x, atol=1e-9)


def test_many_classes_on_correlated_columns_take_few_steps(monkeypatch):
    rng = np.random.default_rng(0)
    A = rng.normal(size=(1500, 70)).cumsum(axis=1) + 5
    y = np.argmax(A @ rng.normal(size=(70, 50)) / 30 + rng.gumbel(size=(1500, 50)), axis=1)
    problem = optim.LinearSum(optim.losses.cross_entropy, A, y, penalty=optim.L2(0.01), intercept=True)
    start, options = (np.zeros((70, 50)), np.zeros(50)), {"tol": 1e-4, "steps": 150, "jit": False}
    assert optim.minimize(problem, start, optim.ProximalNewton(), **options).success
    monkeypatch.setattr(newton.Solver, "_may_pool", lambda *_: False)
    with pytest.warns(optim.ConvergenceWarning, match="budget"):
        optim.minimize(problem, start, optim.ProximalNewton(), **options)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("shape, intercept", [((300, 40), True), ((40, 300), True), ((40, 300), False)])
def test_conjugate_gradients_solve_sparse_ridge(shape, intercept, jit, monkeypatch):
    monkeypatch.setattr(newton, "MAX_SIZE", 0)
    rng, (n, d) = np.random.default_rng(0), shape
    A = sparse.random_array(shape, density=0.2, random_state=rng) * rng.lognormal(size=d)
    y, weights = rng.normal(3, size=n), rng.integers(3, size=n)
    problem = optim.LinearSum(optim.losses.squared, A, y, weights, optim.L2(1e-3), intercept)
    start = (np.zeros(d), 0.0) if intercept else np.zeros(d)
    result = optim.minimize(problem, start, optim.ProximalNewton(), tol=1e-12, jit=jit)
    exact = Ridge(1e-3 * weights.sum(), fit_intercept=intercept, solver="svd").fit(A.toarray(), y, weights)
    assert result.success and result.value == pytest.approx(problem(result.x), rel=1e-10)
    assert_allclose(result.x[0] if intercept else result.x, exact.coef_, atol=1e-8)


@pytest.mark.parametrize("max_size", [0, 3000])
@pytest.mark.parametrize("penalty", [optim.L2(0.01), optim.L1(0.01)], ids=repr)
def test_a_run_resumes_bit_for_bit_with_any_curvature(penalty, max_size, tmp_path, monkeypatch):
    monkeypatch.setattr(newton, "MAX_SIZE", max_size)
    problem = optim.LinearSum(optim.losses.cross_entropy, X, LABELS, penalty=penalty, intercept=True)
    start = np.zeros((6, 3)), np.zeros(3)
    run = lambda steps, **more: optim.minimize(problem, start, optim.ProximalNewton(), steps=steps, tol=0, **more)
    run(2, checkpoint=tmp_path / "run")
    assert np.array_equal(run(4, checkpoint=tmp_path / "run").x[0], run(4).x[0])
