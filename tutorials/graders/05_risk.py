"""Grader for lesson 5."""

import itertools

import numpy as np

from tutorials.grading import exercise, expect, expect_close, numbers, parts


@exercise(hint="All three are differences of population risks. The empirical risk only decides which function is θ̂.")
def three_errors(answer):
    rng = np.random.default_rng(0)
    for size in (4, 5, 5, 6, 6, 6):
        population, empirical = rng.permutation(np.arange(10, 60))[: 2 * size].reshape(2, size) / 100
        allowed = sorted(rng.permutation(size)[:3].tolist())
        returned = allowed[rng.integers(3)]
        best, fitted = min(allowed, key=population.__getitem__), min(allowed, key=empirical.__getitem__)
        wanted = np.diff(population[[population.argmin(), best, fitted, returned]])
        case = f"For three_errors({population.tolist()}, {empirical.tolist()}, {allowed}, {returned})"
        got = parts(answer(population, empirical, allowed, returned), 3, "The result")
        for name, yours, right in zip(["approximation", "estimation", "optimization"], got, wanted):
            expect_close(yours, right, f"{case}, the {name} error")


@exercise(hint="Split the expected square into a squared bias and a variance. What is the variance of z̄?")
def best_shrinkage(answer):
    for mean, variance, n in [(1.0, 1.0, 1), (2.0, 9.0, 3), (-0.5, 4.0, 8), (0.0, 2.0, 5)]:
        call = f"best_shrinkage({mean}, {variance}, {n})"
        s = numbers(answer(mean, variance, n), call, ())
        # Only two moments matter, so take z = mean ± deviation, and go through every possible sample.
        means = mean + np.sqrt(variance) * np.mean(list(itertools.product([-1, 1], repeat=n)), axis=1)
        risk, *nearby = (np.mean((factor * means - mean) ** 2) / 2 for factor in (s, s - 1e-5, s + 1e-5))
        better = "smaller" if nearby[0] < nearby[1] else "larger"
        expect(risk <= min(nearby), f"{call} is {s:.5g}, with the risk {risk:.5g}. A {better} factor does better.")


@exercise(hint="For fixed signs, the sum is ⟨w, v⟩ for one vector v. How would you spend a budget of ‖w‖₁ on it?")
def rademacher_l1_ball(answer):
    rng = np.random.default_rng(1)
    for n, d, radius in [(1, 1, 1.0), (2, 2, 1.0), (6, 3, 2.5), (10, 20, 0.5)]:
        X = rng.standard_normal((n, d)).round(1)
        corners = radius * np.concatenate([np.eye(d), -np.eye(d)])
        wanted = np.mean([np.max(signs @ X @ corners.T) / n for signs in itertools.product([-1, 1], repeat=n)])
        case = f"X = {X.tolist()}" if n <= 2 else f"{n} rows of {d} columns"
        expect_close(answer(X, radius), wanted, f"For {case} and the radius {radius}, the complexity")


@exercise(hint="Put the signs in the order of x. The sum over an interval is a difference of two running sums.")
def fit_signs_with_interval(answer):
    rng = np.random.default_rng(2)
    cases = [([0.1, 0.2, 0.3], [1, 1, 1]), ([0.1, 0.2], [-1, -1]), ([0.1, 0.9, 0.5, 0.7], [1, 1, -1, -1])]
    cases += [(rng.random(n), rng.choice([-1, 1], n)) for n in (30, 30, 200, 200, 5000)]
    for x, signs in cases:
        x, signs = np.array(x), np.array(signs)
        ordered = signs[np.argsort(x)]
        wanted = max(0, *(np.cumsum(ordered[left:]).max() for left in range(len(x)))) / len(x)
        case = f"x = {x.tolist()} and signs = {signs.tolist()}" if len(x) < 9 else f"{len(x)} random points"
        expect_close(answer(x, signs), wanted, f"For {case}, the best fit")
