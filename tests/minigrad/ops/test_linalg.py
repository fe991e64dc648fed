"""Factorizations at their edges: equal values, every shape and rank, stacks, and failure."""

import numpy as np
import pytest
from numpy.linalg import LinAlgError

import minigrad as mg
import optim
from minigrad.extend import flatten

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
MODES = pytest.mark.parametrize("jacobian", [mg.jacfwd, mg.jacrev])
SHAPES = [(4, 4), (6, 3), (3, 6), (1, 5), (5, 1)]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def with_spectrum(values, m, n, symmetric=False):
    u, v = (np.linalg.qr(normal(size, len(values), seed=seed))[0] for seed, size in enumerate([m, n]))
    return (u * values) @ (u if symmetric else v).T


def right_or_nan(found, expected):
    np.testing.assert_allclose(np.where(np.isnan(found), expected, found), expected, atol=1e-6)


def differences(f, a, step=1e-6):
    units = np.eye(a.size).reshape(-1, *a.shape) * step
    return np.array([(f(a + e) - f(a - e)) / (2 * step) for e in units]).reshape(a.shape)


@MODES
def test_symmetric_functions_of_equal_values_have_their_gradient(jacobian, run, same):
    for a in np.eye(4), with_spectrum([1, 2, 2, 2], 4, 4, symmetric=True):
        for values in np.linalg.eigvalsh, lambda a: np.linalg.eigh(a)[0]:
            same(run(jacobian(lambda a, values=values: np.log(values((a + a.T) / 2)).sum()))(a), np.linalg.inv(a))
    for a in np.eye(5, 3), with_spectrum([2, 2, 0, 0], 4, 6), np.zeros((2, 2)):
        same(run(jacobian(lambda a: (np.linalg.svd(a)[1] ** 2).sum()))(a), 2 * a)
    same(run(jacobian(lambda a: np.linalg.norm(a, "nuc")))(np.eye(5, 3)), np.eye(5, 3))
    same(run(jacobian(lambda a: np.linalg.norm(a, 2)))(np.zeros((2, 3))), np.zeros((2, 3)))


@MODES
def test_functions_of_undetermined_vectors_are_right_or_nan(jacobian, run):
    weights = normal(4, 4)

    def matrix_function(a, h):
        w, v = np.linalg.eigh(a)
        return ((v * h(w)) @ v.T * weights).sum()

    def rebuilt(a):
        u, s, vt = np.linalg.svd(a, full_matrices=False)
        return ((u * s) @ vt * weights[:, : a.shape[1]]).sum()

    for a in np.eye(4), with_spectrum([1, 2, 2, 3], 4, 4, symmetric=True):
        for f in (lambda a: matrix_function(a, np.log), lambda a: matrix_function(a, np.exp), rebuilt):
            right_or_nan(run(jacobian(f))(a), differences(f, a))
        logdet = lambda a: np.log(np.linalg.eigvalsh(a)).sum()
        curvature = lambda a, logdet=logdet: (mg.grad(logdet)(a) * weights).sum()
        right_or_nan(run(jacobian(curvature))(a), differences(curvature, a))
    for a in with_spectrum([2, 1, 0], 4, 3), np.zeros((4, 3)):
        for f in rebuilt, lambda a: (np.matmul(*np.linalg.qr(a)) * weights[:, :3]).sum():
            right_or_nan(run(jacobian(f))(a), differences(f, a))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_leading_vectors_of_full_factors_have_derivatives(shape):
    k = min(shape)

    def leading(a):
        (u, s, vt), (q, r) = np.linalg.svd(a), np.linalg.qr(a, "complete")
        return u[:, :k], s, vt[:k], q[:, :k], r

    mg.check_grads(leading, (normal(*shape),))


@MODES
def test_several_completing_vectors_have_none(jacobian):
    assert np.isnan(jacobian(lambda a: np.linalg.svd(a).U[0, -1])(normal(5, 2))).any()


@pytest.mark.parametrize("shape", [*SHAPES, (2, 1, 3, 2), (40, 70), (150, 140), (0, 3, 2), (3, 0), (0, 0)])
def test_every_shape_is_factored_as_numpy_does(shape, run):
    def factors(a, linalg):
        gram = a @ a.mT + np.eye(a.shape[-2])
        squares = linalg.eigh(gram + np.diag(np.arange(shape[-2]))), linalg.cholesky(gram), linalg.solve(gram, a)
        others = linalg.svd(a, False), linalg.qr(a), linalg.qr(a, "complete"), linalg.svd(a).U.shape, linalg.pinv(a)
        return squares, others, linalg.slogdet(gram[..., ::-1]), linalg.inv(gram)

    a = normal(*shape)
    check = lambda found, expected: np.testing.assert_allclose(np.asarray(found), expected, 1e-7, 1e-9, strict=True)
    leaves = lambda tree: flatten(tree)[0]
    for found, expected in zip(leaves(run(lambda a: factors(a, mg.linalg))(a)), leaves(factors(a, np.linalg))):
        check(found, expected)


@pytest.mark.parametrize("lower", [False, True])
def test_large_triangular_systems(lower, run, same):
    a, b = normal(2, 151, 151) + 30 * np.eye(151), normal(151, 3)
    triangle = np.tril(a) if lower else np.triu(a)
    solve = lambda a, b: [mg.linalg.solve_triangular(a, b, trans, lower) for trans in "NT"]
    same(run(solve)(a, b), [np.linalg.solve(x, b) for x in (triangle, triangle.mT)])


@pytest.mark.parametrize("m, n", [(6, 4), (4, 6), (4, 4)])
def test_least_squares_of_deficient_rank(m, n, run, same):
    left, right, b = normal(m, 2), normal(2, n, seed=1), normal(m, seed=2)
    x, sums, rank, s = np.linalg.lstsq(left @ right, b)
    same(mg.linalg.lstsq(left @ right, b), (x, sums, rank, s))
    same(run(lambda a: mg.linalg.lstsq(a, b)[::2])(left @ right), (x, rank))
    mg.check_grads(lambda left, right, b: np.linalg.lstsq(left @ right, b)[0], (left, right, b))
    mg.check_grads(lambda left, right: np.linalg.pinv(left @ right, 1e-13), (left, right))
    mg.check_grads(lambda left, right: np.linalg.pinv(left @ right, 1e-6), (left, right), order=1)
    mg.check_grads(np.linalg.pinv, (np.eye(m, n),))  # equal singular values are no obstacle


FAILURES = [
    (mg.linalg.cholesky, -np.eye(3), "not positive definite"),
    (mg.linalg.inv, np.ones((3, 3)), "Singular matrix"),
    (lambda a: mg.linalg.solve(a, np.ones(3)), np.zeros((3, 3)), "Singular matrix"),
    (lambda a: mg.linalg.solve_triangular(a, np.ones(3)), np.diag([1.0, 0, 1]), "Singular matrix"),
    (lambda a: mg.linalg.cho_solve((a, True), np.ones(3)), np.full((3, 3), np.nan), "infs or NaNs"),
    (mg.linalg.svd, np.diag([np.inf, 1, 1]), "SVD did not converge"),
    (mg.linalg.pinv, np.full((3, 3), np.nan), "SVD did not converge"),
    (mg.grad(lambda a: mg.linalg.slogdet(a)[1].sum()), np.ones((3, 3)), "Singular matrix"),
]


@pytest.mark.parametrize("f, bad, message", FAILURES)
def test_a_failure_is_reported_and_leaves_the_function_usable(f, bad, message, run, same):
    g, good = run(f), np.eye(3) + 1
    for failing, working in [(bad, good), (np.stack([good, bad]), np.stack([good, good]))]:
        with pytest.raises(LinAlgError, match=message):
            g(failing)
        same(g(working), f(working))


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("method", [None, optim.LBFGS(), optim.Newton()], ids=repr)
def test_a_line_search_backs_off_from_a_failed_factorization(method, jit):
    def f(x):  # 50 x - log(1 - x²) where it is defined, which the first step overshoots
        return 50 * x[0] - 2 * np.log(np.diag(np.linalg.cholesky(np.eye(2) + x[0] * (1 - np.eye(2))))).sum()

    result = optim.minimize(f, np.zeros(1), method, jit=jit)
    assert result.status == "converged"
    np.testing.assert_allclose(result.x, [(1 - np.hypot(1, 50)) / 50], rtol=1e-6)


@MODES
def test_unused_vectors_may_be_undetermined(jacobian, run):
    t = np.linspace(0, 1, 30)
    leading = lambda length: np.linalg.eigh(np.exp(-((t[:, None] - t) ** 2) / length))[1][0, -1] ** 2
    np.testing.assert_allclose(run(jacobian(leading))(0.5), 0.0153097, atol=1e-7)


@MODES
@pytest.mark.parametrize("shape", [(4, 4), (6, 4), (4, 6)])
def test_the_determined_factors_of_a_matrix_of_low_rank(jacobian, shape):
    def f(a):
        (u, s, vt), (q, r) = np.linalg.svd(a), np.linalg.qr(a)
        return s[1] * u[0, 1] * vt[1, 2] + u[1, 0] ** 2 + q[2, 1] * r[1, 3] + r[0, 1] ** 2

    a = with_spectrum([3, 1, 0, 0], *shape)
    np.testing.assert_allclose(jacobian(f)(a), differences(f, a), atol=1e-6)
    for undetermined in lambda a: np.linalg.svd(a).U[0, 3], lambda a: np.linalg.qr(a).Q[0, 3]:
        assert np.isnan(jacobian(undetermined)(a)).any()


@pytest.mark.parametrize("rcond", [0, -1, 1, 5, 1e-30])
def test_lstsq_reads_rcond_as_lapack_does(rcond, same):
    a, b = np.diag([1, 0.5, 1e-20]), np.ones(3)
    same(mg.linalg.lstsq(a, b, rcond), np.linalg.lstsq(a, b, rcond))
