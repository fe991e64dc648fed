"""Teach numba the vocabulary of kernels: a vector type, and each function of `lanes`, `vecmath` and `access`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core.datamodel import default_manager
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

from minigrad.compiler import access, lanes
from minigrad.compiler.access import Pointer
from minigrad.compiler.cpu import vecmath
from minigrad.compiler.lanes import LANES, Lanes, element_type


class Vector(types.Type):
    def __init__(self, dtype: np.dtype, count: int) -> None:
        self.element, self.count = dtype, count
        super().__init__(f"{dtype}x{count}")


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(element_type(kind.element), kind.count))


def _dtype(kind: Any) -> np.dtype:
    return np.dtype(types.unliteral(kind).name)


def _emit(function: Callable[..., Any], builder: ir.IRBuilder, kinds: Any, values: Any) -> Any:
    """Call an emitting function on numba's values."""

    def argument(kind: Any, value: ir.Value) -> Any:
        if isinstance(kind, Vector):
            return Lanes(builder, value, kind.element)
        if isinstance(kind, types.CPointer):
            return Pointer(builder, value, _dtype(kind.dtype))
        if isinstance(kind, types.Function):  # a cast, such as float32, names its dtype
            return np.dtype(next(name for name, cast in NAMES.items() if cast is kind.typing_key))
        return Lanes.of(builder, value, _dtype(kind), weak=True)

    return function(*map(argument, kinds, values))


@cache
def _result_type(function: Callable[..., Any], kinds: tuple[Any, ...]) -> Any:
    """Find the type of a result by emitting the code once into a scratch module."""
    scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "scratch")
    blanks = [default_manager[kind].get_value_type()(ir.Undefined) for kind in kinds]
    result = _emit(function, ir.IRBuilder(scratch.append_basic_block()), kinds, blanks)
    if isinstance(result, Lanes):
        return Vector(result.dtype, result.count)
    if isinstance(result, Pointer):
        return types.CPointer(from_dtype(result.dtype))
    return types.none if result is None else types.boolean if result.type.width == 1 else types.int64


def _expose(function: Callable[..., Any], *patterns: tuple[Any, ...]) -> None:
    """Let compiled code call the function: with any arguments or, for an operator, where a pattern has a vector."""

    class Template(AbstractTemplate):
        key = function

        def generic(self, args: Any, kws: Any) -> Any:
            if patterns and not any(isinstance(kind, Vector) for kind in args):
                return None
            return signature(_result_type(function, args), *args)

    def lower(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> Any:
        result = _emit(function, builder, sig.args, args)
        return context.get_dummy_value() if result is None else getattr(result, "value", result)

    if patterns:
        infer_global(function)(Template)
    else:
        infer_global(function, types.Function(Template))
    for pattern in patterns or [(types.VarArg(types.Any),)]:
        lower_builtin(function, *pattern)(lower)


def _cast(dtype: np.dtype) -> Callable[[Lanes], Lanes]:
    return lambda x: Lanes(x.builder, x.astype(dtype).value, dtype)


_FUNCTIONS = {
    lanes: "where maximum minimum absolute sign floor sqrt fma floor_divide remainder "
    "sum_of_lanes max_of_lanes min_of_lanes",
    vecmath: "exp expm1 log log1p tanh",
    access: "operand load store scratch transpose spread blend fails prefetch address_of call_address invoke "
    "words_at peek exchange fetch_add fetch_max give_way",
}
_SCALARS = [types.Number, types.Boolean]
_LIBM = ["sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "hypot"]
NAMES: dict[str, Any] = {
    **{name: getattr(module, name) for module, names in _FUNCTIONS.items() for name in names.split()},
    **{name: lanes.from_libm(name) for name in _LIBM},
    **{np.dtype(code).name: _cast(np.dtype(code)) for code in "?bhiqBHIQfd"},
    "power": lanes.from_libm("pow"),
}
for function in NAMES.values():
    _expose(function)
for name in ["add", "sub", "mul", "truediv", "and_", "or_", "xor", "lt", "le", "eq", "ne", "gt", "ge"]:
    _expose(
        getattr(operator, name), (Vector, Vector), *((Vector, x) for x in _SCALARS), *((x, Vector) for x in _SCALARS)
    )
for name in ["neg", "invert"]:
    _expose(getattr(operator, name), (Vector,))
NAMES.update(LANES=LANES, inf=math.inf)
