"""Comparisons by contents: of numbers and strings, of arrays, and of the objects of other libraries."""

from __future__ import annotations

import hashlib
import io
import math
import pickle
import types
from collections.abc import Callable
from typing import Any

import numpy as np

SAMPLE = 256  # elements that stand for an array that is too large to compare
COMPARED_BYTES = 1 << 20  # an array up to this size is compared whole, in some 30 µs at most
SHARED_BYTES = 1 << 16  # the same for one that compiled code reads in place, and so sees as it is in any case

_EXACT = frozenset({type(None), type(...), bool, int, str, bytes, range})
_INEXACT = (float, complex, np.inexact, np.datetime64, np.timedelta64, slice)


def is_atom(x: object) -> bool:
    """Whether x is a plain value that can never change."""
    if type(x) is tuple or type(x) is frozenset:
        return all(map(is_atom, x))
    return type(x) in _EXACT or isinstance(x, (*_INEXACT, np.integer, np.bool_, np.str_, np.dtype))


def is_builtin(atom: object) -> bool:
    """Whether an atom is made of Python's own numbers and strings alone."""
    if type(atom) is tuple or type(atom) is frozenset:
        return all(map(is_builtin, atom))
    return atom is None or type(atom) in (bool, int, float, str)


def same_atom(a: Any, b: Any) -> bool:
    """Equality that tells 1 from 1.0 and True, and 0.0 from -0.0, and holds between NaNs."""
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same_atom, a, b))
    if isinstance(a, _INEXACT) and not (type(a) is float and a == b != 0):
        return repr(a) == repr(b)
    return bool(a == b)


def sample(array: np.ndarray) -> bytes:
    """Elements from all over an array. Their distance is prime to its size, so that they lie in many columns."""
    step = max(1, array.size // SAMPLE)
    while math.gcd(step, array.size) > 1:
        step += 1
    flat = array.ravel("K") if array.flags.forc else array.flat
    return flat[::step].tobytes()


def checksum(array: np.ndarray) -> int:
    """The sum of the elements' bits, which a change of any one element changes. It runs at the speed of memory."""
    bits = array.view(f"u{array.itemsize}")
    return int(bits.sum(dtype=bits.dtype))


def digest(value: object, is_followed: Callable[[object], bool]) -> tuple[bytes, list[object]]:
    """A hash of all that an object holds, as pickle finds it; and the objects in it that guards follow themselves."""
    pickler = _Pickler(stream := io.BytesIO(), value, is_followed)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, RecursionError):
        return repr(id(value)).encode(), []
    return hashlib.sha1(stream.getbuffer(), usedforsecurity=False).digest(), pickler.followed


class _Pickler(pickle.Pickler):
    """Writes bytes that are only compared and never loaded, so any name will do for what cannot be pickled."""

    def __init__(self, stream: io.BytesIO, root: object, is_followed: Callable[[object], bool]) -> None:
        super().__init__(stream, protocol=4)
        self.root, self.is_followed = root, is_followed
        self.followed: list[object] = []

    def reducer_override(self, x: Any) -> Any:
        if x is str:
            return NotImplemented
        name: object = id(x)
        if x is not self.root and self.is_followed(x):
            self.followed.append(x)
            name = len(self.followed)
        elif isinstance(x, np.ndarray) and x.nbytes > COMPARED_BYTES:
            name = x.__array_interface__, sample(x)
        elif isinstance(x, types.BuiltinFunctionType):
            name = x.__qualname__, id(x.__self__)
        elif not isinstance(x, (type, types.FunctionType, types.ModuleType)):
            try:
                parts = x.__reduce_ex__(4)
                if not isinstance(parts, str):
                    return parts
            except Exception:  # a lock or an open file, or an object that holds settings and refuses to be pickled
                if hasattr(x, "__dict__"):
                    return str, (name,), vars(x)
        return str, (repr(name),)
