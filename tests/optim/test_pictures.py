"""Paths on contours, and landscapes: what is drawn is what the mathematics says."""

import pickle

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

import optim


@pytest.fixture
def ax():
    return Figure().subplots()


def bowl(x):
    return (np.linspace(1, 4, x.size) * x * x).sum()


def descent(x0, f=bowl, **options):
    return optim.minimize(f, x0, optim.GD(0.1), steps=5, tol=0, record=6, jit=False, **options)


def test_two_variables_are_drawn_as_they_are_on_true_contours(ax):
    assert descent([2.0, 1.0]).plot_path(ax) is ax
    k = np.arange(6)[:, None]
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [2, 1] * np.array([0.8, 0.2]) ** k)
    contours = ax.collections[-1]
    for level, path in zip(contours.levels, contours.get_paths()):
        np.testing.assert_allclose(path.vertices**2 @ [1, 4], level, atol=0.01)


def test_one_variable_is_drawn_on_its_graph(ax):
    descent(2.0, lambda x: x * x).plot_path(ax)
    for line in ax.lines:
        np.testing.assert_allclose(line.get_ydata(), np.square(line.get_xdata()))


@pytest.mark.parametrize("size", [3, 150])
def test_a_path_that_lies_in_a_plane_keeps_its_distances(size, ax):
    x0 = np.zeros(size)
    x0[[0, -1]] = 2, 1
    descent(x0).plot_path(ax)
    points = [2, 1] * np.array([0.8, 0.2]) ** np.arange(6)[:, None]
    drawn = ax.lines[0].get_xydata()
    np.testing.assert_allclose(np.hypot(*drawn[:6].T), np.hypot(*(points - points[-1]).T), atol=1e-12)


def test_nothing_is_evaluated_outside_the_bounds(ax):
    run = descent([2.0, 1.0], bounds=(0.5, None))
    run.plot_path(ax)
    assert min(path.vertices.min(initial=1) for path in ax.collections[0].get_paths()) >= 0.5


def test_a_comparison_is_framed_by_the_runs_that_do_not_diverge(ax, tmp_path):
    methods = {"$a$": optim.GD(0.1), "_wild": optim.GD(1e60)}
    with pytest.warns(optim.ConvergenceWarning):
        runs = optim.compare(bowl, np.array([2.0, 1.0]), methods, steps=5, tol=0, record=6, jit=False)
    runs.plot_path(ax)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list(methods) and ax.get_xlim()[1] < 3


def test_an_animation_has_a_frame_for_each_iterate(tmp_path):
    run = descent(2.0, lambda x: x * x)
    with Image.open(run.animate(tmp_path / "run.gif")) as film:
        assert film.n_frames == 6
    with pytest.raises(ValueError, match="gif"):
        run.animate(tmp_path / "run.mp4")


def test_a_landscape_moves_each_filter_by_its_own_length_and_no_bias(ax):
    x = {"W": np.array([[3.0, 0.0], [4.0, 0.1]]), "b": np.ones(2)}

    def moved(p):
        relative = ((p["W"] - x["W"]) ** 2).sum(axis=0) / np.array([25, 0.01])
        return relative.sum() + 100 * ((p["b"] - 1) ** 2).sum()

    optim.plot_landscape(moved, x, ax)
    contours = ax.collections[-1]
    on_axis = [
        (level, a) for level, path in zip(contours.levels, contours.get_paths()) for a, b in path.vertices if b == 0
    ]
    levels, offsets = np.transpose(on_axis)
    np.testing.assert_allclose(levels, 2 * offsets**2, atol=0.01)


def test_what_cannot_be_drawn_says_why(ax):
    with pytest.raises(ValueError, match="lost its problem"):
        pickle.loads(pickle.dumps(descent([2.0, 1.0]))).plot_path(ax)
    with pytest.raises(ValueError, match="no fixed objective"):
        optim.plot_landscape(optim.Stream(lambda x, z: x * z, lambda rng, n: (rng.random(n),)), 0.0, ax)
