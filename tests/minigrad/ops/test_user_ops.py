"""`elementwise` of functions of numbers, and `numeric` of black boxes."""

import math

import numba
import numpy as np
import pytest
from scipy import integrate, optimize, special

import minigrad as mg

LIMIT = 1.0


def newton_step(w, x):
    return (w - x * math.exp(-w)) / (1 + w)


def lambert(x):
    if x < 0:
        raise ValueError("negative")
    w = math.log1p(x)
    while abs(newton_step(w, x)) > 1e-15:
        w -= newton_step(w, x)
    return w


W = mg.elementwise(lambert, lambda w, x: np.exp(-w) / (1 + w))


def test_a_function_with_branches_loops_and_a_helper(run, same):
    x = np.array([[0.0, 0.5, 3.0], [7.0, 1.0, 2.0]])
    w = special.lambertw(x).real
    same(run(mg.vmap(mg.value_and_grad(lambda x: W(x).sum())))(x), (w.sum(1), np.exp(-w) / (1 + w)))
    same(run(W)(x.astype(np.float32)), w.astype(np.float32))
    same(run(W)(3.0), w[0, 2])
    mg.check_grads(W, (x + 0.1,))


def test_it_runs_inside_the_kernel_and_its_errors_come_out(run):
    assert "numpy" not in mg.jit(lambda x: np.sin(W(x * x))).source(np.ones(9))
    with pytest.raises(ValueError, match="negative|lambert"):
        run(W)(np.array([1.0, -1.0]))


def test_numbas_own_functions_and_partials_of_numbers(run, same):
    larger = numba.njit(lambda x, y: x if x > y else 2 * y)
    op = mg.elementwise(larger, lambda out, x, y: 1.0 if x > y else 0.0, lambda out, x, y: np.where(x > y, 0, 2))
    f = mg.value_and_grad(lambda x, y: op(x, y).sum(), (0, 1))
    same(run(f)(np.array([1.0, 5.0]), np.array(2.0)), (9.0, (np.array([0.0, 1.0]), 2.0)))
    with pytest.raises(TypeError, match="tensor ops"):
        mg.hessian(lambda x: op(x, 2.0).sum())(np.ones(2))


def test_numbers_do_not_alias_and_nothing_goes_stale(equals, monkeypatch):
    def f(x):
        total = term = x * LIMIT
        total += 1
        return total * term

    op = mg.elementwise(f, lambda out, x: LIMIT * (2 * LIMIT * x + 1))
    compiled, x = mg.jit(op), np.array([1.0, 2.0])
    equals([op(x), compiled(x)], [[2, 6]] * 2)
    monkeypatch.setitem(globals(), "LIMIT", 2.0)
    equals([op(x), compiled(x)], [[6, 20]] * 2)


def test_what_numba_cannot_compile_runs_in_python(run, equals):
    op = mg.elementwise(lambda x: integrate.quad(math.sin, 0, x)[0], lambda out, x: np.sin(x))
    with pytest.warns(RuntimeWarning, match="numba"):
        equals(run(op)(np.array([1.0, 2.0])), 1 - np.cos([1, 2]))


def root(a, b):
    """Of x³ + a x - b, with a count beside it."""
    x, report = optimize.brentq(lambda x: x**3 + a[0] * x - b, -9, 9, xtol=1e-15, full_output=True)
    return {"x": x * np.array([1, a[1]]), "calls": report.function_calls}


def test_a_black_box_under_every_transform(run):
    box = mg.numeric(root, like={"x": np.zeros(2), "calls": 0})
    f = lambda a, b: box(a, b)["x"][1]
    a, b = np.array([[1.0, 2.0], [4.0, 3.0]]), np.array([2.0, 5.0])  # both roots are 1
    slope = 1 / (3 + a[:, 0])
    expected = np.column_stack([-a[:, 1] * slope, [1, 1]])
    np.testing.assert_allclose(run(mg.vmap(mg.jacfwd(f)))(a, b), expected, 1e-9)
    np.testing.assert_allclose(run(mg.grad(lambda a: mg.vmap(f)(a, b).sum()))(a), expected, 1e-9)
    np.testing.assert_allclose(run(mg.vmap(mg.hessian(lambda b, a: f(a, b))))(b, a), -6 * a[:, 1] * slope**3, 1e-6)
    mg.check_grads(lambda a, b: mg.numeric(root)(a, b)["x"], (a[0], 2.0))


@pytest.mark.parametrize(
    "f, x, slope, curvature",
    [
        (math.log, 1e-9, 1e9, -1e18),
        (math.exp, 1e-17, 1, 1),
        (lambda x: math.exp(x / 1e3), 0.0, 1e-3, 1e-6),
        (lambda x: math.exp(x * 1e8), 0.0, 1e8, 1e16),
        (lambda x: math.exp(-((x - 1.7e9) ** 2)), 1.7e9 + 1, -2 / math.e, 2 / math.e),
        (lambda x: 1e4 + math.cos(x - 2) + (x - 2) ** 3, 2.0, 0, -1),
        (lambda x: math.exp(math.sqrt(x) ** 2), 0.0, 1, 1),
        (lambda x: x**3, 0.0, 0, 0),
        (math.sin, 1e3, math.cos(1e3), -math.sin(1e3)),
    ],
)
def test_steps_fit_any_scale_and_the_edge_of_the_domain(f, x, slope, curvature):
    box = mg.numeric(f)
    np.testing.assert_allclose(mg.grad(box)(x), slope, 1e-8, 1e-8 * (slope == 0))
    np.testing.assert_allclose(mg.hessian(box)(x), curvature, 1e-5, 1e-8 * (curvature == 0))


def test_a_noisy_black_box():
    noisy = lambda x: math.exp(x) + 1e-8 * math.sin(1e13 * x)
    for x in 0.01, 0.3, 2.0:
        np.testing.assert_allclose(mg.grad(mg.numeric(noisy))(x), math.exp(x), 1e-4)


def test_only_the_wanted_arguments_are_moved():
    calls = []
    box = mg.numeric(lambda x, data, power: calls.append(1) or (np.exp(x) * data**power).sum())
    np.testing.assert_allclose(mg.grad(box)(1.0, mg.Tensor(np.ones(50)), power=2), 50 * math.e)
    assert len(calls) <= 6


def test_what_numeric_refuses():
    with pytest.raises(mg.TraceError, match="like"):
        mg.jit(mg.numeric(math.sin))(1.0)
    with pytest.raises(TypeError, match="two derivatives"):
        mg.grad(mg.hessian(mg.numeric(math.sin)))(1.0)
