"""Layers that standardize their input, then scale and shift each feature."""

import math
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.extend import is_training
from models.checks import check_number, check_share
from models.nn.module import Module
from models.nn.parts import as_features, check_sizes, parameter


class LayerNorm(Module):
    """(x − mean) / √(variance + eps) · weight + bias, over the last axis of x (Ba, Kiros and Hinton, 2016).

    >>> LayerNorm(2, eps=1e-12).predict([[10.0, 30.0]])
    array([[-1.,  1.]], dtype=float32)
    """

    def __init__(self, n_features: int, eps: float = 1e-5, dtype: Any = np.float32) -> None:
        check_sizes(n_features=n_features)
        check_number("eps", float(eps), positive=True)
        self.weight = parameter(np.ones(n_features), "weight", dtype)
        self.bias = parameter(np.zeros(n_features), "bias", dtype)
        self.eps = float(eps)

    def forward(self, x: Any) -> mg.Tensor:
        x = as_features(x, self, self.weight)
        centered = x - x.mean(-1, keepdims=True)
        variance = (centered * centered).mean(-1, keepdims=True)
        return centered / mg.sqrt(variance + self.eps) * self.weight + self.bias

    def __repr__(self) -> str:
        return f"LayerNorm({len(self.weight)})"


class BatchNorm(Module):
    """(x − mean) / √(variance + eps) · weight + bias, for each feature on the last axis (Ioffe and Szegedy, 2015).

    In training, the mean and variance are those over all other axes of x, and the states `mean` and `var` move a share
    `momentum` of the way to that mean and the unbiased variance. In evaluation, the states stand in for the batch's.

    >>> layer = BatchNorm(1, momentum=0.5, eps=1e-12)
    >>> layer([[10.0], [30.0]]).numpy().ravel()
    array([-1.,  1.], dtype=float32)
    >>> layer.mean.value.item(), layer.var.value.item()
    (10.0, 100.5)
    """

    def __init__(self, n_features: int, momentum: float = 0.1, eps: float = 1e-5, dtype: Any = np.float32) -> None:
        check_sizes(n_features=n_features)
        check_share("momentum", momentum)
        check_number("eps", eps, positive=True)
        self.weight = parameter(np.ones(n_features), "weight", dtype)
        self.bias = parameter(np.zeros(n_features), "bias", dtype)
        self.mean, self.var = mg.State(np.zeros(n_features, dtype)), mg.State(np.ones(n_features, dtype))
        self.momentum, self.eps = float(momentum), float(eps)

    def forward(self, x: Any) -> mg.Tensor:
        x = as_features(x, self, self.weight)
        if is_training(self):
            centered, variance = self._measure(x)
        else:
            centered, variance = x - self.mean.value, self.var.value
        return centered * (self.weight / mg.sqrt(variance + self.eps)) + self.bias

    def _measure(self, x: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor]:
        """x less its mean, and its variance. The running statistics move towards them."""
        axes, count = tuple(range(x.ndim - 1)), math.prod(x.shape[:-1])
        if count < 2:
            raise ValueError(
                f"{self!r} cannot train on one value per feature or none, and its input has shape {x.shape}; "
                "use larger batches or, to evaluate, .predict or .eval()"
            )
        mean = x.mean(axes)
        centered = x - mean
        variance = (centered * centered).mean(axes)
        self.mean.value += self.momentum * (mean - self.mean.value)
        self.var.value += self.momentum * (variance * (count / (count - 1)) - self.var.value)
        return centered, variance

    def __repr__(self) -> str:
        return f"BatchNorm({len(self.weight)})"
