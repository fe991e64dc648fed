"""The engine alone: one fused loop, and the cost of an eager op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import minigrad as mg
from benchmarks.harness import OURS, Race

FORMULAS = {
    "tanh(x)·exp(−x²) + log1p(x²)": lambda xp, x: xp.tanh(x) * xp.exp(-(x**2)) + xp.log1p(x**2),
    "log(1 + x²)·tanh(x) + √(1 + exp(x))": lambda xp, x: xp.log(1 + x * x) * xp.tanh(x) + xp.sqrt(1 + xp.exp(x)),
    "exp(−√(1 + x²)) / log(3 + tanh(x))": lambda xp, x: xp.exp(-xp.sqrt(1 + x * x)) / xp.log(3 + xp.tanh(x)),
}


def agree(rtol: float, atol: float) -> Callable[[dict[str, Any]], None]:
    def check(answers: dict[str, Any]) -> None:
        for name, answer in answers.items():
            for theirs, ours in zip(answer, answers[OURS], strict=True):
                np.testing.assert_allclose(np.asarray(theirs), ours, rtol=rtol, atol=atol, err_msg=name)

    return check


def repeated(call: Callable[[], Any], calls: int) -> Callable[[], Any]:
    def run() -> Any:
        for _ in range(calls):
            answer = call()
        return answer

    return run


def fused(dtype: type, formula: str, size: int = 2_000_000, calls: int = 20) -> Race:
    x = np.random.default_rng(0).standard_normal(size).astype(dtype)

    def f(x: Any, xp: Any = np) -> Any:
        return xp.sum(FORMULAS[formula](xp, x))

    def ours() -> Callable[[], Any]:
        compiled = mg.jit(mg.value_and_grad(f))
        return repeated(lambda: compiled(x), calls)

    def with_torch() -> Callable[[], Any]:
        import torch

        tensor = torch.tensor(x, requires_grad=True)
        return repeated(lambda: ((y := f(tensor, torch)).item(), torch.autograd.grad(y, tensor)[0]), calls)

    def with_jax() -> Callable[[], Any]:
        import jax

        jax.config.update("jax_enable_x64", dtype == np.float64)
        compiled, array = jax.jit(jax.value_and_grad(lambda x: f(x, jax.numpy))), jax.numpy.asarray(x)
        return repeated(lambda: jax.block_until_ready(compiled(array)), calls)

    tolerance = 1e-4 if dtype == np.float32 else 1e-12
    return Race(
        f"Value and gradient of Σ {formula}, {size:,} {dtype.__name__}",
        {OURS: ours, "PyTorch": with_torch, "JAX jit": with_jax},
        agree(tolerance, tolerance / 10),
        {"JAX jit": 2 if dtype == np.float32 else 1},
        units=calls,
    )


def eager(ops: int = 3000, calls: int = 20) -> Race:
    start = np.linspace(-1, 1, 8)

    def chain(x: Any, xp: Any) -> Any:
        y = x
        for _ in range(ops // 3):
            y = xp.tanh(y * 0.9 + x)
        return y.sum()

    def by_backward(new: Callable[[], Any], xp: Any) -> Callable[[], Any]:
        def run() -> Any:
            x = new()
            for _ in range(calls):
                x.grad = None
                chain(x, xp).backward()
            return [x.grad]

        return run

    def with_torch() -> Callable[[], Any]:
        import torch

        return by_backward(lambda: torch.tensor(start, requires_grad=True), torch)

    def with_autograd() -> Callable[[], Any]:
        import autograd
        import autograd.numpy as anp

        return lambda: [autograd.grad(chain)(start, anp) for _ in range(calls)][-1:]

    return Race(
        f"Eager forward and backward, {ops:,} ops on 8 numbers; an op",
        {
            OURS: lambda: by_backward(lambda: mg.Tensor(start, requires_grad=True), mg),
            "PyTorch": with_torch,
            "autograd": with_autograd,
        },
        agree(1e-10, 0),
        {"PyTorch": 1},
        units=ops * calls,
    )
