"""A compiled graph as one op, whose derivatives are compiled graphs in turn."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from minigrad.core.context import current
from minigrad.core.graph import BACKWARD, Node, Op, Parts, Spec, Tag, apply, live_tags
from minigrad.core.tensor import as_node, as_tensor, release, wrap
from minigrad.ops.base import infer_bundle, unbundle
from minigrad.transforms import forks
from minigrad.transforms.graphs import Graph
from minigrad.transforms.tracing import Trace, trace

if TYPE_CHECKING:
    from minigrad.compiler.program import Program


class Compiled:
    """A graph with its machine code and its derivatives, each made at first need."""

    def __init__(self, graph: Graph, note_size: Callable[[int, int], None] | None = None) -> None:
        self.graph = graph
        self._note_size = note_size
        self.specs = tuple(Spec(y.shape, y.dtype) for y in graph.outputs)
        self.derivatives: dict[Any, tuple[Trace, Compiled]] = {}
        self.tracked: dict[Any, list[bool]] = {}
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

    def __call__(self, inputs: Sequence[Node]) -> list[Any]:
        """Run the graph: as machine code if possible, and as one recorded node if something tracks the inputs."""
        mode, tags = current(), live_tags(inputs)
        # Inside another trace the ops join that graph. `backward` alone stops at `no_grad`, so one node cannot serve
        # both it and another derivative.
        if mode.stage or mode.observer or (BACKWARD in tags and len(tags) > 1) or any(x.value is None for x in inputs):
            return [release(y) for y in self.graph.replay([wrap(x) for x in inputs])]
        if not tags:
            return self.program(*[x.value for x in inputs])
        params = {"compiled": self, "specs": self.specs}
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

    def derivative(self, key: Any, f: Callable[..., list[Any]], args: Sequence[Any]) -> list[Any]:
        """`f(*args)`, compiled once for each key."""
        if key not in self.derivatives:
            traced = trace(f, [Spec(x.shape, x.dtype) for x in args])
            self.derivatives[key] = traced, Compiled(traced.graph)
        traced, compiled = self.derivatives[key]
        return compiled([as_node(x, copy=False) for x in (*args, *traced.captured)])


def _pull(g: Parts, out: Any, inputs: Any, wanted: Any, compiled: Compiled, specs: Any) -> list[Any]:
    n, seeded, moving = len(inputs), sorted(g), [i for i, want in enumerate(wanted) if want]
    key = "pull", current().swept is BACKWARD, tuple(moving), tuple(seeded)
    pull = lambda *flat: compiled.graph.pull(flat[:n], moving, seeded, flat[n:])
    found = dict(zip(moving, compiled.derivative(key, pull, [*inputs, *(g[i] for i in seeded)])))
    return [*map(found.get, range(n))]


def _push(tangents: Any, out: Any, inputs: Any, compiled: Compiled, specs: Any) -> Parts:
    n, moving = len(inputs), [i for i, t in enumerate(tangents) if t is not None]
    floats = [i for i, spec in enumerate(specs) if spec.dtype.kind == "f"]
    push = lambda *flat: compiled.graph.push(flat[:n], dict(zip(moving, flat[n:])), floats)[1]
    return Parts(zip(floats, compiled.derivative(("push", *moving), push, [*inputs, *(tangents[i] for i in moving)])))


CALL = Op(
    "jit",
    value=lambda *arrays, compiled, specs: tuple(compiled.program(*arrays)),
    infer=infer_bundle,
    pull=_pull,
    push=_push,
    replay=lambda *inputs, compiled, specs: [as_tensor(y) for y in compiled([*map(as_node, inputs)])],
)
