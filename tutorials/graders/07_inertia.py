"""Grader for lesson 7."""

import numpy as np

import minigrad as mg
import optim
from tutorials.grading import exercise, expect, expect_close, numbers
from tutorials.own_work import AUTODIFF


@exercise(
    hint="The first step has no inertia. At which point is the gradient taken, and which point is the iterate?",
    tools=AUTODIFF,
)
def nesterov(answer):
    cases = [
        ("x²/2", lambda x: (x * x).sum() / 2, [1.0], 0.5, 3, 3),
        ("Σ log cosh(xᵢ − 1)", lambda x: mg.log(mg.cosh(x - 1)).sum(), [4.0, -2.0, 0.5], 0.8, 5, 12),
        ("(x₁ + x₂)⁴ + x₂²", lambda x: (x[0] + x[1]) ** 4 + x[1] ** 2, [0.3, 0.4], 0.05, 3.5, 20),
    ]
    for name, f, x0, lr, alpha, steps in cases:
        run = optim.minimize(f, x0, optim.Nesterov(lr, alpha), steps=steps, tol=0, record=range(steps + 1))
        case = f"On {name} from {x0}, with lr={lr} and alpha={alpha},"
        iterates = numbers(answer(f, np.array(x0), lr, alpha, steps), f"{case} the result", (steps + 1, len(x0)))
        for k, wanted in enumerate(run.history["x"]):
            expect_close(iterates[k], wanted, f"{case} iterate {k}")


@exercise(hint="Try xₖ = zᵏ in the recurrence. There are two such z, and they may be real or complex.")
def contraction(answer):
    cases = [(1, 0.1, 0), (1, 0.1, 0.9), (1, 0.1, 0.3), (0.01, 1, 0.7), (0.01, 1, 0.95), (4, 0.25, 0.5), (3, 0.5, 0.6)]
    for curvature, lr, beta in cases:
        # The matrix of one step on the pair (xₖ, xₖ₋₁): coast, then descend.
        step = np.diag([1 - lr * curvature, 1]) @ np.array([[1 + beta, -beta], [1, 0]])
        wanted = np.abs(np.linalg.eigvals(step)).max()
        expect_close(answer(curvature, lr, beta), wanted, f"contraction({curvature}, {lr}, {beta})", atol=1e-7)


@exercise(hint="Inertia helps until it carries you uphill. The gradient that you already have can tell you when.")
def restarted(answer):
    rng = np.random.default_rng(0)
    for mu in [0.1, 1e-2, 1e-3, 1e-4, 1e-5]:
        _check_restarts(answer, np.geomspace(mu, 1, 60), rng.normal(size=60), allowed=int(40 / mu**0.5))


def _check_restarts(answer, curvatures, x_star, allowed):
    case, calls = f"With μ = {curvatures[0]:g},", 0
    tol = 1e-9 * np.linalg.norm(curvatures * x_star)

    def gradient(x):
        nonlocal calls
        calls += 1
        slope = curvatures * (numbers(x, "The point whose gradient you ask for", x_star.shape) - x_star)
        expect(calls <= allowed, f"{case} your {allowed} gradients are used up, {_excess(slope, tol)}.")
        return slope

    slope = curvatures * (numbers(answer(gradient, np.zeros_like(x_star), tol), "The result", x_star.shape) - x_star)
    expect(np.linalg.norm(slope) <= tol, f"{case} you stop too early, {_excess(slope, tol)}.")


def _excess(slope, tol):
    return f"and the gradient's norm is {np.linalg.norm(slope) / tol:.3g} times tol"


@exercise(hint="Which links can be non-zero after k steps? Set the others to 0, and see what is left of f.")
def least_gap(answer):
    for k, d in [(1, 3), (2, 5), (0, 4), (10, 21), (7, 300), (6, 6), (9, 4)]:
        hessian = (2 * np.eye(d) - np.eye(d, k=1) - np.eye(d, k=-1)) / 4
        pull = np.eye(d)[0] / 4
        reachable, least = (-pull[:m] @ np.linalg.solve(hessian[:m, :m], pull[:m]) / 2 for m in (k, d))
        wanted = reachable - least
        expect_close(answer(k, d), wanted, f"least_gap({k}, {d})")
