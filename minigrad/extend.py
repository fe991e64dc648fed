"""For libraries built on the engine. Programs that only use it need none of this.

`__all__` lists what an outside author needs, and can rely on. The other names are for `optim` and `models`, which
take nothing from the engine but through here, and may change with them.
"""

# ruff: noqa: F401

from minigrad.compiler.cpu.native import invoke, native, prefetch
from minigrad.compiler.embedding import Loop, export
from minigrad.core.arrays import borrow, to_array
from minigrad.core.cells import Stateful, check_training, depends_on
from minigrad.core.context import is_tracing, using
from minigrad.core.graph import Node, Spec, ancestors
from minigrad.core.tensor import TensorLike, assign, copy_of, is_differentiated, is_parameter
from minigrad.core.trees import Container, children_of, containers, flatten, is_copy, walk
from minigrad.debug.tally import tally
from minigrad.export import write_model
from minigrad.gradients import nonzero_rows, unused_flags
from minigrad.named_arrays import as_scalar, named_arrays, number_places, replaced
from minigrad.ops.convolution import as_margins, as_steps, as_window
from minigrad.ops.pointwise import as_number, chain, require
from minigrad.pickles import publish
from minigrad.transforms.cache import remembered
from minigrad.transforms.compiled import Compiled
from minigrad.transforms.graphs import Graph
from minigrad.transforms.marks import call_as
from minigrad.transforms.prepared import auto_jit, is_compiling, is_observed, notes, prepare, repays
from minigrad.transforms.rows import FEW_ROWS, RowUse, analyze_rows, treats_rows_apart
from minigrad.transforms.scopes import evaluating, is_training, set_training
from minigrad.transforms.state import sandbox
from minigrad.transforms.tracing import trace

__all__ = [
    "Container",
    "Loop",
    "Stateful",
    "as_number",
    "assign",
    "auto_jit",
    "borrow",
    "depends_on",
    "evaluating",
    "export",
    "flatten",
    "invoke",
    "is_parameter",
    "is_tracing",
    "is_training",
    "native",
    "prefetch",
    "prepare",
    "require",
    "sandbox",
    "set_training",
]
