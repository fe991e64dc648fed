"""Losses, penalties, schedules and problems: their values, and the data that they take or refuse."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special

import minigrad as mg
import optim
from optim import losses
from optim.problems.objective import Objective

rng = np.random.default_rng(0)
X, Y, W = rng.integers(-3, 4, (12, 3)).astype(float), rng.normal(size=12), rng.normal(size=3)


def test_losses_match_their_formulas():
    z, y = np.array([-3.0, 0.2, 40.0]), np.array([1.0, 0.0, 0.0])
    np.testing.assert_allclose(losses.squared(z, y).numpy(), (z - y) ** 2 / 2)
    np.testing.assert_allclose(losses.huber(z, y, delta=2).numpy(), scipy.special.huber(2, z - y))
    np.testing.assert_allclose(losses.poisson(z, y).numpy(), np.exp(z) - y * z)
    for labels in (y, 2 * y - 1, y.astype(bool), y.astype(np.uint8)):
        np.testing.assert_allclose(losses.logistic(z, labels).numpy(), np.logaddexp(0, (1 - 2 * y) * z))
    logits = np.array([[1000.0, 0, -np.inf], [1, 2, 3]])
    np.testing.assert_allclose(losses.cross_entropy(logits, [1, 2]).numpy(), [1000, np.log(np.exp([-2, -1, 0]).sum())])
    assert losses.squared(np.ones((4, 3)), np.zeros((4, 3))).numpy().tolist() == [1.5] * 4


def test_logistic_loss_at_zero():
    f = lambda z: losses.logistic(z, 1)
    assert (f(0.0).item(), mg.grad(f)(0.0), mg.grad(mg.grad(f))(0.0)) == pytest.approx((np.log(2), -0.5, 0.25))


@pytest.mark.parametrize("loss", [losses.squared, losses.logistic, losses.huber, losses.poisson, losses.cross_entropy])
def test_losses_refuse_shapes_that_would_broadcast(loss):
    with pytest.raises(ValueError, match="shape"):
        loss(np.ones(4), np.ones((4, 1)))
    with pytest.raises(ValueError, match="shape"):
        loss(np.ones((4, 1)), np.ones((4, 4)) if loss is losses.cross_entropy else np.ones(4))


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("label", [3, -1, 0.5])
def test_labels_out_of_range_are_named(label, jit):
    labels = np.array([0, 1, label] * 4)
    with pytest.raises(ValueError, match="label is out of range"):
        optim.minimize(optim.LinearSum(losses.cross_entropy, X, labels), np.zeros((3, 3)), jit=jit)
    labels = np.where(labels == 0.5, 1.5, labels)  # for the logistic loss, a half is a probability
    with pytest.raises(ValueError, match="labels of the logistic loss"):
        optim.minimize(optim.LinearSum(losses.logistic, X, labels), np.zeros(3), optim.SGD(0.1), steps=1, jit=jit)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        pd.DataFrame,
        lambda X: pd.DataFrame(X).astype({0: "Int64"}),
        lambda X: X.astype(np.int8),
        lambda X: X.astype(np.float16),
        lambda X: X.astype(">f8"),
        lambda X: np.repeat(X, 2, axis=1)[:, ::2],
        scipy.sparse.coo_matrix,
        scipy.sparse.csc_array,
        lambda X: scipy.sparse.csr_matrix(X.astype(int)),
    ],
)
def test_any_form_of_data_gives_the_same_run(convert):
    def run(design, y):
        problem = optim.LinearSum(losses.squared, design, y, intercept=True)
        assert problem((W, 1)) == pytest.approx(np.mean((X @ W + 1 - Y) ** 2) / 2)
        return np.append(*optim.minimize(problem, ([0, 0, 0], 0), optim.SAGA(), epochs=2).x)

    np.testing.assert_allclose(run(convert(X), pd.Series(Y, index=range(12, 0, -1))), run(X, Y), rtol=1e-12)


def test_clean_data_is_borrowed_and_left_writable():
    problem = optim.LinearSum(losses.squared, X, Y)
    assert np.shares_memory(problem.X, X) and X.flags.writeable


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_weights_act_as_repeated_rows(convert):
    counts = np.arange(12) % 3
    weighted = optim.LinearSum(losses.huber, convert(X), Y, weights=counts, penalty=optim.L2(0.3))
    repeated = optim.LinearSum(losses.huber, X.repeat(counts, axis=0), Y.repeat(counts), penalty=optim.L2(0.3))
    assert weighted(W) == pytest.approx(repeated(W))
    np.testing.assert_allclose(mg.hessian(weighted)(W / 9), mg.hessian(repeated)(W / 9))


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_full_passes_over_many_blocks(convert):
    A, labels = rng.normal(size=(40_000, 3)), rng.integers(2, size=40_000)
    problem = optim.LinearSum(losses.logistic, convert(A), labels, penalty=optim.L2(0.5), intercept=True)
    objective, v, u = Objective(problem, (W, 0.0)), np.append(W, 0.3), np.arange(4.0)
    A, ridge = np.column_stack([A, np.ones(len(A))]), np.array([0.5, 0.5, 0.5, 0])
    p = scipy.special.expit(A @ v)
    hessian = (A.T * p * (1 - p)) @ A / len(A) + np.diag(ridge)
    value, grad = objective.value_and_grad(v)
    assert value == pytest.approx(np.mean(np.logaddexp(0, A @ v) - labels * (A @ v)) + W @ W / 4)
    assert objective.value(v) == pytest.approx(value)
    np.testing.assert_allclose(grad, A.T @ (p - labels) / len(A) + ridge * v)
    np.testing.assert_allclose(objective.hessian(v), hessian)
    np.testing.assert_allclose(objective.hvp(v, u), hessian @ u)


@pytest.mark.parametrize(
    ("penalty", "value", "optimum"),
    [
        (optim.L2(1.0), 12.5, [1.5, -2]),
        (optim.L1(3.5), 24.5, [0, -0.5]),
        (optim.ElasticNet(1.0, 1.0), 19.5, [1, -1.5]),
        (optim.Ball(2.5), np.inf, [1.5, -2]),
        (optim.Ball(5), 0, [3, -4]),
        (optim.Box(-1, [2, 5]), np.inf, [2, -1]),
        (optim.Box(0, None), np.inf, [3, 0]),
    ],
    ids=repr,
)
@pytest.mark.parametrize("method", [None, optim.GD(), optim.Nesterov(0.3), optim.SAGA(), optim.SVRG()], ids=repr)
def test_penalty_has_its_value_and_its_optimum(penalty, value, optimum, method):
    problem = optim.FiniteSum(lambda x, c: ((x - c) ** 2).sum(axis=1) / 2, [[3.0, -4.0]], penalty=penalty)
    assert problem([3.0, -4.0]) == value
    result = optim.minimize(problem, [9.0, 9.0], method)
    np.testing.assert_allclose(result.x, optimum, atol=1e-7)
    assert result.success and result.value == pytest.approx(problem(result.x))
    assert all(result.x[np.equal(optimum, 0)] == 0)


def linear(X=X, y=Y, **options):
    return optim.LinearSum(losses.squared, X, y, **options)


def with_nan(array):
    array = array.copy()
    array[5] = np.nan
    return array


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: linear(with_nan(X)), "X contains NaN or infinity, first in row 5"),
        (lambda: linear(scipy.sparse.csr_array(with_nan(X))), "X contains NaN or infinity, first in row 5"),
        (lambda: linear(y=with_nan(Y)), "y contains NaN"),
        (lambda: linear(np.ma.masked_less(X, 0)), "masked"),
        (lambda: linear(X[:0], Y[:0]), "empty"),
        (lambda: linear(y=Y[1:]), "X has 12, y has 11"),
        (lambda: linear(y=["a"] * 12), "real numbers"),
        (lambda: linear(X + 1j), "real numbers"),
        (lambda: linear(X[:, 0]), r"\(rows, columns\)"),
        (lambda: linear(weights=-np.ones(12)), "negative"),
        (lambda: linear(weights=np.zeros(12)), "all zero"),
        (lambda: linear(penalty=0.1), "penalty must be"),
        (lambda: linear()(np.zeros(4)), "3 columns"),
        (lambda: linear(intercept=True)(W), r"pair \(w, b\)"),
        (lambda: linear(intercept=True)((W, np.zeros(12))), "intercept must have shape"),
        (lambda: optim.FiniteSum(lambda w, X: X * w, X)(W), r"one value a row, shape \(12,\)"),
        (lambda: optim.FiniteSum(lambda w, X: (X @ w).mean(), X, weights=np.ones(12))(W), "there are weights"),
        (lambda: optim.minimize(optim.FiniteSum(lambda w, X: ((X @ w) ** 2).sum(), X), W), "sum over the batch"),
        (lambda: optim.L2(-1), "non-negative"),
        (lambda: optim.Box(1, 0), "empty"),
        (lambda: optim.Ball(0), "positive"),
        (lambda: optim.Noisy(abs, -1), "sigma"),
    ],
)
def test_bad_problems_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_huge_but_finite_data_is_no_false_alarm():
    assert linear(X * 1e200).n == 12


def test_loss_may_return_the_mean():
    per_row = optim.FiniteSum(lambda w, X, y: (X @ w - y) ** 2, X, Y)
    mean = optim.FiniteSum(lambda w, X, y: ((X @ w - y) ** 2).mean(), X, Y)
    first, second = (optim.minimize(p, W, optim.SAGA(0.01), steps=9, batch_size=5) for p in (per_row, mean))
    np.testing.assert_allclose(first.x, second.x)
    assert first.value == pytest.approx(second.value)
