"""`jit`: find the variant whose guards hold for a call, or trace one, and run its compiled code."""

from __future__ import annotations

import inspect
import operator
import types
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, overload

from minigrad.core.autodiff import Argnums
from minigrad.core.context import EAGER, current
from minigrad.core.graph import Node
from minigrad.core.tensor import as_tensor, copy_of, release
from minigrad.core.trees import flatten
from minigrad.transforms import cache
from minigrad.transforms.compiled import Compiled
from minigrad.transforms.graphs import Graph
from minigrad.transforms.guards.arguments import Call, Static
from minigrad.transforms.lookup import Function, find, key_of
from minigrad.transforms.state import State
from minigrad.transforms.streams import current_stream
from minigrad.transforms.tracing import Trace, trace
from minigrad.transforms.variants import Fetched, Variant

if TYPE_CHECKING:  # the compiler loads at first use: it would be half the time of `import minigrad`
    from minigrad.compiler.profiling import Profile

Argnames = str | Iterable[str]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
TRACES_TO_WARN = 10  # for one and the same reason


class Jitted:
    """A compiled function; see `jit`."""

    _last: Variant | None = None  # as a rule the next call is like the last, and needs no look-up

    def __init__(self, f: Function, static_argnums: Argnums = (), static_argnames: Argnames = ()) -> None:
        self.__wrapped__ = f
        self.__doc__ = f.__doc__
        self.__module__ = getattr(f, "__module__", None)  # type: ignore[assignment]
        self._static = _as_tuple(static_argnums, operator.index)
        self._names = _as_tuple(static_argnames, str)
        self._positions = _positions_of(f, self._names)
        self._held: dict[Hashable, Variant] = {}  # those that the cache keeps only for a while
        self._reasons: Counter[str] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._static or self._names:
            args, kwargs = self._mark_static(args, kwargs)
        context = current()
        if context is not EAGER and (context.stage is not None or context.observer is not None):
            return run_inline(Call(self.__wrapped__, args, kwargs))
        variant = self._last
        fetched: Any = None
        if variant is not None and variant.evaluating is context.evaluating:
            fetched = variant.check(self.__wrapped__, args, kwargs)
        if variant is None or fetched.__class__ is not tuple:
            variant, fetched = self._find(args, kwargs)
        return variant.run(fetched)[0] if variant.is_one_array else variant(fetched)

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Variant, Fetched]:
        f, last = self.__wrapped__, self._last
        variant = self._held.get(key_of(f, args, False)) if self._held else None
        if variant is None or type(fetched := variant.check(f, args, kwargs)) is not tuple:
            variant, fetched, is_new = find(f, args, kwargs, strict=False)
            if is_new:
                self._count_trace(variant, last, args, kwargs)
        if last is not None and last.holds_objects:
            self._held[last.key] = last
            while sum(held.nbytes for held in list(self._held.values())) > cache.MAX_BYTES:
                self._held.pop(next(iter(self._held)), None)
        if variant.flaw is None:
            self._held.pop(variant.key, None)
            self._last = variant
        return variant, fetched

    def _count_trace(self, new: Variant, old: Variant | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        reason = new.flaw
        if reason is None and old is not None and old.key == new.key:
            failed = old.check(self.__wrapped__, args, kwargs)
            if type(failed) is int and old.guards[failed].is_value:
                reason = f"{old.guards[failed].name} keeps changing"
        if reason is None:
            return
        self._reasons = self._reasons or Counter()
        self._reasons[reason] += 1
        if self._reasons[reason] == TRACES_TO_WARN:
            warnings.warn(
                f"jit has traced {getattr(self, '__name__', 'a function')} {TRACES_TO_WARN} times, because {reason}. "
                "That is right, but slow: pass the value as an argument, or keep it in an mg.State.",
                stacklevel=4,
            )

    def _mark_static(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if not all(-len(args) <= i < len(args) for i in self._static):
            bound = inspect.signature(self.__wrapped__).bind(*args, **kwargs)  # it may be named, or left at its default
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
            if not all(-len(args) <= i < len(args) for i in self._static):
                raise TypeError(f"static_argnums={self._static}, but the call has {len(args)} positional argument(s)")
        marked = list(args)
        for i in self._static + tuple(i for i in self._positions if i < len(args)):
            marked[i] = _static(args[i])
        return tuple(marked), {name: _static(x) if name in self._names else x for name, x in kwargs.items()}

    def source(self, *args: Any, **kwargs: Any) -> str:
        """The code generated for arguments like these: the kernels, then the order of their calls."""
        from minigrad.compiler import listing

        return listing.source(self._variant(args, kwargs).compiled.program.tape)

    def guards(self, *args: Any, **kwargs: Any) -> str:
        """What a call with these arguments checks before it runs the compiled code: one line for each thing."""
        return "\n".join(dict.fromkeys(one.name for one in self._variant(args, kwargs).guards[1:]))

    def _variant(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Variant:
        return find(self.__wrapped__, *self._mark_static(args, kwargs), strict=False)[0]

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """A table of the kernels of one call: the time, shapes and ops of each, and your line. It changes no state."""
        from minigrad.compiler import profiling

        def traced() -> tuple[Graph, list[Any]]:
            _, compiled, inputs = self._prepare(args, kwargs)
            return compiled.graph, [x.value for x in inputs]

        return profiling.profile(traced)

    def kernels(self, *args: Any, **kwargs: Any) -> tuple[Graph, list[list[Node]]]:
        """For `draw`: the simplified graph, and its nodes in the groups that each become one call."""
        return kernels_of(self._prepare(args, kwargs)[1].graph)

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, Compiled, list[Node]]:
        """For a look at a call that changes nothing: a new trace, which an observer sees, its code and its inputs."""
        call = self._bind(args, kwargs)
        specs = [x.spec for x in call.nodes.values()]
        traced = trace(lambda *arrays: call.apply(arrays), specs, limited=True, buffers=True, effects=True)
        keys = [current_stream().take(0).key()] if traced.draws else []
        return traced, Compiled(traced.graph), [*call.nodes.values(), *(x.node for x in traced.captured + keys)]

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return Call(self.__wrapped__, *self._mark_static(args, kwargs))

    def __reaches__(self) -> tuple[object, ...]:
        return self.__wrapped__, self._static, self._names

    def __getattr__(self, name: str) -> Any:
        """The function's name and the like. To copy them, as `functools.wraps` does, would cost as much as a call."""
        if name not in ("__name__", "__qualname__", "__annotations__"):
            raise AttributeError(f"a jitted function has no attribute {name!r}")
        return getattr(self.__wrapped__, name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return jit, (self.__wrapped__, self._static, self._names)


def kernels_of(graph: Graph) -> tuple[Graph, list[list[Node]]]:
    from minigrad.compiler.passes.simplify import simplify
    from minigrad.compiler.schedule.fusion import fuse

    graph = simplify(graph)
    return graph, fuse(graph)


def run_inline(call: Call) -> Any:
    """Run a function's own Python, so that its ops join the running trace, or an observer sees each with its line."""
    result = call.apply(copy_of(as_tensor(call.leaves[i])) for i in call.nodes)
    leaves, structure = flatten(result, buffers=True)
    return structure.build(x if isinstance(x, State) else release(x) for x in leaves)


def _static(x: object) -> Static:
    try:
        hash(x)
    except TypeError as error:
        raise TypeError(f"an argument in static_argnums or static_argnames must be hashable ({error})") from None
    return Static(x)


def _as_tuple(items: Any, convert: Callable[[Any], Any]) -> tuple[Any, ...]:
    is_single = isinstance(items, str) or not hasattr(items, "__iter__")
    return (convert(items),) if is_single else tuple(map(convert, items))


def _positions_of(f: Function, names: Sequence[str]) -> list[int]:
    """Where the named arguments of f stand when they are given by position."""
    if not names:
        return []
    parameters = inspect.signature(f).parameters
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()) and (unknown := set(names) - set(parameters)):
        raise ValueError(f"static_argnames has {sorted(unknown)}, but the function's arguments are {list(parameters)}")
    return [i for i, p in enumerate(parameters.values()) if p.name in names and p.kind <= p.POSITIONAL_OR_KEYWORD]


@overload
def jit(f: Function, static_argnums: Argnums = (), static_argnames: Argnames = ()) -> Jitted: ...
@overload
def jit(*, static_argnums: Argnums = (), static_argnames: Argnames = ()) -> Callable[[Function], Jitted]: ...
def jit(f: Any = ..., static_argnums: Argnums = (), static_argnames: Argnames = ()) -> Any:
    """Compile a function of tensor ops into fused kernels. `.source(*args)` shows the generated code.

    f is traced once for each combination of shapes, dtypes and static arguments, so it cannot branch on their values,
    and its Python runs only then. Each call checks what f reads of its closure and globals, and a change gives a new
    trace. Parameters, gradients and States are read and written at each call, and `mg.random` draws anew, so f may be
    a whole step of training.

    >>> import numpy as np
    >>> jit(lambda x: np.sum(x * x))(np.array([3.0, 4.0]))
    array(25.)
    """
    if f is ...:  # as in `@jit(static_argnames="n")`
        return lambda f: jit(f, static_argnums, static_argnames)
    if not callable(f):
        raise TypeError(f"jit needs a function, not {type(f).__name__}")
    return Jitted(f, static_argnums, static_argnames)
