"""`tap`: look at a value each time that a line runs, also in compiled code.

A graph runs only what its outputs need, in any order. So each tap reads a token from a cell and writes the next one.
The transforms carry that cell as they carry any, which keeps every tap, in order, in its own loop and branch.

Under `vmap` each example has a token of its own. One that only idles in a branch or a loop has borrowed all its values
from another, the token too, and so is known for a repeat.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from minigrad.core.cells import Cell
from minigrad.core.context import EAGER, current, is_tracing, using
from minigrad.core.graph import Node, Op, Spec, value_of
from minigrad.core.tensor import Array, Tensor, as_node, bind, detached, wrap
from minigrad.core.trees import flatten, substituted
from minigrad.ops.base import infer_bundle, unbundle

T = TypeVar("T")
Host = Callable[..., None]
NO_TOKEN = np.zeros((), np.int64)


class Token(Cell):
    """The cell that orders the taps. Between calls its value means nothing, so it stores none."""

    __slots__ = ()

    def stored(self) -> Node:
        return Node(NO_TOKEN, (), NO_TOKEN.dtype)

    def store(self, node: Node | None) -> None:
        pass

    def keep(self, array: np.ndarray) -> None:
        pass


TOKEN = Token()


def tap(f: Callable[[Any], object], x: T) -> T:
    """Call `f` with the value of x as a NumPy array, and return x. This is the way to print or log under `jit`.

    f runs each time that the line does, eagerly and compiled, and under `vmap` once for each example. x may be a tree,
    and derivatives pass through it. Compiled code returns to Python for each tap, which costs some microseconds.

    >>> from minigrad import jit
    >>> square = jit(lambda x: tap(print, x) ** 2)
    >>> results = square(2.0), square(3.0)
    2.0
    3.0
    """
    if not callable(f):
        raise TypeError(f"tap takes a function and then a value, as in mg.tap(print, x), but the first is {f!r}")
    leaves, structure = flatten(x)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, (Tensor, np.ndarray, np.generic, int, float))]
    nodes = [detached(as_node(leaves[i])) for i in places]
    others = substituted(leaves, places, [None] * len(places))

    def host(token: np.ndarray, *arrays: np.ndarray) -> None:
        with using(EAGER):  # f may use minigrad itself
            f(structure.build(substituted(others, places, map(np.array, arrays))))  # compiled code reuses its memory

    if is_tracing():
        TOKEN.write(_tap(wrap(TOKEN.read()), *map(wrap, nodes), host=host)[0].node)
    else:
        host(NO_TOKEN, *map(value_of, nodes))
    return x


def split_token(token: Tensor, size: int) -> Tensor:
    """A different token for each of the examples."""
    return token * size + np.arange(size)


def join_tokens(tokens: Tensor) -> Tensor:
    """The token that was split, now after the taps of all examples."""
    return tokens.sum() // max(len(tokens), 1) ** 2


def _tap(token: Array, *inputs: Array, host: Host) -> list[Tensor]:
    specs = (Spec(token.shape, token.dtype),)
    return unbundle(bind(TAP, token, *inputs, host=host, specs=specs), specs)


def _replay(token: Array, *inputs: Array, host: Host, specs: object = None) -> Sequence[Array]:
    """A derivative's rule runs a stored graph again, but the user's line ran only once."""
    return [token] if current().sweep else _tap(token, *inputs, host=host)


def _value(token: np.ndarray, *arrays: np.ndarray, host: Host, specs: object) -> tuple[np.ndarray]:
    host(token, *arrays)
    return (token,)


def _batch(inputs: Sequence[Tensor], batched: Sequence[bool], size: int, host: Host, specs: object) -> Sequence[Array]:
    def on_each(*arrays: np.ndarray) -> None:
        for i in np.unique(arrays[0], return_index=True, axis=0)[1] if batched[0] else range(size):
            host(*(x[i] if has_axis else x for x, has_axis in zip(arrays, batched)))

    return _replay(*inputs, host=on_each)


TAP = Op("tap", value=_value, infer=infer_bundle, batch=_batch, replay=_replay)
