"""`scan`: a loop that stays a loop when it is traced, differentiated and batched."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from minigrad.core.arrays import filled, or_zeros
from minigrad.core.context import current
from minigrad.core.graph import IDENTITY, Op, Parts, Spec
from minigrad.core.tensor import Tensor, as_tensor, bind, release
from minigrad.core.trees import Structure, flatten, substituted
from minigrad.ops.base import infer_bundle, unbundle
from minigrad.ops.shapes import concatenate, moveaxis, stack, with_batch
from minigrad.transforms.control.carries import Carry, batched_carry, same_kind, start_of, trace_turn
from minigrad.transforms.marks import marked
from minigrad.transforms.state import State
from minigrad.transforms.streams import Position, Stream, take
from minigrad.transforms.tracing import Graph, Trace, commit
from minigrad.transforms.vmap import run_batched


@marked("control")
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each row x of xs; return the last carry and the stacked ys.

    All three may be trees, and y may be None. Without xs, x is None and there are `length` turns. With `reverse` the
    loop starts from the last row, and each y stays in the place of its x. The carry must keep its shapes and dtypes.
    Under `jit`, f is traced once and becomes a real loop, however long; so does its derivative.

    >>> scan(lambda total, x: (total + x, total), 0.0, np.array([1.0, 2.0, 3.0]))
    (array(6.), array([0., 1., 3.]))
    """
    leaves, row = flatten(xs)
    if any(state.stacked for state in row.states):
        return _over_stacked_states(f, carry, leaves, row, length, reverse)
    loop = Carry(carry)
    carried, n = loop.values, len(loop.values)
    scanned = _rows_to_scan([as_tensor(x) for x in leaves], length)
    in_order = (lambda x: x[::-1]) if reverse else (lambda x: x)
    scanned, length, position = [*map(in_order, scanned)], len(scanned[0]), take()
    outputs = _Outputs()

    def turn(*flat: Tensor) -> list[Tensor]:
        carry, y = _as_pair(f(loop.build(flat[:n]), row.build(flat[n : n + len(leaves)])))
        return loop.next(carry, flat[:n]) + outputs.leaves_of(y)

    # Eagerly every turn runs in Python. Under a trace only one does that leaves a gradient where it found None.
    done: list[list[Tensor]] = []
    traced = None
    while len(done) < length or not length:
        if current().stage is not None or not length:
            settled, traced = trace_turn(turn, carried, [Spec(x.shape[1:], x.dtype) for x in scanned], effects=True)
            if traced.repeats() or not length:
                break
        with Stream(partial(position.child, len(done))):
            results = turn(*carried, *[x[len(done)] for x in scanned])
        carried, traced = results[:n], None
        done.append(results[n:])
    ys = [stack(column) for column in zip(*done)]
    if traced is not None:
        results = _with_effects(traced, settled, [x[len(done) :] for x in scanned], position, len(done))
        carried, ys = results[:n], [*map(concatenate, zip(ys, results[n:]))] if done else results[n:]
    return loop.result(carried), outputs.build([release(in_order(y)) for y in ys])


def _as_pair(result: Any) -> Any:
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError("the function given to scan must return a pair, (carry, y)")
    return result


def _over_stacked_states(f: Callable[..., Any], carry: Any, leaves: list[Any], row: Structure, *options: Any) -> Any:
    """A scan over stacked layers: each turn has States of its own, and what it leaves in them is stacked again."""
    stacks = {i: state for i, state in enumerate(row.states) if state.stacked}
    written: set[int] = set()

    def turn(carry: Any, x: Any) -> Any:
        own = {i: stacks[i].holding(value) for i, value in x[1].items()}
        carry, y = _as_pair(f(carry, row.build(x[0], substituted(row.states, own, own.values()))))
        written.update(i for i, state in own.items() if state.writes)
        return carry, (y, {i: state.value for i, state in own.items()})

    carry, (ys, values) = scan(turn, carry, (leaves, {i: state.value for i, state in stacks.items()}), *options)
    for i in sorted(written):
        stacks[i].value = values[i]
    return carry, ys


def _rows_to_scan(arrays: list[Tensor], length: int | None) -> list[Tensor]:
    """The arrays, or one that takes no memory and only counts the turns."""
    if not arrays and length is None:
        raise ValueError("scan needs arrays with one common leading axis to run over, or a length")
    if length is not None and operator.index(length) < 0:
        raise ValueError(f"the length of a scan cannot be negative, but is {length}")
    if arrays and length not in (None, rows := common_length(arrays)):
        raise ValueError(f"scan was given length={length}, but xs has {rows} rows")
    return arrays or [as_tensor(filled((operator.index(length or 0),), False, bool))]


def common_length(arrays: Sequence[Any]) -> int:
    """The length of the leading axis that the arrays share."""
    shapes = [x.shape for x in arrays]
    if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
        raise ValueError(f"a loop needs arrays with one common leading axis to run over, but the shapes are {shapes}")
    return shapes[0][0]


class _Outputs:
    """The tree y, as the first turn shows it. A State in it stands for its value after the turn."""

    structure: Structure | None = None

    def leaves_of(self, y: Any) -> list[Tensor]:
        if self.structure is None:
            self.first, self.structure = flatten(y, states=True)
        return [x.value if isinstance(x, State) else as_tensor(x) for x in self.structure.leaves_of(y)]

    def build(self, columns: list[Any]) -> Any:
        assert self.structure is not None
        return self.structure.build(x.holding(y) if isinstance(x, State) else y for x, y in zip(self.first, columns))


def _with_effects(traced: Trace, carried: list[Tensor], scanned: list[Tensor], position: Position, first: int) -> Any:
    """Run a traced turn as a pure loop: the cells that it writes join the carry, and its keys the rows."""
    n, cells, length = len(carried), traced.written, len(scanned[0])
    if not length:
        return carried + [as_tensor(filled((0, *y.shape), 0, y.dtype)) for y in traced.results[n:]]
    traced.check_arguments([x.node for x in carried + scanned])
    traced.check_arguments([*traced.results[:n], *(x.node for x in scanned)])
    if cells or traced.draws:
        keys = [position.child(np.arange(first, first + length))] if traced.draws else []

        def step(args: list[Tensor]) -> list[Tensor]:
            values, row = dict(zip(cells, args[n:])), args[n + len(cells) :]
            results = traced.run(args[:n] + row[: len(scanned)], values, row[-1])
            return [*results[:n], *values.values(), *results[n:]]

        results = scan_flat(step, carried + start_of(cells, traced), scanned + keys)
    else:
        results = _bind(traced, carried, scanned)
    commit(cells, results[n : n + len(cells)], traced.cleared)
    return results[:n] + results[n + len(cells) :]


def scan_flat(step: Callable[[list[Any]], list[Any]], carried: Sequence[Any], scanned: Sequence[Any]) -> list[Tensor]:
    """The loop itself, for a pure step from `[*carry, *row]` to `[*carry, *y]` and one turn or more."""
    carried, scanned, n = [*map(as_tensor, carried)], [*map(as_tensor, scanned)], len(carried)

    def turn(*flat: Tensor) -> list[Tensor]:
        results = step(list(flat))
        return same_kind(results[:n], flat, [""] * n) + results[n:]

    if current().stage is not None:
        carried, traced = trace_turn(turn, carried, [Spec(x.shape[1:], x.dtype) for x in scanned])
        return _bind(traced, carried, scanned)
    ys = []
    for row in zip(*scanned):
        results = turn(*carried, *row)
        carried = results[:n]
        ys.append(results[n:])
    return carried + [stack(column) for column in zip(*ys)]


def _bind(traced: Trace, carried: list[Tensor], scanned: list[Tensor]) -> list[Tensor]:
    n, length = len(carried), len(scanned[0])
    specs = tuple(Spec(y.shape if i < n else (length, *y.shape), y.dtype) for i, y in enumerate(traced.results))
    inputs = [*carried, *scanned, *traced.captured]
    return unbundle(bind(SCAN, *inputs, body=traced.graph, counts=(n, len(scanned)), specs=specs), specs)


def _split(items: Sequence[Any], counts: tuple[int, int]) -> tuple[list[Any], list[Any], list[Any]]:
    """A scan's inputs, or anything parallel to them, as (carried, scanned, fixed)."""
    return list(items[: counts[0]]), list(items[counts[0] : sum(counts)]), list(items[sum(counts) :])


def _replay(*inputs: Any, body: Graph, counts: tuple[int, int], specs: Any) -> list[Tensor]:
    carried, scanned, fixed = _split([*map(as_tensor, inputs)], counts)
    return scan_flat(lambda args: body.replay(args + fixed), carried, scanned)


def _pull(g: Parts, out: Any, inputs: Any, wanted: Any, body: Graph, counts: Any, specs: Any) -> list[Any]:
    """Run the loop again to keep every carry, then run the pullback of its body backwards."""
    n, m = counts[0], sum(counts)
    carried, scanned, fixed = _split([*map(as_tensor, inputs)], counts)
    history = scan_flat(lambda args: body.replay(args + fixed)[:n] + args[:n], carried, scanned)[n:]
    moving = [i for i, x in enumerate(inputs) if x.dtype.kind == "f" and (i < n or wanted[i])]
    summed, stacked = [i for i in moving if not n <= i < m], [i for i in moving if n <= i < m]
    seeded = [i for i, spec in enumerate(specs) if spec.dtype.kind == "f" and (i < n or i in g)]

    def step(flat: list[Any]) -> list[Any]:
        totals, row, g_ys = dict(zip(summed, flat)), flat[len(summed) : len(summed) + m], flat[len(summed) + m :]
        args = [bind(IDENTITY, x) if i in moving else x for i, x in enumerate(row + fixed)]
        pulled = dict(zip(moving, body.pull(args, moving, seeded, [totals[i] for i in seeded if i < n] + g_ys)))
        return [pulled[i] if i < n else totals[i] + pulled[i] for i in summed] + [pulled[i] for i in stacked]

    totals = [or_zeros(g.get(i) if i < n else None, inputs[i]) for i in summed]
    results = scan_flat(step, totals, [x[::-1] for x in history + scanned + [g[i] for i in seeded if i >= n]])
    found = dict(zip(summed, results)) | {i: x[::-1] for i, x in zip(stacked, results[len(summed) :])}
    return [found.get(i) for i in range(len(inputs))]


def _push(tangents: Any, out: Any, inputs: Any, body: Graph, counts: Any, specs: Any) -> Parts:
    """One loop that carries the values and their tangents."""
    n, m = counts[0], sum(counts)
    floats = [i for i, spec in enumerate(specs) if spec.dtype.kind == "f"]
    carried, scanned = [i for i in floats if i < n], [i for i in range(n, m) if tangents[i] is not None]
    fixed = {i: t for i, t in enumerate(tangents) if i >= m and t is not None}
    k = len(carried)

    def step(flat: list[Any]) -> list[Any]:
        args = [*flat[:n], *flat[n + k : m + k], *inputs[m:]]
        values, moved = body.push(args, dict(zip(carried + scanned, flat[n : n + k] + flat[m + k :])) | fixed, floats)
        return values[:n] + moved

    start = [*inputs[:n], *(or_zeros(tangents[i], specs[i]) for i in carried)]
    return Parts(zip(floats, scan_flat(step, start, [*inputs[n:m], *(tangents[i] for i in scanned)])[n:]))


def _batch(inputs: Any, batched: Any, size: int, body: Graph, counts: Any, specs: Any) -> list[Tensor]:
    n = counts[0]
    carried, scanned, fixed = _split(inputs, counts)
    scanned = [moveaxis(x, 0, 1) if has else x for x, has in zip(scanned, batched[n:])]
    flags, results_have = batched_carry(body, batched, n)
    carried = with_batch(carried, [has or not needs for has, needs in zip(batched, flags)], size)
    results = scan_flat(lambda args: run_batched(body, args + fixed, flags, size, results_have), carried, scanned)
    return results[:n] + [moveaxis(y, 1, 0) if has else y for y, has in zip(results[n:], results_have[n:])]


def _lower(to: Any, *inputs: Any, body: Graph, counts: Any, specs: Any, backwards: bool) -> list[Any]:
    """The compiler has turned flipped rows into `backwards`."""
    carried, scanned, fixed = _split(inputs, counts)
    carry, ys = [to.copied(x) for x in carried], [to.new(y.shape, y.dtype) for y in specs[counts[0] :]]
    turns = range(scanned[0].shape[0])[:: -1 if backwards else 1]
    with to.plan.loop(len(turns), carry, [x.along(0, turns) for x in scanned + ys], fixed) as rows:
        to.run(body, carry + rows[: len(scanned)] + fixed, carry + rows[len(scanned) :])
    return carry + ys


# It exists only in traced graphs, and a replay outside a trace is a loop in Python.
SCAN = Op("scan", None, infer_bundle, pull=_pull, push=_push, batch=_batch, lower=_lower, replay=_replay)
