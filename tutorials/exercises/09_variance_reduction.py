"""Exercises for lesson 9: variance reduction. Grade with `python -m tutorials.check 09`."""

import numpy as np


def controlled_mean(A, B, B_mean):
    """Estimate E[A] from n samples, with the help of m control variates.

    A has shape (n,), B has shape (n, m), and `B_mean` holds the m true means of B's columns. Return the mean of
    A − (B − B_mean) @ c, for the vector c that gives those n numbers the least variance.
    """
    raise NotImplementedError


def svrg(row_gradient, n, x0, lr, epochs):
    """Run SVRG on the mean of n rows, without `optim`, and return the last iterate.

    `row_gradient(j, x)` is ∇fⱼ(x). `epochs` is a list of lists: the rows to step on in each epoch. An epoch starts by
    anchoring at the current iterate, and may cost n gradients, plus two for each step.
    """
    raise NotImplementedError


def saga_step(table, mean, rows, gradients):
    """Do SAGA's bookkeeping for one batch. Return `(estimate, table, mean)`; you may change the arrays in place.

    `table` has shape (n, d) and `mean` is the mean of its rows. `rows` were drawn with replacement, and `gradients[i]`
    is the fresh gradient of row `rows[i]`. The estimate is the mean of SAGA's estimates for the draws, all made from
    the old table. A step must not cost O(n), so read only the drawn rows of the table: the grader hides the others.
    """
    raise NotImplementedError
