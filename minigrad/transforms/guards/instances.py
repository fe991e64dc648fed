"""Which attributes of an object code may read, when all that is known is the names that the code mentions.

Nothing here asks an object for an attribute that it may lack, since a user's `__getattr__` could do anything.
"""

from __future__ import annotations

from collections.abc import Set
from functools import partial
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from minigrad.core.tensor import Tensor, handle_of
from minigrad.core.trees import Container, walk
from minigrad.transforms.guards.libraries import is_library, is_ours, mentioned_names
from minigrad.transforms.state import State

# Code that mentions one of these may read attributes without naming them.
REFLECTION = {"getattr", "hasattr", "vars", "dir", "__dict__", "asdict", "astuple", "attrgetter", "methodcaller"}
_NOT_BY_USE = {"__init__", "__new__", "__post_init__", "__del__", "__repr__", "__getstate__", "__setstate__"}
_OF_DATACLASS = {"__eq__", "__hash__", "__setattr__", "__delattr__", "__replace__"}  # these name every field
_NO_BEHAVIOUR = ("builtins", "abc", "typing", "collections.abc", "types")  # modules of bases such as Generic and ABC


def own_attributes(x: object) -> dict[str, Any] | None:
    """An instance's `__dict__`, if it has one."""
    try:
        return None if isinstance(x, type) else object.__getattribute__(x, "__dict__")
    except AttributeError:
        return None


def owners(x: object, name: str) -> list[type]:
    """The classes of x that define a name, in the order in which Python looks."""
    return [kind for kind in _classes_of(x) if name in vars(kind)]


def _classes_of(x: object) -> tuple[type, ...]:
    return x.__mro__ if isinstance(x, type) else type(x).__mro__


def is_data(definition: object) -> bool:
    """Whether what a class defines is a plain value, or a field of its instances."""
    is_field = isinstance(definition, MemberDescriptorType) or type(definition).__name__ == "_tuplegetter"
    return is_field or not hasattr(type(definition), "__get__")


def readable(x: object, names: Set[str], by_reflection: bool) -> list[str]:
    """The attributes of an instance, a class or a module that may be read by code that mentions these names."""
    if isinstance(x, ModuleType):
        is_open = by_reflection and not is_library(x)
        return [name for name in vars(x) if name in names or (is_open and not name.startswith("_"))]
    classes = [kind for kind in _classes_of(x) if not (is_library(kind) and kind.__module__ in _NO_BEHAVIOUR)]
    bases = [kind for kind in classes if is_library(kind)]
    mentioned = set(names).union(*map(mentioned_names, bases))
    # Our layers read only what their own methods mention. Of any other library's object, that is not known.
    is_opaque = not all(map(is_ours, bases)) or (is_ours(x) and not isinstance(x, Container))
    own = own_attributes(x) or {}
    found = [
        name
        for name, value in own.items()
        if by_reflection or is_opaque or name in mentioned or (isinstance(x, Container) and holds_cells(value))
    ]
    for kind in classes:
        if kind in bases:
            found += [name for name in vars(kind).get("__slots__", ()) if not name.startswith("__")]
            continue
        for name, value in vars(kind).items():
            if name.startswith("__"):  # Python calls these by itself
                is_called = isinstance(value, FunctionType) and (isinstance(x, type) or name not in _NOT_BY_USE)
                is_called &= not name.startswith("__annotate")
                is_read = is_called and not (name in _OF_DATACLASS and "__dataclass_fields__" in vars(kind))
            else:
                is_read = (by_reflection and name != "_abc_impl") or name in mentioned
            if is_read and name not in own:
                found.append(name)
    return found


def _is_cell(x: object) -> bool:
    return isinstance(x, (State, Container)) or (isinstance(x, Tensor) and handle_of(x.node) is x)


def holds_cells(tree: object) -> bool:
    """Whether a tree holds a parameter, a State or a module: what `parameters()` and its kin would find."""
    return any(_is_cell(part) for _, part in walk(tree))


def gained_cells(x: object) -> bool:
    """`holds_cells` for a guard, which looks only at the newest item of a list or a dict, however long that is."""
    while isinstance(x, (list, tuple, dict)) and x:
        x = next(reversed(x.values() if isinstance(x, dict) else x))
    return _is_cell(x)


def may_change(x: object) -> bool:
    """Whether it matters which of two equal objects a kept function holds."""
    if isinstance(x, (FunctionType, MethodType, BuiltinMethodType, partial, tuple, frozenset)):
        return False
    is_frozen = getattr(getattr(type(x), "__dataclass_params__", None), "frozen", False)
    return not is_frozen and not hasattr(type(x), "__reaches__")
