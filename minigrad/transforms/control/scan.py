"""`scan`: a loop that stays a loop when it is traced, differentiated and batched."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad.core.arrays import Shaped, filled
from minigrad.core.context import is_tracing
from minigrad.core.graph import Op, Spec
from minigrad.core.tensor import Array, Tensor, as_tensor, bind, boundary, copy_of, release
from minigrad.core.trees import Structure, flatten, substituted
from minigrad.ops.base import infer_bundle, unbundle
from minigrad.ops.shapes import concatenate, stack
from minigrad.transforms import effects
from minigrad.transforms.control.carries import Carry, Step, keeping_kinds, trace_body
from minigrad.transforms.control.loops import Counts, Loop, split
from minigrad.transforms.graphs import Graph
from minigrad.transforms.guards import fixed_generators
from minigrad.transforms.marks import marked
from minigrad.transforms.state import State
from minigrad.transforms.streams import Position, Stream, take
from minigrad.transforms.tracing import Trace

if TYPE_CHECKING:
    from minigrad.compiler.schedule.lowering import Block
    from minigrad.compiler.schedule.memory import View

Body = Callable[[Any, Any], tuple[Any, Any]]


@marked("control")
def scan(f: Body, carry: Any, xs: Any = None, length: int | None = None, reverse: bool = False) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each row x of xs; return the last carry and the stacked ys.

    All three may be trees, and y may be None. Without xs, x is None and there are `length` iterations. With `reverse`
    the loop starts from the last row, and each y stays in the place of its x. The carry must keep its shapes and
    dtypes. Under `jit`, f is traced once and becomes a real loop, however long; so does its derivative.

    >>> scan(lambda total, x: (total + x, total), 0.0, np.array([1.0, 2.0, 3.0]))
    (array(6.), array([0., 1., 3.]))
    """
    leaves, row = flatten(xs)
    if any(state.stacked for state in row.states):
        return _over_stacked_states(f, carry, leaves, row, length, reverse)
    loop = Carry(carry)
    carried, n = loop.values, len(loop.values)
    in_order = (lambda x: x[::-1]) if reverse else (lambda x: x)
    scanned = [in_order(x) for x in _rows_to_scan([as_tensor(x) for x in leaves], length)]
    length = len(scanned[0])
    position, outputs = take(), _Outputs()

    def iteration(*flat: Tensor) -> list[Tensor]:
        with boundary():
            x = row.build(map(copy_of, flat[n : n + len(leaves)]))
            carry, y = _as_pair(f(loop.argument(flat[:n]), x))
            return loop.next(carry, flat[:n]) + outputs.leaves_of(y)

    # Eagerly every iteration runs in Python. Under a trace only one does that leaves a gradient where it found None.
    done: list[list[Tensor]] = []
    traced = None
    while len(done) < length or not length:
        if is_tracing() or not length:
            with fixed_generators(f):
                settled, traced = trace_body(iteration, carried, scanned, effects=True)
            if traced.repeats() or not length:
                break
        with Stream(partial(position.child, len(done))):
            results = iteration(*carried, *[x[len(done)] for x in scanned])
        carried, traced = results[:n], None
        done.append(results[n:])
    ys = [stack(column) for column in zip(*done)]
    if traced is not None:
        results = _run_traced(traced, settled, [x[len(done) :] for x in scanned], position, len(done))
        carried = results[:n]
        ys = [*map(concatenate, zip(ys, results[n:]))] if done else results[n:]
    return loop.result(carried), outputs.build([release(in_order(y)) for y in ys])


def _as_pair(result: object) -> Sequence[Any]:
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError("the function given to scan must return a pair, (carry, y)")
    return result


def _over_stacked_states(
    f: Body, carry: Any, leaves: list[Array], row: Structure, length: int | None, reverse: bool
) -> tuple[Any, Any]:
    """A scan over stacked layers: each has States of its own, and what the body leaves in them is stacked again."""
    stacks = {i: state for i, state in enumerate(row.states) if state.stacked}
    written: set[int] = set()

    def body(carry: Any, x: tuple[list[Tensor], dict[int, Tensor]]) -> tuple[Any, Any]:
        own = {i: stacks[i].holding(value) for i, value in x[1].items()}
        carry, y = _as_pair(f(carry, row.build(x[0], substituted(row.states, own, own.values()))))
        written.update(i for i, state in own.items() if state.writes)
        return carry, (y, {i: state.value for i, state in own.items()})

    xs = leaves, {i: state.value for i, state in stacks.items()}
    carry, (ys, values) = scan(body, carry, xs, length, reverse)
    for i in sorted(written):
        stacks[i].value = values[i]
    return carry, ys


def _rows_to_scan(arrays: list[Tensor], length: int | None) -> list[Tensor]:
    """The arrays, or one that takes no memory and only counts the iterations."""
    if not arrays and length is None:
        raise ValueError("scan needs arrays with one common leading axis to run over, or a length")
    if length is not None and operator.index(length) < 0:
        raise ValueError(f"the length of a scan cannot be negative, but is {length}")
    if arrays and length not in (None, rows := common_length(arrays)):
        raise ValueError(f"scan was given length={length}, but xs has {rows} rows")
    return arrays or [as_tensor(filled((operator.index(length or 0),), False, bool))]


def common_length(arrays: Sequence[Shaped]) -> int:
    """The length of the leading axis that the arrays share."""
    shapes = [x.shape for x in arrays]
    if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
        raise ValueError(f"a loop needs arrays with one common leading axis to run over, but the shapes are {shapes}")
    return shapes[0][0]


class _Outputs:
    """The tree y, as the first iteration shows it. A State in it stands for its value after the iteration."""

    structure: Structure | None = None

    def leaves_of(self, y: Any) -> list[Tensor]:
        if self.structure is None:
            self.first, self.structure = flatten(y, states=True)
        return [copy_of(x.value if isinstance(x, State) else as_tensor(x)) for x in self.structure.leaves_of(y)]

    def build(self, columns: list[Array]) -> Any:
        assert self.structure is not None
        return self.structure.build(x.holding(y) if isinstance(x, State) else y for x, y in zip(self.first, columns))


def _run_traced(
    traced: Trace, carried: list[Tensor], scanned: list[Tensor], position: Position, first: int
) -> list[Tensor]:
    """Run a traced body as a pure loop: the cells that it writes join the carry, and its random keys the rows."""
    n, length = len(carried), len(scanned[0])
    if not length:
        return carried + [as_tensor(filled((0, *y.shape), 0, y.dtype)) for y in traced.results[n:]]
    keys = [position.child(np.arange(first, first + length))] if traced.draws else []

    def run(bodies: list[effects.Body], cells: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        if not cells and not keys:  # the trace is the pure body already
            return _bind(traced, carried, scanned), []

        def step(flat: list[Tensor]) -> list[Tensor]:
            carry, values, row = split(flat, (n, len(cells)))
            results, values = bodies[0](carry + row[: len(scanned)], values, row[-1])
            return [*results[:n], *values, *results[n:]]

        carry, values, ys = split(scan_flat(step, carried + cells, scanned + keys), (n, len(cells)))
        return carry + ys, values

    rows = [x.node for x in scanned]
    return effects.bind([traced], run, [[x.node for x in carried] + rows, traced.results[:n] + rows])


def scan_flat(step: Step, carried: Sequence[Array], scanned: Sequence[Array], reverse: bool = False) -> list[Tensor]:
    """The loop itself, for a pure step from `[*carry, *row]` to `[*carry, *y]` and one iteration or more."""
    n = len(carried)
    if reverse:
        results = scan_flat(step, carried, [x[::-1] for x in scanned])
        return results[:n] + [y[::-1] for y in results[n:]]
    body = keeping_kinds(step, n)
    carry, arrays = [*map(as_tensor, carried)], [*map(as_tensor, scanned)]
    if is_tracing():
        carry, traced = trace_body(body, carry, arrays)
        return _bind(traced, carry, arrays)
    ys = []
    for row in zip(*arrays):
        results = body(*carry, *row)
        carry = results[:n]
        ys.append(results[n:])
    return carry + [stack(column) for column in zip(*ys)]


def _bind(traced: Trace, carried: list[Tensor], scanned: list[Tensor]) -> list[Tensor]:
    n, length = len(carried), len(scanned[0])
    specs = tuple(Spec(y.shape if i < n else (length, *y.shape), y.dtype) for i, y in enumerate(traced.results))
    inputs = [*carried, *scanned, *traced.captured]
    return unbundle(bind(SCAN, *inputs, body=traced.graph, counts=(n, len(scanned)), specs=specs), specs)


def _loop(inputs: Sequence[Array], body: Graph, counts: Counts, specs: Sequence[Spec]) -> Loop:
    return Loop(scan_flat, body, counts, inputs)


def _lower(to: Block, *inputs: View, body: Graph, counts: Counts, specs: Sequence[Spec], backwards: bool) -> list[View]:
    """The compiler has turned flipped rows into `backwards`."""
    carried, scanned, fixed = split(inputs, counts)
    carry = [to.copied(x) for x in carried]
    ys = [to.new(y.shape, y.dtype) for y in specs[counts[0] :]]
    order = range(scanned[0].shape[0])[:: -1 if backwards else 1]
    with to.plan.loop(len(order), carry, [x.along(0, order) for x in scanned + ys], fixed) as rows:
        to.run(body, carry + rows[: len(scanned)] + fixed, carry + rows[len(scanned) :])
    return carry + ys


# It exists only in traced graphs, and a replay outside a trace is a loop in Python.
SCAN = Op(
    "scan",
    value=None,
    infer=infer_bundle,
    pull=lambda g, out, inputs, wanted, **params: _loop(inputs, **params).pull(g, wanted),
    push=lambda tangents, out, inputs, **params: _loop(inputs, **params).push(tangents),
    batch=lambda inputs, batched, size, **params: _loop(inputs, **params).batch(batched, size),
    lower=_lower,
    replay=lambda *inputs, **params: _loop(inputs, **params).replay(),
)
