"""The functions that kernels call by name. Their addresses are looked up when a kernel is loaded, never stored."""

from __future__ import annotations

import ctypes
import importlib
import os
import re
from typing import Any

_SCIPY = {"lapack": "linalg.cython_lapack", "blas": "linalg.cython_blas", "special": "special.cython_special"}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _for_doubles(capsules: dict[str, Any], function: str) -> Any:
    """Cython numbers the versions of a function of several types. Their signatures tell which is for doubles."""
    versions = {_capsule_name(x): x for name, x in capsules.items() if re.fullmatch(rf"__pyx_fuse_\d+{function}", name)}
    return versions.get(b"double (double, int __pyx_skip_dispatch)") or capsules[function]


def address(name: str) -> int:
    """Of a function of the C library, such as "tan", or of SciPy, such as "lapack.dpotrf" or "special.gammaln"."""
    library, _, function = name.rpartition(".")
    try:
        if library:
            capsules = importlib.import_module(f"scipy.{_SCIPY[library]}").__pyx_capi__
            capsule = capsules[function] if function in capsules else _for_doubles(capsules, function)
            return _capsule_pointer(capsule, _capsule_name(capsule))
        if os.name == "nt":
            name = "SwitchToThread" if name == "sched_yield" else name
            code = ctypes.CDLL("kernel32" if name[0].isupper() else "ucrtbase")[name]
        else:
            code = ctypes.CDLL(None)[name]
        return ctypes.cast(code, ctypes.c_void_p).value or 0
    except (AttributeError, KeyError):
        raise RuntimeError(f"a kernel calls {name}, which this system does not have; run it without jit") from None
