"""Probability distributions, with the names and arguments of `scipy.stats`, as differentiable functions.

Results are float64, as SciPy's are. Outside the support a density is 0 and its logarithm -inf. Parameters that
describe no distribution give NaN.

>>> import minigrad as mg
>>> mg.grad(lambda mean: mg.stats.norm.logpdf(3.0, mean, scale=2))(1.0)
array(0.5)
>>> mg.stats.poisson(2.0).pmf([0, -1])
Tensor([0.13533528, 0.        ])
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from minigrad.core.tensor import Tensor, TensorLike, as_tensor, bind
from minigrad.ops import linalg
from minigrad.ops.arithmetic import arctan2, exp, expm1, floor, isfinite, isnan, log, log1p, stop_gradient
from minigrad.ops.library.incomplete import T_CDF, betainc, betaincc, gammainc, gammaincc, log1p_square, log_t_density
from minigrad.ops.library.special import betaln, gammaln, log_ndtr, ndtr, xlog1py, xlogy
from minigrad.ops.pointwise import astype, where
from minigrad.ops.products import matmul
from minigrad.ops.selection import diag, diagonal
from minigrad.ops.shapes import concatenate, reshape, squeeze

__all__ = [
    "bernoulli", "beta", "binom", "cauchy", "dirichlet", "expon", "gamma", "laplace", "lognorm", "multivariate_normal",
    "nbinom", "norm", "poisson", "t", "uniform", "weibull_min",
]  # fmt: skip

INF = math.inf
_LOG_ROOT_2PI = math.log(2 * math.pi) / 2
_OFF_SIMPLEX = 1e-9  # how far from 1 the sum of a point may be, as in SciPy


def _real(x: TensorLike) -> Tensor:
    return astype(x, np.float64)


class Distribution:
    """A family of distributions. Calling it with parameters gives one of them: `norm(0, 2).logpdf(x)`."""

    def __call__(self, *args: TensorLike, **kwargs: TensorLike) -> FrozenDistribution:
        return FrozenDistribution(self, args, kwargs)


class FrozenDistribution:
    """A distribution with its parameters. It has the methods of its family, which then take x alone."""

    def __init__(self, family: Distribution, args: tuple[TensorLike, ...], kwargs: dict[str, TensorLike]) -> None:
        self.family = family
        self.args = args
        self.kwargs = kwargs

    def __getattr__(self, name: str) -> Callable[[TensorLike], Tensor]:
        if name not in ("logpdf", "pdf", "logpmf", "pmf", "cdf", "logcdf", "sf", "logsf"):
            raise AttributeError(f"a distribution has no {name}")
        method = getattr(self.family, name)
        return lambda x: method(x, *self.args, **self.kwargs)


class Univariate(Distribution):
    """A law on the line. A subclass gives its formulas in the standard variable z = (x - loc) / scale.

    They need be right only inside the support, and for valid parameters.
    """

    shapes: tuple[str, ...] = ()  # the parameters before `loc`
    _defaults = {"loc": 0, "scale": 1}
    _log_density: Callable[..., Tensor]
    _cdf: Callable[..., Tensor]
    _sf: Callable[..., Tensor]
    _support: Callable[..., tuple[Tensor | float, Tensor | float]] = staticmethod(lambda *shapes: (-INF, INF))
    _conditions: Callable[..., list[Tensor]] = staticmethod(lambda *shapes: [shape > 0 for shape in shapes])

    def cdf(self, x: TensorLike, *args: TensorLike, **kwargs: TensorLike) -> Tensor:
        """The probability of x or less."""
        return self._tail(self._cdf, 0, 1, x, args, kwargs)

    def sf(self, x: TensorLike, *args: TensorLike, **kwargs: TensorLike) -> Tensor:
        """The probability of more than x, accurate where it is small."""
        return self._tail(self._sf, 1, 0, x, args, kwargs)

    def logcdf(self, x: TensorLike, *args: TensorLike, **kwargs: TensorLike) -> Tensor:
        """The logarithm of `cdf`."""
        return self._tail(self._logcdf, -INF, 0, x, args, kwargs)

    def logsf(self, x: TensorLike, *args: TensorLike, **kwargs: TensorLike) -> Tensor:
        """The logarithm of `sf`."""
        return self._tail(self._logsf, 0, -INF, x, args, kwargs)

    def _log_of_cdf(self, z: Tensor, *shapes: Tensor) -> Tensor:
        return _log_of_either(self._cdf(z, *shapes), self._sf(z, *shapes))

    def _log_of_sf(self, z: Tensor, *shapes: Tensor) -> Tensor:
        return _log_of_either(self._sf(z, *shapes), self._cdf(z, *shapes))

    # A family replaces these where it has a formula that goes on after the probability underflows.
    _logcdf: Callable[..., Tensor] = _log_of_cdf
    _logsf: Callable[..., Tensor] = _log_of_sf

    @cached_property
    def _signature(self) -> inspect.Signature:
        defaults = dict.fromkeys(self.shapes, inspect.Parameter.empty) | self._defaults
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Signature([inspect.Parameter(name, kind, default=x) for name, x in defaults.items()])

    def _standardized(
        self, x: TensorLike, args: tuple[TensorLike, ...], kwargs: dict[str, TensorLike]
    ) -> tuple[Tensor, list[Tensor], Tensor, Tensor]:
        """z, the shape parameters, the scale, and where they all make sense."""
        given = {name: _real(x) for name, x in self._signature.bind(*args, **kwargs).arguments.items()}
        shapes = [given[name] for name in self.shapes]
        z = _real(x) - given["loc"] if "loc" in given else _real(x)
        z = z / given["scale"] if "scale" in given else z
        scale = given.get("scale", as_tensor(1.0))
        is_valid = ~isnan(z) & (scale > 0)
        for condition in self._conditions(*shapes):
            is_valid = is_valid & condition
        return z, shapes, scale, is_valid

    def _is_below(self, z: Tensor, low: Tensor | float) -> Tensor:
        """Whether no probability lies at z or under it."""
        return z <= low

    def _tail(
        self,
        formula: Callable[..., Tensor],
        below: float,
        above: float,
        x: TensorLike,
        args: tuple[TensorLike, ...],
        kwargs: dict[str, TensorLike],
    ) -> Tensor:
        with np.errstate(all="ignore"):
            z, shapes, _, is_valid = self._standardized(x, args, kwargs)
            low, high = self._support(*shapes)
            inside = formula(floor(stop_gradient(z)) if isinstance(self, Discrete) else z, *shapes)
            result = where(self._is_below(z, low), below, where(z >= high, above, inside))
            return where(is_valid, result, math.nan)


def _log_of_either(p: Tensor, rest: Tensor) -> Tensor:
    """log p, from whichever of p and 1 - p is smaller, and so has all its digits."""
    return where(p < 0.5, log(p), log1p(-rest))


class Continuous(Univariate):
    """A law with a density. Its methods take `(x, *shapes, loc=0, scale=1)`."""

    @np.errstate(all="ignore")
    def logpdf(self, x: TensorLike, *args: TensorLike, **kwargs: TensorLike) -> Tensor:
        """The logarithm of the density at x."""
        z, shapes, scale, is_valid = self._standardized(x, args, kwargs)
        low, high = self._support(*shapes)
        is_inside = (z >= low) & (z <= high) & isfinite(z)
        return where(is_valid, where(is_inside, self._log_density(z, *shapes) - log(scale), -INF), math.nan)

    def pdf(self, x: TensorLike, *args: TensorLike, **kwargs: TensorLike) -> Tensor:
        """The density at x."""
        return exp(self.logpdf(x, *args, **kwargs))


class Discrete(Univariate):
    """A law on the whole numbers. Its methods take `(k, *shapes, loc=0)`, and have no slope in k."""

    _defaults = {"loc": 0}
    _as_product: Callable[..., Tensor]  # the probability again, for where it is 0: its logarithm has no slope there
    _support = staticmethod(lambda *shapes: (0, INF))

    def logpmf(self, k: TensorLike, *args: TensorLike, **kwargs: TensorLike) -> Tensor:
        """The logarithm of the probability of k."""
        return self._on_support(self._log_density, -INF, k, args, kwargs)

    def pmf(self, k: TensorLike, *args: TensorLike, **kwargs: TensorLike) -> Tensor:
        """The probability of k."""
        return self._on_support(self._probability, 0, k, args, kwargs)

    def _probability(self, k: Tensor, *shapes: Tensor) -> Tensor:
        logarithm = self._log_density(k, *shapes)
        product = self._as_product(k, *shapes)
        return where((logarithm == -INF) & (product == 0), product, exp(logarithm))

    @np.errstate(all="ignore")
    def _on_support(
        self,
        formula: Callable[..., Tensor],
        outside: float,
        k: TensorLike,
        args: tuple[TensorLike, ...],
        kwargs: dict[str, TensorLike],
    ) -> Tensor:
        k, shapes, _, is_valid = self._standardized(k, args, kwargs)
        low, high = self._support(*shapes)
        is_inside = (k >= low) & (k <= high) & (floor(k) == k) & isfinite(k)
        return where(is_valid, where(is_inside, formula(stop_gradient(k), *shapes), outside), math.nan)

    def _is_below(self, z: Tensor, low: Tensor | float) -> Tensor:
        return z < low


class Symmetric(Continuous):
    """A law that is its own mirror image, so that each tail is the other."""

    def _sf(self, z: Tensor, *shapes: Tensor) -> Tensor:
        return self._cdf(-z, *shapes)

    def _logsf(self, z: Tensor, *shapes: Tensor) -> Tensor:
        return self._logcdf(-z, *shapes)


class Positive(Continuous):
    """A law on the numbers from 0 up."""

    _support = staticmethod(lambda *shapes: (0, INF))


class Normal(Symmetric):
    """The normal law, with mean `loc` and standard deviation `scale`."""

    _log_density = staticmethod(lambda z: -0.5 * z * z - _LOG_ROOT_2PI)
    _cdf = staticmethod(ndtr)
    _logcdf = staticmethod(log_ndtr)


class StudentT(Symmetric):
    """Student's law with `df` degrees of freedom, which for df = inf is the normal law."""

    shapes = ("df",)
    _log_density = staticmethod(lambda z, df: where(df == INF, Normal._log_density(z), log_t_density(df, z)))
    _cdf = staticmethod(lambda z, df: where(df == INF, ndtr(z), bind(T_CDF, df, z)))


class Laplace(Symmetric):
    """The law with density exp(-|z|) / 2."""

    _log_density = staticmethod(lambda z: -abs(z) - math.log(2))
    _cdf = staticmethod(lambda z: where(z > 0, 1 - exp(-z) / 2, exp(z) / 2))
    _logcdf = staticmethod(lambda z: where(z > 0, log1p(-exp(-z) / 2), z - math.log(2)))


class Cauchy(Symmetric):
    """The law with density 1 / (π (1 + z²))."""

    _log_density = staticmethod(lambda z: -as_tensor(log1p_square(z)) - math.log(math.pi))
    _cdf = staticmethod(lambda z: arctan2(1, -z) / math.pi)


class Uniform(Continuous):
    """The uniform law from `loc` to `loc + scale`."""

    _support = staticmethod(lambda: (0, 1))
    _log_density = staticmethod(np.zeros_like)
    _cdf = staticmethod(lambda z: z)
    _sf = staticmethod(lambda z: 1 - z)


class Beta(Continuous):
    """The law on [0, 1] with a density in proportion to zᵃ⁻¹ (1 - z)ᵇ⁻¹."""

    shapes = ("a", "b")
    _support = staticmethod(lambda a, b: (0, 1))
    _log_density = staticmethod(lambda z, a, b: xlogy(a - 1, z) + xlog1py(b - 1, -z) - betaln(a, b))
    _cdf = staticmethod(lambda z, a, b: betainc(a, b, z))
    _sf = staticmethod(lambda z, a, b: betaincc(a, b, z))


class Exponential(Positive):
    """The law with density exp(-z). Its rate is 1 / `scale`."""

    _log_density = staticmethod(lambda z: -z)
    _cdf = staticmethod(lambda z: -expm1(-z))
    _sf = staticmethod(lambda z: exp(-z))
    _logsf = staticmethod(lambda z: -z)


class Gamma(Positive):
    """The law with density zᵃ⁻¹ exp(-z) / Γ(a)."""

    shapes = ("a",)
    _log_density = staticmethod(lambda z, a: xlogy(a - 1, z) - z - gammaln(a))
    _cdf = staticmethod(lambda z, a: gammainc(a, z))
    _sf = staticmethod(lambda z, a: gammaincc(a, z))


class LogNormal(Positive):
    """The law of exp(y) for a normal y, with standard deviation `s` and mean log(`scale`)."""

    shapes = ("s",)
    _log_density = staticmethod(lambda z, s: where(z == 0, -INF, Normal._log_density(log(z) / s) - log(z) - log(s)))
    _cdf = staticmethod(lambda z, s: ndtr(log(z) / s))
    _sf = staticmethod(lambda z, s: ndtr(-log(z) / s))
    _logcdf = staticmethod(lambda z, s: log_ndtr(log(z) / s))
    _logsf = staticmethod(lambda z, s: log_ndtr(-log(z) / s))


class Weibull(Positive):
    """The law that exceeds z with probability exp(-zᶜ)."""

    shapes = ("c",)
    _log_density = staticmethod(lambda z, c: log(c) + xlogy(c - 1, z) - z**c)
    _cdf = staticmethod(lambda z, c: -expm1(-(z**c)))
    _sf = staticmethod(lambda z, c: exp(-(z**c)))
    _logsf = staticmethod(lambda z, c: -(z**c))


class Poisson(Discrete):
    """The law of counts with mean `mu`."""

    shapes = ("mu",)
    _conditions = staticmethod(lambda mu: [mu >= 0])
    _log_density = staticmethod(lambda k, mu: xlogy(k, mu) - gammaln(k + 1) - mu)
    _as_product = staticmethod(lambda k, mu: mu**k * exp(-mu - gammaln(k + 1)))
    _cdf = staticmethod(lambda k, mu: gammaincc(k + 1, mu))
    _sf = staticmethod(lambda k, mu: gammainc(k + 1, mu))


class Bernoulli(Discrete):
    """1 with probability `p`, and otherwise 0."""

    shapes = ("p",)
    _conditions = staticmethod(lambda p: [p >= 0, p <= 1])
    _support = staticmethod(lambda p: (0, 1))
    _log_density = staticmethod(lambda k, p: where(k == 1, log(p), log1p(-p)))
    _as_product = staticmethod(lambda k, p: where(k == 1, p, 1 - p))
    _cdf = staticmethod(lambda k, p: 1 - p)
    _sf = staticmethod(lambda k, p: p)


class Binomial(Discrete):
    """The number of successes in `n` trials, each with probability `p`."""

    shapes = ("n", "p")
    _conditions = staticmethod(lambda n, p: [n >= 0, floor(n) == n, p >= 0, p <= 1])
    _support = staticmethod(lambda n, p: (0, n))
    _log_density = staticmethod(lambda k, n, p: _log_choices(k, n - k) + xlogy(k, p) + xlog1py(n - k, -p))
    _as_product = staticmethod(lambda k, n, p: exp(_log_choices(k, n - k)) * p**k * (1 - p) ** (n - k))
    _cdf = staticmethod(lambda k, n, p: betaincc(k + 1, n - k, p))
    _sf = staticmethod(lambda k, n, p: betainc(k + 1, n - k, p))


class NegativeBinomial(Discrete):
    """The number of failures before the `n`-th success, each with probability `p`. n need not be whole."""

    shapes = ("n", "p")
    _conditions = staticmethod(lambda n, p: [n > 0, p > 0, p <= 1])
    _log_density = staticmethod(lambda k, n, p: _log_multisets(k, n) + n * log(p) + xlog1py(k, -p))
    _as_product = staticmethod(lambda k, n, p: exp(_log_multisets(k, n)) * p**n * (1 - p) ** k)
    _cdf = staticmethod(lambda k, n, p: betainc(n, k + 1, p))
    _sf = staticmethod(lambda k, n, p: betaincc(n, k + 1, p))


def _log_multisets(k: Tensor, n: Tensor) -> Tensor:
    """log(Γ(k + n) / (k! Γ(n))). By way of `betaln`, neither it nor its slope cancels for a large n."""
    return where(k == 0, 0, -log(k) - betaln(k, n))


def _log_choices(k: Tensor, others: Tensor) -> Tensor:
    """log((k + others)! / (k! others!))."""
    return where(others == 0, 0, _log_multisets(k, others + 1))


class Dirichlet(Distribution):
    """The law on the simplex with a density in proportion to Π xᵢ^(αᵢ - 1)."""

    @np.errstate(all="ignore")
    def logpdf(self, x: TensorLike, alpha: TensorLike) -> Tensor:
        """The logarithm of the density. As in SciPy, a point lies along x's first axis, and may lack its last entry."""
        x, alpha = _real(x), _real(alpha)
        if alpha.ndim != 1 or not x.ndim or len(alpha) - len(x) not in (0, 1):
            raise ValueError(
                f"dirichlet needs a vector alpha, and points of its length along the first axis of x, "
                f"but the shapes are {alpha.shape} and {x.shape}"
            )
        if len(x) < len(alpha):
            x = concatenate([x, 1 - x.sum(0, keepdims=True)])
        powers = xlogy(reshape(alpha - 1, (-1,) + (1,) * (x.ndim - 1)), x).sum(0)
        density = powers + gammaln(alpha.sum()) - gammaln(alpha).sum()
        is_outside = (x < 0).any(0) | (abs(x.sum(0) - 1) > _OFF_SIMPLEX)
        return squeeze(where((alpha > 0).all(), where(is_outside, -INF, density), math.nan)).copy()

    def pdf(self, x: TensorLike, alpha: TensorLike) -> Tensor:
        """The density."""
        return exp(self.logpdf(x, alpha))


class MultivariateNormal(Distribution):
    """The normal law of a vector. `cov` is a matrix, a vector of variances or one variance."""

    def logpdf(
        self, x: TensorLike, mean: TensorLike | None = None, cov: TensorLike = 1, allow_singular: bool = False
    ) -> Tensor:
        """The logarithm of the density at the points along x's last axis. The gradient in `cov` is symmetric.

        A `cov` that is not positive definite raises LinAlgError. With `allow_singular`, one of lower rank gives the
        density on the subspace that it spans.
        """
        x, cov = _real(x), _real(cov)
        mean = _real(np.zeros(cov.shape[:1]) if mean is None else mean)
        d = mean.size
        if d == 1 and x.ndim < 2:
            x = x[..., None]
        if mean.ndim > 1 or cov.shape not in [(), (d,), (d, d)] or x.shape[-1:] not in [(), (1,), (d,)]:
            raise ValueError(f"the shapes of x, mean and cov do not fit: {x.shape}, {mean.shape} and {cov.shape}")
        cov = (cov + cov.T) / 2 if cov.ndim == 2 else diag(cov * np.ones(d))
        deviations = x - reshape(mean, d)
        rows = reshape(deviations, (-1, d))
        density = _degenerate_normal(rows, cov) if allow_singular else _regular_normal(rows, cov)
        return squeeze(reshape(density, deviations.shape[:-1])).copy()

    def pdf(
        self, x: TensorLike, mean: TensorLike | None = None, cov: TensorLike = 1, allow_singular: bool = False
    ) -> Tensor:
        """The density."""
        return exp(self.logpdf(x, mean, cov, allow_singular))


def _regular_normal(rows: Tensor, cov: Tensor) -> Tensor:
    factor = linalg.cholesky(cov)
    z = linalg.solve_triangular(factor, rows.T, lower=True, check_finite=False)
    return -0.5 * (z * z).sum(0) - log(diagonal(factor)).sum() - len(cov) * _LOG_ROOT_2PI


def _degenerate_normal(rows: Tensor, cov: Tensor) -> Tensor:
    cutoff = 1e6 * np.finfo(float).eps  # SciPy's, relative to the largest variance
    variances = linalg.eigvalsh(cov)
    least = cutoff * abs(variances).max()
    counts = variances > least
    weights = matmul(rows, linalg.pinv(cov, cutoff))
    volume = log(where(counts, variances, 1)).sum() / 2 + counts.sum() * _LOG_ROOT_2PI
    is_outside = ~counts.all() & (linalg.norm(rows - weights @ cov, axis=1) > 1e3 * least)
    density = where(is_outside, -INF, -0.5 * (weights * rows).sum(1) - volume)
    return where(variances[0] < -least, math.nan, density)


norm = Normal()
t = StudentT()
laplace = Laplace()
cauchy = Cauchy()
uniform = Uniform()
beta = Beta()
expon = Exponential()
gamma = Gamma()
lognorm = LogNormal()
weibull_min = Weibull()
poisson = Poisson()
bernoulli = Bernoulli()
binom = Binomial()
nbinom = NegativeBinomial()
dirichlet = Dirichlet()
multivariate_normal = MultivariateNormal()
