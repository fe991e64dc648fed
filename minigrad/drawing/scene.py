"""What a picture shows: which nodes, in which roles and boxes, without the engine's plumbing."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minigrad.core.context import current, using
from minigrad.core.graph import IDENTITY, NO_BACKWARD, Node, Tag, ancestors
from minigrad.core.tensor import Tensor, as_node
from minigrad.core.trees import Path
from minigrad.debug.anomaly import users_line
from minigrad.ops.indexing import SLICE
from minigrad.ops.pointwise import REQUIRE
from minigrad.transforms.marks import Box, Place

SWEEPS = {"reverse": Box("reverse", "backward pass"), "forward": Box("forward", "tangents (forward mode)")}
Link = tuple[Node, str]  # where an edge comes from, and its label
NEXT_TURN = "next turn"  # the label of a loop's edge back to its start
_SYMMETRIC = {"add", "multiply", "chain", "maximum", "minimum", "equal", "not_equal", "logaddexp", "hypot"}


@dataclass
class Scene:
    """A graph, given by its last nodes, and what there is to say about each. As an observer, it notes their places."""

    roots: list[Node] = field(default_factory=list)
    context: list[Node] = field(default_factory=list)  # what the result may not need, but a reader does
    roles: dict[Node, str] = field(default_factory=dict)  # "input", "parameter", "state", "constant" or "output"
    names: dict[Node, str] = field(default_factory=dict)
    places: dict[Node, Place] = field(default_factory=dict)
    boxes: dict[Box, Place] = field(default_factory=dict)  # each call in which something was made, and its place
    whole: Box | None = None  # a module round all the others, which needs no box
    held: dict[Box, set[Node]] = field(default_factory=dict)  # the parameters, states and constants of a module
    values: dict[Node, Any] = field(default_factory=dict)  # of traced nodes
    gradients: dict[Node, Any] = field(default_factory=dict)
    tangents: dict[Node, np.ndarray] = field(default_factory=dict)
    lines: dict[Node, str] = field(default_factory=dict)  # the user's, that made each node
    arguments: dict[Path, Node] = field(default_factory=dict)  # by their places among the function's arguments
    watched: dict[Tag, list[Node]] = field(default_factory=dict)  # where each derivative that ran starts
    serves: dict[Node, Node] = field(default_factory=dict)  # for what a derivative rule ran, the op whose rule it is
    rule_results: set[Node] = field(default_factory=set)
    forward_ended: int = 0  # on the nodes' clock
    sweep_began: Node | None = None  # the first node that a rule made
    rewired: dict[Node, tuple[str, list[Link]]] = field(default_factory=dict)  # shown with another title and inputs
    aliases: dict[Node, Node] = field(default_factory=dict)  # shown as another node
    in_parts: bool = False  # whether composites are taken apart, as sweeps and kernels do
    trains: bool = False  # then an optimizer's work is left out, since it would bury the model
    before: dict[int, tuple[Tensor, Node, Any]] = field(default_factory=dict)  # each parameter, its node and gradient
    note: str = ""
    tag: Tag = field(default_factory=lambda: Tag(differentiates=False))  # makes eager ops remember their inputs
    _stage: Any = None
    _inner: set[Node] = field(default_factory=set)  # of a trace within the function, which a replay or a box will show
    _unclaimed: set[Node] = field(default_factory=set)  # made by a sweep, for we do not know yet which op
    _serving: Place = ()  # the place of the op whose rule ran last

    @property
    def has_modules(self) -> bool:
        return any(box.kind == "module" for box in self.boxes)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._stage = current().stage
        with self.tag, using(observer=self, recording=True), using(place=()):
            yield

    def made(self, node: Node) -> None:
        mode, place = current(), current().place or ()
        if place and place[-1] not in self.boxes:
            self.boxes |= {box: place[:i] for i, box in enumerate(place)}
        for x in node.inputs if mode.stage is None else ():
            if (parameter := x.owner and x.owner()) is not None:
                _, first, _ = self.before.setdefault(id(parameter), (parameter, parameter.node, parameter.grad))
                if x.order > first.order:  # after a step of training, it is still drawn once
                    self.aliases[x] = first
        if node.value is None and mode.stage is not self._stage:
            self._inner.add(node)
        self.lines[node] = (mode.redoing and self.lines.get(mode.redoing)) or users_line()
        if node.op is IDENTITY and node.inputs:
            for tag in set(node.tags) - set(node.inputs[0].tags):
                self.watched.setdefault(tag, []).append(node)
        if mode.sweep is None and self.sweep_began is None:
            self.forward_ended = node.order
        if mode.sweep is not None:
            self.in_parts, self.sweep_began = True, self.sweep_began or node
            self._unclaimed.add(node)
            place = joined((*place, SWEEPS[mode.sweep]), _calls(self._serving))
        elif mode.redoing is not None:  # as when `vmap` batches a graph
            place = joined(place, self.places.get(mode.redoing, ()))
        elif place and place[-1].kind == "random" and mode.stage is None:  # it has no tracked input, but is no constant
            node.tags = (*node.tags, self.tag)
        self.places[node] = place

    def derived(self, node: Node, derivative: Any) -> None:
        if node not in self._inner:
            self.context.append(node)
        # What a rule has computed belongs to the same modules as its op.
        self._serving = self.places.get(node, ())
        place = joined((*(current().place or ()), SWEEPS[current().sweep or "reverse"]), _calls(self._serving))
        parts = derivative.values() if isinstance(derivative, dict) else [derivative]
        results = [as_node(x, copy=False) for x in parts]
        for x in self._unclaimed.intersection(ancestors(results, self._unclaimed.__contains__)):
            self._unclaimed.remove(x)
            self.places[x], self.serves[x] = place, node
            self.lines[x] = self.lines.get(node, "")
        self.rule_results.update(results)

    def add_outputs(self, nodes: Sequence[Node], paths: Sequence[str]) -> None:
        for node, path in zip(nodes, paths):
            self.roots.append(shown := self.visible(node))
            if shown.inputs or shown not in self.roles:
                self.roles[shown] = "output"
            if path and not shown.name:
                self.names.setdefault(shown, f"output {path}")

    def add_assignment(self, name: str, value: Node, role: str) -> None:
        """Show that the function gives a state or a parameter a new value."""
        node, value = Node(None, value.shape, value.dtype), self.visible(value)
        self.rewired[node], self.roles[node], self.names[node] = ("assigned", [(value, "")]), role, name
        self.places[node], self.values[node] = self.places.get(value, ()), self.value(value)
        self.context.append(node)

    def visible(self, node: Node) -> Node:
        """The node itself or, for one that only passes a value on, the source of that value."""
        while True:
            if node in self.aliases:
                source = self.aliases[node]
            elif _passes_on(node):
                source = node.inputs[-1]
            else:
                return node
            if self.name(node) and not self.name(source):
                self.names[source] = self.name(node)
            node = source

    def recipe(self, node: Node) -> tuple[str | None, list[Link]]:
        """A title, if the node is not shown as its op, and the inputs to show."""
        if node in self.rewired:
            return self.rewired[node]
        if parts := self.composite_operands(node):
            return node.whole[0], [(x, "") for x in parts]
        inputs = node.inputs
        is_ordered = len(inputs) > 1 and node.op.name not in _SYMMETRIC
        return None, [(x, str(position) if is_ordered else "") for position, x in enumerate(inputs, 1)]

    def composite_operands(self, node: Node) -> list[Node]:
        """The arguments of a composite, such as `mean`, if the node is shown as one."""
        if self.in_parts or not hasattr(node, "whole"):
            return []
        name, first, call = node.whole
        if call is None:  # nobody watched the call, so only its first argument is known
            return [] if "conv" in name else [first]
        return list(dict.fromkeys(x for x in (*call[0], *call[1].values()) if isinstance(x, Node)))

    def walk(self) -> dict[Node, list[Link]]:
        """Each node with its inputs, those nearest to the roots first."""
        links: dict[Node, list[Link]] = {}
        for starts in (self.roots, self.context):
            queue = deque(map(self.visible, starts))
            while queue:
                if (node := queue.popleft()) not in links:
                    shown = [(self.visible(x), label) for x, label in self.recipe(node)[1]]
                    links[node] = [(x, label) for x, label in shown if self.roles.get(x) != "hidden"]
                    queue += [x for x, _ in links[node]]
        return links

    def name(self, node: Node) -> str:
        return self.names.get(node) or node.name or ""

    def value(self, node: Node) -> Any:
        return self.values.get(node, node.value)

    def role(self, node: Node) -> str:
        if node in self.roles:
            return self.roles[node]
        if node.inputs or node in self.rewired:
            return "op"
        return "parameter" if node.owner is not None else "input" if node.name else "constant"


def joined(outer: Place, inner: Place) -> Place:
    """The place `inner`, as it lies within `outer`."""
    return (*outer, *(box for box in inner if box not in outer))


def sweep_of(place: Place) -> str | None:
    return next((box.kind for box in place if box.kind in SWEEPS), None)


def _passes_on(node: Node) -> bool:
    if not node.inputs or node.inputs[-1].shape != node.shape:
        return False
    if node.op is SLICE:
        return all(part.step == 1 for part in node.params["window"])
    return node.op in (IDENTITY, NO_BACKWARD, REQUIRE)


def _calls(place: Place) -> Place:
    return tuple(box for box in place if box.kind not in SWEEPS)
