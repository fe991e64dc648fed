"""Views: Tensors that show the elements of another, as `x[1:]` and `x.T` do, and see what is written to it.

No memory is shared, since nodes never change. A view remembers its parent and how it was made from that, and the
first of these ancestors is the *base*. A write to any of them gives the base a new node, and takes the nodes of the
views away. A view gets one again, made from the base's, when it is next used.
"""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from minigrad.core.context import current, using
from minigrad.core.graph import IDENTITY, NO_BACKWARD, STOP_GRADIENT, Node, Op, Shape, ancestors, apply
from minigrad.core.tensor import FUNCTIONS, Array, Tensor, handle_of, unchanged, wrap
from minigrad.ops.drafts import is_small_part
from minigrad.ops.pointwise import Elementwise


class Views(list["weakref.ref[Array]"]):
    """Those views of one base that have a node, and what `np.asarray` made of any. A write passes over no others."""

    is_lazy = False  # after a small write, a new view gets no node until it is used: that could cost a whole copy
    limit = 32  # at this length the views that are gone are dropped

    def add(self, view: Array) -> None:
        self.append(weakref.ref(view))
        if len(self) > self.limit:
            self[:] = [ref for ref in self if ref() is not None]
            self.limit = 2 * len(self) + Views.limit


class View:
    """How a Tensor is made from its parent. There is a subclass for each kind of view."""

    __slots__ = ("_layout", "has_node", "parent", "recording", "shape")
    parent: Tensor
    shape: Shape
    recording: bool  # false if it was made under `no_grad`
    has_node: bool
    _layout: np.ndarray | None  # see `layout_of`
    is_writable = True
    has_sparse_cotangent = False  # whether reverse mode pays only for the elements that `read` selects

    def read(self, parent: Node) -> Node:
        """The view's node."""
        raise NotImplementedError

    def of_array(self, parent: np.ndarray) -> np.ndarray:
        """The same view of an array."""
        raise NotImplementedError

    def locate(self, positions: Array) -> Array:
        """Where the elements at these positions of the flattened view lie in the flattened parent."""
        raise NotImplementedError

    def put(self, values: Tensor) -> Tensor:
        """A copy of the parent in which the whole view has these values."""
        positions = self.locate(np.arange(values.size).reshape(self.shape))
        return self.parent.reshape(-1).at[positions].set(values).reshape(self.parent.shape)

    def refreshed(self, view: Tensor) -> Node:
        """A node for a view that has none."""
        chain = [self]
        while is_stale(chain[-1].parent):
            chain.append(chain[-1].parent._source)
        ancestor = chain[-1].parent
        with using(recording=all(step.recording for step in chain)):
            if (len(chain) > 1 or not self.has_sparse_cotangent) and is_small_part(view.size, self.parent.size):
                node = read_from_base(view, np.arange(view.size).reshape(self.shape)).node
            else:
                node = ancestor.node
                for step in reversed(chain):
                    node = step.read(node)
        if node.value is not None or view._born > current().boundary:  # a traced node must not outlive its trace
            view.node = node
            self.has_node = True
            view._views.add(view)
        return node


def view_of(parent: Tensor, how: View, shape: Shape) -> Tensor:
    """A view of a Tensor. That of a scalar is a copy, as in NumPy."""
    how.shape = shape
    if not parent._shape and parent._source is None:
        return wrap(how.read(parent.node))
    views = parent._views
    if views is None:  # `views_of`, without the call
        views = parent._views = Views()
    how.parent = parent
    how._layout = None
    how.recording = current().recording
    if views.is_lazy:
        view = wrap(Node(None, shape, _NO_DTYPE))
        del view.node
        how.has_node = False
    else:
        view = wrap(how.read(parent.node))
        how.has_node = True
        views.add(view)
    view._source = how
    view._views = views
    return view


_NO_DTYPE = np.dtype([])


def rebase(base: Tensor, how: View, parent: Tensor) -> None:
    """Make a base a view of a new one."""
    parent._born = base._born
    parent._views = views_of(base)
    how.parent = parent
    how.shape = base.shape
    how.recording = True
    how.has_node = False
    how._layout = None
    base._source = how
    del base.node


def is_view(x: Tensor) -> bool:
    return isinstance(x._source, View)


def is_stale(x: Tensor) -> bool:
    """Whether x is a view without a node."""
    return isinstance(x._source, View) and not x._source.has_node


def is_written_in_parts(x: Tensor) -> bool:
    """Whether the last write to x's base was a small one. A loop of them must not pass over the whole array."""
    return x._views is not None and x._views.is_lazy


def lineage(x: Tensor) -> tuple[list[View], Tensor]:
    """The steps from x up to its base, and that base."""
    steps = []
    while isinstance(x._source, View):
        steps.append(x._source)
        x = x._source.parent
    return steps, x


def views_of(x: Tensor) -> Views:
    if x._views is None:
        x._views = Views()
    return x._views


class Unusable(Tensor):
    """An element of an array of objects that has no value. Sums pass it on, and any other use raises."""

    __slots__ = ("reason",)

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __getattr__(self, name: str) -> NoReturn:
        raise TypeError(self.reason) if name in Tensor.__slots__ else AttributeError(name)

    def __add__(self, other: object) -> Tensor:
        return self

    __radd__ = __add__


_OUTDATED = Unusable("np.asarray(t) of a tracked Tensor is used after a write to t; use t itself, or np.array(t)")


def expire_views(base: Tensor) -> None:
    """Take the nodes of all views of a base away."""
    while base._views:
        view = base._views.pop()()
        if isinstance(view, np.ndarray):
            view.fill(_OUTDATED)
        elif view is not None and is_view(view):  # unless it has become a parameter
            view._source.has_node = False
            del view.node


def read_from_base(x: Tensor, positions: Array) -> Tensor:
    """A few elements of a flattened view, at their own cost: neither x nor its derivative is spelled out."""
    steps, base = lineage(x)
    for step in steps:
        positions = step.locate(positions)
    with using(recording=current().recording and all(step.recording for step in steps)):
        return FUNCTIONS["gather"](base, positions)


def strides_of(shape: Shape) -> list[int]:
    """How many elements lie between neighbours along each axis, in C order."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def strided(positions: Array, shape: Shape, strides: Sequence[int], offset: Array | int = 0) -> Array:
    """Where these positions of a flattened view lie, if its axes have the given strides."""
    total = positions * 0 + offset
    for length, stride in zip(shape[::-1], strides[::-1]):
        total = total + positions % max(length, 1) * stride
        positions = positions // max(length, 1)
    return total


class Computed(View):
    """A view that some function of NumPy's gives, such as a diagonal. The function takes arrays and Tensors."""

    __slots__ = ("_positions", "function", "is_writable")

    def __init__(self, function: Callable[..., Array], is_writable: bool) -> None:
        self.function = function
        self.is_writable = is_writable
        self._positions: np.ndarray | None = None

    def read(self, parent: Node) -> Node:
        return unchanged(self.function(wrap(parent))).node

    def of_array(self, parent: np.ndarray) -> np.ndarray:
        return np.asarray(self.function(parent))

    def locate(self, positions: Array) -> Array:
        if self._positions is None:
            self._positions = self.of_array(np.arange(self.parent.size).reshape(self.parent.shape))
        if isinstance(positions, Tensor):
            return Tensor(self._positions).reshape(-1)[positions]
        return self._positions[np.unravel_index(positions, self.shape)]


# Memory layout. A Tensor has none of its own, but whether NumPy's `reshape` gives a view or a copy depends on it.


def layout_of(x: Tensor) -> np.ndarray:
    """An array that is laid out as NumPy would have laid x out. Its memory is never touched."""
    chain = []
    while isinstance(how := x._source, View) and how._layout is None:
        chain.append(how)
        x = how.parent
    layout: Any = how._layout if isinstance(how, View) else _laid_out(x._shape, order_of(x))
    for step in reversed(chain):
        layout = step._layout = step.of_array(layout)
    return layout


def order_of(x: Tensor) -> tuple[int, ...]:
    """The `memory_order` of a Tensor. Parameters and the values of cells count as in C order."""
    if x._source is not None:
        return _order_in(layout_of(x)) if is_view(x) else ()
    order = memory_order(x.node)
    return order if order and handle_of(x.node) is not x else ()


def memory_order(node: Node) -> tuple[int, ...]:
    """The axes from the slowest in memory to the fastest, or () for C order.

    An elementwise op keeps the order of its inputs, so `2 * x.T` is in Fortran's. Under a trace that is inferred.
    """
    if len(node.shape) < 2:
        return ()
    if (value := node.value) is not None:
        return _order_in(value) if type(value) is np.ndarray and not value.flags.c_contiguous else ()
    for x in filter(_needs_order, ancestors([node], _needs_order)):
        x.memory_order = _inferred_order(x)
    return getattr(node, "memory_order", ())


_MOVES = ("transpose", "slice", "reshape")


def _needs_order(node: Node) -> bool:
    if node.value is not None or len(node.shape) < 2 or node.op is None or hasattr(node, "memory_order"):
        return False
    return (
        isinstance(node.op, Elementwise) or node.op in (IDENTITY, NO_BACKWARD, STOP_GRADIENT) or node.op.name in _MOVES
    )


def _inferred_order(node: Node) -> tuple[int, ...]:
    orders = [memory_order(x) for x in node.inputs]
    if not any(orders) and node.op.name != "transpose":
        return ()
    layouts = [_laid_out(x.shape, order) for x, order in zip(node.inputs, orders)]
    if node.op.name in _MOVES:
        return _order_in(node.op.value(*layouts, **node.params))
    return _order_in(np.nditer([*layouts, None], ["zerosize_ok"]).operands[-1])


def _order_in(array: np.ndarray) -> tuple[int, ...]:
    if array.flags.c_contiguous:
        return ()
    steps = [abs(stride) for stride, length in zip(array.strides, array.shape) if length > 1]
    if not all(steps) or steps == sorted(steps, reverse=True):
        return ()
    return tuple(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))


def _laid_out(shape: Shape, order: tuple[int, ...]) -> np.ndarray:
    if not order:
        return np.empty(shape, bool)
    return np.empty([shape[axis] for axis in order], bool).transpose(inverse(order))


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(permutation.index, range(len(permutation))))


# To every sweep and to the compiler this is the identity. Only NumPy's layout of the value differs.
_IN_C_ORDER: Op = dataclasses.replace(IDENTITY, value=np.ascontiguousarray)


def in_c_order(x: Tensor) -> Tensor:
    """A copy that counts as laid out in C order."""
    return wrap(apply(_IN_C_ORDER, (x.node,))) if memory_order(x.node) else unchanged(x)
