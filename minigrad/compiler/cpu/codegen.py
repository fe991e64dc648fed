"""From LLVM IR to an object file. Most of a first call's time is spent here, so several threads can do it at once."""

from __future__ import annotations

import ctypes
import marshal
import os
from typing import TYPE_CHECKING, NamedTuple

from minigrad.compiler.cpu.target import target

if TYPE_CHECKING:
    from llvmlite.binding import ModuleRef, TargetMachine

OPTIMIZATION = 2  # LLVM's level, for choosing instructions and registers


class Module(NamedTuple):
    """LLVM IR, the symbol of its entry, and the functions whose addresses go into its array `links`."""

    text: str
    symbol: str
    links: list[str]


_idle_machines: list[TargetMachine] = []  # each serves one thread at a time


def _new_machine() -> TargetMachine:
    import llvmlite.binding as llvm

    cpu = target()
    # Windows lacks the newer linker. The older one reads ELF best, and may put code and data far apart.
    triple, reloc, model = (f"{cpu.triple}-elf", "static", "large") if os.name == "nt" else (cpu.triple, "pic", "small")
    return llvm.Target.from_triple(triple).create_target_machine(cpu.name, cpu.features, OPTIMIZATION, reloc, model)


def compile_module(module: Module) -> bytes:
    """The machine code with the module's symbol and links, as the cache keeps them."""
    import llvmlite.binding as llvm

    try:
        machine = _idle_machines.pop()
    except IndexError:
        machine = _new_machine()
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
        code = _object_code(machine, parsed)
    _idle_machines.append(machine)
    return marshal.dumps((code, module.symbol, module.links))


def _object_code(machine: TargetMachine, module: ModuleRef) -> bytes:
    """`machine.emit_object(module)` without llvmlite's one lock, for which pyproject.toml bounds its version.

    LLVM needs none between threads that each have their own context and machine.
    """
    from llvmlite.binding import ffi

    with ffi.OutputString() as error:
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code
