"""Fit the Lotka-Volterra equations to noisy counts of hares and lynxes, by differentiating through the solver.

The reference is SciPy's `least_squares` over `solve_ivp`, with finite differences.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import minigrad as mg
import optim

NAMES = "birth", "predation", "conversion", "death", "first hares", "first lynxes"
TRUTH = np.array([0.55, 0.028, 0.026, 0.84, 30.0, 4.0])
GUESS = np.array([0.5, 0.025, 0.025, 0.8, 25.0, 5.0])
YEARS = np.arange(21.0)
TOLERANCES = {"rtol": 1e-9, "atol": 1e-9}


def lotka_volterra(t, y, birth, predation, conversion, death):
    hares, lynxes = y
    return np.array([birth * hares - predation * hares * lynxes, conversion * hares * lynxes - death * lynxes])


def populations(p, years):
    return mg.odeint(lotka_volterra, p[4:], years, *p[:4], **TOLERANCES)


def with_scipy(p):
    return solve_ivp(lotka_volterra, YEARS[[0, -1]], p[4:], t_eval=YEARS, args=tuple(p[:4]), **TOLERANCES).y.T


def main(out: Path = Path("out")):
    counts = with_scipy(TRUTH) * np.random.default_rng(0).lognormal(sigma=0.1, size=(len(YEARS), 2))
    residuals = lambda p: np.log(populations(p, YEARS) / counts).ravel()
    result = optim.minimize(optim.LeastSquares(residuals), GUESS)
    reference = least_squares(lambda p: np.log(with_scipy(p) / counts).ravel(), GUESS, "3-point", x_scale=GUESS)
    for name, ours, scipys, truth in zip(NAMES, result.x, reference.x, TRUTH):
        print(f"{name:>12}: {ours:8.4f}   SciPy {scipys:8.4f}   truth {truth:g}")

    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    fine = np.linspace(0, YEARS[-1], 300)
    for label, curve, seen in zip(["hares", "lynxes"], populations(result.x, fine).T, counts.T):
        (line,) = axes.plot(fine, curve, label=label)
        axes.plot(YEARS, seen, "o", color=line.get_color(), markersize=4)
    axes.set(xlabel="year", ylabel="thousands", title="Predators and prey: simulated counts, and the fit")
    axes.legend()
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "predator_prey.png")
    plt.close(figure)
    return {"status": result.status, "difference": abs(result.x / reference.x - 1).max()}


if __name__ == "__main__":
    main()
