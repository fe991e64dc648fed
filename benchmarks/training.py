"""Training steps of the models of `kinds.py`. All entrants start from the same weights and take the rows in order."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from statistics import geometric_mean
from typing import Any

import numpy as np

from benchmarks import dialects, kinds, more_kinds
from benchmarks.harness import OURS, Race, installed, with_flag
from benchmarks.kinds import Model

GROUPS = {
    "kinds": kinds.KINDS,
    "weak": more_kinds.WEAK,
    "profiled": more_kinds.PROFILED,
    "unseen": more_kinds.SET_ASIDE,
}
KINDS = {name: kind for group in GROUPS.values() for name, kind in group.items()}
RATES = {"Adam": 1e-3, "SGD": 0.1}
SECONDS = 0.3  # of a timed run; each entrant does as many steps as fill it
# torch.compile takes no second derivatives and no built-in GRU, and would unroll the loop of RK4 for minutes.
# The others race it at one shape. For convolutions that is the last: on one channel, its backward pass never returns.
COMPILES = {"conv": 2, "transformer": 0, "gelu": 0, "sin": 0, "tables": 0, "vmap": 0}
Run = Callable[[], np.ndarray]  # it returns the first weight


def batch_of(model: Model) -> int:
    return int(re.findall(r"batch (\d+)", model.title)[0])


def ours(model: Model) -> Callable[[int], Run]:
    import optim

    problem = optim.FiniteSum(partial(model.loss, dialects.minigrad()), model.X, model.y)
    method = getattr(optim, model.rule)(RATES[model.rule])
    options = {"batch_size": batch_of(model), "sampling": "order", "jit": True, "progress": False}
    return lambda steps: lambda: optim.minimize(problem, model.weights, method, steps=steps, **options).x[0]


def with_jax(model: Model) -> Callable[[int], Run]:
    import jax
    import optax

    jax.config.update("jax_enable_x64", False)
    X, y = (jax.numpy.asarray(a.reshape(-1, batch_of(model), *a.shape[1:])) for a in (model.X, model.y))
    rule, f = getattr(optax, model.rule.lower())(RATES[model.rule]), dialects.jax()

    @jax.jit
    def train(weights: Any, X: Any, y: Any, steps: Any) -> Any:
        def step(k: Any, state: Any) -> Any:
            gradient = jax.grad(lambda w: model.loss(f, w, X[k % len(X)], y[k % len(X)]).mean())(state[0])
            updates, moments = rule.update(gradient, state[1])
            return optax.apply_updates(state[0], updates), moments

        return jax.lax.fori_loop(0, steps, step, (weights, rule.init(weights)))[0]  # a scan of any length

    weights = [jax.numpy.asarray(w) for w in model.weights]
    return lambda steps: lambda: np.asarray(train(weights, X, y, steps)[0])


def with_torch(model: Model, compiled: bool = False) -> Callable[[int], Run]:
    import torch

    f, X, y = dialects.torch(), *(torch.tensor(a).split(batch_of(model)) for a in (model.X, model.y))
    if compiled:  # it takes no sparse gradients
        f.rows = lambda table, i: table[i]
    loss = lambda w, X, y: model.loss(f, w, X, y).mean()
    loss = torch.compile(loss, dynamic=False) if compiled else loss

    def leaf(w: np.ndarray) -> Any:
        """A window's weights lie in memory as PyTorch wants them for channels last."""
        x = torch.tensor(np.moveaxis(w, 3, 0).copy()).permute(1, 2, 3, 0) if w.ndim == 4 else torch.tensor(w)
        return x.requires_grad_()

    def run(steps: int) -> np.ndarray:
        weights = [*map(leaf, model.weights)]
        optimizer = getattr(torch.optim, model.rule)(weights, RATES[model.rule], fused=model.rule == "Adam")
        for k in range(steps):
            optimizer.zero_grad()
            loss(weights, X[k % len(X)], y[k % len(X)]).backward()
            optimizer.step()
        return weights[0].detach().numpy()

    return lambda steps: partial(run, steps)


ENTRANTS = {
    OURS: ours,
    "JAX scan": with_jax,
    "PyTorch": with_torch,
    "PyTorch compile": partial(with_torch, compiled=True),
}


def _steps_in(seconds: float, run_of: Callable[[int], Run]) -> int:
    steps, spent = 1, 0.0
    while spent < seconds / 4:
        steps, start = 2 * steps, time.perf_counter()
        run_of(steps)()
        spent = time.perf_counter() - start
    return max(2, round(steps * seconds / spent))


@cache
def _jax_runs(kind: str, shape: int) -> Callable[[int], Run]:
    _, build, shapes = KINDS[kind]
    return with_jax(build(*shapes[shape]))


def _run_jax(kind: str, shape: int, steps: int) -> np.ndarray:
    return _jax_runs(kind, shape)(steps)()


def race(kind: str, shape: int, names: tuple[str, ...] = (OURS, "JAX scan", "JAX flag", "PyTorch")) -> Race:
    target, build, shapes = KINDS[kind]
    model = build(*shapes[shape])
    entrants = ENTRANTS | {"JAX flag": lambda _: partial(with_flag, _run_jax, kind, shape)}
    runs = {name: entrants[name](model) for name in names if installed(name)}
    after = {name: run_of(5)() for name, run_of in runs.items()}  # rounding differences grow along a run
    for name, weights in after.items():
        moved = np.linalg.norm(after[OURS] - model.weights[0])
        assert np.linalg.norm(weights - after[OURS]) < 0.02 * moved, f"{name} trained to other weights"
    steps = {name: _steps_in(SECONDS, run_of) for name, run_of in runs.items()}
    steps[OURS] = _steps_in(3 * SECONDS, runs[OURS])  # our time includes tracing and the history's two passes
    timed = {name: lambda name=name: runs[name](steps[name]) for name in names}
    targets, kind = (dict.fromkeys(names[1:], target), kind) if len(names) > 2 else ({}, "")
    return Race(model.title, timed, lambda _: None, targets, steps, 3, kind, model.multiplications)


def first_calls() -> Iterator[tuple[str, str]]:
    """The first five steps in a new process, after the imports: with an empty kernel cache, a full one, and in JAX."""
    if not installed("JAX"):
        return
    ratios = []
    for kind in kinds.KINDS:
        with tempfile.TemporaryDirectory() as folder:
            command, environment = [sys.executable, "-m", __name__, kind], {**os.environ, "MINIGRAD_CACHE_DIR": folder}
            seconds = lambda name: float(subprocess.check_output([*command, name], env=environment))  # noqa: B023
            cold, warm, theirs = map(seconds, [OURS, OURS, "JAX scan"])
        ratios.append((theirs / cold, theirs / warm))
        yield f"First call, {kind}: empty cache, disk cache, JAX", f"{cold:.2f} s, {warm:.2f} s, {theirs:.2f} s"
    cold, warm = map(geometric_mean, zip(*ratios))
    yield "JAX's first call over ours, geometric mean (targets 1× and 5×)", f"{cold:.2f}× and {warm:.2f}×"


if __name__ == "__main__":
    _, build, shapes = KINDS[sys.argv[1]]
    run = ENTRANTS[sys.argv[2]](build(*shapes[0]))(5)
    start = time.perf_counter()
    run()
    print(time.perf_counter() - start)
