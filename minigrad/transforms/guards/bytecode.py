"""What a function does with each of its variables, read from its bytecode.

For `lambda x: x * config.lr * table["scale"]` that is the attribute `lr` of `config`, and one item of `table`. A value
that goes anywhere else, into a call or an operator, is used *whole*. The reading errs only on that side: a pattern that
it does not know, as in a new version of Python, costs guards and never loses one.
"""

from __future__ import annotations

import dis
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from types import CodeType
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True, eq=False)
class Constant:
    """A constant in the code. Unlike a slice it can be hashed, and unlike 1 it does not equal True."""

    value: Any


class Step(NamedTuple):
    """One link of a chain such as `self.layers[0].weight`.

    "item" and "get" have a `Constant` key, and "item at" the `Use` of the variable that is the key.
    "alias" leads to a local variable that was assigned the value.
    "set" assigns an attribute, or with no key an item.
    "argument" passes the value to a function, and has the `Use` of that and the argument's position.
    """

    kind: Literal["attribute", "item", "get", "item at", "length", "alias", "set", "argument"]
    key: Hashable = None


@dataclass(eq=False)
class Use:
    """All that a function does with one value: the steps that it takes from there, each with the use of its result."""

    steps: dict[Step, Use] = field(default_factory=dict)
    is_whole: bool = False
    is_called_bare: bool = False  # with no arguments
    is_assigned: bool = False  # of a variable

    @property
    def is_read(self) -> bool:
        """False for a variable that is only assigned, as a counter is."""
        return self.is_whole or bool(self.steps) or not self.is_assigned

    def then(self, step: Step) -> Use:
        return self.steps.setdefault(step, Use())

    def attributes(self) -> set[str]:
        """The names of the attributes in all chains from here."""
        names, seen, stack = set(), {self}, [self]
        while stack:
            for step, rest in stack.pop().steps.items():
                if step.kind in ("attribute", "get"):
                    names.add(str(step.key) if step.kind == "attribute" else "get")
                if rest not in seen:
                    seen.add(rest)
                    stack.append(rest)
        return names


@dataclass
class Reading:
    """The uses in one code object, and in the lambdas and comprehensions inside it."""

    globals: dict[str, Use] = field(default_factory=dict)
    free: dict[str, Use] = field(default_factory=dict)  # the variables of its closure
    parameters: list[Use] = field(default_factory=list)  # the positional ones
    attributes: set[str] = field(default_factory=set)  # those that it reads of unknown values: all but `self`
    imports: set[str] = field(default_factory=set)
    opens_to_read: bool = False  # whether it calls `open` other than to write, as to a log


_readings: weakref.WeakKeyDictionary[CodeType, Reading] = weakref.WeakKeyDictionary()


def read(code: CodeType) -> Reading:
    if (reading := _readings.get(code)) is None:
        reading = Reading(free={name: Use() for name in code.co_freevars})
        parameters = {name: Use() for name in code.co_varnames[: code.co_argcount]}
        reading.parameters = list(parameters.values())
        _Reader(code, reading, reading.free | parameters).read()
        reading.attributes.update(*(use.attributes() for use in reading.parameters[1:]))
        _readings[code] = reading
    return reading


class _Instruction(NamedTuple):
    """An instruction, under a name that is the same in every version of Python."""

    name: str
    argument: Hashable = None


_GET = _Instruction("attribute", "get")
_call = partial(_Instruction, "CALL")
_NAMES = {
    "global": "LOAD_GLOBAL LOAD_NAME LOAD_FROM_DICT_OR_GLOBALS",
    "variable": "LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF",
    "constant": "LOAD_CONST LOAD_SMALL_INT",
    "attribute": "LOAD_ATTR LOAD_METHOD LOAD_SUPER_ATTR IMPORT_FROM",
    "subscript": "BINARY_SUBSCR",
    "store global": "STORE_GLOBAL DELETE_GLOBAL",
    "store variable": "STORE_DEREF DELETE_DEREF",
    "test for None": "POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE",
    "": "PRECALL PUSH_NULL EXTENDED_ARG NOP NOT_TAKEN",
}
_BUILDERS = ("BUILD_TUPLE", "BUILD_SLICE", "BINARY_SLICE")
_OPERANDS = {"constant": 0, "attribute": 1, "UNARY_NEGATIVE": 1, "BINARY_OP": 2, "subscript": 2}
_NAME_OF = {opname: name for name, opnames in _NAMES.items() for opname in opnames.split()}


def _instructions(code: CodeType) -> list[_Instruction]:
    """The instructions, with a "label" wherever a jump arrives, so that no chain is followed across one."""
    found = []
    cells = code.co_cellvars + code.co_freevars
    for instruction in dis.get_instructions(code):
        opname, argument = instruction.opname, instruction.argval
        if instruction.is_jump_target:
            found.append(_Instruction("label"))
        if "_FAST" in opname:  # some do two things, as STORE_FAST_LOAD_FAST does
            verbs = [word for word in opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
            for verb, name in zip(verbs, argument if isinstance(argument, tuple) else [argument]):
                load = "cell" if name in cells else "variable"  # a cell is loaded to make a closure, not to be read
                found.append(_Instruction(load if verb == "LOAD" else "store variable", name))
        elif opname == "BINARY_OP":
            symbol = instruction.argrepr
            found.append(_Instruction("subscript" if symbol == "[]" else "augment" if symbol[-1] == "=" else opname))
        elif _NAME_OF.get(opname) == "constant":
            found.append(_Instruction("constant", Constant(argument)))
        elif opname in _BUILDERS and _fold(found, opname, 2 if opname == "BINARY_SLICE" else argument):
            found += [_Instruction("subscript")] * (opname == "BINARY_SLICE")
        elif name := _NAME_OF.get(opname, opname):
            found.append(_Instruction(name, argument))
    return found


def _fold(found: list[_Instruction], opname: str, count: int) -> bool:
    """Make one constant of an index such as `:, 0`, if the last instructions are its parts."""
    start = len(found) - count
    parts = [one.argument.value for one in found[start:] if isinstance(one.argument, Constant)]
    if len(parts) == count:
        found[start:] = [_Instruction("constant", Constant(tuple(parts) if opname == "BUILD_TUPLE" else slice(*parts)))]
    return len(parts) == count


def _opens_to_read(instructions: list[_Instruction]) -> bool:
    """Whether some `open` lacks a mode for writing, as the last argument of the first call after it."""
    modes = [letter + kind for letter in "awx" for kind in ("", "b", "t")]
    for start, instruction in enumerate(instructions):
        if instruction == ("global", "open"):
            calls = (i for i in range(start, len(instructions)) if instructions[i].name == "CALL")
            end = next(calls, start)
            mode = instructions[end - 1].argument
            if instructions[end] != _call(2) or not isinstance(mode, Constant) or mode.value not in modes:
                return True
            # Unless `with` or a variable takes its result, the call may be an inner one, as in open(join(folder, "w")).
            if instructions[end + 1].name not in ("BEFORE_WITH", "COPY", "store variable"):
                return True
    return False


class _Reader:
    def __init__(self, code: CodeType, reading: Reading, known: dict[str, Use]) -> None:
        self.code, self.reading = code, reading
        self.variables = dict(known)
        self.instructions = _instructions(code)
        self.position = 0
        self.stack: list[Use | None] = []  # the top of Python's stack, as far as it is known
        # The variables that may hold anything: the arguments, and those assigned something other than a chain.
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + 2]  # with *args and **kwargs
        self.unknown = {self.variable(name) for name in arguments if name not in known}

    def variable(self, name: Hashable) -> Use:
        return self.variables.setdefault(str(name), Use())

    def use_of(self, instruction: _Instruction) -> Use:
        if instruction.name.endswith("global"):
            return self.reading.globals.setdefault(str(instruction.argument), Use())
        return self.variable(instruction.argument)

    def take(self, *pattern: str | _Instruction) -> list[_Instruction]:
        """The next instructions, if they are as the pattern says. A string there lists the names that will do."""
        found = self.instructions[self.position : self.position + len(pattern)]
        fits = lambda one, wanted: one.name in wanted.split("|") if isinstance(wanted, str) else one == wanted
        if len(found) < len(pattern) or not all(map(fits, found, pattern)):
            return []
        self.position += len(pattern)
        return found

    def read(self) -> None:
        self.reading.opens_to_read |= _opens_to_read(self.instructions)
        while self.position < len(self.instructions):
            instruction = self.instructions[self.position]
            self.position += 1
            name, argument = instruction
            if name in ("global", "variable"):
                self.load(instruction)
                continue
            self.compute(instruction)
            if name.startswith("store "):
                self.use_of(instruction).is_assigned = True
                self.unknown.add(self.use_of(instruction))
            elif name == "attribute":
                self.reading.attributes.add(str(argument))
            elif name == "COPY":
                self.take("attribute", "constant", "augment")  # a counter, as in `f().calls += 1`, is not read
            elif name == "IMPORT_NAME":
                self.reading.imports.add(str(argument))
            elif name == "MATCH_CLASS":  # it reads attributes that no instruction names
                self.reading.attributes.add("__dict__")
            elif isinstance(argument, Constant) and isinstance(inner := argument.value, CodeType):
                _Reader(inner, self.reading, {free: self.variable(free) for free in inner.co_freevars}).read()
        self.reading.attributes.update(*(use.attributes() for use in self.unknown))

    def compute(self, instruction: _Instruction) -> None:
        """Take an instruction's operands from the stack. Of one that is not known, that may be anything there."""
        name, argument = instruction
        count = _OPERANDS.get(name, len(self.stack))
        if name == "CALL" and isinstance(argument, int):
            count = argument + 1
        is_known = (name in _OPERANDS or name == "CALL") and count <= len(self.stack)
        start = len(self.stack) - count if is_known else 0
        operands, self.stack = self.stack[start:], self.stack[:start] + [None] * is_known
        for position, use in enumerate(operands):
            if use is not None and is_known and name == "CALL" and position and operands[0] is not None:
                use.then(Step("argument", (operands[0], position - 1)))
            elif use is not None:
                use.is_whole = True
                use.is_called_bare |= instruction == _call(0) and use is operands[-1]

    def load(self, instruction: _Instruction) -> None:
        use = self.use_of(instruction)
        if self.take("constant", "augment|BINARY_OP", _Instruction(f"store {instruction.name}", instruction.argument)):
            use.is_assigned = True  # a counter, which matters only where it is read
        elif instruction == ("global", "len") and (inner := self.take("global|variable")):
            use.is_whole = True
            measured = self.chain(self.use_of(inner[0]))
            if self.take(_call(1)):
                self.end(measured.then(Step("length")))
            else:
                self.stack.append(None)
                self.end(measured)
        else:
            self.end(self.chain(use))

    def chain(self, use: Use) -> Use:
        """Follow attributes and items from a value, as far as they go."""
        while True:
            if found := self.take(_GET, "constant", _call(1)) or self.take(_GET, "constant", "constant", _call(2)):
                use = use.then(Step("get", found[1].argument))
            elif found := self.take("attribute"):
                use = use.then(Step("attribute", found[0].argument))
            elif found := self.take("constant", "subscript"):
                use = use.then(Step("item", found[0].argument))
            elif found := self.take("global|variable", "subscript"):
                key = self.use_of(found[0])
                key.is_whole = True
                use = use.then(Step("item at", key))
            else:
                return use

    def end(self, use: Use) -> None:
        """See whether the value at the end of a chain is only written to, named or tested. If not, it is an operand."""
        copy_1, copy_2 = _Instruction("COPY", 1), _Instruction("COPY", 2)
        key = "constant|global|variable"
        if found := self.take("STORE_ATTR") or self.take(copy_1, "attribute", "constant", "augment")[1:]:
            use.then(Step("set", found[0].argument))
        elif found := self.take(key, "STORE_SUBSCR") or self.take(
            key, copy_2, copy_2, "subscript", "constant", "augment"
        ):
            use.then(Step("set"))
            if found[0].name != "constant":
                self.use_of(found[0]).is_whole = True
        elif found := self.take("store variable"):
            target = self.use_of(found[0])
            target.is_assigned = True
            use.steps[Step("alias", target)] = target
            use.is_whole |= found[0].argument in self.code.co_freevars  # other functions see that variable
        elif not self.take("test for None"):
            return self.stack.append(use)
        self.compute(_Instruction("statement"))
