"""Whole calls of `minimize` that train a network for a few steps, on new data each time. And what validation costs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import models
import optim
from benchmarks.harness import OURS, Race, seconds

ROWS, BATCH, LR, CALLS = 320, 32, 1e-3, 20
Run = Callable[[], np.ndarray]


def loss(network: models.Module, X: np.ndarray, y: np.ndarray) -> object:
    return optim.losses.cross_entropy(network(X), y)


def short_run(sizes: list[int], steps: int) -> Race:
    """The peers only take the steps. `minimize` also checks the data, and evaluates the loss on all rows at the end."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((CALLS, ROWS, sizes[0]), np.float32)
    y = (X @ rng.standard_normal((sizes[0], sizes[-1]))).argmax(-1)
    network = models.MLP(sizes, seed=0)
    start = [p.numpy() for p in network.parameters()]
    batches = np.arange(steps * BATCH).reshape(steps, BATCH) % ROWS

    def series(train: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Run:
        return lambda: [train(*rows) for rows in zip(X, y)][-1]

    def ours() -> Run:
        def train(X: np.ndarray, y: np.ndarray) -> np.ndarray:
            result = optim.minimize(optim.FiniteSum(loss, X, y), network, optim.Adam(LR), steps=steps, sampling="order")
            return result.x.layers[0].weight.numpy()

        return series(train)

    def with_jax() -> Run:
        import jax
        import optax

        adam = optax.adam(LR)

        def batch_loss(p: list[jax.Array], h: jax.Array, y: jax.Array) -> jax.Array:
            for w, b in zip(p[:-2:2], p[1::2]):
                h = jax.nn.relu(h @ w + b)
            return optax.softmax_cross_entropy_with_integer_labels(h @ p[-2] + p[-1], y).mean()

        @jax.jit
        def train(p: list[jax.Array], X: jax.Array, y: jax.Array) -> list[jax.Array]:
            def step(carry: tuple, rows: jax.Array) -> tuple:
                p, state = carry
                updates, state = adam.update(jax.grad(batch_loss)(p, X[rows], y[rows]), state)
                return (optax.apply_updates(p, updates), state), None

            return jax.lax.scan(step, (p, adam.init(p)), batches)[0][0]

        first = [jax.numpy.asarray(leaf) for leaf in start]
        return series(lambda X, y: np.asarray(train(first, X, y)[0]))

    def with_torch() -> Run:
        import torch

        def train(X: np.ndarray, y: np.ndarray) -> np.ndarray:
            p = [torch.tensor(leaf, requires_grad=True) for leaf in start]
            opt, inputs, labels = torch.optim.Adam(p, LR, fused=True), torch.from_numpy(X), torch.from_numpy(y)
            for rows in torch.from_numpy(batches):
                h = inputs[rows]
                for w, b in zip(p[:-2:2], p[1::2]):
                    h = torch.relu(torch.addmm(b, h, w))
                opt.zero_grad()
                torch.nn.functional.cross_entropy(torch.addmm(p[-1], h, p[-2]), labels[rows]).backward()
                opt.step()
            return p[0].detach().numpy()

        return series(train)

    def check(answers: dict[str, np.ndarray]) -> None:
        moved = np.linalg.norm(answers[OURS] - start[0])
        assert moved and all(np.linalg.norm(weight - answers[OURS]) < 0.02 * moved for weight in answers.values())

    return Race(
        f"minimize, MLP {'-'.join(map(str, sizes))}, Adam, {steps} steps of {BATCH} rows out of {ROWS}; a call",
        {OURS: ours, "JAX scan": with_jax, "PyTorch": with_torch},
        check,
        {"JAX scan": 1.5, "PyTorch": 1.5},
        units=CALLS,
        rounds=5,
    )


RACES = [partial(short_run, sizes, steps) for sizes in ([64, 64, 10], [784, 128, 10]) for steps in (10, 30, 100)]


def validation(epochs: int = 5) -> Iterator[tuple[str, str]]:
    """The time of a whole call beside that of its steps, which the history gives."""
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((2400, 28, 28, 1), np.float32), rng.integers(10, size=2400)
    block = lambda n_in, n_out: [models.Conv(n_in, n_out, (3, 3), seed=0), models.MaxPool((2, 2)), np.tanh]
    network = models.Sequential(*block(1, 16), *block(16, 32), models.Flatten(), models.Linear(800, 10, seed=0))
    train, held_out = optim.FiniteSum(loss, X[:2000], y[:2000]), optim.FiniteSum(loss, X[2000:], y[2000:])
    results: list[optim.Result] = []
    run = lambda: results.append(optim.minimize(train, network, epochs=epochs, batch_size=64, validation=held_out))
    run()
    ratio = min(seconds(run) / results[-1].history["time"][-1] for _ in range(3))
    yield (
        f"{epochs} epochs of a convolutional network, validated on a fifth as many rows",
        f"{ratio:.2f} times the steps",
    )
