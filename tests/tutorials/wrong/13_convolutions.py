"""Typical wrong answers for lesson 13."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def convolve(x, w, stride, padding):
    # Flips the filter, as the convolution of signal processing does.
    padded = np.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    windows = sliding_window_view(padded, w.shape[:2], axis=(1, 2))[:, ::stride, ::stride]
    return np.einsum("bhwirc,rcio->bhwo", windows, w[::-1, ::-1])


def convolution_pullback(x, w, stride, g):
    # Each window overwrites what the last one left.
    x_bar, w_bar = np.zeros(len(x)), np.zeros(len(w))
    for i, share in enumerate(g):
        x_bar[i * stride : i * stride + len(w)] = share * w
        w_bar += share * x[i * stride : i * stride + len(w)]
    return x_bar, w_bar


def receptive_field(layers):
    # Goes through the layers in the wrong order.
    size = 1
    for window, stride in layers:
        size = (size - 1) * stride + window
    return size


def dropout(x, p, training, rng):
    # Divides by the probability of dropping, which is right only at one half.
    return x * (rng.random(x.shape) >= p) / p if training and p else x


def fold_batch_norm(w, b, gain, shift, mean, var, eps):
    # Leaves the old bias unscaled.
    scale = gain / np.sqrt(var + eps)
    return w * scale, b - mean * scale + shift
