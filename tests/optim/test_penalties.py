"""Constraints and penalties lead every method that takes them to the optimum."""

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import optim
from optim import losses

rng = np.random.default_rng(0)
X = rng.normal(size=(30, 4))
Y = X @ [0.9, -0.6, 0.4, 0.0] + 0.1 * rng.normal(size=30)
STRENGTHS = np.array([0.0, 0.1, 2.0, 0.1])


class PositivePart(optim.Penalty):
    def value(self, x):
        return sum(0.2 * np.maximum(w, 0).sum() for w in x)

    def prox(self, x, step):
        return [w - np.clip(w, 0, 0.2 * step) for w in x]


def reference(above=0.0, below=0.0, constraint=None, is_signed=True):
    """By SLSQP, with w split into its positive and its negative part."""
    f = lambda v: np.mean((X @ (v[:4] - v[4:]) - Y) ** 2) / 2 + np.sum(above * v[:4] + below * v[4:])
    constraints = [{"type": constraint, "fun": lambda v: 1 - v.sum()}] if constraint else []
    bounds = [(0, None)] * 4 + [(0, None if is_signed else 0)] * 4
    found = scipy.optimize.minimize(f, np.zeros(8), method="SLSQP", bounds=bounds, constraints=constraints, tol=1e-15)
    return found.x[:4] - found.x[4:], found.fun


CASES = {
    "Simplex": (optim.Simplex(), {"constraint": "eq", "is_signed": False}),
    "L1Ball": (optim.L1Ball(1), {"constraint": "ineq"}),
    "L1 by entry": (optim.L1(STRENGTHS), {"above": STRENGTHS, "below": STRENGTHS}),
    "one's own": (PositivePart(), {"above": 0.2}),
}


@pytest.mark.parametrize("method", [None, optim.GD(0.5), optim.SAGA()], ids=repr)
@pytest.mark.parametrize("name", CASES)
def test_the_optimum_is_that_of_slsqp(name, method):
    penalty, options = CASES[name]
    problem = optim.LinearSum(losses.squared, X, Y, penalty=penalty)
    result = optim.minimize(problem, np.ones(4), method, batch_size=10 if method == optim.SAGA() else None, jit=False)
    x, value = reference(**options)
    assert result.status == "converged"
    assert_allclose([result.value, problem(result.x), *result.x], [value, value, *x], atol=1e-6)


def test_levenberg_marquardt_takes_l1_by_entry_within_bounds():
    problem = optim.LeastSquares(lambda w, X, y: X @ w - y, X, Y, penalty=optim.L1(STRENGTHS))
    result = optim.minimize(problem, np.ones(4), bounds=(0, None), jit=False)
    assert result.method == optim.LevenbergMarquardt()
    assert_allclose(result.x, reference(STRENGTHS, is_signed=False)[0], atol=1e-6)


def test_a_simplex_spans_the_leaves_and_outlasts_large_numbers():
    a, b = optim.Simplex(2).prox([np.float32([1e17, 0]), np.array(float(np.float32(1e17)))], 0.0)
    assert (a.tolist(), b.item(), a.dtype) == ([1, 0], 1, np.float32)


class NoStep(PositivePart):
    def prox(self, x, step):
        return super().prox(x, 1.0)


class NoProx(optim.Penalty):
    def value(self, x):
        return 1.0


@pytest.mark.parametrize(
    "penalty, method, message",
    [
        (optim.L1([1, 2]), None, r"shape \(2,\).*\(4,\)"),
        (NoStep(), None, "scale with the step"),
        (NoProx(), None, "both value"),
        (optim.Simplex(), optim.LBFGS(), "cannot honour"),
        (PositivePart(), optim.SGD(0.1, momentum=0.9), "cannot honour"),
    ],
)
def test_what_cannot_work_is_refused(penalty, method, message):
    with pytest.raises((ValueError, TypeError), match=message):
        optim.minimize(optim.LinearSum(losses.squared, X, Y, penalty=penalty), np.zeros(4), method)
