"""`State` under each transform, in trees and in files."""

import copy
import pickle
import threading

import numpy as np
import pytest

import minigrad as mg
from minigrad.extend import Container, Loop, evaluating, flatten, is_copy, is_training, require, sandbox, set_training


class Tracker(Container):
    """w * (x - mean), where the mean follows x while training."""

    _training = True

    def __init__(self):
        self.w = mg.Tensor([2.0, 3.0], requires_grad=True)
        self.mean, self.calls = mg.State(np.zeros(2)), mg.State(0)

    def __call__(self, x):
        y = self.w * (x - self.mean.value)
        if is_training(self):
            self.mean.value = (self.mean.value + x) / 2
            self.calls.value += 1
        return y


X = np.array([4.0, 8.0])
loss = lambda model, x: model(x).sum()


def test_reads_see_earlier_writes(run, equals):
    total = mg.State(np.zeros(2))

    @run
    def add(x):
        before = total.value
        total.value += x
        total.value *= 2
        return before, total.value

    equals(add(X)[1], 2 * X)
    kept = total.value.numpy()
    equals(np.array(add(X)), [2 * X, 6 * X])
    total.value = [1, 1]
    equals(add(X)[0], [1, 1])
    equals(kept, 2 * X)


def test_shape_and_dtype_stay(run):
    small, count = mg.State(np.zeros(2, np.float32)), mg.State(np.uint8(0))
    run(lambda x: setattr(small, "value", x))(X)
    assert small.value.dtype == small.dtype == np.float32 and small.shape == (2,)
    with pytest.raises(ValueError, match=r"keeps its shape \(2,\)"):
        run(lambda x: setattr(small, "value", x[0]))(X)
    with pytest.raises(TypeError, match="keeps its dtype uint8"):
        run(lambda x: setattr(count, "value", x[0]))(X)
    with pytest.raises(OverflowError):
        run(lambda n: setattr(count, "value", n))(300)
    with pytest.raises(TypeError, match=r"\.value"):
        run(lambda x: mg.multiply(x, small))(X)


def test_a_number_promotes_as_one(run):
    beta = mg.State(0.0)
    beta.value = np.float64(0.5)
    for state in [beta, copy.copy(beta), pickle.loads(pickle.dumps(beta))]:
        assert run(lambda x, state=state: state.value * x)(np.ones(2, np.float32)).dtype == np.float32


def test_it_owns_its_memory(run):
    source = X.copy()
    state = mg.State(source)
    result = run(lambda x: (setattr(state, "value", x), state.value)[1])(source)
    source[:] = 0
    if isinstance(result, np.ndarray):
        result[:] = 0
    assert state.value.tolist() == [4, 8]


def test_no_gradient_flows_into_it(run, equals):
    last = mg.State(0.0)

    def f(x):
        last.value = x * x
        return last.value * x

    equals(run(mg.grad(f))(3.0), 9)
    equals(mg.jvp(run(f), (3.0,), (1.0,))[1], 9)
    run(f)(mg.Tensor(2.0, requires_grad=True))
    assert last.value.item() == 4 and not last.value.requires_grad


def test_a_compiled_call_commits_only_on_success():
    model = Tracker()
    checked = mg.jit(lambda x: require(model(x), x > 0, "positive"))
    with pytest.raises(ValueError, match="positive"):
        checked(-X)
    with pytest.raises(mg.TraceError):
        mg.jit(lambda x: bool(model(x)[0]))(X)
    checked.source(X)
    assert model.calls.value == 0 and not model.mean.value.any()


TRANSFORMS = {
    "plain": lambda f: f,
    "grad": mg.grad,
    "grad of jit": lambda f: mg.grad(mg.jit(f)),
    "hessian": lambda f: mg.hessian(f, 1),
    "jacfwd of jit": lambda f: mg.jacfwd(mg.jit(f), 1),
    "vmap": lambda f: lambda model, x: mg.vmap(lambda m, k: k * f(m, x), (None, 0))(model, np.ones(3)),
    "grad of scan": lambda f: mg.grad(lambda m, x: mg.scan(lambda c, v: (c + f(m, v), None), 0.0, x[None])[0]),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_share_the_cells_of_their_arguments(transform, run, equals):
    f, models = run(transform(loss)), [Tracker(), Tracker()]
    for model in [*models, models[1]]:
        f(model, X)
    assert [model.calls.value.item() for model in models] == [1, 2]
    equals(models[0].mean.value, X / 2)
    equals(models[1].mean.value, X * 3 / 4)


def test_one_trace_serves_all_states_of_a_kind():
    traces = []
    f = mg.jit(lambda model, x: traces.append(1) or model(x))
    for _ in range(3):
        f(Tracker(), X)
    assert len(traces) == 1


def test_a_state_may_be_both_argument_and_closure(run):
    a, b = mg.State(0), mg.State(0)

    @run
    def f(first, second):
        first.value += 1
        a.value += 10
        second.value += 100
        return first.value

    assert [int(f(*pair)) for pair in [(b, b), (a, b), (b, a), (a, a)]] == [101, 21, 202, 242]


def test_recomputation_sees_the_forward_pass_and_writes_nothing(run, equals):
    model = Tracker()
    y = run(lambda xs: mg.scan(lambda c, x: (c + model(x).sum(), None), 0.0, xs)[0])(np.stack([X, X]))
    model.mean.value = [100, 100]
    y.backward()
    equals(model.w.grad, X + X / 2)
    assert model.calls.value == 2 and model.mean.value[0] == 100


def test_a_probe_writes_nothing():
    model = Tracker()
    mg.check_grads(loss, (model, X))
    with sandbox() as box:
        mg.jit(loss)(model, X)
        assert model.calls.value == 1
    assert model.calls.value == 0 and set(box.written) == {model.mean, model.calls} and not box.drew
    box.commit()
    assert model.calls.value == 1


def test_scan_carries_cells_through_nested_loops(run, equals):
    count, scale = mg.State(0), mg.State(10)

    def inner(c, _):
        count.value += 1
        return c, count.value * scale.value

    f = run(lambda n: mg.scan(lambda c, _: mg.scan(inner, c, length=2), n, length=3)[1])
    equals(f(0), [[10, 20], [30, 40], [50, 60]])
    scale.value = 1
    equals(f(0), [[7, 8], [9, 10], [11, 12]])
    run(lambda: mg.scan(inner, 0, length=0))()
    assert count.value == 12


def test_a_state_made_inside_starts_anew(run, equals):
    def total(xs):
        state = mg.State(0.0)
        mg.scan(lambda c, x: (c, setattr(state, "value", state.value + x)), None, xs)
        return state

    f = run(total)
    first, second = f(X), f(2 * X)
    assert (first.value, second.value) == (12, 24)


def descend(model, x):
    return mg.tree_map(lambda w, g: w - g, model, mg.grad(loss)(model, x))


def test_tree_map_copies_the_states(run, equals):
    model, step = Tracker(), run(descend)
    once = step(model, X)
    twice = step(once, X)
    assert [m.calls.value.item() for m in (model, once, twice)] == [1, 2, 2]
    equals(twice.w, [2, 3] - X - X / 2)
    assert run(lambda m: m)(model).calls is model.calls


def test_a_module_in_the_carry(run, equals):
    model, xs = Tracker(), np.stack([X, X])
    last, calls = run(lambda m: mg.scan(lambda m, x: (descend(m, x), m.calls), m, xs))(model)
    equals(last.w, [2, 3] - X - X / 2)
    assert (model.calls.value, last.calls.value, calls.value.tolist()) == (0, 2, [1, 2])
    last, _ = run(lambda m: mg.scan(lambda m, x: (m, m(x)), m, xs))(model)
    assert last.calls is model.calls and model.calls.value == 2


def test_vmap_refuses_a_batched_write_to_a_shared_state(run):
    model = Tracker()
    for f in [model, lambda x: model(X + mg.random.uniform()), lambda x: mg.scan(lambda c, _: (c, model(x)), 0, X)]:
        with pytest.raises(ValueError, match="State that all examples share"):
            run(mg.vmap(f))(np.ones((3, 2)))
    assert model.calls.value == 0
    run(mg.vmap(lambda x: mg.scan(lambda c, _: (c + x * model(X), None), x, X)))(np.ones((3, 2)))
    assert model.calls.value == 2


def test_vmap_maps_over_a_state(run, equals):
    totals = mg.State(np.zeros((2, 3)))

    def add(total, x):
        total.value += x
        return total.value.sum()

    f = run(mg.vmap(add, (1, 0)))
    f(totals, np.arange(3.0))
    equals(f(totals, np.arange(3.0)), [0, 4, 8])
    equals(totals.value, [[0, 2, 4]] * 2)


def test_per_example_gradients_of_a_module_with_states(run, equals):
    model = Tracker()
    doubled = lambda m, x: mg.tree_map(lambda g: 2 * g, mg.grad(loss)(m, x))
    with evaluating():
        g = run(mg.vmap(doubled, (None, 0)))(model, np.stack([X, -X]))
    equals(g.w, [2 * X, -2 * X])
    equals(g.mean.value, [0, 0])


def test_the_mode_is_part_of_a_trace(run):
    model = Tracker()
    inner = run(lambda x: model(x))
    for f in [inner, run(lambda x: mg.scan(lambda c, v: (c, inner(v)), 0.0, x[None])), lambda x: run(loss)(model, x)]:
        model.calls.value = 0
        for training in [True, False, True, False, True]:
            model._training = training
            f(X)
            with evaluating():
                f(X)
        assert model.calls.value == 3


def test_a_function_may_set_the_mode(run):
    model, traces = Tracker(), []

    @run
    def evaluate(x):
        traces.append(1)
        set_training(model, False)
        model(x)
        set_training(model, True)

    for training in [True, False, False]:
        set_training(model, training)
        evaluate(X)
        assert is_training(model)
    assert model.calls.value == 0 and len(traces) == (1 if run is mg.jit else 3)


def test_another_thread_sees_neither_a_trace_nor_the_override():
    model, seen = Tracker(), []

    @mg.jit
    def f(x):
        model(x)
        with evaluating():
            thread = threading.Thread(target=lambda: seen.append((model.calls.value.item(), is_training(model))))
            thread.start()
            thread.join()

    f(X)
    assert seen == [(0, True)]


def test_copies_are_known_while_their_transform_runs(run):
    model, seen = Tracker(), []
    result = run(mg.grad(lambda m: seen.append((is_copy(m), is_copy(model))) or loss(m, X)))(model)
    assert seen == [(True, False)] and not is_copy(result)


def test_it_is_no_leaf_but_is_saved(tmp_path, equals):
    model = Tracker()
    model(X)
    tree = {"model": model, "beta": mg.State(0.5)}
    leaves, structure = flatten(tree)
    assert len(leaves) == 1 and structure.state_paths == ("model.mean", "model.calls", "beta")
    mg.save(tmp_path / "file", tree)
    equals(mg.load(tmp_path / "file")["model"]["mean"], X / 2)
    like = {"model": Tracker(), "beta": mg.State(0.0)}
    loaded = mg.load(tmp_path / "file", like)
    equals(loaded["model"](X), [4, 12])
    assert (loaded["model"].calls.value, like["model"].calls.value, loaded["beta"].value) == (2, 0, 0.5)
    with pytest.raises(ValueError, match="beta"):
        mg.load(tmp_path / "file", {"model": model, "beta": mg.State(X)})
    twin = copy.deepcopy(model)
    twin(X)
    assert (model.calls.value, twin.calls.value) == (1, 2)
    assert repr(model.mean) == "State([2., 4.])"


def test_a_solver_loop_reads_a_state_again_when_it_is_traced_again():
    rate = mg.State(1.0)
    loop = Loop(lambda total, x, fixed: total + rate.value * x, 0.0, X)
    loop.run(X)
    rate.value = 10
    loop.retrace()
    loop.run(X)
    assert loop.state == 132


def test_a_gradient_that_only_the_untaken_branch_gives_is_none(run):
    a, b = (mg.Tensor(1.0, requires_grad=True) for _ in range(2))
    backward = run(lambda x: mg.cond(x > 0, lambda: a * x, lambda: b * x).backward())
    for x, expected in (2.0, [2, None]), (-3.0, [None, -3]):
        a.grad = b.grad = None
        backward(x)
        assert [a.grad, b.grad] == expected


def test_a_total_that_starts_as_a_python_number_adds_in_its_own_precision(run):
    total = mg.State(2.0**24)

    def add(x):
        total.value += x
        total.value = total.value + x
        total.value -= -x
        return total.value * x

    assert run(add)(np.float32(1)).dtype == np.float32 and total.value == 2**24 + 3


def test_a_write_to_a_part_of_the_value_reaches_the_state(run, equals):
    counts = mg.State(np.zeros(3))

    def count(i):
        counts.value[i] += 1

    for i in 0, 2, 2:
        run(count)(i)
    equals(counts.value, [1, 0, 2])
