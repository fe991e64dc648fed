"""Conjugate gradients (Hestenes and Stiefel, 1952), for least squares whose Hessian is too dear to form.

On a quadratic they are L-BFGS with an exact line search and a memory of one. A step costs one product with the Hessian,
which also gives the next gradient.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from optim.methods.search.base import State

_MOST = 25  # products between two looks at the run


def conjugate_steps(objective: Any, state: State, divide: Callable[[np.ndarray], np.ndarray]) -> State | None:
    """The state once the decrement √(g·divide(g)) has fallen to a third. None if no direction is curved."""
    x, grad, direction = (state[key].copy() for key in ("x", "grad", "direction"))
    value, squared, count = state["value"], state["decrement"] ** 2, 0
    # A gradient that is only ever updated would fall for ever, even below its own rounding.
    measured = state["measured"] or squared
    while count < _MOST and squared > 0.1 * state["decrement"] ** 2:
        product = objective.problem.constant_hvp(objective, direction)
        slope, curvature = grad @ direction, product @ direction
        if not curvature > 1e-15 * squared:
            break
        length, count = -slope / curvature, count + 1
        x += length * direction
        grad += length * product
        value += length * slope / 2
        scaled = divide(grad)
        if (squared := grad @ scaled) < objective.eps**0.75 * measured:
            value, grad = objective.value_and_grad(x)
            scaled = divide(grad)
            measured = squared = grad @ scaled
        direction *= scaled @ product / curvature
        direction -= scaled
    moved = {"x": x, "value": value, "grad": grad, "direction": direction, "decrement": float(np.sqrt(abs(squared)))}
    return state | moved | {"measured": measured, "spent": state["spent"] + count - 1} if count else None
