"""Penalties and constraints.

Each is l2/2·‖x‖², which joins the gradient, plus a part with a kink or a wall, which acts
through its proximal map: prox(x, t) = argmin over u of part(u) + ‖u − x‖²/(2t).
"""

from abc import ABC, abstractmethod
from collections.abc import Sized
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import minigrad as mg
from minigrad import Tensor
from optim.data.checks import check_number
from optim.leaves import Leaves, length, number, to_numpy

_FAR, _TINY_STEP = 100.0, 1e-30  # at which a user's proximal map is tried


class Penalty:
    """The base of all penalties, and by itself the absence of one.

    A convex penalty of your own gives `value(x)` and `prox(x, step)`. In both, x is the list of the penalized arrays.
    Written in NumPy's functions, it compiles with the step. This is the group lasso, with a group for each row:

    >>> import optim
    >>> class Rows(Penalty):
    ...     def value(self, x):
    ...         return sum(np.linalg.norm(w, axis=1).sum() for w in x)
    ...
    ...     def prox(self, x, step):
    ...         lengths = [np.linalg.norm(w, axis=1, keepdims=True) for w in x]
    ...         return [w * np.where(n > step, 1 - step / n, 0) for w, n in zip(x, lengths)]
    >>> target = np.array([[[3.0, 4.0], [0.3, 0.4]]])
    >>> problem = optim.FiniteSum(lambda w, t: ((w - t) ** 2).sum(axis=(1, 2)) / 2, target, penalty=Rows())
    >>> optim.minimize(problem, np.ones((2, 2))).x.round(6)
    array([[2.4, 3.2],
           [0. , 0. ]])
    """

    l1: Any = 0.0  # a number, or an array that broadcasts to each leaf
    l2: float = 0.0

    def value(self, x: Leaves) -> Any:
        """The penalty at a point that satisfies the constraint, if there is one."""
        ridge = sum(number(self.l2 / 2) * mg.square(leaf).sum() for leaf in x) if self.l2 else 0.0
        lasso = sum((self._l1_for(leaf) * mg.abs(leaf)).sum() for leaf in x) if self.has_l1 else 0.0
        return ridge + lasso

    def prox(self, x: Leaves, step: Any) -> Leaves:
        """The u that minimizes value(u) + ‖u − x‖²/(2·step), apart from the L2 term, which joins the gradient.

        For L1 that is soft thresholding: each coordinate moves towards 0 by step·l1, and stops there.
        """
        if not self.has_l1:
            return x
        reaches = [step * self._l1_for(leaf) for leaf in x]
        return [leaf - mg.clip(leaf, -reach, reach) for leaf, reach in zip(x, reaches)]

    def _l1_for(self, leaf: np.ndarray | Tensor) -> Any:
        return self.l1.astype(leaf.dtype) if isinstance(self.l1, np.ndarray) else number(self.l1)

    @property
    def has_l1(self) -> bool:
        return bool(self.l1.any() if isinstance(self.l1, np.ndarray) else self.l1)

    @property
    def is_elastic_net(self) -> bool:
        """Whether it consists of an L1 and an L2 term alone, either of which may be 0."""
        return type(self).prox is Penalty.prox

    @property
    def is_separable(self) -> bool:
        """Whether it acts on each variable apart: by L1, L2 and bounds alone."""
        return type(self).prox in (Penalty.prox, Box.prox, Bounds.prox)

    @property
    def smooth(self) -> bool:
        return self.is_elastic_net and not self.has_l1

    @property
    def is_box(self) -> bool:
        """Whether all that is not smooth in it are bounds on single variables."""
        return isinstance(self, Box) and self.is_separable and not self.has_l1

    def check(self, x: Leaves) -> None:
        """Refuse a penalty that does not suit these arrays."""
        kind, name = type(self), type(self).__name__
        has_own_value, has_own_prox = kind.value is not Penalty.value, kind.prox is not Penalty.prox
        is_value_known = has_own_value or self.has_l1 or isinstance(self, Constraint)
        if (has_own_value and not has_own_prox) or (has_own_prox and not is_value_known):
            raise TypeError(f"the penalty {name} needs both value(x) and prox(x, step)")
        if isinstance(self.l1, np.ndarray):
            for leaf in x:
                if not _broadcasts(self.l1.shape, leaf.shape):
                    raise ValueError(f"l1 has shape {self.l1.shape}, which does not fit x of shape {leaf.shape}")
        if not self.is_separable:
            with np.errstate(all="ignore"):
                moved = self.prox([leaf.copy() for leaf in x], 1.0)
            shapes = [leaf.shape for leaf in x]
            if not isinstance(moved, list | tuple) or list(map(np.shape, moved)) != shapes:
                raise ValueError(f"{name}.prox must return a list of arrays like its x, of the shapes {shapes}")
            if has_own_value:
                self._check_tiny_step(x)

    @np.errstate(all="ignore")
    def _check_tiny_step(self, x: Leaves) -> None:
        """With next to no step, a proximal map only projects on where the value is finite. A second changes nothing."""
        once = self.prox([np.asarray(_FAR * (1 + abs(leaf)), np.float64) for leaf in x], _TINY_STEP)
        twice = self.prox([np.array(to_numpy(leaf)) for leaf in once], _TINY_STEP)
        if not all(np.allclose(to_numpy(a), to_numpy(b), equal_nan=True) for a, b in zip(once, twice)):
            raise ValueError(f"{type(self).__name__}.prox moves x though its step is tiny; it must scale with the step")


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return len(shape) <= len(target) and all(n in (1, m) for n, m in zip(shape[::-1], target[::-1]))


def _as_l1(l1: ArrayLike) -> float | np.ndarray:
    """A number, or an array of our own."""
    if not isinstance(l1, Sized) or isinstance(l1, str) or np.ndim(l1) == 0:
        check_number("the strength of a penalty", l1)
        return float(l1)  # type: ignore[arg-type]
    strengths = np.array(to_numpy(l1), np.float64)
    if not ((strengths >= 0) & (strengths < np.inf)).all():
        raise ValueError(f"the strengths of a penalty must be non-negative and finite, not {strengths}")
    strengths.flags.writeable = False
    return strengths


@dataclass(frozen=True)
class L2(Penalty):
    """l2/2·‖x‖², as in ridge regression."""

    l2: float = 1.0

    def __post_init__(self) -> None:
        check_number("the strength of a penalty", self.l2)


@dataclass(frozen=True)
class L1(Penalty):
    """Σ l1·|x|, as in the lasso (Tibshirani, 1996). It sets coordinates to exactly 0.

    `l1` is a number, or an array that broadcasts to each leaf: `L1([0, 1, 1])` leaves the first coefficient free.
    """

    l1: Any = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "l1", _as_l1(self.l1))


@dataclass(frozen=True)
class ElasticNet(Penalty):
    """Σ l1·|x| + l2/2·‖x‖² (Zou and Hastie, 2005). `l1` may be an array, as in `L1`."""

    l1: Any = 1.0
    l2: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "l1", _as_l1(self.l1))
        check_number("the strength of a penalty", self.l2)


class Constraint(Penalty, ABC):
    """0 inside a convex set and infinite outside. Its proximal map is the projection."""

    @abstractmethod
    def contains(self, x: Leaves) -> Any:
        """Whether x is in the set, give or take the rounding of a projection."""


def _slack(x: Leaves) -> float:
    """How far rounding may leave a projection outside its set, relative to the set's size."""
    return 8 * max(np.finfo(leaf.dtype).eps for leaf in x)


@dataclass(frozen=True)
class Ball(Constraint):
    """The constraint ‖x‖ ≤ radius, on all parameters together."""

    radius: float = 1.0

    def __post_init__(self) -> None:
        check_number("radius", self.radius, positive=True)

    def contains(self, x: Leaves) -> Any:
        return length(x) <= self.radius * (1 + _slack(x))

    def prox(self, x: Leaves, step: Any) -> Leaves:
        radius = number(self.radius)
        shrink = number(radius / mg.maximum(length(x), radius))
        return [shrink * leaf for leaf in x]


@dataclass(frozen=True)
class Simplex(Constraint):
    """The constraint x ≥ 0 and Σx = total, on all parameters together, as for the weights of a mixture.

    >>> Simplex().prox([np.array([0.9, 0.5, -1.0])], 0.0)
    [Tensor([0.7, 0.3, 0. ])]
    """

    total: float = 1.0

    def __post_init__(self) -> None:
        check_number("total", self.total, positive=True)

    def contains(self, x: Leaves) -> Any:
        v = _joined(x)
        return (v >= 0).all() & (abs(v.sum() - self.total) <= self.total * _slack(x) * v.size)

    def prox(self, x: Leaves, step: Any) -> Leaves:
        return _split_like(x, _onto_simplex(_joined(x), self.total))


@dataclass(frozen=True)
class L1Ball(Constraint):
    """The constraint Σ|x| ≤ radius, on all parameters together. It sets coordinates to exactly 0."""

    radius: float = 1.0

    def __post_init__(self) -> None:
        check_number("radius", self.radius, positive=True)

    def contains(self, x: Leaves) -> Any:
        v = _joined(x)
        return abs(v).sum() <= self.radius * (1 + _slack(x) * v.size)

    def prox(self, x: Leaves, step: Any) -> Leaves:
        v = _joined(x)
        on_surface = mg.sign(v) * _onto_simplex(abs(v), self.radius)
        return _split_like(x, mg.where(abs(v).sum() <= self.radius, v, on_surface))


def _onto_simplex(v: Tensor, total: float) -> Tensor:
    """max(v − θ, 0) for the θ at which that sums to the total.

    If the k greatest entries stay positive, θ is their excess over the total, divided by k. The right k maximizes that.
    """
    v = v - v.max()  # changes nothing, but a large v would swallow the total
    excess = mg.cumsum(-mg.sort(-v)) - number(total)
    return mg.maximum(v - (excess / np.arange(1, v.size + 1)).max(), 0)


def _joined(x: Leaves) -> Tensor:
    return mg.concatenate([mg.reshape(leaf, -1).astype(np.float64) for leaf in x])


def _split_like(x: Leaves, v: Tensor) -> Leaves:
    ends = accumulate(leaf.size for leaf in x)
    return [v[end - leaf.size : end].reshape(leaf.shape).astype(leaf.dtype) for leaf, end in zip(x, ends)]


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

    l1: Any = 0.0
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
        return f"L1({self.l1}) with bounds" if self.has_l1 else "bounds"


def as_limit(side: Any, missing: float) -> np.ndarray:
    """A bound as an array, with `missing` in place of None."""
    side = to_numpy(side)
    return np.where(side == None, missing, side).astype(np.float64)  # noqa: E711


@np.errstate(over="ignore")
def _for_leaf(leaf: Any, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bounds rounded inwards, unless no number of the leaf's dtype lies between them."""
    if not (_broadcasts(low.shape, leaf.shape) and _broadcasts(high.shape, leaf.shape)):
        raise ValueError(f"bounds of shapes {low.shape} and {high.shape} do not fit x of shape {leaf.shape}")
    near_low, near_high = low.astype(leaf.dtype), high.astype(leaf.dtype)
    inner_low = np.where(near_low < low, np.nextafter(near_low, near_high), near_low)
    return inner_low, np.where(near_high > high, np.nextafter(near_high, inner_low), near_high)
