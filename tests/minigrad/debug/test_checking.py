"""check_grads must catch wrong rules and pass right ones; detect_anomaly must point at the right line."""

import numpy as np
import pytest

import minigrad as mg
from minigrad.ops.base import OPS

X = np.array([0.3, -1.2, 2.0])


def sine_with(partial):
    return mg.elementwise(np.sin, lambda out, x: partial(x))


WRONG = {
    "sign": sine_with(lambda x: -np.cos(x)),
    "zero": sine_with(lambda x: 0),
    "NaN": sine_with(lambda x: np.cos(x) * np.nan),
    "slightly": sine_with(lambda x: 1.00001 * np.cos(x)),
    "in one element": sine_with(lambda x: np.cos(x) * np.where(x < 0, 1.01, 1)),
    "in the second order": sine_with(lambda x: np.cos(mg.stop_gradient(x))),
    "in a small share of a sum": lambda x: np.sum(1e3 * x) + sine_with(lambda x: 1.1 * np.cos(x))(x).sum(),
    "a transposed rule": mg.custom_vjp(np.cumsum, lambda g, out, x: (np.cumsum(g),)),
    "a tiny function": lambda x: 1e-9 * sine_with(lambda x: 2 * np.cos(x))(x),
    "beside a large constant": lambda x: 1e6 + sine_with(lambda x: 1.1 * np.cos(x))(x),
    "beside a large result": lambda x: (1e9 * x, sine_with(lambda x: 1.1 * np.cos(x))(x)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_rule_is_caught(name, dtype):
    with pytest.raises(AssertionError, match="finite differences"):
        mg.check_grads(WRONG[name], (X.astype(dtype),))


def test_a_wrong_reverse_rule_is_caught_beside_a_right_forward_one(monkeypatch):
    monkeypatch.setattr(OPS["cumsum"], "pull", lambda g, out, inputs, wanted, axis: [g.cumsum(axis)])
    with pytest.raises(AssertionError, match=r"\(reverse mode"):
        mg.check_grads(np.cumsum, (X,))


def test_the_order_is_honoured_and_named():
    mg.check_grads(WRONG["in the second order"], (X,), order=1)
    with pytest.raises(AssertionError, match="order 2 .* input 1"):
        mg.check_grads(lambda a, x: a + WRONG["in the second order"](x), (X, X))


def test_a_function_that_rounds_to_float32_inside():
    mg.check_grads(lambda x: np.sin(x.astype(np.float32)) * X, (X,))
    with pytest.raises(AssertionError):
        mg.check_grads(lambda x: sine_with(lambda x: 1.01 * np.cos(x))(x.astype(np.float32)), (X,))


RIGHT = {
    "fast": (lambda x: np.sin(1000 * x), X),
    "far away": (np.sin, 1e5 * X),
    "huge": (np.log, 1e12 * abs(X)),
    "tiny": (np.log, 1e-12 * abs(X)),
    "mixed scales": (np.log, np.array([1e-9, 1.0, 1e6])),
    "steep": (np.exp, 100 * X),
    "flat": (np.tanh, 20 * X),
    "at a stationary point": (lambda x: np.sum(x**4), np.zeros(3)),
    "near a kink": (mg.relu, np.array([1e-4, -1e-4])),
    "constant": (lambda x: np.sin(x) ** 2 + np.cos(x) ** 2, X),
    "a large constant": (lambda x: 1e8 * mg.softmax(x).sum(), X),
    "an infinite result": (mg.log_softmax, np.array([-np.inf, 1.0, 2.0])),
    "cancelling": (lambda x: (1e6 + x) - 1e6, X),
    "with -inf": (mg.logsumexp, np.array([-np.inf, 1.0, 2.0])),
    "near the domain's edge": (np.linalg.cholesky, np.diag([1.0, 1e-4])),
    "many elements": (lambda x: mg.logsumexp(x**2), np.linspace(-1, 1, 5000)),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_rule_passes(name):
    f, x = RIGHT[name]
    mg.check_grads(f, (x,))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nothing_passes_unchecked():
    with pytest.raises(TypeError, match="tuple"):
        mg.check_grads(np.sin, X)
    with pytest.raises(TypeError, match="nothing to check"):
        mg.check_grads(np.argmax, (X,))
    with pytest.raises(AssertionError, match="not finite"):
        mg.check_grads(np.log, (X,))


def bad_value(x):
    shifted = x - 2
    return np.log(shifted).sum()


def bad_slope(x):
    angle = np.arctan2(x - 1, x - 1)
    return angle.sum()


@pytest.mark.parametrize(
    "transform", [mg.grad, mg.jacfwd, mg.jacrev, lambda f: lambda x: f(mg.Tensor(x, True)).backward()]
)
def test_an_anomaly_names_the_op_and_the_users_line(transform, run):
    with mg.detect_anomaly():
        with pytest.raises(FloatingPointError, match=r"result of log, at .*test_checking.py.*np.log\(shifted\)"):
            transform(run(bad_value))(np.ones(2))
        with pytest.raises(FloatingPointError, match=r"derivative of arctan2, at .*angle = "):
            transform(run(bad_slope))(np.ones(2))


def test_an_anomaly_under_vmap_names_the_users_line():
    with mg.detect_anomaly():
        with pytest.raises(FloatingPointError, match=r"result of log, at .*np.log\(shifted\)"):
            mg.vmap(bad_value)(np.ones((2, 2)))
        with pytest.raises(FloatingPointError, match=r"derivative of arctan2, at .*angle = "):
            mg.vmap(mg.grad(bad_slope))(np.ones((2, 2)))


@pytest.mark.parametrize("mode", [mg.grad, mg.jacfwd, mg.jacrev])
def test_no_false_anomaly(mode, run, equals):
    with mg.detect_anomaly():
        equals(run(mode(np.linalg.norm))(np.zeros(2)), [0, 0])
        equals(run(mode(lambda x: np.logaddexp(x[0], x[1])))(np.full(2, -np.inf)), [0.5, 0.5])
        with pytest.raises(FloatingPointError, match="argument"):
            mode(np.sum)(np.array([np.nan]))
