"""Convolutions and pools against their definitions, written as loops."""

import os
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad.ops import convolution


def windows(x, window, stride, margins, dilation, fill=0):
    """Yields each place of the output, with the (batch, *window, channels) that it sees."""
    x = np.pad(x, [(0, 0), *margins, (0, 0)], constant_values=fill)
    starts = [range(0, n - (k - 1) * d, s) for n, k, d, s in zip(x.shape[1:], window, dilation, stride)]
    for place in np.ndindex(*map(len, starts)):
        seen = [axis[i] + d * np.arange(k) for axis, i, k, d in zip(starts, place, window, dilation)]
        yield place, x[:, *np.ix_(*seen)]


def assembled(values):
    counts = np.max(list(values), axis=0) + 1
    stacked = np.stack(list(values.values()), 1)
    return stacked.reshape(len(stacked), *counts, -1)


def slow_conv(x, w, stride, margins, dilation, groups):
    def product(seen):
        pairs = zip(np.split(seen, groups, -1), np.split(w, groups, -1))
        return np.hstack([np.tensordot(part, weights, w.ndim - 1) for part, weights in pairs])

    return assembled({place: product(seen) for place, seen in windows(x, w.shape[:-2], stride, margins, dilation)})


def random_case(seed):
    rng = np.random.default_rng(seed)
    rank, groups = seed % 3 + 1, int(rng.integers(1, 4))
    window, stride, dilation = rng.integers(1, [[4], [4], [3]], (3, rank))
    stride = stride if seed % 2 else np.ones(rank, int)
    margins = rng.integers(0, 3, (rank, 2))
    space = np.maximum((window - 1) * dilation + 1 - margins.sum(1), 1) + rng.integers(0, 4, rank)
    n_in, n_out = rng.integers(1, 3, 2)
    x, w = rng.normal(size=(2, *space, groups * n_in)), rng.normal(size=(*window, n_in, groups * n_out))
    return x, w, (stride, margins, dilation, groups)


@pytest.mark.parametrize("seed", range(36))
def test_conv_follows_its_definition_to_second_order(seed):
    x, w, settings = random_case(seed)
    assert_allclose(mg.conv(x, w, *settings), slow_conv(x, w, *settings), atol=1e-12)
    mg.check_grads(lambda x, w: mg.sin(mg.conv(x, w, *settings)), (x, w), order=2)


@pytest.mark.parametrize("seed", range(6))
def test_conv_compiled_and_under_vmap(seed, same):
    x, w, settings = random_case(seed)
    slopes = mg.value_and_grad(lambda x, w: mg.sin(mg.conv(x, w, *settings)).sum(), (0, 1))
    same(mg.jit(slopes)(x, w), slopes(x, w))
    xs, ws = np.stack([x, -2 * x, x + 1]), np.stack([w, w + 1, w / 3])
    for axes in [(0, 0), (0, None), (None, 0)]:
        rows = [slopes(xs[i] if axes[0] == 0 else x, ws[i] if axes[1] == 0 else w) for i in range(3)]
        batched = mg.vmap(slopes, axes)(xs if axes[0] == 0 else x, ws if axes[1] == 0 else w)
        same(batched, mg.tree_map(lambda *parts: np.stack(parts), *rows))


@pytest.mark.parametrize("padding", [0, 1, 2, 3, [(0, 4)], [(2, 0)]])
def test_a_gradient_with_padding_is_that_of_a_padded_input(padding, run):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, 5, 3)), rng.normal(size=(3, 3, 2))
    padded = lambda x: np.pad(x, [(0, 0), *np.broadcast_to(padding, (1, 2)).tolist(), (0, 0)])
    expected = mg.grad(lambda x: mg.sin(mg.conv(padded(x), w)).sum())(x)
    assert_allclose(run(mg.grad(lambda x: mg.sin(mg.conv(x, w, padding=padding)).sum()))(x), expected)


@pytest.mark.parametrize("seed", range(12))
def test_conv_transpose_adds_each_input_into_its_window(seed):
    x, w, (stride, margins, _, groups) = random_case(seed)
    x, window = np.pad(x[..., ::groups], [(0, 0), *[(2, 2)] * len(stride), (0, 0)], "wrap"), w.shape[:-2]
    whole = np.zeros((2, *((np.array(x.shape[1:-1]) - 1) * stride + window), w.shape[-1]))
    for place in np.ndindex(x.shape[1:-1]):
        for offset in np.ndindex(window):
            whole[:, *(place * stride + offset)] += x[:, *place] @ w[offset]
    expected = whole[:, *(slice(before, -after or None) for before, after in margins)]
    assert_allclose(mg.conv_transpose(x, w, stride, margins), expected, atol=1e-12)
    mg.check_grads(lambda x, w: mg.sin(mg.conv_transpose(x, w, stride, margins)), (x, w), order=2)


@pytest.mark.parametrize("seed", range(12))
def test_conv_transpose_is_the_gradient_of_conv_with_groups_and_dilation_too(seed):
    x, w, (stride, _, dilation, groups) = random_case(seed)
    y = np.tile(x, w.shape[-1])[..., : w.shape[-1]]
    enlarged = mg.conv_transpose(y, w.mT, stride, 0, dilation, groups).numpy()
    assert_allclose(enlarged, mg.grad(lambda x: (mg.conv(x, w, stride, 0, dilation, groups) * y).sum())(enlarged))


@pytest.mark.parametrize("window, stride", [(3, 1), (4, 1), (3, 2), (4, 2), (1, 3), (2, 2)])
def test_same_padding_divides_the_length_and_its_transpose_multiplies_it(window, stride):
    rng = np.random.default_rng(0)
    x, w, y = rng.normal(size=(1, 6, 2)), rng.normal(size=(window, 2, 3)), rng.normal(size=(1, 6 // stride, 3))
    there, back = mg.conv(x, w, stride, "same"), mg.conv_transpose(y, w.mT, stride, "same")
    assert_allclose((there * y).sum(), (back * x).sum())
    assert mg.conv(x[:, :5], w, stride, "same").shape == (1, -(-5 // stride), 3)


def test_the_odd_place_of_same_padding_goes_to_the_end():
    x = np.array([1, 2, 3]).reshape(1, 3, 1)
    assert_array_equal(mg.conv(x, np.ones((2, 1, 1), int), padding="same").numpy().ravel(), [3, 5, 3], strict=True)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("pool, reduce, fill", [(mg.max_pool, np.max, -np.inf), (mg.avg_pool, np.mean, 0)])
def test_pools_follow_their_definition(seed, pool, reduce, fill):
    x, w, (stride, margins, _, _) = random_case(seed)
    window = w.shape[:-2]
    x = np.random.default_rng(seed).normal(-3, 1, (2, *np.add(x.shape[1:-1], window), 2))  # below any padding of 0
    margins = np.minimum(margins, np.array(window)[:, None] - 1)
    seen = windows(x, window, stride, margins, [1] * len(window), fill)
    expected = assembled({place: reduce(part, tuple(range(1, x.ndim - 1))) for place, part in seen})
    assert_allclose(pool(x, window, stride, margins), expected)
    mg.check_grads(lambda x: mg.sin(pool(x, window, stride, margins)), (x,), order=2)


@pytest.mark.parametrize("pool", [mg.max_pool, mg.avg_pool])
@pytest.mark.parametrize("window, stride, padding", [((2, 2), None, 0), ((3, 3), 2, 1), ((5, 4), None, 0)])
def test_pools_compiled_and_under_vmap(pool, window, stride, padding, same):
    xs = np.random.default_rng(0).normal(size=(3, 2, 5, 4, 2)).astype(np.float32)
    slopes = mg.grad(lambda x: mg.sin(pool(x, window, stride, padding)).sum())
    same(mg.jit(mg.vmap(slopes))(xs), np.stack([slopes(x) for x in xs]))


@pytest.mark.parametrize("x", [np.int8([-128, -7, -9]), np.uint8([0, 200, 3]), np.array([False, False, True])])
def test_max_pool_keeps_the_dtype(x, run):
    pooled = run(lambda x: mg.max_pool(x, (2,), padding=1))(x.reshape(1, 3, 1))
    assert_array_equal(np.asarray(pooled).ravel(), np.array([x[0], x[1:].max()]), strict=True)


@pytest.mark.parametrize("block", [1, 40, 500])
def test_the_size_of_the_blocks_changes_nothing(block, monkeypatch):
    x, w = np.random.default_rng(0).normal(size=(3, 7, 6, 2)), np.random.default_rng(1).normal(size=(3, 2, 2, 4))
    monkeypatch.setattr(convolution, "BLOCK", block)
    assert_allclose(mg.conv(np.asfortranarray(x), w), slow_conv(x, w, (1, 1), [(0, 0)] * 2, (1, 1), 1))


@pytest.mark.parametrize("shape, window", [((64, 32, 32, 4), (7, 7)), ((1, 65_536, 4), (49,))])
def test_the_patches_are_never_held_whole(shape, window):
    x, w = np.ones(shape), mg.Tensor(np.ones((*window, 4, 1)), requires_grad=True)
    tracemalloc.start()
    mg.conv(x, w)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * x.nbytes  # they would take 30 to 50 times as much


def test_an_empty_batch_gives_an_empty_result(run):
    f = mg.value_and_grad(lambda w, x: mg.max_pool(mg.conv(x, w, 2, 1), (2, 2)).sum())
    value, slope = run(f)(np.ones((3, 3, 2, 4)), np.ones((0, 6, 6, 2)))
    assert value == 0 and not slope.any()


IMAGES, WEIGHT = np.ones((2, 5, 6, 3)), np.ones((3, 3, 3, 4))


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: mg.conv(np.moveaxis(IMAGES, -1, 1), WEIGHT), "channels seem to come first"),
        (lambda: mg.conv(IMAGES[..., 0], WEIGHT), "single channel"),
        (lambda: mg.conv(IMAGES, WEIGHT, dilation=3), r"spans \(7, 7\), is larger than the input"),
        (lambda: mg.conv(IMAGES, WEIGHT, groups=3), "divide the 4"),
        (lambda: mg.conv(IMAGES, WEIGHT[0, 0]), "w must have shape"),
        (lambda: mg.conv(IMAGES, WEIGHT, stride=(1, 1, 1)), "stride must be"),
        (lambda: mg.conv(IMAGES, WEIGHT, stride=0), "stride must be"),
        (lambda: mg.conv(IMAGES, WEIGHT, padding=-1), "padding must be"),
        (lambda: mg.conv(IMAGES, WEIGHT, padding="full"), "padding must be"),
        (lambda: mg.conv_transpose(IMAGES, WEIGHT, padding=4), "leaves no output"),
        (lambda: mg.max_pool(IMAGES, 2), "must be a tuple"),
        (lambda: mg.max_pool(IMAGES, (2, 2), padding=2), "less than the window"),
        (lambda: mg.avg_pool(IMAGES, (6, 6)), "larger than the input"),
        (lambda: mg.avg_pool(IMAGES[0], (2, 2)), "height, width, channels"),
    ],
)
def test_refusals_name_their_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.parametrize("seed", range(int(os.environ.get("MINIGRAD_PROGRAMS", 9))))
def test_compiled_with_few_channels_or_in_groups_on_many_pixels(seed, monkeypatch):
    monkeypatch.setattr("minigrad.compiler.schedule.pieces.SHARED_WORK", 100 if seed % 2 else 10**9)
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    groups, n_in, n_out = rng.choice([1, 1, 1, 3, 34]), rng.choice([1, 2, 3, 8]), rng.choice([1, 2, 5])
    window, dilation = rng.integers(1, [[4], [3]], (2, rank))
    stride, margins = rng.choice([1, 1, 1, 2], rank), rng.integers(0, 3, (rank, 2))
    space = rng.integers(*[(70, 200), (9, 20), (5, 8)][rank - 1], rank)
    x = rng.normal(size=(rng.integers(1, 7), *space, groups * n_in))
    w = rng.normal(size=(*window, n_in, groups * n_out))
    settings = stride, margins, dilation, groups

    def both(x, w):
        y, pullback = mg.vjp(lambda x, w: mg.conv(x, w, *settings), x, w)
        return y, *pullback(np.cos(y))

    results = mg.jit(both)(x, w)
    assert_allclose(results[0], slow_conv(x, w, *settings), atol=1e-11)
    for got, expected in zip(results, both(x, w), strict=True):
        assert_allclose(got, expected, atol=1e-9)
    x[0, *space // 2, 0] = np.nan  # it must reach just the windows that see it
    assert_array_equal(np.isnan(mg.jit(both)(x, w)[0]), np.isnan(slow_conv(x, w, *settings)))
