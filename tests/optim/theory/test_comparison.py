import io

import numpy as np
import pytest
from matplotlib.figure import Figure

import optim
from optim import GD, SGD, Nesterov

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(50, 4)) * [1, 1, 0.3, 0.1], rng.normal(size=50)
PROBLEM, SOLUTION = optim.LinearSum(optim.losses.squared, X, Y), np.linalg.lstsq(X, Y)[0]
STREAM = optim.Stream(lambda m, y: (m - y) ** 2, lambda rng, n: (rng.normal(size=n),))


@pytest.fixture
def ax():
    return Figure().subplots()


def curves(ax):
    ax.figure.savefig(io.BytesIO())  # it must also render
    return {line.get_label(): line.get_xydata().T for line in ax.lines}


def test_each_result_is_that_of_minimize():
    methods = {"sgd": SGD(0.01), "saga": optim.SAGA()}
    runs = optim.compare(PROBLEM, np.zeros(4), methods, epochs=2, seed=3)
    assert list(runs) == ["sgd", "saga"]
    for name, method in methods.items():
        np.testing.assert_array_equal(runs[name].x, optim.minimize(PROBLEM, np.zeros(4), method, epochs=2, seed=3).x)
        assert name in repr(runs)


@pytest.mark.parametrize("x", ["passes", "time", "step"])
def test_the_plot_has_the_gap_to_the_true_optimum_and_the_bounds_that_hold(ax, x):
    methods = {"gd": GD(), "fast": Nesterov(), "long": GD(1.9 / optim.theory.constants(PROBLEM).L), "sgd": SGD()}
    runs = optim.compare(PROBLEM, np.zeros(4), methods | {"lbfgs": optim.LBFGS()}, epochs=4, tol=0)
    assert runs.plot(x, ax=ax) is ax
    drawn = curves(ax)
    assert set(drawn) == {*runs, "gd: bound", "fast: bound"}
    assert ax.get_yscale() == "log"
    for name, run in runs.items():
        np.testing.assert_allclose(drawn[name], [run.history[x], run.history["value"] - PROBLEM(SOLUTION)], atol=1e-13)
    L, k = np.linalg.norm(X, 2) ** 2 / 50, runs["fast"].history["step"]
    np.testing.assert_allclose(drawn["fast: bound"][1], 2 * L * SOLUTION @ SOLUTION / (k + 1) ** 2)
    assert np.all(drawn["gd"][1] <= drawn["gd: bound"][1])


def test_sampled_gradients_get_no_bound_for_exact_ones(ax):
    optim.compare(PROBLEM, np.zeros(4), {"gd": GD(0.01), "fast": Nesterov(0.01)}, steps=9, batch_size=5).plot(ax=ax)
    assert set(curves(ax)) == {"gd", "fast"}


def test_a_function_gets_a_bound_only_from_stated_constants(ax):
    runs = optim.compare(optim.Noisy(lambda x: x @ x / 2, 0.5), np.ones(8), {"sgd": SGD(0.5)}, steps=30, batch_size=2)
    assert set(curves(runs.plot(ax=Figure().subplots()))) == {"sgd"}
    floor = curves(runs.plot(optimum=0, ax=ax, L=1, mu=1))["sgd: bound"][1, -1]
    assert floor == pytest.approx(0.5 * (0.25 * 8 / 2) / 2)


def test_noise_that_follows_a_schedule_is_converted_too(ax):
    methods = {"plain": SGD(0.5), "fast": optim.AcceleratedSGD(0.5)}
    noisy = optim.Noisy(lambda x: x @ x / 2, lambda k: 0.5 if k < 3 else 0.0)
    drawn = curves(optim.compare(noisy, np.ones(8), methods, steps=9, batch_size=2).plot("step", 0, ax, L=1, D=3))
    for name, method in methods.items():
        k, promised = drawn[f"{name}: bound"]
        np.testing.assert_allclose(promised, optim.theory.bound(method, k, L=1, D=3, sigma=lambda k: 1.0 * (k < 3)))


def test_the_gradient_is_drawn_with_its_own_bound(ax):
    noisy = optim.Noisy(lambda x: (1 - np.cos(x)).sum(), 0.5)
    runs = optim.compare(noisy, np.full(4, np.pi / 2), {"sgd": SGD(1.0)}, steps=20, record=21)
    drawn = curves(runs.plot("step", 0, ax, on="gradient", L=1))
    np.testing.assert_allclose(drawn["sgd"][1], np.minimum.accumulate(runs["sgd"].history["grad_norm"] ** 2))
    np.testing.assert_allclose(drawn["sgd: bound"][1, 1:], 8 / np.arange(1, 21) + 1)
    with pytest.raises(ValueError, match="no exact gradient"):
        optim.compare(STREAM, 3.0, {"sgd": SGD(0.1)}, steps=2).plot(on="gradient")


def test_the_average_of_svrg_gets_its_bound_from_the_problem(ax):
    method = optim.Averaged(optim.SVRG(0.5 / optim.theory.constants(PROBLEM).L_max, epoch_length=5))
    runs = optim.compare(PROBLEM, np.zeros(4), {"svrg": method}, steps=50, batch_size=8, sampling="replace")
    drawn = curves(runs.plot(ax=ax))
    assert np.all(drawn["svrg"][1] <= drawn["svrg: bound"][1])


def test_the_optimum_under_a_kink(ax):
    lasso = optim.LinearSum(optim.losses.squared, [[1.0]], [2.0], penalty=optim.L1(0.5))  # 0.875, at w = 1.5
    optim.compare(lasso, [0.0], {"gd": GD(0.1)}, steps=2, tol=0).plot(ax=ax)
    assert curves(ax)["gd"][1, 0] == pytest.approx(2 - 0.875)


def test_exact_and_diverging_runs_and_odd_names_are_all_drawn(ax):
    methods = {"_exact": GD(1.0), r"$\wild$": GD(1e3)}
    with pytest.warns(optim.ConvergenceWarning):
        runs = optim.compare(lambda x: x * x / 2, 1.0, methods, steps=200, tol=0)
    runs.plot(ax=ax)
    assert np.all(curves(ax)["_exact"][1] > 0)
    assert ax.get_ylim()[1] < 1e4
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list(methods)


def test_a_stream_shows_its_running_loss(ax):
    runs = optim.compare(STREAM, 3.0, {"sgd": SGD(0.1)}, steps=50)
    np.testing.assert_array_equal(curves(runs.plot(ax=ax))["sgd"][1], runs["sgd"].history["value"])


def test_a_result_plots_its_objective_and_validation(ax):
    result = optim.minimize(PROBLEM, np.full(4, 30.0), optim.LBFGS(), validation=optim.LinearSum(PROBLEM.loss, X, -Y))
    drawn = curves(result.plot(ax))
    np.testing.assert_array_equal(drawn["training"], [result.history["step"], result.history["value"]])
    np.testing.assert_array_equal(drawn["validation"][1], result.history["validation"])
    assert ax.get_yscale() == "log"


def test_a_negative_objective_gets_a_linear_scale(ax):
    assert optim.minimize(lambda x: x * x - 5, 30.0).plot(ax).get_yscale() == "linear"


def test_refusals(tmp_path):
    two = {"a": SGD(0.1), "b": SGD(0.2)}
    with pytest.raises(ValueError, match="map names to methods"):
        optim.compare(PROBLEM, np.zeros(4), [GD()])
    with pytest.raises(ValueError, match="checkpoint"):
        optim.compare(PROBLEM, np.zeros(4), two, checkpoint=tmp_path / "run.npz")
    with pytest.raises(ValueError, match="use this Stream up"):
        optim.compare(optim.Stream(STREAM.loss, iter([(Y,)])), 0.0, two)
    runs = optim.compare(PROBLEM, np.zeros(4), two, steps=1)
    with pytest.raises(ValueError, match="'passes'"):
        runs.plot("epochs")
    with pytest.raises(ValueError, match="least value"):
        runs.plot(optimum=SOLUTION)
