"""The basic layers, and the two that hold others: `Sequential` and the multilayer perceptron."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad.extend import TensorLike, is_training, require
from models.checks import check_share
from models.nn.module import Module
from models.nn.parts import (
    Seed,
    as_features,
    as_generator,
    as_input,
    as_sparse_features,
    check_sizes,
    is_any_sparse,
    parameter,
    weight_and_bias,
)

Activation = str | Callable[[mg.Tensor], mg.Tensor]

ACTIVATIONS: dict[str, Callable[[mg.Tensor], mg.Tensor]] = {
    "relu": mg.relu,
    "tanh": mg.tanh,
    "gelu": mg.gelu,
    "silu": mg.silu,
    "elu": mg.elu,
    "leaky_relu": mg.leaky_relu,
    "softplus": mg.softplus,
    "sigmoid": mg.sigmoid,
    "logistic": mg.sigmoid,  # scikit-learn's name for it
    "identity": lambda x: x,
}


def activation_of(activation: Activation) -> Callable[[mg.Tensor], mg.Tensor]:
    """The function, which may be given by its name."""
    if callable(activation):
        return activation
    if activation not in list(ACTIVATIONS):
        raise ValueError(f"activation must be one of {list(ACTIVATIONS)} or a function, not {activation!r}")
    return ACTIVATIONS[activation]


class Linear(Module):
    """x @ weight + bias, over the last axis of x, which may be a sparse matrix. `weight` has shape (n_in, n_out).

    Weights start uniform within ±√(6 / (n_in + n_out)) (Glorot and Bengio, 2010), and biases within ±1/√n_in.

    >>> Linear(3, 2, seed=0)(np.ones((5, 3))).shape
    (5, 2)
    """

    _ranks: ClassVar = {"weight": 2, "bias": 1}
    _holds_tables = False

    def __init__(
        self, n_in: int, n_out: int, bias: bool = True, seed: Seed = None, dtype: DTypeLike = np.float32
    ) -> None:
        check_sizes(n_in=n_in, n_out=n_out)
        self.weight, self.bias = weight_and_bias((n_in, n_out), (n_in, n_out), n_out, bias, seed, dtype)

    def forward(self, x: TensorLike) -> mg.Tensor:
        is_dense = isinstance(x, mg.Tensor) or not is_any_sparse(x)
        product = (as_features if is_dense else as_sparse_features)(x, self, self.weight) @ self.weight
        return product if self.bias is None else product + self.bias

    def __repr__(self) -> str:
        n_in, n_out = self.weight.shape[-2:]
        return f"Linear({n_in}, {n_out}{', bias=False' if self.bias is None else ''})"


class Embedding(Module):
    """A table with one trainable vector for each of the ids 0 … n_ids − 1. It starts standard normal.

    >>> Embedding(10, 4, seed=0)([[1, 9, 1]]).shape
    (1, 3, 4)
    """

    _ranks: ClassVar = {"weight": 2}
    _holds_tables = True

    def __init__(self, n_ids: int, n_features: int, seed: Seed = None, dtype: DTypeLike = np.float32) -> None:
        check_sizes(n_ids=n_ids, n_features=n_features)
        self.weight = parameter(as_generator(seed).standard_normal((n_ids, n_features)), "weight", dtype)

    def forward(self, ids: TensorLike) -> mg.Tensor:
        ids = ids if isinstance(ids, mg.Tensor) else mg.Tensor(ids)
        if ids.dtype.kind == "f":  # a column of ids in a table of floats
            ids = require(ids, ids == mg.floor(ids), f"the ids given to {self!r} must be whole numbers")
        # A negative id usually means "missing", and must not silently count from the end.
        n_ids = len(self.weight)
        message = f"the ids given to {self!r} must be in the range 0 to {n_ids - 1}"
        ids = require(ids, (ids >= 0) & (ids < n_ids), message, IndexError)
        table = self.weight if isinstance(self.weight, mg.Tensor) else mg.Tensor(self.weight)
        return table[ids.astype(np.int64)]

    def __repr__(self) -> str:
        return f"Embedding{self.weight.shape[-2:]}"


class Dropout(Module):
    """In training, sets each element to 0 with probability p and divides the rest by 1 − p (Srivastava et al., 2014).

    It draws from `mg.random`. In evaluation it changes nothing.

    >>> np.unique(Dropout(0.75)(np.ones(1000)).numpy())
    array([0., 4.])
    """

    def __init__(self, p: float = 0.5) -> None:
        check_share("the probability p of Dropout", p)
        self.p = float(p)

    def forward(self, x: TensorLike) -> mg.Tensor:
        return dropped(as_input(x, self, finite=False), self.p, self)

    def __repr__(self) -> str:
        return f"Dropout({self.p})"


def dropped(x: mg.Tensor, p: float, layer: Module) -> mg.Tensor:
    """x after dropout, if the layer is in training."""
    kept = 1 - p
    if kept == 1 or not is_training(layer):
        return x
    return mg.where(mg.random.bernoulli(kept, x.shape), x * (1 / kept if kept else 0.0), 0)


class Flatten(Module):
    """Joins all axes but the first, which is the batch.

    >>> Flatten()(np.ones((5, 4, 4, 3))).shape
    (5, 48)
    """

    def forward(self, x: TensorLike) -> mg.Tensor:
        x = as_input(x, self, finite=False)
        if not x.ndim:
            raise ValueError("Flatten() needs an input with a batch axis, not a single number")
        return x.reshape(len(x), math.prod(x.shape[1:]))

    def __repr__(self) -> str:
        return "Flatten()"


class Sequential(Module):
    """Modules and plain functions, applied one after the other.

    >>> network = Sequential(Linear(3, 8), mg.tanh, Linear(8, 1))
    >>> network[0], len(network.parameters())
    (Linear(3, 8), 4)
    """

    def __init__(self, *layers: Any) -> None:
        self.layers = list(layers[0] if len(layers) == 1 and isinstance(layers[0], (list, tuple)) else layers)
        for position, layer in enumerate(self.layers):
            if not callable(layer) or isinstance(layer, type):
                raise TypeError(f"layer {position} must be a module or a function such as mg.relu, not {layer!r}")

    def forward(self, x: TensorLike) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __len__(self) -> int:
        return len(self.layers)

    def __repr__(self) -> str:
        return f"Sequential({', '.join(getattr(layer, '__name__', repr(layer)) for layer in self.layers)})"


class MLP(Module):
    """A multilayer perceptron: `Linear` layers with an activation between them and none after the last.

    `sizes` lists the widths from input to output. `activation` is "relu", "tanh", "gelu", "silu", "elu",
    "leaky_relu", "softplus", "sigmoid", "identity" or a function.

    >>> network = MLP([4, 16, 3], seed=0)
    >>> network.layers
    [Linear(4, 16), Linear(16, 3)]
    >>> network.predict(np.zeros((5, 4))).shape
    (5, 3)
    """

    def __init__(
        self, sizes: Sequence[int], activation: Activation = "relu", seed: Seed = None, dtype: DTypeLike = np.float32
    ) -> None:
        if np.ndim(sizes) != 1 or len(sizes) < 2:
            raise ValueError(f"sizes must list the widths from input to output, such as [4, 16, 3], not {sizes!r}")
        check_sizes(**{f"sizes[{i}]": size for i, size in enumerate(sizes)})
        activation_of(activation)
        rng = as_generator(seed)
        self.layers = [Linear(n_in, n_out, seed=rng, dtype=dtype) for n_in, n_out in pairwise(sizes)]
        self.activation = activation

    def forward(self, x: TensorLike) -> mg.Tensor:
        activation = activation_of(self.activation)
        for layer in self.layers[:-1]:
            x = activation(layer(x))
        return self.layers[-1](x)

    def __repr__(self) -> str:
        return f"MLP({self.layers}, activation={getattr(self.activation, '__name__', self.activation)!r})"
