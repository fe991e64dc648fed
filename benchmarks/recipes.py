"""Whole jobs on small networks: which optimizer to choose, predicting, decoding, large tables, and Fashion-MNIST."""

from __future__ import annotations

import copy
import math
import os
import re
import runpy
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import minigrad as mg
import models
import optim
from benchmarks.harness import OURS, Race, installed, peak_bytes, seconds

EXAMPLES = Path(__file__).parents[1] / "examples"
FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))  # Debian's dataset-fashion-mnist
Row = tuple[str, str]


def example(name: str) -> dict[str, Any]:
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def agree(answers: dict[str, Any], atol: float = 1e-4) -> None:
    for answer in answers.values():
        np.testing.assert_allclose(answer, answers[OURS], atol=atol)


def classified(model: models.Module, X: Any, y: Any) -> mg.Tensor:
    return optim.losses.cross_entropy(model(X), y, reduce="mean")


# Which optimizer


def regression() -> tuple[Any, ...]:
    """Each task gives a loss, its arrays, a model, the batch size, a budget of steps, and the loss to reach."""
    X = np.random.default_rng(0).uniform(-1, 1, (10_000, 8)).astype(np.float32)
    y = np.sin(3 * X[:, 0] * X[:, 1]) + np.cos(4 * X[:, 2]) * X[:, 3] + X[:, 4:].prod(axis=1)
    loss = lambda model, X, y: optim.losses.squared(model(X)[:, 0], y)
    return loss, (X, y), models.MLP([8, 64, 64, 1], "gelu", seed=0), 64, 8000, 2e-3


def digits() -> tuple[Any, ...]:
    X, y, *_ = example("resnet")["load"](None)
    mg.random.seed(0)
    layers = [models.Conv(1, 16, (3, 3)), mg.relu, models.Conv(16, 32, (3, 3)), mg.relu, models.Flatten()]
    return classified, (X, y), models.Sequential(*layers, models.Linear(4 * 4 * 32, 10)), 32, 600, 0.15


def characters() -> tuple[Any, ...]:
    paragraphs = dict.fromkeys(part for page in topics.values() for part in page.split("\n\n"))
    alphabet, ids = np.unique(list(re.sub(r"[^a-z,.]+", " ", " ".join(paragraphs).lower())), return_inverse=True)
    passages = ids[: len(ids) // 33 * 33].reshape(-1, 33)
    passages = np.random.default_rng(0).permutation(passages)
    mg.random.seed(0)
    model = example("transformer")["Transformer"](len(alphabet), 32)
    return classified, (passages[:, :-1], passages[:, 1:]), model, 16, 1000, 1.8


TASKS = {"regression, MLP": regression, "digits, convolutions": digits, "characters, transformer": characters}
STEP_SIZES = {
    optim.Adam: (3e-3, 1e-2, 3e-2),
    optim.Muon: (3e-3, 1e-2, 3e-2),
    optim.SOAP: (3e-3, 1e-2, 3e-2),
    optim.ScheduleFree: (1e-2, 3e-2, 1e-1),
}
LOOKS = 50  # at the validation loss, within the budget
HELD_OUT = 300  # rows


def optimizers() -> Iterator[Row]:
    """The steps and the time to a fixed validation loss, at constant step sizes. Compiling is not counted."""
    for title, task in TASKS.items():
        made = task()
        for rule, sizes in STEP_SIZES.items():
            found = {lr: until_target(rule(), lr, *made) for lr in sizes}
            parts = [f"{lr:g}: " + (f"{one[0]} steps, {one[1]:.2f} s" if one else "never") for lr, one in found.items()]
            yield f"{rule.__name__} to a loss of {made[-1]:g} ({title}), by step size", "; ".join(parts)


def until_target(
    rule: Any, lr: float, loss: Any, arrays: Any, start: models.Module, batch_size: int, budget: int, target: float
) -> tuple[int, float] | None:
    model, rng = copy.deepcopy(start), np.random.default_rng(0)
    optimizer = optim.Optimizer(model, rule)
    optimizer.lr = lr

    def step(carry: None, batch: Any) -> tuple[None, None]:
        optimizer.zero_grad()
        loss(model, *batch).mean().backward()
        optimizer.step()
        return None, None

    train, score = mg.jit(lambda batches: mg.scan(step, None, batches)), mg.jit(lambda *args: loss(*args).detach())
    times = []
    for look in range(1, LOOKS + 1):
        rows = rng.integers(HELD_OUT, len(arrays[0]), (budget // LOOKS, batch_size))
        batches, began = [array[rows] for array in arrays], time.process_time()
        train(batches)
        times.append(time.process_time() - began)
        point = optimizer.average() if isinstance(rule, optim.ScheduleFree) else model
        if score(point, *(array[:HELD_OUT] for array in arrays)).mean() <= target:
            return look * len(rows), look * min(times)
    return None


# Using a network


def classifier() -> models.Module:
    mg.random.seed(0)
    stage = lambda a, b: [models.Conv(a, b, (3, 3), padding=1), models.BatchNorm(b), mg.relu, models.MaxPool((2, 2))]
    return models.Sequential(*stage(1, 16), *stage(16, 32), models.Flatten(), models.Linear(7 * 7 * 32, 10))


def loaded(twin: Any, model: models.Module) -> Any:
    """A network of PyTorch's with the weights of ours."""
    import torch

    twin.load_state_dict({name: torch.from_numpy(x) for name, x in model.state_dict(layout="torch").items()})
    return twin.to(memory_format=torch.channels_last)


def images(count: int) -> np.ndarray:
    return np.random.default_rng(0).random((count, 28, 28, 1), np.float32)


def predict_images() -> Race:
    X, model = images(10_000), classifier()

    def with_torch() -> Callable[[], Any]:
        import torch
        from torch import nn

        stage = lambda a, b: [nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)]
        twin = loaded(nn.Sequential(*stage(1, 16), *stage(16, 32), nn.Flatten(), nn.Linear(1568, 10)), model).eval()
        batches = torch.from_numpy(X).permute(0, 3, 1, 2).split(64)
        return torch.inference_mode()(lambda: torch.cat([twin(batch) for batch in batches]).numpy())

    entrants = {OURS: lambda: lambda: model.predict(X), "PyTorch": with_torch}
    return Race("`predict` of a convolutional network on 10,000 images", entrants, agree, {"PyTorch": 2}, rounds=3)


def predict_row(calls: int = 5000) -> Race:
    model, x = models.MLP([20, 32, 32, 2], seed=0), np.ones((1, 20), np.float32)
    w1, b1, w2, b2, w3, b3 = (p.numpy() for p in model.parameters())
    by_hand = lambda x: np.maximum(np.maximum(x @ w1 + b1, 0) @ w2 + b2, 0) @ w3 + b3
    often = lambda f: lambda: lambda: [f(x) for _ in range(calls)][-1]
    entrants = {OURS: often(model.predict), "NumPy": often(by_hand)}
    return Race("`predict` of one row, MLP 20-32-32-2", entrants, agree, {"NumPy": 0.7}, calls)


def decoding(length: int = 128, width: int = 64, heads: int = 4) -> Race:
    """Greedy decoding of one sequence by two blocks. PyTorch has a cache too."""
    mg.random.seed(0)
    letters, places, head = models.Embedding(50, width), models.Embedding(length, width), models.Linear(width, 50)
    blocks = [models.TransformerBlock(width, heads, causal=True) for _ in range(2)]

    def next_letter(carry: Any, place: Any) -> Any:
        x, caches = letters(carry[0]) + places(place), list(carry[1])
        for i, block in enumerate(blocks):
            x, caches[i] = block(x, cache=caches[i])
        letter = head(x).argmax(-1)
        return (letter, caches), letter[0, 0]

    write = mg.jit(
        lambda first: mg.scan(next_letter, (first, [b.new_cache(1, length) for b in blocks]), np.arange(length))[1]
    )

    def with_torch() -> Callable[[], Any]:
        import torch
        import torch.nn.functional as F

        weights = lambda layer: {name: torch.from_numpy(x) for name, x in layer.state_dict(layout="torch").items()}
        own, table, offsets, last = [*map(weights, blocks)], weights(letters), weights(places), weights(head)
        linear = lambda w, name, x: F.linear(x, w[f"{name}weight"], w[f"{name}bias"])
        norm = lambda w, name, x: F.layer_norm(x, (width,), w[f"{name}.weight"], w[f"{name}.bias"])

        def run() -> Any:
            written, caches = [0], torch.zeros(len(own), 2, 1, heads, length, width // heads)
            for t in range(length):
                x = table["weight"][written[-1]] + offsets["weight"][t]
                for w, cache in zip(own, caches):
                    projected = linear(w, "self_attn.in_proj_", norm(w, "norm1", x)).view(3, 1, heads, 1, -1)
                    cache[..., t : t + 1, :] = projected[1:]
                    gathered = F.scaled_dot_product_attention(projected[0], *cache[..., : t + 1, :])
                    x = x + linear(w, "self_attn.out_proj.", gathered.view(-1))
                    x = x + linear(
                        w, "linear2.", F.gelu(linear(w, "linear1.", norm(w, "norm2", x)), approximate="tanh")
                    )
                written.append(int(linear(last, "", x).argmax()))
            return np.array(written[1:])

        return torch.inference_mode()(run)

    entrants = {OURS: lambda: lambda: write(np.zeros((1, 1), int)), "PyTorch": with_torch}
    return Race(f"A token from a transformer {width} wide, with the cache", entrants, agree, {"PyTorch": 10}, length)


def large_table(rows: int = 200_000, batch: int = 256, steps: int = 2000) -> Race:
    rng, table = np.random.default_rng(0), models.Embedding(rows, 32, seed=0)
    pairs, y = rng.integers(rows, size=(steps * batch, 2)), rng.normal(size=steps * batch).astype(np.float32)
    loss = lambda table, pairs, y: ((table(pairs[:, 0]) * table(pairs[:, 1])).sum(1) - y) ** 2

    def ours() -> Callable[[], Any]:
        options = {"steps": steps, "batch_size": batch, "sampling": "order", "progress": False}
        method = optim.Adam(0.01, eps=1e-12, lazy=True)  # PyTorch adds eps before the correction, so it must not matter
        return lambda: optim.minimize(optim.FiniteSum(loss, pairs, y), table, method, **options).x.weight.numpy()[:99]

    def with_torch() -> Callable[[], Any]:
        import torch

        def run() -> Any:
            twin = torch.nn.Embedding.from_pretrained(torch.tensor(table.weight.numpy()), freeze=False, sparse=True)
            optimizer = torch.optim.SparseAdam(twin.parameters(), 0.01, eps=1e-12)
            for ids, targets in zip(torch.from_numpy(pairs).split(batch), torch.from_numpy(y).split(batch)):
                optimizer.zero_grad()
                loss(twin, ids, targets).mean().backward()
                optimizer.step()
            return twin.weight.detach().numpy()[:99]

        return run

    title, check = f"Lazy Adam on a table of {rows:,} × 32, batch {batch}", lambda answers: agree(answers, 2e-3)
    return Race(title, {OURS: ours, "PyTorch": with_torch}, check, {"PyTorch": 1}, steps, rounds=3)


RACES = {"predict": [predict_images, predict_row], "decoding": [decoding], "lazy": [large_table]}


def costs_around_steps(epochs: int = 3) -> Iterator[Row]:
    X, y, model = images(5000), np.arange(5000) % 10, classifier()
    problem, held = optim.FiniteSum(classified, X[1000:], y[1000:]), optim.FiniteSum(classified, X[:1000], y[:1000])
    options = {"batch_size": 64, "progress": False}
    run = lambda epochs, **more: lambda: optim.minimize(problem, model, optim.Adam(), epochs=epochs, **options, **more)
    bare, longer, watched = run(1), run(1 + epochs), run(epochs, validation=held)
    bare(), watched()
    ratio = seconds(watched) / (seconds(longer) - seconds(bare))
    yield f"{epochs} epochs of a convolutional network with validation, over their steps (target 1.2)", f"{ratio:.2f}"
    X = images(10_000)
    yield (
        "Memory of its `predict` on 10,000 images (target 100 MB)",
        f"{peak_bytes(lambda: model.predict(X)) / 1e6:.0f} MB",
    )


# Fashion-MNIST


def fashion() -> Iterator[Row]:
    """examples/resnet.py, and the same network and recipe in PyTorch, each from the files to the accuracy."""
    if not FASHION.is_dir():
        return
    script = example("resnet")
    with tempfile.TemporaryDirectory() as folder:
        entrants = {OURS: lambda: script["main"](FASHION, Path(folder))["accuracy"]}
        entrants |= {"PyTorch": lambda: resnet_in_torch(script)} if installed("PyTorch") else {}
        for name, train in entrants.items():
            start = time.perf_counter()
            accuracy = train()
            yield (
                f"The residual network on Fashion-MNIST: {name}",
                f"{accuracy:.1%} in {time.perf_counter() - start:.0f} s",
            )


def resnet_in_torch(script: dict[str, Any], width: int = 48, steps: int = 3000, held: int = 2000) -> float:
    import torch
    import torch.nn.functional as F
    from torch import nn

    conv = lambda a, b, size=3, stride=1: nn.Sequential(nn.Conv2d(a, b, size, stride, 1, bias=False), nn.BatchNorm2d(b))
    stem = nn.Sequential(conv(1, width // 2, 4, 2), nn.ReLU(), conv(width // 2, width, 3, 2), nn.ReLU())
    block = nn.Sequential(conv(width, width), nn.ReLU(), conv(width, width))
    head = nn.Sequential(nn.Flatten(), nn.Linear(49 * width, 10))
    mg.random.seed(0)
    torch.manual_seed(0)
    network = loaded(nn.ModuleDict({"stem": stem, "block": block, "head": head}), script["ResNet"](28, width))
    forward = lambda x: head(F.relu((x := stem(x)) + block(x)))
    X, y, X_test, y_test = (torch.tensor(a) for a in script["load"](FASHION))
    X, y, X_test = X.permute(0, 3, 1, 2), y.long(), X_test.permute(0, 3, 1, 2)

    @torch.inference_mode()
    def accuracy(X: Any, y: Any) -> float:
        network.eval()
        hits = torch.cat([forward(batch).argmax(1) for batch in X.split(128)]) == y
        network.train()
        return hits.float().mean().item()

    # PyTorch's own Muon takes no convolutions, and works in bfloat16, which is slow on most CPUs.
    kernels = {p: torch.zeros_like(p) for p in network.parameters() if p.ndim == 4}
    norms = [p for part in (stem, block) for p in part.parameters() if p.ndim == 1]
    adam = torch.optim.Adam([{"params": norms}, {"params": head.parameters()}], fused=True)
    order = torch.cat([held + torch.randperm(len(X) - held) for _ in range(math.ceil(steps * 128 / (len(X) - held)))])
    for k, rows in enumerate(order.split(128)[:steps]):
        factor = min((k + 1) / 20, 1) * (1 - k / steps)
        adam.param_groups[0]["lr"], adam.param_groups[1]["lr"] = 0.02 * factor, 2e-3 * factor
        is_near = (torch.arange(28) - torch.randint(28, (2, len(rows), 1))).abs() < 28 / 8
        batch = X[rows].masked_fill(is_near[0, :, None, :, None] & is_near[1, :, None, None, :], 0)
        network.zero_grad()
        F.cross_entropy(
            forward(batch.contiguous(memory_format=torch.channels_last)), y[rows], label_smoothing=0.1
        ).backward()
        adam.step()
        with torch.no_grad():
            for p, velocity in kernels.items():
                ahead = p.grad.lerp(velocity.lerp_(p.grad, 0.1), 0.9).flatten(1)
                ahead /= ahead.norm()
                for _ in range(5):
                    gram = ahead @ ahead.T
                    ahead = 3.4445 * ahead + (-4.7750 * gram + 2.0315 * gram @ gram) @ ahead
                p -= 0.02 * factor * ahead.view(p.shape)
        if k % ((len(X) - held) // 128) == 0:
            accuracy(X[:held], y[:held])
    return accuracy(X_test, y_test)


COSTS = {"optimizers": optimizers, "epochs": costs_around_steps, "fashion": fashion}
