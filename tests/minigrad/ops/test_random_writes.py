"""Seeded random programs of views, aliases, assignment and in-place operators. The reference is NumPy on arrays."""

import random
import warnings

import numpy as np
import pytest

import minigrad as mg

SMALL, LARGE = (3, 4), (24, 20)  # a write to a small part of a large array takes another path


def a_slice(rng, n):
    start = rng.randrange(n)
    stop = min(n, start + rng.choice([1, 2, n]))
    return rng.choice([":", "::-1", f"{start}:{stop}", f"{start}::2", f"{start}::-1"])


def an_index(rng, shape, advanced=False):
    integer = lambda n: rng.choice([str(rng.randrange(-n, n)), "k" if n > 1 else "0"])
    items = [rng.choice([integer(n), a_slice(rng, n)]) for n in shape[: rng.randint(1, len(shape))]]
    if advanced:
        axis = rng.randrange(len(items))
        n = shape[axis]
        items[axis] = rng.choice([str([rng.randrange(n) for _ in range(2)]), f"np.arange({n}) % 3 == 0"])
    if rng.random() < 0.2:
        items.insert(rng.randint(0, len(items)), rng.choice(["None", "..."]) if len(items) == len(shape) else "None")
    return ", ".join(items)


def a_statement(rng, values):
    """One line, which may be one that NumPy refuses."""
    arrays = [name for name, x in values.items() if name[0] == "v" and np.ndim(x)]
    a, new = rng.choice(arrays + arrays[-2:]), f"v{len(values)}"
    shape = values[a].shape
    index = an_index(rng, shape, advanced=rng.random() < 0.25)

    def value(shape):
        fits = [name for name, x in values.items() if name[0] == "v" and np.shape(x) in (shape, shape[-1:], ())]
        other = rng.choice(arrays)
        element = f"{other}[{', '.join(str(rng.randrange(n)) for n in values[other].shape)}]"
        return rng.choice(["{}", "np.sin({})"]).format(rng.choice([element, "0.5", *fits, *fits]))

    part = np.shape(eval(f"{a}[{index}]", values))
    views = ["{}", "{}.T", "{}.ravel()", "{}.reshape(-1)", "{}.reshape(2, -1)", "np.flip({})", "{}.squeeze()"]
    views += ["np.diagonal({})", "np.swapaxes({}, 0, -1)", "{}.ravel('F')", "np.broadcast_to({0}, (2, *{0}.shape))"]
    copies = ["{}.copy()", "np.copy({})", "{}.flatten()", "{} * 0.5", "np.zeros_like({})", "+{}", "{}.astype(float)"]
    operator = rng.choice(["+=", "-=", "*="])
    return rng.choice(
        [f"{new} = {a}[{index}]"] * 3
        + [f"{new} = {rng.choice(views).format(a)}"] * 3
        + [f"{new} = {rng.choice(copies).format(a)}"] * 2
        + [f"{a}[{index}] = {value(part)}"] * 2
        + [f"{a}[{index}] {operator} {value(part)}"] * 2
        + [f"{a} {operator} {value(shape)}"] * 2
        + [
            f"{a}[-1][0] = {value(shape[2:])}",
            f"for row in {a}[:3]: row {operator} {value(shape[1:])}",
            f"np.add.at({a}, [0, -1, 0], {value(shape[1:])})",
            f"np.fill_diagonal({a}, {value(())})",
            f"np.multiply({value(shape)}, 0.7, out={a})",
            f"{a}[{a} > 0.77] = {value(())}",
        ]
    )


def program(seed, shape, length=14):
    """A function of an array x and an integer k, which returns all its variables; an x for it; and its text."""
    rng, x = random.Random(seed), np.random.default_rng(seed).uniform(0.5, 1, shape)

    def run(lines, x, k):
        values = {"np": np, "v0": x, "k": k}
        exec("\n".join(lines), values)
        return values

    lines = []
    while len(lines) < length:
        values = run(lines, x.copy(), 1)
        try:
            line = a_statement(rng, values)
            if is_undefined(line, values):
                continue
            exec(line, values)
        except (ValueError, IndexError, TypeError):
            continue
        if all(np.size(y) <= 4 * x.size and np.max(np.abs(y)) < 50 for name, y in values.items() if name[0] == "v"):
            lines.append(line)
    return lambda x, k: [y for name, y in run(lines, x, k).items() if name[0] == "v"], x, "\n".join(lines)


def is_undefined(line, values):
    """NumPy lets `add.at` write to a read-only array, and an assignment read what it has just written."""
    if line.startswith("np.add.at("):
        return not values[line[10:].partition(",")[0]].flags.writeable
    target, assigns, source = line.partition("] = ")
    return assigns and source in values and np.may_share_memory(values[source], values[target.partition("[")[0]])


def total(results):
    return sum(np.sum(np.sin(y + np.arange(np.size(y)).reshape(np.shape(y)))) for y in results)


def check(found, expected, text):
    for y, reference in zip(found, expected, strict=True):
        np.testing.assert_allclose(y, reference, rtol=1e-9, atol=1e-12, err_msg=text, strict=True)


def check_slope(gradient, f, x, text):
    v = np.random.default_rng(0).normal(size=x.shape)
    difference = (total(f(x + 1e-7 * v, 1)) - total(f(x - 1e-7 * v, 1))) / 2e-7
    np.testing.assert_allclose(np.sum(gradient * v), difference, rtol=1e-4, atol=1e-4, err_msg=text)


@pytest.mark.parametrize("shape", [SMALL, LARGE])
@pytest.mark.parametrize("seed", range(25))
def test_eagerly_and_batched(seed, shape):
    f, x, text = program(seed, shape)
    before, loss = x.copy(), lambda x, k=1: total(f(x, k))
    with warnings.catch_warnings(action="error"):
        check([y.numpy() for y in f(mg.Tensor(x), 1)], f(x.copy(), 1), text)
    gradient = mg.grad(loss)(x)
    check_slope(gradient, f, x, text)
    np.testing.assert_allclose(mg.jvp(loss, (x,), (x,))[1], np.sum(gradient * x), atol=1e-8, err_msg=text)
    xs, ks = np.stack([x, 1.5 - x]), np.array([1, 0])
    check(mg.vmap(f)(xs, ks), [np.stack(ys) for ys in zip(*map(f, xs.copy(), ks))], text)
    check([mg.vmap(mg.grad(loss))(xs, ks)[0]], [gradient], text)
    np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize("shape", [SMALL, LARGE])
@pytest.mark.parametrize("seed", range(100, 103))
def test_compiled(seed, shape):
    f, x, text = program(seed, shape, length=10)
    results, gradient = mg.jit(lambda x, k: (f(x.copy(), k), mg.grad(lambda x: total(f(x, k)))(x)))(x, 1)
    check(results, f(x.copy(), 1), text)
    check_slope(gradient, f, x, text)
