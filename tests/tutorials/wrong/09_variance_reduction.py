"""Typical wrong answers for lesson 9."""

import numpy as np


def controlled_mean(A, B, B_mean):
    # Fits each control as if it were alone.
    centred = B - B.mean(axis=0)
    c = centred.T @ A / np.sum(centred**2, axis=0)
    return np.mean(A - (B - B_mean) @ c)


def svrg(row_gradient, n, x0, lr, epochs):
    # The anchor is another name for x, and moves with it.
    x = x0.copy()
    for rows in epochs:
        anchor = x
        full = sum(row_gradient(j, anchor) for j in range(n)) / n
        for j in rows:
            x -= lr * (row_gradient(j, x) - row_gradient(j, anchor) + full)
    return x


def saga_step(table, mean, rows, gradients):
    # A row that is drawn twice changes the mean twice.
    changes = gradients - table[rows]
    table[rows] = gradients
    return changes.mean(axis=0) + mean, table, mean + changes.sum(axis=0) / len(table)
