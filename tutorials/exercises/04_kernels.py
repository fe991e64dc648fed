"""Exercises for lesson 4: use a compiler, then build two of its passes. Grade with `python -m tutorials.check 04`.

A program here is a list of steps (result, operation, inputs), in the order in which they run. Each result has a new
name, and the last one is the output. Names that no step makes are the arguments. This is tanh(x) * y + tanh(x):

    [("a", "tanh", ("x",)), ("b", "multiply", ("a", "y")), ("c", "tanh", ("x",)), ("d", "add", ("b", "c"))]
"""

import numpy as np

import minigrad as mg


def sinc(x):
    """sin(x)/x for an array x, with its limit 1 at 0, in a form that `mg.jit` can compile.

    The first and second derivatives must be right too, at 0 and near it, to six decimal places.
    """
    raise NotImplementedError


def drawdowns(prices):
    """For each entry of a vector of prices, how far it lies below the highest price up to then.

    For (3, 1, 4, 2) that is (0, 2, 0, 2). Prices may be negative. The compiled code must not grow with their number.
    """
    raise NotImplementedError


def share_repeats(program):
    """Return a program with the same output, in which no two steps compute the same thing.

    Keep the first step of each kind, with its name. "add" and "multiply" do not care about the order of their
    inputs, but other operations do. Every step of the given program is needed for the output.
    """
    raise NotImplementedError


def buffers_needed(program):
    """The least number of buffers that can hold the results, if the steps run in the given order.

    All results have the same size, and the arguments need no buffer. A step may not write into a buffer that it
    reads. Every step is needed for the output.
    """
    raise NotImplementedError
