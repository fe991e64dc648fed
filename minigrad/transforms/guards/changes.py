"""What a function changes while it is traced: compiled code would not do that again, so it must be seen, and undone."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from minigrad.transforms.guards.contents import COMPARED_BYTES, is_atom, same_atom
from minigrad.transforms.scopes import MODE

MISSING = object()


class Watch(NamedTuple):
    """A place, what it held before the trace, and how to put that back."""

    name: str
    read: Callable[[], list[object]]
    before: list[object]
    restore: Callable[[], object]
    place: Hashable = None  # equal for two watches on the same variable, attribute or collection

    def has_changed(self) -> bool:
        now = self.read()
        is_same = lambda a, b: a is b or (type(a) is type(b) is bytes and a == b)
        return len(now) != len(self.before) or not all(map(is_same, now, self.before))

    def has_new_number(self) -> bool:
        """Whether a plain number, or an element of an array, has taken the place of another."""
        now = self.read()
        is_new = lambda a, b: is_atom(a) and is_atom(b) and not same_atom(a, b)
        return len(now) == len(self.before) and any(map(is_new, now, self.before))


def watch_contents(name: str, x: object) -> list[Watch]:
    """A watch on the items of a collection or an array, if they can change and are not too many to copy."""
    if isinstance(x, dict):
        return [_watch_dict(name, x)]
    if isinstance(x, (list, deque, set)):
        items = list(x)
        fill = x.update if isinstance(x, set) else x.extend
        return [Watch(name, lambda: list(x), items, lambda: (x.clear(), fill(items)), id(x))]
    if isinstance(x, np.ndarray) and x.flags.writeable and x.nbytes <= COMPARED_BYTES:
        copy = x.copy()
        return [Watch(name, lambda: [x.tobytes()], [copy.tobytes()], lambda: np.copyto(x, copy), id(x))]
    return []


def _watch_dict(name: str, mapping: dict[Any, Any], ignored: Iterable[str] = ()) -> Watch:
    before = dict(mapping)
    skipped = set(ignored)
    read = lambda: [part for pair in list(mapping.items()) if pair[0] not in skipped for part in pair]

    def restore() -> None:
        mapping.clear()
        mapping.update(before)

    return Watch(name, read, read(), restore, id(mapping))


def watch_attributes(name: str, x: object) -> Watch:
    """The attributes of an instance, but for those that only cache a value."""
    caches = [key for kind in type(x).__mro__ for key, found in vars(kind).items() if type(found) is cached_property]
    return _watch_dict(name, vars(x), [*caches, MODE])


def watch_attribute(name: str, x: object, attribute: str) -> Watch:
    def read() -> list[object]:
        try:
            return [getattr(x, attribute)]
        except Exception:  # whatever a user's `__getattr__` raises
            return [MISSING]

    [before] = read()
    restore = lambda: delattr(x, attribute) if before is MISSING else setattr(x, attribute, before)
    return Watch(name, read, [before], restore, (id(x), attribute))


def watch_global(name: str, namespace: dict[str, Any]) -> Watch:
    before = namespace.get(name, MISSING)
    restore = lambda: namespace.pop(name) if before is MISSING else namespace.update({name: before})
    return Watch(name, lambda: [namespace.get(name, MISSING)], [before], restore, (id(namespace), name))


def contents_of(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not assigned yet
        return MISSING


def watch_cell(name: str, cell: CellType) -> Watch:
    before = contents_of(cell)
    restore = lambda: delattr(cell, "cell_contents") if before is MISSING else setattr(cell, "cell_contents", before)
    return Watch(name, lambda: [contents_of(cell)], [before], restore, id(cell))


def undo(watches: Iterable[Watch]) -> list[str]:
    """Put back all that has changed, and return its names."""
    changed = [watch for watch in watches if watch.has_changed()]
    for watch in changed:
        if watch.has_changed():  # another watch may have seen to it
            watch.restore()
    return [watch.name for watch in changed]
