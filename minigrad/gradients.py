"""What the graph of a traced gradient tells about its zeros, before any value is known. Optimizers ask."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from operator import attrgetter

import numpy as np

from minigrad.core.arrays import filled
from minigrad.core.graph import IDENTITY, NO_BACKWARD, STOP_GRADIENT, Node, ancestors
from minigrad.core.tensor import Tensor, as_tensor, wrap
from minigrad.ops.base import OPS, PICK
from minigrad.ops.indexing import SCATTER
from minigrad.ops.shapes import BROADCAST, concatenate
from minigrad.transforms.control.cond import COND
from minigrad.transforms.graphs import Graph

Terms = list[tuple[Tensor, Tensor]]  # row numbers, and what is added to those rows of an array of zeros


def nonzero_rows(g: Tensor) -> tuple[Tensor | None, Tensor]:
    """`(rows, g[rows])`, where g is zero in all other rows; or `(None, g)` if its graph does not show that.

    The gradient of `table[ids]` has this form, and its rows are then found without ever making g. They may repeat.
    """
    terms = _scattered(g.node)
    if not terms or sum(rows.size for rows, _ in terms) >= len(g):
        return None, g
    rows = concatenate([rows.reshape(-1) for rows, _ in terms]) % len(g)
    values = concatenate([values.reshape(rows.size, *g.shape[1:]) for rows, values in terms])
    slots = np.searchsorted(np.sort(rows), rows)  # equal rows get one slot, in which they add up
    return rows, as_tensor(filled(values.shape, 0, g.dtype)).at[slots].add(values)[slots]


def _scattered(node: Node) -> Terms | None:
    """A node as terms that are added into zeros, if it is made so."""
    terms: Terms = []
    while node.value is None and node.op is SCATTER and node.params["add"]:
        node, rows, values = node.inputs
        terms.insert(0, (wrap(rows), wrap(values)))
    if node.value is not None:
        is_zero = not any(node.value.strides) and not node.value.flat[:1].any()
        return terms if is_zero else None
    if node.op in (IDENTITY, NO_BACKWARD, STOP_GRADIENT, BROADCAST):
        rest = _scattered(node.inputs[0])
        return None if rest is None or (rest and node.op is BROADCAST) else rest + terms
    if node.op is OPS["add"] and node.inputs[0].shape == node.inputs[1].shape:
        left, right = map(_scattered, node.inputs)
        return None if left is None or right is None else left + right + terms
    return None


def unused_flags(gradients: Sequence[Tensor]) -> list[Tensor | None]:
    """For each gradient, whether it is only the zeros that a `cond` gives for what the taken branch did not use.

    Eager code would have no gradient there. None stands for a gradient that passes no such branch.
    """
    # A gradient is unused if it is zero, and one of the branches behind it has made such zeros. Where a branch lies
    # within another or within a loop, its predicate is out of reach, and the zeros alone decide.
    causes: dict[Node, frozenset[Node | None]] = {}
    for node in ancestors([g.node for g in gradients], lambda node: node.value is None):
        inherited = [causes[x] for x in node.inputs if x in causes]
        if own := _causes_of_zeros(node):
            inherited.append(frozenset(own))
        if inherited:
            causes[node] = frozenset().union(*inherited)

    def flag(g: Tensor) -> Tensor:
        is_zero, predicates = (g == 0).all(), causes[g.node]
        known = sorted((node for node in predicates if node is not None), key=attrgetter("order"))
        return is_zero if None in predicates else is_zero & reduce(operator.or_, map(wrap, known))

    return [flag(g) if g.node in causes else None for g in gradients]


def _causes_of_zeros(node: Node) -> list[Node | None]:
    """The predicates under which a node is the constant result of a branch. None is one that cannot be reached."""
    if node.op is not PICK or node.value is not None:
        return []
    source = node.inputs[0]
    if any(map(_has_branches, _graphs(source))):
        return [None]
    if source.op is not COND:
        return []
    is_constant = lambda graph: graph.outputs[node.params["index"]] not in graph.dependents([True] * len(graph.inputs))
    branches = source.params["if_true"], source.params["if_false"]
    return [predicate for predicate, graph in zip(source.inputs, branches) if is_constant(graph)]


def _graphs(node: Node) -> list[Graph]:
    return [value for value in node.params.values() if isinstance(value, Graph)]


def _has_branches(graph: Graph) -> bool:
    return any(node.op is COND or any(map(_has_branches, _graphs(node))) for node in graph.nodes)
