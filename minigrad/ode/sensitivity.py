"""What makes step sizes suit a derivative.

A solution at rest needs no small steps, but its derivative in the start or in a parameter does. So the solver also
follows the derivative in one fixed direction, which moves all that a transform tracks, and controls its error too.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from minigrad.core.context import current, using
from minigrad.core.graph import Node, Tag, ancestors, clock, is_traced, live_tags
from minigrad.core.sweeps import watch
from minigrad.core.tensor import Tensor, as_tensor, wrap
from minigrad.ode.dormand_prince import Field
from minigrad.ops.arithmetic import stop_gradient
from minigrad.ops.pointwise import Elementwise, where
from minigrad.ops.shapes import stack
from minigrad.transforms.graphs import Graph

# The value of its first input with the derivative of its second. Compiled code computes the second only for that.
SURROGATE = Elementwise(
    "surrogate", lambda value, twin: value, [lambda out, value, twin: 0, lambda out, value, twin: 1],
    code=lambda value, twin: value,
)  # fmt: skip


@dataclass
class _SwitchWatch:
    """Refuses `t < s` for a differentiated s. The solution moves with such a switch, but no step's derivative does."""

    time: Tag
    state: Tag

    def made(self, node: Node) -> None:
        if node.op.name in ("less", "less_equal", "greater", "greater_equal"):
            sides = [live_tags([x]) for x in node.inputs]
            moves = [self.time not in tags and any(tag.differentiates for tag in tags) for tags in sides]
            if any(moves) and any(self.time in tags and self.state not in tags for tags in sides):
                raise TypeError(
                    "odeint has no derivative in the time of a switch, as in `t < s`. Solve up to s and then from s, "
                    "since the times t are differentiable; or make the switch smooth, as with mg.sigmoid"
                )

    def derived(self, node: Node, derivative: object) -> None:
        pass


def recorded(f: Field, t: Tensor, y: Tensor) -> tuple[Node, Node]:
    """The nodes of y and of f(t, y), with the ops between them kept."""
    with Tag() as state, Tag(differentiates=False) as time:
        start = watch(y, state)
        with using(observer=current().observer or _SwitchWatch(time, state)):
            return start, f(wrap(watch(t, time)), wrap(start)).node


def with_sensitivity(f: Field, y0: Tensor) -> tuple[Field, Tensor]:
    """The equation for y stacked on its directional derivative, and where that starts. Nothing tracks either."""
    numbers: dict[Node, int] = {y0.node: 0}

    def direction(node: Node) -> Tensor:
        x = stop_gradient(wrap(node))
        # Uneven weights, so that no two changes cancel.
        weights = np.random.default_rng(numbers.setdefault(node, len(numbers))).uniform(0.5, 1.5, x.shape)
        return weights.astype(x.dtype) * where(x == 0, 1, abs(x))

    def field(t: Tensor, both: Tensor) -> Tensor:
        began = next(clock)
        y, slope = recorded(f, t, both[0])
        # What f closes over is found in the graph that it has left.
        is_inside = lambda node: node.order > began and node is not y and bool(node.inputs)
        nodes = ancestors([slope], is_inside)
        outside = [x for x in nodes if not is_inside(x) and x is not y and x is not t.node and _may_move(x)]
        graph = Graph([y, *outside], [*filter(is_inside, nodes)], [slope])
        tangents = dict(enumerate([both[1], *map(direction, outside)]))
        (value,), (change,) = graph.push([wrap(x) for x in graph.inputs], tangents, [0])
        return stop_gradient(stack([value, where(np.isfinite(change), change, 0)]))

    return field, stack([stop_gradient(y0), as_tensor(direction(y0.node))])


def _may_move(node: Node) -> bool:
    return node.dtype.kind == "f" and (is_traced(node) or bool(live_tags([node])))
