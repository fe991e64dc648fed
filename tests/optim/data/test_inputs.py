"""No call changes what it is given, and what is ambiguous is refused by name."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import minigrad as mg
import optim
from optim import losses, minimize

rng = np.random.default_rng(0)
X = rng.integers(-4, 5, size=(24, 3))
Y = X @ [1.0, -2.0, 0.5] + rng.normal(size=24)
W0 = np.zeros(3)


def unsorted(X):
    return scipy.sparse.csr_array(X[:, ::-1])[:, [2, 1, 0]]


def duplicated(X, kind=scipy.sparse.csr_array):
    entries = np.hstack([X - 1, np.ones_like(X)])
    return kind((entries.ravel(), np.tile([0, 1, 2], 2 * len(X)), 6 * np.arange(len(X) + 1)), shape=X.shape)


FORMS = {
    "C": np.array,
    "Fortran": np.asfortranarray,
    "frame": pd.DataFrame,
    "unsorted": unsorted,
    "duplicated": duplicated,
    "duplicated matrix": lambda X: duplicated(X, scipy.sparse.csr_matrix),
    "duplicated coo": lambda X: duplicated(X).tocoo(),
    "duplicated csc": lambda X: duplicated(X).tocsc(),
}


def contents(thing):
    if not scipy.sparse.issparse(thing):
        return pickle.dumps(mg.tree_map(lambda leaf: np.array(leaf), thing))
    return [
        getattr(thing, name).tobytes() for name in ("data", "indices", "indptr", "row", "col") if hasattr(thing, name)
    ]


def use_everything(A, y, weights, x0):
    problem = optim.LinearSum(losses.squared, A, y, weights, optim.L2(0.1))
    best, sampled = minimize(problem, x0), minimize(problem, x0, optim.Adam(0.1), steps=3, validation=problem)
    state = contents(sampled.state["method"])
    found = [best.x, problem(x0), *optim.confidence_interval(best), optim.theory.drift(problem, best.x)]
    found += [*optim.theory.constants(problem).values(), optim.compare(problem, x0, {"a": None})["a"].x]
    found += [minimize(problem, x0, optim.Adam(0.1), steps=3, state=sampled.state).x]
    found += [minimize(problem, x0, optim.ProximalNewton()).x, minimize(problem, x0, optim.SAGA(), steps=9, jit=True).x]
    assert contents(sampled.state["method"]) == state
    return np.hstack(found)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.float32, np.float64])
@pytest.mark.parametrize("form", FORMS)
def test_no_call_changes_its_inputs(form, dtype):
    inputs = [FORMS[form](X.astype(dtype)), Y.copy(), 1.0 + np.arange(24) % 3, np.ones(3)]
    before = list(map(contents, inputs))
    found = use_everything(*inputs)
    assert list(map(contents, inputs)) == before
    np.testing.assert_allclose(found, use_everything(X.astype(float), *inputs[1:]), rtol=1e-5, atol=1e-9)


def test_streams_roots_losses_and_optimizers_leave_their_inputs_alone():
    inputs = A, y, x0, low = X.astype(float), Y.copy(), np.ones(3), np.zeros(3)
    before = contents(inputs)
    stream = optim.Stream(lambda w, A, y: losses.huber(A @ w, y), [(A, y)] * 2, optim.Box(low, None))
    minimize(stream, x0, optim.SGD(0.01), batch_size=5, jit=True)
    optim.find_root(lambda w, A: w - A, x0, [(A,)])
    w = mg.Tensor(x0, requires_grad=True)
    losses.squared(A @ w, y).mean().backward()
    optim.Optimizer([w], optim.Adam()).step()
    assert contents(inputs) == before


@pytest.mark.parametrize("zeros", [2, 600])
def test_a_sum_is_refused_even_if_the_first_rows_have_no_loss(zeros):
    A, y = np.vstack([np.zeros((zeros, 3)), X]), np.append(np.zeros(zeros), Y)
    summed = lambda w, A, y: ((A @ w - y) ** 2).sum()
    clean = optim.LinearSum(losses.squared, A, y)
    for problem, validation in [
        (optim.FiniteSum(summed, A, y), None),
        (optim.LinearSum(lambda z, y: ((z - y) ** 2).sum(), A, y), None),
        (optim.Stream(summed, [(A, y)]), None),
        (clean, optim.FiniteSum(summed, A, y)),
    ]:
        with pytest.raises(ValueError, match="sum over the batch"):
            minimize(problem, W0, optim.SGD(0.01), steps=1, validation=validation)


def test_the_columns_of_frames_are_matched_by_name_or_refused():
    frame, loss = pd.DataFrame(X, columns=["a", "b", "c"]), lambda w, A, y: losses.squared(A @ w, y)
    run = lambda second: minimize(optim.Stream(loss, [(frame, Y), (second, Y)]), W0, optim.SGD(0.01)).x
    np.testing.assert_array_equal(run(frame[["c", "a", "b"]]), run(frame))
    with pytest.raises(ValueError, match="columns changed"):
        run(frame.rename(columns={"a": "z"}))
    with pytest.raises(ValueError, match="put them in the order"):
        minimize(optim.FiniteSum(loss, frame, Y), W0, validation=optim.FiniteSum(loss, frame[["c", "a", "b"]], Y))


def test_none_is_no_bound():
    box = optim.Box([None, 1e-6], [0.5, None])
    problem = optim.FiniteSum(lambda x, c: ((x - c) ** 2).sum(axis=1), [[-3.0, -4.0]], penalty=box)
    assert minimize(problem, [1.0, 1.0]).x == pytest.approx([-3, 1e-6])


@pytest.mark.parametrize("wrap", [lambda f: lambda w: f(w, X), lambda f: optim.FiniteSum(f, X)])
def test_a_loss_that_returns_metrics_too_is_named(wrap):
    with pytest.raises(ValueError, match="not a tuple.*monitor"):
        minimize(wrap(lambda w, A: ((A @ w).mean(), {"rows": len(A)})), W0)
