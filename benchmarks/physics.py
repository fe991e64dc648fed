"""Time to accuracy on the heat equation of examples/pinn.py: `python -m benchmarks.physics [METHOD ...]`.

A 2-16-16-1 network in float64 is fitted on fixed points, with default arguments. The error is the largest on a grid.
Times are the processor's, include compiling, and leave out measuring the error.
"""

import sys
import time
import warnings

import numpy as np

import minigrad as mg
import models
import optim
from examples import pinn

POINTS, SECONDS = 500, 30
ERRORS = (1e-2, 1e-3, 1e-4, 2e-5)
METHODS = {  # each with the steps between two looks at the error
    "Adam": (lambda: optim.Adam(optim.schedules.cosine(1e-2, 30_000)), 500),
    "LBFGS": (lambda: optim.LBFGS(), 100),
    "BFGS": (lambda: optim.BFGS(), 50),
    "LevenbergMarquardt": (lambda: optim.LevenbergMarquardt(), 5),
}
TIMES, PLACES = np.meshgrid(np.linspace(0, 1, 41), np.linspace(0, 1, 101))


def residual(network, t, x):
    in_time = mg.grad(pinn.temperature, 1)(network, t, x)
    return in_time - pinn.KAPPA * mg.grad(mg.grad(pinn.temperature, 2), 2)(network, t, x)


def error(network):
    with mg.no_grad():
        solution = mg.vmap(pinn.temperature, (None, 0, 0))(network, TIMES.ravel(), PLACES.ravel())
    return np.abs(solution - pinn.exact(TIMES, PLACES).ravel()).max()


def time_to_accuracy(method, period, seed=0):
    """The seconds and the steps after which the error was first below each of ERRORS, and the least error."""
    problem = optim.LeastSquares(mg.vmap(residual, (None, 0, 0)), *np.random.default_rng(seed).random((2, POINTS)))
    network = models.MLP([2, 16, 16, 1], "tanh", seed=seed, dtype=np.float64)
    reached, errors, began = {}, [], time.process_time()

    def look(result):
        nonlocal began
        now = time.process_time()
        errors.append(error(result.x))
        reached.update(
            {goal: (now - began, result.steps) for goal in ERRORS if errors[-1] < goal and goal not in reached}
        )
        is_over = now - began > SECONDS or len(reached) == len(ERRORS)
        began += time.process_time() - now
        return is_over

    batch = {"batch_size": POINTS} if isinstance(method, optim.Adam) else {}
    with warnings.catch_warnings(action="ignore", category=optim.ConvergenceWarning):
        optim.minimize(problem, network, method, steps=30_000, record=range(0, 30_001, period), callback=look, **batch)
    return reached, min(errors)


if __name__ == "__main__":
    for name in sys.argv[1:] or METHODS:
        make, period = METHODS[name]
        reached, least = time_to_accuracy(make(), period)
        cells = [f"{goal:g} after {seconds:.1f} s ({steps} steps)" for goal, (seconds, steps) in reached.items()]
        print(f"{name}: {'; '.join(cells)}; least error {least:.1e}", flush=True)
