"""Loops of small reads and writes: linear in cost, while every value stays as it was made."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minigrad as mg
from minigrad.core.graph import Spec
from minigrad.ops import drafts, indexing
from minigrad.transforms.tracing import trace

SHAPE = (40, 5, 20)
INDICES = [
    3, -1, (2, 1), (4, 2, -3), (slice(None), 0, 7), (..., 5), slice(9, 7, -1), [1, 1], ([0, 5], slice(1, 3), [2, -1]),
    (6, None, [1, 0, 1]), (slice(2), [[0], [1]], [3, 4]), slice(0), slice(None, None, 2),
]  # fmt: skip


def test_old_versions_and_what_was_read_from_them_never_change(equals):
    rng = np.random.default_rng(0)
    versions, reads = [(mg.Tensor(np.zeros(SHAPE)), np.zeros(SHAPE))], []
    for _ in range(400):
        x, expected = versions[-1 if rng.random() < 0.9 else rng.integers(len(versions))]
        index, expected = INDICES[rng.integers(len(INDICES))], expected.copy()
        if rng.random() < 0.3:
            reads.append((x[index], expected[index].copy()) if rng.random() < 0.8 else (x.numpy(), expected.copy()))
        values, add = rng.normal(size=expected[index].shape), rng.random() < 0.5
        np.add.at(expected, index, values) if add else expected.__setitem__(index, values)
        versions.append((x.at[index].add(values) if add else x.at[index].set(values), expected))
    for found, expected in reads + versions:
        equals(found, expected)


def test_threads_may_write_to_one_tensor():
    x = mg.Tensor(np.zeros(5000)).at[0].set(1)

    def work(k):
        y = x
        for i in range(1, 200):
            y = y.at[i].add(k * x[0] + x[i])
        return y.sum().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [1 + 199 * k for k in range(8)]


def test_derivatives_of_small_reads_and_writes(run, same):
    def f(x):
        for index in INDICES:
            x = x.at[index].set(np.sin(x[index]) * x[0, 0, 1])
        return sum((x[index] ** 2).sum() for index in INDICES)

    x = np.random.default_rng(0).uniform(0.5, 1, SHAPE)
    if run is mg.jit:
        same(run(mg.grad(f))(x), mg.grad(f)(x))
    else:
        mg.check_grads(f, (x,))
        same(mg.vmap(mg.grad(f))(np.stack([x, x]))[1], mg.grad(f)(x))


def recurrence(x, index=lambda i: i):
    y = mg.zeros_like(x)
    for i in range(1, len(x)):
        y = y.at[index(i)].set(0.5 * y[index(i - 1)] + x[index(i)])
    return y.sum()


LOOPS = {
    "rows": lambda x: sum((x[i] ** 2).sum() for i in range(len(x))),
    "gathers": lambda x: sum((x[[i, 0]] ** 2).sum() for i in range(len(x))),
    "iteration": lambda x: sum(row @ row for row in x),
    "writes": recurrence,
    "writes of elements": lambda x: recurrence(x, lambda i: (i, 3)),
}


@pytest.mark.parametrize("mode", [mg.grad, lambda f: lambda x: mg.jvp(f, (x,), (x,))], ids=["reverse", "forward"])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_takes_linear_memory_and_few_passes_over_the_array(name, mode, monkeypatch):
    x, passes = np.ones((300, 200)), []
    counted = lambda f: lambda *args, **kwargs: passes.append(1) or f(*args, **kwargs)
    monkeypatch.setattr(drafts.threading, "Lock", counted(drafts.threading.Lock))  # one for each copy
    monkeypatch.setattr(drafts.Draft, "__array__", counted(drafts.Draft.__array__))
    monkeypatch.setattr(indexing.EMBED, "value", counted(indexing.EMBED.value))
    tracemalloc.start()
    try:
        mode(LOOPS[name])(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 25 * x.nbytes and len(passes) < 20


@pytest.mark.parametrize("name", ["rows", "writes", "writes of elements"])
def test_the_traced_gradient_touches_the_whole_array_only_to_update_it(name):
    graph = trace(mg.grad(LOOPS[name]), [Spec((100, 50), np.dtype(float))]).graph
    assert sum(np.prod(x.shape) >= 5000 and x.op.name not in ("scatter", "reshape") for x in graph.nodes) < 5
