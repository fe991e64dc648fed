"""Grader for lesson 13."""

import numpy as np

import minigrad as mg
from tutorials.grading import exercise, expect, expect_close, numbers, parts
from tutorials.own_work import NUMPY


@exercise(
    hint="Each output is a window times the filter, summed over rows, columns and channels. Nothing is flipped.",
    tools=NUMPY,
)
def convolve(answer):
    rng = np.random.default_rng(0)
    for images, filters, stride, padding in [
        ((1, 4, 4, 1), (2, 2, 1, 1), 1, 0),
        ((2, 5, 7, 3), (3, 2, 3, 4), 1, 0),
        ((2, 5, 6, 2), (3, 3, 2, 2), 1, 1),
        ((1, 8, 7, 2), (3, 3, 2, 3), 2, 0),
        ((3, 6, 9, 1), (2, 4, 1, 2), 3, 2),
    ]:
        x, w = rng.standard_normal(images), rng.standard_normal(filters)
        wanted = mg.conv(x, w, stride, padding).numpy()
        case = f"For x of shape {images}, w of shape {filters}, stride {stride} and padding {padding}, the result"
        expect_close(answer(x, w, stride, padding), wanted, case)


@exercise(hint="Hand each g[i] back to the window that made y[i]. An input in two windows was used twice.", tools=NUMPY)
def convolution_pullback(answer):
    rng = np.random.default_rng(1)
    for length, window, stride in [(6, 2, 2), (7, 3, 1), (10, 3, 2), (9, 2, 3)]:
        x, w, g = (rng.standard_normal(size) for size in (length, window, (length - window) // stride + 1))
        wanted = mg.vjp(lambda x, w, s=stride: mg.conv(x[None, :, None], w[:, None, None], s)[0, :, 0], x, w)[1](g)
        got = parts(answer(x, w, stride, g), 2, "The result")
        for i, name in enumerate("xw"):
            case = f"For {length} inputs, a window of {window} and the stride {stride}, the cotangent of {name}"
            expect_close(got[i], wanted[i], case)


def reach(layers):
    """Measure it: which inputs does the first output's gradient touch?"""

    def first_output(x):
        for window, stride in layers:
            x = mg.conv(x, np.ones((window, 1, 1)), stride)
        return x[0, 0, 0]

    return np.flatnonzero(mg.grad(first_output)(np.ones((1, 100, 1)))).max() + 1


@exercise(hint="Start from one output and go back. How many inputs of a layer lie under n neighbouring outputs?")
def receptive_field(answer):
    for layers in (
        [(3, 1)],
        [(3, 1)] * 3,
        [(2, 2), (3, 1)],
        [(3, 1), (2, 2), (3, 1), (2, 2)],
        [(5, 3), (4, 2)],
    ):
        wanted = reach(layers)
        expect_close(answer(layers), wanted, f"receptive_field({layers})")


@exercise(
    hint="If an entry survives with probability q, how large must it then be for its mean to stay the same?",
    tools=NUMPY,
)
def dropout(answer):
    x = np.random.default_rng(2).uniform(1, 2, (200, 100))
    for p in (0.5, 0.2, 0.9, 0.0):
        given = x.copy()
        expect_close(answer(given, p, False, np.random.default_rng(0)), x, f"Outside training (p = {p}), the result")
        result = numbers(answer(given, p, True, np.random.default_rng(0)), f"With p = {p}, the result", x.shape)
        expect(np.array_equal(given, x), "Your function changed its argument x.")
        dropped = result == 0
        expect(abs(dropped.mean() - p) < 0.015, f"With p = {p}, you drop {dropped.mean():.1%} of the entries.")
        spread = max(dropped.mean(axis=0).std(), dropped.mean(axis=1).std())
        expect(spread < 0.1, f"With p = {p}, whole rows or columns are dropped. Each entry needs its own draw.")
        factors = (result / x)[~dropped]
        expect(np.ptp(factors) < 1e-6, f"With p = {p}, the entries that stay are not all multiplied by one number.")
        mean = factors[0] * (1 - p)
        expect(abs(mean - 1) < 1e-6, f"With p = {p}, the expectation of the result is {mean:.4g} times x.")


@exercise(hint="Both layers are affine. What multiplies conv(x, w) in the end, and what is left when x is 0?")
def fold_batch_norm(answer):
    rng = np.random.default_rng(3)
    for shape, eps in [((3, 3, 2, 4), 1e-5), ((3, 3, 3, 3), 1e-5), ((2, 1, 1, 5), 0.5)]:
        x, w = rng.standard_normal((2, 5, 5, shape[2])), rng.standard_normal(shape)
        b, gain, shift, mean = rng.standard_normal((4, shape[3]))
        var = rng.uniform(0.5, 2, shape[3])
        wanted = gain * (mg.conv(x, w).numpy() + b - mean) / np.sqrt(var + eps) + shift
        new_w, new_b = parts(answer(w, b, gain, shift, mean, var, eps), 2, "The result")
        got = mg.conv(x, numbers(new_w, "The new w", shape)) + numbers(new_b, "The new b", b.shape)
        expect_close(got, wanted, f"For w of shape {shape} and eps = {eps}, the merged layer's output")
