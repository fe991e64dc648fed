"""The walk from a function to all that it may read, which writes a guard for each thing that it meets.

The walk follows the chains that `bytecode.py` finds, such as `self.config.lr`, and guards only their ends. Where an
object goes somewhere that no chain follows, it is used whole. A list or a dict is then guarded item by item. An
instance is guarded by each attribute whose name the code reads of *any* unknown value, and its methods of those names
are walked in turn. So a log that hangs on a model, and that the function never names, costs nothing.
"""

from __future__ import annotations

import argparse
import builtins
import datetime
import os
import random
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from functools import cached_property, partial
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from minigrad.core.cells import Stateful
from minigrad.core.graph import BACKWARD, Frozen, Node, Op
from minigrad.core.tensor import Tensor, handle_of
from minigrad.core.trees import Container, walk
from minigrad.ops.base import OPS
from minigrad.transforms.guards import bytecode, changes
from minigrad.transforms.guards.bytecode import Step, Use
from minigrad.transforms.guards.changes import MISSING, Watch
from minigrad.transforms.guards.checks import Guards, Ref
from minigrad.transforms.guards.contents import COMPARED_BYTES, SHARED_BYTES, digest, is_atom, sample
from minigrad.transforms.guards.libraries import is_fixed, is_library, is_ours, mentioned_names
from minigrad.transforms.scopes import MODE
from minigrad.transforms.state import State

MANY_ITEMS = 64  # a longer collection of plain data is compared by one hash, not by a line for each item
WHOLE = Use(is_whole=True)

_COLLECTIONS = (list, tuple, set, frozenset, deque)
_ONLY_WRITE = {"append", "appendleft", "extend", "add", "clear", "update"}
_ABOUT_SHAPE = {"shape", "ndim", "size", "dtype"}
_ANY_ATTRIBUTE = {"getattr", "hasattr", "vars", "dir", "__dict__", "asdict", "astuple", "attrgetter", "methodcaller"}
_NOT_BY_USE = {"__init__", "__new__", "__post_init__", "__del__", "__repr__", "__getstate__", "__setstate__"}
_GENERATED = {"__eq__", "__hash__", "__setattr__", "__delattr__", "__replace__"}  # of a dataclass: they name each field
_NO_BEHAVIOUR = ("builtins", "abc", "typing", "collections.abc", "types")  # modules of bases such as Generic and ABC
_UNPREDICTABLE = {
    id(f): f"{module.__name__}.{name}"
    for module, names in [
        (time, "time time_ns perf_counter perf_counter_ns monotonic monotonic_ns process_time"),
        (os, "urandom"),
        (builtins, "input eval exec globals"),
    ]
    for name in names.split()
    for f in [getattr(module, name)]
}
_SEEDED = {"default_rng", "RandomState", "SeedSequence", "Random", "PCG64", "Philox", "MT19937", "SFC64"}


def tracking(node: Node) -> str:
    """What follows a value: nothing, `backward` alone, or a running transform."""
    tags = [tag for tag in node.tags if tag.live]
    return "nothing" if not tags else "backward" if tags == [BACKWARD] else "transform"


class Reach:
    """All that a call reaches. `start` it before the trace, and `close` it afterwards.

    Unless `thorough`, it only looks for generators of random numbers, and its guards are of no use.
    """

    def __init__(self, thorough: bool = True) -> None:
        self.guards = Guards()
        self.thorough = thorough
        self.refs: dict[int, Ref] = {}  # by the id of the object
        self.arrays: dict[Ref, tuple[bytes | None, bytes]] = {}  # the contents and a sample of each, before the trace
        self.tracked: dict[Node, Ref] = {}  # Tensors that are no parameters, but depend on one or on a transform
        self.distinct: list[Ref] = []  # no two of which may turn out to be one object
        self.identities: list[tuple[str, object, Ref]] = []  # what a function that is kept might read or change later
        self.watches: list[Watch] = []
        self.generators: dict[int, Watch] = {}
        self.unpredictable: str | None = None  # something that it reads and that no guard can check, such as the clock
        self.makes_generator = False
        self._names = set[str]()  # the attributes that are read of unknown values
        self.in_any_mode: set[Ref] = set()  # modules whose mode the function sets before it matters
        self._keys: dict[Ref, list[str]] = {}  # the attributes that each instance had
        self._modes: dict[Ref, object] = {}
        self._globals: set[str] = set()
        self._iterator: Ref | None = None
        self._escaped: list[Ref] = []  # instances, classes and modules that are used whole
        self._variables: dict[Use, object] = {}  # of the function that is being read
        self._variables_of: dict[Ref, dict[Use, object]] = {}
        self._done: set[tuple[object, ...]] = set()

    def _is_new(self, *task: object) -> bool:
        is_new = task not in self._done
        self._done.add(task)
        return is_new

    def start(self, f: object) -> None:
        """Walk from a function. The methods of what is used whole may name more attributes: go on until none does."""
        self.follow(Ref("f", f, getattr(f, "__name__", "the function")))
        done = -1
        while done < len(self._done):
            done = len(self._done)
            for ref in self._escaped:
                for name in self._attributes_of(ref.value):
                    if self._is_new(ref, name):
                        self._attribute(ref, name, WHOLE)
        if self._names & {"rvs", "sample"}:  # as SciPy and pandas call their draws
            self._note_generator(changes.global_generator(), "np.random")
        if self._iterator is not None and ("next" in self._globals or self._names & {"send", "__next__"}):
            self.unpredictable = f"the iterator {self._iterator.name}"

    def close(self, shared: set[Ref]) -> None:
        """Write the last guards. `shared` are the arrays that the compiled code reads in place."""
        guards = self.guards
        for ref, (contents, sampled) in self.arrays.items():
            array = ref.value
            if contents is None or (ref in shared and array.nbytes > SHARED_BYTES):
                guards.require(f"{ref} is {guards.weakly(array)}", ref)
                guards.require(f"{guards.constant(sample)}({ref}) == {guards.constant(sampled)}", ref)
                continue
            if array.flags.c_contiguous and array.dtype.kind in "biuf":  # this compares with no copy
                guards.require(f"{guards.constant(contents)}.startswith({ref})", ref)
            else:
                guards.require(f"{ref}.tobytes() == {guards.constant(contents)}", ref)
            if array.nbytes > SHARED_BYTES:  # so large a copy should not outlive the array
                guards.referents.append(array)
        for ref, keys in self._keys.items():
            if ref in self.in_any_mode:
                keys = [key for key in keys if key != MODE]
                guards.require(f"[*{ref}.__dict__] in {guards.constant([keys, [*keys, MODE]])}", ref)
            else:
                guards.require(f"[*{ref}.__dict__] == {guards.constant(keys)}", ref)
                if MODE in keys:
                    guards.require(f"{ref}.{MODE} is {guards.constant(self._modes[ref])}", ref)
        self.require_distinct(self.distinct)

    def require_identities(self, of_arguments: bool) -> None:
        """Guard all that can change by its identity too. An argument's own cells and arrays only if asked."""
        for expression, x, ref in self.identities:
            if of_arguments or not (ref.is_argument and isinstance(x, (Tensor, State, np.ndarray))):
                self.guards.require(f"id({expression}) == {id(x)}", ref)

    def require_distinct(self, refs: list[Ref]) -> None:
        if len(refs) > 1:
            hashes_by_id = lambda ref: type(ref.value).__hash__ is object.__hash__
            items = ", ".join(ref.variable if hashes_by_id(ref) else f"id({ref})" for ref in refs)
            self.guards.require(f"len({{{items}}}) == {len(refs)}", refs[0], of_value=False)

    def cover(self, ref: Ref) -> None:
        """Take note that the guards of an argument cover all of it."""
        self._done.add((ref,))
        ref.is_whole = True

    # Following chains

    def follow(self, ref: Ref, use: Use = WHOLE) -> Ref:
        """Guard an object for a use. Returns the `Ref` under which it was first met."""
        ref = self._meet(ref)
        if not self._is_new(ref, use, id(self._variables)):
            return ref
        if use.is_whole and not ref.is_whole:
            ref.is_whole = True
            self._whole(ref)
        if is_library(ref.value):
            self._note_source(ref.value, ref.name, use)
        for step, rest in use.steps.items():
            if step.kind == "alias":
                self.follow(ref, rest)
            elif ref.is_whole and not isinstance(ref.value, (Container, ModuleType)):
                self._names |= Use({step: rest}).attributes()
            else:
                self._step(ref, step, rest)
        return ref

    def _meet(self, ref: Ref) -> Ref:
        """Guard what matters for any use: the type, and all of a value that is simple."""
        if not self._is_new(ref):
            return self.refs.get(id(ref.value), ref) if not ref.is_whole else ref
        x, guards = ref.value, self.guards
        if is_atom(x) and not (isinstance(x, (tuple, frozenset)) and len(x) > MANY_ITEMS):
            guards.equal(ref)
            ref.is_whole = True
            return ref
        first = self.refs.setdefault(id(x), ref)
        if first is not ref:
            guards.require(f"{ref} is {first}", ref, of_value=False)
            return first
        if is_fixed(x) or type(x) is object or isinstance(x, Enum) or (isinstance(x, Op) and OPS.get(x.name) is x):
            guards.identical(ref)
            ref.is_whole = not isinstance(x, ModuleType)
            return ref
        if isinstance(x, (type, ModuleType)):
            guards.identical(ref)
            return ref
        if not isinstance(x, (Tensor, State)):  # nothing else would pass their guards
            guards.same_type(ref)
        if isinstance(x, (Tensor, State)):
            self._tensor(ref) if isinstance(x, Tensor) else self._state(ref)
            ref.is_whole = True
        elif changes.is_generator(x):
            self._note_generator(x, ref.name)
            ref.is_whole = True
        elif isinstance(x, np.ndarray):
            guards.require(self.same_shape(ref), ref, of_value=False)
        if _may_change(x):
            self.identities.append((ref.variable, x, ref))
        return ref

    def _step(self, ref: Ref, step: Step, rest: Use) -> None:
        x, guards = ref.value, self.guards
        key: Any = step.key
        if step.kind == "attribute":
            self._attribute(ref, key, rest)
        elif step.kind == "set":
            self._write(ref, key)
        elif step.kind == "length" and type(x) in (*_COLLECTIONS, dict):
            guards.require(f"len({ref}) == {len(x)}", ref)
        elif step.kind == "length" and isinstance(x, np.ndarray):
            pass
        elif step.kind in ("item", "get") and type(x) in (list, tuple, dict):
            self._item(ref, key[1], rest)
        elif step.kind == "item at" and type(x) in (list, tuple, dict) and is_atom(index := self._value_of(key)):
            self._item(ref, index, rest)
        else:
            self._lose_track(ref, Use({step: rest}))

    def _lose_track(self, ref: Ref, use: Use) -> None:
        """A chain goes through code that is not read: all of the object counts, and so do the later names."""
        self.follow(ref)
        self._names |= use.attributes()

    def _value_of(self, variable: Use) -> object:
        """What a global or a variable of the closure holds, in the function that is being read."""
        return self._variables.get(variable, MISSING)

    def _item(self, ref: Ref, key: Any, rest: Use) -> None:
        guards = self.guards
        try:
            value = ref.value[key]
        except (LookupError, TypeError):
            if isinstance(ref.value, dict):
                return guards.require(f"{guards.constant(key)} not in {ref}", ref)
            return self._lose_track(ref, rest)
        place = "item", type(key), repr(key)
        if place not in ref.children:
            ref.children[place] = guards.load(f"{ref}[{guards.constant(key)}]", value, f"{ref.name}[{key!r}]")
        self.follow(ref.children[place], rest)

    def _child(self, ref: Ref, name: str) -> Ref:
        if name not in ref.children:
            expression = self.guards.attribute(ref, name)
            ref.children[name] = self.guards.load(expression, getattr(ref.value, name), f"{ref.name}.{name}")
        return ref.children[name]

    def _attribute(self, ref: Ref, name: str, rest: Use) -> None:
        x, guards = ref.value, self.guards
        if isinstance(x, ModuleType):
            return self._member(ref, name, rest)
        if isinstance(x, np.ndarray) and name in _ABOUT_SHAPE:
            return None
        if type(x) in (list, deque, set, dict) and name in _ONLY_WRITE:
            return self._write(ref, None)
        definitions = [vars(kind)[name] for kind in _classes_of(x) if name in vars(kind)]
        found = definitions[0] if definitions else MISSING
        is_own = name in getattr(x, "__dict__", ()) and not isinstance(x, type)
        getter = found.fget if isinstance(found, property) else found.func if type(found) is cached_property else None
        is_method = isinstance(found, (FunctionType, staticmethod, classmethod)) and not is_own

        if not _has_plain_attributes(x) or (found is MISSING and not is_own and hasattr(type(x), "__getattr__")):
            self._names |= {name, "__dict__"} if not is_library(x) else {name}
            self._lose_track(ref, rest)
        elif getter is not None and not isinstance(x, type) and not (is_own and type(found) is cached_property):
            self._call_method(getter, ref, name)
            self._names |= rest.attributes()
            if type(found) is cached_property:
                guards.require(f"{guards.constant(name)} not in {ref}.__dict__", ref)
        elif is_method and is_library(getattr(found, "__func__", found)):
            self._lose_track(ref, rest)
        elif is_method and isinstance(found, FunctionType) and not isinstance(x, type):
            method = self._child(ref, name)
            guards.require(f"{method}.__self__ is {ref}", method, of_value=False)
            self._function(self._meet(self._child(method, "__func__")), ref)
            self._names |= rest.attributes()
        elif is_own or is_method or _is_data(found):
            if hasattr(x, name):
                self.follow(self._child(ref, name), rest)
            else:
                guards.require(f"not hasattr({ref}, {guards.constant(name)})", ref)
        else:  # a descriptor: a method of a built-in type, a jitted method, or one of the user's making
            self._lose_track(ref, rest)
            if hasattr(found, "__dict__") and not isinstance(found, property):
                self.follow(guards.load(guards.weakly(found), found, f"{ref.name}.{name}"))
        if "super" in self._globals:
            for hidden in definitions[1:]:
                if isinstance(hidden := getattr(hidden, "fget", hidden), FunctionType):
                    self._call_method(hidden, ref, name)

    def _call_method(self, f: Callable[..., Any], receiver: Ref, name: str) -> None:
        """Walk a function that a class holds, such as the getter of a property."""
        if is_library(f):
            self.follow(receiver)
        elif self._is_new(receiver, id(f)):
            self._function(self._meet(self.guards.load(self.guards.weakly(f), f, f"{receiver.name}.{name}")), receiver)

    def _member(self, module: Ref, name: str, rest: Use) -> None:
        """An attribute of a module. The functions, classes and submodules of a library are taken to stay."""
        guards = self.guards
        if not hasattr(module.value, name):
            return guards.require(f"not hasattr({module}, {guards.constant(name)})", module)
        x = getattr(module.value, name)
        is_constant = is_atom(x) and module.value.__name__ in ("math", "numpy")
        if not is_library(module.value) or not (is_constant or _is_library_code(x)):
            self.follow(self._child(module, name), rest)
            return
        self._note_source(x, f"{module.name}.{name}", rest)
        if isinstance(x, ModuleType):
            inner = Ref(guards.attribute(module, name), x, f"{module.name}.{name}")
            for step, further in rest.steps.items():
                if step.kind == "attribute":
                    self._member(inner, str(step.key), further)
            if not rest.is_whole and all(step.kind == "attribute" for step in rest.steps):
                return
            self._whole(inner)
        self._names |= rest.attributes()

    def _write(self, ref: Ref, attribute: str | None) -> None:
        """An assignment to an attribute or an item, which reads nothing unless the class has a say in it."""
        x = ref.value
        if attribute is None and type(x) in (list, deque, set, dict, np.ndarray):
            return self._watch(ref)
        found = next((vars(kind)[attribute] for kind in type(x).__mro__ if attribute in vars(kind)), None)
        if attribute is not None and isinstance(found, property) and found.fset is not None:
            self._call_method(found.fset, ref, attribute)
        elif attribute is None or (isinstance(x, Container) and _holds_cells(getattr(x, attribute, None))):
            self.follow(ref)
        elif self.thorough:
            self.watches.append(changes.watch_attribute(f"{ref.name}.{attribute}", x, attribute))

    def _watch(self, ref: Ref) -> None:
        x = ref.value
        if not self.thorough or not self._is_new(ref, "watch"):
            return
        if isinstance(x, dict):
            self.watches.append(changes.watch_dict(ref.name, x))
        elif isinstance(x, (list, deque, set)):
            self.watches.append(changes.watch_collection(ref.name, x))
        elif isinstance(x, np.ndarray) and x.nbytes <= COMPARED_BYTES and x.flags.writeable:
            self.watches.append(changes.watch_array(ref.name, x, x.tobytes()))

    # Functions

    def _function(self, ref: Ref, receiver: Ref | None = None) -> None:
        f, guards = ref.value, self.guards
        if not isinstance(f, FunctionType) or is_fixed(f):
            self.follow(ref)
        elif self._is_new(ref, "code"):
            guards.require(f"{ref}.__code__ is {guards.weakly(f.__code__)}", ref, of_value=False)
            for defaults in ("__defaults__", "__kwdefaults__"):
                if getattr(f, defaults):
                    self.follow(self._child(ref, defaults))
            self._read_variables(ref)
        if isinstance(f, FunctionType) and not is_library(f):
            reading = bytecode.read(f.__code__)
            if receiver is None or "super" in reading.globals:
                self._names |= reading.first.attributes()
            if receiver is not None:
                self._follow_in(ref, receiver, reading.first)
                if "super" not in reading.globals:
                    return
        if receiver is not None:
            self.follow(receiver)

    def _read_variables(self, ref: Ref) -> None:
        """Follow a function's closure and globals. Of a library's function, that is all of its closure and no more."""
        f, guards = ref.value, self.guards
        cells = dict(zip(f.__code__.co_freevars, f.__closure__ or ()))
        is_read = not is_library(f)
        reading = bytecode.read(f.__code__) if is_read else bytecode.Reading(free=dict.fromkeys(cells, WHOLE))
        self._names |= reading.attributes
        self._globals |= reading.globals.keys()
        found: list[tuple[Ref, Use]] = []
        for number, (name, cell) in enumerate(cells.items()):
            use, value = reading.free[name], changes.contents_of(cell)
            if is_read:
                self.identities.append((f"{ref}.__closure__[{number}]", cell, ref))
            if use.is_assigned:
                self.watches.append(changes.watch_cell(name, cell))
            if value is MISSING:
                guards.require(f"{guards.constant(changes.contents_of)}({ref}.__closure__[{number}]) is "
                               f"{guards.constant(MISSING)}", ref)  # fmt: skip
            elif use.is_whole or use.steps or not use.is_assigned:
                found.append((guards.load(f"{ref}.__closure__[{number}].cell_contents", value, name), use))
        if reading.globals:
            namespace = guards.load(f"{ref}.__globals__", f.__globals__, ref.name)
            self.identities.append((namespace.variable, f.__globals__, ref))
        for name, use in reading.globals.items():
            if use.is_assigned:
                self.watches.append(changes.watch_global(name, f.__globals__))
                if not (use.is_whole or use.steps):
                    continue
            if name in f.__globals__:
                found.append((guards.load(f"{namespace}[{guards.constant(name)}]", f.__globals__[name], name), use))
            else:
                guards.require(f"{guards.constant(name)} not in {namespace}", Ref("", None, name))
                self._note_source(getattr(builtins, name, None), name, use)
                self._names |= use.attributes()
        for name in reading.imports & sys.modules.keys():
            self.follow(guards.load(guards.constant(sys.modules[name]), sys.modules[name], name))
        for name in reading.imports - sys.modules.keys():
            guards.require(f"{guards.constant(name)} not in {guards.constant(sys.modules)}", ref)
        self._variables_of[ref] = {use: child.value for child, use in found if not use.is_assigned}
        for child, use in found:
            self._follow_in(ref, child, use)

    def _follow_in(self, function: Ref, ref: Ref, use: Use) -> None:
        outer, self._variables = self._variables, self._variables_of.setdefault(function, {})
        self.follow(ref, use)
        self._variables = outer

    # Objects that are used whole

    def _whole(self, ref: Ref) -> None:
        x = ref.value
        if isinstance(x, FunctionType):
            self._function(ref)
            if not is_library(x) and vars(x):
                self._escaped.append(ref)
        elif isinstance(x, MethodType):
            self._function(self._meet(self._child(ref, "__func__")), self._child(ref, "__self__"))
        elif isinstance(x, (BuiltinMethodType, MethodWrapperType)):
            self.follow(self._child(ref, "__name__"))
            self.follow(self._child(ref, "__self__"), Use({Step("attribute", x.__name__): WHOLE}))
        elif isinstance(x, partial):
            for part in ("func", "args", "keywords"):
                self.follow(self._child(ref, part))
        elif isinstance(x, (type, ModuleType)):
            self._escaped.append(ref)
        elif hasattr(type(x), "__reaches__"):
            self.follow(self.guards.load(f"{ref}.__reaches__()", x.__reaches__(), ref.name))
        elif type(x) in (np.ndarray, np.memmap) and not x.dtype.hasobject:
            self._array(ref)
        elif isinstance(x, (dict, *_COLLECTIONS)):
            self._items(ref)
            if not is_library(x):
                self._escape(ref)
        elif not is_library(x) or is_ours(x) or isinstance(x, (SimpleNamespace, argparse.Namespace)):
            self._escape(ref)
        elif "__wrapped__" in getattr(x, "__dict__", ()):  # such as `lru_cache` and numba make
            self.guards.identical(ref)
            self.follow(self._child(ref, "__wrapped__"))
        else:
            self._iterator = self._iterator or (ref if isinstance(x, Iterator) else None)
            self._digest(ref)

    def escape_class(self, ref: Ref) -> None:
        """Have the methods and class attributes of an argument guarded, whose own contents are."""
        if not is_library(ref.value):
            self._escaped.append(ref)

    def _escape(self, ref: Ref) -> None:
        """Have an instance guarded by its named attributes, and by which ones it has."""
        x = ref.value
        self._escaped.append(ref)
        if not is_library(x) or isinstance(x, Container):
            self.distinct.append(ref)
        if hasattr(x, "__dict__"):
            self._keys[ref] = list(vars(x))
            self._modes[ref] = vars(x).get(MODE)
            if self.thorough and (not is_ours(x) or isinstance(x, Container)):
                self.watches.append(changes.watch_attributes(ref.name, x))

    def _attributes_of(self, x: object) -> list[str]:
        """The attributes that code may read of an object that it has whole."""
        reads_any = not _ANY_ATTRIBUTE.isdisjoint(self._names | self._globals)
        if isinstance(x, ModuleType):
            if x.__name__ in ("numpy.random", "random"):
                return [name for name in self._names if hasattr(x, name)]
            return [
                name for name in vars(x) if name in self._names or (reads_any and not is_library(x) and name[0] != "_")
            ]
        classes = [kind for kind in _classes_of(x) if kind.__module__ not in _NO_BEHAVIOUR or not is_library(kind)]
        bases = [kind for kind in classes if is_library(kind)]
        own = {} if isinstance(x, type) else dict(getattr(x, "__dict__", {}))
        mentioned = self._names.union(*map(mentioned_names, bases))
        is_opaque = not all(map(is_ours, bases)) or (is_ours(x) and not isinstance(x, Container))
        names = [
            name
            for name, value in own.items()
            if reads_any or is_opaque or name in mentioned or (isinstance(x, Container) and _holds_cells(value))
        ]
        for kind in classes:
            for name, value in vars(kind).items():
                if kind in bases:
                    is_read = isinstance(value, MemberDescriptorType) and name != "__weakref__"
                elif name.startswith("__"):  # Python calls these by itself
                    is_read = isinstance(value, FunctionType) and (isinstance(x, type) or name not in _NOT_BY_USE)
                    is_read &= not (name in _GENERATED and "__dataclass_fields__" in vars(kind))
                else:
                    is_read = reads_any or name in mentioned
                if is_read and name not in own:
                    names.append(name)
        return [name for name in names if name != MODE]  # `close` guards that

    def same_keys(self, ref: Ref, expression: str, mapping: Mapping[Any, Any]) -> None:
        if all(type(key) is str for key in mapping):
            self.guards.require(f"[*{expression}] == {self.guards.constant(list(mapping))}", ref)
        else:
            self.follow(self.guards.load(f"tuple({expression})", tuple(mapping), f"the keys of {ref.name}"))

    def _items(self, ref: Ref) -> None:
        x = ref.value
        self._watch(ref)
        if len(x) > MANY_ITEMS and not _holds_cells(x):
            return self._digest(ref)
        if isinstance(x, dict):
            self.same_keys(ref, ref.variable, x)
            items = self.guards.unpack(f"{ref}.values()", x.values(), [f"{ref.name}[{key!r}]" for key in x])
            if hasattr(x, "default_factory"):
                items.append(self._child(ref, "default_factory"))
        else:
            items = self.guards.unpack(ref.variable, x, [f"{ref.name}[{i}]" for i in range(len(x))])
        for item in items:
            self.follow(item)

    def _digest(self, ref: Ref) -> None:
        if not self.thorough and isinstance(ref.value, (dict, *_COLLECTIONS)):
            return
        guards, name = self.guards, ref.name
        hashed, found = digest(ref.value, _is_followed)
        call = f"{guards.constant(digest)}({ref}, {guards.constant(_is_followed)})"
        contents, inner = guards.unpack(call, [hashed, found], [name, name])
        guards.equal(contents)
        for item in guards.unpack(inner.variable, found, [name] * len(found)):
            self.follow(item)

    # Arrays, Tensors and States

    def same_shape(self, ref: Ref) -> str:
        shape, dtype = self.guards.constant(ref.value.shape), self.guards.constant(ref.value.dtype)
        return f"{ref}.shape == {shape} and ({ref}.dtype is {dtype} or {ref}.dtype == {dtype})"

    def same_node(self, node: Ref) -> str:
        """The condition that a Tensor's node, if it is no parameter, is of the same kind and has a value."""
        kind = tracking(node.value)
        tags = f"{self.guards.constant(tracking)}({node}) == {kind!r}"
        tags = f"(not {node}.tags or {tags})" if kind == "nothing" else tags
        flags = f"{node}.weak is {bool(node.value.weak)} and {node}.value is not None"
        return f"{self.same_shape(node)} and {flags} and {tags}"

    def _array(self, ref: Ref) -> None:
        if self.thorough:
            array = ref.value
            contents = array.tobytes() if array.nbytes <= COMPARED_BYTES else None
            self.arrays[ref] = contents, sample(array) if array.nbytes > SHARED_BYTES else b""
            if contents is not None and array.flags.writeable:
                self.watches.append(changes.watch_array(ref.name, array, contents))

    def _tensor(self, ref: Ref) -> None:
        """A parameter is read at each call, so its value does not matter. Any other Tensor is much like an array."""
        guards, tensor = self.guards, ref.value
        node = guards.load(f"{ref}.node", tensor.node, ref.name)
        is_frozen = f"type({node}) is {guards.constant(Frozen)}"
        handle = handle_of(tensor.node)
        if handle is tensor:
            kind = is_frozen if type(tensor.node) is Frozen else f"{node}.owner is not None"
            guards.require(f"{kind} and {self.same_shape(node)}", ref, of_value=False)
            self.distinct.append(ref)
            return
        guards.require(self.same_node(node), ref, of_value=False)
        if handle is not None or type(tensor.node) is Frozen:  # a second handle to a parameter's node
            guards.require(f"{node}.order == {tensor.node.order}", ref)
        else:
            guards.require(f"{node}.owner is None and not {is_frozen}", ref, of_value=False)
        if tracking(tensor.node) != "nothing" or type(tensor.node) is Frozen:
            first = self.tracked.setdefault(tensor.node, ref)
            if first is not ref:
                guards.require(f"{node} is {first}.node", ref, of_value=False)
        elif tensor.node.value is not None:
            self.follow(guards.load(f"{node}.value", tensor.node.value, ref.name))

    def _state(self, ref: Ref) -> None:
        self.guards.require(
            f"{ref}._kind is {self.guards.constant(ref.value._kind)} and {ref}._array is not None", ref, of_value=False
        )
        self.distinct.append(ref)

    # What no guard can check

    def _note_generator(self, generator: object, name: str) -> None:
        if id(generator) not in self.generators:
            self.generators[id(generator)] = changes.watch_generator(name, generator)

    def _note_source(self, x: object, name: str, use: Use) -> None:
        """Take note if a library's function reads the clock or entropy, or draws from a global generator."""
        owner = getattr(x, "__self__", None) if isinstance(x, (MethodType, BuiltinMethodType)) else None
        makes_generator = isinstance(x, (type, BuiltinMethodType)) or callable(x)
        makes_generator = makes_generator and getattr(x, "__name__", None) in _SEEDED
        self.makes_generator |= makes_generator
        is_clock = x in (datetime.datetime, datetime.date) if isinstance(x, type) else False
        if changes.is_generator(owner):
            self._note_generator(owner, name.rpartition(".")[0] or name)
        elif (
            id(x) in _UNPREDICTABLE
            or isinstance(x, random.SystemRandom)
            or (makes_generator and use.is_called_bare)
            or (is_clock and use.attributes() & {"now", "today"})
        ):
            self.unpredictable = name


def _classes_of(x: object) -> tuple[type, ...]:
    return x.__mro__ if isinstance(x, type) else type(x).__mro__


def _has_plain_attributes(x: object) -> bool:
    """Whether an attribute is found as Python finds it by default."""
    return not isinstance(type(x).__getattribute__, FunctionType)


def _is_data(found: object) -> bool:
    """Whether what a class defines is a plain value, or a field of its instances."""
    is_field = isinstance(found, MemberDescriptorType) or type(found).__name__ == "_tuplegetter"
    return is_field or not hasattr(type(found), "__get__")


def _is_library_code(x: object) -> bool:
    return (callable(x) or isinstance(x, ModuleType)) and is_library(x)


def _may_change(x: object) -> bool:
    if isinstance(x, (FunctionType, MethodType, BuiltinMethodType, partial, tuple, frozenset)):
        return False
    is_frozen = getattr(getattr(x, "__dataclass_params__", None), "frozen", False)
    return not is_frozen and not hasattr(type(x), "__reaches__")


def _holds_cells(tree: object) -> bool:
    """Whether a tree holds what the walk of a module's parameters would find."""
    is_cell = lambda x: isinstance(x, (State, Container)) or (isinstance(x, Tensor) and handle_of(x.node) is x)
    return any(is_cell(part) for _, part in walk(tree))


def _is_followed(x: object) -> bool:
    """Whether the walk goes on from x, when that is met inside a library's object."""
    return isinstance(x, (Tensor, State, Container)) or changes.is_generator(x) or not is_library(x)


@contextmanager
def fixed_generators(*reached: object) -> Iterator[None]:
    """A block for a trace. If it moves a NumPy or Python generator that these objects reach, rewind that and raise."""
    reach = Reach(thorough=False)
    reach.start(reached)
    yield
    changes.refuse_draws(reach.generators.values())
