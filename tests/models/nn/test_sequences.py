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
        (lambda: models.Attention(6, 2, rotary=True), "pairs of features"),
        (lambda: models.Attention(4, 2)(X, cache=models.Attention(4, 2).new_cache(3, 9)), "causal=True"),
        (lambda: DECODERS[0](X, cache=DECODERS[0].new_cache(2, 9)), r"cache of shape \(2, 9, 4\)"),
        (lambda: DECODERS[1](X, cache=[]), "new_cache"),
        (lambda: models.GRU(4, 2, layers=2)(X, np.zeros((3, 2))), r"shape \(2, 3, 2\)"),
    ],
)
def test_refusals_name_the_layer_and_the_cause(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


def test_causal_queries_stand_at_the_end_of_their_context():
    layer = models.Attention(4, 2, causal=True, rotary=True, seed=0)
    assert_allclose(layer.predict(X[:, -2:], X), layer.predict(X)[:, -2:], atol=1e-6)


IS_WORD = np.arange(5) < np.array([[5], [1], [3]])


@both_ways
@pytest.mark.parametrize("garbage", [np.nan, np.inf])
@pytest.mark.parametrize(
    "layer, call",
    [
        (models.Attention(4, 2, seed=0), lambda layer, x: layer(X, x, IS_WORD[:, None])),
        (models.Attention(4, 2, seed=0), lambda layer, x: layer(x, mask=IS_WORD[:, None])),
        (models.Attention(4, 2, True, seed=0), lambda layer, x: layer(mg.astype(x, np.float32))),
        (models.TransformerBlock(4, 2, seed=0), lambda layer, x: layer(x, lengths=[5, 1, 3])),
    ],
    ids=["context", "mask", "causal", "block"],
)
def test_what_attention_hides_reaches_no_value_and_no_gradient(layer, call, garbage, wrap):
    slopes = wrap(mg.value_and_grad(lambda layer, x: mg.where(IS_WORD[..., None], call(layer, x), 0).sum()))
    spoiled = np.where(IS_WORD[..., None], X, garbage)
    mg.tree_map(
        lambda a, b: assert_allclose(a, b, atol=1e-6, equal_nan=False), slopes(layer, spoiled), slopes(layer, X)
    )


def test_nan_that_attention_sees_shows_in_the_output():
    spoiled = mg.Tensor(np.where(np.arange(5)[:, None] == 3, np.nan, X))
    assert_array_equal(np.isnan(models.Attention(4, 2, causal=True)(spoiled).numpy()).all((0, 2)), np.arange(5) >= 3)


DECODERS = [models.Attention(4, 2, True, 0, float), models.TransformerBlock(4, 1, 6, True, True, 0.5, 0, float).eval()]


@pytest.mark.parametrize("layer", DECODERS, ids=repr)
def test_decoding_with_a_cache_equals_the_full_pass_and_traces_once(layer):
    traces, whole = [], layer.predict(X)
    step = mg.jit(lambda x, cache: traces.append(1) or layer(x, cache=cache))
    first, start = layer.predict(X[:, :2], cache=layer.new_cache(3, 5))
    outputs, cache = [first], start
    with mg.no_grad():
        for t in range(2, 5):
            y, cache = step(X[:, t : t + 1], cache)
            outputs.append(y)
        turn = lambda cache, x: layer(x[:, None], cache=cache)[::-1]
        scanned = mg.jit(lambda cache, x: mg.scan(turn, cache, x)[1])(start, X[:, 2:].swapaxes(0, 1))
    assert_allclose(np.concatenate(outputs, axis=1), whole, atol=1e-12)
    assert_allclose(scanned[:, :, 0].swapaxes(0, 1), whole[:, 2:], atol=1e-12)
    assert len(traces) == 1 and list(start.length) == [2, 2, 2]
    for call in step, lambda x, cache: layer(x, cache=cache):
        with pytest.raises(ValueError, match="overrun: it has room for 5"):
            call(X[:, :1], cache)


@pytest.mark.parametrize("layer", DECODERS, ids=repr)
def test_prompts_of_unequal_length_go_on_from_their_own_ends(layer):
    lengths, rows = np.array([4, 1, 3]), np.arange(3)
    _, cache = layer.predict(X[:, :4], lengths=lengths, cache=layer.new_cache(3, 5))
    y, _ = layer.predict(X[rows, lengths][:, None], cache=cache)
    assert_allclose(y[:, 0], layer.predict(X)[rows, lengths], atol=1e-12)


def test_dropout_in_attention_keeps_the_mean_and_stops_in_evaluation():
    layer, many = models.Attention(4, 2, dropout=0.3, seed=0), np.repeat(X[:1], 4000, axis=0)
    mg.random.seed(0)
    draws = layer(many).numpy()
    assert draws.std(0).min() > 0.01
    assert_allclose(draws.mean(0), layer.predict(X)[0], atol=0.05)
