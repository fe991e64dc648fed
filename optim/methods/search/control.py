"""Loops and branches that run in Python on bare arrays, and become the engine's own on traced ones.

The search methods are written in NumPy's functions and these three. So one text serves a function that cannot be
traced, rows on a cluster, and a solver that is compiled whole.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import flatten, is_tracing

# In a trace, a Tensor stands in for each of these.
Array: TypeAlias = NDArray[Any]
Number: TypeAlias = np.float64
Count: TypeAlias = np.int64
Flag: TypeAlias = np.bool_

Tree = TypeVar("Tree")

ZERO, ONE, INF = np.float64(0), np.float64(1), np.float64(np.inf)
NONE = np.int64(0)  # the start of a count
NO: Flag = np.False_
YES: Flag = np.True_


def loop(test: Callable[[Tree], Flag], body: Callable[[Tree], Tree], carry: Tree) -> Tree:
    """`mg.while_loop`."""
    if is_tracing() and any(isinstance(leaf, Tensor) for leaf in flatten(carry)[0]):
        return mg.while_loop(test, body, carry)
    while test(carry):
        carry = body(carry)
    return carry


def branch(test: Flag | bool, if_true: Callable[[], Tree], if_false: Callable[[], Tree]) -> Tree:
    """`mg.cond`: only one of the two functions runs."""
    if isinstance(test, Tensor):
        return mg.cond(test, if_true, if_false)
    return if_true() if test else if_false()


def choose(test: Flag | bool, if_true: Tree, if_false: Tree) -> Tree:
    """`if_true if test else if_false`, for numbers, arrays or trees of them."""
    if not isinstance(test, Tensor):
        return if_true if test else if_false
    leaves, structure = flatten(if_true)
    pairs = zip(leaves, structure.leaves_of(if_false))
    return structure.build([a if a is b else mg.where(test, a, b) for a, b in pairs])


def dot(a: Array, b: Array) -> Number:
    return a @ b  # type: ignore[return-value]


def norm(v: Array) -> Number:
    return np.sqrt((v * v).sum())


def finite_or_zero(a: Array) -> Array:
    return np.where(np.isfinite(a), a, 0.0)


def nonzero_or(value: Number, other: Number | float) -> Number:
    """`value or other`."""
    return choose(value != 0, value, np.float64(other) if type(other) is float else other)  # type: ignore[return-value]
