"""Seeded random loops and branches on a few numbers, which become one function, against NumPy and eager code.

MINIGRAD_PROGRAMS=5000 runs so many instead of the usual few.
"""

import os

import numpy as np
import pytest

import minigrad as mg

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
PROGRAMS = int(os.environ.get("MINIGRAD_PROGRAMS", 0))


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def calls(f, *args):
    """The names of the kernels that a compiled function calls, without their numbers."""
    lines = mg.jit(f).source(*args).split("bytes.\n")[1].splitlines()
    return [line.removeprefix("#").strip().split("(")[0].rstrip("_0123456789") for line in lines]


def random_step(rng, shape, depth=0):
    """A function of a matrix of this shape and a vector, that gives another such matrix."""
    (m, n), axis, flag = shape, int(rng.integers(2)), pick(rng, True, False)
    left, right = rng.normal(size=(m, m)) / m, rng.normal(size=(n, n)) / n
    bend = pick(rng, np.tanh, np.sin, np.arctan, lambda x: np.exp(-x * x), lambda x: np.log1p(x * x), np.negative)
    rows, narrow = rng.integers(-m, m, pick(rng, 1, 3)), pick(rng, np.float32, np.int32, np.int8, bool)
    inner = [random_step(rng, shape, depth + 1) for _ in range(2 * (depth < 2))]
    as_tensor = lambda x: x if isinstance(x, mg.Tensor) else mg.Tensor(x)
    gram = lambda x: x.T @ x / m + np.eye(n)
    row = lambda v: np.floor(abs(v[0]) * 7.77).astype(int) % m

    def triangular(x, v):
        factor = np.linalg.cholesky(gram(x))
        return mg.linalg.solve_triangular(factor if flag else factor.T, x.T, lower=flag).T

    def while_loop(x, v):
        body = lambda c: (np.tanh(inner[0](c[0], v)), c[1] + 0.4 + abs(c[0]).mean())
        return mg.while_loop(lambda c: c[1] < 1.3, body, (x, v[0] ** 2), max_steps=9)[0]

    def scan(x, v):
        last, ys = mg.scan(lambda c, y: ((c := np.tanh(inner[0](c, v) + y)), c[-1]), x, v[:3], reverse=flag)
        return last + ys[0]

    nested = [
        while_loop,
        scan,
        lambda x, v: mg.cond(v[-1] > 0, *inner, x, v),
        lambda x, v: mg.cond(v[0] > 0, lambda: as_tensor(x).at[row(v)].set(bend(v)), lambda: x),
    ]
    return pick(
        rng,
        lambda x, v: bend(x) * v,
        lambda x, v: left @ x + x @ right.T,
        lambda x, v: x - np.outer(x @ v, v) / n,
        lambda x, v: x @ (x.T @ x) / (m * n),
        lambda x, v: x * bend(x).mean(axis, keepdims=True) + bend(x).mean(1 - axis, keepdims=True) + x.mean(),
        lambda x, v: x - (x + np.sin(np.arange(m * n)).reshape(shape)).max(axis, keepdims=True),
        lambda x, v: np.where(x > 0.123, np.sqrt(x), v),
        lambda x, v: x + np.floor(np.tanh(x) * 3.21 + 4.0123).astype(narrow).sum(axis, keepdims=True) / (m * n),
        lambda x, v: x[::-1, ::-1] + x.T.reshape(shape),
        lambda x, v: np.concatenate([bend(x[:, n // 2 :]), x[:, : n // 2]], 1),
        lambda x, v: np.cumsum(x, axis) / shape[axis],
        lambda x, v: x + np.eye(m, n) * v,
        lambda x, v: getattr(as_tensor(x).at[rows], "add" if flag else "set")(bend(x[rows[::-1]])),
        lambda x, v: as_tensor(x).at[row(v)].add(as_tensor(x)[row(-2 * v)]),
        lambda x, v: np.linalg.solve(gram(x)[::-1] + right / 3, x.T).T,
        lambda x, v: x + np.linalg.slogdet(np.roll(gram(x), 1, 0))[int(flag)] / n,
        lambda x, v: x + np.linalg.solve(np.stack([gram(x), gram(bend(x))]), v[:, None]).sum(0).T,
        lambda x, v: x + np.sort(v),
        triangular,
        *nested * 2 * bool(inner),
    )


def random_loop(seed):
    rng = np.random.default_rng(seed)
    shape = pick(rng, 1, 2, 3, 4, 5, 8, 19, 60), pick(rng, 1, 2, 3, 4, 7, 9)
    steps = [random_step(rng, shape) for _ in range(2)]

    def body(x, v):
        for step in steps:
            x = np.tanh(step(x, v))
        return x / 2, x.sum(0)

    return lambda x, vs: mg.scan(body, x, vs), [rng.normal(size=shape), rng.normal(size=(6, shape[1]))]


@pytest.fixture
def always_inlined(monkeypatch):
    monkeypatch.setattr("minigrad.compiler.schedule.inlining.LEAST_SAVING", 1)


def assert_close(got, expected):
    check = lambda a, b: np.testing.assert_allclose(a, np.asarray(b), rtol=1e-8, atol=1e-10, strict=True)
    mg.tree_map(check, got, expected)


@pytest.mark.parametrize("seed", range(PROGRAMS or 10))
def test_values_and_gradients(seed, always_inlined):
    f, args = random_loop(seed)

    def both(*xs):
        ys, pullback = mg.vjp(f, *xs)
        return ys, pullback(mg.tree_map(np.cos, ys))

    assert_close(mg.jit(both)(*args), both(*args))


def test_nested_loops_with_a_solve_are_one_function():
    def newton(x):
        def step(x):
            move = np.linalg.solve(np.diag(np.exp(x)) + 1, np.exp(x) + x.sum() - 3)
            return x - mg.while_loop(lambda move: abs(move).max() > 1, lambda move: move / 2, move)

        return mg.while_loop(lambda x: abs(np.exp(x) + x.sum() - 3).max() > 1e-12, step, x)

    start = np.array([3.0, -2.0, 0.5])
    assert calls(newton, start).count("inlined") == 1
    assert not {"open_while", "only_if", "dgetrf"} & set(calls(newton, start))
    x = mg.jit(newton)(start)
    np.testing.assert_allclose(np.exp(x) + x.sum(), 3)


def test_another_length_or_number_compiles_nothing():
    def functions(length, rate):
        f = mg.grad(lambda x, ys: mg.scan(lambda x, y: (np.sin(rate * x + y), None), x, ys)[0].sum())
        assert calls(f, np.ones(2), np.ones((length, 2))).count("inlined") == 2
        return mg.jit(f).source(np.ones(2), np.ones((length, 2))).split("# The calls")[0]

    assert functions(300, 0.3) == functions(5001, 0.7)


@pytest.mark.parametrize(
    "fail, error",
    [
        (lambda x, i: x + np.linalg.solve(np.eye(2) * (70 - i), x), np.linalg.LinAlgError),
        (lambda x, i: x + np.linalg.cholesky(np.eye(2) * (70 - i))[0], np.linalg.LinAlgError),
        (lambda x, i: x + x[i // 35], IndexError),
        (lambda x, i: x.at[-1 - i // 35].set(1), IndexError),
    ],
)
def test_errors_leave_the_function(fail, error):
    f = lambda x, steps: mg.scan(lambda x, i: (fail(x, i), None), x, steps)[0]
    assert "inlined" in calls(f, np.ones(2), np.arange(200) % 70)
    assert_close(mg.jit(f)(np.ones(2), np.arange(200) % 70), f(mg.Tensor(np.ones(2)), np.arange(200) % 70))
    with pytest.raises(error):
        mg.jit(f)(np.ones(2), np.arange(200))


def test_a_branch_updates_a_large_array_in_place():
    def f(x, values):
        step = lambda x, i: (mg.cond(values[i] > 0, lambda: x.at[i].set(values[i]), lambda: x), None)
        return mg.scan(step, x, np.arange(len(values)))[0]

    x, values = np.zeros(50_000), np.sin(np.arange(500))
    assert calls(f, x, values) == ["loop", "inlined"]  # one copy, and a function that only holds small steps
    np.testing.assert_array_equal(mg.jit(f)(x, values), np.pad(np.maximum(values, 0), (0, 49_500)))


@pytest.mark.parametrize("seed", range(PROGRAMS or 3))
def test_a_loop_without_a_carry_shares_its_iterations(seed, always_inlined, monkeypatch):
    monkeypatch.setattr("minigrad.compiler.schedule.pieces.SHARED_WORK", 1)
    monkeypatch.setattr("minigrad.compiler.schedule.pieces.ITERATION_WORK", 1)
    f, (x, vs) = random_loop(1000 + seed)
    xs = x * np.linspace(-1, 1, 2 + seed * 17 % 23)[:, None, None] + 0.1
    each = lambda xs: mg.scan(lambda _, x: (None, f(x, vs[:2])), None, xs, reverse=seed % 2)[1]
    assert f"in {min(len(xs), 16)} pieces:" in calls(each, xs)
    assert_close(mg.jit(each)(xs), each(xs))


def _halve(x, w):
    body = lambda x: np.tanh(x @ w) * 0.8 if x.ndim else mg.cond(x > 2, lambda: x - 1.5, lambda: x * w[0, 0])
    return mg.while_loop(lambda x: abs(x).max() > 0.1, body, x, max_steps=40)


@pytest.mark.parametrize("shape", [(37,), (5, 3), (33, 40)], ids=["across lanes", "one by one", "a shared matrix"])
def test_examples_whose_loops_differ_in_length(shape):
    rng, n = np.random.default_rng(0), shape[-1]
    xs, w = 3 * rng.normal(size=shape), 0.6 * np.eye(n) + rng.normal(size=(n, n)) / (9 * n)
    one = lambda x, w: np.sum(_halve(x, w) ** 2)
    each = [mg.value_and_grad(one, (0, 1))(x, w) for x in xs]
    expected = mg.tree_map(lambda *parts: np.stack(parts), *each)
    batched = mg.vmap(mg.value_and_grad(one, (0, 1)), (0, None))
    assert_close(mg.jit(batched)(xs, w), expected)
    total = mg.grad(lambda xs, w: mg.vmap(one, (0, None))(xs, w).sum(), (0, 1))
    assert_close(mg.jit(total)(xs, w), (expected[1][0], expected[1][1].sum(0)))


@pytest.mark.parametrize("size", [1, 3, 40, 5000])
def test_an_exact_zero_absorbs_inf_and_nan_in_any_place(size):
    x = np.resize([0.0, 4.0, -1.0, 9.0, 1.0], size)
    term = lambda x: np.where(x > 0, 3 * np.sqrt(x), x).sum()
    slopes = np.where(x > 0, 1.5 / np.sqrt(x), 1)
    in_a_loop = lambda x: mg.scan(lambda x, _: (x * 1.0 + 0, term(x)), x, length=100)[1].mean()
    for f in term, in_a_loop:
        assert_close(mg.jit(mg.grad(f))(x), slopes)
