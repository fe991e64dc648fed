"""Solutions for lesson 7."""

import numpy as np

import minigrad as mg


def nesterov(f, x0, lr, alpha, steps):
    iterates, previous = [x0], x0
    for k in range(steps):
        x = iterates[-1]
        y = x + k / (k + alpha) * (x - previous)
        iterates.append(y - lr * mg.grad(f)(y))
        previous = x
    return np.array(iterates)


def contraction(curvature, lr, beta):
    # A step is xₖ₊₁ = q((1 + β)xₖ − βxₖ₋₁). So xₖ is a mix of the powers of the roots of z² − q(1 + β)z + qβ.
    q = 1 - lr * curvature
    return np.abs(np.roots([1, -q * (1 + beta), q * beta])).max()


def restarted(gradient, x0, tol):
    # The gradient test of O'Donoghue and Candès (2015).
    x, previous, k = x0, x0, 0
    while True:
        y = x + k / (k + 3) * (x - previous)
        slope = gradient(y)
        if np.linalg.norm(slope) <= tol:
            return y
        x, previous = y - slope, x
        uphill = slope @ (x - previous) > 0
        k = 0 if uphill else k + 1


def least_gap(k, d):
    # With all but the first k links at 0, f is the chain of k links. Its minimum has xᵢ = 1 − i/(k + 1), and the
    # value −x₁/8.
    def minimum(links):
        return -(1 - 1 / (links + 1)) / 8

    return minimum(min(k, d)) - minimum(d)
