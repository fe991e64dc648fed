"""Machine code is made once: it is kept in memory and on disk, under a hash of all that shapes it."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import itertools
import marshal
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from minigrad.compiler.cpu import symbols
from minigrad.compiler.cpu.codegen import Module, compile_module
from minigrad.compiler.cpu.emit import emit
from minigrad.compiler.cpu.ir import Kernel
from minigrad.compiler.cpu.target import target
from minigrad.transforms.forks import lock

COMPILING_THREADS = 4  # more would only wait for Python, which writes their IR
_loaded: dict[str, int] = {}  # source -> the code's address
_libraries = itertools.count()  # each needs a name of its own


def folder() -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "minigrad")
    return Path(os.path.expanduser(os.environ.get("MINIGRAD_CACHE_DIR") or default))


def address(kernel: Kernel) -> int:
    """Where the kernel's machine code is."""
    return _loaded.get(kernel.text) or compiled(kernel.text, partial(_module, kernel))


def compiled(source: str, module: Callable[[], Module]) -> int:
    """The address of the code that `source` identifies. `module` is called only if it is in neither cache."""
    with lock:
        if source not in _loaded:
            path = _path(source)
            _loaded[source] = _link(_read(path) or _write(path, compile_module(module())))
        return _loaded[source]


@contextlib.contextmanager
def compiling(kernels: Iterable[Kernel]) -> Iterator[None]:
    """Compile those of the kernels that are in neither cache, on other threads while the block runs."""
    with lock, ThreadPoolExecutor(min(COMPILING_THREADS, os.cpu_count() or 1)) as pool:
        jobs: dict[str, Future[bytes]] = {}
        for source, kernel in {kernel.text: kernel for kernel in kernels if kernel.text not in _loaded}.items():
            if payload := _read(_path(source)):
                _loaded[source] = _link(payload)
            else:
                with contextlib.suppress(RuntimeError):  # an interpreter that is exiting leaves the work to `address`
                    jobs[source] = pool.submit(compile_module, _module(kernel))
        yield
        for source, job in jobs.items():
            _loaded[source] = _link(_write(_path(source), job.result()))


def _module(kernel: Kernel) -> Module:
    text, links = emit(kernel, kernel.name)
    return Module(text, kernel.name, links)


def _path(source: str) -> Path:
    return folder() / f"{hashlib.sha256((_toolchain().digest + source).encode()).hexdigest()[:32]}.kernel"


class _Toolchain(NamedTuple):
    linker: Any
    digest: str  # of everything besides a kernel's text that its machine code depends on


@cache
def _toolchain() -> _Toolchain:
    import llvmlite
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu = target()
    linker = llvm.create_lljit_compiler(use_jit_link=os.name != "nt", suppress_errors=True)
    files = sorted(resources.files(__package__).iterdir(), key=lambda file: file.name)  # they may lie in a zip
    sources = b"".join(file.read_bytes() for file in files if file.is_file())
    versions = llvmlite.__version__, llvm.llvm_version_info, cpu
    return _Toolchain(linker, hashlib.sha256(sources + repr(versions).encode()).hexdigest())


def _link(payload: bytes) -> int:
    """Load machine code. A symbol that it lacks raises RuntimeError, before any of it can run."""
    import llvmlite.binding as llvm

    code, symbol, links = marshal.loads(payload)
    addresses: list[Any] = [symbols.address(name) for name in links]
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(symbol)
    library = (builder.export_symbol("links") if links else builder).link(_toolchain().linker, next(_libraries))
    if links:
        (ctypes.c_int64 * len(links)).from_address(library["links"])[:] = addresses
    library.detach()  # never unload it: a helper thread may still be in it while Python exits
    return library[symbol]


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _read(path: Path) -> bytes | None:
    """An entry, unless it is missing or damaged: damaged machine code would compute nonsense, or crash."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    return content[32:] if content[:32] == _checksum(path, content[32:]) else None


def _write(path: Path, payload: bytes) -> bytes:
    with contextlib.suppress(OSError):  # a folder that cannot be written costs time, nothing else
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, path.name).write_bytes(_checksum(path, payload) + payload)
            Path(scratch, path.name).replace(path)
    return payload
