"""`minimize(bounds=)`: how it is read, and that nothing is evaluated outside."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
import models
import optim
from optim import losses, minimize
from optim.leaves import to_numpy

rng = np.random.default_rng(0)
X = rng.normal(size=(40, 3))
Y = X @ [1.0, -2.0, 0.2] + 3 + 0.1 * rng.normal(size=40)
LOW, HIGH = np.array([-1.0, -0.3, 0.1]), np.array([0.3, np.inf, 5.0])
OPTIMUM = scipy.optimize.lsq_linear(X, Y, (LOW, HIGH), method="bvls").x
distance = lambda x: sum(mg.sum((leaf - 2) ** 2) for leaf in mg.extend.flatten(x)[0])


def watched(seen):
    """The rows' squared errors. They note each w, also inside transforms and compiled code."""

    def note(w):
        seen.append(w.astype(np.float64))
        return np.zeros_like(w)

    return lambda w, X, y: (X @ (w + mg.callback(note, w, mg.stop_gradient(w))) - y) ** 2 / 2


@pytest.mark.filterwarnings("ignore::optim.ConvergenceWarning")
@pytest.mark.parametrize(
    "method, penalty, dtype, jit",
    [
        *((method, None, np.float64, False) for method in (None, optim.Newton(), optim.GD(), optim.Nesterov())),
        (optim.Nesterov(0.5), None, np.float64, False),
        (optim.Averaged(optim.Adam(0.3)), None, np.float64, False),
        (optim.SVRG(), None, np.float64, False),
        (None, optim.ElasticNet(0.1, 0.1), np.float64, False),
        (None, None, np.float32, False),
        (None, None, np.float64, True),
    ],
    ids=str,
)
def test_nothing_is_evaluated_outside(method, penalty, dtype, jit, tmp_path):
    seen = []
    loss = watched(seen)
    options = {"validation": optim.FiniteSum(loss, X[:9], Y[:9]), "monitor": {"w": lambda w: seen.append(w) or 0}}
    options |= {"bounds": (LOW, HIGH), "checkpoint": tmp_path / "run.npz", "jit": jit, "record": 3, "tol": 1e-30}
    for steps in (3, 25):
        problem = optim.FiniteSum(loss, X, Y, penalty=penalty)
        result = minimize(problem, np.array([9, -9, 0], dtype), method, steps=steps, **options)
    points = np.vstack([seen, result.history["x"]])
    assert len(seen) > 20 and np.all(points >= LOW) and np.all(points <= HIGH)


@pytest.mark.parametrize("method", [None, optim.LBFGS(), optim.Newton(), optim.GD(), optim.Nesterov()], ids=str)
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_bounds_and_a_box_give_the_optimum_exactly_on_its_bounds(method, form):
    problem = optim.LinearSum(losses.squared, form(X), Y)
    boxed = optim.LinearSum(losses.squared, form(X), Y, penalty=optim.Box(LOW, HIGH))
    for result in minimize(problem, np.zeros(3), method, bounds=(LOW, HIGH)), minimize(boxed, np.zeros(3), method):
        assert result.status == "converged" and list(result.x[:2]) == [0.3, -0.3]
        assert_allclose(result.x, OPTIMUM, atol=1e-7)
    assert problem.penalty is None


@pytest.mark.parametrize("method", [None, optim.SAGA()], ids=str)
@pytest.mark.parametrize("l1", [0, 0.3])
def test_bounds_join_the_penalty_and_a_tree_reaches_the_intercept(method, l1):
    problem = optim.LinearSum(losses.squared, X, Y, penalty=optim.ElasticNet(l1, 0.5), intercept=True)
    result = minimize(problem, (np.zeros(3), 0.0), method, bounds=(0, (None, 1.5)), batch_size=method and 40)
    f = lambda v: np.mean((X @ v[:3] + v[3] - Y) ** 2) / 2 + l1 * v[:3].sum() + 0.25 * v[:3] @ v[:3]
    reference = scipy.optimize.minimize(f, np.zeros(4), bounds=[(0, None)] * 3 + [(None, 1.5)], tol=1e-14)
    assert_allclose(np.append(*result.x), reference.x, atol=1e-6)
    assert result.value == pytest.approx(reference.fun) == result.problem(result.x)
    assert result.problem((result.x[0], 1.6)) == np.inf


@pytest.mark.parametrize("bounds", [(0, None), optim.Box(0, None)], ids=str)
def test_bounds_cover_the_intercept_and_the_penalty_box_leaves_it_free(bounds):
    design, y, x0 = np.c_[X, np.ones(40)], Y - 8, (np.zeros(3), 0.0)
    bounded = minimize(optim.LinearSum(losses.squared, X, y, intercept=True), x0, bounds=bounds)
    assert_allclose(np.append(*bounded.x), scipy.optimize.nnls(design, y)[0], atol=1e-8)
    boxed = minimize(optim.LinearSum(losses.squared, X, y, penalty=optim.Box(0, None), intercept=True), x0)
    free = scipy.optimize.lsq_linear(design, y, ([0, 0, 0, -np.inf], np.inf), method="bvls").x
    assert_allclose(np.append(*boxed.x), free, atol=1e-8)
    assert bounded.x[1] == 0 > boxed.x[1]


@pytest.mark.parametrize(
    "x0, high, expected",
    [
        (0.0, 1, 1),
        ([0, 0], [None, 1], [2, 1]),
        ([0, 0], (np.inf, 1), [2, 1]),
        (np.zeros((2, 2)), [0, 1], [0, 1, 0, 1]),
        ((0.0, 0.0), [1, None], [1, 2]),
        ((0.0, 0.0), np.array([1, 0]), [1, 0]),
        ((np.zeros(2), np.zeros(2)), (1, [0, None]), [1, 1, 0, 2]),
        ((np.zeros(2), np.zeros(2)), [0, 1], [0, 1, 0, 1]),
        ([np.zeros(2), np.zeros(2)], [0, 1], [0, 0, 1, 1]),
        ({"a": 0.0, "b": np.zeros(2)}, {"b": [1, 0], "a": None}, [2, 1, 0]),
        ({"a": 0.0, "b": {"c": 0.0, "d": 0.0}}, {"b": 1}, [2, 1, 1]),
        (models.Linear(1, 2, seed=0), {"bias": 1}, [2, 2, 1, 1]),
        (models.Linear(1, 2, seed=0), mg.tree_map(np.ones_like, models.Linear(1, 2, seed=0)), [1, 1, 1, 1]),
    ],
)
def test_a_side_is_a_number_an_array_or_a_tree(x0, high, expected):
    leaves = mg.extend.flatten(minimize(distance, x0, bounds=(None, high)).x)[0]
    assert_allclose(np.concatenate([np.ravel(to_numpy(leaf)) for leaf in leaves]), expected, atol=1e-4)


@pytest.mark.parametrize(
    "x0, bounds, message",
    [
        ({"a": 0.0, "w": np.zeros(2)}, ({"w": [0, 3]}, 1), r"bounds of w\[1\] are crossed.*low=3.0 and high=1.0"),
        (0.0, (np.nan, 1), "crossed"),
        (0.0, (np.inf, None), "crossed"),
        ({"rate": 0.0}, ({"rat": 0}, None), "'rat', but x0 has only"),
        (np.zeros(3), ([0, 0], None), "low bound of x must .* shape"),
        (np.zeros(3), (0, "many"), "high bound of x must"),
        ((0.0, 0.0), ((0, 0, 0), None), "3 parts"),
        (np.zeros(3), [(0, 1)] * 3, "SciPy"),
        (np.zeros(2), [(0, 1), (2, 3)], "ambiguous"),
        (np.zeros(2), ((0, None), (0, None)), "ambiguous"),
    ],
)
def test_bad_bounds_are_refused_by_name(x0, bounds, message):
    with pytest.raises(ValueError, match=message):
        minimize(distance, x0, bounds=bounds)


@pytest.mark.parametrize(
    "penalty, method, message",
    [
        (optim.Ball(1), None, "Ball"),
        (optim.L1(1), optim.LBFGS(), "cannot honour"),
        (optim.L1(1), optim.Adam(), "cannot honour"),
        (optim.L1(1), optim.SGD(momentum=0.9), "cannot honour"),
    ],
)
def test_what_would_miss_the_optimum_is_refused(penalty, method, message):
    with pytest.raises(ValueError, match=message):
        minimize(optim.LinearSum(losses.squared, X, Y, penalty=penalty), np.zeros(3), method, bounds=(0, 1))


def test_problems_without_a_penalty_of_their_own_take_bounds_too():
    stream = optim.Stream(lambda m, y: (m - y) ** 2, lambda rng, n: (rng.normal(5, 0.1, n),))
    for problem in stream, optim.Noisy(distance, 0.1):
        assert minimize(problem, 3.0, bounds=(0, 1), steps=20).x == 1


@pytest.mark.parametrize("method", [None, optim.Newton()], ids=str)
def test_a_checkpoint_resumes_exactly_and_only_with_its_bounds(method, tmp_path):
    rosenbrock = lambda x: (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()
    run = lambda high=0.8, **options: minimize(rosenbrock, [-3.0, 1, 0], method, bounds=(-1.5, high), **options)
    run(steps=4, tol=0, checkpoint=tmp_path / "run.npz")
    with pytest.raises(ValueError, match="another penalty"):
        run(0.9, checkpoint=tmp_path / "run.npz")
    assert_array_equal(run(checkpoint=tmp_path / "run.npz").history["x"][-1], run().x)


def test_a_state_from_outside_is_moved_inside():
    method = optim.Averaged(optim.Nesterov(0.1))
    state = minimize(lambda x: x, 0.0, method, steps=3, tol=0).state
    assert 0.5 <= minimize(lambda x: mg.log(x) ** 2, 1.0, method, steps=3, tol=0, bounds=(0.5, 2), state=state).last < 2
