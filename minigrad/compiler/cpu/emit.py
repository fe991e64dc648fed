"""The emitter: a kernel as LLVM IR. Every kernel becomes `i64 kernel(ptr args, ptr slots)`.

`args` holds two words for each array, a slot and a distance in bytes from the address in that slot, then the numbers.
No fast-math flag is set, so NaN and inf behave, and LLVM changes the order of no sum.
"""

from __future__ import annotations

import itertools
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from minigrad.compiler.cpu import ir
from minigrad.compiler.cpu.ir import ARGS, BOOL, INT32, INT64, SLOTS, Kernel, Pointer, Statement, Value
from minigrad.compiler.cpu.target import target

# LLVM's name for an operator on floats, signed integers, unsigned integers and booleans.
_OPERATORS = {
    "+": ("fadd", "add", "add", "or"),
    "-": ("fsub", "sub", "sub", "xor"),
    "*": ("fmul", "mul", "mul", "and"),
    "/": ("fdiv", "sdiv", "udiv", None),
    "&": (None, "and", "and", "and"),
    "|": (None, "or", "or", "or"),
    "^": (None, "xor", "xor", "xor"),
    "<<": (None, "shl", "shl", None),
    ">>": (None, "ashr", "lshr", None),
    "==": ("fcmp oeq", "icmp eq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne", "icmp ne"),  # NaN differs from everything
    **{
        symbol: (f"fcmp o{name}", f"icmp s{name}", f"icmp u{name}", f"icmp u{name}")
        for symbol, name in (("<", "lt"), ("<=", "le"), (">", "gt"), (">=", "ge"))
    },
}
_HAS_EFFECTS = re.compile(r"load|phi|atomic|cmpxchg|call (?!.*@llvm\.(?!masked))")  # or depends on memory
_BYTE = np.dtype(np.uint8)


def emit(kernel: Kernel, symbol: str) -> tuple[str, list[str]]:
    """The module's text, and the names of what it calls. The loader puts their addresses in the array `links`."""
    emitter = _Emitter()
    for i, array in enumerate(kernel.arrays):
        emitter.names[id(array)] = emitter.fresh(ir.pointer(SLOTS[ARGS[2 * i]] + ARGS[2 * i + 1]))
    for i, number in enumerate(kernel.numbers, 2 * len(kernel.arrays)):
        emitter.names[id(number)] = emitter.fresh(ARGS[i])
    emitter.block(kernel.body)
    module = [
        f"@links = global [{len(emitter.links) + 1} x ptr] zeroinitializer",
        f'define i64 @{symbol}(ptr %args, ptr %slots) nounwind "min-legal-vector-width"="512" {{',
        "start:",
        *emitter.allocations,
        *emitter.lines,
        "ret i64 0 }",
        '!0 = !{!"branch_weights", i32 100, i32 1}',
        '!1 = !{!"branch_weights", i32 1, i32 2000}',
    ]
    return "\n".join(module), list(emitter.links)


def _type(dtype: np.dtype | None, lanes: int = 1) -> str:
    if dtype is None:
        return "void"
    bits = 1 if dtype.kind == "b" else 8 * dtype.itemsize
    element = f"i{bits}" if dtype.kind != "f" else "float" if bits == 32 else "double"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _type_of(x: Value) -> str:
    return "ptr" if isinstance(x, Pointer) else _type(x.dtype, x.lanes)


def _suffix(dtype: np.dtype, lanes: int) -> str:
    """How the names of LLVM's intrinsics spell a type."""
    return f"v{lanes}" * (lanes > 1) + ("f" if dtype.kind == "f" else "i") + str(8 * dtype.itemsize)


def _in_memory(dtype: np.dtype) -> np.dtype:
    return _BYTE if dtype == BOOL else dtype


def _vector(numbers: Sequence[int], element: str = "i32") -> str:
    return f"<{len(numbers)} x {element}> <{', '.join(f'{element} {number}' for number in numbers)}>"


def _raw(text: str, dtype: np.dtype, lanes: int) -> Value:
    """What was emitted already, as a value again."""
    return Value("raw", (), dtype, lanes, text)


class _Emitter:
    """A method `on_<op>` writes the instructions for an expression, and returns the name of its result."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.allocations: list[str] = []
        self.links: dict[str, int] = {}
        self.names = {id(ARGS): "%args", id(SLOTS): "%slots"}
        self.known: dict[int, tuple[Value, str]] = {}  # the parts of the current statement that are computed already
        self.available: dict[str, str] = {}  # the names of the pure instructions that have surely run, by their text
        self.after: dict[int, int] = {}  # for each `let`, the line that ends it
        self.count = itertools.count()
        self.label = "start"

    def write(self, instruction: str) -> str:
        if instruction in self.available:
            return self.available[instruction]
        name = f"%t{next(self.count)}"
        self.lines.append(f"{name} = {instruction}")
        if not _HAS_EFFECTS.match(instruction):
            self.available[instruction] = name
        return name

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Code that may not run, so that what it computes is not available after it."""
        count = len(self.available)
        yield
        while len(self.available) > count:
            self.available.popitem()

    def allocate(self, kind: str) -> str:
        name = f"%t{next(self.count)}"
        self.allocations.append(f"{name} = alloca {kind}")
        return name

    def begin(self, label: str, leaving: str) -> None:
        """End the current block with a jump, and begin another."""
        self.lines += [leaving, f"{label}:"]
        self.label = label

    def intrinsic(self, name: str, result: str, *args: str) -> str:
        """LLVM's parser declares an intrinsic at its first use."""
        text = f"call {result} @llvm.{name}({', '.join(args)})"
        if result == "void":
            self.lines.append(text)
            return ""
        return self.write(text)

    def branch(self, test: str, yes: Callable[[], Any], no: Callable[[], Any], kind: str = "", odds: str = "") -> str:
        """Run one of two pieces of code. If they give a value of this `kind`, the name of the one that ran."""
        number, known, incoming = next(self.count), self.known, []
        leaving = f"br i1 {test}, label %yes{number}, label %no{number}" + (odds and f", !prof {odds}")
        for side, code in ("yes", yes), ("no", no):
            self.begin(f"{side}{number}", leaving)
            self.known, leaving = dict(known), f"br label %end{number}"
            with self.scope():
                incoming.append(f"[{code()}, %{self.label}]")
        self.begin(f"end{number}", leaving)
        self.known = known
        return kind and self.write(f"phi {kind} {', '.join(incoming)}")

    def loop(self, test: Callable[[], str], body: Callable[[], None]) -> None:
        number = next(self.count)
        self.begin(f"test{number}", f"br label %test{number}")
        self.begin(f"body{number}", f"br i1 {test()}, label %body{number}, label %after{number}")
        with self.scope():
            body()
        self.begin(f"after{number}", f"br label %test{number}")

    def counted(self, start: str, stop: str, step: str, body: Callable[[str], None]) -> None:
        place = self.allocate("i64")
        self.lines.append(f"store i64 {start}, ptr {place}")

        def iteration() -> None:
            body(counter := self.write(f"load i64, ptr {place}"))
            self.lines.append(f"store i64 {self.write(f'add nsw i64 {counter}, {step}')}, ptr {place}")

        self.loop(lambda: self.write(f"icmp slt i64 {self.write(f'load i64, ptr {place}')}, {stop}"), iteration)

    # Statements

    def block(self, statements: Sequence[Statement]) -> None:
        for kind, args, body in statements:
            self.known = {}
            self.statement(kind, args, body)

    def statement(self, kind: str, args: Sequence[Any], body: Sequence[Statement]) -> None:
        x = args[0]
        match kind:
            case "let":
                self.names[id(x)], self.after[id(x)] = self.get(args[1]), len(self.lines) - 1
            case "variable" | "set":
                if kind == "variable":
                    self.names[id(x)] = self.allocate(_type_of(x))
                self.lines.append(f"store {self.typed(args[1].spread(x.lanes))}, ptr {self.names[id(x)]}")
            case "store":
                self.store(*args)
            case "do":
                self.get(x)
            case "return":
                self.begin(f"dead{next(self.count)}", f"ret {self.typed(x)}")
            case "if" | "rarely":
                self.branch(self.get(x), lambda: self.block(body), lambda: None, odds="!1" * (kind == "rarely"))
            case "while":
                self.loop(lambda: self.fresh(x), lambda: self.block(body))
            case "for":

                def iteration(counter: str) -> None:
                    self.names[id(x)] = counter
                    self.block(body)

                start, stop, step = map(self.get, args[1:])
                self.counted(start, stop, step, iteration)

    def store(self, array: Pointer, index: Value, x: Value, live: Value | None, stride: Value | None) -> None:
        x = x.astype(_in_memory(x.dtype))
        place, data, size = self.get(array.at(index)), self.typed(x), x.dtype.itemsize

        def whole() -> None:
            self.lines.append(f"store {data}, ptr {place}, align {size}")

        if live is None:
            whole()
        elif stride is None:
            masked = lambda: self.masked("store", "void", x, live, f"ptr align {size} {place}", data)
            by_halves = lambda: self.store_by_halves(Pointer("raw", (), x.dtype, 1, place), x, live)
            self.branch(
                self.get(live >= x.lanes), whole, masked if target().vector_bytes == 64 else by_halves, odds="!0"
            )
        else:
            self.masked("scatter", "void", x, live, self.places(place, x, stride), data)

    def store_by_halves(self, place: Pointer, x: Value, live: Value) -> None:
        """Half of the vector, a quarter and so on, by the bits of `live`. A masked store is slow without AVX-512."""
        while half := x.lanes // 2:
            wanted, low, high = live & half != 0, x.shuffle(range(half)), x.shuffle(range(half, x.lanes))
            self.get(low)
            self.branch(self.get(wanted), partial(self.store, place, ir.value(0), low, None, None), lambda: None)
            place, x = place.at(live & half), ir.where(wanted, high, low)

    # Expressions

    def get(self, x: Value) -> str:
        if id(x) not in self.known:
            method = self.on_operator if x.op in _OPERATORS else getattr(self, f"on_{x.op}")
            self.known[id(x)] = x, method(x, *x.args)
        return self.known[id(x)][1]

    def fresh(self, x: Value) -> str:
        self.known = {}
        return self.get(x)

    def typed(self, x: Value) -> str:
        return f"{_type_of(x)} {self.get(x)}"

    def on_raw(self, x: Value) -> str:
        return x.detail

    def on_name(self, x: Value) -> str:
        return self.names[id(x)]

    def on_variable(self, x: Value) -> str:
        return self.write(f"load {_type_of(x)}, ptr {self.names[id(x)]}")

    def on_constant(self, x: Value) -> str:
        return "0x" + struct.pack(">d", x.detail).hex() if x.dtype.kind == "f" else str(x.detail).lower()

    def on_spread(self, x: Value, number: Value) -> str:
        if number.op == "constant":
            return f"splat ({self.typed(number)})"
        kind = _type_of(x)
        one = self.write(f"insertelement {kind} poison, {self.typed(number)}, i32 0")
        return self.write(f"shufflevector {kind} {one}, {kind} poison, <{x.lanes} x i32> zeroinitializer")

    def on_pack(self, x: Value, *numbers: Value) -> str:
        vector = "poison"
        for lane, number in enumerate(numbers):
            vector = self.write(f"insertelement {_type_of(x)} {vector}, {self.typed(number)}, i32 {lane}")
        return vector

    def on_operator(self, x: Value, a: Value, b: Value) -> str:
        name = _OPERATORS[x.op]["fiub".index(a.dtype.kind)]
        return self.write(f"{name} {self.typed(a.spread(x.lanes))}, {self.get(b.spread(x.lanes))}")

    def on_negative(self, x: Value, a: Value) -> str:
        return self.write(f"fneg {self.typed(a)}") if a.dtype.kind == "f" else self.get(0 - a)

    def on_invert(self, x: Value, a: Value) -> str:
        return self.get(a ^ ~a.dtype.type(0))

    def on_where(self, x: Value, *operands: Value) -> str:
        condition, a, b = operands[0], *(operand.spread(x.lanes) for operand in operands[1:])
        return self.write(f"select {self.typed(condition)}, {self.typed(a)}, {self.typed(b)}")

    def on_seldom(self, x: Value, condition: Value, rare: Value, usual: Value) -> str:
        result = self.get(usual)
        return self.branch(self.get(condition), lambda: self.get(rare), lambda: result, _type_of(x), odds="!1")

    def on_cast(self, x: Value, a: Value) -> str:
        if x.dtype == BOOL:
            return self.get(a != 0)
        if a.dtype.kind == "f" and x.dtype.kind != "f":  # saturating: a plain conversion of NaN is undefined
            wide = x.dtype if x.dtype == np.uint64 else INT64
            name = f"fpto{'s' if wide == INT64 else 'u'}i.sat.{_suffix(wide, x.lanes)}.{_suffix(a.dtype, x.lanes)}"
            whole = self.intrinsic(name, _type(wide, x.lanes), self.typed(a))
            return self.get(_raw(whole, wide, x.lanes).astype(x.dtype))
        if _type_of(x) == _type_of(a):
            return self.get(a)
        narrower, signed = x.dtype.itemsize < a.dtype.itemsize, a.dtype.kind == "i"
        if a.dtype.kind == "f":
            name = "fptrunc" if narrower else "fpext"
        elif x.dtype.kind == "f":
            name = "sitofp" if signed else "uitofp"
        else:
            name = "trunc" if narrower else "sext" if signed else "zext"
        return self.write(f"{name} {self.typed(a)} to {_type_of(x)}")

    def on_view(self, x: Value, a: Value) -> str:
        return self.write(f"bitcast {self.typed(a)} to {_type_of(x)}")

    def on_shuffle(self, x: Value, a: Value, b: Value) -> str:
        if x.lanes == 1:
            return self.write(f"extractelement {self.typed(a)}, i32 {x.detail[0]}")
        return self.write(f"shufflevector {self.typed(a)}, {self.typed(b)}, {_vector(x.detail)}")

    def on_any(self, x: Value, a: Value) -> str:
        return self.write(f"icmp ne i{a.lanes} {self.write(f'bitcast {self.typed(a)} to i{a.lanes}')}, 0")

    def on_first(self, x: Value, live: Value) -> str:
        """A mask is made where `live` was named, which may be outside the loops that use it."""
        start, count = len(self.lines), ir.instruction("smin", live, x.lanes).astype(INT32).spread(x.lanes)
        mask = self.write(f"icmp slt {_vector(range(x.lanes))}, {self.get(count)}")
        if id(live) in self.after:
            self.lines[self.after[id(live)]] += "".join(f"\n{line}" for line in self.lines[start:])
            del self.lines[start:]
        return mask

    def on_instruction(self, x: Value, *operands: Value) -> str:
        args = [self.typed(operand.spread(x.lanes)) for operand in operands]
        return self.intrinsic(f"{x.detail}.{_suffix(x.dtype, x.lanes)}", _type_of(x), *args)

    def on_function(self, x: Value, *operands: Value) -> str:
        return self.get(x.detail(*operands).spread(x.lanes))

    def on_at(self, x: Pointer, array: Pointer, index: Value) -> str:
        return self.write(f"getelementptr {_type(_in_memory(x.dtype))}, ptr {self.get(array)}, {self.typed(index)}")

    def on_pointer(self, x: Pointer, address: Value) -> str:
        return self.write(f"inttoptr {self.typed(address)} to ptr")

    def on_local(self, x: Pointer, size: Value) -> str:
        alignment = min(target().vector_bytes, 1 << (size.detail * x.dtype.itemsize).bit_length() - 1)
        return self.allocate(f"[{size.detail} x {_type(_in_memory(x.dtype))}], align {alignment}")

    def on_address(self, x: Value, array: Pointer) -> str:
        return self.write(f"ptrtoint ptr {self.get(array)} to i64")

    def on_load(self, x: Value, array: Pointer, index: Value, live: Value | None, stride: Value | None) -> str:
        stored = _raw("zeroinitializer", _in_memory(x.dtype), x.lanes)
        place, kind, size = self.get(array.at(index)), _type_of(stored), x.dtype.itemsize
        whole = lambda: self.write(f"load {kind}, ptr {place}, align {size}")
        if live is None:
            loaded = whole()
        elif stride is not None:
            loaded = self.masked("gather", kind, stored, live, self.places(place, stored, stride))
        else:
            part = lambda: self.masked("load", kind, stored, live, f"ptr align {size} {place}")
            if x.detail and target().has_masks and size >= 4:
                loaded = part()
            else:  # only the last vector of a row needs the mask, which costs time
                loaded = self.branch(self.get(live >= x.lanes), whole, part, kind, odds="!0")
        return self.get(_raw(loaded, stored.dtype, x.lanes).astype(x.dtype))

    def places(self, place: str, like: Value, stride: Value) -> str:
        """The address of each lane."""
        distances = self.write(f"mul {_vector(range(like.lanes), 'i64')}, {self.get(stride.spread(like.lanes))}")
        pointers = self.write(f"getelementptr {_type(like.dtype)}, ptr {place}, <{like.lanes} x i64> {distances}")
        return f"<{like.lanes} x ptr> align {like.dtype.itemsize} {pointers}"

    def masked(self, verb: str, result: str, like: Value, live: Value, place: str, data: str = "") -> str:
        name = f"masked.{verb}.{_suffix(like.dtype, like.lanes)}.{f'v{like.lanes}' * place.startswith('<')}p0"
        mask = self.typed(ir.first(live, like.lanes))
        return self.intrinsic(name, result, *([data, place, mask] if data else [place, mask, self.typed(like)]))

    def on_atomic(self, x: Value, word: Pointer, *operands: Value) -> str:
        args = ", ".join(map(self.typed, [word, *operands]))
        if x.detail == "load":
            return self.write(f"load atomic i64, {args} acquire, align 8")
        if x.detail == "cmpxchg":
            return self.write(f"extractvalue {{i64, i1}} {self.write(f'cmpxchg {args} seq_cst seq_cst')}, 0")
        return self.write(f"atomicrmw {x.detail} {args} seq_cst")

    def on_call(self, x: Value, *args: Value) -> str:
        if x.detail == "prefetch":
            return self.intrinsic("prefetch.p0", "void", self.typed(args[0]), "i32 0", "i32 3", "i32 1")
        if x.detail == "memcpy":
            return self.intrinsic("memcpy.inline.p0.p0.i64", "void", *map(self.typed, args), "i1 false")
        if x.lanes > 1:
            return self.lane_by_lane(x, args)
        if x.detail is None:
            callee, args = self.get(ir.pointer(args[0])), args[1:]
        else:
            link = self.links.setdefault(x.detail, len(self.links))
            callee = self.write(f"load ptr, ptr getelementptr (ptr, ptr @links, i64 {link})")
        text = f"call {_type(x.dtype)} {callee}({', '.join(map(self.typed, args))})"
        if x.dtype is None:
            self.lines.append(text)
            return ""
        return self.write(text)

    def lane_by_lane(self, x: Value, args: Sequence[Value]) -> str:
        """A loop over the lanes, by way of the stack: a call for each would be slow to compile."""

        def on_stack(vector: Value) -> Pointer:
            return Pointer("raw", (), vector.dtype, 1, self.allocate(_type(vector.dtype, x.lanes)))

        places, result = [on_stack(arg) for arg in args], on_stack(x)
        for arg, place in zip(args, places):
            self.store(place, ir.value(0), arg.spread(x.lanes), None, None)

        def iteration(counter: str) -> None:
            known, lane = dict(self.known), _raw(counter, INT64, 1)
            self.store(result, lane, ir.call(x.detail, *(place[lane] for place in places), returns=x.dtype), None, None)
            self.known = known

        self.counted("0", str(x.lanes), "1", iteration)
        return self.get(result.load(0, x.lanes))
