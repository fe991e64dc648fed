"""Every script in examples/ runs at a small size, learns something, and draws its picture."""

import runpy
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest

import minigrad as mg

EXAMPLES = Path(__file__).parents[1] / "examples"


def agrees_with_its_reference(found):
    return found["status"] == "converged" and found["difference"] < 1e-4


# For each script, the arguments of a small run, and what its figures must satisfy even then.
SMALL = {
    "digits_cnn": ({"width": 4, "epochs": 6}, lambda found: found["accuracy"] > 0.85),
    "gan": ({"width": 32, "steps": 1500}, lambda found: abs(found["radius"] - 2) < 0.3),
    "gaussian_mixture": ({}, agrees_with_its_reference),
    "gaussian_process": ({}, agrees_with_its_reference),
    "graph_network": ({"n": 1500}, lambda found: found["accuracy"] > 0.9 > 0.7 > found["baseline"]),
    "kalman": ({}, agrees_with_its_reference),
    "negative_binomial": ({}, agrees_with_its_reference),
    "pinn": ({"width": 16, "steps": 1000}, lambda found: found["error"] < 0.05),
    "predator_prey": ({}, agrees_with_its_reference),
    "recurrent": ({"longest": 8, "rows": 1000, "epochs": 10}, lambda found: found["error"] < found["baseline"] / 4),
    "resnet": ({"width": 8, "steps": 100}, lambda found: found["accuracy"] > 0.85),
    "ridge_penalty": ({"grid": 12}, lambda found: found["tuned"] <= found["grid"] and found["each"] < found["one"]),
    "transformer": ({"span": 8, "width": 16, "steps": 300}, lambda found: found["loss"] < found["baseline"] - 0.3),
    "vae": ({"width": 32, "epochs": 40}, lambda found: found["loss"] < found["baseline"] - 0.5),
}


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_an_example_learns_and_draws(name, tmp_path):
    matplotlib.use("Agg")
    sizes, is_good = SMALL[name]
    figures = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](out=tmp_path, **sizes)
    plt.close("all")
    assert is_good(figures), figures
    assert plt.imread(tmp_path / f"{name}.png").std() > 0
    assert f"({name}.py)" in (EXAMPLES / "README.md").read_text(encoding="utf-8")


IMAGES, RNG = np.ones((3, 8, 8, 1), np.float32), np.random.default_rng(0)
NETWORKS = {  # from a script's names to its network and an input
    "digits_cnn": lambda names: (names["make_network"](4), IMAGES),
    "resnet": lambda names: (names["ResNet"](8, 4), IMAGES),
    "transformer": lambda names: (names["Transformer"](9, 8), RNG.integers(9, size=(3, 6))),
    "recurrent": lambda names: (names["Adder"](), np.float32(RNG.random((3, 6, 2))), np.array([6, 2, 4])),
    "vae": lambda names: (names["VAE"](8).decoder, np.ones((3, 2), np.float32)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_an_examples_network_exports(name):
    runtime = pytest.importorskip("onnxruntime")
    network, *inputs = NETWORKS[name](runpy.run_path(str(EXAMPLES / f"{name}.py")))
    session = runtime.InferenceSession(mg.to_onnx(network, *inputs).SerializeToString())
    fewer = [x[:2] for x in inputs]
    (found,) = session.run(None, {one.name: x for one, x in zip(session.get_inputs(), fewer)})
    np.testing.assert_allclose(found, network.predict(*fewer), atol=1e-4)
