"""What a function changes while it is traced: compiled code would not do that again, so it must be seen, and undone."""

from __future__ import annotations

import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable
from functools import cached_property
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from minigrad.core.graph import TraceError
from minigrad.transforms.scopes import MODE

MISSING = object()


class Watch(NamedTuple):
    """A place, what it held before the trace, and how to put that back."""

    name: str
    read: Callable[[], list[object]]
    before: list[object]
    restore: Callable[[], object]

    def has_changed(self) -> bool:
        now = self.read()
        is_same = lambda a, b: a is b or (type(a) is type(b) is bytes and a == b)
        return len(now) != len(self.before) or not all(map(is_same, now, self.before))


def watch_collection(name: str, items: list[Any] | deque[Any] | set[Any]) -> Watch:
    before = list(items)
    fill = items.update if isinstance(items, set) else items.extend
    return Watch(name, lambda: list(items), before, lambda: (items.clear(), fill(before)))


def watch_dict(name: str, mapping: dict[Any, Any], ignored: Iterable[str] = ()) -> Watch:
    before = dict(mapping)
    skipped = set(ignored)
    read = lambda: [part for pair in list(mapping.items()) if pair[0] not in skipped for part in pair]
    return Watch(name, read, read(), lambda: (mapping.clear(), mapping.update(before)))


def watch_attributes(name: str, x: object) -> Watch:
    """The attributes of an instance, but for those that only cache a value."""
    caches = [key for kind in type(x).__mro__ for key, found in vars(kind).items() if type(found) is cached_property]
    return watch_dict(name, vars(x), [*caches, MODE])


def watch_attribute(name: str, x: object, attribute: str) -> Watch:
    before = getattr(x, attribute, MISSING)
    restore = lambda: delattr(x, attribute) if before is MISSING else setattr(x, attribute, before)
    return Watch(name, lambda: [getattr(x, attribute, MISSING)], [before], restore)


def watch_global(name: str, namespace: dict[str, Any]) -> Watch:
    before = namespace.get(name, MISSING)
    restore = lambda: namespace.pop(name) if before is MISSING else namespace.update({name: before})
    return Watch(name, lambda: [namespace.get(name, MISSING)], [before], restore)


def contents_of(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not assigned yet
        return MISSING


def watch_cell(name: str, cell: CellType) -> Watch:
    before = contents_of(cell)
    restore = lambda: delattr(cell, "cell_contents") if before is MISSING else setattr(cell, "cell_contents", before)
    return Watch(name, lambda: [contents_of(cell)], [before], restore)


def watch_array(name: str, array: np.ndarray, before: bytes) -> Watch:
    restore = lambda: np.copyto(array, np.frombuffer(before, array.dtype).reshape(array.shape))
    return Watch(name, lambda: [array.tobytes()], [before], restore)


def is_generator(x: object) -> bool:
    """Whether x is one of Python's or NumPy's generators of random numbers."""
    if isinstance(x, random.Random):
        return not isinstance(x, random.SystemRandom)
    if "numpy.random" not in sys.modules:  # NumPy loads it at first use
        return False
    return isinstance(x, (np.random.Generator, np.random.RandomState, np.random.BitGenerator))


def global_generator() -> object:
    """The generator behind `np.random.normal` and its kin, on which SciPy, pandas and scikit-learn fall back."""
    return np.random.normal.__self__  # type: ignore[attr-defined]


def watch_global_generator() -> list[Watch]:
    """For a library that draws from it unasked."""
    return [watch_generator("np.random", global_generator())] if "numpy.random" in sys.modules else []


def watch_generator(name: str, generator: Any) -> Watch:
    if isinstance(generator, random.Random):
        get, put = generator.getstate, generator.setstate
    elif hasattr(generator, "get_state"):
        get, put = lambda: generator.get_state(legacy=False), generator.set_state
    else:
        bits = getattr(generator, "bit_generator", generator)
        get, put = lambda: bits.state, lambda state: setattr(bits, "state", state)
    before = get()
    return Watch(name, lambda: [pickle.dumps(get())], [pickle.dumps(before)], lambda: put(before))


def undo(watches: Iterable[Watch]) -> list[str]:
    """Put back all that has changed, and return its names."""
    changed = [watch for watch in watches if watch.has_changed()]
    for watch in changed:
        if watch.has_changed():  # another watch may have seen to it
            watch.restore()
    return [watch.name for watch in changed]


def refuse_draws(generators: Iterable[Watch]) -> None:
    """Rewind the generators that a trace has moved, and raise if there was one."""
    if names := undo(generators):
        raise TraceError(
            f"the function draws from {names[0]}, a generator of NumPy's or Python's. A trace would draw once, and use "
            "those numbers for ever. Draw with mg.random, or draw outside and pass the numbers as an argument."
        )
