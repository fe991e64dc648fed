"""Grader for lesson 11."""

import numpy as np

from tutorials.grading import exercise, expect, expect_close, numbers


@exercise(hint="A bump never changes once it is added. In how many of the iterates g₀, …, gₙ does bump i appear?")
def averaged_coefficients(answer):
    rng = np.random.default_rng(0)
    for n, lr in [(1, 0.5), (2, 0.5), (5, 1.0), (25, 0.3)]:
        _check_pass(answer, rng.normal(size=(n, 2)), rng.normal(size=n), lr, waves=rng.normal(0, 3, size=(2, 60)))


def _check_pass(answer, X, y, lr, waves):
    """With a kernel made of finitely many features, the pass is ordinary least squares by averaged SGD."""
    n = len(y)

    def features(rows):
        return np.cos(rows @ waves) / np.sqrt(waves.shape[1])

    def kernel(A, B):
        expect(np.ndim(A) == np.ndim(B) == 2, "The kernel takes 2-d arrays. One row of X is `X[i : i + 1]`.")
        expect(len(A) * len(B) <= n, f"For {n} rows, you ask the kernel for {len(A)} × {len(B)} values at once.")
        return features(A) @ features(B).T

    wanted = _coefficients_from_features(features(X), y, lr)
    expect_close(answer(kernel, X, y, lr), wanted, f"With n = {n} and lr = {lr}, the coefficient")


def _coefficients_from_features(rows, y, lr):
    thetas = [np.zeros(rows.shape[1])]
    for row, label in zip(rows, y):
        thetas.append(thetas[-1] - lr * (row @ thetas[-1] - label) * row)
    return np.linalg.lstsq(rows.T, np.mean(thetas, axis=0))[0]


@exercise(hint="Fit both power laws on logarithmic axes. For which exponents s is the sum of all iˢ finite?")
def smoothness(answer):
    rng = np.random.default_rng(1)
    ranks = np.arange(1, 401)
    for a, r in [(2, 0.75), (4, 0.125), (1.5, 1.4), (3, 0.5)]:
        eigenvalues = rng.uniform(0.01, 10) * ranks ** -float(a)
        terms = rng.uniform(0.01, 10) / ranks  # the harmonic series, which just fails to converge
        coefficients = np.sqrt(terms) * eigenvalues**r * rng.choice([-1, 1], 400) * rng.uniform(0.8, 1.2, 400)
        got = float(numbers(answer(eigenvalues, coefficients), "The smoothness", ()))
        side = "still converges beyond" if got < r else "already diverges before"
        expect(not np.isnan(got), "You return NaN. Did you take the logarithm of a negative coefficient?")
        expect(abs(got - r) <= 0.03, f"For a kernel with a = {a} you give r = {got:.3f}, but the series {side} that.")


@exercise(hint="Write bias and variance as powers of n. Which one counts? And how fast can an average forget g₀?")
def rate(answer):
    cases = [(2, 0.75, 0.5), (2, 0.75, 0), (2, 0.75, 0.8), (4, 0.125, 0), (3, 0.4, 0.3), (2, 1.25, 0.7), (1.5, 3, 0.9)]
    for a, r, p in cases:
        wanted = (_log_risk(a, r, p, log_n=300) - _log_risk(a, r, p, log_n=600)) / 300
        expect_close(answer(a, r, p), round(wanted, 3), f"rate({a}, {r}, {p})", atol=0.005)


def _log_risk(a, r, p, log_n):
    """Bias plus variance up to constants, summed over the directions i, all in logarithms so that n can be huge."""
    log_i = np.arange(0, 1000, 0.05)
    progress = (1 - p) * log_n - a * log_i  # γnλᵢ
    left, learned = -np.logaddexp(0, progress), -np.logaddexp(0, -progress)
    bias, variance = 2 * left - (2 * a * r + 1) * log_i, 2 * learned - log_n
    return np.logaddexp.reduce(np.logaddexp(bias, variance) + log_i)  # di = i·d(log i)
