"""NumPy's arithmetic on the values of a kernel, where one instruction is not quite it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.compiler.cpu import symbols
from minigrad.compiler.cpu.ir import Value, call, function, instruction, where

FLOAT64 = np.dtype(np.float64)


@function
def maximum(x: Value, y: Value) -> Value:
    return where(x != x, x, where(x > y, x, y))  # a NaN on either side wins, as in NumPy


@function
def minimum(x: Value, y: Value) -> Value:
    return where(x != x, x, where(x < y, x, y))


@function
def absolute(x: Value) -> Value:
    return instruction("fabs", x) if x.dtype.kind == "f" else where(x < 0, -x, x)


@function
def sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, where(x == 0, 0, x))) if x.dtype.kind in "fi" else where(x > 0, 1, x)


def floor(x: Value) -> Value:
    return instruction("floor", x) if x.dtype.kind == "f" else x


def rint(x: Value) -> Value:
    return instruction("rint", x) if x.dtype.kind == "f" else x


def sqrt(x: Value) -> Value:
    return instruction("sqrt", x)


def copysign(x: Value, y: Value) -> Value:
    return instruction("copysign", x, y)


@function
def fma(x: Value, y: Value, z: Value) -> Value:
    """x * y + z, in one instruction and one rounding where the processor has it."""
    return instruction("fmuladd", x, y, z)


def library(name: str, *args: Value) -> Value:
    """A function of the C library or of SciPy, lane by lane. It works in float64, which every system has them for."""
    return call(name, *(x.astype(FLOAT64) for x in args), returns=FLOAT64).astype(args[0].dtype)


def foreign(address: int, *args: Value) -> Value:
    """A C function of doubles that this process has loaded, lane by lane."""
    return library(symbols.register(address), *args)


def _divmod(x: Value, y: Value) -> tuple[Value, Value]:
    """Python's division, which rounds down, from the processor's, which rounds toward zero."""
    if x.dtype.kind == "f":
        rest = library("fmod", x, y)
        quotient = where(y == 0, x / y, rint((x - rest) / y))
        quotient, rest = (
            where(quotient == 0, copysign(quotient, x / y), quotient),
            where(rest == 0, copysign(rest, y), rest),
        )
    else:  # the processor traps on a division by 0, and on the lowest integer by -1; NumPy gives 0 and -x
        flips = (y == -1) if x.dtype.kind == "i" else (y != y)
        divisor = where((y == 0) | flips, 1, y)
        quotient = x / divisor
        rest = x - quotient * divisor
        quotient = where(y == 0, 0, where(flips, -x, quotient))
    wraps = ((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))
    return where(wraps, quotient - 1, quotient), where(wraps, rest + y, rest)


@function
def floor_divide(x: Value, y: Value) -> Value:
    return _divmod(x, y)[0]


@function
def remainder(x: Value, y: Value) -> Value:
    return _divmod(x, y)[1]


def _across_lanes(name: str, combine: Callable[[Value, Value], Value]) -> Callable[[Value], Value]:
    def definition(x: Value) -> Value:
        """Always in this order, so that a sum rounds the same way in every run."""
        if x.lanes == 1:
            return x
        half = 1 << (x.lanes - 1).bit_length() - 1
        low, high = x.shuffle(range(half)), x.shuffle(range(half, x.lanes))
        return definition(combine(low, high)) if 2 * half == x.lanes else combine(definition(low), definition(high))

    definition.__name__ = f"{name}_of_lanes"
    return lambda x: Value("function", [x], x.dtype, 1, definition)


COMBINE: dict[str, Any] = {"sum": Value.__add__, "max": maximum, "min": minimum}
ACROSS_LANES = {name: _across_lanes(name, combine) for name, combine in COMBINE.items()}
