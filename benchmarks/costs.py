"""Our own costs: the first call, growth with the size of a job, and memory."""

from __future__ import annotations

import subprocess
import sys
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.datasets import make_friedman1

import minigrad as mg
import models
import optim
from benchmarks import solvers
from benchmarks.harness import peak_bytes, seconds


def start() -> Iterator[tuple[str, str]]:
    script = (
        "import time, numpy; t = time.perf_counter(); import minigrad, optim, models; print(time.perf_counter() - t)"
    )
    times = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3)]
    yield "Importing the three packages, beyond NumPy", f"{min(times):.2f} s"
    X = np.random.default_rng(0).standard_normal((200, 5))
    problem = optim.FiniteSum(lambda w, X, y: optim.losses.logistic(X @ w, y), X, X[:, 0] > 0)
    run = partial(optim.minimize, problem, np.zeros(5), optim.Adam(), steps=1, batch_size=20, jit=True, progress=False)
    best = min(timeit.repeat(run, number=1, repeat=20))
    yield "A second `minimize` of one compiled step on a small problem (target 5 ms)", f"{best * 1e3:.1f} ms"


def _chain(x: Any, length: int) -> Any:
    for _ in range(length):
        x = np.tanh(x - x.mean())
    return x.sum()


def _mlp_epoch(rows: int) -> Callable[[], Any]:
    X = np.random.default_rng(0).standard_normal((rows, 64), np.float32)
    problem = optim.FiniteSum(lambda m, X, y: optim.losses.cross_entropy(m(X), y), X, X[:, :10].argmax(1))
    return partial(optim.minimize, problem, models.MLP([64, 64, 10], seed=0), optim.Adam(), epochs=3, progress=False)


def _saga(X: Any, y: np.ndarray) -> Callable[[], Any]:
    return partial(solvers.minimized, X, y, optim.SAGA(), epochs=5)


def growth() -> Iterator[tuple[str, str]]:
    x = np.linspace(-1, 1, 8)
    jobs: dict[str, Callable[[int], Callable[[], Any]]] = {
        "rows, MLP training (1e5 to 1e6)": lambda k: _mlp_epoch(100_000 * k),
        "rows, dense SAGA (1e5 to 1e6)": lambda k: _saga(*solvers.dense_data(100_000 * k)),
        "rows, sparse SAGA (5e4 to 5e5)": lambda k: _saga(*solvers.sparse_data(50_000 * k)),
        "graph, eager gradient (8,000 to 80,000 ops)": lambda k: partial(mg.grad(_chain), x, 2000 * k),
        "graph, tracing and planning (800 to 8,000 ops)": lambda k: lambda: mg.jit(mg.grad(_chain), 1)(x, 200 * k),
    }
    for name, job in jobs.items():
        times = []
        for run in map(job, (1, 10)):
            run()
            times.append(min(seconds(run) for _ in range(3)))
        yield f"Time at ten times the {name}", f"{times[1] / times[0]:.1f}× ({times[0]:.2f} s to {times[1]:.2f} s)"


def memory() -> Iterator[tuple[str, str]]:
    X, y = make_friedman1(200_000, noise=1.0, random_state=0)
    jobs = {
        "MLP training on 256 MB of data": lambda: _mlp_epoch(1_000_000),
        "SAGA on 1e6 rows, 800 MB of data": lambda: _saga(*solvers.dense_data(1_000_000)),
        "KernelRegressor() on 200,000 rows (target 2 GB)": lambda: partial(models.KernelRegressor().fit, X, y),
    }
    for name, job in jobs.items():
        yield f"Peak memory beyond the data, {name}", f"{peak_bytes(job()) / 1e6:.0f} MB"
