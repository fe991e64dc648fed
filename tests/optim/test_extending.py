"""A new kind of problem and a new gradient estimate, each whole in one place outside the package."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pytest

import minigrad as mg
import optim

rng = np.random.default_rng(0)
X = rng.normal(size=(12, 3))
Y = X @ [1.0, -2.0, 0.5] + rng.normal(size=12)
W0 = np.zeros(3)


class Pairs(optim.Problem):
    """The mean over all pairs of rows of ½((xᵢ − xⱼ)·w − (yᵢ − yⱼ))². Steps draw pairs, which are never all formed."""

    def __init__(self, X, y):
        self.X, self.y, self.n = X, y, len(y) * (len(y) - 1) // 2

    @staticmethod
    def total(w, batch):
        return optim.losses.squared(batch[0] @ w, batch[1]).sum()

    def differences(self, i, j):
        return self.X[i] - self.X[j], self.y[i] - self.y[j]

    def blocks(self, rows=None):
        for i in range(1, len(self.y)):
            yield self.differences(i, np.arange(i))

    def batch_size(self, asked, default):
        return asked or default

    def source(self, x, batch_size, sampling, seed):
        return PairSource(self, batch_size, seed)

    def default_method(self, objective, batch_size):
        return optim.Averaged(optim.SGD(0.02)) if batch_size else optim.Newton()


class PairSource(optim.Source):
    def __init__(self, problem, batch_size, seed):
        super().__init__(batch_size)
        self.problem, self.seed = problem, seed

    def pairs(self, k):
        rng, n = np.random.default_rng([self.seed, k]), len(self.problem.y)
        i = rng.integers(n, size=self.batch_size)
        return i, (i + rng.integers(1, n, size=self.batch_size)) % n

    def draw(self, start, count, compiled=False):
        i, j = np.stack([self.pairs(k) for k in range(start, start + count)], axis=1)
        return count, {"batch": self.problem.differences(i, j)}


@dataclass(frozen=True)
class SARAH(optim.Rule):
    """v ← ∇fⱼ(x) − ∇fⱼ(previous x) + v, from a full gradient every `period` steps (Nguyen et al., 2017)."""

    lr: float = 0.03
    period: int = 10
    gradients_per_row = 2

    def first_memory(self, x):
        return {"previous": x, "v": [np.zeros_like(leaf) for leaf in x]}

    def renewal_period(self, n, batch_size):
        return self.period

    def renew(self, x, gradient, memory):
        return {"previous": x, "v": gradient}

    def estimate(self, x, rows, memory):
        v = [new - old + v for new, old, v in zip(rows.gradient(x), rows.gradient(memory["previous"]), memory["v"])]
        return v, {"previous": x, "v": v}

    def update(self, x, g, state, lr, k):
        return x - lr * g, state


PAIRS = Pairs(X, Y)
ALL = PAIRS.differences(*np.transpose(list(combinations(range(12), 2))))
OPTIMUM = np.linalg.lstsq(X - X.mean(axis=0), Y)[0]  # differences see no intercept


def gradient(w, A, y):
    return A.T @ (A @ w - y) / len(y)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("method", [None, optim.LBFGS(), optim.GD(), optim.GD(0.2)], ids=repr)
def test_full_batch_methods_solve_the_new_problem(method, jit):
    result = optim.minimize(PAIRS, W0, method, jit=jit, tol=1e-6)
    assert result.status == "converged" and result.value == pytest.approx(PAIRS(OPTIMUM))
    np.testing.assert_allclose(result.x, OPTIMUM, atol=1e-5)


@pytest.mark.parametrize("jit", [False, True])
def test_the_new_estimate_on_the_new_problem_follows_its_formula(jit):
    result = optim.minimize(PAIRS, W0, SARAH(), steps=25, batch_size=3, seed=4, jit=jit)
    w, source = W0, PairSource(PAIRS, 3, seed=4)
    for k in range(25):
        if k % 10 == 0:
            previous, v = w, gradient(w, *ALL)
        batch = PAIRS.differences(*source.pairs(k))
        v, previous = gradient(w, *batch) - gradient(previous, *batch) + v, w
        w = w - 0.03 * v
    assert result.backend == ("numba" if jit else "numpy")
    np.testing.assert_allclose(result.x, w, rtol=1e-11)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("problem", "method"),
    [(PAIRS, None), (PAIRS, SARAH()), (optim.LinearSum(optim.losses.squared, X, Y), optim.Averaged(SARAH()))],
)
def test_both_go_through_a_checkpoint(problem, method, jit, tmp_path):
    run = lambda steps, **more: optim.minimize(problem, W0, method, steps=steps, batch_size=2, jit=jit, **more)
    run(13, checkpoint=tmp_path / "run")
    seen = []
    resumed = run(40, checkpoint=tmp_path / "run", callback=lambda so_far: seen.append(so_far.steps))
    assert min(seen) >= 13
    np.testing.assert_array_equal(resumed.x, run(40).x)


def test_a_checkpoint_knows_the_new_problem_by_its_data_and_the_memory_by_its_names(tmp_path):
    call = {"x0": W0, "method": SARAH(), "steps": 3, "checkpoint": tmp_path / "run"}
    optim.minimize(PAIRS, **call)
    assert mg.load(tmp_path / "run")["run"]["arrays"].keys() == {"method.x.0", "memory.previous.0", "memory.v.0"}
    with pytest.raises(ValueError, match="another data"):
        optim.minimize(Pairs(X, Y[::-1]), **call)


def test_the_new_estimate_reaches_the_optimum_and_counts_its_passes():
    result = optim.minimize(optim.LinearSum(optim.losses.squared, X, Y), W0, SARAH(0.1), steps=2000, batch_size=3)
    np.testing.assert_allclose(result.x, np.linalg.lstsq(X, Y)[0], rtol=1e-8)
    assert result.history["passes"][-1] == 2 * 2000 * 3 / 12 + 200
