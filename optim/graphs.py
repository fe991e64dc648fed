"""Looking at the graph of a traced loss."""

import numpy as np

from minigrad.extend import Graph, Node, Spec, trace
from optim.methods.search.control import Array

_PLAIN_NUMBERS = (0.0, 1.0)  # constants that the compiler makes use of, and that are hardly data
_MAY_RAISE = {"require", "cholesky", "solve", "solve_triangular", "odeint"}


def has_loops(graph: Graph) -> bool:
    """Or branches. Such a graph is slow to run op by op, and dear to compile at each place where a method calls it."""
    return len(list(graph.with_bodies())) > 1


def may_raise(graph: Graph) -> bool:
    """Whether it has an op that says by an error that x is outside its domain."""
    return any(node.op and node.op.name in _MAY_RAISE for body in graph.with_bodies() for node in body.nodes)


def with_constants_as_inputs(graph: Graph) -> tuple[Graph, list[Array]]:
    """A copy of a graph whose constants are further inputs, but for those that are formula and not data."""
    own = {*graph.inputs, *graph.nodes}
    exponents = {node.inputs[1] for node in graph.nodes if node.op.name == "power"}  # type: ignore[union-attr]

    def is_data(x: Node) -> bool:
        is_formula = not x.shape and (x in exponents or x.dtype.kind != "f" or x.value in _PLAIN_NUMBERS)
        return not is_formula

    constants = list({x: None for node in graph.nodes for x in node.inputs if x not in own and is_data(x)})
    inputs = graph.inputs + constants
    replay = lambda *values: Graph(inputs, graph.nodes, graph.outputs).replay(values)
    return trace(replay, [Spec(x.shape, x.dtype, x.weak) for x in inputs]).graph, [
        np.asarray(x.value) for x in constants
    ]
