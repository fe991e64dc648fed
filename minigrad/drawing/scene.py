"""What a picture shows: which nodes, in which roles and groups, without the engine's plumbing."""

from __future__ import annotations

import inspect
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from minigrad.core.autodiff import parameter_gradients
from minigrad.core.graph import BACKWARD, IDENTITY, MODE, NO_BACKWARD, Node, Tag, using
from minigrad.core.tensor import Tensor, as_node, as_tensor, is_parameter, wrap
from minigrad.ops.pointwise import REQUIRE
from minigrad.transforms.jit import Jitted
from minigrad.trees import Structure, flatten

MAX_NODES = 150


@dataclass
class Scene:
    """A graph, given by its last nodes, and what there is to say about each. As an observer, it notes the sweeps."""

    roots: list[Node] = field(default_factory=list)
    roles: dict[Node, str] = field(default_factory=dict)  # "input", "parameter" or "output"
    names: dict[Node, str] = field(default_factory=dict)
    groups: dict[Node, tuple[str, int]] = field(default_factory=dict)  # a sweep or a kernel, and its number
    gradients: dict[Node, Any] = field(default_factory=dict)
    context: list[Node] = field(default_factory=list)  # what the result may not need, but a reader does
    note: str = ""

    def made(self, node: Node) -> None:
        mode = MODE.get()
        if mode.sweep is not None:
            self.groups[node] = (mode.sweep, 0)
        elif mode.redoing in self.groups:  # a batched sweep, as for a Jacobian
            self.groups[node] = self.groups[mode.redoing]

    def derived(self, node: Node, derivative: Any) -> None:
        if node.value is not None:  # a traced node only stands in for those that its replay will make
            self.context.append(node)

    def add_outputs(self, nodes: Sequence[Node], paths: Sequence[str]) -> None:
        for node, path in zip(nodes, paths):
            self.roots.append(shown := self.visible(node))
            if shown.inputs or shown not in self.roles:
                self.roles[shown] = "output"
            if path and not shown.name:
                self.names.setdefault(shown, f"output {path}")

    def visible(self, node: Node) -> Node:
        """The node itself or, for one that only passes a value on, the source of that value."""
        while node.inputs and node.op in (IDENTITY, NO_BACKWARD, REQUIRE) and node.inputs[-1].shape == node.shape:
            if name := node.name or self.names.get(node):
                self.names.setdefault(node.inputs[-1], name)
            node = node.inputs[-1]
        return node

    def recipe(self, node: Node) -> tuple[str | None, Sequence[Node]]:
        """The name of the composite that made a node, if it is shown as one op, and the inputs to show."""
        if hasattr(node, "whole") and not self.groups:  # sweeps and kernels work on its parts
            return node.whole[0], node.whole[1:]
        return None, node.inputs

    def walk(self) -> tuple[dict[Node, list[Node]], int]:
        """The nodes nearest to the roots, each with its inputs, and the number of nodes that are left out."""
        inputs: dict[Node, list[Node]] = {}
        for starts in (self.roots, self.context):
            queue = deque(map(self.visible, starts))
            while queue:
                if (node := queue.popleft()) not in inputs:
                    inputs[node] = [self.visible(x) for x in self.recipe(node)[1]]
                    queue += inputs[node]
        return dict(itertools.islice(inputs.items(), MAX_NODES)), max(len(inputs) - MAX_NODES, 0)

    def role(self, node: Node) -> str:
        if node in self.roles:
            return self.roles[node]
        if node.inputs:
            return "op"
        return "parameter" if node.owner is not None else "input" if node.name else "constant"


def tensor_scene(y: Tensor, grads: bool) -> Scene:
    scene = Scene()
    if not y.node.inputs:
        scene.roles[y.node] = scene.role(y.node)
    scene.add_outputs([y.node], [""])
    if grads:
        scene.gradients = _gradients([y])
    if not y.node.inputs and not y.node.tags:
        scene.note = "Only what depends on a Tensor with requires_grad=True is recorded; draw(f, *args) shows every op."
    return scene


def _gradients(outputs: list[Tensor]) -> dict[Node, Any]:
    if len(outputs) != 1 or outputs[0].size != 1:
        raise ValueError(f"grads=True needs one scalar result, not shapes {[y.shape for y in outputs]}; sum it first")
    return {node: g for node, g in parameter_gradients(outputs[0], keep=True).items() if not isinstance(g, dict)}


def function_scene(f: Callable[..., Any], args: tuple[Any, ...], grads: bool) -> Scene:
    """Run f with everything recorded that depends on its arguments, comparisons and derivatives included."""
    scene = Scene()
    leaves, structure = flatten(args, buffers=True)
    names = _leaf_names(f, structure)
    with Tag(differentiates=False) as tag, using(observer=scene, recording=True):
        for i, x in enumerate(leaves):
            if type(x) not in (int, float) and not hasattr(x, "__array__"):
                continue  # a flag, a string or a function
            given = as_node(x)
            tracked = is_parameter(x) or (grads and given.dtype.kind == "f" and not structure.in_container[i])
            node = Node(given.value, given.shape, given.dtype, given.weak, (tag, BACKWARD) if tracked else (tag,))
            scene.roles[node] = "parameter" if is_parameter(x) else "input"
            scene.names[node] = names[i] if structure.in_container[i] else given.name or names[i]
            scene.context.append(node)
            leaves[i] = wrap(node)
        results, returned = flatten(f(*structure.build(leaves)))
    outputs = [as_tensor(y) for y in results]
    scene.add_outputs([y.node for y in outputs], returned.paths)
    if grads:
        scene.gradients = _gradients(outputs)
    return scene


def compiled_scene(f: Jitted, args: tuple[Any, ...]) -> Scene:
    graph, kernels = f.kernels(*args)
    scene = Scene()
    static = {i % len(args) for i in f._static}
    leaves, structure = flatten(tuple(None if i in static else x for i, x in enumerate(args)), buffers=True)
    for node, x, name, inside in zip(graph.inputs, leaves, _leaf_names(f, structure), structure.in_container):
        scene.roles[node] = "parameter" if is_parameter(x) else "input"
        scene.names[node] = x.name if isinstance(x, Tensor) and x.name and not inside else name
    scene.roles.update(dict.fromkeys(graph.inputs[len(leaves) :], "parameter"))  # the ones that f closed over
    scene.context += graph.inputs
    scene.add_outputs(graph.outputs, f._prepare(args, {})[0].structure.paths)
    for number, nodes in enumerate(kernels, 1):
        for node in nodes:
            scene.groups.setdefault(node, ("kernel", number))
    # What is left are views, which are only strides in the first kernel that reads them.
    readers = [node for nodes in kernels for node in nodes]
    for node in readers:
        for x in node.inputs:
            if x.inputs and x not in scene.groups:
                scene.groups[x] = scene.groups[node]
                readers.append(x)
    return scene


def _leaf_names(f: Callable[..., Any], arguments: Structure) -> list[str]:
    """A name for each leaf of the arguments, starting with the name that f gives to the argument."""
    try:
        parameters = inspect.signature(getattr(f, "forward", f)).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    except (TypeError, ValueError):  # not every callable has a signature
        names = []
    head = lambda i: names[i] if i < len(names) else f"arg{i}"
    return [".".join(map(str, (head(first), *rest))) for first, *rest in arguments.places]
