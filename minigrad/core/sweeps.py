"""The two sweeps of automatic differentiation, over the nodes that carry one tag."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import lru_cache
from heapq import heappop, heappush
from operator import attrgetter
from typing import Any

import numpy as np

from minigrad.core.arrays import Shaped, accurate_sum, filled, or_zeros
from minigrad.core.context import current, using
from minigrad.core.graph import (
    BUNDLE,
    IDENTITY,
    NO_BACKWARD,
    Node,
    Parts,
    Patch,
    Shape,
    Tag,
    ancestors,
    apply,
    live_tags,
)
from minigrad.core.tensor import Array, Tensor, as_node, wrap


def watch(x: object, tag: Tag) -> Node:
    """A fresh start for a transform: the value of x, tracked by `tag` and by whatever tracked x before."""
    node = as_node(x)
    weak = node.weak
    if node.dtype.kind != "f":
        node = wrap(node).astype(np.float64).node
    if node.owner is not None:  # a parameter that is differentiated counts as its value
        node = apply(NO_BACKWARD, (node,))
    node = apply(IDENTITY, (node,), weak=weak)
    start = node.tagged((*node.tags, tag))
    start.name = x.name if isinstance(x, Tensor) else None
    return start


def _form_for_rules(outputs: Sequence[Node]) -> Callable[[Node], Array]:
    """How the rules of a sweep see a node: as a Tensor if their work must be recorded, else as a bare array."""
    context = current()
    is_recorded = context.stage or context.observer or live_tags(outputs) or any(y.value is None for y in outputs)
    return wrap if is_recorded else attrgetter("value")


@lru_cache(maxsize=1024)
def _broadcast_axes(large: Shape, small: Shape) -> tuple[int, ...]:
    return tuple(axis for axis in range(-len(large), 0) if axis < -len(small) or large[axis] != small[axis])


def sum_to(g: Array, like: Shaped) -> Any:
    """Undo broadcasting and promotion, so that no rule has to."""
    if g.shape != like.shape:
        axes = _broadcast_axes(g.shape, like.shape)
        g = g.sum(axes) if isinstance(g, Tensor) else accurate_sum(g, axes)
        g = g if g.shape == like.shape else g.reshape(like.shape)
    return g if g.dtype == like.dtype else g.astype(like.dtype)


def reverse(
    tag: Tag,
    outputs: Sequence[Node],
    cotangents: Sequence[Array | None],
    starts: Container[Node] = (),
    keep: Container[Node] | bool = (),
) -> dict[Node, Any]:
    """Carry cotangents from the outputs back to the parameters and `starts`, and return theirs.

    `keep` has further nodes whose cotangents are wanted, or is True for all.
    """
    pending: dict[Node, Any] = {}  # the sum so far, for each node in the queue
    reached: dict[Node, Any] = {}
    # Newest first: a node is visited after everything that used it, so its cotangent is complete.
    queue: list[tuple[int, Node]] = []
    observer = current().observer
    see = _form_for_rules(outputs)
    # Infinite partial derivatives are routine here, and the chain rule deals with them.
    with np.errstate(all="ignore"), using(sweep="reverse", swept=tag):
        node = None
        parents = outputs
        results: Sequence[Any] = [wrap(as_node(g)) for g in cotangents] if see is wrap else cotangents
        while True:
            # Hand what the last rule gave on to its node's inputs.
            for parent, g in zip(parents, results):
                if g is None or tag not in parent.tags:
                    continue
                if observer is not None and node is not None:
                    observer.derived(node, g.values if type(g) is Patch else g)
                total = pending.get(parent)
                if total is None:
                    heappush(queue, (-parent.order, parent))
                if type(g) is Patch:
                    pending[parent] = g.add_to(or_zeros(total, parent))
                    continue
                if type(g) is not Parts and (g.shape != parent.shape or g.dtype is not parent.dtype):
                    g = sum_to(g, parent)
                pending[parent] = g if total is None else total + g
            if not queue:
                return reached

            # Run the rule of the newest node.
            node = heappop(queue)[1]
            g = pending.pop(node)
            parents = () if node.owner or node in starts else node.inputs
            if not parents or (keep and (keep is True or node in keep)):
                reached[node] = g
            if parents:
                inputs, wanted = [], []
                for parent in parents:
                    inputs.append(see(parent))
                    wanted.append(tag in parent.tags)
                results = node.op.pull(g, see(node), inputs, wanted, **node.params)


def forward(tag: Tag, starts: Sequence[Node], tangents: Sequence[Array], outputs: Sequence[Node]) -> list[Any]:
    """Carry tangents from the starts to the outputs; None stands for zero."""
    observer = current().observer
    see = _form_for_rules(outputs)
    with np.errstate(all="ignore"), using(sweep="forward", swept=tag):
        known = {node: wrap(as_node(t)) if see is wrap else t for node, t in zip(starts, tangents)}
        for node in ancestors(outputs, lambda node: tag in node.tags and node not in known):
            incoming = [known.get(x) for x in node.inputs]
            if node in known or tag not in node.tags or all(t is None for t in incoming):
                continue
            if node.op.push is None:
                t = _transposed_pull(node, incoming, see)
            else:
                t = node.op.push(incoming, see(node), [*map(see, node.inputs)], **node.params)
            if t is not None and type(t) is not Parts:
                t = t if t.dtype == node.dtype else t.astype(node.dtype)
                t = t if t.shape == node.shape else np.broadcast_to(t, node.shape)
            if observer is not None and t is not None:
                observer.derived(node, t)
            known[node] = t
    return [known.get(node) for node in outputs]


def _transposed_pull(node: Node, tangents: list[Array | None], see: Callable[[Node], Array]) -> Any:
    """Forward mode for an op with only a reverse rule. That rule is linear, g -> Jᵀg, so its own pullback is J."""
    wanted = [t is not None for t in tangents]
    specs = node.params["specs"] if node.dtype is BUNDLE else [node]
    with Tag() as tag:
        seeds = {i: watch(filled(x.shape, 0, x.dtype), tag) for i, x in enumerate(specs) if x.dtype.kind == "f"}
        g = Parts({i: wrap(seed) for i, seed in seeds.items()}) if node.dtype is BUNDLE else wrap(seeds[0])
        results = node.op.pull(g, see(node), [*map(see, node.inputs)], wanted, **node.params)
        moving = [i for i, result in enumerate(results) if wanted[i] and result is not None]
        outputs = [as_node(sum_to(results[i], node.inputs[i])) for i in moving]
    reached = reverse(tag, outputs, [tangents[i] for i in moving], set(seeds.values()))
    parts = Parts({i: reached[seed] for i, seed in seeds.items() if seed in reached})
    return parts if node.dtype is BUNDLE else parts.get(0)
