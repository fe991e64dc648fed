"""The arguments of a call: which of them become placeholders, and the guards that find their like in a later call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from minigrad.core.arrays import DTYPES, to_array
from minigrad.core.cells import Stateful
from minigrad.core.graph import Node
from minigrad.core.tensor import NUMBERS, Tensor, as_node, is_parameter
from minigrad.core.trees import Container, Path, children_of, containers, flatten, substituted
from minigrad.transforms.guards.checks import Ref
from minigrad.transforms.guards.reach import Reach
from minigrad.transforms.guards.values import same_node, same_shape
from minigrad.transforms.state import State


class Static(Stateful):
    """Marks an argument that is no tree of arrays, but a constant of the trace."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


class Input(NamedTuple):
    """How a check gets one input of the graph: as the caller has it, and as an array."""

    given: str
    array: str
    value: object  # what `given` is in the call that is traced


class Call:
    """A function with its arguments. Their arrays and numbers are `nodes`; parameters and States stay as they are."""

    def __init__(self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.f, self.args, self.kwargs = f, args, kwargs
        self.leaves, self.structure = flatten((args, kwargs), buffers=True)
        arrays = [i for i, x in enumerate(self.leaves) if not isinstance(x, State) and not is_parameter(x)]
        try:
            self.nodes: dict[int, Node] = {i: as_node(self.leaves[i], copy=False) for i in arrays}  # by leaf number
        except TypeError as error:
            raise TypeError(
                "jit takes trees of arrays and numbers. Close over any other argument, or list it in static_argnums "
                f"or static_argnames, for which it must be hashable. ({error})"
            ) from None

    @property
    def static(self) -> dict[int, object]:
        """The static arguments that were given by position."""
        return {i: x.value for i, x in enumerate(self.args) if type(x) is Static}

    def apply(self, arrays: Iterable[Tensor]) -> Any:
        """Call the function with others in the place of the arrays."""
        args, kwargs = self.structure.build(substituted(self.leaves, self.nodes, arrays))
        pairs = zip(containers((args, kwargs)), containers((self.args, self.kwargs)))
        self.originals = {id(copy): original for (_, copy), (_, original) in pairs}
        plain = lambda x: x.value if type(x) is Static else x
        return self.f(*map(plain, args), **{name: plain(x) for name, x in kwargs.items()})


class ArgumentGuards:
    """Walks the arguments of a call, and lists the `inputs` that stand for its nodes."""

    def __init__(self, reach: Reach, call: Call) -> None:
        self.reach, self.guards = reach, reach.guards
        self._places = {call.structure.places[i] for i in call.nodes}
        self.static: dict[int, Ref] = {}  # by position
        self.modules: dict[int, Ref] = {}  # by id
        self._found: dict[Path, Input] = {}
        self._shared: dict[int, Ref] = {}  # within one outermost module, by id, as `flatten` ties them
        names = _argument_names(call.f, len(call.args))
        for number, ref in enumerate(self.guards.unpack("args", call.args, names)):
            self._visit(ref, (0, number), False)
            if type(ref.value) is Static:
                self.static[number] = ref.children["value"]
        kwargs = Ref("kwargs", call.kwargs, "the keywords")
        if not call.kwargs:
            self.guards.require("not kwargs", kwargs)
        else:
            reach.same_keys(kwargs, "kwargs", call.kwargs)
            for name, ref in zip(call.kwargs, self.guards.unpack("kwargs.values()", call.kwargs.values(), call.kwargs)):
                self._visit(ref, (1, name), False)
        self.inputs = [self._found[call.structure.places[i]] for i in call.nodes]

    def _visit(self, ref: Ref, place: Path, in_module: bool) -> None:
        x, guards = ref.value, self.guards
        ref.is_argument = True
        if isinstance(x, Container) and not in_module:
            self._shared = {}
        if isinstance(x, Container) or (in_module and isinstance(x, (Tensor, np.ndarray)) and not is_parameter(x)):
            first = self._shared.setdefault(id(x), ref)
            if first is not ref:
                guards.require(f"{ref} is {first}", ref, of_value=False)
                ref.children = first.children
                return self.reach.cover(ref)
        children = children_of(x)
        if place in self._places:
            self._found[place] = self._input(ref)
        elif type(x) is Static:
            guards.same_type(ref)
            ref.children["value"] = guards.load(f"{ref}.value", x.value, ref.name)
            self.reach.follow(ref.children["value"])
        elif x is None or children is None:
            self.reach.follow(ref)
            return None
        else:
            self._branch(ref, children, place, in_module)
        return self.reach.cover(ref)

    def _branch(self, ref: Ref, children: dict[Any, Any], place: Path, in_module: bool) -> None:
        x, guards = ref.value, self.guards
        guards.same_type(ref)
        is_module = isinstance(x, Container) and not isinstance(x, (dict, list, tuple))
        if is_module:
            self.modules[id(x)] = ref
            children = vars(x)
            self.reach.same_keys(ref, f"{ref}.__dict__", children)
            refs = guards.unpack(f"{ref}.__dict__.values()", children.values(), [f"{ref.name}.{k}" for k in children])
            ref.children.update(zip(children, refs))
        elif isinstance(x, dict):
            self.reach.same_keys(ref, ref.variable, x)
            refs = guards.unpack(f"{ref}.values()", x.values(), [f"{ref.name}[{key!r}]" for key in x])
        else:
            refs = guards.unpack(ref.variable, x, [f"{ref.name}[{i}]" for i in range(len(x))])
        for key, child in zip(children, refs):
            self._visit(child, (*place, key), in_module or is_module)
        if is_module and not in_module:
            guards.distinct([*self._shared.values()])

    def _input(self, ref: Ref) -> Input:
        x, guards = ref.value, self.guards
        guards.same_type(ref)
        if isinstance(x, Tensor):
            node = guards.load(f"{ref}.node", x.node, ref.name)
            guards.require(f"{node}.owner is None and {same_node(guards, node)}", ref, of_value=False)
            return Input(ref.variable, f"{node}.value", x)
        array = ref
        if type(x) is not np.ndarray or x.dtype not in DTYPES:
            convert = np.array if type(x) in NUMBERS else _as_array
            array = guards.load(f"{guards.constant(convert)}({ref})", _as_array(x), ref.name)
        if type(x) not in (float, bool):
            guards.require(same_shape(guards, array), ref, of_value=False)
        return Input(ref.variable, array.variable, x)


def _as_array(x: object) -> np.ndarray:
    return to_array(x, copy=False)


def _argument_names(f: Callable[..., Any], count: int) -> list[str]:
    plain = f.__func__ if isinstance(f, MethodType) else f
    named = []
    if isinstance(plain, FunctionType):
        named = list(plain.__code__.co_varnames[plain is not f : plain.__code__.co_argcount])
    return (named + [f"args[{i}]" for i in range(len(named), count)])[:count]
