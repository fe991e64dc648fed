"""Refusing a loss that computes with plain numbers taken from x, such as `x[0].item()`, which have no gradient."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import using
from optim.leaves import Layout, to_numpy
from optim.methods.search.hessian import random_signs

_DIRECTIONS = 16  # at most: each variable's own, or of more variables random ones
_MISMATCH = 30  # times the doubt in a difference quotient


def refuse_lost_gradient(f: Callable[[Tensor], Tensor], layout: Layout, x: np.ndarray) -> None:
    """Raise if f takes a plain number from x, and its gradient is the worse for it. A loss may well log its value."""
    x = layout.nearby(x)  # a start such as 0 is often a kink, or has no slope
    cuts: list[str] = []
    with np.errstate(all="ignore"), suppress(ArithmeticError, np.linalg.LinAlgError):  # x may be outside the domain
        with using(on_cut=cuts.append):
            value, grad = map(to_numpy, mg.value_and_grad(f)(x))
        directions = np.eye(x.size) if x.size <= _DIRECTIONS else random_signs(_DIRECTIONS, x.size)
        for direction in directions if cuts else ():
            step = layout.eps ** (1 / 3) * (1 + abs(x)) * direction
            if not np.array_equal(layout.inside(x + step) - layout.inside(x - step), (x + step) - (x - step)):
                continue
            far, near = (to_numpy(f(Tensor(x + t * step)) - f(Tensor(x - t * step))) / (2 * t) for t in (1, 0.25))
            doubt = abs(far - near) + 10 * layout.eps * abs(value) + layout.eps**0.25 * abs(near) / _MISMATCH
            if abs(near - grad @ step) > _MISMATCH * doubt:
                raise ValueError(
                    f"the function takes a plain number from x by {cuts[0]} and computes with it, so its gradient "
                    "misses that part. Compute with x itself, or wrap code that needs plain numbers in mg.numeric. "
                    "To hold a value constant on purpose, use mg.stop_gradient"
                )
