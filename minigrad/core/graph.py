"""The one data structure: a DAG of tensor operations, and the rule for what gets recorded in it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from minigrad.core.context import Context, current

Shape = tuple[int, ...]
Value = np.ndarray | np.generic | tuple[np.ndarray, ...]  # a tuple for an op with several results


class TraceError(TypeError):
    """Python asked for a value that is not known while `jit`, `vmap` or a compiled `scan` traces."""


@dataclass(eq=False, repr=False)
class Op:
    """Everything the engine knows about one primitive. Only the first three fields are required.

    value(*arrays, **params)                 the result, in NumPy; None for an op that exists only in traces
    infer(*nodes, **params)                  its (shape, dtype), without computing it
    pull(g, out, inputs, wanted, **params)   reverse mode: one cotangent per input, None for zero
    push(tangents, out, inputs, **params)    forward mode; by default, the transpose of `pull`
    batch(inputs, batched, size, **params)   the op over a leading batch axis; by default the op itself, so
                                             parameters count axes from the end
    code                                     for the compiler: the op as a function of other ops, or else
    lower(to, *views, **params)              its steps; for an elementwise op, its expression in a kernel
    replay(*inputs, **params)                how a stored graph redoes the op, where that is not just applying it
    stops(tag)                               whether the op hides its inputs from that tag

    Rules are written in NumPy's functions, so they run on plain arrays, and on Tensors when they must be recorded.
    """

    name: str
    value: Any
    infer: Any
    pull: Any = None
    push: Any = None
    batch: Any = None
    code: Any = None
    lower: Any = None
    replay: Any = None
    stops: Callable[[Tag], bool] | None = None

    def __repr__(self) -> str:
        return self.name


class Tag:
    """Marks what depends on the inputs of one running transform. An op is recorded if an input has a live tag."""

    __slots__ = ("differentiates", "live")

    def __init__(self, differentiates: bool = True) -> None:
        self.differentiates = differentiates  # false for a tag that only watches, as when drawing
        self.live = True

    def __enter__(self) -> Tag:
        return self

    def __exit__(self, *exception: object) -> None:
        self.live = False


BACKWARD = Tag()  # the tag of parameters: it never ends, but `no_grad` suspends it


class Spec(NamedTuple):
    """What is known of a value while it is traced."""

    shape: Shape
    dtype: np.dtype
    weak: bool = False
    parameter: bool = False


clock = itertools.count()
NO_PARAMS: dict[str, Any] = {}


class Node:
    """One value, and how it was made. Nodes point only at their inputs, so a graph has no reference cycle."""

    __slots__ = (
        "dtype", "inputs", "memory_order", "name", "op", "order", "owner", "params", "shape", "tags", "value", "weak",
        "whole",
    )  # fmt: skip
    memory_order: tuple[int, ...]  # only on a traced node, once `ops.views` has inferred how NumPy would lay it out
    # Only on the result of a composite, for pictures and export: its name, its first argument, and all its arguments
    # and keywords if an observer was there to need them.
    whole: tuple[str, Node, tuple[tuple[Any, ...], dict[str, Any]] | None]

    def __init__(
        self,
        value: Value | None,
        shape: Shape,
        dtype: np.dtype,
        weak: bool = False,
        tags: tuple[Tag, ...] = (),
        op: Op | None = None,
        inputs: tuple[Node, ...] = (),
        params: dict[str, Any] = NO_PARAMS,
    ) -> None:
        self.value: Any = value  # None while traced
        self.shape = shape
        self.dtype = dtype
        self.weak = weak  # stands for a Python number, which adopts the dtype of what it meets
        self.tags = tags
        self.op: Any = op  # None on a leaf
        self.inputs = inputs
        self.params = params
        self.order = next(clock)  # inputs are older than their results: sorting by age is a topological sort
        self.name: str | None = None
        self.owner: Any = None  # on a parameter, a weak reference to the Tensor that receives `.grad`

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype, self.weak, self.owner is not None)

    def tagged(self, tags: tuple[Tag, ...]) -> Node:
        """A twin with other tags, to use in this node's place: a node's own never change."""
        twin = Node(self.value, self.shape, self.dtype, self.weak, tags, self.op, self.inputs, self.params)
        if (observer := current().observer) is not None and self.op is not None:
            observer.made(twin)
        return twin


class Frozen(Node):
    """The value of a frozen parameter. It is a constant to every derivative, but may change before the next call."""

    __slots__ = ("handle",)
    handle: Callable[[], Any]  # a weak reference to its Tensor


def live_tags(nodes: Iterable[Node]) -> tuple[Tag, ...]:
    """The tags that track any of the nodes now."""
    recording = current().recording
    tags = {tag: None for node in nodes for tag in node.tags if tag.live and (recording or tag is not BACKWARD)}
    return tuple(tags)


def is_traced(node: Node) -> bool:
    """Whether Python may not read the value. Under a trace that holds for parameters too: they change later."""
    if node.value is None:
        return True
    return current().stage is not None and (type(node) is Frozen or any(tag.live for tag in node.tags))


_LEAKED = "a Tensor traced by jit, vmap or scan was used after its trace ended; return it instead"


def value_of(node: Node) -> Any:
    """A node's value, outside any trace."""
    if node.value is None:
        raise TraceError(_LEAKED)
    return node.value


# Ops with several results (a scan, a compiled call) give one node of this dtype, from which others pick.
BUNDLE = np.dtype(object)


class Parts(dict[int, Any]):
    """The derivative of an op with several results: result number -> array, absent where it is zero."""

    def __add__(self, other: Parts) -> Parts:
        for index, part in other.items():  # in place: every Parts belongs to one sweep, and copies would be quadratic
            self[index] = self[index] + part if index in self else part
        return self


class Patch(NamedTuple):
    """A cotangent that is zero outside a small part. Spelled out, each would cost as much as the whole array."""

    values: Any
    add_to: Callable[[Any], Any]  # gives a full cotangent plus this one


# `Node(...)` in two steps, which CPython runs faster by a tenth of an op's time.
_new, _init = object.__new__, Node.__init__


def apply(op: Op, inputs: tuple[Node, ...], params: dict[str, Any] = NO_PARAMS, weak: bool = False) -> Node:
    """Run an op, or put it off under a trace. The node remembers its inputs only if something tracks them."""
    context = current()
    tags: tuple[Tag, ...] = ()
    values = []
    ordinary = context.stage is None  # worth a shortcut: known values, and one live tag at most
    for node in inputs:
        values.append(value := node.value)
        if value is None:
            ordinary = False
        elif node.tags and node.tags is not tags:
            if len(node.tags) > 1 or not node.tags[0].live or (tags and tags != node.tags):
                ordinary = False
            tags = node.tags
    if not ordinary:
        tags = live_tags(inputs)
        if op.value is None or any(map(is_traced, inputs)):
            return _put_off(op, inputs, params, weak, tags, context)
    elif not context.recording and BACKWARD in tags:
        tags = ()

    value = op.value(*values, **params) if params else op.value(*values)
    shape, dtype = ((), BUNDLE) if type(value) is tuple else (value.shape, value.dtype)
    if tags and (op.stops is not None or dtype.kind != "f"):
        tags = _passing(tags, op, dtype)
    if not tags:
        inputs, params = (), NO_PARAMS
    node = _new(Node)
    _init(node, value, shape, dtype, weak, tags, op, inputs, params)
    if context.observer is not None:
        context.observer.made(node)
    return node


def _put_off(
    op: Op, inputs: tuple[Node, ...], params: dict[str, Any], weak: bool, tags: tuple[Tag, ...], context: Context
) -> Node:
    if context.stage is None:
        raise TraceError(_LEAKED)
    context.stage()
    shape, dtype = op.infer(*inputs, **params)
    node = Node(None, shape, dtype, weak, _passing(tags, op, dtype), op, inputs, params)
    if context.observer is not None:
        context.observer.made(node)
    if not context.recording and op is not NO_BACKWARD and dtype is not BUNDLE:
        return apply(NO_BACKWARD, (node,), weak=weak)  # a stored graph must remember where `no_grad` was on
    return node


def _passing(tags: tuple[Tag, ...], op: Op, dtype: np.dtype) -> tuple[Tag, ...]:
    """The tags that go on to an op's result. Integers and booleans have no derivative."""
    if op.stops is None and dtype.kind in "fO":
        return tags
    stops = op.stops or attrgetter("differentiates")
    return tuple(tag for tag in tags if not stops(tag))


def _identity(name: str, stops: Callable[[Tag], bool] | None = None) -> Op:
    return Op(
        name,
        value=lambda x: x,
        infer=lambda x: (x.shape, x.dtype),
        pull=lambda g, out, inputs, wanted: [g],
        push=lambda tangents, out, inputs: tangents[0],
        code=lambda x: x,
        stops=stops,
    )


IDENTITY = _identity("identity")
STOP_GRADIENT = _identity("stop_gradient", stops=attrgetter("differentiates"))
NO_BACKWARD = _identity("no_grad", stops=lambda tag: tag is BACKWARD)


def ancestors(outputs: Iterable[Node], expand: Callable[[Node], bool] = lambda node: True) -> list[Node]:
    """The outputs and all they were made from, inputs first. The walk stops at nodes that `expand` rejects."""
    seen = set(outputs)
    stack = list(seen)
    while stack:
        node = stack.pop()
        if expand(node):
            for parent in node.inputs:
                if parent not in seen:
                    seen.add(parent)
                    stack.append(parent)
    return sorted(seen, key=attrgetter("order"))
