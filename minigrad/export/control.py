"""The rules for loops and branches, whose bodies become graphs of their own."""

from __future__ import annotations

from collections.abc import Sequence

from minigrad.core.graph import Node, Spec
from minigrad.export.writer import INT64, RULES, Value, Writer
from minigrad.transforms.control.loops import Counts
from minigrad.transforms.graphs import Graph


def _scan(w: Writer, node: Node, *inputs: Value, body: Graph, counts: Counts, specs: Sequence[Spec]) -> list[Value]:
    own = sum(counts)
    write = lambda inner, *values: inner.inline(body, [*values, *inputs[own:]])
    graph = w.subgraph("scan", body.inputs[:own], body.outputs, write)
    return w.several("Scan", inputs[:own], [y.dtype for y in specs], body=graph, num_scan_inputs=counts[1])


def _while_loop(
    w: Writer, node: Node, *inputs: Value, body: Graph, max_steps: int | None, specs: Sequence[Spec]
) -> list[Value]:
    """ONNX's body takes the iteration's number and the test before the carry, and gives the next test before it."""
    n = len(specs)

    def write(inner: Writer, number: Value, test: Value, *carry: Value) -> list[Value]:
        results = inner.inline(body, [*carry, *inputs[n:]])
        return [results[0], *results]

    graph = w.subgraph("while", [Spec((), INT64), specs[0], *specs], [specs[0], *specs], write)
    return w.several("Loop", [None, inputs[0], *inputs[:n]], [y.dtype for y in specs], body=graph)


def _cond(
    w: Writer, node: Node, pred: Value, opposite: Value, *args: Value, specs: Sequence[Spec], **branches: Graph
) -> list[Value]:
    branch = lambda name: w.subgraph(name, [], specs, lambda inner: inner.inline(branches[name], args))
    dtypes = [y.dtype for y in specs]
    return w.several("If", [pred], dtypes, then_branch=branch("if_true"), else_branch=branch("if_false"))


RULES.update(scan=_scan, while_loop=_while_loop, cond=_cond)
