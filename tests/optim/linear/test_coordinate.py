"""Coordinate descent and paths of penalties, against the conditions for an optimum."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.linear_model import lasso_path

import minigrad as mg
import optim
from optim import CoordinateDescent, ElasticNet, LinearSum, losses, minimize, penalty_path
from optim.linear import lasso
from optim.methods.search.box import least_subgradient
from optim.problems.objective import Objective

pytestmark = pytest.mark.filterwarnings("error")
RNG = np.random.default_rng(0)
X = (1 + RNG.normal(size=(80, 240))) * (RNG.random((80, 240)) < 0.2)
X[:, 5], X[:, 6] = 0, 2  # a column that is empty, and one that is constant
Z = X[:, :4] @ [1.0, -1.0, 0.5, 0.5]
WEIGHTS = RNG.integers(4, size=80)
CASES = {
    "squared": (losses.squared, Z + RNG.normal(size=80), ()),
    "two outputs": (losses.squared, Z[:, None] + RNG.normal(size=(80, 2)), (2,)),
    "logistic": (losses.logistic, Z + RNG.logistic(size=80) > 0, ()),
    "softmax": (losses.cross_entropy, np.digitize(Z + RNG.logistic(size=80), [-0.5, 0.5]), (3,)),
    "poisson": (losses.poisson, RNG.poisson(np.exp(Z / 2)), ()),
    "huber": (losses.huber, 2 * Z + RNG.standard_cauchy(80), ()),
    "a user's": (lambda z, y: mg.sqrt(1 + (z - y) ** 2), Z + RNG.normal(size=80), ()),
}


def case(name, form=np.asarray, penalty=None, intercept=True, columns=240):
    loss, y, outputs = CASES[name]
    w = np.zeros((columns, *outputs))
    problem = LinearSum(loss, form(X[:, :columns]), y, WEIGHTS, penalty, intercept)
    return problem, (w, np.zeros(outputs)) if intercept else w


def violation(problem, x):
    objective = Objective(problem, x)
    v = objective.flatten(x)
    return np.abs(least_subgradient(v, objective.value_and_grad(v)[1], objective.l1)).max()


@pytest.fixture(params=["hessian", "columns"])
def form(request, monkeypatch):
    if request.param == "columns":
        monkeypatch.setattr(lasso, "MAX_SIZE", 0)
    return np.asarray if request.param == "hessian" else sparse.csr_array


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("l1, l2, intercept", [(0.02, 0, True), (0.02, 0.01, False), (0, 0.1, True)])
def test_it_finds_the_optimum(name, form, l1, l2, intercept):
    problem, start = case(name, form, ElasticNet(l1, l2), intercept)
    result = minimize(problem, start, CoordinateDescent(), tol=1e-9)
    assert result.status == "converged" and result.steps < 15 and violation(problem, result.x) < 1e-9


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("columns", [10, 240])
def test_each_point_of_a_path_is_optimal(name, form, columns):
    problem, start = case(name, form, columns=columns)
    l1 = np.geomspace(2, 0.01, 12)
    ws, bs = penalty_path(problem, start, l1=l1, l2=1e-3, tol=1e-9)
    assert ws.shape == (12, *start[0].shape) and not ws[0].any() and ws[-1].any()
    for strength, w, b in zip(l1, ws, bs):
        problem.penalty = ElasticNet(strength, 1e-3)
        assert violation(problem, (w, b)) < 1e-7


@pytest.mark.parametrize("shape", [(100, 8), (30, 300)])
def test_the_lasso_path_is_scikit_learns(shape):
    A = np.random.default_rng(1).normal(size=shape)
    y = A[:, 3] - A[:, 6] + np.random.default_rng(2).normal(size=len(A))
    l1 = abs(A.T @ y).max() / len(y) * np.geomspace(1, 0.01, 20)
    theirs = lasso_path(A, y, alphas=l1, tol=1e-13, max_iter=10**6)[1]
    assert_allclose(
        penalty_path(LinearSum(losses.squared, A, y), np.zeros(shape[1]), l1=l1, tol=1e-9), theirs.T, atol=1e-6
    )


@pytest.mark.parametrize("method", [CoordinateDescent(), optim.ProximalNewton()], ids=repr)
@pytest.mark.parametrize("name", ["squared", "softmax"])
def test_the_penalty_may_differ_by_coefficient(name, method, form):
    strengths = np.resize([0.02, 0.05, 0.1], 240) * (np.arange(240) > 2)
    problem, start = case(name, form, ElasticNet(strengths[:, None] if name == "softmax" else strengths, 0.01))
    result = minimize(problem, start, method, tol=1e-9)
    assert violation(problem, result.x) < 1e-9 and result.x[0][:3].all() and not result.x[0].all()


def test_nearly_equal_columns_take_no_longer():
    A = np.column_stack([Z, Z + 1e-4 * X[:, 9], X[:, 10]]) * [1, 1e3, 1e-3]
    y, l2 = CASES["squared"][1], np.geomspace(1e-2, 1e-14, 5)
    exact = [np.linalg.lstsq(np.vstack([A, np.sqrt(80 * a) * np.eye(3)]), np.append(y, [0, 0, 0]))[0] for a in l2]
    found = penalty_path(LinearSum(losses.squared, A, y), np.zeros(3), l2=l2, tol=1e-9)
    assert_allclose(found @ A.T, exact @ A.T, atol=1e-3)


def test_a_loss_that_does_not_suit_it_still_has_a_path():
    problem = LinearSum(lambda z, y: mg.abs(z - y), [[1.0], [1.0], [1.0]], [1.0, 2.0, 7.0])
    assert_allclose(penalty_path(problem, [0.0], l1=[2, 0.5, 0.1]), [[0], [1], [2]], atol=1e-6)


def test_a_run_resumes_from_its_checkpoint(tmp_path):
    problem, start = case("logistic", penalty=optim.L1(0.02))
    run = lambda steps, **more: minimize(problem, start, CoordinateDescent(), steps=steps, tol=0, **more)
    run(1, checkpoint=tmp_path / "run")
    assert_array_equal(run(3, checkpoint=tmp_path / "run").x[0], run(3).x[0])


@pytest.mark.parametrize(
    "problem, message",
    [
        (lambda w: w @ w, "needs a LinearSum"),
        (LinearSum(losses.squared, X, Z, penalty=optim.Ball(1.0)), "no constraint"),
        (LinearSum(lambda z, y: mg.cos(z - y), X, Z), "convex"),
    ],
)
def test_other_problems_are_refused(problem, message):
    with pytest.raises(ValueError, match=message):
        minimize(problem, np.zeros(240), CoordinateDescent())


@pytest.mark.parametrize("l1", [[1, -1], [np.nan], [], [[1, 2], [3, 4]]])
def test_bad_penalties_are_refused(l1):
    with pytest.raises(ValueError, match="non-negative number or a list"):
        penalty_path(*case("squared"), l1=l1)
