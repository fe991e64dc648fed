"""Powers of roots, such as `sqrt(x)**2` and `norm(x)**2`, whose derivatives at 0 the chain rule cannot find.

There the root is infinitely steep or has a corner, and the power is flat. The true derivative is the limit of their
product, which no convention for 0 · ∞ can give. So where the root is 0, the same value is computed from the radicand,
as x or Σx², and the derivatives come from that.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import wraps
from typing import NamedTuple

import numpy as np

from minigrad.core.graph import Node, Op, apply, live_tags
from minigrad.core.tensor import Tensor, TensorLike, wrap
from minigrad.ops.base import register
from minigrad.ops.pointwise import where

_SCALINGS = {"multiply": (0, 1), "divide": (0,), "negative": (0,)}  # and the inputs that they are linear in
_MOVES = dict.fromkeys(["reshape", "transpose", "broadcast_to", "slice", "take"], (0,))
_LINEAR = _SCALINGS | _MOVES
_DEPTH = 4  # ops between a root and its power; every square pays for the search


class Root(NamedTuple):
    """An op that computes `radicand(*inputs, **params) ** (1 / degree(node))`. A root's degree exceeds 1."""

    degree: Callable[[Node], float]
    radicand: Callable[..., Tensor]


ROOTS: dict[Op | None, Root] = {}
Path = list[tuple[Node, int]]  # from a root to its use: each op on the way, and which of its inputs the way enters by


def may_hold_root(node: Node) -> bool:
    """A quick test, which spares most squares the search."""
    return node.op is not None and (node.op in ROOTS or node.op.name in _LINEAR)


def _roots_of(node: Node, through: dict[str, tuple[int, ...]], depth: int = _DEPTH) -> list[tuple[Node, Path]]:
    """The roots that may be 0, of which a node is a multiple or a rearrangement."""
    if node.op is None or not node.inputs:
        return []
    if node.op in ROOTS:
        return [(node, [])] if ROOTS[node.op].degree(node) > 1 and _needs_limit(node) else []
    if not depth or node.op.name not in through:
        return []
    return [
        (root, [*path, (node, place)])
        for place in through[node.op.name]
        for root, path in _roots_of(node.inputs[place], through, depth - 1)
    ]


def _needs_limit(root: Node) -> bool:
    if root.value is not None and root.value.all():
        return False
    return set(live_tags(root.inputs)) <= set(root.tags)  # else `no_grad` has cut the root off from its radicand


def _by_radicand(root: Node, exponent: float) -> Tensor:
    degree, radicand = ROOTS[root.op]
    ratio = round(exponent / degree(root), 6)  # 3 thirds are 1, in float32 too
    result = radicand(*map(wrap, root.inputs), **root.params)
    return result if ratio == 1 else result**ratio


def _along(path: Path, value: Tensor, exponent: float) -> Tensor:
    """Redo the ops of a path on a power of its root, with the same power of each factor."""
    for node, place in path:
        assert node.op is not None
        if node.op.name == "negative":
            value = value if exponent % 2 == 0 else -value
            continue
        inputs = [wrap(x) for x in node.inputs]
        inputs[place] = value
        if node.op.name in _SCALINGS and exponent != 1:
            inputs[1 - place] = inputs[1 - place] ** exponent
        value = wrap(apply(node.op, tuple(x.node for x in inputs), node.params))
    return value


def _at_zeros(limit: Tensor, result: Tensor) -> Tensor:
    chosen = where((result == 0) & (limit == 0), limit, result)
    chosen.node.weak = result.node.weak
    return chosen


def power_with_limits(result: Tensor, base: Node, exponent: float) -> Tensor:
    """`result`, which is `base ** exponent`, with the right derivatives if the base is a root."""
    for root, path in _roots_of(base, _LINEAR):
        with np.errstate(all="ignore"):
            return _at_zeros(_along(path, _by_radicand(root, exponent), exponent), result)
    return result


def product_with_limits(result: Tensor, x: Node, y: Node) -> Tensor:
    """`result`, which is `x * y`, with the right derivatives if both are multiples of one root, as in `0.5 * r * r`."""
    if x is y:
        return power_with_limits(result, x, 2)
    for (root, left), (other, right) in itertools.product(_roots_of(x, _SCALINGS), _roots_of(y, _SCALINGS)):
        if (root.op, root.inputs, root.params) == (other.op, other.inputs, other.params):
            with np.errstate(all="ignore"):
                return _at_zeros(_along(left + right, _by_radicand(root, 2), 1), result)
    return result


def even(function: Callable[[TensorLike], Tensor], *series: float) -> Callable[[TensorLike], Tensor]:
    """An even function, 1 + Σ series[k] x²ᵏ⁺², with its true derivatives at a root's 0, as in `cos(norm(w))`."""

    @register(function.__name__)
    @wraps(function)
    def with_limits(x: TensorLike, /) -> Tensor:
        result = function(x)
        if type(x) is not Tensor or not _is_near_root(node := x.node) or not _roots_of(node, _LINEAR):
            return result
        with np.errstate(all="ignore"):
            square = x * x
            terms = series[-1] * square
            for coefficient in reversed(series[:-1]):
                terms = (terms + coefficient) * square
            return where(x == 0, 1 + terms, result)

    return with_limits


def _is_near_root(node: Node) -> bool:
    """A quicker test than `may_hold_root`: the node is a root, or one op away from one."""
    inputs = node.inputs
    return node.op in ROOTS or (bool(inputs) and (inputs[0].op in ROOTS or inputs[-1].op in ROOTS))
