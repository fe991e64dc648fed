"""Pictures, read back from the SVG or the graph that Graphviz makes of them."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import graphviz
import numpy as np
import pygraphviz
import pytest

import minigrad as mg
from minigrad.drawing.dot import ROLES
from minigrad.extend import Container

SVG = "{http://www.w3.org/2000/svg}"


def texts(picture, kind="node"):
    """The lines of text in each node, edge or cluster, by its id."""
    groups = [g for g in ElementTree.fromstring(picture._repr_svg_()).iter(f"{SVG}g") if g.get("class") == kind]
    return {g.findtext(f"{SVG}title"): [text.text for text in g.iter(f"{SVG}text")] for g in groups}


def titles(picture, role=None):
    graph = pygraphviz.AGraph(string=picture.source)
    fits = lambda node: role is None or graph.get_node(node).attr["fillcolor"] == ROLES[role]["fillcolor"]
    return sorted(lines[0] for node, lines in texts(picture).items() if fits(node))


def clusters(picture):
    lines = texts(picture)
    graph = pygraphviz.AGraph(string=picture.source)
    return {box.graph_attr["label"]: sorted(lines[node][0] for node in box.nodes()) for box in graph.subgraphs()}


def test_a_tensor_shows_ops_names_shapes_values_and_roles():
    w, x = mg.Tensor([1.0, 2.0], True, "w"), mg.Tensor(np.arange(8.0).reshape(4, 2), name="x")
    picture = mg.draw(mg.tanh(x @ w - 3).sum())
    assert isinstance(picture, graphviz.Digraph)
    nodes = list(texts(picture).values())
    assert (
        ["w", "(2,)", "[1, 2]"] in nodes and ["x", "(4, 2)"] in nodes and ["matmul", "(4,)", "[2, 8, 14, 20]"] in nodes
    )
    assert titles(picture) == ["3", "matmul", "subtract", "sum", "tanh", "w", "x"]
    assert [titles(picture, role) for role in ("input", "parameter", "output")] == [["x"], ["w"], ["sum"]]
    ids = {lines[0]: node for node, lines in texts(picture).items()}
    assert texts(picture, "edge")[f"{ids['w']}->{ids['matmul']}"] == ["2"]  # the second operand


def test_gradients_on_request_leave_grad_alone():
    w = mg.Tensor(3.0, True, "w")
    for picture in (mg.draw(5 * (w * w), grads=True), mg.draw(lambda w: 5 * (w * w), 3.0, grads=True)):
        assert {lines[-1] for lines in texts(picture).values()} == {"grad 30", "grad 5", "grad 1", "5"}
    assert w.grad is None and "grad" not in mg.draw(w * w).source


def test_a_function_shows_every_op_and_its_own_names():
    class Layer(Container):
        def __init__(self):
            self.w, self.frozen = mg.Tensor(np.ones(2), True), mg.Tensor(np.ones(2))

    f = lambda layer, data, label: np.where(data["x"] > 0, layer.w, mg.stop_gradient(layer.frozen))
    picture = mg.draw(f, Layer(), {"x": np.ones(2)}, "text")
    assert titles(picture) == ["0", "data.x", "greater", "layer.frozen", "layer.w", "stop_gradient", "where"]
    assert titles(picture, "parameter") == ["layer.w"]


@pytest.mark.parametrize("transform", [mg.grad, mg.jacrev])
def test_the_backward_pass_is_set_apart(transform):
    picture = mg.draw(transform(lambda x: np.sin(x).sum()), np.ones(2))
    assert "cos" in clusters(picture)["backward pass"] and "sin" not in clusters(picture)["backward pass"]
    assert "sin" in titles(picture) and not {"identity", "no_grad"} & set(titles(picture))


def test_a_composite_is_one_node_and_a_cast_keeps_a_name():
    w, x = mg.Tensor([1.0, 2.0], True, "w"), mg.Tensor([1, 2], name="x")
    assert titles(mg.draw(mg.softmax(w * x.astype(float)).mean())) == ["mean", "multiply", "softmax", "w", "x"]


def test_kernels_are_boxes():
    picture = mg.draw(mg.jit(lambda a, n, x: np.tanh(a @ x + n).sum(), 1), np.ones((99, 99)), 7, np.ones((99, 99)))
    assert list(clusters(picture).values()) == [["matmul"], ["7", "add", "sum", "tanh"]]
    assert titles(picture, "input") == ["a", "x"]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x,
        lambda x: {"a": 1.0, "b": x[::-1][:0]},
        lambda x: x.at[[0, 0]].add(x[1]).astype(int),
        lambda x: mg.scan(lambda c, row: (c * row, c), 1.0, x),
        mg.hessian(lambda x: mg.custom_vjp(np.sin, lambda g, out, x: (g * np.cos(x),))(x).max()),
        mg.vmap(mg.grad(lambda x: mg.elementwise(np.cbrt, lambda out, x: 1 / (3 * out**2))(x))),
    ],
)
def test_any_function_can_be_drawn(f, run):
    assert titles(mg.draw(run(f), np.ones(2)), "input") == ["x"]


@pytest.mark.parametrize("name", ["<w>", "out\\", 'say "a"', "{a|b}", "R&amp;D", "θ₁", "\\N", "a:b", "]; x -> y"])
def test_a_name_is_shown_as_typed(name):
    assert titles(mg.draw(-mg.Tensor(1.0, True, name)), "parameter") == [name]


def test_a_big_graph_is_cut_and_says_so():
    deep = x = mg.Tensor(0.5, True)
    for _ in range(20_000):
        deep = mg.sin(deep)
    for y, left in [(deep, "19,851"), (mg.concatenate([x[None] for _ in range(1000)]), "852")]:
        picture = mg.draw(y)
        assert len(texts(picture)) == 151 and f"{left} more are not shown" in picture.source


def test_the_output_is_the_same_in_every_process():
    script = "import minigrad as mg; print(mg.draw(mg.grad(lambda x: mg.logsumexp(2 * x) ** 3), 1.0)._repr_svg_())"
    command = [sys.executable, "-c", script]
    first, second = (subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": seed}) for seed in "12")
    assert first == second and b"backward pass" in first


@pytest.mark.parametrize(
    "suffix, start", [("svg", b"<?xml"), ("PNG", b"\x89PNG"), ("pdf", b"%PDF"), ("dot", b"digraph")]
)
def test_write(tmp_path, suffix, start):
    mg.draw(np.sin, 1.0).write(tmp_path / f"graph.{suffix}")
    assert [path.read_bytes()[: len(start)] for path in tmp_path.iterdir()] == [start]


def test_with_and_without_a_renderer(tmp_path, monkeypatch):
    picture = mg.draw(np.sin, 1.0)
    assert "<svg" in picture._repr_mimebundle_(include=None, exclude=None)["image/svg+xml"]
    monkeypatch.setenv("PATH", str(tmp_path))
    assert picture.pipe(format="png").startswith(b"\x89PNG") and "<svg" in picture.pipe("svg", encoding="utf-8")
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.raises(ImportError, match=r"minigrad\[plot\]"):
        picture.write(tmp_path / "graph.svg")
    assert not list(tmp_path.iterdir())


def test_misuse_is_explained(tmp_path):
    with pytest.raises(TypeError, match=r"draw\(grad\(f\), x\)"):
        mg.draw(mg.grad(np.sin)(1.0))
    with pytest.raises(ValueError, match="scalar"):
        mg.draw(np.sin, np.ones(2), grads=True)
    with pytest.raises(ValueError, match=".svg"):
        mg.draw(np.sin, 1.0).write(tmp_path / "graph.jpg")
    assert "requires_grad=True" in mg.draw(mg.Tensor(1.0) * 2).source
