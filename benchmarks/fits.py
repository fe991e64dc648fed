"""Whole calls of the searches against SciPy, with default arguments and new data at each call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.optimize
from scipy.integrate import solve_ivp

import minigrad as mg
import optim
from benchmarks.harness import OURS, Race

T = np.linspace(-5, 5, 60)
START = [2.0, 0.0, 1.0, 0.0]


def peak(t: Any, height: Any, centre: Any, width: Any, floor: Any) -> Any:
    return height * np.exp(-((t - centre) ** 2) / (2 * width**2)) + floor


def peaks(count: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    truth = rng.uniform([2, -0.5, 0.8, 0], [4, 0.5, 1.5, 1], (count, 4))
    return peak(T, *truth.T[:, :, None]) + 0.05 * rng.standard_normal((count, T.size))


def on_each(call: Callable[[np.ndarray], Any], samples: np.ndarray) -> Callable[[], Callable[[], np.ndarray]]:
    return lambda: lambda: np.array([call(sample) for sample in samples])


def agree(answers: dict[str, np.ndarray]) -> None:
    """On the samples that both have fitted."""
    ours, theirs = answers.values()
    np.testing.assert_allclose(ours[: len(theirs)], theirs, rtol=1e-3, atol=1e-4)


def by_curve_fit(y: np.ndarray) -> np.ndarray:
    return scipy.optimize.curve_fit(peak, T, y, START)[0]


def curve_fit() -> Race:
    fit = lambda y: optim.minimize(optim.LeastSquares(lambda p, t, y: peak(t, *p) - y, T, y), START).x
    entrants = {OURS: on_each(fit, peaks(200)), "SciPy curve_fit": on_each(by_curve_fit, peaks(200))}
    return Race("A curve fit, 4 parameters and 60 points", entrants, agree, {"SciPy curve_fit": 2.0}, 200, rounds=5)


def batched_fits() -> Race:
    Y = peaks(5000)
    fit_all = mg.jit(mg.vmap(lambda y: optim.solve(lambda p, y: peak(T, *p) - y, START, y).x))
    entrants = {OURS: lambda: partial(fit_all, Y), "SciPy curve_fit": on_each(by_curve_fit, Y[:200])}
    units = {OURS: len(Y), "SciPy curve_fit": 200}
    return Race("5,000 of them under jit(vmap(solve))", entrants, agree, {"SciPy curve_fit": 20.0}, units, rounds=5)


def plain_function(has_new_data: bool) -> Race:
    """Its data can change only by way of its closure. If it has none, the start changes."""
    if has_new_data:
        title, samples = "minimize of a plain function of 4 numbers, closed over new data", peaks(50)
        call = lambda minimize, y: minimize(lambda p: np.sum((peak(T, *p) - y) ** 2), START).x
    else:
        title, samples = "minimize of a plain function of 4 numbers", np.random.default_rng(0).random((50, 4))
        call = lambda minimize, x0: (
            minimize(lambda x: np.sum(100 * np.square(x[1:] - x[:-1] ** 2) + (1 - x[:-1]) ** 2), x0).x
        )
    entrants = {OURS: partial(call, optim.minimize), "SciPy minimize": partial(call, scipy.optimize.minimize)}
    entrants = {name: on_each(one, samples) for name, one in entrants.items()}
    return Race(title, entrants, agree, {"SciPy minimize": 10.0}, len(samples), rounds=5)


def through_odeint() -> Race:
    times, y0, start = np.linspace(0, 10, 40), np.ones(2), np.array([1.3, 0.9, 1.1, 2.7])
    slopes = lambda t, y, p: np.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])
    by_scipy = lambda p: solve_ivp(slopes, (0, 10), y0, t_eval=times, args=(p,), rtol=1e-6, atol=1e-9).y.T
    data = by_scipy([1.5, 1, 1, 3]) + 0.05 * np.random.default_rng(0).standard_normal((12, 40, 2))

    residual = lambda p, t, Y: mg.odeint(slopes, y0, t, p) - Y
    ours = lambda Y: optim.minimize(optim.LeastSquares(residual, times, Y), start).x
    theirs = lambda Y: scipy.optimize.least_squares(lambda p: (by_scipy(p) - Y).ravel(), start).x
    entrants = {OURS: on_each(ours, data), "SciPy least_squares": on_each(theirs, data[:2])}
    units = {OURS: len(data), "SciPy least_squares": 2}
    return Race("A fit of 4 parameters through odeint", entrants, agree, {"SciPy least_squares": 10.0}, units, rounds=5)


RACES = [curve_fit, batched_fits, partial(plain_function, False), partial(plain_function, True), through_odeint]
