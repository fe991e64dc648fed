"""From source to machine code, once: kernels are kept in memory and on disk, under a hash of all that shapes them."""

from __future__ import annotations

import contextlib
import hashlib
import marshal
import os
import sys
import tempfile
import threading
import types
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

_lock = threading.RLock()
_loaded: dict[str, tuple[int, Any]] = {}  # source -> the code's address, and the library that keeps it alive


def folder() -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "minigrad")
    return Path(os.path.expanduser(os.environ.get("MINIGRAD_CACHE_DIR") or default))


@cache
def _toolchain() -> tuple[Any, str]:
    """numba's code generator, and a description of everything besides the source that machine code depends on."""
    import llvmlite
    import numba
    from numba.core.registry import cpu_target

    codegen = cpu_target.target_context.codegen()
    helpers = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    versions = (sys.version, numba.__version__, llvmlite.__version__, codegen.magic_tuple())
    return codegen, hashlib.sha256(b"".join(helpers) + repr(versions).encode()).hexdigest()


def kernel(source: str) -> int:
    """The address of the compiled `def name(args, slots)` in the source."""

    def define() -> Any:
        from minigrad.compiler.bridge import NAMES

        defined: dict[str, Any] = {}
        exec(source, dict(NAMES, __name__=__name__), defined)
        return defined.popitem()[1]

    return compiled(source, define, ["int64*", "int64*", *["int64"] * source.startswith("def drive")])


def compiled(source: str, define: Callable[[], Any], parameters: list[str]) -> int:
    """The address of the function that `define` returns and `source` identifies. "float32*" is a pointer parameter."""
    with _lock:
        if source not in _loaded:
            key = hashlib.sha256((_toolchain()[1] + source).encode()).hexdigest()[:32]
            path = folder() / f"{key}.kernel"
            _loaded[source] = _read(path, key) or _compile(define(), parameters, path, key)
        return _loaded[source][0]


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _read(path: Path, key: str) -> tuple[int, Any] | None:
    """Load an entry, unless it is missing or damaged: damaged machine code would compute nonsense, or crash."""
    from numba.core.compiler_lock import global_compiler_lock

    try:
        content = path.read_bytes()
    except OSError:
        return None
    if content[:32] != _checksum(key, content[32:]):
        return None
    symbol, serialized = marshal.loads(content[32:])
    with global_compiler_lock:
        library = _toolchain()[0].unserialize_library(serialized)
        return library.get_pointer_to_function(symbol), library


def _compile(function: Any, parameters: list[str], path: Path, key: str) -> tuple[int, Any]:
    import numba

    import minigrad.compiler.bridge  # noqa: F401 (it registers the vocabulary)

    # Code from many processes is linked into one, so each symbol carries its hash.
    named = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    named.__qualname__ = f"{function.__name__}_{key}"
    kinds = [getattr(numba.types, name.rstrip("*")) for name in parameters]
    kinds = [numba.types.CPointer(kind) if name.endswith("*") else kind for name, kind in zip(parameters, kinds)]
    result: Any = numba.cfunc(numba.int64(*kinds), error_model="numpy")(named)
    payload = marshal.dumps((result.native_name, result._library.serialize_using_object_code()))
    with contextlib.suppress(OSError):  # a folder that cannot be written costs time, nothing else
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, key).write_bytes(_checksum(key, payload) + payload)
            Path(scratch, key).replace(path)
    return result.address, result
