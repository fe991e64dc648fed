"""Grader for lesson 2."""

import numpy as np

import minigrad as mg
from tutorials.grading import exercise, expect, expect_close, parts
from tutorials.own_work import AUTODIFF


@exercise(hint="Each operand's tangent contributes one term. For the power, write a**b with exp and log.")
def Dual(answer):
    formulas = {
        "a * b": lambda a, b: a * b,
        "a / b": lambda a, b: a / b,
        "a ** b": lambda a, b: a**b,
        "(a * a + b) ** (b / a)": lambda a, b: (a * a + b) ** (b / a),
    }
    for text, formula in formulas.items():
        for a, b, da, db in [(2.0, 3.0, 1.0, 0.0), (2.0, 3.0, 0.0, 1.0), (1.5, -0.7, 0.4, -2.0)]:
            value, tangent = mg.jvp(formula, (a, b), (da, db))
            got = formula(answer(a, da), answer(b, db))
            expect(isinstance(got, answer), f"{text} should be a Dual, not a {type(got).__name__}.")
            case = f"With a = Dual({a}, {da}) and b = Dual({b}, {db})"
            expect_close(got.value, value, f"{case}, the value of {text}")
            expect_close(got.tangent, tangent, f"{case}, the tangent of {text}")


@exercise(hint="Differentiate Ax = b to get dx from dA and db. Then move everything in ⟨g, dx⟩ over to g's side.")
def solve_pullback(answer):
    rng = np.random.default_rng(0)
    for n in (1, 2, 5):
        A, b, g = rng.standard_normal((n, n)) + 3 * np.eye(n), rng.standard_normal(n), rng.standard_normal(n)
        x, pullback = mg.vjp(mg.linalg.solve, A, b)
        wanted_A, wanted_b = pullback(g)
        got_A, got_b = parts(answer(g, np.array(x), A), 2, "The result")
        expect_close(got_b, wanted_b, f"For a {n} × {n} system, the cotangent of b (your second result)")
        expect_close(got_A, wanted_A, f"For a {n} × {n} system, the cotangent of A (your first result)")


@exercise(
    hint="Read the product from right to left. Which sweep multiplies by J, and which by Jᵀ? Where is ∇²G taken?",
    tools=AUTODIFF,
)
def gauss_newton_product(answer):
    rng = np.random.default_rng(1)
    for d, m in [(3, 3), (2, 5), (6, 4)]:
        A, x, v = rng.standard_normal((m, d)), rng.standard_normal(d), rng.standard_normal(d)
        z = np.tanh(A @ x)
        J = (1 - z**2)[:, None] * A
        p = np.exp(z) / np.exp(z).sum()
        wanted = J.T @ (np.diag(p) - np.outer(p, p)) @ J @ v
        got = answer(lambda x, A=A: mg.tanh(A @ x), mg.logsumexp, x, v)
        expect_close(got, wanted, f"For F = tanh(Ax) from {d} to {m} dimensions and G = logsumexp, the product")


def solve_kepler(M, e):
    E = M
    for _ in range(200):  # a contraction by the factor e < 1
        E = M + e * np.sin(E)
    return E


@exercise(hint="E depends on M and e wherever it appears. Differentiate both sides of the equation, then solve for dE.")
def kepler_slopes(answer):
    slope = lambda i: lambda E, M, e: parts(answer(E, M, e), 2, "The result")[i]
    anomaly = mg.elementwise(solve_kepler, slope(0), slope(1))
    for point in np.array([[1.0, 0.5], [2.5, 0.1], [-0.4, 0.7]]):
        # Autodiff through the iteration knows nothing of the formula.
        reference, yours = (lambda p: solve_kepler(p[0], p[1])), (lambda p: anomaly(p[0], p[1]))
        case = f"At M = {point[0]} and e = {point[1]}"
        for name, got, wanted in zip(["∂E/∂M", "∂E/∂e"], mg.grad(yours)(point), mg.grad(reference)(point)):
            expect_close(got, wanted, f"{case}, {name}")
        expect_close(mg.hessian(yours)(point), mg.hessian(reference)(point), f"{case}, the Hessian of E")
