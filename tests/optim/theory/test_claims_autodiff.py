"""What a gradient costs, and the Hessian of a composition."""

import numpy as np
import pytest

import minigrad as mg


@pytest.mark.parametrize("d", [3, 30, 300])
def test_a_gradient_costs_one_reverse_sweep_or_d_forward_ones(d):
    calls = []

    def counted(value):
        return lambda x: calls.append(1) or value(x)

    cos = mg.elementwise(counted(np.cos), lambda out, x: -sin(x))
    sin = mg.elementwise(counted(np.sin), lambda out, x: cos(x))

    def f(x):
        for _ in range(10):
            x = sin(x + mg.roll(x, 1))
        return x.sum()

    def cost(work):
        calls.clear()
        return work(), len(calls)

    x = np.linspace(0, 1, d)
    f(x), mg.grad(f)(x)  # an op's first use may probe it
    _, of_value = cost(lambda: f(x))
    reverse, of_reverse = cost(lambda: mg.grad(f)(x))
    forward, of_forward = cost(lambda: [mg.jvp(f, (x,), (axis,))[1] for axis in np.eye(d)])
    np.testing.assert_allclose(forward, reverse, atol=1e-12)
    assert of_value >= 10
    assert of_reverse == 2 * of_value
    assert of_forward == d * of_reverse


def test_the_hessian_of_a_composition_is_gauss_newton_plus_the_inner_curvature():
    rng = np.random.default_rng(0)
    A, x = rng.normal(size=(4, 3)), rng.normal(size=3)
    F = np.sin(A @ x)
    J = np.cos(A @ x)[:, None] * A
    p = np.exp(F) / np.exp(F).sum()  # the gradient of G = logsumexp, whose Hessian is diag(p) − ppᵀ
    inner = sum(p[i] * -F[i] * np.outer(A[i], A[i]) for i in range(4))
    found = mg.hessian(lambda x: mg.logsumexp(mg.sin(A @ x)))(x)
    np.testing.assert_allclose(found, J.T @ (np.diag(p) - np.outer(p, p)) @ J + inner, atol=1e-13)
