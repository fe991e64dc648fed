"""Threefry-2x32-20 (Salmon et al., 2011): random bits as a pure function of a key and a counter.

Each element depends on its own counter alone, so the op is elementwise and fuses with whatever uses it.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad.ops.pointwise import UINT64, Elementwise

if TYPE_CHECKING:
    from minigrad.compiler.cpu.ir import Value

UINT32 = np.dtype(np.uint32)
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_WORD = 2**32 - 1

# The one text runs on arrays, on Python's integers and on the values of a kernel, which share only their operators.
Words = Any
Pair = tuple[Words, Words]


def _encrypt(key: Pair, counter: Pair, word: Callable[[Words], Words] = lambda x: x) -> Pair:
    """The cipher, on pairs of 32-bit words. `word` cuts a number to 32 bits, for a type that does not do so itself."""
    keys = *key, key[0] ^ key[1] ^ _PARITY
    x0, x1 = word(counter[0] + key[0]), word(counter[1] + key[1])
    for block in range(1, 6):
        for turn in _ROTATIONS[(block - 1) % 2]:
            x0 = word(x0 + x1)
            x1 = word(x1 << turn | x1 >> 32 - turn) ^ x0
        x0, x1 = word(x0 + keys[block % 3]), word(x1 + (keys[(block + 1) % 3] + block))
    return x0, x1


def _words(x: Words) -> Pair:
    return (x >> 32).astype(UINT32), x.astype(UINT32)


def _formed(words: Pair, dtype: np.dtype) -> Words:
    """The two words as 64 bits, or their leading bits as a float in [0, 1)."""
    high, low = words
    if dtype == np.float32:
        return (high >> 8).astype(np.int32).astype(dtype) * 2.0**-24
    if dtype == np.float64:  # by way of int32, which every processor converts in vectors
        upper, lower = (high >> 1).astype(np.int32), ((high & 1) << 21 | low >> 11).astype(np.int32)
        return upper.astype(dtype) * 2.0**-31 + lower.astype(dtype) * 2.0**-53
    return high.astype(UINT64) << 32 | low.astype(UINT64)


def _value(key: np.ndarray, row: np.ndarray, column: np.ndarray, dtype: np.dtype) -> np.ndarray:
    key, counter = np.asarray(key), np.add(np.asarray(row), np.asarray(column))
    shape = np.broadcast_shapes(key.shape, counter.shape)
    if key.size == counter.size == 1:  # Python's integers are five times as fast as arrays of one element
        words = _encrypt(divmod(key.item(), 2**32), divmod(counter.item(), 2**32), lambda x: x & _WORD)
        return _formed((np.array([words[0]], UINT32), np.array([words[1]], UINT32)), dtype).reshape(shape)
    return _formed(_encrypt(_words(np.atleast_1d(key)), _words(np.atleast_1d(counter))), dtype)


def _lower(k: ModuleType, key: Value, row: Value, column: Value, dtype: np.dtype) -> Value:
    @k.function
    def threefry(key: Value, counter: Value) -> Value:
        return _formed(_encrypt(_words(key), _words(counter)), UINT64)

    bits = threefry(key, row + column)
    return bits if dtype == UINT64 else _formed(_words(bits), dtype)


# threefry(key, row, column, dtype=), all uint64. The counter is row + column, so no array need hold all counters.
THREEFRY = Elementwise("threefry", _value, [], _lower)
