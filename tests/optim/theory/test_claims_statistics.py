"""Confidence intervals cover the truth as often as they say, and optimization only matters down to estimation error."""

import numpy as np
import pytest
from scipy.special import expit

import optim
from optim.schedules import power


def test_the_sandwich_covers_under_noise_of_unequal_variance():
    rng, truth, covered, naive = np.random.default_rng(0), np.array([1.0, -2.0]), [], []
    for _ in range(300):
        X = rng.normal(size=(400, 2))
        y = X @ truth + X[:, 0] * rng.normal(size=400)
        result = optim.minimize(optim.LinearSum(optim.losses.squared, X, y), np.zeros(2), optim.Newton())
        low, high = optim.confidence_interval(result)
        covered.append((low <= truth) & (truth <= high))
        naive.append(abs(result.x[0] - 1) <= 1.96 * np.sqrt(2 * result.value * np.linalg.inv(X.T @ X)[0, 0]))
    np.testing.assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.035)
    assert np.mean(naive) < 0.85


def coverage(problem, truth, steps, level=0.95, **options):
    method = optim.Averaged(optim.SGD(power(0.5, 0.505)))
    result = optim.minimize(problem, np.zeros_like(truth), method, steps=steps, **options)
    low, high = optim.confidence_interval(result, level)
    return np.mean((low <= truth) & (truth <= high))


def test_random_scaling_covers_over_500_runs():
    # The runs go side by side: each coordinate is a regression on a column of its own.
    def sample(rng, n):
        X = rng.standard_normal((n, 500))
        return X, X + rng.standard_normal((n, 500))

    problem = optim.Stream(lambda w, X, y: optim.losses.squared(X * w, y), sample)
    assert coverage(problem, np.ones(500), 20_000) == pytest.approx(0.94, abs=0.03)


@pytest.mark.parametrize("sampling", ["replace", "shuffle"])
def test_random_scaling_covers_after_one_pass_over_a_finite_sum(sampling):
    rows = np.random.default_rng(0).standard_normal((3000, 1500), np.float32)
    problem = optim.FiniteSum(lambda m, y: ((m - y) ** 2).sum(axis=1) / 2, rows)
    assert coverage(problem, np.zeros(1500), 3000, level=0.8, sampling=sampling) == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize("n", [10, 100])
def test_the_excess_risk_of_the_mean_is_its_variance_over_2n(n):
    rows = np.random.default_rng(0).exponential(2.0, (n, 5000))  # of mean 2 and variance 4
    problem = optim.FiniteSum(lambda m, y: ((m - y) ** 2).sum(axis=1) / 2, rows)
    fitted = optim.minimize(problem, np.zeros(5000), optim.LBFGS()).x
    assert np.mean((fitted - 2) ** 2 / 2) == pytest.approx(4 / (2 * n), rel=0.07)


def test_nothing_is_gained_by_optimizing_below_the_estimation_error():
    rng, truth = np.random.default_rng(0), np.linspace(-1, 1, 10)
    X = rng.normal(size=(20_500, 10))
    y = rng.random(len(X)) < expit(X @ truth)
    train, test = (optim.LinearSum(optim.losses.logistic, X[part], y[part]) for part in (np.s_[:500], np.s_[500:]))
    run = optim.minimize(train, np.zeros(10), optim.GD(), tol=1e-8, validation=test, record=1000).history
    optimization, excess = run["value"] - run["value"][-1], run["validation"] - test(truth)
    estimation = excess[-1]
    assert optimization[-2] < 1e-10 < 1e-3 < estimation
    assert excess[0] > 10 * estimation
    assert excess[np.argmax(optimization < estimation / 10)] < 1.5 * estimation


@pytest.mark.filterwarnings("error::optim.ConvergenceWarning")
def test_fitting_random_signs_bounds_the_uniform_deviation_and_the_estimation_error():
    # The loss (1 + ⟨w, z⟩)/2 lies in [0, 1] for ‖w‖ ≤ 1 and ‖z‖ ≤ 1. Its risk is (1 + ⟨w, E z⟩)/2.
    rng, n, centre = np.random.default_rng(0), 200, np.array([0.1, 0, 0, 0, 0])
    loss = lambda w, z: (1 + z @ w) / 2

    def fit(loss, *arrays):
        return optim.minimize(optim.FiniteSum(loss, *arrays, penalty=optim.Ball(1.0)), np.zeros(5), optim.GD(1e3))

    complexities, deviations, errors = [], [], []
    for _ in range(40):
        z, signs = centre + rng.choice([-0.4, 0.4], (n, 5)), rng.choice([-1.0, 1.0], n)
        complexities.append(-fit(lambda w, z, s: -s * loss(w, z), z, signs).value)
        assert complexities[-1] == pytest.approx((signs.mean() + np.linalg.norm(signs @ z) / n) / 2)
        deviations.append(-fit(lambda w, z: loss(w, z) - loss(w, centre), z).value)
        errors.append((fit(loss, z).x @ centre + 0.1) / 2)
    assert np.mean(complexities) / 2 < np.mean(deviations) <= 2 * np.mean(complexities)
    assert np.quantile(errors, 0.9) <= 4 * np.mean(complexities) + np.sqrt(2 * np.log(2 / 0.1) / n)
