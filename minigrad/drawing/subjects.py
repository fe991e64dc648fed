"""The scene of each thing that can be drawn: a Tensor, a function with its arguments, a compiled function."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from minigrad.core.autodiff import parameter_gradients
from minigrad.core.cells import Cell
from minigrad.core.context import using
from minigrad.core.graph import BACKWARD, BUNDLE, Node, Tag, TraceError, ancestors
from minigrad.core.tensor import Tensor, as_node, as_tensor, is_parameter, redo, wrap
from minigrad.core.trees import flatten, substituted
from minigrad.drawing.bodies import open_bodies
from minigrad.drawing.names import name_leaves
from minigrad.drawing.scene import Scene
from minigrad.drawing.sweeps import explain_sweeps
from minigrad.transforms.graphs import Graph
from minigrad.transforms.jit import Jitted, kernels_of
from minigrad.transforms.marks import Box
from minigrad.transforms.state import State, sandbox
from minigrad.transforms.streams import take
from minigrad.transforms.tracing import Trace, trace

_READABLE_KERNEL_OPS = 60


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


def function_scene(f: Callable[..., Any], args: tuple[Any, ...], grads: bool) -> Scene:
    """What f did or, if it has loops or branches and can be traced, what it could do."""
    scene = _as_run(f, args, grads)
    if any(box.kind == "control" for box in scene.boxes):
        with contextlib.suppress(TraceError):
            return _as_traced(f, args, grads)
    return scene


class _Probe(sandbox):
    """Drops every write, undoes a step of training, and makes each value of a State a node of the scene."""

    def __init__(self, scene: Scene) -> None:
        super().__init__()
        self.scene = scene
        self.first: dict[Cell, Node] = {}  # what each State held when the function read it

    def read(self, cell: Cell) -> Node | None:
        node = super().read(cell)
        if node is None or not isinstance(cell, State) or cell in self.writes or cell.born > self.began:
            return node
        return self.first.setdefault(cell, Node(node.value, node.shape, node.dtype, node.weak, (self.scene.tag,)))

    def write(self, cell: Cell, node: Node | None) -> None:
        if isinstance(cell, State) and node is not None and node.value is not None:  # a copy, without its history
            sources = (x for x in reversed(self.scene.places) if x.value is node.value)
            source = next(sources, None) or Node(node.value, node.shape, node.dtype)
            node = Node(node.value, node.shape, node.dtype, node.weak, (self.scene.tag,))
            self.scene.aliases[node] = source
        super().write(cell, node)

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        self.scene.trains = bool(self.losses)
        for parameter, node, gradient in self.scene.before.values():
            parameter.node, parameter._grad = node, gradient


def _as_run(f: Callable[..., Any], args: tuple[Any, ...], grads: bool) -> Scene:
    """Run f with everything recorded that depends on its arguments, comparisons and derivatives included."""
    scene = Scene()
    leaves, structure = flatten(args, buffers=True)
    arrays = [i for i, x in enumerate(leaves) if _is_array(x)]
    starts = [_start(leaves[i], grads and not structure.in_container[i], scene.tag) for i in arrays]
    with _Probe(scene) as probe, scene.watching():
        results, returned = flatten(f(*structure.build(substituted(leaves, arrays, map(wrap, starts)))))
    outputs = [as_tensor(y) for y in results]
    known = dict(zip(arrays, starts))
    name_leaves(scene, f, leaves, structure, known, probe.first, {c: x for c, x in probe.writes.items() if x})
    scene.add_outputs([y.node for y in outputs], returned.paths)
    explain_sweeps(scene)
    if grads:
        scene.gradients = _gradients(outputs)
    return scene


def _as_traced(f: Callable[..., Any], args: tuple[Any, ...], grads: bool) -> Scene:
    """Trace f, so that a loop has one body and a `cond` both branches. Then run the graph, for values and gradients."""
    scene = Scene()
    leaves, structure = flatten(args, buffers=True)
    arrays = [i for i, x in enumerate(leaves) if _is_array(x) and not is_parameter(x)]
    starts = [_start(leaves[i], grads and not structure.in_container[i]) for i in arrays]

    def watched(*placeholders: Tensor) -> Any:
        with scene.watching():
            return f(*structure.build(substituted(leaves, arrays, placeholders)))

    traced = trace(watched, [x.spec for x in starts], effects=True)
    scene.trains = traced.trains
    scene.places = {node: tuple(box for box in at if box.kind != "control") for node, at in scene.places.items()}
    with sandbox(), using(recording=True):
        inputs = [*map(wrap, starts), *traced.captured, *([take().key()] if traced.draws else [])]
        done = dict(zip(traced.graph.inputs, inputs))
        for node in ancestors(traced.graph.outputs + scene.context, lambda node: node.value is None):
            if node not in done:
                done[node] = wrap(node) if node.value is not None else redo(node, [done[x] for x in node.inputs])
    twins = {node: as_node(x, copy=False) for node, x in done.items() if node.dtype is not BUNDLE}
    scene.values = {node: twin.value for node, twin in twins.items()}

    known = {i: x.node for i, x in enumerate(leaves) if is_parameter(x)} | dict(zip(arrays, traced.graph.inputs))
    name_leaves(scene, f, leaves, structure, known, *_cells(traced, traced.graph))
    scene.add_outputs(traced.results, traced.structure.paths)
    open_bodies(scene, traced.draws)
    explain_sweeps(scene)
    if grads:
        found = _gradients([wrap(twins[y]) for y in traced.results])
        scene.gradients = {node: found[twin] for node, twin in twins.items() if twin in found}
    return scene


def compiled_scene(f: Jitted, args: tuple[Any, ...], by_module: bool) -> Scene:
    """The kernels of f. But a network has its modules shown if asked, or if the kernels are too much to read."""
    scene = _as_compiled(f, args)
    if not scene.has_modules or not (by_module or len(scene.walk()) > _READABLE_KERNEL_OPS):
        return scene
    static = f._bind(args, {}).static
    plain = functools.wraps(f, updated=())(lambda *args: f(*substituted(args, static, static.values())))
    scene = function_scene(plain, tuple(substituted(args, static, [None] * len(static))), grads=False)
    scene.note = "Drawn by module; .profile(...) lists the kernels."
    return scene


def _as_compiled(f: Jitted, args: tuple[Any, ...]) -> Scene:
    """The graph after simplification, in which the boxes are kernels."""
    scene = Scene(in_parts=True)
    with scene.watching():
        traced = f._prepare(args, {})[0]
    graph, kernels = kernels_of(traced.graph)
    call = f._bind(args, {})
    leaves, structure = flatten(tuple(None if i in call.static else x for i, x in enumerate(args)), buffers=True)
    scene.context, scene.places = [], {}
    first = len(call.nodes)
    scene.aliases = {new: old for new, old in zip(graph.inputs[first:], traced.graph.inputs[first:]) if new is not old}
    name_leaves(scene, f, leaves, structure, dict(zip(call.nodes, graph.inputs)), *_cells(traced, graph))
    scene.held.clear()
    scene.add_outputs(graph.outputs[: len(traced.results)], traced.structure.paths)
    for number, nodes in enumerate(kernels, 1):
        place = (Box("kernel", f"kernel {number}"),)
        scene.places |= {node: place for node in nodes if node not in scene.places}
    # What is left are views, which are only strides in the first kernel that reads them.
    readers = [node for nodes in kernels for node in nodes]
    for node in readers:
        for x in node.inputs:
            if x.inputs and x not in scene.places:
                scene.places[x] = scene.places[node]
                readers.append(x)
    open_bodies(scene, traced.draws)
    return scene


def _is_array(x: Any) -> bool:
    """Not a flag, a string, a function or a State."""
    return type(x) in (int, float) or (hasattr(x, "__array__") and not isinstance(x, State))


def _start(x: Any, differentiated: bool, *tags: Tag) -> Node:
    """A new leaf with the value of an argument."""
    given = as_node(x)
    tracked = is_parameter(x) or (differentiated and given.dtype.kind == "f")
    return Node(given.value, given.shape, given.dtype, given.weak, (*tags, BACKWARD) if tracked else tags)


def _gradients(outputs: list[Tensor]) -> dict[Node, Any]:
    if len(outputs) != 1 or outputs[0].size != 1:
        raise ValueError(f"grads=True needs one scalar result, not shapes {[y.shape for y in outputs]}; sum it first")
    return {node: g for node, g in parameter_gradients(outputs[0], keep=True).items() if not isinstance(g, dict)}


def _cells(traced: Trace, graph: Graph) -> tuple[dict[Cell, Node], dict[Cell, Node]]:
    """The node that stands for each cell that a traced function reads, and the one that it writes to each."""
    inputs = traced.graph.inputs[: len(traced.graph.inputs) - traced.draws]
    reads = dict(zip(reversed(traced.cells), reversed(inputs)))
    return reads, dict(zip(traced.written, graph.outputs[len(traced.results) :]))
