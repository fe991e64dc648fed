"""From `minimize(bounds=(low, high))` to a problem whose penalty holds them."""

import copy
from numbers import Real
from typing import Any

import numpy as np

from minigrad.extend import flatten
from optim.leaves import Layout
from optim.penalties import Bounds, Box, Penalty, as_limit
from optim.problems.base import Problem, as_problem

_PAIRS = "For SciPy's one (low, high) for each variable, pass bounds=[list(side) for side in zip(*pairs)]"


def with_bounds(problem: Any, x0: Any, bounds: Any) -> Problem:
    """A copy of the problem that has the bounds besides its own penalty."""
    problem, layout = as_problem(problem), Layout(x0)
    x, penalty = layout.build(layout.start), problem.penalty or Penalty()
    problem.check(x)
    if not penalty.is_separable:
        raise ValueError(
            f"bounds cannot be combined with a {type(penalty).__name__}, since its proximal map may leave them"
        )
    low, high = _as_pair(bounds, x)
    low, high = _flat("low", low, -np.inf, layout), _flat("high", high, np.inf, layout)
    if own := problem.limits(layout):
        low, high = np.maximum(low, own[0]), np.minimum(high, own[1])
    if len(crossed := np.flatnonzero(~((low <= high) & (low < np.inf) & (high > -np.inf)))):
        i = crossed[0]
        raise ValueError(
            f"the bounds of {layout.names()[i]} are crossed, so the box is empty: it needs low <= high, "
            f"but low={low[i]} and high={high[i]}"
        )
    if np.isinf([low, high]).all():
        return problem
    bounded, penalized = copy.copy(problem), len(problem.penalized(layout.start))
    low, high = layout.split(low, np.float64), layout.split(high, np.float64)
    bounded.penalty = Bounds(low, high, penalty.l1, penalty.l2, penalized)
    return bounded


def _as_pair(bounds: Any, x: Any) -> Any:
    if isinstance(bounds, Box):
        return bounds.low, bounds.high
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(f"bounds must be the pair (low, high). {_PAIRS}")
    # With two variables, SciPy's form is a pair too. It is known by its list of tuples, or by sides that are equal.
    are_tuples = isinstance(x, np.ndarray) and all(type(side) is tuple and len(side) == 2 for side in bounds)
    if are_tuples and (type(bounds) is list or bounds[0] == bounds[1]):
        raise ValueError(f"bounds={bounds} is ambiguous; write (low, high) with a list for each side. {_PAIRS}")
    return bounds


def _flat(name: str, side: Any, missing: float, layout: Layout) -> np.ndarray:
    """One side, with a number for each entry of x."""
    x = layout.build(layout.start)
    given = dict(_matched(name, side, x))
    limits = []
    for path, leaf in zip(layout.structure.paths, layout.start):
        try:
            limits.append(np.broadcast_to(as_limit(given.get(id(leaf)), missing), leaf.shape))
        except (TypeError, ValueError):
            raise ValueError(
                f"the {name} bound of {path or 'x'} must be None, a number or an array that fits its shape "
                f"{leaf.shape}, not {given[id(leaf)]!r}"
            ) from None
    return layout.join(limits)


def _branches(name: str, side: Any, x: Any) -> list[tuple[Any, Any]]:
    """The parts of a side that is a tree, each with its part of x. Empty if the side stands for all of x at once."""
    if isinstance(x, np.ndarray) or side is None or isinstance(side, Real):
        return []
    leaves, structure = flatten(x)
    if isinstance(side, dict):  # what it leaves out has no bound
        parts = x if isinstance(x, dict) else dict(zip(structure.paths, leaves))
        if unknown := [key for key in side if key not in parts]:
            raise ValueError(f"the {name} bounds name {unknown[0]!r}, but x0 has only {list(parts)} there")
        return [(side.get(key), part) for key, part in parts.items()]
    is_numbers = type(side) is list and all(entry is None or isinstance(entry, Real) for entry in side)
    if isinstance(side, np.ndarray) or (is_numbers and type(x) is not list):
        is_one_each = np.shape(side) == (len(leaves),) and all(leaf.ndim == 0 for leaf in leaves)
        return list(zip(side, leaves)) if is_one_each else []
    if isinstance(side, tuple | list) and isinstance(x, tuple | list):
        if len(side) != len(x):
            raise ValueError(f"the {name} bounds have {len(side)} parts where x0 has {len(x)}")
        return list(zip(side, x))
    return list(zip(structure.leaves_of(side), leaves)) if type(side) is type(x) else []


def _matched(name: str, side: Any, x: Any) -> list[tuple[int, Any]]:
    """The identity of each leaf of x, with its bound. A side that is no tree holds for all of them."""
    if branches := _branches(name, side, x):
        return [pair for limit, part in branches for pair in _matched(name, limit, part)]
    return [(id(leaf), side) for leaf in flatten(x)[0]]
