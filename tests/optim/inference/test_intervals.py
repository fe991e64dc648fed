import numpy as np
import pytest
import scipy.sparse
from scipy.special import expit
from scipy.stats import norm, t

import optim
from optim import confidence_interval, losses
from optim.schedules import power

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 3))
Y = 1.0 * (rng.random(200) < expit(X[:, 0]))
AVERAGED = optim.Averaged(optim.SGD(power(0.5, 0.505)))
MEAN = optim.Stream(lambda m, y: (m - y) ** 2 / 2, lambda rng, n: (rng.normal(size=n),))


def fitted(X, y=Y, method=None, loss=losses.logistic, **options):
    return optim.minimize(optim.LinearSum(loss, X, y, **options), np.zeros(X.shape[1]), method)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("level", [0.5, 0.99])
def test_the_sandwich_of_a_logistic_regression(form, level):
    problem = optim.LinearSum(losses.logistic, form(X), Y, penalty=optim.L2(0.1), intercept=True)
    result = optim.minimize(problem, (np.zeros(3), 0.0))
    A, x = np.column_stack([X, np.ones(200)]), np.append(*result.x)
    p = expit(A @ x)
    inverse = np.linalg.inv((A.T * p * (1 - p)) @ A / 200 + np.diag([0.1, 0.1, 0.1, 0]))
    leverages = p * (1 - p) * np.sum(A @ inverse * A, axis=1) / 200
    half = t.ppf((1 + level) / 2, 196) * np.linalg.norm(inverse @ A.T * (p - Y) / (1 - leverages), axis=1) / 200
    low, high = confidence_interval(result, level)
    np.testing.assert_allclose([np.append(*low), np.append(*high)], [x - half, x + half], rtol=1e-9)


def test_weights_are_repeated_rows():
    counts = np.arange(200) % 4
    repeated = confidence_interval(fitted(X.repeat(counts, axis=0), Y.repeat(counts)))
    np.testing.assert_allclose(confidence_interval(fitted(X, weights=counts)), repeated, atol=1e-7)


def test_the_units_of_a_column_only_scale_its_interval():
    units = np.array([1e-6, 1, 1e6])
    np.testing.assert_allclose(
        confidence_interval(fitted(X * units)) * units, confidence_interval(fitted(X)), atol=1e-6
    )


def test_a_perfect_fit_has_an_interval_of_no_width():
    w = np.array([1.0, 0.0, -2.0])
    np.testing.assert_allclose(confidence_interval(fitted(X, X @ w, loss=losses.squared)), [w, w], atol=1e-12)


@pytest.mark.parametrize("level, quantile", [(0.8, 3.875), (0.9, 5.323), (0.95, 6.747), (0.98, 8.613)])
def test_random_scaling_follows_its_formula(level, quantile):
    # The quantiles are those tabulated by Abadir and Paruolo (1997).
    result = optim.minimize(MEAN, 1.0, AVERAGED, steps=99, record=range(100))
    means, k = result.history["x"], np.arange(1, 101)
    half = quantile * np.sqrt(np.sum(k**2 * (means - means[-1]) ** 2) / 100**3)
    low, high = confidence_interval(result, level)
    assert (result.x - low, high - result.x) == pytest.approx((half, half), rel=2e-4)


def test_a_root_has_an_interval_too():
    result = optim.find_root(lambda x, z: (z <= x) - 0.75, 0.0, MEAN.sample, AVERAGED, steps=3000)
    low, high = confidence_interval(result)
    assert 0.5 < low < norm.ppf(0.75) < high < 0.85


COLLINEAR = optim.Stream(lambda w, y: (w.sum() - y) ** 2, MEAN.sample)


@pytest.mark.filterwarnings("ignore::optim.ConvergenceWarning")
@pytest.mark.parametrize(
    "run, reason",
    [
        (lambda: fitted(X, penalty=optim.L1(0.01)), "not normal"),
        (lambda: fitted(X[:, [0, 1, 1]]), "singular"),
        (lambda: fitted(X * [1, 0, 1]), "singular"),
        (lambda: fitted(X, X[:, 0] > 0), "separated"),
        (lambda: fitted(X, weights=np.full(200, 1 / 200)), "too few"),
        (lambda: fitted(X[:3], Y[:3], loss=losses.squared), "too few"),
        (lambda: optim.minimize(fitted(X).problem, np.zeros(3), optim.GD(0.1), steps=3), "too far"),
        (lambda: optim.minimize(lambda x: x * x, 1.0), "no sampling"),
        (lambda: optim.minimize(MEAN, 1.0, optim.SGD(power(1, 0.6)), steps=50), "uniform average"),
        (lambda: optim.minimize(MEAN, 1.0, optim.Averaged(optim.SGD(0.1)), steps=50), "1/2 < p < 1"),
        (lambda: optim.minimize(MEAN, 1.0, AVERAGED, steps=3), "too few"),
        (lambda: optim.minimize(MEAN, 1.0, optim.Averaged(optim.SGD(power(1e9, 0.6))), steps=99), "diverged"),
        (lambda: optim.minimize(COLLINEAR, np.zeros(2), AVERAGED, steps=50), "singular"),
    ],
)
def test_an_interval_is_refused_where_its_assumptions_fail(run, reason):
    result = run()
    with pytest.raises(ValueError, match=reason):
        confidence_interval(result)


@pytest.mark.parametrize("level", [0, 1, 95, np.nan])
def test_a_level_must_be_a_probability(level):
    with pytest.raises(ValueError, match="level"):
        confidence_interval(fitted(X), level)


@pytest.mark.parametrize("scale", [1e-3, 1.0, 50.0])
def test_sampling_weights_give_the_variance_of_a_weighted_mean(scale):
    rng = np.random.default_rng(0)
    y, weights = rng.normal(size=200), scale * rng.exponential(size=200) * (np.arange(200) % 7 > 0)
    result = optim.minimize(optim.FiniteSum(lambda m, y: (m - y) ** 2, y, weights=weights), 0.0, optim.Newton())
    low, high = optim.confidence_interval(result, weights="sampling")
    error = np.linalg.norm(weights * (y - np.average(y, weights=weights)) / (weights.sum() - weights))
    assert (high - low) / 2 == pytest.approx(t.ppf(0.975, np.count_nonzero(weights) - 1) * error, rel=1e-7)
    with pytest.raises(ValueError, match="frequency"):
        optim.confidence_interval(result, weights="survey")
