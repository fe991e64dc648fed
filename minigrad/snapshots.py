"""Keys for the objects that a trace treats as constants, so that `jit` notices when one has changed."""

from __future__ import annotations

import io
import pickle
import random
import types
from functools import cache
from typing import Any

import numpy as np

from minigrad.core.arrays import SMALL
from minigrad.core.cells import Stateful
from minigrad.core.tensor import Tensor, is_parameter


@cache
def _opaque() -> tuple[type, ...]:
    """Known by identity alone: code, whose closures and globals `jit` freezes; generators, which a trace moves on; and
    States and optimizers, which it reads at each call. A function, so that `np.random` loads at first use."""
    generators = np.random.Generator, np.random.RandomState, random.Random
    return type, types.FunctionType, types.ModuleType, np.ufunc, Stateful, *generators


class _Contents(pickle.Pickler):
    """All that an object holds, however nested, as bytes that are only compared and never loaded."""

    def __init__(self, value: Any) -> None:
        super().__init__(stream := io.BytesIO(), protocol=4)
        self.alive = [value]  # what is named by its address, which nothing else may take meanwhile
        self.dump(value)
        self.data = stream.getvalue()
        self.clear_memo()

    def __hash__(self) -> int:
        return hash(self.data)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Contents) and self.data == other.data

    def reducer_override(self, x: Any) -> Any:
        if x is str:
            return NotImplemented
        name: Any = id(x)
        if isinstance(x, Tensor):  # a parameter is read anew at each call, whatever its value
            x = x if is_parameter(x) else x.node
            name = id(x)
        elif isinstance(x, np.ndarray) and x.nbytes > SMALL:
            name = x.__array_interface__
        elif isinstance(x, types.BuiltinFunctionType):
            name = x.__qualname__, id(x.__self__)
        elif not isinstance(x, _opaque()):
            try:
                parts = x.__reduce_ex__(4)
                if not isinstance(parts, str):
                    return parts
            except Exception:  # a lock or an open file, or an object that holds settings and refuses to be pickled
                if hasattr(x, "__dict__"):
                    return str, (name,), vars(x)
        self.alive.append(x)
        return str, (repr(name),)


def snapshot(value: Any) -> Any:
    """A hashable key that stays equal while the value does. It tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if value is None or type(value) in (bool, int, str) or isinstance(value, _opaque()):
        return type(value), value
    if isinstance(value, (float, np.floating)):
        return type(value), repr(value)
    if isinstance(value, tuple):
        return type(value), *map(snapshot, value)
    try:
        hash(same := value)
    except TypeError:
        same = frozenset(value) if isinstance(value, set) else id(value)
    return type(value), same, _Contents(value)
