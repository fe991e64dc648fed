"""The body of a fused loop: its operations on one element or one vector, for both writers of loops."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from minigrad.compiler.cpu import ir
from minigrad.compiler.cpu.ir import Kernel, Value
from minigrad.compiler.kernels import vocabulary
from minigrad.compiler.kernels.views import View
from minigrad.ops.base import OPS

_CHAIN = OPS["chain"].lower
# Through these a NaN either reaches the result or does not matter to it.
_KEEPS_NAN = {
    OPS[name].lower for name in ("chain", "add", "subtract", "multiply", "negative", "divide", "square", "where")
}


class Literal(NamedTuple):
    """A constant of a formula. It is kept as text, since 0.0 == -0.0."""

    text: str
    dtype: np.dtype


Name = str | Literal  # "a0" is the first array read, and "v0" the result of the first operation


def literal_value(literal: Literal) -> Value:
    return ir.value(float(literal.text) if literal.dtype.kind == "f" else int(literal.text), literal.dtype)


class Result(NamedTuple):
    """A value that a loop stores. A reduction's view has stride 0 along the reduced axes."""

    view: View
    value: Name
    reduction: str | None = None


class Operation(NamedTuple):
    lower: Callable[..., Value] | None  # None checks that the operand is true
    operands: tuple[Name, ...]
    params: tuple[tuple[str, Any], ...] = ()


def neutral(reduction: str, dtype: np.dtype) -> Value:
    """Where a reduction starts."""
    if reduction == "sum" or dtype.kind == "b":
        return ir.value(reduction == "min", dtype)
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return ir.value(low if reduction == "max" else high, dtype)


def compute(
    k: Kernel,
    operations: Sequence[Operation],
    values: dict[Name, Value],
    wanted: Sequence[Name],
    check: Callable[[Value], None],
) -> float:
    """Write the operations, and add their results to `values`. Returns a guess at their cycles.

    The chain rule's product makes 0 · inf and 0 · NaN zero, which takes four more instructions. It differs from the
    plain product only where that is NaN. So we speculate: plain products first, and again with care if a NaN comes out.
    """
    numbered = {f"v{number}": operation for number, operation in enumerate(operations)}
    get = lambda name: values[name] if isinstance(name, str) else literal_value(name)
    apply = lambda lower, operands, params: lower(vocabulary, *map(get, operands), **dict(params))
    speculative = _speculative(numbered)
    cycles = 0.0
    for name, (lower, operands, params) in numbered.items():
        if lower is None:
            check(get(operands[0]))
            continue
        result = apply(OPS["multiply"].lower if name in speculative and lower is _CHAIN else lower, operands, params)
        cycles += _cycles(result)
        values[name] = k.let(name, result)
    if doubtful := [name for name in speculative if name in wanted]:
        results = {name: k.variable(f"{name}_checked", values[name]) for name in doubtful}
        is_nan = [values[name] != values[name] for name in doubtful]
        with k.rarely(reduce(operator.or_, is_nan).any()):
            for name in speculative:
                values[name] = k.let(f"{name}_again", apply(*numbered[name]))
            for name, variable in results.items():
                k.set(variable, values[name])
        values.update(results)
    return cycles


def _speculative(operations: dict[str, Operation]) -> list[str]:
    """The chain rule's products whose NaN would show in a result, and what is computed from them, in order."""
    hidden: set[Name] = set()
    for name, (lower, operands, _) in reversed(operations.items()):
        if name in hidden or lower not in _KEEPS_NAN:
            hidden.update(operands)
    found: list[str] = []
    for name, (lower, operands, _) in operations.items():
        if (lower is _CHAIN and name not in hidden) or any(x in found for x in operands):
            found.append(name)
    return found


def _cycles(x: Value) -> float:
    """Roughly, for a full vector."""
    if x.op == "call":
        own = 40.0 * x.lanes
    elif x.op == "function" and x.detail.__module__.endswith("vecmath"):
        own = 16.0
    else:
        own = 8.0 if x.op == "/" or x.detail == "sqrt" else 0.5 * bool(x.args)
    return own + sum(map(_cycles, x.args))
