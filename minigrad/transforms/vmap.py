"""`vmap`: trace a function on one example, then replay its graph with a batch axis in front of every value."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from minigrad.core.context import using
from minigrad.core.graph import BUNDLE, Node, Spec
from minigrad.core.tensor import Array, Tensor, as_tensor, copy_of, is_parameter, redo, release
from minigrad.core.trees import children_of, flatten, substituted
from minigrad.ops.shapes import moveaxis, with_batch, with_rank
from minigrad.transforms.effects import bind
from minigrad.transforms.graphs import Graph
from minigrad.transforms.guards import fixed_generators
from minigrad.transforms.state import State
from minigrad.transforms.streams import current_stream
from minigrad.transforms.taps import TOKEN, join_tokens, split_token
from minigrad.transforms.tracing import Trace, commit, trace

Axes = int | None | tuple["Axes", ...] | list["Axes"] | dict[Any, "Axes"]

# Each enclosing loop asks again, so without this the work would double with every level of nesting.
_BATCHED_OUTPUTS: WeakKeyDictionary[Graph, dict[tuple[bool, ...], list[bool]]] = WeakKeyDictionary()


def replay_batched(
    graph: Graph, args: Sequence[Array], batched: Sequence[bool], size: int
) -> list[tuple[Tensor, bool]]:
    """Run a graph on arguments of which some have a leading batch axis. Says of each result whether it has one."""
    has_axis = set(itertools.compress(graph.inputs, batched))

    def redo_batched(node: Node, inputs: list[Tensor]) -> Any:
        flags = [x in has_axis for x in node.inputs]
        if not any(flags):
            return redo(node, inputs)
        if node.op.batch is not None:
            result = node.op.batch(inputs, flags, size, **node.params)
        else:  # most ops broadcast over leading axes already; the batch axes need only line up
            rank = max(len(x.shape) for x in node.inputs)
            result = redo(node, [with_rank(x, rank) if flag else x for x, flag in zip(inputs, flags)])
        if node.dtype is BUNDLE or result.ndim > len(node.shape):  # some results of a loop may have none
            has_axis.add(node)
        return result

    outputs = graph.replay(args, redo_batched)
    return [(y, node in has_axis) for y, node in zip(outputs, graph.outputs)]


def batched_outputs(graph: Graph, batched: Sequence[bool]) -> list[bool]:
    """Which results of a graph would have a batch axis, if the chosen inputs had."""
    known = _BATCHED_OUTPUTS.setdefault(graph, {})
    if (key := tuple(batched)) not in known:
        specs = [Spec((2,) * has + x.shape, x.dtype) for x, has in zip(graph.inputs, batched)]
        outputs = trace(lambda *args: [y for y, _ in replay_batched(graph, args, batched, 2)], specs).results
        known[key] = [len(y.shape) > len(one.shape) for y, one in zip(outputs, graph.outputs)]
    return list(known[key])


def run_batched(
    graph: Graph, args: Sequence[Array], batched: Sequence[bool], size: int, wanted: Iterable[bool]
) -> list[Tensor]:
    """`replay_batched`, where the wanted results get a batch axis even if all examples share them."""
    results = replay_batched(graph, args, batched, size)
    return with_batch([y for y, _ in results], [has or not want for (_, has), want in zip(results, wanted)], size)


def _axis_of_each_leaf(axes: Axes, tree: Any, what: str) -> list[int | None]:
    """Spread axes over a tree: each integer or None applies to the whole subtree in its place."""
    _check_axes(axes, tree, what)

    def axis_at(place: tuple[Any, ...]) -> int | None:
        axis, part = axes, tree
        for key in place:
            if not isinstance(axis, (tuple, list, dict)):
                break
            children = children_of(part) or {}
            axis = axis[key] if isinstance(axis, dict) else axis[list(children).index(key)]
            part = children[key]
        return None if axis is None else operator.index(axis)  # type: ignore[arg-type]

    return [axis_at(place) for place in flatten(tree, states=True)[1].places]


def _check_axes(axes: Axes, tree: Any, what: str) -> None:
    if isinstance(axes, dict) and isinstance(tree, dict) and axes.keys() == tree.keys():
        pairs = [(axes[key], subtree) for key, subtree in tree.items()]
    elif isinstance(axes, (tuple, list)) and isinstance(tree, (tuple, list)) and len(axes) == len(tree):
        pairs = list(zip(axes, tree))
    elif isinstance(axes, (tuple, list, dict)):
        raise ValueError(f"vmap: {what} {axes} must have one entry for each of the values it describes")
    else:
        return
    for pair in pairs:
        _check_axes(*pair, what)


def vmap(f: Callable[..., Any], in_axes: Axes = 0, out_axes: Axes = 0) -> Callable[..., Any]:
    """Turn a function of one example into a function of a batch, with no loop in Python.

    `in_axes` is the axis to map over, None for an argument shared by all examples, or a tuple of these with one
    entry per argument (nested, for a tree). `out_axes` says where the batch axis goes in the results. Keyword
    arguments are shared, and so are a module's States, unless `tree_map` has stacked them. Each example draws random
    numbers of its own.

    >>> vmap(np.dot, in_axes=(0, None))(np.eye(2), np.array([3.0, 4.0]))
    array([3., 4.])
    """
    return mapping(f, in_axes, out_axes, effects=True, may_loop=True)


def mapping(
    f: Callable[..., Any], in_axes: Axes = 0, out_axes: Axes = 0, effects: bool = False, may_loop: bool = False
) -> Callable[..., Any]:
    """`vmap`; or without `effects` the same for the engine's own use, which takes no place in the random stream.

    `may_loop` allows `control/examples.py`. A Jacobian does not, since its examples share their values.
    """

    @wraps(f, updated=())
    def batched_f(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten(args, states=True)
        axes = _axis_of_each_leaf(in_axes, args, "in_axes")
        mapped: dict[int, Tensor] = {}
        for i, (x, axis) in enumerate(zip(leaves, axes)):
            if axis is not None and not (isinstance(x, State) and structure.in_container[i] and not x.stacked):
                x = x.value if isinstance(x, State) else as_tensor(x)
                if not -x.ndim <= axis < x.ndim:
                    raise ValueError(f"vmap: argument {structure.paths[i]} of shape {x.shape} has no axis {axis}")
                mapped[i] = moveaxis(x, axis, 0)
        sizes = {structure.paths[i]: len(x) for i, x in mapped.items()}
        if len(set(sizes.values())) != 1:
            raise ValueError(f"vmap needs mapped axes of one length, but the lengths by argument are {sizes}")
        size = max(sizes.values())
        rows: dict[int, State] = {}  # for each mapped State, the State that one example has

        def one_example(*examples: Tensor) -> Any:
            rows.update({i: leaves[i].holding(x) for i, x in zip(mapped, examples) if isinstance(leaves[i], State)})
            shared = [x if i in mapped else _shared(x) for i, x in enumerate(leaves)]
            own = [rows.get(i, x) for i, x in zip(mapped, examples)]
            result = f(*structure.build(substituted(shared, mapped, own)), **kwargs)
            return result, {i: row.value for i, row in rows.items() if row.writes}

        specs = [Spec(x.shape[1:], x.dtype, parameter=is_parameter(leaves[i])) for i, x in mapped.items()]
        with using(copying="vmap"), fixed_generators(f, args, kwargs) if effects else nullcontext():
            traced = trace(one_example, specs, effects=effects)
        position = current_stream().take(effects)
        key = position.child(np.arange(size)) if traced.draws else None
        results = _run_on_batch(traced, list(mapped.values()), key, size, may_loop and isinstance(out_axes, int))
        result, changed = traced.build(y for y, _ in results)
        places = _axis_of_each_leaf(out_axes, result, "out_axes") + [axes[i] for i in changed]
        places = [None if i in traced.states and not results[i][1] else axis for i, axis in enumerate(places)]
        result, changed = traced.build(_placed(y, flag, axis, size) for (y, flag), axis in zip(results, places))
        commit([leaves[i] for i in changed], changed.values())
        return result

    return batched_f


def _run_on_batch(
    traced: Trace, args: list[Tensor], key: Tensor | None, size: int, may_loop: bool
) -> list[tuple[Tensor, bool]]:
    """Run the trace of one example on batched arguments, and write the States that all examples share."""
    from minigrad.transforms.control.examples import run_by_examples  # here, since loops are batched by this file

    has_axes: list[bool] = []

    def replay(graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        flags = [i < len(args) or x is key for i, x in enumerate(inputs)]
        has_states = traced.states or len(graph.outputs) > len(traced.results)
        if may_loop and not has_states and (results := run_by_examples(graph, inputs, flags, size)):
            has_axes.extend([True] * len(results))
            return results
        if TOKEN in traced.written:  # each example has its own token of the taps
            read = len(args) + len(traced.closed) + traced.cells.index(TOKEN)
            inputs = substituted(inputs, [read], [split_token(inputs[read], size)])
            flags[read] = True
        outputs = replay_batched(graph, inputs, flags, size)
        if TOKEN in traced.written:
            written = len(traced.results) + traced.written.index(TOKEN)
            outputs[written] = join_tokens(outputs[written][0]), False
        has_axes.extend(has_axis for _, has_axis in outputs)
        if any(has_axes[len(traced.results) :]):
            raise ValueError(
                "vmap: a State that all examples share was assigned a value that differs between them. Reduce over "
                "the batch outside vmap, put the module in evaluation mode, or give each example a State: map over "
                "one as an argument, or stack a module's with tree_map(..., states=True)."
            )
        return [y for y, _ in outputs]

    return list(zip(bind([traced], lambda bodies, cells: bodies[0](args, cells, key, replay)), has_axes))


def as_argument(x: object) -> object:
    """A leaf for a user's function, which may write to it. A parameter stays itself, so that it can be trained."""
    return copy_of(x) if isinstance(x, Tensor) and not is_parameter(x) else x


def _shared(x: object) -> object:
    """A shared array becomes a Tensor, so that a mapped one can index it."""
    return as_tensor(x) if isinstance(x, np.ndarray) and x.dtype.kind in "biuf" else as_argument(x)


def _placed(y: Tensor, batched: bool, axis: int | None, size: int) -> Array:
    if axis is None:
        if batched:
            raise ValueError("vmap: out_axes is None for a result that differs between examples")
        return release(y)
    (y,) = with_batch([y], [batched], size)
    return release(moveaxis(y, 0, normalize_axis_index(axis, y.ndim)))
