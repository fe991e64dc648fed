"""The kernels against their formulas, and the step rules against their exponents."""

import math

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from scipy.special import gamma, kv

import minigrad as mg
from models import kernels
from models.kernels.pairwise import Pairwise


def matern(nu, bandwidth):
    def formula(X, Y):
        u = math.sqrt(2 * nu) * cdist(X, Y) / bandwidth
        return 2 ** (1 - nu) / gamma(nu) * u**nu * kv(nu, u)

    return formula


def spline(order):
    def series(X, Y):
        frequencies = 2 * np.pi * np.arange(1, 3000)
        angles = (X[:, None] - Y)[..., None] * frequencies
        return np.sum(2 * np.cos(angles) / frequencies ** (2 * order), axis=(2, 3))

    return series


FORMULAS = [
    (kernels.Gaussian(0.7), lambda X, Y: np.exp(-cdist(X, Y, "sqeuclidean") / (2 * 0.7**2))),
    (kernels.Laplacian(0.7), lambda X, Y: np.exp(-cdist(X, Y) / 0.7)),
    *[(kernels.Matern(0.7, nu), matern(nu, 0.7)) for nu in (0.5, 1.5, 2.5)],
    (kernels.Polynomial(4, 0.5), lambda X, Y: (X @ Y.T + 0.5) ** 4),
    (kernels.Polynomial(1, 0), lambda X, Y: X @ Y.T),
    (kernels.Min(), lambda X, Y: np.minimum(X[:, None], Y).prod(2)),
    *[(kernels.PeriodicSpline(order), spline(order)) for order in (2, 3, 5)],
    (kernels.Custom(lambda s, t: np.exp(-np.abs(s - t).sum())), lambda X, Y: np.exp(-cdist(X, Y, "cityblock"))),
]
each_kernel = pytest.mark.parametrize(("kernel", "formula"), FORMULAS, ids=[str(k)[:32] for k, _ in FORMULAS])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@each_kernel
def test_a_kernel_equals_its_formula_in_the_dtype_of_its_rows(kernel, formula, rng):
    X, Y = 2 * rng.random((7, 3)), 2 * rng.random((5, 3))
    expected = formula(X, Y)
    scale = np.abs(expected).max()
    np.testing.assert_allclose(kernel(X, Y), expected, rtol=0, atol=1e-10 * scale)
    single = kernel(X.astype(np.float32), Y.astype(np.float32))
    assert single.dtype == np.float32
    np.testing.assert_allclose(single, expected, rtol=0, atol=1e-5 * scale)


@each_kernel
def test_compiled_tiles_equal_eager_ones_at_ragged_edges(kernel, formula, rng):
    X, Y, coef = rng.random((300, 3)), rng.random((270, 3)), rng.random((270, 2))
    compiled, expected = Pairwise(kernel.pair, pairs=10**9, columns=3), kernel(X, Y)
    assert compiled.compiled
    rounding = 1e-12 * np.abs(expected).max()
    np.testing.assert_allclose(compiled.matrix(X, Y), expected, rtol=0, atol=rounding)
    np.testing.assert_allclose(compiled.times(X, Y, coef), expected @ coef, rtol=0, atol=270 * rounding)


def test_the_first_spline_is_half_the_second_bernoulli_polynomial(rng):
    s, t = rng.normal(size=(6, 1)), rng.normal(size=(4, 1))
    u = (s - t.T) % 1
    np.testing.assert_allclose(kernels.PeriodicSpline(1)(s, t), (u**2 - u + 1 / 6) / 2, atol=1e-14)


@pytest.mark.parametrize("pairs", [1, 10**9], ids=["eager", "compiled"])
@pytest.mark.parametrize(("dtype", "far"), [(np.float32, 4096), (np.float64, 1e12)])
def test_close_points_far_from_the_origin_keep_their_distance(dtype, far, pairs):
    X = np.array([[far], [far + 0.5], [-far]], dtype)
    gram = Pairwise(kernels.Gaussian(2**-0.5).pair, pairs, 1).matrix(X, X)
    np.testing.assert_allclose(gram[0], [1, math.exp(-0.25), 0], rtol=1e-6)
    assert kernels.Gaussian(2**-0.5)(X[:1], X[1:2]).item() == pytest.approx(0.7788, abs=1e-4)


def test_the_default_bandwidth_is_the_weighted_spread(rng):
    X, weights = rng.normal(size=(9, 2)), rng.integers(0, 4, 9)
    expected = math.sqrt(X.repeat(weights, axis=0).var(0).sum())
    assert kernels.Gaussian().adapted(X, weights).bandwidth == pytest.approx(expected)
    np.testing.assert_allclose(kernels.Gaussian()(1e3 * X + 5), kernels.Gaussian()(X))
    np.testing.assert_array_equal(kernels.Gaussian()(np.full((3, 2), 0.1)), np.ones((3, 3)))


@pytest.mark.parametrize("hold", [np.ndarray.tolist, np.asfortranarray, pd.DataFrame, scipy.sparse.csr_array, np.uint8])
def test_rows_may_be_held_in_any_form(hold):
    X = np.array([[0, 200], [3, 0], [255, 1]])
    np.testing.assert_array_equal(kernels.Laplacian(99)(hold(X)), kernels.Laplacian(99)(X.astype(float)))


@pytest.mark.parametrize(
    "kernel",
    [kernels.Gaussian(0.7), kernels.Laplacian(0.7), kernels.Matern(0.7, 2.5), kernels.PeriodicSpline(1)],
    ids=str,
)
def test_fourier_features_approximate_their_kernel(kernel, rng):
    X = rng.random((6, 2))
    waves, amplitudes = kernel.waves(200_000, 2, rng)
    features = amplitudes * np.cos(X @ waves[:, :-1].T + waves[:, -1])
    np.testing.assert_allclose(features @ features.T, kernel(X), atol=0.01 * kernel(X).max())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: kernels.Gaussian(0), "bandwidth"),
        (lambda: kernels.Gaussian(np.nan), "bandwidth"),
        (lambda: kernels.Gaussian("scale"), "bandwidth"),
        (lambda: kernels.Matern(nu=2), "nu"),
        (lambda: kernels.Polynomial(2.5), "degree"),
        (lambda: kernels.Polynomial(2, -1), "offset"),
        (lambda: kernels.PeriodicSpline(0), "order"),
        (lambda: kernels.Min()([[-1.0]]), "non-negative"),
        (lambda: kernels.Min()([1.0, 2.0]), "rows, columns"),
        (lambda: kernels.Min()([[1.0]], [[1.0, 2.0]]), "same columns"),
        (lambda: kernels.Min()([[np.nan]]), "NaN"),
        (lambda: kernels.Min()([["1"]]), "real numbers"),
        (lambda: kernels.Polynomial(9)([[1e99]]), "overflows"),
        (lambda: kernels.Custom(lambda s, t: s * t)([[1.0, 2.0]]), "one number"),
        (lambda: kernels.averaged_step(0, 2, 0.5), "n must"),
        (lambda: kernels.accelerated_step(9, 0.5, 0.5), "a must"),
        (lambda: kernels.online_step(2, -1), "r must"),
        (lambda: kernels.eigenvalue_decay(kernels.Min(), [[1.0], [2.0]]), "40 rows"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_a_branch_on_values_names_the_way_out():
    with pytest.raises(mg.TraceError, match="where"):
        kernels.Custom(lambda s, t: s[0] if s[0] < t[0] else t[0])([[1.0]])


@pytest.mark.parametrize(
    ("kernel", "a"), [(kernels.Min(), 2), *[(kernels.PeriodicSpline(order), 2 * order) for order in (1, 2, 3)]], ids=str
)
def test_the_decay_of_the_eigenvalues_is_recovered_from_a_sample(kernel, a, rng):
    assert kernels.eigenvalue_decay(kernel, rng.random((3000, 1))) == pytest.approx(a, rel=0.05)


def test_the_gaussian_kernel_decays_faster_than_the_splines(rng):
    assert kernels.eigenvalue_decay(kernels.Gaussian(), rng.random((300, 1))) > 8


@pytest.mark.parametrize(
    ("rule", "a", "r", "exponent"),
    [
        (kernels.averaged_step, 2, 0.75, -1 / 2),
        (kernels.averaged_step, 4, 0.375, 0),
        (kernels.averaged_step, 2, 1.25, -3 / 5),  # as for r = 1
        (kernels.averaged_step, 4, 0.125, 0),  # never above the base
        (kernels.accelerated_step, 6, 0.25, -1 / 2),
        (kernels.accelerated_step, 6, 0.1, 0),
    ],
)
def test_step_rules(rule, a, r, exponent):
    assert rule(1000, a, r, base=3) == pytest.approx(3 * 1000**exponent)


def test_the_online_step_follows_the_horizon_but_falls_no_faster_than_the_root():
    assert kernels.online_step(2, 0.5, base=3)(999) == pytest.approx(0.3)
    assert kernels.online_step(2, 1, base=3)(99) == pytest.approx(0.3)
