"""Solutions for lesson 14."""

import numpy as np


def recurrent_gradient(W, xs):
    states = [np.zeros(len(W))]
    for x in xs:
        states.append(np.tanh(states[-1] @ W + x))
    h_bar, W_bar = np.ones(len(W)), np.zeros(W.shape)
    for t in range(len(xs), 0, -1):
        inner_bar = h_bar * (1 - states[t] ** 2)
        W_bar += np.outer(states[t - 1], inner_bar)  # every step uses the same W
        h_bar = inner_bar @ W.T
    return W_bar


def gate_bias(half_life):
    # The gate is 2^(−1/half_life), and the sigmoid's inverse is −log(1/gate − 1).
    return -np.log(np.expm1(np.log(2) / half_life))


def attend(queries, keys, values, mask):
    scores = np.where(mask, queries @ keys.T / np.sqrt(keys.shape[1]), -np.inf)
    top = np.where(mask.any(axis=1), scores.max(axis=1), 0)
    weights = np.exp(scores - top[:, None])
    return weights @ values / np.maximum(weights.sum(axis=1, keepdims=True), 1)  # a row's sum is 0, or at least 1


def look_back(length):
    # Keys lie round a circle, and each query points at the key before its own. A neighbour's score is lower by the
    # query's length times (1 − cos turn)/√2, which we make 10.
    turn = 2 * np.pi / length
    angles = turn * np.arange(length)
    keys = np.column_stack([np.cos(angles), np.sin(angles)])
    return 10 * np.sqrt(2) / (1 - np.cos(turn)) * np.roll(keys, 1, axis=0), keys
