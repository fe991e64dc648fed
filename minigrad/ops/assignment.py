"""Writes, with NumPy's meaning: `x[i] = v`, `x += v`, `out=` and NumPy's functions that change an argument.

Each computes a changed copy of the base of x, as `x.at[i].set(v)` does, and moves the base's handle to that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import numpy as np

from minigrad.core.context import current, using
from minigrad.core.graph import Frozen, TraceError
from minigrad.core.tensor import (
    Array,
    Held,
    Tensor,
    TensorLike,
    as_tensor,
    assign,
    handle_of,
    is_differentiated,
    known_value,
    wrap,
)
from minigrad.ops.base import register
from minigrad.ops.drafts import is_small_part
from minigrad.ops.pointwise import astype, stored_as, where
from minigrad.ops.shapes import Transposed, broadcast_to, transpose, zeros_like
from minigrad.ops.subscripts import Index, as_items, scattered, shows
from minigrad.ops.views import expire_views, in_c_order, inverse, lineage, order_of, rebase, views_of

Casting = Literal["no", "equiv", "safe", "same_kind", "unsafe"]


@register()
def setitem(x: Tensor, index: object, values: TensorLike) -> None:
    """`x[index] = values`."""
    index, values = _without_traced_mask(x, index, values)
    selection = Index(index, x.shape)
    if not (isinstance(values, Tensor) and shows(values, x, selection)):
        _write(x, selection, values)


@register()
def in_place(x: Tensor, operate: Callable[[Tensor, TensorLike], Tensor], y: TensorLike) -> Tensor:
    """`x += y` and its kin. Where NumPy could not write the result into x, only the name is bound to it."""
    steps, base = lineage(x)
    is_parameter = handle_of(base.node) is base
    if steps and is_parameter:
        expire_views(base)  # an optimizer may have moved it
    result = operate(x, y)
    if not isinstance(result, Tensor):
        return result
    if steps or not is_parameter:
        is_scalar = not x.shape and not steps
        fits = result.shape == x.shape and np.can_cast(result.dtype, x.dtype, "same_kind")
        if is_scalar or not fits or not all(step.is_writable for step in steps):
            return result
    overwrite(x, result)
    return x


def overwrite(x: Tensor, values: TensorLike) -> None:
    """`x[...] = values`."""
    _write(x, Index((), x.shape), values)


def _write(x: Tensor, selection: Index, values: TensorLike, add: bool = False) -> None:
    steps, base = lineage(x)
    if not all(step.is_writable for step in steps):
        raise ValueError("assignment destination is read-only, as a broadcast or a diagonal is; write to a .copy()")
    values = selection.fitted(_stored(values, base.dtype, may_cut=True))
    is_parameter = handle_of(base.node) is base
    if is_parameter:
        _check_parameter(base, values)
    else:
        _check_boundary(base)
    if order := order_of(base):
        _make_transpose(base, order)
        steps, base = lineage(x)
    if steps and is_parameter:
        expire_views(base)
    is_small = is_small_part(values.size, base.size)
    # What is written under `no_grad` is constant, as `values` now are. The other elements keep their derivatives.
    with using(recording=not is_parameter):
        if steps and is_small:
            positions = selection.positions()
            for step in steps:
                positions = step.locate(positions)
            new = scattered(base, positions, values, add)
        else:
            new = selection.updated(x, values, add)
            for step in steps:
                new = step.put(new)
        new = in_c_order(new)
    if is_parameter:
        assign(base, new)
    else:
        _move(base, new, is_small)
    expire_views(base)


def _move(base: Tensor, new: Tensor, is_small: bool) -> None:
    if isinstance(base._source, Held):
        base._source.write(new.node)
    base.node = new.node
    views_of(base).is_lazy = is_small


def _stored(values: TensorLike, dtype: np.dtype, may_cut: bool = False) -> Tensor:
    """Values as an array of this dtype would hold them.

    NumPy cuts floats that are assigned to integers. That is refused for an array of them in a Tensor, which may be
    the half-done `x[i] += 0.5` that NumPy refuses too, and where it would end a derivative.
    """
    tensor = as_tensor(values)
    if tensor.dtype.kind == "f" and dtype.kind != "f":
        is_plain = not (tensor is values and tensor.shape) and not is_differentiated(tensor)
        if not (may_cut and is_plain):
            raise TypeError(f"writing floats into a Tensor of dtype {dtype} would cut them; call .astype(float) first")
    return stored_as(tensor, dtype)


def _check_parameter(parameter: Tensor, values: Tensor) -> None:
    is_frozen = type(parameter.node) is Frozen
    if (current().recording and not is_frozen) or is_differentiated(values):  # a step of training is never recorded
        raise ValueError(
            "a parameter changes in place only under mg.no_grad(), also through a view such as w[0]; "
            "otherwise write w = w + v, or write to w.copy()"
        )


def _check_boundary(base: Tensor) -> None:
    if base._born < current().boundary:
        raise TraceError(
            "cannot write to a Tensor from outside the body of scan, while_loop or cond, or from outside a function "
            "under jit or vmap. Pass it in the carry or as an argument and return it, or keep it in an mg.State."
        )


def _make_transpose(base: Tensor, order: tuple[int, ...]) -> None:
    """Make a Tensor that is not in C order the transpose of one that is, so that writes keep its layout."""
    with using(recording=True):
        hidden = wrap(transpose(wrap(base.node), order).node)
    rebase(base, Transposed(inverse(order)), hidden)


def _without_traced_mask(x: Tensor, index: object, values: TensorLike) -> tuple[object, TensorLike]:
    """A write through a mask whose values are unknown, as one of all the elements that it might select."""
    items = as_items(index)
    is_traced_mask = lambda item: isinstance(item, Tensor) and item.dtype == bool and known_value(item.node) is None
    place = next((i for i, item in enumerate(items) if is_traced_mask(item)), None)
    if place is None:
        return index, values
    before, mask, after = items[:place], items[place], items[place + 1 :]
    wide = (*before, *[slice(None)] * mask.ndim, *after)
    if not Index(wide, x.shape).is_basic:
        return index, values  # which raises
    old, values = x[wide], _stored(values, x.dtype, may_cut=True)
    axes_kept = lambda items: sum(item is None or isinstance(item, slice) for item in items)
    has_ellipsis = any(item is Ellipsis for item in before)
    trailing = axes_kept(after) if has_ellipsis else old.ndim - axes_kept(before) - mask.ndim
    covered = old.shape[old.ndim - trailing - mask.ndim : old.ndim - trailing]
    if covered != mask.shape:
        raise IndexError(f"a mask of shape {mask.shape} does not match axes of shape {covered}")
    if any(length != 1 for length in values.shape[: max(values.ndim - trailing, 0)]):
        return index, values  # one value for each selected element, whose number is unknown
    return wide, where(mask.reshape(mask.shape + (1,) * trailing), values, old)


@register("at")
class At:
    """`x.at[index]`: updates that return a changed copy."""

    def __init__(self, x: Tensor, index: object = ...) -> None:
        self.x = x
        self.index = index

    def __getitem__(self, index: object) -> At:
        return At(self.x, index)

    def set(self, values: TensorLike) -> Tensor:
        """A copy with `x[index] = values`. Of repeated indices, the last wins."""
        index, values = _without_traced_mask(self.x, self.index, _stored(values, self.x.dtype))
        selection = Index(index, self.x.shape)
        return selection.updated(self.x, selection.fitted(as_tensor(values)))

    def add(self, values: TensorLike) -> Tensor:
        """A copy with `x[index] += values`. Repeated indices add up."""
        selection = Index(self.index, self.x.shape)
        return selection.updated(self.x, selection.fitted(_stored(values, self.x.dtype)), add=True)

    def max(self, values: TensorLike) -> Tensor:
        """A copy in which each selected element is the largest of itself and of all values at its index."""
        return self._extreme(np.maximum, values)

    def min(self, values: TensorLike) -> Tensor:
        """A copy in which each selected element is the smallest of itself and of all values at its index."""
        return self._extreme(np.minimum, values)

    def _extreme(self, pick: np.ufunc, values: TensorLike) -> Tensor:
        selection = Index(self.index, self.x.shape)
        return selection.updated(self.x, _extremes(self.x, self.index, pick, values))


def _extremes(x: Tensor, index: object, pick: np.ufunc, values: TensorLike) -> Tensor:
    """What `np.maximum.at` or `np.minimum.at` leaves in `x[index]`."""
    selection = Index(index, x.shape)
    values = selection.fitted(_stored(values, x.dtype))
    if not selection.is_basic and values.size > 1:  # an index may repeat
        positions = as_tensor(selection.positions()).reshape(-1)
        groups = np.searchsorted(np.sort(positions), positions)
        values = _best_of_groups(values.reshape(-1), groups, pick).reshape(values.shape)
    return pick(x[index], values)


def _best_of_groups(values: Tensor, groups: Array, pick: np.ufunc) -> Tensor:
    """For each value, the largest or smallest in its group. Ties share the derivative equally."""
    constant, zeros = values.detach(), zeros_like(values)
    is_float = values.dtype.kind == "f"
    ranks = constant if pick is np.maximum else -constant if is_float else ~constant
    order = np.argsort(ranks)  # the last write wins, and NaN comes last
    best = zeros.at[as_tensor(groups)[order]].set(constant[order])[groups]
    if not is_float:
        return best
    wins = (constant == best) & np.isfinite(best)
    winners = where(wins, values, 0)
    counts = zeros.at[groups].add(wins)
    return best + (zeros.at[groups].add(winners - winners.detach()) / np.maximum(counts, 1))[groups]


def ufunc_at(ufunc: np.ufunc, x: Tensor, index: object, *values: TensorLike) -> None:
    """`ufunc.at(x, index, values)`: the write `x[index] = ufunc(x[index], values)`, once for each repeat."""
    selection = Index(index, x.shape)
    if ufunc is np.add:
        _write(x, selection, _stored(values[0], x.dtype), add=True)
    elif ufunc is np.subtract:
        _write(x, selection, -_stored(values[0], x.dtype), add=True)
    elif ufunc in (np.maximum, np.minimum):
        _write(x, selection, _extremes(x, index, ufunc, values[0]))
    else:
        positions = as_tensor(selection.positions())._known(f"the index of np.{ufunc.__name__}.at").ravel()
        operands = [selection.fitted(as_tensor(v)).flatten() for v in values]
        left = np.arange(positions.size)
        while left.size:  # each round takes the first of the writes that are left for each element
            now = left[np.unique(positions[left], return_index=True)[1]]
            Flat(x)[positions[now]] = ufunc(Flat(x)[positions[now]], *(v[now] for v in operands))
            left = np.setdiff1d(left, now)


def write_out(out: Tensor, result: TensorLike, mask: TensorLike = True, casting: Casting = "same_kind") -> Tensor:
    """Put the result of a function into its `out=`, where the mask holds."""
    result = as_tensor(result)
    kind = result.dtype.type(0).item() if result.node.weak else result.dtype
    if not np.can_cast(np.result_type(kind, out.dtype) if result.node.weak else kind, out.dtype, casting):
        raise TypeError(f"cannot write a result of dtype {result.dtype} into a Tensor of dtype {out.dtype}")
    result = stored_as(result, out.dtype)
    overwrite(out, result if mask is True else where(mask, result, out))
    return out


class Flat:
    """`x.flat`: the elements in C order, to read and to write."""

    def __init__(self, x: Tensor) -> None:
        self.x = x

    def _coordinates(self, index: object) -> tuple[Array, ...]:
        size = self.x.size
        if isinstance(index, slice):
            positions: Array = np.arange(*index.indices(size))
        else:
            positions = Index(index, (size,)).positions()
        coordinates = []
        for length in reversed(self.x.shape):
            coordinates.append(positions % max(length, 1))
            positions = positions // max(length, 1)
        return tuple(reversed(coordinates))

    def __len__(self) -> int:
        return self.x.size

    def __getitem__(self, index: object) -> Tensor:
        return self.x[self._coordinates(index)] if self.x.shape else self.x.reshape(1)[index]

    def __setitem__(self, index: object, values: TensorLike) -> None:
        coordinates = self._coordinates(index)
        self.x[coordinates] = _repeated(values, coordinates[0].shape if coordinates else ())


def _repeated(values: TensorLike, shape: tuple[int, ...]) -> TensorLike:
    """The flattened values, over and over, in the given shape."""
    if not np.ndim(values):
        return values
    flat = as_tensor(values).reshape(-1)
    return flat[np.arange(np.prod(shape, dtype=int)).reshape(shape) % len(flat)]


# NumPy's functions that write to their first argument.


@register()
def copyto(dst: Tensor, src: TensorLike, casting: Casting = "same_kind", where: TensorLike = True) -> None:
    write_out(dst, src, where, casting)


@register()
def fill_diagonal(a: Tensor, val: TensorLike, wrap: bool = False) -> None:
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError(f"fill_diagonal needs a matrix, or more axes of one length, but the shape is {a.shape}")
    step = 1 + sum(a.shape[-1] ** power for power in range(1, a.ndim))
    end = a.shape[1] ** 2 if a.ndim == 2 and not wrap else None
    Flat(a)[:end:step] = val


@register()
def put(a: Tensor, ind: TensorLike, v: TensorLike, mode: str = "raise") -> None:
    positions = astype(ind, np.int64)
    Flat(a)[{"raise": positions, "wrap": positions % a.size, "clip": positions.clip(0, a.size - 1)}[mode]] = v


@register()
def putmask(a: Tensor, mask: TensorLike, values: TensorLike) -> None:
    chosen = _stored(_repeated(values, a.shape), a.dtype)
    overwrite(a, where(as_tensor(mask).reshape(a.shape), chosen, a))


@register()
def place(arr: Tensor, mask: TensorLike, vals: TensorLike) -> None:
    Flat(arr)[astype(mask, bool).reshape(-1)] = vals


@register()
def put_along_axis(arr: Tensor, indices: TensorLike, values: TensorLike, axis: int | None) -> None:
    if axis is None:
        Flat(arr)[indices] = broadcast_to(values, np.shape(indices))
        return
    index: list[object] = list(np.indices(arr.shape, sparse=True))
    index[axis] = indices
    arr[tuple(index)] = values


WRITERS = {"copyto", "fill_diagonal", "put", "putmask", "place", "put_along_axis"}
