from functools import partial

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import minigrad as mg
import models
import optim
from optim import argmin

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(20, 3)), rng.normal(size=20)


def ridge(strength, y=Y, **options):
    return argmin(lambda w, a, y: ((X @ w - y) ** 2).sum() + a * w @ w, np.zeros(3), strength, y, **options)


def inverse(strength):
    return np.linalg.inv(X.T @ X + strength * np.eye(3))


def logarithm(a):
    return argmin(lambda x, a: mg.exp(x) - a * x, 0, a)


@pytest.mark.parametrize("jacobian", [mg.jacfwd, mg.jacrev])
@pytest.mark.parametrize("wrap", [lambda f: f, mg.jit], ids=["eager", "jit"])
def test_the_derivatives_of_a_ridge_solution_match_its_closed_form(jacobian, wrap):
    derivatives = wrap(jacobian(ridge, (0, 1)))
    for strength in 0.7, 5.0:
        by_strength, by_targets = derivatives(strength, Y)
        assert_allclose(by_strength, -inverse(strength) @ inverse(strength) @ X.T @ Y, 1e-10)
        assert_allclose(by_targets, inverse(strength) @ X.T, 1e-10)


@pytest.mark.parametrize("outer", [mg.jacfwd, mg.jacrev])
@pytest.mark.parametrize("inner", [mg.jacfwd, mg.jacrev])
def test_higher_derivatives(outer, inner):
    assert outer(inner(logarithm))(3.0) == pytest.approx(-1 / 9, rel=1e-12)
    assert outer(inner(outer(logarithm)))(3.0) == pytest.approx(2 / 27, rel=1e-12)


def test_under_vmap_jit_and_scan():
    a = np.array([0.5, 2.0, 7.0])
    assert_allclose(mg.vmap(logarithm)(a), np.log(a), 1e-12)
    assert_allclose(mg.jit(mg.vmap(mg.grad(mg.grad(logarithm))))(a), -1 / a**2, 1e-12)
    assert_allclose(mg.grad(lambda a: mg.vmap(logarithm)(a).sum())(a), 1 / a, 1e-12)
    warm_started = lambda x, a: (argmin(lambda x: mg.exp(x) - a * x, x),) * 2
    assert_allclose(mg.jit(mg.grad(lambda a: mg.scan(warm_started, np.float64(0), a)[1].sum()))(a), 1 / a, 1e-12)


@pytest.mark.parametrize("method", [optim.LBFGS(), optim.GD(), optim.Nesterov(0.01)], ids=repr)
def test_any_method_will_do(method):
    assert_allclose(mg.jacrev(ridge)(2.0, method=method), -inverse(2) @ inverse(2) @ X.T @ Y, 1e-5)


def test_what_f_closes_over_is_differentiated_too():
    both = lambda a, b: argmin(lambda x, a: a * x * x / 2 - b * x, 0.0, a)  # b/a
    assert_allclose(mg.hessian(lambda v: both(*v))(np.array([2.0, 3.0])), [[0.75, -0.25], [-0.25, 0]], atol=1e-12)
    a, b = mg.Tensor(2.0, requires_grad=True), mg.Tensor(3.0, requires_grad=True)
    both(a, b).backward()
    assert (a.grad, b.grad) == pytest.approx((-0.75, 0.5))


def test_trees_whole_numbers_and_float32():
    def f(p, given, rows, note):
        return ((p["w"] - given["centre"][rows]) ** 2).sum() + (p["b"] - given["shift"] ** 2) ** 2

    x0, given = {"w": np.zeros(2, np.float32), "b": np.float32(0)}, {"centre": np.float32([1, 2, 3]), "shift": 3.0}
    total = lambda given, rows: sum(map(mg.sum, argmin(f, x0, given, rows, "text").values()))
    found = mg.jit(mg.grad(total))(given, np.array([2, 2]))
    assert_allclose([*found["centre"], found["shift"]], [0, 0, 2, 6], 1e-5)
    x = argmin(f, x0, given, [0, 1], None)
    assert type(x["w"]) is np.ndarray and x["w"].dtype == np.float32 and x["b"] == pytest.approx(9)


def test_a_module_is_fitted_and_x0_has_no_gradient():
    model = models.Linear(3, 1, seed=0, dtype=np.float64)
    fitted = lambda y: argmin(lambda m, y: ((m(X)[:, 0] - y) ** 2).sum(), model, y)
    assert_allclose(mg.grad(lambda y: fitted(y).bias[0])(Y), np.linalg.pinv(np.c_[X, np.ones(20)])[-1], 1e-9)
    assert mg.grad(lambda x0: argmin(lambda x: (x - 1) ** 2, x0))(5.0) == 0


@pytest.mark.parametrize("derivative", [mg.grad, mg.jacfwd])
def test_many_variables_need_no_hessian(derivative, monkeypatch):
    monkeypatch.delattr(mg.linalg, "solve")
    y, differences = np.sin(np.arange(600.0)), np.diff(np.eye(600), axis=0)
    smoothed = lambda a: argmin(lambda x: ((x - y) ** 2).sum() + a * ((x[1:] - x[:-1]) ** 2).sum(), y)
    solve = np.linalg.inv(np.eye(600) + 2 * differences.T @ differences)
    expected = -y @ solve @ differences.T @ differences @ solve @ y
    assert derivative(lambda a: y @ smoothed(a))(2.0) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("wrap", [lambda f: f, mg.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "f, error, message",
    [
        (lambda x, a: -a * mg.exp(x).sum(), RuntimeError, "did not converge"),
        (lambda x, a: abs(x - a).sum() + x @ x / 10, RuntimeError, "did not converge"),
        (lambda x, a: (x.sum() - a) ** 2, ValueError, "singular"),
        (
            lambda x, a: (x[0] + 2) * (x[1] + 3) * np.arange(1, 4) - a * np.array([1.1, 2.3, 2.7]),
            ValueError,
            "singular",
        ),
        (lambda x, a: {"x": x - a}, ValueError, "scalar"),
        (lambda x, a: x @ x if x[0] > a else -x[0], mg.TraceError, "argmin traces f"),
    ],
)
def test_there_is_no_derivative_without_a_strict_smooth_minimum(f, error, message, wrap):
    with pytest.raises(error, match=message):
        wrap(mg.grad(lambda a: argmin(f, np.zeros(2), a)[0]))(1.3)


T = np.linspace(0, 4, 30)
CURVES = rng.uniform(1, 3, (6, 1)) * np.exp(-T) + 0.5 + 0.05 * rng.normal(size=(6, 30))
decay = lambda p, y: p[0] * np.exp(-p[1] * T) + p[2] - y


def test_a_batch_of_fits_is_that_of_scipy_and_a_failure_spoils_no_other():
    curves, floors = CURVES.copy(), np.linspace(0, 0.7, 6)
    curves[2, 7] = np.nan
    fit = lambda y, floor: optim.solve(decay, [1, 1, 1], y, bounds=([None, 0, floor], None))
    fits = mg.jit(mg.vmap(fit))
    assert "python_run" not in fits.source(curves, floors)
    batch = fits(curves, floors)
    assert list(batch.converged) == [True, True, False, True, True, True]
    for i in 0, 1, 3, 4, 5:
        bounds = [-np.inf, 0, floors[i]], np.inf
        peer = scipy.optimize.least_squares(decay, np.ones(3), bounds=bounds, args=[curves[i]], ftol=1e-15, gtol=1e-15)
        assert_allclose([batch.value[i], *batch.x[i]], [peer.cost, *peer.x], 1e-6)
        assert abs(batch.steps[i] - fit(curves[i], floors[i]).steps) <= 1


def test_an_error_in_one_example_spoils_no_other():
    barrier = lambda x, a: -mg.log(mg.linalg.cholesky((a - 100 * x).reshape(1, 1))).sum() - 100 * x
    found = mg.jit(mg.vmap(lambda a: optim.solve(barrier, -0.05, a)))(np.array([1.0, -9.0, 2.0]))
    assert list(found.converged) == [True, False, True]
    assert_allclose(found.x[::2], [0.005, 0.015])


def test_a_variable_on_a_bound_follows_it_and_the_value_has_a_derivative():
    f = lambda x, a: (x[0] - a) ** 2 + (x[1] - x[0]) ** 2
    found = lambda v: optim.solve(f, np.zeros(2), v[0], bounds=(None, [v[1], None]))
    at = np.array([3.0, 1.0])  # x = (b, b), and the value is (b − a)²
    assert_allclose(mg.jacrev(lambda v: found(v).x)(at), [[0, 1], [0, 1]], atol=1e-12)
    assert_allclose(mg.hessian(lambda v: found(v).value)(at), [[2, -2], [-2, 2]], atol=1e-12)


def test_without_a_strict_minimum_the_derivative_is_nan_in_that_example_alone():
    x = lambda c: optim.solve(lambda x: (x[0] + x[1] - 1) ** 2 + c * x[1] ** 2 + c * x[1], np.zeros(2)).x[0]
    assert_allclose(mg.vmap(mg.grad(x))(np.array([0.0, 2.0])), [np.nan, 0], atol=1e-12)


def test_a_plain_call_takes_a_budget_a_tolerance_and_a_function_that_branches():
    assert optim.solve(decay, [1, 1, 1], CURVES[0], steps=2)[2:] == (2, False)
    loose, exact = (optim.solve(decay, [1, 1, 1], CURVES[0], tol=tol) for tol in (0.1, None))
    assert loose.converged and loose.steps < exact.steps
    assert optim.solve(lambda x: (x - 1) ** 2 if x > 0 else 1 - 2 * x, -3.0).x == pytest.approx(1)


@pytest.mark.parametrize("run", [optim.solve, optim.minimize, partial(optim.minimize, method=optim.GD(0.1))])
def test_a_number_taken_from_x_is_refused_unless_it_is_only_logged(run):
    with pytest.raises(ValueError, match=r"\.item\(\).*mg\.numeric"):
        run(lambda p: (p[0].item() - 3) ** 2 + (p[1] - 1) ** 2, np.zeros(2))

    def logged(p):
        value = (p[0] - 3) ** 2 + (p[1] - 1) ** 2
        value.item()
        return value

    assert_allclose(run(logged, np.zeros(2)).x, [3, 1], 1e-6)
