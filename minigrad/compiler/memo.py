"""Remember the newest tapes by their graph, so that building an equal one again costs only its tracing."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from minigrad.core.graph import Node
from minigrad.ops.base import OPS
from minigrad.ops.pointwise import Elementwise
from minigrad.transforms.tracing import Graph

T = TypeVar("T")
REMEMBERED = 32  # tapes
CONSTANT_BYTES = 1 << 18  # in a graph; one with more is not remembered, since that would keep its data alive

_newest: dict[Any, Any] = {}


class _Unique(Exception):
    """The graph is not to be compared with others."""


@contextmanager
def _without_collections() -> Iterator[None]:
    """Planning makes many objects and little garbage, so Python's collector would take a third of its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_collections()
def remembered(graph: Graph, purpose: Any, build: Callable[[], T]) -> T:
    """What `build()` gave for an equal graph and purpose, or else what it gives now."""
    try:
        key = purpose, _Describer().graph(graph)
    except _Unique:
        return build()
    return by_name(key, build)


def by_name(key: Hashable, build: Callable[[], T]) -> T:
    """What `build()` gave for an equal key, if that was recent, or else what it gives now."""
    _newest[key] = built = _newest.pop(key, None) or build()
    for old in list(_newest)[:-REMEMBERED]:
        _newest.pop(old, None)
    return built


class _Describer:
    """Turns a graph into nested tuples, which are equal only if the graphs compute the same."""

    def __init__(self) -> None:
        self.constant_bytes = 0

    def graph(self, graph: Graph) -> tuple[Any, ...]:
        numbers = {node: number for number, node in enumerate(graph.inputs + graph.nodes)}
        name = lambda x: numbers[x] if x in numbers else self.constant(x)
        nodes = [(self.op(x), *map(name, x.inputs), *map(self.parameter, x.params.values())) for x in graph.nodes]
        return tuple((x.shape, x.dtype) for x in graph.inputs), tuple(nodes), tuple(map(name, graph.outputs))

    def op(self, node: Node) -> Any:
        if (
            isinstance(node.op, Elementwise)
            and node.op.code is node.op.lower is None
            and OPS.get(node.op.name) is not node.op
        ):
            raise _Unique  # a user's function may read anything
        return node.op

    def parameter(self, value: Any) -> Any:
        if callable(value) and not inspect.isclass(value):
            raise _Unique
        return self.graph(value) if isinstance(value, Graph) else value

    def constant(self, node: Node) -> tuple[Any, ...]:
        value = np.asarray(node.value)
        distinct = value[tuple(slice(None if stride else 1) for stride in value.strides)]
        self.constant_bytes += distinct.nbytes
        if self.constant_bytes > CONSTANT_BYTES:
            raise _Unique
        return node.shape, node.dtype, node.weak, distinct.shape, distinct.tobytes()
