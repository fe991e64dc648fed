"""Rows in Dask arrays, on Dask's own threads: any chunking gives what NumPy arrays give, or a clear refusal."""

import dask
import dask.array as da
import numpy as np
import pytest
from scipy import sparse

import minigrad as mg
import optim
from optim import FiniteSum, LinearSum, LocalSGD, losses, minimize
from optim.schedules import power

rng = np.random.default_rng(0)
X = rng.normal(size=(120, 4)) * [1, 2, 0.5, 1]
Y = (X @ [1, -1, 0, 2] + rng.logistic(size=120) > 0).astype(int)
WEIGHTS = np.append(np.zeros(7), rng.integers(4, size=113))  # the first chunk has none
ROWS = (7, 60, 1, 52)
W0 = np.zeros(4)


def chunked(array, rows=ROWS):
    return da.from_array(array, (rows, *array.shape[1:]))


def logistic(X, y, weights=None, penalty=None):
    return LinearSum(losses.logistic, X, y, weights, penalty or optim.L2(0.05))


def row_loss(w, X, y):
    return losses.logistic(X @ w, y)


def of_unknown_length(array):
    return chunked(array)[da.ones(120, dtype=bool, chunks=(ROWS,))]


FORMS = {
    "chunked differently": lambda: (chunked(X), chunked(Y, 50), chunked(WEIGHTS, 11)),
    "NumPy beside Dask": lambda: (chunked(X), list(Y), WEIGHTS),
    "only y in Dask": lambda: (X, chunked(Y), WEIGHTS),
    "unknown sizes": lambda: (of_unknown_length(X), of_unknown_length(Y), WEIGHTS),
    "empty chunks": lambda: (chunked(X, (0, 70, 0, 0, 50, 0)), chunked(Y, (100, 0, 20)), WEIGHTS),
    "column chunks": lambda: (da.from_array(X, (50, 3)), Y, WEIGHTS),
    "many chunks": lambda: (chunked(X, 1), Y, WEIGHTS),
    "Fortran order and objects": lambda: (chunked(np.asfortranarray(X)), chunked(Y.astype(object)), WEIGHTS),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_chunking_gives_the_same_steps(form):
    ours, plain = (minimize(logistic(*d), W0, optim.GD(0.5), steps=2, tol=0) for d in (FORMS[form](), (X, Y, WEIGHTS)))
    np.testing.assert_allclose([*ours.x, ours.value], [*plain.x, plain.value], rtol=1e-12)


@pytest.mark.parametrize("method", [None, optim.GD(), optim.Nesterov(), optim.LBFGS(), optim.Newton()], ids=repr)
@pytest.mark.parametrize("make", [logistic, lambda X, y, weights: FiniteSum(row_loss, X, y, weights=weights)])
def test_full_batch_methods_take_the_same_steps(make, method):
    ours, plain = (minimize(make(data, Y, WEIGHTS), W0, method, steps=4, tol=0) for data in (chunked(X), X))
    np.testing.assert_allclose(ours.x, plain.x, rtol=1e-8)


def test_lasso_value_constants_and_intervals_match():
    ours, plain = (minimize(logistic(data, Y, penalty=optim.L1(0.05)), W0) for data in (chunked(X), X))
    np.testing.assert_allclose(ours.x, plain.x, atol=1e-8)
    assert ours.x[2] == 0 and ours.problem(ours.x) == pytest.approx(plain.value, rel=1e-12)
    for make in (lambda X: logistic(X, Y, WEIGHTS), lambda X: FiniteSum(row_loss, X, Y, weights=WEIGHTS)):
        ours, plain = (minimize(make(data), W0) for data in (chunked(X), X))
        found, expected = (dict(optim.theory.constants(result.problem, result.x)) for result in (ours, plain))
        assert found == pytest.approx(expected, rel=1e-3)
        np.testing.assert_allclose(optim.confidence_interval(ours), optim.confidence_interval(plain), atol=1e-6)


def test_the_scheduler_changes_no_bit():
    problem = logistic(chunked(X, 7), Y)
    for method in (optim.LBFGS(), LocalSGD(optim.Adam(0.1), 5)):
        threaded = minimize(problem, W0, method, steps=3, tol=0, jit=True)
        with dask.config.set(scheduler="synchronous"):
            np.testing.assert_array_equal(minimize(problem, W0, method, steps=3, tol=0, jit=True).x, threaded.x)


def test_the_address_at_which_a_chunk_arrives_changes_no_bit():
    def shifted(block):
        return np.frombuffer(b" " + block.tobytes(), block.dtype, offset=1).reshape(block.shape)

    rows = np.random.default_rng(0).normal(size=(20_000, 5))
    X, y = chunked(rows[:, :4].copy(), 10_000), chunked(rows[:, 4].copy(), 10_000)
    problems = (LinearSum(losses.squared, *data) for data in ((X, y), (X.map_blocks(shifted), y.map_blocks(shifted))))
    np.testing.assert_array_equal(*(minimize(problem, W0, optim.ProximalNewton(), jit=False).x for problem in problems))


def with_nan(array, row):
    array = array.astype(float)
    array[row] = np.nan
    return array


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: (chunked(with_nan(X, 100)), Y), "of X .* NaN or infinity, first in row 100"),
        (lambda: (chunked(X), chunked(with_nan(Y, 9))), "of y .* NaN"),
        (lambda: (chunked(X), chunked(2 * Y)), "labels"),
        (lambda: (chunked(X), chunked(Y.astype(str))), "encode text"),
        (lambda: (chunked(X), chunked(Y.astype(str).astype(object))), "encode text"),
        (lambda: (of_unknown_length(X), Y[:-1]), "X has 120, y has 119"),
        (lambda: (chunked(X)[:0], Y[:0]), "empty"),
        (lambda: (chunked(X), Y, chunked(-WEIGHTS)), "negative"),
        (lambda: (chunked(X).map_blocks(sparse.csr_array), Y), "sparse"),
        (lambda: (sparse.csr_array(X), chunked(Y)), "sparse"),
        (lambda: (chunked(X).map_blocks(lambda block: block[1:]), Y), "declares"),
        (lambda: (dask.delayed(X), Y), "Dask array"),
    ],
)
def test_bad_data_is_refused(make, named):
    with pytest.raises((ValueError, TypeError), match=named):
        minimize(logistic(*make()), W0)


def test_what_cannot_be_distributed_says_what_can():
    problem = logistic(chunked(X), Y)
    for method in (optim.SGD(), optim.SAGA(), optim.Averaged(optim.Adam())):
        with pytest.raises(ValueError, match="LBFGS.*LocalSGD"):
            minimize(problem, W0, method)
    for method in (optim.SAGA(), optim.GD(), optim.LBFGS()):
        with pytest.raises((ValueError, TypeError), match="such as SGD"):
            LocalSGD(method, 5)
    with pytest.raises(ValueError, match="FiniteSum"):
        minimize(lambda x: x * x, 1.0, LocalSGD(optim.SGD(0.1), 5))
    with pytest.raises(TypeError, match="derivative"):
        mg.grad(problem)(W0)


@pytest.mark.parametrize("jit", [False, True])
def test_local_sgd_follows_its_formula(jit):
    w, velocity, lr = W0, W0, power(0.1, 0.5)
    for first in range(0, 12, 4):
        ends, shares = [], []
        for rows in np.split(np.arange(120), np.cumsum(ROWS))[1:-1]:
            v, m = w, velocity
            for k in range(first, first + 4):
                i = rows[k % len(rows)]
                m = (
                    0.5 * m
                    + (WEIGHTS[i] + (i == 67)) / (WEIGHTS[rows] + (rows == 67)).mean() * (X[i] @ v - Y[i]) * X[i]
                )
                v = v - lr(k) * m
            ends.append((v, m))
            shares.append((WEIGHTS[rows] + (rows == 67)).sum())
        w, velocity = np.average(ends, axis=0, weights=shares)
    problem = LinearSum(losses.squared, chunked(X), Y, WEIGHTS + (np.arange(120) == 67))
    result = minimize(problem, W0, LocalSGD(optim.SGD(lr, momentum=0.5), 4), steps=3, sampling="order", jit=jit)
    np.testing.assert_allclose(result.x, w, rtol=1e-12)
    assert result.epochs == result.history["passes"][-1] == pytest.approx(3 * 4 * 4 / 120)


@pytest.mark.parametrize("method", [optim.Adam(0.1), optim.Averaged(optim.SGD()), optim.Richardson()], ids=repr)
def test_local_sgd_on_one_chunk_is_the_method_itself(method):
    expected = minimize(logistic(X, Y), W0, method, steps=15, seed=3).x
    for data in (X, chunked(X, -1)):
        np.testing.assert_allclose(minimize(logistic(data, Y), W0, LocalSGD(method, 5), steps=3, seed=3).x, expected)


def test_local_svrg_reaches_the_optimum_though_the_chunks_are_unlike():
    order = np.argsort(Y)
    result = minimize(logistic(chunked(X[order], 40), Y[order]), W0, LocalSGD(optim.SVRG(), 50), tol=1e-9)
    np.testing.assert_allclose(result.x, minimize(logistic(X, Y), W0, tol=1e-10).x, atol=1e-7)


def test_local_sgd_stays_in_a_box():
    problem = logistic(chunked(X, 17), Y, WEIGHTS, optim.Box(-0.1, 0.1))
    result = minimize(problem, W0, LocalSGD(optim.SGD(0.1), 5), steps=6, batch_size=100, record=7)
    assert np.abs(result.history["x"]).max() <= 0.1 and result.x[3] == pytest.approx(0.1)


@pytest.mark.parametrize("method", [optim.LBFGS(), LocalSGD(optim.Adam(0.1), 5), LocalSGD(optim.SVRG(), 5)], ids=repr)
def test_checkpoints_resume_exactly_and_know_their_chunks(method, tmp_path):
    run = lambda data, **options: minimize(logistic(data, Y), W0, method, tol=0, jit=True, **options)
    run(chunked(X), steps=2, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(run(chunked(X), steps=4, checkpoint=tmp_path / "run").x, run(chunked(X), steps=4).x)
    for other in (chunked(X, 60), chunked(np.vstack([X[:-1], X[:1]]))):
        with pytest.raises(ValueError, match="another data"):
            run(other, steps=4, checkpoint=tmp_path / "run")


def test_local_sgd_continues_from_a_state_and_follows_its_seed():
    problem, method = logistic(chunked(X), Y), LocalSGD(optim.Adam(power(0.1, 0.5)), 5)
    half, whole = (minimize(problem, W0, method, steps=steps) for steps in (2, 4))
    np.testing.assert_array_equal(minimize(problem, W0, method, steps=2, state=half.state).x, whole.x)
    assert not np.array_equal(minimize(problem, W0, method, steps=4, seed=1).x, whole.x)
