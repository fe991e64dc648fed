"""Typical wrong answers for lesson 14."""

import numpy as np


def recurrent_gradient(W, xs):
    # Counts only the last use of W.
    before = h = np.zeros(len(W))
    for x in xs:
        before, h = h, np.tanh(h @ W + x)
    return np.outer(before, 1 - h**2)


def gate_bias(half_life):
    # This is the gate, not its bias.
    return 0.5 ** (1 / half_life)


def attend(queries, keys, values, mask):
    # A score of 0 is not a weight of 0.
    scores = mask * (queries @ keys.T) / np.sqrt(keys.shape[1])
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights @ values / weights.sum(axis=1, keepdims=True)


def look_back(length):
    # The right key has the best score, but not by enough once the positions crowd.
    angles = 2 * np.pi * np.arange(length) / length
    keys = np.column_stack([np.cos(angles), np.sin(angles)])
    return 100 * np.roll(keys, 1, axis=0), keys
