"""The walk from a function to all that it may read, which writes a guard for each thing that it meets.

The walk follows the chains that `bytecode.py` finds, such as `self.config.lr`, and guards only their ends. Where an
object goes somewhere that no chain follows, it is used whole. A list or a dict is then guarded item by item. An
instance is guarded by each attribute whose name the code reads of *any* unknown value, and its methods of those names
are walked in turn. So a log that hangs on a model, and that the function never names, costs nothing.
"""

from __future__ import annotations

import argparse
import builtins
import os
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextvars import ContextVar
from enum import Enum
from functools import cached_property, partial
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from minigrad.core.graph import Frozen, Node, Op
from minigrad.core.tensor import Tensor, handle_of
from minigrad.core.trees import Container
from minigrad.ops.base import OPS
from minigrad.transforms.guards import bytecode, changes, instances, values
from minigrad.transforms.guards.bytecode import Step, Use
from minigrad.transforms.guards.changes import MISSING, Watch
from minigrad.transforms.guards.checks import Guards, Ref
from minigrad.transforms.guards.contents import SHARED_BYTES, digest, is_atom
from minigrad.transforms.guards.hazards import Hazards, is_generator
from minigrad.transforms.guards.instances import holds_cells, own_attributes
from minigrad.transforms.guards.libraries import is_fixed, is_library, is_ours
from minigrad.transforms.scopes import MODE
from minigrad.transforms.state import State

MANY_ITEMS = 64  # a longer collection of plain data is compared by one hash, not by a line for each item
WHOLE = Use(is_whole=True)

_COLLECTIONS = (list, tuple, set, frozenset, deque, dict)
_VIEWS: tuple[Any, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()), memoryview)
_INDEXED = (list, tuple, dict, np.ndarray)
_HARMLESS = {*_COLLECTIONS, int, float, str, bool, type(None), np.ndarray, Tensor, State}
_ONLY_WRITE = {"append", "appendleft", "extend", "add", "clear", "update"}
_ABOUT_SHAPE = {"shape", "ndim", "size", "dtype"}


class Reach:
    """All that a call reaches. `start` it before the trace, and `close` it afterwards.

    Unless `thorough`, it only looks for hazards and for writes, and its guards are of no use.
    """

    def __init__(self, thorough: bool = True) -> None:
        self.thorough = thorough
        self.guards = Guards()
        self.hazards = Hazards()
        self.watches: list[Watch] = []
        self.refs: dict[int, Ref] = {}  # by the id of the object
        self.arrays: dict[Ref, values.Contents] = {}
        self.tracked: dict[Node, Ref] = {}  # Tensors that are no parameters, but depend on one or on a transform

        self._names: set[str] = set()  # the attributes that are read of unknown values
        self._globals: set[str] = set()  # the names of all globals that are read
        self._escaped: list[Ref] = []  # instances, classes and modules that are used whole
        self._before: dict[Ref, dict[str, object]] = {}  # the attributes of those instances
        self._distinct: list[Ref] = []  # no two of which may turn out to be one object
        self._identities: list[tuple[str, object, Ref]] = []  # what a function that is kept might use later
        self._variables: dict[Use, Ref] = {}  # the closure and the globals of the function that is being read
        self._variables_of: dict[Ref, dict[Use, Ref]] = {}
        self._pending: deque[tuple[Ref, Ref, Use]] = deque()  # a function, one of its variables, and its use
        self._read: set[Hashable] = set()  # the variables that are read, as places of watches
        self._done: set[tuple[object, ...]] = set()

    def _is_new(self, *task: object) -> bool:
        is_new = task not in self._done
        self._done.add(task)
        return is_new

    def start(self, f: object, static: Mapping[int, Ref] | None = None) -> None:
        """Walk from a function. `static` has the arguments that are guarded by value, and so can serve as keys."""
        root = Ref("f", f, f.__name__ if isinstance(f, (FunctionType, MethodType)) else type(f).__name__)
        parameters = {_parameter(f, number): ref for number, ref in (static or {}).items()}
        self._variables_of[root] = {use: ref for use, ref in parameters.items() if use and not use.is_assigned}
        self.follow(root)
        # The methods of what is used whole may name more attributes, so go on until none does.
        known: dict[Ref, tuple[int, bool]] = {}  # what the names were when each was last looked at
        while self._pending or any(known.get(ref) != self._mentioned() for ref in self._escaped):
            while self._pending:
                self._follow_in(*self._pending.popleft())
            for ref in self._escaped:  # which may grow meanwhile
                if known.get(ref) == self._mentioned():
                    continue
                known[ref] = _, by_reflection = self._mentioned()
                for name in instances.readable(ref.value, self._names, by_reflection):
                    if name != MODE and self._is_new(ref, name):  # `close` guards the mode
                        self._attribute(ref, name, WHOLE)
        self.hazards.finish(self._names | self._globals)

    def _mentioned(self) -> tuple[int, bool]:
        by_reflection = not all(map(instances.REFLECTION.isdisjoint, (self._names, self._globals)))
        return len(self._names) + ("super" in self._globals), by_reflection

    def close(self, shared: Collection[Ref] = (), in_any_mode: Collection[Ref] = (), constant_bytes: int = 0) -> None:
        """Write the guards that depend on the trace.

        `shared` are the arrays that its code reads in place, and `in_any_mode` the modules whose mode it sets first.
        """
        guards = self.guards
        for ref, contents in self.arrays.items():
            contents.guard(guards, ref, ref in shared, constant_bytes)
        for ref, attributes in self._before.items():
            if ref in in_any_mode:
                keys = [key for key in attributes if key != MODE]
                guards.require(f"[*{ref}.__dict__] in {guards.constant([keys, [*keys, MODE]])}", ref)
            else:
                guards.require(f"[*{ref}.__dict__] == {guards.constant(list(attributes))}", ref)
                if MODE in attributes:
                    guards.require(f"{ref}.{MODE} is {guards.constant(attributes[MODE])}", ref)
            if isinstance(ref.value, Container):  # an attribute that no code names may yet gain a parameter
                for name in attributes.keys() - ref.children.keys() - {MODE}:
                    guards.require(f"not {guards.constant(instances.gained_cells)}({guards.attribute(ref, name)})", ref)
        guards.distinct(self._distinct)

    def only_written(self) -> set[Hashable]:
        """The places that are watched, and that no code reads."""
        read = set(self._read)
        for number, ref in self.refs.items():
            read.update((number, name) for name in ref.children)
            read.update([number] if ref.is_whole or ref.children else [])
        return {watch.place for watch in self.watches} - read

    def require_identities(self, of_arguments: bool) -> None:
        """Guard all that can change by its identity too. An argument's own cells and arrays only if asked."""
        for expression, x, ref in self._identities:
            if of_arguments or not (ref.is_argument and isinstance(x, (Tensor, State, np.ndarray))):
                self.guards.require(f"id({expression}) == {id(x)}", ref)

    def cover(self, ref: Ref) -> None:
        """Take note that the guards of an argument cover all that it holds. Its class's methods are still to do."""
        self._done.add((ref,))
        ref.is_whole = True
        if not is_library(ref.value):
            self._escaped.append(ref)

    # Chains

    def follow(self, ref: Ref, use: Use = WHOLE) -> None:
        """Guard an object for a use."""
        ref = self._meet(ref)
        if not self._is_new(ref, use, id(self._variables)):
            return
        if type(ref.value) not in _HARMLESS and is_library(ref.value):
            self._note(ref.value, ref.name, use)
        if use.is_whole and not ref.is_whole:
            ref.is_whole = True
            self._whole(ref)
        for step, rest in use.steps.items():
            if ref.is_whole and step.kind != "alias" and not isinstance(ref.value, (Container, ModuleType)):
                self._names |= Use({step: rest}).attributes()
            else:
                self._step(ref, step, rest)

    def _note(self, x: object, name: str, use: Use) -> None:
        module = str(getattr(x, "__module__", None)) if callable(x) else type(x).__module__
        is_foreign = module.partition(".")[0] not in ("numpy", "builtins", "math", "None") and not is_ours(x)
        self.hazards.note(x, name, use, is_foreign)
        if x is os.getenv:
            self.follow(self.guards.load(self.guards.constant(os.environ), os.environ, "os.environ"))

    def _meet(self, ref: Ref) -> Ref:
        """Guard what matters for any use: the type, and all of a simple value. Returns the object's first `Ref`."""
        x, guards = ref.value, self.guards
        if not self._is_new(ref):
            return ref if ref.is_whole else self.refs[id(x)]
        if is_atom(x) and not (type(x) is tuple and len(x) > MANY_ITEMS):
            guards.equal(ref)
            ref.is_whole = True
            return ref
        first = self.refs.setdefault(id(x), ref)
        if first is not ref:
            guards.require(f"{ref} is {first}", ref, of_value=False)
            return first
        if isinstance(x, (type, ModuleType)):
            guards.identical(ref)
            ref.is_whole = isinstance(x, type) and is_library(x)
            return ref
        if is_fixed(x) or type(x) is object or isinstance(x, Enum) or (isinstance(x, Op) and OPS.get(x.name) is x):
            guards.identical(ref)
            if isinstance(x, Enum) and not is_atom(x.value):
                self.follow(self._child(ref, "value"))
            ref.is_whole = True
            return ref
        if isinstance(x, Tensor):
            self._tensor(ref)
        elif isinstance(x, State):
            values.guard_state(guards, ref)
            self._distinct.append(ref)
        else:
            guards.same_type(ref)
        if isinstance(x, np.ndarray):
            guards.require(values.same_shape(guards, ref), ref, of_value=False)
        ref.is_whole = isinstance(x, (Tensor, State))
        if type(x) not in _HARMLESS and is_generator(x):
            self.hazards.note(x, ref.name, WHOLE)
            ref.is_whole = True
        if instances.may_change(x):
            self._identities.append((ref.variable, x, ref))
        return ref

    def _tensor(self, ref: Ref) -> None:
        node = values.guard_tensor(self.guards, ref)
        if handle_of(node.value) is ref.value:
            self._distinct.append(ref)
        elif values.tracking(node.value) != "nothing" or type(node.value) is Frozen:
            first = self.tracked.setdefault(node.value, ref)
            if first is not ref:
                self.guards.require(f"{node} is {first}.node", ref, of_value=False)
        elif node.value.value is not None:  # a constant, like any array
            self.follow(self._child(node, "value", ref.name))
            if node.value.value.nbytes > SHARED_BYTES:  # a sample may miss a write, but each write makes a new node
                self.guards.require(f"{node}.order == {node.value.order}", ref)

    def _step(self, ref: Ref, step: Step, rest: Use) -> None:
        x, kind = ref.value, step.kind
        key: Any = step.key
        if kind == "attribute":
            self._attribute(ref, key, rest)
        elif kind == "alias":
            self.follow(ref, rest)
        elif kind == "set":
            self._write(ref, key)
        elif kind == "length" and (type(x) in _COLLECTIONS or (isinstance(x, np.ndarray) and x.ndim)):
            self.guards.require(f"len({ref}) == {len(x)}", ref)
        elif kind in ("item", "get") and type(x) in _INDEXED:
            self._item(ref, key.value, rest)
        elif kind == "item at" and type(x) in _INDEXED and is_atom(index := self._value_of(key)):
            self._item(ref, index, rest)
        elif kind == "argument" and (parameter := _parameter(self._value_of(key[0]), key[1])):
            helper = self._meet(self._variables[key[0]])
            self.follow(helper)
            self._follow_in(helper, ref, parameter)
        else:
            self._lose_track(ref, Use({step: rest}))

    def _value_of(self, variable: Use) -> object:
        return self._variables[variable].value if variable in self._variables else MISSING

    def _lose_track(self, ref: Ref, use: Use) -> None:
        """A chain goes through code that is not read: all of the object counts, and so do the later names."""
        self.follow(ref)
        self._names |= use.attributes()

    def _item(self, ref: Ref, key: Any, rest: Use) -> None:
        guards = self.guards
        try:
            value = ref.value[key]
        except (LookupError, TypeError, ValueError):
            if isinstance(ref.value, dict):
                return guards.require(f"{guards.constant(key)} not in {ref}", ref)
            return self._lose_track(ref, rest)
        if isinstance(ref.value, np.ndarray) and isinstance(value, np.ndarray) and value.nbytes > SHARED_BYTES:
            return self._lose_track(ref, rest)  # so large a view is guarded by its identity, and this one is new
        place = type(key), repr(key)
        if place not in ref.children:
            ref.children[place] = guards.load(f"{ref}[{guards.constant(key)}]", value, f"{ref.name}[{key!r}]")
        self.follow(ref.children[place], rest)

    def _child(self, ref: Ref, attribute: str, name: str = "") -> Ref:
        if attribute not in ref.children:
            expression, value = self.guards.attribute(ref, attribute), getattr(ref.value, attribute)
            ref.children[attribute] = self.guards.load(expression, value, name or f"{ref.name}.{attribute}")
        return ref.children[attribute]

    def _attribute(self, ref: Ref, name: str, rest: Use) -> None:
        """Follow an attribute to where Python would find it."""
        x, guards = ref.value, self.guards
        if isinstance(x, ModuleType):
            return self._member(ref, name, rest)
        if isinstance(x, np.ndarray) and name in _ABOUT_SHAPE:
            return None
        if type(x) in _COLLECTIONS and name in _ONLY_WRITE:
            return self._watch(ref)
        owners = instances.owners(x, name)
        found = vars(owners[0])[name] if owners else MISSING
        is_own = name in (own_attributes(x) or ()) and not isinstance(found, property)
        is_computed = isinstance(type(x).__getattribute__, FunctionType)
        is_computed |= not is_own and found is MISSING and hasattr(type(x), "__getattr__")
        if is_computed:
            self._names |= {name} if is_library(x) else {name, "__dict__"}
            self._lose_track(ref, rest)
        elif is_own or instances.is_data(found):
            if hasattr(x, name):
                self.follow(self._child(ref, name), rest)
            else:
                guards.require(f"not hasattr({ref}, {guards.constant(name)})", ref)
        else:
            self._descriptor(ref, owners[0], name)
            self._names |= rest.attributes()
        if "super" in self._globals:
            for owner in owners[1:]:
                if isinstance(hidden := vars(owner)[name], (FunctionType, property)):
                    self._method(ref, owner, name, "fget" if isinstance(hidden, property) else None)

    def _descriptor(self, ref: Ref, owner: type, name: str) -> None:
        """Follow a method, a property, or anything else of a class that computes an attribute."""
        guards, is_instance = self.guards, not isinstance(ref.value, type)
        found = vars(owner)[name]
        function = found.__func__ if isinstance(found, (staticmethod, classmethod)) else found
        if is_instance and isinstance(found, property):
            self._method(ref, owner, name, "fget")
        elif is_instance and isinstance(found, cached_property):
            self._method(ref, owner, name, "func")
            guards.require(f"{guards.constant(name)} not in {ref}.__dict__", ref)
        elif isinstance(function, FunctionType) and not is_library(owner):
            bound = self._child(ref, name)
            if is_instance and function is found:
                guards.require(f"{bound}.__self__ is {ref}", bound, of_value=False)
                self._function(self._meet(self._child(bound, "__func__", bound.name)), ref)
            else:
                self.follow(bound)
        else:
            self.follow(ref)
            self._method(ref, owner, name)  # a jitted one, say

    def _method(self, receiver: Ref, owner: type, name: str, part: str | None = None) -> None:
        """Walk what a class defines under a name, or a part of that, such as the getter of a property."""
        guards = self.guards
        if is_library(owner):
            self.follow(receiver)
        elif self._is_new(receiver, owner, name, part):
            expression = f"{guards.weakly(owner)}.__dict__[{guards.constant(name)}]"
            ref = guards.load(expression, vars(owner)[name], f"{receiver.name}.{name}")
            self._function(self._meet(self._child(ref, part, ref.name) if part else ref), receiver)

    def _member(self, module: Ref, name: str, rest: Use) -> None:
        """Follow an attribute of a module. The functions, classes and submodules of a library are taken to stay."""
        guards = self.guards
        self._globals.add(name)
        if not hasattr(module.value, name):
            return guards.require(f"not hasattr({module}, {guards.constant(name)})", module)
        x = getattr(module.value, name)
        is_code = (callable(x) or isinstance(x, ModuleType)) and is_library(x)
        is_constant = is_atom(x) and module.value.__name__ in ("math", "numpy")
        if not is_library(module.value) or not (is_code or is_constant):
            return self.follow(self._child(module, name), rest)
        self._note(x, f"{module.name}.{name}", rest)
        if not isinstance(x, ModuleType):
            self._names |= rest.attributes()
            return None
        inner = Ref(guards.attribute(module, name), x, f"{module.name}.{name}")
        if rest.is_whole or any(step.kind != "attribute" for step in rest.steps):
            return self.follow(self._child(module, name), rest)
        for step, further in rest.steps.items():
            self._member(inner, str(step.key), further)

    def _write(self, ref: Ref, attribute: str | None) -> None:
        """An assignment to an attribute or an item. It reads nothing, unless the class has a say in it."""
        x = ref.value
        if attribute is None:
            return (
                self._watch(ref) if isinstance(x, (*_COLLECTIONS, np.ndarray)) and is_library(x) else self.follow(ref)
            )
        owners = instances.owners(x, attribute)
        if owners and isinstance(vars(owners[0])[attribute], property):
            self._method(ref, owners[0], attribute, "fset")
        elif isinstance(x, Container) and holds_cells(vars(x).get(attribute)):
            self.follow(ref)
        else:
            self.watches.append(changes.watch_attribute(f"{ref.name}.{attribute}", x, attribute))

    def _watch(self, ref: Ref) -> None:
        if self._is_new(ref, Watch):
            self.watches += changes.watch_contents(ref.name, ref.value)

    # Functions

    def _function(self, ref: Ref, receiver: Ref | None = None) -> None:
        """Walk a function, which is called as a method if there is a receiver."""
        f, guards = ref.value, self.guards
        if not isinstance(f, FunctionType) or is_fixed(f):
            self.follow(ref)
        elif self._is_new(ref, FunctionType):
            guards.require(f"{ref}.__code__ is {guards.weakly(f.__code__)}", ref, of_value=False)
            for defaults in ("__defaults__", "__kwdefaults__"):
                if getattr(f, defaults):
                    self.follow(self._child(ref, defaults, f"a default of {ref.name}"))
            self._read_variables(ref)
        if receiver is not None and (parameter := _parameter(f, 0)):
            return self._follow_in(ref, receiver, parameter)
        if isinstance(f, FunctionType) and not is_library(f) and f.__code__.co_argcount:
            self._names |= bytecode.read(f.__code__).parameters[0].attributes()
        if receiver is not None:
            self.follow(receiver)

    def _read_variables(self, ref: Ref) -> None:
        """Follow a function's closure and globals. Of a library's function, that is all of its closure and no more."""
        f = ref.value
        if is_library(f):
            reading = bytecode.Reading(free=dict.fromkeys(f.__code__.co_freevars, WHOLE))
        else:
            reading = bytecode.read(f.__code__)
        self._names |= reading.attributes
        self._globals |= reading.globals.keys()
        found = [*self._closure(ref, reading), *self._used_globals(ref, reading)]
        self._variables_of.setdefault(ref, {}).update({use: child for child, use in found if not use.is_assigned})
        self._pending += [(ref, child, use) for child, use in found]  # not at once: functions may nest very deeply
        modules = self.guards.constant(sys.modules) if reading.imports else ""
        for name in reading.imports:
            key = self.guards.constant(name)
            if name in sys.modules:
                self.follow(self.guards.load(f"{modules}[{key}]", sys.modules[name], name))
            else:
                self.guards.require(f"{key} not in {modules}", ref)

    def _closure(self, ref: Ref, reading: bytecode.Reading) -> Iterator[tuple[Ref, Use]]:
        f, guards = ref.value, self.guards
        for number, (name, use) in enumerate(reading.free.items()):
            cell, expression = f.__closure__[number], f"{ref}.__closure__[{number}]"
            if not is_library(f):
                self._identities.append((expression, cell, ref))
            if use.is_assigned:
                self.watches.append(changes.watch_cell(name, cell))
            if changes.contents_of(cell) is MISSING:
                guards.require(
                    f"{guards.constant(changes.contents_of)}({expression}) is {guards.constant(MISSING)}", ref
                )
            elif use.is_read:
                self._read.add(id(cell))
                yield guards.load(f"{expression}.cell_contents", cell.cell_contents, name), use

    def _used_globals(self, ref: Ref, reading: bytecode.Reading) -> Iterator[tuple[Ref, Use]]:
        if not reading.globals:
            return
        guards, namespace = self.guards, self._child(ref, "__globals__")
        self._identities.append((namespace.variable, namespace.value, ref))
        for name, use in reading.globals.items():
            if use.is_assigned:
                self.watches.append(changes.watch_global(name, namespace.value))
            if name not in namespace.value:
                guards.require(f"{guards.constant(name)} not in {namespace}", Ref("", None, name))
                if name != "open" or reading.opens_to_read:
                    self.hazards.note(vars(builtins).get(name), name, use)
                self._names |= use.attributes()
            elif use.is_read:
                self._read.add((id(namespace.value), name))
                yield guards.load(f"{namespace}[{guards.constant(name)}]", namespace.value[name], name), use

    def _follow_in(self, function: Ref, ref: Ref, use: Use) -> None:
        """Follow a use that is in the code of a function, and so may name its variables."""
        outer = self._variables
        self._variables = self._variables_of.setdefault(function, {})
        self.follow(ref, use)
        self._variables = outer

    # Objects that are used whole

    def _whole(self, ref: Ref) -> None:
        x, guards = ref.value, self.guards
        if isinstance(x, FunctionType):
            self._function(ref)
            if not is_library(x) and vars(x):
                self._escaped.append(ref)
        elif isinstance(x, MethodType):
            self._function(self._meet(self._child(ref, "__func__", ref.name)), self._child(ref, "__self__", "self"))
        elif isinstance(x, (BuiltinMethodType, MethodWrapperType)):
            self.follow(self._child(ref, "__name__"))
            self.follow(self._child(ref, "__self__"), Use({Step("attribute", x.__name__): WHOLE}))
        elif isinstance(x, partial):
            for part in ("func", "args", "keywords"):
                self.follow(self._child(ref, part))
        elif isinstance(x, (type, ModuleType)):
            self._escaped.append(ref)
        elif hasattr(type(x), "__reaches__"):
            self.follow(guards.load(f"{ref}.__reaches__()", x.__reaches__(), ref.name))
        elif type(x) in (np.ndarray, np.memmap) and not x.dtype.hasobject:
            if self.thorough:
                self.arrays[ref] = values.Contents.of(ref)
                self._watch(ref)
        elif isinstance(x, _COLLECTIONS):
            self._items(ref)
            if not is_library(x):
                self._instance(ref)
        elif not is_library(x) or is_ours(x) or isinstance(x, (SimpleNamespace, argparse.Namespace)):
            self._instance(ref)
        elif isinstance(x, ContextVar):
            guards.identical(ref)  # for its default
            self.follow(guards.load(f"{ref}.get(None)", x.get(None), ref.name))
        elif isinstance(x, _VIEWS):
            copy = dict if isinstance(x, Mapping) else list
            self.follow(guards.load(f"{copy.__name__}({ref})", copy(x), ref.name))
        elif type(x) is weakref.ref:
            self.follow(guards.load(f"{ref}()", x(), f"{ref.name}()"))
        elif "__wrapped__" in (own_attributes(x) or ()):  # as `lru_cache` and numba leave it
            guards.identical(ref)
            self.follow(self._child(ref, "__wrapped__", ref.name))
        else:
            self._digest(ref)

    def _instance(self, ref: Ref) -> None:
        """Have an instance guarded by its named attributes, and by which ones it has."""
        x = ref.value
        self._escaped.append(ref)
        is_users = not is_ours(x) or isinstance(x, Container)
        if is_users:
            self._distinct.append(ref)
        if (attributes := own_attributes(x)) is not None and self.thorough:
            self._before[ref] = dict(attributes)
            if is_users:
                self.watches.append(changes.watch_attributes(ref.name, x))

    def same_keys(self, ref: Ref, expression: str, mapping: Mapping[Any, object]) -> None:
        if all(type(key) is str for key in mapping):
            self.guards.require(f"[*{expression}] == {self.guards.constant(list(mapping))}", ref)
        else:
            self.follow(self.guards.load(f"tuple({expression})", tuple(mapping), f"the keys of {ref.name}"))

    def _items(self, ref: Ref) -> None:
        x = ref.value
        if self.thorough:
            self._watch(ref)
        if len(x) > MANY_ITEMS and not (self.thorough and holds_cells(x)):
            return self._digest(ref) if self.thorough else None
        if isinstance(x, dict):
            self.same_keys(ref, ref.variable, x)
            items = self.guards.unpack(f"{ref}.values()", x.values(), [f"{ref.name}[{key!r}]" for key in x])
        else:
            if not isinstance(x, tuple):  # unpacking would fail too, but with no name for a warning
                self.guards.require(f"len({ref}) == {len(x)}", ref)
            items = self.guards.unpack(ref.variable, x, [f"{ref.name}[{i}]" for i in range(len(x))])
        for item in items + ([self._child(ref, "default_factory")] if isinstance(x, defaultdict) else []):
            self.follow(item)

    def _digest(self, ref: Ref) -> None:
        guards, name = self.guards, ref.name
        hashed, found = digest(ref.value, _is_followed)
        call = f"{guards.constant(digest)}({ref}, {guards.constant(_is_followed)})"
        contents, inner = guards.unpack(call, [hashed, found], [name, name])
        guards.equal(contents)
        for item in guards.unpack(inner.variable, found, [name] * len(found)):
            self.follow(item)


def _parameter(f: object, number: int) -> Use | None:
    """What a function of the user's does with one of its positional arguments, if its code tells all of that."""
    if not isinstance(f, FunctionType) or is_library(f) or number >= f.__code__.co_argcount:
        return None
    reading = bytecode.read(f.__code__)
    return None if reading.globals.keys() & {"super", "locals"} else reading.parameters[number]


def _is_followed(x: object) -> bool:
    """Whether the walk goes on from x, when that is met inside a library's object."""
    return isinstance(x, (Tensor, State, Container)) or is_generator(x) or not is_library(x)
