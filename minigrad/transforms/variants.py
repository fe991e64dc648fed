"""A variant is one trace of a function, with its guards and its code. `find` is the one way to get one."""

from __future__ import annotations

import dis
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from types import FunctionType, MethodType, TracebackType
from typing import Any, NamedTuple

import numpy as np

from minigrad.core.cells import Cell, Gradient, Parameter, check_training
from minigrad.core.context import current
from minigrad.core.graph import Node, Spec, TraceError, value_of
from minigrad.core.tensor import Tensor, as_node, is_parameter
from minigrad.core.trees import children_of, walk
from minigrad.transforms import cache, claims
from minigrad.transforms.compiled import Compiled
from minigrad.transforms.graphs import Graph
from minigrad.transforms.guards import changes
from minigrad.transforms.guards.arguments import ArgumentGuards, Call, Input, Static
from minigrad.transforms.guards.checks import Check, Guards, Ref
from minigrad.transforms.guards.contents import is_atom
from minigrad.transforms.guards.libraries import is_library, is_our_file
from minigrad.transforms.guards.reach import Reach, tracking
from minigrad.transforms.guards.references import References
from minigrad.transforms.scopes import Switch, set_training
from minigrad.transforms.state import State
from minigrad.transforms.streams import current_stream
from minigrad.transforms.tracing import Trace, commit, is_differentiable, trace

Function = Callable[..., Any]
NODE_BYTES = 400  # roughly, of a node with its tuples
LARGE_ARENA = 1 << 26  # bytes of scratch memory, which should not outlive the function that needs them


class Fetched(NamedTuple):
    """What a check finds for one call. It returns these fields as a plain tuple, which is quicker to make."""

    arrays: list[np.ndarray]  # the values of the arguments' arrays, then of those that the function closes over
    given: list[Any]  # the same as the caller has them: Tensors, arrays or numbers
    read: list[Cell]
    written: list[Cell]
    cleared: list[Cell]
    claimed: list[object]  # the States and parameters behind the written cells
    others: list[Any]  # the States in the result, then the modules whose mode is set


def code_of(f: object) -> object:
    """What a callable is known by before its guards are asked: the code of the function that it is or wraps."""
    while True:
        kind = type(f)
        if kind is MethodType or kind is partial:
            f = f.__func__ if kind is MethodType else f.func  # type: ignore[attr-defined]
        elif "__wrapped__" in getattr(f, "__dict__", ()):
            f = f.__wrapped__  # type: ignore[attr-defined]
        else:
            return f.__code__ if kind is FunctionType else kind  # type: ignore[attr-defined]


def key_of(f: Function, args: tuple[Any, ...], purpose: Hashable) -> Hashable:
    """Where in the cache to look. It need only tell enough calls apart: the guards decide."""
    key = [id(code_of(f)), purpose, current().evaluating]
    for x in args:
        kind = type(x)
        if kind is Static:
            key.append(x.value if type(x.value) in (int, str) else None)
        else:
            key.append(x.shape if kind is np.ndarray or kind is Tensor else None)
    return tuple(key)


def find(
    f: Function, args: tuple[Any, ...], kwargs: dict[str, Any], strict: bool = False
) -> tuple[Variant, Fetched, bool]:
    """The variant for a call, what it needs to run, and whether it was traced just now.

    If `strict`, raise TraceError where compiled code could not stand in for f, and undo what f has changed.
    """
    key = key_of(f, args, strict)
    if found := cache.find(key, f, args, kwargs):
        entry, fetched = found
        if type(entry) is Refusal:
            raise TraceError(entry.message)
        return entry, fetched, False
    call = Call(f, args, kwargs)
    attempt = _trace_strictly(call, key) if strict else Attempt(call).run()
    variant, fetched = attempt.variant(key)
    if attempt.flaw is None:
        cache.add(variant, attempt.guards)
    return variant, fetched, True


class Refusal(cache.Entry):
    """Calls that cannot be compiled, so that `jit="auto"` does not try again."""

    def __init__(self, key: Hashable, check: Check, message: str) -> None:
        super().__init__(key, check)
        self.message = message


def _trace_strictly(call: Call, key: Hashable) -> Attempt:
    for is_first in (True, False):
        attempt = Attempt(call)
        try:
            attempt.run()
            if changed := changes.undo(attempt.reach.watches):
                attempt.flaw = f"it changes {changed[0]}, which compiled code would not do"
            elif attempt.variant(key) and attempt.flaw is None:
                return attempt
            elif is_first and attempt.is_unsettled:  # some library has filled a cache, or a module was imported
                continue
            raise TraceError(attempt.flaw)
        except Exception as error:
            changed = changes.undo(attempt.reach.watches + attempt.hidden_generator)
            if _is_our_fault(error):
                raise
            message = str(error) if isinstance(error, TraceError) else f"{type(error).__name__}: {error}"
            # What a function changes will differ at its next call, so then only its code and types are compared.
            attempt.refuse(key, message, with_values=not changed and attempt.flaw is None)
            raise TraceError(message) from error
    raise AssertionError


def _is_our_fault(error: Exception) -> bool:
    """Whether an error arose in our own code, and not as a refusal that it meant to raise."""
    place: TracebackType | None = error.__traceback__
    while place is not None and place.tb_next is not None:
        place = place.tb_next
    if place is None or not is_our_file((code := place.tb_frame.f_code).co_filename):
        return False
    return dis.opname[code.co_code[place.tb_lasti]] != "RAISE_VARARGS"


class Attempt:
    """One tracing of a call. Its guards are written first, since they must hold what the function *found*."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.reach = reach = Reach()
        self.guards = reach.guards
        self.arguments = ArgumentGuards(reach, call)
        reach.follow(Ref("f", call.f, getattr(call.f, "__name__", "the function")))
        reach.finish()
        self.references = References(self.guards, list(reach.arrays))
        self.hidden_generator = changes.watch_global_generator()
        self.flaw: str | None = None  # why the trace serves this call alone
        self.is_unsettled = False
        self._holds_objects = self._has_strays = False
        self._result: tuple[Variant, Fetched] | None = None

    def _trace(self) -> Trace:
        specs = [Spec(x.shape, x.dtype, x.weak) for x in self.call.nodes.values()]
        f = lambda *arrays: self.call.apply(arrays)
        traced = trace(f, specs, limited=True, buffers=True, effects=True, references=self.references)
        self.modes = [module._training for module, _, _ in traced.switches]
        for module, was_training, _ in traced.switches:  # the call will set them
            set_training(module, was_training)
        return traced

    def run(self) -> Attempt:
        reach = self.reach
        try:
            self.traced = self._trace()
        except BaseException:
            changes.undo(reach.generators.values())
            raise
        changes.refuse_draws(reach.generators.values())
        if reach.unpredictable is not None:
            self.flaw = f"it reads {reach.unpredictable}, which differs from call to call"
        elif any(watch.has_changed() for watch in self.hidden_generator):
            self.flaw = "np.random's global generator moved while it ran"
        elif reach.makes_generator and not self.traced.graph.same_as(self._trace().graph):
            self.flaw = "it differs from call to call, as with random numbers of its own"
        return self

    def variant(self, key: Hashable) -> tuple[Variant, Fetched]:
        """Tie the trace to the guards: each input and each cell is fetched from where the walk met it."""
        if self._result is not None:
            return self._result
        traced, guards, call = self.traced, self.guards, self.call
        graph, closed = self._with_references()
        self._variables: dict[Cell, str] = {}
        inputs = self.arguments.inputs + [one for one, _ in closed]
        given = [call.leaves[i] for i in call.nodes] + [x for _, x in closed]
        written = traced.written + traced.cleared
        claimed = list({id(x): x for x in map(_holder, written)}.values())
        modules = [self._module(switch) for switch in traced.switches]
        states = [self._ref(x) for x in traced.states.values() if x.born < traced.began]
        others = [ref.value for ref in states + modules]
        fetched = Fetched(
            [as_node(x, copy=False).value for x in given],
            given,
            traced.cells,
            traced.written,
            traced.cleared,
            claimed,
            others,
        )
        parts = [
            [one.array for one in inputs],
            [one.given for one in inputs],
            *([self._cell(cell) for cell in cells] for cells in (traced.cells, traced.written, traced.cleared)),
            [self._ref(x).variable for x in claimed],
            [ref.variable for ref in states + modules],
        ]
        for cell, was_none in traced.gradients.items():
            ref = self._ref(cell.tensor)
            guards.require(f"{ref}._grad is {'' if was_none else 'not '}None", ref, of_value=False)
        for probe, value in traced.guards:
            guards.require(
                f"{guards.constant(probe)}() == {guards.constant(value)}", Ref("", None, "a frozen parameter")
            )
            self._has_strays = True

        is_tracked = _is_tracked(traced, given[: len(call.nodes)])
        if not is_tracked:
            graph.drop_rules()
        self._holds_objects = self._has_strays or graph.calls_python() or _returns_objects(traced)
        self._close()
        check = guards.compile(", ".join(f"[{', '.join(part)}]" for part in parts))
        variant = Variant(key, check, traced, graph, guards)
        variant.arguments = len(call.nodes)
        variant.modes = self.modes
        variant.is_tracked = is_tracked
        variant.in_transform = any(isinstance(x, Tensor) and tracking(x.node) == "transform" for x in given)
        variant.holds_objects = self._holds_objects
        traced.check_arguments(list(call.nodes.values()))

        failed = variant.check(call.f, call.args, call.kwargs)
        if self.flaw is None and type(failed) is not tuple:
            self.flaw = f"it changes {variant.name_of(failed)}, which it also reads"
            self.is_unsettled = True
        variant.flaw = self.flaw
        self._result = variant, fetched
        return self._result

    def _with_references(self) -> tuple[Graph, list[tuple[Input, Any]]]:
        """The graph, and for each value that it closes over how to fetch it and what it is now."""
        graph, first = self.traced.graph, len(self.call.nodes)
        closed: list[tuple[Input, Any]] = []
        placeholders: dict[Ref, Node] = {}
        restored: dict[Node, Node] = {}
        nodes: list[Node] = []
        for old, x in zip(graph.inputs[first:], self.traced.closed):
            if x.node in self.references:
                ref, spec, layout = self.references.input_for(x.node)
                if ref not in placeholders:
                    placeholders[ref] = Node(None, spec.shape, spec.dtype)
                    closed.append((Input(ref.variable, ref.variable), ref.value))
                restored[old] = placeholders[ref]
                if layout is not None:
                    view = trace(layout.restore, [spec]).graph
                    view.rewire({view.inputs[0]: placeholders[ref]})
                    nodes += view.nodes
                    restored[old] = view.outputs[0]
                continue
            if x.node not in self.reach.tracked:
                self.flaw = self.flaw or "it reads a tracked Tensor by a way that guards cannot follow"
            ref = self.reach.tracked.get(x.node) or Ref("None", x, "")
            placeholders[Ref("", None, "")] = old
            closed.append((Input(ref.variable, f"{ref}.node.value"), x))
        inputs = [*graph.inputs[:first], *placeholders.values(), *graph.inputs[first + len(self.traced.closed) :]]
        graph = Graph(inputs, nodes + graph.nodes, graph.outputs)
        graph.rewire(restored)
        return graph, closed

    def _ref(self, x: object) -> Ref:
        """Where the walk met a parameter, a State or a module. One that it did not meet, the variant must hold."""
        if id(x) not in self.reach.refs:
            self._has_strays = True
            self.reach.follow(self.guards.load(self.guards.constant(x), x, type(x).__name__))
        return self.reach.refs[id(x)]

    def _module(self, switch: Switch) -> Ref:
        """The caller's module, where the function has set the mode of an argument's copy."""
        original = self.call.originals.get(id(switch.module))
        if original is not None:
            return self.arguments.modules[id(original)]
        ref = self._ref(switch.module)
        if switch.is_first:
            self.reach.in_any_mode.add(ref)
        return ref

    def _cell(self, cell: Cell) -> str:
        if cell not in self._variables:
            ref = self._ref(holder := _holder(cell))
            if holder is not cell:
                if cell in self.traced.written and ref.value.node.order > self.traced.began:
                    self.flaw = self.flaw or "it trains a parameter that it makes"
                ref = self.guards.load(f"{self.guards.constant(type(cell))}({ref})", cell, ref.name)
            self._variables[cell] = ref.variable
        return self._variables[cell]

    def _close(self) -> None:
        if self._holds_objects:  # then an equal object will not do: a callback would go on using the old one
            for expression, x, ref in self.reach.identities:
                if self._has_strays or not isinstance(x, (Tensor, State, np.ndarray)) or not ref.is_argument:
                    self.guards.require(f"id({expression}) == {id(x)}", ref)
        self.reach.close(self.references.shared)

    def refuse(self, key: Hashable, message: str, with_values: bool) -> None:
        if self._result is None:
            self.reach.close(set())
        cache.add(Refusal(key, self.guards.compile(with_values=with_values), message), self.guards)


def _holder(cell: Cell) -> object:
    return cell.tensor if isinstance(cell, (Parameter, Gradient)) else cell


def _is_tracked(traced: Trace, arguments: Sequence[object]) -> bool:
    """Whether a derivative may have to go through a call like this one, which must then be recorded."""
    kinds = [tracking(x.node) if isinstance(x, Tensor) else "nothing" for x in [*arguments, *traced.closed]]
    sources = [kind != "nothing" for kind in kinds]
    sources += [type(cell) is Parameter and is_parameter(cell.tensor) for cell in traced.cells]
    if traced.trains or "transform" in kinds:
        return not traced.trains
    return not traced.graph.dependents(sources, is_differentiable).isdisjoint(traced.graph.outputs)


def _returns_objects(traced: Trace) -> bool:
    """Whether the result is a module with settings or functions of the user's, which its structure holds."""
    if not any(traced.structure.in_container):
        return False
    parts = [x for _, x in walk(traced.structure.build([None] * len(traced.results))) if children_of(x) is None]
    return not all(is_atom(x) or (isinstance(x, FunctionType) and is_library(x)) for x in parts)


class Variant(cache.Entry):
    """A trace that holds none of the objects that it was made with, so that it serves all that pass its check."""

    is_tracked = False  # whether its results may depend on what `backward` or a transform tracks
    in_transform = False  # whether a running derivative tracks one of its inputs
    flaw: str | None = None  # why it serves one call only
    modes: Sequence[bool] = ()  # in which it leaves the modules that it switches
    arguments = 0  # how many of its inputs are those of the arguments

    def __init__(self, key: Hashable, check: Check, traced: Trace, graph: Graph, guards: Guards) -> None:
        super().__init__(key, check)
        self.compiled = Compiled(graph, self.note_size)
        self.notes: dict[Hashable, Any] = {}
        self.nbytes += NODE_BYTES * len(graph.nodes) + graph.constant_bytes()
        self.names, self._of_values = guards.names, guards.of_values
        self._count = len(traced.results)
        self._kept_states = [i for i, x in traced.states.items() if x.born < traced.began]
        made = {i: x.stand_in() for i, x in traced.states.items() if x.born > traced.began}
        empty: Any = {name: [] for name in ("closed", "cells", "written", "cleared", "guards", "switches")}
        self.traced = replace(traced, graph=graph, states=made, gradients={}, **empty)
        self._is_one_array = traced.structure.places == [()] and not traced.states
        self._is_plain = not (traced.positions or traced.cleared or traced.switches or traced.states)

    def note_size(self, nbytes: int, arena_bytes: int) -> None:
        self.nbytes += nbytes
        self.holds_objects |= arena_bytes > LARGE_ARENA
        cache.grow(nbytes)

    def name_of(self, guard: int) -> str:
        return self.names[guard] if guard >= 0 else "the length or the attributes of something"

    def is_about_value(self, guard: int) -> bool:
        return guard < 0 or self._of_values[guard]

    def __call__(self, fetched: Fetched) -> Any:
        """Run the call for which the check gave `fetched`, and return its result."""
        results = self.run(fetched)
        return results[0] if self._is_one_array else self.build(results, fetched)

    def build(self, results: list[Any], fetched: Fetched) -> Any:
        for i, state in zip(self._kept_states, fetched[-1]):
            results[i] = state
        return self.traced.build(results)

    def run(self, fetched: Fetched, record: bool = True) -> list[Any]:
        """The same, with the result as a list of leaves."""
        arrays, _, read, written, _, claimed, _ = fetched
        context = current()
        if claimed:
            claimed = claims.claim(claimed)  # type: ignore[assignment]
        try:
            if self.traced.trains and context.copying:
                check_training("backward() or step()")
            if self.is_tracked and record and (context.recording or self.in_transform):
                return self._run_recorded(Fetched(*fetched))
            if context.scope is not None:
                inputs = arrays + [value_of(cell.read()) for cell in read]
            else:
                inputs = arrays + [cell.array() for cell in read] if read else arrays
                if self._is_plain:
                    outputs = self.compiled.program(*inputs)
                    for cell, array in zip(written, outputs[self._count :]):
                        cell.keep(array)
                    return outputs[: self._count]
            return self._run_with_effects(Fetched(*fetched), self.compiled.program, inputs, value_of)
        finally:
            if claimed:
                claims.release(claimed)

    def _run_recorded(self, fetched: Fetched) -> list[Any]:
        inputs = [as_node(x) for x in fetched.given]  # copies, since a derivative will read them later
        inputs += [cell.read() for cell in fetched.read]
        return self._run_with_effects(fetched, lambda *nodes: self.compiled(nodes), inputs, lambda key: key)

    def _run_with_effects(
        self, fetched: Fetched, code: Callable[..., list[Any]], inputs: list[Any], form: Callable[[Node], Any]
    ) -> list[Any]:
        """Run the code, with its random key in the form of its inputs. Only if that succeeds does anything change."""
        traced, stream = self.traced, current_stream()
        position = stream.take(traced.positions)
        try:
            outputs = code(*inputs, form(position.key().node)) if traced.draws else code(*inputs)
        except BaseException:
            stream.give_back(position, traced.positions)
            raise
        commit(fetched.written, outputs[self._count :], fetched.cleared)
        for module, training in zip(fetched.others[len(self._kept_states) :], self.modes):
            set_training(module, training)
        return outputs[: self._count]
