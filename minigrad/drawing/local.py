"""Derivatives node by node, as a picture shows them: the slope on an edge, and both sweeps one step at a time.

Each comes from the engine's own rules, run again on the values that the scene holds.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from minigrad.core.autodiff import Recording, record
from minigrad.core.context import EAGER, using
from minigrad.core.graph import BACKWARD, BUNDLE, NO_BACKWARD, Node, ancestors
from minigrad.core.tensor import Tensor, redo, wrap
from minigrad.drawing.scene import Scene
from minigrad.ops.base import PICK
from minigrad.ops.pointwise import Elementwise

MAX_SLOPES = 6  # in a Jacobian that is written out


class Flow(NamedTuple):
    """One step of the backward pass: a node's gradient goes through one of its edges."""

    node: Node
    position: int  # of the operand
    source: Node
    added: np.ndarray
    total: np.ndarray  # of the source's gradient, so far


def operands(scene: Scene, node: Node) -> list[Node]:
    """What a node was computed from. For the result of a loop or a branch, all that went into it."""
    if node.op is PICK and node.inputs:
        return list(node.inputs[0].inputs)
    return [] if node.dtype is BUNDLE else scene.composite_operands(node) or list(node.inputs)


def is_computed(scene: Scene, node: Node) -> bool:
    """Whether the node has operands, and the scene knows their values and its own."""
    sources = operands(scene, node)
    return bool(sources) and all(scene.value(x) is not None for x in (node, *sources))


def _recorded(scene: Scene, node: Node, moving: Sequence[int], shape: tuple[int, ...] | None = None) -> Recording:
    """The node computed again from its operands. With `shape`, these are first broadcast to it."""
    sources = operands(scene, node)
    constant = lambda x, value: wrap(Node(value, value.shape, x.dtype, x.weak and not value.shape))

    def compute(*args: Tensor) -> Tensor:
        if sources == list(node.inputs):
            return redo(node, args)
        done = dict(zip(sources, args))
        for x in ancestors([node], lambda x: x not in done):
            if x not in done:
                done[x] = redo(x, [done[y] for y in x.inputs]) if x.inputs else constant(x, np.asarray(scene.value(x)))
        return done[node]

    values = [np.asarray(scene.value(x)) for x in sources]
    args = [constant(x, value if shape is None else np.broadcast_to(value, shape)) for x, value in zip(sources, values)]
    with using(EAGER), np.errstate(all="ignore"):
        return record(compute, moving, args, {})


def slope(scene: Scene, node: Node, position: int) -> np.ndarray | None:
    """∂node/∂operand: for an elementwise op one number for each element, and for any other its Jacobian, if small."""
    source = operands(scene, node)[position]
    if node.dtype.kind != "f" or source.dtype.kind != "f" or not is_computed(scene, node):
        return None
    if isinstance(node.op, Elementwise) and not scene.composite_operands(node):
        return np.asarray(_recorded(scene, node, [position], node.shape).pull([np.ones(node.shape, node.dtype)])[0])
    size = math.prod(node.shape)
    if size > 1 and size * math.prod(source.shape) > MAX_SLOPES:
        return None
    recording = _recorded(scene, node, [position])
    rows = [recording.pull([unit.reshape(node.shape)])[0] for unit in np.eye(size, dtype=node.dtype)]
    return np.reshape(rows, node.shape + source.shape)


def tangents(scene: Scene, seeds: dict[Node, np.ndarray]) -> dict[Node, np.ndarray]:
    """Forward mode: the tangent of every node that depends on those with a seed."""
    known = dict(seeds)
    for node in sorted(scene.walk(), key=lambda node: node.order):
        if node not in known and node.dtype.kind == "f" and is_computed(scene, node):
            incoming = {i: known[y] for i, x in enumerate(operands(scene, node)) if (y := scene.visible(x)) in known}
            if incoming:
                known[node] = np.asarray(_recorded(scene, node, list(incoming)).push(list(incoming.values()))[0])
    return known


def backward(scene: Scene, nodes: Sequence[Node], seeds: dict[Node, np.ndarray]) -> Iterator[Flow]:
    """Reverse mode, edge by edge, towards the inputs and parameters. `nodes` come oldest first."""
    moving = {node for node in nodes if scene.role(node) in ("input", "parameter") and node.dtype.kind == "f"}
    edges: dict[Node, list[int]] = {}
    for node in nodes:
        if node.dtype.kind == "f" and is_computed(scene, node) and _passes(node):
            sources = enumerate(operands(scene, node))
            edges[node] = [i for i, x in sources if scene.visible(x) in moving and x.op is not NO_BACKWARD]
            moving.update([node] if edges[node] else [])
    totals = dict(seeds)
    for node in reversed(nodes):
        if node in totals and edges.get(node):
            for i, added in zip(edges[node], _recorded(scene, node, edges[node]).pull([totals[node]])):
                source = scene.visible(operands(scene, node)[i])
                with np.errstate(all="ignore"):
                    totals[source] = np.asarray(totals[source] + added if source in totals else added)
                yield Flow(node, i, source, np.asarray(added), totals[source])


def _passes(node: Node) -> bool:
    """Whether `backward` goes through the node: not through `stop_gradient`, or what ran under `no_grad`."""
    is_under_no_grad = BACKWARD not in node.tags and any(BACKWARD in x.tags for x in node.inputs)
    return not is_under_no_grad and not (node.op.stops and node.op.stops(BACKWARD))
