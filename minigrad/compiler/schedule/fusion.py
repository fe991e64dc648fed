"""Decide which ops share a loop, and in which order the loops run.

Ops can share a loop if they run over the same shape and each uses the other's result element by element. Every other
use is a barrier, and a node's level is the number of barriers before it. Connected ops of one level form one loop;
a path that leaves a level never returns to it, so loops cannot depend on each other in a circle.
"""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache

from minigrad.core.graph import Node, Shape
from minigrad.ops.base import OPS, PICK
from minigrad.ops.convolution import WINDOWS
from minigrad.ops.indexing import SLICE
from minigrad.ops.pointwise import Elementwise
from minigrad.ops.reductions import MAX, MIN, SUM
from minigrad.ops.shapes import BROADCAST, RESHAPE, TRANSPOSE
from minigrad.transforms.graphs import Graph

VIEWS = (RESHAPE, TRANSPOSE, BROADCAST, SLICE, WINDOWS, PICK)  # these compute nothing: they become strides
REDUCTIONS = (SUM, MAX, MIN)
MAX_FUSED = 64  # ops in one loop; more would not fit the registers, and compile slowly
MAX_COMPILED = 3000  # ops in all of a graph's different loops, at about a millisecond each
# A later loop repeats up to so many of these ops, since each costs less than a store and a load.
MAX_REPEATED = 16
CHEAP = {"add", "subtract", "multiply", "negative", "square", "absolute", "less", "greater", "equal", "where", "astype"}


def is_pointwise(node: Node) -> bool:
    return isinstance(node.op, Elementwise) and node.op.lower is not None


def is_fusable(node: Node) -> bool:
    return is_pointwise(node) or node.op in REDUCTIONS


def loop_shape(node: Node) -> Shape:
    """The shape that a node's loop runs over."""
    return node.inputs[0].shape if node.op in REDUCTIONS else node.shape


@lru_cache(maxsize=1024)
def squeezed(shape: Shape) -> Shape:
    return tuple(n for n in shape if n != 1)


def same_elements(node: Node) -> Node:
    """Look through views that only add or drop axes of length 1."""
    while node.op in (RESHAPE, BROADCAST, SLICE) and _keeps_order(node):
        node = node.inputs[0]
    return node


def _keeps_order(view: Node) -> bool:
    reverses = view.op is SLICE and any(isinstance(r, range) and r.step < 0 for r in view.params["window"])
    return squeezed(view.shape) == squeezed(view.inputs[0].shape) and not reverses


def fuse(graph: Graph) -> list[list[Node]]:
    """The nodes that compute, in groups that each become one call, in an order in which they can run."""
    maker: dict[Node, Node] = {}  # the node behind each view
    edges: dict[Node, list[tuple[Node, bool]]] = {}  # node -> (a node it uses, whether a barrier lies between)
    level: dict[Node, int] = {}
    for node in graph.nodes:
        if node.op in VIEWS:
            maker[node] = maker.get(node.inputs[0], node.inputs[0])
            continue
        edges[node] = [(maker.get(x, x), not _fuses(x, node)) for x in node.inputs if maker.get(x, x) in level]
        level[node] = max((level[x] + barrier for x, barrier in edges[node]), default=0)

    # Put each elementwise op off until its first use, so that it joins that loop and need not be stored.
    latest: dict[Node, int] = {}
    for node in reversed(edges):
        if is_pointwise(node) and node.op is not OPS["tanh_slope"]:  # which shares its work with its tanh
            level[node] = latest.get(node, level[node])
        for x, barrier in edges[node]:
            latest[x] = min(latest.get(x, level[node]), level[node] - barrier)

    leader: dict[object, object] = {}

    def find(item: object) -> object:
        while (above := leader.get(item, item)) != item:
            leader[item] = leader.get(above, above)
            item = leader[item]
        return item

    for node, uses in edges.items():
        partners: list[object] = [x for x, barrier in uses if level[x] == level[node]]
        if is_pointwise(node) and not squeezed(node.shape):
            partners.append(level[node])  # all the scalar arithmetic of a level is one call
        if is_fusable(node) and (shape := squeezed(loop_shape(node))):  # loops that read one array read it once
            partners += [(level[node], same_elements(x)) for x in node.inputs if squeezed(x.shape) == shape]
        for partner in partners:
            leader[find(node)] = find(partner)

    groups = defaultdict(list)
    for node in edges:
        groups[find(node)].append(node)
    ordered = sorted(groups.values(), key=lambda group: level[group[0]])
    return _cut(ordered, MAX_FUSED)


def kept_in_memory(graph: Graph, groups: list[list[Node]]) -> set[Node]:
    """The nodes that other groups read. A cheap one is left out if each of them can as well compute it again."""
    group_of = {node: number for number, group in enumerate(groups) for node in group}
    stored = {same_elements(y) for y in graph.outputs}
    shared = set[Node]()
    for node in graph.nodes:
        for x in node.inputs if same_elements(node) is node else ():
            if group_of.get(same_elements(x)) != group_of.get(node):
                (shared if _fuses(x, node) else stored).add(same_elements(x))
    sources: dict[Node, tuple[set[Node], int]] = {}  # of a cheap node: the whole arrays that it comes from, and its ops
    for node in graph.nodes:
        if node not in stored and is_pointwise(node) and node.op.name in CHEAP and squeezed(node.shape):
            arrays, ops = set[Node](), 1
            for x in map(same_elements, node.inputs):
                if x in sources and squeezed(x.shape) == squeezed(node.shape):
                    arrays, ops = arrays | sources[x][0], ops + sources[x][1]
                elif x in group_of and is_pointwise(x) and x not in stored:
                    ops += MAX_REPEATED
                elif squeezed(x.shape) == squeezed(node.shape):
                    arrays.add(x)
            if len(arrays) <= 1 and ops <= MAX_REPEATED:
                sources[node] = arrays, ops
                continue
        if node in shared:
            stored.add(node)
    return stored


def _cut(groups: list[list[Node]], length: int) -> list[list[Node]]:
    """Cut long groups up. The shorter the pieces, the more of them are alike and share a kernel, so a huge graph gives
    up some fusion to compile in seconds."""
    pieces = [group[i : i + length] for group in groups for i in range(0, len(group), length)]
    different = {tuple(node.op for node in piece) for piece in pieces}
    return pieces if length == 1 or sum(map(len, different)) <= MAX_COMPILED else _cut(groups, length // 2)


def _fuses(x: Node, user: Node) -> bool:
    return is_fusable(user) and is_pointwise(same_elements(x)) and squeezed(x.shape) == squeezed(loop_shape(user))
