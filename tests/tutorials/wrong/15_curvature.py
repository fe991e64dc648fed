"""Typical wrong answers for lesson 15."""

import numpy as np

import minigrad as mg


def saddle_free_step(H, g, floor):
    curvatures, directions = np.linalg.eigh(H)
    return -directions @ (directions.T @ g / np.maximum(curvatures, floor))


def damped_step(residuals, x, damping):
    f = lambda x: mg.sum(residuals(x) ** 2) / 2
    return -np.linalg.solve(mg.hessian(f)(x) + damping * np.eye(len(x)), mg.grad(f)(x))


def inverse_times(pairs, g):
    for s, y in pairs:
        g = g + s * (s @ g) / (s @ y)
    return g


def newton_schulz(G, rounds):
    X = G / (np.linalg.norm(G) or 1)
    for _ in range(rounds):
        X = (3 * X - X**3) / 2
    return X


def soap_direction(gradients, eps):
    return gradients.mean(axis=0) / (eps + np.sqrt((gradients**2).mean(axis=0)))
