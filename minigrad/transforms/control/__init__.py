"""Ops that hold a graph: loops, branches and `checkpoint`.

Each has two layers. The public function deals with trees, cells and random keys. Under it a pure one works on flat
lists, and the op's own derivative and batching rules are written with that. The loops share theirs, in `loops.py`.
"""

from minigrad.transforms.control.carries import same_kind
from minigrad.transforms.control.checkpoint import checkpoint
from minigrad.transforms.control.cond import cond
from minigrad.transforms.control.scan import SCAN, common_length, scan
from minigrad.transforms.control.while_loop import while_loop

__all__ = ["SCAN", "checkpoint", "common_length", "cond", "same_kind", "scan", "while_loop"]
