"""Choose the bandwidth, the penalty and the size of the basis by estimates of the error on new rows."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from models.kernels.functions import Kernel, Radial, squared_distance
from models.kernels.pairwise import Pairwise
from models.kernels.ridge import BLOCK, Basis, Rows, Spectrum, mixed, nystrom_basis, orthonormalize

_PENALTIES = np.logspace(2, -12, 43)  # in units of K(x, x); the largest comes first, and so wins a tie


def merged(rows: Rows, rng: np.random.Generator) -> Rows:
    """The distinct rows of X in random order, each with its total weight and its mean y.

    The objective is the same. A repeated row is now exactly a weighted one, and cannot vouch for its own copy.
    """
    X = np.add(rows.X, 0.0, order="C")  # −0.0 becomes 0.0
    _, first, group = np.unique(X.view(f"V{X[0].nbytes}").ravel(), return_index=True, return_inverse=True)
    weights = np.bincount(group, rows.weights)
    y = np.column_stack([np.bincount(group, rows.weights * target) / weights for target in rows.y.T])
    order = rng.permutation(len(first))
    return Rows(X[first[order]], y[order], weights[order])


class Choice(NamedTuple):
    """A least-squares problem with its best penalty, and the error to be expected of it."""

    spectrum: Spectrum
    l2: float
    error: float

    def is_cramped(self, size: int) -> bool:
        """Whether the fit uses nearly all of a basis of this size, so that a larger one would do better."""
        return self.spectrum.freedom(np.array([self.l2]))[0] > 0.85 * size


@dataclass(frozen=True)
class Selector:
    """Makes the choices. A given `l2` is kept; otherwise none is below `least` times the mean of K(x, x)."""

    fit_intercept: bool
    l2: float | None
    least: float = 0.0

    def nystrom(self, kernel: Kernel, rows: Rows, sizes: list[int]) -> tuple[Kernel, Basis, Choice]:
        """Make all choices, in the first Nyström basis of these sizes that is large enough."""
        n, columns = rows.X.shape
        for size in sizes:
            tuned = self.bandwidth(kernel, rows, size)
            basis = nystrom_basis(Pairwise(tuned.pair, n * size, columns), rows.X[:size])
            choice = self.penalty(basis, rows)
            if not choice.is_cramped(size) and _missed(tuned, basis, rows.X[-64:]) < 0.01:
                break
        return tuned, basis, choice

    def penalty(self, basis: Basis, rows: Rows) -> Choice:
        """The best penalty for these rows in this basis."""
        if len(rows.X) <= BLOCK:
            return self._by_leaving_out(basis.features(rows.X), rows)
        # With many rows, generalized cross-validation (Craven and Wahba, 1979) does as well with no second pass.
        spectrum = Spectrum(basis.blocks(rows), rows, self.fit_intercept)
        penalties = self.candidates(spectrum)
        slack = np.maximum(1 - spectrum.freedom(penalties) / spectrum.effective_rows, 1e-8)
        return _best(spectrum, penalties, spectrum.training_error(penalties) / slack**2)

    def candidates(self, spectrum: Spectrum) -> np.ndarray:
        return spectrum.scale * np.maximum(_PENALTIES, self.least) if self.l2 is None else np.array([self.l2])

    def _by_leaving_out(self, features: np.ndarray, rows: Rows) -> Choice:
        """Without row i in the fit, its residual would be larger by 1/(1 − leverage): no refit is needed."""
        spectrum = Spectrum(iter([(slice(0, None), features.copy("F"))]), rows, self.fit_intercept)
        penalties = self.candidates(spectrum)
        gains, rotated = spectrum.gains(penalties), spectrum.rotated(features)
        # A row that stands for a large part of the data leaves only in part, as it would in a 30-fold split.
        total = rows.weights.sum()
        leaving = np.minimum(rows.weights, max(1, total / 30)) / total
        leverage = leaving[:, None] * (blas.dgemm(1, rotated**2, gains) + self.fit_intercept)
        squares = np.zeros_like(leverage)
        for y, moments in zip((rows.y - spectrum.y_mean).T, spectrum.moments.T):
            squares += (y[:, None] - blas.dgemm(1, rotated, moments[:, None] * gains)) ** 2
        squares = np.where(leverage < 1 - 1e-10, squares / np.maximum(1 - leverage, 1e-10) ** 2, np.inf)
        return _best(spectrum, penalties, np.average(squares, 0, rows.weights))

    def bandwidth(self, kernel: Kernel, rows: Rows, size: int) -> Kernel:
        """The kernel with its best bandwidth, if it lacks one, for a basis of this size."""
        if not isinstance(kernel, Radial) or kernel.bandwidth is not None:
            return kernel
        # Each trial is a fit, so on many rows it gets a sample of them and a third of the basis.
        size = 500 if len(rows.X) <= BLOCK else min(max(size // 3, 200), 500)
        sample = rows.take(slice(max(10 * size, min(len(rows.X) // 20, 10_000))))
        spread = kernel.adapted(sample.X, sample.weights).bandwidth or 1.0
        if len(sample.X) < 3:
            return replace(kernel, bandwidth=spread)
        centres = sample.X[:size]
        squared = Pairwise(squared_distance, len(sample.X) * len(centres), centres.shape[1]).matrix(sample.X, centres)

        def trial(bandwidth: float) -> Choice:
            values = kernel.profile(squared / bandwidth**2).numpy()
            kept, mix = orthonormalize(values[:size])
            return self._by_leaving_out(mixed(mix, values.take(kept, 1)), sample)

        # The error may have several valleys, so halve all the way from well above the spread of the data to the
        # distance between neighbouring centres, and only then refine.
        spacing = math.sqrt(np.median(np.partition(squared[:size], 1)[:, 1]))
        halvings = math.ceil(math.log2(2 * spread / np.clip(spacing, 1e-9 * spread, spread)))
        trials = {float(bandwidth): trial(bandwidth) for bandwidth in spread * 2.0 ** np.arange(3, -halvings, -1)}
        best = min(trials, key=lambda bandwidth: trials[bandwidth].error)
        if len(sample.X) < len(rows.X) and trials[best].is_cramped(size):
            # The small basis blurs the differences. Of those within a standard error, take the smoothest.
            good = trials[best].error * (1 + math.sqrt(2 / len(sample.X)))
            return replace(kernel, bandwidth=max(bandwidth for bandwidth in trials if trials[bandwidth].error <= good))
        trials |= {bandwidth: trial(bandwidth) for bandwidth in (best * math.sqrt(2), best / math.sqrt(2))}
        return replace(kernel, bandwidth=min(trials, key=lambda bandwidth: trials[bandwidth].error))


def _missed(kernel: Kernel, basis: Basis, X: np.ndarray) -> float:
    """The share of K(x, x) on these rows that lies outside the basis."""
    whole = np.trace(kernel(X))
    return 1 - np.sum(basis.features(X) ** 2) / whole if whole else 0.0


def _best(spectrum: Spectrum, penalties: np.ndarray, errors: np.ndarray) -> Choice:
    best = np.argmin(errors)
    return Choice(spectrum, float(penalties[best]), float(errors[best]))
