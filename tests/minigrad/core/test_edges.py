"""Derivatives at the points where libraries are known to go wrong. Expected values are worked out by hand."""

import gc
import itertools
import sys

import numpy as np
import pytest

import minigrad as mg
from minigrad.extend import assign

MODES = [mg.jacrev, mg.jacfwd]
nan, inf = np.nan, np.inf

GRADIENTS = {
    "the branch not taken": (lambda x: np.where(x > 1, np.sqrt(x - 1), 3 * x).sum(), [-2, 5], [3, 0.25]),
    "x log x guarded": (lambda x: np.where(x > 0, x * np.log(x), 0).sum(), [0, 1, -1], [0, 1, 0]),
    "a guarded quotient": (lambda x: np.where(x != 0, 1 / x, x).sum(), [0, 2], [1, -0.25]),
    "an overflow not taken": (lambda x: np.where(x > 30, x, np.log1p(np.exp(x))).sum(), [1000, 0], [1, 0.5]),
    "an element not taken": (lambda x: np.sqrt(x)[1], [-1, 4], [0, 0.25]),
    "a loser of max": (lambda x: np.log(x).max(), [0, 2], [0, 0.5]),
    "a squared norm at its minimum": (lambda w: np.linalg.norm(w - np.array([1, 2])) ** 2, [1, 2], [0, 0]),
    "norms at zero": (lambda x: sum(np.linalg.norm(x, p) for p in (None, 1, 3, inf)), [0, 0], [0, 0]),
    "a norm whose squares underflow": (np.linalg.norm, [1e-200, 0], [1, 0]),
    "a norm whose squares overflow": (np.linalg.norm, [3e200, 4e200], [0.6, 0.8]),
    "a deviation whose squares underflow": (np.std, [1e-200, 3e-200], [-0.5, 0.5]),
    "hypot of subnormal numbers": (lambda x: np.hypot(x[0], x[1]), [3 * 2.0**-1060, 4 * 2.0**-1060], [0.6, 0.8]),
    "a singular determinant": (np.linalg.det, [[1, 3], [2, 6]], [[6, -2], [-3, 1]]),
    "the determinant of zero": (np.linalg.det, [[0]], [[1]]),
    "the deviation of a constant": (np.std, [2, 2], [0, 0]),
    "hypot at zero": (lambda x: np.hypot(x[0], x[1]), [0, 0], [0, 0]),
    "repeated indices": (lambda x: x[[2, 0, 2, 2]] @ np.array([1, 10, 100, 1000]), [1, 2, 3], [10, 0, 1101]),
    "repeated writes": (lambda v: mg.zeros_like(v).at[[1, 1, 0]].set(v) @ np.array([2, 3, 4]), [1, 1, 1], [0, 3, 2]),
    "a value tied with itself": (lambda t: np.max(np.stack([t, t, 0, t])), 7, 1),
    "ties in max": (np.max, [7, 7, 0, 7], [1 / 3, 1 / 3, 0, 1 / 3]),
    "ties in min": (np.min, [-inf, -inf, 0], [0.5, 0.5, 0]),
    "ties in maximum": (lambda x: np.maximum(x[0], x[1]) + 4 * np.minimum(x[0], x[0]), [1, 1], [4.5, 0.5]),
    "kinks": (lambda x: (mg.relu(x) + 10 * abs(x)).sum(), [-1, 0, 1], [-10, 0, 11]),
    "an integer": (lambda x: x / 4, 3, 0.25),
    "a product with one zero": (np.prod, [5, 0, 4], [0, 20, 0]),
    "a product with two zeros": (np.prod, [0, 7, 0], [0, 0, 0]),
    "logsumexp with -inf": (mg.logsumexp, [-inf, 3, 3], [0, 0.5, 0.5]),
    "log_softmax with -inf": (lambda x: mg.log_softmax(x)[1], [-inf, 3, 3], [0, 0.5, -0.5]),
    "logaddexp with -inf": (lambda x: np.logaddexp(x[0], x[1]), [-inf, 3], [0, 1]),
    "sigmoid far out": (lambda x: mg.sigmoid(x).sum(), [-800, 0, 800], [0, 0.25, 0]),
    "softplus far out": (lambda x: mg.softplus(x).sum(), [-inf, -800, 800, inf], [0, 0, 1, 1]),
    "the exponent of zero": (lambda y: (0.0**y).sum(), [0.5, 2], [0, 0]),
    "a negative base": (lambda x: (x**3).sum(), [-2, 0], [12, 0]),
    "a true infinity": (lambda x: np.sqrt(x).sum(), [0, 4], [inf, 0.25]),
    "a true NaN": (lambda x: np.sqrt(x).sum(), [-1, 4], [nan, 0.25]),
    "the square of a root": (lambda x: np.sqrt(x) ** 2, 0, 1),
    "an unused argument": (lambda x: 3.0, [1, 2], [0, 0]),
    "no elements": (lambda x: np.exp(x).sum(), [], []),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient(name, mode, run, equals):
    f, x, expected = GRADIENTS[name]
    equals(run(mode(f))(np.array(x)), expected)


SERIES = {  # the value and the first three derivatives at 0
    "exponents in an array": (lambda x: np.sum(np.array([2, 3, 5]) * x ** np.arange(3)), [2, 3, 10, 0]),
    "a square": (lambda x: (2 * x) ** 2, [0, 0, 8, 0]),
    "a cube as a product": (lambda x: x * x * x, [0, 0, 0, 6]),
    "a product of zeros": (lambda x: np.prod(x * np.array([1, 2, 3])), [0, 0, 0, 36]),
    "the logistic loss": (lambda z: mg.softplus(z) - z, [np.log(2), -0.5, 0.25, 0]),
    "the logistic loss by logaddexp": (lambda z: np.logaddexp(0, -z), [np.log(2), -0.5, 0.25, 0]),
    "the logistic loss by logsumexp": (lambda z: mg.logsumexp(np.stack([0, -z])), [np.log(2), -0.5, 0.25, 0]),
    "a determinant of rank 0": (
        lambda x: np.linalg.det(x * np.array([[1, 2, 0], [3, 4, 0], [5, 0, 2]])),
        [0, 0, 0, -24],
    ),
    "a guarded sinc": (lambda x: np.where(x == 0, 1 - x * x / 6, np.sin(x) / x), [1, 0, -1 / 3, 0]),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", SERIES)
def test_higher_derivatives_at_zero(name, run, equals):
    f, expected = SERIES[name]
    orders = list(itertools.product(MODES, repeat=3))
    for first, second, third in orders[2:6:3] if run is mg.jit else orders:
        equals(run(lambda x, a=first, b=second, c=third: [g(x) for g in (f, a(f), b(a(f)), c(b(a(f))))])(0.0), expected)


@pytest.mark.parametrize("outer, inner", list(itertools.product(MODES, repeat=2)))
def test_nested_derivatives_are_not_confused(outer, inner, run, equals):
    equals(run(outer(lambda a: a * inner(lambda b: a * b**2)(3.0)))(5.0), 60)
    equals(run(outer(lambda a: a * inner(lambda b: a + b)(a)))(5.0), 1)


@pytest.mark.parametrize("f", [lambda x: np.mean(x**2), np.max, np.std, np.prod, mg.logsumexp, np.linalg.norm])
def test_float32_stays_float32(f, run):
    x = np.float32([1, 2, 3])
    results = run(lambda x: [*mg.value_and_grad(f)(x), mg.jvp(f, (x,), (x,))[1], mg.hessian(f)(x)])(x)
    assert [y.dtype for y in results] == [np.float32] * 4


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("scale", [1e19, 1e-24, 1e37, 1e-37])
def test_float32_norms_at_any_scale(scale, mode, run):
    f = lambda x: mg.stack([np.linalg.norm(x), np.linalg.norm(x, 3), np.linalg.norm(x, -2), np.std(x)])
    value, slopes = run(lambda x: (f(x), mode(f)(x)))(mg.Tensor(np.float32([3 * scale, 4 * scale])))
    np.testing.assert_allclose(value, scale * np.array([5, 91 ** (1 / 3), 2.4, 0.5]), rtol=1e-5)
    expected = [[0.6, 0.8], np.array([9, 16]) / 91 ** (2 / 3), [0.8**3, 0.6**3], [-0.5, 0.5]]
    np.testing.assert_allclose(slopes, expected, rtol=1e-5)


def test_a_float32_product_whose_pairs_overflow(run):
    np.testing.assert_allclose(run(mg.prod)(np.float32([1e-30, 1, 1e30, 1e30])), 1e30, rtol=1e-6)


@pytest.mark.parametrize("dtype, rtol", [(np.float32, 1e-5), (np.float64, 1e-13)])
@pytest.mark.parametrize("mode", MODES)
def test_slopes_keep_their_relative_accuracy_in_the_tails(mode, dtype, rtol, run):
    x = np.array([-40, -10, -3, 2.0**-20, 5, 10, 20, 40])
    bell = 0.25 / np.cosh(x / 2) ** 2
    expected = {
        mg.tanh: np.cosh(x) ** -2,
        mode(mg.tanh): -2 * np.tanh(x) / np.cosh(x) ** 2,
        mg.sigmoid: bell,
        mode(mg.softplus): bell,
        mg.expm1: np.exp(x),
        lambda x: mg.logaddexp(x, 0): 1 / (1 + np.exp(-x)),
    }
    found = run(lambda x: [mg.vmap(mode(f))(x) for f in expected])(x.astype(dtype))
    np.testing.assert_allclose(found, list(expected.values()), rtol=rtol)


@pytest.mark.parametrize("rank", range(5))
def test_determinants_of_every_rank(rank, run):
    rng = np.random.default_rng(rank)
    a = (rng.integers(-3, 4, (4, rank)) @ rng.integers(-3, 4, (rank, 4))).astype(float)
    sign = lambda p: (-1) ** sum(i > j for i, j in itertools.combinations(p, 2))
    leibniz = lambda a: sum(sign(p) * a[range(4), p].prod() for p in itertools.permutations(range(4)))
    for derivative in (mg.grad, mg.hessian):
        np.testing.assert_allclose(run(derivative(np.linalg.det))(a), derivative(leibniz)(a), atol=1e-9)


def test_a_long_chain_is_differentiated_and_freed_without_recursion(equals):
    def add_ones(x):
        for _ in range(100_000):
            x = x + 1
        return x

    x = mg.Tensor(0.0, requires_grad=True)
    add_ones(x).backward()
    equals(x.grad, 1)
    equals(mg.jvp(add_ones, (0.0,), (1.0,)), [100_000, 1])


def test_a_long_chain_compiled(equals):
    add_ones = lambda x: mg.scan(lambda total, _: (total + 1, None), x, np.zeros(100_000))[0]
    equals(mg.jit(mg.value_and_grad(add_ones))(0.0), [100_000, 1])


def test_backward_twice_accumulates(run, equals):
    x = mg.Tensor(1.0, requires_grad=True)
    inner = 2 * x
    y = run(lambda h: 5 * h)(inner)
    y.backward()
    first = x.grad
    y.backward()
    equals([first, x.grad], [10, 20])
    assert inner.grad is None


def test_an_old_graph_keeps_its_old_weights(run, equals):
    w = mg.Tensor([1.0, 2.0], requires_grad=True)
    f = run(lambda: (w**3).sum())
    old = f()
    assign(w, [10.0, 20.0])
    old.backward()
    equals(w.grad, [3, 12])
    equals(f(), 9000)


def test_changing_an_array_later_changes_no_derivative(run, equals):
    c, x = np.array([2.0, 3.0]), mg.Tensor([1.0, 1.0], requires_grad=True)
    rows, start, seed = np.array([0, 1]), np.ones(2), np.ones(2)
    y = run(lambda x, c, rows: x[rows] * c)(x, c, rows)
    value, pullback = mg.vjp(run(lambda x: np.exp(x - 1) * x * c / 2), start)
    c[:], rows[:], start[:], value[:] = 9, 0, 9, 9
    y.backward(seed)
    equals(x.grad, [2, 3])
    equals(pullback(seed)[0], [2, 3])


def test_training_without_the_cycle_collector_keeps_memory_flat(run):
    w = mg.Tensor(1.0, requires_grad=True)
    loss = run(lambda w: w * w)

    def train(steps):
        for _ in range(steps):
            w.grad = None
            loss(w).backward()
            assign(w, w.item() - 1e-6 * w.grad)

    train(1000)
    gc.collect()
    gc.disable()
    try:
        before = sys.getallocatedblocks()
        train(100_000 if not hasattr(loss, "source") else 20_000)
        assert sys.getallocatedblocks() - before < 5000
    finally:
        gc.enable()


def test_log_softmax_is_the_same_as_one_op_and_in_parts(same):
    x = np.array([[0, -np.inf, 900], [-np.inf] * 3, [1, 2, 3]], np.float32)
    f = lambda x: mg.where(np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0]], bool), mg.log_softmax(x), 0).sum()
    with np.errstate(all="ignore"):
        for g in [mg.log_softmax, mg.grad(f), mg.hessian(f), mg.jacfwd(f)]:
            same(g(x), mg.jit(g)(x))


def test_the_determinant_of_nothing_is_one(run, equals):
    equals(run(mg.linalg.det)(np.zeros((0, 0))), 1)
    equals(run(mg.linalg.det)(np.zeros((2, 0, 0))), [1, 1])
