"""The choice of backend, and its reason."""

import numpy as np
import pytest
import scipy.sparse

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
        (lambda: minimize(bowl, 1.0, Shaken(), steps=1500), "numpy", "random numbers of its own"),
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
