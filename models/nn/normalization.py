"""Layers that standardize their input, then scale and shift each feature."""

import math
from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad.extend import TensorLike, is_training, require
from models.checks import check_number, check_share
from models.nn.module import Module
from models.nn.parts import as_features, check_sizes, parameter

# By the bytes of a float: numbers above the first could overflow in a sum of squares, and the second brings all of
# them into a range where neither that nor a derivative does. It is a power of 2, so it changes no digit.
SHRINKING = {4: (2.0**45, 2.0**-80), 8: (2.0**400, 2.0**-600)}


def _shrinking(x: mg.Tensor, axes: tuple[int, ...]) -> mg.Tensor:
    """A factor that keeps the squares of x finite over these axes. As a rule it is 1."""
    limit, small = SHRINKING[x.dtype.itemsize]
    sizes = abs(x.detach())
    largest = sizes.max(axes, keepdims=True) if x.size else sizes.sum(axes, keepdims=True)
    return mg.where(largest > limit, x.dtype.type(small), x.dtype.type(1))


def _centered(x: mg.Tensor, axes: tuple[int, ...], factor: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor]:
    """x·factor less its mean, and the mean. Counting from the first entry keeps the digits of 10⁷ + [0, 1]."""
    origin = x.detach()[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))] * factor
    x = x * factor - origin
    mean = x.mean(axes, keepdims=True)
    return x - mean, origin + mean


def _deviation(variance: mg.Tensor, eps: float, factor: mg.Tensor) -> mg.Tensor:
    """√(variance + eps) of numbers that were shrunk by the factor. It is never 0."""
    return mg.sqrt(variance + mg.maximum(eps * factor * factor, np.finfo(variance.dtype).tiny))


def _standardized(x: mg.Tensor, axes: tuple[int, ...], eps: float, centers: bool = True) -> mg.Tensor:
    factor = _shrinking(x, axes)
    x = _centered(x, axes, factor)[0] if centers else x * factor
    return x / _deviation((x * x).mean(axes, keepdims=True), eps, factor)


class Norm(Module):
    """The `weight` and `bias` that follow a standardization, one number for each feature."""

    _ranks: ClassVar = {"weight": 1, "bias": 1}
    _holds_tables = False

    def __init__(self, n_features: int, eps: float, dtype: DTypeLike, bias: bool = True) -> None:
        check_sizes(n_features=n_features)
        check_number("eps", eps, positive=True)
        self.weight = parameter(np.ones(n_features), "weight", dtype)
        if bias:
            self.bias = parameter(np.zeros(n_features), "bias", dtype)
        self.eps = float(eps)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.weight.shape[-1]})"


class LayerNorm(Norm):
    """(x − mean) / √(variance + eps) · weight + bias, over the last axis of x (Ba, Kiros and Hinton, 2016).

    >>> LayerNorm(2, eps=1e-12).predict([[10.0, 30.0]])
    array([[-1.,  1.]], dtype=float32)
    """

    def __init__(self, n_features: int, eps: float = 1e-5, dtype: DTypeLike = np.float32) -> None:
        super().__init__(n_features, float(eps), dtype)

    def forward(self, x: TensorLike) -> mg.Tensor:
        x = as_features(x, self, self.weight)
        return _standardized(x, (x.ndim - 1,), self.eps) * self.weight + self.bias


class RMSNorm(Norm):
    """x / √(mean(x²) + eps) · weight, over the last axis of x (Zhang and Sennrich, 2019).

    By default eps is the precision of the dtype, as in PyTorch.

    >>> RMSNorm(2).predict([[1.0, 7.0]]).round(4)
    array([[0.2, 1.4]], dtype=float32)
    """

    def __init__(self, n_features: int, eps: float | None = None, dtype: DTypeLike = np.float32) -> None:
        super().__init__(n_features, float(np.spacing(np.ones((), dtype))) if eps is None else eps, dtype, bias=False)

    def forward(self, x: TensorLike) -> mg.Tensor:
        return _standardized(as_features(x, self, self.weight), (-1,), self.eps, centers=False) * self.weight


class GroupNorm(Norm):
    """(x − mean) / √(variance + eps) · weight + bias, in each row and each run of channels (Wu and He, 2018).

    x is (batch, *space, channels), and the mean and variance are over the space and the n_features / groups channels
    of a run. Unlike batch norm it treats rows apart, and is the same in training and in evaluation.

    >>> GroupNorm(2, 4, eps=1e-12).predict([[1.0, 3.0, 50.0, 10.0]])
    array([[-1.,  1.,  1., -1.]], dtype=float32)
    """

    def __init__(self, groups: int, n_features: int, eps: float = 1e-5, dtype: DTypeLike = np.float32) -> None:
        super().__init__(n_features, eps, dtype)
        check_sizes(groups=groups)
        if n_features % groups:
            raise ValueError(f"GroupNorm: groups={groups} must divide n_features={n_features}")
        self.groups = int(groups)

    def forward(self, x: TensorLike) -> mg.Tensor:
        x = as_features(x, self, self.weight)
        if x.ndim < 2:
            raise ValueError(f"{self!r} needs an input of shape (batch, *space, channels), not {x.shape}")
        runs = x.reshape(len(x), math.prod(x.shape[1:-1]), self.groups, x.shape[-1] // self.groups)
        return _standardized(runs, (1, 3), self.eps).reshape(x.shape) * self.weight + self.bias

    def __repr__(self) -> str:
        return f"GroupNorm({self.groups}, {self.weight.shape[-1]})"


class BatchNorm(Norm):
    """(x − mean) / √(variance + eps) · weight + bias, for each feature on the last axis (Ioffe and Szegedy, 2015).

    In training, the mean and variance are those over all other axes of x, and the states `mean` and `var` move a share
    `momentum` of the way to that mean and the unbiased variance. In evaluation, the states stand in for the batch's.

    >>> layer = BatchNorm(1, momentum=0.5, eps=1e-12)
    >>> layer([[10.0], [30.0]]).numpy().ravel()
    array([-1.,  1.], dtype=float32)
    >>> layer.mean.value.item(), layer.var.value.item()
    (10.0, 100.5)
    """

    def __init__(
        self, n_features: int, momentum: float = 0.1, eps: float = 1e-5, dtype: DTypeLike = np.float32
    ) -> None:
        super().__init__(n_features, eps, dtype)
        check_share("momentum", momentum)
        self.mean, self.var = mg.State(np.zeros(n_features, dtype)), mg.State(np.ones(n_features, dtype))
        self.momentum = float(momentum)

    def forward(self, x: TensorLike) -> mg.Tensor:
        x = as_features(x, self, self.weight)
        if is_training(self):
            centered, deviation = self._measure(x)
        else:
            message = f"the variance in {self!r} is too large for {x.dtype}; scale the inputs down"
            variance = require(self.var.value, self.var.value != math.inf, message)
            centered, deviation = x - self.mean.value, mg.sqrt(variance + self.eps)
        return centered * (self.weight / deviation) + self.bias

    def _measure(self, x: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor]:
        """x less its mean, and its deviation, both times one factor. The running statistics move towards them."""
        axes, count = tuple(range(x.ndim - 1)), math.prod(x.shape[:-1])
        if count < 2:
            raise ValueError(
                f"{self!r} cannot train on one value per feature or none, and its input has shape {x.shape}; "
                "use larger batches, as with minimize(..., batch_size=32), or, to evaluate, .predict or .eval()"
            )
        factor = _shrinking(x, axes)
        centered, mean = _centered(x, axes, factor)
        mean, factor = mean.reshape(-1), factor.reshape(-1)
        variance = (centered * centered).mean(axes)
        with np.errstate(over="ignore"):  # a variance that its dtype cannot hold is refused where it is used
            unbiased = variance * (count / (count - 1))
            self.mean.value += self.momentum * (mean / factor - self.mean.value)
            self.var.value = (1 - self.momentum) * self.var.value + self.momentum * unbiased / factor / factor
        return centered, _deviation(variance, self.eps, factor)
