"""From `minimize(bounds=(low, high))` to a problem whose penalty holds them."""

import copy
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from minigrad import Tensor
from minigrad.extend import flatten, is_differentiated, is_tracing
from optim.leaves import Layout, Leaves, Tree
from optim.methods.search.flat import Limits
from optim.penalties import Bounds, Box, Penalty, as_limit
from optim.problems.base import Problem, as_problem

Side = Tree  # None, a number, an array, or a tree like x0 of these

_PAIRS = "For SciPy's one (low, high) for each variable, pass bounds=[list(side) for side in zip(*pairs)]"


def with_bounds(problem: Problem | Callable[[Tree], Any], x0: Tree, bounds: Sequence[Side] | Box) -> Problem:
    """A copy of the problem that has the bounds besides its own penalty."""
    problem, layout = as_problem(problem), Layout(x0)
    penalty = problem.penalty or Penalty()
    problem.check(layout.build(layout.start))
    if not penalty.is_separable:
        raise ValueError(
            f"bounds cannot be combined with a {type(penalty).__name__}, since its proximal map may leave them"
        )
    low, high = flat_bounds(layout, bounds)
    if own := problem.limits(layout):
        low, high = np.maximum(low, own[0]), np.minimum(high, own[1])
        _refuse_crossed(layout, low, high)
    if np.isinf([low, high]).all():
        return problem
    bounded, penalized = copy.copy(problem), len(problem.penalized(layout.start))
    bounded.penalty = Bounds(*_by_leaf(layout, low, high), penalty.l1, penalty.l2, penalized)
    return bounded


def flat_bounds(layout: Layout, bounds: Sequence[Side] | Box) -> Limits:
    """The least and the greatest value of each entry of the flat x. Sides that hold Tensors give Tensors."""
    low, high = _as_pair(bounds, layout.build(layout.start))
    low, high = _flat("low", low, -np.inf, layout), _flat("high", high, np.inf, layout)
    if not (isinstance(low, Tensor) or isinstance(high, Tensor)):
        _refuse_crossed(layout, low, high)
    return low, high


def rounded_inwards(layout: Layout, limits: Limits) -> Limits:
    """So that they still hold once x is rounded to its own dtype."""
    if layout.eps == np.finfo(np.float64).eps or any(isinstance(side, Tensor) for side in limits):
        return limits
    low, high = zip(*Bounds(*_by_leaf(layout, *limits)).sides(layout.start))
    return layout.join(list(low)), layout.join(list(high))


def _by_leaf(layout: Layout, low: np.ndarray, high: np.ndarray) -> tuple[Leaves, Leaves]:
    return layout.split(low, np.float64), layout.split(high, np.float64)


def _refuse_crossed(layout: Layout, low: np.ndarray, high: np.ndarray) -> None:
    if len(crossed := np.flatnonzero(~((low <= high) & (low < np.inf) & (high > -np.inf)))):
        i = crossed[0]
        raise ValueError(
            f"the bounds of {layout.names()[i]} are crossed, so the box is empty: it needs low <= high, "
            f"but low={low[i]} and high={high[i]}"
        )


def _as_pair(bounds: Sequence[Side] | Box, x: Tree) -> Sequence[Side]:
    if isinstance(bounds, Box):
        return bounds.low, bounds.high
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(f"bounds must be the pair (low, high). {_PAIRS}")
    # With two variables, SciPy's form is a pair too. It is known by its list of tuples, or by sides that are equal.
    are_tuples = isinstance(x, np.ndarray) and all(type(side) is tuple and len(side) == 2 for side in bounds)
    if are_tuples and (type(bounds) is list or bounds[0] == bounds[1]):
        raise ValueError(f"bounds={bounds} is ambiguous; write (low, high) with a list for each side. {_PAIRS}")
    return bounds


def _flat(name: str, side: Side, missing: float, layout: Layout) -> np.ndarray:
    """One side, with a number for each entry of x."""
    given = dict(_matched(name, side, layout.build(layout.start)))
    limits = []
    for path, leaf in zip(layout.structure.paths, layout.start):
        try:
            limits.append(np.broadcast_to(_as_array(given.get(id(leaf)), missing), leaf.shape).reshape(-1))
        except (TypeError, ValueError):
            raise ValueError(
                f"the {name} bound of {path or 'x'} must be None, a number or an array that fits its shape "
                f"{leaf.shape}, not {given[id(leaf)]!r}"
            ) from None
    return np.concatenate(limits)


def _as_array(limit: Side, missing: float) -> Any:
    """In float64. Under a transform, a bound or some entries of a list may be Tensors, and so is the result."""
    if isinstance(limit, Tensor) and (is_tracing() or is_differentiated(limit)):
        return limit.astype(np.float64)
    if isinstance(limit, tuple | list) and any(isinstance(entry, Tensor) for entry in limit):
        return np.stack([_as_array(entry, missing) for entry in limit])
    return as_limit(limit, missing)


def _branches(name: str, side: Side, x: Tree) -> list[tuple[Any, Any]]:
    """The parts of a side that is a tree, each with its part of x. Empty if the side stands for all of x at once."""
    if isinstance(x, np.ndarray) or side is None or isinstance(side, Real):
        return []
    leaves, structure = flatten(x)
    if isinstance(side, dict):  # what it leaves out has no bound
        parts = x if isinstance(x, dict) else dict(zip(structure.paths, leaves))
        if unknown := [key for key in side if key not in parts]:
            raise ValueError(f"the {name} bounds name {unknown[0]!r}, but x0 has only {list(parts)} there")
        return [(side.get(key), part) for key, part in parts.items()]
    is_numbers = type(side) is list and all(
        entry is None or isinstance(entry, Real) or _is_scalar(entry) for entry in side
    )
    if isinstance(side, np.ndarray | Tensor) or (is_numbers and type(x) is not list):
        is_one_each = ((len(side),) if is_numbers else side.shape) == (len(leaves),) and all(
            leaf.ndim == 0 for leaf in leaves
        )
        return list(zip(side, leaves)) if is_one_each else []
    if isinstance(side, tuple | list) and isinstance(x, tuple | list):
        if len(side) != len(x):
            raise ValueError(f"the {name} bounds have {len(side)} parts where x0 has {len(x)}")
        return list(zip(side, x))
    return list(zip(structure.leaves_of(side), leaves)) if type(side) is type(x) else []


def _is_scalar(entry: Side) -> bool:
    return isinstance(entry, Tensor) and not entry.shape


def _matched(name: str, side: Side, x: Tree) -> list[tuple[int, Any]]:
    """The identity of each leaf of x, with its bound. A side that is no tree holds for all of them."""
    if branches := _branches(name, side, x):
        return [pair for limit, part in branches for pair in _matched(name, limit, part)]
    return [(id(leaf), side) for leaf in flatten(x)[0]]
