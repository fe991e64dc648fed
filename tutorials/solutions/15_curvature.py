"""Solutions for lesson 15."""

import numpy as np

import minigrad as mg


def saddle_free_step(H, g, floor):
    curvatures, directions = np.linalg.eigh(H)
    return -directions @ (directions.T @ g / np.maximum(abs(curvatures), floor))


def damped_step(residuals, x, damping):
    r, J = np.asarray(residuals(x)), mg.jacfwd(residuals)(x)
    return -np.linalg.solve(J.T @ J + damping * np.eye(len(x)), J.T @ r)


def inverse_times(pairs, g):
    if not pairs:
        return g
    s, y = pairs[-1]
    along = (s @ g) / (s @ y)
    inner = inverse_times(pairs[:-1], g - along * y)
    return inner + (along - (y @ inner) / (s @ y)) * s


def newton_schulz(G, rounds):
    X = G / (np.linalg.norm(G) or 1)
    for _ in range(rounds):
        X = (3 * X - X @ X.T @ X) / 2
    return X


def soap_direction(gradients, eps):
    P = np.linalg.eigh((gradients @ gradients.mT).mean(axis=0))[1]
    Q = np.linalg.eigh((gradients.mT @ gradients).mean(axis=0))[1]
    turned = P.T @ gradients @ Q
    return P @ (turned.mean(axis=0) / (eps + np.sqrt((turned**2).mean(axis=0)))) @ Q.T
