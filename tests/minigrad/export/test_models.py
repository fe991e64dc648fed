"""Exported networks and functions: their numbers, names and free axis, and what a failed export leaves behind."""

import subprocess
import sys

import numpy as np
import pytest

import minigrad as mg
import models
from minigrad import to_onnx
from tests.minigrad.export.test_ops import run

onnx = pytest.importorskip("onnx")
IMAGES, SEQUENCES, ROWS = (6, 6, 4), (5, 4), (4,)

# A layer for each dtype, the shape of one row, and an op that the float32 file must have.
LAYERS = {
    "MLP": (lambda d: models.MLP([4, 5, 2], dtype=d), ROWS, "MatMul"),
    "Linear": (lambda d: models.Linear(4, 2, dtype=d), SEQUENCES, "MatMul"),
    "Conv": (lambda d: models.Conv(4, 6, (3, 2), (2, 1), "same", groups=2, dtype=d), IMAGES, "Conv"),
    "ConvTranspose": (lambda d: models.ConvTranspose(4, 3, (3, 1), 2, "same", dtype=d), IMAGES, "ConvTranspose"),
    "MaxPool": (lambda d: models.MaxPool((3, 3), 2, 1), IMAGES, "MaxPool"),
    "AvgPool": (lambda d: models.AvgPool((2,), 1, 1), SEQUENCES, "AveragePool"),
    "Upsample": (lambda d: models.Upsample(2), IMAGES, None),
    "Flatten": (lambda d: models.Flatten(), IMAGES, "Reshape"),
    "Dropout": (lambda d: models.Dropout(0.5), ROWS, None),
    "Sequential": (lambda d: models.Sequential(models.Linear(4, 3, dtype=d), mg.gelu, mg.softmax), ROWS, "Softmax"),
    "BatchNorm": (lambda d: models.BatchNorm(4, dtype=d), IMAGES, None),
    "LayerNorm": (lambda d: models.LayerNorm(4, dtype=d), SEQUENCES, None),
    "RMSNorm": (lambda d: models.RMSNorm(4, dtype=d), SEQUENCES, None),
    "GroupNorm": (lambda d: models.GroupNorm(2, 4, dtype=d), IMAGES, None),
    "GRU": (lambda d: models.GRU(4, 3, layers=2, dtype=d), SEQUENCES, "Scan"),
    "LSTM": (lambda d: models.LSTM(4, 3, bidirectional=True, dtype=d), SEQUENCES, "Scan"),
    "Attention": (lambda d: models.Attention(4, 2, causal=True, dtype=d), SEQUENCES, "MatMul"),
    "TransformerBlock": (lambda d: models.TransformerBlock(4, 2, rotary=True, dropout=0.1, dtype=d), SEQUENCES, None),
    "Embedding": (lambda d: models.Embedding(9, 4, dtype=d), (5,), "Gather"),
}


def kinds(model):
    return [node.op_type for node in model.graph.node]


def test_every_layer_is_listed():
    exported = [getattr(models, name) for name in vars(models) if name in models.__all__]
    layers = {x.__name__ for x in exported if isinstance(x, type) and issubclass(x, models.Module)}
    assert layers == {*LAYERS, "Module"}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_runs_at_other_batch_sizes(name, dtype, same):
    make, row, kind = LAYERS[name]
    layer, rng = make(dtype), np.random.default_rng(0)
    X = rng.integers(9, size=(7, *row)) if name == "Embedding" else rng.normal(size=(7, *row)).astype(dtype)
    layer(X)  # moves any running statistics
    model = to_onnx(layer, X[:1])
    same(run(model, X), layer.predict(X))
    assert dtype == np.float64 or kind in [None, *kinds(model)]
    assert ("Scan" in kinds(model)) == (kind == "Scan")  # so it is no loop over the rows
    assert {x.name for x in model.graph.initializer} >= layer.state_dict().keys()


def test_inputs_outputs_and_weights_have_the_models_names():
    network = models.MLP([3, 4, 2], seed=0)

    def scores(batch, temperature, labels, top=1):
        logits = network(batch["x"]) / temperature
        return {"best": logits.argmax(top), "own": mg.log_softmax(logits)[np.arange(len(labels)), labels]}

    X, labels = np.cos(np.arange(18, dtype=np.float32)).reshape(6, 3), np.array([0, 1, 1, 0, 1, 0])
    model = to_onnx(scores, {"x": X[:2]}, np.float32(2), labels[:2], 1)
    assert [x.name for x in model.graph.input] == ["batch.x", "temperature", "labels"]
    assert [y.name for y in model.graph.output] == ["best", "own"]
    assert "layers.1.bias" in [x.name for x in model.graph.initializer] and "Scan" not in kinds(model)
    for found, expected in zip(run(model, X, np.float32(3), labels), scores({"x": X}, 3.0, labels).values()):
        np.testing.assert_allclose(found, expected.numpy(), rtol=1e-5)


def test_the_first_axis_is_fixed_where_rows_meet():
    X = np.arange(12.0).reshape(4, 3)
    model = to_onnx(lambda x: x - x.mean(axis=0), X)
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 4
    np.testing.assert_allclose(run(model, X**2)[0], X**2 - (X**2).mean(axis=0))


def test_a_weight_as_long_as_the_batch_keeps_its_length():
    W = np.cos(np.arange(211 * 3.0)).reshape(3, 211)
    model = to_onnx(lambda x, W: np.tanh(x @ W), np.ones((3, 3)), W)
    np.testing.assert_allclose(run(model, np.eye(3)[:2], W)[0], np.tanh(W[:2]))


def test_float64_keeps_its_accuracy_round_a_product():
    x = np.cos(np.arange(12.0)).reshape(4, 3)
    f = lambda x: (x @ np.eye(3) / 3) * mg.sigmoid(x) * (1 + 1e-10) + 1e-50
    np.testing.assert_allclose(run(to_onnx(f, x), x)[0], f(mg.Tensor(x)).numpy(), rtol=1e-14)


def test_what_rests_on_weights_alone_is_computed_beforehand():
    A = mg.Tensor([[2.0, 1.0], [1.0, 3.0]], requires_grad=True)
    model = to_onnx(lambda x: x @ np.linalg.inv(A), np.ones((1, 2)))
    np.testing.assert_allclose(run(model, np.eye(2))[0], np.linalg.inv(A.numpy()))


def test_a_bad_id_fails_in_the_runtime_too():
    model = to_onnx(models.Embedding(3, 2), np.array([0, 1]))
    with pytest.raises(Exception, match="0 to 2"):
        run(model, np.array([-1]))


def test_refusals_name_their_cause_and_leave_the_old_file(tmp_path):
    path, X = tmp_path / "model.onnx", np.ones((2, 2), np.float32)
    to_onnx(np.tanh, X, path=path)
    before = path.read_bytes()
    norm, dropout = models.BatchNorm(2), models.Dropout(0.5)
    for f, cause in [
        (lambda x: x + mg.random.normal(x.shape), r"mg\.random, at .*test_models.py, line \d+"),
        (lambda x: dropout(x), r"mg\.random, at .*test_models.py(.|\n)*\.eval\(\)"),
        (lambda x: norm(x), "State 'mean'"),
        (lambda x: mg.scan(lambda c, _: (np.linalg.eigh(c)[1], None), x, length=2)[0], r"eigh, at .*test_models.py"),
        (lambda x: np.linalg.solve(x + np.eye(2), x), r"export solve, at .*np.linalg.solve"),
        (lambda x: mg.callback(np.tanh, x, x), "callback"),
    ]:
        with pytest.raises(ValueError, match=cause):
            to_onnx(f, X, path=path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
    np.testing.assert_array_equal(norm.mean.value.numpy(), 0)


def test_a_file_runs_with_onnxruntime_alone(tmp_path):
    network = models.MLP([3, 4, 2], seed=0)
    to_onnx(network, np.zeros((1, 3), np.float32), path=tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    script = """import sys, numpy, onnxruntime
print(onnxruntime.InferenceSession("m.onnx").run(["output"], {"x": numpy.eye(3, dtype="f")})[0].sum())
assert "minigrad" not in sys.modules"""
    total = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    np.testing.assert_allclose(float(total), network.predict(np.eye(3)).sum(), rtol=1e-5)


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "minigrad.export.model", raising=False)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match="pip install onnx onnxruntime"):
        to_onnx(np.tanh, np.ones(2))


def test_a_float_argument_keeps_float32_and_a_shared_result_keeps_the_batch_free():
    f = lambda x, t: {"y": np.log(mg.sigmoid(x / t)), "t": 2 * t}
    y, t = run(to_onnx(f, np.ones((1, 2), np.float32), 2.0), np.float32([[-36, 0], [-60, 8]]), 2.0)
    assert y.dtype == np.float32 and t == 4
    np.testing.assert_allclose(y, -np.logaddexp(0, [[18, 0], [30, -4]]), rtol=1e-5)


def test_large_integers_sum_exactly():
    x = np.array([[1_700_000_000_000_000_001, 2]])
    assert run(to_onnx(lambda x: x.sum(axis=1), x), x)[0] == x.sum()


def test_a_function_that_looks_at_the_number_of_rows_keeps_it():
    model = to_onnx(lambda x: 2 * x if len(x) > 64 else x, np.ones((2, 3)))
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2
