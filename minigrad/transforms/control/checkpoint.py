"""`checkpoint`: trade time for memory, by computing a block's inner values again in the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any

from minigrad.core.context import current, is_tracing
from minigrad.core.graph import (
    BACKWARD,
    BUNDLE,
    NO_BACKWARD,
    Node,
    Op,
    Parts,
    Spec,
    ancestors,
    clock,
    is_traced,
    live_tags,
)
from minigrad.core.tensor import Array, Tensor, as_node, as_tensor, bind, wrap
from minigrad.core.trees import flatten, substituted
from minigrad.ops.base import infer_bundle, unbundle
from minigrad.transforms.graphs import Graph
from minigrad.transforms.vmap import as_argument, replay_batched

if TYPE_CHECKING:
    from minigrad.compiler.schedule.lowering import Block
    from minigrad.compiler.schedule.memory import View


def checkpoint(f: Callable[..., Any]) -> Callable[..., Any]:
    """f, with its inner values forgotten when it returns, and computed again when a derivative needs them.

    Python runs f once. What is run again are its ops, so they see the same States and draws, and write nothing.

    >>> from minigrad import grad, sin
    >>> grad(checkpoint(lambda x: sin(sin(x))))(0.0)
    array(1.)
    """
    if not callable(f):
        raise TypeError(f"checkpoint needs a function, not {type(f).__name__}")

    @wraps(f, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _with_copies((args, kwargs))
        began = next(clock)
        result = f(*args, **kwargs)
        is_inside = lambda node: node.order > began and bool(node.inputs)
        leaves, structure = flatten(result, buffers=True)
        made = [i for i, y in enumerate(leaves) if isinstance(y, Tensor) and is_inside(y.node)]
        if not made or (current().observer is not None and not is_tracing()):  # an observer wants to see every op
            return result
        return structure.build(substituted(leaves, made, _as_one_op([leaves[i].node for i in made], is_inside)))

    return checkpointed


def _with_copies(tree: Any) -> Any:
    """The arguments, with copies of their Tensors. A module stays the caller's own, with whatever f does to it."""
    if type(tree) is dict:
        return {key: _with_copies(x) for key, x in tree.items()}
    return type(tree)(map(_with_copies, tree)) if type(tree) in (tuple, list) else as_argument(tree)


def _as_one_op(outputs: list[Node], is_inside: Callable[[Node], bool]) -> list[Tensor]:
    """The same values, as the results of one node that holds the ops behind them."""
    reached = ancestors(outputs, is_inside)
    inputs = [x for x in reached if not is_inside(x) and (x.tags or is_traced(x))]
    body, specs = Graph(inputs, [*filter(is_inside, reached)], outputs), tuple(Spec(y.shape, y.dtype) for y in outputs)
    if is_tracing():
        bundle = bind(CHECKPOINT, *map(wrap, inputs), body=body, specs=specs)
    else:
        values, params = tuple(y.value for y in outputs), {"body": _without_values(body), "specs": specs}
        bundle = wrap(Node(values, (), BUNDLE, False, live_tags(inputs), CHECKPOINT, tuple(inputs), params))
    results = []
    for y, old in zip(unbundle(bundle, specs), outputs):  # each is tracked as it was, not by all that any input is
        node = y.node.tagged(tuple(tag for tag in y.node.tags if tag in old.tags))
        node.weak = old.weak
        results.append(wrap(node))
    return results


def _without_values(graph: Graph) -> Graph:
    """A copy of ops that have run, as if they had been traced."""
    twins = {x: Node(None, x.shape, x.dtype) for x in graph.inputs}
    nodes = []
    for node in graph.nodes:
        inputs = tuple(twins.get(x, x) for x in node.inputs)
        nodes.append(Node(None, node.shape, node.dtype, node.weak, (), node.op, inputs, node.params))
        if node.dtype.kind == "f" and BACKWARD not in node.tags and any(BACKWARD in x.tags for x in node.inputs):
            nodes.append(Node(None, node.shape, node.dtype, node.weak, (), NO_BACKWARD, (nodes[-1],)))
        twins[node] = nodes[-1]
    return Graph([twins[x] for x in graph.inputs], nodes, [twins[y] for y in graph.outputs])


def _borrowed(values: Sequence[Array]) -> list[Tensor]:
    return [wrap(as_node(x, copy=False)) for x in values]


def _pull(
    g: Parts, out: Array, inputs: list[Array], wanted: list[bool], body: Graph, specs: object
) -> list[Array | None]:
    pullback = body.vjp(g, wanted)
    flat = _borrowed([*inputs, *pullback.given])
    return pullback.spread(pullback.f(_after_all(*flat) if is_tracing() else flat))


def _push(tangents: list[Array | None], out: Array, inputs: list[Array], body: Graph, specs: object) -> Parts:
    forward = body.jvp(tangents)
    return forward.spread(checkpoint(forward.f)([*_borrowed(inputs), *forward.given]))


def _batch(inputs: list[Tensor], batched: list[bool], size: int, body: Graph, specs: object) -> list[Tensor]:
    return checkpoint(lambda: [y for y, _ in replay_batched(body, inputs, batched, size)])()


CHECKPOINT = Op(
    "checkpoint",
    value=None,
    infer=infer_bundle,
    pull=_pull,
    push=_push,
    batch=_batch,
    code=lambda *inputs, body, specs: body.replay(inputs),
    replay=lambda *inputs, body, specs: checkpoint(body.replay)(inputs),
)


def _after_all(*values: Array, specs: object = None) -> list[Tensor]:
    """The same values, which the compiler takes for new ones that exist only once all of them do.

    Without that it would merge the second computation with the first, or start it before the cotangent has come.
    """
    tensors = [as_tensor(x) for x in values]
    specs = tuple(Spec(x.shape, x.dtype) for x in tensors)
    return unbundle(bind(BARRIER, *tensors, specs=specs), specs)


def _lower_barrier(to: Block, *views: View, specs: object) -> list[View]:
    to.plan.fence()
    return list(views)


BARRIER = Op(
    "barrier",
    value=lambda *arrays, specs: arrays,
    infer=infer_bundle,
    pull=lambda g, out, inputs, wanted, specs: [*map(g.get, range(len(inputs)))],
    push=lambda tangents, out, inputs, specs: Parts({i: t for i, t in enumerate(tangents) if t is not None}),
    batch=lambda inputs, batched, size, specs: _after_all(*inputs),
    lower=_lower_barrier,
    replay=_after_all,
)
