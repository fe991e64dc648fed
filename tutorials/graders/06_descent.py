"""Grader for lesson 6."""

import numpy as np
from scipy.linalg import expm

import minigrad as mg
from tutorials.grading import exercise, expect, expect_close, numbers


@exercise(hint="L is the greatest eigenvalue that the Hessian ever has. At which w does each row's loss curve most?")
def logistic_smoothness(answer):
    def f(w, X, l2):
        return mg.mean(mg.softplus(-X @ w)) + l2 / 2 * (w @ w)

    rng = np.random.default_rng(0)
    for n, d, l2 in [(1, 1, 0.0), (30, 4, 0.0), (5, 12, 0.3)]:
        X = rng.standard_normal((n, d)).round(1) + 1
        wanted = np.linalg.eigvalsh(mg.hessian(f)(np.zeros(d), X, l2))[-1]
        case = f"X = {X.tolist()}" if n == 1 else f"{n} rows of {d} columns"
        expect_close(answer(X, l2), wanted, f"For {case} and l2 = {l2}, L")


@exercise(hint="Write both sides along the singular vectors of A. Do the directions that A sends to 0 count at all?")
def lojasiewicz_constant(answer):
    rng = np.random.default_rng(1)
    cases = [((2, 2), [3, 1]), ((6, 3), [5, 2, 0.5]), ((2, 5), [4, 1.5]), ((6, 5), [3, 2, 0.1]), ((4, 4), [2e-5, 1e-5])]
    for shape, singular in cases:
        left, right = (np.linalg.qr(rng.standard_normal((n, len(singular)))).Q for n in shape)
        case = f"For a {shape[0]} × {shape[1]} matrix of rank {len(singular)} and norm {singular[0]:g}, μ"
        expect_close(answer(left * singular @ right.T), singular[-1] ** 2, case, atol=0)


@exercise(hint="In a basis of eigenvectors you have separate equations ż = β − cz. Solve one, and mind the case c = 0.")
def gradient_flow(answer):
    rng = np.random.default_rng(2)
    for curvatures, t in [([2], 0.5), ([1, 10], 0.0), ([0.5, 3, 40], 0.7), ([0, 2], 3.0), ([0, 0, 1, 5], 20.0)]:
        d = len(curvatures)
        basis = np.linalg.qr(rng.standard_normal((d, d))).Q
        H, b, x0 = basis * curvatures @ basis.T, rng.standard_normal(d), rng.standard_normal(d)
        # With a constant 1 as one more coordinate, the flow is linear.
        generator = np.block([[-H, b[:, None]], [np.zeros((1, d + 1))]])
        wanted = (expm(t * generator) @ np.append(x0, 1))[:d]
        expect_close(answer(H, b, x0, t), wanted, f"For an H with the eigenvalues {curvatures}, x({t})")


def with_patience(f):
    """f, but a search that never ends is stopped with a message."""
    calls = []

    def limited(x):
        calls.append(x)
        expect(len(calls) < 1000, "Your search has evaluated f 1,000 times, and does not seem to stop.")
        return f(x)

    return limited


@exercise(hint="Loop until the test is passed, which is not the same as while it is failed. What is `np.nan > 0`?")
def backtrack(answer):
    cases = [
        ("5‖x‖²", lambda x: 5 * np.sum(x**2), [1.0, -2.0], 0.05),
        ("5‖x‖²", lambda x: 5 * np.sum(x**2), [1.0, -2.0], 3.0),
        ("Σ cosh x", lambda x: np.sum(np.cosh(x)), [8.0, -1.0], 1.0),
        ("Σ (x − log x)", lambda x: np.sum(x - np.log(x)), [3.0, 0.5], 50.0),
        ("5‖x‖²", lambda x: 5 * np.sum(x**2), [0.0, 0.0], 0.7),
    ]
    for text, f, x, step in cases:
        case, x = f"For f = {text} at x = {x}, from the step {step}", np.array(x)
        gradient = mg.grad(f)(x)
        got = numbers(answer(with_patience(f), x.copy(), gradient.copy(), step), "The step", ())
        fall, needed = f(x) - f(x - got * gradient), got / 2 * (gradient @ gradient)
        expect(not np.isnan(fall), f"{case}, you return {got:g}, where f is NaN.")
        expect(fall >= needed, f"{case}, you return {got:g}, where f falls by {fall:.4g} and not by {needed:.4g}.")
        trials = step / 2.0 ** np.arange(60)
        wanted = next(trial for trial in trials if f(x) - f(x - trial * gradient) >= trial / 2 * (gradient @ gradient))
        expect_close(got, wanted, f"{case}, the first acceptable step")
