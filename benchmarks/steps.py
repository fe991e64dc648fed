"""A step of training written by hand, as in PyTorch: eagerly and under `jit`. And what `checkpoint` saves."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import minigrad as mg
import models
import optim
from benchmarks.harness import OURS, Race, peak_bytes, seconds


def by_hand(sizes: list[int], batch: int, jit: bool) -> Race:
    steps = {OURS: 2000 if jit else 200, "PyTorch": 200}  # so that the runs are about equally long
    rng = np.random.default_rng(0)
    X = rng.standard_normal((20, batch, sizes[0]), np.float32)
    y = (X @ rng.standard_normal((sizes[0], sizes[-1]))).argmax(-1)
    start = [p.numpy() for p in models.MLP(sizes, seed=0).parameters()]

    def train(name: str, step: Any, batches: list[Any], weight: Any) -> Callable[[], Any]:
        for batch in batches[:5]:  # rounding differences grow along a run, so the weights are compared early
            step(*batch)
        early = weight().copy()

        def run() -> Any:
            for i in range(steps[name]):
                step(*batches[i % len(batches)])
            return early

        return run

    def ours() -> Callable[[], Any]:
        model = models.MLP(sizes, seed=0)
        opt = optim.Optimizer(model.parameters(), optim.Adam())

        def step(X: Any, y: Any) -> Any:
            opt.zero_grad()
            loss = optim.losses.cross_entropy(model(X), y).mean()
            loss.backward()
            opt.step()
            return loss

        return train(OURS, mg.jit(step) if jit else step, list(zip(X, y)), model.parameters()[0].numpy)

    def with_torch() -> Callable[[], Any]:
        import torch

        layers = [layer for pair in zip(sizes, sizes[1:]) for layer in (torch.nn.Linear(*pair), torch.nn.ReLU())]
        model = torch.nn.Sequential(*layers[:-1])
        for parameter, value in zip(model.parameters(), start):
            parameter.data = torch.tensor(value.T.copy())
        opt = torch.optim.Adam(model.parameters(), fused=True)

        def step(X: Any, y: Any) -> Any:
            opt.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(X), y)
            loss.backward()
            opt.step()
            return loss

        batches = list(zip(torch.tensor(X), torch.tensor(y)))
        return train("PyTorch", step, batches, lambda: model[0].weight.detach().numpy().T)

    def check(answers: dict[str, Any]) -> None:
        moved = np.linalg.norm(answers[OURS] - start[0])
        assert moved and all(np.linalg.norm(weight - answers[OURS]) < 0.02 * moved for weight in answers.values())

    return Race(
        f"MLP {'-'.join(map(str, sizes))}, Adam, batch {batch}, by hand, {'under jit' if jit else 'eager'}; a step",
        {OURS: ours, "PyTorch": with_torch},
        check,
        {"PyTorch": 10 if jit else 1} if sizes == [64, 64, 10] else {},
        units=steps,
        rounds=7,
    )


RACES = [partial(by_hand, *job, jit) for job in [([64, 64, 10], 32), ([13, 37, 21, 3], 50)] for jit in (False, True)]


def checkpointing(blocks: int = 8, layers: int = 8, width: int = 128, batch: int = 2048) -> Iterator[tuple[str, str]]:
    """The peak memory and the time of a deep network's gradient, without and with `checkpoint` on each block."""
    X = np.random.default_rng(0).standard_normal((batch, width), np.float32)
    network = [models.MLP([width] * (layers + 1), "tanh", seed=seed) for seed in range(blocks)]

    def loss(network: list[Any], h: Any, checkpoints: bool) -> Any:
        for block in network:
            h = h + (mg.checkpoint(block) if checkpoints else block)(h)
        return mg.mean(h * h)

    for name, gradient in [("eager", mg.grad(loss)), ("under jit", mg.jit(mg.grad(loss), static_argnums=2))]:
        found, answers = [], []
        for checkpoints in (True, False):  # the smaller first, since compiled calls share their arena
            run = partial(gradient, network, X, checkpoints)
            peak = peak_bytes(run)
            found.append(f"{peak / 1e6:.0f} MB and {min(seconds(run) for _ in range(3)) * 1e3:.0f} ms")
            answers.append(run()[0].layers[0].weight)
        np.testing.assert_allclose(*answers, atol=1e-4 * abs(answers[0]).max())
        title = f"Gradient of {blocks} blocks of {layers} layers, {width} wide, batch {batch:,}, {name}"
        yield title, f"{found[0]} with checkpoint; {found[1]} without"
