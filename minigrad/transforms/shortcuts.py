"""A quick look at the arguments of a jitted call, to find the variant that served others like them.

Taking a tree apart so that it can be built again costs more than a small function's kernels do. Recognizing one is
much cheaper. Whatever is unusual is left to the full path, which alone decides what a variant may serve.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from minigrad.core.cells import Parameter, Stateful
from minigrad.core.graph import BACKWARD, Node
from minigrad.core.tensor import NUMBERS, Tensor
from minigrad.core.trees import PLACES, Container
from minigrad.snapshots import snapshot
from minigrad.transforms.state import State

_PARAMETER = (BACKWARD,)


class Unusual(Exception):
    """The arguments hold tied weights, say, or something that a transform tracks."""


class Glance:
    """The arrays and States in some trees, and a `key` that is equal only for trees that `Call` treats alike."""

    __slots__ = ("arrays", "key", "originals", "seen", "states")

    def __init__(self, key: list[Any], originals: bool) -> None:
        self.key, self.originals = key, originals
        self.arrays: list[Any] = []
        self.states: list[State] = []
        self.seen: set[int] = set()

    def look(self, items: Any, in_container: bool = False) -> None:
        key = self.key
        for x in items:
            kind = type(x)
            if kind is np.ndarray:
                key += x.shape, x.dtype
                self.arrays.append(self._once(x) if in_container else x)
            elif kind is Tensor:
                self._tensor(self._once(x) if in_container else x)
            elif kind is dict:
                key += dict, tuple(x)
                self.look(x.values(), in_container)
            elif kind is list or isinstance(x, tuple):
                key += kind, len(x)
                self.look(x, in_container)
            elif isinstance(x, Container):
                attributes = dict(vars(self._once(x)))
                key += kind, attributes.pop(PLACES, None), tuple(attributes)
                self.look(attributes.values(), True)
            elif kind is State:
                key += (x,) if self.originals else (State, x.stored().spec, x.stacked)
                self.states.append(self._once(x))
            elif not in_container and (kind in NUMBERS or isinstance(x, np.generic)):
                self.arrays.append(array := np.array(x))
                key += kind, array.dtype
            elif isinstance(x, (dict, list, np.ndarray, Tensor, State)):  # of a subclass
                raise Unusual
            elif x is None or in_container or isinstance(x, Stateful):
                key.append(snapshot(x))
            else:
                raise Unusual

    def agrees_with(self, inputs: Iterable[Node], originals: bool) -> bool:
        """Whether the full path found the same arrays, and had none to convert."""
        return originals == self.originals and [x.dtype for x in self.arrays] == [x.dtype for x in inputs]

    def _once(self, x: Any) -> Any:
        if id(x) in self.seen:
            raise Unusual
        self.seen.add(id(x))
        return x

    def _tensor(self, x: Tensor) -> None:
        node = x.node
        if node.value is None or (node.tags and node.tags != _PARAMETER):
            raise Unusual
        if self.originals and node.owner is not None:
            self.key.append(Parameter(x))
        else:
            self.key += Tensor, node.shape, node.dtype, node.weak, node.tags, node.owner is None
            self.arrays.append(node.value)
