"""Recurrent layers and attention: padding, carried state, and what is refused."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
import models

X = np.random.default_rng(0).normal(size=(3, 5, 4))
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, mg.jit], ids=["eager", "compiled"])
recurrent = pytest.mark.parametrize("kind", [models.GRU, models.LSTM])


@recurrent
def test_a_sequence_in_two_pieces_gives_the_outputs_of_the_whole(kind):
    layer = kind(4, 2, seed=0)
    layer.requires_grad = False
    early, state = layer(X[:, :2])
    nothing, state = layer(X[:, :0], state)
    assert_allclose(mg.concatenate([early, nothing, layer(X[:, 2:], state)[0]], 1), layer(X)[0], rtol=1e-5)


@recurrent
def test_padding_reaches_no_value_and_no_gradient(kind):
    lengths = [5, 1, 3]
    spoiled = np.where(np.arange(5)[:, None] < np.reshape(lengths, (3, 1, 1)), X, np.nan)
    slopes = mg.value_and_grad(lambda layer, x: layer(x, lengths=lengths)[0].sum())
    mg.tree_map(assert_array_equal, slopes(kind(4, 2, seed=0), spoiled), slopes(kind(4, 2, seed=0), X))


@pytest.mark.parametrize("layer", [models.GRU(4, 2, 0, float), models.Attention(4, 2, True, 0, float)])
def test_gradients_by_example_add_up_and_second_derivatives_hold(layer):
    loss = lambda layer, x: (layer(x)[0] if isinstance(layer, models.GRU) else layer(x)).sum() ** 2
    each = mg.vmap(mg.grad(loss), (None, 0))(layer, X[:, None])
    total = mg.grad(lambda layer: sum(loss(layer, x[None]) for x in X))(layer)
    mg.tree_map(lambda rows, expected: assert_allclose(rows.sum(0), expected, atol=1e-10), each, total)
    mg.check_grads(loss, (layer, X[:1, :3]), order=2)


@both_ways
@pytest.mark.parametrize("length", [6, -1, 2.5])
def test_lengths_out_of_range_are_refused(wrap, length):
    with pytest.raises(ValueError, match=r"lengths given to GRU\(4, 2\) must be whole numbers from 0 to 5"):
        wrap(lambda layer, lengths: layer(X, lengths=lengths)[1])(models.GRU(4, 2), np.array([5, length, 1]))


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: models.GRU(4, 2)(X[0]), r"GRU\(4, 2\) needs sequences of shape \(batch, time, 4\)"),
        (lambda: models.GRU(4, 2)(X.mT), "channels seem to come first"),
        (lambda: models.GRU(4, 2)(X, lengths=[1, 2]), r"lengths of shape \(3,\)"),
        (lambda: models.GRU(4, 2)(X, models.GRU(4, 7)(X)[1]), r"state h of shape \(3, 2\), not \(3, 7\)"),
        (lambda: models.GRU(4, 2)(X, models.LSTM(4, 2)(X)[1]), r"state h .* not \(3, 2\) and \(3, 2\)"),
        (lambda: models.LSTM(4, 2)(X[:2], np.zeros((2, 2))), r"LSTM\(4, 2\) needs the state \(h, c\)"),
        (lambda: models.Sequential(models.GRU(4, 2), models.Linear(2, 1))(X), r"\(outputs, last\)"),
        (lambda: models.Attention(4, 3), "heads=3 must divide"),
        (lambda: models.Attention(4, 2)(X, X[:2]), "a context for each of the 3"),
        (lambda: models.Attention(4, 2)(X, mask=np.ones((3, 5), bool)), r"Attention.*mask\[:, None, :\]"),
        (lambda: models.Attention(4, 2)(X, mask=np.ones((2, 5, 5), bool)), r"not one of shape \(2, 5, 5\)"),
        (lambda: models.Attention(4, 2)(X, mask=np.zeros((5, 5))), "True means attend"),
    ],
)
def test_refusals_name_the_layer_and_the_cause(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()
