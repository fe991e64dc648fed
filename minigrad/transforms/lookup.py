"""`find`, the one way to compiled code: take the variant whose guards hold for a call, or else trace a new one."""

from __future__ import annotations

import dis
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, TracebackType
from typing import Any

import numpy as np

from minigrad.core.cells import Cell, Gradient, Parameter
from minigrad.core.context import EAGER, current, using
from minigrad.core.graph import Node, Spec, TraceError, ancestors, clock, value_of
from minigrad.core.tensor import Tensor, as_node, is_parameter, wrap
from minigrad.core.trees import children_of, walk
from minigrad.gradients import unused_flags
from minigrad.transforms import cache
from minigrad.transforms.control.cond import COND
from minigrad.transforms.graphs import Graph
from minigrad.transforms.guards import changes
from minigrad.transforms.guards.arguments import ArgumentGuards, Call, Input, Static
from minigrad.transforms.guards.changes import Watch
from minigrad.transforms.guards.checks import Check, Ref
from minigrad.transforms.guards.contents import is_atom
from minigrad.transforms.guards.instances import own_attributes
from minigrad.transforms.guards.libraries import is_library, is_our_file
from minigrad.transforms.guards.reach import Reach
from minigrad.transforms.guards.references import References
from minigrad.transforms.guards.values import tracking
from minigrad.transforms.scopes import Switch, set_training
from minigrad.transforms.state import State
from minigrad.transforms.taps import TOKEN, Token
from minigrad.transforms.tracing import Trace, is_differentiable, trace
from minigrad.transforms.variants import Fetched, Place, Signature, Variant

Function = Callable[..., Any]


def code_of(f: Any) -> object:
    """What a callable is known by before its guards are asked: the code of the function that it is or wraps."""
    while True:
        kind = type(f)
        if kind is MethodType:
            f = f.__func__
        elif kind is partial:
            f = f.func
        elif "__wrapped__" in (own_attributes(f) or ()):
            f = f.__wrapped__
        else:
            return f.__code__ if kind is FunctionType else kind


def key_of(f: Function, args: Sequence[Any], strict: bool) -> Hashable:
    """Where in the cache to look. It need only tell enough calls apart: the guards decide."""
    key: list[Hashable] = [id(code_of(f)), strict, current().evaluating]
    for x in args:
        kind = type(x)
        if kind is Static:
            key.append(x.value if type(x.value) in (int, str) else None)
        else:
            key.append(x.shape if kind is np.ndarray or kind is Tensor else None)
    return tuple(key)


def find(f: Function, args: tuple[Any, ...], kwargs: dict[str, Any], strict: bool) -> tuple[Variant, Fetched, bool]:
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
    attempt = _trace_strictly(call, key) if strict else Attempt(call, key).run()
    if attempt.flaw is None:
        cache.add(attempt.variant, attempt.guards)
    return attempt.variant, attempt.fetched, True


class Refusal(cache.Entry):
    """Calls that cannot be compiled, so that `jit="auto"` does not try again."""

    def __init__(self, key: Hashable, check: Check, message: str) -> None:
        super().__init__(key, check)
        self.message = message


def _trace_strictly(call: Call, key: Hashable, is_first: bool = True) -> Attempt:
    attempt = Attempt(call, key)
    try:
        attempt.run()
    except Exception as error:
        changed = changes.undo(attempt.watches)
        if _is_our_fault(error):
            raise
        message = str(error) if isinstance(error, TraceError) else f"{type(error).__name__}: {error}"
        attempt.reach.close()
        raise attempt.refusal(message, is_lasting=bool(changed)) from error
    if changed := changes.undo(attempt.watches):
        raise attempt.refusal(f"it changes {changed[0]}, which compiled code would not do", is_lasting=True)
    if attempt.flaw is None:
        return attempt
    if is_first and attempt.is_unsettled:  # a library has filled some cache of its own, or a module was imported
        return _trace_strictly(call, key, is_first=False)
    raise attempt.refusal(attempt.flaw, is_lasting=True)


def _is_our_fault(error: Exception) -> bool:
    """Whether an error arose in our own code, and not as a refusal that it meant to raise."""
    place: TracebackType | None = error.__traceback__
    while place is not None and place.tb_next is not None:
        if place.tb_next.tb_frame.f_code.co_name == "__getattr__":  # the fault is with whoever asked
            break
        place = place.tb_next
    if place is None or not is_our_file((code := place.tb_frame.f_code).co_filename):
        return False
    return dis.opname[code.co_code[place.tb_lasti]] != "RAISE_VARARGS"


class Attempt:
    """One tracing of a call. Its guards are written first, since they must hold what the function *found*."""

    variant: Variant
    fetched: Fetched

    def __init__(self, call: Call, key: Hashable) -> None:
        self.call, self.key = call, key
        self.reach = reach = Reach()
        self.guards = reach.guards
        self.arguments = ArgumentGuards(reach, call)
        reach.start(call.f, self.arguments.static)
        self.references = References(self.guards, list(reach.arrays), reach.only_written())
        self.watches = reach.watches + reach.hazards.unnamed_draws
        self.flaw: str | None = None  # why the trace serves this call alone
        self.is_unsettled = False  # whether that is only that its own guards no longer hold
        self._objects: dict[Ref, int] = {}  # that a call must fetch, with their numbers
        self._in_any_mode: set[Ref] = set()  # modules whose mode the function sets before it matters
        self._token = Ref(self.guards.constant(TOKEN), TOKEN, "tap")
        self._has_unreached = False  # whether the trace depends on something that the walk did not meet

    def run(self) -> Attempt:
        hazards, call = self.reach.hazards, self.call
        try:
            traced = self._trace()
        except BaseException:
            hazards.rewind()
            raise
        hazards.refuse_draws()
        traced.check_arguments(list(call.nodes.values()))
        if hazards.unpredictable is not None:
            self.flaw = f"it reads {hazards.unpredictable}, which differs from call to call"
        elif any(watch.has_changed() for watch in hazards.unnamed_draws):
            self.flaw = "np.random's global generator moved while it ran"
        elif hazards.makes_generator and not traced.graph.same_as(self._trace().graph):
            self.flaw = "it differs from call to call, as with random numbers of its own"
        self._make_variant(traced)
        failed = self.variant.check(call.f, call.args, call.kwargs)
        if self.flaw is None and type(failed) is int:
            self.flaw = f"it changes {self.variant.guards[failed].name}, which it also reads"
            self.is_unsettled = True
            self._refuse_carried_value()
        self.variant.flaw = self.flaw
        return self

    def _refuse_carried_value(self) -> None:
        """Say so now if the function has stored a traced value that its next call would compute with."""

        def stored(watch: Watch) -> list[Node]:
            return [x.node for _, x in walk(watch.read()) if isinstance(x, Tensor) and x.node.value is None]

        if not (holders := [watch for watch in self.watches if stored(watch)]):
            return
        began = next(clock)
        with suppress(TraceError):
            self._trace()
            newer = [node for watch in holders for node in stored(watch) if node.order > began]
            if not any(x.order < began and x.value is None for x in ancestors(newer)):
                return
        changes.undo(self.watches)
        raise TraceError(
            f"the function keeps a traced value in {holders[0].name} for its next call, which compiled code cannot do. "
            "Keep it in an mg.State, or return it and pass it back."
        )

    def refusal(self, message: str, is_lasting: bool) -> TraceError:
        """Remember a refusal. One that `is_lasting` holds for any values, since those differ at every call."""
        cache.add(Refusal(self.key, self.guards.compile(with_values=not is_lasting), message), self.guards)
        return TraceError(message)

    def _trace(self) -> Trace:
        specs = [Spec(x.shape, x.dtype, x.weak) for x in self.call.nodes.values()]
        f = lambda *arrays: self.call.apply(arrays)
        traced = trace(f, specs, limited=True, buffers=True, effects=True, references=self.references)
        for x in traced.closed:
            value_of(x.node)  # which refuses one that an earlier trace has left behind
        self._modes = [switch.module._training for switch in traced.switches]
        for switch in traced.switches:  # it is for the call to set them
            set_training(switch.module, switch.was_training)
        return traced

    def _make_variant(self, traced: Trace) -> None:
        """Tie the trace to the guards: each input and each cell is fetched from where the walk met it."""
        call, guards = self.call, self.guards
        graph, closed = self._with_references(traced)
        inputs = self.arguments.inputs + closed
        signature = self._signature(traced)
        signature.unused = [*map(self._place, _flag_unused(graph, traced))]
        for cell, was_none in traced.gradients.items():
            ref = self._ref(cell.tensor)
            guards.require(f"{ref}._grad is {'' if was_none else 'not '}None", ref, of_value=False)
        for probe, value in traced.guards:
            self._has_unreached = True
            guards.require(f"{guards.constant(probe)}() == {guards.constant(value)}", Ref("", None, "a frozen value"))
        if not signature.is_tracked:
            graph.drop_rules()
        holds_objects = self._has_unreached or graph.calls_python() or _returns_objects(traced)
        if holds_objects:  # then an equal object will not do: a callback would go on using the old one
            self.reach.require_identities(of_arguments=self._has_unreached)
        self.reach.close(self.references.shared, self._in_any_mode, graph.constant_bytes())

        objects = list(self._objects)
        numbers = {number for kind, number in signature.written + signature.cleared if kind is not Token}
        changed = [objects[number] for number in sorted(numbers)]
        lists = [one.array for one in inputs], [one.given for one in inputs], objects, changed
        result = ", ".join(f"[{', '.join(map(str, items))}]" for items in lists)
        self.variant = Variant(self.key, guards, result, graph, signature)
        self.variant.holds_objects = holds_objects
        given = [call.leaves[i] for i in call.nodes] + [one.value for one in closed]
        arrays = [as_node(x, copy=False).value for x in given]
        self.fetched = Fetched(arrays, given, [ref.value for ref in objects], [ref.value for ref in changed])

    def _signature(self, traced: Trace) -> Signature:
        given = [*self.call.nodes.values(), *(x.node for x in traced.closed)]
        kinds = [tracking(node) for node in given]
        sources = [kind != "nothing" for kind in kinds]
        sources += [type(cell) is Parameter and is_parameter(cell.tensor) for cell in traced.cells]
        in_transform = "transform" in kinds
        is_tracked = in_transform or not traced.graph.dependents(sources, is_differentiable).isdisjoint(traced.results)
        for cell in traced.written:
            if isinstance(cell, (Parameter, Gradient)) and cell.tensor.node.order > traced.began:
                self.flaw = self.flaw or "it trains a parameter that it makes"
        return Signature(
            traced.structure,
            arguments=len(self.call.nodes),
            read=[*map(self._place, traced.cells)],
            written=[*map(self._place, traced.written)],
            cleared=[*map(self._place, traced.cleared)],
            modes={self._number(self._module(one)): mode for one, mode in zip(traced.switches, self._modes)},
            draws=traced.draws,
            positions=traced.positions,
            trains=traced.trains,
            is_tracked=is_tracked and not traced.trains,
            in_transform=in_transform,
            old_states={i: self._number(self._ref(x)) for i, x in traced.states.items() if x.born < traced.began},
            new_states={i: x.stand_in() for i, x in traced.states.items() if x.born > traced.began},
        )

    def _with_references(self, traced: Trace) -> tuple[Graph, list[Input]]:
        """The graph, in which each array that it closes over is one input; and how a check fetches those inputs."""
        graph, first = traced.graph, len(self.call.nodes)
        inputs: dict[Node, Input] = {}
        placeholders: dict[Ref, Node] = {}
        restored: dict[Node, Node] = {}
        views: list[Node] = []
        for old, x in zip(graph.inputs[first:], traced.closed):
            if x.node not in self.references:
                if x.node not in self.reach.tracked:
                    self.flaw = self.flaw or "it reads a tracked Tensor by a way that guards cannot follow"
                variable = str(self.reach.tracked.get(x.node))
                inputs[old] = Input(variable, f"{variable}.node.value", x)
                continue
            ref, spec, layout = self.references.input_for(x.node)
            restored[old] = placeholder = placeholders.setdefault(ref, Node(None, spec.shape, spec.dtype))
            inputs[placeholder] = Input(ref.variable, ref.variable, ref.value)
            if layout is not None and not layout.is_plain(spec.shape):
                view = trace(layout.restore, [spec]).graph
                view.rewire({view.inputs[0]: placeholder})
                views += view.nodes
                restored[old] = view.outputs[0]
        rest = graph.inputs[first + len(traced.closed) :]
        new = Graph([*graph.inputs[:first], *inputs, *rest], views + graph.nodes, graph.outputs)
        new.rewire(restored)
        return new, list(inputs.values())

    def _ref(self, x: object) -> Ref:
        """Where the walk met a parameter, a State or a module. One that it did not meet, the variant must hold."""
        if id(x) not in self.reach.refs:
            self._has_unreached = True
            self.reach.follow(self.guards.load(self.guards.constant(x), x, type(x).__name__))
        return self.reach.refs[id(x)]

    def _number(self, ref: Ref) -> int:
        return self._objects.setdefault(ref, len(self._objects))

    def _place(self, cell: Cell) -> Place:
        if isinstance(cell, (Parameter, Gradient)):
            return Place(type(cell), self._number(self._ref(cell.tensor)))
        if cell is TOKEN:
            return Place(Token, self._number(self._token))
        return Place(State, self._number(self._ref(cell)))

    def _module(self, switch: Switch) -> Ref:
        """The module whose mode is set. For an argument, of which the function has a copy, that is the caller's."""
        original = self.call.originals.get(id(switch.module))
        if original is not None:
            return self.arguments.modules[id(original)]
        ref = self._ref(switch.module)
        if switch.is_first:
            self._in_any_mode.add(ref)
        return ref


def _flag_unused(graph: Graph, traced: Trace) -> list[Cell]:
    """The gradients that an untaken branch may leave as zeros, where eager code has None. Each gets a flag."""
    outputs = graph.outputs[len(traced.results) :]
    written = {cell: wrap(y) for cell, y in zip(traced.written, outputs) if type(cell) is Gradient}
    if not written or not any(node.op is COND for body in graph.with_bodies() for node in body.nodes):
        return []
    began = next(clock)
    with using(EAGER, stage=lambda: None):
        flags = {cell: y.node for cell, y in zip(written, unused_flags(list(written.values()))) if y is not None}
    is_new = lambda node: node.order > began and node.value is None
    graph.nodes += filter(is_new, ancestors(flags.values(), is_new))
    graph.outputs += flags.values()
    return list(flags)


def _returns_objects(traced: Trace) -> bool:
    """Whether the result is a module with settings or functions of the user's, which its structure holds."""
    if not any(traced.structure.in_container):
        return False
    parts = [x for _, x in walk(traced.structure.build([None] * len(traced.results))) if children_of(x) is None]
    return not all(is_atom(x) or (isinstance(x, FunctionType) and is_library(x)) for x in parts)
