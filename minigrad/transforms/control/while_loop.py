"""`while_loop`: a loop whose length depends on its values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad.core.context import is_tracing
from minigrad.core.graph import Op, Parts, Spec, TraceError
from minigrad.core.tensor import Array, Tensor, TensorLike, as_tensor, bind, boundary
from minigrad.ops.base import infer_bundle, unbundle
from minigrad.ops.pointwise import require
from minigrad.ops.shapes import with_batch
from minigrad.transforms import effects
from minigrad.transforms.control.bounded import repeat
from minigrad.transforms.control.carries import (
    VALUE_ERRORS,
    Carry,
    Step,
    as_truth,
    borrowed,
    chosen,
    keeping_kinds,
    trace_body,
)
from minigrad.transforms.control.loops import Loop, batched_carry, split
from minigrad.transforms.graphs import Graph
from minigrad.transforms.guards import fixed_generators
from minigrad.transforms.marks import marked
from minigrad.transforms.streams import Stream, mixed, take
from minigrad.transforms.tracing import trace
from minigrad.transforms.vmap import run_batched

if TYPE_CHECKING:
    from minigrad.compiler.schedule.lowering import Block
    from minigrad.compiler.schedule.memory import View


@marked("control")
def while_loop(
    test: Callable[[Any], TensorLike], body: Callable[[Any], Any], carry: Any, max_steps: int | None = None
) -> Any:
    """Run `carry = body(carry)` as long as `test(carry)` holds, and return the last carry.

    The carry is a tree, and must keep its shapes and dtypes. A loop that would run more than `max_steps` iterations
    raises RuntimeError. Under `jit` or `vmap`, reverse mode needs `max_steps`, but costs only the iterations that ran.

    >>> from minigrad import jit
    >>> jit(lambda x: while_loop(lambda x: x < 100, lambda x: 2 * x, x))(3.0)
    array(192.)
    """
    if max_steps is not None and operator.index(max_steps) < 0:
        raise ValueError(f"max_steps cannot be negative, but is {max_steps}")
    too_long = f"while_loop has not ended after max_steps={max_steps} iterations"
    loop, position = Carry(carry), take()

    def goes_on(carried: Sequence[Tensor]) -> Tensor:
        with boundary():
            return as_truth(test(loop.argument(carried)), "the test of while_loop")

    def iteration(*carried: Tensor) -> list[Tensor]:
        with boundary():
            following = loop.next(body(loop.argument(carried)), carried)
        return [*following, goes_on(following)]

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
                *carried, go = iteration(*carried)
        return loop.result(carried)

    try:
        with fixed_generators(body, (test,)):
            carried, traced = trace_body(iteration, carried, effects=True)
    except VALUE_ERRORS as error:  # it waits for a call in which the body runs
        return loop.result([require(x, ~go, str(error), type(error)) for x in carried])
    if not traced.repeats():
        raise TraceError(
            "the body of while_loop finds a parameter's .grad as None and leaves an array, or the reverse; "
            "call zero_grad() at the start of the body, or set it to mg.zeros_like(p) before the loop"
        )
    n = len(carried)
    key = position.key() if traced.draws else None

    def run(bodies: list[effects.Body], cells: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        def step(flat: list[Tensor]) -> list[Tensor]:
            (_, done), carry, values = split(flat, (2, n))
            count = done + 1
            (*carry, go), values = bodies[0](carry, values, None if key is None else mixed(key, count))
            if max_steps is not None:
                go = require(go, count <= max_steps, too_long, RuntimeError)
            return [go, count, *carry, *values]

        return split(while_flat(step, [go, np.int64(0), *carried, *cells], max_steps), (2, n))[1:]

    return loop.result(effects.bind([traced], run, [[x.node for x in carried], traced.results], may_skip=True))


def while_flat(step: Step, carried: Sequence[TensorLike], max_steps: int | None) -> list[Tensor]:
    """The loop itself, for a pure step. The carry starts with whether to go on, and the iterations so far."""
    values = [as_tensor(x) for x in carried]
    body = keeping_kinds(step, len(values))
    if not is_tracing():
        while values[0]:
            values = body(*values)
        return values
    values, traced = trace_body(body, values)
    specs = tuple(Spec(x.shape, x.dtype) for x in values)
    return unbundle(bind(WHILE, *values, *traced.captured, body=traced.graph, max_steps=max_steps, specs=specs), specs)


def _loop(inputs: Sequence[Array], body: Graph, max_steps: int | None, specs: Sequence[Spec]) -> Loop:
    run = lambda step, carried, scanned, reverse=False: while_flat(step, carried, max_steps)
    return Loop(run, body, (len(specs), 0), inputs)


def _pull(
    g: Parts,
    out: Tensor,
    inputs: list[Tensor],
    wanted: list[bool],
    body: Graph,
    max_steps: int | None,
    specs: Sequence[Spec],
) -> list[Array | None]:
    """The loop has run, so its length is known: go back through just so many repetitions of its body."""
    if max_steps is None:
        raise TraceError(
            "reverse mode through a while_loop under jit or vmap needs max_steps, to keep room for the carries; "
            "give it, or use forward mode"
        )
    n = len(specs)

    def repeated(count: Tensor, *flat: Tensor) -> list[Tensor]:
        return repeat(lambda carry: body.replay([*carry, *flat[n:]]), flat[:n], count, max_steps)

    args = [unbundle(out, specs[:2])[1], *inputs]
    pullback = trace(repeated, [Spec(x.shape, x.dtype) for x in args]).graph.vjp(g, [False, *wanted])
    return pullback.spread(pullback.f(args + pullback.given))[1:]


def _batch(
    inputs: list[Tensor], batched: list[bool], size: int, body: Graph, max_steps: int | None, specs: Sequence[Spec]
) -> list[Tensor]:
    """Where examples differ in when they end, run until the last has. One that has ended keeps its carry."""
    n = len(specs)
    tests_differ = batched_carry(body, batched, n)[0][0]
    if not tests_differ:
        return _loop(inputs, body, max_steps, specs).batch(batched, size)
    flags = [True] * n + batched[n:]

    def step(flat: list[Tensor]) -> list[Tensor]:
        _, done, *carry = flat
        following = run_batched(body, borrowed(carry + inputs[n:], flags, carry[0]), flags, size, flags[:n])
        carry = chosen(carry[0], following, carry)
        return [carry[0].any(), done + 1, *carry]

    carried = with_batch(inputs[:n], batched, size)
    return while_flat(step, [carried[0].any(), np.int64(0), *carried], max_steps)[2:] if size else carried


def _lower(to: Block, *inputs: View, body: Graph, max_steps: int | None, specs: Sequence[Spec]) -> list[View]:
    carry = [to.copied(x) for x in inputs[: len(specs)]]
    fixed = list(inputs[len(specs) :])
    with to.plan.as_long_as(carry[0], carry, fixed):
        to.run(body, carry + fixed, carry)
    return carry


WHILE = Op(
    "while_loop",
    value=None,
    infer=infer_bundle,
    pull=_pull,
    push=lambda tangents, out, inputs, **params: _loop(inputs, **params).push(tangents),
    batch=_batch,
    lower=_lower,
    replay=lambda *inputs, **params: _loop(inputs, **params).replay(),
)
