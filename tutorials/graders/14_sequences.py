"""Grader for lesson 14."""

import numpy as np
from scipy.special import log_expit, softmax

import minigrad as mg
from tutorials.grading import exercise, expect, expect_close, numbers, parts
from tutorials.own_work import NUMPY


@exercise(
    hint="Keep every state, then walk back. W was used at each step, and each use adds to its gradient.", tools=NUMPY
)
def recurrent_gradient(answer):
    def loss(W, xs):
        return mg.sum(mg.scan(lambda h, x: (mg.tanh(h @ W + x), None), np.zeros(len(W)), xs)[0])

    rng = np.random.default_rng(0)
    for steps, width in [(1, 2), (2, 3), (3, 1), (12, 4)]:
        W, xs = rng.standard_normal((width, width)), rng.standard_normal((steps, width))
        wanted = mg.grad(loss)(W, xs)
        expect_close(answer(W, xs), wanted, f"For {steps} steps of a state of size {width}, the gradient")


@exercise(hint="First find the gate whose power is one half. Then undo the sigmoid.")
def gate_bias(answer):
    for half_life in (1, 10, 2.5, 10_000):
        bias = numbers(answer(half_life), f"gate_bias({half_life})", ())
        left = np.exp(half_life * log_expit(bias))
        expect(abs(left - 0.5) < 1e-4, f"With gate_bias({half_life}) = {bias:.4g}, the share {left:.4g} is left.")


def row_by_row(queries, keys, values, mask):
    result = np.zeros((len(queries), values.shape[1]))
    for i in np.flatnonzero(mask.any(axis=1)):
        result[i] = softmax(keys[mask[i]] @ queries[i] / np.sqrt(keys.shape[1])) @ values[mask[i]]
    return result


@exercise(
    hint="Which score gives the weight 0? Subtract each row's best allowed score, and mind a row that has none.",
    tools=NUMPY,
)
def attend(answer):
    rng = np.random.default_rng(1)
    causal = np.tril(np.ones((4, 4), bool))
    cases = {
        "no key hidden": (np.ones((3, 5), bool), 1),
        "a causal mask": (causal, 1),
        "a causal mask and scores in the millions": (causal, 1e6),
        "a first query that may look nowhere": (np.tril(causal, -1), 1),
    }
    for case, (mask, size) in cases.items():
        n, m = mask.shape
        queries, keys, values = size * rng.standard_normal((n, 6)), rng.standard_normal((m, 6)), rng.random((m, 2))
        wanted = row_by_row(queries, keys, values, mask)
        expect_close(answer(queries, keys, values, mask), wanted, f"With {case}, the result")


@exercise(hint="Place the keys so that each is the farthest in some direction. By how much must the best score win?")
def look_back(answer):
    for length in (2, 5, 16, 200):
        queries, keys = parts(answer(length), 2, f"look_back({length})")
        queries, keys = numbers(queries, "The queries", (length, 2)), numbers(keys, "The keys", (length, 2))
        weights = np.diagonal(softmax(queries @ keys.T / np.sqrt(2), axis=1), -1)
        t = np.argmin(weights) + 1
        problem = f"Of {length} positions, number {t} gives {weights[t - 1]:.1%} of its weight to number {t - 1}."
        expect(weights[t - 1] >= 0.99, problem)
