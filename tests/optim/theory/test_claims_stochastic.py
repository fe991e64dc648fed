"""The rates of stochastic approximation.

Most problems here are sums over independent coordinates, so that one run holds thousands of
independent copies of a one-dimensional problem, and a mean over them is an expectation.
"""

import numpy as np
import pytest
from scipy.stats import norm

import minigrad as mg
import optim
from optim.schedules import power
from optim.theory import bound

COPIES = 2000


def bowl(x):
    return (x * x).sum() / 2


def expected(f, sigma, x0, method, k, of=None, copies=COPIES):
    """E f(xₖ), or the expectation of `of`, for each k."""
    monitor = {"mean": lambda x: float((of or f)(x)) / copies}
    run = optim.minimize(optim.Noisy(f, sigma), np.full(copies, x0), method, steps=max(k), record=k, monitor=monitor)
    return run.history["mean"][-len(k) :]


def slope(k, values):
    return np.polyfit(np.log(k), np.log(values), 1)[0]


def mean_squared_error(c, k):
    """Of Robbins-Monro on h(x) = x, with unit noise."""
    sample = lambda rng, n: (rng.standard_normal((n, 1000)),)
    monitor = {"error": lambda x: np.mean(x * x)}
    method = optim.SGD(power(c, 1))
    run = optim.find_root(lambda x, z: x + z, np.ones(1000), sample, method, steps=max(k), record=k, monitor=monitor)
    return run.history["error"][1:]


@pytest.mark.parametrize("c, rate", [(2, -1.0), (0.25, -0.5)])
def test_robbins_monro_has_the_rate_one_over_k_only_if_its_steps_are_large_enough(c, rate):
    k = [100, 300, 1000, 3000]
    assert slope(k, mean_squared_error(c, k)) == pytest.approx(rate, abs=0.05)


def test_robbins_monro_loses_a_logarithm_at_the_threshold():
    k = np.array([30, 300, 3000])
    growth = np.diff(k * mean_squared_error(0.5, list(k))) / np.log(10)
    np.testing.assert_allclose(growth, 0.25, atol=0.06)  # k·error grows as c²σ²·log k


def test_robbins_monro_needs_no_gradient_but_steps_that_sum_to_infinity_and_whose_squares_do_not():
    A, root = np.array([[1.0, 2.0], [-2.0, 1.0]]), np.array([3.0, -1.0])  # A is not symmetric
    h = lambda x, noise: A @ (x - root) + noise
    sample = lambda rng, n: (rng.standard_normal((n, 2)),)

    def worst_late_error(lr, seed=0):
        late = range(18_000, 20_001, 100)
        run = optim.find_root(h, np.zeros(2), sample, optim.SGD(lr), steps=20_000, record=late, seed=seed)
        return np.abs(run.history["x"][1:] - root).max()

    assert all(worst_late_error(power(1, 1, offset=3), seed) < 0.03 for seed in range(3))
    assert worst_late_error(power(1, 2, offset=3)) > 1
    assert worst_late_error(0.1) > 0.3


def test_robbins_monro_finds_a_quantile_from_a_stream():
    sample = lambda rng, n: (rng.standard_normal(n),)
    found = optim.find_root(lambda x, z: (z <= x) - 0.9, 0.0, sample, optim.SGD(power(6, 1, offset=10)), steps=20_000)
    error = np.sqrt(0.9 * 0.1 / 20_000) / norm.pdf(norm.ppf(0.9))  # that of the sample's own quantile
    assert abs(found.x - norm.ppf(0.9)) < 3 * error


@pytest.mark.parametrize("lr", [0.05, 0.3, 1.0])
def test_constant_step_sgd_falls_geometrically_to_a_floor(lr):
    k = np.array([1, 3, 10, 30, 100, 200])
    gaps = expected(bowl, 1.0, 3.0, optim.SGD(lr), list(k), copies=20_000)
    assert np.all(gaps <= 1.03 * bound(optim.SGD(lr), k, L=1, mu=1, gap=4.5, sigma=1))  # 3 errors of the mean
    decay = (1 - lr) ** (2 * k)
    np.testing.assert_allclose(gaps, 4.5 * decay + (1 - decay) * lr / (2 * (2 - lr)), rtol=0.04)


def test_the_floor_is_reached_so_half_of_it_is_no_bound():
    floor = bound(optim.SGD(1.0), 50, L=1, mu=1, gap=4.5, sigma=1)
    assert floor == 0.5
    assert expected(bowl, 1.0, 3.0, optim.SGD(1.0), [50], copies=20_000) == pytest.approx(floor, rel=0.03)


def test_noise_that_grows_with_the_gradient_needs_a_shorter_step():
    # G = (1 + 2z)x + e has σ = 1 and δ = 4.
    loss = lambda x, z, e: ((1 + 2 * z) * x * x / 2 + e * x).sum(axis=1)
    sample = lambda rng, n: tuple(rng.standard_normal((2, n, COPIES)))
    k, monitor = [1, 3, 10, 30], {"gap": lambda x: bowl(x) / COPIES}
    run = optim.minimize(
        optim.Stream(loss, sample), np.full(COPIES, 3.0), optim.SGD(0.2), steps=30, record=k, monitor=monitor
    )
    promised = bound(optim.SGD(0.2), k, L=1, mu=1, gap=4.5, sigma=1, delta=4)
    np.testing.assert_allclose(run.history["gap"][1:], promised, rtol=0.15)  # with this noise it is an equality
    with pytest.raises(ValueError, match="at most"):
        bound(optim.SGD(0.5), k, L=1, mu=1, gap=4.5, sigma=1, delta=4)


def test_vanishing_steps_find_small_gradients_without_convexity():
    f, squared_gradient = lambda x: (1 - mg.cos(x)).sum(), lambda x: (np.sin(x) ** 2).sum()
    k = np.array([100, 400, 1600])
    anytime = expected(f, 1.0, 2.5, optim.SGD(power(1, 0.5)), list(k), squared_gradient)
    horizon = [expected(f, 1.0, 2.5, optim.SGD(K**-0.5), [K], squared_gradient)[0] for K in k]
    # The descent lemma gives (2Δ₀ + Lσ²Σγᵢ²)/Σγᵢ, with Δ₀ < 2.
    promised = lambda lr, k: bound(optim.SGD(lr), k, on="gradient", L=1, gap=1 - np.cos(2.5), sigma=1)
    assert np.all(anytime <= promised(power(1, 0.5), k))
    assert np.all(promised(power(1, 0.5), k) <= (4 + 1 + np.log(k)) / np.sqrt(k))
    assert all(seen <= promised(K**-0.5, K) <= (4 + 1) / np.sqrt(K) for seen, K in zip(horizon, k))
    assert slope(k, anytime) == pytest.approx(-0.5, abs=0.06)
    assert slope(k, horizon) == pytest.approx(-0.5, abs=0.06)


@pytest.mark.parametrize("lr", [0.1, 1.0, 1.5])
def test_the_floor_of_the_gradient_is_reached(lr):
    # The chain starts in its stationary law, so every E‖∇f(xᵢ)‖² is the least.
    start = np.sqrt(lr / (2 - lr))
    seen = expected(bowl, 1.0, start, optim.SGD(lr), [10, 200], lambda x: (x * x).sum(), copies=20_000)
    promised = bound(optim.SGD(lr), 10**6, on="gradient", L=1, gap=start**2 / 2, sigma=1)
    np.testing.assert_allclose(seen, promised, rtol=0.04)


def test_the_average_weighted_by_the_steps_meets_its_bound():
    f = lambda x: (mg.sqrt(1 + x * x) - 1).sum()  # convex and 1-smooth, but not strongly convex
    method, k = optim.Averaged(optim.SGD(power(0.9, 0.5)), weights="lr"), [1, 10, 30, 100, 1000]
    ratios = expected(f, 1.0, 10.0, method, k) / bound(method, k, L=1, D=10, sigma=1)
    assert 0.7 < ratios.max() <= 1


@pytest.mark.parametrize("c, rate", [(2.0, -1.0), (0.2, -0.4)])
def test_under_pl_steps_of_c_over_k_give_one_over_k_if_c_is_large_enough(c, rate):
    k = [200, 600, 2000]
    assert slope(k, expected(bowl, 1.0, 1.0, optim.SGD(power(c, 1, offset=2)), k)) == pytest.approx(rate, abs=0.06)


@pytest.mark.parametrize("lr, sigma", [(power(3, 1, offset=2), 1.0), (power(0.2, 1), 1.0), (0.3, power(1, 0.5))])
def test_the_bound_for_a_schedule_is_exact_on_a_bowl(lr, sigma):
    k, method = [1, 3, 10, 100, 300], optim.SGD(lr)
    gaps = expected(bowl, sigma, 3.0, method, k, copies=10_000)
    np.testing.assert_allclose(gaps, bound(method, k, L=1, mu=1, gap=4.5, sigma=sigma), rtol=0.05)


def test_steps_of_c_over_k_meet_their_bound_under_pl_without_convexity():
    f = lambda x: (x * x + 3 * mg.sin(x) ** 2).sum()  # 8-smooth
    grid = np.linspace(0.01, 20, 20_000)
    mu = np.min((2 * grid + 3 * np.sin(2 * grid)) ** 2 / (2 * (grid**2 + 3 * np.sin(grid) ** 2)))
    c, k = 1 / mu, [1, 10, 100, 1000]
    method = optim.SGD(power(c, 1, offset=8 * c))
    promised = lambda k: bound(method, k, L=8, mu=mu, gap=float(f(np.array(3.0))), sigma=2)
    assert np.all(expected(f, 2.0, 3.0, method, k) <= promised(k))
    assert 10**5 * promised(10**5) == pytest.approx(8 * c**2 * 4 / (2 * (2 * mu * c - 1)), rel=0.01)  # Chung's limit


@pytest.mark.parametrize("sampling", ["replace", "shuffle"])
@pytest.mark.parametrize("b", [1, 5, 10, 20])
def test_the_variance_of_a_minibatch(sampling, b):
    # With a step of 1 on ½(x − y)², each iterate is the mean of the last batch.
    n, steps = 20, 1500
    y = np.linspace(-1, 1, n)
    problem = optim.FiniteSum(lambda x, y: (x - y) ** 2 / 2, y)
    options = {"steps": steps, "batch_size": b, "sampling": sampling, "record": range(steps + 1)}
    means = optim.minimize(problem, 0.0, optim.SGD(1.0), **options).history["x"][1:]
    factor = 1 / b if sampling == "replace" else (n - b) / (b * (n - 1))
    assert np.mean(means**2) == pytest.approx(factor * y.var(), rel=0.12, abs=1e-20)


def spread_out(method, sigma, k):
    """The gap of a quadratic that has curvature at every scale, so that no rate is linear."""
    curvatures = np.logspace(-8, 0, 400)
    f = lambda x: (curvatures * x * x).sum() / 2
    return expected(f, sigma, 1.0, method, k, copies=400)


def test_with_vanishing_noise_a_constant_step_keeps_the_deterministic_rates():
    k = [100, 200, 400, 800, 1600]
    plain = spread_out(optim.SGD(1.0), power(0.1, 1.1), k)  # Σkσₖ² is finite
    accelerated = spread_out(optim.AcceleratedSGD(1.0, alpha=4), power(0.1, 2.1), k)  # Σkσₖ is finite
    assert slope(k, plain) == pytest.approx(-1, abs=0.05)
    assert slope(k, accelerated) == pytest.approx(-2, abs=0.1)


@pytest.mark.parametrize("kind", [optim.SGD, optim.AcceleratedSGD])
@pytest.mark.parametrize("lr", [1.0, 0.3, power(1, 0.5)], ids=repr)
@pytest.mark.parametrize("sigma", [0.0, 0.5, power(2, 1.1), power(2, 2.1)], ids=repr)
def test_the_last_iterate_meets_its_bound_on_every_quadratic(kind, lr, sigma):
    # The second moments of (xₖ, xₖ₋₁) on hx²/2 follow a linear recursion, so the expectation is exact.
    h, at = np.logspace(-5, 0, 60), lambda schedule, i: schedule(i) if callable(schedule) else schedule
    now, cross, before, gaps = np.ones(60), np.ones(60), np.ones(60), []
    for i in range(300):
        beta, shrink = i / (i + 3) if kind is optim.AcceleratedSGD else 0, 1 - at(lr, i) * h
        a, b = shrink * (1 + beta), -shrink * beta
        noise = (at(lr, i) * at(sigma, i)) ** 2
        now, cross, before = a * a * now + 2 * a * b * cross + b * b * before + noise, a * now + b * cross, now
        gaps.append(np.max(h * now / 2))
    assert 0.1 < np.max(gaps / bound(kind(lr), np.arange(1, 301), L=1, D=1, sigma=sigma)) <= 1


@pytest.mark.parametrize("kind, decay, rate", [(optim.SGD, 1.2, -1), (optim.AcceleratedSGD, 2.1, -2)])
def test_vanishing_noise_meets_a_bound_with_the_deterministic_rate(kind, decay, rate):
    f = lambda x: (0.01 * (mg.sqrt(1 + (100 * x) ** 2) - 1) / 100).sum()  # 1-smooth and nearly |x|/100: a hard case
    k, sigma = [1, 10, 30, 100, 300], power(0.1, decay)
    promised = lambda k: bound(kind(1.0), k, L=1, D=2, sigma=sigma)
    assert 0.3 < np.max(expected(f, sigma, 2.0, kind(1.0), k) / promised(k)) <= 1
    assert slope([10**4, 10**5], promised([10**4, 10**5])) == pytest.approx(rate, abs=0.01)


def test_acceleration_is_hurt_by_noise_that_stays():
    k = [100, 400, 1600]
    plain, accelerated = spread_out(optim.SGD(1.0), 0.01, k), spread_out(optim.AcceleratedSGD(1.0), 0.01, k)
    assert plain[-1] < plain[0]
    assert accelerated[-1] > 5 * accelerated[0]
    assert accelerated[-1] > 20 * plain[-1]


def iterates_for(gradients, method, x0):
    """The iterates when step k sees the gradient gradients[k]."""
    problem = optim.FiniteSum(lambda x, g: g @ x, gradients)
    steps = len(gradients)
    run = optim.minimize(problem, x0, method, steps=steps, batch_size=1, sampling="order", record=range(steps + 1))
    return run.history["x"][1:]


GRADIENTS = np.random.default_rng(0).normal(size=(20, 3)) * [1e-3, 100, 0]


def test_adagrad_follows_its_formula_and_a_zero_gradient_moves_nothing():
    method = optim.AdaGrad(0.3)
    found = iterates_for(GRADIENTS, method, np.ones(3))
    moves = 0.3 * GRADIENTS / (method.eps + np.sqrt(np.cumsum(GRADIENTS**2, axis=0)))
    np.testing.assert_allclose(found, 1 - np.cumsum(moves, axis=0), rtol=1e-11)
    assert np.all(found[:, 2] == 1)


@pytest.mark.parametrize("decay", [0, 0.1])
def test_adam_is_bias_corrected_from_the_first_step_and_its_decay_is_decoupled(decay):
    found = iterates_for(GRADIENTS, optim.Adam(0.3, (0.8, 0.9), 1e-8, decay), np.ones(3))
    x, m, v = np.ones(3), 0, 0
    for k, g in enumerate(GRADIENTS, 1):
        m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g * g
        x = x - 0.3 * (m / (1 - 0.8**k) / (1e-8 + np.sqrt(v / (1 - 0.9**k))) + decay * x)
        np.testing.assert_allclose(found[k - 1], x, rtol=1e-11)
    assert decay or np.all(found[:, 2] == 1)
