"""A step written by hand: `zero_grad`, `backward` and `step`, eagerly and under `jit`."""

import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
import optim
from minigrad.extend import Container, assign, require

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((6, 5, 3)), RNG.standard_normal((6, 5, 2))
W0, B0 = RNG.standard_normal((3, 2)), RNG.standard_normal(2)


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    return mg.jit if request.param == "compiled" else lambda f: f


class Line(Container):
    def __init__(self):
        self.w, self.b = mg.Tensor(W0, requires_grad=True), mg.Tensor(B0, requires_grad=True)

    def loss(self, x, y):
        return ((x @ self.w + self.b - y) ** 2).sum() / 2


def gradients(w, b, x, y):
    error = x @ w + b - y
    return x.T @ error, error.sum(0)


def set_up(method, run):
    model, traces = Line(), []
    opt = optim.Optimizer(model, method)

    @run
    def step(x, y):
        traces.append(1)
        opt.zero_grad()
        loss = model.loss(x, y)
        loss.backward()
        opt.step()
        return loss

    return model, opt, step, traces


def descend(rates, w=W0, b=B0):
    """Plain gradient descent in NumPy, with a pair of step sizes for each batch."""
    for x, y, (for_w, for_b) in zip(X, Y, rates):
        gw, gb = gradients(w, b, x, y)
        w, b = w - for_w * gw, b - for_b * gb
    return w, b


def assert_at(model, point):
    assert_allclose(model.w.numpy(), point[0], rtol=1e-11)
    assert_allclose(model.b.numpy(), point[1], rtol=1e-11)


def test_adam_follows_its_formula(run):
    model, opt, step, traces = set_up(optim.Adam(0.1, weight_decay=0.2), run)
    point, m, v, first = [W0, B0], [0, 0], [0, 0], model.w.numpy()
    for k, (x, y) in enumerate(zip(X, Y), 1):
        assert step(x, y).item() == pytest.approx(((x @ point[0] + point[1] - y) ** 2).sum() / 2)
        for i, g in enumerate(last := gradients(*point, x, y)):
            m[i], v[i] = 0.9 * m[i] + 0.1 * g, 0.999 * v[i] + 0.001 * g * g
            move = m[i] / (1 - 0.9**k) / (np.sqrt(v[i] / (1 - 0.999**k)) + 1e-8)
            point[i] = point[i] * (1 - 0.1 * 0.2 * (i == 0)) - 0.1 * move
    assert_at(model, point)
    assert type(model.w.grad) is np.ndarray and model.w.requires_grad and opt.state["k"] == 6
    assert_allclose(model.w.grad, last[0])
    assert_array_equal(first, W0)
    assert (len(traces) <= 1) == (type(step(x, y)) is np.ndarray) == (run is mg.jit)


RULES = [optim.SGD(0.01, momentum=0.9), optim.Nesterov(0.01), optim.Clipped(optim.RMSProp(0.01), 0.5), optim.AdaGrad()]


@pytest.mark.parametrize("method", RULES, ids=repr)
def test_eager_and_compiled_steps_can_alternate(method):
    (plain, _, step, _), (mixed, _, other, _) = (set_up(method, lambda f: f) for _ in range(2))
    compiled = mg.jit(other)
    for k, (x, y) in enumerate(zip(X, Y)):
        with mg.detect_anomaly():  # which runs every op by itself
            step(x, y)
        (compiled if k % 3 else other)(x, y)
    assert_at(mixed, (plain.w.numpy(), plain.b.numpy()))


def test_lr_is_read_at_each_call(run):
    model, opt, step, traces = set_up(optim.SGD(0.01), run)
    factor = [0.002]
    changes = {1: 0.0, 2: 0.03, 3: lambda k: factor[0] * k if isinstance(k, int) else None, 5: 0.02}
    for k, (x, y) in enumerate(zip(X, Y)):
        if k in changes:
            opt.lr = changes[k]
        step(x, y)
        factor[0] /= 1 + (k == 3)
    assert_at(model, descend([(lr, lr) for lr in (0.01, 0, 0.03, 0.006, 0.004, 0.02)]))
    assert len(traces) <= 3 or run is not mg.jit  # a new number is no new trace, but a schedule's closure is guarded


def test_lr_can_change_inside_the_step(run):
    model, opt, step, _ = set_up(optim.SGD(0.04), lambda f: f)

    @run
    def halving(x, y):
        step(x, y)
        opt.lr /= 2

    for x, y in zip(X[:3], Y):
        halving(x, y)
    assert_at(model, descend([(lr, lr) for lr in (0.04, 0.02, 0.01)]))
    assert opt.lr == 0.005


def test_groups_have_their_own_rules(run):
    method = optim.Groups({"w": optim.SGD(lambda k: 0.01 * k), "*": optim.SGD(0.05)})
    model, _, step, _ = set_up(method, run)
    for k, (x, y) in enumerate(zip(X, Y)):
        model.w.requires_grad = k != 2
        step(x, y)
    assert_at(model, descend([(0.01 * k * (k != 2), 0.05) for k in range(6)]))
    with pytest.raises(ValueError, match="named_parameters"):
        optim.Optimizer([model.w], method)


def test_freezing_selects_a_trace(run):
    model, _, step, traces = set_up(optim.SGD(0.01), run)
    for k, (x, y) in enumerate(zip(X, Y)):
        model.w.requires_grad = k % 2 == 0
        step(x, y)
        assert (model.w.grad is None) == (k % 2 == 1)
    assert_at(model, descend([(0.01 * (k % 2 == 0), 0.01) for k in range(6)]))
    assert len(traces) <= 2 or run is not mg.jit


def test_a_frozen_parameter_is_read_at_each_call(run):
    model = Line()
    model.b.requires_grad = False
    f, looks = run(lambda x: x * model.b.sum()), run(lambda x: x * np.asarray(model.b)[0])
    for b in [B0, 2 * B0]:
        assign(model.b, b)
        assert_allclose([f(1.0).item(), looks(1.0)], [b.sum(), b[0]])


def test_gradients_add_up_over_calls(run):
    model = Line()
    opt = optim.Optimizer(model, optim.SGD(0.01))
    accumulate, finish = run(lambda x, y: model.loss(x, y).backward()), run(lambda: (opt.step(), opt.zero_grad()))
    point = W0, B0
    for rows in [[0, 1, 2], [3], [4, 5]]:
        for i in rows:
            accumulate(X[i], Y[i])
        finish()
        point = [p - 0.01 * g for p, g in zip(point, gradients(*point, np.vstack(X[rows]), np.vstack(Y[rows])))]
    assert_at(model, point)
    assert model.w.grad is None
    with pytest.raises(RuntimeError, match="backward"):
        finish()


def test_two_optimizers_see_each_others_steps(run):
    model = Line()
    first, second = optim.Optimizer([model.w], optim.SGD(0.01)), optim.Optimizer([model.b], optim.SGD(0.02))

    @run
    def step(x, y):
        for opt in (first, second, first):
            opt.zero_grad()
            model.loss(x, y).backward()
            opt.step()

    w, b = W0, B0
    for x, y in zip(X, Y):
        step(x, y)
        w = w - 0.01 * gradients(w, b, x, y)[0]
        b = b - 0.02 * gradients(w, b, x, y)[1]
        w = w - 0.01 * gradients(w, b, x, y)[0]
    assert_at(model, (w, b))
    assert (first.state["k"], second.state["k"]) == (12, 6)


def test_an_update_without_an_optimizer(run):
    model = Line()

    @run
    def step(x, y):
        model.loss(x, y).backward()
        model.b.grad *= 2
        with mg.no_grad():
            for p in (model.w, model.b):
                p -= 0.01 * p.grad
                p.grad = None

    for x, y in zip(X, Y):
        step(x, y)
    assert_at(model, descend([(0.01, 0.02)] * 6))


def test_the_model_and_the_optimizer_can_be_arguments():
    def step(model, opt, x, y):
        opt.zero_grad()
        model.loss(x, y).backward()
        opt.step()

    traces = []
    step = mg.jit(lambda *args, step=step: traces.append(1) or step(*args))
    pairs = [(model, optim.Optimizer(model, optim.SGD(lr))) for model, lr in [(Line(), 0.01), (Line(), 0.02)]]
    for x, y in zip(X, Y):
        for pair in pairs:
            step(*pair, x, y)
    for model, opt in pairs:
        assert_at(model, descend([(opt.lr, opt.lr)] * 6))
    assert len(traces) <= 2


@pytest.mark.parametrize("inner", [mg.jit, lambda f: f])
def test_a_whole_epoch_in_one_scan(inner, run):
    model, opt, step, _ = set_up(optim.SGD(lambda k: 0.01 / (1 + k)), inner)
    losses = run(lambda: mg.scan(lambda _, batch: (None, step(*batch)), None, (X, Y)))()
    assert_at(model, descend([(0.01 / (1 + k),) * 2 for k in range(6)]))
    assert losses[1].shape == (6,) and opt.state["k"] == 6
    assert_allclose(model.b.grad, gradients(*descend([(0.01 / (1 + k),) * 2 for k in range(5)]), X[5], Y[5])[1])


def test_gradients_add_up_in_a_scan(run):
    model = Line()
    opt = optim.Optimizer(model, optim.SGD(0.01))

    @run
    def step(xs, ys):
        opt.zero_grad()
        rows = mg.scan(lambda _, batch: (model.loss(*batch).backward(), batch[1]), None, (xs, ys))[1]
        opt.step()
        return rows

    assert_array_equal(step(X, Y), Y)
    assert_at(model, [p - 0.01 * g for p, g in zip((W0, B0), gradients(W0, B0, np.vstack(X), np.vstack(Y)))])


def test_backward_stops_at_no_grad_inside_a_loop(run):
    w = mg.Tensor(3.0, requires_grad=True)

    def turn(c, _):
        with mg.no_grad():
            constant = w * w
        return c + w * constant, None

    run(lambda: mg.scan(turn, 0.0, length=2)[0].backward())()
    assert w.grad == 18


def test_a_failed_step_changes_nothing():
    model, count = Line(), mg.State(0)
    opt = optim.Optimizer(model, optim.Adam(lambda k: 0.1 - k))

    @mg.jit
    def step(x, y):
        count.value += 1
        opt.zero_grad()
        model.loss(require(x, mg.isfinite(x), "not finite"), y).backward()
        opt.step()

    seen = lambda: pickle.dumps([model.w.numpy(), model.w.grad, opt.state, count])
    step(X[0], Y[0])
    before = seen()
    opt.lr = 0.1
    for x, y, message in [(X[1] * np.nan, Y[1], "not finite"), (X[1], Y[1, :3], "broadcast")]:
        with pytest.raises(ValueError, match=message):
            step(x, y)
    opt.lr = lambda k: -1
    for call in [opt.step, lambda: step(X[1], Y[1])]:
        with pytest.raises(ValueError, match="step size"):
            call()
    assert seen() == before


@pytest.mark.parametrize("transform", [mg.vmap, mg.grad, lambda f: lambda x: mg.jvp(f, (x,), (x,))])
def test_training_is_refused_under_vmap_and_derivatives(transform, run):
    model, opt, step, _ = set_up(optim.SGD(0.01), run)
    step(X[0], Y[0])
    for f in [lambda x: step(x, Y[0]), run(lambda x: opt.step() or x.sum())]:
        with pytest.raises(mg.TraceError, match="cannot run under (vmap|a derivative)"):
            transform(f)(X if transform is mg.vmap else X[0])
    assert opt.state["k"] == 1


def test_a_gradient_is_never_cut_in_silence():
    model, _, step, _ = set_up(optim.SGD(0.01), mg.jit)
    features = X[0] * mg.Tensor(1.0, requires_grad=True)
    with pytest.raises(mg.TraceError, match="detach"):
        step(features, Y[0])
    with pytest.raises(mg.TraceError, match="detach"):
        mg.jit(lambda: mg.scan(lambda h, _: (h * model.b[0], step(h, Y[0])), X[0], length=2))()
    step(features.detach(), Y[0])


def test_a_users_rule_is_compiled_and_follows_its_settings():
    @dataclass
    class Scaled(optim.Rule):
        lr: float = 1.0
        factor: float = 1.0

        def update(self, x, g, state, lr, k):
            traces.append(1)
            x -= self.factor * g
            return x, state

    w, rule, traces = mg.Tensor([0.0], requires_grad=True), Scaled(), []
    opt = optim.Optimizer([w], rule)
    w.grad = np.ones(1)
    step = mg.jit(opt.step)
    for rule.factor in [1.0, 1.0, 1.0, 4.0]:
        step()
    assert (w.item(), len(traces)) == (-7, 2)


def test_a_rule_that_cannot_be_traced_runs_eagerly():
    @dataclass
    class Impure(optim.Rule):
        lr: float = 1.0
        calls: int = 0

        def update(self, x, g, state, lr, k):
            self.calls += 1
            return (x - self.calls if k > 0 else x), state

    w = mg.Tensor(0.0, requires_grad=True)
    opt = optim.Optimizer([w], Impure())
    w.grad = 1.0
    for _ in range(3):
        opt.step()
    assert w.item() == -5


def test_any_parameters_may_have_gradients():
    parameters = [mg.Tensor(0.0, requires_grad=True) for _ in range(4)]
    opt = optim.Optimizer(parameters, optim.SGD(1.0))
    for pattern in range(1, 16):
        for i, p in enumerate(parameters):
            p.grad = np.float64(pattern) if pattern >> i & 1 else None
        opt.step()
    assert [p.item() for p in parameters] == [-sum(n for n in range(16) if n >> i & 1) for i in range(4)]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_by_itself(duplicate):
    model, opt, step, _ = set_up(optim.Adam(0.1), lambda f: f)
    step(X[0], Y[0])
    twin, other = duplicate((model, opt))
    opt.step()
    other.step()
    assert_array_equal(twin.w.numpy(), model.w.numpy())
    assert other.state["k"] == opt.state["k"] == 2


def adam_steps(w, slopes):
    """Adam(0.1) in NumPy, on the steps that have a gradient."""
    m = v = 0
    for t, g in enumerate([g for g in slopes if g is not None], 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        w = w - 0.1 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    return w


def test_a_parameter_that_is_thawed_later_trains_from_its_own_first_step(run):
    def make():
        model = Line()
        model.w.requires_grad = False
        opt = optim.Optimizer(model, optim.Groups({"w": optim.Adam(0.1), "b": optim.SGD(0.1)}))
        return model, opt, run(lambda x: (opt.zero_grad(), (x * model.w + model.b).sum().backward(), opt.step())[0])

    (model, opt, step), (_, other, _) = make(), make()
    for k in range(5):
        model.w.requires_grad = k >= 2
        assert len(opt.parameters) == 1 + (k >= 2)
        step(k + 1.0)
    assert_allclose(model.w.numpy(), adam_steps(W0, [3, 4, 5]))
    other.state = opt.state
    mg.tree_map(assert_array_equal, other.state, opt.state)


@pytest.mark.parametrize("nested", [False, True])
def test_a_parameter_that_the_taken_branch_does_not_use_stays(run, nested):
    model = Line()
    opt = optim.Optimizer(model, optim.Adam(0.1))

    @run
    def step(uses, slope):
        opt.zero_grad()
        hidden = slope * model.w
        loss = lambda: mg.cond(uses, lambda: hidden.sum() + model.b.sum(), lambda: model.b.sum())
        (mg.cond(slope < 9, loss, lambda: model.b.sum()) if nested else loss()).backward()
        opt.step()

    slopes = [2.0, None, 1.0 if nested else 0.0, None, -1.0]
    for slope in slopes:
        step(slope is not None, slope or 0.0)
    assert_at(model, (adam_steps(W0, slopes), adam_steps(B0, [1] * 5)))


def test_an_assigned_lr_is_part_of_the_state_and_scales_all_groups(run, tmp_path):
    method = optim.Groups({"w": optim.SGD(0.02), "b": optim.SGD(0.04)})
    model, opt, step, _ = set_up(method, run)
    other = optim.Optimizer(Line(), method)
    other.lr /= 4
    mg.save(tmp_path / "state", other.state)
    opt.state = mg.load(tmp_path / "state", like=opt.state)
    step(X[0], Y[0])
    assert opt.lr == 0.25
    assert_at(model, descend([(0.005, 0.01)]))


@pytest.mark.parametrize("settings", [{}, {"weights": "lr"}, {"weights": "linear", "start": 2}])
def test_the_average_is_that_of_minimize(run, settings):
    method = optim.Clipped(optim.Averaged(optim.SGD(optim.schedules.linear(0.1, 9)), **settings), 3.0)
    model, opt, step, _ = set_up(method, run)
    assert_at(opt.average(), (W0, B0))
    for _ in range(5):
        step(X[0], Y[0])
    result = optim.minimize(lambda line: line.loss(X[0], Y[0]), Line(), method, steps=5, jit=False)
    assert_at(opt.average(), (result.x.w.numpy(), result.x.b.numpy()))
    assert_at(model, (result.last.w.numpy(), result.last.b.numpy()))
