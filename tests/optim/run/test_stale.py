"""Nothing that a run has traced, computed ahead or saved outlives its truth."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse

import minigrad as mg
import models
import optim
from optim import losses, minimize

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 3))
Y = X @ [1.0, -2.0, 0.5] + rng.normal(size=60)
W0 = np.zeros(3)
backends = pytest.mark.parametrize("jit", ["auto", True, False])


def setter(box, value, at):
    def callback(result):
        if result.steps >= at:
            box[0] = value

    return callback


@pytest.mark.parametrize(("steps", "jit"), [(200, "auto"), (200, True), (20_000, "auto")])
def test_a_callback_moves_the_target(steps, jit):
    t = [1.0]
    result = minimize(lambda x: (x - t[0]) ** 2, 0.0, optim.SGD(0.1), steps=steps, callback=setter(t, 5.0, 1), jit=jit)
    assert result.x == pytest.approx(5) and result.value == pytest.approx(0)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("method", [None, optim.Newton(), optim.GD(), optim.GD(0.5)], ids=repr)
def test_an_optimum_that_a_callback_has_just_moved_is_no_convergence(method, jit):
    t = np.ones(1)
    result = minimize(lambda x: ((x - t) ** 2).sum(), [0.0], method, callback=setter(t, 5.0, 1), jit=jit)
    assert result.status == "converged" and result.x == pytest.approx([5])


@pytest.mark.parametrize(
    ("form", "method"),
    [
        (scipy.sparse.csr_array, optim.SAGA(0.03)),
        (np.asarray, optim.SVRG(0.03)),
        (lambda X: da.from_array(X, chunks=(30, 3)), optim.LocalSGD(optim.SVRG(0.03), 30)),
    ],
    ids=["sparse", "dense", "chunks"],
)
def test_every_executor_sees_a_changed_loss(form, method):
    factor = [1.0]
    problem = optim.LinearSum(lambda z, y: losses.squared(z, factor[0] * y), form(X), Y)
    result = minimize(problem, W0, method, epochs=60, record=4, callback=setter(factor, 3.0, 1), jit=True)
    np.testing.assert_allclose(result.x, 3 * np.linalg.lstsq(X, Y)[0], rtol=1e-5)


@backends
def test_a_schedule_is_not_evaluated_past_the_next_callback(jit):
    lr, asked = [0.1], []

    def schedule(k):
        asked.append(np.max(k))
        return lr[0] * 0.99999**k

    def callback(result):
        assert max(asked, default=0) <= result.steps
        lr[0] = 0.1 * (result.steps < 10)

    result = minimize(lambda x: -x, 0.0, optim.SGD(schedule), steps=100, record=11, callback=callback, jit=jit)
    assert result.x == pytest.approx(np.sum(0.1 * 0.99999 ** np.arange(10)))


def test_a_function_that_comes_to_branch_goes_on_eagerly():
    branches = [False]
    f = lambda x: (x - 5) ** 2 if branches[0] and x > -1 else (x - 1) ** 2
    result = minimize(f, 0.0, optim.SGD(0.1), steps=2000, record=[1800], callback=setter(branches, True, 1))
    assert result.x == pytest.approx(5) and result.backend == "numpy"


@pytest.mark.parametrize("method", [optim.SGD(0.1), optim.GD()], ids=repr)
def test_what_is_too_long_to_compile_runs_eagerly(method, monkeypatch):
    monkeypatch.setattr("minigrad.transforms.tracing.MAX_OPS", 12)
    f = lambda x: sum((x[0] - i) ** 2 for i in range(3)) + 1e-4 * x[1] ** 2
    result = minimize(f, [0.0, 1.0], method, steps=1200, tol=0)
    assert result.backend == "numpy" and result.x[0] == pytest.approx(1, abs=1e-3)


def test_a_short_run_of_a_wide_network_is_compiled():
    images, labels = rng.random((4000, 784), np.float32), rng.integers(10, size=4000)
    problem = optim.FiniteSum(lambda model, X, y: losses.cross_entropy(model(X), y), images, labels)
    assert minimize(problem, models.MLP([784, 64, 10], seed=0), epochs=5, batch_size=64).backend == "numba"


@pytest.mark.parametrize(
    "make",
    [
        optim.SGD,
        optim.SVRG,
        optim.SAGA,
        lambda lr: optim.Nesterov(lr),
        lambda lr: optim.Averaged(optim.Clipped(optim.Adam(lr), 2.0), "lr"),
    ],
)
def test_the_backends_agree_with_callbacks_schedules_early_stopping_and_a_resume(make, tmp_path):
    def run(jit, *budgets):
        knobs = [0.0, 1.0]
        loss = lambda w, X, y: losses.squared(X @ w, y) + knobs[0] * (w * w).sum()
        held_out = optim.LinearSum(losses.squared, X, Y / 3)
        method = make(lambda k: 0.01 * knobs[1] / (1 + k / 500))

        def callback(result):
            if result.steps in (6, 12):
                knobs[:] = result.steps / 100, 0.7

        options = {"validation": held_out, "patience": 3, "callback": callback, "batch_size": 10, "jit": jit}
        options["checkpoint"] = tmp_path / str(jit) if len(budgets) > 1 else None
        return [minimize(optim.FiniteSum(loss, X, Y), W0, method, steps=steps, **options) for steps in budgets][-1]

    eager = run(False, 2000)
    assert eager.status == "stopped"
    for other in (run(True, 2000), run("auto", 15, 2000), run(True, 9, 2000)):
        assert other.steps == eager.steps
        np.testing.assert_allclose([other.x, other.last], [eager.x, eager.last], rtol=1e-9)


@pytest.mark.parametrize("method", [optim.Adam(0.1), optim.Richardson(optim.SGD(0.1, momentum=0.5))], ids=repr)
def test_a_state_is_matched_by_name(method):
    f = lambda p: (p["a"] - 1) ** 2 + 2 * (p["b"] + 3) ** 2
    first = minimize(f, {"a": 0.0, "b": 0.0}, method, steps=5)
    second = minimize(f, {"b": 0.0, "a": 0.0}, method, steps=5, state=first.state)
    assert second.x == minimize(f, {"a": 0.0, "b": 0.0}, method, steps=10).x
    with pytest.raises(ValueError, match="another shape"):
        minimize(lambda p: p["a"] * p["c"], {"a": 0.0, "c": 0.0}, method, steps=5, state=first.state)


@pytest.mark.parametrize("other", [optim.SGD(0.1, momentum=0.5), optim.RMSProp()], ids=repr)
def test_a_state_of_the_same_shapes_but_another_meaning_is_refused(other):
    state = minimize(lambda x: x * x, 1.0, optim.AdaGrad(), steps=2).state
    with pytest.raises(ValueError, match="another kind of method"):
        minimize(lambda x: x * x, 1.0, other, steps=2, state=state)
    w = mg.Tensor(1.0, requires_grad=True)
    with pytest.raises(ValueError, match="another rule"):
        optim.Optimizer([w], other).state = optim.Optimizer([w], optim.AdaGrad()).state


@pytest.mark.parametrize("method", [None, optim.SGD(1e-3)], ids=repr)
def test_a_checkpoint_of_a_function_that_differs_only_where_the_run_went_is_refused(method, tmp_path):
    walled = lambda wall: lambda x: (x - 10) ** 2 + 100 * mg.relu(x - wall) ** 2
    minimize(walled(2), 0.0, method, steps=200, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="another loss"):
        minimize(walled(5), 0.0, method, steps=400, checkpoint=tmp_path / "run")


def test_a_checkpoint_with_other_validation_is_refused(tmp_path):
    held_out = lambda labels: optim.LinearSum(losses.logistic, X, labels)
    call = {"problem": held_out(Y > 0), "x0": W0, "method": optim.SGD(0.1), "steps": 9, "checkpoint": tmp_path / "run"}
    minimize(**call, validation=held_out(Y > 1))
    with pytest.raises(ValueError, match="validation"):
        minimize(**call, validation=held_out(Y < 1))


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: optim.Noisy(f, 0.01)], ids=["exact", "noisy"])
def test_patience_owes_nothing_to_the_budget(wrap, tmp_path):
    options = {"validation": lambda x: (x - 0.45) ** 2, "patience": 3}
    run = lambda steps, **more: minimize(
        wrap(lambda x: (x - 1) ** 2), 0.0, optim.GD(0.001), steps=steps, **options | more
    )
    run(200, checkpoint=tmp_path / "run")
    resumed, whole = run(1000, checkpoint=tmp_path / "run"), run(1000)
    assert whole.status == "stopped" and resumed.steps == whole.steps and resumed.x == pytest.approx(whole.x)


@pytest.mark.parametrize("observer", ["callback", "monitor"])
def test_an_error_of_an_observer_saves_the_run(observer, tmp_path):
    def fail(_, calls=[]):  # noqa: B006 (a counter)
        calls.append(1)
        if len(calls) == 10:
            raise OSError("the log is full")

    call = {"problem": lambda x: x * x, "x0": 1.0, "method": optim.SGD(0.01), "steps": 100, "record": 11}
    call[observer] = fail if observer == "callback" else {"log": fail}
    with pytest.raises(OSError, match="log is full"):
        minimize(**call, checkpoint=tmp_path / "run")
    assert mg.load(tmp_path / "run")["steps"] == 90
    assert minimize(**call, checkpoint=tmp_path / "run").x == pytest.approx(0.98**100)


@pytest.mark.parametrize("method", [optim.SGD(0.1), optim.Clipped(optim.SGD(0.1), 5.0)], ids=repr)
def test_the_step_size_of_an_optimizer_can_be_assigned(method):
    w = mg.Tensor(0.0, requires_grad=True)
    optimizer = optim.Optimizer([w], method)
    for lr, expected in [(0, 0), (0.5, -0.5), (lambda k: k, -2.5)]:
        optimizer.lr = lr
        optimizer.zero_grad()
        (1 * w).backward()
        optimizer.step()
        assert w.item() == expected
    assert optimizer.lr == 3
    with pytest.raises(ValueError, match="lr"):
        optimizer.lr = -1
    with pytest.raises(AttributeError, match="momentum"):
        optimizer.momentum = 0.9
