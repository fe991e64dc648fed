"""What an elementwise op can use in its `lower(k, *values)`, beside the values' own operators. This module is `k`."""

from minigrad.compiler.cpu.arithmetic import (
    absolute,
    copysign,
    floor,
    floor_divide,
    fma,
    foreign,
    library,
    maximum,
    minimum,
    remainder,
    rint,
    sign,
    sqrt,
)  # fmt: skip
from minigrad.compiler.cpu.ir import call, function, value, where
from minigrad.compiler.cpu.polygamma import polygamma
from minigrad.compiler.cpu.vecmath import arctan, cos, erf, exp, expm1, log, log1p, power, sin, tanh, tanh_slope

__all__ = [
    "absolute", "arctan", "call", "copysign", "cos", "erf", "exp", "expm1", "floor", "floor_divide", "fma",
    "foreign", "function", "library", "log", "log1p", "maximum", "minimum", "polygamma", "power", "remainder", "rint",
    "sign", "sin", "sqrt", "tanh", "tanh_slope", "value", "where",
]  # fmt: skip
