"""`Groups`, and the exponential average."""

import numpy as np
import pytest

import models
import optim
from optim import SGD, Adam, Groups, minimize

backends = pytest.mark.parametrize("jit", [False, True])
START = {"body": {"w": np.array([1.0, -2.0]), "b": np.array(0.5)}, "head": np.array([3.0, 0.1])}


def body(p):
    return (p["w"] ** 4).sum() + (p["b"] - p["w"][0]) ** 2


def head(v):
    return ((v - 1) ** 2).sum()


def both(p):
    return body(p["body"]) + head(p["head"])


def flat(p):
    return np.hstack([p["body"]["w"], p["body"]["b"], p["head"]])


@backends
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: optim.Averaged(m, decay=0.5)], ids=["plain", "averaged"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Adam(optim.schedules.cosine(0.1, 9)), SGD(0.1, momentum=0.5)),
        (optim.Clipped(SGD(0.05), 0.3), optim.Nesterov(lambda k: 0.1 if k < 4 else 0.01)),
    ],
)
def test_separate_groups_move_as_separate_runs_do(first, second, wrap, jit):
    run = lambda f, x0, method, jit=False: minimize(f, x0, wrap(method), steps=9, tol=0, jit=jit).x
    expected = {"body": run(body, START["body"], first), "head": run(head, START["head"], second)}
    found = run(both, START, Groups({"body.*": first, "*": second}), jit)
    np.testing.assert_allclose(flat(found), flat(expected), rtol=1e-12)


def test_the_first_match_wins_and_a_module_is_named_by_its_attributes():
    model = models.MLP([2, 3, 1], seed=0, dtype=np.float64)
    total = lambda model: sum(p.sum() for p in model.parameters())
    method = Groups({"*.bias": SGD(1.0), "layers.0.*": SGD(2.0), "*": SGD(3.0)})
    moved = minimize(total, model, method, steps=1).x
    for old, new, lr in zip(model.parameters(), moved.parameters(), [2, 1, 3, 1], strict=True):
        np.testing.assert_allclose(old.numpy() - new.numpy(), lr)


@backends
def test_each_group_is_thresholded_by_its_own_step(jit):
    X, y = np.array([[1.0], [-1.0]]), np.array([3.0, 1.0])
    loss = lambda p, X, y: optim.losses.squared(X @ p["w"] + p["b"], y)
    problem, start = optim.FiniteSum(loss, X, y, penalty=optim.L1(0.25)), {"w": np.zeros(1), "b": 0.0}
    x = minimize(problem, start, Groups({"w": optim.GD(0.9), "b": optim.GD(0.3)}), jit=jit).x
    assert (x["w"][0], x["b"]) == pytest.approx((0.75, 1.75))


def test_groups_resume_and_continue(tmp_path):
    groups = {"body.b": SGD(0.1), "body.*": Adam(0.1), "*": SGD(0.1, momentum=0.5)}
    run = lambda steps, groups=groups, **more: minimize(both, START, Groups(groups), steps=steps, **more)
    state = run(4, checkpoint=tmp_path / "run").state
    for later in run(9, checkpoint=tmp_path / "run"), run(5, state=state):
        np.testing.assert_array_equal(flat(later.x), flat(run(9).x))
    with pytest.raises(ValueError, match="another method"):
        run(9, dict(reversed(groups.items())), checkpoint=tmp_path / "run")


def test_richardson_doubles_the_step_of_every_group():
    run = lambda method: flat(minimize(both, START, optim.Richardson(method), steps=5).x)
    np.testing.assert_allclose(run(Groups({"head": SGD(0.01), "*": SGD(0.01)})), run(SGD(0.01)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Groups({"bdy.*": Adam(), "*": Adam()}), r"'bdy\.\*' matches no parameter.*'body.w'"),
        (lambda: Groups({"body.*": Adam()}), "no pattern matches the parameter 'head'"),
        (lambda: Groups({"*": SGD()}), "give '.' an lr"),
        (lambda: Groups({"*": optim.SAGA(0.1)}), "needs an update rule"),
        (lambda: Groups({"*": optim.LBFGS()}), "needs an update rule"),
        (lambda: Groups({"*": optim.Averaged(Adam())}), "needs an update rule"),
        (lambda: Groups([Adam()]), "takes a dict"),
        (lambda: optim.Averaged(Groups({"*": Adam()}), "lr"), "one step size"),
        (lambda: optim.Richardson(Groups({"*": SGD(lambda k: 0.1)})), "constant step"),
        (lambda: optim.Averaged(Adam(), decay=1), "decay"),
        (lambda: optim.Averaged(Adam(), "linear", decay=0.9), "cannot go with"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        minimize(both, START, make(), steps=1)


@backends
@pytest.mark.parametrize("start", [0, 3])
def test_the_exponential_average_follows_its_recursion(start, jit):
    result = minimize(lambda x: x * x / 2, 8.0, optim.Averaged(SGD(0.25), start=start, decay=0.9), steps=10, jit=jit)
    iterates = 8 * 0.75 ** np.arange(11)
    mean = iterates[start]
    for x in iterates[start + 1 :]:
        mean = 0.9 * mean + 0.1 * x
    assert (result.x, result.last) == pytest.approx((mean, iterates[-1]), rel=1e-12)


def test_the_theory_of_plain_averages_is_not_applied_to_an_exponential_one():
    with pytest.raises(ValueError, match="average of all iterates"):
        optim.theory.bound(optim.Averaged(SGD(0.1), decay=0.9), 10, L=1.0, D=1.0, sigma=1.0)
    method = optim.Averaged(SGD(optim.schedules.power(0.5, 0.6)), decay=0.9)
    with pytest.raises(ValueError, match="uniform average"):
        optim.confidence_interval(minimize(optim.Noisy(lambda x: x * x, 1.0), 0.0, method, steps=50))
