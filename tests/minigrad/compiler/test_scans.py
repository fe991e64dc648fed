"""What the compiler does with a scan and its derivative."""

import numpy as np
import pytest

import minigrad as mg
from minigrad.compiler.passes import scans

rng = np.random.default_rng(0)
W, XS = rng.normal(size=(6, 6)) / 3, rng.normal(size=(9, 4, 6))


def recurrent(w, xs, reverse=False):
    return mg.scan(lambda h, x: ((h := np.tanh(h @ np.sin(w) + x)), h), np.zeros((4, 6)), xs, reverse=reverse)


def two_layers(w, xs):
    last, ys = recurrent(w, xs)
    return recurrent(w * last.mean(), ys, reverse=True)[1]


def same_recurrence_twice(w, xs):
    """The second loop's rows need the first one's end, so the two cannot be one."""
    step = lambda h, x: np.tanh(h @ w + x)
    last = mg.scan(lambda h, x: (step(h, x), None), xs[0], xs)[0]
    return mg.scan(lambda h, x: (step(h, x), h * last), xs[0], xs)[1]


def total_that_is_read(w, xs):
    def turn(carry, x):
        h, total = carry
        return (np.tanh(h @ w + x + total.mean()), total + h.T @ x), total

    return mg.scan(turn, (xs[0], w), xs)[1]


LOOPS = {
    "last": lambda w, xs: recurrent(w, xs)[0],
    "all, reversed": lambda w, xs: recurrent(w, xs, reverse=True)[1],
    "one turn": lambda w, xs: recurrent(w, xs[:1])[1],
    "two layers": two_layers,
    "twice": same_recurrence_twice,
    "total": total_that_is_read,
    "no rows": lambda w, xs: mg.scan(lambda h, _: (np.cos(h @ w), w[0]), xs[0], length=3)[1],
    "checkpoint": lambda w, xs: mg.scan(mg.checkpoint(lambda h, x: (np.tanh(np.sin(h @ w) + x), h)), xs[0], xs)[1],
    "branch": lambda w, xs: mg.scan(lambda h, x: (mg.cond(x.sum() > 0, np.sin, np.cos, h @ w), h), xs[0], xs)[1],
}


@pytest.mark.parametrize("kept_bytes", [0, scans.KEPT_BYTES])
@pytest.mark.parametrize("name", LOOPS)
def test_derivatives_to_second_order_are_those_of_eager_code(name, kept_bytes, monkeypatch, same):
    monkeypatch.setattr(scans, "KEPT_BYTES", kept_bytes)
    first = mg.value_and_grad(lambda w, xs: np.sin(LOOPS[name](w, xs)).sum(), (0, 1))
    second = mg.grad(lambda w, xs: sum((g * g).sum() for g in first(w, xs)[1]), (0, 1))
    for f in first, second:
        same(mg.jit(f)(W, XS), f(W, XS))


def test_a_backward_pass_repeats_nothing_and_leaves_the_weights_outside(monkeypatch):
    monkeypatch.setattr("minigrad.compiler.schedule.inlining.PROGRAM_SIZE", 0)  # so that each step has its row
    table = mg.jit(mg.grad(lambda w: recurrent(w, XS)[0].sum())).profile(W)
    calls = lambda op: sorted(row.calls for row in table if op in row.ops.split() and row.kernel[:4] != "tran")
    assert (calls("tanh"), calls("sin"), calls("cos")) == ([9], [1], [1])
    assert sum(row.calls for row in table if row.kernel.startswith("product")) <= 2 * (9 + 9 + 1)
    assert any("[36,6]" in row.shapes or "[6,36]" in row.shapes for row in table)  # all turns in one product
