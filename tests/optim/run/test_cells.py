"""`minimize` carries the States in x0, and keys what `mg.random` draws."""

import os
import subprocess
import sys
import time
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import scipy.sparse

import minigrad as mg
import models
import optim
from optim import SGD, losses, minimize

backends = pytest.mark.parametrize("jit", [False, True])
rng = np.random.default_rng(0)
X = 3 + 2 * rng.normal(size=(40, 3))
Y = X @ [1.0, -2.0, 0.5] + rng.normal(size=40)
W0 = np.zeros(3)


def counted(p, X, y):
    p["rows"].value += len(y)
    p["last"].value = p["w"]
    return losses.squared(X @ p["w"], y)


def counters():
    return {"w": W0, "rows": mg.State(0), "last": mg.State(W0)}


def shaken(w, X, y):
    return losses.squared(X @ w + mg.random.normal(y.shape, np.float64), y)


def network():
    first, last = models.Linear(3, 8, seed=0, dtype=np.float64), models.Linear(8, 1, seed=1, dtype=np.float64)
    return models.Sequential(first, models.BatchNorm(8, dtype=np.float64), mg.tanh, models.Dropout(0.25), last)


def network_loss(model, X, y):
    return losses.squared(model(X)[:, 0], y)


def contents(model):
    return np.concatenate([np.ravel(array) for array in model.state_dict().values()])


@backends
@pytest.mark.parametrize(
    "method",
    [SGD(0.01), optim.Averaged(optim.Adam()), optim.Richardson(SGD(0.005)), optim.LocalSGD(SGD(0.01), 1)],
    ids=repr,
)
def test_each_step_writes_once_and_looking_never_does(method, jit):
    start, problem = counters(), optim.FiniteSum(counted, X, Y)
    options = {"batch_size": 4, "jit": jit, "validation": problem, "monitor": {"loss": problem}}
    before, result = (minimize(problem, start, method, steps=steps, **options) for steps in (6, 7))
    assert result.x["rows"].value.item() == result.last["rows"].value.item() == 28
    np.testing.assert_array_equal(result.x["last"].value.numpy(), before.last["w"])
    assert start["rows"].value.item() == result.x0["rows"].value.item() == 0


@backends
def test_a_stream_and_a_continued_run_carry_states(jit):
    stream = lambda: optim.Stream(counted, [(X[:25], Y[:25]), (X[25:], Y[25:])])
    first = minimize(stream(), counters(), SGD(0.01), batch_size=6, jit=jit)
    second = minimize(stream(), counters(), SGD(0.01), batch_size=6, jit=jit, state=first.state)
    assert [result.x["rows"].value.item() for result in (first, second)] == [40, 80]
    with pytest.raises(ValueError, match="with the States"):
        minimize(stream(), counters() | {"more": mg.State(0)}, SGD(0.01), state=first.state)


@backends
@pytest.mark.parametrize("rows, steps", [(24, 4), (25, 4), (26, 5), (7, 1), (1, 1)])
def test_a_lone_last_row_of_a_stream_joins_the_batch_before_it(jit, rows, steps):
    chunks = [(X[part], Y[part]) for part in np.split(np.arange(rows), [6, 11, 24])]
    result = minimize(optim.Stream(counted, chunks), counters(), SGD(0.001), batch_size=6, jit=jit)
    assert (result.steps, result.x["rows"].value) == (steps, rows)


def test_batch_norm_trains_on_a_stream_that_ends_in_a_lone_row():
    network = models.Sequential(models.BatchNorm(3), models.Linear(3, 1, seed=0))
    stream = optim.Stream(lambda network, X, y: losses.squared(network(X)[:, 0], y), [(X[:33], Y[:33])])
    result = minimize(stream, network, SGD(0.01), batch_size=8)
    assert result.success and result.steps == 4


@backends
def test_the_best_point_has_the_states_of_its_step(jit, tmp_path):
    options = {"validation": optim.FiniteSum(counted, X, Y / 3), "patience": 3, "batch_size": 4, "record": range(99)}
    run = lambda steps, **more: minimize(
        optim.FiniteSum(counted, X, Y), counters(), SGD(0.004), steps=steps, jit=jit, **options, **more
    )
    whole = run(99)
    run(whole.steps - 1, checkpoint=tmp_path / "run")
    for result in whole, run(99, checkpoint=tmp_path / "run"):
        assert result.status == "stopped" and result.last["rows"].value.item() == 4 * result.steps
        assert result.x["rows"].value.item() == 4 * result.history["validation"].argmin() > 0


@backends
@pytest.mark.parametrize("method", [SGD(0.25), optim.LBFGS()], ids=repr)
def test_a_closed_over_state_is_read_again_after_a_callback(method, jit):
    target = mg.State(1.0)

    def callback(result):
        target.value = 5.0 if result.steps else 1.0

    result = minimize(lambda x: (x - target.value) ** 2, 0.0, method, steps=60, record=7, callback=callback, jit=jit)
    assert result.x == pytest.approx(5)


@pytest.mark.parametrize("jit", [False, True, "auto"])
@pytest.mark.parametrize("method", [SGD(0.01), None], ids=repr)
def test_a_write_to_a_closed_over_state_is_refused(method, jit):
    outside = counters()
    problem = optim.FiniteSum(lambda w, X, y: counted(outside | {"w": w}, X, y), X, Y)
    with pytest.raises(ValueError, match="no part of x0"):
        minimize(problem, W0, method, steps=5000, jit=jit)
    assert outside["rows"].value.item() == 0


@pytest.mark.parametrize(
    ("method", "rows", "reason"),
    [
        *[(method, X, "several points") for method in (optim.LBFGS(), optim.Newton(), optim.GD())],
        *[(method, X, "remembers gradients") for method in (optim.SVRG(), optim.SAG(), optim.SAGA(0.1))],
        (None, da.from_array(X, 20), "workers"),
        (optim.GD(0.01), da.from_array(X, 20), "workers"),
    ],
)
def test_a_method_that_cannot_honour_writes_refuses_them_and_takes_the_module_in_evaluation_mode(method, rows, reason):
    problem = optim.FiniteSum(network_loss, rows, Y)
    with pytest.raises(ValueError, match=f"assigns the mg.State '.*mean', but .*{reason}"):
        minimize(problem, network(), method, steps=1)
    assert minimize(problem, network().eval(), method, steps=1, tol=0, jit=False).steps == 1


@backends
def test_a_full_batch_is_normalized_by_all_of_its_rows(jit):
    rows = rng.normal(size=(2049, 2)) + np.linspace(0, 9, 2049)[:, None]  # one more than a block
    problem = optim.FiniteSum(lambda norm, X: norm(X).sum(axis=1) ** 2, rows)
    norm = minimize(problem, models.BatchNorm(2, 1.0, dtype=np.float64), optim.GD(0.01), steps=1, tol=0, jit=jit).x
    np.testing.assert_allclose([norm.mean.value.numpy(), norm.var.value.numpy()], [rows.mean(0), rows.var(0, ddof=1)])


@pytest.mark.parametrize(
    ("problem", "method"),
    [
        (optim.FiniteSum(shaken, X, Y), optim.Adam(0.01)),
        (optim.FiniteSum(shaken, X, Y), optim.SAGA()),
        (optim.FiniteSum(shaken, X, Y), optim.SVRG()),
        (optim.FiniteSum(shaken, X, Y), optim.GD(0.01)),
        (optim.FiniteSum(shaken, np.tile(X, (60, 1)), np.tile(Y, 60)), optim.GD(0.01)),
        (optim.FiniteSum(shaken, da.from_array(X, 20), Y), optim.LocalSGD(SGD(0.01), 3)),
        (optim.LinearSum(lambda z, y: shaken(np.ones(1), z[:, None], y), scipy.sparse.csr_array(X), Y), SGD(0.01)),
        (optim.Stream(shaken, [(X, Y)]), SGD(0.01)),
        (lambda w: shaken(w, X, Y).mean(), optim.LBFGS()),
    ],
)
def test_draws_depend_on_the_seed_alone(problem, method, tmp_path):
    run = lambda steps=4, **options: minimize(problem, W0, method, steps=steps, tol=0, sampling="replace", **options).x
    mg.random.seed(1)
    eager = run(jit=False)
    run(2, jit=True, checkpoint=tmp_path / "run", monitor={"noise": lambda w: mg.random.normal()})
    resumed = run(jit=True, checkpoint=tmp_path / "run", monitor={"noise": lambda w: mg.random.normal()})
    after = mg.random.uniform().item()
    mg.random.seed(1)
    assert after == mg.random.uniform().item()
    np.testing.assert_array_equal(resumed, run(jit=True))
    np.testing.assert_allclose(resumed, eager, rtol=1e-9)
    assert not np.allclose(run(seed=1, jit=False), eager)


@backends
def test_steps_draw_independent_normals(jit):
    walk = lambda x: (x * mg.random.normal(x.shape, np.float64)).sum()
    path = minimize(walk, np.zeros(50), SGD(1.0), steps=100, record=101, jit=jit).history["x"]
    draws = np.diff(path, axis=0)
    assert abs(draws.mean()) < 4 / 70 and abs(draws.var() - 1) < 4 * np.sqrt(2) / 70
    assert abs(np.mean(draws[1:] * draws[:-1])) < 4 / 70


@pytest.mark.parametrize(
    ("rows", "method", "parts"),
    [
        (np.zeros(4 * 2048), optim.GD(1.0), 4),
        (da.zeros(8, chunks=2), optim.GD(1.0), 4),
        (da.zeros(8, chunks=2), optim.LocalSGD(SGD(1.0), 1), 4),
    ],
    ids=["blocks", "chunks", "local steps"],
)
def test_blocks_and_chunks_draw_apart(rows, method, parts):
    problem = optim.FiniteSum(lambda x, zeros: zeros + (x * mg.random.normal(x.shape, np.float64)).sum(), rows)
    x = minimize(problem, np.zeros(2000), method, steps=2, tol=0, jit=False).x
    assert x.var() == pytest.approx(2 / parts, rel=4 * np.sqrt(2 / 2000))


@backends
def test_the_two_gradients_of_svrg_share_their_draws(jit):
    problem = optim.FiniteSum(lambda m, y: (m - y) ** 2 / 2 + m * mg.random.normal(y.shape, np.float64), Y)
    assert minimize(problem, 0.0, optim.SVRG(0.5), jit=jit).status == "converged"  # the noise cancels


@pytest.mark.parametrize("method", [optim.LBFGS(), optim.Newton()], ids=repr)
def test_a_line_search_sees_one_draw(method):
    result = minimize(optim.FiniteSum(shaken, X, Y), W0, method)
    again = minimize(optim.FiniteSum(shaken, X, Y), result.x, SGD(0.1), steps=0)
    assert result.status == "converged" and (again.value, again.grad_norm) == (result.value, result.grad_norm)


def test_no_step_size_is_derived_under_batch_norm():
    with pytest.raises(ValueError, match="give an lr"):
        minimize(optim.FiniteSum(network_loss, X, Y), network(), SGD(), batch_size=8)


def test_a_sum_is_refused_under_dropout_too():
    with pytest.raises(ValueError, match="returns the sum"):
        minimize(optim.FiniteSum(lambda model, X, y: network_loss(model, X, y).sum(), X, Y), network())


@pytest.mark.parametrize("form", [np.asarray, lambda X: da.from_array(X, 20)], ids=["arrays", "chunks"])
def test_validation_and_monitors_evaluate_while_the_value_is_that_of_training(form):
    options = {"validation": optim.FiniteSum(network_loss, form(X), Y), "steps": 10, "batch_size": 8, "record": 3}
    monitor = {"loss": lambda model: network_loss(model, X, Y).mean()}
    result = minimize(optim.FiniteSum(network_loss, X, Y), network(), monitor=monitor, **options)
    expected = np.mean((result.x.predict(X)[:, 0] - Y) ** 2) / 2
    assert [result.history[name][-1] for name in ("validation", "loss")] == pytest.approx([expected] * 2)
    assert result.value != pytest.approx(expected)
    assert not np.array_equal(result.x(X).numpy(), result.x(X).numpy())  # it comes back in training mode


def test_frozen_layers_stay_and_the_backends_agree_on_the_rest():
    model = network()
    model.layers[0].freeze()
    before, problem = contents(model), optim.FiniteSum(network_loss, X, Y, penalty=optim.L2(0.1))
    method = optim.Adam(0.01, weight_decay=0.1)
    eager, compiled = (minimize(problem, model, method, steps=9, batch_size=8, jit=jit).x for jit in (False, True))
    np.testing.assert_allclose(contents(compiled), contents(eager), rtol=1e-9)
    np.testing.assert_array_equal(contents(model), before)
    assert np.array_equal(contents(eager) == before, np.arange(len(before)) < 32)
    assert len(eager.parameters()) == 4


def train(path, steps):
    method = optim.Averaged(optim.Adam(0.01), decay=0.99)
    problem = optim.FiniteSum(network_loss, X, Y)
    return minimize(problem, network(), method, steps=steps, batch_size=8, checkpoint=path, jit=True)


def test_a_killed_network_resumes_to_the_same_bits(tmp_path):
    path = tmp_path / "run"
    environment = os.environ | {"PYTHONPATH": str(Path(optim.__file__).parents[1])}
    with subprocess.Popen([sys.executable, __file__, path], env=environment) as process:
        try:
            while not (path.exists() and mg.load(path)["steps"] > 200):
                assert process.poll() is None
                time.sleep(0.01)
        finally:
            process.kill()
    steps = mg.load(path)["steps"] + 300
    resumed, whole = train(path, steps), train(None, steps)
    np.testing.assert_array_equal(contents(resumed.x), contents(whole.x))
    mg.save(tmp_path / "model", resumed.x)
    np.testing.assert_array_equal(mg.load(tmp_path / "model", like=network()).predict(X), whole.x.predict(X))


if __name__ == "__main__":
    optim.run.checkpoint.INTERVAL = 0
    train(sys.argv[1], 10**12)
