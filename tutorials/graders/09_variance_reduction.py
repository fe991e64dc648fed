"""Grader for lesson 9."""

import numpy as np

from tutorials.grading import exercise, expect, expect_close, numbers, parts


@exercise(hint="Set the gradient of the variance in c to zero. Controls that resemble each other must share the work.")
def controlled_mean(answer):
    rng = np.random.default_rng(0)
    for n, m in [(20, 1), (30, 2), (50, 4)]:
        u, powers = rng.random(n), np.arange(1, m + 1)
        A, B, B_mean = np.sin(5 * u), u[:, None] ** powers, 1 / (powers + 1)
        # The best fit of A by an affine function of B, read off at B's true mean.
        wanted = np.linalg.lstsq(np.column_stack([np.ones(n), B - B_mean]), A)[0][0]
        expect_close(answer(A, B, B_mean), wanted, f"For A = sin 5U and the first {m} of U, U², …, your estimate")


@exercise(hint="Within an epoch, the anchor and its full gradient stand still. Does `x -= ...` move your anchor too?")
def svrg(answer):
    rng = np.random.default_rng(1)
    for n, d, lengths in [(3, 1, [1]), (3, 2, [2]), (4, 2, [3, 3]), (10, 5, [7, 20, 1, 12])]:
        epochs = [rng.integers(n, size=length).tolist() for length in lengths]
        _check_svrg(answer, rng.normal(size=(n, d)), rng.normal(size=n), rng.normal(size=d), 0.3 / d, epochs)


def _check_svrg(answer, X, y, x0, lr, epochs):
    n, calls = len(y), []

    def row_gradient(j, x):
        calls.append(j)
        return (X[j] @ x - y[j]) * X[j]

    wanted = _svrg_on_least_squares(X, y, x0, lr, epochs)
    allowed = sum(n + 2 * len(rows) for rows in epochs)
    case = f"On {n} rows of least squares, with epochs of {[len(rows) for rows in epochs]} steps,"
    expect_close(answer(row_gradient, n, x0, lr, epochs), wanted, f"{case} the last iterate")
    expect(len(calls) <= allowed, f"{case} you ask for {len(calls)} gradients, but {allowed} are enough.")


def _svrg_on_least_squares(X, y, anchor, lr, epochs):
    for rows in epochs:
        # The difference of a row's two gradients is its Hessian times the way from the anchor.
        full, way = X.T @ (X @ anchor - y) / len(y), np.zeros_like(anchor)
        for j in rows:
            way = way - lr * (np.outer(X[j], X[j]) @ way + full)
        anchor = anchor + way
    return anchor


@exercise(hint="Afterwards, `mean` must again be the mean of the table. Try a batch that holds one row twice.")
def saga_step(answer):
    rng = np.random.default_rng(2)
    for n, rows in [(3, [1]), (5, [4, 0]), (4, [2, 2]), (6, [5, 1, 5, 0, 1, 5])]:
        old, fresh = rng.normal(size=(2, n, 2))
        drawn = np.isin(np.arange(n), rows)[:, None]
        new, hidden = np.where(drawn, fresh, old), np.where(drawn, old, np.nan)
        case = f"For the rows {rows} of {n},"
        result = answer(hidden, old.mean(axis=0), np.array(rows), fresh[rows])
        estimate, table, mean = parts(result, 3, "The result")
        for name, value in [("estimate", estimate), ("new mean", mean)]:
            expect(not np.isnan(numbers(value, f"The {name}")).any(), f"{case} the {name} reads rows that are hidden.")
        wanted = np.mean([fresh[j] - old[j] + old.mean(axis=0) for j in rows], axis=0)
        expect_close(estimate, wanted, f"{case} the estimate")
        table = numbers(table, "The new table", old.shape)
        expect(np.isnan(table[~drawn[:, 0]]).all(), f"{case} you write to a row that was not drawn.")
        expect_close(np.where(drawn, table, old), new, f"{case} the new table")
        expect_close(mean, new.mean(axis=0), f"{case} the new mean")
