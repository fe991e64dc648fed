"""For libraries built on the engine, such as `optim` and `models`. Programs that only use them need none of this."""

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
from minigrad.transforms.rows import FEW_ROWS, RowAnalysis, RowUse, analyze_rows, treats_rows_apart
from minigrad.transforms.scopes import evaluating, is_training, set_training
from minigrad.transforms.state import sandbox
from minigrad.transforms.tracing import trace, without_closure

__all__ = [
    "is_compiling",
    "using",
    "remembered",
    "Compiled",
    "write_model",
    "to_array",
    "TensorLike",
    "ancestors",
    "as_scalar",
    "named_arrays",
    "number_places",
    "replaced",
    "chain",
    "is_differentiated",
    "children_of",
    "copy_of",
    "nonzero_rows",
    "unused_flags",
    "auto_jit",
    "is_observed",
    "notes",
    "prepare",
    "repays",
    "Node",
    "Spec",
    "containers",
    "walk",
    "Graph",
    "trace",
    "FEW_ROWS",
    "RowAnalysis",
    "RowUse",
    "analyze_rows",
    "treats_rows_apart",
    "Container",
    "Loop",
    "Stateful",
    "as_margins",
    "as_number",
    "as_steps",
    "as_window",
    "assign",
    "borrow",
    "call_as",
    "check_training",
    "depends_on",
    "evaluating",
    "export",
    "flatten",
    "invoke",
    "is_copy",
    "is_parameter",
    "is_tracing",
    "is_training",
    "native",
    "prefetch",
    "publish",
    "require",
    "sandbox",
    "set_training",
    "tally",
    "without_closure",
]
