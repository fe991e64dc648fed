"""The choice of backend, and its reason."""

import numpy as np
import pytest
import scipy.sparse

import minigrad as mg
import optim
from optim import SGD, minimize

noise = np.random.default_rng(0)


class Shaken(optim.Rule):
    lr = 0.1

    def update(self, x, g, state, lr, k):
        return x - lr * (g + noise.normal()), state


def bowl(x):
    return x * x


@pytest.mark.parametrize(
    ("call", "backend", "reason"),
    [
        (lambda: minimize(bowl, 1.0, SGD(0.1), steps=5), "numpy", "too little to repay"),
        (lambda: minimize(bowl, 1.0, SGD(0.1), steps=5000), "numba", "eager steps would take about"),
        (lambda: minimize(bowl, 1.0, SGD(0.1), steps=5, jit=True), "numba", "jit=True"),
        (lambda: minimize(bowl, 1.0, SGD(0.1), steps=5, jit=False), "numpy", "jit=False"),
        (lambda: minimize(bowl, 1.0), "numpy", "the search ended before"),
        (lambda: minimize(lambda x: x * x if x > 0 else -x, 1.0, SGD(0.1), steps=1500), "numpy", "cannot be compiled"),
        (lambda: minimize(bowl, 1.0, Shaken(), steps=1500), "numpy", "draws from noise"),
    ],
)
def test_the_result_says_why(call, backend, reason):
    result = call()
    assert result.backend == backend and reason in result.backend_reason


def test_wide_sparse_batches_are_compiled_only_for_a_rule_with_a_sparse_step():
    problem = optim.LinearSum(optim.losses.squared, scipy.sparse.eye_array(64, 20_000), np.ones(64))
    run = lambda method: minimize(problem, np.zeros(20_000), method, steps=600, batch_size=32)
    assert run(SGD(0.1)).backend == "numba"
    assert "sparse rows dense" in run(SGD(0.1, momentum=0.5)).backend_reason


def test_a_long_series_of_short_runs_comes_to_be_compiled():
    results = [minimize(bowl, 1.0, SGD(1e-3), steps=100)]
    for _ in range(9):
        results.append(minimize(bowl, 1.0, SGD(1e-3), steps=100, state=results[-1].state))
    assert (results[0].backend, results[-1].backend) == ("numpy", "numba")
    assert results[-1].x == pytest.approx(0.998**1000)


def test_whatever_differs_between_two_calls_is_seen():
    gain, target, slope = [1.0], mg.State(1.0), [1.0]

    class Geared(SGD):
        def update(self, x, g, state, lr, k):
            return x - lr * gain[0] * g, state

    bent = mg.custom_vjp(lambda x: x * x, lambda g, out, x: (2 * slope[0] * g * x,))
    X = noise.normal(size=(8, 2))
    rows = lambda penalty=None: optim.FiniteSum(lambda w, X: (X @ w - gain[0]) ** 2, X, penalty=penalty)
    calls = [
        lambda: (rows(), SGD(0.1)),
        lambda: (rows(), optim.SAGA(0.1)),
        lambda: (lambda w: ((w - 1) ** 2).sum(), Geared(0.1)),
        lambda: (lambda w: ((w - 1) ** 2).sum(), optim.Clipped(optim.Groups({"*": SGD(0.1, gain[0] / 4)}), 9.0)),
        lambda: (lambda w: ((w - 1) ** 2).sum(), optim.Averaged(SGD(0.1), start=int(gain[0]))),
        lambda: (lambda w: ((w - target.value) ** 2).sum(), SGD(0.1)),
        lambda: (lambda w: bent(w - 1).sum(), SGD(0.1)),
        lambda: (rows(optim.L1(gain[0] / 9)), SGD(0.1)),
        lambda: (rows(optim.L2(gain[0] - 1)), SGD(0.1)),
        lambda: (rows(optim.Box(None, gain[0] / 99)), SGD(0.1)),
    ]
    for gain[0] in (1.0, 2.0):
        target.value = slope[0] = gain[0]
        for call in calls:
            problem, method = call()
            eager, compiled = (minimize(problem, np.zeros(2), method, steps=4, jit=jit) for jit in (False, True))
            np.testing.assert_allclose([*compiled.x, compiled.grad_norm], [*eager.x, eager.grad_norm], rtol=1e-10)


@pytest.mark.parametrize(("width", "backend", "rows"), [(4, "numpy", 300), (20_000, "numba", 32)])
def test_the_work_of_the_loss_decides_the_backend_and_the_blocks_of_a_pass(width, backend, rows):
    seen = []

    def loss(w, X):
        if isinstance(X, np.ndarray):
            seen.append(len(X))
        return mg.tanh(X * w + np.linspace(0, 1, width)).mean(axis=1)

    result = minimize(optim.FiniteSum(loss, noise.normal(size=(300, 1))), 1.0, optim.Adam(), steps=100, record=2)
    assert result.backend == backend
    minimize(result.problem, 1.0, optim.Adam(), steps=1, record=2, jit=False)
    assert max(seen) == rows


def test_a_series_of_short_calls_comes_to_be_compiled_but_a_repeated_call_keeps_its_bits():
    def backends(starts):
        target = len(set(starts))  # so that each series has a loss of its own
        f = lambda x: (x - target) ** 2
        return [minimize(f, start, SGD(0.1), steps=100, record=2).backend for start in starts]

    assert set(backends([1.0] * 6)) == {"numpy"}
    assert backends(np.arange(6.0))[::5] == ["numpy", "numba"]


@pytest.mark.parametrize("method", [optim.Adam, optim.SAGA, lambda lr: optim.Averaged(SGD(lr))])
def test_a_second_call_does_not_trace(method):
    calls = []

    def run(i):
        loss = lambda w, X, y: calls.append(1) or optim.losses.squared(X @ w, y) + 0 * mg.random.normal()
        problem = optim.FiniteSum(loss, noise.normal(size=(30, 2)), noise.normal(size=30), penalty=optim.L2(0.1 + i))
        return minimize(problem, np.full(2, i), method(0.01 + i / 100), steps=5 + i, seed=i, jit=True)

    run(0)
    calls.clear()
    assert run(1).backend == "numba" and not calls


def test_auto_runs_eagerly_what_draws_or_counts():
    rng, count = np.random.default_rng(0), [0]
    drawing = lambda x: (x - (10.0 if rng.random() < 0.1 else 0.0)) ** 2

    def counting(x):
        count[0] += 1
        return (x - count[0] % 2) ** 2

    for f, mean in (drawing, 1), (counting, 0.5):
        result = minimize(f, 0.0, optim.Averaged(SGD(0.1)), steps=600, record=2)
        assert result.backend == "numpy" and result.x == pytest.approx(mean, rel=0.3)


def test_auto_hides_no_error_of_ours(monkeypatch):
    monkeypatch.setattr("optim.run.executors._flat", lambda draws: draws.missing)
    with pytest.raises(AttributeError, match="missing"):
        minimize(bowl, 1.0, SGD(0.1), steps=5000)


@pytest.mark.parametrize("method", [SGD(0.3), optim.GD(0.3)], ids=repr)
def test_detect_anomaly_names_the_op_in_a_run_that_would_be_compiled(method):
    with mg.detect_anomaly(), pytest.raises(FloatingPointError, match="result of sqrt"):
        minimize(optim.FiniteSum(lambda x, a: mg.sqrt(a * x), [1.0, 2.0]), 1.0, method, steps=50, jit=True)


def test_a_parameter_that_a_branch_leaves_unused_moves_alike_on_both_backends():
    loss = lambda p, y: mg.cond(y[0] > 0, lambda: (p["a"] - y) ** 2, lambda: (p["b"] - y) ** 2)
    problem, options = optim.FiniteSum(loss, [1.0, -1.0, -2.0]), {"steps": 7, "batch_size": 1, "record": 2}
    eager, compiled = (
        minimize(problem, {"a": 0.0, "b": 0.0}, optim.Adam(0.1), jit=j, **options) for j in (False, True)
    )
    assert compiled.x == pytest.approx(eager.x)
