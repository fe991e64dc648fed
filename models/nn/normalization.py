"""Layers that standardize their input, then scale and shift each feature."""

from typing import Any

import numpy as np

import minigrad as mg
from models.checks import check_number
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
