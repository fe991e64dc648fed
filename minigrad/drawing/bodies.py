"""Open the traced loops and branches of a scene: each becomes a box round its body, wired to the nodes outside."""

from __future__ import annotations

from typing import Any

from minigrad.core.graph import Node, ancestors
from minigrad.drawing.scene import NEXT_TURN, Link, Scene, joined
from minigrad.ops.base import PICK
from minigrad.ops.pointwise import UINT64
from minigrad.transforms.graphs import Graph
from minigrad.transforms.marks import Box, Place

Results = list[tuple[str, list[Link]]]  # for each result of an op, its title and its inputs


def open_bodies(scene: Scene, draws: bool) -> None:
    """Open every op whose parameters hold graphs. If the function `draws`, leave out the keys of its random stream."""
    nodes = ancestors(scene.roots + [x for node in scene.context for x, _ in [(node, ""), *scene.recipe(node)[1]]])
    opened: dict[Node, tuple[Results, Place]] = {}
    for node in nodes:  # the list grows by each body
        if draws and node.dtype == UINT64 and scene.visible(node) not in scene.roles:
            scene.roles[scene.visible(node)] = "hidden"
        graphs = [graph for graph in node.params.values() if isinstance(graph, Graph)]
        if graphs and node not in opened:
            place = (*scene.places.get(node, ()), Box("control", node.op.name))
            opened[node] = _OPENERS.get(node.op.name, _call)(scene, place, list(node.inputs), node.params), place
            nodes += [x for graph in graphs for x in graph.inputs + graph.nodes if x not in node.inputs]
        elif node.op is PICK and node.inputs[0] in opened:
            results, place = opened[node.inputs[0]]
            scene.rewired[node], scene.places[node] = results[node.params["index"]], place
    scene.context = [node for node in scene.context if node not in opened]


def _enter(scene: Scene, graph: Graph, inputs: list[Node], place: Place, own: int = 0) -> None:
    """Put a body in its place. The first `own` of its inputs are nodes there, and the others stand for `inputs`."""
    constants = [x for node in graph.nodes for x in node.inputs if x in scene.places and x.op and not x.inputs]
    for node in graph.inputs[:own] + graph.nodes + constants:
        scene.places[node] = joined(place, scene.places.get(node, ()))
    scene.aliases |= {inner: outer for inner, outer in zip(graph.inputs[own:], inputs[own:]) if inner is not outer}


def _carry(scene: Scene, body: Graph, inputs: list[Node], titles: list[str]) -> None:
    for title, carry, first, following in zip(titles, body.inputs, inputs, body.outputs):
        scene.rewired[carry] = title, [(first, "at first"), (following, NEXT_TURN)]


def _scan(scene: Scene, place: Place, inputs: list[Node], params: dict[str, Any]) -> Results:
    body, (n, m) = params["body"], params["counts"]
    turns = inputs[n].shape[0]
    place[-1].title += f", {turns:,} turn{'s' * (turns != 1)}"
    _enter(scene, body, inputs, place, n + m)
    _carry(scene, body, inputs, ["carry"] * n)
    for row, rows in zip(body.inputs[n : n + m], inputs[n:]):
        scene.rewired[row] = "one row", [(rows, "")]
    return [("last carry" if i < n else "stack of all turns", [(y, "")]) for i, y in enumerate(body.outputs)]


def _bounded_scan(scene: Scene, place: Place, inputs: list[Node], params: dict[str, Any]) -> Results:
    body, (n, m) = params["body"], params["counts"]
    count, *others = inputs
    _enter(scene, body, others, place, n + m)
    _carry(scene, body, others, ["carry"] * n)
    for row, rows in zip(body.inputs[n : n + m], others[n:]):
        scene.rewired[row] = "one row", [(rows, "")]
    titles = ["last carry"] * n + ["stack of all turns"] * (len(body.outputs) - n)
    return [(title, [(y, ""), (count, "so many")]) for title, y in zip(titles, body.outputs)]


def _while_loop(scene: Scene, place: Place, inputs: list[Node], params: dict[str, Any]) -> Results:
    body = params["body"]
    _enter(scene, body, inputs, place, len(body.outputs))
    _carry(scene, body, inputs, ["go on?"] + ["carry"] * (len(body.outputs) - 1))
    return [("last carry", [(y, ""), (body.inputs[0], "if not")]) for y in body.outputs]


def _cond(scene: Scene, place: Place, inputs: list[Node], params: dict[str, Any]) -> Results:
    pred, _, *args = inputs
    for side in ("true", "false"):
        _enter(scene, params[f"if_{side}"], args, (*place, Box("branch", f"if {side}")))
    pairs = zip(params["if_true"].outputs, params["if_false"].outputs)
    return [("chosen", [(pred, "if"), (yes, "true"), (no, "false")]) for yes, no in pairs]


def _call(scene: Scene, place: Place, inputs: list[Node], params: dict[str, Any]) -> Results:
    _enter(scene, params["body"], inputs, place)
    return [("result", [(y, "")]) for y in params["body"].outputs]


_OPENERS = {"scan": _scan, "bounded_scan": _bounded_scan, "while_loop": _while_loop, "cond": _cond}
