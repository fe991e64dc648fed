"""Cells: the values outside a function that it may read and write, such as a `State`, a parameter or its gradient.

Eager code uses a cell's own storage. A trace opens a `Scope`, which takes the reads and writes in its place. Each
read becomes a hidden input of the graph and each write a hidden output, so the graph itself stays pure.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import numpy as np

from minigrad.core.context import current, using
from minigrad.core.graph import Frozen, Node, TraceError, clock

T = TypeVar("T")


class Stateful:
    """Base class of objects whose changes a trace follows by itself, through cells and `depends_on`.

    Trees carry such an object along, and `jit` takes it as an argument and knows it by identity.
    """

    __slots__ = ()


class Cell(Stateful):
    """A place for a node, or for None. A subclass says where that is stored."""

    __slots__ = ()
    born = -1  # on the nodes' clock. A cell made during a trace is that trace's own business

    def stored(self) -> Node | None:
        raise NotImplementedError

    def store(self, node: Any) -> None:
        raise NotImplementedError

    def array(self) -> Any:
        """What is stored, as compiled code takes it."""
        raise NotImplementedError

    def keep(self, array: Any) -> None:
        """Store an array that nothing else holds, as compiled code makes them."""
        raise NotImplementedError

    def read(self) -> Any:
        scope = current().scope
        return self.stored() if scope is None else scope.read(self)

    def write(self, node: Node | None) -> None:
        scope = current().scope
        self.store(node) if scope is None else scope.write(self, node)


class Scope:
    """What one trace has done to cells, and what else its graph rests on."""

    def __init__(self) -> None:
        self.outer, self.began = current().scope, next(clock)
        self.inputs: dict[Cell, Node | None] = {}  # a placeholder for each cell that was read before it was written
        self.writes: dict[Cell, Node | None] = {}
        self.moved: dict[Cell, Any] = {}  # what the parameters held before the trace pointed them at traced values
        self.guards: list[tuple[Callable[[], Any], Any]] = []
        self.modes: dict[int, tuple[Any, bool]] = {}  # each module that it put in a mode, by id
        self.losses: list[Node] = []  # where `backward` started

    def read(self, cell: Cell) -> Node | None:
        if cell.born > self.began or type(cell) is Parameter:
            return cell.stored()
        if cell in self.writes:
            return self.writes[cell]
        if cell not in self.inputs:
            like = cell.stored() if self.outer is None else self.outer.read(cell)
            self.inputs[cell] = like and Node(None, like.shape, like.dtype, like.weak)
        return self.inputs[cell]

    def write(self, cell: Cell, node: Node | None) -> None:
        if cell.born > self.began:
            return cell.store(node)
        self.writes[cell] = node
        if type(cell) is Parameter:  # ops take its node straight from the handle, so the handle itself must move
            self.moved.setdefault(cell, cell.tensor.node)
            cell.store(node)

    def copied(self, value: np.ndarray, source: np.ndarray) -> None:
        """Hear that a constant's value is a copy of an array from outside."""

    def __enter__(self) -> Self:
        self._block = using(scope=self)
        self._block.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._block.__exit__()
        for cell, node in self.moved.items():
            cell.tensor.node = node  # type: ignore[attr-defined]


def open_scopes() -> Iterator[Scope]:
    scope = current().scope
    while scope is not None:
        yield scope
        scope = scope.outer


def depends_on(probe: Callable[[], T]) -> T:
    """`probe()`, a plain Python value. A jitted function that asked for it is traced again when it has changed."""
    value, scope = probe(), current().scope
    while scope is not None:
        scope.guards.append((probe, value))
        scope = scope.outer
    return value


class _OfTensor(Cell):
    __slots__ = ("tensor",)

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def __hash__(self) -> int:
        return id(self.tensor)

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and other.tensor is self.tensor


class Parameter(_OfTensor):
    """The value of a parameter, frozen or not."""

    __slots__ = ()

    def stored(self) -> Node:
        return self.tensor.node

    def store(self, node: Any) -> None:
        """Take over a new node, which nothing else may use."""
        old = self.tensor.node
        if type(old) is Frozen:
            node = Frozen(node.value, node.shape, node.dtype, op=node.op, inputs=node.inputs)
            node.handle = old.handle
        node.tags, node.name, node.owner = old.tags, old.name, old.owner
        self.tensor.node = node

    def array(self) -> Any:
        return self.tensor.node.value

    def keep(self, array: Any) -> None:
        old = self.tensor.node
        if type(old) is Frozen:
            return self.store(Node(array, old.shape, old.dtype))
        self.tensor.node = node = Node(array, old.shape, old.dtype, False, old.tags)  # `store`, at half the cost
        node.name, node.owner = old.name, old.owner


class Gradient(_OfTensor):
    """The `.grad` of a parameter."""

    __slots__ = ()

    def stored(self) -> Node | None:
        value = self.tensor.stored_grad()
        return None if value is None else Node(value, value.shape, value.dtype)

    def store(self, node: Node | None) -> None:
        self.tensor._grad = node and node.value

    def is_none(self) -> bool:
        return (self.tensor._grad if current().scope is None else self.read()) is None

    def array(self) -> Any:
        return self.tensor.stored_grad()

    def keep(self, array: Any) -> None:
        self.tensor._grad = array


class CannotTrain(TraceError):
    """A step of training was taken where it cannot reach the parameters."""


def check_training(what: str) -> None:
    """Refuse `backward` or an optimizer's step under a derivative or `vmap`."""
    if (transform := current().copying) is not None:
        raise CannotTrain(
            f"{what} cannot run under {transform}, since it changes parameters or their gradients in place. "
            "Use mg.grad, and return the new parameters."
        )
