"""`odeint` against closed forms and SciPy, in value and derivative, under every transform."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import minigrad as mg
from minigrad import odeint

both_ways = pytest.mark.parametrize("compiled", [lambda f: f, mg.jit], ids=["eager", "compiled"])
TIMES = np.array([0.0, 0.0, 0.3, 1.0, 2.5])


def predators(t, y, p):
    return np.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[1] * y[0] * y[1] - y[1] + np.sin(t) / 5])


def reference(z):
    run = solve_ivp(predators, (0, 2.5), z[:2], "DOP853", args=(z[2:],), rtol=1e-13, atol=1e-13, dense_output=True)
    return run.sol(TIMES).T


Z = np.array([1.0, 0.5, 1.5, 1.2])
JACOBIAN = np.stack([(reference(Z + 1e-5 * e) - reference(Z - 1e-5 * e)) / 2e-5 for e in np.eye(4)], -1)


@pytest.mark.parametrize("rtol", [1e-4, 1e-7, 1e-10])
def test_the_error_follows_the_tolerance(rtol):
    solve = mg.jit(lambda z: odeint(predators, z[:2], TIMES, z[2:], rtol=rtol, atol=rtol))
    assert abs(solve(Z) - reference(Z)).max() < 30 * rtol


@both_ways
def test_both_modes_agree_with_differences_of_scipy(compiled):
    solve = lambda z: odeint(predators, z[:2], TIMES, z[2:])
    np.testing.assert_allclose(compiled(mg.jacfwd(solve))(Z), JACOBIAN, atol=3e-5)
    np.testing.assert_allclose(compiled(mg.grad(lambda z: solve(z).sum()))(Z), JACOBIAN.sum((0, 1)), atol=3e-5)


@both_ways
def test_a_solution_at_rest_has_the_right_derivatives(compiled):
    def end(z):  # the parameter is closed over
        return odeint(lambda t, y: z[1] * np.cos(10 * t) - y, z[0], [0, 3])[-1]

    expected = [np.exp(-3), (np.cos(30) + 10 * np.sin(30) - np.exp(-3)) / 101]
    np.testing.assert_allclose(compiled(mg.grad(end))(np.zeros(2)), expected, atol=1e-6)


def test_derivatives_in_the_times_backwards_and_of_second_order():
    solve = lambda t, k: odeint(lambda t, y: -k * t * y, 2.0, t, rtol=1e-9)[-1]
    value = 2 * np.exp(-0.5 * (1 - 4) / 2)
    np.testing.assert_allclose(solve([2, 1], 0.5), value)
    np.testing.assert_allclose(mg.grad(solve)(np.array([2.0, 1.0]), 0.5), [value, -value / 2], rtol=1e-6)
    np.testing.assert_allclose(mg.grad(mg.grad(solve, 1), 1)([2, 1], 0.5), 2.25 * value, rtol=1e-6)


@both_ways
def test_each_example_takes_its_own_steps(compiled):
    end = lambda k, t: odeint(lambda t, y: -k * y, 1.0, np.stack([0 * t, t]))[-1]
    k, t = np.array([0.0, 0.5, 4.0]), np.array([1.0, 2.0, 0.5])
    np.testing.assert_allclose(compiled(mg.vmap(end))(k, t), [end(*pair) for pair in zip(k, t)], rtol=1e-12)
    np.testing.assert_allclose(compiled(mg.vmap(mg.grad(end)))(k, t), -t * np.exp(-k * t), rtol=1e-5)
    table = mg.vmap(mg.vmap(end, (0, None)), (None, 0))
    np.testing.assert_allclose(compiled(table)(k, t), np.exp(-np.outer(t, k)), rtol=1e-5)


def test_trees_lists_and_float32():
    y0 = {"x": np.float32([1, 0]), "v": np.float32([0, 1])}
    found = odeint(lambda t, y: {"v": -y["x"], "x": y["v"]}, y0, TIMES)
    assert found["x"].dtype == np.float32
    np.testing.assert_allclose(found["x"], np.column_stack([np.cos(TIMES), np.sin(TIMES)]), atol=1e-5)
    np.testing.assert_allclose(odeint(lambda t, y: [y[1], -y[0]], [1, 0], TIMES)[:, 0], np.cos(TIMES), atol=1e-5)
    x, v = odeint(lambda t, y: np.stack([y[1], -y[0]]), (1, 0), 1_700_000_000_000_000_000 + np.arange(3))
    np.testing.assert_allclose(v, -np.sin(np.arange(3)), atol=1e-5)
    np.testing.assert_array_equal(odeint(lambda t, y: y, [1, 2], [5]), [[1, 2]])


def test_eagerly_python_may_branch_and_parameters_get_gradients():
    dose = mg.Tensor(0.0, requires_grad=True)
    odeint(lambda t, y: -y + (dose if t > 1 else 0), 0.0, [0, 2], rtol=1e-8)[-1].backward()
    np.testing.assert_allclose(dose.grad, 1 - np.exp(-1), atol=1e-5)


def test_a_rejected_step_leaves_no_nan_in_the_gradient():
    end = lambda W: odeint(lambda t, y: -np.sqrt(y) @ W, np.ones(2), [0, 1.99], rtol=1e-3)[-1].sum()
    np.testing.assert_allclose(np.diag(mg.grad(end)(np.eye(2))), -1.99 * 0.005, atol=1e-3)


@both_ways
def test_stiffness_is_named_and_a_blow_up_is_nan(compiled):
    with pytest.raises(RuntimeError, match="stiff"):
        compiled(lambda k: odeint(lambda t, y: -k * (y - np.cos(t)), 0.0, [0, 1], max_steps=50))(1e6)
    found = compiled(lambda y0: odeint(lambda t, y: y * y, y0, [0, 0.5, 2, 3], rtol=1e-4))(1.0)
    np.testing.assert_allclose(found, [1, 2, np.nan, np.nan], rtol=1e-3)


@pytest.mark.parametrize(
    ("f", "t", "options", "message"),
    [
        (lambda t, y: y, [0, 2, 1], {}, "all rise or all fall"),
        (lambda t, y: y, [0, np.nan], {}, "finite"),
        (lambda t, y: y, 1.0, {}, "list of one time"),
        (lambda t, y: t, [0, 1], {}, r"shape \(2,\)"),
        (lambda t, y: y, [0, 1], {"rtol": -1}, "rtol"),
        (lambda t, y: y, [0, 1], {"max_steps": 0}, "max_steps"),
    ],
)
def test_bad_input_is_named(f, t, options, message):
    with pytest.raises(ValueError, match=message):
        odeint(f, np.ones(2), t, **options)


def test_repeated_calls_follow_their_arguments_and_closure():
    rate = [1.0]
    f = lambda t, y, k, n, kind: -rate[0] * k * y**n if kind == "decay" else y
    for k in 1.0, 2.0, 3.0:
        rate[0] = 1 / k**2
        np.testing.assert_allclose(odeint(f, 1.0, [0, 1], k, 1, "decay")[-1], np.exp(-1 / k), rtol=1e-5)


def test_a_dose_after_a_long_rest_is_not_passed_over():
    dosed = mg.jit(lambda rate: odeint(lambda t, y: np.where((t > 50) & (t < 51), rate, 0), 0.0, [0, 100])[-1])
    np.testing.assert_allclose(dosed(2.0), 2, rtol=1e-4)


@pytest.mark.parametrize("switch", [lambda t, s: np.where(t < s, 1.0, 0.0), lambda t, s: 1.0 if s >= t else 0.0])
def test_the_time_of_a_switch_is_differentiated_by_solving_in_two_parts(switch):
    with pytest.raises(TypeError, match="Solve up to s"):
        mg.grad(lambda s: odeint(lambda t, y: switch(t, s) - y, 0.0, [0, 2])[-1])(1.0)
    in_parts = lambda s: odeint(lambda t, y: -y, odeint(lambda t, y: 1 - y, 0.0, [0, s])[-1], [s, 2])[-1]
    np.testing.assert_allclose(mg.grad(in_parts)(1.0), np.exp(-1), rtol=1e-5)
