"""A tape as text: its kernels, and then the order of their calls."""

from __future__ import annotations

from collections.abc import Iterator

from minigrad.compiler.cpu.ir import ARENA, CONSTANTS, SCRATCH, Kernel
from minigrad.compiler.kernels.steps import Step
from minigrad.compiler.kernels.views import View
from minigrad.compiler.program import Tape
from minigrad.compiler.schedule.pieces import Pieces
from minigrad.ops.base import OPS

_PLACES = {ARENA: "arena", CONSTANTS: "constants", SCRATCH: "scratch"}


def source(tape: Tape) -> str:
    names = kernel_names(tape)
    kernels = [f"def {name}{text[text.index('(') :]}\n" for text, name in names.items()]
    heading = f"The calls, in order. Their arena takes {tape.arena_bytes} bytes."
    return "\n\n".join([*kernels, "".join(f"# {line}\n" for line in [heading, *_calls(tape.steps, names)])])


def _calls(steps: list[Step], names: dict[str, str], depth: int = 0) -> Iterator[str]:
    for step in steps:
        if isinstance(step.code, Pieces):
            yield f"{'    ' * depth}in {step.code.count} pieces:"
            yield from _calls([member.step for member in step.code.members], names, depth + 1)
            continue
        name = name_of(step, names)
        depth -= name in ("close_loop", "close_while", "end_if")
        yield "    " * depth + _call(step, names)
        depth += name.startswith("open_") or (name == "only_if" and name_of(step.jumps_to, names) == "end_if")


def kernel_names(tape: Tape) -> dict[str, str]:
    """A name for the text of each distinct kernel."""
    names: dict[str, str] = {}
    for step in tape.all_steps():
        if isinstance(step.code, Kernel) and not step.code.plumbing:
            names.setdefault(step.code.text, f"{step.code.name}_{len(names)}")
    return names


def name_of(step: Step | None, names: dict[str, str]) -> str:
    """A call that leaves compiled code says so. A user's op has a name of their choosing, which stays out of code."""
    assert step is not None
    if isinstance(step.code, Kernel):
        return names.get(step.code.text, step.code.name)
    return next((f"numpy_{name}" for name, op in OPS.items() if op is step.nodes[0].op), "numpy")


def stored_shape(view: View) -> str:
    """The dtype, and the axes along which the view moves."""
    return f"{view.dtype}{[n for n, stride in zip(view.shape, view.strides) if stride and n != 1]}".replace(" ", "")


def _call(step: Step, names: dict[str, str]) -> str:
    def describe(view: View) -> str:
        root = view.buffer.root
        place = f"{_PLACES[root.slot]}+{root.offset}" if root.slot in _PLACES else f"slot{root.slot}"
        return f"{stored_shape(view)}@{place}"

    reads, writes = (", ".join(map(describe, views)) for views in (step.reads, step.writes))
    return f"{name_of(step, names)}({reads})" + f" -> {writes}" * bool(writes)
