"""Seeded random programs that are large enough for tiles, panels and pieces, against NumPy and eager code.

MINIGRAD_PROGRAMS=5000 runs so many instead of the usual few.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
from minigrad.compiler.schedule import pieces

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
CHOSEN = "values and (large or 1 or 2)"  # the tests that run again for other processors


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def scan(f, carry, xs):
    """A Python loop on plain arrays, so that NumPy alone gives the expected values."""
    if isinstance(carry, mg.Tensor) or isinstance(xs, mg.Tensor):
        return mg.scan(f, carry, xs)
    ys = []
    for x in xs:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, np.stack(ys)


def scatter(x, rows, values, add):
    if isinstance(x, mg.Tensor) or isinstance(values, mg.Tensor):
        return getattr(mg.Tensor(x).at[rows] if isinstance(x, np.ndarray) else x.at[rows], "add" if add else "set")(
            values
        )
    x = x.copy()
    np.add.at(x, rows, values) if add else x.__setitem__(rows, values)
    return x


def random_step(rng, x, lengths, depth):
    """A function of two earlier values, which may not suit their shapes."""
    axis, order, n = int(rng.integers(x.ndim)), rng.permutation(x.ndim), x.shape[-1]
    axes = pick(rng, axis, axis, -1, 0, tuple(order[:2]))
    w = rng.normal(size=(n, pick(rng, *lengths))) / np.sqrt(n)
    square, rows = rng.normal(size=(n, n)) / np.sqrt(n), rng.integers(-len(x), len(x), pick(rng, *lengths))
    part = (slice(None),) * axis + (pick(rng, slice(1, None), slice(None, None, -1), slice(None, None, 2), slice(-2)),)
    bend = pick(
        rng, np.tanh, np.sin, np.cos, np.arctan, np.negative, lambda x: np.exp(-x * x), lambda x: (1 + x * x) ** 0.3
    )
    combine, add = pick(rng, np.add, np.subtract, np.multiply, np.logaddexp), pick(rng, True, False)
    small, flag = pick(rng, np.float32, np.int32, np.int8, np.uint8, np.int64, bool), pick(rng, True, False)
    inner = depth < 2 and random_step(rng, x, lengths, depth + 1)

    def looped(x, y):
        return scan(lambda c, row: ((c := np.tanh(inner(c, c) + row)), c.sum(0)), x, y.reshape(-1)[:3])[flag]

    def recurrent(x, y):
        matrix = square + y.mean()
        return scan(lambda h, row: ((h := np.tanh(h @ (matrix.T if flag else matrix) + row)), h), x[0], x[:4])[1]

    def reversed_loop(x, y):
        carry, ys = scan(lambda c, row: (np.sin(c * y.mean() + row), c * row), x[0], x[:5][::-1])
        return ys[::-1] + carry

    def windowed(x, y):
        images = x if x.ndim > 2 else x[None]
        kernel = np.cos(np.arange(n * window ** (images.ndim - 2) * 5)).reshape(*[window] * (images.ndim - 2), n, 5)
        out = mg.conv(images, kernel[..., : 1 + 4 * flag] * y.mean() / n, stride, "same" if add else 0)
        out = (mg.max_pool if flag else mg.avg_pool)(out, (2,) * (out.ndim - 2), stride)
        return out if isinstance(x, mg.Tensor) or isinstance(y, mg.Tensor) else out.numpy()

    window, stride = pick(rng, 1, 2, 3), pick(rng, 1, 2, 3)
    return pick(
        rng,
        windowed,
        lambda x, y: x - y.mean() * scatter(np.zeros(x.shape), rows[:4] // 2, bend(x[rows[:4]]), True),
        lambda x, y: np.tanh(x[..., : n // 2]) * x[..., n - n // 2 :],
        *[combine] * 4,
        *[lambda x, y: bend(x)] * 3,
        *[lambda x, y: x @ (w + y.mean())] * 2,
        lambda x, y: x @ (w.T * y.reshape(-1)[0]).T,
        lambda x, y: x @ y / n**0.5,
        lambda x, y: x @ np.swapaxes(y, -1, -2) / n**0.5,
        lambda x, y: np.swapaxes(x, -1, -2) @ y / x.shape[-2],
        lambda x, y: (
            np.transpose(x, order).reshape(-1, x.shape[order[-1]]).T
            @ np.cos(np.arange(x.size / x.shape[order[-1]] * 3).reshape(-1, 3))
            / x.size**0.5
        ),
        lambda x, y: x - x.mean(axes, keepdims=True),
        lambda x, y: x * np.tanh(x + 0.01 * np.arange(x.size).reshape(x.shape) / x.size).mean(axes, keepdims=True),
        lambda x, y: np.exp(x / 9).mean(axes),
        lambda x, y: (x + np.sin(np.arange(x.size)).reshape(x.shape)).max(axes),
        lambda x, y: np.where(x > 0.123456, np.sqrt(x), 0.5 * y),
        lambda x, y: np.where(np.isnan(z := np.log(x - 0.0123)), y, np.tanh(np.maximum(z, -3))),
        lambda x, y: x + np.floor(np.tanh(x) * 3.21 + 4.0123).astype(small).sum(axes, keepdims=True) / x.size,
        lambda x, y: np.transpose(x, order),
        lambda x, y: np.transpose(x, order).reshape(x.shape),
        lambda x, y: x.reshape(-1, n),
        lambda x, y: x[part],
        lambda x, y: x[rows],
        lambda x, y: scatter(x, rows, bend(x[rows[::-1]]), add),
        lambda x, y: np.concatenate([x, bend(y)], axis),
        lambda x, y: np.pad(x, 1),
        lambda x, y: np.stack([x, bend(x)], axis),
        lambda x, y: np.cumsum(x, axis) / x.shape[axis],
        *[looped, recurrent, reversed_loop] * bool(inner),
    )


def random_program(seed):
    rng = np.random.default_rng(seed)
    lengths = [pick(rng, 2, 3, 5, 8), pick(rng, 7, 12, 16, 17, 24, 33), pick(rng, 32, 48, 65, 100, 128, 200)]
    shape = tuple(rng.permutation(lengths)[: pick(rng, 2, 3)])
    args = [rng.normal(size=shape), rng.normal(size=shape[-1:]), rng.normal(size=(shape[-1], pick(rng, *lengths)))]
    values, steps = list(args), []
    while len(steps) < 10:
        i, j = pick(rng, -1, -1, rng.integers(len(values))), rng.integers(len(values))
        step = random_step(rng, values[i], lengths, 0)
        try:
            y = step(values[i], values[j])
            mg.vjp(step, values[i], values[j])  # a carry that changes its shape is refused
        except (ValueError, IndexError, TypeError):
            continue
        if 0 < y.ndim <= 4 and 1 < y.size <= 60_000 and y.shape[-1] <= 400 and np.all(abs(y) < 30):
            values.append(y)
            steps.append((step, i, j))

    def program(*values):
        for step, i, j in steps:
            values = (*values, step(values[i], values[j]))
        return [values[-1], values[-2], values[-5]]

    return program, args


def in_new_process(script, **settings):
    root = Path(mg.__file__).parents[1]
    environment = {**os.environ, "MINIGRAD_PROGRAMS": "8", "PYTHONPATH": str(root), **settings}
    files = [__file__, str(Path(__file__).with_name("test_small_loops.py"))]
    script += (
        f"\nimport pytest; raise SystemExit(pytest.main([*{files!r}, '-qk', {CHOSEN!r}, '-p', 'no:cacheprovider']))"
    )
    return subprocess.run([sys.executable, "-c", script], env=environment, timeout=600).returncode


def test_on_the_plainest_processor():
    assert in_new_process("", NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == 0


@pytest.mark.parametrize("vector_bytes, registers", [(64, 32), (32, 16)])
def test_with_the_vectors_of_other_processors(vector_bytes, registers):
    """LLVM splits a vector that is too wide, so any machine can run the kernels that another would get."""
    script = f"""
from minigrad.compiler.cpu import target
real = target.Target
target.Target = lambda *fields: real(*fields[:3], {vector_bytes}, {registers}, True)"""
    assert in_new_process(script) == 0


@pytest.mark.parametrize("seed", range(int(os.environ.get("MINIGRAD_PROGRAMS", 40))))
def test_values_and_gradients(seed, monkeypatch):
    if seed % 2:  # cut even the smallest steps
        monkeypatch.setattr(pieces, "SHARED_WORK", 100)
        monkeypatch.setattr(pieces, "CALL_WORK", 1)
        monkeypatch.setattr(pieces, "TASKS_WORK", 200 if seed % 4 == 1 else np.inf)
    f, args = random_program(seed)

    def both(*xs):
        ys, pullback = mg.vjp(f, *xs)
        return ys, pullback([np.cos(y) for y in ys])

    values, gradients = mg.jit(both)(*args)
    for got, expected in zip([*values, *gradients], [*f(*args), *both(*args)[1]], strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-8, atol=1e-9 * (1 + np.nanmax(abs(expected))), strict=True)
