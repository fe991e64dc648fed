"""A physics-informed network (Raissi et al., 2019) that solves the heat equation from the equation alone.

A rod of length 1 has cold ends, and its temperature u(t, x) obeys ∂u/∂t = κ ∂²u/∂x². The loss is how far the network's
own derivatives miss that law at random points, so its gradient is a third derivative.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
import models
import optim

KAPPA = 0.05


def exact(t, x):
    """The solution, in which fine ripples fade faster. The network sees it only at t = 0."""
    return sum(np.exp(-KAPPA * (k * np.pi) ** 2 * t) * np.sin(k * np.pi * x) / k**0.5 for k in (1, 3))


def temperature(network, t, x):
    """u at one point, in a form that meets the conditions at the start and at both ends whatever the network says."""
    return exact(0, x) + t * x * (1 - x) * 10 * network(mg.stack([2 * t - 1, 4 * x - 2]))[0]


def squared_residual(network, t, x):
    in_time = mg.grad(temperature, 1)(network, t, x)
    curvature = mg.grad(mg.grad(temperature, 2), 2)(network, t, x)
    return (in_time - KAPPA * curvature) ** 2


def main(out=Path("out"), width=32, steps=10_000):
    problem = optim.Stream(
        mg.vmap(squared_residual, in_axes=(None, 0, 0)),
        lambda rng, n: tuple(rng.random((2, n), np.float32)),
    )
    result = optim.minimize(
        problem,
        models.MLP([2, width, width, 1], "tanh", seed=0),
        optim.Adam(optim.schedules.cosine(1e-2, steps)),
        steps=steps,
        batch_size=128,
        seed=0,
    )
    times, places = np.linspace(0, 1, 41), np.linspace(0, 1, 101)
    with mg.no_grad():
        solution = mg.vmap(lambda t: mg.vmap(lambda x: temperature(result.x, t, x))(places))(times)
    truth = exact(times[:, None], places)
    error = np.abs(solution - truth).max()
    print(f"largest error: {error:.1e}, for temperatures of up to {truth.max():.2f}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    result.plot(left).set(ylabel="mean squared residual")
    for i in (0, 4, 12, 40):
        (line,) = right.plot(places, truth[i], linewidth=0.8, label=f"t = {times[i]:.1f}")
        right.plot(places[::4], solution[i, ::4], ".", color=line.get_color())
    right.set(xlabel="x", ylabel="temperature", title="The network (dots) and the exact solution")
    right.legend()
    out.mkdir(exist_ok=True)
    figure.savefig(out / "pinn.png")
    return {"error": error}


if __name__ == "__main__":
    main()
