"""The functions that kernels call by name. Their addresses are looked up when a kernel is loaded, never stored."""

from __future__ import annotations

import ctypes
import importlib
import os
import re
from functools import cache

import numpy as np

from minigrad.transforms.forks import lock

_SCIPY = {"lapack": "linalg.cython_lapack", "blas": "linalg.cython_blas", "special": "special.cython_special"}
_ALL_DOUBLES = rb"double \((double, )+int __pyx_skip_dispatch\)"
_NUMPY_API = {"PyArray_NewFromDescr": 94}  # places in its table of functions, which its binary interface fixes
_registered: list[int] = []
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _for_doubles(capsules: dict[str, object], function: str) -> object:
    """Cython numbers the versions of a function of several types. Their signatures tell which is for doubles."""
    versions = {_capsule_name(x): x for name, x in capsules.items() if re.fullmatch(rf"__pyx_fuse_\d+{function}", name)}
    matches = [x for signature, x in versions.items() if re.fullmatch(_ALL_DOUBLES, signature)]
    return matches[0] if matches else capsules[function]


def register(address: int) -> str:
    """A name by which kernels can call a function that this process has loaded. It is good in the next process too."""
    with lock:
        if address not in _registered:
            _registered.append(address)
        return f"registered.{_registered.index(address)}"


def address(name: str) -> int:
    """Of a function of the C library, such as "tan", of another, such as "lapack.dpotrf" or "python.Py_IncRef"."""
    library, _, function = name.rpartition(".")
    try:
        if library == "registered":
            return _registered[int(function)]
        if library == "numpy":
            table = _capsule_pointer(importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API, None)
            return ctypes.c_int64.from_address(table + 8 * _NUMPY_API[function]).value
        if library == "python":
            code = ctypes.pythonapi[function]
        elif library:
            capsules = importlib.import_module(f"scipy.{_SCIPY[library]}").__pyx_capi__
            capsule = capsules[function] if function in capsules else _for_doubles(capsules, function)
            return _capsule_pointer(capsule, _capsule_name(capsule))
        elif os.name == "nt":
            name = "SwitchToThread" if name == "sched_yield" else name
            code = ctypes.CDLL("kernel32" if name[0].isupper() else "ucrtbase")[name]
        else:
            code = ctypes.CDLL(None)[name]
        return ctypes.cast(code, ctypes.c_void_p).value or 0
    except (AttributeError, KeyError):
        raise RuntimeError(f"a kernel calls {name}, which this system does not have; run it without jit") from None


@cache
def lapack_integer() -> np.dtype:
    """LAPACK's integers have 64 bits in some builds of SciPy. So we ask for its version, and see how much it writes."""
    version = np.full((3, 2), -1, np.int32)
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(address("lapack.ilaver"))(*(part.ctypes.data for part in version))
    return np.dtype(np.int32 if version[0, 1] == -1 else np.int64)
