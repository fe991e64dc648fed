"""Tracing: run a function once on placeholders, and keep the graph to replay, batch or compile it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.core.cells import Cell, Gradient, Parameter, check_training, open_scopes
from minigrad.core.context import current
from minigrad.core.graph import BACKWARD, Node, Spec, TraceError, ancestors, apply, is_traced
from minigrad.core.tensor import Tensor, as_node, boundary, detached, handle_of, wrap
from minigrad.core.trees import Structure, flatten
from minigrad.ops.base import PICK
from minigrad.ops.pointwise import UINT64
from minigrad.transforms.graphs import Graph
from minigrad.transforms.scopes import Lender, Switch, TraceScope
from minigrad.transforms.state import State
from minigrad.transforms.streams import Stream
from minigrad.transforms.taps import TOKEN

MAX_OPS = 30_000  # in a graph that is to be compiled


@dataclass
class Trace:
    """What tracing a function found: a pure graph, and how it is tied to the world outside.

    The graph's inputs are the placeholders, then `closed`, then `cells`, then the first random key if it `draws`.
    Its outputs are the leaves of the result, then the new values of `written`.
    """

    graph: Graph
    structure: Structure  # of the result
    states: dict[int, State]  # the States among the result's leaves, by number
    began: int  # on the nodes' clock
    closed: list[Tensor]  # what the function closed over that is tracked, traced further out, or read in place
    cells: list[Cell]
    written: list[Cell]
    gradients: dict[Gradient, bool]  # those that it read, and whether it found them to be None
    cleared: list[Cell]  # those that it left as None
    guards: list[tuple[Callable[[], object], object]]  # what it asked through `depends_on`, and the answers
    switches: list[Switch]  # the modules whose mode it sets
    draws: bool
    positions: int  # how many it takes from its random stream
    trains: bool  # whether it changes parameters or their gradients
    swept: list[int]  # the placeholders that a `backward` inside would have to go through

    @property
    def captured(self) -> list[Tensor]:
        """The inputs after the placeholders, as they are now."""
        return self.closed + [wrap(cell.read()) for cell in self.cells]

    @property
    def results(self) -> list[Node]:
        return self.graph.outputs[: len(self.structure.places)]

    def repeats(self) -> bool:
        """Whether it leaves None exactly those gradients that it found so, as the body of a loop must."""
        return not any(
            cell in (self.written if was_none else self.cleared) for cell, was_none in self.gradients.items()
        )

    def check_arguments(self, args: Sequence[Node]) -> None:
        """Refuse to train where that cannot do what eager code does."""
        if not self.trains:
            return
        check_training("backward() or step()")
        if any(BACKWARD in args[i].tags for i in self.swept):
            raise TraceError(
                "backward() in a compiled function or loop cannot go on into an argument or a carry that depends on "
                "a parameter; compute that value inside, or .detach() it"
            )
        for scope in open_scopes():
            scope.losses += [args[i] for i in self.swept]

    def build(self, results: Iterable[Any]) -> Any:
        """The result as a tree. A State from outside is itself there, and one that the function made is made anew."""
        leaves = list(results)
        for i, state in self.states.items():
            leaves[i] = state.holding(leaves[i]) if state.born > self.began else state
        return self.structure.build(leaves)


def commit(cells: Iterable[Cell], values: Iterable[Any], cleared: Iterable[Cell] = ()) -> None:
    """Carry out the writes of a graph that has run."""
    is_final = current().scope is None
    for cell, value in zip(cells, values):
        if is_final and type(value) is np.ndarray:
            cell.keep(value)
        else:
            cell.write(detached(as_node(value, copy=False)))
    for cell in cleared:
        cell.write(None)


def trace(
    f: Callable[..., Any],
    specs: Sequence[Spec],
    limited: bool = False,
    buffers: bool = False,
    effects: bool = False,
    references: Lender | None = None,
) -> Trace:
    """Trace `f(*placeholders)`, which returns a tree. Nothing outside changes.

    If `limited`, give up as soon as it is too long to compile. Only with `effects` may f write cells and draw. With
    `buffers`, all arrays of a module in the result are leaves. `references` is given by `jit`, and makes inputs of
    the arrays that f closes over.
    """
    with TraceScope(references) as scope, Stream(lambda: wrap(Node(None, (), UINT64))) as stream:
        inputs = [Node(None, spec.shape, spec.dtype, spec.weak) for spec in specs]
        for node, spec in zip(inputs, specs):
            node.owner = (lambda: None) if spec.parameter else None
        with boundary(stage=_OpCounter(limited), recording=True):
            leaves, structure = flatten(f(*map(wrap, inputs)), buffers, states=True)
            if not effects:  # such a trace is for a derivative or a check, and its line has run already
                scope.writes.pop(TOKEN, None)
                scope.inputs.pop(TOKEN, None)
            writes = {cell: node for cell, node in scope.writes.items() if node is not None}
            outputs = [x.read() if isinstance(x, State) else as_node(x) for x in leaves] + list(writes.values())
            reached = scope.ancestors(outputs)
            lent = () if scope.references is None else scope.references
            captured = [x for x in reached if not scope.is_inside(x) and (is_traced(x) or x in lent)]
    if not effects and (scope.writes or stream.key is not None):
        raise TraceError("this function must be pure, but it assigns a State or a gradient, or calls mg.random")

    # Hold a parameter by its handle, which an optimizer will point at new values.
    handles = {node: handle_of(node) for node in captured}
    parameters = {Parameter(h): node for node, h in handles.items() if h is not None and h.node is node}
    closed = [node for node, h in handles.items() if h is None or h.node is not node]
    read = parameters | {cell: node for cell, node in scope.inputs.items() if node is not None}
    swept = set(ancestors(scope.losses, lambda node: scope.is_inside(node) and is_differentiable(node)))
    hidden = [*closed, *read.values(), *([] if stream.key is None else [stream.key.node])]
    if not {*inputs, *hidden}.issuperset(x for x in reached if x.op is None and scope.is_inside(x)):
        raise TraceError("a Tensor from the body of a loop, a branch or vmap was used outside it; return it instead")
    graph = Graph(inputs + hidden, [x for x in reached if scope.is_inside(x) and x.op is not None], outputs)
    if scope.references is not None:  # the cache will keep this graph, which must then keep no value alive
        graph.rewire({x: _placeholder(x) for x in hidden if x.value is not None})
    return Trace(
        graph,
        structure,
        states={i: x for i, x in enumerate(leaves) if isinstance(x, State)},
        began=scope.began,
        closed=[
            wrap(apply(PICK, x.inputs, x.params) if x.op is PICK and x.order > scope.began and x.value is None else x)
            for x in closed
        ],
        cells=list(read),
        written=list(writes),
        gradients={cell: node is None for cell, node in scope.inputs.items() if type(cell) is Gradient},
        cleared=[cell for cell, node in scope.writes.items() if node is None],
        guards=scope.guards,
        switches=list(scope.switches.values()),
        draws=stream.key is not None,
        positions=stream.taken,
        trains=bool(scope.losses) or any(isinstance(cell, (Parameter, Gradient)) for cell in scope.writes),
        swept=[i for i, node in enumerate(inputs) if node in swept],
    )


def _placeholder(node: Node) -> Node:
    placeholder = Node(None, node.shape, node.dtype, node.weak)
    placeholder.name = node.name
    return placeholder


def is_differentiable(node: Node) -> bool:
    """Whether `backward` goes on through a node to its inputs."""
    return node.dtype.kind in "fO" and not (node.op and node.op.stops and node.op.stops(BACKWARD))


class _OpCounter:
    """What a trace calls for each op that it puts off. A trace inside one that is limited is so too."""

    def __init__(self, limited: bool) -> None:
        outer = current().stage
        self.limited: bool = limited or (isinstance(outer, _OpCounter) and outer.limited)
        self.count = 0

    def __call__(self) -> None:
        self.count += 1
        if self.limited and self.count > MAX_OPS:
            raise ValueError(
                f"the function runs more than {MAX_OPS:,} ops, too many to compile. "
                "A Python loop is unrolled under jit: write a long one with mg.scan."
            )
