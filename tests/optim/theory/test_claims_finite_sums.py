"""Variance reduction: linear convergence with a constant step, and what it stores."""

import tracemalloc

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer

import minigrad as mg
import optim
from optim.theory import bound, constants

MINIMUM = 0.142518366934581


@pytest.fixture(scope="module")
def cancer():
    X, y = load_breast_cancer(return_X_y=True)
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    return optim.LinearSum(optim.losses.logistic, X, y, penalty=optim.L2(1 / len(y)))


@pytest.fixture(scope="module")
def least_squares():
    """Rows of norm 1, so that L_max = 1, and the least value."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 10)), rng.normal(size=300)
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    problem = optim.LinearSum(optim.losses.squared, X, y)
    return problem, problem(np.linalg.lstsq(X, y)[0])


def passes_to_converge(problem, method, epochs, **options):
    run = optim.minimize(problem, np.zeros(30), method, epochs=epochs, record=epochs + 1, tol=0, **options).history
    return run["passes"][run["value"] - MINIMUM <= 1e-10].min(initial=np.inf)


def test_the_reference_optimum(cancer):
    for method in (optim.Newton(), optim.LBFGS()):
        assert optim.minimize(cancer, np.zeros(30), method, tol=1e-12).value == pytest.approx(MINIMUM, abs=1e-15)


@pytest.mark.parametrize("kind, share, seen", [(optim.SAG, 1, 18), (optim.SAGA, 1 / 3, 19), (optim.SVRG, 1 / 3, 24)])
def test_variance_reduction_needs_about_twenty_passes(cancer, kind, share, seen):
    method = kind(share / constants(cancer).L_max)
    passes = [passes_to_converge(cancer, method, 30, seed=seed) for seed in range(10)]
    # The figure is that of one run, so it has a run's deviation, and the history resolves one epoch.
    assert np.mean(passes) == pytest.approx(seen, abs=2 * np.std(passes, ddof=1) + 1)


def test_gd_needs_hundreds_of_passes_and_sgd_stalls(cancer):
    step, w, needed = 1 / constants(cancer).L, np.zeros(30), 0
    while cancer(w) - MINIMUM > 1e-10:
        w = w - step * (cancer.X.T @ (1 / (1 + np.exp(-cancer.X @ w)) - cancer.y) + w) / cancer.n
        needed += 1
    assert passes_to_converge(cancer, optim.GD(step), 500) == needed > 360
    sgd = optim.SGD(1 / (3 * constants(cancer).L_max))
    gaps = optim.minimize(cancer, np.zeros(30), sgd, epochs=30, record=31).history["value"][10:] - MINIMUM
    assert 3e-3 < np.median(gaps) < 3e-2


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("method", [optim.SVRG(1 / 3), optim.SAGA(1 / 3), optim.SAG(1 / 16)], ids=repr)
def test_convergence_is_linear_on_any_finite_sum_even_with_rows_drawn_twice(method, batch_size):
    # Of 12 rows, a batch of 8 nearly always repeats one. The rows are 1-smooth and not a linear model.
    centres = np.random.default_rng(0).normal(size=(12, 2))
    problem = optim.FiniteSum(lambda x, c: mg.sqrt(1 + ((x - c) ** 2).sum(axis=1)), centres)
    options = {"steps": 1200, "batch_size": batch_size, "record": [400, 800, 1200]}
    norms = optim.minimize(problem, np.full(2, 0.5), method, **options).history["grad_norm"]
    assert np.all(norms[1:] <= np.maximum(norms[:-1] / 1000, 1e-14))
    assert optim.minimize(problem, np.full(2, 0.5), optim.SGD(method.lr), **options).grad_norm > 1e-3


def test_sag_on_least_squares_is_poor_with_the_step_that_suits_the_logistic_loss(least_squares):
    problem, least = least_squares
    gap = lambda method: optim.minimize(problem, np.zeros(10), method, epochs=30).value - least
    assert gap(optim.SAG(1 / 16)) < 1e-10
    assert gap(optim.SAG(1.0)) > 100 * max(gap(optim.SAG(1 / 16)), 1e-15)


def test_sag_refuses_shuffling_under_which_it_diverges(least_squares):
    problem, least = least_squares
    with pytest.raises(ValueError, match="replacement"):
        optim.minimize(problem, np.zeros(10), optim.SAG(1.0), epochs=1, sampling="shuffle")

    rng, w, table = np.random.default_rng(0), np.zeros(10), np.zeros((300, 10))
    for j in np.concatenate([rng.permutation(300) for _ in range(30)]):
        table[j] = (problem.X[j] @ w - problem.y[j]) * problem.X[j]
        w = w - table.mean(axis=0)
    assert problem(w) - least > 1000


def peak_bytes(problem, d, method):
    optim.minimize(problem, np.zeros(d), method, steps=10, jit=False)  # imports are not part of the run
    tracemalloc.start()
    try:
        optim.minimize(problem, np.zeros(d), method, steps=10, jit=False)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_only_a_table_for_a_general_loss_takes_n_times_d_numbers():
    X, y = np.random.default_rng(0).normal(size=(20_000, 200)), np.zeros(20_000)
    linear = optim.LinearSum(optim.losses.squared, X, y + 1)
    general = optim.FiniteSum(lambda w, X, y: optim.losses.squared(X @ w, y), X, y + 1)
    assert peak_bytes(general, 200, optim.SVRG(1e-3)) < X.nbytes / 4
    for method in (optim.SAGA(1e-3), optim.SAG(1e-3)):
        assert peak_bytes(linear, 200, method) < X.nbytes / 4
        assert peak_bytes(general, 200, method) > X.nbytes


@pytest.mark.parametrize("J, b", [(1, 4), (4, 16), (5, 1)])
def test_svrg_meets_its_bounds_on_rows_that_are_not_convex(J, b):
    # The rows aᵢx²/2 + cᵢx have curvatures of both signs, up to 1. Their mean is x²/10, so μ = 0.2.
    a, c = np.array([1.0, -0.6, 1.0, -0.6]), np.array([1.0, 2.0, -3.0, 0.0])
    problem = optim.FiniteSum(lambda x, a, c: a * x * x / 2 + c * x, a, c)
    method = optim.SVRG(2 / (1 + np.sqrt(1 + 16 * J**2 / b)), epoch_length=J)
    k = np.arange(0, 20 * J + 1)
    options = {"steps": 20 * J, "batch_size": b, "record": k}
    runs = [optim.minimize(problem, 1.0, method, seed=seed, **options).history for seed in range(10)]
    known = {"L_max": 1, "mu": 0.2, "gap": 0.1, "batch_size": b}
    assert np.all(np.mean([run["value"] for run in runs], axis=0)[1:] <= bound(method, k[1:], **known))
    least = np.minimum.accumulate(np.mean([run["grad_norm"] ** 2 for run in runs], axis=0))
    assert np.all(least[:-1] <= bound(method, k[1:], on="gradient", **known))


@pytest.mark.parametrize("J, b, lr", [(1, 1, 1.0), (3, 1, 0.1), (4, 16, 0.5)])
def test_the_average_of_svrg_meets_its_bound_on_convex_rows(J, b, lr):
    # Rows that are 1-smooth and nearly |x − c|/10, on which an average is as slow as it can be.
    centres = np.array([-0.3, -0.1, 0.1, 0.3])
    problem = optim.FiniteSum(lambda x, c: mg.sqrt(1 + (10 * (x - c)) ** 2) / 100, centres)
    method, k = optim.Averaged(optim.SVRG(lr, epoch_length=J)), np.array([0, 1, 5, 10, 30, 100, 200])
    options = {"steps": 200, "batch_size": b, "record": k, "tol": 0}
    values = [optim.minimize(problem, 2.0, method, seed=seed, **options).history["value"] for seed in range(4)]
    ratios = (np.mean(values, axis=0) - problem(0.0)) / bound(method, k, L_max=1, D=2, batch_size=b)
    assert 0.4 < ratios.max() <= 1


def test_the_average_of_svrg_has_the_rate_one_over_s_on_convex_rows():
    rng = np.random.default_rng(0)
    X = rng.choice([-1.0, 1.0], size=(200, 40)) * np.logspace(-4, 0, 40)  # curvature at every scale
    y = X @ np.ones(40)
    residual = rng.normal(size=200)
    residual -= X @ np.linalg.lstsq(X, residual)[0]  # noise that leaves the minimum where it is
    problem = optim.LinearSum(optim.losses.squared, X, y + residual)
    method = optim.Averaged(optim.SVRG(1 / (3 * constants(problem).L_max)))
    epochs = np.array([8, 32, 128])
    least, slope = problem(np.ones(40)), lambda gaps: np.polyfit(np.log(epochs), np.log(gaps), 1)[0]
    run = lambda seed: optim.minimize(problem, np.zeros(40), method, epochs=128, record=200 * epochs, seed=seed)
    slopes = [slope(run(seed).history["value"][1:] - least) for seed in range(8)]

    # On a quadratic the expected iterate is that of gradient descent, whose average is known in closed form.
    curvatures, axes = np.linalg.eigh(X.T @ X / 200)
    counts, shrink = 200 * epochs[:, None] + 1, method.lr * curvatures
    errors = (1 - (1 - shrink) ** counts) / (counts * shrink) * (np.ones(40) @ axes)
    expected = slope(errors**2 @ curvatures / 2)
    assert np.mean(slopes) == pytest.approx(expected, abs=4 * np.std(slopes, ddof=1) / np.sqrt(8))
    assert round(expected) == -1
