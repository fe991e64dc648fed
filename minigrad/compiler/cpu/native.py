"""Hand-written loops, which numba's front end compiles. Only this file imports numba, or uses its private parts."""

from __future__ import annotations

import ctypes
import hashlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from functools import cache as memoized
from functools import wraps
from types import SimpleNamespace
from typing import Any

import numpy as np

from minigrad.compiler.cpu import cache
from minigrad.compiler.cpu.codegen import Module
from minigrad.transforms.forks import lock


def invoke(handle: Any) -> int:
    """In a `native` function: run an exported function on its inputs. Returns 0 if it succeeded."""
    raise TypeError("invoke can be called only in a native function")


def prefetch(array: Any, index: int) -> None:
    """In a `native` function: start to fetch `array[index]` into the cache. Any index is safe."""


def native(function: Callable[..., Any]) -> Callable[..., int]:
    """Compile a hand-written loop with numba at its first call, through the kernel cache.

    It takes C-contiguous arrays, which it sees as flat pointers without bounds, and ints and floats; it returns an int.
    """

    @memoized
    def compile_for(*parameters: str) -> Any:
        kinds = [ctypes.c_double if name == "float64" else ctypes.c_int64 for name in parameters]
        with lock:
            return ctypes.CFUNCTYPE(ctypes.c_int64, *kinds)(_address(function, parameters))

    pointer_to = memoized(lambda dtype: f"{dtype}*")  # printing a dtype takes longer than a short loop

    def argument(x: Any) -> tuple[str, Any]:
        if not isinstance(x, np.ndarray):
            return ("float64", float(x)) if isinstance(x, (float, np.floating)) else ("int64", int(x))
        if not x.flags.c_contiguous:
            raise ValueError("a native function takes only C-contiguous arrays")
        return pointer_to(x.dtype), x.ctypes.data

    @wraps(function)
    def run(*args: Any) -> int:
        parameters, values = zip(*map(argument, args))
        return compile_for(*parameters)(*values)

    return run


class _Uncacheable(Exception):
    """The machine code is good in this process only."""


_in_process: list[Any] = []  # numba frees machine code with its object


def _address(function: Callable[..., Any], parameters: tuple[str, ...]) -> int:
    from importlib.metadata import version

    compile_once = memoized(lambda: _cfunc(function, parameters))

    def module() -> Module:
        import llvmlite.binding as llvm

        result = compile_once()
        parsed = llvm.parse_assembly(result.inspect_llvm())
        symbols = [*parsed.functions, *parsed.global_variables]
        # Allocating or raising calls numba's runtime, which a later process may not have loaded.
        if result._library.has_dynamic_globals or any(
            x.is_declaration and not x.name.startswith("llvm.") for x in symbols
        ):
            raise _Uncacheable
        return Module(result.inspect_llvm(), result.native_name, [])

    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_") and "THREAD" not in item[0])
    try:
        parts = [sys.version, version("numba"), settings, parameters, *_identity(function, set())]
        return cache.compiled(repr(parts), module)
    except _Uncacheable:
        _in_process.append(compile_once())
        return _in_process[-1].address


def _identity(x: Any, seen: set[int], names: tuple[str, ...] = ()) -> Iterator[Any]:
    """All that numba would freeze into the code: a function's bytecode, and whatever it reads from outside."""
    x = getattr(x, "py_func", x)  # a function that numba has wrapped
    if x is None or isinstance(x, (int, float, complex, str, bytes, np.generic, np.dtype, np.ufunc, frozenset)):
        yield repr(x)
    elif isinstance(x, np.ndarray):
        yield x.dtype, x.shape, hashlib.sha256(x.tobytes()).hexdigest()
    elif isinstance(x, tuple):
        yield getattr(x, "_fields", None), [[*_identity(item, seen, names)] for item in x]
    elif inspect.iscode(x):
        yield x.co_code, x.co_names, x.co_argcount, *_identity(x.co_consts, seen)
    elif str(getattr(x, "__module__", "")).split(".")[0] in ("numpy", "numba", "math", "builtins") and callable(x):
        if not hasattr(x, "__name__") or hasattr(x, "ctypes"):
            raise _Uncacheable
        yield x.__module__, x.__name__
    elif id(x) in seen and inspect.isfunction(x):
        yield x.__qualname__
    elif inspect.ismodule(x):
        yield x.__name__
        used = [vars(x)[name] for name in names if name in vars(x) and id(vars(x)[name]) not in seen]
        yield from _identity(tuple(used), seen | {id(x)}, names)
    elif inspect.isfunction(x):
        names = tuple(_names(x.__code__))
        outside = [x.__globals__.get(name) for name in names] + [cell.cell_contents for cell in x.__closure__ or ()]
        yield from _identity((x.__code__, x.__defaults__, *outside), seen | {id(x)}, names)
    else:
        raise _Uncacheable


def _names(code: Any) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


def _cfunc(function: Callable[..., Any], parameters: tuple[str, ...]) -> Any:
    import numba

    _teach_numba()
    kinds = [getattr(numba.types, name.rstrip("*")) for name in parameters]
    kinds = [numba.types.CPointer(kind) if name.endswith("*") else kind for name, kind in zip(parameters, kinds)]
    disabled = numba.config.DISABLE_JIT  # type: ignore[attr-defined]
    numba.config.DISABLE_JIT = False  # type: ignore[attr-defined]  # pointers mean nothing to Python
    try:
        return numba.cfunc(numba.int64(*kinds), error_model="numpy")(function)
    finally:
        numba.config.DISABLE_JIT = disabled  # type: ignore[attr-defined]


@memoized
def _teach_numba() -> None:
    from llvmlite import ir
    from numba import types
    from numba.extending import lower_builtin, type_callable

    word, address = ir.IntType(64), ir.PointerType()
    type_callable(invoke)(lambda context: lambda handle: types.int64)
    type_callable(prefetch)(lambda context: lambda array, index: types.none)

    @lower_builtin(invoke, types.CPointer)
    def _invoke(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        driver, tape, slots = (
            builder.load(builder.gep(args[0], [word(i)], source_etype=word), typ=word) for i in range(3)
        )
        # An opaque pointer does not say what it points at, so the builder is told beside it.
        kind, code = ir.FunctionType(word, [word, word]), builder.inttoptr(driver, address)
        return builder.call(SimpleNamespace(function_type=kind, get_reference=code.get_reference), [tape, slots])

    @lower_builtin(prefetch, types.CPointer, types.Integer)
    def _prefetch(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, index = signature.args
        distance = builder.mul(context.cast(builder, args[1], index, types.int64), word(array.dtype.bitwidth // 8))
        place = builder.inttoptr(builder.add(builder.ptrtoint(args[0], word), distance), address)
        flags = [ir.IntType(32)(flag) for flag in (0, 3, 1)]  # for reading, into all caches, as data
        kind = ir.FunctionType(ir.VoidType(), [address, *(flag.type for flag in flags)])
        builder.call(builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind), [place, *flags])
        return context.get_dummy_value()


def numba_threads() -> int | None:
    """What `numba.set_num_threads` has set. Asking numba before it has started its threads would start them."""
    parallel = sys.modules.get("numba.np.ufunc.parallel")
    return parallel.get_num_threads() if getattr(parallel, "_is_initialized", False) and parallel else None
