"""Modules and layers, against NumPy."""

import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
import models
import optim

X = np.random.default_rng(0).normal(size=(5, 3))


class Tagger(models.Module):
    """A user's module, with layers in a dict and a plain array beside them."""

    def __init__(self):
        self.table = models.Embedding(6, 3, seed=0, dtype=np.float64)
        self.parts = {"norm": models.LayerNorm(3, dtype=float), "head": models.Linear(3, 2, seed=1, dtype=float)}
        self.gain = np.array([1.0, 2.0])

    def forward(self, ids):
        return self.parts["head"](self.parts["norm"](self.table(ids))) * self.gain


def test_importing_models_loads_nothing_slow():
    code = "import sys, models; models.MLP([1, 1]); print({'sklearn', 'numba', 'scipy'} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(models.__file__).parents[1], text=True)
    assert output.strip() == "set()"


def test_every_exported_name_exists():
    assert all(hasattr(models, name) for name in models.__all__)
    assert not hasattr(models, "Convolution")


def test_mlp_is_its_formula():
    network = models.MLP([3, 4, 2], "tanh", seed=0, dtype=np.float64)
    w1, b1, w2, b2 = (p.numpy() for p in network.parameters())
    assert_allclose(network.predict(X), np.tanh(X @ w1 + b1) @ w2 + b2)
    assert_allclose(models.Sequential(network.layers[0], mg.tanh, network.layers[1]).predict(X), network.predict(X))
    assert_array_equal(pickle.loads(pickle.dumps(network)).predict(X), network.predict(X))


def test_the_seed_fixes_the_weights_and_layers_differ():
    first, again, other = (models.MLP([3, 3, 3], seed=seed).layers for seed in (0, 0, 1))
    assert_array_equal(first[0].weight.numpy(), again[0].weight.numpy())
    assert (first[0].weight != other[0].weight).all() and (first[0].weight != first[1].weight).all()


def test_layer_norm_is_its_formula():
    expected = (X - X.mean(1, keepdims=True)) / np.sqrt(X.var(1, keepdims=True) + 1e-5)
    assert_allclose(models.LayerNorm(3, dtype=np.float64).predict(X), expected)


@pytest.mark.parametrize("data", [X, X.tolist(), X.astype(int), np.asfortranarray(X), mg.Tensor(X), X > 0])
def test_layers_cast_their_input(data):
    layer = models.Linear(3, 2, bias=False, seed=0)
    assert layer(data).dtype == np.float32
    assert_allclose(layer.predict(data), np.asarray(data) @ layer.weight.numpy(), rtol=1e-5, atol=1e-6)


def test_an_embedding_adds_up_the_gradients_of_repeated_ids():
    table = models.Embedding(3, 1, seed=0)
    table([2, 0, 2]).sum().backward()
    assert_array_equal(table.weight.grad, [[1], [0], [2]])


@pytest.mark.parametrize("wrap", [lambda f: f, mg.jit], ids=["eager", "compiled"])
@pytest.mark.parametrize("ids, message", [([3], "0 to 2"), ([-1], "0 to 2"), ([0.5], "whole"), ([np.nan], "ids")])
def test_bad_ids_are_refused(wrap, ids, message):
    with pytest.raises((IndexError, ValueError), match=message):
        wrap(lambda table, ids: table(ids))(models.Embedding(3, 2), np.array(ids))


def test_a_users_module_works_in_the_transforms():
    tagger, ids = Tagger(), np.array([0, 5, 2, 5])
    names = ["table.weight", "parts.norm.weight", "parts.norm.bias", "parts.head.weight", "parts.head.bias"]
    assert [name for name, _ in tagger.named_parameters()] == names
    loss = lambda m: (m(ids) ** 2).sum()
    mg.check_grads(loss, (tagger,))
    assert_allclose(mg.jit(mg.grad(loss))(tagger).table.weight, mg.grad(loss)(tagger).table.weight, atol=1e-12)
    with mg.no_grad():
        assert_allclose(mg.vmap(tagger)(ids), tagger.predict(ids))


def test_a_frozen_layer_is_left_alone_by_training_penalty_and_decay():
    start = models.MLP([3, 4, 1], seed=0)
    for parameter in start.layers[0].parameters():
        parameter.requires_grad = False
    problem = optim.FiniteSum(lambda m, X: m(X)[:, 0] ** 2, X, penalty=optim.L2(0.1))
    end = optim.minimize(problem, start, optim.Adam(0.1, weight_decay=0.1), steps=5).x
    assert len(end.parameters()) == 2
    assert_array_equal(end.layers[0].weight.numpy(), start.layers[0].weight.numpy())
    assert (end.layers[1].weight != start.layers[1].weight).any()


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: models.MLP([4, 2])(X), r"Linear\(4, 2\) needs 4 features.*\(5, 3\)"),
        (lambda: models.LayerNorm(3)(X[:, :1]), "needs 3 features"),
        (lambda: models.MLP([2, 2])([[0, 1], [np.nan, 0]]), r"NaN at index \(1, 0\)"),
        (lambda: models.Linear(1, 1)([1e300]), "too large for float32"),
        (lambda: models.Sequential(mg.tanh, models.Linear(1, 1)).predict([[np.nan]]), "NaN"),
        (lambda: models.MLP([3]), "sizes"),
        (lambda: models.MLP([3, 0, 1]), r"sizes\[1\] must be a positive integer"),
        (lambda: models.MLP([3, 1], "rectifier"), "activation must be one of"),
        (lambda: models.Sequential(models.Linear(1, 1), "relu"), "layer 1 must be a module or a function"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_requires_grad_on_a_module_freezes_and_thaws_its_parameters():
    tagger = Tagger()
    tagger.mask = mg.Tensor([1.0, 0.0])  # a constant, which thawing must leave alone
    tagger.requires_grad = False
    assert tagger.parameters() == []
    tagger.parts["head"].requires_grad = True
    assert [name for name, _ in tagger.named_parameters()] == ["parts.head.weight", "parts.head.bias"]
    tagger.requires_grad = True
    assert len(tagger.parameters()) == 5


def test_an_array_assigned_over_a_parameter_goes_on_training():
    layer, eye = models.Linear(2, 2, bias=False), np.eye(2)
    optimizer = optim.Optimizer(layer.parameters(), optim.SGD(0.5))
    layer.weight = eye
    eye *= 7
    layer(np.ones(2)).sum().backward()
    optimizer.step()
    assert_array_equal(layer.weight.numpy(), np.float32(np.eye(2) - 0.5), strict=True)
    layer.weight = np.ones((2, 3), int)
    assert [(p.shape, p.dtype) for p in layer.parameters()] == [((2, 3), np.float32)]
    gradient = mg.grad(lambda m: m(np.ones(2)).sum())(layer)
    gradient.weight = np.zeros((2, 3))
    assert type(gradient.weight) is np.ndarray


@pytest.mark.parametrize("wrap", [lambda f: f, mg.jit], ids=["eager", "compiled"])
@pytest.mark.parametrize("dtype, scale", [(np.float32, 1e14), (np.float32, 2e19), (np.float32, 1e38), (float, 1e300)])
@pytest.mark.parametrize("kind", [models.LayerNorm, models.RMSNorm, models.BatchNorm, partial(models.GroupNorm, 1)])
def test_a_norm_gives_the_same_at_any_scale(kind, dtype, scale, wrap):
    layer, x = kind(3, eps=1e-20, dtype=dtype).freeze(), X.astype(dtype)
    both = wrap(mg.value_and_grad(lambda x: mg.sin(layer(x)).sum()))
    (value, slope), (expected, expected_slope) = both(x * dtype(scale)), both(x)
    assert_allclose(value, expected, rtol=1e-4)
    assert_allclose(slope * np.float64(scale), expected_slope, atol=1e-4)
    assert np.isfinite(layer(np.full((2, 3), scale)).numpy()).all()


@pytest.mark.parametrize("layer", [models.LayerNorm(3), models.BatchNorm(3), models.GroupNorm(1, 3)], ids=repr)
def test_a_norm_gives_the_same_from_any_origin(layer):
    assert_allclose(layer((5 * X).round() + 1e7).numpy(), layer((5 * X).round()).numpy(), atol=1e-6)


def test_a_running_variance_that_overflows_is_refused():
    layer = models.BatchNorm(1)
    layer([[-1e30], [1e30]])
    with pytest.raises(ValueError, match="too large for float32"):
        layer.predict([[1.0]])


def test_one_seed_fixes_all_layers_that_have_none():
    def weights(seed):
        mg.random.seed(seed)
        layers = models.Sequential(models.Linear(2, 2), models.Linear(2, 2), models.Embedding(2, 2), models.GRU(2, 2))
        return [p.numpy() for p in layers.parameters()]

    mg.tree_map(assert_array_equal, weights(0), weights(0))
    assert all((a != b).all() for a, b in zip(weights(0), weights(1))) and (weights(0)[0] != weights(0)[2]).all()
