"""Trees: arrays and numbers nested in tuples, lists, dicts and containers such as modules."""

from __future__ import annotations

import copy
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from minigrad.core.cells import Cell, Stateful
from minigrad.core.context import current
from minigrad.core.tensor import Tensor, as_tensor, is_parameter, release, wrap
from minigrad.snapshots import snapshot

Path = tuple[Any, ...]
PLACES = "_leaf_places"  # the attribute in which a rebuilt container remembers where its leaves are
_ARRAYS = (Tensor, np.ndarray, np.generic)
_copies: weakref.WeakValueDictionary[int, Container] = weakref.WeakValueDictionary()  # by id; see `is_copy`


class Container:
    """Base class that makes an object a tree. Its leaves are the Tensors with `requires_grad=True` that its
    attributes hold, directly or in lists, tuples, dicts and other containers. Everything else is carried along.

    A container rebuilt from other leaves, such as the arrays of a gradient, remembers where they are.
    """


_BRANCHES = (dict, tuple, list, Container, type(None))


class _Leaf(NamedTuple):
    number: int  # a parameter or container that appears twice gets one number
    parameter: bool = False


class _State(NamedTuple):
    """The place of a `State` that is no leaf."""

    number: int
    kind: type = Cell  # so that it never equals a leaf


class _Branch(NamedTuple):
    kind: type
    keys: tuple[Any, ...]
    children: tuple[Any, ...]
    extra: Any = None  # a defaultdict's factory; the places of a container's own parameters


class _Static:
    """An attribute of a container that is no leaf. Equal to another that held the same when first compared."""

    __slots__ = ("_key", "value")

    def __init__(self, value: Any) -> None:
        self.value, self._key = value, None

    @property
    def key(self) -> Any:
        self._key = self._key or snapshot(self.value)
        return self._key

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self.key == other.key


def children_of(tree: Any) -> dict[Any, Any] | None:
    """What a branch holds, by key; None for anything else."""
    if not isinstance(tree, _BRANCHES):
        return None
    if isinstance(tree, dict):
        return tree
    if isinstance(tree, (tuple, list)):
        return dict(zip(getattr(tree, "_fields", range(len(tree))), tree))
    if isinstance(tree, Container):
        return {key: value for key, value in vars(tree).items() if key != PLACES}
    return {}


class Structure:
    """A tree without its leaves."""

    def __init__(self, root: Any, places: list[Path], in_container: list[bool], states: dict[Any, Path]) -> None:
        self.root = root
        self.places = places
        self.in_container = tuple(in_container)
        self.states: list[Any] = list(states)  # those that are no leaves
        self._state_places = list(states.values())

    @cached_property
    def paths(self) -> tuple[str, ...]:
        """A dotted name for each leaf, such as "layers.0.weight"."""
        return tuple(dotted(place) for place in self.places)

    @property
    def state_paths(self) -> tuple[str, ...]:
        return tuple(map(dotted, self._state_places))

    def build(self, leaves: Iterable[Any], states: Iterable[Any] | None = None) -> Any:
        """A new tree of this structure. It shares the States of the old one, unless others are given."""
        leaves = list(leaves)
        if len(leaves) != len(self.places):
            raise ValueError(f"the tree has {len(self.places)} leaves, but {len(leaves)} were given")
        return _build(self.root, leaves, self.states if states is None else list(states), {})

    def leaves_of(self, tree: Any) -> list[Any]:
        """What another tree holds at the places of our leaves. Dicts are matched by key, not by order."""
        found: dict[int, Any] = {}
        for leaf, value in _match(self.root, tree, (), False):
            found.setdefault(leaf.number, value)
        return list(found.values())

    def states_of(self, tree: Any) -> list[Any]:
        """What another tree holds at the places of our States, which must be States too."""
        found: dict[int, Any] = {}
        for part, value, place in _non_leaves(self.root, tree, ()):
            if type(part) is _State and not isinstance(found.setdefault(part.number, value), Cell):
                raise ValueError(f"trees differ at '{dotted(place)}': expected a State, got {type(value).__name__}")
        return list(found.values())


def dotted(place: Path) -> str:
    return ".".join(map(str, place))


def _in_transform() -> bool:
    return current().copying is not None or current().stage is not None


def is_copy(container: Container) -> bool:
    """Whether a running transform built this container in place of the user's, so that changes to it are lost."""
    return _in_transform() and id(container) in _copies


def _build(part: Any, leaves: list[Any], states: list[Any], built: dict[int, Any]) -> Any:
    if type(part) is _Leaf:
        return leaves[part.number]
    if type(part) is _State:
        return states[part.number]
    if type(part) is _Static:  # a new handle, so that unfreezing a layer of the copy leaves the original alone
        frozen = isinstance(part.value, Tensor) and part.value.node.value is not None and not part.value.node.tags
        return part.value if not frozen else wrap(part.value.node) if _in_transform() else copy.copy(part.value)
    if id(part) in built:
        return built[id(part)]
    kind: Any = part.kind
    values = [leaves[x.number] if type(x) is _Leaf else _build(x, leaves, states, built) for x in part.children]
    if kind is tuple or kind is list:
        return kind(values)
    if issubclass(kind, Container):
        tree = built[id(part)] = object.__new__(kind)
        vars(tree).update(zip(part.keys, values))
        if places := frozenset([place for place, number in part.extra if not _trains(leaves[number])]):
            vars(tree)[PLACES] = places
        if _in_transform():
            _copies[id(tree)] = tree
        return tree
    if issubclass(kind, dict):
        items = dict(zip(part.keys, values))
        return kind(items) if part.extra is None else kind(part.extra, items)
    if kind is type(None):
        return None
    return kind(*values) if hasattr(kind, "_fields") else kind(values)


def _match(part: Any, tree: Any, place: Path, inside: bool) -> Iterator[tuple[_Leaf, Any]]:
    if type(part) is _Leaf:
        yield part, tree
    elif type(part) is _Branch and not (inside and not _has_leaves(part)):
        children = children_of(tree)
        inside = inside or issubclass(part.kind, Container)
        if children is None or (not inside and children.keys() != set(part.keys)):
            found = type(tree).__name__ + ("" if children is None else f" with {list(children)}")
            raise ValueError(
                f"trees differ at '{dotted(place)}': expected {part.kind.__name__} with {list(part.keys)}, got {found}"
            )
        for key, child in zip(part.keys, part.children):
            if key not in children and _has_leaves(child):
                raise ValueError(f"trees differ: '{dotted((*place, key))}' is missing from one of them")
            yield from _match(child, children.get(key), (*place, key), inside)


def _non_leaves(part: Any, tree: Any, place: Path) -> Iterator[tuple[Any, Any, Path]]:
    """Each State and each other attribute of a structure, with what a tree holds in its place, if anything."""
    if type(part) is _Branch:
        children = children_of(tree) or {}
        for key, child in zip(part.keys, part.children):
            yield from _non_leaves(child, children.get(key), (*place, key))
    elif type(part) is not _Leaf:
        yield part, tree, place


def _has_leaves(part: Any) -> bool:
    return type(part) is _Leaf or (type(part) is _Branch and any(map(_has_leaves, part.children)))


def _trains(x: Any) -> bool:
    return is_parameter(x) and x.requires_grad  # a placeholder for one is not


class _Flattener:
    def __init__(self, buffers: bool, states: bool) -> None:
        self.buffers, self.states_are_leaves = buffers, states
        self.states: dict[Cell, Path] = {}
        self.parts: dict[Cell, Any] = {}  # a State is one thing, wherever in the tree it appears
        self.leaves: list[Any] = []
        self.places: list[Path] = []
        self.in_container: list[bool] = []
        self.seen: dict[int, Any] = {}  # within one outermost container, so that tied weights stay tied

    def visit(self, tree: Any, place: Path, owner: tuple[Container, int, list[Any]] | None) -> Any:
        children = children_of(tree)
        if children is None:
            if isinstance(tree, Stateful):
                return self.state(tree, place, owner is not None) if isinstance(tree, Cell) else _Static(tree)
            return self.leaf(tree, place, False) if owner is None else self.attribute(tree, place, *owner)
        if not isinstance(tree, Container):
            parts = tuple([self.visit(child, (*place, key), owner) for key, child in children.items()])
            return _Branch(type(tree), tuple(children), parts, getattr(tree, "default_factory", None))
        if owner is None:
            self.seen = {}
        if id(tree) not in self.seen:
            self.seen[id(tree)] = None
            own: list[Any] = []
            parts = tuple([self.visit(x, (*place, key), (tree, len(place), own)) for key, x in children.items()])
            self.seen[id(tree)] = _Branch(type(tree), tuple(children), parts, tuple(own))
        if self.seen[id(tree)] is None:
            raise ValueError(f"'{dotted(place)}' refers back to a module that holds it; a tree has no cycles")
        return self.seen[id(tree)]

    def attribute(self, x: Any, place: Path, container: Container, depth: int, own: list[Any]) -> Any:
        parameter = (isinstance(x, Tensor) and x.requires_grad) or place[depth:] in vars(container).get(PLACES, ())
        if not (parameter or (self.buffers and isinstance(x, (Tensor, np.ndarray)) and x.dtype.kind in "biuf")):
            if getattr(x, "__self__", None) is container:
                raise ValueError(f"'{dotted(place)}' is a method bound to its module, which a copy would not follow")
            return _Static(x)
        if id(x) not in self.seen or not isinstance(x, (Tensor, np.ndarray)):
            self.seen[id(x)] = self.leaf(x, place, True, parameter)
        if parameter:
            own.append((place[depth:], self.seen[id(x)].number))
        return self.seen[id(x)]

    def state(self, x: Cell, place: Path, in_container: bool) -> Any:
        if x not in self.parts and self.states_are_leaves:
            self.parts[x] = self.leaf(x, place, in_container)
        elif x not in self.parts:
            self.parts[x], self.states[x] = _State(len(self.states)), place
        return self.parts[x]

    def leaf(self, x: Any, place: Path, in_container: bool, parameter: bool = False) -> _Leaf:
        self.leaves.append(x)
        self.places.append(place)
        self.in_container.append(in_container)
        return _Leaf(len(self.leaves) - 1, parameter)


def flatten(tree: Any, buffers: bool = False, states: bool = False) -> tuple[list[Any], Structure]:
    """Split a tree into its leaves and its structure.

    With `states`, each `State` is a leaf too. With `buffers`, so are they and a container's other arrays.

    >>> leaves, structure = flatten({"w": 1.0, "b": (2.0, 3.0)})
    >>> leaves, structure.paths
    ([1.0, 2.0, 3.0], ('w', 'b.0', 'b.1'))
    >>> structure.build([4, 5, 6])
    {'w': 4, 'b': (5, 6)}
    """
    walk = _Flattener(buffers, buffers or states)
    root = walk.visit(tree, (), None)
    return walk.leaves, Structure(root, walk.places, walk.in_container, walk.states)


def walk(tree: Any, children: Callable[[Any], dict[Any, Any] | None] = children_of) -> Iterator[tuple[Path, Any]]:
    """All that a tree holds, with its place: each branch, and then what is in it. No branch is entered twice.

    >>> list(walk({"a": [1.0]}))
    [((), {'a': [1.0]}), (('a',), [1.0]), (('a', 0), 1.0)]
    """
    entered: dict[int, Any] = {}  # by id. It keeps them alive, so that no other takes that id
    stack: list[tuple[Path, Any]] = [((), tree)]
    while stack:
        place, part = stack.pop()
        if id(part) in entered:
            continue
        yield place, part
        if (inside := children(part)) is not None and (inside or isinstance(part, Container)):
            entered[id(part)] = part
            stack += [((*place, key), child) for key, child in reversed(inside.items())]


def containers(tree: Any) -> Iterator[tuple[str, Container]]:
    """Each container in a tree, once, with its dotted name. The outer ones come first."""
    return ((dotted(place), part) for place, part in walk(tree) if isinstance(part, Container))


def substituted(items: Iterable[Any], positions: Iterable[Any], values: Iterable[Any]) -> list[Any]:
    """The items, with the values in place of those at the given positions."""
    new = dict(zip(positions, values))
    return [new.get(i, x) for i, x in enumerate(items)]


def tree_map(f: Callable[..., Any], *trees: Any, states: bool | None = None) -> Any:
    """Apply f to the corresponding leaves of trees of one structure, giving a tree of that structure.

    A `State` is no leaf, so that a step `w - lr * g` leaves running statistics alone: the result has a copy of the
    first tree's. With `states=True`, f is applied to their values too, as an average of two models needs. That is the
    default only where f stacks the trees into an ensemble, or changes the shapes of one.

    >>> tree_map(lambda w, g: w - 0.5 * g, {"a": 1.0, "b": [2.0]}, {"a": 2.0, "b": [2.0]})
    {'a': 0.0, 'b': [1.0]}
    """
    if not trees:
        raise TypeError("tree_map needs at least one tree")
    leaves, structure = flatten(trees[0])
    columns = [leaves, *map(structure.leaves_of, trees[1:])]
    results = [f(*row) for row in zip(*columns)]
    if not (structure.states or any(structure.in_container)):
        return structure.build(results)
    stacks, reshapes = _effect_on_shapes(leaves, results, len(trees))
    mapped = [(stacks or (reshapes and state.stacked)) if states is None else states for state in structure.states]
    if states is not False and all(isinstance(y, _ARRAYS) for y in results):
        for tree, column in zip(trees[1:], columns[1:]):
            if stacks or any(map(is_parameter, column)):  # a model in its own right, and no gradient or velocity
                _warn_of_losses(structure, tree, mapped, sure=stacks or any(map(is_parameter, leaves)))
    if not any(mapped):
        return structure.build(results, map(copy.copy, structure.states))
    rows = zip(structure.states, *map(structure.states_of, trees[1:]))
    # f gets each value as it got the leaves of that tree: as a Tensor, or as an array.
    forms = [as_tensor if column and isinstance(column[0], Tensor) else release for column in columns]
    combined = lambda row: row[0].holding(f(*[form(state.value) for form, state in zip(forms, row)]))
    return structure.build(results, [combined(row) if maps else copy.copy(row[0]) for row, maps in zip(rows, mapped)])


def _effect_on_shapes(leaves: list[Any], results: list[Any], count: int) -> tuple[bool, bool]:
    """Whether the results are stacks of `count` leaves each, and whether they are arrays of other shapes at all."""
    if not results or not all(isinstance(y, _ARRAYS) for y in results):
        return False, False
    pairs = [(x.shape if isinstance(x, _ARRAYS) else (), y.shape) for x, y in zip(leaves, results)]
    stacks = count > 1 and all(sorted(new) == sorted((count, *old)) for old, new in pairs)
    return stacks, any(old != new for old, new in pairs)


def _warn_of_losses(structure: Structure, other: Any, mapped: list[Any], sure: bool) -> None:
    """Say so if another model holds numbers of its own where `tree_map` takes the first one's.

    Traced values cannot be compared. They count as different if it is `sure` that the first tree is a model too.
    """
    for part, theirs, place in _non_leaves(structure.root, other, ()):
        is_state = type(part) is _State
        ours = structure.states[part.number] if is_state else part.value
        if ours is theirs or (is_state and (mapped[part.number] or not isinstance(theirs, Cell))):
            continue
        pair = [ours.value, theirs.value] if is_state else [ours, theirs]
        if not all(isinstance(x, (*_ARRAYS, int, float)) for x in pair):
            continue
        a, b = (x.node.value if isinstance(x, Tensor) else x for x in pair)
        if sure if a is None or b is None else not np.array_equal(a, b, np.asarray(a).dtype.kind == "f"):
            advice = "Pass states=True to apply f to States" if is_state else "Make it a parameter or an mg.State"
            return warnings.warn(
                f"tree_map: the modules differ at '{dotted(place)}', which is no leaf, so the result has the first "
                f"one's. {advice}, or pass states=False if that is what you want.",
                stacklevel=3,
            )
