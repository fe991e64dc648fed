"""Modes, states, state dicts and errors, on a network with batch norm and dropout."""

import copy
import pickle
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
import models
import optim

X = np.random.default_rng(0).normal(3, 2, size=(16, 4, 4, 2))
LABELS = (X[:, 0, 0, 0] > 3).astype(int)
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, mg.jit], ids=["eager", "compiled"])


class Net(models.Module):
    def __init__(self, seed=0, width=3):
        conv = models.Conv(2, width, (3, 3), seed=seed)
        self.body = models.Sequential(conv, models.BatchNorm(width), mg.relu, models.Flatten())
        self.head = {"drop": models.Dropout(0.3), "out": models.Linear(4 * width, 2, seed=seed)}
        self.gains = ([np.full(2, seed + 1.0)],)

    def forward(self, x):
        return self.head["out"](self.head["drop"](self.body(x))) * self.gains[0][0]


def loss(net, X, y):
    return optim.losses.cross_entropy(net(X), y)


def trained(**options):
    problem = optim.FiniteSum(loss, X, LABELS)
    return optim.minimize(problem, Net(), optim.Adam(0.01), steps=6, batch_size=8, seed=0, **options)


def assert_same_state(first, second):
    mg.tree_map(assert_array_equal, first.state_dict(), second.state_dict())


@both_ways
def test_batch_norm_tracks_the_mean_and_the_unbiased_variance_and_evaluates_with_them(wrap):
    layer, mean, variance = models.BatchNorm(2, momentum=0.25, eps=0.1, dtype=float), 0, 1
    step = wrap(mg.grad(lambda layer, x: (layer(x) ** 3).sum()))
    for batch in np.split(X, 4):
        step(layer, batch)
        mean = 0.75 * mean + 0.25 * batch.mean((0, 1, 2))
        variance = 0.75 * variance + 0.25 * batch.var((0, 1, 2), ddof=1)
    assert_allclose(layer.predict(X[0, 0, :1]), (X[0, 0, :1] - mean) / np.sqrt(variance + 0.1))
    assert_allclose([layer.mean.value.numpy(), layer.var.value.numpy()], [mean, variance])
    assert [name for name, _ in layer.named_parameters()] == ["weight", "bias"]


@both_ways
def test_dropout_keeps_the_mean_draws_afresh_and_masks_the_gradient_alike(wrap):
    x = np.full(20_000, 2, np.float32)
    layer = wrap(lambda x: mg.jvp(models.Dropout(0.2), (x,), (x,)))
    mg.random.seed(0)
    (first, slope), (second, _) = layer(x), layer(x)
    assert_array_equal(np.unique(first), np.float32([0, 2.5]), strict=True)
    assert_array_equal(slope, first)
    for dropped, p in [(first == 0, 0.2), ((first == 0) & (second == 0), 0.04)]:
        assert abs(dropped.mean() - p) < 4 * np.sqrt(p * (1 - p) / x.size)
    assert not models.Dropout(1)(x).numpy().any() and (models.Dropout(0)(x) == x).all()


@pytest.mark.parametrize("way", ["eager", "argument", "closure"])
def test_modes_reach_every_submodule_and_a_compiled_function_follows_them(way):
    net = Net().freeze()
    as_argument = mg.jit(lambda net, x: net(x))
    call = {"eager": net, "argument": lambda x: as_argument(net, x), "closure": mg.jit(lambda x: net(x))}[way]
    for _ in range(2):
        before = net.train().state_dict()
        assert not np.array_equal(call(X), call(X))
        assert (net.state_dict()["body.layers.1.mean"] != before["body.layers.1.mean"]).all()
        before = net.eval().state_dict()
        assert_allclose(call(X), net.predict(X), atol=1e-5)
        mg.tree_map(assert_array_equal, net.state_dict(), before)


def test_predict_evaluates_in_its_own_thread_alone_and_leaves_the_mode():
    drop, elsewhere = models.Dropout(1), []

    def meanwhile(x):
        thread = threading.Thread(target=lambda: elsewhere.append(drop([1.0]).item()))
        thread.start()
        thread.join()
        return x

    assert models.Sequential(meanwhile, drop).predict([1.0]) == 1
    assert elsewhere == [0] and drop([1.0]) == 0


def test_a_subclass_may_own_the_public_names():
    class Own(models.Module):
        def __init__(self):
            self.drop, self.training, self.eval = models.Dropout(1), "a data set", None

        def train(self, data):
            raise AssertionError

        def forward(self, x):
            return self.drop(x)

    outer = models.Sequential(Own())
    assert [outer[0].predict(1.0), outer.eval()(1.0), outer.train()(1.0)] == [1, 1, 0]
    assert outer[0].training == "a data set"


def test_saved_and_loaded_a_network_predicts_the_same(tmp_path):
    net = trained().x
    assert net.body[1].mean.value.any()
    mg.save(tmp_path / "net", net)
    by_dict = Net(seed=1)
    by_dict.load_state_dict(mg.load(tmp_path / "net"))
    assert list(mg.load(tmp_path / "net")) == list(net.state_dict())
    for again in [mg.load(tmp_path / "net", like=Net(seed=1)), by_dict, pickle.loads(pickle.dumps(net))]:
        assert_array_equal(again.predict(X), net.predict(X))


@pytest.mark.parametrize("jit", [False, True])
def test_validation_and_monitor_evaluate(jit):
    mean_loss = lambda net: loss(net, X, LABELS).mean()
    result = trained(validation=optim.FiniteSum(loss, X, LABELS), monitor={"loss": mean_loss}, jit=jit)
    expected = optim.losses.cross_entropy(result.last.predict(X), LABELS).mean()
    assert_allclose([result.history["validation"][-1], result.history["loss"][-1]], float(expected), rtol=1e-5)


@pytest.mark.parametrize("jit", [False, True])
def test_a_run_that_fails_and_is_resumed_gives_the_same_bits(jit, tmp_path):
    def fail(result):
        if result.steps == 3:
            raise RuntimeError

    with pytest.raises(RuntimeError):
        trained(checkpoint=tmp_path / "run", callback=fail, jit=jit)
    assert_same_state(trained(checkpoint=tmp_path / "run", jit=jit).x, trained(jit=jit).x)


def test_a_state_is_loaded_in_place_and_shares_nothing():
    net, other = Net(), Net(seed=1)
    other(X)
    net.body.freeze()
    parameters, gains, state = net.parameters(), net.gains[0][0], other.state_dict()
    compiled = mg.jit(lambda x: net.body(x))
    net.eval()
    compiled(X)
    assert net.load_state_dict(state) == ([], [])
    for array in state.values():
        array += 1
    assert_same_state(net, other)
    assert all(now is before for now, before in zip(net.parameters(), parameters, strict=True)) and gains[0] == 1
    assert_allclose(compiled(X), other.body.predict(X), atol=1e-5)


def test_without_strict_the_names_that_match_are_loaded():
    net = Net()
    missing, unexpected = net.load_state_dict({"head.out.bias": [1.0, 2.0], "other": 0}, strict=False)
    assert (len(missing), unexpected) == (len(net.state_dict()) - 1, ["other"])
    assert_array_equal(net.head["out"].bias.numpy(), np.float32([1, 2]), strict=True)


@pytest.mark.parametrize(
    "state, cause",
    [
        (
            Net(1, width=4).state_dict(),
            r"'body.layers.0.weight' has shape \(3, 3, 2, 3\) in this Net, but \(3, 3, 2, 4",
        ),
        (models.Linear(1, 1).state_dict(), r"lacks \['body.layers.0.weight'.*unknown names \['weight', 'bias'\]"),
        (Net(1).state_dict() | {"gains.0.0": [1, 2]}, "'gains.0.0' has dtype float64"),
        (Net(1), "a dict of arrays by name"),
    ],
)
def test_the_state_of_another_model_is_refused_and_changes_nothing(state, cause):
    net = Net()
    with pytest.raises((TypeError, ValueError), match=cause):
        net.load_state_dict(state)
    assert_same_state(net, Net())


@both_ways
@pytest.mark.parametrize(
    "x, cause",
    [
        (np.moveaxis(X, -1, 1), r"channels seem to come first.*the Conv at 'body.layers.0' of Net\)$"),
        (X[:, :2], r"larger than the input.*the Conv at 'body.layers.0' of Net"),
        (X[:1, :3, :3], r"one value per feature.*the BatchNorm at 'body.layers.1' of Net"),
        (
            X[:, :3],
            r"needs 12 features on the last axis, but its input has shape \(16, 6\) \(in the Linear at 'head.out'",
        ),
    ],
)
def test_an_error_names_the_path_of_its_layer_and_changes_no_state(x, cause, wrap):
    net = Net()
    with pytest.raises(ValueError, match=cause) as caught:
        wrap(mg.grad(lambda net, x: net(x).sum()))(net, x)
    assert_same_state(net, Net())
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: models.Conv(2, 3, 3), "Conv: the window must be a tuple"),
        (lambda: models.Conv(2, 3, (3,), groups=2), "groups=2 must divide"),
        (lambda: models.ConvTranspose(2, 3, (3,), dilation=0), "ConvTranspose: dilation must be"),
        (lambda: models.MaxPool((2, 2), padding="all"), "MaxPool: padding must be"),
        (lambda: models.AvgPool((5, 5))(X), r"larger than the input.*\(in AvgPool\)"),
        (lambda: models.Dropout(1.5), "from 0 to 1"),
        (lambda: models.BatchNorm(2, momentum=None), "momentum must be"),
        (lambda: Net().train("eval"), "True or False"),
    ],
)
def test_bad_arguments_name_their_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


class Counter(models.Module):
    def __init__(self, count):
        self.scale, self.count = mg.Tensor(1.0, requires_grad=True), count

    def forward(self, x):
        self.count = getattr(self.count, "value", self.count) + 1
        return self.scale * x


@pytest.mark.filterwarnings("error")
@both_ways
def test_an_attribute_that_a_transform_would_lose_warns_and_a_state_is_kept(wrap):
    slope, plain, kept = wrap(mg.grad(lambda counter: counter(2.0))), Counter(0), Counter(mg.State(0))
    with pytest.warns(UserWarning, match=r"Counter.count .* mg.State"):
        slope(plain)
    plain(2.0)
    slope(kept)
    kept(2.0)
    assert (plain.count, kept.count.value) == (1, 2)


def test_a_state_dict_is_in_c_order_whatever_was_loaded():
    layer, w = models.Linear(3, 2, bias=False), np.arange(6.0).reshape(2, 3)
    layer.load_state_dict({"weight": w.T})
    assert layer.state_dict()["weight"].tobytes("A") == w.T.astype(np.float32).tobytes("C")


class Scaled(models.Module):
    def __init__(self, scale, count):
        self.scale, self.more = scale, {"counts": (count, "a label")}


@pytest.mark.parametrize("like", [Scaled(np.float32(1), np.int64(0)), Scaled(1.0, 0)])
def test_a_numpy_scalar_is_saved_with_its_module(like, tmp_path):
    source, loaded = Scaled(np.float64(4), np.int64(7)), copy.deepcopy(like)
    assert loaded.load_state_dict({}) == ([], [])  # as the earlier releases saved it
    loaded.load_state_dict(source.state_dict())
    mg.save(tmp_path / "scaled", source)
    for module in loaded, mg.load(tmp_path / "scaled", like=like):
        assert (module.scale, module.more) == (4, {"counts": (7, "a label")})
    assert like.scale == 1


def test_print_shows_the_tree_of_layers():
    assert str(Net()).splitlines() == [
        "Net",
        "  body: Sequential",
        "    layers.0: Conv(2, 3, (3, 3))",
        "    layers.1: BatchNorm(3)",
        "    layers.2: relu",
        "    layers.3: Flatten()",
        "  head.drop: Dropout(0.3)",
        "  head.out: Linear(12, 2)",
    ]


def test_activations_and_the_summary_evaluate_and_change_nothing():
    net = Net()
    net.body[0].freeze()
    found = net.activations(X)
    assert ["", *found] == [name for name, _ in net.named_modules()]
    assert_allclose(found["body.layers.1"], net.body[:2].predict(X), atol=1e-6)
    assert_array_equal(found["head.drop"], found["body"])
    lines = net.summary(X).splitlines()
    assert lines[3].split() == ["body.layers.0", "Conv(2,", "3,", "(3,", "3))", "(16,", "2,", "2,", "3)", "57"]
    assert lines[-1] == "89 parameters, of which 32 train"
    assert_same_state(net, Net())
    twice = models.Sequential([models.Linear(2, 2)] * 2)
    assert_allclose(twice.activations(X)["layers.0 (2)"], twice.predict(X), atol=1e-6)


def test_astype_gives_a_copy_in_another_dtype():
    net = trained().x
    net.body[0].freeze()
    double = net.astype(float)
    assert {a.dtype for a in double.state_dict().values()} == {np.dtype(float)} and len(double.parameters()) == 4
    assert_allclose(double.predict(X), net.predict(X), atol=1e-5)
    assert net.body[1].mean.dtype == np.float32 and double.train()(X).dtype == float


def test_a_computed_tensor_cannot_stand_for_a_parameter():
    words, head, frozen = models.Embedding(5, 4), models.Linear(4, 5), models.Linear(4, 5).freeze()
    for layer, name, value in [
        (head, "weight", words.weight.T),
        (head, "weight", 2 * head.weight),
        (head, "table", words.weight[1:].T),
        (frozen, "weight", words.weight.T),
    ]:
        with pytest.raises(TypeError, match=r"To tie.*to copy"):
            setattr(layer, name, value)
    weight = head.weight
    head.weight = words.weight.T.numpy()
    assert head.weight is weight
    assert_array_equal(weight.numpy(), words.weight.numpy().T)
    with mg.no_grad():
        head.weight -= 1
    assert head.weight is weight


def test_batch_norm_on_single_rows_names_the_batch_size():
    problem = optim.FiniteSum(lambda m, x: m(x).sum(1), X[:, 0, 0])
    with pytest.raises(ValueError, match="batch_size="):
        optim.minimize(problem, models.BatchNorm(2), optim.SGD(0.1), steps=2)
