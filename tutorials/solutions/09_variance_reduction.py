"""Solutions for lesson 9."""

import numpy as np


def controlled_mean(A, B, B_mean):
    # The variance is least where Cov(B, B) c = Cov(B, A): c is the regression of A on B.
    centred = B - B.mean(axis=0)
    c = np.linalg.solve(centred.T @ centred, centred.T @ A)
    return np.mean(A - (B - B_mean) @ c)


def svrg(row_gradient, n, x0, lr, epochs):
    x = x0
    for rows in epochs:
        anchor = x
        full = sum(row_gradient(j, anchor) for j in range(n)) / n
        for j in rows:
            x = x - lr * (row_gradient(j, x) - row_gradient(j, anchor) + full)
    return x


def saga_step(table, mean, rows, gradients):
    changes = gradients - table[rows]
    estimate = changes.mean(axis=0) + mean
    # A row that is drawn twice counts twice in the estimate, but has only one place in the table.
    _, first = np.unique(rows, return_index=True)
    table[rows] = gradients
    return estimate, table, mean + changes[first].sum(axis=0) / len(table)
