"""What the compiler does with a graph: fusion, layouts, memory, loops and limits."""

import tracemalloc

import numpy as np
import pytest

import minigrad as mg
from minigrad import extend
from minigrad.compiler.passes import for_cpu
from minigrad.compiler.schedule import fusion, pieces
from minigrad.extend import invoke, prefetch


def random(*shape, dtype=np.float64):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def calls(source):
    """The kernel calls that a listing ends with."""
    return [line.removeprefix("#").strip() for line in source.split("bytes.\n")[1].splitlines()]


def assert_same(f, *args):
    mg.tree_map(
        lambda got, expected: np.testing.assert_allclose(got, expected, rtol=1e-11, atol=1e-11, strict=True),
        mg.jit(f)(*args),
        f(*args),
    )


def test_a_value_and_its_gradient_share_one_loop():
    f = mg.jit(mg.value_and_grad(lambda x: np.sum(np.tanh(x) * np.exp(-(x**2)) + np.log1p(x**2))))
    source = f.source(random(100))
    assert len(calls(source)) == 1
    assert [source.count(f"= {name}(") for name in ("tanh", "exp", "log1p")] == [1, 1, 1]


def test_repeated_and_unused_work_is_dropped():
    def f(x):
        np.cos(x)
        return np.sin(x) * np.sin(x) + np.exp(mg.Tensor(2.0))

    source = mg.jit(f).source(random(5))
    assert (source.count("sin("), source.count("cos("), source.count("exp(")) == (1, 0, 0)


def test_views_and_transposed_products_copy_nothing():
    source = mg.jit(lambda a, b: a.T[::1, 2:] @ b[1:-1].reshape(6, 4)).source(random(8, 5), random(14, 2))
    assert [call.split("_")[0] for call in calls(source)] == ["product"]


def test_kernels_depend_neither_on_sizes_nor_on_numbers():
    def kernels(rows, a, b):
        f = lambda X, w: np.tanh(X @ w * np.float64(a) + np.float64(b)).mean()
        return mg.jit(mg.grad(f, 1)).source(random(rows, 20), random(20)).split("# The calls")[0]

    assert kernels(50, 0.1, 0.3) == kernels(77, 0.5, 0.5) == kernels(64, 1, 1 / 64)


def test_buffers_are_reused_along_a_chain():
    def f(x):
        for _ in range(50):
            x = x - x.mean()
        return x

    x = random(1000)
    assert mg.jit(f)._prepare((x,), {})[1].program.tape.arena_bytes < 4 * x.nbytes
    assert_same(f, x)


def test_users_text_stays_out_of_the_source():
    def value(x):
        return np.cbrt(x)

    value.__name__ = "secret\nimport os"
    cbrt = mg.elementwise(value, lambda out, x: 1 / (3 * out**2))
    f = mg.jit(lambda d: cbrt(extend.require(d["secret"], d["secret"] > 0, "secret")) * mg.Tensor(2.0, name="secret"))
    assert f({"secret": 8.0}) == 4
    assert "secret" not in f.source({"secret": 8.0})


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    "shape", [(1,), (15,), (16,), (1000,), (3, 5), (40, 16), (37, 17), (300, 33), (2, 70), (5, 3, 19)]
)
def test_loops_of_every_layout(shape, shared, monkeypatch):
    if shared:
        monkeypatch.setattr(pieces, "SHARED_WORK", 20)
        monkeypatch.setattr(pieces, "CALL_WORK", 1)
    x, row = random(*shape), random(shape[-1])
    for axis in [None, 0, -1]:
        assert_same(lambda x, row, axis=axis: ((y := x * row), y.sum(axis), y.max(axis)), x, row)
    assert_same(lambda x, row: ((y := x * row).sum(0), y.min(-1), x.T * 2, (x + row)[::-2] + 1), x, row)


@pytest.mark.parametrize("shape, axis", [((3_000_000,), None), ((1_000_000, 3), 0), ((3, 1_000_000), 1)])
def test_long_float32_sums_keep_their_digits(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    np.testing.assert_allclose(mg.jit(lambda x: x.mean(axis))(x), np.float32(0.1), rtol=2e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("flip_a, flip_b", [(False, False), (True, False), (False, True), (True, True)])
def test_tiled_products_are_exact_on_whole_numbers(dtype, flip_a, flip_b):
    rng = np.random.default_rng(0)
    f = mg.jit(lambda a, b: (a.T if flip_a else a)[1:-1, 2:] @ (b.T if flip_b else b)[:-2, 1:-1])
    for m, k, n in [
        (40, 128, 64),
        (41, 129, 65),
        (97, 300, 33),
        (205, 47, 1100),
        (1700, 35, 40),
        (35, 513, 191),
        (3, 9000, 2),
    ]:
        a, b = np.full((m + 2, k + 2), np.nan, dtype), np.full((k + 2, n + 2), np.nan, dtype)  # NaN must stay outside
        a[1:-1, 2:], b[:-2, 1:-1] = rng.integers(-9, 10, (m, k)), rng.integers(-9, 10, (k, n))
        a[-2, -1], b[0, -2] = np.inf, np.nan
        args = a.T.copy() if flip_a else a, b.T.copy() if flip_b else b
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(f(*args), a[1:-1, 2:] @ b[:-2, 1:-1], strict=True)


def test_a_wide_network_has_the_gradient_that_eager_code_finds():
    def loss(weights, X):
        return np.mean(np.tanh(np.tanh(X @ weights[0]) @ weights[1]) ** 2)

    assert_same(mg.grad(loss), [random(200, 190) / 14, random(190, 130) / 14], random(120, 200))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_matrix_products_of_every_layout(dtype):
    a, b = random(2, 12, 12, dtype=dtype), random(12, 12, dtype=dtype)
    views = [lambda m: m, lambda m: m.mT, lambda m: m[..., ::-1, :], lambda m: np.broadcast_to(m[..., :1, :], m.shape)]
    for left in views:
        for right in views:
            f = lambda a, b, left=left, right=right: [
                left(b)[:5, ::2] @ right(b)[3:9, 2:],
                left(b) @ right(a),
                left(a) @ right(a),
            ]
            for got, expected in zip(mg.jit(f)(a, b), f(a, b)):
                np.testing.assert_allclose(got, expected, atol=200 * np.finfo(dtype).eps)


STEPS = {
    "swap": lambda a, b: (b, a),
    "one result twice": lambda a, b: ((c := a + b), c),
    "old value used later": lambda a, b: (a + 1, b + (a + 1).sum() * a),
    "own transpose": lambda a, b: (a.T * 0.5 + b, b.T),
    "own reversal": lambda a, b: (a[::-1] + a, b),
    "own row": lambda a, b: (a - a[0], b - b[:, :1]),
    "own product": lambda a, b: (a @ a / 20, a @ b / 20),
    "scatter, then read the old": lambda a, b: (a.at[[0, 2]].set(b[:2]), b + a),
    "scatter its own rows": lambda a, b: (a.at[[1, 2]].set(a[:2]).at[0].add(a[1]), b),
    "inner loop": lambda a, b: mg.scan(lambda c, row: (c * 0.5 + row, c[0] + a[0]), a, b),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_carry_is_overwritten_only_when_nothing_needs_it(name):
    def f(a, b):
        return mg.scan(lambda carry, _: (STEPS[name](*carry), carry), (a, b), np.zeros(3))

    a, b = random(20, 20), random(20, 20)[::-1].copy()
    assert_same(f, a, b)
    np.testing.assert_array_equal(a, random(20, 20))


def test_a_loop_goes_on_where_it_stopped_and_writes_its_table_in_place():
    def step(state, row, data):
        change = data[row] - state["table"][row]
        return {"table": state["table"].at[row].set(data[row]), "total": state["total"] + change}

    data, rows = random(200_000, 4), np.random.default_rng(0).integers(200_000, size=1000)
    loop = extend.Loop(step, {"table": np.zeros_like(data), "total": np.zeros(4)}, rows, data)
    tracemalloc.start()
    for piece in np.split(rows, [0, 1, 3, 700]):
        loop.run(piece)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 and loop._tape.arena_bytes < 1000
    np.testing.assert_allclose(loop.state["total"], data[np.unique(rows)].sum(0))
    with pytest.raises(IndexError, match="out of bounds"):
        loop.run(np.array([200_000]))
    with pytest.raises(ValueError, match="shapes and dtypes"):
        loop.run(rows.astype(np.int32))


def test_numpy_runs_between_the_kernels_of_a_loop():
    f = lambda A, bs: mg.scan(lambda x, b: (mg.callback(np.linalg.solve, x, A, x + b), None), np.zeros(3), bs)[0]
    assert_same(f, random(3, 3) + 3 * np.eye(3), random(5, 3))
    with pytest.raises(np.linalg.LinAlgError):
        mg.jit(f)(np.zeros((3, 3)), random(5, 3))


@extend.native
def sum_of_slopes(handle, argument, slope, points, n, total):
    for i in range(n):
        prefetch(points, i + 8)
        argument[0] = points[i]
        if invoke(handle):
            return 1
        total[0] += slope[0]
    return 0


def test_a_hand_written_loop_takes_its_derivative_from_the_engine():
    slope = extend.export(mg.grad(lambda z: mg.softplus(extend.require(z, z < 50, "too large"))), np.zeros(()))
    points, total = random(100), np.zeros(1)
    assert sum_of_slopes(slope.handle, *slope.inputs, *slope.outputs, points, 100, total) == 0
    assert total[0] == pytest.approx(np.sum(1 / (1 + np.exp(-points))))
    assert sum_of_slopes(slope.handle, *slope.inputs, *slope.outputs, points + 100, 100, total) == 1
    with pytest.raises(ValueError, match="too large"):
        slope()


def test_a_long_python_loop_compiles_and_a_huge_one_is_refused():
    def f(x, turns):
        for _ in range(turns):
            x = np.tanh(x * 0.9) + 0.1
        return x

    x = random(4)
    np.testing.assert_allclose(mg.jit(f, static_argnums=1)(x, 2000), f(x, 2000))
    with pytest.raises(ValueError, match="mg.scan"):
        mg.jit(f, static_argnums=1)(x, 10**9)


def test_a_huge_irregular_graph_shares_short_kernels():
    ops = [np.tanh, np.negative, lambda x: x * 0.9, lambda x: x + 0.1]
    choices = np.random.default_rng(0).integers(len(ops), size=9000)

    def f(x):
        for choice in choices:
            x = ops[choice](x)
        return x

    graph, groups = mg.jit(f).kernels(random(3))
    assert sum(map(len, groups)) == len(graph.nodes)
    assert sum(map(len, {tuple(node.op for node in group) for group in groups})) <= fusion.MAX_COMPILED


@pytest.mark.parametrize("exponent", sorted(for_cpu.POWERS))
def test_powers_that_are_written_out_keep_their_special_values(exponent):
    x = np.array([-np.inf, -2, -0.0, 0, 1e-200, 0.3, 1e200, np.inf, np.nan])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(mg.jit(lambda x: x**exponent)(x), x**exponent, rtol=1e-15)


def test_static_arguments_may_be_named_and_are_told_apart_exactly():
    f = mg.jit(lambda x, divisor=2: x / divisor, static_argnums=np.int64(1))
    assert [f(1.0), f(1.0, divisor=4), f(1.0, 0.0), f(1.0, -0.0)] == [0.5, 0.25, np.inf, -np.inf]


def test_retracing_sees_new_constants_and_keeps_the_state():
    k, table = [1.0], np.ones(100_000)
    scale = mg.elementwise(lambda x: x * k[0], lambda out, x: k[0])
    for term in lambda x: x * k[0], scale, lambda x: mg.Tensor(table)[x.astype(int)]:
        k[0] = table[1] = 1.0
        loop = extend.Loop(lambda total, x, _, term=term: total + term(x), 0.0, np.ones(1))
        exported = extend.export(term, np.ones(()))
        loop.run(np.ones(2))
        k[0] = table[1] = 5.0
        loop.retrace()
        loop.run(np.ones(2))
        exported.retrace()
        exported()
        assert (loop.state, exported.outputs[0]) == (12, 5)


def test_an_equal_graph_is_planned_once():
    tape = lambda c: extend.Loop(lambda total, x, _: total + c * x, 0.0, np.ones(1))._tape
    assert tape(0.3) is tape(0.3) is not tape(0.4)
    assert tape(0.0) is not tape(-0.0)


def test_many_shapes_hold_about_the_memory_of_the_largest():
    f = mg.jit(mg.grad(lambda x: np.tanh(np.tanh(np.outer(x, x)).T @ np.outer(x, x)).sum()))
    tracemalloc.start()
    f(random(400))
    one = tracemalloc.get_traced_memory()[0]
    for n in range(380, 400):
        f(random(n))
    many = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert many < max(one, 400 * 400 * 8 * 4) + 5e6


def test_a_convolution_makes_no_matrix_of_patches():
    x, w = random(8, 20, 20, 4), random(5, 5, 4, 4)
    f = mg.jit(mg.grad(lambda x, w: np.sum(mg.conv(x, w) ** 2), (0, 1)))
    assert f._prepare((x, w), {})[1].program.tape.arena_bytes < 6 * x.nbytes


def test_source_and_profile_show_what_leaves_compiled_code():
    cbrt = mg.elementwise(lambda x: np.cbrt(np.frombuffer(x.tobytes())).reshape(x.shape), lambda out, x: out**-2 / 3)

    def f(x):
        y = x @ x
        return cbrt(y).sum()

    gradient, x = mg.jit(mg.grad(f)), random(30, 30)
    assert sum(call.startswith("numpy") for call in calls(gradient.source(x))) == 1
    table = gradient.profile(x)
    assert [row.kernel for row in table].count("numpy") == 1
    products = [row for row in table if row.kernel.startswith("product")]
    assert len(products) >= 3 and all(row.line.endswith("y = x @ x") and row.ops == "matmul" for row in products)
    assert all(row.calls >= 1 and row.seconds >= 0 for row in table) and "float64[30,30]" in str(table)


def test_a_profile_counts_turns_and_changes_no_state():
    count = mg.State(0)

    def f(xs):
        count.value = count.value + 1
        return mg.scan(lambda c, x: (np.tanh(c + x), None), 0.0, xs)[0]

    assert [row.calls for row in mg.jit(f).profile(random(7)) if "tanh" in row.ops] == [7]
    assert count.value == 0


def test_calls_leak_nothing_and_take_any_layout():
    f, x = mg.jit(lambda x: (x + 1, x.sum(), x > 0, x[:0])), random(5, 4)
    for given in x, np.asfortranarray(x), np.repeat(x, 2, 0)[::2]:
        assert_same(f, given)
    tracemalloc.start()
    for _ in range(2000):
        f(x), f(x.T.copy().T)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 20_000
    assert all(y.flags.owndata and y.flags.writeable for y in f(x))


def test_a_result_that_cannot_be_allocated():
    with pytest.raises(MemoryError):
        mg.jit(lambda x: x * np.broadcast_to(x, (1 << 55,)))(np.ones(1))


def test_a_constant_that_comes_from_a_small_write():
    slope = lambda x: mg.grad(lambda x: (x * x).sum() - x[0])(x)
    assert_same(slope, random(1001))
    assert_same(lambda x: x + mg.Tensor(np.zeros(5000)).at[3].set(1.0), random(5000))
