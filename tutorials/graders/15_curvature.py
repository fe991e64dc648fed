"""Grader for lesson 15."""

import numpy as np

import minigrad as mg
from tutorials.grading import exercise, expect_close
from tutorials.own_work import AUTODIFF, NUMPY


@exercise(hint="In the basis of the eigenvectors, each coordinate is a problem of its own. Mind the sign of each.")
def saddle_free_step(answer):
    rng = np.random.default_rng(0)
    for curvatures in [[2.0, 0.5], [3.0, -2.0], [-1.0, 0.0, 0.01, 5.0]]:
        d = len(curvatures)
        basis, g = np.linalg.qr(rng.standard_normal((d, d)))[0], rng.standard_normal(d)
        wanted = -sum(v * (v @ g) / max(abs(c), 0.1) for c, v in zip(curvatures, basis.T))
        got = answer(basis @ np.diag(curvatures) @ basis.T, g, 0.1)
        expect_close(got, wanted, f"With the eigenvalues {curvatures} and floor = 0.1, the step")


@exercise(hint="Set the gradient in s to 0. No second derivative of the residuals appears.", tools=AUTODIFF)
def damped_step(answer):
    rng = np.random.default_rng(1)
    for m, d, damping in [(5, 2, 0.01), (3, 3, 10.0), (2, 4, 0.5)]:
        A, y, x = rng.standard_normal((m, d)), rng.standard_normal(m), rng.standard_normal(d)
        stacked = np.vstack([np.cos(A @ x)[:, None] * A, np.sqrt(damping) * np.eye(d)])
        wanted = np.linalg.lstsq(stacked, np.concatenate([y - np.sin(A @ x), np.zeros(d)]))[0]
        got = answer(lambda x, A=A, y=y: mg.sin(A @ x) - y, x, damping)
        expect_close(got, wanted, f"For {m} residuals sin(Ax) − y in {d} variables and damping = {damping}, the step")


@exercise(hint="Multiply the update by g, from the right. You need the older B times one vector: which?", tools=NUMPY)
def inverse_times(answer):
    rng = np.random.default_rng(2)
    for count, padding in [(0, 0), (1, 0), (4, 0), (3, 200_000)]:
        steps, g = rng.standard_normal((count, 5)), rng.standard_normal(5)
        changes = steps * rng.uniform(0.5, 3, (count, 5))
        wanted = _bfgs_matrix(steps, changes) @ g
        pairs = [(np.pad(s, (0, padding)), np.pad(y, (0, padding))) for s, y in zip(steps, changes)]
        got = answer(pairs, np.pad(g, (0, padding)))
        expect_close(got, np.pad(wanted, (0, padding)), f"After {count} pairs in {5 + padding} variables, Bg")


def _bfgs_matrix(steps, changes):
    hessian = np.eye(steps.shape[1])  # the same update, written for the inverse of B
    for s, y in zip(steps, changes):
        hessian = hessian + np.outer(y, y) / (s @ y) - np.outer(hessian @ s, hessian @ s) / (s @ hessian @ s)
    return np.linalg.inv(hessian)


@exercise(hint="Cubing the entries does not cube the singular values. Which product of X and Xᵀ does?", tools=NUMPY)
def newton_schulz(answer):
    rng = np.random.default_rng(3)
    for shape, scale, rounds in [((3, 3), 1, 0), ((3, 3), 1, 1), ((5, 2), 1e3, 4), ((2, 6), 1e-3, 30), ((2, 2), 0, 3)]:
        G = scale * rng.standard_normal(shape)
        wanted = _through_the_decomposition(G, rounds)
        expect_close(
            answer(G, rounds), wanted, f"For a {shape} matrix of size {scale:g} and {rounds} rounds, the result"
        )


def _through_the_decomposition(G, rounds):
    U, s, Vt = np.linalg.svd(G, full_matrices=False)
    s = s / (np.linalg.norm(s) or 1)
    for _ in range(rounds):
        s = (3 * s - s**3) / 2
    return U * s @ Vt


@exercise(hint="Square the entries after you turn them. The inverse of P is its transpose.", tools=NUMPY)
def soap_direction(answer):
    rng = np.random.default_rng(4)
    for shape, eps in [((6, 2, 2), 1e-8), ((10, 4, 3), 0.1), ((8, 2, 5), 1e-8)]:
        gradients = rng.standard_normal(shape) + rng.standard_normal(shape[1:])
        wanted = _one_basis_matrix_at_a_time(gradients, eps)
        expect_close(answer(gradients, eps), wanted, f"For gradients of shape {shape} and eps = {eps}, the direction")


def _one_basis_matrix_at_a_time(gradients, eps):
    lefts = np.linalg.svd(np.hstack(gradients))[0].T
    rights = np.linalg.svd(np.vstack(gradients))[2]
    total = 0
    for basis in [np.outer(p, q) for p in lefts for q in rights]:
        parts = (gradients * basis).sum(axis=(1, 2))
        total = total + basis * parts.mean() / (eps + np.sqrt(np.mean(parts**2)))
    return total
