"""The status is true whatever the units, and the message names the cause."""

import numpy as np
import pytest
import scipy.optimize

import minigrad as mg
import optim
from optim import losses, minimize

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 3))
Y = X @ [1.0, -2.0, 0.5] + rng.normal(size=60)
LABELS = Y + 2 * rng.logistic(size=60) > 0


def fit(kind, loss, dtype, columns=1.0, target=1.0, factor=1.0):
    A, y = (X * columns).astype(dtype), LABELS if loss is losses.logistic else (Y * target).astype(dtype)
    scaled = loss if factor == 1 else lambda z, y: factor * loss(z, y)
    problems = {
        "linear": lambda: optim.LinearSum(scaled, A, y),
        "rows": lambda: optim.FiniteSum(lambda w, A, y: scaled(A @ w, y), A, y),
        "function": lambda: lambda w: scaled(A @ w, y).mean(),
    }
    result = minimize(problems[kind](), np.zeros(3, dtype), jit=False)
    return result.status, A @ result.x / target


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("loss", [losses.squared, losses.logistic], ids=["squared", "logistic"])
@pytest.mark.parametrize("kind", ["linear", "rows", "function"])
def test_units_decide_neither_the_status_nor_the_predictions(kind, loss, dtype):
    _, expected = fit(kind, loss, np.float64)
    for power in (-6, -4, -2, 3, 6) if dtype is np.float32 else (-12, -8, -4, 4, 10):
        scale = 10.0**power
        changes = [{"columns": scale}, {"columns": np.array([1, scale, 1])}, {"factor": scale}]
        for change in changes + [{"target": scale}] * (loss is losses.squared):
            status, predictions = fit(kind, loss, dtype, **change)
            assert status == "converged", change
            error = np.abs(predictions - expected).max() / np.abs(expected).max()
            assert error < 10 * np.finfo(dtype).eps ** 0.45, change


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize("centre", [0.0, 1e4])
def test_an_unstable_step_diverges_in_any_units(scale, centre):
    with pytest.warns(optim.ConvergenceWarning, match="step size"):
        result = minimize(lambda x: scale * (x - centre) ** 2, centre + 1, optim.SGD(1.1 / scale), steps=40)
    assert result.status == "diverged"


@pytest.mark.parametrize("method", [optim.Adam(), optim.SGD(0.05)], ids=repr)
def test_jitter_around_an_exact_fit_is_no_divergence(method):
    y = X @ [0.1, 0.2, 0.3]
    assert minimize(optim.LinearSum(losses.squared, X, y), np.linalg.lstsq(X, y)[0], method, steps=50).success


@pytest.mark.parametrize(
    ("problem", "method", "steps"),
    [
        (optim.FiniteSum(lambda x, w: mg.sqrt(w * x), [1.0, 2.0]), optim.Adam(1e-3), 3000),
        (optim.Stream(lambda x, w: mg.sqrt(w * x), lambda rng, n: (1 + rng.random(n),)), optim.SGD(0.01), 300),
        (mg.sqrt, optim.Averaged(optim.SGD(0.01)), 300),
        (mg.log, optim.SGD(0.3), 5),
        (lambda x: mg.sqrt(x) + x, optim.Newton(), None),
        (lambda x: mg.sqrt(x) + x, None, None),
    ],
)
def test_leaving_the_domain_is_named(problem, method, steps):
    with pytest.warns(optim.ConvergenceWarning, match="domain.*detect_anomaly"):
        assert not minimize(problem, 1.0, method, steps=steps).success


@pytest.mark.parametrize("method", [None, optim.Newton(), optim.GD()], ids=repr)
@pytest.mark.parametrize("jit", [False, True])
def test_a_failed_factorization_is_backed_off_from(method, jit):
    barrier = lambda x: -mg.log(mg.linalg.cholesky(1 - 100 * x.reshape(1, 1))).sum() - 100 * x
    result = minimize(barrier, -0.05, method, jit=jit)
    assert result.success and result.x == pytest.approx(0.005)


def test_the_likelihood_of_a_gaussian_process():
    t = np.linspace(0, 5, 50)
    y = np.sin(t) + 0.01 * np.random.default_rng(0).normal(size=50)

    def likelihood(p):
        K = mg.exp(p[0] - (t[:, None] - t) ** 2 * mg.exp(-2 * p[1]) / 2) + mg.exp(2 * p[2]) * np.eye(50)
        L = mg.linalg.cholesky(K)
        return (mg.linalg.solve(L, y) ** 2).sum() / 2 + mg.log(np.diag(L)).sum()

    result = minimize(likelihood, np.zeros(3))
    assert result.status == "converged" and 0.007 < np.exp(result.x[2]) < 0.013


@pytest.mark.parametrize(("d", "unit", "l1"), [(1, 1e3, 0), (1, 1e-6, 0), (6, 1.0, 0), (4, 1.0, 0.02)])
@pytest.mark.parametrize("kind", ["linear", "rows"])
def test_quantile_regression_reaches_the_optimum_of_its_linear_program(kind, d, unit, l1):
    rng = np.random.default_rng(d)
    A = rng.lognormal(size=(120, d))
    y = A.sum(axis=1) * (1 + 0.2 * rng.normal(size=120)) + 1
    pinball = lambda z, y: mg.maximum(0.9 * (y - z), 0.1 * (z - y))
    penalty = optim.L1(l1) if l1 else None
    if kind == "linear":
        result = minimize(optim.LinearSum(pinball, A * unit, y * unit, None, penalty, True), (np.zeros(d), 0.0))
    else:
        problem = optim.FiniteSum(lambda p, A, y: pinball(A @ p[0] + p[1], y), A * unit, y * unit, penalty=penalty)
        result = minimize(problem, (np.zeros(d), 0.0))
    design, strengths = np.column_stack([A, np.ones(120)]), [l1] * d + [l1 * (kind == "rows")]
    costs = np.concatenate([strengths, strengths, np.repeat([0.9, 0.1], 120) / 120])
    program = scipy.optimize.linprog(costs, A_eq=np.hstack([design, -design, np.eye(120), -np.eye(120)]), b_eq=y)
    assert result.status == "converged" and result.value / unit == pytest.approx(program.fun, rel=1e-9)
