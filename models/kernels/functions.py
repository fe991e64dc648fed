"""The kernels. Each is a function of two rows in tensor ops, so a user's is batched and compiled like the rest."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache

import numpy as np

import minigrad as mg
from minigrad import Tensor
from models.checks import check_count, check_number, check_scale
from models.kernels.pairwise import Pair, Pairwise
from models.tables import Table, dense


@dataclass(frozen=True)
class Kernel:
    """A symmetric, positive semi-definite function of two rows. Subclasses define `pair`."""

    def pair(self, s: Tensor, t: Tensor) -> Tensor:
        """The kernel at two single rows, in tensor ops."""
        raise NotImplementedError

    def __call__(self, X: Table, Y: Table = None) -> np.ndarray:
        """The matrix of the kernel at each row of X and each row of Y, which defaults to X."""
        X = as_rows("X", X)
        Y = X if Y is None else as_rows("Y", Y)
        if X.shape[1] != Y.shape[1]:
            raise ValueError(f"X and Y must have the same columns, but they have {X.shape[1]} and {Y.shape[1]}")
        both = np.concatenate([X, Y])
        self.check(both)
        pairwise = Pairwise(self.adapted(both).pair, len(X) * len(Y), X.shape[1])
        return pairwise.matrix(both[: len(X)], both[len(X) :])

    def check(self, X: np.ndarray) -> None:
        """Refuse rows outside the kernel's domain."""

    def adapted(self, X: np.ndarray, weights: np.ndarray | None = None) -> "Kernel":
        """This kernel, with whatever was left to the data filled in."""
        return self

    def waves(self, count: int, columns: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Rows (ω, φ) and amplitudes c such that K(s, t) ≈ Σ c² cos(ω·s + φ) cos(ω·t + φ)."""
        raise ValueError(f"{self} has no Fourier features; solver='nystrom' works with every kernel")


@dataclass(frozen=True)
class Radial(Kernel):
    """A function of the Euclidean distance between two rows, measured in bandwidths."""

    bandwidth: float | None = None

    def __post_init__(self) -> None:
        if self.bandwidth is not None:
            check_number("bandwidth", self.bandwidth, positive=True)
            check_scale("the bandwidth", float(self.bandwidth))

    def profile(self, squared: Tensor | np.ndarray) -> Tensor:
        """The kernel as a function of (distance / bandwidth)²."""
        raise NotImplementedError

    def pair(self, s: Tensor, t: Tensor) -> Tensor:
        if self.bandwidth is None:
            raise ValueError("two rows cannot settle the bandwidth; give the kernel one")
        return self.profile(squared_distance(s, t) * float(self.bandwidth) ** -2)

    def adapted(self, X: np.ndarray, weights: np.ndarray | None = None) -> "Radial":
        """Without a bandwidth, take the root of the sum of the columns' weighted variances."""
        if self.bandwidth is not None:
            return self
        shifted = np.subtract(X, X[0], dtype=np.float64)  # so that a constant column has exactly no variance
        check_scale("the spread of X", np.abs(shifted).max())
        variances = np.average((shifted - np.average(shifted, 0, weights)) ** 2, 0, weights)
        return replace(self, bandwidth=math.sqrt(variances.sum()) or 1.0)

    def stretches(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Random factors that turn standard normal vectors into draws from the profile's Fourier transform."""
        return np.ones(count)

    def waves(self, count: int, columns: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Random Fourier features (Rahimi and Recht, 2007)."""
        frequencies = rng.standard_normal((count, columns)) * self.stretches(count, rng)[:, None] / self.bandwidth
        phases = rng.uniform(0, 2 * np.pi, count)
        return np.column_stack([frequencies, phases]), np.full(count, math.sqrt(2 / count))


@dataclass(frozen=True)
class Gaussian(Radial):
    """exp(−‖s − t‖² / (2·bandwidth²)), for very smooth targets.

    >>> Gaussian(bandwidth=1.0)([[0.0], [2.0]], [[0.0]]).round(4)
    array([[1.    ],
           [0.1353]])
    """

    def profile(self, squared: Tensor | np.ndarray) -> Tensor:
        return mg.exp(-0.5 * squared)


@dataclass(frozen=True)
class Laplacian(Radial):
    """exp(−‖s − t‖ / bandwidth), with the Euclidean norm, for rough targets."""

    def profile(self, squared: Tensor | np.ndarray) -> Tensor:
        return mg.exp(-mg.sqrt(squared))

    def stretches(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return Matern(nu=0.5).stretches(count, rng)


@dataclass(frozen=True)
class Matern(Radial):
    """From the Laplacian kernel (`nu` = 0.5) towards the Gaussian, for targets with about `nu` derivatives.

    With u = √(2·nu)·‖s − t‖ / bandwidth it is exp(−u) times 1, 1 + u or 1 + u + u²/3, for `nu` = 0.5, 1.5 or 2.5.
    """

    nu: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"nu must be 0.5, 1.5 or 2.5, not {self.nu!r}; the limit of a large nu is Gaussian")

    def profile(self, squared: Tensor | np.ndarray) -> Tensor:
        u = mg.sqrt(2 * float(self.nu) * squared)
        return _polynomial([1, 1, 1 / 3][: math.ceil(self.nu)], u) * mg.exp(-u)

    def stretches(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.sqrt(2 * self.nu / rng.chisquare(2 * self.nu, count))  # Student's t


@dataclass(frozen=True)
class Polynomial(Kernel):
    """(s·t + offset)^degree, whose functions are the polynomials up to that degree."""

    degree: int = 3
    offset: float = 1.0

    def __post_init__(self) -> None:
        check_count("degree", self.degree)
        check_number("offset", self.offset)

    def pair(self, s: Tensor, t: Tensor) -> Tensor:
        base = s @ t + float(self.offset)
        return math.prod([base] * (self.degree - 1), start=base)  # products vectorize; a general power does not


@dataclass(frozen=True)
class Min(Kernel):
    """min(s, t) for s, t ≥ 0, multiplied over the columns: the first-order Sobolev space, with g(0) = 0."""

    def pair(self, s: Tensor, t: Tensor) -> Tensor:
        return mg.prod(mg.minimum(s, t))

    def check(self, X: np.ndarray) -> None:
        if X.min() < 0:
            raise ValueError("the Min kernel is defined for non-negative values only; shift the columns")


@dataclass(frozen=True)
class PeriodicSpline(Kernel):
    """(−1)^(m−1) B₂ₘ(frac(s − t)) / (2m)! for m = `order`, added over the columns; B is Bernoulli's polynomial.

    It equals Σⱼ 2 cos(2πj(s − t)) / (2πj)^(2m): its functions have period 1, mean 0 and m derivatives.

    >>> 12 * PeriodicSpline(1)([[0.0]], [[0.0], [0.5], [1.0]])
    array([[ 1. , -0.5,  1. ]])
    """

    order: int = 1

    def __post_init__(self) -> None:
        check_count("order", self.order)

    def pair(self, s: Tensor, t: Tensor) -> Tensor:
        degree = 2 * int(self.order)
        sign = (-1) ** int(self.order - 1)
        coefficients = [float(sign * _bernoulli(degree - k) / math.factorial(k)) for k in range(degree + 1)]
        return mg.sum(_polynomial(coefficients, s - t - mg.floor(s - t)))

    def waves(self, count: int, columns: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The first terms of the Fourier series: a cosine and a sine for each column and harmonic."""
        harmonic, column, is_sine = np.unravel_index(np.arange(count), (count, columns, 2))
        frequencies = 2 * np.pi * (harmonic + 1)
        waves = np.column_stack([frequencies[:, None] * np.eye(columns)[column], -np.pi / 2 * is_sine])
        return waves, math.sqrt(2) / frequencies**self.order


@dataclass(frozen=True)
class Custom(Kernel):
    """A user's function of two rows as a kernel. `KernelRegressor` also takes the bare function.

    >>> Custom(lambda s, t: np.sum(s * t))([[1, 2]], [[3, 4]])
    array([[11.]])
    """

    function: Pair

    def pair(self, s: Tensor, t: Tensor) -> Tensor:
        value = self.function(s, t)
        if value is None or np.size(value) != 1:
            got = "None" if value is None else f"shape {np.shape(value)}"
            raise ValueError(f"a kernel takes two single rows and must return one number, not {got}")
        return mg.reshape(value, ())


def as_kernel(kernel: Kernel | Pair | None) -> Kernel:
    """What an argument called `kernel` stands for."""
    if kernel is None:
        return Gaussian()
    if isinstance(kernel, type) or not callable(kernel):
        raise ValueError(
            f"kernel must be an object such as kernels.Gaussian() or a function of two rows, not {kernel!r}"
        )
    return kernel if isinstance(kernel, Kernel) else Custom(kernel)


def check_definite(kernel: Kernel, X: np.ndarray) -> None:
    """Refuse a function that a few of the rows show to be no kernel. Some solvers would not notice."""
    gram = kernel(X[:: len(X) // 32 + 1])
    rounding = 1e-8 * np.abs(gram).max()
    if np.abs(gram - gram.T).max() > rounding:
        raise ValueError("the kernel is not symmetric: K(s, t) must equal K(t, s)")
    if np.linalg.eigvalsh(gram)[0] < -rounding:
        raise ValueError("the kernel is not positive semi-definite on these rows")


def squared_distance(s: Tensor, t: Tensor) -> Tensor:
    # Subtract first: ‖s‖² + ‖t‖² − 2s·t loses every digit for close points far from the origin.
    return mg.sum(mg.square(s - t))


def wave(s: Tensor, t: Tensor) -> Tensor:
    """cos(ω·s + φ), for a row t = (ω, φ) of `Kernel.waves`."""
    return mg.cos(s @ t[:-1] + t[-1])


def _polynomial(coefficients: list[float], x: Tensor) -> Tensor | float:
    """Σ coefficients[k]·x^k, by Horner's rule."""
    value: Tensor | float = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + coefficient
    return value


@cache
def _bernoulli(k: int) -> Fraction:
    """The k-th Bernoulli number over k!, from the power series of x/(eˣ − 1)."""
    return Fraction(k == 0) - sum(_bernoulli(j) / math.factorial(k + 1 - j) for j in range(k))


def as_rows(name: str, data: Table) -> np.ndarray:
    """A table of finite numbers, as float32 if it is that already and as float64 otherwise."""
    rows = dense(data)
    if rows.dtype.kind not in "biufO":
        raise ValueError(f"{name} must hold real numbers, not {rows.dtype}")
    rows = rows if rows.dtype == np.float32 else rows.astype(np.float64, copy=False)
    if rows.ndim != 2 or not rows.size:
        raise ValueError(
            f"{name} must have shape (rows, columns), not {rows.shape}; for one column use {name}[:, None]"
        )
    if not np.isfinite(rows).all():
        raise ValueError(f"{name} contains NaN or infinity")
    return rows
