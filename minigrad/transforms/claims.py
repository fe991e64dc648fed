"""A compiled call reads a cell, computes without the GIL, and writes. So that no write is lost, it claims the cell."""

from __future__ import annotations

import os
from collections.abc import Sequence
from threading import Lock, get_ident
from typing import Any

# A lock that is held while the claim stands, the thread, and the States or parameters. A tuple is quickest to make.
Claim = tuple[Any, int, Sequence[object]]
_claims: list[Claim] = []  # oldest first


def claim(owners: Sequence[object]) -> Claim:
    """Wait until no other thread has any of these States or parameters, and have them until `release`."""
    while True:
        lock = Lock()
        lock.acquire()
        _claims.append(mine := (lock, get_ident(), owners))
        if _claims[0] is mine or (rival := _older_rival(mine)) is None:
            return mine
        release(mine)
        with rival[0]:
            pass


def _older_rival(mine: Claim) -> Claim | None:
    wanted = set(map(id, mine[2]))
    for other in list(_claims):
        if other is mine:
            break
        if other[1] != mine[1] and not wanted.isdisjoint(map(id, other[2])):
            return other
    return None


def release(mine: Claim) -> None:
    _claims.remove(mine)
    mine[0].release()


def _after_fork() -> None:
    """The child has one thread, and would wait for ever on the others' claims."""
    _claims[:] = [one for one in _claims if one[1] == get_ident()]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
