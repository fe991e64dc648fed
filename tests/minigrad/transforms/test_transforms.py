"""Transforms alone and nested in any order, over trees and containers."""

import itertools
import logging
import threading
from collections import OrderedDict, defaultdict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import optimize

import minigrad as mg
from minigrad.core.context import EAGER, current, using
from minigrad.extend import Container, assign, flatten

Point = namedtuple("Point", "x y")


class Net(Container):
    """tanh(x @ w + frozen) @ w.T, with w held twice."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.layers = [{"w": mg.Tensor(rng.normal(size=(2, 3)), requires_grad=True)}]
        self.tied = self.layers[0]["w"]
        self.frozen = mg.Tensor(rng.normal(size=3))
        self.activation = np.tanh

    def __call__(self, x):
        return self.activation(x @ self.layers[0]["w"] + self.frozen) @ self.tied.T


def test_conventions(run, equals):
    f = lambda a, b, scale=1: (scale * a * b**2, {"b": b})
    (value, aux), (da, db) = run(mg.value_and_grad(f, (0, -1), has_aux=True))(2.0, 3, scale=2.0)
    equals([value, aux["b"], da, db], [36, 3, 18, 24])
    gradient, aux = run(mg.grad(f, 1, has_aux=True))(2.0, 3.0)
    assert type(gradient) is np.ndarray and type(aux["b"]) is np.ndarray and gradient == 12


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: mg.grad(np.sin)(np.ones(2)), r"scalar.*\(2,\)"),
        (lambda: mg.grad(lambda x: (x, x))(1.0), "has_aux"),
        (lambda: mg.grad(np.sin, has_aux=True)(1.0), "pair"),
        (lambda: mg.grad(np.sin, 1)(1.0), "argnums"),
        (lambda: mg.grad(np.add, (0, -2))(1.0, 1.0), "twice"),
        (lambda: mg.jvp(np.sin, np.ones(1), np.ones(1)), "tuples"),
        (lambda: mg.jvp(np.sin, (np.ones(2),), (1.0,)), "shape"),
        (lambda: mg.jvp(np.sin, (1.0,), (1.0, 2.0)), "differ"),
        (lambda: mg.vjp(np.sin, np.ones(2))[1](np.ones((2, 1))), "shape"),
        (lambda: mg.vmap(np.add)(np.ones(2), np.ones(3)), "one length"),
        (lambda: mg.vmap(np.add)(np.ones(2), 1.0), "no axis 0"),
        (lambda: mg.vmap(np.add, (0,))(np.ones(2), 1.0), "in_axes"),
        (lambda: mg.vmap(np.sin, out_axes=None)(np.ones(2)), "out_axes"),
        (lambda: mg.scan(lambda c, x: c, 0.0, np.ones(2)), "pair"),
        (lambda: mg.scan(lambda c, x: (c + x, None), 0.0, np.ones((2, 2))), "carry"),
        (lambda: mg.scan(lambda c, x: (c, None), 0.0, (np.ones(2), np.ones(3))), "leading axis"),
        (lambda: mg.tree_map(np.add, {"a": 1}, {"b": 1}), "differ"),
        (lambda: mg.tree_map(np.add, [[1.0, 2.0]], [1.0]), "differ"),
    ],
)
def test_misuse_is_explained(call, message, run):
    with pytest.raises((TypeError, ValueError), match=message):
        run(call)()


def test_trees(run, equals):
    tree = OrderedDict(p=Point(1.0, [2, None]), q=defaultdict(list, z=np.array([3.0])))
    g = run(mg.grad(lambda t: t["p"].x * t["p"].y[0] * t["q"]["z"][0]))(tree)
    assert type(g) is OrderedDict and type(g["p"]) is Point and g["p"].y[1] is None and g["q"]["new"] == []
    equals([g["p"].x, g["p"].y[0], *g["q"]["z"]], [6, 3, 2])
    equals(mg.jvp(run(lambda d: d["a"] - d["b"]), ({"a": 1.0, "b": 1.0},), ({"b": 1.0, "a": 5.0},))[1], 4)


@pytest.mark.parametrize("mode", [mg.jacrev, mg.jacfwd])
def test_jacobians_of_trees(mode, run, equals):
    a, v = np.arange(6.0).reshape(2, 3), np.array([1.0, 2.0, 3.0])
    blocks = run(mode(lambda a, v: {"av": a @ v, "sum": v.sum()}, (0, 1)))(a, v)
    equals(blocks["av"][0], np.eye(2)[:, :, None] * v)
    equals(blocks["av"][1], a)
    equals(blocks["sum"][0], np.zeros((2, 3)))
    equals(blocks["sum"][1], np.ones(3))


def test_a_container_with_tied_and_frozen_weights(run, same):
    net, x = Net(), np.array([[0.5, -1.0], [2.0, 0.3]])
    w, frozen = net.tied.numpy(), net.frozen.numpy()
    expected = mg.grad(lambda w: np.sum(np.tanh(x @ w + frozen) @ w.T))(w)
    loss = lambda net: net(x).sum()
    g = run(mg.grad(loss))(net)
    assert type(g) is Net and g.tied is g.layers[0]["w"] and type(g.tied) is np.ndarray
    same(g, expected)
    same(mg.grad(run(loss))(net), expected)
    same(mg.jvp(run(loss), (net,), (g,))[1], np.sum(expected**2))
    stepped = run(lambda net, g: mg.tree_map(lambda w, g: w.detach() - g, net, g))(net, g)
    same([stepped.tied, stepped.frozen], [w - expected, frozen])
    assert net.tied.grad is None
    run(loss)(net).backward()
    same(net.tied.grad, expected)
    assert net.frozen.grad is None


def test_a_container_that_is_no_tree_is_refused():
    net = Net()
    net.parent = net
    with pytest.raises(ValueError, match="cycles"):
        flatten(net)
    net.parent = net.__call__
    with pytest.raises(ValueError, match="bound"):
        flatten(net)


def test_a_closed_over_parameter_stays_tracked_and_an_argument_does_not(run, equals):
    w = mg.Tensor(3.0, requires_grad=True)
    assert type(run(mg.grad(lambda x: x**3))(w)) is np.ndarray
    slope = run(mg.grad(lambda x: w**2 * x**2))(w)  # 2 w² x, at x = 3
    slope.backward()
    equals([slope.item(), w.grad], [54, 36])


def test_no_grad_concerns_backward_only(run, equals):
    def f(x):
        with mg.no_grad():
            scale = x * x
        return scale * x

    w = mg.Tensor(2.0, requires_grad=True)
    for nested in (f, lambda x: mg.vmap(f)(x[None])[0], lambda x: mg.scan(lambda c, _: (f(c), None), x, np.ones(1))[0]):
        w.grad = None
        run(nested)(w).backward()
        equals([w.grad, mg.grad(run(nested))(2.0), mg.jvp(run(nested), (2.0,), (1.0,))[1]], [4, 12, 12])
    with mg.no_grad():
        equals(run(mg.grad(lambda x: w * x * x))(1.0), 4)
    assert not mg.no_grad()(lambda: w * w)().requires_grad


def test_stop_gradient_stops_every_derivative(run, equals):
    f = run(lambda x: mg.stop_gradient({"square": x * x})["square"] * x * x)
    w = mg.Tensor(3.0, requires_grad=True)
    f(w).backward()
    equals([w.grad, mg.jacfwd(f)(3.0), mg.hessian(f)(3.0)], [54, 54, 18])


def test_python_may_branch_on_values_under_derivatives(equals):
    def newton_sqrt(a):
        x = a
        for _ in range(10):
            x = (x + a / x) / 2
        while x < 1:
            x = 2 * x
        return x if x > 0 else -x

    equals([mg.grad(newton_sqrt)(4.0), mg.hessian(newton_sqrt)(4.0)], [1 / 4, -1 / 32])
    equals(mg.jacfwd(lambda x: x[x > 0] ** 2)(np.array([-1.0, 2.0])), [[0, 4]])


TRACERS = {"jit": mg.jit, "vmap": mg.vmap, "scan": lambda f: mg.jit(lambda x: mg.scan(lambda c, x: (c, f(x)), 0, x))}
NEEDS_VALUES = [lambda x: x if x.sum() > 0 else -x, lambda x: x[x > 0], lambda x: np.ones(3)[x.argmax()], np.nonzero]


@pytest.mark.parametrize("f", NEEDS_VALUES)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_cannot_branch_on_values(tracer, f):
    with pytest.raises(mg.TraceError, match="mg.where"):
        TRACERS[tracer](f)(np.ones((1, 1)))
    assert current() is EAGER


def test_an_exception_leaves_nothing_behind(run, equals):
    leaked = []

    def fail(x):
        leaked.append(x)
        with mg.no_grad():
            raise KeyError

    with pytest.raises(KeyError):
        run(mg.vmap(mg.grad(fail)))(np.ones(2))
    with pytest.raises(mg.TraceError, match="after its trace"):
        leaked[0] + 1
    with pytest.raises(KeyError):
        mg.grad(fail)(2.0)
    assert current() is EAGER and float(leaked[1] * 2) == 4
    equals(mg.grad(lambda x: x * leaked[1])(1.0), 2)


def test_vmap_axes(run, equals):
    a, b = np.arange(6.0).reshape(2, 3), np.arange(3.0)
    f = lambda d, k, shift=0: {"y": d["a"] * d["b"] * k + shift, "k": 2 * k, "one": 1.0}
    out = run(mg.vmap(f, ({"b": 0, "a": -1}, None), {"y": 1, "k": None, "one": 0}))({"a": a, "b": b}, 2.0, shift=1.0)
    equals(out["y"], 2 * a * b + 1)
    equals(out["k"], 4)
    equals(out["one"], np.ones(3))
    equals(run(mg.vmap(mg.vmap(np.subtract, (None, 0)), (0, None)))(b, a[1]), b[:, None] - a[1])
    equals(run(mg.vmap(lambda table, i: table[i], (None, 0)))(a, np.array([1, -2])), a[::-1])
    equals(run(mg.vmap(mg.grad(lambda x: x @ x)))(a[:0]), a[:0])


# Each of these leaves a scalar function unchanged, by way of one feature of the engine.
def through_scan(f):
    return lambda x: mg.scan(lambda c, k: (c + k * f(x * 1), None), 0.0, np.array([0.25, 0.75]))[0]


def through_scanned_rows(f):
    return lambda x: mg.scan(lambda c, row: (row, f(c)), x, mg.stack([x, 2 * x]))[1].mean()


WRAPPERS = {
    "jit": mg.jit,
    "vmap": lambda f: lambda x: mg.vmap(f)(mg.stack([x, x + 1]))[0],
    "vmap closure": lambda f: lambda x: mg.vmap(lambda k: k * f(x))(np.array([0.25, 0.75])).sum(),
    "scan closure": through_scan,
    "scan": through_scanned_rows,
    "custom_vjp": lambda f: mg.custom_vjp(f, lambda g, out, x: (g * mg.grad(f)(x),)),
    "jvp closure": lambda f: lambda x: mg.jvp(lambda k: k * f(x), (2.0,), (1.0,))[1],
    "grad closure": lambda f: lambda x: mg.grad(lambda k: k * f(x))(2.0),
    "jit closure": lambda f: lambda x: mg.jit(lambda k: k * f(x))(1.0),
}
sine = mg.elementwise(np.sin, lambda out, x: np.cos(x))


@pytest.mark.parametrize("outer, inner", list(itertools.product(WRAPPERS, repeat=2)))
def test_any_two_features_nest_under_every_derivative(outer, inner, equals):
    f, x = WRAPPERS[outer](WRAPPERS[inner](sine)), 0.7
    equals(mg.value_and_grad(f)(x), [np.sin(x), np.cos(x)])
    for second, first in itertools.product([mg.jacrev, mg.jacfwd], repeat=2):
        equals(second(first(f))(x), -np.sin(x))
    equals(mg.jit(mg.vmap(mg.hessian(f)))(np.array([x, 1.0])), -np.sin([x, 1.0]))
    w = mg.Tensor(x, requires_grad=True)
    (f(w) + mg.grad(f)(w * 1)).backward()
    equals(w.grad, np.cos(x) - np.sin(x))


def test_per_example_gradients(run, same):
    net, X = Net(), np.random.default_rng(1).normal(size=(5, 2))
    gradient = mg.grad(lambda net, x: np.sum((net(x) - x) ** 2))
    same(run(mg.vmap(gradient, (None, 0)))(net, X).tied, np.stack([gradient(net, x).tied for x in X]))


def test_an_ensemble_is_a_batch_of_containers(run, same):
    net, x = Net(), np.ones(2)
    members = [mg.tree_map(lambda w, k=k: k * w.numpy(), net) for k in (1, 2)]
    ensemble = mg.tree_map(lambda *ws: np.stack(ws), *members)
    same(run(mg.vmap(lambda net: net(x)))(ensemble), mg.stack([member(mg.Tensor(x)) for member in members]))


def test_a_loss_that_holds_the_networks_derivative_in_its_input(run, same):
    net, X = Net(), np.random.default_rng(1).normal(size=(4, 2))
    loss = lambda net: np.mean(mg.vmap(mg.jacfwd(net))(X) ** 2)
    mg.check_grads(run(loss), (net,))
    run(lambda: loss(net))().backward()
    same(run(mg.grad(loss))(net).tied, net.tied.grad)


def test_a_third_derivative(run, equals):
    x = 0.3
    equals(run(mg.grad(mg.grad(mg.grad(np.tanh))))(x), (6 * np.tanh(x) ** 2 - 2) / np.cosh(x) ** 2)


def test_jit_reads_parameters_at_each_call(equals):
    w, c, traces = mg.Tensor(1.0, requires_grad=True), np.array([1.0, 2.0]), []
    f = mg.jit(lambda x: traces.append(x) or w * c * x)
    equals(f(1.0), [1, 2])
    assign(w, 10.0)
    equals(f(2.0), [20, 40])
    assert len(traces) == 1  # and so a side effect happens once
    f(np.ones(2))
    assert len(traces) == 2


def test_jit_follows_a_closed_over_tensor_that_is_frozen_or_unfrozen(equals):
    w = mg.Tensor(1.0)
    f = mg.jit(lambda x: w * w * x)
    f(1.0)
    w.requires_grad = True
    assign(w, 3.0)
    f(2.0).backward()
    equals(w.grad, 12)
    w.requires_grad = False
    assert type(f(2.0)) is np.ndarray


@dataclass
class Settings:
    t: object


@dataclass(eq=False, slots=True)
class Slotted:
    t: object


@pytest.mark.parametrize("kind", [SimpleNamespace, Settings, Slotted])
def test_jit_follows_the_objects_that_a_module_holds(kind, equals):
    net, traces = Net(), []
    net.cfg = kind(t=SimpleNamespace(inner=kind(t=2.0), lock=threading.Lock(), log=logging.getLogger("net")))
    inner = net.cfg.t.inner
    net.cfg.t.parent, net.cfg.t.rng, net.cfg.t.f = net.cfg, np.random.default_rng(0), mg.jit(lambda x: x)
    f = mg.jit(lambda m, x: traces.append(m.cfg.t.rng) or m.cfg.t.f(m.cfg.t.inner.t * x))
    equals([f(net, 1.0), f(net, 2.0), len(traces)], [2, 4, 1])
    for inner.t in (3.0, np.array(4.0), mg.Tensor(5.0)):
        equals(f(net, 1.0), inner.t)
    assign(inner.t, 6.0)
    equals(f(net, 1.0), 6)
    inner.t = np.ones(1)
    f(net, 1.0)
    inner.t *= 7
    equals(f(net, 1.0), [7])


def test_jit_follows_a_static_object_that_changes(equals):
    f, settings = mg.jit(lambda s, x: s.t * x, static_argnums=0), Slotted(2.0)
    f(settings, 1.0)
    settings.t = 3.0
    equals(f(settings, 1.0), 3)


def test_static_arguments_may_set_shapes_and_branches(equals):
    f = mg.jit(lambda x, n, kind: x[:n].sum() if kind == "sum" else x[:n].max(), static_argnums=(1, 2))
    equals([f(np.arange(4.0), 3, "sum"), f(np.arange(4.0), 4, "sum"), f(np.arange(4.0), 3, "max")], [3, 6, 2])


def test_threads_do_not_disturb_each_other(run, equals):
    barrier = threading.Barrier(3, timeout=60)
    shared = run(mg.grad(lambda x, k: np.sum(k * x**2)))

    def meet(x):
        barrier.wait()  # each thread is now inside a different mode
        y = x * x
        barrier.wait()
        return y

    def work(k):
        w = mg.Tensor(3.0, requires_grad=True)
        found = [lambda: meet(w).requires_grad, mg.no_grad()(lambda: meet(w).requires_grad), lambda: mg.jit(meet)(3.0)]
        return found[k](), [shared(np.full(50, float(i)), float(k))[0] for i in range(200)]

    with ThreadPoolExecutor(3) as pool:
        modes, gradients = zip(*pool.map(work, range(3)))
    assert modes == (True, False, 9)
    equals(gradients, 2 * np.outer(range(3), range(200)))


@pytest.mark.parametrize("method", ["BFGS", "L-BFGS-B", "SLSQP", "trust-exact", "Newton-CG", "trust-krylov"])
def test_scipy_takes_our_functions(method, run):
    f = lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
    second = {"trust-exact": {"hess": run(mg.hessian(f))}, "Newton-CG": {"hess": run(mg.hessian(f))}}
    second["trust-krylov"] = {"hessp": run(lambda x, v: mg.hvp(f, x, v))}
    for fun, jac in [(run(f), run(mg.grad(f))), (run(mg.value_and_grad(f)), True)]:
        result = optimize.minimize(fun, np.zeros(3), jac=jac, method=method, tol=1e-10, **second.get(method, {}))
        np.testing.assert_allclose(result.x, 1, atol=1e-4)


class Counter:
    """Counts the ops that run, and the numbers that they compute."""

    def __init__(self, f, *args):
        self.ops = self.numbers = 0
        with using(observer=self):
            f(*args)

    def made(self, node):
        if node.value is not None:
            self.ops, self.numbers = self.ops + 1, self.numbers + node.value.size

    def derived(self, node, derivative):
        pass


def test_what_a_gradient_costs_in_each_mode():
    f = lambda x: np.sum(np.sin(x) * np.exp(x) / (1 + x**2))
    counts = {}
    for d in (10, 300):
        x = mg.Tensor(np.ones(d))
        value, reverse, forward = (Counter(g, x) for g in (f, mg.grad(f), mg.jacfwd(f)))
        assert reverse.numbers < 5 * value.numbers and forward.numbers > d * value.numbers
        assert Counter(mg.hvp, f, x, x).numbers < 20 * value.numbers
        counts[d] = reverse.ops, forward.ops, Counter(mg.hessian(f), x).ops
    assert counts[10] == counts[300]  # one batched sweep, not a loop over columns


def test_the_hessian_of_a_composition(run, same):
    rng = np.random.default_rng(0)
    a, x, v = rng.normal(size=(4, 3)), rng.normal(size=3), rng.normal(size=3)
    inner, outer = lambda x: np.tanh(a @ x), mg.logsumexp
    jacobian, y = mg.jacfwd(inner)(x), inner(x)
    curvature = np.tensordot(mg.grad(outer)(y), mg.hessian(inner)(x), 1)
    expected = jacobian.T @ mg.hessian(outer)(y) @ jacobian + curvature
    same(run(mg.hessian(lambda x: outer(inner(x))))(x), expected)
    same(run(lambda x, v: mg.hvp(lambda x: outer(inner(x)), x, v))(x, v), expected @ v)


def test_static_arguments_by_name(equals):
    traces = []

    @mg.jit(static_argnames=("n", "kind"))
    def f(x, n=2, *, kind="sum"):
        traces.append((n, kind))
        return getattr(np, kind)(x[:n])

    x = np.array([1.0, 2.0, 4.0])
    equals([f(x), f(x, 3), f(x, n=1), f(x=x, kind="max"), f(2 * x, 3), f(x, 3, kind="max")], [3, 7, 1, 2, 14, 4])
    assert len(traces) == 5
    with pytest.raises(ValueError, match="static_argnames has"):
        mg.jit(lambda x: x, static_argnames="n")
    with pytest.raises(TypeError, match="hashable"):
        f(x, n=[1])


@pytest.mark.parametrize("jacobian", [mg.jacfwd, mg.jacrev])
def test_jacobians_with_aux(jacobian, run, equals):
    matrix, aux = run(jacobian(lambda x: (x**2, {"total": x.sum()}), has_aux=True))(np.array([1.0, 2.0]))
    equals(matrix, [[2, 0], [0, 4]])
    equals(aux["total"], 3)


def test_a_parameter_made_inside_starts_anew_unless_it_is_kept(run):
    def descend(w, x):
        (w * x).backward()
        with mg.no_grad():
            w -= w.grad
        w.grad = None
        return w.detach()

    new, kept = lambda: mg.Tensor(0.0, requires_grad=True), []
    local, lazy = run(lambda x: descend(new(), x)), run(lambda x: descend((kept or kept.append(new()) or kept)[0], x))
    assert [(local(1.0).item(), lazy(1.0).item()) for _ in range(3)] == [(-1, -1), (-1, -2), (-1, -3)]


@pytest.mark.parametrize("outer", [mg.jacfwd, mg.jacrev])
def test_derivatives_of_a_pullback_that_reads_the_result(outer, run, equals):
    exp = mg.custom_vjp(np.exp, lambda g, out, x: (g * out,))
    x = np.array([0.5, -1.0])
    equals(run(mg.jacrev(exp))(x), np.diag(np.exp(x)))
    equals(run(outer(mg.grad(lambda x: exp(x * x).sum())))(x), np.diag((2 + 4 * x * x) * np.exp(x * x)))
