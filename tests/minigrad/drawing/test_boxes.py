"""Pictures of modules, loops and state, read back from the graph that Graphviz makes of them."""

import html
import re

import numpy as np
import pygraphviz
import pytest

import minigrad as mg
import models
import optim

rng = np.random.default_rng(0)
IMAGES, LABELS, ROWS = rng.normal(size=(4, 6, 6, 1)).astype("f"), np.arange(4), rng.normal(size=(5, 3)).astype("f")


class Block(models.Module):
    def __init__(self):
        self.conv, self.norm = models.Conv(8, 8, (3, 3), padding="same", seed=0), models.BatchNorm(8)

    def forward(self, x):
        return x + mg.relu(self.norm(self.conv(x)))


class Network(models.Module):
    def __init__(self, blocks=3):
        self.stem, self.blocks = models.Conv(1, 8, (3, 3), seed=0), [Block() for _ in range(blocks)]
        self.drop, self.head = models.Dropout(0.5), models.Linear(8, 10, seed=0)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(self.drop(x.mean((1, 2))))


def loss(model, X, y):
    return optim.losses.cross_entropy(model(X), y).mean()


class Read:
    """The lines of each node, the titles of the boxes round it, and the edges, all by a node's first line."""

    def __init__(self, picture):
        self.graph = graph = pygraphviz.AGraph(string=picture.source)
        lines = {node: self.words(node.attr["label"]) for node in graph.nodes() if node.attr["shape"] != "point"}
        self.titles = sorted(words[0] for words in lines.values())
        self.lines = {words[0]: words[1:] for words in lines.values()}
        self.boxes = {words[0]: self.round(graph, node) for node, words in lines.items()}
        self.edges = {(lines[a][0], lines[b][0]) for a, b in graph.edges() if a in lines and b in lines}

    def words(self, label):
        return [html.unescape(text) for text in re.findall(r"<FONT[^>]*>(.*?)</FONT>", label)] or [label]

    def round(self, graph, node):
        box = next((box for box in graph.subgraphs() if node in box), None)
        return [] if box is None else [*self.words(box.graph_attr["label"]), *self.round(box, node)]


def test_parameters_have_their_dotted_names_and_lie_in_their_boxes():
    model = Network(1)
    for subject, prefix in [((model, IMAGES), ""), ((loss, model, IMAGES, LABELS), "model.")]:
        read = Read(mg.draw(*subject, depth=9))
        assert {prefix + name for name in model.state_dict()} <= set(read.titles)
        boxes = read.boxes[f"{prefix}blocks.0.conv.weight"]
        assert boxes == [f"{prefix}blocks.0: Block", f"{prefix}blocks.0.conv: Conv"]


def test_depth_opens_one_level_at_a_time():
    top, below = (Read(mg.draw(Network(), IMAGES, depth=depth)) for depth in (0, 1))
    assert top.titles == ["blocks.0", "blocks.1", "blocks.2", "drop", "head", "mean", "stem", "x"]
    assert top.lines["blocks.1"] == ["Block", "(4, 4, 4, 8)", f"{9 * 64 + 8 + 16} parameters", "updates its state"]
    assert {("x", "stem"), ("blocks.0", "blocks.1"), ("drop", "head")} < top.edges
    assert below.lines["blocks.1.conv"] == ["Conv", "8, 8, (3, 3),", "padding='same'", "(4, 4, 4, 8)", "584 parameters"]
    assert "stem.weight" in below.titles and "blocks.1.conv.weight" not in below.titles


def test_a_folded_module_shows_the_norm_of_its_gradient():
    model = Network().eval()
    read = Read(mg.draw(loss, model, IMAGES, LABELS, grads=True, depth=0))
    gradient = mg.grad(loss)(model, IMAGES, LABELS)
    norm = np.sqrt(sum(np.sum(g**2) for g in gradient.blocks[1].parameters()))
    assert f"|grad| {norm:.3g}" in read.lines["model.blocks.1"]
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("blocks", [1, 3, 8, 40])
@pytest.mark.parametrize("transform", [lambda f: f, mg.grad, mg.jit], ids=["loss", "gradient", "jit"])
def test_a_network_fits_a_slide(blocks, transform):
    picture = mg.draw(transform(loss), Network(blocks), IMAGES, LABELS)
    width, height = map(int, re.search(r'width="(\d+)pt" height="(\d+)pt"', picture._repr_svg_()).groups())
    assert width < 1600 and height < (1000 if blocks < 10 else 2000) and "not shown" not in picture.source


def test_only_the_named_boxes_open_and_equal_blocks_are_one():
    read = Read(mg.draw(Network(7), IMAGES, open=["blocks.0"]))
    assert read.boxes["blocks.0.conv"] == ["blocks.0: Block"] and read.lines["head"][0] == "Linear(8, 10)"
    assert read.lines["blocks.1 … 6"][:3] == ["Block × 6", "(4, 4, 4, 8)", "600 parameters each"]
    assert {("add", "blocks.1 … 6"), ("blocks.1 … 6", "mean")} < read.edges
    assert "model.blocks.1.conv" in Read(mg.draw(loss, Network(), IMAGES, LABELS, open="blocks.1")).titles
    with pytest.raises(ValueError, match="no box 'block.0'.*blocks.0"):
        mg.draw(Network(), IMAGES, open=["block.0"])


def test_a_picture_reads_in_one_direction_with_no_box_cut():
    picture = mg.draw(models.TransformerBlock(4, 2), np.ones((2, 3, 4), "f"), depth=1)
    graph = pygraphviz.AGraph(string=picture.source)
    graph.layout("dot")
    left = lambda node: float(node.attr["pos"].split(",")[0])
    assert all(left(a) < left(b) for a, b in graph.edges())
    titles = [box.graph_attr["label"] for box in graph.subgraphs()]
    assert len(set(titles)) == len(titles) == 5


def test_shared_frozen_and_unused_modules():
    class Twice(models.Module):
        def __init__(self):
            self.shared, self.frozen, self.unused = (models.Linear(3, 3) for _ in range(3))
            self.frozen.freeze()

        def forward(self, x):
            return self.frozen(self.shared(self.shared(x)))

    folded = Read(mg.draw(lambda net, x: net(x), Twice(), ROWS, depth=0))
    assert folded.titles == ["net.frozen", "net.shared", "net.shared", "x"]
    assert folded.lines["net.frozen"][-1] == "12 frozen"
    assert Read(mg.draw(Twice(), ROWS)).titles.count("shared.weight") == 1


def test_the_backward_pass_has_the_same_boxes():
    read = Read(mg.draw(mg.grad(lambda net, x: (net(x) ** 2).sum()), models.MLP([3, 4, 2]), ROWS, depth=1))
    for name in ("layers.0.weight", "layers.0.bias", "layers.1.bias"):
        assert read.boxes[f"∂f/∂net.{name}"] == ["backward pass", f"net.{name[:8]}: Linear"]


@pytest.mark.parametrize("transform", [lambda f: f, mg.jit], ids=["plain", "jit"])
def test_a_picture_changes_no_state_and_takes_no_draw(transform):
    model, count = Network(1), mg.State(0)

    def f(X):
        count.value += 1
        return mg.scan(lambda total, row: (total + row * mg.random.uniform(), None), np.zeros(10), model(X))[0]

    before = model.state_dict()
    mg.random.seed(0)
    first = mg.random.uniform().item()
    mg.random.seed(0)
    read = Read(mg.draw(transform(f), IMAGES, depth=9))
    assert mg.random.uniform().item() == first and count.value.item() == 0
    np.testing.assert_equal(model.state_dict(), before)
    assert "blocks.0.norm.mean" in read.titles and "blocks.0.conv.weight" in read.titles
    assert ("blocks.0.norm.bias", "add") in read.edges and ("head.weight", "matmul") in read.edges


def test_a_small_compiled_network_shows_its_kernels_and_a_depth_its_modules():
    model = models.Sequential(models.Dropout(0.5), models.Linear(3, 2))
    f = mg.jit(lambda x, axis: model(x).sum(axis), static_argnums=1)
    kernels = Read(mg.draw(f, ROWS, 0))
    assert ("layers.1.weight", "matmul") in kernels.edges and kernels.boxes["matmul"][0].startswith("kernel")
    assert Read(mg.draw(f, ROWS, 0, depth=0)).titles == ["layers.0", "layers.1", "sum, axis 0", "x"]


@pytest.mark.parametrize("transform", [lambda f: f, mg.jit], ids=["plain", "jit"])
def test_a_picture_of_a_step_does_not_train(transform):
    model = Network(1)
    optimizer, before = optim.Optimizer(model, optim.Adam(0.1)), model.state_dict()

    def step(X, y):
        optimizer.zero_grad()
        value = loss(model, X, y)
        value.backward()
        optimizer.step()
        return value

    titles = Read(mg.draw(transform(step), IMAGES, LABELS, open=["blocks.0"])).titles
    assert {"stem", "blocks.0.norm", "cross_entropy"} < set(titles) and "state" not in titles
    np.testing.assert_equal(model.state_dict(), before)
    assert optimizer.state["k"] == 0 and model.head.weight.grad is None


def test_modules_from_outside_go_by_their_variables_also_after_a_step():
    first, second = models.Linear(3, 3), models.Linear(3, 1)
    optimizer = optim.Optimizer(second, optim.SGD(0.1))

    def step(x):
        second(x).sum().backward()
        optimizer.step()
        return second(first(x))

    assert Read(mg.draw(step, ROWS, depth=0)).titles == ["first", "second", "second", "sum", "x"]


def test_state_is_read_and_assigned_and_a_draw_is_one_node():
    def f(total, x):
        total.value = total.value + x * mg.random.normal(dtype=float)
        return -total.value

    picture = mg.draw(f, mg.State(1.0), 2.0)
    read = Read(picture)
    assert read.titles == ["add", "multiply", "negative", "random.normal", "total", "total", "x"]
    assert {("total", "add"), ("add", "total"), ("add", "negative"), ("random.normal", "multiply")} < read.edges


def recurrence(w, xs):
    return mg.scan(lambda h, x: (h * w + x, None), 0.0, xs)[0]


def test_a_loop_is_drawn_once_with_values_and_gradients_round_it():
    read = Read(mg.draw(recurrence, 0.5, np.ones(1000), grads=True))
    assert read.titles == ["0", "add", "carry", "last carry", "multiply", "one row", "w", "xs"]
    assert read.boxes["multiply"] == ["scan, 1,000 turns"]
    assert {("xs", "one row"), ("w", "multiply"), ("add", "carry"), ("add", "last carry")} < read.edges
    assert read.lines["last carry"][1] == "2" and read.lines["w"][-1] == "grad 4"  # 1/(1 − w) and its slope
    assert "scan, 1,000 turns" in Read(mg.draw(recurrence, 0.5, np.ones(1000), depth=0)).titles
    assert Read(mg.draw(mg.jit(recurrence), 0.5, np.ones(1000))).boxes["carry"][-1] == "scan, 1,000 turns"


@pytest.mark.parametrize("transform", [lambda f: f, mg.jit], ids=["plain", "jit"])
def test_a_cond_shows_both_branches_and_a_while_loop_its_test(transform):
    read = Read(mg.draw(transform(lambda x: mg.cond(x > 0, mg.sin, mg.exp, x)), 1.0))
    assert read.boxes["sin"][-2:] == ["cond", "if true"] and read.boxes["exp"][-2:] == ["cond", "if false"]
    assert {("x", "sin"), ("x", "exp"), ("greater", "chosen"), ("sin", "chosen"), ("exp", "chosen")} < read.edges

    read = Read(mg.draw(transform(lambda x: mg.while_loop(lambda x: x < 100, mg.exp, x, max_steps=9)), 1.0))
    assert read.titles == ["100", "100", "carry", "exp", "go on?", "last carry", "less", "less", "x"]
    assert {("exp", "carry"), ("exp", "less"), ("less", "go on?"), ("go on?", "last carry")} < read.edges


def test_a_module_in_a_loop_has_its_box_there():
    f = lambda net, xs: mg.scan(lambda h, x: (net[0](h) + net[1](x), None), xs[0], xs)[0]
    read = Read(mg.draw(f, [models.Linear(3, 3), models.Linear(3, 3)], ROWS[:, None], depth=1))
    assert read.boxes["net.1"] == ["scan, 5 turns"] and "net.1.weight" not in read.titles


def test_a_loop_that_reads_values_is_drawn_as_it_ran():
    f = lambda xs: mg.scan(lambda h, x: (h + x if x > 0 else h * x, None), 1.0, xs)[0]
    titles = Read(mg.draw(f, np.array([1.0, -1.0, 2.0]))).titles
    assert (titles.count("add"), titles.count("multiply")) == (2, 1)
    assert Read(mg.draw(f, np.ones(500))).titles == ["scan", "xs"]


def test_a_modules_names_stay_text():
    odd = type('<A & "B">', (models.Linear,), {})
    holder = type("Holder", (models.Module,), {"forward": lambda self, x: self.parts["a\\<b>"](x)})()
    holder.parts = {"a\\<b>": odd(3, 3)}
    for depth in (0, 1):
        svg = html.unescape(mg.draw(holder, ROWS, depth=depth)._repr_svg_())
        assert "parts.a\\<b>" in svg and '<A & "B">' in svg


def test_direction_and_values():
    picture = mg.draw(np.sin, 1.0, direction="TB", values=False)
    assert Read(picture).lines["sin"] == ["scalar"] and picture.graph_attr["rankdir"] == "TB"
    with pytest.raises(ValueError, match="direction"):
        mg.draw(np.sin, 1.0, direction="down")
    with pytest.raises(ValueError, match="depth"):
        mg.draw(np.sin, 1.0, depth=-1)


def test_slopes_and_tangents_are_the_local_derivatives():
    picture = mg.draw(lambda x, y: mg.tanh(x * y), 0.5, 2.0, slopes=True, tangents=(1.0, 3.0))
    read, slope = Read(picture), 1 - np.tanh(1) ** 2
    assert sorted(read.words(edge.attr["label"])[0] for edge in read.graph.edges()) == [f"{slope:.4g}", "0.5", "2"]
    assert read.lines["multiply"][-1] == "tangent 3.5" and read.lines["tanh"][-1] == f"tangent {3.5 * slope:.4g}"
    w = mg.Tensor([1.0, 2.0], requires_grad=True, name="w")
    assert Read(mg.draw((w * w).mean(), tangents={"w": [1, 1]})).lines["mean"][-1] == "tangent 3"
    with pytest.raises(ValueError, match="tangent of x has shape"):
        mg.draw(lambda x: x * x, np.ones(2), tangents=1.0)


def test_a_backward_op_names_its_op_and_no_constant_is_loose():
    read = Read(mg.draw(mg.grad(lambda W, x: np.sum(np.tanh(x @ W) ** 2), (0, 1)), ROWS.T, ROWS))
    backward = [title for title, boxes in read.boxes.items() if boxes == ["backward pass"]]
    assert {"∂f/∂f", "∂f/∂W", "∂f/∂x", "multiply(2, ·)"} < set(backward)
    assert read.lines["∂f/∂W"][:2] == ["matmul", "for matmul"] and "constant" not in read.titles
    assert all(any(line.startswith("for ") for line in read.lines[title]) for title in backward if title != "∂f/∂f")


def test_render_needs_no_dot_program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    written = mg.draw(np.sin, 1.0).render(tmp_path / "sine", format="svg", cleanup=True)
    assert [str(path) for path in tmp_path.iterdir()] == [written] and "<svg" in (tmp_path / "sine.svg").read_text()
