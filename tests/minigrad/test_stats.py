"""`mg.stats` against SciPy: in the bulk, at the edges of the support, far out, and for bad parameters."""

import numpy as np
import pytest
from scipy import special, stats

import minigrad as mg

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
# For each family, shape parameters: ordinary ones, then others at their limits and beyond.
CONTINUOUS = {
    **dict.fromkeys(["norm", "expon", "laplace", "cauchy", "uniform"], []),
    **dict.fromkeys(["gamma", "lognorm", "weibull_min"], [[2.5, 1, 0.3, 30, 0, -1]]),
    "t": [[2.5, 1, 300, np.inf, 0]],
    "beta": [[2.5, 1, 0.3, 40, 0], [1.5, 1, 0.4, 90, 1]],
}
DISCRETE = {
    "poisson": [[2.5, 0, 400, -1]],
    "bernoulli": [[0.3, 0, 1, 1e-20, 2]],
    "binom": [[7, 0, 5, 5, 1000, 2.5], [0.3, 0.5, 0, 1, 0.1, 0.5]],
    "nbinom": [[2.5, 3, 400, 0], [0.3, 1, 0.9, 0.5]],
}
TAILS = ["cdf", "sf", "logcdf", "logsf"]


def methods(name):
    return [*TAILS, *(["logpdf", "pdf"] if name in CONTINUOUS else ["logpmf", "pmf"])]


@pytest.mark.parametrize("name", [*CONTINUOUS, *DISCRETE])
def test_values_are_scipys(name):
    shapes = (CONTINUOUS | DISCRETE)[name]
    x = np.array([-1e4, -30, -1, 0, 1e-12, 0.25, 1, 2, 2.5, 5, 7, 30, 400, 1e5, np.nan])[:, None]
    placings = [{}, {"loc": 1, "scale": 4}, {"scale": 0}] if name in CONTINUOUS else [{}, {"loc": -2}]
    for method in methods(name):
        for placing in placings:
            expected = getattr(getattr(stats, name), method)(x, *shapes, **placing)
            found = getattr(getattr(mg.stats, name)(*shapes, **placing), method)(x).numpy()
            expected[:, np.isnan(expected[0])] = np.nan  # for bad parameters SciPy has 1 beyond a finite support
            if method.startswith("log"):  # SciPy takes some logarithms of what has rounded to 0 or 1
                expected = np.where((expected == -np.inf) & (found < -700), found, expected)
            np.testing.assert_allclose(found, expected, 1e-10, 1e-15 * method.startswith("log"), strict=True)


@pytest.mark.parametrize("name", [*CONTINUOUS, *DISCRETE])
def test_derivatives_batched_and_compiled(name, same):
    shapes = [values[0] for values in (CONTINUOUS | DISCRETE)[name]]
    family = getattr(mg.stats, name)
    if name in CONTINUOUS:
        f = lambda p: mg.stack([getattr(family, m)(p[:2], *p[4:], p[2], p[3]) for m in ["logpdf", "logsf"]])
        p = np.array([0.4, 1.9, 0.1, 2.0, *shapes])
    else:
        fixed = shapes[:1] * (name == "binom")
        f = lambda p: mg.stack(
            [getattr(family, m)([0, 4 * (name != "bernoulli")], *fixed, *p) for m in ["pmf", "logsf"]]
        )
        p = np.array(shapes[len(fixed) :])
    mg.check_grads(f, (p,))
    both = mg.value_and_grad(lambda p: f(p).sum())
    found = mg.jit(mg.vmap(both))(p[None])
    for a, b in zip(found, both(p)):
        np.testing.assert_allclose(a[0], b, 1e-9)


def test_a_point_outside_the_support_spoils_no_gradient(equals):
    def loss(a):
        density = mg.stats.gamma.logpdf([-1.0, 2.0, np.inf], a)
        return np.where(np.isfinite(density), density, 0).sum()

    equals(mg.grad(loss)(3.0), np.log(2) - special.digamma(3))


def test_tails_beyond_the_range_of_floats(equals):
    equals(mg.stats.laplace.logsf(1e3), -1e3 - np.log(2))
    equals(mg.stats.cauchy.logcdf(-1e200), -np.log(np.pi * 1e200))
    equals(mg.stats.t.logpdf(1e200, 1), -np.log(np.pi) - 400 * np.log(10))
    equals(mg.grad(lambda c: mg.stats.weibull_min.logsf(100.0, c))(2.0), -1e4 * np.log(100))


COV = np.array([[2.0, 0.5, 0.1], [0.5, 1.0, 0.3], [0.1, 0.3, 1.5]])
POINTS = np.random.default_rng(0).standard_normal((2, 4, 3))


@pytest.mark.parametrize(
    "args",
    [
        (POINTS, [1, 2, 3], COV), (POINTS[0, 0], None, COV), (POINTS[0, :1], [1, 2, 3], 2.0),
        (POINTS[0, 0], 1.0, 2.0), (0.5,), (POINTS[..., :1], [1.0], [[2.0]]), (POINTS, None, COV, True),
        ([[1, 2], [1, 0]], [0, 0], [[1, 2], [2, 4]], True), (0.5, [1, 2, 3], [1, 2, 3]),
    ],
)  # fmt: skip
def test_the_multivariate_normal(args, same):
    for method in "logpdf", "pdf":
        same(getattr(mg.stats.multivariate_normal, method)(*args), getattr(stats.multivariate_normal, method)(*args))


def test_derivatives_of_the_multivariate_laws(run, same):
    mg.check_grads(mg.stats.multivariate_normal.logpdf, (POINTS[0], np.ones(3), COV))
    mg.check_grads(mg.stats.dirichlet.logpdf, (np.array([0.2, 0.3]), np.array([0.5, 2, 3])))
    z = np.linalg.solve(COV, POINTS[0, 0])
    found = run(mg.grad(lambda cov: mg.stats.multivariate_normal.logpdf(POINTS[0, 0], cov=cov)))(COV)
    same(found, (np.outer(z, z) - np.linalg.inv(COV)) / 2)


def test_dirichlet(run, same):
    alpha, x = np.array([1, 2.5, 3]), np.array([[0.2, 0.0, 0.5], [0.3, 0.5, 0.0], [0.5, 0.5, 0.5]])
    for points in x, x[:2], x[:, 0], x[:, :1]:
        same(run(mg.stats.dirichlet.logpdf)(points, alpha), stats.dirichlet.logpdf(points, alpha))
    assert mg.stats.dirichlet.pdf([[0.5, -0.1], [0.6, 1.1]], [2, 2]).tolist() == [0, 0]


def test_a_probability_of_zero_has_its_slope(equals):
    equals(mg.grad(lambda p: mg.stats.bernoulli.pmf(1, p))(0.0), 1)
    equals(mg.jacfwd(lambda p: mg.stats.binom.pmf([0, 1, 2], 3, p))(0.0), [-3, 3, 0])
    equals(mg.grad(lambda mu: mg.stats.poisson.pmf(1, mu))(0.0), 1)
    equals(mg.grad(lambda p: mg.stats.nbinom.pmf(1, 2, p))(1.0), -2)
