"""Whose code is it? Guards read the user's code. That of a library is taken to depend on its arguments alone."""

from __future__ import annotations

import os
import sys
from functools import cache
from types import BuiltinFunctionType, FunctionType, ModuleType

import numpy as np

_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
_OURS = tuple(os.path.join(_HOME, package, "") for package in ("minigrad", "optim", "models"))
_STANDARD = os.path.join(os.path.dirname(os.__file__), "")
_MADE_BY_PYTHON = 1 << 9  # among the flags of a class
_INSTALLED = ("site-packages", "dist-packages")


def _namespace(x: object) -> dict[str, object]:
    """The globals of the module that defines a function or a class, or the class of an object."""
    if isinstance(x, FunctionType):
        return x.__globals__
    if not isinstance(x, ModuleType):
        kind = x if isinstance(x, type) else type(x)
        if kind.__module__ == "builtins" and kind.__flags__ & _MADE_BY_PYTHON:
            return {}  # a class from `exec`, which had no module to name
        x = sys.modules.get(kind.__module__)
    return getattr(x, "__dict__", {})


def is_ours(x: object) -> bool:
    """Whether x is of the three packages of this project."""
    return is_our_file(str(_namespace(x).get("__file__")))


def is_our_file(file: str) -> bool:
    return file.startswith(_OURS)


def is_library(x: object) -> bool:
    """Whether x is of this project, of Python itself, or of an installed package that is not built on this project."""
    namespace = _namespace(x)
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    if not isinstance(file, str):
        return name.partition(".")[0] in sys.stdlib_module_names
    return name != "__main__" and _is_library_file(file, name.partition(".")[0])


@cache
def _is_library_file(file: str, package: str) -> bool:
    if file.startswith(_OURS):
        return True
    if any(folder in file.split(os.sep) for folder in _INSTALLED):
        return not _is_built_on_us(package)
    return file.startswith(_STANDARD)


@cache
def _is_built_on_us(package: str) -> bool:
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
    values = (value for module in modules for value in list(getattr(module, "__dict__", {}).values()))
    return package not in ("numpy", "scipy") and any(
        type(value) in (ModuleType, FunctionType, type) and is_ours(value) for value in values
    )


@cache
def mentioned_names(kind: type) -> frozenset[str]:
    """The names that a library's class defines, and those that its methods mention: all that it may read of itself."""
    names = set(vars(kind)) | set(vars(kind).get("__dataclass_fields__", ()))
    methods = [getattr(x, "fget", x) for x in vars(kind).values()]
    codes = [x.__code__ for x in methods if isinstance(x, FunctionType)]
    for code in codes:
        names.update(code.co_names)
        codes += [inner for inner in code.co_consts if isinstance(inner, type(code))]
    return frozenset(names)


def is_fixed(x: object) -> bool:
    """Whether x is a module, a class or a named function of a library, so that its identity says all about it."""
    if isinstance(x, (type, ModuleType)):
        return is_library(x)
    if isinstance(x, np.ufunc) or (isinstance(x, BuiltinFunctionType) and isinstance(x.__self__, ModuleType)):
        return True
    if not callable(x) or not is_library(x):
        return False
    module = sys.modules.get(getattr(x, "__module__", None) or "")
    return module is not None and is_library(module) and vars(module).get(getattr(x, "__name__", "")) is x
