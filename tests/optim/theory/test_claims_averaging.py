"""Averaging for least squares, plain and accelerated. The excess risk is ‖Σ^½(θ − θ*)‖².

Each column of θ is one more copy of the problem, with noise of its own.
"""

import numpy as np
import pytest

import optim
from optim.theory import bound

d = 25
RANKS = np.arange(1, d + 1)
TARGET = np.full(d, d**-0.5)


def risks(problem, spectrum, method, k, copies, target=TARGET, seed=0):
    risk = lambda theta: np.mean(spectrum @ (theta - target[:, None]) ** 2)
    run = optim.minimize(
        problem, np.zeros((d, copies)), method, steps=max(k), record=k, monitor={"risk": risk}, seed=seed
    )
    return run.history["risk"][1:]


def regression(spectrum, sigma, copies, target=TARGET):
    def sample(rng, n):
        X = rng.standard_normal((n, d)) * np.sqrt(spectrum)
        return X, (X @ target)[:, None] + sigma * rng.standard_normal((n, copies))

    return optim.Stream(lambda theta, X, y: optim.losses.squared(X @ theta, y), sample)


def averaged_sgd(spectrum):
    R2 = spectrum.sum() + 2 * spectrum.max()
    return optim.Averaged(optim.SGD(1 / (4 * R2))), R2


def test_averaged_sgd_stays_below_variance_plus_bias_and_reaches_the_statistical_limit():
    spectrum, k = 1.0 / RANKS**2, [10, 100, 1000, 10_000, 100_000]
    method, R2 = averaged_sgd(spectrum)
    found = risks(regression(spectrum, 1.0, 32), spectrum, method, k, 32)
    for a in (1.5, 2, 4, 50):
        for r in (0, 0.25, 0.5):
            source = np.linalg.norm(spectrum ** (0.5 - r) * TARGET)
            assert np.all(
                found <= bound(method, k, R2=R2, sigma=1, D=source, r=r, a=a, trace=np.sum(spectrum ** (1 / a)))
            )
    assert k[-1] * found[-1] / d == pytest.approx(1.0, abs=3 * np.sqrt(2 / (32 * d)))  # a χ² over its degrees

    last_iterate = risks(regression(spectrum, 1.0, 32), spectrum, method.method, [10_000], 32)
    assert last_iterate > bound(method, 10_000, R2=R2, sigma=1, D=1, d=d)


def test_the_bound_is_meaningful_with_far_more_dimensions_than_rows():
    spectrum = 1.0 / np.arange(1, 5001) ** 2
    target = np.eye(1, 5000)[0] * 3

    def sample(rng, n):
        X = rng.standard_normal((n, 5000)) * np.sqrt(spectrum)
        return X, X @ target + rng.standard_normal(n)

    method, R2 = averaged_sgd(spectrum)
    stream = optim.Stream(lambda theta, X, y: optim.losses.squared(X @ theta, y), sample)
    theta = optim.minimize(stream, np.zeros(5000), method, steps=500).x
    promised = bound(method, 500, R2=R2, sigma=1, D=3, a=2, trace=np.sum(spectrum**0.5))
    assert spectrum @ (theta - target) ** 2 <= promised < spectrum @ target**2 / 4


def test_a_smoother_target_is_learned_faster():
    spectrum, k = 1.0 / RANKS**2, [300, 1000, 3000]
    method, _ = averaged_sgd(spectrum)
    rates = []
    for target in (RANKS**-0.5, RANKS**-2.5):  # at the edge of r = ½ and of r = 1
        runs = [risks(regression(spectrum, 0.0, 1, target), spectrum, method, k, 1, target, seed) for seed in range(16)]
        expected = [noiseless_risk(spectrum, target, method.lr, steps) for steps in k]
        assert np.all(np.abs(np.mean(runs, axis=0) - expected) < 4 * np.std(runs, axis=0, ddof=1) / np.sqrt(16))
        rates.append(np.polyfit(np.log(k), np.log(expected), 1)[0])
    assert np.round(2 * np.array(rates)).tolist() == [-2, -4]  # twice the rates 1/k and 1/k²


def noiseless_risk(spectrum, target, lr, k):
    """The exact expected risk of averaged SGD on Gaussian rows, from the recursion of the errors' second moments."""
    moments, total, rho = target**2, 0, 1 - lr * spectrum
    for i in range(k + 1):
        total += spectrum @ (moments * (1 + 2 * rho * (1 - rho ** (k - i)) / (1 - rho)))
        moments = rho**2 * moments + lr**2 * spectrum * (spectrum * moments + spectrum @ moments)
    return total / (k + 1) ** 2


def bias_and_variance(spectrum, momentum, k):
    """Each direction's share in the risk of the average, for steps of 1 and additive noise of covariance Σ."""
    start = np.array([-TARGET, np.ones(d)])  # the first error, and a unit of noise that has just struck
    errors, previous = [start], start * [[1], [0]]
    for _ in range(k):
        errors, previous = [*errors, (1 - spectrum) * (errors[-1] + momentum * (errors[-1] - previous))], errors[-1]
    sums = np.cumsum(errors, axis=0) / (k + 1)
    return spectrum * sums[-1, 0] ** 2, spectrum**2 * np.sum(sums[:-1, 1] ** 2, axis=0)


def additive(spectrum, tau, copies, assumed=None):
    """Gradients Σ(θ − θ*) plus noise of covariance τ²Σ. `assumed` stands in for Σ in the quadratic term."""
    quadratic = (spectrum if assumed is None else assumed)[:, None]

    def sample(rng, n):  # the products yx
        return ((spectrum * TARGET)[:, None] + tau * np.sqrt(spectrum)[:, None] * rng.standard_normal((n, d, copies)),)

    return optim.Stream(lambda theta, yx: (quadratic * theta * theta / 2 - yx * theta).sum(axis=(1, 2)), sample)


def test_averaged_accelerated_sgd_has_both_optimal_rates():
    spectrum, k, method = 1.0 / RANKS**3, [10, 100, 1000, 10_000], optim.AveragedAccelerated(1.0)
    quiet = risks(additive(spectrum, 0.0, 16), spectrum, method, k, 16)
    noisy = risks(additive(spectrum, 1.0, 16), spectrum, method, k, 16)
    assert np.all(quiet <= bound(method, k, L=1, D=1, tau=0, d=d))
    assert np.all(noisy <= bound(method, k, L=1, D=1, tau=1, d=d))
    bias, variance = bias_and_variance(spectrum, 1, 10_000)
    assert quiet[-1] == pytest.approx(bias.sum(), rel=1e-6)
    assert noisy[-1] == pytest.approx(bias.sum() + variance.sum(), abs=3 * np.sqrt(2 * variance @ variance / 16))

    plain = risks(additive(spectrum, 0.0, 16), spectrum, optim.Averaged(optim.SGD(1.0)), k, 16)
    assert plain[-1] == pytest.approx(bias_and_variance(spectrum, 0, 10_000)[0].sum(), rel=1e-6)
    assert plain[-1] > 10 * bound(method, 10_000, L=1, D=1, tau=0, d=d)


def test_an_estimated_covariance_leaves_a_floor():
    spectrum = 1.0 / RANKS**3
    problem = additive(spectrum, 0.0, 16, assumed=0.9 * spectrum)
    found = risks(problem, spectrum, optim.AveragedAccelerated(1.0), [3000, 10_000], 16)
    np.testing.assert_allclose(found, spectrum @ (TARGET / 0.9 - TARGET) ** 2, rtol=0.05)


def test_on_the_gradients_of_single_rows_it_diverges_and_so_refuses_a_linear_sum():
    spectrum, method = 1.0 / RANKS**2, optim.AveragedAccelerated(0.05)
    stream = regression(spectrum, 1.0, 1)
    with pytest.warns(RuntimeWarning, match="Diverged"):
        assert optim.minimize(stream, np.zeros((d, 1)), method, steps=5000).status == "diverged"
    with pytest.raises(ValueError, match="additive noise"):
        rows = optim.LinearSum(optim.losses.squared, *stream.sample(np.random.default_rng(0), 100))
        optim.minimize(rows, np.zeros((d, 1)), method, steps=100)
