"""Open the traced loops and branches of a scene: each becomes a box round its body, wired to the nodes outside."""

from __future__ import annotations

from minigrad.core.graph import Node, ancestors
from minigrad.drawing.scene import NEXT_TURN, Link, Scene, joined
from minigrad.ops.base import PICK
from minigrad.ops.pointwise import UINT64
from minigrad.transforms.marks import Box, Place
from minigrad.transforms.tracing import Graph


def open_bodies(scene: Scene, draws: bool) -> None:
    """Open every op whose parameters hold graphs. If the function `draws`, leave out the keys of its random stream."""
    nodes = ancestors(scene.roots + [x for node in scene.context for x, _ in [(node, ""), *scene.recipe(node)[1]]])
    results: dict[Node, list[tuple[str, list[Link]]]] = {}
    for node in nodes:  # the list grows by each body
        if draws and node.dtype == UINT64 and scene.visible(node) not in scene.roles:
            scene.roles[scene.visible(node)] = "hidden"
        graphs = [graph for graph in node.params.values() if isinstance(graph, Graph)]
        if graphs and node not in results:
            results[node] = _OPENERS.get(node.op.name, _call)(scene, node, **node.params)
            nodes += [x for graph in graphs for x in graph.inputs + graph.nodes if x not in node.inputs]
        elif node.op is PICK and node.inputs[0] in results:
            scene.rewired[node] = results[node.inputs[0]][node.params["index"]]
    scene.context = [node for node in scene.context if node not in results]


def _enter(scene: Scene, graph: Graph, inputs: list[Node], place: Place, own: int = 0) -> None:
    """Put a body in its place. The first `own` of its inputs are nodes there, and the others stand for `inputs`."""
    for node in graph.inputs[:own] + graph.nodes:
        scene.places[node] = joined(place, scene.places.get(node, ()))
    scene.aliases |= {inner: outer for inner, outer in zip(graph.inputs[own:], inputs[own:]) if inner is not outer}


def _within(scene: Scene, node: Node, title: str) -> Place:
    return (*scene.places.get(node, ()), Box("control", title))


def _carry(scene: Scene, body: Graph, inputs: list[Node], count: int) -> None:
    for carry, first, following in zip(body.inputs[:count], inputs, body.outputs):
        scene.rewired[carry] = "carry", [(first, "at first"), (following, NEXT_TURN)]


def _scan(scene: Scene, node: Node, body: Graph, counts: tuple[int, int], **_: object) -> list[tuple[str, list[Link]]]:
    n, inputs = counts[0], list(node.inputs)
    turns = inputs[n].shape[0]
    _enter(scene, body, inputs, _within(scene, node, f"scan, {turns:,} turn{'s' * (turns != 1)}"), sum(counts))
    _carry(scene, body, inputs, n)
    for row, rows in zip(body.inputs[n : sum(counts)], inputs[n:]):
        scene.rewired[row] = "one row", [(rows, "")]
    return [("last carry" if i < n else "stack of all turns", [(y, "")]) for i, y in enumerate(body.outputs)]


def _call(scene: Scene, node: Node, body: Graph, **_: object) -> list[tuple[str, list[Link]]]:
    _enter(scene, body, list(node.inputs), _within(scene, node, node.op.name))
    return [("result", [(y, "")]) for y in body.outputs]


_OPENERS = {"scan": _scan}
