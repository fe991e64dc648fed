"""models: neural network layers, kernels, and estimators with scikit-learn's interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from minigrad.extend import publish as _publish
from models.nn.attention import Attention, TransformerBlock
from models.nn.convolution import AvgPool, Conv, ConvTranspose, MaxPool, Upsample
from models.nn.layers import MLP, Dropout, Embedding, Flatten, Linear, Sequential
from models.nn.module import Module
from models.nn.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from models.nn.recurrent import GRU, LSTM

if TYPE_CHECKING:
    from models import kernels
    from models.estimators.files import load, save
    from models.estimators.glm import GLM
    from models.estimators.kernel import KernelRegressor
    from models.estimators.linear import LinearRegression, LogisticRegression
    from models.estimators.neural import MLPClassifier, MLPRegressor
    from models.estimators.paths import PenaltyPath

__all__ = [
    "GRU", "LSTM", "MLP", "Attention", "AvgPool", "BatchNorm", "Conv", "ConvTranspose", "Dropout", "Embedding",
    "Flatten", "GroupNorm", "LayerNorm", "Linear", "MaxPool", "Module", "RMSNorm", "Sequential", "TransformerBlock",
    "Upsample",
    "GLM", "KernelRegressor", "LinearRegression", "LogisticRegression", "MLPClassifier", "MLPRegressor", "PenaltyPath",
    "kernels", "load", "save",
]  # fmt: skip

# scikit-learn is slow to import, so the files that need it load when one of their names is first used.
_LAZY = {
    "GLM": "glm",
    "KernelRegressor": "kernel",
    "LinearRegression": "linear",
    "LogisticRegression": "linear",
    "MLPClassifier": "neural",
    "MLPRegressor": "neural",
    "PenaltyPath": "paths",
    "load": "files",
    "save": "files",
}

_publish(__name__, [(name, value) for name, value in globals().items() if name in __all__])


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return import_module("models.kernels")
    if name in _LAZY:
        return getattr(import_module(f"models.estimators.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'models' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
