"""Users' own derivative rules."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

import numpy as np

from minigrad.core.arrays import or_zeros
from minigrad.core.graph import Op, Parts, Spec
from minigrad.core.sweeps import sum_to
from minigrad.core.tensor import Array, Tensor, as_tensor, bind, copy_of
from minigrad.core.trees import flatten, substituted
from minigrad.ops.arithmetic import stop_gradient
from minigrad.ops.base import infer_bundle, unbundle
from minigrad.ops.shapes import with_batch
from minigrad.transforms.vmap import mapping

Specs = tuple[Spec, ...]
# From the cotangents of the results, the results and the arguments, to the cotangents of the arguments.
Rule = Callable[[list[Tensor], list[Tensor], list[Tensor]], list[Tensor | None]]


def _own(x: Array) -> Tensor:
    """A value for a user's rule, which may write to it."""
    return copy_of(as_tensor(x))


def _attach(*inputs: Array, rule: Rule, specs: Specs) -> list[Tensor]:
    """The results of a function, which come first in `inputs`, tied to its arguments by a reverse rule."""
    return unbundle(bind(CUSTOM, *inputs, rule=rule, specs=specs), specs)


def _pull(
    g: Parts, out: Array, inputs: list[Array], wanted: list[bool], rule: Rule, specs: Specs
) -> list[Tensor | None]:
    cotangents = [as_tensor(or_zeros(g.get(i), spec)) for i, spec in enumerate(specs)]
    args = [as_tensor(x) for x in inputs[len(specs) :]]
    to_args = rule(cotangents, [*map(as_tensor, unbundle(out, specs))], args) if any(wanted[len(specs) :]) else []
    # The results were computed from detached arguments: what goes to them reaches only what f closed over. That
    # derivative depends on the arguments too, in a way that nothing records.
    if any(wanted[: len(specs)]):
        cotangents = _attach(*cotangents, *args, rule=_refuse_mixed_derivative, specs=specs)
    return [*cotangents, *to_args]


def _refuse_mixed_derivative(*ignored: object) -> NoReturn:
    raise TypeError(
        "custom_vjp has no second derivative in both a value that f closes over and an argument of f; "
        "make that value an argument too"
    )


def _batch(inputs: list[Tensor], batched: list[bool], size: int, rule: Rule, specs: Specs) -> list[Tensor]:
    specs = tuple(Spec((size, *spec.shape), spec.dtype) for spec in specs)
    return _attach(*with_batch(inputs, batched, size), rule=mapping(rule), specs=specs)


CUSTOM = Op(
    "custom_vjp",
    value=lambda *inputs, rule, specs: inputs[: len(specs)],
    infer=infer_bundle,
    pull=_pull,
    batch=_batch,
    code=lambda *inputs, rule, specs: inputs[: len(specs)],
    replay=_attach,
)


def custom_vjp(f: Callable[..., Any], pullback: Callable[..., Any]) -> Callable[..., Any]:
    """f, with its derivative given by `pullback(g, out, *args)`, which returns one cotangent (or None) per argument.

    Write the rule in tensor ops: higher derivatives differentiate it, and forward mode transposes it, for which it
    must be linear in g.

    >>> from minigrad import grad
    >>> straight_through = custom_vjp(np.floor, lambda g, out, x: (g,))
    >>> grad(straight_through)(2.5)
    array(1.)
    """

    @wraps(f, updated=())
    def with_rule(*args: Any) -> Any:
        leaves, arguments = flatten(args)
        # Whatever has no derivative, such as a count or a flag, reaches f and the rule as it is.
        moving = [i for i, x in enumerate(leaves) if isinstance(x, (Tensor, np.ndarray, np.floating, float))]
        rebuilt = lambda values: arguments.build(substituted(leaves, moving, values))
        inputs = [as_tensor(leaves[i]) for i in moving]
        outputs, result = flatten(f(*rebuilt(map(stop_gradient, inputs))))
        outputs = [as_tensor(y) for y in outputs]

        def rule(gs: list[Tensor], ys: list[Tensor], xs: list[Tensor]) -> list[Any]:
            trees = pullback(result.build(map(_own, gs)), result.build(map(_own, ys)), *rebuilt(map(_own, xs)))
            if not isinstance(trees, (tuple, list)) or len(trees) != len(args):
                raise TypeError(f"the pullback must return a tuple with one entry for each of {len(args)} argument(s)")
            found: list[Any] = []
            for arg, tree in zip(args, trees):
                structure = flatten(arg)[1]
                found += [None] * len(structure.places) if tree is None else structure.leaves_of(tree)
            return [None if found[i] is None else _fitting(as_tensor(found[i]), x) for i, x in zip(moving, xs)]

        specs = tuple(Spec(y.shape, y.dtype) for y in outputs)
        return result.build(_attach(*outputs, *inputs, rule=rule, specs=specs))

    return with_rule


def _fitting(g: Tensor, x: Tensor) -> Tensor:
    """A cotangent from a user's rule. It may be larger than its argument only as broadcasting would make it."""
    if g.ndim < x.ndim or any(n not in (1, m) for n, m in zip(x.shape[::-1], g.shape[::-1])):
        raise ValueError(f"the pullback returned shape {g.shape} for an argument of shape {x.shape}")
    return sum_to(g, x.node)
