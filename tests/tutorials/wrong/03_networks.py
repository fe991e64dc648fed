"""Typical wrong answers for lesson 3."""

import numpy as np


def cross_entropy(logits, labels):
    # The softmax is safe, but a probability that underflows has no logarithm.
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return -np.log(weights[np.arange(len(labels)), labels] / weights.sum(axis=1))


def gradients(W1, b1, W2, X, Y):
    # Applies tanh a second time in its slope.
    hidden = np.tanh(X @ W1 + b1)
    output_bar = (hidden @ W2 - Y) / len(X)
    inner_bar = (output_bar @ W2.T) * (1 - np.tanh(hidden) ** 2)
    return X.T @ inner_bar, inner_bar.sum(axis=0), hidden.T @ output_bar


def starting_deviation(n_in, n_out, leak):
    # Right only without an activation.
    return 1 / np.sqrt(n_in)


def parity_network(d):
    # The well-known network for two bits.
    return np.ones((d, 2)), np.array([0.0, -1.0]), np.array([1.0, -2.0])
