"""Guards as Python source: one function, with no loop in it, that fetches and compares all that a trace assumed.

For `lambda x: x * config.lr` it is much like this. A failed guard gives its number, and a success what the call needs.

    def check(f, args, kwargs):
        v1, = args
        if not (type(v1) is c0 and v1.shape == c1 and v1.dtype == c2): return 1
        if not (f.__code__ is c3()): return 2
        v2 = f.__globals__[c4]
        v3 = v2.lr
        if not (v3 is c5 or (type(v3) is float and v3 == c5)): return 3
        return [v1], ...

Since it starts from f, and not from the objects that were there at the time, it serves any function that is like f.
"""

from __future__ import annotations

import keyword
import marshal
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from minigrad.transforms.guards.contents import is_builtin, same_atom
from minigrad.transforms.guards.libraries import is_library

Check = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_PLAIN_FORMAT = 2  # of marshal: the last that writes equal values alike, whichever of them are one object
COMPILED_SOURCES = 256  # a new trace of an old function has new constants, but as a rule the same source


@dataclass(eq=False)
class Ref:
    """An object that was reached, and the variable that will hold whatever is in its place at a later call."""

    variable: str
    value: Any
    name: str  # as the user would write it
    is_whole: bool = False  # whether all of it is guarded already
    is_argument: bool = False  # or a part of one
    children: dict[object, Ref] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.variable


class Subject(NamedTuple):
    """What a guard is about."""

    name: str
    is_value: bool  # as opposed to a type, a shape or a function's code


class _Line(NamedTuple):
    text: str
    of_value: bool = False  # whether it compares a value, and not a type or a function's code


class Guards:
    """The source of a check, while it is being written. No name or key of the user's becomes code by its text."""

    def __init__(self) -> None:
        self.lines: list[_Line] = []
        # By the number that a guard returns when it fails. The first is for something that is no longer there.
        self.subjects = [Subject("the length or the attributes of something", False)]
        self.of_data: set[int] = set()  # the numbers of those that compare the contents of an array
        self.constants: dict[str, object] = {}
        self.referents: list[object] = []  # without which the check can never pass again
        self._variables = 0

    def constant(self, value: object) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def weakly(self, value: object) -> str:
        """An expression for an object that the check must not keep alive. It gives None once that is gone."""
        try:
            reference = weakref.ref(value)
        except TypeError:
            return self.constant(value)
        self.referents.append(value)
        return f"{self.constant(reference)}()"

    def attribute(self, ref: Ref, name: str) -> str:
        is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        return f"{ref}.{name}" if is_plain else f"getattr({ref}, {self.constant(name)})"

    def _ref(self, value: object, name: str) -> Ref:
        self._variables += 1
        return Ref(f"v{self._variables}", value, name)

    def load(self, expression: str, value: object, name: str) -> Ref:
        """Fetch something. `value` is what the expression gives now."""
        ref = self._ref(value, name)
        self.lines.append(_Line(f"{ref} = {expression}"))
        return ref

    def unpack(self, expression: str, values: Iterable[object], names: Iterable[str]) -> list[Ref]:
        """Fetch the items of a sequence, which fails unless there are as many."""
        refs = list(map(self._ref, values, names))
        self.lines.append(_Line(f"[{', '.join(map(str, refs))}] = {expression}"))
        return refs

    def require(self, condition: str, ref: Ref, of_value: bool = True) -> None:
        self.lines.append(_Line(f"if not ({condition}): return {len(self.subjects)}", of_value))
        self.subjects.append(Subject(ref.name, of_value))

    def equal(self, ref: Ref) -> None:
        """Guard an atom by its value."""
        value = self.constant(ref.value)
        x = ref.value
        if x is None or type(x) is bool:
            return self.require(f"{ref} is {value}", ref)
        if type(x) in (int, str, bytes) or (type(x) is float and x == x != 0):
            same = f"(type({ref}) is {type(x).__name__} and {ref} == {value})"
        elif is_builtin(x):  # marshal tells 1 from True at any depth, in C
            same = f"dumps({ref}, {_PLAIN_FORMAT}) == {self.constant(marshal.dumps(x, _PLAIN_FORMAT))}"
        else:
            same = f"same_atom({ref}, {value})"
        self.require(f"{ref} is {value} or {same}", ref)

    def identical(self, ref: Ref) -> None:
        """Guard an object by its identity."""
        if isinstance(ref.value, type) and is_library(ref.value):
            self.require(f"{ref} is {self.constant(ref.value)}", ref, of_value=False)
        else:
            self.require(f"{ref} is {self.weakly(ref.value)} is not None", ref, of_value=False)

    def same_type(self, ref: Ref) -> None:
        kind = type(ref.value)
        self.require(f"type({ref}) is {self.constant(kind) if is_library(kind) else self.weakly(kind)}", ref, False)

    def distinct(self, refs: list[Ref]) -> None:
        """Guard that no two of these are one object."""
        if len(refs) > 1:
            hashes_by_id = lambda ref: type(ref.value).__hash__ is object.__hash__
            items = ", ".join(ref.variable if hashes_by_id(ref) else f"id({ref})" for ref in refs)
            self.require(f"len({{{items}}}) == {len(refs)}", refs[0], of_value=False)

    def source(self, result: str, with_values: bool = True) -> str:
        lines = [line.text for line in self.lines if with_values or not line.of_value]
        body = "".join(f"        {line}\n" for line in [*lines, f"return {result}"])
        return f"def check(f, args, kwargs):\n    try:\n{body}    except Exception:\n        return 0\n"

    def compile(self, result: str = "()", with_values: bool = True) -> Check:
        """The check, which gives the tuple `result` if all guards hold. Without values it checks types and code."""
        return define(
            "check",
            self.source(result, with_values),
            {"same_atom": same_atom, "dumps": marshal.dumps, **self.constants},
        )


def define(name: str, source: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    """The function that some source defines, with these globals."""
    exec(_compiled(source), namespace)
    return namespace.pop(name)


@lru_cache(COMPILED_SOURCES)
def _compiled(source: str) -> CodeType:
    return compile(source, "<guards>", "exec")
