"""Data beyond memory: a long stream, a Dask fit on more than its workers can hold, and the traffic of a round."""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import models
import optim
from benchmarks.harness import peak_bytes

WORKER_BYTES = 10**9


def scale() -> Iterator[tuple[str, str]]:
    yield from _stream()
    if not (importlib.util.find_spec("dask") and importlib.util.find_spec("distributed")):
        yield "Dask", "skipped: dask and distributed are not installed"
        return
    from distributed import Client, LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, memory_limit=WORKER_BYTES, **local)
    with cluster, Client(cluster) as client:
        yield from _beyond_memory(client)
        yield from _rounds()


def _stream() -> Iterator[tuple[str, str]]:
    truth = np.linspace(-1, 1, 10)

    def chunks(rows: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        rng = np.random.default_rng(0)
        for _ in range(rows // 50_000):
            X = rng.uniform(-1, 1, (50_000, 10))
            yield X, X @ truth + rng.standard_normal(50_000)

    def fit(rows: int) -> None:
        stream = optim.Stream(lambda w, X, y: optim.losses.squared(X @ w, y), chunks(rows))
        result = optim.minimize(stream, np.zeros(10), optim.Averaged(optim.SGD(0.05)), batch_size=10, progress=False)
        # Averaged SGD is statistically efficient, and so each coefficient has a variance of about 3/n.
        assert result.steps * 10 == rows and np.abs(result.x - truth).max() < 5 * np.sqrt(3 / rows)

    fit(10**6)  # compiles
    for power in (6, 8):
        start = time.perf_counter()
        peak = peak_bytes(partial(fit, 10**power))
        what = f"Peak memory, a stream of 1e{power} rows ({88 * 10**power / 1e9:.2g} GB)"
        yield what, f"{peak / 1e6:.0f} MB, in {time.perf_counter() - start:.1f} s"


def _beyond_memory(client: Any) -> Iterator[tuple[str, str]]:
    import dask.array as da

    n, truth, rng = 7_500_000, np.linspace(-1, 1, 50), da.random.default_rng(0)
    X = rng.uniform(-1, 1, (n, 50), chunks=(100_000, 50))
    y = X @ truth + rng.logistic(size=n, chunks=100_000) > 0
    start = time.perf_counter()
    model = models.LogisticRegression()
    held = peak_bytes(partial(model.fit, X, y))
    seconds, error = time.perf_counter() - start, np.abs(model.coef_[0] - truth).max()
    assert model.result_.success and error < 0.01
    peak = max(client.run(lambda dask_worker: max(dask_worker.monitor.quantities["memory"])).values())
    yield (
        f"LogisticRegression on {X.nbytes / 1e9:.0f} GB in Dask, two workers of {WORKER_BYTES / 1e9:.0f} GB",
        f"{seconds:.0f} s, coefficients within {error:.3f}; at most {peak / 1e6:.0f} MB in a worker, "
        f"and {held / 1e6:.0f} MB of new memory in the client",
    )


def _rounds() -> Iterator[tuple[str, str]]:
    import dask.array as da
    import psutil  # comes with distributed

    rng = da.random.default_rng(0)
    X = rng.standard_normal((32_000, 784), chunks=(8_000, 784)).astype(np.float32)
    y = rng.integers(10, size=32_000, chunks=8_000)
    linear = optim.LinearSum(optim.losses.logistic, X, y % 2)
    network = optim.FiniteSum(lambda model, X, y: optim.losses.cross_entropy(model(X), y), X, y)
    mlp = models.MLP([784, 64, 10], seed=0)
    jobs = {
        "GD, 784 parameters (3 kB)": (linear, np.zeros(784, np.float32), optim.GD(0.1)),
        "GD, 50,890 parameters (204 kB)": (network, mlp, optim.GD(0.1)),
        "LocalSGD(SGD), 50,890 parameters": (network, mlp, optim.LocalSGD(optim.SGD(1e-3), 100)),
        "LocalSGD(Adam), 50,890 parameters": (network, mlp, optim.LocalSGD(optim.Adam(), 100)),
    }
    for name, job in jobs.items():
        marks: list[tuple[int, float]] = []
        mark = lambda result, marks=marks: marks.append((psutil.net_io_counters().bytes_sent, time.perf_counter()))
        optim.minimize(*job, steps=40, tol=0, record=[10, 40], callback=mark, progress=False)
        sent, seconds = np.subtract(marks[2], marks[1]) / 30
        yield f"A round on 100 MB in 4 chunks, {name}", f"{sent / 1e3:,.0f} kB sent, {seconds * 1e3:.0f} ms"
