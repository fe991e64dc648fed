"""A compiled call reads a cell, computes without the GIL, and writes. So that no write is lost, it claims the cell."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection

_holders: dict[object, int] = {}  # the thread that has claimed each State or parameter
_lock = threading.Lock()
_released = threading.Condition(_lock)
_waiting = 0


def claim(things: Collection[object]) -> Collection[object]:
    """Wait until no other thread has any of these. Returns what this one did not have yet, for `release`."""
    global _waiting
    thread = threading.get_ident()
    with _lock:
        if _holders:
            things = [x for x in things if _holders.get(x) != thread]
            _waiting += 1
            try:
                _released.wait_for(lambda: _holders.keys().isdisjoint(things))
            finally:
                _waiting -= 1
        for x in things:
            _holders[x] = thread
    return things


def release(things: Collection[object]) -> None:
    with _lock:
        for x in things:
            _holders.pop(x, None)
        if _waiting:
            _released.notify_all()


def _after_fork() -> None:
    """The child has one thread, and would wait for ever on the others' claims."""
    global _lock, _released, _waiting
    _holders.clear()
    _lock = threading.Lock()
    _released = threading.Condition(_lock)
    _waiting = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
