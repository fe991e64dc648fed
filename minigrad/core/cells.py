"""Cells: the values outside a function that it may read and write, such as a `State`, a parameter or its gradient.

Eager code uses a cell's own storage. A trace opens a `Scope`, which takes the reads and writes in its place. Each
read becomes a hidden input of the graph and each write a hidden output, so the graph itself stays pure.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from minigrad.core.context import current, using
from minigrad.core.graph import Frozen, Node, Op, TraceError, clock

if TYPE_CHECKING:
    from minigrad.core.tensor import Tensor

T = TypeVar("T")


class Stateful:
    """Base class of objects whose changes a trace follows by itself, through cells and `depends_on`.

    Trees carry such an object along, and `jit` takes it as an argument. Guards follow what its `__reaches__()`
    returns, if it has that.
    """

    __slots__ = ()


class Cell(Stateful):
    """A place for a node, or for None. A subclass says where that is stored."""

    __slots__ = ()
    born = -1  # on the nodes' clock. A cell made during a trace is that trace's own business

    def stored(self) -> Node | None:
        """What the cell's own storage holds."""
        raise NotImplementedError

    def store(self, node: Any) -> None:
        """Put a node, or None, in the cell's own storage."""
        raise NotImplementedError

    def keep(self, array: np.ndarray) -> None:
        """Store an array that nothing else holds, as compiled code makes them."""
        raise NotImplementedError

    def read(self) -> Any:
        """The node that the running code sees: the open scope's, or else the stored one."""
        scope = current().scope
        return self.stored() if scope is None else scope.read(self)

    def write(self, node: Node | None) -> None:
        """Assign the cell: in the open scope, or else for good."""
        scope = current().scope
        if scope is None:
            self.store(node)
        else:
            scope.write(self, node)


class Scope:
    """What one trace has done to cells, and what else its graph rests on."""

    def __init__(self) -> None:
        self.outer = current().scope
        self.began = next(clock)
        self.inputs: dict[Cell, Node | None] = {}  # a placeholder for each cell that was read before it was written
        self.writes: dict[Cell, Node | None] = {}
        self.moved: dict[Parameter, Node] = {}  # what the parameters that it assigned held before, and will again
        self.guards: list[tuple[Callable[[], object], object]] = []  # see `depends_on`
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
            self.moved.setdefault(cell, cell.stored())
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
            cell.tensor.node = node


def open_scopes() -> Iterator[Scope]:
    """The scopes of this thread, innermost first."""
    scope = current().scope
    while scope is not None:
        yield scope
        scope = scope.outer


def depends_on(probe: Callable[[], T]) -> T:
    """`probe()`, a plain Python value. A jitted function that asked for it is traced again when it has changed."""
    value = probe()
    for scope in open_scopes():
        scope.guards.append((probe, value))
    return value


class _OfTensor(Cell):
    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __hash__(self) -> int:
        return id(self.tensor)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.tensor is self.tensor


class Parameter(_OfTensor):
    """The value of a parameter, frozen or not."""

    __slots__ = ()

    def stored(self) -> Node:
        return self.tensor.node

    def store(self, node: Any) -> None:
        keep_value(self.tensor, node.value, node.op, node.inputs)

    def keep(self, array: np.ndarray) -> None:
        keep_value(self.tensor, array)


def keep_value(parameter: Tensor, value: np.ndarray, op: Op | None = None, inputs: tuple[Node, ...] = ()) -> None:
    """Point a parameter at a new node, which is frozen or tracked as the old one was."""
    old = parameter.node
    node = type(old)(value, old.shape, old.dtype, False, old.tags, op, inputs)
    node.name = old.name
    node.owner = old.owner
    if type(old) is Frozen:
        node.handle = old.handle  # type: ignore[attr-defined]
    parameter.node = node


class Gradient(_OfTensor):
    """The `.grad` of a parameter."""

    __slots__ = ()

    def stored(self) -> Node | None:
        value = self.tensor.stored_grad()
        return None if value is None else Node(value, value.shape, value.dtype)

    def store(self, node: Node | None) -> None:
        self.tensor._grad = node and node.value

    def keep(self, array: np.ndarray) -> None:
        self.tensor._grad = array


def check_training(what: str) -> None:
    """Refuse `backward` or an optimizer's step under a derivative or `vmap`."""
    if (transform := current().copying) is not None:
        raise TraceError(
            f"{what} cannot run under {transform}, since it changes parameters or their gradients in place. "
            "Use mg.grad, and return the new parameters."
        )
