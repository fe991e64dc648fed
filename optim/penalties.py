"""Penalties and constraints.

Each is l2/2·‖x‖², which joins the gradient, plus a part with a kink or a wall, which acts
through its proximal map: prox(x, t) = argmin over u of part(u) + ‖u − x‖²/(2t).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

import minigrad as mg
from optim.data.checks import check_number
from optim.leaves import Leaves, length, number, to_numpy


class Penalty:
    """The base of all penalties, and by itself the absence of one. Methods take the penalized leaves."""

    l1: float = 0.0
    l2: float = 0.0

    def __post_init__(self) -> None:
        check_number("the strength of a penalty", self.l1)
        check_number("the strength of a penalty", self.l2)

    @property
    def smooth(self) -> bool:
        return self.l1 == 0

    @property
    def is_box(self) -> bool:
        """Whether all that is not smooth in it are bounds on single variables."""
        return isinstance(self, Box) and not self.l1

    def value(self, x: Leaves) -> Any:
        """The penalty at a point that satisfies the constraint."""
        return self.smooth_value(x) + self.kink_value(x)

    def smooth_value(self, x: Leaves) -> Any:
        return sum(number(self.l2 / 2) * mg.square(leaf).sum() for leaf in x) if self.l2 else 0.0

    def kink_value(self, x: Leaves) -> Any:
        return sum(number(self.l1) * mg.abs(leaf).sum() for leaf in x) if self.l1 else 0.0

    def contains(self, x: Leaves) -> Any:
        """Whether x satisfies the constraint, give or take the rounding of a projection."""
        return True

    def prox(self, x: Leaves, step: Any) -> Leaves:
        """Soft thresholding: move each coordinate towards 0 by step·l1, and stop there."""
        if not self.l1:
            return x
        reach = step * number(self.l1)
        return [leaf - mg.clip(leaf, -reach, reach) for leaf in x]


@dataclass(frozen=True)
class L2(Penalty):
    """l2/2·‖x‖², as in ridge regression."""

    l2: float = 1.0


@dataclass(frozen=True)
class L1(Penalty):
    """l1·‖x‖₁, as in the lasso (Tibshirani, 1996). It sets coordinates to exactly 0."""

    l1: float = 1.0


@dataclass(frozen=True)
class ElasticNet(Penalty):
    """l1·‖x‖₁ + l2/2·‖x‖² (Zou and Hastie, 2005)."""

    l1: float = 1.0
    l2: float = 1.0


class Constraint(Penalty):
    """0 inside a convex set and infinite outside. Its proximal map is the projection."""

    @property
    def smooth(self) -> bool:
        return False


@dataclass(frozen=True)
class Ball(Constraint):
    """The constraint ‖x‖ ≤ radius, on all parameters together."""

    radius: float = 1.0

    def __post_init__(self) -> None:
        check_number("radius", self.radius, positive=True)

    def contains(self, x: Leaves) -> Any:
        return length(x) <= self.radius * (1 + 8 * max(np.finfo(leaf.dtype).eps for leaf in x))

    def prox(self, x: Leaves, step: Any) -> Leaves:
        radius = number(self.radius)
        shrink = number(radius / mg.maximum(length(x), radius))
        return [shrink * leaf for leaf in x]


@dataclass(frozen=True)
class Box(Constraint):
    """The constraint low ≤ x ≤ high. A side is a number, or an array that broadcasts to each leaf.

    None is no bound, for a whole side or for one entry: `Box([None, 0], None)`.
    """

    low: Any = None
    high: Any = None

    def __post_init__(self) -> None:
        low, high = self._limits()
        if not np.all((low <= high) & (low < np.inf) & (high > -np.inf)):
            raise ValueError(f"the box is empty: it needs low <= high, but low={self.low} and high={self.high}")

    def contains(self, x: Leaves) -> Any:
        return sum(mg.abs(inside - leaf).sum() for inside, leaf in zip(self.prox(x, 0.0), x)) == 0

    def prox(self, x: Leaves, step: Any) -> Leaves:
        return [mg.clip(leaf, low, high) for leaf, (low, high) in zip(x, self.sides(x))]

    def sides(self, x: Leaves) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each leaf, its low and high bounds in its own dtype."""
        return [_for_leaf(leaf, *self._limits()) for leaf in x]

    def _limits(self) -> tuple[np.ndarray, np.ndarray]:
        return as_limit(self.low, -np.inf), as_limit(self.high, np.inf)


@dataclass(frozen=True, repr=False)
class Bounds(Box):
    """What `minimize(bounds=)` makes: a box with sides for every leaf, and the penalty of the first `penalized`."""

    l1: float = 0.0
    l2: float = 0.0
    penalized: int = 0
    saved_as = "Bounds"

    def __post_init__(self) -> None:
        """`with_bounds` has checked the sides, where it can name the parameter."""

    def prox(self, x: Leaves, step: Any) -> Leaves:
        return super().prox([*Penalty.prox(self, x[: self.penalized], step), *x[self.penalized :]], step)

    def sides(self, x: Leaves) -> list[tuple[np.ndarray, np.ndarray]]:
        return list(map(_for_leaf, x, self.low, self.high))

    def __repr__(self) -> str:
        return f"L1({self.l1}) with bounds" if self.l1 else "bounds"


def as_limit(side: Any, missing: float) -> np.ndarray:
    """A bound as an array, with `missing` in place of None."""
    side = to_numpy(side)
    return np.where(side == None, missing, side).astype(np.float64)  # noqa: E711


@np.errstate(over="ignore")
def _for_leaf(leaf: Any, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bounds rounded inwards, unless no number of the leaf's dtype lies between them."""
    if np.broadcast_shapes(low.shape, high.shape, leaf.shape) != leaf.shape:
        raise ValueError(f"bounds of shapes {low.shape} and {high.shape} do not fit x of shape {leaf.shape}")
    near_low, near_high = low.astype(leaf.dtype), high.astype(leaf.dtype)
    inner_low = np.where(near_low < low, np.nextafter(near_low, near_high), near_low)
    return inner_low, np.where(near_high > high, np.nextafter(near_high, inner_low), near_high)
