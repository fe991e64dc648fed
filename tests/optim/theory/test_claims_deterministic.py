"""The rates of gradient descent and of Nesterov's method, on problems where they are close to tight."""

import numpy as np
import pytest
from scipy.special import j1

import minigrad as mg
import optim
from optim.theory import bound


def history(f, x0, method, steps, **options):
    return optim.minimize(f, x0, method, steps=steps, tol=0, record=range(steps + 1), **options).history


def quadratic(curvatures):
    return lambda x: (curvatures * x * x).sum() / 2


def huber(width):
    """Convex and 1-smooth, with a slope of `width` away from its minimum 0: the worst case of GD."""
    return lambda x: mg.where(mg.abs(x) <= width, x * x / 2, width * (mg.abs(x) - width / 2))


def slope(k, values):
    return np.polyfit(np.log(k), np.log(values), 1)[0]


@pytest.mark.parametrize("lr", [0.3, 1.0, 1.9])
def test_gd_finds_a_small_gradient_without_convexity(lr):
    f = lambda x: (1 - mg.cos(x)).sum()
    run = history(f, np.array([3.0, 0.5, -2.0]), optim.GD(lr), 100)
    least = np.minimum.accumulate(run["grad_norm"] ** 2)[:-1]
    assert np.all(least <= bound(optim.GD(lr), run["step"][1:], on="gradient", L=1, gap=run["value"][0]))

    # On x²/2 the first step meets the bound up to the factor γ(2 − γ).
    first = history(quadratic(1.0), 1.0, optim.GD(lr), 1)
    promised = bound(optim.GD(lr), 1, on="gradient", L=1, gap=0.5)
    assert first["grad_norm"][0] ** 2 / promised == pytest.approx(lr * (2 - lr))
    assert first["value"][0] - first["value"][1] == pytest.approx(lr * (1 - lr / 2))


@pytest.mark.parametrize("lr", [0.25, 1.0])
@pytest.mark.parametrize("k", [10, 100])
def test_gd_on_a_convex_function_is_within_a_factor_two_of_its_bound(lr, k):
    run = history(huber(1 / (2 * k * lr + 1)), 1.0, optim.GD(lr), k)
    assert np.all(run["value"] <= bound(optim.GD(lr), run["step"], L=1, D=1))
    assert run["value"][-1] == pytest.approx(1 / (4 * k * lr + 2))  # Drori and Teboulle (2014)


def test_gd_with_backtracking_keeps_the_rate_of_half_the_best_step():
    curvatures = 50 * np.logspace(-5, 0, 40)
    run = history(quadratic(curvatures), np.ones(40), optim.GD(), 200)
    assert np.all(np.diff(run["value"]) < 0)
    assert np.all(run["value"] <= bound(optim.GD(1 / 100), run["step"], L=50, D=40**0.5))


def test_gd_converges_linearly_under_pl_without_convexity():
    # ‖∇f‖² = 4f(1 + cos²x₁) ≥ 4f, so μ = 2. While f ≤ 1 the Hessian's norm is at most 6.
    f = lambda x: (mg.sin(x[0]) - x[1]) ** 2
    x0 = np.array([np.pi / 2, 0.0])
    assert np.linalg.eigvalsh(mg.hessian(f)(x0))[0] < 0
    run = history(f, x0, optim.GD(1 / 6), 30)
    assert np.all(run["value"] <= bound(optim.GD(1 / 6), run["step"], L=6, mu=2, gap=1.0))
    np.testing.assert_allclose(run["value"], (1 - 2 / 6) ** (2 * run["step"]), rtol=1e-6)


@pytest.mark.parametrize("alpha", [3, 6])
def test_nesterov_meets_its_bound_where_gd_does_not(alpha):
    f, method = huber(1e-4), optim.Nesterov(1.0, alpha)
    run = history(f, 1.0, method, 400)
    promised = bound(method, run["step"], L=1, D=1)
    assert 0.1 < np.max(run["value"] / promised) <= 1
    assert history(f, 1.0, optim.GD(1.0), 400)["value"][-1] > promised[-1]


def test_nesterov_returns_x_and_not_y():
    # x₁ = ½, y = x₁ + (x₁ − x₀)/4 = 3/8, x₂ = 3/16.
    assert optim.minimize(quadratic(1.0), 1.0, optim.Nesterov(0.5), steps=2, tol=0).x == 3 / 16


def test_nesterov_with_alpha_above_three_beats_one_over_k_squared():
    # Equal shares of D² at all scales of curvature give exactly 1/k². Here the shares shrink, as a finite D needs.
    curvatures = np.logspace(-9, 0, 200)
    x0 = 1 / (1 - np.log(curvatures))
    run = history(quadratic(curvatures), x0, optim.Nesterov(1.0, alpha=5), 2000)
    k = np.array([20, 60, 200, 600, 2000])
    scaled = k**2 * run["value"][k]
    assert np.all(np.diff(scaled) < 0)
    assert scaled[-1] < scaled[0] / 4


def test_nesterov_with_mu_has_the_square_root_of_the_condition_number():
    f, x0, method = quadratic(np.array([1e-3, 0.1, 1.0])), np.array([1.0, 0.01, 0.01]), optim.Nesterov(1.0, mu=1e-3)
    run = history(f, x0, method, 600)
    promised = bound(method, run["step"], L=1, mu=1e-3, D=np.linalg.norm(x0), gap=run["value"][0])
    assert np.all(run["value"] <= promised)
    for slower in (optim.GD(1.0), optim.Nesterov(1.0), optim.Nesterov(1.0, mu=1e-2)):
        assert np.any(history(f, x0, slower, 600)["value"] > promised)


@pytest.mark.parametrize("method", [optim.GD(1.0), optim.Nesterov(1.0), optim.SGD(1.0, momentum=0.9)], ids=repr)
def test_no_method_in_the_span_of_its_gradients_beats_the_lower_bound(method):
    k, d = 500, 1001
    f = lambda x: ((x * x).sum() - (x[1:] * x[:-1]).sum() - x[0]) / 4
    x_star = 1 - np.arange(1, d + 1) / (d + 1)
    result = optim.minimize(f, np.zeros(d), method, steps=k, tol=0)
    ratio = (result.value - f(x_star)) / (3 * (x_star @ x_star) / (32 * (k + 1) ** 2))
    assert not result.x[k:].any()  # each gradient reaches one more coordinate
    assert ratio >= 1
    if isinstance(method, optim.Nesterov):
        assert ratio == pytest.approx(3.3, abs=0.05)


def test_gd_approaches_the_gradient_flow():
    # ẋ = −x³ from 1 is solved by 1/√(1 + 2t).
    lrs, errors = [0.1, 0.02, 0.004], []
    for lr in lrs:
        run = history(lambda x: x**4 / 4, 1.0, optim.GD(lr), round(2 / lr))
        errors.append(np.abs(run["x"] - (1 + 2 * lr * run["step"]) ** -0.5).max())
    assert slope(lrs, errors) == pytest.approx(1, abs=0.05)


def test_nesterov_approaches_its_differential_equation():
    # ẍ + (3/t)ẋ + x = 0 from 1, at rest, is solved by 2J₁(t)/t.
    lrs, errors = [1e-2, 1e-3, 1e-4], []
    for lr in lrs:
        run = history(quadratic(1.0), 1.0, optim.Nesterov(lr), round(8 / lr**0.5))
        t = lr**0.5 * run["step"][1:]
        errors.append(np.abs(run["x"][1:] - 2 * j1(t) / t).max())
    assert slope(lrs, errors) == pytest.approx(0.5, abs=0.05)
    assert np.all(errors < 3 * 0.37 * np.sqrt(lrs))  # a lead of at most 3 steps, at a speed below 0.37
