"""Grader for lesson 3."""

import itertools

import numpy as np

import minigrad as mg
import optim
from tutorials.grading import exercise, expect, expect_close, numbers, parts
from tutorials.own_work import NUMPY


@exercise(
    hint="What can you add to a row without changing its softmax? And simplify log(a / b) before you compute it.",
    tools=NUMPY,
)
def cross_entropy(answer):
    rng = np.random.default_rng(0)
    cases = {
        "ordinary logits": (rng.standard_normal((5, 3)), rng.integers(3, size=5)),
        "four rows of four classes": (rng.standard_normal((4, 4)), np.array([2, 0, 0, 3])),
        "logits [[1000, 999], [-1000, -1001]]": (np.array([[1000.0, 999], [-1000, -1001]]), np.array([1, 0])),
        "logits [[0, -2000]] and the label 1": (np.array([[0.0, -2000]]), np.array([1])),
    }
    for case, (logits, labels) in cases.items():
        wanted = optim.losses.cross_entropy(logits, labels).numpy()
        expect_close(answer(logits, labels), wanted, f"For {case}, the loss")


@exercise(
    hint="Go back one line at a time. Each cotangent has the shape of its value, and tanh′ = 1 − tanh².", tools=NUMPY
)
def gradients(answer):
    def loss(W1, b1, W2, X, Y):
        return mg.sum((mg.tanh(X @ W1 + b1) @ W2 - Y) ** 2) / (2 * len(X))

    rng = np.random.default_rng(1)
    for rows, d, width, m in [(5, 2, 4, 3), (3, 3, 3, 3), (1, 4, 2, 1)]:
        args = [rng.standard_normal(shape) for shape in [(d, width), (width,), (width, m), (rows, d), (rows, m)]]
        wanted = mg.grad(loss, argnums=(0, 1, 2))(*args)
        got = parts(answer(*args), 3, "The result")
        for i, name in [(2, "W2"), (1, "b1"), (0, "W1")]:  # in the order of the backward pass
            expect_close(got[i], wanted[i], f"For a {d}-{width}-{m} network on {rows} rows, the gradient in {name}")


@exercise(hint="What share of the mean square gets through the activation? How many terms does one output add up?")
def starting_deviation(answer):
    z = np.array([-3.0, -1.0, 1.0, 3.0])  # any symmetric distribution gives the same gain
    for n_in, n_out, leak in [(100, 100, 1.0), (64, 64, 0.0), (20, 500, 0.0), (300, 10, 0.5)]:
        call = f"starting_deviation({n_in}, {n_out}, {leak})"
        deviation = numbers(answer(n_in, n_out, leak), call, ())
        expect(deviation > 0, f"{call} is {deviation}, but must be positive.")
        gain = n_in * deviation**2 * np.mean(np.where(z > 0, z, leak * z) ** 2) / np.mean(z**2)
        effect = f"one layer multiplies the mean square by {gain:.4g}, and fifty layers by {gain**50:.2g}"
        expect(abs(gain - 1) < 1e-3, f"With {call} = {deviation:.4g}, {effect}.")


@exercise(hint="Only the number of ones matters. Plot the target against it: how many bends has that graph?")
def parity_network(answer):
    for d in (2, 1, 3, 4, 9):
        W1, b1, w2 = parts(answer(d), 3, f"parity_network({d})")
        width = numbers(b1, "b1").size
        expect(width <= d + 1, f"For d = {d} you use {width} hidden units, and at most {d + 1} are allowed.")
        W1, b1, w2 = numbers(W1, "W1", (d, width)), numbers(b1, "b1", (width,)), numbers(w2, "w2", (width,))
        for bits in itertools.product([0, 1], repeat=d):
            expect_close(np.maximum(bits @ W1 + b1, 0) @ w2, sum(bits) % 2, f"The output for the bits {bits}")
