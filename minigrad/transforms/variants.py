"""A variant is one trace of a function, with its guards and its code: all that a call needs in order to run."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from minigrad.core.cells import Cell, Gradient, Parameter, check_training, keep_value
from minigrad.core.context import current
from minigrad.core.graph import value_of
from minigrad.core.tensor import Array, as_node
from minigrad.core.trees import Structure
from minigrad.transforms import cache, claims
from minigrad.transforms.compiled import Compiled
from minigrad.transforms.graphs import Graph
from minigrad.transforms.guards.checks import Guards, define
from minigrad.transforms.scopes import set_training
from minigrad.transforms.state import State
from minigrad.transforms.streams import current_stream
from minigrad.transforms.taps import NO_TOKEN, Token
from minigrad.transforms.tracing import commit

NODE_BYTES = 400  # roughly, of a node with its tuples
LARGE_ARENA = 1 << 26  # bytes of scratch memory, which should not outlive the function that needs them


class Fetched(NamedTuple):
    """What a check finds for one call. It returns these fields as a plain tuple, which is quicker to make."""

    arrays: list[np.ndarray]  # the values of the arguments' arrays, then of those that the function closes over
    given: list[object]  # the same as the caller has them: Tensors, arrays or numbers
    objects: list[Any]  # the parameters, States and modules that the call reads, changes or returns
    changed: list[object]  # those of them whose cells it writes


class Place(NamedTuple):
    """A cell, by its kind and by where its State or its parameter stands among the fetched objects."""

    kind: type[Cell]
    number: int

    def cell(self, objects: Sequence[Any]) -> Cell:
        x = objects[self.number]
        return Parameter(x) if self.kind is Parameter else Gradient(x) if self.kind is Gradient else x


@dataclass
class Signature:
    """How a graph is tied to a call. It is a `Trace` with numbers in the place of the user's objects.

    The inputs are the fetched arrays, then `read`, then a random key if it `draws`. The outputs are the leaves of the
    result, then `written`, then for each of the gradients in `unused` whether it is to be None after all.
    """

    structure: Structure  # of the result
    arguments: int  # how many of the fetched arrays are the arguments'
    read: list[Place]
    written: list[Place]
    cleared: list[Place]
    modes: dict[int, bool]  # in which it leaves modules, by their numbers
    draws: bool
    positions: int
    trains: bool
    is_tracked: bool  # whether a derivative may have to go through a call
    in_transform: bool  # whether that is one that `no_grad` does not stop
    unused: list[Place] = field(default_factory=list)
    old_states: dict[int, int] = field(default_factory=dict)  # in the result: by leaf, the object's number
    new_states: dict[int, State] = field(default_factory=dict)  # in the result: by leaf, one of the same kind


class Variant(cache.Entry):
    """A trace that holds none of the objects that it was made with, so that it serves all that pass its check."""

    flaw: str | None = None  # why it serves only the call that it was made for

    def __init__(self, key: Hashable, guards: Guards, result: str, graph: Graph, signature: Signature) -> None:
        super().__init__(key, guards.compile(result))
        self.signature = signature
        self.evaluating = current().evaluating
        self.guards = guards.subjects
        self.compiled = Compiled(graph, self.note_size)
        self.notes: dict[Hashable, Any] = {}
        self.nbytes += NODE_BYTES * len(graph.nodes) + graph.constant_bytes()
        self._count = len(signature.structure.places)
        self._run_plainly = _plain_run(signature)
        has_states = signature.old_states or signature.new_states
        self.is_one_array = signature.structure.places == [()] and not has_states

    def note_size(self, nbytes: int, arena_bytes: int = 0) -> None:
        """Hear of machine code that was made for it."""
        self.nbytes += nbytes
        self.holds_objects |= arena_bytes > LARGE_ARENA
        cache.grow(nbytes)

    def __call__(self, fetched: Fetched) -> Any:
        """Run the call for which the check gave `fetched`, and return its result."""
        results = self.run(fetched)
        return results[0] if self.is_one_array else self.build(results, fetched[2])

    def build(self, results: list[Any], objects: Sequence[object]) -> Any:
        """The result as a tree. A State from outside is itself there, and one that the function made is made anew."""
        for leaf, number in self.signature.old_states.items():
            results[leaf] = objects[number]
        for leaf, like in self.signature.new_states.items():
            results[leaf] = like.holding(results[leaf])
        return self.signature.structure.build(results)

    def run(self, fetched: Fetched, may_record: bool = True) -> list[Array]:
        """Read the cells, run the code, and write. Returns the leaves of the result."""
        arrays, _, objects, changed = fetched
        signature, context = self.signature, current()
        claim = claims.claim(changed) if changed else None
        try:
            if signature.trains and context.copying:
                check_training("backward() or step()")
            is_recorded = signature.is_tracked and may_record and (context.recording or signature.in_transform)
            if not is_recorded and context.scope is None and self._run_plainly and self.flaw is None:
                return self._run_plainly(self.compiled.program, arrays, objects)
            return self._run_in_general(Fetched(*fetched), is_recorded)
        finally:
            if claim:
                claims.release(claim)

    def _run_in_general(self, fetched: Fetched, is_recorded: bool) -> list[Array]:
        """The same by way of the cells' own methods, so that a sandbox sees it. Only a success changes anything."""
        signature, objects = self.signature, fetched.objects
        nodes = [place.cell(objects).read() for place in signature.read]
        if is_recorded:  # a derivative will read the arrays later, so they are copied
            inputs = [*map(as_node, fetched.given), *nodes]
            outputs = _run_with_key(lambda *inputs: self.compiled(inputs), inputs, signature, as_array=False)
        else:
            outputs = _run_with_key(self.compiled.program, [*fetched.arrays, *map(value_of, nodes)], signature)
        written = [place.cell(objects) for place in signature.written]
        unused = compress(signature.unused, outputs[self._count + len(written) :])
        commit(written, outputs[self._count :], [place.cell(objects) for place in (*signature.cleared, *unused)])
        for number, training in signature.modes.items():
            set_training(objects[number], training)
        return outputs[: self._count]


_READ = {
    Token: "NO_TOKEN",
    State: "objects[{}]._array",
    Parameter: "objects[{}].node.value",
    Gradient: "objects[{}].stored_grad()",
}
_WRITE = {
    Token: "pass",
    State: "state = objects[{0}]; state._array = outputs[{1}]; state.writes += 1",
    Parameter: "keep_value(objects[{0}], outputs[{1}])",
    Gradient: "objects[{0}]._grad = outputs[{1}]",
}


def _plain_run(signature: Signature) -> Callable[..., list[Array]] | None:
    """The usual call, written out as Python. A loop over the cells would cost as much as a small step does."""
    if signature.modes or signature.unused:
        return None
    count = len(signature.structure.places)
    inputs = ["*arrays", *(_READ[kind].format(number) for kind, number in signature.read)]
    lines = [f"outputs = program({', '.join(inputs)})"]
    if signature.positions:
        lines = [f"outputs = run_with_key(program, [{', '.join(inputs)}], signature)"]
    lines += [_WRITE[kind].format(number, count + i) for i, (kind, number) in enumerate(signature.written)]
    lines += [f"objects[{number}]._grad = None" for _, number in signature.cleared]
    lines += [f"return outputs[:{count}]" if signature.written else "return outputs"]
    source = "def run(program, arrays, objects):\n" + "".join(f"    {line}\n" for line in lines)
    return define(
        "run",
        source,
        {"keep_value": keep_value, "run_with_key": _run_with_key, "signature": signature, "NO_TOKEN": NO_TOKEN},
    )


def _run_with_key(
    code: Callable[..., list[Any]], inputs: list[Any], signature: Signature, as_array: bool = True
) -> list[Array]:
    """Run code that takes positions from the random stream, and give them back if it fails."""
    stream = current_stream()
    position = stream.take(signature.positions)
    try:
        if not signature.draws:
            return code(*inputs)
        key = position.key().node
        return code(*inputs, value_of(key) if as_array else key)
    except BaseException:
        stream.give_back(position, signature.positions)
        raise
