"""Assignment and in-place operators have NumPy's meaning, under every transform. The reference is NumPy on arrays."""

import tracemalloc

import numpy as np
import pytest

import minigrad as mg
from minigrad.core.graph import Spec
from minigrad.transforms.tracing import trace

X = np.random.default_rng(0).uniform(0.5, 1.5, (3, 3)) + 2 * np.eye(3)


def as_function(text):
    def f(x):
        names = {"np": np, "x": x, "y": 0.0}
        exec(text.replace(" | ", "\n"), names)
        return names["x"], names["y"]

    return f


PROGRAMS = """
def kick(a, d): a -= d | y = 2 * x; kick(y, x**2)
for row in x: row *= row[0]
for k in 0, 1: p = k + abs(x[k:, k]).argmax(); x[[k, p]] = x[[p, k]]; x[k+1:] -= np.outer(x[k+1:, k] / x[k, k], x[k])
i = np.argmin(x[0]); y = x[i]; y[i] = 7; x[:, i] **= 2; x[i][0] += 1
x[0], x[1] = x[1], x[0]
y = x[0, 0]; y += 1; z = x[1, 1, ...]; z *= y
x //= 0.3; x %= 2.5; y = x.T; y @= x.copy(); x /= 2
y = np.diag(x); np.fill_diagonal(x, x[0, :2].copy())
np.einsum("ii->i", x)[1:] += x[0, 0]; x.flat[::4] *= 2; y = x.flat[5]
np.add.at(x, ([0, 0, 2], [1, 1, 0]), x[1]); np.subtract.at(x, [1, 1], 0.5); np.multiply.at(x[2], [0, 0, 1], x[1])
np.maximum.at(x[0], [1, 1, 2, 1], x[1:, 1:].flatten()); np.minimum.at(x, [2, 2], x[:2].copy())
np.exp(x[0], out=x[1]); np.sum(x[:2], 0, out=x[2]); x.clip(0, 9, out=x); np.matmul(x[0], x.copy(), out=x[:, 0])
y = np.divide(1, x, out=np.zeros_like(x), where=x > 2); np.copyto(x, 0, where=x < 1)
x[x > 2] = 0; x[:, x[0] > 0.7] = x[2, 0]; x[x[:, 0] > 0] = x[1] + 1
np.put(x, [0, -1], x[1, 1]); np.putmask(x, x < 1, x[1].copy()); np.put_along_axis(x, x.argmax(1, keepdims=True), 0, 1)
x[0].sort(); x[1].fill(x[0, 0]); np.place(x, np.eye(3), [1, 2])
y = np.zeros((2, 2), like=x); y[0, 0] = x[0, 0]; y[1] = [x[1, 1], 3]; y += np.eye(2, like=x)
y = 2 * x.T; z = y.ravel(); z += 1; y[0] = 0; y.reshape(-1)[:] = 5; y.T.reshape(-1)[1] = 3
y = x.T.copy(); y.ravel()[1] = 0; x.flatten()[0] = 0; np.tile(x, 1)[0] = 0; np.take(x, 0, 0)[0] = 0; np.pad(x, 0)[0] = 0
a, y = np.hsplit(x, [1]); a *= 2; np.rot90(x)[0] = 1; np.flipud(x)[0, 0] = 4; x.real[1, 1] = 6
y = np.zeros((), like=x); z = y; z += x[0, 0]; w = np.zeros_like(x[0, 0]); z = w; z += 1; y *= 2 + w
y = x.astype(np.float32); y += np.float64(1); y = y.dtype == np.float32
""".strip().splitlines()


@pytest.mark.parametrize("text", PROGRAMS)
def test_programs_give_what_numpy_gives(text, same):
    f, x = as_function(text), X.copy()
    expected = f(X.copy())
    same(f(mg.Tensor(x)), expected)
    same(mg.jit(f)(x), expected)
    same(mg.vmap(f)(np.stack([x, x.T])), [np.stack(pair) for pair in zip(expected, f(X.T.copy()))])
    mg.check_grads(f, (x,), order=1)
    same(x, X)


def test_a_write_in_a_helper_is_seen_by_the_caller(run):
    def kick(x, d):
        x -= d

    def f(p):
        x = 2 * p
        kick(x, p**2)
        return x.sum()

    assert run(mg.value_and_grad(f))(np.array([3.0])) == (-3, -4)


def test_what_numpy_could_not_write_rebinds(equals):
    for first, other in (np.ones(2), np.ones((3, 2))), (np.arange(2), 0.5), (np.array(1.0), 1):
        x = alias = mg.Tensor(first)
        x += other
        equals(x, first + other)
        equals(alias, first)
    x = alias = mg.broadcast_to(mg.Tensor([1.0, 2.0]), (2, 2))
    x += 1
    equals(x - alias, np.ones((2, 2)))
    with pytest.raises(ValueError, match="read-only"):
        alias[0] = 1


def test_floats_are_cut_only_where_numpy_would_and_no_derivative_ends(equals):
    counts = mg.Tensor([1, 2, 3])
    counts[0] = 4.7
    with pytest.raises(TypeError, match="astype"):
        counts[1:] += 0.5
    with pytest.raises(TypeError, match="astype"):
        counts[1] = mg.Tensor(1.5, requires_grad=True)
    with pytest.raises(OverflowError):
        mg.Tensor(np.uint8([1]))[0] = 300
    equals(counts, [4, 2, 3])


def test_an_older_graph_keeps_its_values(equals):
    w = mg.Tensor([1.0, 2.0], requires_grad=True)
    h = w * 1
    loss = (h * h).sum()
    h[0] = 10
    loss.backward()
    equals(w.grad, [2, 4])


def test_a_write_under_no_grad_is_constant_and_the_rest_keeps_its_gradient(equals):
    w = mg.Tensor([1.0, 2.0, 3.0], requires_grad=True)
    h = w * w
    tail = h[1:]
    with mg.no_grad():
        h[1] = w[0]
        assert tail.tolist() == [1, 9]
    tail.sum().backward()
    equals(w.grad, [0, 0, 6])


def test_a_parameter_is_written_only_under_no_grad(run, equals):
    w = mg.Tensor(np.ones((20, 20)), requires_grad=True)
    column = w[:, 0]

    def step():
        with mg.no_grad():
            w[0] -= 0.5
            w.T[1, 1] *= 3
        return (w * w).sum()

    for write in (lambda: w.__setitem__(0, 1), lambda: column.__iadd__(1), lambda: np.fill_diagonal(w, 0)):
        with pytest.raises(ValueError, match="no_grad"):
            run(write)()
    step = run(step)
    step()
    step().backward() if run is not mg.jit else step()
    equals(w.numpy()[:2, :2], [[0, 0], [1, 9]])
    assert w.requires_grad


def test_writes_reach_a_state_and_a_gradient(run, equals):
    counts, w = mg.State(np.zeros(3)), mg.Tensor([1.0, 2.0], requires_grad=True)

    @run
    def step(i):
        counts.value[i] += 1
        w.grad = None
        (w * w).sum().backward()
        w.grad[0] = 0

    for i in (0, 2, 2):
        step(i)
    equals(counts.value, [1, 0, 2])
    equals(w.grad, [0, 4])
    old = counts.value
    counts.value = np.ones(3)
    old[0] = 5
    equals(counts.value, [1, 1, 1])


def doubled(x, *others):
    for y in (x, *others):
        y *= 2
    return x.sum()


TRANSFORMS = {
    "grad": lambda x: mg.grad(doubled)(x, x),
    "jvp": lambda x: mg.jvp(doubled, (x,), (x,)),
    "hessian": lambda x: mg.hessian(doubled)(x, x),
    "jit": lambda x: mg.jit(doubled)(x, x),
    "vmap": lambda x: mg.vmap(doubled, (0, None))(x, x),
    "checkpoint": lambda x: mg.checkpoint(doubled)(mg.Tensor(x) if isinstance(x, np.ndarray) else x),
    "scan": lambda x: mg.scan(lambda c, row: (c, doubled(c, row)), x, x),
    "cond": lambda x: mg.cond(True, doubled, doubled, x),
    "while_loop": lambda x: mg.while_loop(lambda c: doubled(c) < 0, lambda c: c, x),
}


@pytest.mark.parametrize("form", [np.array, mg.Tensor])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transforms_argument_is_a_copy(name, form, equals):
    TRANSFORMS[name](x := form(X))
    equals(x, X)


@pytest.mark.parametrize(
    "inside",
    [
        lambda f: mg.scan(lambda c, _: (c, f()), 0.0, length=2),
        lambda f: mg.while_loop(lambda c: c < 1, lambda c: c + f(), 0.0),
        lambda f: mg.cond(True, f, f),
        lambda f: mg.vmap(lambda x: x + f())(np.ones(2)),
    ],
)
def test_a_body_cannot_write_to_an_outer_tensor(inside, run):
    def f(x):
        with pytest.raises(mg.TraceError, match="carry"):
            inside(lambda: doubled(x[0]))
        inside(lambda: doubled(x.copy()[0]))

    run(f)(mg.Tensor(X))


def test_a_loop_may_write_to_its_carry(run, equals):
    def turn(table, i):
        table[i] += table[i - 1]
        return table, table[0]

    f = lambda x: mg.scan(turn, x, np.array([1, 2, 0]))
    table, firsts = run(f)(np.ones((3, 2)))
    equals(table[:, 0], [4, 2, 3])
    equals(firsts[:, 0], [1, 1, 4])
    equals(run(mg.grad(lambda x: f(x)[0].sum()))(np.ones((3, 2)))[:, 0], [4, 3, 2])


def test_a_jitted_function_sees_writes_to_what_it_closes_over(equals):
    table = mg.Tensor(np.ones((2, 2)))
    row = table[0]
    f = mg.jit(lambda x: x * row)
    with pytest.raises(mg.TraceError, match="mg.State"):
        mg.jit(lambda: doubled(row))()
    f(2.0)
    table[0, 1] = 5
    equals(f(2.0), [2, 10])


def test_a_traced_slice_names_the_way_out():
    for f in (lambda x, i: x[i : i + 4], lambda x, i: x.__setitem__(slice(i, i + 4), 0)):
        with pytest.raises(mg.TraceError, match=r"x\[i \+ np.arange\(4\)\]"):
            mg.jit(f)(np.ones(9), 1)


@pytest.mark.parametrize("name", ["max", "min"])
def test_extremes_at_repeated_indices(name, run, same):
    index = np.array([0, 2, 2, 0, 3, 3])
    f = lambda x, index, v: getattr(x.at[index], name)(v)
    for v in (np.array([5, -1, 4, 2, np.nan, 1]), np.uint8([5, 0, 4, 2, 9, 1])):
        x = np.full(4, 3, v.dtype)
        with np.errstate(invalid="ignore"):
            getattr(np, name + "imum").at(expected := x.copy(), index, v)
        same(run(f)(mg.Tensor(x), index, v), expected)
    tied = np.array([7.0, 1, 1, 7, 0, 0]) * (1 if name == "max" else -1)
    same(run(mg.grad(lambda v: f(np.zeros_like(v)[:4], index, v)[:3].sum()))(tied), np.repeat([0.5, 0], [4, 2]))


LOOPS = """
for i in range(1, n): x[i] += x[i - 1]
for i in range(1, n): x[i][3] = x[i - 1][3] * 0.5
for row in x: row *= 2
z = x.T | for i in range(1, len(z)): z[i, z.shape[1] - 1] += z[i - 1, 0]; z[i] *= 0.5
for i in range(n): x.reshape(-1)[7 * i] -= x[1:][0, 0]
k = (x[0] < 9).argmax() | for i in range(1, n): x[i, k] += x[k, i]; x[:, k + i][0] *= 0.5
x = 2 * x.T | for i in range(1, n): x[i] += x[i - 1]
""".strip().splitlines()


@pytest.mark.parametrize("text", LOOPS)
def test_a_small_write_costs_what_it_writes(text):
    f = lambda x: as_function("n = len(x) | " + text)(np.sin(x))[0].var()
    x = np.ones((200, 200))
    tracemalloc.start()
    try:
        mg.grad(f)(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 40 * x.nbytes  # a copy for each write would take 200
    graph = trace(mg.grad(f), [Spec((50, 50), x.dtype)]).graph
    assert sum(np.prod(y.shape) > 2000 and y.op.name not in ("scatter", "reshape") for y in graph.nodes) < 30
