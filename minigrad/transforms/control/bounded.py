"""A scan over only the first `count` rows, where the count is traced: the way back through a loop of unknown length.

It has room for `length` rows but touches only those that it runs, so it and its derivatives cost the iterations that
ran. The other rows of its results hold anything, and only another such scan with the same count may read them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.core.arrays import filled
from minigrad.core.context import is_tracing
from minigrad.core.graph import Op, Parts, Spec
from minigrad.core.tensor import Array, Tensor, as_tensor, bind
from minigrad.ops.arithmetic import minimum
from minigrad.ops.base import infer_bundle, unbundle
from minigrad.ops.indexing import EMBED
from minigrad.ops.shapes import stack
from minigrad.transforms.control.carries import Step, keeping_kinds, trace_body
from minigrad.transforms.control.cond import cond_flat
from minigrad.transforms.control.loops import Counts, Loop, split
from minigrad.transforms.graphs import Graph
from minigrad.transforms.tracing import trace

HISTORY_BYTES = 1 << 22  # the room for carries, beyond which a backward pass keeps only some and computes the rest


def repeat(step: Step, carried: Sequence[Array], count: Tensor, most: int) -> list[Tensor]:
    """Apply a pure step `count` times, where count ≤ most.

    Reverse mode needs room for every carry. Where `most` of them would be large, the iterations run in chunks of
    √most, and the way back needs room for 2√most (Griewank and Walther, 2008, chapter 12).
    """
    if most * sum(x.size * x.dtype.itemsize for x in carried) <= HISTORY_BYTES:
        return bounded_scan(step, carried, [], count=count, length=max(most, 1))
    size = math.isqrt(most) + 1

    def chunk(flat: list[Tensor]) -> list[Tensor]:
        left, *carry = flat
        return [left - size, *bounded_scan(step, carry, [], count=minimum(left, size), length=size)]

    return bounded_scan(chunk, [count, *carried], [], count=(count + size - 1) // size, length=size)[1:]


def bounded_scan(
    step: Step, carried: Sequence[Array], scanned: Sequence[Array], reverse: bool = False, *, count: Array, length: int
) -> list[Tensor]:
    """`scan_flat` over the first `count` of `length` rows."""
    n, rows = len(carried), [as_tensor(x) for x in scanned]
    carry, traced = trace_body(keeping_kinds(step, n), [as_tensor(x) for x in carried], rows)
    specs = tuple(Spec(y.shape if i < n else (length, *y.shape), y.dtype) for i, y in enumerate(traced.results))
    params: dict[str, Any] = {"body": traced.graph, "counts": (n, len(rows)), "length": length, "reverse": reverse}
    inputs = [as_tensor(count), *carry, *rows, *traced.captured]
    if not is_tracing():
        return _in_python(*inputs, specs=specs, **params)
    return unbundle(bind(BOUNDED_SCAN, *inputs, specs=specs, **params), specs)


def _in_python(
    count: Tensor, *inputs: Tensor, body: Graph, counts: Counts, length: int, reverse: bool, specs: Sequence[Spec]
) -> list[Tensor]:
    carry, scanned, fixed = split(inputs, counts)
    order, rows = range(int(count)), {}
    for i in reversed(order) if reverse else order:
        results = body.replay([*carry, *(x[i] for x in scanned), *fixed])
        carry, rows[i] = results[: len(carry)], results[len(carry) :]

    def column(j: int, spec: Spec) -> Tensor:
        if not order:
            return as_tensor(filled(spec.shape, 0, spec.dtype))
        window = order, *map(range, spec.shape[1:])
        return bind(EMBED, stack([rows[i][j] for i in order]), window=window, shape=spec.shape)

    return carry + [column(j, spec) for j, spec in enumerate(specs[len(carry) :])]


def _loop(inputs: Sequence[Array], body: Graph, counts: Counts, length: int, reverse: bool, specs: object) -> Loop:
    is_reversed = reverse

    def run(step: Step, carried: Sequence[Array], scanned: Sequence[Array], reverse: bool = False) -> list[Tensor]:
        return bounded_scan(step, carried, scanned, reverse != is_reversed, count=inputs[0], length=length)

    return Loop(run, body, counts, inputs[1:])


def _replay(*inputs: Tensor, **params: Any) -> list[Tensor]:
    return _loop(inputs, **params).replay() if is_tracing() else _in_python(*map(as_tensor, inputs), **params)


def _pull(g: Parts, out: Tensor, inputs: list[Tensor], wanted: list[bool], **params: Any) -> list[Array | None]:
    return [None, *_loop(inputs, **params).pull(g, wanted[1:])]


def _push(tangents: list[Array | None], out: Tensor, inputs: list[Tensor], **params: Any) -> Parts:
    return _loop(inputs, **params).push(tangents[1:])


def _batch(inputs: list[Tensor], batched: list[bool], size: int, **params: Any) -> list[Tensor]:
    """Where the counts differ, run as many iterations as the greatest, of which each example skips some."""
    if not batched[0]:
        return _loop(inputs, **params).batch(batched[1:], size)
    body, (n, m), reverse = params["body"], params["counts"], params["reverse"]
    count, *others = inputs
    most = count.max() if size else as_tensor(np.int64(0))

    def skip(flat: list[Tensor]) -> list[Array]:
        return [*flat[:n], *(filled(y.shape, 0, y.dtype) for y in body.outputs[n:])]

    def guarded(i: Tensor, *flat: Tensor) -> list[Tensor]:
        return [i - 1 if reverse else i + 1, *cond_flat(i < flat[-1], body.replay, skip, flat[:-1])]

    index = Spec((), count.dtype)
    graph = trace(guarded, [index, *(Spec(x.shape, x.dtype) for x in body.inputs), index]).graph
    first = most - 1 if reverse else most * 0
    loop = _loop([most, first, *others, count], graph, (n + 1, m), params["length"], reverse, params["specs"])
    return loop.batch([False, *batched[1:], True], size)[1:]


def _as_while(
    count: Tensor, *inputs: Tensor, body: Graph, counts: Counts, length: int, reverse: bool, specs: Sequence[Spec]
) -> list[Tensor]:
    """For the compiler: a `while_loop` that reads its rows by index, and writes its results in place."""
    from minigrad.transforms.control.while_loop import while_flat  # here, since its derivative is built on this file

    carried, scanned, fixed = split(inputs, counts)
    n = len(carried)

    def step(flat: list[Tensor]) -> list[Array]:
        (_, done), carry, columns = split(flat, (2, n))
        i = count - 1 - done if reverse else done
        results = body.replay([*carry, *(x[i] for x in scanned), *fixed])
        written = [column.at[i].set(y) for column, y in zip(columns, results[n:])]
        return [done + 1 < count, done + 1, *results[:n], *written]

    room = [bind(ROOM, count, spec=spec, identity=object()) for spec in specs[n:]]
    return while_flat(step, [count > 0, np.int64(0), *carried, *room], length)[2:]


# Its inputs are the count, and then those of any loop.
BOUNDED_SCAN = Op("bounded_scan", None, infer_bundle, _pull, _push, _batch, code=_as_while, replay=_replay)

# An array that nobody has written yet. `identity` keeps the compiler from taking two of them for one.
ROOM = Op(
    "room",
    value=None,
    infer=lambda count, spec, identity: (spec.shape, spec.dtype),
    lower=lambda to, count, spec, identity: to.new(),
)
