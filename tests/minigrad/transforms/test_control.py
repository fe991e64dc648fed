"""scan, and users' own ops and rules."""

import numpy as np
import pytest
from scipy import special

import minigrad as mg


def recurrent(w, h, xs):
    def step(carry, row):
        state = np.tanh(w @ carry["h"] + row[0] * row[1])
        return {"count": carry["count"] + 1, "h": state}, (state.sum() * carry["count"], state.argmax())

    return mg.scan(step, {"h": h, "count": 0}, (xs, np.arange(len(xs))))


def recurrent_args(length):
    rng = np.random.default_rng(length)
    return rng.normal(size=(2, 2)), rng.normal(size=2), rng.normal(size=(length, 2))


@pytest.mark.parametrize("length", [0, 1, 4, 120])
def test_scan_equals_a_python_loop(length, run, same):
    w, h, xs = args = recurrent_args(length)
    ys, winners = np.zeros(length), np.zeros(length, int)
    for i, x in enumerate(xs):
        h = np.tanh(w @ h + x * i)
        ys[i], winners[i] = h.sum() * i, h.argmax()
    same(run(recurrent)(*args), ({"h": h, "count": length}, (ys, winners)))


@pytest.mark.parametrize("length", [0, 3])
def test_derivatives_through_scan(length, run):
    mg.check_grads(run(recurrent), recurrent_args(length))


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (None, None, 0)])
def test_vmap_of_scan(axes, run, same):
    args = recurrent_args(3)
    rows = [recurrent(*(x if axis is None else k * x for x, axis in zip(args, axes))) for k in (1, 2)]
    batch = [x if axis is None else np.stack([x, 2 * x]) for x, axis in zip(args, axes)]
    same(run(mg.vmap(recurrent, axes))(*batch), mg.tree_map(lambda *ys: np.stack(ys), *rows))


@pytest.mark.parametrize("length", [0, 2, 3])
def test_a_python_number_in_the_carry_adopts_the_dtype(length, run, same):
    xs = np.arange(1, length + 1, dtype=np.float32)
    f = lambda xs: mg.scan(lambda total, x: (total + x, total), 0, xs)
    same(run(f)(xs), (xs.sum(), xs.cumsum() - xs))


def test_a_carry_may_be_swapped_or_replaced(run, equals):
    f = lambda a, b: mg.scan(lambda c, x: ((c[1], c[0], x, 1.0), c[0]), (a, b, a, b), np.arange(3.0))
    last, ys = run(f)(np.array(5.0), np.array(7.0))
    equals(last, [7, 5, 2, 1])
    equals(ys, [5, 7, 5])


erf = mg.elementwise(special.erf, lambda out, x: 2 / np.sqrt(np.pi) * np.exp(-x * x))
blend = mg.elementwise(lambda x, y: x * y + x, lambda out, x, y: y + 1, lambda out, x, y: x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_elementwise_under_every_transform(dtype, run, same):
    x, y = np.array([[0.1], [-0.7]], dtype), np.array([1, 2, 3], dtype)
    f = lambda x, y: blend(erf(x), y)
    same(run(f)(x, y), special.erf(x) * (y + 1))
    same(run(mg.vmap(f, (0, None)))(x, y), special.erf(x) * (y + 1))
    mg.check_grads(run(f), (x, y))


def test_elementwise_checks_its_functions(run):
    with pytest.raises(TypeError, match="partial"):
        mg.elementwise(np.sin)
    with pytest.raises(TypeError, match="argument"):
        blend(1.0)
    with pytest.raises(ValueError, match="shape"):
        run(mg.elementwise(np.sum, lambda out, x: 1))(np.ones(2))


def test_a_custom_rule_replaces_the_derivative_in_both_modes(run, equals):
    f = mg.custom_vjp(lambda x, k: np.floor(x) * k, lambda g, out, x, k: (g * k, None))
    x = np.array([0.5, 1.5])
    for mode in (mg.jacrev, mg.jacfwd):
        by_x, by_k = run(mode(f, (0, 1)))(x, 3.0)
        equals(by_x, 3 * np.eye(2))
        equals(by_k, [0, 0])
    equals(mg.grad(lambda x: run(mg.vmap(f, (0, None)))(x, 3).sum())(x), [3, 3])


def test_a_custom_rule_over_trees_that_uses_its_result(run):
    def pullback(g, out, p, label):
        return {"a": g[0] * out[0] + g[1] * p["b"], "b": g[1] * p["a"]}, None

    f = mg.custom_vjp(lambda p, label: (np.exp(p["a"]), p["a"] * p["b"], p["a"].argmax()), pullback)
    mg.check_grads(run(lambda p: f(p, "text")), ({"a": np.array([0.1, 0.2]), "b": 2.0},), order=3)


def test_a_rule_that_clips_the_gradient(run, equals):
    clip = mg.custom_vjp(lambda x: x, lambda g, out, x: (np.clip(g, -1, 1),))
    equals(run(mg.vmap(mg.grad(lambda x: clip(x) ** 2)))(np.array([0.25, 3.0])), [0.5, 1])


def test_what_a_custom_function_closes_over_keeps_its_derivative(run, equals):
    def f(x, w):
        return mg.custom_vjp(lambda x: x * w**2, lambda g, out, x: (g * w**2,))(x)

    equals(run(mg.grad(f, (0, 1)))(2.0, 3.0), [9, 12])
    equals(run(mg.hessian(f, 1))(2.0, 3.0), 4)
    equals(run(mg.grad(mg.grad(f, 0), 1))(2.0, 3.0), 6)
    for outer in (mg.jacrev, mg.jacfwd):
        for inner in (mg.jacrev, mg.jacfwd):
            with pytest.raises(TypeError, match="closes over"):
                run(outer(inner(f, 1), 0))(2.0, 3.0)


@pytest.mark.parametrize("rule, message", [(lambda g, out, x: g, "tuple"), (lambda g, out, x: (g[:2],), "shape")])
def test_a_malformed_rule_is_refused(rule, message, run):
    with pytest.raises((TypeError, ValueError), match=message):
        run(mg.jacrev(mg.custom_vjp(np.sin, rule)))(np.ones(3))


def test_length_and_reverse(run, equals):
    equals(run(lambda x: mg.scan(lambda c, none: (2 * c, c), x, length=3)[1])(1.0), [1, 2, 4])
    backwards = lambda xs: mg.scan(lambda c, x: (10 * c + x, c), 0.0, xs, length=3, reverse=True)
    last, ys = run(backwards)(np.array([1.0, 2.0, 3.0]))
    equals(last, 321)
    equals(ys, [32, 3, 0])
    equals(run(mg.jacrev(lambda xs: backwards(xs)[1]))(np.ones(3)), [[0, 1, 10], [0, 0, 1], [0, 0, 0]])
    for arguments, message in [((np.ones(2), 3), "2 rows"), ((None, -1), "negative"), ((), "or a length")]:
        with pytest.raises(ValueError, match=message):
            mg.scan(lambda c, x: (c, x), 0.0, *arguments)
