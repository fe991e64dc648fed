"""The value and gradient of three likelihoods in examples/. Each library runs the same source, with its own NumPy."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

import minigrad as mg
from benchmarks.engine import agree
from benchmarks.harness import OURS, Race
from examples import gaussian_mixture, gaussian_process, negative_binomial


def _loss_in(example: ModuleType, numpy: Any, scipy: Any) -> Callable[..., Any]:
    names = {"np": numpy, "linalg": scipy.linalg, "special": scipy.special, "logsumexp": scipy.special.logsumexp}
    functions = {name: f for name, f in vars(example).items() if getattr(f, "__module__", "") == example.__name__}
    names.update({name: FunctionType(f.__code__, names) for name, f in functions.items()})
    return names["loss"]


def _race(title: str, example: ModuleType, params: Any, *data: np.ndarray, calls: int = 100) -> Race:
    def repeated(call: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            for _ in range(calls):
                value, gradient = call()
            return [value, *([gradient[name] for name in params] if isinstance(params, dict) else [gradient])]

        return run

    def ours() -> Callable[[], Any]:
        compiled = mg.jit(mg.value_and_grad(lambda params: example.loss(params, *data)))
        return repeated(lambda: compiled(params))

    def with_autograd() -> Callable[[], Any]:
        import autograd.numpy
        import autograd.scipy.linalg

        both = autograd.value_and_grad(_loss_in(example, autograd.numpy, autograd.scipy))
        return repeated(lambda: both(params, *data))

    def with_jax() -> Callable[[], Any]:
        import jax.scipy

        jax.config.update("jax_enable_x64", True)
        loss, arrays = _loss_in(example, jax.numpy, jax.scipy), jax.device_put(params)
        compiled = jax.jit(jax.value_and_grad(lambda params: loss(params, *data)))
        return repeated(lambda: jax.block_until_ready(compiled(arrays)))

    entrants = {OURS: ours, "autograd": with_autograd, "JAX jit": with_jax}
    targets = {"autograd": 10.0, "JAX jit": 1.0}
    return Race(f"Value and gradient of {title}", entrants, agree(1e-8, 1e-10), targets, units=calls, rounds=5)


def process(n: int = 100) -> Race:
    title = f"a Gaussian process's likelihood, {n} points"
    return _race(title, gaussian_process, np.array([0.0, 0.0, -2.0]), *gaussian_process.data(n))


def counts(n: int = 500) -> Race:
    title = f"a negative binomial regression, {n:,} rows"
    return _race(title, negative_binomial, negative_binomial.TRUTH + 0.1, *negative_binomial.data(n))


def mixture(n: int = 1000) -> Race:
    title = f"a mixture of 3 Gaussians in the plane, {n:,} points"
    return _race(title, gaussian_mixture, gaussian_mixture.start(), gaussian_mixture.data(n))


RACES = [partial(process, 50), process, counts, mixture]
