"""From LLVM IR to machine code, once: it is kept in memory and on disk, under a hash of all that shapes it."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import itertools
import marshal
import os
import tempfile
from collections.abc import Callable
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from minigrad.compiler.cpu import symbols
from minigrad.compiler.cpu.emit import emit
from minigrad.compiler.cpu.ir import Kernel
from minigrad.compiler.cpu.target import target
from minigrad.transforms.forks import lock

_loaded: dict[str, int] = {}  # source -> the code's address
_libraries = itertools.count()  # each needs a name of its own


class Module(NamedTuple):
    """LLVM IR, the symbol of its entry, and the functions whose addresses go into its array `links`."""

    text: str
    symbol: str
    links: list[str]


def folder() -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "minigrad")
    return Path(os.path.expanduser(os.environ.get("MINIGRAD_CACHE_DIR") or default))


def address(kernel: Kernel) -> int:
    """Where the kernel's machine code is."""

    def module() -> Module:
        text, links = emit(kernel, kernel.name)
        return Module(text, kernel.name, links)

    return _loaded.get(kernel.text) or compiled(kernel.text, module)


def compiled(source: str, module: Callable[[], Module]) -> int:
    """The address of the code that `source` identifies. `module` is called only if it is in neither cache."""
    with lock:
        if source not in _loaded:
            key = hashlib.sha256((_toolchain().digest + source).encode()).hexdigest()[:32]
            path = folder() / f"{key}.kernel"
            _loaded[source] = _link(*marshal.loads(_read(path) or _write(path, _compile(module()))))
        return _loaded[source]


class _Toolchain(NamedTuple):
    machine: Any
    linker: Any
    digest: str  # of everything besides a kernel's text that its machine code depends on


@cache
def _toolchain() -> _Toolchain:
    import llvmlite
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu = target()
    # Windows lacks the newer linker. The older one reads ELF best, and may put code and data far apart.
    is_windows = os.name == "nt"
    triple, reloc, model = (f"{cpu.triple}-elf", "static", "large") if is_windows else (cpu.triple, "pic", "small")
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu.name, cpu.features, 2, reloc, model)
    linker = llvm.create_lljit_compiler(use_jit_link=not is_windows, suppress_errors=True)
    files = sorted(resources.files(__package__).iterdir(), key=lambda file: file.name)  # they may lie in a zip
    sources = b"".join(file.read_bytes() for file in files if file.is_file())
    versions = llvmlite.__version__, llvm.llvm_version_info, cpu
    return _Toolchain(machine, linker, hashlib.sha256(sources + repr(versions).encode()).hexdigest())


def _compile(module: Module) -> bytes:
    import llvmlite.binding as llvm

    machine = _toolchain().machine
    with llvm.create_context() as context, llvm.parse_assembly(module.text, context) as parsed:
        parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
        parsed.verify()
        # Kernels come vectorized, with their invariants outside their loops, so a few passes are enough. The emitter
        # shares equal instructions: NewGVN, the only such pass that llvmlite offers, aborts on some functions.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        if module.symbol == "inlined":  # its arrays have become numbers, which go in and out of vectors
            passes.add_instruction_combine_pass()
        passes.add_loop_rotate_pass()
        passes.add_jump_threading_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return marshal.dumps((machine.emit_object(parsed), module.symbol, module.links))


def _link(code: bytes, symbol: str, links: list[str]) -> int:
    """Load machine code. A symbol that it lacks raises RuntimeError, before any of it can run."""
    import llvmlite.binding as llvm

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
