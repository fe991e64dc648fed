"""A search that is compiled whole does what it does on bare arrays."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optim

T = np.linspace(0, 4, 20)
CURVES = 2 * np.exp(-T) + 0.05 * np.random.default_rng(0).normal(size=(12, 20))


@pytest.mark.parametrize("method", [optim.LevenbergMarquardt(), optim.BFGS()], ids=repr)
def test_the_steps_are_the_same_however_the_run_is_driven(method, tmp_path):
    problem = optim.LeastSquares(lambda p, t, y: p[0] * np.exp(-p[1] * t) - y, T, CURVES[0], penalty=optim.L2(1e-3))
    run = lambda jit=True, **options: optim.minimize(problem, [1, 3], method, bounds=(0, 1.9), jit=jit, **options)
    whole, bare = run(), run(jit=False)
    with pytest.warns(optim.ConvergenceWarning):
        run(steps=2, checkpoint=tmp_path / "run.npz")
    resumed = run(checkpoint=tmp_path / "run.npz")
    assert whole.message == resumed.message and whole.status == bare.status == "converged"
    for name in "step", "passes", "value", "grad_norm", "x":
        assert_array_equal(resumed.history[name], whole.history[name])
        assert_allclose(bare.history[name][:4], whole.history[name][:4], rtol=1e-7)
    for record in 3, [1, 2]:
        watched = run(record=record, callback=lambda result: None)
        assert_array_equal(run(record=record).history["step"], watched.history["step"])


def test_a_series_is_compiled_and_sees_what_each_loss_closes_over():
    backends = []
    for y in CURVES:
        level = float(y.mean())
        result = optim.minimize(lambda w: ((w[0] * T + w[1] - y + level) ** 2).sum(), np.zeros(2))  # noqa: B023
        assert_allclose(result.x, np.polyfit(T, y - level, 1), rtol=1e-6)
        backends.append(result.backend)
    assert backends[0] == "numpy" and backends[-1] == "numba"
