"""L-BFGS and Newton, on problems that are known to be hard."""

import numpy as np
import pytest
import scipy.optimize

import minigrad as mg
import optim
from optim.methods.search.line_search import wolfe_search
from optim.methods.search.state import evaluate
from optim.problems.objective import Objective

both = pytest.mark.parametrize("method", [optim.LBFGS(), optim.BFGS(), optim.Newton()], ids=repr)
unconverged = pytest.mark.filterwarnings("ignore::optim.ConvergenceWarning")


def squares(*residuals):
    return sum(mg.sum(r * r) for r in residuals)


def rosenbrock(x):
    return squares(10 * (x[1:] - x[:-1] ** 2), 1 - x[:-1])


def fit(model, t, truth):
    """The misfit to exact data, whose minimum is 0."""
    y = model(np.array(truth), t)
    return lambda p: squares(model(p, t) - y)


def exponentials(p, t):
    return p[0] * np.exp(-p[1] * t) + p[2] * np.exp(-p[3] * t)


def rational(p, t):
    return (p[0] + p[1] * t + p[2] * t**2) / (1 + p[3] * t + p[4] * t**2)


# From Moré, Garbow and Hillstrom (1981), and the models of NIST's nonlinear regression problems. Each minimum is 0.
TENTHS = np.arange(1, 11) / 10
HARD = {
    "Rosenbrock": (rosenbrock, [-1.2, 1]),
    "Powell, badly scaled": (lambda x: squares(1e4 * x[0] * x[1] - 1, mg.exp(-x).sum() - 1.0001), [0, 1]),
    "Brown, badly scaled": (lambda x: squares(x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2), [1, 1]),
    "Beale": (lambda x: squares(np.array([1.5, 2.25, 2.625]) - x[0] * (1 - x[1] ** np.arange(1, 4))), [1, 1]),
    "Powell, singular": (
        lambda x: squares(x[0] + 10 * x[1], x[2] - x[3], (x[1] - 2 * x[2]) ** 2, 3 * (x[0] - x[3]) ** 2),
        [3, -1, 0, 1],
    ),
    "Box": (
        lambda x: squares(
            mg.exp(-TENTHS * x[0]) - mg.exp(-TENTHS * x[1]) - x[2] * (np.exp(-TENTHS) - np.exp(-10 * TENTHS))
        ),
        [0, 10, 20],
    ),
    "two exponentials": (fit(exponentials, np.linspace(0, 2, 20), [1.0, 1, 2, 5]), [0.5, 0.3, 4, 7]),
    "Misra": (fit(lambda p, t: p[0] * (1 - np.exp(-p[1] * t)), np.linspace(80, 760, 14), [240, 5.5e-4]), [500, 1e-4]),
    "Kirby": (
        fit(rational, np.linspace(9, 370, 40), [1.7, -0.14, 2.6e-3, -1.7e-3, 2.2e-5]),
        [2, -0.1, 3e-3, -1e-3, 1e-5],
    ),
    "Arrhenius": (fit(lambda p, t: p[0] * np.exp(-p[1] / t), np.linspace(300, 400, 20), [1e9, 7e3]), [1e8, 6e3]),
}


@unconverged
@both
@pytest.mark.parametrize("name", HARD)
def test_hard_problems_are_solved(name, method):
    f, x0 = HARD[name]
    assert optim.minimize(f, x0, method, tol=1e-12).value < 1e-14


@unconverged
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("method, peer", [(optim.LBFGS(), "L-BFGS-B"), (optim.Newton(), "trust-exact")])
def test_from_other_starts_they_succeed_as_often_as_scipy(method, peer):
    rng, ours, theirs = np.random.default_rng(0), 0, 0
    for f, x0 in HARD.values():
        x0 = x0 * np.exp(0.3 * rng.normal(size=len(x0)))
        ours += optim.minimize(f, x0, method, tol=1e-12, steps=300).value < 1e-12
        options = {"gtol": 1e-12, "maxiter": 300} | ({"ftol": 0} if peer == "L-BFGS-B" else {})
        hessian = mg.hessian(f) if peer == "trust-exact" else None
        found = scipy.optimize.minimize(mg.value_and_grad(f), x0, method=peer, jac=True, hess=hessian, options=options)
        theirs += found.fun < 1e-12
    assert ours >= theirs > 0


@both
@pytest.mark.parametrize("factor", [1e-30, 1e30])
@pytest.mark.parametrize("units", [[1.0, 1.0], [1e-6, 1e6]])
def test_the_units_of_f_and_x_do_not_matter(method, factor, units):
    result = optim.minimize(
        lambda x: factor * rosenbrock(x / np.array(units)), np.array([-1.2, 1]) * units, method, tol=0
    )
    assert result.status == "stalled"
    np.testing.assert_allclose(result.x, units, rtol=1e-8)


@both
@pytest.mark.parametrize(
    "f, x0, solution",
    [
        (lambda x: x - 1e-3 * mg.log(x), 0.5, 1e-3),  # NaN beyond 0
        (lambda x: mg.exp(1e4 * x) - 1e4 * x, -0.01, 0.0),  # overflow
        (lambda x: mg.where(x > 0, x + 0.01 / x, -np.inf), 0.9, 0.1),
    ],
)
def test_they_back_off_from_where_f_is_not_finite(method, f, x0, solution):
    result = optim.minimize(f, x0, method)
    assert result.success
    assert result.x == pytest.approx(solution, abs=1e-8)


@both
@pytest.mark.parametrize("f, x0", [(mg.sqrt, -4.0), (mg.sqrt, 4.0), (lambda x: -x, 0.0), (lambda x: -mg.exp(x), 0.0)])
def test_no_success_where_there_is_no_smooth_minimum(method, f, x0):
    with pytest.warns(optim.ConvergenceWarning):
        assert not optim.minimize(f, x0, method, steps=50).success


@both
@pytest.mark.parametrize("hide", [lambda f: f + 1e9, lambda f: f + 1e9 - 1e9], ids=["offset", "cancellation"])
def test_the_gradient_leads_on_where_values_are_down_to_rounding(method, hide):
    result = optim.minimize(lambda x: hide(rosenbrock(x)), [-1.2, 1, 0.5], method, tol=1e-10)
    assert result.status == "converged"


@both
def test_a_value_that_happens_to_round_down_does_not_end_the_run(method):
    assert optim.minimize(lambda x: mg.exp(x) - 3 * x, 1.098612288958619, method, tol=1e-13).status == "converged"


@both
def test_a_fit_with_small_residuals_reaches_the_rounding_of_its_gradient(method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, 20)) @ rng.normal(size=(20, 20))
    y = X @ rng.normal(size=20) + 1e-5 * rng.normal(size=50)
    result = optim.minimize(optim.LinearSum(optim.losses.squared, X, y), np.zeros(20), method, tol=1e-12)
    np.testing.assert_allclose(result.x, np.linalg.lstsq(X, y)[0], atol=1e-9)


@both
def test_float32_is_solved_to_its_precision_and_then_stalls(method):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 10)).astype(np.float32), rng.random(200) < 0.5
    problem = optim.LinearSum(optim.losses.logistic, X, y)
    with pytest.warns(optim.ConvergenceWarning, match="Stalled"):
        result = optim.minimize(problem, np.zeros(10, np.float32), method, tol=1e-14)
    assert result.x.dtype == np.float32
    assert result.grad_norm < 2e-7
    assert result.steps < 100


@both
def test_a_wrong_gradient_is_not_followed_uphill(method):
    wrong = mg.elementwise(np.square, lambda out, x: 2 * (x - 3))
    with pytest.warns(optim.ConvergenceWarning):
        assert optim.minimize(wrong, 1.0, method).value == pytest.approx(1)


@both
def test_a_start_at_the_optimum_takes_no_step(method):
    result = optim.minimize(rosenbrock, np.ones(3), method)
    assert (result.status, result.steps, result.value) == ("converged", 0, 0)


@both
def test_equal_columns_share_their_weight(method):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(100, 3))[:, [0, 1, 2, 2]], rng.random(100) < 0.5
    w = optim.minimize(optim.LinearSum(optim.losses.logistic, X, y), np.zeros(4), method, tol=1e-12).x
    assert w[2] == pytest.approx(w[3], abs=1e-9)


@pytest.mark.parametrize("size", [3, 600])
@pytest.mark.parametrize("start", [0.0, 1.0], ids=["on the saddle", "on its ridge"])
def test_newton_leaves_a_saddle(size, start):
    # From x₀ = 0 no gradient ever has a part along x₀. At the start 1, the Hessian is positive definite.
    f = lambda x: (x[1:] ** 2).sum() + x[0] ** 4 + 2 * x[0] ** 2 * (2 * x[1] ** 2 - 1)
    result = optim.minimize(f, np.r_[0, np.full(size - 1, start)], optim.Newton())
    assert result.status == "converged"
    assert result.value == pytest.approx(-1)


def test_newton_solves_a_quadratic_in_one_step_and_otherwise_converges_quadratically():
    A = np.array([[1e8, 0.5], [0.5, 1e-8]])
    assert optim.minimize(lambda x: x @ A @ x, [1e-4, 1e4], optim.Newton()).steps == 1
    errors = np.abs(optim.minimize(lambda x: mg.exp(x) - x, 1.0, optim.Newton()).history["x"])
    np.testing.assert_allclose(errors[3:5] / errors[2:4] ** 2, 0.5, rtol=0.05)


@pytest.mark.parametrize("method", [optim.LBFGS(), optim.Newton()], ids=repr)
def test_many_badly_scaled_variables_need_no_hessian(method, monkeypatch):
    monkeypatch.setattr(Objective, "hessian", None)
    units = np.logspace(-2, 2, 1000)

    def f(x):
        z = x * units - 1
        return (z * z + z**4).sum() + squares(z[1:] - z[:-1])

    result = optim.minimize(f, np.zeros(1000), method)
    np.testing.assert_allclose(result.x * units, 1, atol=1e-6)
    assert result.history["passes"][-1] < 1000  # without scaling, a small multiple of √1e8


@pytest.mark.parametrize("length", [1e-12, 1e-3, 1.0, 1e12])
def test_the_line_search_meets_the_strong_wolfe_conditions(length):
    objective = Objective(rosenbrock, np.zeros(2))
    for x in np.random.default_rng(0).normal(size=(5, 2)):
        before = evaluate(objective, x)
        after = wolfe_search(objective, before, -length * before.grad).at
        step = after.x - x
        assert after.value <= before.value + 1e-4 * before.grad @ step
        assert abs(after.grad @ step) <= 0.9 * abs(before.grad @ step)


@both
def test_a_run_resumes_exactly_from_any_step(method, tmp_path):
    run = lambda **options: optim.minimize(rosenbrock, np.zeros(4), method, jit=False, **options)
    for steps in range(1, 14, 3):
        run(steps=steps, tol=0, checkpoint=tmp_path / "run.npz")
    resumed, whole = run(checkpoint=tmp_path / "run.npz").history, run().history
    for name in "x", "passes":
        np.testing.assert_array_equal(resumed[name], whole[name])


@pytest.mark.parametrize("memory", [0, -1, 2.5, None])
def test_a_bad_memory_is_refused(memory):
    with pytest.raises(ValueError, match="memory"):
        optim.LBFGS(memory)
