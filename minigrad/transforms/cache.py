"""The one cache. A call finds its trace by guards, and a new trace finds its machine code by the key of its graph.

No lock is taken: the collector may call in at any moment, and a race between threads only loses an entry.
"""

from __future__ import annotations

import atexit
import gc
import itertools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from minigrad.transforms.graphs import Graph
from minigrad.transforms.guards.checks import Check, Guards

T = TypeVar("T")
MAX_BYTES = 1 << 27  # of the traces, and as much again of machine code and its constants
MOST_OF_A_KEY = 256  # entries; a call tries them one after another
MOST_DATA_SETS = 12  # of those, that differ in the arrays that they close over: as a rule old data never comes back
ENTRY_BYTES = 10_000  # roughly, of a check and an entry with nothing in it

_entries: dict[Hashable, tuple[Entry, ...]] = {}  # under each key, the one that was last used comes first
_built: dict[Hashable, Any] = {}  # by the key of a graph, in the order of use
_uses = itertools.count()
_added = 0  # bytes, since all were last counted


class Entry:
    """What is known of the calls that pass one check."""

    # Whether it holds objects that the user may drop. The cache then keeps it only until the next full collection.
    holds_objects = False

    def __init__(self, key: Hashable, check: Check) -> None:
        self.key, self.check = key, check
        self.nbytes = ENTRY_BYTES
        self.used = next(_uses)
        self.of_data: set[int] = set()
        self.referents: list[weakref.ref[object]] = []

    def discard(self, _: object = None) -> None:
        self.referents = []
        if others := tuple(entry for entry in _entries.get(self.key, ()) if entry is not self):
            _entries[self.key] = others
        else:
            _entries.pop(self.key, None)


def find(key: Hashable, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """The entry whose guards hold for a call, and what its check has fetched."""
    entries = _entries.get(key, ())
    with_other_data = 0
    for entry in entries:
        fetched = entry.check(f, args, kwargs)
        if type(fetched) is tuple:
            entry.used = next(_uses)
            if entry is not entries[0]:
                _entries[key] = (entry, *(other for other in _entries.get(key, ()) if other is not entry))
            return entry, fetched
        with_other_data += fetched in entry.of_data
        if with_other_data > MOST_DATA_SETS and fetched in entry.of_data:
            entry.discard()
    return None


def add(entry: Entry, guards: Guards) -> None:
    """Keep an entry until memory runs short, or until an object is gone without which its guards cannot hold."""
    entry.nbytes += sum(len(x) for x in guards.constants.values() if type(x) is bytes)
    entry.of_data = guards.of_data
    entry.referents = [weakref.ref(x, entry.discard) for x in guards.referents]
    entries = _entries[entry.key] = (entry, *_entries.get(entry.key, ()))
    for old in entries[MOST_OF_A_KEY:]:
        old.discard()
    grow(entry.nbytes)


def grow(nbytes: int) -> None:
    """Take note of more memory in use, and now and then drop what was used longest ago."""
    global _added
    _added += nbytes
    if _added < MAX_BYTES // 16:
        return
    _added = total = 0
    for entry in sorted(_all_entries(), key=lambda entry: -entry.used):
        total += entry.nbytes
        if total > MAX_BYTES:
            entry.discard()
    total = 0
    for key, built in reversed(list(_built.items())):
        total += built.nbytes
        if total > MAX_BYTES:
            _built.pop(key, None)


def _all_entries() -> list[Entry]:
    return [entry for entries in list(_entries.values()) for entry in entries]


def _before_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "start" and info["generation"] == 2:
        for entry in _all_entries():
            if entry.holds_objects:
                entry.discard()


@atexit.register
def _before_exit() -> None:
    """Nothing may call in while Python takes this module apart."""
    gc.callbacks.remove(_before_collection)
    for entry in _all_entries():
        entry.discard()


gc.callbacks.append(_before_collection)


def remembered(graph: Graph, purpose: Hashable, build: Callable[[], T]) -> T:
    """What `build()` gave for an equal graph and purpose, or else what it gives now. That must have `nbytes`."""
    was_collecting = gc.isenabled()
    gc.disable()  # planning makes many objects and little garbage, so the collector would take a third of its time
    try:
        key = purpose, graph.key()
        if key[1] is None:
            return build()
        if (built := _built.pop(key, None)) is None:
            built = build()
            grow(built.nbytes)  # type: ignore[attr-defined]
        _built[key] = built
        return built
    finally:
        if was_collecting:
            gc.enable()
