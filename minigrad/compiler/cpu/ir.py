"""The kernel IR: typed expressions over numbers, vectors and pointers, and a few statements around them.

A kernel is built by running Python that looks like it, and prints as such:

>>> k = Kernel("double")
>>> x, n = k.array("x", np.dtype("float32")), k.number("n")
>>> for j in k.range("j", n, step=8):
...     k.store(x, j, 2 * x.load(j, 8, live=n - j), live=n - j)
>>> print(k.text)
def double(x: float32[], n):
    for j in range(0, n, 8):
        store8(x, j, 2 * load8(x, j, live=n - j), live=n - j)

A kernel returns 0, or `JUMP`, or the number of an error. Its text says all that it does, so it is its key in the cache.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, wraps
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
JUMP = -1
# The first slots: the addresses of the arena, of the small constants and of a thread's own memory; then the driver's
# place on the tape, how many threads it may use, and the address of the record of `signals.py`. Arguments, results and
# loops have the slots from FIRST on.
ARENA, CONSTANTS, SCRATCH, POSITION, THREADS, SIGNALS, FIRST = range(7)
COMPARISONS = ("<", "<=", "==", "!=", ">", ">=")
_BINDING = {"*": 5, "/": 5, "+": 4, "-": 4, "<<": 3, ">>": 3, "&": 2, "|": 2, "^": 2} | dict.fromkeys(COMPARISONS, 1)


def _operator(symbol: str, reflected: bool = False) -> Any:
    def method(x: Value, y: Operand) -> Value:
        operands = align(y, x) if reflected else align(x, y)
        return Value(symbol, operands, BOOL if symbol in COMPARISONS else operands[0].dtype, _lanes(operands))

    return method


class Value:
    """An expression for one number, or for a vector of `lanes` numbers. A number beside a vector fills its lanes.

    `detail` is whatever else the operation needs: a constant's value, a variable's name, a function.
    """

    __slots__ = ("args", "detail", "dtype", "lanes", "op")
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us

    def __init__(self, op: str, args: Sequence[Any], dtype: np.dtype, lanes: int = 1, detail: Any = None) -> None:
        self.op, self.args, self.dtype, self.lanes, self.detail = op, args, dtype, lanes, detail

    def astype(self, dtype: DTypeLike) -> Value:
        return self if self.dtype == dtype else Value("cast", [self], np.dtype(dtype), self.lanes)

    def view(self, dtype: DTypeLike) -> Value:
        """The same bits as another type."""
        return Value("view", [self], np.dtype(dtype), self.lanes)

    def spread(self, lanes: int) -> Value:
        return self if self.lanes == lanes else Value("spread", [self], self.dtype, lanes)

    def shuffle(self, order: Sequence[int], second: Value | None = None) -> Value:
        """The lanes at these positions, which count on into the second vector."""
        return Value("shuffle", [self, self if second is None else second], self.dtype, len(order), list(order))

    def any(self) -> Value:
        return Value("any", [self], BOOL) if self.lanes > 1 else self

    __add__, __sub__, __mul__, __truediv__ = map(_operator, "+-*/")
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_operator(symbol, reflected=True) for symbol in "+-*/")
    __and__, __or__, __xor__, __lshift__, __rshift__ = map(_operator, ["&", "|", "^", "<<", ">>"])
    __lt__, __le__, __eq__, __ne__, __gt__, __ge__ = map(_operator, COMPARISONS)

    def __neg__(self) -> Value:
        return Value("negative", [self], self.dtype, self.lanes)

    def __invert__(self) -> Value:
        return Value("invert", [self], self.dtype, self.lanes)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is written; use `where` or `Kernel.when`")

    def __str__(self) -> str:
        return _show(self)


Operand = Value | float | np.generic  # a number takes the dtype of the values beside it
Index = Value | int


class Pointer(Value):
    """The address of numbers of `dtype`."""

    __slots__ = ()

    def at(self, index: Index) -> Pointer:
        return Pointer("at", [self, value(index)], self.dtype)

    def __getitem__(self, index: Index) -> Value:
        return self.load(index)

    def load(
        self, index: Index, lanes: int = 1, live: Value | None = None, stride: Value | None = None, steady: bool = False
    ) -> Value:
        """A number or a vector. With `live`, only so many lanes are read, and the others are 0.

        `steady` tells the emitter that `live` is the same in each iteration of the innermost loop.
        """
        return Value("load", [self, value(index), live, stride], self.dtype, lanes, steady)

    @property
    def address(self) -> Value:
        return Value("address", [self], INT64)


def value(x: Operand, dtype: np.dtype = INT64) -> Value:
    """A Python number as a constant."""
    return x if isinstance(x, Value) else Value("constant", (), dtype, 1, dtype.type(x).item())


def pointer(address: Value, dtype: np.dtype = INT64) -> Pointer:
    return Pointer("pointer", [address], dtype)


def align(*items: Operand) -> list[Value]:
    """The items as values of one dtype, which Python numbers adopt."""
    dtypes = {x.dtype for x in items if isinstance(x, Value)}
    if len(dtypes) != 1:
        raise TypeError(f"a kernel's operands must have one dtype, not {dtypes}")
    return [value(x, *dtypes) for x in items]


def _lanes(operands: Sequence[Value]) -> int:
    return max(x.lanes for x in operands)


def where(condition: Value, x: Operand, y: Operand) -> Value:
    x, y = align(x, y)
    return Value("where", [condition, x, y], x.dtype, _lanes([condition, x, y]))


def seldom(condition: Value, x: Value, usual: Value) -> Value:
    """Like `where`, but x is computed only if some lane needs it."""
    return Value("seldom", [condition.any(), where(condition, x, usual), usual], x.dtype, usual.lanes)


def pack(numbers: Sequence[Value]) -> Value:
    """A vector of these numbers."""
    return Value("pack", numbers, numbers[0].dtype, len(numbers))


def first(live: Value, lanes: int) -> Value:
    """Which lanes are among the first `live`."""
    return Value("first", [live], BOOL, lanes)


def instruction(name: str, *items: Operand) -> Value:
    """What the processor does in one go, by LLVM's name for it: "sqrt", "fmuladd", "sdiv"."""
    operands = align(*items)
    return Value("instruction", operands, operands[0].dtype, _lanes(operands), name)


def call(function: str | Value, *args: Value, returns: np.dtype | None = INT64) -> Value:
    """Call machine code, at an address or by a name that `cpu.symbols` knows. A vector is passed lane by lane."""
    detail, operands = (function, args) if isinstance(function, str) else (None, (function, *args))
    return Value("call", operands, returns, max([1, *(x.lanes for x in args)]), detail)  # type: ignore[arg-type]


def atomic(operation: str, word: Pointer, *operands: Index) -> Value:
    """The old word, from a "load", "xchg", "add", "max" or "cmpxchg" that no other thread can come between."""
    return Value("atomic", [word, *map(value, operands)], INT64, 1, operation)


def function(definition: Callable[..., Value]) -> Callable[..., Value]:
    """A function of values of one dtype. It prints as a call, and the emitter puts its definition in its place."""

    @wraps(definition)
    def use(*items: Operand) -> Value:
        operands = align(*items)
        return Value("function", operands, operands[0].dtype, _lanes(operands), definition)

    return use


class Statement(NamedTuple):
    """One of: let, variable, set, store, do, return, if, rarely, for, while."""

    kind: str
    args: Sequence[Any]
    body: Sequence[Statement] = ()


ARGS, SLOTS = (Pointer("name", (), INT64, 1, name) for name in ("args", "slots"))  # as the tape passes them


class Kernel:
    """A function of some arrays and then some integers. `plumbing` marks one that a listing need not spell out."""

    def __init__(self, name: str, plumbing: bool = False) -> None:
        self.name, self.plumbing = name, plumbing
        self.arrays: list[Pointer] = []
        self.numbers: list[Value] = []
        self.body: list[Statement] = []
        self._block, self._text = self.body, ""

    def unique(self, name: str) -> str:
        """The name that a new value gets. No two that are in use at once may have the same."""
        return name

    def array(self, name: str, dtype: np.dtype) -> Pointer:
        self.arrays.append(Pointer("name", (), dtype, 1, name))
        return self.arrays[-1]

    def number(self, name: str) -> Value:
        self.numbers.append(Value("name", (), INT64, 1, name))
        return self.numbers[-1]

    def let(self, name: str, x: Value) -> Any:
        """Compute x here, and give it a name."""
        named = type(x)("name", (), x.dtype, x.lanes, self.unique(name))
        self._block.append(Statement("let", [named, x]))
        return named

    def variable(self, name: str, x: Operand) -> Value:
        """A name that `set` can give new values."""
        x = value(x)
        named = Value("variable", (), x.dtype, x.lanes, self.unique(name))
        self._block.append(Statement("variable", [named, x]))
        return named

    def local(self, name: str, dtype: np.dtype, size: int) -> Pointer:
        """An array on the stack. If every index into it is a constant, LLVM keeps it in registers."""
        return self.let(name, Pointer("local", [value(size)], dtype))

    def set(self, variable: Value, x: Operand) -> None:
        self._block.append(Statement("set", align(variable, x)))

    def store(
        self, array: Pointer, index: Index, x: Operand, live: Value | None = None, stride: Value | None = None
    ) -> None:
        self._block.append(Statement("store", [array, value(index), align(array, x)[1], live, stride]))

    def do(self, x: Value) -> None:
        self._block.append(Statement("do", [x]))

    def leave(self, status: Index) -> None:
        self._block.append(Statement("return", [value(status)]))

    @contextmanager
    def into(self, block: list[Statement]) -> Iterator[None]:
        """Write statements into another block."""
        outer, self._block = self._block, block
        yield
        self._block = outer

    def _nested(self, kind: str, *args: Value) -> AbstractContextManager[None]:
        body: list[Statement] = []
        self._block.append(Statement(kind, args, body))
        return self.into(body)

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self._nested("if", condition)

    def rarely(self, condition: Value) -> AbstractContextManager[None]:
        """Like `when`, with the code out of the usual way."""
        return self._nested("rarely", condition)

    def as_long_as(self, condition: Value) -> AbstractContextManager[None]:
        return self._nested("while", condition)

    def range(self, name: str, stop: Index, start: Index = 0, step: Index = 1) -> Iterator[Value]:
        """Python runs the body of this loop once, to write it down."""
        counter = Value("name", (), INT64, 1, self.unique(name))
        with self._nested("for", counter, value(start), value(stop), value(step)):
            yield counter

    @property
    def text(self) -> str:
        if not self._text:  # `cached_property` would hold a lock, which a forked child could never get
            parameters = [f"{x.detail}: {x.dtype}[]" for x in self.arrays] + [x.detail for x in self.numbers]
            self._text = "\n".join([f"def {self.name}({', '.join(parameters)}):", *_lines(self.body, "    ")])
        return self._text


def plumbing(write: Callable[[Kernel], None]) -> Callable[[], Kernel]:
    """Declare a kernel that is always the same. It is written at first need."""

    @cache
    def kernel() -> Kernel:
        write(k := Kernel(write.__name__, plumbing=True))
        return k

    return kernel


def _lines(block: Sequence[Statement], indent: str) -> Iterator[str]:
    for kind, args, body in block:
        match kind:
            case "let" | "variable" | "set":
                line = f"{args[0]} = {args[1]}"
            case "store":
                line = _transfer("store", args[2].lanes, *args)
            case "for":
                counter, start, stop, step = (_show(x, INT64) for x in args)
                line = f"for {counter} in range({stop if (start, step) == ('0', '1') else f'{start}, {stop}, {step}'}):"
            case "do" | "return":
                line = f"{kind} {_show(args[0], INT64)}".removeprefix("do ")
            case "rarely":
                line = f"if {args[0]}:  # rarely"
            case _:
                line = f"{kind} {args[0]}:"
        yield indent + line
        yield from _lines(body, indent + "    ")


def _transfer(
    verb: str, lanes: int, array: Value, index: Value, x: Value | None, live: Value | None, stride: Value | None
) -> str:
    place = _show(index, INT64)
    if lanes == 1:
        return f"{array}[{place}]" + ("" if x is None else f" = {_show(x, array.dtype)}")
    options = [f"{name}={option}" for name, option in (("live", live), ("stride", stride)) if option is not None]
    return f"{verb}{lanes}({', '.join([str(array), place, *([] if x is None else [str(x)]), *options])})"


def _show(x: Value, known: np.dtype | None = None, binding: int = 0) -> str:
    """An expression as text. A constant shows its dtype, unless that is `known` from what stands beside it."""
    if x.op == "constant":
        text = repr(x.detail).removesuffix(".0") if x.detail or x.dtype.kind != "f" else repr(x.detail)
        return text if x.dtype is known or x.dtype == INT64 and known is None else f"{x.dtype}({text})"
    if x.op in ("name", "variable"):
        return x.detail
    if x.op == "load":
        return _transfer("load", x.lanes, *x.args[:2], None, *x.args[2:])  # type: ignore[call-arg]
    known = next((arg.dtype for arg in reversed(x.args[x.op == "where" :]) if arg.op != "constant"), None)
    if x.op in _BINDING:
        mine = _BINDING[x.op]
        text = f"{_show(x.args[0], known, mine + (mine <= 3))} {x.op} {_show(x.args[1], known, mine + 1)}"
        return f"({text})" if mine < binding or (binding in (3, 4) and mine < 4) else text
    if x.op in ("negative", "invert"):
        return "-~"[x.op == "invert"] + _show(x.args[0], None, 6)
    shown = [_show(arg, known) for arg in x.args]
    spelled: dict[str, tuple[Any, list[Any]]] = {
        "cast": (x.dtype, []),
        "view": ("view", [x.dtype]),
        "pointer": ("pointer", [x.dtype]),
        "local": ("local", [x.dtype]),
        "spread": ("spread", [x.lanes]),
        "first": ("first", [x.lanes]),
        "shuffle": ("shuffle", [x.detail]),
        "atomic": (f"atomic_{x.detail}", []),
    }
    name, more = spelled.get(x.op, (getattr(x.detail, "__name__", x.detail or x.op), []))
    return f"{name}({', '.join(map(str, shown + more))})"
