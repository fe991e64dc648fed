"""`mg.Sparse` gives what the dense matrix gives, under every transform, and never becomes dense."""

import pickle

import numpy as np
import pytest
import scipy.sparse

import minigrad as mg

rng = np.random.default_rng(0)
DENSE = rng.standard_normal((5, 4)) * (rng.random((5, 4)) < 0.5) * [[1], [1], [0], [1], [1]]
A = scipy.sparse.csr_array(DENSE)


def products(M, x):
    return M @ x, M.T @ np.sin(M @ x), x.T @ M.T, x[:, 0] @ M.T @ M, M @ np.stack([x, x**2])


def with_derivatives(M, x):
    value, pullback = mg.vjp(lambda x: products(M, x), x)
    return value, pullback(value), mg.jvp(lambda x: products(M, x), (x,), (x,))[1]


@pytest.mark.parametrize("width", [1, 3, 35])
def test_products_and_their_derivatives(width, run, same):
    x = rng.standard_normal((4, width))
    same(run(with_derivatives)(mg.Sparse(A), x), with_derivatives(DENSE, x))


def test_second_derivatives_and_batches(run, same):
    S, xs = mg.Sparse(A), rng.standard_normal((3, 4, 2))
    mg.check_grads(lambda x: products(S, x), (xs[0],))
    gradient = lambda M: mg.vmap(mg.grad(lambda x: np.tanh(M @ x).sum()))
    same(run(gradient(S))(xs), gradient(DENSE)(xs))


@pytest.mark.parametrize("kind", ["coo_array", "csc_array", "csr_matrix", "lil_matrix", "dok_array", "dia_array"])
def test_every_format(kind, same):
    B, x = getattr(scipy.sparse, kind)(DENSE), mg.Tensor(np.arange(5.0), requires_grad=True)
    found = [x @ B, mg.matmul(B.T, x), mg.dot(x, B), np.matmul(mg.Sparse(B).T, x), x.numpy() @ mg.Sparse(B)]
    same(found, [np.arange(5.0) @ DENSE] * 5)


@pytest.mark.parametrize("left, right", [(bool, np.float32), (np.int8, int), (np.float32, float), (bool, bool)])
def test_dtypes_are_numpys(left, right, run, same):
    dense, x = (3 * DENSE).astype(left), np.arange(4).astype(right)
    same(run(lambda S, x: S @ x)(mg.Sparse(scipy.sparse.csr_array(dense)), x), dense @ x)


def test_empty_matrices_and_repeated_entries(run, equals):
    f = run(lambda S, x: S.T @ (S @ x))
    for shape in (3, 2), (0, 2), (3, 0):
        equals(f(mg.Sparse(scipy.sparse.csr_array(shape)), np.ones(shape[1])), np.zeros(shape[1]))
    equals(f(mg.Sparse(scipy.sparse.csr_array(([1.0, 2.0], [1, 1], [0, 2]), (1, 2))), np.ones(2)), [0, 9])


def test_an_argument_is_an_input_and_a_copy(same):
    traces, B, x = [], A.copy(), np.arange(4.0)
    f = mg.jit(lambda S, x: (traces.append(1), S @ x)[1])
    S = mg.Sparse(B)
    B.data[:] = 0
    same([f(S, x), f(mg.Sparse(2 * A[::-1]), x)], [DENSE @ x, 2 * DENSE[::-1] @ x])
    assert len(traces) == 1
    same(pickle.loads(pickle.dumps(S.T)).T @ x, DENSE @ x)


def test_each_example_may_choose_its_matrix(same):
    S, R, x = mg.Sparse(A), mg.Sparse(A[::-1]), np.arange(4.0)
    f = lambda first: mg.cond(first, lambda: S.T @ (S @ x), lambda: R.T @ (R @ -x))
    same(mg.vmap(f)(np.array([True, False])), np.outer([1, -1], DENSE.T @ DENSE @ x))


def test_a_matrix_too_large_to_be_dense(run):
    n = 300_000
    shift = mg.Sparse(scipy.sparse.eye_array(n, k=1))
    found = run(mg.grad(lambda x: (shift @ x) @ x))(np.ones(n))
    np.testing.assert_array_equal(found, np.r_[1, np.full(n - 2, 2), 1])


def test_refusals():
    S = mg.Sparse(A)
    for call, message in [(lambda: S @ np.ones(5), r"\(5,\)"), (lambda: S @ 2, "shape"), (lambda: S.T @ S, "dense")]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    with pytest.raises(TypeError, match="SciPy"):
        mg.Sparse(DENSE)
