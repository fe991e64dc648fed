"""`jit`: trace a function once for each kind of arguments, compile the graph, and call the result."""

from __future__ import annotations

import inspect
import operator
import types
from collections.abc import Callable, Iterable, Sequence
from functools import update_wrapper
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from minigrad.core.autodiff import Argnums
from minigrad.core.cells import CannotTrain, Gradient, Parameter
from minigrad.core.context import current, is_tracing, using
from minigrad.core.graph import BACKWARD, Node, live_tags, value_of
from minigrad.core.tensor import Tensor, as_node, as_tensor, detached, is_parameter, release
from minigrad.core.trees import Structure, flatten, substituted
from minigrad.snapshots import snapshot
from minigrad.transforms.compiled import Compiled
from minigrad.transforms.shortcuts import Glance, Unusual
from minigrad.transforms.state import State, set_training
from minigrad.transforms.streams import STREAM
from minigrad.transforms.tracing import Graph, Trace, commit, is_differentiable, trace

if TYPE_CHECKING:  # the compiler loads at first use: it would be half the time of `import minigrad`
    from minigrad.compiler.profiling import Profile

MAX_VARIANTS = 64  # of one function, kept in memory; planning an evicted one again compiles nothing
Argnames = str | Iterable[str]
_LEAVES = frozenset({np.ndarray, Tensor, float, int, bool})


class Call:
    """The arguments of one call, split into what selects a variant and what goes into it.

    The trace sees placeholders for the arrays and parameters, and stand-ins for the States, so that it serves any
    others like them. With `originals` it sees the States and parameters themselves, as if f had closed over them.
    """

    def __init__(self, args: Any, kwargs: Any, static: Sequence[int | str], originals: bool) -> None:
        self.static = {i: args[i] if isinstance(i, int) else kwargs[i] for i in static}
        if static:
            args = tuple(None if i in self.static else x for i, x in enumerate(args))
            kwargs = {name: None if name in self.static else x for name, x in kwargs.items()}
        self.structure: Structure | None = None  # of the arguments, unless they are just the leaves
        self.leaves = args
        if kwargs or not _LEAVES.issuperset(map(type, args)):
            self.leaves, self.structure = flatten((args, kwargs), buffers=True)
        self.arrays: dict[int, Node] = {}
        self.states: dict[int, State] = {}
        key = [Tensor._thaws, current().evaluating, self.structure and self.structure.root]
        try:
            for i, x in enumerate(self.leaves):
                if originals and (isinstance(x, State) or is_parameter(x)):
                    key.append(x if isinstance(x, State) else Parameter(x))
                elif isinstance(x, State):
                    self.states[i] = x
                    key.append((State, x.stored().spec, x.stacked))
                else:
                    self.arrays[i] = node = as_node(x, copy=False)
                    key.append((node.shape, node.dtype, node.weak, node.owner is None))
            for place, x in self.static.items():
                hash(x)
                key.append((place, snapshot(x)))
        except TypeError as error:
            raise TypeError(
                "jit takes trees of arrays and numbers. Close over any other argument, or list it in static_argnums "
                f"or static_argnames, for which it must be hashable. ({error})"
            ) from None
        self.key = tuple(key)

    def apply(self, f: Callable[..., Any], arrays: Iterable[Any], states: Iterable[State]) -> Any:
        leaves = substituted(self.leaves, [*self.arrays, *self.states], [*arrays, *states])
        args, kwargs = (leaves, {}) if self.structure is None else self.structure.build(leaves)
        named = {name: self.static.get(name, x) for name, x in kwargs.items()}
        return f(*(self.static.get(i, x) for i, x in enumerate(args)), **named)


class Variant:
    """The trace of a function for one kind of call, and its code."""

    def __init__(self, f: Callable[..., Any], call: Call) -> None:
        self.stand_ins = [state.stand_in() for state in call.states.values()]
        specs = [x.spec for x in call.arrays.values()]
        with using(copying=current().copying or ("jit" if any(spec.parameter for spec in specs) else None)):
            of_arrays = lambda *arrays: call.apply(f, arrays, self.stand_ins)
            self.traced = trace(of_arrays, specs, limited=True, buffers=True, effects=True)
        self.compiled = Compiled(self.traced.graph)
        self.touched = {*self.traced.cells, *self.traced.written}
        self.is_lasting = self._can_serve_again()

    def _can_serve_again(self) -> bool:
        """Not if it closed over what a derivative or an outer trace tracks, or trained a parameter that it made."""
        traced = self.traced
        trained = [cell.tensor for cell in traced.written if isinstance(cell, (Parameter, Gradient))]
        is_lasting = lambda x: x.node.value is not None and (is_parameter(x) or not x.node.tags)
        return all(map(is_lasting, traced.closed)) and all(p.node.order < traced.began for p in trained)

    def is_tracked(self, call: Call) -> bool:
        """Whether `backward` may have to go through a call like this one, which must then be recorded."""
        traced, graph = self.traced, self.traced.graph
        sources = [BACKWARD in x.tags for x in call.arrays.values()] + [True] * len(traced.closed)
        sources += [type(cell) is Parameter for cell in traced.cells]  # a frozen one may be thawed
        return not traced.trains and not graph.dependents(sources, is_differentiable).isdisjoint(graph.outputs)

    def on(self, states: Iterable[State]) -> Trace:
        """The trace, with a call's States in the place of the stand-ins."""
        return self.traced.on(dict(zip(self.stand_ins, states))) if self.stand_ins else self.traced

    def __call__(self, call: Call) -> Any:
        traced = self.on(call.states.values())
        inputs = [*call.arrays.values(), *[x.node for x in traced.closed], *[cell.read() for cell in traced.cells]]
        traced.check_arguments(inputs)
        if not is_tracing() and (traced.trains or not live_tags(inputs)):
            return _run(traced, self.compiled.program, [*map(value_of, inputs)], value_of)
        # The arguments will outlive this call: copy them.
        inputs[: len(call.arrays)] = [as_node(call.leaves[i]) for i in call.arrays]
        inputs = [*map(detached, inputs)] if traced.trains else inputs
        return _run(traced, lambda *nodes: self.compiled(nodes), inputs, lambda key: key)

    def on_arrays(self, arrays: list[Any], states: list[State]) -> Any:
        """The same for plain arrays, when nothing is to be recorded."""
        traced = self.on(states)
        for x in traced.closed:
            arrays.append(x.node.value)
        for cell in traced.cells:
            arrays.append(cell.array())
        if traced.positions or traced.cleared or traced.modes:
            return _run(traced, self.compiled.program, arrays, value_of)
        outputs, count = self.compiled.program(*arrays), len(traced.structure.places)
        for cell, array in zip(traced.written, outputs[count:]):
            cell.keep(array)
        return traced.build(outputs[:count])


def _run(traced: Trace, code: Callable[..., list[Any]], inputs: list[Any], form: Callable[[Node], Any]) -> Any:
    """Run a trace's code, with its random key in the inputs' form. Only if that succeeds does anything change."""
    stream = STREAM.get()
    position: Any = traced.positions and stream.take(traced.positions)
    try:
        outputs = code(*inputs, form(position.key().node)) if traced.draws else code(*inputs)
    except BaseException:
        if position:
            stream.give_back(position, traced.positions)
        raise
    count = len(traced.structure.places)
    if traced.written or traced.cleared:
        commit(traced.written, outputs[count:], traced.cleared)
    for module, training in traced.modes:
        set_training(module, training)
    return traced.build(outputs[:count])


class Jitted:
    """A compiled function; see `jit`."""

    def __init__(self, f: Callable[..., Any], static_argnums: Any, static_argnames: Argnames = ()) -> None:
        update_wrapper(self, f, updated=())
        self._f = f
        self._static = tuple(map(operator.index, np.atleast_1d(static_argnums)))
        self._names = (static_argnames,) if isinstance(static_argnames, str) else tuple(static_argnames)
        self._positions = _positions_of(f, self._names)
        self._variants: dict[Any, list[Variant]] = {}
        self._shortcuts: dict[Any, dict[Variant, bool]] = {}  # by a glance's key; whether each variant is tracked
        self._originals = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mode = current()
        if mode.observer is not None:  # so that it sees every op, and the user's lines
            call = self._bind(args, kwargs)
            result = call.apply(self._f, [as_tensor(call.leaves[i]) for i in call.arrays], call.states.values())
            leaves, structure = flatten(result, buffers=True)
            return structure.build(x if isinstance(x, State) else release(x) for x in leaves)
        # The usual call is worth a shortcut: arguments like those of an earlier one, outside any transform.
        if current().scope or current().copying or not (glance := self._glance(args, kwargs)):
            variant, call = self._select(args, kwargs)
            return variant(call)
        known = self._shortcuts.get(key := tuple(glance.key), {})
        for variant, is_tracked in known.items():
            is_aliased = variant.stand_ins and not variant.touched.isdisjoint(glance.states)
            if not (is_tracked and mode.recording) and not is_aliased and variant.traced.holds():
                return variant.on_arrays(glance.arrays, glance.states)
        variant, call = self._select(args, kwargs)
        result = variant(call)
        if variant not in known and variant.is_lasting and glance.agrees_with(call.arrays.values(), self._originals):
            self._shortcuts[key] = self._shortcuts.get(key, {}) | {variant: variant.is_tracked(call)}
        return result

    def _glance(self, args: Any, kwargs: Any) -> Glance | None:
        if self._static or self._names:
            return None
        glance = Glance([Tensor._thaws, current().evaluating, self._originals], self._originals)
        try:
            glance.look(args)
            if kwargs:
                glance.key.append("by name")
                glance.look([kwargs])
        except Unusual:
            return None
        return glance

    def source(self, *args: Any, **kwargs: Any) -> str:
        """The code generated for arguments like these: the kernels, then the order of their calls."""
        from minigrad.compiler import listing

        return listing.source(self._prepare(args, kwargs)[1].program.tape)

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """A table of the kernels of one call: the time, shapes and ops of each, and your line. It changes no state."""
        from minigrad.compiler import profiling

        def traced() -> tuple[Graph, list[Any]]:
            _, compiled, inputs = Jitted(*self.__reduce__()[1])._prepare(args, kwargs)  # afresh, to see the lines
            return compiled.graph, [x.value for x in inputs]

        return profiling.profile(traced)

    def kernels(self, *args: Any, **kwargs: Any) -> tuple[Graph, list[list[Node]]]:
        """For `draw`: the simplified graph, and its nodes in the groups that each become one call."""
        from minigrad.compiler.passes.simplify import simplify
        from minigrad.compiler.schedule.fusion import fuse

        graph = simplify(self._prepare(args, kwargs)[1].graph)
        return graph, fuse(graph)

    def _prepare(self, args: Any, kwargs: Any) -> tuple[Trace, Compiled, list[Node]]:
        """For a look at a call that changes nothing: its trace, its code and its inputs."""
        variant, call = self._select(args, kwargs)
        traced = variant.on(call.states.values())
        keys = [STREAM.get().take(0).key()] if traced.draws else []
        return traced, variant.compiled, [*call.arrays.values(), *(x.node for x in traced.captured + keys)]

    def _bind(self, args: Any, kwargs: Any, originals: bool = False) -> Call:
        if not self._static and not self._names:
            return Call(args, kwargs, (), originals)
        if not all(-len(args) <= i < len(args) for i in self._static):
            bound = inspect.signature(self._f).bind(*args, **kwargs)  # it may be named, or left at its default
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
            if not all(-len(args) <= i < len(args) for i in self._static):
                raise TypeError(f"static_argnums={self._static}, but the call has {len(args)} positional argument(s)")
        static: list[int | str] = [i % len(args) for i in self._static]
        static += [i for i in self._positions if i < len(args)] + [name for name in self._names if name in kwargs]
        return Call(args, kwargs, static, originals)

    def _select(self, args: Any, kwargs: Any) -> tuple[Variant, Call]:
        """The variant for a call. Stand-ins do, unless f trains its arguments or also reaches them from outside."""
        if not self._originals:
            call = self._bind(args, kwargs)
            try:
                variant = self._variant(call)
                if not call.states or variant.touched.isdisjoint(call.states.values()):
                    return variant, call
            except CannotTrain:
                if current().copying is not None or not any(map(is_parameter, call.leaves)):
                    raise
        call = self._bind(args, kwargs, originals=True)
        variant, self._originals = self._variant(call), True
        return variant, call

    def _variant(self, call: Call) -> Variant:
        known = self._variants.get(call.key, [])
        for variant in known:
            if variant.traced.holds():
                return variant
        variant = Variant(self._f, call)
        if variant.is_lasting:
            newest = [variant, *known[: MAX_VARIANTS - 1]]
            self._variants = dict([*self._variants.items(), (call.key, newest)][-MAX_VARIANTS:])
            self._shortcuts = {}  # they would keep evicted variants alive
        return variant

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self._f, self._static, self._names)


def _positions_of(f: Callable[..., Any], names: Sequence[str]) -> list[int]:
    """Where the named arguments of f stand when they are given by position."""
    if not names:
        return []
    parameters = inspect.signature(f).parameters
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()) and (unknown := set(names) - set(parameters)):
        raise ValueError(f"static_argnames has {sorted(unknown)}, but the function's arguments are {list(parameters)}")
    return [i for i, p in enumerate(parameters.values()) if p.name in names and p.kind <= p.POSITIONAL_OR_KEYWORD]


@overload
def jit(f: Callable[..., Any], static_argnums: Argnums = (), static_argnames: Argnames = ()) -> Jitted: ...
@overload
def jit(*, static_argnums: Argnums = (), static_argnames: Argnames = ()) -> Callable[[Any], Jitted]: ...
def jit(f: Any = ..., static_argnums: Argnums = (), static_argnames: Argnames = ()) -> Any:
    """Compile a function of tensor ops into fused kernels. `.source(*args)` shows the generated code.

    f is traced once for each combination of shapes, dtypes and static arguments, so it cannot branch on values and
    its Python runs only then. Arrays that it closes over are frozen. Parameters, gradients and States are read and
    written at each call, and `mg.random` draws anew, so f may be a whole step of training.

    >>> jit(lambda x: np.sum(x * x))(np.array([3.0, 4.0]))
    array(25.)
    """
    if f is ...:  # as in `@jit(static_argnames="n")`
        return lambda f: jit(f, static_argnums, static_argnames)
    if not callable(f):
        raise TypeError(f"jit needs a function, not {type(f).__name__}")
    return Jitted(f, static_argnums, static_argnames)
