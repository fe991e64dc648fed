"""All the passes together."""

from __future__ import annotations

from minigrad.compiler.passes import algebra, for_cpu
from minigrad.compiler.passes.scans import ScanRewriter
from minigrad.transforms.graphs import Graph


def simplify(graph: Graph) -> Graph:
    """An equivalent graph, in the ops that the later stages lower."""
    return ScanRewriter([*algebra.RULES, *for_cpu.RULES]).rewrite(graph)
