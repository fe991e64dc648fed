"""Training steps of small networks. Every entrant starts from the same weights and takes the rows in order."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import models
import optim
from benchmarks.harness import OURS, Race

LR = 1e-3


@dataclass
class Job:
    sizes: list[int]
    activation: str
    batch: int
    steps: int
    rule: str = "Adam"
    loss: str = "cross-entropy"

    def __post_init__(self) -> None:
        rng = np.random.default_rng(0)
        self.batches = 50  # in an epoch
        self.X = rng.standard_normal((self.batches * self.batch, self.sizes[0]), np.float32)
        scores = np.sin(self.X @ rng.standard_normal((self.sizes[0], self.sizes[-1]), np.float32))
        self.y = scores.argmax(1) if self.loss == "cross-entropy" else scores
        self.model = models.MLP(self.sizes, self.activation, seed=0)
        self.weights = [p.numpy().copy() for p in self.model.parameters()]  # W, b, W, b, …

    def ours(self, steps: int) -> Callable[[], Any]:
        if self.loss == "cross-entropy":
            problem = optim.FiniteSum(lambda m, X, y: optim.losses.cross_entropy(m(X), y), self.X, self.y)
        else:
            problem = optim.FiniteSum(lambda m, X, y: optim.losses.squared(m(X), y) / y.shape[1], self.X, self.y)
        method = optim.Adam(LR) if self.rule == "Adam" else optim.SGD(LR, momentum=0.9)
        options = {"steps": steps, "batch_size": self.batch, "sampling": "order", "jit": True, "progress": False}
        return lambda: optim.minimize(problem, self.model, method, **options).x.parameters()[0].numpy()

    def with_torch(self, steps: int) -> Callable[[], Any]:
        import torch
        import torch.nn.functional as F

        X, y = torch.tensor(self.X).split(self.batch), torch.tensor(self.y).split(self.batch)
        activation = (
            functools.partial(F.gelu, approximate="tanh")
            if self.activation == "gelu"
            else getattr(torch, self.activation)
        )
        loss = F.cross_entropy if self.loss == "cross-entropy" else lambda z, y: F.mse_loss(z, y) / 2

        def run() -> Any:
            weights = [torch.tensor(w.T.copy(), requires_grad=True) for w in self.weights]
            if self.rule == "Adam":
                optimizer = torch.optim.Adam(weights, LR, fused=True)
            else:
                optimizer = torch.optim.SGD(weights, LR, momentum=0.9, fused=True)
            for step in range(steps):
                z = F.linear(X[step % self.batches], *weights[:2])
                for i in range(2, len(weights), 2):
                    z = F.linear(activation(z), weights[i], weights[i + 1])
                optimizer.zero_grad()
                loss(z, y[step % self.batches]).backward()
                optimizer.step()
            return weights[0].detach().numpy().T

        return run

    def with_jax(self, steps: int, scan: bool) -> Callable[[], Any]:
        import jax
        import optax

        jax.config.update("jax_enable_x64", False)
        X, y = (jax.numpy.asarray(a.reshape(self.batches, self.batch, *a.shape[1:])) for a in (self.X, self.y))
        rule = optax.adam(LR) if self.rule == "Adam" else optax.sgd(LR, momentum=0.9)
        per_row = optax.softmax_cross_entropy_with_integer_labels if self.loss == "cross-entropy" else optax.l2_loss

        def loss(weights: Any, X: Any, y: Any) -> Any:
            z = X @ weights[0] + weights[1]
            for i in range(2, len(weights), 2):
                z = getattr(jax.nn, self.activation)(z) @ weights[i] + weights[i + 1]
            return per_row(z, y).mean()

        def step(state: Any, X: Any, y: Any) -> Any:
            updates, moments = rule.update(jax.grad(loss)(state[0], X, y), state[1])
            return optax.apply_updates(state[0], updates), moments

        one, batches = jax.jit(step, donate_argnums=0), list(zip(X, y))
        order = jax.numpy.arange(steps) % self.batches
        every = jax.jit(lambda state, X, y: jax.lax.scan(lambda s, i: (step(s, X[i], y[i]), None), state, order)[0])

        def run() -> Any:
            weights = [jax.numpy.array(w) for w in self.weights]
            state = weights, rule.init(weights)
            if scan:
                return np.asarray(every(state, X, y)[0][0])
            for i in range(steps):
                state = one(state, *batches[i % self.batches])
            return np.asarray(state[0][0])

        return run

    def with_sklearn(self, steps: int) -> Callable[[], Any]:
        from sklearn.neural_network import MLPClassifier

        start = iter(())

        class SameStart(MLPClassifier):
            def _init_coef(self, *_: Any) -> Any:
                return next(start).copy(), next(start).copy()

        def run() -> Any:
            nonlocal start
            start = iter(self.weights)
            model = SameStart(self.sizes[1:-1], self.activation, alpha=0, batch_size=self.batch, shuffle=False)
            model.set_params(max_iter=steps // self.batches, n_iter_no_change=steps, learning_rate_init=LR)
            with warnings.catch_warnings(action="ignore"):
                return model.fit(self.X, self.y).coefs_[0]

        return run

    def race(self, targets: dict[str, float] | None = None) -> Race:
        entrants: dict[str, Any] = {
            OURS: self.ours,
            "PyTorch": self.with_torch,
            "JAX jit": functools.partial(self.with_jax, scan=False),
            "JAX scan": functools.partial(self.with_jax, scan=True),
        }
        if targets:
            entrants["scikit-learn"] = self.with_sklearn

        def check(answers: dict[str, Any]) -> None:
            # Rounding differences grow along a run: on the largest network, PyTorch and JAX are 10% apart after an
            # epoch. So the weights are compared early, though scikit-learn can only do whole epochs.
            early = self.batches if "scikit-learn" in answers else 5
            after = {name: entrants[name](early)() for name in answers}
            moved = np.linalg.norm(after[OURS] - self.weights[0])
            for name, weights in after.items():
                assert np.linalg.norm(weights - after[OURS]) < 0.02 * moved, f"{name} trained to other weights"

        # The slow entrants would take minutes: they do fewer steps, and all times are per step.
        steps = {name: self.steps if name in (OURS, "JAX scan") else min(self.steps, 500) for name in entrants}
        shape = "-".join(map(str, self.sizes))
        return Race(
            f"MLP {shape}, {self.activation}, {self.loss}, {self.rule}, batch {self.batch}; a step",
            {name: functools.partial(set_up, steps[name]) for name, set_up in entrants.items()},
            check,
            targets or {},
            units=steps,
            rounds=7 if targets else 5,
        )


def tiny() -> Race:
    return Job([2, 32, 32, 3], "tanh", 32, 30_000).race({"PyTorch": 25, "JAX scan": 1.2})


def small() -> Race:
    return Job([64, 64, 10], "relu", 32, 30_000).race({"PyTorch": 15, "JAX scan": 1.2})


def wide() -> Race:
    return Job([784, 256, 10], "relu", 128, 2000).race({"PyTorch": 1, "JAX scan": 1})


# Shapes, activations, losses and rules that no target names: the speed must be general.
OTHERS = [
    lambda: Job([10, 50, 50, 1], "gelu", 64, 10_000, "momentum", "squared").race(),
    lambda: Job([30, 100, 7], "sigmoid", 20, 30_000).race(),
    lambda: Job([13, 24, 24, 24, 24, 5], "tanh", 8, 50_000, "momentum").race(),
    lambda: Job([1024, 1024, 1024, 10], "relu", 256, 50).race(),
]
