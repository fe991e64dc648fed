"""For libraries built on the engine, such as `optim` and `models`. Programs that only use them need none of this."""

from minigrad.arrays import borrow
from minigrad.compiler.cpu.native import invoke, native, prefetch
from minigrad.compiler.embedding import Loop, export, why_not_compilable
from minigrad.core.tensor import assign
from minigrad.drawing.calls import call_as
from minigrad.ops.convolution import as_margins, as_steps, as_window
from minigrad.ops.pointwise import as_number, require
from minigrad.trees import Container, flatten

__all__ = [
    "Container",
    "Loop",
    "as_margins",
    "as_number",
    "as_steps",
    "as_window",
    "assign",
    "borrow",
    "call_as",
    "export",
    "flatten",
    "invoke",
    "native",
    "prefetch",
    "require",
    "why_not_compilable",
]
