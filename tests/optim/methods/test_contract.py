"""What every method promises, whatever the tree, the dtype, the backend and the seed."""

from dataclasses import dataclass

import numpy as np
import pytest

import minigrad as mg
import optim
from optim.schedules import power

ANGLES = 2 * np.pi * np.arange(20) / 20
X = np.sqrt(2) * np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])  # the Hessian is the identity
Y = X @ [1.0, -2.0] + 0.5


@dataclass(frozen=True)
class Normalized(optim.Rule):
    """A user's rule, whose state starts as a Python number."""

    lr: float = 0.3

    def init(self, x):
        return {"total": 0}

    def update(self, x, g, state, lr, k):
        total = state["total"] + (g * g).sum()
        return x - lr * g / mg.sqrt(total + 1e-12), {"total": total}


METHODS = [
    optim.GD(0.3),
    optim.GD(),
    optim.Nesterov(0.3),
    optim.Nesterov(),
    optim.LBFGS(),
    optim.Newton(),
    optim.SGD(0.05, momentum=0.5),
    optim.AcceleratedSGD(0.003),
    optim.AveragedAccelerated(0.05, momentum=0.7),
    optim.SVRG(0.1),
    optim.SAG(0.05),
    optim.SAGA(0.1),
    optim.AdaGrad(0.5),
    optim.RMSProp(0.03),
    optim.Adam(0.1),
    optim.Averaged(optim.SGD(power(0.3, 0.2)), "linear"),
    optim.Richardson(optim.SGD(0.15)),
    optim.Clipped(optim.SGD(0.1), 1.0),
    Normalized(),
    optim.LocalSGD(optim.SGD(0.01), local_steps=3),
    optim.SGD(0.05, momentum=0.5, nesterov=True),
    optim.Lion(0.03, (0.5, 0.8)),
    optim.Muon(0.1),
    optim.SOAP(0.1),
    optim.ScheduleFree(0.3),
    optim.Adam(0.1, lazy=True),
    optim.ProximalNewton(),
    optim.CoordinateDescent(),
    optim.LevenbergMarquardt(),
]
LINEAR = optim.ProximalNewton, optim.CoordinateDescent


def loss(x, X, y):
    return optim.losses.squared(X @ x["layer"][0] + x["layer"][1], y)


def solve(method, dtype=np.float64, **options):
    x0 = {"layer": (np.zeros(2, dtype), dtype(0))}
    problem = optim.FiniteSum(loss, X.astype(dtype), Y.astype(dtype))
    if isinstance(method, LINEAR):  # these take only a linear model, and that only a pair
        problem, x0 = optim.LinearSum(optim.losses.squared, *problem.arrays, intercept=True), x0["layer"]
    if method == optim.LevenbergMarquardt():
        problem = optim.LeastSquares(lambda x, X, y: X @ x["layer"][0] + x["layer"][1] - y, *problem.arrays)
    batch_size = 2 if getattr(method, "default_batch", None) else None
    result = optim.minimize(problem, x0, method, **{"steps": 120, "batch_size": batch_size, "tol": 0} | options)
    assert not flat(x0).any()
    return problem, result


def pair(x):
    return x["layer"] if isinstance(x, dict) else x


def flat(x):
    return np.append(*pair(x))


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_contract(method):
    problem, eager = solve(method, jit=False, record=2)
    assert eager.success and eager.backend == "numpy"
    assert eager.value < 0.02 * eager.history["value"][0]
    assert eager.value == pytest.approx(problem(eager.x), abs=1e-14)
    assert eager.grad_norm == pytest.approx(np.linalg.norm(flat(mg.grad(problem)(eager.x))), abs=1e-12)

    _, compiled = solve(method, jit=True, record=2)
    assert compiled.backend == "numba"
    np.testing.assert_allclose(flat(compiled.x), flat(eager.x), rtol=1e-7)

    # However the run is cut, it is the same run.
    _, cut = solve(method, jit=True, record=[1, 2, 50, 77], monitor={"w": lambda x: pair(x)[0]})
    np.testing.assert_array_equal(flat(cut.x), flat(compiled.x))

    _, reseeded = solve(method, jit=True, record=2, seed=1)
    assert np.array_equal(flat(reseeded.x), flat(compiled.x)) == (compiled.batch_size is None)

    _, single = solve(method, np.float32, jit=False, record=2, steps=30)
    _, double = solve(method, jit=False, record=2, steps=30)
    assert [leaf.dtype for leaf in (*pair(single.x), *pair(single.last))] == [np.float32] * 4
    np.testing.assert_allclose(flat(single.x), flat(double.x), atol=1e-3)


@pytest.mark.parametrize("method", [optim.Adam(0.1), optim.SAGA(0.1), optim.Averaged(optim.SGD(0.1))], ids=repr)
def test_compiled_float32_stays_float32(method):
    _, compiled = solve(method, np.float32, jit=True, steps=30)
    _, eager = solve(method, np.float32, jit=False, steps=30)
    assert flat(compiled.x).dtype == np.float32
    np.testing.assert_allclose(flat(compiled.x), flat(eager.x), atol=1e-4)


@pytest.mark.filterwarnings("ignore::optim.ConvergenceWarning")
@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_no_success_outside_the_domain(method):
    problem = optim.FiniteSum(lambda w, a: a * mg.sqrt(w), np.ones(3))
    if isinstance(method, LINEAR):
        convex = optim.losses.Loss(lambda z, a: z - a * mg.sqrt(z), strictly_convex=True)
        problem = optim.LinearSum(convex, np.ones((3, 1)), np.ones(3))
    if method == optim.LevenbergMarquardt():
        problem = optim.LeastSquares(mg.sqrt)
    try:
        assert not optim.minimize(problem, [-4.0], method, steps=5).success
    except ValueError as error:
        assert "not finite" in str(error)


@pytest.mark.parametrize("method", METHODS[:6], ids=repr)
def test_full_batch_method_at_the_optimum_returns_at_once(method):
    result = optim.minimize(lambda x: ((x - 3) ** 2).sum(), np.full(2, 3.0), method)
    assert (result.status, result.steps, result.value, result.grad_norm) == ("converged", 0, 0, 0)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("method", [METHODS[i] for i in (6, 7, 14, 15, 16, 18, 21, 24)], ids=repr)
def test_continuing_on_new_rows_equals_one_run_on_all(method, jit):
    def run(rows, x0, state=None):
        problem = optim.FiniteSum(loss, X[rows], Y[rows])
        return optim.minimize(problem, x0, method, epochs=1, batch_size=1, sampling="order", state=state, jit=jit)

    x0 = {"layer": (np.zeros(2), 0.0)}
    first = run(slice(7), x0)
    second = run(slice(7, None), first.x, first.state)
    np.testing.assert_array_equal(flat(second.x), flat(run(slice(None), x0).x))
    assert (second.steps, second.state["k"]) == (13, 20)


def test_state_of_another_method_is_refused():
    _, result = solve(optim.SGD(0.1), steps=1)
    with pytest.raises(ValueError, match="another kind of method"):
        solve(optim.Adam(), state=result.state)


@pytest.mark.parametrize("method", [optim.AdaGrad(), optim.AdaGrad(eps=0), optim.RMSProp(), optim.Adam()], ids=repr)
def test_zero_gradient_moves_nothing(method):
    assert optim.minimize(lambda x: x[0] ** 2, [1.0, 5.0], method, steps=3).x[1] == 5


def test_moments_under_a_dead_unit_never_become_subnormal():
    one_push = optim.Stream(lambda x, a: a * x, [(np.eye(1, 1200, dtype=np.float32)[0],)])
    result = optim.minimize(one_push, np.float32(0), optim.Adam(betas=(0.9, 0.9)), batch_size=1)
    assert result.state["method"]["rule.0.0"] == result.state["method"]["rule.0.1"] == 0
