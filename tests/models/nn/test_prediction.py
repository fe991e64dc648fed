"""`predict` gives what the module gives, whether it runs eagerly, compiled or in blocks."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
import models
from models.nn import prediction

X = np.random.default_rng(0).normal(size=(3001, 3))


@pytest.fixture(params=["eager", "compiled"])
def backend(request, monkeypatch):
    """Decide what the cost model would only decide after many calls."""
    repays = lambda what, seconds: request.param == "compiled"
    monkeypatch.setattr(prediction, "repays", repays)
    monkeypatch.setattr("minigrad.transforms.prepared.repays", repays)
    return request.param


class Wide(models.Module):
    def __init__(self, after=lambda x: x):
        self.body, self.after = models.MLP([3, 2000, 2], "tanh", seed=0), after

    def forward(self, x):
        return self.after(self.body(x))


def whole(module, *args, **kwargs):
    return mg.tree_map(lambda y: y.numpy(), module.eval()(*args, **kwargs))


def test_many_rows_take_bounded_memory(backend):
    module = Wide()
    assert_allclose(module.predict(X), whole(module, X), atol=1e-5)
    tracemalloc.start()
    module.predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(X) * 2000 * 4 / 2  # half of the one hidden layer


@pytest.mark.parametrize("after", [lambda y: y - y.mean(0), lambda y: y.cumsum(0), lambda y: y / len(y)])
def test_rows_that_depend_on_each_other_stay_together(after, backend):
    assert_allclose(Wide(after).predict(X), whole(Wide(after), X), rtol=1e-3, atol=1e-4)


class Recording(Wide):
    def forward(self, x):
        self.last = self.body(x)
        return self.last


@pytest.mark.parametrize("rows", [2, len(X)])
def test_what_forward_keeps_is_that_of_the_whole_call(rows, backend):
    module = Recording()
    for x in X[:rows], 2 * X[:rows]:
        assert_array_equal(module.predict(x), module.last.numpy())


class Towers(Wide):
    def forward(self, rows, shift, how="plain"):
        y = self.body(rows["x"]) * rows["pair"][1][:, None] + shift
        return {"y": -y if how == "negated" else y, "sum": (y.sum(1),)}


@pytest.mark.parametrize("rows", [2, len(X)])
def test_inputs_and_outputs_may_be_trees(rows, backend):
    module, tree = Towers(), {"x": X[:rows], "pair": (X[:rows], np.arange(rows) % 3)}
    for how in "plain", "negated":
        found = module.predict(tree | {"x": X[:rows].tolist()}, np.array([1.0, 2.0]), how=how)
        mg.tree_map(
            lambda a, b: assert_allclose(a, b, atol=1e-4), found, whole(module, tree, np.array([1.0, 2.0]), how)
        )


@pytest.mark.parametrize("rows", [2, len(X)])
@pytest.mark.parametrize("bad, cause", [(np.nan, "NaN"), (np.inf, "infinity")])
def test_an_input_that_is_not_finite_is_refused_by_its_place(rows, bad, cause, backend):
    x = X[:rows].copy()
    x[-1, 1] = bad
    with pytest.raises(ValueError, match=rf"{cause}.* at index \({rows - 1}, 1\)"):
        Wide().predict(x)


def test_a_changed_module_answers_anew(backend):
    module = models.Sequential(models.Linear(3, 3, seed=0), mg.relu, models.BatchNorm(3))
    changes = [lambda: module.train()(X), lambda: setattr(module[0], "bias", np.ones(3)), lambda: module.layers.pop(1)]
    for change in changes:
        module.predict(X[:2])
        change()
        assert_allclose(module.predict(X[:2]), whole(module, X[:2]), atol=1e-5)


@pytest.mark.parametrize("form", [np.float32, np.float16, mg.Tensor, lambda x: x.astype(object), np.ndarray.tolist])
def test_the_input_may_have_any_form_and_never_changes(form, backend):
    class Doubling(models.Module):
        def forward(self, x):
            x *= 2
            return x

    x = form(np.ones((2, 3)))
    assert (Doubling().predict(x) == 2).all() and (np.asarray(x) == 1).all()


@pytest.mark.parametrize(
    "form", [scipy.sparse.coo_matrix, scipy.sparse.csr_array, mg.Sparse, lambda A: mg.Sparse(A.T).T]
)
def test_sparse_rows_give_what_dense_ones_do(form):
    A = scipy.sparse.csr_array(np.maximum(X[:5], 0))
    for first in models.Linear(3, 3), models.BatchNorm(3), models.Dropout():
        module = models.Sequential(first, models.Linear(3, 2)).eval()
        for found in module.predict(form(A)), module(form(A)).numpy():
            assert_allclose(found, module(A.toarray()).numpy(), atol=1e-5)
            assert found.dtype == np.float32
    slope = lambda x: mg.grad(lambda m: m(x).sum())(module[1]).weight
    assert_allclose(slope(form(A)), slope(A.toarray()), atol=1e-5)
    for call in module[1], module.predict:
        with pytest.raises(ValueError, match="NaN"):
            call(form(A * np.nan))
        with pytest.raises(ValueError, match="needs 3 features"):
            call(form(A[:, :2]))


def test_sparse_rows_are_never_dense_all_at_once(backend):
    class Words(models.Module):
        def __init__(self):
            self.layer = models.Linear(4000, 2, seed=0)

        def forward(self, rows):
            return self.layer(mg.log1p(rows["counts"])) + rows["bonus"]

    module, A = Words(), scipy.sparse.eye_array(len(X), 4000, format="csr")
    calls = lambda: (module.predict({"bonus": X[:, :1], "counts": A}), module.layer(A * np.log(2)).numpy() + X[:, :1])
    assert_allclose(*calls(), atol=1e-5)
    tracemalloc.start()
    calls()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(X) * 4000 * 8 / 4


def test_huge_sparse_rows_that_cannot_be_cut_are_refused():
    huge = scipy.sparse.eye_array(20_000, format="csr")
    for module in Wide(), models.Sequential(models.Linear(20_000, 1), lambda y: y - y.mean(0)):
        with pytest.raises(ValueError, match="too large to be dense"):
            module.predict(huge)


def test_the_nodes_of_a_large_graph_stay_together():
    class Graph(Wide):
        def forward(self, x, edges):
            return edges @ self.body(x)

    edges = mg.Sparse(scipy.sparse.eye_array(len(X), k=1))
    assert_allclose(Graph().predict(scipy.sparse.csr_array(X), edges), whole(Graph(), X, edges), atol=1e-5)
