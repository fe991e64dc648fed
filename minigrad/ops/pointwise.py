"""What all elementwise ops share: promotion of dtypes, and the chain rule from one partial derivative per input."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from minigrad.core.arrays import check_dtype
from minigrad.core.graph import IDENTITY, Node, Op, apply
from minigrad.core.tensor import (
    FUNCTIONS,
    NUMBERS,
    Array,
    Tensor,
    TensorLike,
    as_node,
    as_tensor,
    bind,
    unchanged,
    wrap,
)
from minigrad.ops.base import OPS, register

if TYPE_CHECKING:
    from minigrad.compiler.cpu.ir import Value

BOOL, UINT64, FLOAT64 = np.dtype(bool), np.dtype(np.uint64), np.dtype(np.float64)
_UNCHANGED_BY = {"float": "f", "number": "fiu", "same": "fiub", "compare": "fiub", "logic": "b"}  # kinds of dtype
_MAY_OVERFLOW = {"add", "subtract", "multiply", "square", "power", "negative", "absolute", "floor_divide"}
Formula = Callable[..., Array]  # in NumPy's functions, so for arrays and Tensors alike
Partial = Callable[..., Array | float]
Lowering = Callable[..., "Value"]  # an op's expression in a kernel


class Elementwise(Op):
    """An op that works on each element alone. `partials[i](out, *inputs)` is its derivative in input i.

    A partial may be a Python number, or a boolean array that selects where the derivative passes unchanged.
    """

    def __init__(
        self,
        name: str,
        value: Formula,
        partials: Sequence[Partial],
        lower: Lowering | None = None,
        code: Formula | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        def infer(*inputs: Node, **params: object) -> tuple[Any, ...]:
            try:
                shape = np.broadcast_shapes(*(x.shape for x in inputs))
            except ValueError:
                shapes = " and ".join(str(x.shape) for x in inputs)
                raise ValueError(f"{name}: shapes {shapes} could not be broadcast together") from None
            if isinstance(value, np.ufunc):  # refuse what NumPy would, such as `-mask` or `~floats`
                value.resolve_dtypes((*(x.dtype for x in inputs), None))
            return shape, params.get("dtype", dtype or inputs[-1].dtype)

        def pull(
            g: Array, out: Array, inputs: Sequence[Array], wanted: Sequence[bool], **params: object
        ) -> list[Array | None]:
            if len(inputs) == 1:  # one and two inputs are spelled out: this is the hottest code of an eager sweep
                return [chain(g, partials[0](out, inputs[0]))]
            if len(inputs) == 2:
                (x, y), (in_x, in_y) = inputs, partials
                return [
                    chain(g, in_x(out, x, y)) if wanted[0] else None,
                    chain(g, in_y(out, x, y)) if wanted[1] else None,
                ]
            return [chain(g, partial(out, *inputs)) if want else None for partial, want in zip(partials, wanted)]

        def push(tangents: Sequence[Array | None], out: Array, inputs: Sequence[Array], **params: object) -> Array:
            terms = [chain(t, partial(out, *inputs)) for partial, t in zip(partials, tangents) if t is not None]
            return sum(terms[1:], terms[0])

        super().__init__(name, value, infer, pull, push, code=code, lower=lower)


def declare(
    name: str,
    value: Formula,
    *partials: Partial,
    doc: str,
    lower: Lowering | None = None,
    code: Formula | None = None,
    casts: str = "float",
) -> Callable[..., Tensor]:
    """Enter an elementwise op in the table, and return its public function.

    `lower(k, *values)` is its expression in a kernel, where k is `compiler.kernels.vocabulary`; or else `code` builds
    it from other ops. With neither, the compiler traces `value`. `casts` says how dtypes are treated: "float" computes
    in floating point, "same" keeps integers, "number" counts booleans as integers, "compare" gives booleans, and
    "logic" takes and gives booleans.
    """
    op = OPS[name] = Elementwise(name, value, partials, lower, code, BOOL if casts == "compare" else None)
    function = lift(op, value.nin if isinstance(value, np.ufunc) else len(partials), casts)
    function.__doc__ = doc
    function.__module__ = sys._getframe(1).f_globals["__name__"]  # the declaring module, where pickle will look
    return register(name)(function)


def lift(op: Op, arity: int, casts: str) -> Callable[..., Tensor]:
    """The function that converts and promotes its arguments, then applies the op."""

    def general(*args: TensorLike) -> Tensor:
        if len(args) != arity:
            raise TypeError(f"{op.name} takes {arity} argument(s), but {len(args)} were given")
        nodes, weak = promote(args, casts)
        return apply_to_numbers(op, nodes) if weak else wrap(apply(op, nodes))

    # The usual cases need no promotion: float Tensors of one dtype, and Python numbers.
    def unary(x: TensorLike, /) -> Tensor:
        if type(x) is Tensor and not (node := x.node).weak and node.dtype.kind == "f":
            return wrap(apply(op, (node,)))
        return general(x)

    def binary(x: Any, y: Any, /) -> Tensor:
        if type(x) is Tensor:
            if not (node := x.node).weak and (dtype := node.dtype).kind == "f":
                if type(y) is Tensor:
                    if (other := y.node).dtype is dtype:
                        return wrap(apply(op, (node, other)))
                elif type(y) in NUMBERS:
                    return wrap(apply(op, (node, number(y, dtype))))
        elif type(y) is Tensor and type(x) in NUMBERS and not (node := y.node).weak and node.dtype.kind == "f":
            return wrap(apply(op, (number(x, node.dtype), node)))
        return general(x, y)

    function: Callable[..., Tensor] = general
    if casts != "logic" and arity <= 2:
        function = unary if arity == 1 else binary
    function.__name__ = function.__qualname__ = op.name
    return function


def apply_to_numbers(op: Op, nodes: tuple[Node, ...]) -> Tensor:
    """An op on what stands for Python numbers. Python's integers never wrap round, so where int64 would, it raises."""
    result = apply(op, nodes, weak=True)
    if result.dtype.kind != "i":
        return wrap(result)
    if op.name in ("floor_divide", "remainder"):
        result = _checked_number(result, wrap(nodes[1]) != 0, "integer division by zero", ZeroDivisionError)
    if op.name in _MAY_OVERFLOW:
        with np.errstate(all="ignore"):
            in_floats = FUNCTIONS[op.name](*(wrap(cast(x, FLOAT64)) for x in nodes))
            fits = abs(in_floats - wrap(result)) < 2.0**62  # wrapping round moves a number by at least 2**64
        message = "a Python integer has 64 bits under a transform, and this result needs more; use a float"
        result = _checked_number(result, fits, message, OverflowError)
    return wrap(result)


def _checked_number(x: Node, ok: Tensor, message: str, error: type[Exception]) -> Node:
    return apply(REQUIRE, (ok.node, x), {"error": error, "message": message}, weak=True)


@lru_cache(maxsize=256)
def _shared_number(x: float, dtype: np.dtype) -> Node:
    return Node(np.array(x, dtype), (), dtype, weak=True)


def number(x: float, dtype: np.dtype) -> Node:
    """A Python number as a constant of the given dtype."""
    is_shared = x or type(x) is int  # 0.0 and -0.0 would share a key
    return _shared_number(x, dtype) if is_shared else _shared_number.__wrapped__(x, dtype)


def promote(args: Sequence[TensorLike], casts: str = "same") -> tuple[tuple[Node, ...], bool]:
    """Nodes of one dtype, by NumPy's rules, and whether all of them stand for Python numbers."""
    items: list[Any] = [x if type(x) in NUMBERS else as_node(x) for x in args]
    if len(items) == 2 and type(a := items[0]) is Node and not a.weak and a.dtype.kind in _UNCHANGED_BY[casts]:
        b = items[1]  # kept cheap: an array of a dtype that needs no promotion, and another like it or a number
        if type(b) is Node and b.dtype is a.dtype and not b.weak:
            return (a, b), False
        if type(b) in NUMBERS and a.dtype.kind == "f":
            return (a, number(b, a.dtype)), False
    kinds = [x if type(x) in NUMBERS else x.dtype.type(0).item() if x.weak else x.dtype for x in items]
    dtype = BOOL if casts == "logic" else np.result_type(*kinds)
    if casts == "float" and dtype.kind != "f":
        dtype = FLOAT64
    elif casts == "number" and dtype.kind == "b":
        dtype = np.dtype(np.int8)
    weak = all(type(kind) in NUMBERS for kind in kinds)
    if casts == "compare" and len(items) == 2 and all(np.result_type(kind).kind in "biuO" for kind in kinds):
        items, dtype = _comparable(items, dtype)
    return tuple(number(x, dtype) if type(x) in NUMBERS else _adopt(x, dtype) for x in items), weak


def _comparable(pair: list[Any], dtype: np.dtype) -> tuple[list[Any], np.dtype]:
    """Two integers in the same order as the pair, and a dtype that holds both: a uint8 may meet -1 or 300."""
    x, y = pair
    for side, other in [(x, y), (y, x)]:
        if type(side) is int and type(other) is Node:
            limits = np.iinfo(dtype)
            if not limits.min <= side <= limits.max:
                return [math.copysign(math.inf, side) if z is side else z for z in pair], FLOAT64
    if type(x) is not Node or type(y) is not Node:
        return pair, dtype
    dtype = np.result_type(x.dtype, y.dtype)
    if dtype.kind != "f":
        return pair, dtype
    # No type holds both int64 and uint64. A negative number is below any unsigned one, as 0 is below 1.
    negative = wrap(x if x.dtype.kind == "i" else y) < 0
    return [cast(where(negative, int(z.dtype.kind == "u"), wrap(z)).node, UINT64) for z in pair], UINT64


def _adopt(node: Node, dtype: np.dtype) -> Node:
    """Promote a node. One that stands for a Python int must fit its new dtype, as the int itself would have to."""
    if node.weak and node.dtype != dtype and node.dtype.kind in "iu" and dtype.kind in "iu":
        x, limits = wrap(node), np.iinfo(dtype)
        fits = (x >= limits.min) & (x <= limits.max)
        node = require(x, fits, f"a Python integer is out of bounds for {dtype}", OverflowError).node
        return cast(node, dtype, weak=True)
    return cast(node, dtype, node.weak)


def stored_as(x: TensorLike, dtype: DTypeLike) -> Tensor:
    """x as an array of this dtype would store it: arrays are cast, but a Python int that does not fit is refused."""
    x, dtype = as_tensor(x), check_dtype(dtype)
    return astype(wrap(_adopt(x.node, dtype)) if x.node.weak else x, dtype)


ASTYPE = OPS["astype"] = Elementwise(
    "astype", lambda x, dtype: x.astype(dtype), [lambda out, x: 1], lambda k, x, dtype: x.astype(dtype)
)


def cast(node: Node, dtype: np.dtype, weak: bool = False) -> Node:
    return node if node.dtype == dtype else apply(ASTYPE, (node,), {"dtype": dtype}, weak)


@register()
def astype(x: TensorLike, dtype: DTypeLike, copy: bool = True) -> Tensor:
    """Convert to another dtype. The derivative passes between float types, and stops at integers."""
    x, dtype = as_tensor(x), check_dtype(dtype)
    if not copy and x.dtype == dtype and not x.node.weak:
        return x
    result = unchanged(x) if x.dtype == dtype else wrap(cast(x.node, dtype))
    if not result.node.inputs:  # nothing is recorded, so in a picture the result stands for x
        result.name = x.name
    return result


def as_number(x: TensorLike) -> Tensor:
    """A 0-d value that promotes as a Python number does: times a float32 array, it gives float32."""
    node = as_node(x)
    if node.shape:
        raise ValueError(f"as_number needs a 0-d value, not one of shape {node.shape}")
    return wrap(apply(IDENTITY, (node,), weak=True))


def as_float(x: TensorLike) -> Tensor:
    """A Tensor that is float32 or float64; integers and booleans count as float64."""
    x = as_tensor(x)
    return x if x.dtype.kind == "f" else wrap(cast(x.node, FLOAT64, x.node.weak))


def _absorbing_product(a: np.ndarray, b: np.ndarray) -> Array:
    with np.errstate(invalid="ignore"):
        return _repaired(a * b, a, b)


def _repaired(product: Any, a: Array, b: Array) -> Array:
    # argmax stops at the first NaN, and is NumPy's cheapest way to find one.
    probe = product.item(product.argmax()) if product.size > 1 else product.size and product.item()
    return product if probe == probe else np.where((a == 0) | (b == 0), 0, product)


# A product in which an exact zero absorbs inf and NaN, so that a branch which was not selected cannot spoil a
# derivative. It must be a primitive: written with `where`, its own derivative would be wrong at the zeros.
CHAIN = OPS["chain"] = Elementwise(
    "chain",
    _absorbing_product,
    [lambda out, a, b: b, lambda out, a, b: a],
    lambda k, a, b: k.where((a == 0) | (b == 0), 0, a * b),
)
_chain = lift(CHAIN, 2, "float")


def chain(g: Array, partial: Any) -> Array:
    """One step of the chain rule: g times a partial derivative, with 0 * inf = 0 * NaN = 0."""
    if type(partial) is np.ndarray is type(g) and partial.dtype is g.dtype:  # the usual case first
        is_ordinary = not partial.ndim and 0 < abs(partial.item()) < math.inf  # so no zero can meet an inf
        return g * partial if is_ordinary else _repaired(g * partial, g, partial)
    if type(partial) in NUMBERS:
        if partial == 1:
            return g
        if partial == -1:
            return -g
    elif partial.dtype.kind == "b":
        if type(g) is np.ndarray is type(partial) and g.ndim:  # g's bits times 0 or 1: `where` without its branches
            return (g.view(f"i{g.itemsize}") * partial).view(g.dtype)
        return np.where(partial, g, 0)
    if type(g) is Tensor or type(partial) is Tensor:
        return _chain(g, partial)
    return _repaired(g * partial, g, partial)


WHERE = OPS["where"] = Elementwise(
    "where",
    np.where,
    [lambda out, c, x, y: 0, lambda out, c, x, y: c, lambda out, c, x, y: ~c],
    lambda k, c, x, y: k.where(c, x, y),
)


@register()
def where(condition: TensorLike, x: TensorLike | None = None, y: TensorLike | None = None) -> Any:
    """x where the condition holds, y elsewhere. A NaN in the branch not taken does not reach the derivative.

    With the condition alone, the indices where it holds, as in NumPy; their number must be known.
    """
    if x is None and y is None:
        return np.nonzero(as_tensor(condition).numpy())
    if x is None or y is None:
        raise ValueError("where takes both branches or neither")
    mask = cast(as_node(condition), BOOL)
    branches, weak = promote([x, y])
    return wrap(apply(WHERE, (mask, *branches), weak=weak and mask.weak))


def _required(ok: Array, x: Array, error: type[Exception], message: str) -> Array:
    if x.shape != ok.shape:
        x, ok = np.broadcast_arrays(x, ok)
    if not ok.all():
        raise error(message)
    return x


REQUIRE = OPS["require"] = Elementwise(
    "require", _required, [lambda out, ok, x: 0, lambda out, ok, x: 1], lambda k, ok, x: x
)


def require(x: TensorLike, ok: TensorLike, message: str, error: type[Exception] = ValueError) -> Tensor:
    """x, after a check that works in compiled code too: raises `error(message)` unless all of `ok` is true.

    The check runs only if the result is used.
    """
    x = as_tensor(x)
    if type(ok) is np.ndarray and ok.shape == x.shape and np.count_nonzero(ok) == ok.size:  # nothing is left to check
        return unchanged(x)
    return bind(REQUIRE, astype(ok, bool), x, error=error, message=message)
