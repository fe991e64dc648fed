"""Rewrites that are good on any machine: identities of arithmetic and of views."""

from __future__ import annotations

import math

import numpy as np

from minigrad.compiler.passes.rewriter import Rewriter, Rule
from minigrad.core.graph import NO_PARAMS, Node
from minigrad.ops.base import OPS
from minigrad.ops.reductions import MAX, MIN, SUM
from minigrad.ops.shapes import BROADCAST, CONCATENATE, RESHAPE, TRANSPOSE


def python_numbers(node: Node) -> list[float | None]:
    """The value of each input that is a constant number of a formula, and None for the others."""
    return [x.value.item() if x.weak else None for x in node.inputs]


def _is_ordinary(x: Node) -> bool:
    return x.value is not None and bool(np.all(np.isfinite(x.value) & (x.value != 0)))


def trivial_product(rewriter: Rewriter, node: Node) -> Node | None:
    """x · 1 is x. The chain rule's product needs no test for zeros where a factor is known."""
    if node.op not in (OPS["multiply"], OPS["chain"]):
        return None
    numbers = python_numbers(node)
    if 1 in numbers:
        return node.inputs[1 - numbers.index(1)]
    if node.op is OPS["chain"] and 0 in numbers:
        return rewriter.broadcast(node.inputs[numbers.index(0)], node.shape)
    if node.op is OPS["chain"] and any(map(_is_ordinary, node.inputs)):
        return rewriter.emit(OPS["multiply"], node.inputs, NO_PARAMS, node.shape, node.dtype)
    return None


def needless_negation(rewriter: Rewriter, node: Node) -> Node | None:
    """−(−x) is x, and |−x| is |x|."""
    if node.op not in (OPS["absolute"], OPS["negative"]) or node.inputs[0].op is not OPS["negative"]:
        return None
    (x,) = node.inputs[0].inputs
    return x if node.op is OPS["negative"] else rewriter.emit(node.op, [x], NO_PARAMS, node.shape, node.dtype)


def known_choice(rewriter: Rewriter, node: Node) -> Node | None:
    if node.op is not OPS["where"]:
        return None
    condition, if_true, if_false = node.inputs
    if condition.value is None or condition.shape:
        return None
    return rewriter.broadcast(if_true if condition.value else if_false, node.shape)


def mere_reshape(rewriter: Rewriter, node: Node) -> Node | None:
    """A reduction over axes of length 1, a transposed vector and a lone part that is joined all keep their numbers."""
    keeps_size = node.op in (SUM, MAX, MIN, CONCATENATE) and math.prod(node.shape) == math.prod(node.inputs[0].shape)
    keeps_order = node.op is TRANSPOSE and sum(n > 1 for n in node.shape) <= 1
    if keeps_size or keeps_order:
        return rewriter.emit(RESHAPE, node.inputs[:1], {"shape": node.shape}, node.shape, node.dtype)
    return None


def view_of_a_view(rewriter: Rewriter, node: Node) -> Node | None:
    if node.op not in (RESHAPE, TRANSPOSE):
        return None
    (x,) = node.inputs
    if x.op is BROADCAST and not x.inputs[0].shape:
        return rewriter.broadcast(x, node.shape)
    if node.op is RESHAPE and x.shape == node.shape:
        return x
    if node.op is x.op is RESHAPE:
        return rewriter.emit(RESHAPE, x.inputs, node.params, node.shape, node.dtype)
    if node.op is x.op is TRANSPOSE:
        axes = tuple(x.params["axes"][axis] for axis in node.params["axes"])
        if axes == tuple(sorted(axes)):
            return x.inputs[0]
        return rewriter.emit(TRANSPOSE, x.inputs, {"axes": axes}, node.shape, node.dtype)
    return None


RULES: list[Rule] = [trivial_product, needless_negation, known_choice, mere_reshape, view_of_a_view]
