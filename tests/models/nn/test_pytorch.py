"""Weights to PyTorch and back. Its axes are held to NumPy, and to PyTorch itself where that is installed."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
import models
from models import Conv, Flatten, Linear, Sequential

RNG = np.random.default_rng(0)
IMAGES, SEQUENCES, IDS = RNG.normal(size=(2, 6, 4, 3)), RNG.normal(size=(2, 5, 4)), RNG.integers(7, size=(2, 5))


class Own(models.Module):
    """A module whose `forward` is any function of it."""

    def __init__(self, forward, **parts):
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def scrambled(module):
    module.load_state_dict({name: RNG.uniform(0.1, 0.6, a.shape) * RNG.choice([1, -1 + 2 * ("var" in name)], a.shape)
                            for name, a in module.state_dict().items()})  # fmt: skip
    return module


def pointwise(state, name, x):
    """PyTorch's convolution with a window of one pixel, on images whose channels come first."""
    return np.einsum("bchw,oc->bohw", x, state[f"{name}.weight"][..., 0, 0]) + state[f"{name}.bias"][:, None, None]


def dense(state, name, x):
    return x @ state[f"{name}.weight"].T + state[f"{name}.bias"]


def flat(x):
    return x.reshape(len(x), -1)


def pixels(n_in=3, n_out=2):
    return Conv(n_in, n_out, (1, 1))


FLATTENING = {
    "sequence": (
        lambda: Sequential(pixels(), mg.tanh, Flatten(), models.Dropout(), Linear(48, 48)),
        lambda s, x: dense(s, "4", flat(np.tanh(pointwise(s, "0", x)))),
    ),
    "reshape": (
        lambda: Own(lambda m, x: m.fc(2 * flat(m.convs[0](x))), fc=Linear(48, 5), convs=[pixels()]),
        lambda s, x: dense(s, "fc", 2 * flat(pointwise(s, "convs.0", x))),
    ),
    "pooled": (
        lambda: Own(lambda m, x: m.fc(m.conv(x).mean((1, 2))), conv=pixels(3, 4), fc=Linear(4, 4)),
        lambda s, x: dense(s, "fc", pointwise(s, "conv", x).mean((2, 3))),
    ),
    "by hand": (
        lambda: Own(lambda m, x: m.fc(flat(np.moveaxis(m.conv(x), -1, 1))), conv=pixels(), fc=Linear(48, 5)),
        lambda s, x: dense(s, "fc", flat(pointwise(s, "conv", x))),
    ),
    "normalized": (
        lambda: Sequential(pixels(), Flatten(), mg.elu, lambda h: h / abs(h).sum(1)[:, None], Linear(48, 5)),
        lambda s, x: dense(
            s, "4", (h := np.where((y := flat(pointwise(s, "0", x))) > 0, y, np.expm1(y))) / abs(h).sum(1)[:, None]
        ),
    ),
    "turned": (
        lambda: Own(lambda m, x: m.fc(flat(m.conv(x).transpose(0, 2, 1, 3))), conv=pixels(), fc=Linear(48, 5)),
        lambda s, x: dense(s, "fc", flat(pointwise(s, "conv", x).transpose(0, 1, 3, 2))),
    ),
    "pooled along one axis": (
        lambda: Own(lambda m, x: m.fc(flat(m.conv(x).mean(1))), conv=pixels(), fc=Linear(8, 5)),
        lambda s, x: dense(s, "fc", flat(pointwise(s, "conv", x).mean(2))),
    ),
    "rows by hand": (
        lambda: Own(lambda m, x: m.fc(m.conv(x).mT.reshape(len(x), x.shape[1], -1)), conv=pixels(), fc=Linear(8, 5)),
        lambda s, x: dense(s, "fc", pointwise(s, "conv", x).transpose(0, 2, 1, 3).reshape(2, 6, 8)),
    ),
    "autoencoder": (
        lambda: Own(
            lambda m, x: m.b(m.up(m.down(flat(m.a(x)))).reshape(-1, 3, 2, 2)).sum((1, 3)),
            a=pixels(), down=Linear(48, 3), up=Linear(3, 12), b=pixels(2, 2),
        ),
        lambda s, x: pointwise(
            s, "b", dense(s, "up", dense(s, "down", flat(pointwise(s, "a", x)))).reshape(-1, 2, 3, 2)
        ).sum((1, 2)),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", FLATTENING)
def test_flattened_images_are_reordered(name):
    make, reference = FLATTENING[name]
    module, again = scrambled(make()), make()
    state = module.state_dict(layout="torch")
    assert all(array.flags.c_contiguous for array in state.values())
    assert_allclose(module.predict(IMAGES), reference(state, np.moveaxis(IMAGES, -1, 1)), atol=1e-4)
    assert again.load_state_dict(state, layout="torch") == ([], [])
    mg.tree_map(assert_array_equal, again.state_dict(), module.state_dict())


def test_a_flattened_input_needs_an_example():
    module = Sequential(Flatten(), Linear(72, 2))
    with pytest.raises(ValueError, match="example=x"):
        module.state_dict(layout="torch")
    state = module.state_dict(layout="torch", example=IMAGES)
    assert_allclose(module.predict(IMAGES), dense(state, "1", flat(np.moveaxis(IMAGES, -1, 1))), atol=1e-5)
    assert_array_equal(module.state_dict("torch", IMAGES.reshape(2, 9, 8))["1.weight"], module[1].weight.numpy().T)


@pytest.mark.parametrize(
    "forward, cause",
    [
        (lambda m, x: m.fc(mg.concatenate([flat(m.conv(x))] * 2, 1)), "example=x"),
        (lambda m, x: m.fc(m.conv(x).reshape(len(x), x.shape[1], -1)), "moveaxis"),
        (lambda m, x: m.fc(m.conv(x).reshape(len(x), 48)), "example=x"),
        (lambda m, x: m.conv(x), "did not run"),
    ],
)
def test_what_cannot_be_followed_is_refused(forward, cause):
    with pytest.raises(ValueError, match=cause):
        Own(forward, conv=pixels(), fc=Linear(48, 2)).state_dict(layout="torch")


def rows_of(x):
    return x.reshape(*x.shape[:2], -1)


@pytest.mark.parametrize(
    "read, reader",
    [
        (lambda m, y: m.reader(rows_of(y)), models.GRU(8, 2)),
        (lambda m, y: m.reader(rows_of(y.transpose(0, 2, 1, 3))), models.LSTM(12, 2)),
        (lambda m, y: m.reader(rows_of(y).transpose(1, 0, 2)), Linear(8, 2)),
        (lambda m, y: m.reader(rows_of(y).mean(1)), Linear(8, 2)),
        (lambda m, y: m.reader(rows_of(y)), Conv(8, 2, (1,))),
        (lambda m, y: m.reader(flat(y)[None]), models.Attention(48, 2)),
        (lambda m, y: m.reader(np.ones((2, 1, 1)), flat(y)), models.GRU(1, 48)),
        (lambda m, y: m.reader(flat(y).reshape(2, 8, 6)), models.GRU(6, 2)),
        (lambda m, y: m.reader(flat(y)), models.GroupNorm(2, 48)),
        (lambda m, y: m.reader(mg.concatenate([flat(y)] * 2, 1)[:, 1:]), Linear(95, 2)),
        (lambda m, y: flat(y) @ m.reader, mg.Tensor(np.ones((48, 1)), requires_grad=True)),
    ],
)
def test_no_reader_gets_flattened_images_in_the_wrong_order(read, reader):
    module = Own(lambda m, x: read(m, m.conv(x)), conv=pixels(), reader=reader)
    with pytest.raises(ValueError, match="cannot follow.*moveaxis"):
        module.state_dict(layout="torch", example=IMAGES)


def test_flattened_images_may_stand_beside_other_features():
    def forward(m, x):
        return m.fc(mg.tanh(mg.concatenate([x.mean((1, 2)), flat(m.conv(x)), np.ones((2, 2)), flat(x)], axis=1)))

    module = scrambled(Own(forward, conv=pixels(), fc=Linear(3 + 48 + 2 + 72, 2)))
    state, x = module.state_dict(layout="torch", example=IMAGES), np.moveaxis(IMAGES, -1, 1)
    features = np.hstack([x.mean((2, 3)), flat(pointwise(state, "conv", x)), np.ones((2, 2)), flat(x)])
    assert_allclose(module.predict(IMAGES), dense(state, "fc", np.tanh(features)), atol=1e-4)


def test_a_recurrent_layer_may_read_flattened_frames():
    def make(move):
        gru = models.GRU(48, 3, seed=0, layers=2, bidirectional=True)
        return Own(lambda m, x: m.gru(flat(move(m.conv(x)))[None])[0], conv=pixels(), gru=gru)

    module, by_hand = make(lambda y: y), make(lambda y: np.moveaxis(y, -1, 1))
    by_hand.load_state_dict(module.state_dict("torch", IMAGES), layout="torch", example=IMAGES)
    assert_allclose(by_hand.predict(IMAGES), module.predict(IMAGES), atol=1e-5)


def test_a_tie_that_pytorch_transposes_is_named():
    module = Sequential(models.Embedding(3, 3), Linear(3, 3, bias=False))
    module[1].weight = module[0].weight
    with pytest.raises(ValueError, match=r"equal in the state.*weight\.T"):
        module.load_state_dict(dict.fromkeys(["0.weight", "1.weight"], np.tri(3)), layout="torch")


def test_a_tied_weight_goes_out_under_each_name_and_comes_in_under_any():
    def make():
        shared = Linear(2, 2)
        return Sequential(shared, mg.relu, shared)

    source, target = make(), make()
    state = source.state_dict(layout="torch")
    assert list(state) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    target.load_state_dict({name: state[name] for name in ("2.weight", "0.bias")}, layout="torch")
    assert_array_equal(target[0].weight.numpy(), source[0].weight.numpy())
    with pytest.raises(ValueError, match="tied"):
        target.load_state_dict(state | {"2.bias": np.ones(2)}, layout="torch")


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda state: state.pop("1.running_var"), r"lacks \['1.running_var'\]"),
        (lambda state: state.update(extra=np.ones(1)), r"unknown names \['extra'\]"),
        (lambda state: state.update({"2.in_proj_weight": np.ones((4, 12))}), r"'2.in_proj_weight' has shape \(12, 4\)"),
        (lambda state: state.update({"0.bias": np.ones(4, int)}), "'0.bias' has dtype float32"),
    ],
)
def test_a_wrong_entry_is_named_and_nothing_changes(change, cause):
    make = lambda: scrambled(Sequential(Linear(3, 4), models.BatchNorm(4), models.Attention(4, 2)))
    module, state = make(), make().state_dict(layout="torch")
    before = module.state_dict()
    change(state)
    with pytest.raises(ValueError, match=cause):
        module.load_state_dict(state, layout="torch")
    mg.tree_map(assert_array_equal, module.state_dict(), before)


def twins(nn, functional):
    """Ours, PyTorch's, an input, and whether PyTorch has the channels of the input and of the output first."""
    gelu, deep = partial(functional.gelu, approximate="tanh"), {"bidirectional": True}
    return {
        "linear": (Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False), SEQUENCES, False),
        "embedding": (
            Sequential(models.Embedding(7, 7), Flatten(), Linear(35, 2)),
            nn.Sequential(nn.Embedding(7, 7), nn.Flatten(), nn.Linear(35, 2)), IDS, False,
        ),
        "mlp": (models.MLP([4, 4, 2]), nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)), SEQUENCES, False),
        "conv1": (Conv(4, 6, (2,), groups=2), nn.Conv1d(4, 6, 2, groups=2), SEQUENCES, True),
        "conv3": (Conv(3, 3, (1, 2, 3)), nn.Conv3d(3, 3, (1, 2, 3)), IMAGES[None], True),
        "transposed": (
            models.ConvTranspose(3, 6, (3, 2), 3, (1, 0), groups=3, output_padding=(1, 2)),
            nn.ConvTranspose2d(3, 6, (3, 2), 3, (1, 0), (1, 2), groups=3), IMAGES, True,
        ),
        "classifier": (
            Sequential(Conv(3, 4, (3, 3), padding=1), models.BatchNorm(4), models.GroupNorm(2, 4),
                       models.MaxPool((2, 2)), Flatten(), models.BatchNorm(24), models.LayerNorm(24),
                       models.MLP([24, 24, 2])),
            nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.MaxPool2d(2),
                          nn.Flatten(), nn.BatchNorm1d(24), nn.LayerNorm(24),
                          nn.Sequential(nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 2))), IMAGES, True,
        ),
        "nearest": (models.Upsample((2, 1.5)), nn.Upsample(scale_factor=(2, 1.5)), IMAGES, True),
        "bilinear": (models.Upsample(2.5, "bilinear"), nn.Upsample(scale_factor=2.5, mode="bilinear"), IMAGES, True),
        "average": (models.AvgPool((3, 3), 2, 1), nn.AvgPool2d(3, 2, 1), IMAGES, True),
        "rms": (models.RMSNorm(4), nn.RMSNorm(4), SEQUENCES / 1e3, False),
        "gru": (models.GRU(4, 3), nn.GRU(4, 3, batch_first=True), SEQUENCES, False),
        "lstm": (models.LSTM(4, 3, layers=2, **deep), nn.LSTM(4, 3, 2, batch_first=True, **deep), SEQUENCES, False),
        "attention": (models.Attention(4, 2), nn.MultiheadAttention(4, 2, batch_first=True), SEQUENCES, False),
        "block": (
            models.TransformerBlock(4, 2),
            nn.TransformerEncoderLayer(4, 2, 16, activation=gelu, norm_first=True, batch_first=True), SEQUENCES, False,
        ),
    }  # fmt: skip


def test_each_layer_goes_to_pytorch_and_back_through_a_file(tmp_path):
    torch, files = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    from safetensors.numpy import load_file, save_file

    others = twins(torch.nn, torch.nn.functional)
    for name, (ours, theirs, x, is_first) in twins(torch.nn, torch.nn.functional).items():
        fresh = others[name][0]
        save_file(scrambled(ours).state_dict(layout="torch"), tmp_path / "out")
        theirs.eval().load_state_dict(files.load_file(tmp_path / "out"))
        given = torch.tensor(np.moveaxis(x, -1, 1) if is_first else x, dtype=torch.float32 if x is not IDS else None)
        expected = theirs(*[given] * (3 if name == "attention" else 1))
        expected = expected[0] if isinstance(expected, tuple) else expected
        expected = (expected.movedim(1, -1) if is_first else expected).detach().numpy()
        outputs = lambda module, x=x: y[0] if isinstance(y := module.predict(x), tuple) else y
        assert_allclose(outputs(ours), expected, atol=2e-5, err_msg=name)

        files.save_file(theirs.state_dict(), tmp_path / "in")
        fresh.load_state_dict(load_file(tmp_path / "in"), layout="torch")
        assert_array_equal(outputs(fresh), outputs(ours), err_msg=name)
        fresh.load_state_dict(theirs.bfloat16().state_dict(keep_vars=True), layout="torch")
        mg.tree_map(partial(assert_allclose, rtol=2**-8), fresh.state_dict(), ours.state_dict())
