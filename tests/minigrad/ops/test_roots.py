"""Powers of roots have their true derivatives at 0, where the chain rule meets 0 · ∞."""

import numpy as np
import pytest

import minigrad as mg

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
norm = np.linalg.norm
# Each function, and the same without a root.
SMOOTH = [
    (lambda x: np.sqrt(x) ** 2, lambda x: x),
    (lambda x: np.square(3 * np.sqrt(x)) + np.sqrt(x) * np.sqrt(x), lambda x: 10 * x),
    (lambda x: (x**0.5) ** 4.0 + np.cbrt(x) ** 3 + (x ** (1 / 3)) ** 3, lambda x: x * x + 2 * x),
    (lambda x: (-np.cbrt(x)) ** 3 + abs(x) ** 2, lambda x: x * x - x),
    (lambda x: np.hypot(x[0], x[1]) ** 2, lambda x: x[0] ** 2 + x[1] ** 2),
    (lambda x: norm(x, axis=1)[:, None] ** 2, lambda x: (x * x).sum(1)[:, None]),
    (lambda x: 0.5 * norm(x[0]) * (r := norm(x[1])) * r, lambda x: 0.5 * norm(x[0]) * (x[1] @ x[1])),
    (lambda x: np.exp(-((norm(x, axis=1) / x[0, 1]) ** 2)), lambda x: np.exp(-(x * x).sum(1) / x[0, 1] ** 2)),
    (lambda x: x.std(1, ddof=1) ** 2 + norm(x, 4, 1) ** 4, lambda x: x.var(1, ddof=1) + (x**4).sum(1)),
]


def derivatives(f):
    return lambda x: (f(x), mg.jacrev(f)(x), mg.jacfwd(f)(x), mg.hessian(lambda x: f(x).sum())(x))


@pytest.mark.parametrize("f, smooth", SMOOTH)
def test_a_power_of_a_root_is_as_smooth_as_its_radicand(f, smooth, same):
    x = np.array([[0.0, 2.0], [0.0, 0.0]])
    same(derivatives(f)(x), derivatives(smooth)(x))


def test_compiled_and_batched(equals):
    equals(mg.jit(mg.vmap(mg.grad(lambda x: np.sqrt(x) ** 2)))(np.array([0.0, 4.0])), [1, 1])
    equals(mg.jit(mg.hessian(lambda x: norm(x) ** 2))(np.zeros(2)), 2 * np.eye(2))


def test_values_stay_numpys(run):
    x = np.array([-1, 0, 2, np.inf])
    f = lambda x: (np.sqrt(x) ** 2, (np.sqrt(x) / 1e-200) ** 2)
    np.testing.assert_array_equal(run(lambda x: mg.vjp(f, x)[0])(x), f(x))


def test_a_root_made_without_gradients_stays_constant():
    w = mg.Tensor(0.0, requires_grad=True)

    def f(x):
        total = x + w
        with mg.no_grad():
            root = np.sqrt(total)
        return root**2 + w

    mg.value_and_grad(f)(0.0)[0].backward()
    assert w.grad == 1


@pytest.mark.parametrize(
    "f, slope",
    [(np.cos, -1 / 2), (np.cosh, 1 / 2), (mg.special.j0, -1 / 4), (np.i0, 1 / 4), (np.sinc, -(np.pi**2) / 6)],
)
def test_an_even_function_of_a_root_has_the_slope_of_its_series(f, slope, run, equals):
    equals(run(mg.grad(lambda x: f(3 * np.sqrt(x))))(0.0), 9 * slope)
    equals(mg.hessian(lambda w: f(np.linalg.norm(w)))(np.zeros(2)), 2 * slope * np.eye(2))
