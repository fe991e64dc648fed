"""Convolutions, pools and upsampling. Channels come last: an input is (batch, *space, channels)."""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad.extend import TensorLike, as_margins, as_steps, as_window
from models.checks import check_number
from models.nn.module import Module
from models.nn.parts import Seed, as_input, changed_settings, check_sizes, weight_and_bias

Shape = tuple[int, ...]
Steps = int | Sequence[int]  # one for all axes of space, or one for each
Padding = str | int | Sequence[int | Sequence[int]]


class Conv(Module):
    """`mg.conv(x, weight, ...) + bias`, over as many axes as the tuple `window` has.

    `weight` has shape (*window, n_in / groups, n_out). It and `bias` start as those of `Linear` do.

    >>> Conv(3, 16, (3, 3), padding="same", seed=0)(np.ones((5, 8, 8, 3))).shape
    (5, 8, 8, 16)
    """

    _ranks: ClassVar = {"bias": 1}
    _holds_tables = False

    def __init__(
        self,
        n_in: int,
        n_out: int,
        window: Sequence[int],
        stride: Steps = 1,
        padding: Padding = 0,
        dilation: Steps = 1,
        groups: int = 1,
        bias: bool = True,
        seed: Seed = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        check_sizes(n_in=n_in, n_out=n_out, groups=groups)
        if n_in % groups or n_out % groups:
            raise ValueError(f"{type(self).__name__}: groups={groups} must divide n_in={n_in} and n_out={n_out}")
        self.n_in, self.n_out, self.groups = int(n_in), int(n_out), int(groups)
        self.window, self.stride, self.padding = _geometry(self, window, stride, padding, dilation)
        self.dilation = as_steps("dilation", dilation, len(self.window))
        size = math.prod(self.window)
        fans = size * n_in // groups, size * n_out // groups
        self.weight, self.bias = weight_and_bias((*self.window, *self._channels()), fans, n_out, bias, seed, dtype)

    def _channels(self) -> tuple[int, int]:
        """The last two axes of the weight."""
        return self.n_in // self.groups, self.n_out

    def forward(self, x: TensorLike) -> mg.Tensor:
        out = self._product(as_input(x, self, self.weight.dtype))
        return out if self.bias is None else out + self.bias

    def _product(self, x: mg.Tensor) -> mg.Tensor:
        return mg.conv(x, self.weight, self.stride, self.padding, self.dilation, self.groups)

    def __repr__(self) -> str:
        ones = (1,) * len(self.window)
        options = changed_settings(self, stride=ones, padding=0, dilation=ones, groups=1)
        options += ", bias=False" if self.bias is None else ""
        return f"{type(self).__name__}({self.n_in}, {self.n_out}, {self.window}{options})"


class ConvTranspose(Conv):
    """`mg.conv_transpose(x, weight, ...) + bias`, which enlarges its input by the stride.

    The arguments are those of `Conv`. `weight` has shape (*window, n_in, n_out / groups). A `Conv` with a stride
    takes several lengths to the same one; `output_padding`, which is added at the end, chooses among them.

    >>> ConvTranspose(16, 3, (4, 4), stride=2, padding=1, seed=0)(np.ones((5, 8, 8, 16))).shape
    (5, 16, 16, 3)
    """

    output_padding: Shape = ()  # of a pickled layer that has no such setting

    def __init__(
        self,
        n_in: int,
        n_out: int,
        window: Sequence[int],
        stride: Steps = 1,
        padding: Padding = 0,
        dilation: Steps = 1,
        groups: int = 1,
        bias: bool = True,
        seed: Seed = None,
        dtype: DTypeLike = np.float32,
        *,
        output_padding: Steps = 0,
    ) -> None:
        super().__init__(n_in, n_out, window, stride, padding, dilation, groups, bias, seed, dtype)
        limits, extra = np.maximum(self.stride, self.dilation), np.asarray(output_padding)
        is_whole = extra.dtype.kind in "iu" and extra.shape in ((), limits.shape)
        if not is_whole or (extra < 0).any() or (extra >= limits).any():
            raise ValueError(
                "ConvTranspose: output_padding must be a whole number from 0 to below the stride or the dilation, or "
                f"one for each axis, not {output_padding!r}"
            )
        if extra.any() and isinstance(padding, str):
            raise ValueError(f"ConvTranspose: padding={padding!r} sets the size of the output, so drop output_padding")
        self.output_padding = tuple(np.broadcast_to(extra, limits.shape).tolist()) if extra.any() else ()

    def _product(self, x: mg.Tensor) -> mg.Tensor:
        if not self.output_padding:
            return mg.conv_transpose(x, self.weight, self.stride, self.padding, self.dilation, self.groups)
        # Less is cut off at the end. Where nothing is left to cut, zeros follow.
        axes = list(zip(as_margins(self.padding, self.window, self.window, self.stride), self.output_padding))
        cuts = [(before, max(after - extra, 0)) for (before, after), extra in axes]
        zeros = [(0, max(extra - after, 0)) for (_, after), extra in axes]
        out = mg.conv_transpose(x, self.weight, self.stride, cuts, self.dilation, self.groups)
        return mg.pad(out, [(0, 0), *zeros, (0, 0)]) if np.any(zeros) else out

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}{changed_settings(self, output_padding=())})"

    def _channels(self) -> tuple[int, int]:
        return self.n_in, self.n_out // self.groups


class Pool(Module):
    """Reduces each channel over each window. The stride defaults to the window."""

    _op: Callable[..., mg.Tensor]

    def __init__(self, window: Sequence[int], stride: Steps | None = None, padding: Padding = 0) -> None:
        self.window, self.stride, self.padding = _geometry(self, window, window if stride is None else stride, padding)

    def forward(self, x: TensorLike) -> mg.Tensor:
        return self._op(as_input(x, self, finite=False), self.window, self.stride, self.padding)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.window}{changed_settings(self, stride=self.window, padding=0)})"


class MaxPool(Pool):
    """`mg.max_pool`: the largest value of each channel in each window. `window` is a tuple.

    >>> MaxPool((2, 2))(np.ones((5, 8, 8, 3))).shape
    (5, 4, 4, 3)
    """

    _op = staticmethod(mg.max_pool)


class AvgPool(Pool):
    """`mg.avg_pool`: the mean of each channel in each window, where padding counts as 0. `window` is a tuple.

    >>> AvgPool((2,)).predict([[[1.0], [3.0]]])
    array([[[2.]]])
    """

    _op = staticmethod(mg.avg_pool)


class Upsample(Module):
    """Enlarges each axis of space by `scale`, a number or one for each axis, to ⌊length·scale⌋.

    "nearest" repeats the values. "linear" interpolates between their centres, as PyTorch does without `align_corners`;
    its names "bilinear" and "trilinear" mean the same.

    >>> Upsample(2, "linear").predict([[[0.0], [4.0]]]).ravel()
    array([0., 1., 3., 4.])
    """

    def __init__(self, scale: float | Sequence[float], mode: str = "nearest") -> None:
        if mode not in ("nearest", "linear", "bilinear", "trilinear"):
            raise ValueError(f'Upsample: mode must be "nearest" or "linear", not {mode!r}')
        scales = np.asarray(scale).tolist()
        for factor in scales if isinstance(scales, list) else [scales]:
            check_number("Upsample: scale", factor, positive=True)
        self.scale, self.mode = tuple(scales) if isinstance(scales, list) else scales, mode

    def forward(self, x: TensorLike) -> mg.Tensor:
        x = as_input(x, self, finite=False)
        scales = self.scale if isinstance(self.scale, tuple) else (self.scale,) * max(x.ndim - 2, 1)
        if x.ndim != len(scales) + 2:
            raise ValueError(
                f"{self!r} needs an input of shape (batch, {'length, ' * len(scales)}channels), not {x.shape}"
            )
        for axis, scale in enumerate(scales, start=1):
            x = self._stretched(x, axis, scale)
        return x

    def _stretched(self, x: mg.Tensor, axis: int, scale: float) -> mg.Tensor:
        if self.mode == "nearest" and scale == int(scale):
            return x.repeat(int(scale), axis)
        last, places = x.shape[axis] - 1, np.arange(math.floor(x.shape[axis] * scale))
        if self.mode == "nearest":
            return x.take((places / scale).astype(int), axis)
        x = x if x.dtype.kind == "f" else x.astype(np.float32)
        sources = np.clip((places + 0.5) / scale - 0.5, 0, last)
        below = sources.astype(int)
        share = (sources - below).astype(x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
        return (1 - share) * x.take(below, axis) + share * x.take(np.minimum(below + 1, last), axis)

    def __repr__(self) -> str:
        return f"Upsample({self.scale}{changed_settings(self, mode='nearest')})"


def _geometry(
    layer: Module, window: Sequence[int], stride: Steps, padding: Padding, dilation: Steps = 1
) -> tuple[Shape, Shape, Padding]:
    """The window, the stride and the padding, checked when the layer is made rather than at its first call."""
    try:
        window = as_window(window)
        stride = as_steps("stride", stride, len(window))
        as_steps("dilation", dilation, len(window))
        margins = as_margins(padding, window, window, stride)
    except ValueError as error:
        raise ValueError(f"{type(layer).__name__}: {error}") from None
    return window, stride, padding if isinstance(padding, (str, int)) else margins
