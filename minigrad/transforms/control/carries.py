"""The values that go into a loop's body or a branch, and from one iteration to the next."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.core.graph import Spec
from minigrad.core.tensor import Array, Tensor, TensorLike, as_tensor, copy_of, release
from minigrad.core.trees import flatten, substituted
from minigrad.ops.arithmetic import stop_gradient
from minigrad.ops.pointwise import astype, stored_as, where
from minigrad.ops.shapes import with_rank
from minigrad.transforms.state import State
from minigrad.transforms.tracing import Trace, trace

Step = Callable[[list[Tensor]], Sequence[Array]]  # a pure function from one flat list to another
# What a branch or a body may raise while it is traced, on constants that it closes over, such as a singular matrix.
VALUE_ERRORS = np.linalg.LinAlgError, ArithmeticError, IndexError


class Carry:
    """A loop's carry as a flat list of Tensors. Its States stay cells, which the loop carries like any others.

    The body may return another State than it got, as `tree_map` makes it do. The cell then takes that one's value for
    the length of the loop; the result gets a copy, and the caller's State its old value.
    """

    def __init__(self, tree: Any) -> None:
        self._leaves, self._structure = flatten(tree, buffers=True)
        self._before = {i: x.value for i, x in enumerate(self._leaves) if isinstance(x, State)}
        self._plain = [i for i in range(len(self._leaves)) if i not in self._before]
        self._replaced: set[int] = set()
        self._paths = [self._structure.paths[i] for i in self._plain]
        self.values = [as_tensor(self._leaves[i]) for i in self._plain]

    def argument(self, values: Sequence[Tensor]) -> Any:
        """The carry as a tree that the user's function may write to."""
        return self._build([copy_of(x) for x in values])

    def next(self, tree: Any, old: Sequence[Tensor]) -> list[Tensor]:
        """The values of the carry that the body returned."""
        leaves = self._structure.leaves_of(tree)
        if not all(isinstance(leaves[i], State) for i in self._before):
            raise TypeError("where the carry holds a State, the loop's body must return a State")
        replacements = {i: leaves[i].value for i in self._before if leaves[i] is not self._leaves[i]}
        for i, value in replacements.items():
            self._leaves[i].value = value
        self._replaced.update(replacements)
        return same_kind([leaves[i] for i in self._plain], old, self._paths)

    def result(self, values: Sequence[Tensor]) -> Any:
        for i in self._replaced:
            cell = self._leaves[i]
            self._leaves[i] = copy.copy(cell)
            cell.value = self._before[i]
        return self._build([release(copy_of(x)) for x in values])

    def _build(self, values: Sequence[Array]) -> Any:
        return self._structure.build(substituted(self._leaves, self._plain, values))


def as_truth(x: TensorLike | None, what: str) -> Tensor:
    """A scalar as a boolean: whether it is not zero."""
    if x is None:
        raise TypeError(f"{what} must be a scalar, but is None")
    if shape := as_tensor(x).shape:
        raise TypeError(f"{what} must be a scalar, but has shape {shape}; use .any() or .all(), or mg.where")
    return astype(x, bool)


def same_kind(new: Sequence[TensorLike], old: Sequence[Tensor], paths: Sequence[str]) -> list[Tensor]:
    """The next carry, checked against the last. Only a Python number may yet settle on a dtype."""
    checked = []
    for y, x, path in zip(map(as_tensor, new), old, paths):
        if y.node.weak and not x.node.weak and np.result_type(x.dtype, y.dtype.type(0).item()) == x.dtype:
            y = stored_as(y, x.dtype)
        if y.shape != x.shape or (y.dtype != x.dtype and not x.node.weak):
            raise TypeError(
                f"the carry {path}".rstrip()
                + f" must keep its shape and dtype, but went from {x.dtype}{list(x.shape)} "
                f"to {y.dtype}{list(y.shape)}"
            )
        checked.append(y)
    return checked


def keeping_kinds(step: Step, count: int) -> Callable[..., list[Tensor]]:
    """A step as a loop's body, whose first `count` results are the next carry."""

    def body(*flat: Tensor) -> list[Tensor]:
        results = step(list(flat))
        return same_kind(results[:count], flat, [""] * count) + [as_tensor(y) for y in results[count:]]

    return body


def trace_body(
    body: Callable[..., Any], carried: list[Tensor], scanned: Sequence[Tensor] = (), effects: bool = False
) -> tuple[list[Tensor], Trace]:
    """Trace `body(*carry, *row)`, again and again while a Python number in the carry takes its successor's dtype."""
    rows = [Spec(x.shape[1:], x.dtype) for x in scanned]
    while True:
        traced = trace(body, [*(Spec(x.shape, x.dtype, x.node.weak) for x in carried), *rows], effects=effects)
        changes = [(x.dtype, x.node.weak) != (y.dtype, y.weak) for x, y in zip(carried, traced.results)]
        if not any(changes):
            return carried, traced
        carried = [astype(x, y.dtype) if changed else x for x, y, changed in zip(carried, traced.results, changes)]


def chosen(takes: Tensor, if_true: Sequence[Tensor], if_false: Sequence[Tensor]) -> list[Tensor]:
    """`where` between two lists of batched values, example by example."""
    return [where(with_rank(takes, a.ndim - 1), a, b) for a, b in zip(if_true, if_false)]


def borrowed(args: Sequence[Tensor], batched: Sequence[bool], takes: Tensor) -> list[Tensor]:
    """Batched arguments for a branch or an iteration that only some examples take, and at least one.

    The others get the arguments of the first that does. On their own they might raise, never end, or make a NaN.
    """
    first = takes.argmax()
    lent = lambda x: where(with_rank(takes, x.ndim - 1), x, stop_gradient(x[first]))
    return [lent(x) if has_axis else x for x, has_axis in zip(args, batched)]
