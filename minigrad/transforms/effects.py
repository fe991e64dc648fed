"""`bind`: the one way in which a loop, a branch or `vmap` runs traced bodies that write cells and draw numbers.

The ops behind these transforms are pure. So the cells that a body writes become further values that go in and come
out, and only when the op has run are they written.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from minigrad.core.arrays import filled
from minigrad.core.cells import Cell
from minigrad.core.graph import Node, TraceError
from minigrad.core.tensor import Tensor, as_tensor, detached, wrap
from minigrad.transforms.graphs import Graph
from minigrad.transforms.tracing import Trace, commit

Replay = Callable[[Graph, Sequence[Tensor]], list[Tensor]]


@dataclass
class Body:
    """A trace as a pure function, from its arguments and the values of `cells` to its results and their new values."""

    traced: Trace
    cells: list[Cell]

    def __call__(
        self, args: Sequence[Tensor], values: Sequence[Tensor], key: Tensor | None = None, replay: Replay = Graph.replay
    ) -> tuple[list[Tensor], list[Tensor]]:
        traced = self.traced
        current = dict(zip(self.cells, values))
        read = [current[cell] if cell in current else wrap(cell.read()) for cell in traced.cells]
        keys = [key] if traced.draws and key is not None else []
        outputs = replay(traced.graph, [*args, *traced.closed, *read, *keys])
        count = len(traced.results)
        current.update(zip(traced.written, outputs[count:]))
        return outputs[:count], list(current.values())


def bind(
    traces: Sequence[Trace],
    run: Callable[[list[Body], list[Tensor]], tuple[list[Tensor], list[Tensor]]],
    args: Iterable[Sequence[Node]] = (),
    may_skip: bool = False,
) -> list[Tensor]:
    """Run traced bodies by `run(bodies, values) -> (results, values)`, carry out their writes, and return the results.

    `values` are those of the cells that any body writes. `args` lists what may enter a body as its arguments.
    `may_skip` says that perhaps no body runs, as in a loop of no iterations.
    """
    for nodes in args:
        for traced in traces:
            traced.check_arguments(nodes)
    cells = list(dict.fromkeys(cell for traced in traces for cell in traced.written))
    cleared = list(dict.fromkeys(cell for traced in traces for cell in traced.cleared))
    if len(traces) > 1:
        _check_gradients_agree(traces, cells + cleared)
    results, values = run([Body(traced, cells) for traced in traces], [_start(c, traces, may_skip) for c in cells])
    commit(cells, values, cleared)
    return results


def _start(cell: Cell, traces: Sequence[Trace], may_skip: bool) -> Tensor:
    """The value with which a written cell enters. A gradient that is None enters as zeros."""
    # A cell that every body writes without reading it, as a gradient after `zero_grad`, need not be looked at.
    is_needed = may_skip or any(cell in traced.cells or cell not in traced.written for traced in traces)
    node = cell.read() if is_needed else None
    if node is not None:
        return wrap(detached(node))
    writer = next(traced for traced in traces if cell in traced.written)
    like = writer.graph.outputs[len(writer.results) + writer.written.index(cell)]
    return as_tensor(filled(like.shape, 0, like.dtype))


def _check_gradients_agree(traces: Sequence[Trace], cells: Iterable[Cell]) -> None:
    def leaves_none(traced: Trace, cell: Cell) -> bool:
        return cell in traced.cleared or (cell not in traced.written and cell.read() is None)

    if any(len({leaves_none(traced, cell) for traced in traces}) > 1 for cell in cells):
        raise TraceError(
            "one branch of cond leaves a parameter's .grad as None and the other does not, which compiled code cannot "
            "decide as it runs; set it to mg.zeros_like(p) in place of None"
        )
