"""Make the picture of a derivative readable: where its sweep starts, and what its results are."""

from __future__ import annotations

import numpy as np

from minigrad.core.graph import Node
from minigrad.drawing.scene import SWEEPS, Scene, sweep_of


def explain_sweeps(scene: Scene) -> None:
    if scene.sweep_began is None:
        return
    nodes = scene.walk()
    if sweep_of(scene.places.get(scene.sweep_began, ())) == "reverse":
        _show_seed(scene, list(nodes))
    _name_results(scene)


def _show_seed(scene: Scene, nodes: list[Node]) -> None:
    """The backward pass starts from ∂f/∂f = 1. What it computes from that alone was not recorded, so link it there."""
    assert scene.sweep_began is not None
    between = range(scene.forward_ended + 1, scene.sweep_began.order)
    given = [x for x in nodes if x.op is None and x.order in between and not x.weak and x.value is not None]
    seeds = [x for x in given if not x.shape and x.value == 1]
    derived = [x for x in nodes if x in scene.rule_results and not x.inputs and x.op is not None]
    if not seeds and not derived:
        return
    seed = seeds[0] if seeds else Node(np.ones(()), (), np.dtype(float))
    scene.roles[seed], scene.names[seed], scene.places[seed] = "op", "∂f/∂f", (SWEEPS["reverse"],)
    for node in derived:
        scene.rewired[node] = node.op.name, [(seed, "")]


def _name_results(scene: Scene) -> None:
    """A gradient's results are those of the sweep, one for each value that it watched, in order."""
    orders = list(scene.watched.values())
    if not orders or any(len(starts) != len(orders[0]) for starts in orders):
        return
    results = [node for node in scene.roots if sweep_of(scene.places.get(node, ())) == "reverse"]
    names = [scene.name(scene.visible(start)) for start in orders[0]]
    if [y.shape for y in results] != [x.shape for x in orders[0]] or not all(names):
        return
    if len(orders) == 1:
        scene.names |= {y: f"∂f/∂{name}" for y, name in zip(results, names)}
    elif len(orders) == 2 and len(names) == 1 and scene.visible(orders[1][0]) is scene.visible(orders[0][0]):
        scene.names[results[0]] = f"∂²f/∂{names[0]}²"
