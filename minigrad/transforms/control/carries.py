"""What the loops and `cond` share: the values that go into a body, and from one turn to the next."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.core.arrays import filled
from minigrad.core.cells import Cell
from minigrad.core.graph import Spec
from minigrad.core.tensor import NUMBERS, Tensor, as_tensor, detached, release, wrap
from minigrad.core.trees import flatten, substituted
from minigrad.ops.pointwise import astype, stored_as
from minigrad.transforms.state import State
from minigrad.transforms.tracing import Graph, Trace, trace
from minigrad.transforms.vmap import batched_outputs


class Carry:
    """A loop's carry as a flat list of Tensors. Its States stay cells, which the loop carries like any others.

    A turn may return another State than it got, as `tree_map` makes it do. The cell then takes that one's value for
    the length of the loop; the result gets a copy, and the caller's State its old value.
    """

    def __init__(self, tree: Any) -> None:
        self._leaves, self._structure = flatten(tree, buffers=True)
        self._before = {i: x.value for i, x in enumerate(self._leaves) if isinstance(x, State)}
        self._plain = [i for i in range(len(self._leaves)) if i not in self._before]
        self._replaced: set[int] = set()
        self._paths = [self._structure.paths[i] for i in self._plain]
        self.values = [as_tensor(self._leaves[i]) for i in self._plain]

    def build(self, values: Sequence[Any]) -> Any:
        return self._structure.build(substituted(self._leaves, self._plain, values))

    def next(self, tree: Any, old: Sequence[Tensor]) -> list[Tensor]:
        """The values of the carry that a turn returned."""
        leaves = self._structure.leaves_of(tree)
        if not all(isinstance(leaves[i], State) for i in self._before):
            raise TypeError("where the carry holds a State, a turn must return a State")
        for i, value in [(i, leaves[i].value) for i in self._before if leaves[i] is not self._leaves[i]]:
            self._leaves[i].value = value
            self._replaced.add(i)
        return same_kind([leaves[i] for i in self._plain], old, self._paths)

    def result(self, values: Sequence[Any]) -> Any:
        for i in self._replaced:
            cell = self._leaves[i]
            self._leaves[i], cell.value = copy.copy(cell), self._before[i]
        return self.build([release(x) for x in values])


def is_numeric(x: Any) -> bool:
    return type(x) in NUMBERS or (isinstance(x, (np.ndarray, np.generic)) and x.dtype.kind in "biuf")


def as_truth(x: Any, what: str) -> Tensor:
    """A scalar as a boolean: whether it is not zero."""
    if x is None:
        raise TypeError(f"{what} must be a scalar, but is None")
    if shape := as_tensor(x).shape:
        raise TypeError(f"{what} must be a scalar, but has shape {shape}; use .any() or .all(), or mg.where")
    return astype(x, bool)


def same_kind(new: Sequence[Any], old: Sequence[Tensor], paths: Sequence[str]) -> list[Tensor]:
    """The next carry, checked against the last. Only a Python number may yet settle on a dtype."""
    checked = []
    for y, x, path in zip(map(as_tensor, new), old, paths):
        if y.node.weak and np.result_type(x.dtype, y.dtype.type(0).item()) == x.dtype and not x.node.weak:
            y = stored_as(y, x.dtype)
        if y.shape != x.shape or (y.dtype != x.dtype and not x.node.weak):
            raise TypeError(
                f"the carry {path} must keep its shape and dtype, but went from {x.dtype}{list(x.shape)} "
                f"to {y.dtype}{list(y.shape)}"
            )
        checked.append(y)
    return checked


def trace_turn(
    turn: Callable[..., Any], carried: list[Tensor], rows: Sequence[Spec] = (), effects: bool = False
) -> tuple[list[Tensor], Trace]:
    """Trace a turn, again and again while a Python number in the carry takes the dtype of its successor."""
    while True:
        traced = trace(turn, [*(Spec(x.shape, x.dtype, x.node.weak) for x in carried), *rows], effects=effects)
        changed = [(x.dtype, x.node.weak) != (y.dtype, y.weak) for x, y in zip(carried, traced.results)]
        if not any(changed):
            return carried, traced
        carried = [astype(x, y.dtype) if c else x for x, y, c in zip(carried, traced.results, changed)]


def start_of(cells: Sequence[Cell], *traces: Trace, may_skip: bool = False) -> list[Tensor]:
    """The values with which written cells enter a loop or a branch. A gradient that is None enters as zeros."""
    likes = {cell: y for one in traces for cell, y in zip(one.written, one.graph.outputs[len(one.results) :])}
    values = []
    for cell in cells:
        # A cell that is never read, as a gradient after `zero_grad`, need not be looked at.
        is_needed = may_skip or any(cell in one.cells or cell not in one.written for one in traces)
        node = cell.read() if is_needed else None
        values.append(wrap(detached(node)) if node else as_tensor(filled(likes[cell].shape, 0, likes[cell].dtype)))
    return values


def batched_carry(body: Graph, batched: Sequence[bool], n: int) -> tuple[list[bool], list[bool]]:
    """Which inputs and outputs of a loop's body have a batch axis, once it has spread through the n carried values."""
    flags = list(batched)
    while True:
        outputs = batched_outputs(body, flags)
        spread = [before or after for before, after in zip(flags[:n], outputs)]
        if spread == flags[:n]:
            return flags, spread + outputs[n:]
        flags[:n] = spread
