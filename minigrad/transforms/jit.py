"""`jit`: trace a function once for each kind of arguments, compile the graph, and call the result."""

from __future__ import annotations

import inspect
import operator
import types
from collections.abc import Callable, Sequence
from functools import update_wrapper
from typing import Any

import numpy as np

from minigrad.compiler import listing, profiling
from minigrad.compiler.fusion import fuse
from minigrad.compiler.program import Program
from minigrad.compiler.simplify import simplify
from minigrad.core.graph import BACKWARD, MODE, NO_BACKWARD, Node, Op, Parts, Spec, Tag, apply, live_tags
from minigrad.core.tensor import Tensor, as_node, as_tensor, release, wrap
from minigrad.ops.arithmetic import stop_gradient
from minigrad.ops.base import infer_bundle, unbundle
from minigrad.snapshots import snapshot
from minigrad.transforms.control import SCAN
from minigrad.transforms.tracing import Graph, Trace, redo_op, trace
from minigrad.trees import flatten, substituted

MAX_VARIANTS = 64  # of one function, kept in memory; planning an evicted one again compiles nothing


class Compiled:
    """A graph with its machine code and its pullbacks, each made at first need."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.specs = tuple(Spec(y.shape, y.dtype) for y in graph.outputs)
        self.pullbacks: dict[Any, tuple[Compiled, list[Tensor]]] = {}
        self.tracked: dict[Any, list[bool]] = {}
        self._program: Program | None = None

    @property
    def program(self) -> Program:  # `cached_property` would hold a lock, which a forked child could never get
        self._program = self._program or Program(self.graph)
        return self._program

    def __call__(self, inputs: Sequence[Node]) -> list[Any]:
        """Run the graph: as machine code if possible, and as one recorded node if something tracks the inputs."""
        mode, tags = MODE.get(), live_tags(inputs)
        # Inside another trace the ops join that graph. `backward` alone stops at `no_grad`, so one node cannot serve
        # both it and another derivative.
        if mode.stage or mode.observer or (BACKWARD in tags and len(tags) > 1) or any(x.value is None for x in inputs):
            return [release(y) for y in self.graph.replay([wrap(x) for x in inputs])]
        if not tags:
            return self.program(*[x.value for x in inputs])
        params = {"compiled": self, "specs": self.specs, "for_backward": BACKWARD in tags}
        results = unbundle(wrap(apply(CALL, tuple(inputs), params)), self.specs)
        for tag in tags:
            for y, tracked in zip(results, self._tracked_outputs(tag, inputs)):
                y.node.tags = tuple(other for other in y.node.tags if tracked or other is not tag)
        return [release(y) for y in results]

    def _tracked_outputs(self, tag: Tag, inputs: Sequence[Node]) -> list[bool]:
        """Which results would carry the tag, had the ops run one by one."""
        key = (tag is BACKWARD, *(tag in x.tags for x in inputs))
        if key not in self.tracked:
            passes = lambda node: node.dtype.kind in "fO" and not (node.op.stops and node.op.stops(tag))
            reached = self.graph.dependents(key[1:], passes)
            self.tracked[key] = [y in reached for y in self.graph.outputs]
        return self.tracked[key]

    def pullback(self, wanted: tuple[bool, ...], seeded: tuple[int, ...], for_backward: bool) -> Any:
        """The compiled function from the inputs and some results' cotangents to the wanted inputs' cotangents."""
        key = (wanted, seeded, for_backward)
        if key not in self.pullbacks:
            graph = _cut_at_no_grad(self.graph) if for_backward else self.graph
            moving = [i for i, want in enumerate(wanted) if want]
            pull = lambda *args: graph.pull(args[: len(wanted)], moving, seeded, args[len(wanted) :])
            traced = trace(pull, [Spec(x.shape, x.dtype) for x in graph.inputs] + [self.specs[i] for i in seeded])
            self.pullbacks[key] = Compiled(traced.graph), traced.captured
        return self.pullbacks[key]


def _cut_at_no_grad(graph: Graph) -> Graph:
    """The graph as `backward` sees it: what was computed under `no_grad` is constant."""

    def redo(node: Node, inputs: list[Any]) -> Any:
        if node.op is SCAN:
            return SCAN.replay(*inputs, **{**node.params, "body": _cut_at_no_grad(node.params["body"])})
        return stop_gradient(inputs[0]) if node.op is NO_BACKWARD else redo_op(node, inputs)

    return trace(lambda *args: graph.replay(args, redo), [Spec(x.shape, x.dtype) for x in graph.inputs]).graph


def _pull(g: Parts, out: Any, inputs: Any, wanted: Any, compiled: Compiled, specs: Any, for_backward: bool) -> Any:
    seeded = tuple(sorted(g))
    pullback, captured = compiled.pullback(tuple(wanted), seeded, for_backward)
    results = iter(pullback([as_node(x, copy=False) for x in (*inputs, *map(g.get, seeded), *captured)]))
    return [next(results) if want else None for want in wanted]


CALL = Op(
    "jit",
    value=lambda *arrays, compiled, specs, for_backward: tuple(compiled.program(*arrays)),
    infer=infer_bundle,
    pull=_pull,
)


class Jitted:
    """A compiled function; see `jit`."""

    def __init__(self, f: Callable[..., Any], static_argnums: int | Sequence[int]) -> None:
        update_wrapper(self, f, updated=())
        self._f = f
        self._static = tuple(map(operator.index, np.atleast_1d(static_argnums)))
        self._variants: dict[Any, tuple[Trace, Compiled]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if MODE.get().observer is not None:  # so that it sees every op, and the user's lines
            _, leaves, _, call = self._bind(args, kwargs)
            leaves, structure = flatten(call(*map(as_tensor, leaves)), buffers=True)
            return structure.build(map(release, leaves))
        traced, compiled, inputs = self._prepare(args, kwargs)
        return traced.structure.build(compiled(inputs))

    def source(self, *args: Any, **kwargs: Any) -> str:
        """The code generated for arguments like these: the kernels, then the order of their calls."""
        return listing.source(self._prepare(args, kwargs)[1].program.tape)

    def profile(self, *args: Any, **kwargs: Any) -> profiling.Profile:
        """A table of the kernels of one call: the time, shapes and ops of each, and your line. It changes no state."""

        def traced() -> tuple[Graph, list[Any]]:
            _, compiled, inputs = Jitted(*self.__reduce__()[1])._prepare(args, kwargs)  # afresh, to see the lines
            return compiled.graph, [x.value for x in inputs]

        return profiling.profile(traced)

    def kernels(self, *args: Any, **kwargs: Any) -> tuple[Graph, list[list[Node]]]:
        """For `draw`: the simplified graph, and its nodes in the groups that each become one call."""
        graph = simplify(self._prepare(args, kwargs)[1].graph)
        return graph, fuse(graph)

    def _bind(self, args: Any, kwargs: Any) -> tuple[Any, list[Any], list[Node], Callable[..., Any]]:
        """Split a call into what selects a variant, its leaves, their nodes, and f as a function of those."""
        if not all(-len(args) <= i < len(args) for i in self._static):
            bound = inspect.signature(self._f).bind(*args, **kwargs)  # it may be named, or left at its default
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
            if not all(-len(args) <= i < len(args) for i in self._static):
                raise TypeError(f"static_argnums={self._static}, but the call has {len(args)} positional argument(s)")
        static = {i % len(args): args[i] for i in self._static}
        dynamic = tuple(None if i in static else x for i, x in enumerate(args)) if static else args
        leaves, structure = flatten((dynamic, kwargs), buffers=True)
        try:
            inputs = [as_node(leaf, copy=False) for leaf in leaves]
            key = (Tensor._thaws, structure.root, *[x.spec for x in inputs], *map(snapshot, static.values()))
            hash(tuple(static.values()))
        except TypeError as error:
            raise TypeError(
                "jit takes trees of arrays and numbers. List any other argument, which must be hashable, in "
                f"static_argnums. ({error})"
            ) from None

        def call(*placeholders: Tensor) -> Any:
            args, kwargs = structure.build(placeholders)
            return self._f(*substituted(args, static, static.values()), **kwargs)

        return key, leaves, inputs, call

    def _prepare(self, args: Any, kwargs: Any) -> tuple[Trace, Compiled, list[Node]]:
        key, leaves, inputs, call = self._bind(args, kwargs)
        variant = self._variants.get(key)
        if variant is None:
            traced = trace(call, [x.spec for x in inputs], limited=True, buffers=True)
            variant = traced, Compiled(traced.graph)
            # A parameter is read anew through its handle; any other captured value belongs to this call alone.
            if all(x.node.owner is not None and x.requires_grad for x in traced.captured):
                self._variants = dict([*self._variants.items(), (key, variant)][-MAX_VARIANTS:])
        captured = [x.node for x in variant[0].captured]
        if MODE.get().stage or live_tags(inputs + captured):  # the values will outlive this call: copy them
            inputs = [as_node(leaf) for leaf in leaves]
        return *variant, inputs + captured

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self._f, self._static)


def jit(f: Callable[..., Any], static_argnums: int | Sequence[int] = ()) -> Jitted:
    """Compile a function of tensor ops into fused numba kernels. `.source(*args)` shows the generated code.

    f is traced once for each combination of shapes, dtypes and static arguments, so it cannot branch on values and
    its side effects happen only then. Parameters that it closes over are read at each call; arrays are frozen.

    >>> jit(lambda x: np.sum(x * x))(np.array([3.0, 4.0]))
    array(25.)
    """
    if not callable(f):
        raise TypeError(f"jit needs a function, not {type(f).__name__}")
    return Jitted(f, static_argnums)
