"""Solutions for lesson 3."""

import numpy as np


def cross_entropy(logits, labels):
    shifted = logits - logits.max(axis=1, keepdims=True)  # the softmax is unchanged, and each row's sum is at least 1
    return np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(labels)), labels]


def gradients(W1, b1, W2, X, Y):
    hidden = np.tanh(X @ W1 + b1)
    output_bar = (hidden @ W2 - Y) / len(X)
    inner_bar = (output_bar @ W2.T) * (1 - hidden**2)
    return X.T @ inner_bar, inner_bar.sum(axis=0), hidden.T @ output_bar


def starting_deviation(n_in, n_out, leak):
    # The activation keeps the share (1 + leak²)/2 of the mean square, and an output adds n_in uncorrelated terms.
    return np.sqrt(2 / ((1 + leak**2) * n_in))


def parity_network(d):
    # Parity is a zigzag in the number s of ones. Unit j is relu(s − j), which turns the slope round at s = j.
    turns = 2.0 * (-1) ** np.arange(d)
    turns[0] = 1
    return np.ones((d, d)), -np.arange(d), turns
