"""Solutions for lesson 13."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def convolve(x, w, stride, padding):
    padded = np.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    windows = sliding_window_view(padded, w.shape[:2], axis=(1, 2))[:, ::stride, ::stride]
    return np.einsum("bhwirc,rcio->bhwo", windows, w)


def convolution_pullback(x, w, stride, g):
    x_bar, w_bar = np.zeros(len(x)), np.zeros(len(w))
    for i, share in enumerate(g):
        window = slice(i * stride, i * stride + len(w))
        x_bar[window] += share * w  # windows overlap, so an input is used several times
        w_bar += share * x[window]
    return x_bar, w_bar


def receptive_field(layers):
    # n neighbouring outputs of a layer have their windows start over a span of (n − 1)·stride inputs.
    size = 1
    for window, stride in reversed(layers):
        size = (size - 1) * stride + window
    return size


def dropout(x, p, training, rng):
    return x * (rng.random(x.shape) >= p) / (1 - p) if training else x


def fold_batch_norm(w, b, gain, shift, mean, var, eps):
    scale = gain / np.sqrt(var + eps)
    return w * scale, (b - mean) * scale + shift
