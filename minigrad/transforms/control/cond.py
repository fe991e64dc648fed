"""`cond`: a branch of which only one side runs, also when it is traced and differentiated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad.core.arrays import filled
from minigrad.core.graph import IDENTITY, Node, Op, Parts, Spec, apply, is_traced
from minigrad.core.tensor import (
    NUMBERS,
    Array,
    Tensor,
    TensorLike,
    as_tensor,
    bind,
    boundary,
    copy_of,
    holds_tensors,
    is_parameter,
    release,
    wrap,
)
from minigrad.core.trees import flatten, substituted
from minigrad.ops.base import infer_bundle, unbundle
from minigrad.ops.pointwise import astype, promote, require
from minigrad.transforms import effects
from minigrad.transforms.control.carries import VALUE_ERRORS, Step, as_truth, borrowed, chosen
from minigrad.transforms.graphs import Graph
from minigrad.transforms.guards import fixed_generators
from minigrad.transforms.marks import marked
from minigrad.transforms.streams import Stream, take
from minigrad.transforms.tracing import Trace, trace
from minigrad.transforms.vmap import as_argument, batched_outputs, run_batched

if TYPE_CHECKING:
    from minigrad.compiler.schedule.lowering import Block
    from minigrad.compiler.schedule.memory import View


@marked("control")
def cond(pred: TensorLike, if_true: Callable[..., Any], if_false: Callable[..., Any], *args: Any) -> Any:
    """`if_true(*args) if pred else if_false(*args)`, for a scalar that may be traced. Only one of them runs.

    Both must return trees of the same structure, shapes and dtypes. Under `vmap` with a predicate that differs
    between examples, each branch runs on the examples that take it; they may then not assign a State.

    >>> from minigrad import jit
    >>> jit(lambda x: cond(x > 0, lambda x: x**0.5, lambda x: -x, x))(-4.0)
    array(4.)
    """
    if not callable(if_true) or not callable(if_false):
        raise TypeError("cond takes a predicate, two functions and their arguments; for two values, use mg.where")
    test, position = as_truth(pred, "the predicate of cond"), take()
    leaves, structure = flatten(args)
    leaves = [as_tensor(x) if _is_numeric(x) else x for x in leaves]
    if not is_traced(test.node):
        with Stream(partial(position.child, int(not test))), boundary():
            result = (if_true if test else if_false)(*structure.build(map(as_argument, leaves)))
        results, returned = flatten(result, buffers=True)
        return returned.build(_released(y) if isinstance(y, Tensor) or _is_numeric(y) else y for y in results)

    # The branches close over what is traced. Constants get placeholders, or their ops would run here and now.
    constant = [i for i, x in enumerate(leaves) if isinstance(x, Tensor) and not is_traced(x.node)]
    operands = [leaves[i] for i in constant]

    def traced(f: Callable[..., Any]) -> Trace:
        call = lambda *values: f(*structure.build(map(as_argument, substituted(leaves, constant, values))))
        with fixed_generators(f):
            return trace(call, [x.node.spec for x in operands], buffers=True, effects=True)

    test, first, second = _both_traces(test, partial(traced, if_true), partial(traced, if_false))
    order = _matching(first, second)
    specs = [_common(a, second.results[j], path) for a, j, path in zip(first.results, order, first.structure.paths)]
    keys = [position.child(number) if one.draws else None for number, one in enumerate([first, second])]

    def run(bodies: list[effects.Body], cells: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        def branch(number: int, places: Sequence[int], flat: list[Tensor]) -> list[Tensor]:
            results, values = bodies[number](flat[: len(operands)], flat[len(operands) :], keys[number])
            return [*(astype(results[j], spec.dtype) for j, spec in zip(places, specs)), *values]

        outputs = cond_flat(test, partial(branch, 0, range(len(order))), partial(branch, 1, order), operands + cells)
        return outputs[: len(specs)], outputs[len(specs) :]

    outputs = effects.bind([first, second], run, [[x.node for x in operands]])
    results = [wrap(apply(IDENTITY, (y.node,), weak=True)) if spec.weak else y for y, spec in zip(outputs, specs)]
    for i, state in first.states.items():
        results[i] = state if state is second.states[order[i]] else state.holding(results[i])
    return first.structure.build(results)


def _is_numeric(x: object) -> bool:
    return (
        type(x) in NUMBERS or holds_tensors(x) or (isinstance(x, (np.ndarray, np.generic)) and x.dtype.kind in "biuf")
    )


def _released(y: TensorLike) -> Array:
    """A Python number stays one to the ops that meet it, as it cannot know the other branch's dtype."""
    tensor = as_tensor(y)
    tensor = tensor if is_parameter(tensor) else copy_of(tensor)
    return tensor if tensor.node.weak else release(tensor)


def _both_traces(
    test: Tensor, if_true: Callable[[], Trace], if_false: Callable[[], Trace]
) -> tuple[Tensor, Trace, Trace]:
    """The traces of both branches. If one fails on its values, the error waits for a call that takes that branch."""
    try:
        first = if_true()
    except VALUE_ERRORS as error:
        second = if_false()
        return require(test, ~test, str(error), type(error)), second, second
    try:
        return test, first, if_false()
    except VALUE_ERRORS as error:
        return require(test, test, str(error), type(error)), first, first


def _matching(first: Trace, second: Trace) -> list[int]:
    """For each leaf of the first branch's result, its number in the second's."""
    kinds = [{place: i in one.states for i, place in enumerate(one.structure.places)} for one in (first, second)]
    if kinds[0] != kinds[1]:
        described = lambda one: [path or "one array" for path in one.structure.paths] or "no array"
        raise TypeError(
            f"the branches of cond must return trees of one structure, but if_true has {described(first)} "
            f"and if_false has {described(second)}"
        )
    numbers = {place: i for i, place in enumerate(second.structure.places)}
    return [numbers[place] for place in first.structure.places]


def _common(a: Node, b: Node, path: str) -> Spec:
    """What both branches give at one place. A Python number takes the other's dtype."""
    (x, _), weak = promote([wrap(a), wrap(b)])
    if a.shape != b.shape or any(node.dtype != x.dtype and not node.weak for node in (a, b)):
        raise TypeError(
            f"the branches of cond must return the same shapes and dtypes, but {path or 'the result'} is "
            f"{a.dtype}{list(a.shape)} in if_true and {b.dtype}{list(b.shape)} in if_false"
        )
    return Spec(a.shape, x.dtype, weak)


def cond_flat(pred: Tensor, if_true: Step, if_false: Step, args: Sequence[Array]) -> list[Tensor]:
    """The branch itself, for pure functions from one list to lists that are alike."""
    tensors = [as_tensor(x) for x in args]
    if not is_traced(pred.node):
        return [as_tensor(y) for y in (if_true if pred else if_false)(tensors)]
    specs = [Spec(x.shape, x.dtype) for x in tensors]
    first = trace(lambda *flat: if_true(list(flat)), specs)
    second = trace(lambda *flat: if_false(list(flat)), specs)
    # Both graphs get the same inputs: the arguments, what the first captured, and what the second did.
    n, a, b = len(tensors), first.graph, second.graph
    unused = lambda nodes: [Node(None, x.shape, x.dtype) for x in nodes]
    graphs = {
        "if_true": Graph(a.inputs + unused(b.inputs[n:]), a.nodes, a.outputs),
        "if_false": Graph(b.inputs[:n] + unused(a.inputs[n:]) + b.inputs[n:], b.nodes, b.outputs),
    }
    results = tuple(Spec(y.shape, y.dtype) for y in a.outputs)
    inputs = [pred, ~pred, *tensors, *first.captured, *second.captured]
    return unbundle(bind(COND, *inputs, **graphs, specs=results), results)


def _replay(pred: Array, opposite: Array, *args: Array, if_true: Graph, if_false: Graph, specs: object) -> list[Tensor]:
    return cond_flat(as_tensor(pred), if_true.replay, if_false.replay, args)


def _pull(
    g: Parts, out: Tensor, inputs: list[Tensor], wanted: list[bool], if_true: Graph, if_false: Graph, specs: object
) -> list[Array | None]:
    pred, _, *args = inputs
    first, second = if_true.vjp(g, wanted[2:]), if_false.vjp(g, wanted[2:])
    return [None, None, *first.spread(cond_flat(pred, first.f, second.f, [*args, *first.given]))]


def _push(
    tangents: list[Array | None], out: Tensor, inputs: list[Tensor], if_true: Graph, if_false: Graph, specs: object
) -> Parts:
    pred, _, *args = inputs
    first, second = if_true.jvp(tangents[2:]), if_false.jvp(tangents[2:])
    return first.spread(cond_flat(pred, first.f, second.f, [*args, *first.given]))


def _batch(
    inputs: list[Tensor], batched: list[bool], size: int, if_true: Graph, if_false: Graph, specs: Sequence[Spec]
) -> list[Tensor]:
    pred, opposite, *args = inputs
    flags = batched[2:]
    if not batched[0]:
        wanted = [a or b for a, b in zip(batched_outputs(if_true, flags), batched_outputs(if_false, flags))]
        run = lambda graph: lambda flat: run_batched(graph, flat, flags, size, wanted)
        return cond_flat(pred, run(if_true), run(if_false), args)

    def skip(flat: list[Tensor]) -> list[Array]:
        return [filled((size, *y.shape), 0, y.dtype) for y in specs]

    def side(graph: Graph, takes: Tensor) -> list[Tensor]:
        run = lambda flat: run_batched(graph, borrowed(flat, flags, takes), flags, size, [True] * len(specs))
        return cond_flat(takes.any(), run if size else skip, skip, args)

    return chosen(pred, side(if_true, pred), side(if_false, opposite))


def _lower(
    to: Block, pred: View, opposite: View, *args: View, if_true: Graph, if_false: Graph, specs: Sequence[Spec]
) -> list[View]:
    return to.branch([pred, opposite], [if_true, if_false], args)


# Its inputs are the predicate, its opposite, and those of both graphs.
COND = Op("cond", None, infer_bundle, pull=_pull, push=_push, batch=_batch, lower=_lower, replay=_replay)
