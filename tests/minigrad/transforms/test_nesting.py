"""Seeded random nests of loops, branches and checkpoints, with States and draws: compiled against eager."""

import os

import numpy as np
import pytest

import minigrad as mg

SEEDS = range(int(os.environ.get("MINIGRAD_PROGRAMS", 8)))
X, W = np.array([0.3, -0.7, 1.1]), np.array([[0.5, -1.0, 0.2], [0.3, 0.8, -0.6], [-0.4, 0.1, 0.9]])


def random_function(rng, depth, count, total, may_write=True):
    """A function of x and w that gives a vector like x."""

    def write(x, w):
        count.value += 1
        total.value = 0.5 * total.value + x
        return x + 0.1 * mg.sin(count.value)

    leaves = [
        lambda x, w: mg.tanh(w @ x),
        lambda x, w: x * mg.random.uniform(3, np.float64) + w[mg.random.integers(3)],
        lambda x, w: mg.sin(x + total.value) * x[::-1],
        lambda x, w: mg.cos(w).sum(0),
    ] + [write] * may_write
    if not depth:
        return leaves[rng.integers(len(leaves))]
    f, g = (random_function(rng, depth - 1, count, total, may_write) for _ in range(2))
    pure = random_function(rng, depth - 1, count, total, may_write=False)
    turns, reverse = int(rng.integers(4)), bool(rng.integers(2))

    def scan(x, w):
        last, ys = mg.scan(lambda c, row: (f(c * row, w), g(c, w)), x, w[:turns], reverse=reverse)
        return mg.tanh(last + (ys * w[:turns]).sum(0))

    def while_loop(x, w):
        test = lambda c: (c[0] < turns) & (c[1][0] < 0.8)
        return mg.while_loop(test, lambda c: (c[0] + 1, f(c[1], w)), (0, x), max_steps=3)[1]

    nests = [
        scan,
        while_loop,
        lambda x, w: mg.cond(x[1] > 0, f, lambda x, w: g(-x, w), x, w),
        lambda x, w: g(mg.checkpoint(f)(x, w), w),
        lambda x, w: mg.vmap(lambda row: pure(row * x, w))(w).mean(0) + g(x, w),
        lambda x, w: f(x, w) + mg.tanh(mg.grad(lambda x: mg.sin(g(x, w)).sum())(x)),
    ]
    return nests[rng.integers(len(nests))]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_nest(seed):
    count, total = mg.State(0), mg.State(np.zeros(3))
    f = random_function(np.random.default_rng(seed), 2 + seed % 2, count, total)
    reverse = lambda f: mg.value_and_grad(lambda x, w: mg.sin(f(x, w)).sum(), (0, 1))
    forward = lambda f: lambda x, w: mg.jvp(f, (x, w), (x, w))

    def outcome(g):
        count.value, total.value = 0, X
        mg.random.seed(seed)
        return [g(X, W), g(-X, W), count.value, total.value, mg.random.uniform()]

    for mode in [reverse, forward]:
        expected = outcome(mode(f))
        compiled = mg.jit(mode(f)) if seed % 4 < 2 else mode(mg.jit(f))
        mg.tree_map(lambda a, b: np.testing.assert_allclose(a, b, 1e-9, 1e-9), outcome(compiled), expected)


def test_vmap_refuses_numpys_generators_and_leaves_them_where_they_were():
    rng = np.random.default_rng(0)
    with pytest.raises(mg.TraceError, match="mg.random"):
        mg.vmap(lambda x: x + rng.normal())(np.zeros(3))
    assert rng.normal() == np.random.default_rng(0).normal()


@pytest.mark.parametrize(
    "loop",
    [
        lambda body, x: mg.scan(lambda x, _: (body(x), None), x, length=3)[0],
        lambda body, x: mg.while_loop(lambda x: x < 2, body, x),
        lambda body, x: mg.cond(x > 0, body, body, x),
    ],
)
def test_a_traced_body_cannot_draw_from_a_generator_that_was_made_outside_it(loop):
    def f(x):
        rng = np.random.default_rng(0)
        return loop(lambda x: x + rng.random(), x)

    with pytest.raises(mg.TraceError, match="mg.random"):
        mg.jit(f)(0.0)
