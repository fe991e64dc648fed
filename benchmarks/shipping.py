"""The latency of one row through a network, here and in onnxruntime."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import minigrad as mg
import models
from benchmarks.engine import agree
from benchmarks.harness import OURS, Race

CALLS = 2000


def convolutional() -> models.Module:
    block = lambda n_in, n_out: [models.Conv(n_in, n_out, (3, 3), padding="same"), mg.relu, models.MaxPool((2, 2))]
    return models.Sequential(*block(1, 8), *block(8, 16), models.Flatten(), models.Linear(7 * 7 * 16, 10))


def latency(title: str, make: Callable[[], models.Module], shape: tuple[int, ...]) -> Race:
    network, row = make(), np.random.default_rng(0).random((1, *shape), np.float32)
    repeated = lambda call: lambda: [call() for _ in range(CALLS)][-1:]

    def with_onnxruntime() -> Callable[[], Any]:
        import onnxruntime

        session = onnxruntime.InferenceSession(mg.to_onnx(network, row).SerializeToString())
        return repeated(lambda: session.run(None, {"x": row})[0])

    entrants = {OURS: lambda: repeated(lambda: network.predict(row)), "onnxruntime": with_onnxruntime}
    return Race(f"One row through {title}", entrants, agree(1e-4, 1e-5), units=CALLS, rounds=5)


RACES = [
    partial(latency, "a 64-64-10 network", lambda: models.MLP([64, 64, 10]), (64,)),
    partial(latency, "two convolutions on a 28 × 28 image", convolutional, (28, 28, 1)),
]
