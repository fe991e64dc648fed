"""What makes step sizes suit a derivative.

A solution at rest needs no small steps, but its derivative in the start or in a parameter does. So the solver also
follows the derivative in one fixed direction, which moves all that a transform tracks, and controls its error too.
"""

from __future__ import annotations

import numpy as np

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
        with Tag() as tag:
            y = watch(both[0], tag)
            slope = f(t, wrap(y)).node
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
