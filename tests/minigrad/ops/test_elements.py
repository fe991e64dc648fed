"""Where NumPy and SciPy do not hand a call over: it differentiates, or says what to write. No gradient is lost."""

import copy
import math
import operator

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, linalg, optimize, sparse, special, stats

import minigrad as mg
from minigrad.core.context import using

P = np.array([0.7, 1.3])
WORKS = """
np.array([p[0], p[1] ** 2])
np.array([[p[0], 1], [0.5, p[1]]]) @ p
np.array([p, 2 * p]).T @ np.array([1.0, 2.0])
np.sin(np.asarray(p)) * np.array(p)[::-1]
np.asarray(p[0]) * np.asarray(p)
np.linalg.solve(np.array([[p[0], 1], [0, p[1]]]), p)
np.linalg.norm([p[0], p[1]]) + np.sum([p, p]) + np.prod([p[0], p[1]])
np.concatenate([np.array([p[1], 0]), p]) + np.full(4, p[0])
np.dot([[1, p[0]]], p) + np.eye(2).dot(p) + p * [p[1], 2]
copy.copy(p) * copy.deepcopy({"p": p})["p"]
(pd.DataFrame(np.eye(2)) @ p).to_numpy() + np.add(p, 1, dtype=float)
""".strip().splitlines()


def as_function(text):
    modules = (copy, integrate, linalg, math, optimize, sparse, special, stats)
    names = {module.__name__.split(".")[-1]: module for module in modules} | {"np": np, "pd": pd, "mg": mg}

    def f(p):
        *statements, result = text.split("; ")
        exec("\n".join(statements), scope := names | {"p": p})
        return eval(result, scope)

    return f


@pytest.mark.parametrize("text", WORKS)
def test_arrays_of_scalars_differentiate_and_compile(text, same):
    f = as_function(text)
    same(mg.vjp(f, P)[0], f(P))
    same(mg.jit(f)(P), f(P))
    same(mg.vmap(f)(np.stack([P, 2 * P]))[1], f(2 * P))
    mg.check_grads(f, (P,))


REFUSED = {
    "float(p[0])": "mg.numeric",
    "math.sin(p[0])": "mg.elementwise",
    "mg.Tensor(p)": "copy",
    "mg.Tensor([p[0], 1])": "np.stack",
    "Q = np.zeros((2, 2)); Q[0, 0] = p[0]; Q": "zeros_like.*like=t",
    "Q = np.zeros((2, 2)); Q[0] = p; Q": "like=t",
    "Q = np.zeros(2); Q[:] = [p[0], 1]; Q": "like=t",
    "Q = np.zeros(2); Q += p; Q": "like=t",
    "Q = np.zeros(2); Q += np.array(p); Q": "like=t",
    "Q = np.zeros((2, 2)); np.fill_diagonal(Q, p); Q": "like=t",
    "Q = np.zeros(2); np.add.at(Q, [0, 0], p); Q": "like=t",
    "np.cumsum(p, out=np.zeros(2))": "like=t",
    "np.asarray(p, float)": "astype",
    "np.array([p[0], 1], dtype=float)": "like=t",
    "np.array([p[0], 1]).astype(float)": "like=t",
    "np.mean([p[0], p[1]])": "np.stack",
    "np.exp(np.array([p[0], 1.0]))": "np.stack",
    "np.linalg.inv(np.array([[p[0], 0], [0, 1]]))": "like=t",
    "np.linalg.det([[p[0], 0], [0, 1]])": "like=t",
    "np.isnan(np.asarray(p))": "like=t",
    "q = np.asarray(p); q -= 1; q": "t itself",
    "q = np.asarray(p)[1:]; p[1] = 0; 2 * q": "t itself",
    "q = np.asarray(p); p[1] = 0; q": "t itself",
    "np.matrix(np.eye(2)) * p[:, None]": "@",
    "np.asarray(np.tile(p, 10_000))": "10,000 elements",
    "np.fft.fft(p)": "mg.numeric",
    "special.struve(1, p)": "mg.numeric",
    "linalg.solve(np.eye(2), p)": "mg.linalg.solve",
    "linalg.solve(np.array([[p[0]]]), [1.0])": "like=t|mg.linalg",
    "stats.norm.logpdf(1.0, p[0])": "mg.stats",
    "sparse.eye_array(2).tocsr() @ p": "mg.Sparse",
    "optimize.brentq(lambda x: x - p[0], 0, 5)": "mg.numeric",
    "integrate.quad(lambda x: x * p[0], 0, 1)[0]": "mg.numeric",
    "integrate.odeint(lambda y, t: -p[0] * y, 1.0, [0, 1])": "mg.odeint|mg.numeric",
    "integrate.solve_ivp(lambda t, y: [-p[0] * y[0]], (0, 1), [1.0]).y": "mg.odeint",
}


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("text", REFUSED)
def test_a_refusal_names_what_to_write_and_keeps_the_gradient(text, run):
    with pytest.raises(TypeError, match=REFUSED[text]) as caught:
        run(lambda p: mg.vjp(as_function(text), p)[0])(P)
    assert not any(way in str(caught.value) for way in (".item()", ".detach()", ".numpy()", "stop_gradient"))


@pytest.mark.parametrize(
    "text",
    ["np.max(q)", "q.min()", "np.maximum(q, 0).sum()", "np.clip(q, 0, 1).sum()", "np.sort(q)[0]"],
)
@pytest.mark.parametrize("array", ["np.array([p[0] * np.nan, p[1]])", "np.array(p) * np.nan"])
def test_numpy_cannot_drop_a_nan_among_objects(text, array):
    with pytest.raises(ValueError, match="NaN.*np.stack"):
        mg.grad(as_function(f"q = {array}; {text}"))(P)


def test_other_comparisons_with_nan_are_pythons(same):
    f = as_function("q = np.array([p[0] * np.nan, p[1]]); max(q[1], q[0]) + (q[0] >= 0) + (q <= 2).sum()")
    same(mg.vjp(f, P)[0], f(P))
    same(mg.grad(as_function("np.max([p[0], p[1]])"))(P), np.array([0.0, 1]))
    assert not mg.vjp(lambda p: p[0] * operator.ge(p[1] * np.nan, 0), P)[0]


def test_an_array_indexed_by_a_traced_integer_names_the_way_out():
    with pytest.raises(mg.TraceError, match=r"mg.Tensor\(A\)\[i\]"):
        mg.jit(lambda i: P[i])(1)


def test_a_large_product_element_by_element_is_refused(run, monkeypatch):
    monkeypatch.setattr("minigrad.ops.elements.MAX_PRODUCTS", 100)
    with pytest.raises(TypeError, match="A @ t"):
        run(mg.grad(lambda p: np.ones((20_000, 2)).dot(p).sum()))(P)


def test_other_errors_pass_as_they_are():
    with pytest.raises(IndexError):
        mg.grad(lambda p: np.asarray(p)[5])(P)


@pytest.mark.parametrize(
    "text",
    [
        "np.diff(p, prepend=0)", "np.pad(p, 1, 'linear_ramp')", "np.pad(p, 1, 'reflect', reflect_type='odd')",
        "np.zeros_like(p, float, 'C')", "np.sum(p, 0, None, None, True)", "p.sum(0, None, None, True)",
        "np.multiply(p, 1j)", "np.vstack([p, p], dtype=np.float32)", "np.take(p, [5], mode='clip')",
    ],
)  # fmt: skip
def test_an_untracked_tensor_does_what_an_array_does(text):
    f = as_function(text)
    np.testing.assert_array_equal(np.asarray(f(mg.Tensor(P))), f(P), strict=True)


def test_a_solver_can_hear_of_a_derivative_that_is_cut_off():
    heard = []
    with using(on_cut=heard.append):
        mg.grad(lambda p: p[0].item() + p[1].detach().item() + len(f"{p[0]:.1f}") + p.numpy()[1] * p[0])(P)
    assert heard == [".item()", ".numpy()"]
