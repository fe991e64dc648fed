"""Ops that hold a graph: loops, branches and `checkpoint`.

Each has two layers. The public function deals with trees, cells and random keys. Under it a pure one works on flat
lists, and the op's own derivative and batching rules are written with that.
"""

from minigrad.transforms.control.carries import same_kind
from minigrad.transforms.control.scan import SCAN, common_length, scan

__all__ = ["SCAN", "common_length", "same_kind", "scan"]
