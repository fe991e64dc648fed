"""`vmap`: trace a function on one example, then replay its graph with a batch axis in front of every value."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from minigrad.core.graph import Node, Spec
from minigrad.core.tensor import Tensor, as_tensor, is_parameter, release
from minigrad.ops.shapes import moveaxis, with_batch, with_rank
from minigrad.transforms.tracing import Graph, redo_op, trace
from minigrad.trees import flatten, substituted


def replay_batched(graph: Graph, args: Sequence[Any], batched: Sequence[bool], size: int) -> list[tuple[Tensor, bool]]:
    """Run a graph on arguments of which some have a leading batch axis. Says of each result whether it has one."""
    has_axis = graph.dependents(batched)

    def redo(node: Node, inputs: list[Any]) -> Any:
        if node not in has_axis:
            return redo_op(node, inputs)
        flags = [x in has_axis for x in node.inputs]
        if node.op.batch is not None:
            return node.op.batch(inputs, flags, size, **node.params)
        # Most ops broadcast over leading axes already; the batch axes need only line up.
        rank = max(len(x.shape) for x in node.inputs)
        return redo_op(node, [with_rank(x, rank) if flag else x for x, flag in zip(inputs, flags)])

    return list(zip(graph.replay(args, redo), (node in has_axis for node in graph.outputs)))


def _axis_of_each_leaf(axes: Any, tree: Any, what: str) -> list[int | None]:
    """Spread axes over a tree: each integer or None applies to the whole subtree in its place."""
    if not isinstance(axes, (tuple, list, dict)):
        return [None if axes is None else operator.index(axes)] * len(flatten(tree)[0])
    if isinstance(axes, dict) and isinstance(tree, dict) and axes.keys() == tree.keys():
        pairs = [(axes[key], subtree) for key, subtree in tree.items()]
    elif not isinstance(axes, dict) and isinstance(tree, (tuple, list)) and len(axes) == len(tree):
        pairs = list(zip(axes, tree))
    else:
        raise ValueError(f"vmap: {what} {axes} must have one entry for each of the values it describes")
    return [axis for pair in pairs for axis in _axis_of_each_leaf(*pair, what)]


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Turn a function of one example into a function of a batch, with no loop in Python.

    `in_axes` is the axis to map over, None for an argument shared by all examples, or a tuple of these with one
    entry per argument (nested, for a tree). `out_axes` says where the batch axis goes in the results. Keyword
    arguments are shared.

    >>> vmap(np.dot, in_axes=(0, None))(np.eye(2), np.array([3.0, 4.0]))
    array([3., 4.])
    """

    @wraps(f, updated=())
    def batched_f(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten(args)
        mapped: dict[int, Tensor] = {}
        for i, axis in enumerate(_axis_of_each_leaf(in_axes, args, "in_axes")):
            if axis is not None:
                x = as_tensor(leaves[i])
                if not -x.ndim <= axis < x.ndim:
                    raise ValueError(f"vmap: argument {structure.paths[i]} of shape {x.shape} has no axis {axis}")
                mapped[i] = moveaxis(x, axis, 0)
        sizes = {structure.paths[i]: len(x) for i, x in mapped.items()}
        if len(set(sizes.values())) != 1:
            raise ValueError(f"vmap needs mapped axes of one length, but the lengths by argument are {sizes}")
        size = max(sizes.values())

        def one_example(*examples: Tensor) -> Any:
            shared = [x if i in mapped else _shared(x) for i, x in enumerate(leaves)]
            return f(*structure.build(substituted(shared, mapped, examples)), **kwargs)

        specs = [Spec(x.shape[1:], x.dtype, parameter=is_parameter(leaves[i])) for i, x in mapped.items()]
        traced = trace(one_example, specs)
        flags = [True] * len(mapped) + [False] * len(traced.captured)
        results = replay_batched(traced.graph, [*mapped.values(), *traced.captured], flags, size)
        axes = _axis_of_each_leaf(out_axes, traced.structure.build(y for y, _ in results), "out_axes")
        return traced.structure.build(_placed(y, flag, axis, size) for (y, flag), axis in zip(results, axes))

    return batched_f


def _shared(x: Any) -> Any:
    """A shared array becomes a Tensor, so that a mapped one can index it."""
    return as_tensor(x) if isinstance(x, np.ndarray) and x.dtype.kind in "biuf" else x


def _placed(y: Tensor, batched: bool, axis: int | None, size: int) -> Any:
    if axis is None:
        if batched:
            raise ValueError("vmap: out_axes is None for a result that differs between examples")
        return release(y)
    (y,) = with_batch([y], [batched], size)
    return release(moveaxis(y, 0, normalize_axis_index(axis, y.ndim)))
