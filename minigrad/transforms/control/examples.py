"""`vmap` of a function whose loops end when their values say so, in code that will be compiled.

In lockstep, every example waits for the slowest, takes both sides of each branch, and goes through memory at each op.
So the examples become the iterations of a `scan` without a carry, which the compiler shares between the cores. Each
iteration takes one example, or a few in lockstep if that fills the vector lanes or makes a matrix product of theirs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from minigrad.core.context import current
from minigrad.core.graph import Node
from minigrad.core.tensor import Tensor
from minigrad.ops.products import MATMUL
from minigrad.transforms.control.scan import scan_flat
from minigrad.transforms.control.while_loop import WHILE
from minigrad.transforms.graphs import Graph
from minigrad.transforms.vmap import run_batched

LANES = 16  # examples in lockstep
SHARED_MATRIX = 1024  # numbers; a product with a larger matrix that all examples share wants several of them at once


def run_by_examples(graph: Graph, args: Sequence[Tensor], batched: Sequence[bool], size: int) -> list[Tensor] | None:
    """The results of a graph on a batch, each with the batch axis; or None if plain lockstep is better."""
    if not getattr(current().stage, "limited", False):
        return None
    varying = graph.dependents(batched)
    loops = [node for node in _with_inner(x for x in graph.nodes if x in varying) if node.op is WHILE]
    if not loops:
        return None
    inside = [*_with_inner(loops)]
    shared_sizes = [math.prod(x.shape) for node in graph.nodes for x in node.inputs if x not in varying]
    has_shared_product = any(node.op is MATMUL for node in inside) and max(shared_sizes, default=0) >= SHARED_MATRIX
    lanes = LANES if has_shared_product or not any(math.prod(node.shape) > 1 for node in inside) else 1
    has_taps = any(node.op.name == "tap" for node in _with_inner(graph.nodes))  # which show all examples at once
    if size < 2 * lanes or has_taps:
        return None

    def iteration(rows: list[Tensor]) -> list[Tensor]:
        own = iter(rows)
        inputs = [next(own) if has else x for x, has in zip(args, batched)]
        if lanes == 1:
            return graph.replay(inputs)
        return run_batched(graph, inputs, batched, lanes, [True] * len(graph.outputs))

    mapped = list(itertools.compress(args, batched))
    if lanes == 1:
        return scan_flat(iteration, [], mapped)
    groups = np.minimum(np.arange(size + -size % lanes), size - 1).reshape(-1, lanes)  # the last example fills up
    results = scan_flat(iteration, [], [x[groups] for x in mapped])
    return [y.reshape((groups.size, *y.shape[2:]))[:size] for y in results]


def _with_inner(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, and those of the bodies that they hold."""
    for node in nodes:
        yield node
        for inner in node.params.values():
            if isinstance(inner, Graph):
                yield from _with_inner(inner.nodes)
