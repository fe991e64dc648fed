"""Names and roles for the leaves of a scene, and for the boxes of its modules."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from minigrad.core.cells import Cell, Gradient
from minigrad.core.graph import Node
from minigrad.core.tensor import Tensor, is_parameter
from minigrad.core.trees import Structure, containers, flatten
from minigrad.drawing.scene import Scene
from minigrad.transforms.state import State


def name_leaves(
    scene: Scene,
    f: Callable[..., Any],
    leaves: Sequence[Any],
    arguments: Structure,
    nodes: dict[int, Node],
    reads: dict[Cell, Node],
    writes: dict[Cell, Node],
) -> None:
    """Give roles and dotted names to the arguments, whose nodes go by number, and to the modules and what they hold."""
    names: dict[Any, str] = {}  # of nodes, and of States
    for i, (x, path) in enumerate(zip(leaves, argument_names(f, arguments))):
        is_held = arguments.in_container[i]
        if isinstance(x, State):
            names[x] = path
        elif i in nodes:
            names[nodes[i]] = x.name if isinstance(x, Tensor) and x.name and not is_held else path
            scene.roles[nodes[i]] = "parameter" if is_parameter(x) else "constant" if is_held else "input"
            scene.context.append(nodes[i])
            scene.arguments[arguments.places[i]] = nodes[i]
    _name_modules(scene, f, names, reads)

    for cell, node in reads.items():
        if isinstance(cell, State):
            scene.roles[node], scene.names[node] = "state", names.get(cell, "state")
    scene.names |= {node: name for node, name in names.items() if isinstance(node, Node)}
    for cell, node in writes.items():
        if scene.trains and cell not in names:
            continue
        if isinstance(cell, State):
            scene.add_assignment(names.get(cell, "state"), node, "state")
        else:
            name = scene.name(cell.tensor.node) or "parameter"  # type: ignore[attr-defined]
            scene.add_assignment(f"{name}.grad" if isinstance(cell, Gradient) else name, node, "output")


def _name_modules(scene: Scene, f: Any, names: dict[Any, str], reads: dict[Cell, Node]) -> None:
    """Name each module's box by its path, and add to `names` what an outermost module holds."""
    paths: dict[int, str] = {}  # by the identity of a module
    modules = {box: outer for box, outer in scene.boxes.items() if box.kind == "module"}
    outermost = [box for box, outer in modules.items() if not any(each.kind == "module" for each in outer)]
    variables = _closed_over(f) if len({id(box.part) for box in outermost}) > 1 else {}  # to tell them apart
    for box in modules:
        leaves, structure = flatten(box.part, buffers=True)
        held: dict[Any, str] = {
            scene.visible(x.node) if isinstance(x, Tensor) else x: path
            for x, path in zip(leaves, structure.paths)
            if isinstance(x, Tensor | State)
        }
        if id(box.part) not in paths:  # it may be a transform's copy of an argument, which its leaves give away
            prefixes = (names[x].removesuffix(path) for x, path in held.items() if x in names)
            prefix = next(prefixes, variables.get(id(box.part), ""))
            paths |= {id(part): f"{prefix}{path}".rstrip(".") for path, part in containers(box.part)}
            names |= {x: prefix + path for x, path in held.items() if x not in names}
        box.name = paths[id(box.part)]
        scene.held[box] = {reads.get(x, x) for x in held}
        for x in held:
            if isinstance(x, Node) and x.owner is None and not x.inputs:
                scene.roles.setdefault(x, "constant")

    if len(outermost) == 1:
        scene.whole = outermost[0]
        scene.places = {node: tuple(b for b in place if b is not scene.whole) for node, place in scene.places.items()}


def _closed_over(f: Any) -> dict[int, str]:
    """The start of a dotted name for each object that a function reads from outside, by its identity."""
    if not inspect.isfunction(f := inspect.unwrap(f)):
        return {}
    outside = inspect.getclosurevars(f)
    return {id(x): f"{name}." for name, x in {**outside.globals, **outside.nonlocals}.items()}


def argument_names(f: Callable[..., Any], arguments: Structure) -> list[str]:
    """A name for each leaf of the arguments, starting with the name that f gives to the argument."""
    try:
        parameters = inspect.signature(getattr(inspect.unwrap(f), "forward", f)).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    except (TypeError, ValueError):  # not every callable has a signature
        names = []
    head = lambda i: names[i] if i < len(names) else f"arg{i}"
    return [".".join(map(str, (head(first), *rest))) for first, *rest in arguments.places]
