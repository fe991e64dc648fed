"""What no guard can check: generators of random numbers, the clock, files, entropy and iterators."""

from __future__ import annotations

import builtins
import datetime
import os
import pickle
import random
import sys
import time
from collections.abc import Iterator, Set
from typing import Any

import numpy as np

from minigrad.core.graph import TraceError
from minigrad.transforms.guards.bytecode import Use
from minigrad.transforms.guards.changes import Watch, undo

_CLOCKS = time.time, time.perf_counter, time.monotonic, time.process_time, time.time_ns, time.perf_counter_ns
_READERS = open, np.load, np.loadtxt, np.genfromtxt, np.fromfile
_UNPREDICTABLE = {id(f) for f in (*_CLOCKS, *_READERS, os.urandom, builtins.input, eval, exec, globals)}
_MAKE_GENERATORS = {"default_rng", "RandomState", "SeedSequence", "Random", "PCG64", "Philox", "MT19937", "SFC64"}


def is_generator(x: object) -> bool:
    """Whether x is one of Python's or NumPy's generators of random numbers."""
    if isinstance(x, random.Random):
        return not isinstance(x, random.SystemRandom)
    if "numpy.random" not in sys.modules:  # NumPy loads it at first use
        return False
    return isinstance(x, (np.random.Generator, np.random.RandomState, np.random.BitGenerator))


def _watch(name: str, generator: Any) -> Watch:
    if isinstance(generator, random.Random):
        get, put = generator.getstate, generator.setstate
    elif hasattr(generator, "get_state"):
        get, put = lambda: generator.get_state(legacy=False), generator.set_state
    else:
        bits = getattr(generator, "bit_generator", generator)
        get, put = lambda: bits.state, lambda state: setattr(bits, "state", state)
    before = get()
    return Watch(name, lambda: [pickle.dumps(get())], [pickle.dumps(before)], lambda: put(before))


def _global_generator() -> object:
    """The generator behind `np.random.normal` and its kin, on which SciPy, pandas and scikit-learn fall back."""
    return np.random.normal.__self__  # type: ignore[attr-defined]


class Hazards:
    """Hears of each object of a library that a function reaches."""

    def __init__(self) -> None:
        self.generators: dict[int, Watch] = {}  # by id
        self.unpredictable: str | None = None  # something that differs from call to call
        self.unseeded: str | None = None  # a generator that is made with no seed
        self.makes_generator = False  # which may or may not be given a seed
        self.unnamed_draws: list[Watch] = []  # NumPy's global generator, if only another library could move it
        self._iterator: str | None = None
        self._uses_other_library = False

    def note(self, x: object, name: str, use: Use, is_foreign: bool = False) -> None:
        """`is_foreign` says that x is code, or an object with methods, of a library other than NumPy and this one."""
        self._uses_other_library |= is_foreign
        owner = getattr(x, "__self__", None) if callable(x) else x
        makes_generator = callable(x) and getattr(x, "__name__", None) in _MAKE_GENERATORS
        self.makes_generator |= makes_generator
        is_calendar = x is datetime.datetime or x is datetime.date
        if is_generator(owner):
            self._add(owner, name if owner is x else name.rpartition(".")[0] or name)
        elif isinstance(x, Iterator):
            self._iterator = name
        elif (
            id(x) in _UNPREDICTABLE
            or isinstance(x, random.SystemRandom)
            or (makes_generator and use.is_called_bare)
            or (is_calendar and use.attributes() & {"now", "today"})
        ):
            self.unpredictable = name
            self.unseeded = f"{name}()" if makes_generator else self.unseeded

    def _add(self, generator: object, name: str) -> None:
        if id(generator) not in self.generators:
            self.generators[id(generator)] = _watch(name, generator)

    def finish(self, names: Set[str]) -> None:
        """Conclude from all the names that the code mentions."""
        if names & {"rvs", "sample"}:  # as SciPy and pandas call their draws
            self._add(_global_generator(), "np.random")
        elif self._uses_other_library and "numpy.random" in sys.modules:
            self.unnamed_draws.append(_watch("np.random", _global_generator()))
        if self._iterator is not None and names & {"next", "send", "__next__"}:
            self.unpredictable = f"the iterator {self._iterator}"

    def rewind(self) -> list[str]:
        """Take back the draws of a trace, and return the names of their generators."""
        return undo(self.generators.values())

    def refuse_draws(self) -> None:
        if names := self.rewind():
            raise draws_from(names[0])


def draws_from(name: str) -> TraceError:
    return TraceError(
        f"the function draws from {name}, a generator of NumPy's or Python's. A trace would draw once, and use those "
        "numbers again and again. Draw with mg.random, or draw outside and pass the numbers as an argument."
    )
