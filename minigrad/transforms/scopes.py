"""What a trace takes note of while its function runs: writes to cells, the modes of modules, copies of arrays."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np

from minigrad.core.cells import Cell, Parameter, Scope, open_scopes
from minigrad.core.context import current, using
from minigrad.core.graph import IDENTITY, Node, ancestors
from minigrad.ops.base import PICK
from minigrad.transforms import claims

MODE = "_training"  # the attribute that a module has, as False, only while it is in evaluation mode


class Switch(NamedTuple):
    """A module whose mode a traced function sets."""

    module: Any
    was_training: bool
    is_first: bool  # whether it did so before it asked for any mode, so that the old one cannot matter


class Lender(Protocol):
    """What `jit` knows of the world outside its trace: above all, which constants are copies of arrays from there."""

    only_written: set[Hashable]  # the places that the function changes and never reads, such as a counter of traces

    def copied(self, value: np.ndarray, source: np.ndarray) -> None: ...

    def __contains__(self, constant: Node) -> bool: ...


class TraceScope(Scope):
    """The scope of a trace, which no other thread can see.

    Ops take a parameter's node straight from its handle, so a write must move the handle. It moves to a twin of the old
    node, from which other threads go on reading the old value. In the graph the written node takes the twin's place.
    """

    def __init__(self, references: Lender | None) -> None:
        super().__init__()
        outer = next(open_traces(), None)
        self.references: Lender | None = outer.references if references is None and outer else references
        self.twins: dict[Node, Node] = {}
        self.switches: dict[int, Switch] = {}  # by the module's id
        self.has_asked_mode = False
        self._claims: list[claims.Claim] = []

    def copied(self, value: np.ndarray, source: np.ndarray) -> None:
        if self.references is not None:
            self.references.copied(value, source)

    def write(self, cell: Cell, node: Node | None) -> None:
        if type(cell) is not Parameter or node is None:
            return super().write(cell, node)
        if cell not in self.moved:
            self._claims.append(claims.claim([cell.tensor]))
        old = cell.stored()
        self.moved.setdefault(cell, old)
        cell.store(Node(old.value, old.shape, old.dtype, op=IDENTITY))
        self.writes[cell] = self.twins[cell.stored()] = node

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        for claim in self._claims:
            claims.release(claim)

    def is_inside(self, node: Node) -> bool:
        """Whether the trace computes a node. A bundle cannot be an input, so a part of an outer one is outside too."""
        is_new = node.order > self.began and node.value is None
        return is_new and (node.op is not PICK or self.is_inside(node.inputs[0]))

    def ancestors(self, outputs: list[Node]) -> list[Node]:
        """All that the outputs were made from, as far as the trace's inputs, once the twins are replaced."""
        twins = self.twins

        def expand(node: Node) -> bool:
            if not self.is_inside(node):
                return False
            if twins and not twins.keys().isdisjoint(node.inputs):
                node.inputs = tuple(twins.get(x, x) for x in node.inputs)
            return True

        outputs[:] = [twins.get(y, y) for y in outputs]
        return ancestors(outputs, expand)


def open_traces() -> Iterator[TraceScope]:
    return (scope for scope in open_scopes() if isinstance(scope, TraceScope))


@contextmanager
def evaluating() -> Iterator[None]:
    """A block in which every module is in evaluation mode, for this thread alone."""
    with using(evaluating=True):
        yield


def is_training(module: Any) -> bool:
    """Whether a module is in training mode, outside `evaluating`. `jit` keeps a trace for each answer."""
    context = current()
    if context.evaluating:
        return False
    if context.scope is not None:
        for scope in open_traces():
            scope.has_asked_mode |= id(module) not in scope.switches
    return module._training


def set_training(module: Any, training: bool) -> None:
    """Set the mode of one module, whose class has `_training = True`. A jitted function does so at each call."""
    for scope in open_traces():
        scope.switches.setdefault(id(module), Switch(module, module._training, not scope.has_asked_mode))
    if training:
        vars(module).pop(MODE, None)  # so that it has the structure that it began with
    else:
        vars(module)[MODE] = False
