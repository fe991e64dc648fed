"""Long loops on a few numbers: a likelihood's value and gradient through `scan`, and an adaptive solver."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import minigrad as mg
from benchmarks.engine import agree, repeated
from benchmarks.harness import OURS, Race, with_flag


class Recursion(NamedTuple):
    """`step(xp, parameters, state, y)` gives the next state, and a term of the loss."""

    title: str
    step: Callable[..., tuple[Any, Any]]
    parameters: np.ndarray
    start: list[np.ndarray]
    data: np.ndarray


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape)


def _runge_kutta(field: Callable[[Any], Any], x: Any, h: float) -> Any:
    a = field(x)
    b = field(x + h / 2 * a)
    c = field(x + h / 2 * b)
    return x + h / 6 * (a + 2 * b + 2 * c + field(x + h * c))


def _predators(xp: Any, p: Any, x: Any) -> Any:
    return xp.stack([p[0] * x[0] - p[1] * x[0] * x[1], p[2] * x[0] * x[1] - p[3] * x[1]])


def _pendulum(xp: Any, p: Any, x: Any) -> Any:
    return xp.stack([x[1], -p[0] * xp.sin(x[0]) - p[1] * x[1]])


def equation(title: str, field: Callable[..., Any], parameters: list[float], length: int) -> Recursion:
    def step(xp: Any, p: Any, state: Any, y: Any) -> Any:
        x = _runge_kutta(partial(field, xp, p), state[0], 0.01)
        return [x], xp.sum((x - y) ** 2)

    return Recursion(f"RK4 of {title}", step, np.array(parameters), [np.array([1.0, 0.5])], _noise(length, 2))


def garch(length: int) -> Recursion:
    def step(xp: Any, p: Any, state: Any, y: Any) -> Any:
        (variance,) = state
        return [p[0] + p[1] * y * y + p[2] * variance], xp.log(variance) + y * y / variance

    return Recursion("GARCH(1, 1)", step, np.array([0.1, 0.1, 0.8]), [np.array(1.0)], _noise(length))


def smoothing(length: int) -> Recursion:
    def step(xp: Any, p: Any, state: Any, y: Any) -> Any:
        level, trend = state
        error = y - level - trend
        return [level + trend + p[0] * error, p[2] * trend + p[1] * error], error * error

    return Recursion("Holt's smoothing", step, np.array([0.3, 0.1, 0.9]), [np.array(0.0)] * 2, _noise(length))


def kalman(n: int, m: int, length: int) -> Recursion:
    look = _noise(m, n)

    def step(xp: Any, move: Any, state: Any, y: Any) -> Any:
        mean, cov = move @ state[0], move @ state[1] @ move.T + np.eye(n)
        error, spread = y - look @ mean, look @ cov @ look.T + np.eye(m)
        gain = xp.solve(spread, look @ cov).T
        loss = xp.sum(error * xp.solve(spread, error)) + xp.log(xp.det(spread))
        return [mean + gain @ error, cov - gain @ look @ cov], loss

    title = f"a Kalman filter of {n} states and {m} observations"
    return Recursion(title, step, _noise(n, n) / (2 * n**0.5), [np.zeros(n), np.eye(n)], _noise(length, m))


def recurrent(n: int, length: int) -> Recursion:
    def step(xp: Any, w: Any, state: Any, y: Any) -> Any:
        h = xp.tanh(w @ state[0] + y)
        return [h], xp.sum(h * h)

    return Recursion(f"a recurrence of {n} tanh units", step, _noise(n, n) / n, [np.zeros(n)], _noise(length, n))


def _loss(model: Recursion, numpy: Any, scan: Any, parameters: Any, data: Any) -> Any:
    names = {name: getattr(numpy, name) for name in ("stack", "sum", "sin", "log", "tanh")}
    xp = SimpleNamespace(**names, solve=numpy.linalg.solve, det=numpy.linalg.det)
    return scan(partial(model.step, xp, parameters), model.start, data)[1].sum()


def ours(model: Recursion) -> Callable[[], Any]:
    return partial(mg.jit(mg.value_and_grad(partial(_loss, model, np, mg.scan))), model.parameters, model.data)


def with_jax(model: Recursion) -> Callable[[], Any]:
    import jax

    jax.config.update("jax_enable_x64", True)
    both = jax.jit(jax.value_and_grad(partial(_loss, model, jax.numpy, jax.lax.scan)))
    arrays = jax.device_put((model.parameters, model.data))
    return lambda: jax.block_until_ready(both(*arrays))


def with_casadi(model: Recursion) -> Callable[[], Any]:
    """One iteration as scalar expressions, repeated by `mapaccum` in CasADi's virtual machine."""
    import casadi as ca

    symbols = lambda x: ca.SX.sym("x", *(x.shape or (1,)))
    xp = SimpleNamespace(stack=ca.vcat, sum=ca.sum1, sin=ca.sin, log=ca.log, tanh=ca.tanh, solve=ca.solve, det=ca.det)
    p, state, y = symbols(model.parameters), [*map(symbols, model.start)], symbols(model.data[0])
    new, term = model.step(xp, p, state, y)
    step = ca.Function("step", [ca.veccat(*state), y, p], [ca.veccat(*new), term])
    parameters, length = ca.MX.sym("p", *p.shape), len(model.data)
    start, data = ca.veccat(*map(ca.DM, model.start)), model.data.reshape(length, -1).T
    loss = ca.sum2(step.mapaccum(length)(start, data, ca.repmat(parameters, 1, length))[1])
    both = ca.Function("both", [parameters], [loss, ca.gradient(loss, parameters)])
    return lambda: [np.squeeze(x.full()) for x in both(model.parameters)]


ENTRANTS = {OURS: ours, "JAX scan": with_jax, "CasADi": with_casadi}


@cache
def _jax_call(name: str) -> Callable[[], Any]:
    return with_jax(MODELS[name]())


def _run_jax(name: str, calls: int) -> list[np.ndarray]:
    return [*map(np.asarray, repeated(_jax_call(name), calls)())]


def race(name: str, calls: int = 300) -> Race:
    built = MODELS[name]()
    entrants = {entrant: lambda f=f: repeated(f(built), calls) for entrant, f in ENTRANTS.items()}
    entrants["JAX flag"] = partial(with_flag, _run_jax, name, calls)
    title = f"Value and gradient through {built.title}, {len(built.data):,} iterations"
    return Race(title, entrants, agree(1e-8, 1e-10), {"JAX flag": 1.5}, units=calls, rounds=5)


MODELS = {
    "predators": partial(equation, "predators and prey", _predators, [1.5, 1, 1, 3], 2000),
    "pendulum": partial(equation, "a pendulum", _pendulum, [9.8, 0.1], 1000),
    "garch": partial(garch, 5000),
    "smoothing": partial(smoothing, 10_000),
    "kalman2": partial(kalman, 2, 1, 1000),
    "kalman4": partial(kalman, 4, 2, 500),
    "recurrent": partial(recurrent, 8, 2000),
}
RACES = [partial(race, name) for name in MODELS]
