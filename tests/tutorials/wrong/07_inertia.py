"""Typical wrong answers for lesson 7."""

import numpy as np

import minigrad as mg


def nesterov(f, x0, lr, alpha, steps):
    # The heavy ball: it takes the gradient before coasting.
    iterates, previous = [x0], x0
    for k in range(steps):
        x = iterates[-1]
        iterates.append(x + k / (k + alpha) * (x - previous) - lr * mg.grad(f)(x))
        previous = x
    return np.array(iterates)


def contraction(curvature, lr, beta):
    # Right only while the roots are complex.
    return np.sqrt(abs(beta * (1 - lr * curvature)))


def restarted(gradient, x0, tol):
    # A fixed period suits only one μ.
    x, previous, k = x0, x0, 0
    while True:
        y = x + k / (k + 3) * (x - previous)
        slope = gradient(y)
        if np.linalg.norm(slope) <= tol:
            return y
        x, previous, k = y - slope, x, (k + 1) % 100


def least_gap(k, d):
    # Cuts the true minimum off after k links, which is not the best that those links can do.
    def chain(x):
        return (x @ x - x[1:] @ x[:-1] - x[0]) / 4

    best = 1 - np.arange(1, d + 1) / (d + 1)
    return chain(np.where(np.arange(d) < k, best, 0)) - chain(best)
