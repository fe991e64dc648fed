"""Every "converged" is true, whatever the origin, the units and the correlations of the variables."""

import numpy as np
import pytest

import minigrad as mg
import optim

pytestmark = pytest.mark.filterwarnings("ignore::optim.ConvergenceWarning")
METHODS = [None, optim.LBFGS(), optim.BFGS(), optim.Newton(), optim.LevenbergMarquardt()]

# Residuals in plain coordinates z. They all vanish at z = 0 and nowhere else, and grow at least as fast as z nearby.
BOWLS = [
    lambda z: z,
    lambda z: np.sinh(z),
    lambda z: np.concatenate([z[:1], 3 * (z[1:] - z[:-1] ** 2)]),
    lambda z: z / (1 + z * z) ** 0.25,
]
# Functions of z that have no minimum.
SLOPES = [
    lambda z: z[0] + (z[1:] ** 2).sum(),
    lambda z: z[0] + (z[1:] ** 4).sum(),
    lambda z: (z[1:] ** 2).sum() - z[0] ** 2,
    lambda z: (z[1:] ** 2).sum() - np.log(1 + z[0] ** 2),
]


def disguise(rng, size):
    """A map from x to z, a start in x, and the unit of the objective."""
    turn = lambda: np.linalg.qr(rng.normal(size=(size, size)))[0]
    mixing = turn() * np.geomspace(1, 10 ** -rng.uniform(0, 4), size) @ turn()
    units = 10 ** rng.uniform(-6, 6, size) if rng.random() < 0.7 else np.ones(size)
    origin = units * rng.choice([0, 1, 1e4, 1e6]) * rng.normal(size=size)
    to_z = lambda x: mixing @ ((x - origin) / units)
    return to_z, origin + units * np.linalg.solve(mixing, rng.normal(size=size)), 10 ** rng.uniform(-12, 12)


def run_bowl(seed, method):
    """The status, and the distance from the minimum in plain coordinates."""
    rng = np.random.default_rng(seed)
    to_z, x0, unit = disguise(rng, rng.integers(2, 6))
    bowl, floor = BOWLS[seed % len(BOWLS)], rng.choice([0, 1, 30])
    residuals = lambda x: [unit**0.5 * bowl(to_z(x)), unit**0.5 * floor]
    is_fit = isinstance(method, optim.LevenbergMarquardt)
    problem = optim.LeastSquares(residuals) if is_fit else lambda x: unit * ((bowl(to_z(x)) ** 2).sum() - floor**2)
    result = optim.minimize(problem, x0, method, steps=400, jit=False)
    return result, np.abs(to_z(result.x)).max()


def run_slope(seed, method):
    rng = np.random.default_rng(seed)
    to_z, x0, unit = disguise(rng, rng.integers(2, 5))
    return optim.minimize(lambda x: unit * SLOPES[seed % len(SLOPES)](to_z(x)), x0, method, steps=120, jit=False)


@pytest.mark.parametrize("seed", range(20))
def test_a_disguised_bowl_is_solved_to_rounding(seed):
    result, error = run_bowl(seed, METHODS[seed % len(METHODS)])
    assert result.status == "converged" and error < 1e-5


@pytest.mark.parametrize("seed", range(12))
def test_a_disguised_function_without_a_minimum_never_converges(seed):
    assert run_slope(seed, METHODS[seed // 3]).status != "converged"


@pytest.mark.parametrize("method", [optim.GD(2e11), optim.Nesterov(2e11)], ids=repr)
def test_a_narrow_valley_in_small_units_does_not_fool_a_gradient_method(method):
    valley = lambda x: 1e-12 * ((x[0] - x[1]) ** 2 + 1e-12 * (x[0] + x[1] - 2e4) ** 2 + 1)
    assert optim.minimize(valley, np.zeros(2), method, steps=10, jit=False).status == "budget"


@pytest.mark.parametrize("centre", [0, 1e5, 1.7e9])
@pytest.mark.parametrize("method", [optim.LevenbergMarquardt(), optim.LBFGS(), optim.Newton()], ids=repr)
def test_a_peak_is_fitted_wherever_it_lies(centre, method):
    t = centre + np.linspace(-5, 5, 80)
    peak = lambda p, t: p[0] * np.exp(-(((t - p[1]) / p[2]) ** 2) / 2)
    truth = np.array([3, centre + 0.5, 1.25])
    problem = optim.LeastSquares(lambda p, t, y: peak(p, t) - y, t, peak(truth, t))
    result = optim.minimize(problem, [1, centre, 2], method, jit=False)
    assert result.status == "converged" and result.steps <= (12 if method == optim.LevenbergMarquardt() else 60)
    np.testing.assert_allclose(abs(result.x) - truth, 0, atol=1e-6)


@pytest.mark.parametrize("method", METHODS[:2], ids=repr)
def test_a_fall_along_a_steep_valley_has_diverged(method):
    def f(x):
        c = mg.cumsum(x)
        return c[0] + c[1] + c[2] ** 4 + c[3] ** 10

    result = optim.minimize(f, np.full(4, 10.0), method, jit=False)
    assert result.status == "diverged" and "unbounded" in result.message


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_every_search_leaves_a_saddle(method):
    problem = optim.LeastSquares(lambda x: [x[0] * x[1] - 1, x[0] - x[1]])
    result = optim.minimize(problem, np.zeros(2), method, jit=False)
    assert result.status == "converged"
    np.testing.assert_allclose(abs(result.x), 1, rtol=1e-7)


def test_a_function_without_a_second_derivative_converges():
    slope = lambda g, out, x: (g * mg.callback(np.sinh, x, x),)
    cosh = mg.custom_vjp(lambda x: mg.callback(np.cosh, x, x), slope)
    result = optim.minimize(lambda x: cosh(x - np.array([1.0, 2.0])).sum(), np.zeros(2))
    assert result.status == "converged"
    np.testing.assert_allclose(result.x, [1, 2], rtol=1e-7)


@pytest.mark.parametrize("method", [None, optim.BFGS()], ids=repr)
def test_a_long_fall_does_not_excuse_a_variable_in_small_units(method):
    result = optim.minimize(lambda x: np.cosh(x[0]) - 1 + (1e-9 * x[1] - 1) ** 2, [80.0, 0], method, jit=False)
    assert result.status == "converged" and result.x[1] == pytest.approx(1e9)


@pytest.mark.parametrize("rate, dtype", [(6, np.float64), (12, np.float64), (4, np.float32)])
def test_a_long_fall_does_not_excuse_a_poor_fit(rate, dtype):
    t = np.linspace(0, 10, 30, dtype=dtype)
    problem = optim.LeastSquares(lambda p: p[0] * np.exp(p[1] * t) - 2 * np.exp(dtype(0.3) * t))
    result = optim.minimize(problem, np.array([1, rate], dtype), steps=250, jit=False)
    assert result.status != "converged" or np.allclose(result.x, [2, 0.3], 1e-3)


@pytest.mark.parametrize(
    "f, x0, method, solution",
    [
        (lambda x: (x * np.log(x + 1e-300)).sum(), [1.0, 0], optim.Newton(), np.exp(-1)),
        (lambda x: x - np.sqrt(x), -1.0, None, 0.25),
    ],
)
def test_a_singular_bound_is_left_inwards(f, x0, method, solution):
    result = optim.minimize(f, x0, method, bounds=(0, 1), jit=False)
    assert result.status == "converged"
    np.testing.assert_allclose(result.x, solution, 1e-6)
