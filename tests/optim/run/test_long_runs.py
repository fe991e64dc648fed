"""Runs that are interrupted, killed and resumed, and data that must never be held whole."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
import optim
from optim import losses, minimize
from optim.schedules import power

rng = np.random.default_rng(0)
X = rng.normal(size=(30, 3)) * [1, 3, 0.1]
Y = rng.integers(2, size=30)
W0 = np.zeros(3)
PROBLEM = optim.LinearSum(losses.logistic, X, Y)


def row_loss(w, X, y):
    return losses.logistic(X @ w, y)


def sample(rng, n):
    return rng.normal(size=(n, 3)), rng.integers(2, size=n)


RUNS = {
    "saga": lambda: (PROBLEM, optim.SAGA()),
    "svrg": lambda: (PROBLEM, optim.SVRG(epoch_length=4)),
    "adam": lambda: (PROBLEM, optim.Adam(power(0.1, 0.5))),
    "richardson": lambda: (PROBLEM, optim.Richardson(optim.SGD())),
    "nesterov": lambda: (PROBLEM, optim.Nesterov()),
    "backtracking": lambda: (optim.FiniteSum(row_loss, X, Y), optim.Nesterov()),
    "lbfgs": lambda: (PROBLEM, optim.LBFGS(2)),
    "newton": lambda: (lambda w: ((w - 1) ** 4).sum(), optim.Newton()),
    "noisy": lambda: (optim.Noisy(PROBLEM, power(1, 1)), optim.SGD(0.1)),
    "stream": lambda: (optim.Stream(row_loss, sample), None),
    "chunks": lambda: (optim.Stream(row_loss, zip(np.split(X, 6), np.split(Y, 6))), optim.SGD(0.1)),
}


def run(name, **options):
    problem, method = RUNS[name]()
    return minimize(problem, W0, method, **{"steps": 14, "tol": 0, "record": [3, 6, 12]} | options)


def assert_same(a, b):
    np.testing.assert_array_equal([a.x, a.last], [b.x, b.last])
    assert (a.steps, a.status, a.value) == (b.steps, b.status, b.value)
    for name in a.history.keys() - {"time"}:
        np.testing.assert_array_equal(a.history[name], b.history[name])


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("name", RUNS)
def test_resuming_with_a_larger_budget_is_exact(name, jit, tmp_path):
    path = tmp_path / "run.npz"
    whole = run(name, jit=jit)
    run(name, jit=jit, steps=7, checkpoint=path)
    seen = []
    assert_same(run(name, jit=jit, checkpoint=path, callback=lambda result: seen.append(result.steps)), whole)
    assert seen == [12]  # it did resume, and did not start again
    assert_same(run(name, jit=jit, checkpoint=path), whole)


@pytest.mark.parametrize("name", RUNS)
def test_ctrl_c_saves_and_hands_over_the_result(name, tmp_path):
    def press(result):
        if result.steps == 6:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt) as caught:
        run(name, checkpoint=tmp_path / "run", callback=press)
    assert (caught.value.result.status, caught.value.result.steps) == ("stopped", 6)
    np.testing.assert_array_equal(caught.value.result.x, run(name, steps=6).x)
    assert_same(run(name, checkpoint=tmp_path / "run"), run(name))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("method", [optim.LBFGS(), optim.SGD(), optim.Adam()], ids=repr)
def test_ctrl_c_in_the_first_pass_hands_over_the_start(method):
    calls = []

    def loss(w, X, y):
        if len(X) == 30:
            calls.append("a full pass")
            signal.raise_signal(signal.SIGINT)
        return row_loss(w, X, y)

    with pytest.raises(KeyboardInterrupt) as caught:
        minimize(optim.FiniteSum(loss, X, Y), W0 + 1, method, steps=5, jit=False)
    assert (caught.value.result.status, caught.value.result.steps, len(calls)) == ("stopped", 0, 1)
    np.testing.assert_array_equal(caught.value.result.x, W0 + 1)


def test_early_stopping_resumes_with_its_best_point(tmp_path):
    options = {"validation": optim.LinearSum(losses.logistic, X[:9], Y[:9]), "patience": 4, "batch_size": 10}
    whole = minimize(PROBLEM, W0, optim.SGD(0.3), epochs=50, **options)
    assert whole.status == "stopped"
    minimize(PROBLEM, W0, optim.SGD(0.3), steps=whole.steps - 2, checkpoint=tmp_path / "run", **options)
    assert_same(minimize(PROBLEM, W0, optim.SGD(0.3), epochs=50, checkpoint=tmp_path / "run", **options), whole)


SCRIPT = """
import sys
import numpy as np
import optim
optim.run.checkpoint.INTERVAL = 0  # so that a kill is likely to fall in a save
rng = np.random.default_rng(0)
problem = optim.LinearSum(optim.losses.logistic, rng.normal(size=(50, 4)), rng.integers(2, size=50))
method = optim.Averaged(optim.SGD(0.1))
try:
    result = optim.minimize(problem, np.zeros(4), method, steps=int(sys.argv[2]), checkpoint=sys.argv[1])
except KeyboardInterrupt as interrupt:
    result = interrupt.result
print(result.steps, result.x.tobytes().hex())
"""


def start(path, steps):
    environment = os.environ | {"PYTHONPATH": str(Path(optim.__file__).parents[1])}
    command = [sys.executable, "-c", SCRIPT, path, str(steps)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)


def test_killed_and_interrupted_runs_resume_to_the_same_bits(tmp_path):
    path, reached = tmp_path / "run.npz", 0
    for ending in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        with start(path, 10**12) as process:
            try:
                while not (path.exists() and mg.load(path)["steps"] > reached + 10_000):
                    assert process.poll() is None
                    time.sleep(0.01)
                process.send_signal(ending)
                output = process.communicate(timeout=60)[0]
            finally:
                process.kill()
        reached = mg.load(path)["steps"]
        assert ending == signal.SIGKILL or int(output.split()[0]) == reached
    resumed, fresh = (start(p, reached + 5000).communicate()[0] for p in (path, tmp_path / "fresh.npz"))
    assert resumed == fresh != ""


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"problem": optim.LinearSum(losses.logistic, X, np.append(Y[:-1], 1 - Y[-1]))}, "data"),
        ({"problem": optim.LinearSum(losses.squared, X, Y)}, "loss"),
        ({"problem": optim.LinearSum(losses.logistic, X, Y, penalty=optim.L2(1e-9))}, "penalty"),
        ({"method": optim.SGD(lambda k: 0.1 if k < 3 else 0.2)}, "method"),
        ({"method": optim.SAGA(lambda k: 0.1)}, "method"),
        ({"x0": W0 + 1}, "starting point"),
        ({"seed": 1}, "seed"),
        ({"batch_size": 2}, "batch size"),
        ({"sampling": "order"}, "sampling"),
        ({"steps": 3}, "past the budget"),
    ],
)
def test_checkpoint_of_another_run_is_refused_and_left_alone(change, named, tmp_path):
    path = tmp_path / "run"
    call = {"problem": PROBLEM, "x0": W0, "method": optim.SGD(lambda k: 0.1), "steps": 9, "checkpoint": path}
    minimize(**call)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=named):
        minimize(**call | change)
    assert path.read_bytes() == before


def test_checkpoint_of_a_function_that_raises_outside_its_domain(tmp_path):
    f = lambda x: -mg.log(mg.linalg.cholesky(1 - 100 * x.reshape(1, 1))).sum() - 100 * x
    for steps in (2, 4):
        result = minimize(f, -0.01, optim.SGD(1e-6), steps=steps, checkpoint=tmp_path / "run")
    assert result.x == minimize(f, -0.01, optim.SGD(1e-6), steps=4).x


def test_other_files_are_not_overwritten(tmp_path):
    mg.save(tmp_path / "weights", W0)
    (tmp_path / "notes").write_text("mine")
    for name in ("weights", "notes"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(ValueError, match=name):
            run("saga", checkpoint=tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


def test_path_that_cannot_be_written_fails_before_any_work(tmp_path):
    with pytest.raises(OSError):
        run("saga", checkpoint=tmp_path / "missing" / "run", callback=lambda result: pytest.fail("it ran"))


def test_full_disk_costs_neither_the_run_nor_the_last_checkpoint(tmp_path):
    path, limits = tmp_path / "run", resource.getrlimit(resource.RLIMIT_FSIZE)
    run("saga", steps=7, checkpoint=path)
    fill_disk = lambda result: resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    with contextlib.ExitStack() as stack, pytest.warns(RuntimeWarning, match="was not saved"):
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        result = run("saga", checkpoint=path, callback=fill_disk)
    assert result.steps == 14 and list(tmp_path.iterdir()) == [path] and 7 <= mg.load(path)["steps"] < 14
    assert_same(run("saga", checkpoint=path), result)


def peak_megabytes(job):
    job(True)  # imports and kernels
    tracemalloc.start()
    try:
        job(False)
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("order", "dtype"), [("C", np.float64), ("F", np.float64), ("C", np.int16)])
def test_memory_mapped_data_is_never_copied_whole(order, dtype, tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", dtype, (60_000, 100), order == "F")
    mapped[:, 0] = 1
    mapped[::2, 1] = 1
    y = 2.0 + 3 * mapped[:, 1]

    def job(warm_up):
        rows = slice(100 if warm_up else None)
        problem = optim.LinearSum(losses.squared, np.load(tmp_path / "X.npy", mmap_mode="r")[rows], y[rows])
        result = minimize(problem, np.zeros(100), optim.SGD(), steps=20_000)
        np.testing.assert_allclose(result.x[:2], [2, 3])

    assert peak_megabytes(job) < 20  # of 48 as float64


@pytest.mark.parametrize("iterable", [False, True])
def test_stream_runs_in_constant_memory(iterable):
    def job(warm_up):
        steps = 10_000 if warm_up else 2_000_000
        chunks = (sample(rng, 10_000) for _ in range(steps // 10_000))
        result = minimize(optim.Stream(row_loss, chunks if iterable else sample), W0, optim.SGD(0.01), steps=steps)
        assert result.steps == steps and len(result.history["step"]) <= 101

    assert peak_megabytes(job) < 8  # the rows come to 64
