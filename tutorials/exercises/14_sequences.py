"""Exercises for lesson 14: memory and attention, in plain NumPy. Grade with `python -m tutorials.check 14`."""

import numpy as np


def recurrent_gradient(W, xs):
    """The backward pass through time, by hand. Return the gradient in W of the loss

    h = zeros(len(W))
    for x in xs:
        h = tanh(h @ W + x)
    loss = sum(h)
    """
    raise NotImplementedError


def gate_bias(half_life):
    """Choose the bias b of a gate, so that a memory lasts.

    At each step the memory is multiplied by sigmoid(b). After `half_life` steps, half of it must be left.
    """
    raise NotImplementedError


def attend(queries, keys, values, mask):
    """Scaled dot-product attention. Return an array of shape (n, e).

    `queries` has shape (n, d), `keys` (m, d) and `values` (m, e). Query i may look at key j where mask[i, j] is True. A
    query that may look nowhere gives zeros. The result must be right for scores of any size.
    """
    raise NotImplementedError


def look_back(length):
    """Set queries and keys by hand, so that each position attends to the one before it.

    Return (queries, keys), each of shape (length, 2). Under scaled dot-product attention with no mask, each position
    t ≥ 1 must give at least 99% of its weight to position t − 1.
    """
    raise NotImplementedError
