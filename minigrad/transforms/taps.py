"""`tap`: look at a value each time that a line runs, also in compiled code.

A graph runs only what its outputs need, in any order. So each tap reads a token from a cell and writes the next one.
The transforms carry that cell as they carry any, which keeps every tap, in order, in its own loop and branch.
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
NO_TOKEN = np.zeros((), bool)
_SPECS = (Spec((), NO_TOKEN.dtype),)


class Token(Cell):
    """The cell that orders the taps. Its value means nothing, so it stores none."""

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

    def host(*arrays: np.ndarray) -> None:
        with using(EAGER):  # f may use minigrad itself
            f(structure.build(substituted(others, places, map(np.array, arrays))))  # compiled code reuses its memory

    if is_tracing():
        TOKEN.write(_tap(wrap(TOKEN.read()), *map(wrap, nodes), host=host)[0].node)
    else:
        host(*map(value_of, nodes))
    return x


def _tap(*inputs: Array, host: Host) -> list[Tensor]:
    return unbundle(bind(TAP, *inputs, host=host, specs=_SPECS), _SPECS)


def _replay(token: Array, *inputs: Array, host: Host, specs: Sequence[Spec]) -> Sequence[Array]:
    """A derivative's rule runs a stored graph again, but the user's line ran only once."""
    return [token] if current().sweep else _tap(token, *inputs, host=host)


def _value(token: np.ndarray, *arrays: np.ndarray, host: Host, specs: Sequence[Spec]) -> tuple[np.ndarray]:
    host(*arrays)
    return (NO_TOKEN,)


def _batch(inputs: Sequence[Tensor], batched: Sequence[bool], size: int, host: Host, specs: object) -> Sequence[Array]:
    def on_each(*arrays: np.ndarray) -> None:
        for i in range(size):
            host(*(x[i] if has_axis else x for x, has_axis in zip(arrays, batched[1:])))

    return _replay(inputs[0].any() if batched[0] else inputs[0], *inputs[1:], host=on_each, specs=_SPECS)


TAP = Op("tap", value=_value, infer=infer_bundle, batch=_batch, replay=_replay)
