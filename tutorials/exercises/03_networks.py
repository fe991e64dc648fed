"""Exercises for lesson 3: the parts of a network, in plain NumPy. Grade with `python -m tutorials.check 03`."""

import numpy as np


def cross_entropy(logits, labels):
    """Return −log softmax(logits)[label] for each row. `logits` has shape (rows, classes), and `labels` (rows,).

    It must be right for any finite logits, although exp(1000) overflows and exp(−1000) is 0.
    """
    raise NotImplementedError


def gradients(W1, b1, W2, X, Y):
    """The backward pass by hand. Return the gradients in W1, b1 and W2 of the loss

    hidden = tanh(X @ W1 + b1)
    loss = sum((hidden @ W2 − Y) ** 2) / (2 * len(X))
    """
    raise NotImplementedError


def starting_deviation(n_in, n_out, leak):
    """Choose the standard deviation of a layer's random weights, so that signals neither die nor explode with depth.

    The layer maps z to act(z) @ W. W has shape (n_in, n_out) and independent normal entries of mean 0, and act(z) is
    z where z > 0 and leak·z elsewhere. If the entries of z are symmetric about 0, the output's entries must have the
    same mean square as they do.
    """
    raise NotImplementedError


def parity_network(d):
    """Set the weights of a network by hand, so that it computes the parity of d bits. No line does so, even for d = 2.

    Return (W1, b1, w2), such that relu(x @ W1 + b1) @ w2 is exactly 1 if an odd number of the bits x are 1, and
    exactly 0 if not. Use at most d + 1 hidden units.
    """
    raise NotImplementedError
