"""Whether a fit has no optimum, because the loss keeps falling along some direction.

That happens when a plane separates the classes, if only those of one category, or when a category's counts are all 0.
The scores of those rows then run off until their curvature is gone, and any solver sees a gradient of 0.
"""

import numpy as np

from optim.linear.blocks import Block
from optim.linear.passes import Passes
from optim.linear.quasi_newton import diagonal_moments, unit_scales

_FADED = 1e-5  # a row, or a direction, with this share of the usual curvature has none to speak of
_MAX_SIZE = 1000  # among more coefficients, only single columns are suspected


@np.errstate(all="ignore")
def endless_descent(passes: Passes, start: np.ndarray, x: np.ndarray) -> np.ndarray | None:
    """The part of a solver's way from `start` to x that could go on for ever, or None if there is none."""
    least, total = passes.fold(lambda block: _curvatures(block, x.reshape(-1, passes.k)), _combined)
    usual = passes.loss.greatest_curvature or total / (passes.n * passes.k)
    if not least < _FADED * usual:
        return None
    faded_part = _faded_directions if passes.size <= _MAX_SIZE else _faded_columns
    direction = faded_part(passes, x, x - start, usual)
    reach = passes.fold(lambda block: np.abs(block.scores(direction.reshape(-1, passes.k))).max(), max)
    if not reach > 1:
        return None
    value, further = (passes.value_and_grad(point)[0] for point in (x, x + direction))
    return direction if further <= value + 1e-12 * abs(value) else None


def _curvatures(block: Block, x: np.ndarray) -> tuple[float, float]:
    """The least curvature of any row in any of its scores, without the row's weight, and the weighted sum of all."""
    own = np.array([row[:, output] for output, row in enumerate(block.curvatures(x))])
    return np.fmin.reduce(own / block.weights, axis=None), own.sum()  # which skips the 0/0 of a row without weight


def _combined(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
    return np.fmin(a[0], b[0]), a[1] + b[1]


def _faded_directions(passes: Passes, x: np.ndarray, way: np.ndarray, usual: float) -> np.ndarray:
    """The projection of the way on the directions that change only rows without curvature."""
    metric = passes.hessian(x, damping=usual)
    scale = unit_scales(metric)
    values, vectors = np.linalg.eigh(metric / scale / scale[:, None])
    changes_scores = values > 1e-13 * values[-1]
    basis = vectors[:, changes_scores] / np.sqrt(values[changes_scores]) / scale[:, None]
    shares, axes = np.linalg.eigh(basis.T @ passes.hessian(x) @ basis)
    faded = basis @ axes[:, shares < _FADED]
    return faded @ (way @ metric @ faded)


def _faded_columns(passes: Passes, x: np.ndarray, way: np.ndarray, usual: float) -> np.ndarray:
    curved = passes.mean(diagonal_moments, x.reshape(-1, passes.k))[1]
    (squares,) = passes.mean(lambda block: [block.squares_times(block.weights)])
    return way * np.repeat(curved < _FADED * usual * squares, passes.k)
