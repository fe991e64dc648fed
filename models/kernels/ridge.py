"""Kernel ridge regression by linear algebra: exactly, or in a finite basis of functions.

Large products go through SciPy's BLAS, as the factorizations must: NumPy has a thread pool of its own, and
the two slow each other down when their calls alternate.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import LinAlgError, blas, cho_factor, cho_solve, eigh, lapack

from models.kernels.functions import Kernel, wave
from models.kernels.pairwise import Pairwise
from models.tables import spans

EPSILON = np.finfo(np.float64).eps
BLOCK = 2048  # rows whose features are held at once


class Rows(NamedTuple):
    """Training data, with one column of y for each target, and positive weights."""

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray

    def take(self, index: slice | np.ndarray) -> "Rows":
        return Rows(self.X[index], self.y[index], self.weights[index])

    def shares(self) -> np.ndarray:
        """The weights, scaled to sum to 1."""
        return self.weights / self.weights.sum()


class Expansion(NamedTuple):
    """What every solver returns: the function x ↦ Σᵢ coef[i]·pair(x, centres[i]) + intercept."""

    centres: np.ndarray
    coef: np.ndarray
    intercept: np.ndarray


def solve_exactly(pairwise: Pairwise, rows: Rows, l2: float, fit_intercept: bool) -> tuple[Expansion, float]:
    """Solve (K + l2/shares)·coef + intercept = y, where an intercept brings the condition Σ coef = 0.

    Returns the function and the least value of the objective.
    """
    shares = rows.shares()
    system = pairwise.matrix(rows.X, rows.X).T  # in Fortran's order, so that it is factorized in place
    rounding = 4 * len(system) * EPSILON * (system.diagonal().max() or 1)
    system[np.diag_indices_from(system)] += np.maximum(l2 / shares, rounding)
    try:
        factor = cho_factor(system, lower=True, overwrite_a=True, check_finite=False)
    except LinAlgError:
        raise ValueError("the kernel is not positive semi-definite on these rows") from None
    mean = shares @ rows.y * fit_intercept
    solved = cho_solve(factor, np.column_stack([rows.y - mean, np.ones(len(system))]), check_finite=False)
    coef, of_ones = solved[:, :-1], solved[:, -1:]
    shift = coef.sum(0) / of_ones.sum() * fit_intercept
    coef = coef - of_ones * shift
    return Expansion(rows.X, coef, mean + shift), float(l2 / 2 * np.sum(coef * (rows.y - mean)))


class Basis(NamedTuple):
    """Features whose inner products approximate the kernel: `mix @ pair(x, centres)`, with `mix` triangular."""

    pairwise: Pairwise
    centres: np.ndarray
    mix: np.ndarray

    def features(self, X: np.ndarray) -> np.ndarray:
        """One column for each row of X."""
        return mixed(self.mix, self.pairwise.matrix(X, self.centres))

    def blocks(self, rows: Rows) -> Iterator[tuple[slice, np.ndarray]]:
        return ((span, self.features(rows.X[span])) for span in spans(len(rows.X), BLOCK))


def nystrom_basis(pairwise: Pairwise, candidates: np.ndarray) -> Basis:
    """The span of the kernel at some rows (Williams and Seeger, 2001)."""
    kept, mix = orthonormalize(pairwise.matrix(candidates, candidates))
    return Basis(pairwise, candidates[kept], mix)


def fourier_basis(kernel: Kernel, X: np.ndarray, count: int, rng: np.random.Generator) -> Basis:
    waves, amplitudes = kernel.waves(count, X.shape[1], rng)
    return Basis(Pairwise(wave, len(X) * count, X.shape[1]), waves, np.diag(amplitudes).T)


def orthonormalize(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which functions are independent to rounding, and the triangular matrix that makes those orthonormal."""
    factor, order, rank, _ = lapack.dpstrf(gram, tol=1e-13 * gram.diagonal().max(), lower=True)
    if rank == 0:  # the kernel vanishes on these rows
        return np.arange(1), np.zeros((1, 1))
    return order[:rank] - 1, lapack.dtrtri(np.tril(factor[:rank, :rank]), lower=True)[0]


def mixed(mix: np.ndarray, values: np.ndarray) -> np.ndarray:
    """mix @ values.T, in the memory of `values`."""
    return blas.dtrmm(1, mix, values.T, lower=True, overwrite_b=True)


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a.T @ b."""
    return blas.dgemm(1, a, b, trans_a=True)


class Spectrum:
    """Least squares on some features, in the eigenbasis of their covariance, where every penalty is cheap to try.

    It takes one pass over blocks of features, which it overwrites. An intercept is dealt with by centring them and y.
    """

    def __init__(self, blocks: Iterator[tuple[slice, np.ndarray]], rows: Rows, fit_intercept: bool) -> None:
        shares = rows.shares()
        self.fit_intercept = fit_intercept
        self.y_mean = np.average(rows.y, 0, shares) * fit_intercept
        y = rows.y - self.y_mean
        self.y_variance = np.average(y * y, 0, shares).sum()
        self.effective_rows = 1 / np.sum(shares**2)

        roots = np.sqrt(shares)
        targets = np.column_stack([y * roots[:, None], roots])
        for span, features in blocks:
            if span.start == 0:  # centring by a rough mean keeps the digits that the exact one would cancel later
                rough = features.mean(1, keepdims=True) * fit_intercept
                covariance = np.zeros((len(features), len(features)), order="F")
                moments = np.zeros((len(features), targets.shape[1]))
            features -= rough
            features *= roots[span]
            covariance = blas.dsyrk(1, features, 1, covariance, lower=True, overwrite_c=True)
            moments += blas.dgemm(1, features, targets[span])
        rest = moments[:, -1:] * fit_intercept
        self.mean = rough + rest
        values, self.vectors = eigh(covariance - rest * rest.T, lower=True, driver="evd", check_finite=False)
        self.values = np.maximum(values, 0)
        self.moments = product(self.vectors, moments[:, :-1])
        self.scale = float(self.values.sum() + np.sum(self.mean**2)) or 1.0  # the mean of K(x, x)

    def rotated(self, features: np.ndarray) -> np.ndarray:
        """The features in the eigenbasis, centred, with one row for each row of data."""
        return product(features - self.mean, self.vectors)

    def gains(self, penalties: np.ndarray) -> np.ndarray:
        """1/(eigenvalue + penalty), with one column for each penalty."""
        return 1 / (self.values[:, None] + np.maximum(penalties, 4 * EPSILON * self.scale))

    def freedom(self, penalties: np.ndarray) -> np.ndarray:
        """The effective number of parameters under each penalty."""
        return np.sum(self.values[:, None] * self.gains(penalties), 0) + self.fit_intercept

    def training_error(self, penalties: np.ndarray) -> np.ndarray:
        gains = self.gains(penalties)
        explained = np.sum(self.moments**2, 1, keepdims=True) * gains * (2 - self.values[:, None] * gains)
        return np.maximum(self.y_variance - explained.sum(0), 0)

    def solve(self, l2: float) -> np.ndarray:
        """The minimizer, in the eigenbasis."""
        return self.moments * self.gains(np.array([l2]))

    def expansion(self, basis: Basis, theta: np.ndarray) -> Expansion:
        """The function with the coordinates theta in the eigenbasis."""
        w = blas.dgemm(1, self.vectors, theta)
        return Expansion(basis.centres, product(basis.mix, w), self.y_mean - np.sum(self.mean * w, 0))
