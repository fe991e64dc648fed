"""Nine kinds of small model, each written once as a plain function of a dialect `f`, and at several shapes."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

BATCHES = 4  # in an epoch


class Model(NamedTuple):
    title: str
    loss: Callable[..., Any]  # (f, weights, X, y) -> the loss of each row
    weights: list[np.ndarray]
    X: np.ndarray
    y: np.ndarray
    rule: str = "Adam"
    multiplications: float = 0  # in the products of one step, where they are most of its work


def _normal(*shape: int, scale: float = 1) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32) * np.float32(scale)


def _labels(classes: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(classes).integers(classes, size=shape)


def _layers(*sizes: int, lead: tuple[int, ...] = ()) -> list[np.ndarray]:
    pairs = [(_normal(*lead, m, n, scale=m**-0.5), _normal(*lead, n, scale=0.1)) for m, n in itertools.pairwise(sizes)]
    return [x for pair in pairs for x in pair]


def _mlp(f: Any, activation: Any, weights: list[Any], x: Any) -> Any:
    for i in range(0, len(weights), 2):
        x = f.linear(activation(x) if i else x, weights[i], weights[i + 1])
    return x


def _products(batch: int, sizes: list[int]) -> int:
    """Forward, and both gradients but that of the input."""
    return batch * (3 * sum(m * n for m, n in itertools.pairwise(sizes)) - sizes[0] * sizes[1])


def convolutions(batch: int, side: int, channels: list[int], window: int) -> Model:
    def loss(f: Any, w: list[Any], X: Any, y: Any) -> Any:
        for i in 0, 2:
            X = f.pool(f.relu(f.conv(X, w[i], w[i + 1])))
        return f.cross_entropy(f.linear(X.reshape(len(X), -1), w[4], w[5]), y)

    weights = []
    for m, n in itertools.pairwise(channels):
        weights += _normal(window, window, m, n, scale=(m * window**2) ** -0.5), _normal(n, scale=0.1)
    weights += _layers((side // 4) ** 2 * channels[2], 10)
    work = window**2 * channels[1] * (2 * side**2 * channels[0] + 3 * (side // 2) ** 2 * channels[2])
    X, y = _normal(BATCHES * batch, side, side, channels[0]), _labels(10, BATCHES * batch)
    title = f"Convolutions {window}×{window} on {side}×{side}, channels {channels}, batch {batch}"
    return Model(title, loss, weights, X, y, multiplications=batch * (work + 3 * weights[4].size))


def transformer(batch: int, length: int, width: int, heads: int, tokens: int = 40) -> Model:
    def loss(f: Any, w: list[Any], X: Any, y: Any) -> Any:
        h = f.rows(w[0], X) + w[1]
        for block in w[4:16], w[16:]:
            qkv = f.linear(f.layer_norm(h, *block[:2]), *block[2:4]).reshape(len(X), length, 3, heads, -1)
            mixed = f.attend(*(qkv[:, :, i].swapaxes(1, 2) for i in range(3)))
            h = h + f.linear(mixed.swapaxes(1, 2).reshape(h.shape), *block[4:6])
            h = h + _mlp(f, f.gelu, block[8:], f.layer_norm(h, *block[6:8]))
        return f.cross_entropy(f.linear(h, *w[2:4]).reshape(-1, tokens), y.reshape(-1)).reshape(y.shape).mean(-1)

    norm = [np.ones(width, np.float32), np.zeros(width, np.float32)]
    block = [*norm, *_layers(width, 3 * width), *_layers(width, width), *norm, *_layers(width, 4 * width, width)]
    weights = [_normal(tokens, width), _normal(length, width), *_layers(width, tokens), *block, *block]
    text = _labels(tokens, BATCHES * batch, length + 1)
    work = 3 * batch * length * width * (24 * width + 4 * length + tokens)
    title = f"Two transformer blocks, width {width}, {heads} heads, length {length}, batch {batch}"
    return Model(title, loss, weights, text[:, :-1].copy(), text[:, 1:].copy(), multiplications=work)


def gelu_mlp(batch: int, sizes: list[int]) -> Model:
    loss = lambda f, w, X, y: f.cross_entropy(_mlp(f, f.gelu, w, X), y)
    X, y = _normal(BATCHES * batch, sizes[0]), _labels(sizes[-1], BATCHES * batch)
    title = f"MLP {sizes}, gelu, batch {batch}"
    return Model(title, loss, _layers(*sizes), X, y, multiplications=_products(batch, sizes))


def pinn(batch: int, sizes: list[int]) -> Model:
    def loss(f: Any, w: list[Any], X: Any, y: Any) -> Any:
        """Poisson's equation. Rows are independent, so the gradient of a sum is each row's own."""
        slopes = f.grad(lambda X: _mlp(f, f.tanh, w, X).sum())
        return (sum(f.grad(lambda X, i=i: slopes(X)[:, i].sum())(X)[:, i] for i in range(sizes[0])) - y) ** 2

    X = _normal(BATCHES * batch, sizes[0])
    return Model(f"PINN {sizes}, tanh, batch {batch}", loss, _layers(*sizes), X, np.sin(X).sum(1))


def sine_mlp(batch: int, sizes: list[int]) -> Model:
    loss = lambda f, w, X, y: ((_mlp(f, lambda z: f.sin(3 * z), w, X) - y) ** 2).mean(-1)
    X, y = _normal(BATCHES * batch, sizes[0]), _normal(BATCHES * batch, 1, sizes[-1])[:, 0]
    return Model(f"MLP {sizes}, sin, batch {batch}", loss, _layers(*sizes), X, y)


def tables(batch: int, users: int, items: int, width: int) -> Model:
    loss = lambda f, w, X, y: ((f.rows(w[0], X[:, 0]) * f.rows(w[1], X[:, 1])).sum(-1) - y) ** 2
    X = np.stack([_labels(users, 50 * batch), _labels(items, 50 * batch)], 1)
    weights = [_normal(users, width, scale=0.3), _normal(items, width, scale=0.3)]
    title = f"Tables of {users:,} and {items:,} × {width}, SGD, batch {batch}"
    return Model(title, loss, weights, X, _normal(len(X)), "SGD")


def gru(batch: int, length: int, features: int, width: int) -> Model:
    loss = lambda f, w, X, y: f.cross_entropy(f.linear(f.gru(X, *w[:4]), *w[4:]), y)
    weights = [*_layers(features, 3 * width), *_layers(width, 3 * width), *_layers(width, 5)]
    X, y = _normal(BATCHES * batch, length, features), _labels(5, BATCHES * batch)
    return Model(f"GRU {features} → {width}, length {length}, batch {batch}", loss, weights, X, y)


def ensemble(batch: int, members: int, sizes: list[int]) -> Model:
    loss = lambda f, w, X, y: f.vmap(lambda w: ((_mlp(f, f.tanh, w, X) - y) ** 2).mean(-1))(w).mean(0)
    X, y = _normal(BATCHES * batch, sizes[0]), _normal(BATCHES * batch, 1, sizes[-1])[:, 0]
    return Model(f"{members} MLPs {sizes} by vmap, batch {batch}", loss, _layers(*sizes, lead=(members,)), X, y)


def runge_kutta(batch: int, turns: int, sizes: list[int]) -> Model:
    def loss(f: Any, w: list[Any], X: Any, y: Any) -> Any:
        field, h = partial(_mlp, f, f.tanh, w), 1 / turns

        def turn(x: Any, _: Any) -> Any:
            a = field(x)
            b = field(x + h / 2 * a)
            c = field(x + h / 2 * b)
            return x + h / 6 * (a + 2 * b + 2 * c + field(x + h * c)), None

        return ((f.scan(turn, X, np.zeros(turns, np.float32))[0] - y) ** 2).mean(-1)

    X = _normal(BATCHES * batch, sizes[0])
    return Model(f"RK4 of an MLP {sizes}, {turns} turns, batch {batch}", loss, _layers(*sizes), X, np.cos(X))


# Each kind: the ratio that we aim at against the faster peer, its builder, and the builder's arguments.
KINDS: dict[str, tuple[float, Callable[..., Model], list[tuple[Any, ...]]]] = {
    "conv": (1.5, convolutions, [(32, 28, [1, 8, 16], 3), (64, 28, [1, 16, 32], 3), (21, 22, [3, 12, 20], 5)]),
    "transformer": (1.5, transformer, [(16, 32, 48, 4), (8, 64, 64, 4), (13, 19, 50, 5)]),
    "gelu": (1.2, gelu_mlp, [(128, [100, 300, 300, 10]), (64, [256, 256, 256, 16]), (97, [77, 413, 211, 7])]),
    "pinn": (2, pinn, [(256, [2, 32, 32, 32, 1]), (128, [1, 64, 64, 1]), (333, [2, 21, 27, 1])]),
    "sin": (3, sine_mlp, [(256, [2, 64, 64, 3]), (128, [1, 32, 32, 32, 1]), (201, [3, 47, 53, 2])]),
    "tables": (10, tables, [(256, 20_000, 5_000, 32), (64, 3_000, 2_000, 16), (101, 50_001, 9_999, 21)]),
    "gru": (2.5, gru, [(32, 30, 8, 32), (16, 50, 16, 64), (19, 23, 5, 27)]),
    "vmap": (3, ensemble, [(32, 40, [4, 16, 16, 1]), (64, 40, [8, 32, 2]), (23, 37, [3, 11, 13, 2])]),
    "rk4": (3, runge_kutta, [(32, 20, [2, 32, 2]), (64, 10, [4, 64, 4]), (17, 33, [3, 21, 21, 3])]),
}
