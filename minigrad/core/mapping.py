"""`tree_map`, and what it does with the numbers in a module that are no leaves: States and frozen weights."""

from __future__ import annotations

import copy
import enum
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from minigrad.core.cells import Cell
from minigrad.core.context import no_grad
from minigrad.core.tensor import Array, Tensor, as_tensor, copy_of, is_parameter, release
from minigrad.core.trees import Path, Structure, dotted, flatten, part_at, walk

_ARRAYS = (Tensor, np.ndarray, np.generic)
_ROUNDING = 1e-6  # of a weighted mean in float32


def tree_map(f: Callable[..., Any], *trees: Any, states: bool | None = None) -> Any:
    """Apply f to the corresponding leaves of trees of one structure, giving a tree of that structure.

    A `State` is no leaf, so a step `w - lr * g` leaves running statistics alone. But where f averages models, stacks
    them into an ensemble, or takes one apart, it is applied to the States too. To tell, f may be tried on made-up
    values. Any other f that combines models, or mixes an ensemble's members, needs `states=True` or `states=False`.

    Where another tree has a leaf, a frozen weight of the first is mapped too, and stays frozen.

    >>> tree_map(lambda w, g: w - 0.5 * g, {"a": 1.0, "b": [2.0]}, {"a": 2.0, "b": [2.0]})
    {'a': 0.0, 'b': [1.0]}
    """
    if not trees:
        raise TypeError("tree_map needs at least one tree")
    leaves, structure = flatten(trees[0])
    columns = [leaves, *map(structure.leaves_of, trees[1:])]
    results = [f(*row) for row in zip(*columns)]
    if not structure.has_containers and not structure.states:
        return structure.build(results)
    return _ModuleMap(f, trees, structure, columns, results).finish(states)


class _Purpose(enum.Enum):
    """What a call is for, as far as its trees and results show."""

    STEP = enum.auto()  # a step of descent, or anything else that concerns the leaves alone
    MERGE = enum.auto()  # the other trees are models, as in an average or a difference
    STACK = enum.auto()
    RESHAPE = enum.auto()  # as when a member is picked from an ensemble


class _ModuleMap:
    """The rest of a `tree_map`, once f has been applied to the leaves. `columns` has those of each tree."""

    def __init__(
        self,
        f: Callable[..., Any],
        trees: Sequence[object],
        structure: Structure,
        columns: list[list[Any]],
        results: list[Any],
    ) -> None:
        self.f = f
        self.trees = trees
        self.structure = structure
        self.columns = columns
        self.results = results
        self.attributes = self._attributes() if len(trees) > 1 else {}
        self.frozen = self._frozen_for_others_leaves()
        self.purpose = self._purpose()

    def finish(self, states: bool | None) -> Any:
        """The tree of results."""
        attributes = {
            id(x): self._mapped_weight(place)
            for place, x in self.attributes.items()
            if self._maps_weight(place, states)
        }
        cells = [
            self._mapped_state(place) if (self._maps_state(place) if states is None else states) else copy.copy(state)
            for state, place in zip(self.structure.states, self.structure.state_places)
        ]
        return self.structure.build(self.results, cells, attributes)

    def _row(self, place: Path) -> list[Any]:
        return [part_at(tree, place) for tree in self.trees]

    def _attributes(self) -> dict[Path, Any]:
        """The arrays and numbers of the first tree that are no leaves."""
        leaves = set(map(id, self.columns[0]))
        parts = walk(self.trees[0])
        return {place: x for place, x in parts if isinstance(x, (*_ARRAYS, Real)) and id(x) not in leaves}

    def _frozen_for_others_leaves(self) -> set[Path]:
        weights = [place for place, x in self.attributes.items() if _is_weight(x)]
        leaves = {id(x) for tree in self.trees[1:] for x in flatten(tree)[0]} if weights else set()
        return {place for place in weights if any(id(x) in leaves for x in self._row(place)[1:] if _is_weight(x))}

    def _purpose(self) -> _Purpose:
        if not all(isinstance(y, _ARRAYS) for y in self.results):
            return _Purpose.STEP
        count = len(self.trees)
        shapes = [(x.shape if isinstance(x, _ARRAYS) else (), y.shape) for x, y in zip(self.columns[0], self.results)]
        if count > 1 and shapes and all(sorted(new) == sorted((count, *old)) for old, new in shapes):
            return _Purpose.STACK
        if any(old != new for old, new in shapes):
            return _Purpose.RESHAPE
        # Parameters tell a model from a gradient or a velocity. A frozen model has none, and no leaves either.
        others = [flatten(tree)[0] for tree in self.trees[1:]]
        are_models = all(not leaves or any(map(is_parameter, leaves)) for leaves in others)
        return _Purpose.MERGE if others and are_models else _Purpose.STEP

    def _maps_weight(self, place: Path, states: bool | None) -> bool:
        """Whether f is meant for an attribute: a frozen weight, another array or a number."""
        if place in self.frozen:
            return True
        row = self._row(place)
        if states is False or self.purpose not in (_Purpose.MERGE, _Purpose.STACK) or not self._would_lose(row):
            return False
        if self.purpose is _Purpose.MERGE and _is_weight(row[0]) and (states or self._averages):
            return True
        message = (
            f"tree_map: the modules differ at '{dotted(place)}', which is no leaf, and the result can have only the "
            "first one's. Make it a parameter or an mg.State, or pass states=False if that is what you want."
        )
        if states is None and (self.purpose is _Purpose.STACK or _is_weight(row[0])):
            raise ValueError(message)
        warnings.warn(message, stacklevel=5)  # a setting, such as a rate of dropout
        return False

    def _maps_state(self, place: Path) -> bool:
        """Whether f is meant for the States at a place, where the caller has not said."""
        state, *others = self._row(place)
        if self.purpose is _Purpose.STACK:
            return True
        if self.purpose is _Purpose.RESHAPE:
            return bool(state.stacked)
        if not others and state.stacked and self._mixes_members:
            raise ValueError(
                "tree_map: f moves or mixes the members of an ensemble. Pass states=True to do the same to their "
                f"States, such as '{dotted(place)}', or states=False to leave those where they are."
            )
        others = [other for other in others if isinstance(other, Cell) and other is not state]
        if self.purpose is _Purpose.STEP or not others:
            return False
        if self._averages:
            return state.dtype.kind == "f"  # the mean of two counts is no count
        if self._would_lose([x.value for x in (state, *others)]):
            raise ValueError(
                f"tree_map: the modules differ at '{dotted(place)}', which is a State, and f is not known to be an "
                "average. Pass states=True to apply f to States too, or states=False to take the first one's."
            )
        return False

    def _would_lose(self, row: Sequence[object]) -> bool:
        """Whether the other trees' values differ from the first's. Traced ones may, if the first is a model too."""
        differ = _differ(row)
        if differ is None:
            return bool(self.frozen) or any(map(is_parameter, self.columns[0]))
        return differ

    # Two properties of f, which a trial on made-up values shows. The answer is the safe one if the result is traced.

    def _trial(self, values: np.ndarray) -> Tensor:
        return as_tensor(self.f(*[_in_form_of(column, as_tensor(values)) for column in self.columns]))

    def _made_up(self) -> np.ndarray:
        like = as_tensor(next(iter([*self.columns[0], *map(self.attributes.get, self.frozen)]), 1.0))
        return np.linspace(1, 2, like.size, endpoint=False).reshape(like.shape).astype(like.dtype)

    @cached_property
    def _averages(self) -> bool:
        """Whether f of equal values is that value. A sum is not: it may be divided later, and its States would not."""
        values = self._made_up()
        result = self._trial(values).node.value
        return result is not None and np.allclose(result, values, rtol=_ROUNDING)

    @cached_property
    def _mixes_members(self) -> bool:
        """Whether f's result for one member of an ensemble depends on another member."""
        values = self._made_up()
        if not values.ndim or not isinstance(self.results[0], _ARRAYS):
            return False
        before = self._trial(values)
        members = np.arange(len(values))
        for bit in range(len(values).bit_length()):  # any two members differ in some bit of their numbers
            has_bit = (members >> bit) % 2 == 1
            for is_changed in has_bit, ~has_bit:
                changed = values.copy()
                changed[is_changed] *= -2
                if _differ([before[~is_changed], self._trial(changed)[~is_changed]]) is not False:
                    return True
        return False

    def _mapped_weight(self, place: Path) -> Any:
        row = self._row(place)
        with no_grad():
            result = self.f(*row)
            return _in_form_of(row, as_tensor(result).copy()) if isinstance(result, _ARRAYS) else result

    def _mapped_state(self, place: Path) -> Cell:
        row = self._row(place)
        if wrong := [type(x).__name__ for x in row if not isinstance(x, Cell)]:
            raise ValueError(f"trees differ at '{dotted(place)}': expected a State, got {wrong[0]}")
        return row[0].holding(self.f(*[_in_form_of(column, state.value) for column, state in zip(self.columns, row)]))


def _in_form_of(leaves: Sequence[object], x: Tensor) -> Array:
    """x as a Tensor or as an array, whichever the leaves are."""
    return release(x) if leaves and not isinstance(leaves[0], Tensor) else copy_of(x)


def _is_weight(x: object) -> bool:
    return isinstance(x, (Tensor, np.ndarray)) and x.dtype.kind == "f"


def _differ(values: Sequence[object]) -> bool | None:
    """Whether any of the numbers or arrays differs from the first; None if that is not known while tracing."""
    first, *others = values
    others = [x for x in others if x is not first and isinstance(x, (*_ARRAYS, Real))]
    if not others:
        return False
    known = [x.node.value if isinstance(x, Tensor) else x for x in (first, *others)]
    if any(x is None for x in known):
        return None
    ours, *theirs = map(np.asarray, known)
    return not all(np.array_equal(ours, x, equal_nan=ours.dtype.kind == "f") for x in theirs)
