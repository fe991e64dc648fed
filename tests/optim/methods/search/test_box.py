"""L-BFGS and Newton within bounds."""

import numpy as np
import pytest
import scipy.optimize

import minigrad as mg
import optim
from optim.methods.search import box
from optim.methods.search.quasi_newton import Pair, Recent, compact_hessian, two_loops

both = pytest.mark.parametrize("method", [optim.LBFGS(), optim.BFGS(), optim.Newton()], ids=repr)


def quadratic(rng, size, condition):
    Q = np.linalg.qr(rng.normal(size=(size, size)))[0]
    A, b = Q * np.geomspace(1, condition, size) @ Q.T, rng.normal(size=size) * condition**0.5
    return lambda x: x @ A @ x / 2 - b @ x, -rng.random(size), rng.random(size)


def nonnegative(rng):
    A, b = rng.random((60, 30)), rng.normal(5, size=60)
    return lambda x: ((A @ x - b) ** 2).sum(), np.zeros(30), np.full(30, np.inf)


def entropy(rng):
    B, c = rng.normal(size=(10, 30)), rng.normal(size=10)
    return lambda x: (x * mg.log(x)).sum() + ((B @ x - c) ** 2).sum(), np.full(30, 1e-9), np.full(30, 0.6)


def rosenbrock(rng):
    return lambda x: (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum(), np.zeros(8), rng.uniform(0.3, 2, 8)


def straight(rng):
    slope = rng.normal(size=8)
    return lambda x: slope @ x, -100 * rng.random(8), rng.random(8)


PROBLEMS = [lambda rng: quadratic(rng, 30, 1e4), lambda rng: quadratic(rng, 600, 30), nonnegative, entropy]
PROBLEMS += [rosenbrock, straight]


@both
@pytest.mark.parametrize("make", PROBLEMS)
def test_they_reach_the_optimum_of_lbfgsb_in_at_most_twice_its_steps(method, make):
    f, low, high = make(np.random.default_rng(0))
    if method == optim.BFGS() and len(low) > 100:
        f, low, high = quadratic(np.random.default_rng(0), 100, 30)  # its steps on a bound cost d³
    x0, options = np.full(len(low), 0.25), {"ftol": 0, "gtol": 1e-8}
    peer = scipy.optimize.minimize(mg.value_and_grad(f), x0, jac=True, bounds=np.c_[low, high], options=options)
    result = optim.minimize(f, x0, method, bounds=(low, high), jit=False)
    assert result.status == "converged" and result.steps <= 2 * peer.nit
    assert result.value == pytest.approx(peer.fun, rel=1e-10)
    np.testing.assert_array_equal((result.x == low) | (result.x == high), (peer.x == low) | (peer.x == high))


@both
@pytest.mark.parametrize("factor", [1e-20, 1e20])
def test_the_units_of_f_and_x_do_not_matter(method, factor):
    units = np.array([1e-9, 1e6])
    f = lambda x: factor * (100 * (x[1] / units[1] - (x[0] / units[0]) ** 2) ** 2 + (1 - x[0] / units[0]) ** 2)
    result = optim.minimize(f, [-1.2, 1] * units, method, bounds=(-2 * units, [0.5, 2] * units))
    assert result.status == "converged"
    np.testing.assert_allclose(result.x / units, [0.5, 0.25], rtol=1e-6)


@both
@pytest.mark.parametrize(
    "f, low, high, solution",
    [
        (lambda x: (x - 0.01 * mg.log(x)).sum(), 0, None, [0.01, 0.01]),  # infinite on the bound
        (lambda x: mg.sqrt(x[0]) + (x[1] - 3) ** 2, 0, None, [0, 3]),  # an infinite slope there
        (lambda x: (x[0] - x[1]) ** 2 + x[1] ** 2, [4, None], [4, None], [4, 2]),  # a fixed variable
        (lambda x: x @ x, 2, 2, [2, 2]),
        (lambda x: -(x @ x), -1, 3, [3, 3]),
    ],
)
def test_awkward_bounds(method, f, low, high, solution):
    result = optim.minimize(f, np.ones(2), method, bounds=(low, high))
    assert result.status == "converged"
    np.testing.assert_allclose(result.x, solution, rtol=1e-7)


def test_newton_leaves_a_hilltop_on_a_bound_inwards():
    for low, high, solution in (0, None, 1), (None, 0, -1):
        result = optim.minimize(lambda x: (x * x - 1) ** 2, 0.0, optim.Newton(), bounds=(low, high))
        assert result.x == pytest.approx(solution)


@pytest.mark.parametrize("seed", range(20))
def test_the_step_is_the_minimum_of_the_model_in_the_box(seed):
    rng = np.random.default_rng(seed)
    A, b = rng.normal(size=(12, 12)) + 2, 5 * rng.normal(size=12)
    low, high = -rng.random(12) * (rng.random(12) < 0.6), rng.random(12)
    step = box.step_within((low, high), -A.T @ b, *box.dense(A.T @ A, np.ones(12)), 100)
    np.testing.assert_allclose(step, scipy.optimize.lsq_linear(A, b, (low, high), method="bvls").x, atol=1e-9)


def test_the_compact_hessian_inverts_the_two_loops():
    rng = np.random.default_rng(0)
    diagonal, v, free = rng.random(6) + 0.1, rng.normal(size=6), np.arange(6) % 3 > 0
    pairs = [
        Pair(s / np.sqrt(s @ y), y / np.sqrt(s @ y)) for s in rng.normal(size=(8, 6)) for y in [s * (1 + rng.random(6))]
    ]
    pairs[0] = Pair(np.zeros(6), np.zeros(6))
    hessian = np.linalg.inv([two_loops(unit, pairs, lambda v: diagonal * v) for unit in np.eye(6)])
    times, solve = compact_hessian(Recent(diagonal, tuple(pairs)))
    np.testing.assert_allclose(times(v), hessian @ v)
    np.testing.assert_allclose(solve(free, v)[free], np.linalg.solve(hessian[np.ix_(free, free)], v[free]))
