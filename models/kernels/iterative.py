"""The solvers that hand a finite basis to `optim`. They work in its eigenbasis, which leaves the objective as it is."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import minigrad as mg
import optim
from minigrad import Tensor
from models.kernels.ridge import Basis, Expansion, Rows, Spectrum
from models.runs import Solver, run


def minimize(
    basis: Basis, spectrum: Spectrum, rows: Rows, l2: float, method: Solver, **options: Any
) -> tuple[Expansion, optim.Result]:
    """Ridge regression on the features, all held in memory, by any method."""
    features = np.empty((len(rows.X), len(basis.centres)))
    for span, block in basis.blocks(rows):
        features[span] = spectrum.rotated(block)
    # The solution is proportional to y, so scaling y makes `tol` independent of its units.
    unit = math.sqrt(spectrum.y_variance) or 1.0
    y = (rows.y - spectrum.y_mean) / unit
    weights = rows.weights if np.ptp(rows.weights) else None
    problem = optim.LinearSum(optim.losses.squared, features, y[:, 0] if y.shape[1] == 1 else y, weights, optim.L2(l2))
    result = run(problem, np.zeros(features.shape[1:] + problem.y.shape[1:]), method, **options)
    return spectrum.expansion(basis, unit * result.x.reshape(spectrum.moments.shape)), result


def accelerate(
    basis: Basis, spectrum: Spectrum, rows: Rows, l2: float, lr: float | None, epochs: int
) -> tuple[Expansion, optim.Result]:
    """Averaged accelerated SGD (Dieuleveut, Flammarion and Bach, 2017), with the covariance Σ of all the rows.

    A row's loss is ½θᵀΣθ − y⟨x, θ⟩. Its gradient's noise does not grow with θ, as acceleration requires.
    """
    curvatures = spectrum.values[:, None]
    stable = 1 / ((spectrum.values[-1] + l2) or 1)
    if lr is not None and lr > 4 / 3 * stable:
        raise ValueError(f"the step size {lr:.3g} would make the fit diverge; use an lr of at most {stable:.3g}")
    lr = lr or stable
    y = (rows.y - spectrum.y_mean) * (rows.weights / rows.weights.mean())[:, None]
    # The iterates swing ever wider while their average settles. In this unit, that is not mistaken for divergence.
    unit = math.sqrt(epochs * np.sum(y**2)) or 1.0
    y /= unit

    def loss(theta: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return mg.sum(curvatures * theta**2) / 2 - mg.sum(y * (x @ theta), axis=1)

    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for _ in range(epochs):
            yield from ((spectrum.rotated(block), y[span]) for span, block in basis.blocks(rows))

    root = min(math.sqrt(lr * l2), 1)
    method = optim.AveragedAccelerated(lr, momentum=(1 - root) / (1 + root), reg=l2)
    start = np.zeros_like(spectrum.moments)
    result = run(optim.Stream(loss, chunks()), start, method, steps=epochs * len(y), record=2)
    return spectrum.expansion(basis, unit * result.x), result


def accelerated_penalty(spectrum: Spectrum, rows: Rows, penalties: np.ndarray) -> float:
    """The penalty with the least estimated risk, given that all of y, not only its noise, shakes the gradient."""
    variance = np.sum((rows.shares()[:, None] * (rows.y - spectrum.y_mean)) ** 2) * spectrum.freedom(penalties)
    return float(penalties[np.argmin(spectrum.training_error(penalties) + variance)])
