"""Constant-step SGD as a Markov chain: it forgets, wanders and drifts, and Richardson cancels the drift."""

import tracemalloc

import numpy as np
import pytest
from scipy.special import expit

import minigrad as mg
import optim
from optim.theory import constants, drift

TRUTH = np.array([1.0, -1.0, 0.5, -0.5])


def sample(rng, n):
    X = rng.standard_normal((n, 4))
    return X, 1.0 * (rng.random(n) < expit(X @ TRUTH))


LOGISTIC = optim.Stream(lambda w, X, y: optim.losses.logistic(X @ w, y), sample)


def test_two_chains_on_the_same_rows_contract():
    X, y = sample(np.random.default_rng(0), 50)
    problem = optim.LinearSum(optim.losses.logistic, X, y, penalty=optim.L2(1.0))
    L, mu = constants(problem).L_max, constants(problem).mu
    lr, k = 0.1 / L, np.arange(0, 101, 20)
    chain = lambda x0, seed: optim.minimize(problem, x0, optim.SGD(lr), steps=100, record=k, seed=seed).history["x"]
    squared = np.mean([np.sum((chain(5 * TRUTH, s) - chain(-TRUTH, s)) ** 2, axis=1) for s in range(5)], axis=0)
    factors = (squared[1:] / squared[:-1]) ** (1 / 20)
    assert np.all(factors <= 1 - 2 * mu * lr * (1 - lr * L))
    assert np.all(factors >= 1 - 3 * mu * lr)


def test_the_iterates_wander_at_a_distance_of_root_gamma():
    # For a well-specified logistic model C = H, so HS + SH = C gives S = I/2, and E‖θ − θ*‖² = γd/2.
    for lr in (1 / 16, 1 / 64):
        steps = round(6000 / lr)
        path = optim.minimize(LOGISTIC, TRUTH, optim.SGD(lr), steps=steps, record=500).history["x"]
        assert np.mean(np.sum((path - TRUTH) ** 2, axis=1)) == pytest.approx(2 * lr, rel=0.15)


def test_for_least_squares_the_average_has_no_drift():
    def skewed(rng, n):
        X = rng.uniform(0, 1, (n, 4))
        return X, X @ TRUTH + rng.exponential(1, n) - 1

    problem = optim.Stream(lambda w, X, y: optim.losses.squared(X @ w, y), skewed)
    assert not drift(problem, TRUTH).any()
    result = optim.minimize(problem, TRUTH, optim.Averaged(optim.SGD(0.25)), steps=1_000_000)
    assert np.linalg.norm(result.x - TRUTH) < 0.02


def test_a_noisy_function_drifts_away_from_its_steep_side():
    f = lambda x: (mg.exp(x) - x).sum()
    predicted = drift(optim.Noisy(f, 1.0), np.zeros(1))
    average = optim.minimize(optim.Noisy(f, 1.0), np.zeros(500), optim.Averaged(optim.SGD(0.05)), steps=10_000).x
    assert average.mean() == pytest.approx(0.05 * predicted[0], rel=0.12)


@pytest.fixture(scope="module")
def delta():
    return drift(LOGISTIC, TRUTH)


def miss(method, steps=8_000_000):
    return optim.minimize(LOGISTIC, np.zeros(4), method, steps=steps).x - TRUTH


def test_the_average_misses_by_gamma_times_the_drift(delta):
    assert np.linalg.norm(delta) == pytest.approx(0.687, abs=0.01)
    error = miss(optim.Averaged(optim.SGD(1 / 16)))
    assert np.linalg.norm(error) == pytest.approx(0.043, abs=0.003)
    assert np.linalg.norm(error - delta / 16) < 0.005


def test_richardson_cancels_the_drift_order_by_order():
    sgd = optim.SGD(1 / 8)
    assert np.linalg.norm(miss(optim.Averaged(sgd))) == pytest.approx(0.090, abs=0.004)
    assert np.linalg.norm(miss(optim.Richardson(sgd))) == pytest.approx(0.011, abs=0.003)
    assert np.linalg.norm(miss(optim.Richardson(sgd, chains=3))) < 0.005  # the sampling error is about 0.002


def test_richardson_runs_in_constant_memory():
    method, peaks = optim.Richardson(optim.SGD(1 / 8), chains=3), []
    miss(method, 800_000)  # compiling is not part of the run
    for steps in (800_000, 8_000_000):
        tracemalloc.start()
        try:
            miss(method, steps)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
    assert peaks[1] < 30e6  # the rows alone would take 320 MB
