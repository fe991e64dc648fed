"""`mg.random`: the generator against its published answers, the laws of the draws, and the rules of the stream."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats

import minigrad as mg
from minigrad.core.tensor import bind
from minigrad.extend import Loop, require, sandbox
from minigrad.ops.threefry import THREEFRY

N = 40_000
LEVEL = 1e-4  # of each statistical test; the seeds are fixed


@pytest.fixture(autouse=True)
def seeded():
    mg.random.seed(0)


def draws(f, *args):
    """What f gives from the start of the stream, and the draw that follows it."""
    mg.random.seed(1)
    return mg.tree_map(np.asarray, (f(*args), mg.random.uniform(2)))


def assert_independent_uniform(rows):
    """Each column is uniform over the rows, and unrelated to the next row and the next column."""
    rows = np.asarray(rows, float)
    assert stats.kstest(rows.ravel(), "uniform").pvalue > LEVEL
    for a, b in [(rows[1:], rows[:-1]), (rows[:, 1:], rows[:, :-1]), (rows[1:, 1:], rows[:-1, :-1])]:
        table = np.histogram2d(a.ravel(), b.ravel(), 4, [[0, 1], [0, 1]])[0]
        assert stats.chi2_contingency(table).pvalue > LEVEL


@pytest.mark.parametrize("size", [(), (19,)])
@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [  # the known answers of Random123 for threefry2x32 with 20 rounds
        (0, 0, 0x6B200159_99BA4EFE),
        (2**64 - 1, 2**64 - 1, 0x1CB996FC_BB002BE7),
        (0x13198A2E_03707344, 0x243F6A88_85A308D3, 0xC4923A9C_483DF7A0),
    ],
)
def test_the_generator_is_threefry(key, counter, expected, size, run):
    args = np.uint64(key), np.full(size, counter, np.uint64), np.uint64(0)
    forms = lambda *args: [bind(THREEFRY, *map(mg.stop_gradient, args), dtype=np.dtype(kind)) for kind in "Qdf"]
    bits, double, single = map(np.asarray, run(forms)(*args))
    assert bits.shape == size and np.all(bits == expected)
    assert np.all(double == (expected >> 11) / 2**53) and np.all(single == (expected >> 40) / 2**24)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_uniform_and_normal_follow_their_laws(dtype, run):
    u, z = map(np.asarray, run(lambda: (mg.random.uniform((100, 400), dtype), mg.random.normal(N, dtype)))())
    assert u.dtype == z.dtype == dtype and u.min() >= 0 and u.max() < 1
    assert_independent_uniform(u)
    assert_independent_uniform(special.ndtr(z).reshape(-1, 8))
    assert stats.binomtest(int(np.sum(abs(z) > 3)), N, 2 * special.ndtr(-3)).pvalue > LEVEL


def test_discrete_draws_follow_their_laws(run):
    p, logits = np.array([0, 0.03, 0.7, 1]), np.array([-np.inf, 1001, 1002, -np.inf, 1000, -np.inf], np.float32)

    def f(p, n, logits):
        return mg.random.bernoulli(p, (N, 4)), mg.random.integers(n, N), mg.random.categorical(logits)

    coins, dice, picks = map(np.asarray, run(f)(p, 7, np.tile(logits, (N, 1))))
    assert (coins.dtype, dice.dtype, picks.dtype, picks.shape) == (bool, np.int64, np.int64, (N,))
    assert all(stats.binomtest(int(k), N, q).pvalue > LEVEL for k, q in zip(coins.sum(0), p))
    assert len(np.bincount(dice)) == 7 and stats.chisquare(np.bincount(dice)).pvalue > LEVEL
    counts = np.bincount(picks, minlength=6)
    assert counts[[0, 3, 5]].sum() == 0
    assert stats.chisquare(counts[[1, 2, 4]], N * special.softmax([1, 2, 0])).pvalue > LEVEL


@pytest.mark.parametrize("shape", [(), (2,), (3, 5, 7), (257, 2), (3, 300)])
def test_kernels_and_numpy_give_the_same_bits(shape):
    f = lambda: (mg.random.uniform(shape), mg.random.uniform(shape, np.float64), mg.random.integers(2**62, shape))
    with mg.detect_anomaly():  # where every op runs in NumPy
        expected = draws(f)
    for g in [f, mg.jit(f)]:
        mg.tree_map(np.testing.assert_array_equal, draws(g), expected)


def test_defaults_and_empty_shapes(run):
    f = lambda: (mg.random.normal(), mg.random.uniform((0, 3)), mg.random.bernoulli([0.5, 1]), mg.random.integers(1))
    found = [(y.shape, y.dtype) for y in run(f)()]
    assert found == [((), np.float32), ((0, 3), np.float32), ((2,), bool), ((), np.int64)]


@pytest.mark.parametrize(
    ("f", "x", "error", "message"),
    [
        (mg.random.bernoulli, 1.5, ValueError, "between 0 and 1"),
        (mg.random.bernoulli, np.nan, ValueError, "between 0 and 1"),
        (lambda p: mg.random.bernoulli(p, 3), np.ones(2), ValueError, "does not broadcast"),
        (mg.random.integers, 0, ValueError, "n from 1"),
        (lambda x: mg.random.integers(1, 6), 0, ValueError, r"1 \+ integers\(5\)"),
        (lambda x: mg.random.integers(-3, 4), 0, ValueError, "no lower bound"),
        (mg.random.integers, 2.5, TypeError, "integer n"),
        (mg.random.categorical, np.array([-np.inf, -np.inf]), ValueError, "finite logit"),
        (mg.random.categorical, np.array([0, np.nan]), ValueError, "finite logit"),
        (mg.random.categorical, 1.0, ValueError, "last axis"),
        (lambda x: mg.random.normal(-1), 0, ValueError, "negative"),
        (lambda x: mg.random.uniform(2, int), 0, TypeError, "float32 or float64"),
    ],
)
def test_bad_arguments_are_named(f, x, error, message, run):
    with pytest.raises(error, match=message):
        run(f)(x)


def in_a_scan(x, reverse=False):
    return mg.scan(lambda c, row: (c * mg.random.uniform(3), row + mg.random.uniform()), x, x, reverse=reverse)


PROGRAMS = {
    "draws": lambda x: (mg.random.uniform(3) * x, mg.random.normal((2, 3)), mg.random.categorical(x)),
    "scan": in_a_scan,
    "reverse scan": lambda x: in_a_scan(x, reverse=True),
    "vmap": mg.vmap(lambda row: row * mg.random.uniform(2) + mg.random.integers(9)),
    "vmap of scan": lambda x: mg.vmap(in_a_scan)(mg.stack([x, x])),
    "scan of vmap": lambda x: mg.scan(lambda c, _: (mg.vmap(lambda v: v + mg.random.uniform())(c), c), x, length=2),
    "grad of scan": mg.grad(lambda x: in_a_scan(x)[0].sum()),
    "hessian of scan": mg.hessian(lambda x: (in_a_scan(x)[0] ** 2).sum()),
    "an unused draw": lambda x: [mg.random.uniform(), mg.random.uniform()][1],
    "loops that draw nothing": lambda x: (mg.scan(lambda c, v: (c, v), 0.0, x), mg.vmap(mg.exp)(x)),
}


@pytest.mark.parametrize("f", PROGRAMS.values(), ids=PROGRAMS)
def test_eager_and_compiled_draw_the_same(f, same):
    twice = lambda f: lambda x: (f(x), f(x))
    x = np.array([1.0, 2.0, 3.0])
    for compiled in [twice(mg.jit(f)), mg.jit(twice(mg.jit(f)))]:
        same(draws(compiled, x), draws(twice(f), x))


@pytest.mark.parametrize(
    ("f", "positions"),
    [
        (lambda x: mg.random.normal(5), 1),
        (lambda x: mg.random.categorical(x), 1),
        (in_a_scan, 1),
        (mg.vmap(mg.exp), 1),
        (lambda x: mg.scan(lambda c, v: (c, mg.random.uniform()), 0.0, x[:0]), 1),
        (mg.hessian(lambda x: in_a_scan(x)[0].sum()), 1),
        (mg.jacfwd(mg.jit(mg.exp)), 0),
    ],
)
def test_positions_in_the_stream(f, positions, run):
    expected = draws(lambda: [mg.random.uniform() for _ in range(positions)])[1]
    np.testing.assert_array_equal(draws(run(f), np.ones(3))[1], expected)


def test_steps_turns_and_rows_are_independent(run):
    draw = lambda *ignored: mg.random.uniform(16)
    step = run(draw)
    assert_independent_uniform([np.asarray(step()) for _ in range(300)])
    assert_independent_uniform(run(lambda: mg.scan(lambda c, _: (c, draw()), None, length=300)[1])())
    assert_independent_uniform(run(mg.vmap(draw))(np.zeros(300)))
    nested = mg.vmap(lambda x: mg.scan(lambda c, _: (c, mg.stack([draw(), draw()])), None, length=10)[1])
    values = np.asarray(run(nested)(np.zeros(20))).reshape(-1, 16)
    assert len(np.unique(values, axis=0)) == 400
    assert_independent_uniform(values)


def test_neighbouring_seeds_are_independent():
    assert_independent_uniform([(mg.random.seed(n), mg.random.uniform(16).numpy())[1] for n in range(300)])


def test_a_derivative_sees_the_draws_of_its_forward_pass(run, same):
    noisy = lambda x: mg.scan(lambda c, _: (c * mg.random.uniform(3, np.float64), None), x, length=2)[0]
    x, w = np.array([1.0, 2.0, 3.0]), mg.Tensor(np.ones(3), requires_grad=True)
    for f in [noisy, mg.jit(noisy)]:
        y, slope = run(lambda x, f=f: mg.jvp(f, (x,), (x,)))(x)
        same(slope, y)
        value, g = run(mg.value_and_grad(lambda x, f=f: f(x).sum()))(x)
        same(g @ x, value)
        for jacobian in [mg.jacfwd, mg.jacrev]:
            matrix, y = run(jacobian(lambda x, f=f: (f(x).sum(),) * 2, has_aux=True))(x)
            same(matrix @ x, y)
    y = run(noisy)(w)
    mg.random.uniform()
    y.sum().backward()
    same(w.grad, y)
    mg.check_grads(lambda x: mg.sin(run(noisy)(x)), (x,), order=1)


def test_a_failed_call_leaves_the_stream_alone():
    def fail():
        with pytest.raises(ValueError, match="positive"):
            mg.jit(lambda x: require(x + mg.random.uniform(), x > 0, "positive"))(-1.0)

    np.testing.assert_array_equal(draws(fail)[1], draws(lambda: None)[1])


@pytest.mark.parametrize("transform", [mg.jit, mg.vmap, lambda f: lambda x: mg.scan(lambda c, v: (c, f(v)), 0.0, x)])
def test_seed_is_refused_inside(transform):
    with pytest.raises(mg.TraceError, match="seed"):
        transform(lambda x: mg.random.seed(0))(np.ones(2))


def test_threads_never_get_the_same_draw():
    step, found = mg.jit(lambda: mg.random.uniform((), np.float64)), []
    threads = [threading.Thread(target=lambda: found.extend([float(step()) for _ in range(200)])) for _ in range(4)]
    step()
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(set(found)) == 800


def assert_counts_follow(x, probabilities):
    """Pearson's test, with the rare values in one bin."""
    counts, expected = np.bincount(np.ravel(x), minlength=len(probabilities)), np.size(x) * np.asarray(probabilities)
    assert len(counts) == len(expected) and not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > LEVEL


@pytest.mark.parametrize(
    "draw, law",
    [
        (lambda: mg.random.exponential(N), stats.expon()),
        (lambda: mg.random.gumbel(N), stats.gumbel_r()),
        (lambda: mg.random.gamma(0.05, N), stats.gamma(0.05)),
        (lambda: mg.random.gamma(np.full(N, 1e4)), stats.gamma(1e4)),
        (lambda: mg.random.beta(0.02, np.full(N, 3)), stats.beta(0.02, 3)),
    ],
)
def test_continuous_draws_follow_their_laws(draw, law, same):
    assert stats.kstest(draw().numpy(), law.cdf).pvalue > LEVEL
    same(draws(mg.jit(draw)), draws(draw))


def test_a_poisson_draw_is_the_quantile_of_a_uniform_one(run):
    rates = np.geomspace(1e-3, 1e5, 2000)
    u = draws(mg.random.uniform, 2000, np.float64)[0]
    np.testing.assert_array_equal(draws(run(mg.random.poisson), rates)[0], stats.poisson.ppf(u, rates))
    assert not mg.random.poisson(0, 99).any() and abs(mg.random.poisson(1e15).item() - 1e15) < 2e8


def test_draws_have_derivatives_in_their_parameters():
    means = lambda a: mg.random.gamma(a, N).mean() + mg.random.beta(a, 3.0, N).mean()
    np.testing.assert_allclose(mg.grad(means)(2.0), 1 + 3 / 25, rtol=0.01)
    mg.check_grads(lambda a, b: (mg.random.gamma(a), mg.random.beta(a, b)), (np.array([0.4, 7.0]), 2.0))


def test_permutations_and_choices_follow_their_laws(run):
    p, many = np.array([0.5, 0, 0.3, 0.2]), lambda f: run(mg.vmap(lambda _: f()))(np.zeros(6000))
    orders = many(lambda: mg.random.permutation(3))
    assert_counts_follow(orders[:, 0] * 3 + orders[:, 1], (1 - np.eye(3)).ravel() / 6)
    assert_counts_follow(run(lambda: mg.random.choice(4, (9, 999), p))(), p)
    assert_counts_follow(run(lambda: mg.random.choice(np.array([2, 0]), N))(), [0.5, 0, 0.5])
    pairs = many(lambda: mg.random.choice(4, 2, p, replace=False))
    assert_counts_follow(pairs[:, 0] * 4 + pairs[:, 1], (np.outer(p / (1 - p), p) * (1 - np.eye(4))).ravel())
    assert sorted(mg.random.choice(9, 9, replace=False).tolist()) == list(range(9))


@pytest.mark.parametrize(
    "call",
    ["gamma(0)", "beta(1, -1)", "poisson(-1)", "permutation(-1)", "choice(0)", "choice(2, 3, replace=False)"]
    + ["choice(2, p=[0.5, 0.6])", "choice(2, p=[1])", "choice(2, 2, [1, 0], False)", "gamma([1, 2], 3)"],
)
def test_impossible_draws_are_refused(call):
    with pytest.raises(ValueError):
        eval(call, vars(mg.random).copy())


FORKS = """
import os
import minigrad as mg
def in_workers():
    for _ in range(2):
        if not os.fork():
            os.write(1, f"{mg.random.integers(2**62).item()} ".encode())
            os._exit(0)
        os.wait()
mg.random.uniform()
in_workers()
mg.random.seed(0)
in_workers()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_workers_draw_apart_unless_seeded():
    found = subprocess.check_output([sys.executable, "-c", FORKS], cwd=Path(mg.__file__).parents[1]).split()
    assert found[0] != found[1] and found[2] == found[3]


def test_a_key_decides_the_draws_of_a_sandbox(run, same):
    def keyed(seed, k):
        with sandbox((seed, k)) as box:
            y = mg.random.uniform(16)
        assert box.drew
        return y

    rows, following = draws(lambda f=run(keyed): [f(k % 2, k // 2) for k in range(200)])  # noqa: B008
    assert_independent_uniform(rows)
    same(rows[7], keyed(1, 3))
    same(following, draws(lambda: None)[1])


def test_a_solver_loop_must_key_its_draws():
    with pytest.raises(mg.TraceError, match="must be pure"):
        Loop(lambda total, x, fixed: total + mg.random.uniform(), 0.0, np.ones(1))
