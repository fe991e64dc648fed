"""Vectors of numbers, as kernels see them. Each function here emits the LLVM instructions for one operation.

Kernels use vectors explicitly because LLVM's own vectorizer gives up on short rows, on pointers that may overlap and
on calls of exp, which is most of a small model.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

LANES = 16  # LLVM splits a vector into as many registers as the processor needs
BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)


def element_type(dtype: np.dtype) -> ir.Type:
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic or a function of the C library."""
    signature = ir.FunctionType(result, [x.type for x in args])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, signature, name), args)


def _arithmetic(floating: str, integer: str, boolean: str) -> tuple[Callable[..., Lanes], Callable[..., Lanes]]:
    def method(x: Any, y: Any) -> Lanes:
        x, y = align(x, y)
        return x.holding(getattr(x.builder, {"f": floating, "b": boolean}.get(x.dtype.kind, integer))(x.value, y.value))

    return method, lambda x, y: method(y, x)


def _comparison(symbol: str) -> Any:
    def method(x: Any, y: Any) -> Lanes:
        x, y = align(x, y)
        floating = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"  # NaN differs from everything
        instruction = {"f": floating, "i": "icmp_signed"}.get(x.dtype.kind, "icmp_unsigned")
        return x.holding(getattr(x.builder, instruction)(symbol, x.value, y.value), BOOL)

    return method


@dataclass(eq=False)
class Lanes:
    """A vector of one or `LANES` numbers. A weak one is a plain number, and adopts the dtype of what it meets."""

    builder: ir.IRBuilder
    value: ir.Value
    dtype: np.dtype
    weak: bool = False

    @classmethod
    def of(cls, builder: ir.IRBuilder, scalar: ir.Value, dtype: np.dtype, weak: bool = False) -> Lanes:
        empty = ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined)
        return cls(builder, builder.insert_element(empty, scalar, ir.IntType(32)(0)), dtype, weak)

    @property
    def count(self) -> int:
        return self.value.type.count

    @property
    def suffix(self) -> str:
        """How the names of LLVM's intrinsics spell this type."""
        return f"v{self.count}{self.value.type.element.intrinsic_name}"

    def holding(self, value: ir.Value, dtype: np.dtype | None = None) -> Lanes:
        return Lanes(self.builder, value, self.dtype if dtype is None else dtype)

    def constant(self, number: Any) -> Lanes:
        element = self.value.type.element(self.dtype.type(number).item() if self.dtype.kind == "f" else int(number))
        return Lanes.of(self.builder, element, self.dtype).widened(self.count)

    def lane(self, index: int = 0) -> ir.Value:
        return self.builder.extract_element(self.value, ir.IntType(32)(index))

    def shuffled(self, order: Any, second: Lanes | None = None) -> Lanes:
        """The lanes at these positions, which count on into the second vector."""
        positions = ir.Constant(ir.VectorType(ir.IntType(32), len(order)), list(order))
        return self.holding(self.builder.shuffle_vector(self.value, (second or self).value, positions))

    def widened(self, count: int = LANES) -> Lanes:
        return self if self.count == count else self.shuffled([0] * count)

    def intrinsic(self, name: str, *others: Any) -> Lanes:
        args = align(self, *others)
        result = args[0].value.type
        return args[0].holding(call(self.builder, f"llvm.{name}.{args[0].suffix}", result, *(x.value for x in args)))

    def view(self, dtype: Any) -> Lanes:
        """The same bits as another type."""
        target = ir.VectorType(element_type(np.dtype(dtype)), self.count)
        return self.holding(self.builder.bitcast(self.value, target), np.dtype(dtype))

    def astype(self, dtype: np.dtype) -> Lanes:
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self != 0
        if self.dtype.kind == "f" and dtype.kind != "f":  # saturating: a plain conversion of NaN is undefined
            wide = np.dtype(np.uint64) if dtype == np.uint64 else INT64
            name = f"llvm.fpto{'u' if wide.kind == 'u' else 's'}i.sat.v{self.count}i64.{self.suffix}"
            whole = call(self.builder, name, ir.VectorType(ir.IntType(64), self.count), self.value)
            return self.holding(whole, wide).astype(dtype)
        if self.dtype.kind == "f":
            instruction = "fpext" if dtype.itemsize == 8 else "fptrunc"
        elif dtype.kind == "f":
            instruction = "sitofp" if self.dtype.kind == "i" else "uitofp"
        else:
            narrower = dtype.itemsize < self.dtype.itemsize
            instruction = "trunc" if narrower else "sext" if self.dtype.kind == "i" else "zext"
        target = ir.VectorType(element_type(dtype), self.count)
        return self.holding(getattr(self.builder, instruction)(self.value, target), dtype)

    __add__, __radd__ = _arithmetic("fadd", "add", "or_")
    __sub__, __rsub__ = _arithmetic("fsub", "sub", "xor")
    __mul__, __rmul__ = _arithmetic("fmul", "mul", "and_")
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "", "")
    __and__, __rand__ = _arithmetic("", "and_", "and_")
    __or__, __ror__ = _arithmetic("", "or_", "or_")
    __xor__, __rxor__ = _arithmetic("", "xor", "xor")
    __lshift__, __rlshift__ = _arithmetic("", "shl", "")
    __rshift__, __rrshift__ = _arithmetic("", "ashr", "")
    __lt__, __le__, __eq__, __ne__, __gt__, __ge__ = map(_comparison, ["<", "<=", "==", "!=", ">", ">="])

    def __neg__(self) -> Lanes:
        return self.holding(self.builder.fneg(self.value)) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Lanes:
        return self ^ (1 if self.dtype == BOOL else -1)


def align(*items: Any) -> list[Lanes]:
    """The items as vectors of one dtype and length."""
    vectors = [x for x in items if isinstance(x, Lanes)]
    model = min(vectors, key=lambda x: x.weak)
    count = max(x.count for x in vectors)
    return [(x.astype(model.dtype) if isinstance(x, Lanes) else model.constant(x)).widened(count) for x in items]


def where(condition: Lanes, x: Any, y: Any) -> Lanes:
    x, y = align(x, y)
    count = max(x.count, condition.count)
    return x.holding(x.builder.select(*(v.widened(count).value for v in (condition.astype(BOOL), x, y))))


def maximum(x: Lanes, y: Any) -> Lanes:
    return where(x != x, x, where(x > y, x, y))  # a NaN on either side wins, as in NumPy


def minimum(x: Lanes, y: Any) -> Lanes:
    return where(x != x, x, where(x < y, x, y))


def absolute(x: Lanes) -> Lanes:
    return x.intrinsic("fabs") if x.dtype.kind == "f" else where(x < 0, -x, x)


def sign(x: Lanes) -> Lanes:
    return where(x > 0, 1, where(x < 0, -1, x))


def floor(x: Lanes) -> Lanes:
    return x.intrinsic("floor") if x.dtype.kind == "f" else x


def sqrt(x: Lanes) -> Lanes:
    return x.intrinsic("sqrt")


def fma(x: Lanes, y: Any, z: Any) -> Lanes:
    """x * y + z, in one instruction and one rounding where the processor has it."""
    return x.intrinsic("fmuladd", y, z)


def from_libm(name: str) -> Callable[..., Lanes]:
    """A function of the C library, called lane by lane."""

    def function(*items: Lanes) -> Lanes:
        args = align(*items)
        module, vector = args[0].builder.module, args[0].value.type
        wrapper = module.globals.get(f"{name}_{args[0].suffix}")
        if wrapper is None:  # once for a kernel, however often it is used: sixteen calls are slow to compile
            wrapper = ir.Function(module, ir.FunctionType(vector, [vector] * len(args)), f"{name}_{args[0].suffix}")
            wrapper.linkage = "internal"
            builder, result = ir.IRBuilder(wrapper.append_basic_block()), wrapper.args[0]
            for i in map(ir.IntType(32), range(vector.count)):
                scalars = [builder.extract_element(x, i) for x in wrapper.args]
                value = call(builder, name + "f" * (args[0].dtype.itemsize == 4), vector.element, *scalars)
                result = builder.insert_element(result, value, i)
            builder.ret(result)
        return args[0].holding(args[0].builder.call(wrapper, [x.value for x in args]))

    return function


def _divmod(x: Lanes, y: Lanes) -> tuple[Lanes, Lanes]:
    """Python's division, which rounds down, from the processor's, which rounds toward zero."""
    x, y = align(x, y)
    if x.dtype.kind == "f":
        rest = from_libm("fmod")(x, y)
        quotient = where(y == 0, x / y, ((x - rest) / y).intrinsic("rint"))
    else:  # the processor traps on a division by 0, and on the lowest integer by -1; NumPy gives 0 and -x
        flips = (y == -1) if x.dtype.kind == "i" else (y != y)
        divisor = where((y == 0) | flips, 1, y)
        quotient = x.holding((x.builder.sdiv if x.dtype.kind == "i" else x.builder.udiv)(x.value, divisor.value))
        rest = x - quotient * divisor
        quotient = where(y == 0, 0, where(flips, -x, quotient))
    wraps = ((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))
    return where(wraps, quotient - 1, quotient), where(wraps, rest + y, rest)


def floor_divide(x: Lanes, y: Lanes) -> Lanes:
    return _divmod(x, y)[0]


def remainder(x: Lanes, y: Lanes) -> Lanes:
    return _divmod(x, y)[1]


def _across(combine: Callable[[Lanes, Lanes], Lanes]) -> Callable[[Lanes], Lanes]:
    def reduce(x: Lanes) -> Lanes:
        while x.count > 1:  # always in this order, so that a sum rounds the same way in every run
            x = combine(x.shuffled(range(x.count // 2)), x.shuffled(range(x.count // 2, x.count)))
        return x

    return reduce


sum_of_lanes, max_of_lanes, min_of_lanes = _across(Lanes.__add__), _across(maximum), _across(minimum)
