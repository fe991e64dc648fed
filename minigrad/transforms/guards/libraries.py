"""Whose code is it? Guards read the user's code. That of a library is taken to depend on its arguments alone."""

from __future__ import annotations

import os
import sys
from functools import cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

import numpy as np

_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
_OURS = tuple(os.path.join(_HOME, package, "") for package in ("minigrad", "optim", "models"))
_STANDARD = os.path.join(os.path.dirname(os.__file__), "")
_INSTALLED = ("site-packages", "dist-packages")
_IMMUTABLE = 1 << 8  # among the flags of a class that is written in C

_library_kinds: set[type] = set()  # whose instances have been asked about


def _namespace(x: object) -> dict[str, object] | None:
    """The globals of the module that defines a function, a class or an object's class. None for one written in C."""
    if isinstance(x, FunctionType):
        return x.__globals__
    if isinstance(x, ModuleType):
        return vars(x)
    kind = x if isinstance(x, type) else type(x)
    if kind.__flags__ & _IMMUTABLE:
        return None
    module = sys.modules.get(kind.__module__)
    # A class from `exec`, `type` or `make_dataclass` may name a module that only helped to make it.
    is_stray = kind.__module__ in ("builtins", "types", "abc") and kind.__name__ not in vars(module)
    return {} if module is None or is_stray else vars(module)


def is_our_file(file: str) -> bool:
    return file.startswith(_OURS)


def is_ours(x: object) -> bool:
    """Whether x is of the three packages of this project."""
    return is_our_file(str((_namespace(x) or {}).get("__file__")))


def is_library(x: object) -> bool:
    """Whether x is of this project, of Python itself, or of an installed package that is not built on this project."""
    kind = type(x)
    if kind in _library_kinds:
        return True
    namespace = _namespace(x)
    if namespace is not None and not _is_library(str(namespace.get("__name__")), str(namespace.get("__file__", ""))):
        return False
    if not isinstance(x, (type, FunctionType, ModuleType)):
        _library_kinds.add(kind)
    return True


@cache
def _is_library(module: str, file: str) -> bool:
    package = module.partition(".")[0]
    if is_our_file(file):
        return True
    if any(folder in file.split(os.sep) for folder in _INSTALLED):
        return module != "__main__" and not _is_built_on_us(package)
    return package in sys.stdlib_module_names and (not file or file.startswith(_STANDARD) or not file.endswith(".py"))


@cache
def _is_built_on_us(package: str) -> bool:
    if package in ("numpy", "scipy"):  # which have too many names to look through for nothing
        return False
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
    values = (value for module in modules for value in list(getattr(module, "__dict__", {}).values()))
    return any(type(value) in (ModuleType, FunctionType, type) and is_ours(value) for value in values)


def is_fixed(x: object) -> bool:
    """Whether x is a module, a class or a named function of a library, so that its identity says all about it."""
    if isinstance(x, (type, ModuleType)):
        return is_library(x)
    if not callable(x) or not is_library(x):
        return False
    if isinstance(x, np.ufunc) or (isinstance(x, BuiltinFunctionType) and isinstance(x.__self__, ModuleType)):
        return True
    module = sys.modules.get(getattr(x, "__module__", None) or "")
    return module is not None and is_library(module) and vars(module).get(getattr(x, "__name__", "")) is x


@cache
def mentioned_names(kind: type) -> frozenset[str]:
    """The names that a library's class defines, and those that its methods mention: all that it may read of itself."""
    names = set(vars(kind)) | set(vars(kind).get("__dataclass_fields__", ()))
    methods = [x.fget if isinstance(x, property) else x for x in vars(kind).values()]
    codes = [x.__code__ for x in methods if isinstance(x, FunctionType)]
    for code in codes:
        names.update(code.co_names)
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    return frozenset(names)
