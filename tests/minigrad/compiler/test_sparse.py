"""Updates that cost only the rows that they touch."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import extend

rng = np.random.default_rng(0)


def update(table, rows, lr):
    return table - lr * mg.grad(lambda t: (t[rows] ** 2).sum() + (3 * t[rows[:2] - 1]).sum())(table)


@pytest.mark.parametrize("lr", [0.1, 0.0, np.inf, np.nan])
@pytest.mark.parametrize("shape", [(200,), (200, 5), (200, 2, 19)])
def test_a_step_gives_the_bits_of_the_dense_one(shape, lr):
    table, rows = rng.normal(size=shape).astype(np.float32), np.array([3, 7, 3, -197, 199, 3])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(mg.jit(update)(table, rows, lr), update(table, rows, lr), strict=True)


def test_a_loop_of_steps_never_walks_the_table():
    table, rows = rng.normal(size=(5000, 8)), rng.integers(5000, size=(4, 6))
    loop = extend.Loop(update, table, rows, 0.1)
    calls = mg.jit(lambda t, lr: mg.scan(lambda t, r: (update(t, r, lr), None), t, rows)[0]).profile(table, 0.1)
    assert all(row.calls <= 1 for row in calls if "[40000]" in row.shapes)
    with pytest.raises(IndexError):
        loop.run(rows + 5000)


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_messages_are_gathered_and_added_in_one_pass(in_a_loop, same):
    h, strengths, bias = rng.normal(size=(50, 3, 7)), rng.normal(size=(2000, 1, 1)), rng.normal(size=7)
    sources, targets = rng.integers(-50, 50, size=(2, 2000))

    def f(h, strengths):
        h = mg.Tensor(h) if isinstance(h, np.ndarray) else h
        send = lambda x, rows: x.at[targets].add(np.maximum(x[sources] - rows + bias, 0) * strengths / 40)
        rows = h[targets]
        return mg.scan(lambda x, _: (send(x, rows), None), h, length=3)[0] if in_a_loop else send(h, rows)

    expected = h.copy()
    for _ in range(3 if in_a_loop else 1):
        np.add.at(expected, targets, np.maximum(expected[sources] - h[targets] + bias, 0) * strengths / 40)
    np.testing.assert_allclose(mg.jit(f)(h, strengths), expected, atol=1e-12)
    assert in_a_loop or "[2000,21]" not in mg.jit(f).source(h, strengths)
    gradient = mg.grad(lambda *xs: np.sin(f(*xs)).sum(), (0, 1))
    same(mg.jit(gradient)(h, strengths), gradient(h, strengths))
