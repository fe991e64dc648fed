"""The table of ops, and the helpers that declarations share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from minigrad.core.arrays import Shaped
from minigrad.core.context import current
from minigrad.core.graph import BUNDLE, Node, Op, Parts, Shape, Spec
from minigrad.core.tensor import FUNCTIONS, Tensor, bind

OPS: dict[str, Op] = {}
F = TypeVar("F", bound=Callable[..., Any])


def primitive(name: str, **rules: Any) -> Op:
    """Declare an op; `Op` describes the rules."""
    OPS[name] = Op(name, **rules)
    return OPS[name]


def linear(name: str, transpose: Callable[..., Any], **rules: Any) -> Op:
    """Declare an op that is linear in its first input: its own derivative, with `transpose(g, *inputs)` in reverse."""
    op: Op = primitive(
        name,
        pull=lambda g, out, inputs, wanted, **params: [transpose(g, *inputs, **params)],
        push=lambda tangents, out, inputs, **params: bind(op, tangents[0], *inputs[1:], **params),
        **rules,
    )
    return op


def register(*names: str) -> Callable[[F], F]:
    """Make NumPy's functions of these names (by default the function's own) dispatch to it."""

    def decorate(function: F) -> F:
        FUNCTIONS.update(dict.fromkeys(names or [function.__name__], function))
        return function

    return decorate


def composite(function: F) -> F:
    """Mark a function of one array that is made of several ops, so that a picture can show it as one."""

    @wraps(function)
    def marked(*args: object, **kwargs: object) -> Any:
        result = function(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and result.node.inputs and result.node is not args[0].node:
            call = None
            if current().observer is not None:
                call = tuple(map(_unwrapped, args)), {key: _unwrapped(x) for key, x in kwargs.items()}
            result.node.whole = function.__name__, args[0].node, call
        return result

    return cast(F, marked)


def _unwrapped(x: object) -> object:
    return x.node if isinstance(x, Tensor) else x


def infer_bundle(*inputs: Node, **params: object) -> tuple[Shape, np.dtype]:
    return (), BUNDLE


PICK: Op = Op(
    "pick",
    value=lambda results, index, spec: results[index],
    infer=lambda results, index, spec: (spec.shape, spec.dtype),
    pull=lambda g, out, inputs, wanted, index, spec: [Parts({index: g})],
    push=lambda tangents, out, inputs, index, spec: tangents[0].get(index),
    batch=lambda inputs, batched, size, index, spec: inputs[0][index],
    lower=lambda to, results, index, spec: results[index],
    # A bundle that the trace captured is still one value. One that was replayed is a list.
    replay=lambda results, index, spec: (
        bind(PICK, results, index=index, spec=spec) if isinstance(results, Tensor) else results[index]
    ),
)


def unbundle(results: object, specs: Sequence[Shaped]) -> list[Any]:
    """The separate results of an op that has several, given anything with their shapes and dtypes."""
    return [bind(PICK, results, index=index, spec=Spec(x.shape, x.dtype)) for index, x in enumerate(specs)]
