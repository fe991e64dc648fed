"""Rows as dicts, tuples and sparse matrices, and streams that change their shape or are read again."""

from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import optim
from optim import SGD, FiniteSum, Stream, losses, minimize

rng = np.random.default_rng(0)
X = rng.normal(size=(30, 3)) * (rng.random((30, 3)) < 0.6)
Y = X @ [1.0, -2.0, 0.5] + rng.normal(size=30)
W0 = np.zeros(3)
Row = namedtuple("Row", "features target")
backends = pytest.mark.parametrize("jit", [False, True])


def plain(w, X, y):
    return losses.squared(X @ w, y)


def by_key(w, row):
    return plain(w, row["X"], row["y"])


FORMS = {
    "dict": (by_key, {"X": X, "y": list(Y)}),
    "tuple": (lambda w, pair: plain(w, *pair), (X, Y)),
    "named tuple": (lambda w, row: plain(w, row.features, row.target), Row(X, Y)),
    "nested": (lambda w, inputs, y: plain(w, inputs["a"][0], y), {"a": (X, X)}, Y),
    "sparse": (plain, scipy.sparse.coo_matrix(X), Y),
    "sparse in a dict": (by_key, {"X": scipy.sparse.csr_array(X), "y": Y}),
}


@backends
@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_rows_gives_the_same_run(form, jit):
    loss, *arrays = FORMS[form]
    run = lambda problem, **more: minimize(problem, W0, SGD(0.1), batch_size=5, sampling="order", jit=jit, **more)
    expected = run(FiniteSum(plain, X, Y), epochs=1)
    problem = FiniteSum(loss, *arrays)
    result = run(problem, epochs=1, validation=problem)
    np.testing.assert_allclose([*result.x, result.value, problem(W0)], [*expected.x, expected.value, np.mean(Y**2) / 2])
    np.testing.assert_allclose(run(Stream(loss, [tuple(arrays)])).x, expected.x)


@pytest.mark.parametrize("form", ["dict", "sparse"])
def test_a_search_takes_them_too(form):
    np.testing.assert_allclose(minimize(FiniteSum(*FORMS[form]), W0, jit=False).x, np.linalg.lstsq(X, Y)[0], rtol=1e-6)


def test_a_streams_dicts_are_matched_by_key():
    run = lambda second: minimize(Stream(by_key, [{"X": X, "y": Y}, second]), W0, SGD(0.1), jit=False).x
    np.testing.assert_array_equal(run({"y": Y, "X": X}), run({"X": X, "y": Y}))
    with pytest.raises(ValueError, match="chunks changed.*'z'"):
        run({"X": X, "z": Y})


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"X": X, "y": Y[1:]}, r"\['X'\] has 30, .*\['y'\] has 29"),
        ({"ids": [[1, 2], [3]], "y": [0, 1]}, r"rows of .*\['ids'\] differ in length"),
        ({"X": X, "n": 3}, r"\['n'\] must have one entry or row"),
        (pd.DataFrame({"age": [1.0, 2.0], "ward": pd.Categorical([3, 7])}), "'ward' of .*array 1 is categorical"),
    ],
)
def test_ragged_rows_and_categories_are_named(rows, message):
    with pytest.raises(ValueError, match=message):
        FiniteSum(by_key, rows)
    with pytest.raises(ValueError, match=message):
        minimize(Stream(by_key, [rows]), W0, SGD(0.1))


def mean_error(m, sequences):
    return ((m - sequences) ** 2).mean(axis=1) / 2


def by_hand(batches):
    m = 0.0
    for batch in batches:
        m -= 0.1 * (m - batch.mean())
    return m


@backends
def test_a_batch_ends_where_the_rows_change_shape(jit, tmp_path):
    a, b, c, d = chunks = [rng.normal(size=shape) for shape in [(3, 2), (6, 2), (8, 5), (5, 2)]]
    both = np.vstack([a, b])
    run = lambda **more: minimize(Stream(mean_error, chunks), 0.0, SGD(0.1), batch_size=4, jit=jit, **more)
    result = run()
    assert result.x == pytest.approx(by_hand([both[:4], both[4:8], both[8:], c[:4], c[4:], d[:4], d[4:]]))
    run(steps=4, checkpoint=tmp_path / "run")
    assert run(checkpoint=tmp_path / "run").x == result.x


@backends
def test_a_stream_that_can_be_read_again_takes_epochs(jit, tmp_path):
    class Loader:
        def __iter__(self):
            return iter(np.split(X, [7, 20]))

    run = lambda epochs, **more: minimize(
        Stream(mean_error, Loader()), 0.0, SGD(0.1), batch_size=4, epochs=epochs, jit=jit, **more
    )
    result = run(3)
    assert (result.x, result.epochs) == pytest.approx((by_hand(np.split(np.vstack([X] * 3), range(4, 90, 4))), 3))
    run(1, checkpoint=tmp_path / "run")
    assert run(3, checkpoint=tmp_path / "run").x == result.x
    with pytest.raises(ValueError, match="cannot be read again"):
        minimize(Stream(mean_error, iter([X])), 0.0, optim.SGD(0.1), epochs=2)
