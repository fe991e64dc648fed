"""Exercises for lesson 13: three layers, in plain NumPy. Grade with `python -m tutorials.check 13`."""

import numpy as np


def convolve(x, w, stride, padding):
    """Slide the filters w over the images x, as `mg.conv` does.

    x has shape (batch, height, width, in) and w has shape (rows, columns, in, out). First put `padding` zeros on all
    four sides. Then move the window by `stride` pixels at a time, down and across, for as long as all of it fits.
    """
    raise NotImplementedError


def convolution_pullback(x, w, stride, g):
    """The reverse rule of a convolution in one dimension, with one channel and no padding.

    The result was y[i] = Σⱼ x[i·stride + j]·w[j], and g is its cotangent. Return the cotangents of x and w.
    """
    raise NotImplementedError


def receptive_field(layers):
    """Return how many neighbouring inputs lie under one output of a stack of convolutions in one dimension.

    `layers` is a list of (window, stride), from the input to the output. Count from the first input that the output
    depends on to the last.
    """
    raise NotImplementedError


def dropout(x, p, training, rng):
    """Drop each entry of x with probability p < 1, on its own, so that the expectation of the result is x.

    Draw from `rng`, a NumPy generator. Outside training, drop nothing.
    """
    raise NotImplementedError


def fold_batch_norm(w, b, gain, shift, mean, var, eps):
    """After training, batch norm is free: merge it into the convolution before it.

    The two layers compute z = conv(x, w) + b, and then gain·(z − mean)/√(var + eps) + shift. The last axis of w, and
    the five vectors, run over the output channels. Return the (w, b) of one convolution that has the same result.
    """
    raise NotImplementedError
