"""The rules for convolutions and pools. ONNX has its channels first, so each is written between two transposes.

Where onnxruntime lacks the op, as for a convolution in float64, the windows are gathered and multiplied instead.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from minigrad.core.graph import Node, Shape
from minigrad.core.tensor import Tensor
from minigrad.export.runtime import has_kernel
from minigrad.export.writer import COMPOSITES, RULES, Rule, Value, Writer
from minigrad.ops.convolution import Margins, as_margins, as_steps, as_window

Recipe = tuple[list[Node], Rule] | None


def _channels_first(w: Writer, kind: str, rank: int, x: Value, *weights: Value, margins: Margins, **more: Any) -> Value:
    space = range(1, rank + 1)
    pads = [side for sides in zip(*margins) for side in sides]
    y = w.op(kind, w.op("Transpose", x, perm=[0, rank + 1, *space]), *weights, pads=pads, **more)
    return w.op("Transpose", y, perm=[0, *(axis + 1 for axis in space), 1])


def _conv(
    w: Writer, node: Node, x: Value, weight: Value, margins: Margins, stride: Shape, dilation: Shape, groups: int = 1
) -> Value:
    rank = len(margins)
    weight = w.op("Transpose", weight, perm=[rank + 1, rank, *range(rank)])
    return _channels_first(
        w, "Conv", rank, x, weight, margins=margins, strides=stride, dilations=dilation, group=groups
    )


def _primitive_conv(w: Writer, node: Node, x: Value, weight: Value, **params: Any) -> Value:
    if has_kernel("Conv", node.dtype):
        return _conv(w, node, x, weight, **params)
    return w.expand(partial(node.op.code, **params), node.inputs, [x, weight])


def _geometry(w: Node, stride: Any, dilation: Any) -> tuple[Shape, Shape, Shape]:
    """The stride and the dilation for each axis, and how far the window reaches."""
    rank = len(w.shape) - 2
    gaps = as_steps("dilation", dilation, rank)
    return as_steps("stride", stride, rank), gaps, tuple((n - 1) * gap + 1 for n, gap in zip(w.shape, gaps))


def _is_native(kind: str, node: Node, *operands: object) -> bool:
    return has_kernel(kind, node.dtype) and all(isinstance(x, Node) and x.dtype == node.dtype for x in operands)


def _as_node(w: object) -> object:
    return Tensor(w).node if isinstance(w, np.ndarray) else w


def _any_conv(
    node: Node, x: Node, w: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Recipe:
    if not _is_native("Conv", node, x, w := _as_node(w)):
        return None
    steps, gaps, reach = _geometry(w, stride, dilation)
    margins = as_margins(padding, x.shape[1:-1], reach, steps)
    return [x, w], partial(_conv, margins=margins, stride=steps, dilation=gaps, groups=int(groups))


def _conv_transpose(
    node: Node, x: Node, w: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1, **_: object
) -> Recipe:
    if not _is_native("ConvTranspose", node, x, w := _as_node(w)):
        return None
    steps, gaps, reach = _geometry(w, stride, dilation)
    rank, enlarged = len(steps), tuple(n * step for n, step in zip(x.shape[1:], steps))
    before = [first for first, _ in as_margins(padding, enlarged, reach, steps)]
    # What is cut from the end of each axis. Where that is negative, zeros are added.
    after = [
        n - step + far - first - kept
        for n, step, far, first, kept in zip(enlarged, steps, reach, before, node.shape[1:])
    ]
    margins = tuple((first, max(last, 0)) for first, last in zip(before, after))
    settings = {
        "strides": steps,
        "dilations": gaps,
        "group": int(groups),
        "output_padding": [max(-n, 0) for n in after],
    }

    def rule(writer: Writer, node: Node, x: Value, weight: Value) -> Value:
        weight = writer.op("Transpose", weight, perm=[rank, rank + 1, *range(rank)])
        return _channels_first(writer, "ConvTranspose", rank, x, weight, margins=margins, **settings)

    return [x, w], rule


def _pool(kind: str, node: Node, x: Node, window: Any, stride: Any = None, padding: Any = 0) -> Recipe:
    window = as_window(window)
    steps = window if stride is None else as_steps("stride", stride, len(window))
    margins = as_margins(padding, x.shape[1:-1], window, steps)
    if not _is_native(kind, node, x) or any(max(sides) >= n for sides, n in zip(margins, window)):
        return None
    settings = {"kernel_shape": window, "strides": steps} | ({"count_include_pad": 1} if kind == "AveragePool" else {})
    return [x], lambda w, node, x: _channels_first(w, kind, len(window), x, margins=margins, **settings)


def _places(space: Shape, counts: Shape, window: Shape, stride: Shape, dilation: Shape) -> np.ndarray:
    """Where each element of each window lies in the flattened space, with shape (*counts, *window)."""
    grids = np.indices((*counts, *window), sparse=True)
    rank = len(space)
    along = [grids[i] * stride[i] + grids[rank + i] * dilation[i] for i in range(rank)]
    return np.ravel_multi_index(np.broadcast_arrays(*along), space)


def _windows(w: Writer, node: Node, x: Value, window: Shape, stride: Shape, dilation: Shape) -> Value:
    rank, shape = len(window), node.inputs[0].shape
    lead, space = shape[: -rank - 1], shape[-rank - 1 : -1]
    places = _places(space, node.shape[len(lead) :][:rank], window, stride, dilation)
    return w.op("Gather", w.reshape(x, (*lead, math.prod(space), shape[-1])), w.constant(places), axis=len(lead))


def _overlap_add(w: Writer, node: Node, parts: Value, space: Shape, stride: Shape, dilation: Shape) -> Value:
    rank, shape = len(space), node.inputs[0].shape
    lead, channels = shape[: -2 * rank - 1], shape[-1]
    places = _places(space, shape[len(lead) :][:rank], shape[-rank - 1 : -1], stride, dilation).reshape(-1, 1)
    flat = (*lead, len(places), channels)
    total = w.reshape(w.zeros(node), (*lead, math.prod(space), channels))
    indices = w.op("Expand", w.constant(places), w.shape(flat))
    return w.reshape(
        w.op("ScatterElements", total, indices, w.reshape(parts, flat), axis=-2, reduction="add"), node.shape
    )


RULES.update(conv=_primitive_conv, windows=_windows, overlap_add=_overlap_add)
COMPOSITES.update(
    conv=_any_conv,
    conv_transpose=_conv_transpose,
    max_pool=partial(_pool, "MaxPool"),
    avg_pool=partial(_pool, "AveragePool"),
)
