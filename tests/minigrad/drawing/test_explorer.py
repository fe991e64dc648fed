"""The explorer, driven in headless Chromium with the network off. Its numbers are the engine's."""

import json
import os
import re
import shutil

import numpy as np
import pytest

import minigrad as mg
import models

LEFT, RIGHT, ESCAPE = "\ue012", "\ue014", "\ue00c"  # WebDriver's keys
QUIET = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"


def scalar(x, y):
    return mg.tanh(x * y + x) * y


class Transformer(models.Module):
    def __init__(self, blocks):
        self.embed, self.head = models.Embedding(11, 8, seed=0), models.Linear(8, 11, seed=0)
        self.blocks = [models.TransformerBlock(8, 2, causal=True, seed=i) for i in range(blocks)]

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return mg.mean(self.head(x) ** 2)


def data_of(picture):
    return json.loads(re.search(r'id="data">(.*?)</script>', picture.explore().html, re.DOTALL)[1])


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not program or not driver:
        pytest.skip("the explorer's tests need chromium and chromedriver on the PATH")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [*QUIET.split(), "--disable-component-update", "--window-size=1600,900", *["--no-sandbox"] * is_root]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        chrome.set_network_conditions(offline=True, latency=0, throughput=0)
        yield chrome


class Page:
    def __init__(self, browser):
        self.browser = browser

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def item(self, name):
        return self.find(f'[data-name="{name}"]')

    def press(self, keys):
        self.find("body").send_keys(keys)

    def numbers(self, kind):
        return [float(cell.text) for cell in self.browser.find_elements("css selector", f"table.{kind} td")]


@pytest.fixture
def show(browser, tmp_path):
    def show(picture):
        path = tmp_path / "graph.html"
        path.write_text(picture, "utf-8") if isinstance(picture, str) else picture.write(path)
        browser.get(path.as_uri())
        return Page(browser)

    yield show
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []


@pytest.mark.parametrize("by_mouse", [False, True])
def test_stepping_both_ways(show, by_mouse):
    page = show(mg.draw(scalar, 0.5, 2.0))
    right = page.find("#forward").click if by_mouse else lambda: page.press(RIGHT)
    left = page.find("#backward").click if by_mouse else lambda: page.press(LEFT)
    for expected in ["v1 = multiply(x, y) = multiply(0.5, 2) = 1", "v2 = add(v1, x) = add(1, 0.5) = 1.5"]:
        right()
        assert page.find("#step").text == expected and "?" in page.item("v3").text
    left()
    assert page.find("#count").text == "Forward 1 of 4."
    for move in [right] * 3 + [left] * 4:
        move()
    slope = 1 - np.tanh(1.5) ** 2
    assert f"is 2. It meets the local slope ∂v3/∂v2 = {slope:.4g}. That adds {2 * slope:.4g}" in page.find("#step").text
    assert "grad" not in page.item("x").text
    for move in [left] * 5:
        move()
    for name, gradient in zip("xy", mg.grad(scalar, (0, 1))(0.5, 2.0)):
        assert f"grad {gradient:.4g}" in page.item(name).text
    right()
    assert page.find("#count").text == "Backward 7 of 8."


def test_entering_leaving_searching_and_details(show):
    model, ids = Transformer(2), np.arange(12).reshape(2, 6) % 11
    page = show(mg.draw(model, ids))
    page.item("blocks.0").click()
    page.item("blocks.0.norm1").click()
    assert page.find("#trail").text == "".join(["Transformer", "blocks.0", "blocks.0.norm1"])
    page.press(ESCAPE)
    page.find("#up").click()
    assert page.find("#trail").text == "Transformer"

    page.press("/")
    page.find("#search").send_keys("softmax\n")
    assert "blocks.0.attention" in page.find("#trail").text and "(2, 2, 6, 6), float32" in page.find("#details").text
    assert re.fullmatch(r"test_explorer.py, line \d+: x = block\(x\)", page.find("#details code").text)
    assert len(page.browser.find_elements("css selector", "#details canvas")) == 2


def test_details_have_the_engines_numbers_and_the_view_pans_and_zooms(show):
    network, X = models.MLP([2, 3, 1], seed=0), np.float32([[1, 2], [3, -1]])
    loss = lambda network, X: np.mean(network(X) ** 2)
    page = show(mg.draw(loss, network, X))
    page.find("#search").send_keys("network.layers.0.weight\n")
    np.testing.assert_allclose(page.numbers("value"), network.layers[0].weight.numpy().ravel(), rtol=1e-5)
    np.testing.assert_allclose(page.numbers("gradient"), mg.grad(loss)(network, X).layers[0].weight.ravel(), rtol=1e-5)

    before = page.item("X").rect
    actions = pytest.importorskip("selenium.webdriver").ActionChains(page.browser)
    actions.drag_and_drop_by_offset(page.find("#canvas"), 40, 30).perform()
    assert page.item("X").rect["x"] == pytest.approx(before["x"] + 40, abs=3)
    page.press("+")
    assert page.item("X").rect["width"] == pytest.approx(1.25 * before["width"], abs=3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_shows_where_it_began_and_names_stay_text_in_a_shared_notebook(show):
    name = """</script><img src=x onerror="alert(1)">'"""
    x = mg.Tensor([0.0, 2.0], requires_grad=True, name=name)
    explorers = [mg.draw(lambda x: np.sum(np.log(x - 1) * x), x).explore(), mg.draw(scalar, 0.5, 2.0).explore()]
    page = show("<!DOCTYPE html><meta charset=utf-8>" + "".join(one._repr_html_() for one in explorers))
    page.browser.switch_to.frame(0)
    assert page.find("#alarm").text.startswith("NaN begins in the value of v2 = log(v1), at test_explorer.py")
    page.find("#search").send_keys("script\n")
    assert page.find("#details h2").text.startswith(name) and not page.browser.find_elements("tag name", "img")
    page.browser.switch_to.default_content()
    page.browser.switch_to.frame(1)
    page.item("x").click()
    page.press(RIGHT)
    assert page.find("#count").text == "Forward 1 of 4." and not page.find("#alarm").is_displayed()


def test_gradients_pass_through_loops_and_composites_and_stop_where_the_engines_do():
    def f(w, xs):
        h = mg.scan(lambda h, x: (mg.tanh(w * h + x), None), 0.0, xs)[0]
        return h * mg.softmax(xs)[0] + mg.stop_gradient(w) * w

    nodes = {node["name"]: node for node in data_of(mg.draw(f, 0.9, np.array([1.0, -2.0, 0.5])))["nodes"]}
    for name, gradient in zip(["w", "xs"], mg.grad(f, (0, 1))(0.9, np.array([1.0, -2.0, 0.5]))):
        np.testing.assert_allclose(np.float64(nodes[name]["gradient"]["table"][0]), gradient, rtol=1e-5)


def test_the_file_does_not_grow_with_the_batch_and_a_long_graph_has_short_pages():
    sizes = [len(mg.draw(models.MLP([40, 40, 2]), np.ones((n, 40))).explore().html) for n in (30, 3000)]
    assert sizes[1] < 1.02 * sizes[0] and not re.search("https?:", mg.draw(np.sin, 1.0).explore().html)

    def unrolled(x):
        for _ in range(300):
            x = np.sin(x)
        return x

    assert max(len(page["items"]) for page in data_of(mg.draw(unrolled, 1.0))["pages"]) <= 41
