"""The one-pass solvers: step by step against the recursion, and their rates against theory."""

import numpy as np
import pytest

from models import KernelRegressor, kernels

BERNOULLI = {1: lambda x: x - 0.5, 2: lambda x: x**2 - x + 1 / 6, 3: lambda x: x**3 - 1.5 * x**2 + x / 2}


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    X = rng.random((600, 2))
    return X, 5 + np.sin(4 * X[:, 0]) * X[:, 1] + 0.1 * rng.normal(size=600)


def row_by_row(gram, y, lr, l2, intercept, epochs):
    """The coefficients and the intercept, averaged over all iterates, the first included."""
    a, b = np.zeros(len(y)), intercept * y[0]
    iterates = [np.append(a, b)]
    for k, i in enumerate(list(range(len(y))) * epochs):
        b += intercept * (y[i] - gram[i] @ a - b) / (k + 1)
        residual = y[i] - gram[i] @ a - b
        a = (1 - lr(k) * l2) * a
        a[i] += lr(k) * residual
        iterates.append(np.append(a, b))
    return np.mean(iterates, axis=0)


@pytest.mark.parametrize(
    ("lr", "l2", "intercept", "epochs"),
    [(0.5, 0, False, 1), (0.5, 0.01, True, 1), (lambda k: (k + 1) ** -0.3, 0.001, True, 3), (0.4, 2.5, False, 1)],
)
def test_averaged_sgd_equals_its_recursion(data, lr, l2, intercept, epochs):
    X, y = data
    kernel = kernels.Gaussian(0.3)
    model = KernelRegressor(kernel, l2, "asgd", lr=lr, fit_intercept=intercept, epochs=epochs).fit(X, y)
    expected = row_by_row(kernel(X), y, lr if callable(lr) else lambda k: lr, l2, intercept, epochs)
    np.testing.assert_allclose(np.append(model.dual_coef_, model.intercept_), expected, atol=1e-11)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel": kernels.Gaussian(0.3), "lr": 0.5, "l2": 0.01},
        {"kernel": kernels.Gaussian(0.3), "lr": kernels.online_step(2, 0.75)},
        {"kernel": kernels.Polynomial(2)},
    ],
)
def test_partial_fit_does_not_care_how_the_rows_are_cut(data, options, weighted):
    X, y = data
    weights = np.random.default_rng(1).exponential(size=600) if weighted else np.ones(600)
    whole = KernelRegressor(solver="asgd", **options).fit(X, y, weights)
    parts = KernelRegressor(**options)
    for part in np.split(np.arange(600), [1, 2, 333]):
        parts.partial_fit(X[part], y[part], weights[part])
    np.testing.assert_allclose(parts.predict(X), whole.predict(X), rtol=1e-11)
    assert parts.result_.steps == 600


def test_partial_fit_goes_on_from_an_exact_fit(data):
    X, y = data
    model = KernelRegressor().fit(X[:200], y[:200]).partial_fit(X[200:210], y[200:210])
    assert len(model.centres_) == 210
    assert np.mean((model.predict(X[300:]) - y[300:]) ** 2) < 1.5 * 0.1**2


def test_only_averaged_sgd_offers_partial_fit(data):
    assert not hasattr(KernelRegressor(solver="nystrom"), "partial_fit")
    model = KernelRegressor(kernels.Gaussian(1), solver="features", n_components=9).fit(*data)
    with pytest.raises(ValueError, match="cannot go on"):
        model.set_params(solver="asgd").partial_fit(*data)


@pytest.mark.parametrize("solver", ["asgd", "accelerated"])
def test_sorted_rows_are_learned_as_well_as_shuffled_ones(data, solver):
    X, y = data
    order = np.argsort(y)
    model = KernelRegressor(kernels.Gaussian(0.3), solver=solver, random_state=0)
    assert model.fit(X[order], y[order]).score(X, y) > model.fit(X, y).score(X, y) - 0.03 > 0.8


@pytest.mark.parametrize("solver", ["asgd", "accelerated"])
def test_weights_move_the_fit_to_the_weighted_mean(solver):
    y = np.random.default_rng(0).integers(0, 2, 2000).astype(float)
    model = KernelRegressor(kernels.Gaussian(1), solver=solver, fit_intercept=False)
    model.fit(np.zeros((2000, 1)), y, 1 + 2 * y)
    assert model.predict([[0]])[0] == pytest.approx(0.75, abs=0.1)


@pytest.mark.parametrize("solver", ["asgd", "accelerated"])
@pytest.mark.parametrize("lr", [50.0, 1e9])
def test_a_step_far_too_large_is_named(data, solver, lr):
    model = KernelRegressor(kernels.Gaussian(0.3), solver=solver, lr=lr)
    with pytest.raises(ValueError, match="diverge.*lr") as caught:
        model.fit(*data)
    assert "step size" in str(caught.value)
    assert not hasattr(model, "dual_coef_")


def test_a_failed_partial_fit_keeps_what_was_learned(data):
    X, y = data
    model = KernelRegressor(kernels.Gaussian(0.3), lr=0.5).partial_fit(X[:300], y[:300])
    with pytest.raises(ValueError, match="diverged"):
        model.set_params(lr=99).partial_fit(X[300:], y[300:])
    model.set_params(lr=0.5).partial_fit(X[300:], y[300:])
    expected = KernelRegressor(kernels.Gaussian(0.3), lr=0.5).partial_fit(X, y)
    np.testing.assert_allclose(model.predict(X), expected.predict(X), rtol=1e-11)


@pytest.mark.parametrize(
    ("solver", "order", "k", "slope"),
    [("asgd", 1, 2, -0.67), ("asgd", 2, 2, -0.69), ("asgd", 1, 3, -0.66), ("asgd", 2, 1, -0.27)]
    + [("accelerated", 3, 2, -0.73)],
)
def test_the_risk_falls_at_its_rate(solver, order, k, slope):
    """Theory has the slopes −0.75, −0.75, −0.8, −0.25 and −0.75; these are what plain NumPy gives at these sizes."""
    kernel, a, target = kernels.PeriodicSpline(order), 2 * order, BERNOULLI[k]
    rule = kernels.averaged_step if solver == "asgd" else kernels.accelerated_step
    rng, grid = np.random.default_rng(0), (np.arange(200)[:, None] + 0.5) / 200
    sizes, risks = 100 * 2 ** np.arange(6), []
    for n in sizes:
        lr = rule(n, a, r=(2 * k - 1) / (2 * a), base=1 / kernel([[0]]).item())
        model = KernelRegressor(kernel, solver=solver, n_components=40, lr=lr, fit_intercept=False, random_state=0)
        errors = []
        for _ in range(8):  # each with four draws of the noise, as the columns of y
            X = rng.random((n, 1))
            errors.append(model.fit(X, target(X) + 0.1 * rng.normal(size=(n, 4))).predict(grid) - target(grid))
        risks.append(np.mean(np.square(errors)))
    assert np.polyfit(np.log(sizes), np.log(risks), 1)[0] == pytest.approx(slope, abs=0.08)
