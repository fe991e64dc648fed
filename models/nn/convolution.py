"""Convolutions and pools as layers. Channels come last: an input is (batch, *space, channels)."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.extend import as_margins, as_steps, as_window
from models.nn.module import Module
from models.nn.parts import Seed, as_input, check_sizes, weight_and_bias


class Conv(Module):
    """`mg.conv(x, weight, ...) + bias`, over as many axes as the tuple `window` has.

    `weight` has shape (*window, n_in / groups, n_out). It and `bias` start as those of `Linear` do.

    >>> Conv(3, 16, (3, 3), padding="same", seed=0)(np.ones((5, 8, 8, 3))).shape
    (5, 8, 8, 16)
    """

    _op: Callable[..., mg.Tensor] = staticmethod(mg.conv)

    def __init__(
        self,
        n_in: int,
        n_out: int,
        window: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        seed: Seed = None,
        dtype: Any = np.float32,
    ) -> None:
        check_sizes(n_in=n_in, n_out=n_out, groups=groups)
        if n_in % groups or n_out % groups:
            raise ValueError(f"{type(self).__name__}: groups={groups} must divide n_in={n_in} and n_out={n_out}")
        self.n_in, self.n_out, self.groups = n_in, n_out, groups
        self.window, self.stride, self.padding = _geometry(self, window, stride, padding, dilation)
        self.dilation = as_steps("dilation", dilation, len(self.window))
        size = math.prod(self.window)
        fans = size * n_in // groups, size * n_out // groups
        self.weight, self.bias = weight_and_bias((*self.window, *self._channels()), fans, n_out, bias, seed, dtype)

    def _channels(self) -> tuple[int, int]:
        """The last two axes of the weight."""
        return self.n_in // self.groups, self.n_out

    def forward(self, x: Any) -> mg.Tensor:
        x = as_input(x, self, self.weight.dtype)
        out = self._op(x, self.weight, self.stride, self.padding, self.dilation, self.groups)
        return out if self.bias is None else out + self.bias

    def __repr__(self) -> str:
        ones = (1,) * len(self.window)
        options = _changed(self, stride=ones, padding=0, dilation=ones, groups=1) + ", bias=False" * (self.bias is None)
        return f"{type(self).__name__}({self.n_in}, {self.n_out}, {self.window}{options})"


class ConvTranspose(Conv):
    """`mg.conv_transpose(x, weight, ...) + bias`, which enlarges its input by the stride.

    The arguments are those of `Conv`. `weight` has shape (*window, n_in, n_out / groups).

    >>> ConvTranspose(16, 3, (4, 4), stride=2, padding=1, seed=0)(np.ones((5, 8, 8, 16))).shape
    (5, 16, 16, 3)
    """

    _op = staticmethod(mg.conv_transpose)

    def _channels(self) -> tuple[int, int]:
        return self.n_in, self.n_out // self.groups


class Pool(Module):
    """Reduces each channel over each window. The stride defaults to the window."""

    _op: Callable[..., mg.Tensor]

    def __init__(self, window: Any, stride: Any = None, padding: Any = 0) -> None:
        self.window, self.stride, self.padding = _geometry(self, window, window if stride is None else stride, padding)

    def forward(self, x: Any) -> mg.Tensor:
        return self._op(as_input(x, self, finite=False), self.window, self.stride, self.padding)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.window}{_changed(self, stride=self.window, padding=0)})"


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


def _geometry(layer: Module, window: Any, stride: Any, padding: Any, dilation: Any = 1) -> tuple[Any, Any, Any]:
    """The window, the stride and the padding, checked when the layer is made rather than at its first call."""
    try:
        window = as_window(window)
        stride = as_steps("stride", stride, len(window))
        as_steps("dilation", dilation, len(window))
        margins = as_margins(padding, window, window, stride)
    except ValueError as error:
        raise ValueError(f"{type(layer).__name__}: {error}") from None
    return window, stride, padding if isinstance(padding, (str, int)) else margins


def _changed(layer: Module, **defaults: Any) -> str:
    """The settings that differ from their defaults, as arguments."""
    settings = {name: getattr(layer, name) for name in defaults}
    return "".join(f", {name}={value!r}" for name, value in settings.items() if value != defaults[name])
