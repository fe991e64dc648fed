"""`while_loop`: a loop whose length depends on its values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from minigrad.core.arrays import filled, or_zeros
from minigrad.core.context import is_tracing
from minigrad.core.graph import Op, Parts, Spec, TraceError
from minigrad.core.tensor import Tensor, as_tensor, bind
from minigrad.ops.base import infer_bundle, unbundle
from minigrad.ops.pointwise import require
from minigrad.ops.shapes import with_batch
from minigrad.transforms.control.carries import Carry, as_truth, batched_carry, same_kind, start_of, trace_turn
from minigrad.transforms.control.cond import cond_flat
from minigrad.transforms.control.scan import scan_flat
from minigrad.transforms.marks import marked
from minigrad.transforms.streams import Stream, mixed, take
from minigrad.transforms.tracing import Graph, commit, trace
from minigrad.transforms.vmap import run_batched


@marked("control")
def while_loop(test: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any, max_steps: int | None = None) -> Any:
    """Run `carry = body(carry)` as long as `test(carry)` holds, and return the last carry.

    The carry is a tree, and must keep its shapes and dtypes. A loop that would run more than `max_steps` turns raises
    RuntimeError. Under `jit` or `vmap`, reverse mode needs `max_steps`, and keeps room for so many carries.

    >>> from minigrad import jit
    >>> jit(lambda x: while_loop(lambda x: x < 100, lambda x: 2 * x, x))(3.0)
    array(192.)
    """
    if max_steps is not None and operator.index(max_steps) < 0:
        raise ValueError(f"max_steps cannot be negative, but is {max_steps}")
    too_long = f"while_loop has not ended after max_steps={max_steps} turns"
    loop, position = Carry(carry), take()
    goes_on = lambda values: as_truth(test(loop.build(values)), "the test of while_loop")

    def turn(*carried: Tensor) -> list[Tensor]:
        carried_on = loop.next(body(loop.build(carried)), carried)
        return [*carried_on, goes_on(carried_on)]

    carried = loop.values
    with Stream(partial(position.child, 0)):
        go = goes_on(carried)
    if not is_tracing():
        count = 0
        while go:
            if count == max_steps:
                raise RuntimeError(too_long)
            count += 1
            with Stream(partial(position.child, count)):
                *carried, go = turn(*carried)
        return loop.result(carried)

    carried, traced = trace_turn(turn, carried, effects=True)
    if not traced.repeats():
        raise TraceError(
            "a turn of while_loop finds a parameter's .grad as None and leaves an array, or the reverse; "
            "call zero_grad() at the start of each turn, or set it to mg.zeros_like(p) before the loop"
        )
    n, cells = len(carried), traced.written
    for nodes in [x.node for x in carried], traced.results:
        traced.check_arguments(nodes)
    key = position.key() if traced.draws else None

    def step(flat: list[Tensor]) -> list[Tensor]:
        count, values = flat[1] + 1, dict(zip(cells, flat[2 + n :]))
        *results, go = traced.run(flat[2 : 2 + n], values, None if key is None else mixed(key, count))
        go = go if max_steps is None else require(go, count <= max_steps, too_long, RuntimeError)
        return [go, count, *results, *values.values()]

    results = while_flat(step, [go, np.int64(0), *carried, *start_of(cells, traced, may_skip=True)], max_steps)[2:]
    commit(cells, results[n:], traced.cleared)
    return loop.result(results[:n])


def while_flat(step: Callable[[list[Any]], list[Any]], carried: Sequence[Any], max_steps: int | None) -> list[Tensor]:
    """The loop itself, for a pure step. The first value of the carry says whether to go on."""
    values = [as_tensor(x) for x in carried]
    turn = lambda *flat: same_kind(step(list(flat)), flat, [""] * len(flat))
    if not is_tracing():
        while values[0]:
            values = turn(*values)
        return values
    values, traced = trace_turn(turn, values)
    specs = tuple(Spec(x.shape, x.dtype) for x in values)
    return unbundle(bind(WHILE, *values, *traced.captured, body=traced.graph, max_steps=max_steps, specs=specs), specs)


def _replay(*inputs: Any, body: Graph, max_steps: int | None, specs: Any) -> list[Tensor]:
    carried, fixed = inputs[: len(specs)], inputs[len(specs) :]
    return while_flat(lambda flat: body.replay([*flat, *fixed]), carried, max_steps)


def _guarded(body: Graph) -> Graph:
    """A turn that changes nothing once the loop has ended."""
    turn = lambda *flat: cond_flat(flat[0], body.replay, lambda flat: flat[: len(body.outputs)], flat)
    return trace(turn, [Spec(x.shape, x.dtype) for x in body.inputs]).graph


def _pull(g: Parts, out: Any, inputs: Any, wanted: Any, body: Graph, max_steps: int | None, specs: Any) -> list[Any]:
    """Reverse mode must keep every carry, so it goes through a scan that is long enough, and whose last turns idle."""
    if max_steps is None:
        raise TraceError(
            "reverse mode through a while_loop under jit or vmap needs max_steps, to keep room for the carries; "
            "give it, or use forward mode"
        )
    n, turn, turns = len(specs), _guarded(body), filled((max_steps + 1,), False, bool)  # one more, which would raise
    bounded = lambda *flat: scan_flat(lambda args: turn.replay([*args[:n], *flat[n:]]), flat[:n], [turns])
    graph = trace(bounded, [Spec(x.shape, x.dtype) for x in inputs]).graph
    moving, seeded = [i for i, x in enumerate(inputs) if wanted[i] and x.dtype.kind == "f"], sorted(g)
    found = dict(zip(moving, graph.pull(inputs, moving, seeded, [g[i] for i in seeded])))
    return [*map(found.get, range(len(inputs)))]


def _push(tangents: Any, out: Any, inputs: Any, body: Graph, max_steps: int | None, specs: Any) -> Parts:
    """One loop that carries the values and their tangents."""
    n, floats = len(specs), [i for i, spec in enumerate(specs) if spec.dtype.kind == "f"]
    fixed = {i: t for i, t in enumerate(tangents) if i >= n and t is not None}

    def step(flat: list[Any]) -> list[Any]:
        values, moved = body.push([*flat[:n], *inputs[n:]], dict(zip(floats, flat[n:])) | fixed, floats)
        return values + moved

    start = [*inputs[:n], *(or_zeros(tangents[i], specs[i]) for i in floats)]
    return Parts(zip(floats, while_flat(step, start, max_steps)[n:]))


def _batch(inputs: Any, batched: Any, size: int, body: Graph, max_steps: int | None, specs: Any) -> list[Tensor]:
    n = len(specs)
    flags, _ = batched_carry(body, batched, n)
    flags[:n] = [True] * n if flags[0] else flags[:n]
    carried, fixed = with_batch(inputs[:n], [has or not needs for has, needs in zip(batched, flags)], size), inputs[n:]
    if not flags[0]:
        return while_flat(lambda flat: run_batched(body, flat + fixed, flags, size, flags[:n]), carried, max_steps)
    turn = _guarded(body)  # the loop runs until the last example has ended

    def step(flat: list[Any]) -> list[Any]:
        results = run_batched(turn, flat[1:] + fixed, flags, size, flags[:n])
        return [results[0].any(), *results]

    return while_flat(step, [carried[0].any(), *carried], max_steps)[1:]


def _lower(to: Any, *inputs: Any, body: Graph, max_steps: int | None, specs: Any) -> list[Any]:
    carry, fixed = [to.copied(x) for x in inputs[: len(specs)]], list(inputs[len(specs) :])
    with to.plan.as_long_as(carry[0], carry, fixed):
        to.run(body, carry + fixed, carry)
    return carry


WHILE = Op("while_loop", None, infer_bundle, pull=_pull, push=_push, batch=_batch, lower=_lower, replay=_replay)
