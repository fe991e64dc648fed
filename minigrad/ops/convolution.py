"""Convolutions and pools. Channels come last: an input is (batch, *space, channels), with 1 to 3 axes of space.

Four primitives carry them all. `WINDOWS` views an array as its sliding windows, `OVERLAP_ADD` is its transpose, and
`CONV` multiplies each window by a matrix. `DEPTHWISE` does so for each channel alone. These two know their padding, so
that no gradient is computed for that.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from minigrad.core.arrays import Shaped
from minigrad.core.graph import Op, Shape, Spec
from minigrad.core.tensor import Array, Tensor, TensorLike, as_tensor, bind, wrap
from minigrad.ops.base import composite, linear, primitive
from minigrad.ops.indexing import EMBED
from minigrad.ops.pointwise import promote, where
from minigrad.ops.products import einsum
from minigrad.ops.shapes import concatenate, with_rank

if TYPE_CHECKING:
    from minigrad.compiler.kernels.views import View
    from minigrad.compiler.schedule.lowering import Block

Margins = tuple[tuple[int, int], ...]  # the padding before and after, for each axis of space
Steps = int | Sequence[int]  # for all axes, or for each
Padding = str | int | Sequence[int | Sequence[int]]

MOST_TAPS = 49  # places of a depthwise window that are written out one by one
FEW_GROUPS = 32  # so many are convolutions of their own, which read their windows in place
BLOCK = 2**17  # numbers in the patches that NumPy copies at a time: few enough to stay in the processor's cache


def _reach(window: Shape, dilation: Shape) -> Shape:
    """How far a window extends along each axis, with its gaps."""
    return tuple((size - 1) * gap + 1 for size, gap in zip(window, dilation))


def _windows_shape(x: Shaped, window: Shape, stride: Shape, dilation: Shape) -> tuple[Shape, np.dtype]:
    first = -len(window) - 1
    counts = [(n - reach) // step + 1 for n, reach, step in zip(x.shape[first:], _reach(window, dilation), stride)]
    return (*x.shape[:first], *counts, *window, x.shape[-1]), x.dtype


def _windows(x: np.ndarray, window: Shape, stride: Shape, dilation: Shape, writeable: bool = False) -> np.ndarray:
    first = -len(window) - 1
    view = sliding_window_view(x, _reach(window, dilation), tuple(range(first, -1)), writeable=writeable)
    index: Any = (..., *(slice(None, None, step) for step in (*stride, *dilation, 1)))
    return np.moveaxis(view, first, -1)[index]


def _added_shape(parts: Shaped, space: Shape, stride: Shape, dilation: Shape) -> tuple[Shape, np.dtype]:
    return (*parts.shape[: -2 * len(space) - 1], *space, parts.shape[-1]), parts.dtype


def _overlap_add(parts: np.ndarray, space: Shape, stride: Shape, dilation: Shape) -> np.ndarray:
    rank = len(space)
    counts, window = parts.shape[-2 * rank - 1 : -rank - 1], parts.shape[-rank - 1 : -1]
    total = np.zeros(*_added_shape(parts, space, stride, dilation))
    targets = _windows(total, window, stride, dilation, writeable=True)
    # Nothing overlaps at one place of all windows, nor within one window. Loop over whichever are fewer.
    places, whole_axes = (window, 1) if math.prod(window) <= math.prod(counts) else (counts, rank + 1)
    for place in np.ndindex(places):
        index = (..., *place, *[slice(None)] * whole_axes)
        targets[index] += parts[index]
    return total


def _lower_windows(to: Block, x: View, window: Shape, stride: Shape, dilation: Shape) -> View:
    first, shape = -len(window) - 1, _windows_shape(x, window, stride, dilation)[0]
    moves = [step * along for steps in (stride, dilation) for step, along in zip(steps, x.strides[first:])]
    return x._replace(shape=shape, strides=(*x.strides[:first], *moves, x.strides[-1]))


def _lower_overlap_add(to: Block, parts: View, space: Shape, stride: Shape, dilation: Shape) -> View:
    rank = len(space)
    counts, window = parts.shape[-2 * rank - 1 : -rank - 1], parts.shape[-rank - 1 : -1]
    is_apart = all(far <= step for far, step in zip(_reach(window, dilation), stride))
    total = to.new() if is_apart and parts.size == math.prod(to.node.shape) else to.zeros()
    targets = _lower_windows(to, total, window, stride, dilation)
    if is_apart:
        to.copy(parts, targets)
        return total
    places, whole_axes = (window, 1) if math.prod(window) <= math.prod(counts) else (counts, rank + 1)
    for place in np.ndindex(places):
        index = [*place, *map(range, parts.shape[-whole_axes:])]
        to.add(targets.sliced(index), parts.sliced(index), targets.sliced(index))
    return total


WINDOWS: Op = linear(
    "windows",  # (..., *space, channels) -> (..., *counts, *window, channels), as a view
    value=_windows,
    infer=_windows_shape,
    transpose=lambda g, x, window, **steps: bind(OVERLAP_ADD, g, space=x.shape[-len(window) - 1 : -1], **steps),
    lower=_lower_windows,
)
OVERLAP_ADD: Op = linear(
    "overlap_add",  # adds each window into its place in an array of zeros, (..., *space, channels)
    value=_overlap_add,
    infer=_added_shape,
    transpose=lambda g, parts, space, **steps: bind(WINDOWS, g, window=parts.shape[-len(space) - 1 : -1], **steps),
    lower=_lower_overlap_add,
)


def _matrix(x: Array, column_axes: int, stack_axes: int = 0) -> Any:
    """x as a matrix, or a stack of them, whose columns are its last few axes."""
    stack, rows, columns = x.shape[:stack_axes], x.shape[stack_axes:-column_axes], x.shape[-column_axes:]
    return x.reshape((*stack, math.prod(rows), math.prod(columns)))


def _padded_space(space: Shape, margins: Margins) -> Shape:
    return tuple(before + n + after for n, (before, after) in zip(space, margins))


def _conv_shape(x: Shaped, w: Shaped, margins: Margins, **steps: Shape) -> tuple[Shape, np.dtype]:
    padded = Spec((x.shape[0], *_padded_space(x.shape[1:-1], margins), x.shape[-1]), x.dtype)
    shape, dtype = _windows_shape(padded, w.shape[:-2], **steps)
    return (*shape[: len(margins) + 1], w.shape[-1]), dtype


def _conv(x: np.ndarray, w: np.ndarray, margins: Margins, stride: Shape, dilation: Shape) -> np.ndarray:
    result, weights = np.empty(*_conv_shape(x, w, margins, stride=stride, dilation=dilation)), _matrix(w, 1)
    blocks = [(_windows(_padded(x, margins), w.shape[:-2], stride, dilation), result)]
    while blocks:  # all the patches at once would be many times the size of x, so halve them until they are small
        windows, out = blocks.pop()
        if windows.size <= BLOCK or out.ndim == 1:
            np.matmul(_matrix(np.ascontiguousarray(windows), w.ndim - 1), weights, out=_matrix(out, 1))
        elif len(out) == 1:
            blocks.append((windows[0], out[0]))
        else:
            blocks += zip(np.array_split(windows, 2), np.array_split(out, 2))
    return result


def _turned_margins(reach: Shape, margins: Margins) -> tuple[Margins, Margins]:
    """What the transposed convolution pads, and what it crops: where padding is wider than a window, g saw no x."""
    rest = [[far - 1 - side for side in sides] for far, sides in zip(reach, margins)]
    more, less = (tuple((max(sign * a, 0), max(sign * b, 0)) for a, b in rest) for sign in (1, -1))
    return more, less


def _spread(g: Array, w: Array, space: Shape, margins: Margins, **steps: Shape) -> Any:
    """The transpose of x -> CONV(x, w), for an x that has these axes of space with its padding."""
    window = w.shape[:-2]
    if max(steps["stride"]) == 1:  # then it is a convolution too, with the window turned round
        more, less = _turned_margins(_reach(window, steps["dilation"]), margins)
        return bind(CONV, _cropped(g, less), w[(slice(None, None, -1),) * len(window)].mT, margins=more, **steps)
    parts = (_matrix(g, 1) @ _matrix(w, 1).T).reshape((*g.shape[:-1], *w.shape[:-1]))
    return _cropped(bind(OVERLAP_ADD, parts, space=space, **steps), margins)


def _patches(x: Array, window: Shape, margins: Margins, **steps: Shape) -> Any:
    """A matrix with a row for each window."""
    return _matrix(bind(WINDOWS, _padded(x, margins), window=window, **steps), len(window) + 1)


def _pull(g: Array, out: Array, inputs: Sequence[Array], wanted: Sequence[bool], **steps: Any) -> list[Any]:
    x, w = inputs
    dx = _spread(g, w, _padded_space(x.shape[1:-1], steps["margins"]), **steps) if wanted[0] else None
    return [dx, (_patches(x, w.shape[:-2], **steps).T @ _matrix(g, 1)).reshape(w.shape) if wanted[1] else None]


def _push_bilinear(op: Op, tangents: Sequence[Array | None], inputs: Sequence[Array], params: dict[str, Any]) -> Array:
    (x, w), (dx, dw) = inputs, tangents
    terms = [bind(op, a, b, **params) for a, b in [(dx, w), (x, dw)] if a is not None and b is not None]
    return sum(terms[1:], terms[0])


def _batch(inputs: Sequence[Tensor], batched: Sequence[bool], size: int, margins: Margins, **steps: Shape) -> Tensor:
    x, w = inputs
    if not batched[1]:
        out = bind(CONV, x.reshape((size * x.shape[1], *x.shape[2:])), w, margins=margins, **steps)
        return out.reshape((*x.shape[:2], *out.shape[1:]))
    windows, stacked = bind(WINDOWS, _padded(x, margins), window=w.shape[1:-2], **steps), int(batched[0])
    out = _matrix(windows, w.ndim - 2, stacked) @ _matrix(w, 1, 1)
    return out.reshape((size, *windows.shape[stacked : x.ndim - 1], w.shape[-1]))


def _as_product(x: Tensor, w: Tensor, **steps: Any) -> Any:
    """The compiler's product reads the patches where they lie in the padded x."""
    return (_patches(x, w.shape[:-2], **steps) @ _matrix(w, 1)).reshape(_conv_shape(x, w, **steps)[0])


# (batch, *space, in) and (*window, in, out) -> (batch, *counts, out)
CONV: Op = primitive(
    "conv",
    value=_conv,
    infer=_conv_shape,
    pull=_pull,
    push=lambda tangents, out, inputs, **params: _push_bilinear(CONV, tangents, inputs, params),
    batch=_batch,
    code=_as_product,
)


def _taps(x: Array, window: Shape, margins: Margins, **steps: Shape) -> Iterator[tuple[Shape, Tensor]]:
    """Each place in a window, and what lies at that place in all windows."""
    windows = bind(WINDOWS, _padded(x, margins), window=window, **steps)
    return ((place, windows[..., *place, :]) for place in np.ndindex(window))


def _depthwise(x: Tensor, w: Tensor, margins: Margins, **steps: Shape) -> Tensor:
    """A sum of shifted arrays, which the compiler makes one loop. Any leading axes of w broadcast against x's."""
    taps = _taps(x, w.shape[-len(margins) - 1 : -1], margins, **steps)
    return reduce(operator.add, (shifted * w[..., *place, :] for place, shifted in taps))


def _depthwise_value(x: np.ndarray, w: np.ndarray, margins: Margins, stride: Shape, dilation: Shape) -> np.ndarray:
    windows, places = _windows(_padded(x, margins), w.shape[:-1], stride, dilation), "ijk"[: len(margins)]
    return np.einsum(f"...{places}c,{places}c->...c", windows, w)


def _pull_depthwise(
    g: Array, out: Array, inputs: Sequence[Array], wanted: Sequence[bool], margins: Margins, **steps: Shape
) -> list[Array | None]:
    (x, w), rank = inputs, len(margins)
    to_x = to_w = None
    if wanted[0]:  # g goes to the first places of its windows, and the window is turned round
        reach = _reach(w.shape[:-1], steps["dilation"])
        space = tuple(n - far + 1 for n, far in zip(_padded_space(x.shape[1:-1], margins), reach))
        starts = (*(range(0, n, step) for n, step in zip(space, steps["stride"])), range(g.shape[-1]))
        spread = g if space == g.shape[1:-1] else bind(EMBED, g, window=starts, shape=(*space, g.shape[-1]))
        more, less = _turned_margins(reach, margins)
        turned, unit = w[(slice(None, None, -1),) * rank], (1,) * rank
        to_x = bind(DEPTHWISE, _cropped(spread, less), turned, margins=more, stride=unit, dilation=steps["dilation"])
    if wanted[1]:  # the sums along a row are short, so they stay in the dtype and in registers
        rows = [(shifted * g).sum(-2) for _, shifted in _taps(x, w.shape[:-1], margins, **steps)]
        to_w = np.stack([part.sum(tuple(range(rank))) for part in rows]).reshape(w.shape)
    return [to_x, to_w]


def _batch_depthwise(inputs: Sequence[Tensor], batched: Sequence[bool], size: int, **params: Any) -> Tensor:
    x, w = inputs
    if batched[1]:
        return _depthwise(x, with_rank(w, w.ndim - 1 + len(params["margins"]) + 1), **params)
    out = bind(DEPTHWISE, x.reshape((size * x.shape[1], *x.shape[2:])), w, **params)
    return out.reshape((*x.shape[:2], *out.shape[1:]))


# (batch, *space, channels) and (*window, channels) -> (batch, *counts, channels)
DEPTHWISE: Op = primitive(
    "depthwise_conv",
    value=_depthwise_value,
    infer=lambda x, w, **params: _conv_shape(x, Spec((*w.shape[:-1], 1, w.shape[-1]), w.dtype), **params),
    pull=_pull_depthwise,
    push=lambda tangents, out, inputs, **params: _push_bilinear(DEPTHWISE, tangents, inputs, params),
    batch=_batch_depthwise,
    code=_depthwise,
)


def _grouped_conv(x: Tensor, w: Tensor, groups: int, margins: Margins, **steps: Shape) -> Tensor:
    """Each group of channels meets its own columns of w."""
    *window, n_in, n_out = w.shape
    if n_in == 1 and math.prod(window) <= MOST_TAPS:
        repeated = x if n_out == groups else np.repeat(x, n_out // groups, -1)
        return bind(DEPTHWISE, repeated, w[..., 0, :], margins=margins, **steps)
    if groups <= FEW_GROUPS:
        pairs = zip(np.split(x, groups, -1), np.split(w, groups, -1))
        return concatenate([bind(CONV, *pair, margins=margins, **steps) for pair in pairs], -1)
    windows = bind(WINDOWS, _padded(x, margins), window=tuple(window), **steps)
    shape = (*windows.shape[: x.ndim - 1], n_out)
    if n_in == 1:  # depthwise: the products would be too thin to pay
        terms = windows[..., None] * w.reshape((*window, groups, n_out // groups))
        return terms.sum(tuple(range(-len(window) - 2, -2)), x.dtype).reshape(shape)
    patches = windows.reshape((math.prod(shape[:-1]), math.prod(window), groups, n_in)).transpose(2, 0, 1, 3)
    weights = w.reshape((math.prod(window) * n_in, groups, n_out // groups)).transpose(1, 0, 2)
    return (_matrix(patches, 2, 1) @ weights).transpose(1, 0, 2).reshape(shape)


def _grouped_spread(x: Tensor, w: Tensor, groups: int, space: Shape, **steps: Shape) -> Tensor:
    """The transpose of that, where each group of channels meets its own rows of w."""
    *window, n_in, n_out = w.shape
    rows = x.reshape((math.prod(x.shape[:-1]), groups, n_in // groups))
    parts = einsum("rgi,kgio->rkgo", rows, w.reshape((math.prod(window), groups, n_in // groups, n_out)))
    return bind(OVERLAP_ADD, parts.reshape((*x.shape[:-1], *window, groups * n_out)), space=space, **steps)


def _padded(x: Array, margins: Margins) -> Any:
    """x with zeros around its axes of space."""
    if not any(map(any, margins)):
        return x
    axes = list(zip(x.shape[-len(margins) - 1 :], (*margins, (0, 0))))
    inside = tuple(range(before, before + n) for n, (before, _) in axes)
    return bind(EMBED, x, window=inside, shape=tuple(before + n + after for n, (before, after) in axes))


def _cropped(x: Array, margins: Margins) -> Any:
    if not any(map(any, margins)):
        return x
    return x[:, *(slice(before, n - after) for n, (before, after) in zip(x.shape[1:], margins))]


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _is_list(value: Any) -> bool:
    return isinstance(value, (tuple, list)) or np.ndim(value) > 0


def as_window(window: Any) -> Shape:
    """A window's lengths, checked. A single number is refused, as it would not say how many axes there are."""
    if not (_is_list(window) and 1 <= len(window) <= 3 and all(_is_count(n, 1) for n in window)):
        raise ValueError(
            f"the window must be a tuple of 1 to 3 positive integers, such as (3, 3) for images, not {window!r}"
        )
    return tuple(map(int, window))


def as_steps(name: str, value: Any, rank: int) -> Shape:
    """A stride or a dilation for each of `rank` axes, checked."""
    steps = value if _is_list(value) else [value] * rank
    if len(steps) != rank or not all(_is_count(step, 1) for step in steps):
        raise ValueError(f"{name} must be a positive integer, or one for each of the {rank} axes, not {value!r}")
    return tuple(map(int, steps))


def as_margins(padding: Any, space: Shape, reach: Shape, stride: Shape) -> Margins:
    """The padding, checked. "same" leaves room for ⌈length / stride⌉ windows, with an odd place going to the end."""
    if isinstance(padding, str) and padding == "same":
        totals = [max(far - 1 - (n - 1) % step, 0) for n, far, step in zip(space, reach, stride)]
        return tuple((total // 2, total - total // 2) for total in totals)
    each_axis = padding if _is_list(padding) else [padding] * len(space)
    pairs = [pair if _is_list(pair) else (pair, pair) for pair in each_axis]
    if len(pairs) != len(space) or not all(len(pair) == 2 and all(_is_count(n, 0) for n in pair) for pair in pairs):
        raise ValueError(
            f'padding must be "same", a non-negative integer, or for each of the {len(space)} axes such an integer or '
            f"a pair (before, after), not {padding!r}"
        )
    return tuple((int(before), int(after)) for before, after in pairs)


def _check_input(name: str, x: Tensor, rank: int, channels: int | None = None) -> None:
    """Refuse an x that is not (batch, *space, channels), and name the likely slip."""
    if x.ndim == rank + 2 and channels in (None, x.shape[-1]):
        return
    space = ["length", "height, width", "depth, height, width"][rank - 1]
    message = f"{name} needs an input of shape (batch, {space}, {channels or 'channels'}), not {x.shape}"
    if x.ndim == rank + 2 and x.shape[1] == channels:
        message += "; its channels seem to come first, but must come last: np.moveaxis(x, 1, -1)"
    elif x.ndim == rank + 1:
        message += "; x[..., None] adds an axis for a single channel, and x[None] one for a single example"
    raise ValueError(message)


def _fitting_margins(name: str, x: Tensor, padding: Padding, reach: Shape, stride: Shape) -> Margins:
    margins = as_margins(padding, x.shape[1:-1], reach, stride)
    padded = _padded_space(x.shape[1:-1], margins)
    if any(far > n for far, n in zip(reach, padded)):
        raise ValueError(
            f"{name}: the window, which spans {reach}, is larger than the input: x of shape {x.shape}, "
            f"read as (batch, *space, channels), spans {padded} with its padding"
        )
    return margins


def _operands(name: str, x: TensorLike, w: TensorLike, groups: int, split_axis: int) -> tuple[Tensor, Tensor]:
    """x and w in one dtype. `split_axis` is the axis of w that holds the channels of all groups."""
    x, w = map(wrap, promote([x, w])[0])
    if not 3 <= w.ndim <= 5 or 0 in w.shape[:-2]:
        raise ValueError(f"{name}: w must have shape (*window, in, out), with a window of 1 to 3 axes, not {w.shape}")
    if not _is_count(groups, 1) or w.shape[split_axis] % groups:
        raise ValueError(f"{name}: groups must divide the {w.shape[split_axis]} channels, but it is {groups!r}")
    return x, w


@composite
def conv(
    x: TensorLike, w: TensorLike, stride: Steps = 1, padding: Padding = 0, dilation: Steps = 1, groups: int = 1
) -> Tensor:
    """Cross-correlation over 1 to 3 axes: out[n, i] = Σₖ x[n, i·stride + k·dilation − padding] @ w[k].

    x is (batch, *space, in), and w is (*window, in / groups, out). `stride`, `padding` and `dilation` are a number, or
    one for each axis. An axis's padding may also be a pair (before, after), and "same" gives ⌈length / stride⌉ outputs.
    With `groups`, the channels are split into so many runs, and each run of outputs sees only its own run of inputs.

    >>> x, w = np.array([1.0, 2.0, 4.0, 8.0]), np.array([-1.0, 1.0])
    >>> conv(x.reshape(1, 4, 1), w.reshape(2, 1, 1))[0, :, 0]
    Tensor([1., 2., 4.])
    """
    x, w = _operands("conv", x, w, groups, split_axis=-1)
    window = w.shape[:-2]
    _check_input("conv", x, len(window), w.shape[-2] * groups)
    stride, dilation = as_steps("stride", stride, len(window)), as_steps("dilation", dilation, len(window))
    margins = _fitting_margins("conv", x, padding, _reach(window, dilation), stride)
    if groups > 1:
        return _grouped_conv(x, w, int(groups), margins, stride=stride, dilation=dilation)
    return bind(CONV, x, w, margins=margins, stride=stride, dilation=dilation)


@composite
def conv_transpose(
    x: TensorLike, w: TensorLike, stride: Steps = 1, padding: Padding = 0, dilation: Steps = 1, groups: int = 1
) -> Tensor:
    """The transpose of `conv`, which enlarges: x[n, i] @ w[k] is added to out[n, i·stride + k·dilation − padding].

    w is (*window, in, out / groups). Without dilation an axis grows to (length − 1)·stride + window − 2·padding,
    and with "same" to length·stride.

    >>> x, w = np.array([1.0, 10.0]), np.array([1.0, 2.0, 3.0])
    >>> conv_transpose(x.reshape(1, 2, 1), w.reshape(3, 1, 1), stride=2)[0, :, 0]
    Tensor([ 1.,  2., 13., 20., 30.])
    """
    x, w = _operands("conv_transpose", x, w, groups, split_axis=-2)
    window, counts = w.shape[:-2], x.shape[1:-1]
    _check_input("conv_transpose", x, len(window), w.shape[-2])
    stride, dilation = as_steps("stride", stride, len(window)), as_steps("dilation", dilation, len(window))
    reach, enlarged = _reach(window, dilation), tuple(n * step for n, step in zip(counts, stride))
    margins = as_margins(padding, enlarged, reach, stride)
    space = tuple(n - step + far for n, step, far in zip(enlarged, stride, reach))
    if isinstance(padding, str):  # a window shorter than the stride leaves zeros at the end
        space = tuple(map(max, space, enlarged))
    if 0 in counts or any(before + after >= n for n, (before, after) in zip(space, margins)):
        raise ValueError(f"conv_transpose: an input of shape {x.shape} with padding {padding!r} leaves no output")
    steps = {"stride": stride, "dilation": dilation}
    if groups > 1:
        return _cropped(_grouped_spread(x, w, int(groups), space, **steps), margins)
    return _spread(x, w.mT, space, margins, **steps)


def _pool_settings(
    name: str, x: Tensor, window: Sequence[int], stride: Steps | None, padding: Padding
) -> tuple[dict[str, Shape], Margins]:
    """The parameters of a pool's `WINDOWS`, and its padding."""
    window = as_window(window)
    stride = window if stride is None else as_steps("stride", stride, len(window))
    _check_input(name, x, len(window))
    margins = _fitting_margins(name, x, padding, window, stride)
    return {"window": window, "stride": stride, "dilation": (1,) * len(window)}, margins


@composite
def max_pool(x: TensorLike, window: Sequence[int], stride: Steps | None = None, padding: Padding = 0) -> Tensor:
    """The largest value of each channel in each window. Padding never wins, and ties share the derivative equally.

    x is (batch, *space, channels), and `window` a tuple. The stride defaults to the window; see `conv` for `padding`.

    >>> max_pool(np.array([1.0, 3.0, 2.0, 0.0]).reshape(1, 4, 1), (2,))[0, :, 0]
    Tensor([3., 2.])
    """
    x = as_tensor(x)
    settings, margins = _pool_settings("max_pool", x, window, stride, padding)
    if any(max(pair) >= size for pair, size in zip(margins, settings["window"])):
        raise ValueError(f"max_pool: the padding {padding!r} must be less than the window {window!r}, or it fills one")
    if any(map(any, margins)):
        lowest = -math.inf if x.dtype.kind == "f" else False if x.dtype.kind == "b" else np.iinfo(x.dtype).min
        x = where(_padded(np.ones((*x.shape[1:-1], 1), bool), margins), _padded(x, margins), lowest)
    return bind(WINDOWS, x, **settings).max(tuple(range(1 - x.ndim, -1)))


@composite
def avg_pool(x: TensorLike, window: Sequence[int], stride: Steps | None = None, padding: Padding = 0) -> Tensor:
    """The mean of each channel in each window, where padding counts as 0. The arguments are those of `max_pool`.

    >>> avg_pool(np.array([1.0, 3.0, 2.0, 0.0]).reshape(1, 4, 1), (2,))[0, :, 0]
    Tensor([2., 1.])
    """
    x = as_tensor(x)
    settings, margins = _pool_settings("avg_pool", x, window, stride, padding)
    return bind(WINDOWS, _padded(x, margins), **settings).mean(tuple(range(1 - x.ndim, -1)))
