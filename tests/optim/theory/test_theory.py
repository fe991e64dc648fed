"""The formulas of `bound` and `drift`, and what they refuse. The test_claims files hold them against runs."""

import numpy as np
import pytest
import scipy.sparse
from scipy.linalg import solve_continuous_lyapunov

import optim
from optim import GD, SGD, SVRG, AcceleratedSGD, Averaged, AveragedAccelerated, Nesterov
from optim.theory import bound, constants, drift


@pytest.mark.parametrize(
    "method, known, expected",
    [
        (GD(0.25), {"L": 2, "D": 3}, 9 / (2 * 0.25 * 10)),
        (GD(), {"L": 2, "mu": 1, "gap": 5}, 5 / 2**10),
        (GD(), {"L": 2, "mu": 1, "D": 3}, 9 / 2**10),
        (GD(), {"L": 2, "mu": 1e-6, "D": 3}, 0.9),
        (GD(0.75), {"on": "gradient", "L": 2, "gap": 5}, 5 / (10 * 0.75 * 0.25)),
        (Nesterov(0.5, alpha=4), {"L": 2, "D": 3}, 9 * 9 / 12**2),
        (Nesterov(mu=0.5), {"L": 2, "D": 2, "gap": 3}, (3 + 1) / 2**10),
        (SGD(0.25), {"L": 2, "mu": 2, "gap": 5, "sigma": 3, "delta": 1}, 5 / 2**10 + 9 / 8),
        (Averaged(SGD(0.5)), {"L": 2, "D": 3, "sigma": 2}, (9 + 4 * 11 / 4) / 11),
        (Averaged(SGD(lambda k: 0.5 if k < 1 else 0.1), "lr"), {"L": 2, "D": 3, "sigma": 2}, (9 + 4 * 0.35) / 3),
        (Averaged(SGD(0.1)), {"R2": 2, "D": 3, "sigma": 2, "d": 5}, 4 * 4 * 5 / 10 + 4 * 9),
        (Averaged(SGD(0.4)), {"R2": 0.5, "D": 3, "sigma": 2, "a": 2, "trace": 5, "r": 0.25}, 16 + 18),
        (AveragedAccelerated(0.5), {"L": 2, "D": 3, "tau": 2, "d": 5}, 8 * 4 * 5 / 11 + 36 * 9 * 2 / 121),
        (SVRG(0.1, 3), {"L_max": 1, "mu": 0.5, "gap": 5}, 5 * 0.95**3),
        (SVRG(0.25, 3), {"on": "gradient", "L_max": 1, "gap": 5, "batch_size": 3}, 10 / (0.25 * 9)),
        (SGD(0.25), {"on": "gradient", "L": 2, "gap": 5, "sigma": 2, "delta": 1}, (5 + 10 / 4) / (10 * 0.25 * 0.5)),
        (SGD(lambda k: 0.5 if k < 1 else 0.1), {"on": "gradient", "L": 2, "gap": 5, "sigma": 2}, 6.36 / 1.06),
        # With these steps on x²/2, xₖ is the mean of k noises.
        (SGD(lambda k: 1 / (k + 1)), {"L": 1, "mu": 1, "gap": 5, "sigma": 3}, 9 / (2 * 10)),
        (SGD(0.5), {"L": 2, "D": 3, "sigma": 0}, 9 / 10),
        (SGD(0.5), {"L": 2, "D": 3, "sigma": lambda k: 2.0 * (k == 4)}, (9 + 1 + 2 * 2.5) / 10),
        (AcceleratedSGD(0.5), {"L": 2, "D": 2, "sigma": lambda k: 2.0 * (k == 3)}, (5 + 9 * 2) / 36),
        (Averaged(SVRG(0.1, 3)), {"L_max": 1, "D": 3, "batch_size": 2}, 9 / (0.2 * 11 * 0.8)),
    ],
)
def test_each_bound_after_ten_steps(method, known, expected):
    assert bound(method, 10, **known) == pytest.approx(expected)
    curve = bound(method, np.arange(12).reshape(3, 4), **known)
    assert curve[2, 2] == pytest.approx(expected)
    assert np.all(curve > 0)


@pytest.mark.parametrize(
    "method, known, reason",
    [
        (GD(0.6), {"L": 2, "D": 1}, "at most 1/L = 0.5"),
        (GD(1.0), {"on": "gradient", "L": 2, "gap": 1}, "below 2/L"),
        (GD(0.1), {"L": 2}, "needs D"),
        (GD(0.1), {"L": 2, "D": 1, "sigma": 1}, "exact gradients"),
        (GD(0.1), {"L": 2, "mu": 0, "gap": 1}, "mu > 0"),
        (GD(0.1), {"L": 2, "mu": 3, "gap": 1}, "cannot exceed"),
        (GD(0.1), {"L": -2, "D": 1}, "positive"),
        (GD(lambda k: 0.1), {"L": 2, "D": 1}, "constant step"),
        (Nesterov(0.1, alpha=2), {"L": 2, "D": 1}, "alpha >= 3"),
        (Nesterov(0.1, mu=1), {"L": 2, "D": 1, "mu": 0.5}, "no larger"),
        (SGD(0.1), {"L": 2, "mu": 1, "gap": 1}, "needs sigma"),
        (SGD(0.1, momentum=0.9), {"L": 2, "mu": 1, "gap": 1, "sigma": 1}, "without momentum"),
        (Averaged(SGD(lambda k: 0.1 / (k + 1))), {"L": 2, "D": 1, "sigma": 1}, 'weights="lr"'),
        (Averaged(optim.Adam()), {"L": 2, "D": 1, "sigma": 1}, "plain steps"),
        (Averaged(SGD(0.1)), {"R2": 2, "D": 1, "sigma": 1, "d": 5, "r": 0.75}, "r <= 1/2"),
        (AveragedAccelerated(0.1, momentum=0.5), {"L": 2, "D": 1, "tau": 1, "d": 5}, "momentum=1"),
        (SVRG(0.3, 100), {"L_max": 1, "mu": 0.5, "gap": 1}, "at most"),
        (SGD(0.6), {"on": "gradient", "L": 2, "gap": 1, "sigma": 1, "delta": 1}, "a step below .* = 0.5"),
        (SGD(lambda k: 3 / (k + 1)), {"L": 1, "mu": 1, "gap": 1, "sigma": 1}, "at most .* = 2"),
        (SGD(0.6), {"L": 2, "D": 1, "sigma": lambda k: 0.5**k}, "at most .* = 0.5"),
        (SGD(0.1), {"L": 2, "D": 1, "sigma": lambda k: 3 - k}, "sigma must be finite and not negative"),
        (SGD(), {"L": 2, "D": 1, "sigma": 1}, "a step, given as"),
        (AcceleratedSGD(0.1), {"L": 2, "D": 1, "sigma": 1, "delta": 1}, "delta = 0"),
        (AcceleratedSGD(optim.schedules.warmup(0.1, 5)), {"L": 2, "D": 1, "sigma": 1}, "never grow"),
        (Averaged(SVRG(0.1, 6)), {"L_max": 1, "D": 1}, r"2η\(J − 1\) < b"),
        (Averaged(SVRG(2.0, 2)), {"L_max": 1, "D": 1, "batch_size": 100}, "at most 1/L_max"),
        (optim.Adam(), {"L": 2, "D": 1}, "no bound"),
        (optim.LBFGS(), {"L": 2, "D": 1}, "no bound"),
    ],
)
def test_a_bound_is_refused_with_the_reason(method, known, reason):
    with pytest.raises(ValueError, match=reason):
        bound(method, 10, **known)


def test_bad_steps_and_unknown_constants_are_refused():
    for k in (-1, 0.5, np.nan):
        with pytest.raises(ValueError, match="step counts"):
            bound(GD(), k, L=1, D=1)
    with pytest.raises(TypeError, match="unknown constant 'radius'"):
        bound(GD(), 1, L=1, radius=1)


def test_only_a_sum_over_the_steps_limits_k():
    assert bound(SGD(1.0), 1e15, on="gradient", L=1, gap=1, sigma=1) == pytest.approx(1)
    with pytest.raises(ValueError, match="k of at most 10,000,000"):
        bound(SGD(optim.schedules.power(1, 0.5)), 1e15, on="gradient", L=1, gap=1, sigma=1)


def test_a_problems_constants_can_be_passed_as_they_are():
    problem = optim.LinearSum(optim.losses.squared, [[2.0, 0.0], [0.0, 1.0]], [1.0, 1.0])
    assert bound(GD(), 2, gap=1, **constants(problem)) == pytest.approx(0.75**2)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_the_drift_of_poisson_regression(form):
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(50, 2)), rng.poisson(2, 50), rng.uniform(1, 3, 50)
    problem = optim.LinearSum(optim.losses.poisson, form(X), y, weights, optim.L2(0.3), intercept=True)
    w, b = optim.minimize(problem, (np.zeros(2), 0.0), optim.Newton()).x

    A, share, mean = np.column_stack([X, np.ones(50)]), weights / weights.mean(), np.exp(X @ w + b)
    H = (A.T * share * mean) @ A / 50 + np.diag([0.3, 0.3, 0])
    S = solve_continuous_lyapunov(H, np.cov(A.T * share * (mean - y), bias=True))
    third = A.T @ (share * mean * np.sum(A @ S * A, axis=1)) / 50
    np.testing.assert_allclose(np.append(*drift(problem, (w, b))), -np.linalg.solve(H, third) / 2, rtol=1e-9)


def test_drift_is_refused_where_it_has_no_meaning():
    X, y = np.ones((5, 2)), np.ones(5)
    with pytest.raises(TypeError, match="gradient noise"):
        drift(lambda x: x * x, 0.0)
    with pytest.raises(ValueError, match="singular"):
        drift(optim.LinearSum(optim.losses.squared, X, y), np.zeros(2))
    with pytest.raises(ValueError, match="smooth"):
        drift(optim.LinearSum(optim.losses.squared, X, y, penalty=optim.L1(1)), np.zeros(2))
    with pytest.raises(ValueError, match="at most 1000"):
        drift(optim.Noisy(lambda x: x @ x, 1.0), np.zeros(5000))
