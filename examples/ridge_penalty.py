"""Tune a ridge penalty by the gradient of its validation loss, which `optim.argmin` carries through the fit.

One penalty could be found on a grid, and that is the reference here. One for each group of columns could not.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import optim

GROUPS = np.repeat(np.arange(4), 10)
SIZES = np.array([1.0, 0.3, 0.1, 0.05])  # of the true coefficients in each group


def data(rows):
    """Training, validation and test rows."""
    rng = np.random.default_rng(0)
    truth = SIZES[GROUPS] * rng.standard_normal(len(GROUPS))
    inputs = [rng.standard_normal((n, len(GROUPS))) for n in (rows, 4 * rows, 40 * rows)]
    return [(X, X @ truth + rng.standard_normal(len(X))) for X in inputs]


def error(w, X, y):
    return np.mean((X @ w - y) ** 2)


def main(out: Path = Path("out"), rows: int = 60, grid: int = 60):
    training, validation, test = data(rows)

    def fit(log_penalty):
        objective = lambda w, penalty: error(w, *training) + np.sum(penalty * w**2)
        return optim.argmin(objective, np.zeros(len(GROUPS)), np.exp(log_penalty))

    validation_loss = lambda log_penalty: error(fit(log_penalty), *validation)
    one = optim.minimize(validation_loss, 1.0, tol=1e-6)
    each = optim.minimize(lambda logs: validation_loss(logs[GROUPS]), np.full(4, one.x), tol=1e-4)
    errors = [error(fit(logs), *test) for logs in (one.x, each.x[GROUPS])]

    logs = np.linspace(-7, 2, grid)
    losses = [validation_loss(log) for log in logs]
    print(f"one penalty: {np.exp(one.x):.3g} after {one.steps} steps; on a grid, {np.exp(logs[np.argmin(losses)]):.3g}")
    print("one for each group:", ", ".join(f"{penalty:.3g}" for penalty in np.exp(each.x)))
    print("test errors: {:.3f} and {:.3f}, of which the noise is 1".format(*errors))

    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    axes.plot(np.exp(logs), losses, label="one penalty, on a grid")
    axes.plot(np.exp(one.history["x"]), one.history["value"], "ko", markersize=4, label="steps by its gradient")
    axes.axhline(each.value, color="C1", label="one penalty for each group")
    axes.set(xscale="log", xlabel="penalty", ylabel="validation loss", title="Tuning a ridge penalty")
    axes.legend()
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "ridge_penalty.png")
    plt.close(figure)
    return {"tuned": one.value, "grid": min(losses), "one": errors[0], "each": errors[1]}


if __name__ == "__main__":
    main()
