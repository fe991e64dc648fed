"""Seeded random programs, index expressions and contractions, checked against NumPy and against each other."""

import numpy as np
import pytest

import minigrad as mg

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_shape(rng):
    return tuple(int(n) for n in rng.choice(5, rng.integers(4), p=[0.05, 0.2, 0.3, 0.3, 0.15]))


def random_array(rng, shape, ties):
    """An array with arbitrary strides; with `ties`, of a few small integers."""
    order = rng.permutation(len(shape))
    room = [2 * shape[axis] for axis in order]
    base = np.array(rng.integers(-1, 3, room) if ties else rng.normal(size=room), float)
    return base[(*(slice(None, None, pick(rng, 2, -2)) for _ in shape), ...)].transpose(np.argsort(order))


def random_index(rng, shape, masks=True):
    common, items, axis = pick(rng, (2,), (3,), (2, 1), ()), [], 0
    while axis < len(shape) and rng.random() < 0.9:
        n, kind = shape[axis], pick(rng, "slice", "slice", "int", "array", "array", "mask", "new", "ellipsis", "flag")
        bound = lambda n=n: pick(rng, None, None, int(rng.integers(-n - 1, n + 2)))
        if kind == "new" or (kind == "flag" and masks):
            items.append(None if kind == "new" else True)
            continue
        if kind == "ellipsis" and not any(item is ... for item in items):
            items.append(...)
            rest = shape[rng.integers(axis, len(shape) + 1) :]
            return (*items, *(pick(rng, slice(None), rng.integers(-n, n, common)) if n else slice(0) for n in rest))
        if kind == "int" and n:
            items.append(int(rng.integers(-n, n)))
        elif kind == "array" and n:
            items.append(rng.integers(-n, n, pick(rng, common, common[-1:])))
        elif kind == "mask" and masks:
            items.append(rng.random(shape[axis : axis + pick(rng, 1, 2)]) < 0.6)
            axis += items[-1].ndim - 1
        else:
            items.append(slice(bound(), bound(), pick(rng, None, 2, -1, -2)))
        axis += 1
    return tuple(items)


def random_step(rng, x):
    """A function of two earlier values, in plain NumPy, that may or may not suit their shapes."""
    axis = int(rng.integers(-x.ndim, x.ndim)) if x.ndim else None
    axes = pick(rng, None, axis, tuple(np.flatnonzero(rng.random(x.ndim) < 0.5) - x.ndim))
    keepdims, order, index = pick(rng, False, True), rng.permutation(x.ndim), random_index(rng, x.shape)
    reduce = pick(rng, np.sum, np.sum, np.max, np.min, np.prod)
    combine = pick(rng, np.add, np.subtract, np.multiply, np.multiply, np.maximum, np.minimum, np.logaddexp)
    bend = pick(rng, np.sin, np.tanh, np.arctan, np.square, np.abs, np.negative)
    return pick(
        rng,
        *[combine] * 4,
        *[lambda x, y: bend(x)] * 2,
        *[lambda x, y: reduce(x, axes, keepdims=keepdims)] * 3,
        *[lambda x, y: x[index]] * 2,
        lambda x, y: x / (1 + y * y),
        lambda x, y: np.where(x > 0.123, np.sqrt(x), y),
        lambda x, y: np.transpose(x, order),
        lambda x, y: np.reshape(x, x.shape[::-1]),
        lambda x, y: np.expand_dims(x, axis or 0) + y,
        lambda x, y: np.broadcast_to(x, (2, *x.shape)),
        lambda x, y: np.concatenate([x, y], axis),
        lambda x, y: np.stack([x, x * y.sum()], axis or 0),
        lambda x, y: np.cumsum(x, axis),
        lambda x, y: np.roll(x, 1, axis),
        lambda x, y: np.matmul(x, y),
        lambda x, y: np.matmul(x, np.swapaxes(y, -1, -2)),
    )


def random_program(seed, ties):
    rng = np.random.default_rng(seed)
    shape = random_shape(rng)
    shapes = shape, tuple(pick(rng, n, n, 1) for n in shape[rng.integers(2) :]), random_shape(rng)
    args = [random_array(rng, shape, ties) for shape in shapes]
    values, steps = list(args), []
    while len(steps) < 8:
        i, j = pick(rng, len(values) - 1, rng.integers(len(values))), rng.integers(len(values))
        step = random_step(rng, values[i])
        try:
            y = step(values[i], values[j])
        except (ValueError, IndexError):
            continue
        if y.size <= 200 and np.all(abs(y) < 100):
            values.append(y)
            steps.append((step, i, j))

    def program(*values):
        for step, i, j in steps:
            values = (*values, step(values[i], values[j]))
        return [values[-1], values[-2], values[-4]]

    return program, args, rng


def inner(left, right):
    return sum(np.sum(a * b) for a, b in zip(left, right))


def with_gradient(f):
    def both(*xs):
        ys, pullback = mg.vjp(f, *xs)
        return ys, pullback([np.cos(y) for y in ys])

    return both


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("seed", range(60))
def test_random_program(seed, ties, same):
    f, args, rng = random_program(seed, ties)
    values, pullback = mg.vjp(f, *args)
    same(values, f(*args))

    v, g = ([rng.normal(size=x.shape) for x in arrays] for arrays in (args, values))
    same(inner(mg.jvp(f, args, v)[1], g), inner(pullback(g), v))
    if not ties:
        mg.check_grads(f, args, order=2)

    axes = [pick(rng, 0, -1), pick(rng, 0, None), pick(rng, -1, None)]
    others = [x if axis is None else random_array(rng, x.shape, ties) for x, axis in zip(args, axes)]
    batch = [x if axis is None else np.stack([x, y], axis) for x, y, axis in zip(args, others, axes)]
    rows = [with_gradient(f)(*row) for row in (args, others)]
    same(mg.vmap(with_gradient(f), axes)(*batch), mg.tree_map(lambda *ys: np.stack(ys), *rows))


@pytest.mark.parametrize("seed", range(24))
def test_random_program_compiled(seed, same):
    f, args, _ = random_program(seed, ties=seed % 2)
    same(mg.jit(with_gradient(f))(*args), with_gradient(f)(*args))


def check_index(rng, run, same, traced):
    x = random_array(rng, (*random_shape(rng), pick(rng, 1, 3)), ties=False)
    index = random_index(rng, x.shape)
    try:
        picked = x[index]
    except IndexError:
        with pytest.raises(IndexError):
            mg.Tensor(x)[index]
        return
    v = rng.normal(size=picked.shape[rng.integers(2) :])
    written, added, counts = x.copy(), x.copy(), np.zeros_like(x)
    written[index] = np.broadcast_to(v, picked.shape).copy()
    np.add.at(added, index, np.broadcast_to(v, picked.shape).copy())
    np.add.at(counts, index, 1)
    arrays = {i: item for i, item in enumerate(index) if isinstance(item, np.ndarray) and item.dtype != bool}

    def f(x, v, arrays):
        whole = tuple(arrays.get(i, item) for i, item in enumerate(index))
        return x[whole], x.at[whole].set(v), x.at[whole].add(v), mg.grad(lambda x: x[whole].sum())(x)

    same(run(f)(mg.Tensor(x), v, arrays), (picked, written, added, counts))
    if not traced:
        mg.check_grads(lambda x, v: f(x, v, arrays), (x, v), order=1)
        flipped = {i: ~item for i, item in arrays.items()}
        rows = f(mg.Tensor(x), v, arrays), f(mg.Tensor(x), -v, flipped)
        batch = np.stack([v, -v]), {i: np.stack([arrays[i], flipped[i]]) for i in arrays}
        same(mg.vmap(f, (None, 0, 0))(x, *batch), mg.tree_map(lambda *ys: np.stack(ys), *rows))


@pytest.mark.parametrize("seed", range(10))
def test_random_indexing(seed, run, same):
    rng = np.random.default_rng(seed)
    for _ in range(2 if run is mg.jit else 15):
        check_index(rng, run, same, traced=run is mg.jit)


@pytest.mark.parametrize("seed", range(10))
def test_random_einsum(seed, run, same):
    rng = np.random.default_rng(seed)
    for _ in range(2 if run is mg.jit else 20):
        length = dict(zip("abcD", rng.choice(4, 4, p=[0.05, 0.25, 0.35, 0.35])))
        terms = ["".join(rng.choice(list(length), rng.integers(4))) for _ in range(rng.integers(1, 4))]
        leading = [pick(rng, (), (), (2,), (3, 1)) for _ in terms]
        args = [rng.normal(size=(*extra, *map(length.get, term))) for term, extra in zip(terms, leading)]
        used = sorted(set("".join(terms)))
        output = pick(rng, "", "->" + "".join(rng.permutation(used)[: rng.integers(5)]) + "...")
        subscripts = ",".join("..." * bool(extra) + term for term, extra in zip(terms, leading)) + output
        f = lambda *xs, subscripts=subscripts: mg.einsum(subscripts, *xs)
        same(run(f)(*args), np.einsum(subscripts, *args))
        mg.check_grads(f, args, order=1)
