"""Whether a function treats rows apart: read from its graph, and held against what it computes on blocks of rows."""

import numpy as np
import pytest

import minigrad as mg
import models
import optim
from minigrad.transforms.rows import RowUse, analyze_rows, treats_rows_apart

rng = np.random.default_rng(0)
N = 40
X, LABELS, W = rng.normal(size=(N, 5)), rng.integers(5, size=N), rng.normal(size=(5, 5))
each = lambda x: np.arange(len(x))


def recurrence(x, y):
    last, all_of_them = mg.scan(lambda h, t: (mg.tanh(h @ W + t[:, None]), h), np.zeros((len(x), 5)), x.T)
    return last + all_of_them.sum(axis=0)


def written(x, where, values):
    x = x * 1
    x[where] = values
    return x


APART = {
    "a column written": lambda x, y: written(x, np.s_[:, 1], y),
    "elementwise": lambda x, y: mg.tanh(x) * y[:, None],
    "product": lambda x, y: (W @ x.T).T @ W[0],
    "softmax": lambda x, y: mg.softmax(x, axis=1),
    "cross entropy": lambda x, y: optim.losses.cross_entropy(x, y),
    "own label": lambda x, y: x[each(x), y],
    "along an axis": lambda x, y: np.take_along_axis(x, y[:, None], 1),
    "one hot": lambda x, y: mg.zeros_like(x).at[each(x), y].set(1.0),
    "a column set": lambda x, y: x.at[:, 2].set(y),
    "columns": lambda x, y: mg.concatenate([x[:, ::-1], x[:, [0, 0]], np.ones((len(x), 1))], axis=1),
    "table": lambda x, y: mg.Tensor(W)[y],
    "sort": lambda x, y: np.sort(x, axis=1).cumsum(axis=1),
    "folded": lambda x, y: (x.T.reshape(-1, 1) @ W[:1]).reshape(5, -1, 5).sum(axis=(0, 2)),
    "einsum": lambda x, y: np.einsum("bi,ij,bj->b", x, W, x),
    "solve": lambda x, y: np.linalg.solve(W, x.T).T,
    "determinants": lambda x, y: np.linalg.det(x[:, None] * W),
    "eigenvalues": lambda x, y: np.linalg.eigh(x[:, None] * x[..., None] + W @ W.T)[0],
    "vmap": lambda x, y: mg.vmap(lambda row, i: mg.grad(lambda r: mg.sin(r[i]))(row))(x, y),
    "scan": recurrence,
    "checkpoint": lambda x, y: mg.checkpoint(lambda x: mg.exp(x) * 2)(x),
    "custom rule": lambda x, y: mg.custom_vjp(np.floor, lambda g, out, x: (g,))(x),
}
MIXED = {
    "a row written": lambda x, y: written(x, 0, 0.0),
    "written in reverse": lambda x, y: written(x, np.s_[::-1, 1], y),
    "centred": lambda x, y: x - x.mean(axis=0),
    "softmax over rows": lambda x, y: mg.softmax(x, axis=0),
    "reversed": lambda x, y: x[::-1],
    "rolled": lambda x, y: np.roll(x, 1, axis=0),
    "running sum": lambda x, y: x.cumsum(axis=0),
    "sorted": lambda x, y: np.sort(x[:, 0]),
    "pairs": lambda x, y: (x @ x.T).sum(axis=1),
    "by position": lambda x, y: x * each(x)[:, None],
    "by late position": lambda x, y: x * (each(x) < 30)[:, None],
    "by their number": lambda x, y: x / len(x),
    "by its remainder": lambda x, y: x[:, len(x) % 3],
    "by its root": lambda x, y: x * np.sqrt(len(x)),
    "another's row": lambda x, y: x[y],
    "another's label": lambda x, y: x[each(x)[::-1], y],
    "a neighbour": lambda x, y: x[(each(x) + y) % len(x)],
    "an unchecked offset": lambda x, y: x.reshape(-1)[5 * each(x) - y],
    "scrambled": lambda x, y: x.reshape(5, -1).T,
    "a scrambled parameter": lambda x, y: x + mg.broadcast_to(W[0], x.shape).reshape(5, -1).T,
    "rows last": lambda x, y: x.T,
    "scan over rows": lambda x, y: mg.scan(lambda total, row: (total + row, total), np.zeros(5), x)[1],
    "scan that centres": lambda x, y: mg.scan(lambda h, t: (h - h.mean(axis=0) + t, None), 0 * x[:, 0], x.T)[0],
    "branch on all": lambda x, y: mg.cond(x.sum() > 0, lambda x: x, lambda x: -x, x),
    "callback": lambda x, y: mg.callback(lambda x: x - x.mean(), x, x),
    "values": lambda x, y: x - x.numpy().mean(),
    "all rows only": lambda x, y: x + X,
}


@pytest.mark.parametrize("name", APART)
def test_rows_that_are_apart_give_the_same_in_blocks(name):
    f = lambda x, y: mg.Tensor(APART[name](mg.Tensor(x), mg.Tensor(y))).numpy()
    assert treats_rows_apart(APART[name], X, LABELS)
    np.testing.assert_allclose(np.concatenate([f(X[:7], LABELS[:7]), f(X[7:], LABELS[7:])]), f(X, LABELS), atol=1e-12)


@pytest.mark.parametrize("name", MIXED)
def test_rows_that_are_mixed(name):
    assert not treats_rows_apart(MIXED[name], X, LABELS)


@pytest.mark.parametrize(
    ("f", "use"),
    [
        (lambda x, w: (x @ w).mean() + w @ w, RowUse.MEAN),
        (lambda x, w: sum([(x / len(x)).sum(), -2 * x[:, 0].mean()]), RowUse.MEAN),
        (lambda x, w: (x @ w) @ (x @ w) / (2 * len(x)), RowUse.MEAN),
        (lambda x, w: x.mean(axis=0) @ w, RowUse.MEAN),
        (lambda x, w: 0 + (x @ w).sum() / 2, RowUse.SUM),
        (lambda x, w: w @ w, RowUse.SHARED),
        (lambda x, w: mg.sqrt((x**2).mean()), RowUse.MIXED),
        (lambda x, w: x.mean() * x.mean(), RowUse.MIXED),
        (lambda x, w: 1 / x.mean(), RowUse.MIXED),
        (lambda x, w: x.sum() + w @ w, RowUse.MIXED),
        (lambda x, w: x.mean() + w @ w / len(x), RowUse.MIXED),
        (lambda x, w: x.sum() / (len(x) - 1), RowUse.MIXED),
        (lambda x, w: x.max(), RowUse.MIXED),
        (lambda x, w: x[:30].mean(), RowUse.MIXED),
    ],
)
def test_means_and_sums(f, use):
    assert analyze_rows(f, X, W[0]).uses == [use]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: models.MLP([4, 13, 5]), (4,)),
        (lambda: models.Dropout(0.5), (300,)),
        (lambda: models.Sequential(models.Conv(2, 3, (3, 3)), models.MaxPool((2, 2)), models.Flatten()), (6, 6, 2)),
        (lambda: models.BatchNorm(4).eval(), (4,)),
        (lambda: models.LayerNorm(4), (5, 4)),
        (lambda: models.Attention(4, 2, causal=True), (5, 4)),
        (lambda: models.LSTM(4, 3), (5, 4)),
    ],
)
def test_layers_treat_rows_apart(layer, shape):
    assert treats_rows_apart(layer(), np.ones((N, *shape), np.float32))


def test_batch_norm_mixes_rows_while_it_trains():
    assert not treats_rows_apart(models.BatchNorm(5), X)


def test_random_programs_that_pass_give_the_same_in_blocks():
    ops = [
        lambda x: x.T,
        lambda x: x.reshape(-1, 2),
        lambda x: x.reshape(2, -1),
        lambda x: x.reshape(-1, 4),
        lambda x: x.reshape(4, -1),
        lambda x: x[::-1],
        lambda x: x[:, ::-1],
        lambda x: x.cumsum(axis=0),
        lambda x: x.cumsum(axis=1),
        lambda x: x - x.max(axis=0),
        lambda x: x * x.sum(axis=1, keepdims=True),
        lambda x: np.concatenate([x, np.sin(x)], axis=0),
        lambda x: np.concatenate([x, np.sin(x)], axis=1),
        lambda x: np.sort(x, axis=1),
        lambda x: x[:, np.arange(x.shape[1])[::-1]],
    ]
    rows, passed = rng.normal(size=(16, 4)), 0
    for _ in range(400):
        program = rng.choice(ops, 4)

        def f(x, program=program):
            for op in program:
                x = op(x)
            return x

        if treats_rows_apart(f, rows):
            passed += 1
            in_blocks = [f(block) for block in np.split(rows, [3, 4])]
            np.testing.assert_allclose(np.concatenate(in_blocks), f(rows), atol=1e-9)
    assert passed >= 10
