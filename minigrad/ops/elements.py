"""`np.array([t, u])` and `np.asarray(t)`, which NumPy never hands over.

It insists on an array of its own, so a tracked Tensor gives it one of objects: its elements, as 0-d Tensors. NumPy
computes with those by Python's operators, and any op stacks them again.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from minigrad.core.context import is_tracing
from minigrad.core.errors import note_unpacking
from minigrad.core.tensor import Tensor, TensorLike, as_tensor, copy_of, holds_tensors, unchanged
from minigrad.ops.base import register
from minigrad.ops.shapes import stack
from minigrad.ops.views import Unusable

MAX_ELEMENTS = 10_000  # of a Tensor that becomes an array of objects: each is an op, and so is each use of one
MAX_PRODUCTS = 100_000  # that one call of NumPy's may take of them
MAX_TRACED_PRODUCTS = 10_000  # with their sums, fewer than the compiler takes


@dataclass(eq=False)
class _Origin:
    """The Tensor that some elements came from, and the call that is multiplying them."""

    whole: Tensor
    caller: tuple[int, int] = (0, 0)
    products: int = 0

    def allows_product(self) -> bool:
        """`A.dot(t)` is one op for each entry of A, which would take minutes for a large one."""
        frame = sys._getframe(2)
        caller = id(frame), frame.f_lasti
        self.products = self.products + 1 if caller == self.caller else 1
        self.caller = caller
        return self.products <= (MAX_TRACED_PRODUCTS if is_tracing() else MAX_PRODUCTS)


# Not an exception at once, since NumPy's `dot` would go on to its last row with that pending.
_TOO_MANY = Unusable(
    "NumPy multiplies a tracked Tensor element by element here, which takes too many ops. "
    "Write A @ t for A.dot(t), frame.to_numpy() @ t for a data frame, and t itself for np.asarray(t)."
)


class _Element(Tensor):
    """A 0-d Tensor that knows its place in the flattened Tensor that it came from."""

    __slots__ = ("origin", "position")
    origin: _Origin
    position: int

    def __mul__(self, other: TensorLike) -> Tensor:
        return super().__mul__(other) if self.origin.allows_product() else _TOO_MANY

    def __rmul__(self, other: TensorLike) -> Tensor:
        return super().__rmul__(other) if self.origin.allows_product() else _TOO_MANY


def to_elements(x: Tensor) -> np.ndarray:
    """A vector of objects that holds the elements of x."""
    note_unpacking()
    origin = _Origin(copy_of(x))
    flat = origin.whole.reshape(-1)
    elements = np.empty(x.size, object)
    for position in range(x.size):
        scalar = flat[position] if x.shape else unchanged(x)
        element = elements[position] = object.__new__(_Element)
        for slot in ("node", "_shape", "_born", "_grad", "_source", "_views"):
            setattr(element, slot, getattr(scalar, slot))
        element.origin = origin
        element.position = position
    return elements


@register()
def from_elements(data: Iterable[object]) -> Tensor:
    """The Tensor that `np.array` would make of nested lists or an array of objects, were the Tensors in it arrays."""
    if isinstance(data, (list, tuple)):
        return stack([unchanged(item) for item in data])
    objects = np.asarray(data)
    items = objects.ravel().tolist()
    origins = {item.origin if type(item) is _Element else None for item in items}
    if len(origins) > 1 or (origin := origins.pop()) is None:
        stacked = from_elements(items)
        return stacked.reshape(objects.shape + stacked.shape[1:])
    # All come from one Tensor, so one op gathers them, or none.
    positions = [item.position for item in items]
    if positions == list(range(origin.whole.size)):
        return unchanged(origin.whole.reshape(objects.shape))
    return origin.whole.reshape(-1)[np.reshape(positions, objects.shape)]


def stacked(x: object) -> object:
    """x as a Tensor if it is an array of objects that holds any, and else x itself."""
    return as_tensor(x) if type(x) is np.ndarray and holds_tensors(x) else x
