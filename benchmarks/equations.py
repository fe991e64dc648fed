"""`odeint` against diffrax and SciPy: the same method, tolerances and output times on each side."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.integrate import solve_ivp

import minigrad as mg
from benchmarks.engine import agree
from benchmarks.harness import OURS, Race

TOLERANCES = {"rtol": 1e-6, "atol": 1e-9}
CALLS = 20


def predators(xp: Any, t: Any, y: Any, p: Any) -> Any:
    return xp.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])


def ring(xp: Any, t: Any, y: Any, p: Any) -> Any:
    """Lorenz's 1996 model, with a forcing too weak for chaos."""
    return (xp.roll(y, -1) - xp.roll(y, 2)) * xp.roll(y, 1) - y + p


def _race(title: str, f: Callable[..., Any], y0: np.ndarray, p: np.ndarray, end: float, gradient: bool) -> Race:
    times = np.linspace(0, end, 50)
    repeated = lambda call: lambda: [call() for _ in range(CALLS)][-1:]

    def ours() -> Callable[[], Any]:
        loss = lambda p: np.mean(mg.odeint(partial(f, np), y0, times, p, **TOLERANCES) ** 2)
        return repeated(partial(mg.jit(mg.grad(loss) if gradient else loss), p))

    def with_diffrax() -> Callable[[], Any]:
        import diffrax
        import jax

        jax.config.update("jax_enable_x64", True)
        term = diffrax.ODETerm(partial(f, jax.numpy))
        options = {"saveat": diffrax.SaveAt(ts=times), "stepsize_controller": diffrax.PIDController(**TOLERANCES)}
        loss = lambda p: (diffrax.diffeqsolve(term, diffrax.Dopri5(), 0, end, None, y0, p, **options).ys ** 2).mean()
        compiled, on_device = jax.jit(jax.grad(loss) if gradient else loss), jax.device_put(p)
        return repeated(lambda: compiled(on_device).block_until_ready())

    def with_scipy() -> Callable[[], Any]:
        solve = lambda: solve_ivp(partial(f, np), (0, end), y0, t_eval=times, args=(p,), **TOLERANCES)
        return repeated(lambda: np.mean(solve().y ** 2))

    entrants = {OURS: ours, "diffrax": with_diffrax} | ({} if gradient else {"SciPy solve_ivp": with_scipy})
    title = f"{'The gradient through' if gradient else 'A solution of'} {title}"
    # At these tolerances each side is within 4e-4 of the true gradient, whose length is 19 for the predators.
    return Race(title, entrants, agree(1e-3, 1e-3 if gradient else 1e-5), {"diffrax": 1.0}, units=CALLS, rounds=5)


def predator_prey(gradient: bool) -> Race:
    return _race("a predator-prey equation", predators, np.ones(2), np.array([1.5, 1, 1, 3]), 10, gradient)


def lorenz(n: int, gradient: bool) -> Race:
    return _race(f"a ring of {n} equations", ring, np.cos(np.arange(n)), np.full(n, 2.0), 10, gradient)


RACES = [partial(race, gradient) for race in (predator_prey, partial(lorenz, 40)) for gradient in (False, True)]
