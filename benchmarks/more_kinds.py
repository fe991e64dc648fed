"""Fifteen more kinds of small model, in the dialects of `dialects.py`.

Five were the weakest of an earlier survey. Of the ten others, five are never profiled or tuned for, so that their
figures tell what a model that we have not seen can expect.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.kinds import BATCHES, Model, _labels, _layers, _mlp, _normal


def _targets(batch: int, *shape: int) -> np.ndarray:
    return np.sin(_normal(BATCHES * batch, 1, *shape)[:, 0])


def lstm(batch: int, length: int, features: int, width: int) -> Model:
    loss = lambda f, w, X, y: f.cross_entropy(f.linear(f.lstm(X, *w[:4]), *w[4:]), y)
    weights = [*_layers(features, 4 * width), *_layers(width, 4 * width), *_layers(width, 5)]
    X, y = _normal(BATCHES * batch, length, features), _labels(5, BATCHES * batch)
    return Model(f"LSTM {features} → {width}, length {length}, batch {batch}", loss, weights, X, y)


def separable(batch: int, side: int, channels: int, groups: int) -> Model:
    def loss(f: Any, w: list[Any], X: Any, y: Any) -> Any:
        h = f.relu(f.linear(X, *w[:2]))
        for block in w[2:6], w[6:10]:
            h = f.relu(f.linear(f.relu(f.conv(h, *block[:2], groups)), *block[2:]))
        return f.cross_entropy(f.linear(h.mean((1, 2)), *w[10:]), y)

    block = [_normal(3, 3, channels // groups, channels, scale=(9 * channels / groups) ** -0.5), _normal(channels) / 9]
    block += _layers(channels, channels)
    weights = [*_layers(3, channels), *block, *block, *_layers(channels, 10)]
    X, y = _normal(BATCHES * batch, side, side, 3), _labels(10, BATCHES * batch)
    title = f"Convolutions of {channels} channels in {groups} groups on {side}×{side}, batch {batch}"
    return Model(title, loss, weights, X, y)


def message_passing(nodes: int, edges: int, width: int) -> Model:
    sources, targets = np.random.default_rng(0).integers(nodes, size=(2, edges))
    strengths = _normal(edges, 1, scale=(nodes / edges) ** 0.5)

    def loss(f: Any, w: list[Any], X: Any, y: Any) -> Any:
        h = X[0]
        for i in 0, 2:
            h = f.linear(h, w[i], w[i + 1])
            h = f.relu(f.add_rows(h, f.constant(targets), f.take(h, f.constant(sources)) * f.constant(strengths)))
        return f.cross_entropy(f.linear(h, *w[4:]), y[0]).mean()[None]

    title = f"Message passing on {nodes:,} nodes and {edges:,} edges, width {width}, batch 1"
    return Model(title, loss, _layers(16, width, width, 5), _normal(1, nodes, 16), _labels(5, 1, nodes))


def hidden_markov(batch: int, length: int, states: int) -> Model:
    def loss(f: Any, w: list[Any], X: Any, y: Any) -> Any:
        moves, emissions = w[0] - f.logsumexp(w[0], 1)[:, None], -((X.T[..., None] - w[1]) ** 2) / 2
        step = lambda alpha, emission: (f.logsumexp(alpha[:, :, None] + moves, 1) + emission, None)
        return -f.logsumexp(f.scan(step, emissions[0], emissions[1:])[0], 1)

    X, title = _normal(BATCHES * batch, length), f"Hidden Markov model, {states} states, length {length}, batch {batch}"
    return Model(title, loss, [_normal(states, states), _normal(states)], X, _targets(batch))


def thin_convolutions(batch: int, side: int, channels: list[int]) -> Model:
    def loss(f: Any, w: list[Any], X: Any, y: Any) -> Any:
        h = X
        for i in range(0, len(w), 2):
            h = f.conv(f.relu(h) if i else h, w[i], w[i + 1])
        return ((h - X) ** 2).mean((1, 2, 3))

    pairs = zip(channels, channels[1:])
    weights = [x for m, n in pairs for x in (_normal(3, 3, m, n, scale=(9 * m) ** -0.5), _normal(n, scale=0.1))]
    title = f"Convolutions with channels {channels} on {side}×{side}, batch {batch}"
    return Model(title, loss, weights, _normal(BATCHES * batch, side, side, channels[0]), _targets(batch))


def autoencoder(batch: int, features: int, width: int, latent: int) -> Model:
    def loss(f: Any, w: list[Any], X: Any, noise: Any) -> Any:
        code = _mlp(f, f.relu, w[:4], X)
        mean, log_variance = code[:, :latent], code[:, latent:]
        logits = _mlp(f, f.relu, w[4:], mean + f.exp(log_variance / 2) * noise)
        divergence = (mean**2 + f.exp(log_variance) - log_variance - 1).sum(-1) / 2
        return (f.softplus(logits) - X * logits).sum(-1) + divergence

    weights = [*_layers(features, width, 2 * latent), *_layers(latent, width, features)]
    X = (_normal(BATCHES * batch, features) > 0).astype(np.float32)
    title = f"Variational autoencoder {features}-{width}-{latent}, batch {batch}"
    return Model(title, loss, weights, X, _normal(BATCHES * batch, latent))


def experts(batch: int, features: int, count: int, width: int) -> Model:
    def loss(f: Any, w: list[Any], X: Any, y: Any) -> Any:
        answers = f.relu(X @ w[0] + w[1][:, None]) @ w[2] + w[3][:, None]
        return f.cross_entropy((f.softmax(f.linear(X, *w[4:]), -1).T[..., None] * answers).sum(0), y)

    weights = [*_layers(features, width, 10, lead=(count,)), *_layers(features, count)]
    X, y = _normal(BATCHES * batch, features), _labels(10, BATCHES * batch)
    return Model(f"Mixture of {count} experts {features}-{width}-10, batch {batch}", loss, weights, X, y)


def mixture_density(batch: int, width: int, components: int) -> Model:
    def loss(f: Any, w: list[Any], X: Any, y: Any) -> Any:
        out = _mlp(f, f.tanh, w, X)
        logits, means, log_scales = (out[:, i * components : (i + 1) * components] for i in range(3))
        log_densities = -(((y[:, None] - means) * f.exp(-log_scales)) ** 2) / 2 - log_scales
        return f.logsumexp(logits, 1) - f.logsumexp(logits + log_densities, 1)

    title = f"Mixture density network, width {width}, {components} components, batch {batch}"
    return Model(title, loss, _layers(3, width, width, 3 * components), _normal(BATCHES * batch, 3), _targets(batch))


def two_towers(batch: int, pairs: int, features: int, width: int) -> Model:
    def loss(f: Any, w: list[Any], X: Any, y: Any) -> Any:
        """A row is a group of pairs, which are each other's negative examples."""
        unit = lambda x: x / f.sqrt((x * x).sum(-1))[..., None]
        left, right = unit(_mlp(f, f.relu, w[:4], X)), unit(_mlp(f, f.relu, w[4:], y))
        return (f.logsumexp(10 * left @ right.swapaxes(1, 2), 2) - 10 * (left * right).sum(-1)).mean(-1)

    X, y = _normal(BATCHES * batch, pairs, features), _targets(batch, pairs, features)
    title = f"Two contrastive towers {features}-{width}-16, {pairs} pairs, batch {batch}"
    return Model(title, loss, _layers(features, width, 16) * 2, X, y)


def flow(batch: int, features: int, width: int, couplings: int) -> Model:
    half = features // 2

    def loss(f: Any, w: list[Any], X: Any, y: Any) -> Any:
        a, b, log_volume = X[:, :half], X[:, half:], 0
        for i in range(0, len(w), 4):
            out = _mlp(f, f.relu, w[i : i + 4], a)
            log_scale = f.tanh(out[:, :half])
            a, b, log_volume = b * f.exp(log_scale) + out[:, half:], a, log_volume + log_scale.sum(-1)
        return (a * a + b * b).sum(-1) / 2 - log_volume

    title = f"Flow of {couplings} couplings on {features} features, width {width}, batch {batch}"
    weights = _layers(half, width, features) * couplings
    return Model(title, loss, weights, _normal(BATCHES * batch, features), _targets(batch))


def radial(batch: int, features: int, centres: int) -> Model:
    def loss(f: Any, w: list[Any], X: Any, y: Any) -> Any:
        distances = ((X[:, None] - w[0]) ** 2).sum(-1)
        return f.cross_entropy(f.linear(f.exp(-distances * f.exp(w[1]) / features), *w[2:]), y)

    weights = [_normal(centres, features), _normal(centres, scale=0.1), *_layers(centres, 4)]
    X, y = _normal(BATCHES * batch, features), _labels(4, BATCHES * batch)
    return Model(f"{centres} radial basis functions of {features} features, batch {batch}", loss, weights, X, y)


def deep_sets(batch: int, points: int, width: int) -> Model:
    loss = lambda f, w, X, y: f.cross_entropy(_mlp(f, f.relu, w[4:], f.max(_mlp(f, f.relu, w[:4], X), 1)), y)
    X, y = _normal(BATCHES * batch, points, 3), _labels(10, BATCHES * batch)
    title = f"Deep sets of {points} points, width {width}, batch {batch}"
    return Model(title, loss, _layers(3, width, width, width, 10), X, y)


def mixer(batch: int, tokens: int, width: int) -> Model:
    def loss(f: Any, w: list[Any], X: Any, y: Any) -> Any:
        h = f.linear(X, *w[:2])
        h = h + _mlp(f, f.gelu, w[4:8], f.layer_norm(h, *w[2:4]).swapaxes(1, 2)).swapaxes(1, 2)
        h = h + _mlp(f, f.gelu, w[10:14], f.layer_norm(h, *w[8:10]))
        return f.cross_entropy(f.linear(h.mean(1), *w[14:]), y)

    norm = [np.ones(width, np.float32), np.zeros(width, np.float32)]
    weights = [*_layers(16, width), *norm, *_layers(tokens, 2 * tokens, tokens)]
    weights += [*norm, *_layers(width, 2 * width, width), *_layers(width, 10)]
    X, y = _normal(BATCHES * batch, tokens, 16), _labels(10, BATCHES * batch)
    return Model(f"MLP-Mixer, {tokens} tokens, width {width}, batch {batch}", loss, weights, X, y)


def gated(batch: int, width: int, blocks: int) -> Model:
    def loss(f: Any, w: list[Any], X: Any, y: Any) -> Any:
        h = f.linear(X, *w[:2])
        for i in range(4, len(w), 3):
            normed = h / f.sqrt((h * h).mean(-1) + 1e-6)[:, None]
            gate = normed @ w[i]
            h = h + (gate * f.sigmoid(gate) * (normed @ w[i + 1])) @ w[i + 2]
        return f.cross_entropy(f.linear(h, *w[2:4]), y)

    up, down = _layers(width, 2 * width, width)[::2]
    weights = [*_layers(20, width), *_layers(width, 10), *[up, up[::-1].copy(), down] * blocks]
    X, y = _normal(BATCHES * batch, 20), _labels(10, BATCHES * batch)
    return Model(f"{blocks} gated residual blocks, width {width}, batch {batch}", loss, weights, X, y)


def factorization_machine(batch: int, features: int, rank: int) -> Model:
    def loss(f: Any, w: list[Any], X: Any, y: Any) -> Any:
        score = X @ w[1] + ((X @ w[0]) ** 2 - (X * X) @ (w[0] * w[0])).sum(-1) / 2
        return f.softplus(-y * score)

    weights = [_normal(features, rank, scale=1 / features), _normal(features, scale=0.1)]
    title = f"Factorization machine, {features} features, rank {rank}, batch {batch}"
    return Model(title, loss, weights, _normal(BATCHES * batch, features), np.sign(_targets(batch)))


Kinds = dict[str, tuple[float, Callable[..., Model], list[tuple[Any, ...]]]]
WEAK: Kinds = {
    "lstm": (1.3, lstm, [(32, 30, 16, 100), (20, 25, 10, 128)]),
    "grouped": (1.3, separable, [(32, 16, 32, 32), (16, 20, 48, 4)]),
    "messages": (1.3, message_passing, [(1000, 10_000, 32), (2700, 13_000, 16)]),
    "hmm": (1.3, hidden_markov, [(32, 50, 16), (16, 100, 10)]),
    "thin": (1.3, thin_convolutions, [(16, 28, [1, 4, 8, 1]), (8, 32, [3, 6, 6, 3])]),
}
PROFILED: Kinds = {
    "vae": (3, autoencoder, [(64, 144, 64, 8)]),
    "density": (3, mixture_density, [(128, 40, 5)]),
    "flow": (3, flow, [(128, 6, 32, 4)]),
    "sets": (3, deep_sets, [(16, 50, 48)]),
    "gated": (3, gated, [(64, 48, 3)]),
}
SET_ASIDE: Kinds = {
    "experts": (3, experts, [(64, 24, 6, 32)]),
    "towers": (3, two_towers, [(2, 48, 30, 64)]),
    "radial": (3, radial, [(96, 10, 50)]),
    "mixer": (3, mixer, [(16, 16, 40)]),
    "machine": (3, factorization_machine, [(128, 100, 12)]),
}
