"""A compiled graph as one op, whose derivatives are compiled graphs in turn."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, TypeVar

from minigrad.core.context import current
from minigrad.core.graph import BACKWARD, Node, Op, Parts, Spec, Tag, apply, live_tags
from minigrad.core.tensor import Array, as_node, as_tensor, release, wrap
from minigrad.ops.base import infer_bundle, unbundle
from minigrad.transforms import forks
from minigrad.transforms.graphs import Derivative, Graph
from minigrad.transforms.tracing import Trace, trace

if TYPE_CHECKING:
    from minigrad.compiler.program import Program

T = TypeVar("T")
Specs = tuple[Spec, ...]


class Compiled:
    """A graph with its machine code and its derivatives, each made at first need.

    `note_size(bytes, arena_bytes)` hears of the memory that each of those takes.
    """

    def __init__(self, graph: Graph, note_size: Callable[[int, int], None] | None = None) -> None:
        self.graph = graph
        self.specs = tuple(Spec(y.shape, y.dtype) for y in graph.outputs)
        self._note_size = note_size
        self._derivatives: dict[Hashable, tuple[Trace, Compiled]] = {}
        self._tracked: dict[Hashable, list[bool]] = {}
        self._program: Program | None = None

    @property
    def program(self) -> Program:  # `cached_property` would hold a lock, which a forked child could never get
        if self._program is None:
            with forks.lock:
                from minigrad.compiler.program import Program

                self._program = Program(self.graph)
            if self._note_size is not None:
                self._note_size(self._program.tape.nbytes, self._program.tape.arena_bytes)
        return self._program

    def __call__(self, inputs: Sequence[Node]) -> list[Array]:
        """Run the graph: as machine code if possible, and as one recorded node if something tracks the inputs."""
        context, tags = current(), live_tags(inputs)
        # Inside another trace the ops join that graph. `backward` alone stops at `no_grad`, so one node cannot serve
        # both it and another derivative.
        is_traced = context.stage or any(x.value is None for x in inputs)
        if is_traced or context.observer or (BACKWARD in tags and len(tags) > 1):
            return [release(y) for y in self.graph.replay([wrap(x) for x in inputs])]
        if not tags:
            return list(self.program(*[x.value for x in inputs]))
        results = unbundle(wrap(apply(CALL, tuple(inputs), {"compiled": self, "specs": self.specs})), self.specs)
        for tag in tags:
            for i, is_tracked in enumerate(self._tracked_outputs(tag, inputs)):
                node = results[i].node
                if not is_tracked and tag in node.tags:
                    results[i] = wrap(node.tagged(tuple(other for other in node.tags if other is not tag)))
        return [release(y) for y in results]

    def _tracked_outputs(self, tag: Tag, inputs: Sequence[Node]) -> list[bool]:
        """Which results would carry the tag, had the ops run one by one."""
        sources = [tag in x.tags for x in inputs]
        key = tag is BACKWARD, *sources
        if key not in self._tracked:
            passes = lambda node: node.dtype.kind in "fO" and not (node.op.stops and node.op.stops(tag))
            reached = self.graph.dependents(sources, passes)
            self._tracked[key] = [y in reached for y in self.graph.outputs]
        return self._tracked[key]

    def derivative(self, key: Hashable, rule: Derivative[T], inputs: Sequence[Array]) -> T:
        """The result of a derivative rule of the graph, which is compiled once for each key."""
        args = [*inputs, *rule.given]
        if key not in self._derivatives:
            traced = trace(lambda *flat: rule.f(flat), [Spec(x.shape, x.dtype) for x in args])
            self._derivatives[key] = traced, Compiled(traced.graph, self._note_size)
        traced, compiled = self._derivatives[key]
        return rule.spread(compiled([as_node(x, copy=False) for x in (*args, *traced.captured)]))


def _pull(
    g: Parts, out: object, inputs: Sequence[Array], wanted: Sequence[bool], compiled: Compiled, specs: Specs
) -> list[Array | None]:
    key = "pull", current().swept is BACKWARD, tuple(wanted), *sorted(g)
    return compiled.derivative(key, compiled.graph.vjp(g, wanted), inputs)


def _push(
    tangents: Sequence[Array | None], out: object, inputs: Sequence[Array], compiled: Compiled, specs: Specs
) -> Parts:
    key = "push", *(tangent is None for tangent in tangents)
    return compiled.derivative(key, compiled.graph.jvp(tangents), inputs)


CALL = Op(
    "jit",
    value=lambda *arrays, compiled, specs: tuple(compiled.program(*arrays)),
    infer=infer_bundle,
    pull=_pull,
    push=_push,
    replay=lambda *inputs, compiled, specs: [as_tensor(y) for y in compiled([*map(as_node, inputs)])],
)
