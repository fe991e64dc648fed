"""Grader for lesson 10."""

import numpy as np

import minigrad as mg
import optim
from tutorials.grading import exercise, expect_close, parts
from tutorials.own_work import AUTODIFF


@exercise(hint="The new iterate's share is its weight over the sum of all the weights, and that sum has a formula.")
def update_mean(answer):
    rng = np.random.default_rng(0)
    for k in [1, 2, 3, 10, 500]:
        iterates, weights = rng.normal(size=(k + 1, 3)), np.arange(1, k + 2) ** 2
        wanted_before, wanted = (np.average(iterates[:end], axis=0, weights=weights[:end]) for end in (k, k + 1))
        expect_close(answer(wanted_before, iterates[k], k), wanted, f"At k = {k}, the new mean")


@exercise(hint="Follow one coordinate: each step multiplies its error by the same factor. How many iterates are there?")
def exact_bias(answer):
    rng = np.random.default_rng(1)
    cases = [([1.0], 0.5, 1), ([2.0, 0.5], 0.25, 0), ([1.0, 0.1, 0.01], 1.0, 30), ([3.0, 0.0, 1e-3], 0.5, 2000)]
    for spectrum, lr, n in cases:
        error = rng.integers(1, 5, len(spectrum)).astype(float)
        errors = error * (1 - lr * np.array(spectrum)) ** np.arange(n + 1)[:, None]
        wanted = spectrum @ errors.mean(axis=0) ** 2
        case = f"exact_bias({spectrum}, {error.tolist()}, {lr}, {n})"
        expect_close(answer(np.array(spectrum), error, lr, n), wanted, case, atol=0)


@exercise(hint="C needs the gradient of each row, and not the gradient of their mean: see `mg.vmap`.", tools=AUTODIFF)
def sandwich_errors(answer):
    rng = np.random.default_rng(2)
    # Each model has its loss, and that loss's slope and curvature in z = ⟨x, θ⟩.
    models = {
        "least squares": (lambda z, y: (z - y) ** 2 / 2, lambda z, y: z - y, np.ones_like),
        "Poisson regression": (lambda z, y: mg.exp(z) - y * z, lambda z, y: np.exp(z) - y, np.exp),
    }
    for (name, (loss, slope, curvature)), (n, d) in zip(models.items(), [(40, 2), (60, 3)]):
        X = rng.uniform(0, 1, (n, d))
        y = rng.geometric(1 / (1 + 5 * X[:, 0])).astype(float)
        theta = optim.minimize(optim.LinearSum(loss, X, y), np.zeros(d), optim.Newton(), tol=1e-10).x
        # How far each row moves the estimate. These moves are independent, so their squares add up.
        moves = np.linalg.solve(X.T * curvature(X @ theta) @ X, X.T * slope(X @ theta, y))
        wanted = np.linalg.norm(moves, axis=1)
        got = answer(lambda theta, x, y, loss=loss: loss(x @ theta, y), theta, X.copy(), y)
        expect_close(got, wanted, f"For {name} on {n} rows, the standard error")


@exercise(hint="θ̄ₖ is the mean of the first k iterates, with k counted from 1. Each coordinate has its own V.")
def random_scaling(answer):
    rng = np.random.default_rng(3)
    for n, d in [(2, 1), (5, 2), (300, 3)]:
        iterates = rng.normal(size=(n, d)) + rng.normal(size=d)
        centre = iterates.mean(axis=0)
        bridge = np.cumsum(iterates - centre, axis=0)  # k(θ̄ₖ − θ̄ₙ)
        half_width = 6.747 * np.linalg.norm(bridge, axis=0) / n**1.5
        wanted_low, wanted_high = centre - half_width, centre + half_width
        low, high = parts(answer(iterates), 2, "The result")
        expect_close(low, wanted_low, f"For {n} iterates, `low`", rtol=1e-4)
        expect_close(high, wanted_high, f"For {n} iterates, `high`", rtol=1e-4)
