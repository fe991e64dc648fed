"""Each layer against a slow reference in plain NumPy: its values, and its gradients against the reference's slopes."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
import models
from minigrad.extend import flatten

RNG = np.random.default_rng(0)
IMAGES, SEQUENCES, CONTEXT = RNG.normal(size=(2, 5, 4, 4)), RNG.normal(size=(3, 5, 4)), RNG.normal(size=(3, 2, 4))
H, C, LENGTHS = RNG.normal(size=(3, 2)), RNG.normal(size=(3, 2)), np.array([5, 0, 3])
MASK = RNG.random((3, 5, 5)) < 0.4
MASK[0, 2] = False
EXACT = {"seed": 0, "dtype": np.float64}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def conv(p, x):
    """Window (3, 2), stride (2, 1), padding 1, dilation (1, 2), and two groups of two inputs and three outputs."""
    x, out = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), np.zeros((2, 3, 4, 6))
    for i, j, o, a, b, c in np.ndindex(3, 4, 6, 3, 2, 2):
        out[:, i, j, o] += x[:, 2 * i + a, j + 2 * b, o // 3 * 2 + c] * p["weight"][a, b, c, o]
    return out + p["bias"]


def conv_transpose(p, x):
    """Window (3, 2), stride 2 and padding (1, 0)."""
    out = np.zeros((2, 11, 8, 3))
    for i, j, a, b in np.ndindex(5, 4, 3, 2):
        out[:, 2 * i + a, 2 * j + b] += x[:, i, j] @ p["weight"][a, b]
    return out[:, 1:-1] + p["bias"]


def pool(reduce):
    return lambda p, x: reduce(x[:, :4].reshape(2, 2, 2, 2, 2, 4), axis=(2, 4))


def gru_turn(a, b, h):
    r, z = sigmoid(a[0:2] + b[0:2]), sigmoid(a[2:4] + b[2:4])
    return [(1 - z) * np.tanh(a[4:6] + r * b[4:6]) + z * h]


def lstm_turn(a, b, h, c):
    i, f, g, o = (a + b).reshape(4, 2)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return [sigmoid(o) * np.tanh(c), c]


def recurrent(turn, parts, lengths=(5, 5, 5)):
    def reference(p, x, state=None):
        outputs, last = np.zeros((3, 5, 2)), np.zeros((parts, 3, 2))
        last += 0 if state is None else state
        for n, length in enumerate(lengths):
            for t in range(length):
                a, b = x[n, t] @ p["weight_in"] + p["bias_in"], last[0, n] @ p["weight_hidden"] + p["bias_hidden"]
                last[:, n] = turn(a, b, *last[:, n])
                outputs[n, t] = last[0, n]
        return outputs, *last

    return reference


def attention(may_attend):
    def reference(p, x, context=None):
        context = x if context is None else context
        linear = lambda name, x: x @ p[f"{name}.weight"] + p[f"{name}.bias"]
        q, k, v, gathered = linear("query", x), linear("key", context), linear("value", context), np.zeros(x.shape)
        for n, head, i in np.ndindex(3, 2, 5):
            own, seen = slice(2 * head, 2 * head + 2), [j for j in range(k.shape[1]) if may_attend(n, head, i, j)]
            weights = np.exp(k[n, seen, own] @ q[n, i, own] / np.sqrt(2))
            gathered[n, i, own] = weights @ v[n, seen, own] / (weights.sum() or 1)
        return linear("out", gathered)

    return reference


def standardized(axis):
    return lambda p, x: (
        (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5) * p["weight"] + p["bias"]
    )


def deep_gru(p, x, state):
    """Two layers that read both ways, with the lengths `LENGTHS`."""
    last = np.zeros((4, 3, 2)) + state
    for layer, names in enumerate([("", "_reverse"), ("_l1", "_l1_reverse")]):
        outputs = np.zeros((3, 5, 2, 2))
        for (way, end), (n, length) in product(enumerate(names), enumerate(LENGTHS)):
            h = last[2 * layer + way, n]
            for t in range(length)[:: 1 - 2 * way]:
                a = x[n, t] @ p["weight_in" + end] + p["bias_in" + end]
                h[:] = outputs[n, t, way] = gru_turn(a, h @ p["weight_hidden" + end] + p["bias_hidden" + end], h)[0]
        x = outputs.reshape(3, 5, 4)
    return x, last


def group_norm(p, x):
    halves = [standardized((1, 2, 3))({"weight": 1, "bias": 0}, half) for half in np.split(x, 2, axis=-1)]
    return np.concatenate(halves, axis=-1) * p["weight"] + p["bias"]


def rms_norm(p, x):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.1) * p["weight"]


def interpolated(p, x):
    stretch = lambda row: np.interp((np.arange(12) + 0.5) / 2.5 - 0.5, np.arange(5), row)
    return np.apply_along_axis(stretch, 1, x)


def padded_transpose(p, x):
    """Window (3, 2), stride 2, padding (1, 0) and one more place of output on each axis."""
    out = np.zeros((2, 11, 9, 3))
    for i, j, a, b in np.ndindex(5, 4, 3, 2):
        out[:, 2 * i + a, 2 * j + b] += x[:, i, j] @ p["weight"][a, b]
    return out[:, 1:] + p["bias"]


def rotary(p, x):
    """One causal head. Two features are a complex number, and turning them is a product."""
    linear = lambda name, x: x @ p[f"{name}.weight"] + p[f"{name}.bias"]
    turns = np.exp(1j * np.arange(5)[:, None] * [1, 0.01])
    q, k = (linear(name, x).view(complex) * turns for name in ("query", "key"))
    weights = np.tril(np.exp((q @ k.conj().mT).real / 2))
    return linear("out", weights / weights.sum(-1, keepdims=True) @ linear("value", x))


def block(p, x):
    part = lambda name: {key.removeprefix(f"{name}."): value for key, value in p.items()}
    x = x + attention(lambda n, h, i, j: j <= i)(part("attention"), standardized(-1)(part("norm1"), x))
    z = standardized(-1)(part("norm2"), x) @ p["linear1.weight"] + p["linear1.bias"]
    return (
        x + z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))) / 2 @ p["linear2.weight"] + p["linear2.bias"]
    )


def case(name, layer, reference, *inputs, **options):
    return pytest.param(layer, reference, inputs, options, id=name)


BY_HEAD = np.stack([MASK, ~MASK], 1)
PLAIN, CAUSAL = models.Attention(4, 2, **EXACT), models.Attention(4, 2, causal=True, **EXACT)
CASES = [
    case("conv", models.Conv(4, 6, (3, 2), (2, 1), 1, (1, 2), groups=2, **EXACT), conv, IMAGES),
    case("conv_transpose", models.ConvTranspose(4, 3, (3, 2), 2, (1, 0), **EXACT), conv_transpose, IMAGES),
    case("max_pool", models.MaxPool((2, 2)), pool(np.max), IMAGES),
    case("avg_pool", models.AvgPool((2, 2)), pool(np.mean), IMAGES),
    case("flatten", models.Flatten(), lambda p, x: x.reshape(2, 80), IMAGES),
    case("layer_norm", models.LayerNorm(4, dtype=float), standardized(-1), SEQUENCES),
    case("batch_norm", models.BatchNorm(4, dtype=float), standardized((0, 1, 2)), IMAGES),
    case("gru", models.GRU(4, 2, **EXACT), recurrent(gru_turn, 1), SEQUENCES),
    case("gru_lengths", models.GRU(4, 2, **EXACT), recurrent(gru_turn, 1, LENGTHS), SEQUENCES, H, lengths=LENGTHS),
    case("lstm", models.LSTM(4, 2, **EXACT), recurrent(lstm_turn, 2), SEQUENCES),
    case(
        "lstm_lengths", models.LSTM(4, 2, **EXACT), recurrent(lstm_turn, 2, LENGTHS), SEQUENCES, (H, C), lengths=LENGTHS
    ),
    case("attention", PLAIN, attention(lambda *_: True), SEQUENCES, CONTEXT),
    case("causal", CAUSAL, attention(lambda n, h, i, j: j <= i), SEQUENCES),
    case("causal_mask", CAUSAL, attention(lambda n, h, i, j: j <= i and MASK[n, i, j]), SEQUENCES, mask=MASK),
    case("one_mask", PLAIN, attention(lambda n, h, i, j: MASK[0, i, j]), SEQUENCES, mask=MASK[0].astype(int)),
    case("key_mask", PLAIN, attention(lambda n, h, i, j: MASK[n, 1, j]), SEQUENCES, mask=MASK[:, 1:2]),
    case("head_mask", PLAIN, attention(lambda n, h, i, j: BY_HEAD[n, h, i, j]), SEQUENCES, mask=BY_HEAD),
    case("lengths", PLAIN, attention(lambda n, h, i, j: j < LENGTHS[n]), SEQUENCES, lengths=LENGTHS),
    case("few_keys", CAUSAL, attention(lambda n, h, i, j: j <= i - 3), SEQUENCES, CONTEXT),
    case("rotary", models.Attention(4, 1, causal=True, rotary=True, **EXACT), rotary, SEQUENCES),
    case("block", models.TransformerBlock(4, 2, causal=True, **EXACT), block, SEQUENCES),
    case("rms_norm", models.RMSNorm(4, 0.1, dtype=float), rms_norm, SEQUENCES),
    case("group_norm", models.GroupNorm(2, 4, dtype=float), group_norm, IMAGES),
    case("nearest", models.Upsample((2, 1.5)), lambda p, x: x.repeat(2, 1)[:, :, [0, 0, 1, 2, 2, 3]], IMAGES),
    case("linear", models.Upsample(2.5, "linear"), interpolated, SEQUENCES),
    case(
        "output_padding",
        models.ConvTranspose(4, 3, (3, 2), 2, (1, 0), output_padding=1, **EXACT),
        padded_transpose,
        IMAGES,
    ),
    case(
        "deep_gru",
        models.GRU(4, 2, layers=2, bidirectional=True, **EXACT),
        deep_gru,
        SEQUENCES,
        np.stack([H, C, -H, -C]),
        lengths=LENGTHS,
    ),
]


def measure(outputs):
    return sum(np.sin(part + 1).sum() for part in flatten(outputs)[0])


@pytest.mark.parametrize("wrap", [lambda f: f, mg.jit], ids=["eager", "compiled"])
@pytest.mark.parametrize("layer, reference, inputs, options", CASES)
def test_values_and_gradients_match_the_reference(layer, reference, inputs, options, wrap):
    def loss(layer, inputs):
        outputs = layer(*inputs, **options)
        return measure(outputs), outputs

    rng = np.random.default_rng(1)
    layer = mg.tree_map(lambda p: p.numpy() + rng.normal(size=p.shape) / 3, layer)  # no weight of 1, no bias of 0
    (_, outputs), slopes = wrap(mg.value_and_grad(loss, (0, 1), has_aux=True))(layer, inputs)
    leaves, structure = flatten((dict(layer.named_parameters()), *inputs))
    for ours, expected in zip(flatten(outputs)[0], flatten(reference(*structure.build(leaves)))[0], strict=True):
        assert_allclose(ours, expected, atol=1e-12)

    for moved, slope in zip(leaves, flatten(slopes)[0], strict=True):
        step = 1e-6 * rng.normal(size=moved.shape)
        ends = [structure.build(x + sign * step if x is moved else x for x in leaves) for sign in (1, -1)]
        rise = measure(reference(*ends[0])) - measure(reference(*ends[1]))
        assert_allclose(np.sum(slope * step), rise / 2, rtol=1e-6, atol=1e-13)
