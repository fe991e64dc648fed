"""Trees: arrays and numbers nested in tuples, lists, dicts and containers such as modules."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from minigrad.core.cells import Cell, Stateful
from minigrad.core.context import current
from minigrad.core.graph import BACKWARD
from minigrad.core.tensor import Tensor, is_parameter, wrap

Path: TypeAlias = tuple[Hashable, ...]  # the keys that lead from the root to a part
PLACES = "_leaf_places"  # the attribute in which a rebuilt container remembers where its leaves are
_copies: weakref.WeakValueDictionary[int, Container] = weakref.WeakValueDictionary()  # by id; see `is_copy`


class Container:
    """Base class that makes an object a tree. Its leaves are the Tensors with `requires_grad=True` that its
    attributes hold, directly or in lists, tuples, dicts and other containers. Everything else is carried along.

    A container rebuilt from other leaves, such as the arrays of a gradient, remembers where they are.
    """


_BRANCHES = (dict, tuple, list, Container, type(None))


def children_of(tree: object) -> dict[Any, Any] | None:
    """What a branch holds, by key; None for anything else. This alone says what a tree is made of."""
    if not isinstance(tree, _BRANCHES):
        return None
    if isinstance(tree, dict):
        return tree
    if isinstance(tree, (tuple, list)):
        return dict(zip(getattr(tree, "_fields", range(len(tree))), tree))
    if isinstance(tree, Container):
        attributes = vars(tree).copy()
        attributes.pop(PLACES, None)
        return attributes
    return {}


def walk(tree: object, children: Callable[[Any], dict[Any, Any] | None] = children_of) -> Iterator[tuple[Path, Any]]:
    """All that a tree holds, with its place: each branch, and then what is in it. No branch is entered twice.

    >>> list(walk({"a": [1.0]}))
    [((), {'a': [1.0]}), (('a',), [1.0]), (('a', 0), 1.0)]
    """
    entered: dict[int, object] = {}  # by id. It keeps them alive, so that no other takes that id
    stack: list[tuple[Path, object]] = [((), tree)]
    while stack:
        place, part = stack.pop()
        if id(part) in entered:
            continue
        yield place, part
        inside = children(part) or {}
        if inside or isinstance(part, Container):
            entered[id(part)] = part
        stack += [((*place, key), child) for key, child in reversed(inside.items())]


def containers(tree: object) -> Iterator[tuple[str, Container]]:
    """Each container in a tree, once, with its dotted name. The outer ones come first."""
    return ((dotted(place), part) for place, part in walk(tree) if isinstance(part, Container))


def part_at(tree: object, place: Path) -> Any:
    """What a tree holds at a place, or None if it has no such place."""
    for key in place:
        tree = (children_of(tree) or {}).get(key)
    return tree


def dotted(place: Path) -> str:
    """The name of a place, such as "layers.0.weight"."""
    return ".".join(map(str, place))


def substituted(items: Iterable[object], positions: Iterable[Hashable], values: Iterable[object]) -> list[Any]:
    """The items, with the values in place of those at the given positions."""
    new = dict(zip(positions, values))
    return [new.get(i, x) for i, x in enumerate(items)]


# A structure is made of these four kinds of part.


class _Leaf(NamedTuple):
    number: int  # a weight that is tied has one number in all its places


@dataclass(frozen=True)
class _State:
    """The place of a `State` that is no leaf."""

    number: int


@dataclass(eq=False, slots=True)
class _Attribute:
    """What a container holds that is no leaf."""

    value: object


class _Branch(NamedTuple):
    kind: Any
    keys: tuple[Any, ...]
    children: tuple[_Part, ...]
    factory: Callable[[], object] | None = None  # of a defaultdict
    parameters: tuple[tuple[Path, int], ...] = ()  # a container's own: the place in it, and the leaf's number


_Part: TypeAlias = _Leaf | _State | _Attribute | _Branch


class Structure:
    """A tree without its leaves."""

    def __init__(self, root: _Part, found: _Flattener) -> None:
        self.root = root
        self.places = found.places  # of the leaves
        self.in_container = tuple(found.in_container)  # for each leaf
        self.has_containers = bool(found.outermost)
        self.states: list[Any] = list(found.states)  # those that are no leaves
        self.state_places = list(found.states.values())

    @cached_property
    def paths(self) -> tuple[str, ...]:
        """A dotted name for each leaf."""
        return tuple(map(dotted, self.places))

    @property
    def state_paths(self) -> tuple[str, ...]:
        """A dotted name for each State."""
        return tuple(map(dotted, self.state_places))

    def build(
        self,
        leaves: Iterable[object],
        states: Iterable[Cell] | None = None,
        attributes: Mapping[int, object] | None = None,
    ) -> Any:
        """A new tree of this structure. It shares the States of the old one, unless others are given.

        `attributes` replaces some of what containers carry along, by the id of the old value.
        """
        leaves = list(leaves)
        if len(leaves) != len(self.places):
            raise ValueError(f"the tree has {len(self.places)} leaves, but {len(leaves)} were given")
        states = self.states if states is None else list(states)
        return _build(self.root, leaves, states, dict(attributes) if attributes else {})

    def leaves_of(self, tree: object) -> list[Any]:
        """What another tree holds at the places of our leaves. Dicts are matched by key, not by order."""
        found: dict[int, object] = {}
        for leaf, value in _match(self.root, tree, (), in_container=False):
            found.setdefault(leaf.number, value)
        return list(found.values())


def _in_transform() -> bool:
    context = current()
    return context.copying is not None or context.stage is not None


def is_copy(container: Container) -> bool:
    """Whether a running transform built this container in place of the user's, so that changes to it are lost."""
    return _in_transform() and id(container) in _copies


def _build(part: _Part, leaves: Sequence[object], states: Sequence[Cell], built: dict[int, object]) -> object:
    """`built` has, by id, what must be made only once: containers, and the values of attributes."""
    if type(part) is _Leaf:
        return leaves[part.number]
    if type(part) is _Branch:
        return built[id(part)] if id(part) in built else _build_branch(part, leaves, states, built)
    if type(part) is _State:
        return states[part.number]
    value = part.value  # type: ignore[union-attr]
    if isinstance(value, Tensor) and value.node.value is not None and not value.node.tags and id(value) not in built:
        # A new handle, so that thawing a layer of the copy leaves the original alone.
        built[id(value)] = wrap(value.node) if _in_transform() else copy.copy(value)
    return built.get(id(value), value)


def _build_branch(
    branch: _Branch, leaves: Sequence[object], states: Sequence[Cell], built: dict[int, object]
) -> object:
    kind = branch.kind
    values = [leaves[x.number] if type(x) is _Leaf else _build(x, leaves, states, built) for x in branch.children]
    if kind is tuple or kind is list:
        return kind(values)
    if issubclass(kind, Container):
        tree = built[id(branch)] = object.__new__(kind)
        vars(tree).update(zip(branch.keys, values))
        if places := frozenset([place for place, number in branch.parameters if not _trains(leaves[number])]):
            vars(tree)[PLACES] = places
        if _in_transform():
            _copies[id(tree)] = tree
        return tree
    if issubclass(kind, dict):
        items = dict(zip(branch.keys, values))
        return kind(items) if branch.factory is None else kind(branch.factory, items)
    if kind is type(None):
        return None
    return kind(*values) if hasattr(kind, "_fields") else kind(values)


def _trains(x: object) -> bool:
    return isinstance(x, Tensor) and is_parameter(x) and x.requires_grad  # a placeholder for a parameter does not


def _match(part: _Part, tree: object, place: Path, in_container: bool) -> Iterator[tuple[_Leaf, object]]:
    """Each leaf of a structure, with what a tree holds in its place. Containers may differ in all else."""
    if isinstance(part, _Leaf):
        yield part, tree
        return
    if not isinstance(part, _Branch) or (in_container and not _has_leaves(part)):
        return
    children = children_of(tree)
    in_container = in_container or issubclass(part.kind, Container)
    if children is None or (not in_container and children.keys() != set(part.keys)):
        found = type(tree).__name__ + ("" if children is None else f" with {list(children)}")
        raise ValueError(
            f"trees differ at '{dotted(place)}': expected {part.kind.__name__} with {list(part.keys)}, got {found}"
        )
    for key, child in zip(part.keys, part.children):
        if key not in children and _has_leaves(child):
            raise ValueError(f"trees differ: '{dotted((*place, key))}' is missing from one of them")
        yield from _match(child, children.get(key), (*place, key), in_container)


def _has_leaves(part: _Part) -> bool:
    return any(map(_has_leaves, part.children)) if isinstance(part, _Branch) else isinstance(part, _Leaf)


@dataclass(slots=True)
class _Owner:
    """The innermost container round the part that is being flattened."""

    container: Container
    depth: int  # the length of its place
    remembered: Collection[Path]  # the places of leaves that are no parameters
    parameters: list[tuple[Path, int]]


class _Flattener:
    def __init__(self, buffers: bool, states: bool, tied: bool) -> None:
        self.buffers_are_leaves = buffers
        self.states_are_leaves = states
        self.all_tied = tied
        self.leaves: list[object] = []
        self.places: list[Path] = []
        self.in_container: list[bool] = []
        self.states: dict[Cell, Path] = {}
        self.state_parts: dict[Cell, _Part] = {}  # a State is one thing, wherever in the tree it appears
        self.seen: dict[int, _Part | None] = {}  # weights and containers, by id; None while one is being visited
        self.outermost: set[int] = set()  # the containers that no other holds

    def visit(self, tree: object, place: Path, owner: _Owner | None, apart: bool = False) -> _Part:
        """With `apart`, the tree shares no weight with what came before, nor do a tuple's items with each other."""
        if apart and self.seen:
            self.seen = {}
        children = children_of(tree) if isinstance(tree, _BRANCHES) else None
        if children is None:
            return self.end(tree, place, owner)
        if isinstance(tree, Container):
            return self.container(tree, children, place, is_outermost=owner is None)
        apart = apart and isinstance(tree, tuple)
        parts = tuple([self.visit(child, (*place, key), owner, apart) for key, child in children.items()])
        return _Branch(type(tree), tuple(children), parts, getattr(tree, "default_factory", None))

    def container(self, tree: Container, children: dict[str, object], place: Path, is_outermost: bool) -> _Part:
        if is_outermost:
            is_given_twice = id(tree) in self.outermost  # as a model and the start of its average may be
            if is_given_twice and not self.all_tied:
                self.seen = {}
            self.outermost.add(id(tree))
        if id(tree) not in self.seen:
            self.seen[id(tree)] = None
            owner = _Owner(tree, len(place), vars(tree).get(PLACES, ()), [])
            parts = tuple([self.visit(child, (*place, key), owner) for key, child in children.items()])
            self.seen[id(tree)] = _Branch(type(tree), tuple(children), parts, None, tuple(owner.parameters))
        branch = self.seen[id(tree)]
        if branch is None:
            raise ValueError(f"'{dotted(place)}' refers back to a module that holds it; a tree has no cycles")
        return branch

    def end(self, x: object, place: Path, owner: _Owner | None) -> _Part:
        """The part for anything that is no branch."""
        if isinstance(x, Stateful):
            return self.state(x, place, owner is not None) if isinstance(x, Cell) else _Attribute(x)
        if owner is None:
            is_weight = self.all_tied and is_parameter(x)
            return self.weight(x, place, False) if is_weight else self.leaf(x, place, False)
        own_place = place[owner.depth :]
        if (isinstance(x, Tensor) and BACKWARD in x.node.tags) or own_place in owner.remembered:
            leaf = self.weight(x, place, True)
            owner.parameters.append((own_place, leaf.number))
            return leaf
        if self.buffers_are_leaves and isinstance(x, (Tensor, np.ndarray)) and x.dtype.kind in "biuf":
            return self.weight(x, place, True)
        if getattr(x, "__self__", None) is owner.container:
            raise ValueError(f"'{dotted(place)}' is a method bound to its module, which a copy would not follow")
        return _Attribute(x)

    def weight(self, x: object, place: Path, in_container: bool) -> _Leaf:
        """The leaf for an array that may be tied to one seen before. Equal numbers may be one object by chance."""
        leaf = self.seen.get(id(x)) if isinstance(x, (Tensor, np.ndarray)) else None
        if not isinstance(leaf, _Leaf):
            leaf = self.seen[id(x)] = self.leaf(x, place, in_container)
        return leaf

    def state(self, x: Cell, place: Path, in_container: bool) -> _Part:
        if x not in self.state_parts and self.states_are_leaves:
            self.state_parts[x] = self.leaf(x, place, in_container)
        elif x not in self.state_parts:
            self.state_parts[x] = _State(len(self.states))
            self.states[x] = place
        return self.state_parts[x]

    def leaf(self, x: object, place: Path, in_container: bool) -> _Leaf:
        self.leaves.append(x)
        self.places.append(place)
        self.in_container.append(in_container)
        return _Leaf(len(self.leaves) - 1)


def flatten(
    tree: object, buffers: bool = False, states: bool = False, tied: bool = False
) -> tuple[list[Any], Structure]:
    """Split a tree into its leaves and its structure.

    With `states`, each `State` is a leaf too. With `buffers`, so are they and a container's other arrays.

    A weight that modules share is one leaf. But the items of a tuple at the root stand for separate arguments, and
    share nothing; nor do two appearances of a module that no other holds. With `tied`, a parameter is one leaf
    wherever it appears.

    >>> leaves, structure = flatten({"w": 1.0, "b": (2.0, 3.0)})
    >>> leaves, structure.paths
    ([1.0, 2.0, 3.0], ('w', 'b.0', 'b.1'))
    >>> structure.build([4, 5, 6])
    {'w': 4, 'b': (5, 6)}
    """
    if type(tree) in _PLAIN:  # the usual arguments and results of a transform, kept cheap
        return [tree], _flat_structure(None)
    if type(tree) is tuple and not tied and _PLAIN.issuperset(map(type, tree)):
        return list(tree), _flat_structure(len(tree))
    flattener = _Flattener(buffers, buffers or states, tied)
    root = flattener.visit(tree, (), None, apart=not tied)
    return flattener.leaves, Structure(root, flattener)


_PLAIN = frozenset({np.ndarray, Tensor, float})


@lru_cache(maxsize=16)
def _flat_structure(length: int | None) -> Structure:
    """That of a tuple of leaves, or with None that of a lone leaf."""
    flattener = _Flattener(False, False, False)
    return Structure(flattener.visit(0.0 if length is None else (0.0,) * length, (), None), flattener)
