"""Streams of random keys.

A stream is a first key and a count. Each draw takes the next key, and so does each call of `scan`, `cond`,
`while_loop` or `vmap`, whose body draws from a child stream. How many keys a function takes thus never depends on
its data: a compiled function needs only its first key as an input, and draws what the eager one would.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from minigrad.core.context import current, using
from minigrad.core.tensor import Tensor, TensorLike, as_tensor, bind
from minigrad.ops.pointwise import UINT64, astype
from minigrad.ops.threefry import THREEFRY

_COUNTING = threading.Lock()  # threads share the global stream, and must not get the same key


class Position(NamedTuple):
    """A place in a stream. Its key is computed only if something is drawn."""

    first: Callable[[], Tensor]
    offset: int

    def key(self) -> Tensor:
        return self.first() + self.offset if self.offset else self.first()

    def child(self, number: TensorLike) -> Tensor:
        """The first key of the stream for one iteration, branch or row; or for an array of them."""
        return mixed(self.key(), number)


def mixed(key: TensorLike, number: TensorLike) -> Tensor:
    """A new key, made of a key and an integer."""
    number = np.uint64(number % 2**64) if type(number) is int else number
    return bind(THREEFRY, as_tensor(key), astype(number, UINT64), np.uint64(0), dtype=UINT64)


class Stream:
    """Within `with Stream(find):`, draws start from the key `find()`."""

    def __init__(self, find: Callable[[], Tensor]) -> None:
        self._find = find
        self.key: Tensor | None = None  # the first one, as soon as something has drawn
        self.taken = 0
        self.is_seeded = False

    def first(self) -> Tensor:
        if self.key is None:
            self.key = self._find()
        return self.key

    def take(self, count: int = 1) -> Position:
        with _COUNTING:
            offset, self.taken = self.taken, self.taken + count
        return Position(self.first, offset)

    def give_back(self, position: Position, count: int) -> None:
        """Undo `take` for a call that failed, unless another thread has gone on from there."""
        with _COUNTING:
            if self.taken == position.offset + count:
                self.taken = position.offset

    def restart(self, seed: int) -> None:
        self.key = _key_of(seed)
        self.taken = 0
        self.is_seeded = True

    def __enter__(self) -> Self:
        self._block = using(stream=self)
        self._block.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._block.__exit__(*exception)


def _key_of(seed: int | None) -> Tensor:
    return Tensor(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])


GLOBAL = Stream(lambda: _key_of(None))


def current_stream() -> Stream:
    return current().stream or GLOBAL


def _after_fork() -> None:
    """Workers that nobody seeded must not all draw their parent's numbers."""
    global _COUNTING
    _COUNTING = threading.Lock()  # a thread that the child lacks may have held it
    if not GLOBAL.is_seeded:
        GLOBAL.key = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def take() -> Position:
    """The next position in the current stream."""
    return current_stream().take()
