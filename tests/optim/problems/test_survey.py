"""Rows are cut into blocks only where that changes nothing, and a loss that broadcasts by a slip is refused."""

import dask.array as da
import numpy as np
import pytest

import minigrad as mg
import models
import optim
from optim import FiniteSum, minimize

rng = np.random.default_rng(0)
LEVELS = np.repeat([0.0, 10.0, 100.0], [1500, 1200, 300])
X = rng.normal(size=(40, 3))
Y = X @ [1.0, -2.0, 0.5]
COLUMN = Y[:, None]
W0 = np.zeros(3)


def root_mean_square(p, y):
    return mg.sqrt(mg.mean((p - y) ** 2))


def branching(p, y):
    return root_mean_square(p, y) if p > -1e9 else 0.0


@pytest.mark.parametrize(("loss", "jit"), [(root_mean_square, False), (root_mean_square, True), (branching, False)])
def test_a_root_of_a_mean_is_that_of_all_rows(loss, jit):
    problem = FiniteSum(loss, LEVELS)
    result = minimize(problem, 1.0, jit=jit)
    assert (result.x, result.value, problem(14.0)) == pytest.approx((14, LEVELS.std(), LEVELS.std()))
    assert mg.grad(problem)(0.0) == pytest.approx(-14 / np.sqrt(np.mean(LEVELS**2)))


@pytest.mark.parametrize("method", [optim.Newton(), optim.GD(10.0)], ids=repr)
def test_so_it_is_for_other_passes_and_for_validation(method, tmp_path):
    np.save(tmp_path / "levels.npy", LEVELS)
    problem = FiniteSum(root_mean_square, np.load(tmp_path / "levels.npy", mmap_mode="r"))
    result = minimize(problem, 1.0, method, validation=problem, jit=False)
    assert (result.x, result.history["validation"][-1]) == pytest.approx((14, LEVELS.std()))
    assert optim.theory.constants(problem, 14.0).mu == pytest.approx(1 / LEVELS.std())


def test_a_loss_for_each_row_may_mix_them_too():
    t = np.linspace(0, 1, 3000)
    centred = lambda slope, t, y: (slope * (t - t.mean()) - y) ** 2
    expected = np.polyfit(t, t**2, 1)[0]
    assert minimize(FiniteSum(centred, t, t**2), 0.0, jit=False).x == pytest.approx(expected)


@pytest.mark.parametrize("loss", [root_mean_square, branching, lambda p, y: (p - y + y.mean()) ** 2])
def test_dask_refuses_what_needs_all_rows_at_once(loss):
    with pytest.raises(ValueError, match="needs them all at once"):
        minimize(FiniteSum(loss, da.from_array(LEVELS, 1500)), 1.0)


@pytest.mark.parametrize("loss", [lambda p, y: mg.mean((p - y) ** 2), lambda p, y: (p - y) ** 2 if p > -1e9 else y])
def test_dask_takes_a_mean_and_a_loss_that_cannot_be_traced(loss):
    assert minimize(FiniteSum(loss, da.from_array(LEVELS, 1500)), 1.0, jit=False).x == pytest.approx(14)


def squared_error(w, X, y):
    return np.mean((X @ w - y) ** 2)


@pytest.mark.parametrize(
    ("problem", "x0"),
    [
        (lambda w: squared_error(w, X, Y[:, None]), W0),
        (lambda w: np.sum(0.5 * (Y[:, None] - X @ w) ** 2), W0),
        (lambda w: np.linalg.norm(Y[:, None] - X @ w), W0),
        (lambda w: np.mean(abs(X @ w - COLUMN)), W0),
        (lambda w, y=COLUMN: mg.softplus(-y * (X @ w)).mean(), W0),
        (lambda w: np.mean(abs(X @ w - Y)), W0[:, None]),
        (FiniteSum(squared_error, X, Y[:, None]), W0),
        (FiniteSum(lambda w, X, y: abs(X @ w - y).mean(axis=1), X, Y[:, None]), W0),
        (FiniteSum(lambda net, X, y: np.mean((net(X) - y) ** 2), X, Y), models.MLP([3, 4, 1], seed=0)),
        (optim.LinearSum(lambda z, y: np.mean((z - y) ** 2), X, Y[:, None]), W0),
        (optim.Stream(squared_error, [(X, Y[:, None])]), W0),
    ],
)
def test_a_column_against_a_vector_is_named(problem, x0):
    with pytest.raises(ValueError, match=r"\(40, 1\).*\(40,\)"):
        minimize(problem, x0)


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, X, y: np.mean(((X @ w)[:, None] - X @ w - (y[:, None] - y)) ** 2),
        lambda w, X, y: np.mean(((X @ w[:, None]) - (X @ w)[None, :] - (y[:, None] - y)) ** 2),
        lambda w, X, y: (((X @ w - y).reshape(-1, 1) * np.ones(13)) ** 2).mean(axis=1),
        lambda w, X, y: (((X @ w[:, None] - y[:, None]) * np.ones(13)) ** 2).mean(axis=1),
    ],
)
def test_pairs_that_are_meant_are_not_refused(loss):
    assert minimize(FiniteSum(loss, X, Y), W0, jit=False).x == pytest.approx([1, -2, 0.5])


@pytest.mark.parametrize(
    "f",
    [
        lambda c: -mg.exp(-((Y[:, None] - c) ** 2)).mean(),
        lambda c: ((mg.exp(-((COLUMN - c) ** 2)) @ Y - Y) ** 2).sum(),
        lambda c: ((c[:, None] - c) ** 2).sum(),
    ],
)
def test_nor_are_those_of_a_plain_function(f):
    assert minimize(f, Y + 1, optim.SGD(1e-6), steps=1, jit=False).steps == 1
