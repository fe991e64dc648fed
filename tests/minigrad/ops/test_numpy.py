"""Plain NumPy code, run on Tensors: the same values, shapes and dtypes, and right under every transform."""

import numpy as np
import pytest
from scipy import special

import minigrad as mg
from minigrad.core.tensor import FUNCTIONS
from minigrad.extend import flatten
from minigrad.ops.assignment import WRITERS
from minigrad.ops.base import OPS
from minigrad.ops.dispatch import ON_NEED

# Expressions in a scalar s, vectors u and v, a matrix m, a square matrix q and a three-dimensional t.
SHAPES = {"s": (), "u": (3,), "v": (4,), "m": (3, 4), "q": (3, 3), "t": (2, 3, 4)}
EXPRESSIONS = """
+m - v * 2 / s, 1 - m, 2 / v, -v
m // 0.3, m % 0.3, 2 // v, 2 % v
m**2, m**2.0, m**-1, m**0, m**0.5, m**3, 2**v, m**v, np.float_power(v, 2).astype(v.dtype)
abs(m - 1), np.fabs(v - 1), np.reciprocal(v), np.ceil(3 * v), np.positive(v), np.copy(v), v.copy()
np.exp2(v), np.log2(v), np.log10(v), np.where(np.isinf(v), 0, v)
np.clip(m, 0.8, 1.2), m.clip(v), np.clip(m, None, s), np.clip(m, min=0.9), m.clip(max=1)
np.where((m > v) & ~(m > 1) | (v <= 0.7) ^ (m >= 1.2), m, 0), np.where(m != v, 1, v)
np.subtract.outer(u, m), np.multiply.outer(np.arange(2), v)
np.add.reduce(m), np.multiply.reduce(m, 1), np.maximum.reduce(m), np.minimum.reduce(m, None), np.add.accumulate(m)
t.sum(), np.sum(t, (0, -1), keepdims=True), np.sum(s), t.sum(()), t[:0].sum(0), (m > 1).sum(0) * v
t.mean(), np.mean(t, -2), np.mean(m > 1) * s, t.var((0, 2)), np.std(t, 1, ddof=1, keepdims=True)
np.sum(m, 0, where=v > 1, initial=2), m.mean(1, where=v > 0.7), m.std(where=m > 1, ddof=1), v.prod(where=v > 1)
np.max(m, 1, initial=1, where=m < 1.3), np.min(m[:0], 0, initial=3), np.min(v, initial=0.8, out=None)
np.average(m), np.average(m, weights=m), np.average(t, 1, u), np.average(m, -1, v, keepdims=True)
m.prod(), np.prod(t, (0, 1), keepdims=True), np.prod(m[:0], 0), np.prod(s)
np.max(t), np.amax(t, (1, 2)), np.min(t, 0, keepdims=True), np.amin(s), t[:0].max(1)
np.cumsum(m), t.cumsum(-2), np.cumsum(s), np.diff(t), np.diff(m, 2, 0), np.diff(m > 1)
np.argmax(t), t.argmax(1), np.argmin(t, -1, keepdims=True), m.argmin(keepdims=True), v[v.argmax()]
np.any(m > 1, 0), (m > 0).all(), np.all(m > 0.6, 1, keepdims=True), np.any(m[:0]), m
u @ u, u @ m, m @ v, q @ m, t @ v, u @ t, q @ t, t @ m.T, t @ t.mT
m[:0] @ v, m[:, :0] @ m[:0], np.ones(3, v.dtype) @ m, [1, 2, 3] @ m
np.dot(s, m), np.dot(u, u), m.dot(v), np.dot(q, t), np.dot(u, t), np.dot(t, t.mT)
np.outer(m, u), np.inner(m, t), np.inner(v, v), np.inner(s, v), np.vdot(m, m)
np.tensordot(t, m), np.tensordot(u, v, 0), np.tensordot(m, t, ([1, 0], [2, 1])), np.tensordot(q, t, (0, 1))
np.einsum("ij,j", m, v), np.einsum("ii", q), np.einsum("ii->i", q), np.einsum("...j,ij->i...", t, m)
np.einsum("i,ij,j->", u, m, v), np.einsum("bij,bik->bjk", t, t), np.einsum(",i", s, u), np.einsum("ji", m)
np.trace(m), np.trace(t, 1, 1, 2), q.trace(-1), np.diagonal(t, -1, 2, 0), m.diagonal(9)
np.diag(u), np.diag(u, 2), np.diag(u, -1), np.diag(m, 1), np.diag(u[:0], 1), np.tril(t), np.triu(m, 1)
np.linalg.norm(t), np.linalg.norm(m, axis=1, keepdims=True), np.linalg.norm(m, "fro"), np.linalg.norm(s)
[np.linalg.norm(v - 1, order) for order in (0, 1, 2, 3, -1, np.inf, -np.inf)]
[np.linalg.norm(t, order, (2, 1)) for order in (1, -1, np.inf, -np.inf)]
np.linalg.solve(q, u), np.linalg.solve(q, t), np.linalg.solve(np.stack([q, q.T]), u), np.linalg.inv(q)
np.linalg.cholesky(q), np.linalg.cholesky(q, upper=True), np.linalg.slogdet(-q), np.linalg.det(q[::-1])
t.reshape(4, -1), np.reshape(t, (6, 4), order="F"), t.ravel(), np.ravel(m, "F"), m.flatten(), s.reshape(1, 1)
t.T, t.transpose(1, 0, 2), np.transpose(t, (-1, 0, 1)), np.matrix_transpose(t), t.swapaxes(0, -1)
np.moveaxis(t, (0, 1), (2, 0)), np.squeeze(t[:1, :, :1]), t[:1].squeeze(0), np.expand_dims(m, (0, -1))
np.broadcast_to(v, (2, 3, 4)), np.broadcast_to(s, 0), np.atleast_1d(s), np.atleast_2d(v)
np.concatenate([m, q], -1), np.concat([m, u], None), np.concatenate([v, [1], v[:0]]), np.append(m, v)
np.stack([v, v * 2], -1), np.stack([s, s]), np.stack(m, 1), np.unstack(t, axis=1), list(m)
np.vstack([v, m]), np.hstack([s, u]), np.hstack([m, q]), np.column_stack([u, m])
np.roll(m, 5), np.roll(t, (1, -5), (1, 2)), np.roll(v[:0], 1), np.flip(t), np.flip(t, (0, -1))
np.pad(m, 1), np.pad(m, ((0, 2), (1, 0)), constant_values=((1, 2), (3, 4))), np.pad(v, (1, 2), constant_values=s)
[np.pad(m, (4, 1), mode) for mode in ("edge", "reflect", "symmetric", "wrap")]
np.split(m, 2, 1), np.split(v, [1, 1, 9]), np.tile(v, (2, 2)), np.tile(m, 2), np.repeat(m, 2), m.repeat([1, 0, 2], 0)
np.take(m, [0, -1, 0]), t.take([[1], [0]], -1), np.take(v, (True, False)), np.take(m, 1, 1), np.take(v, [])
np.take_along_axis(m, m.argmax(1, keepdims=True), 1), np.take_along_axis(m, np.array([5, 5]), None)
np.zeros_like(m) + v, np.ones_like(m, dtype=int), np.full_like(m, s), np.zeros_like(s, shape=(2,))
np.diff(v, prepend=0), np.diff(m, 2, 0, v[None], s), [np.pad(m, (2, 1), mode) for mode in ("mean", "maximum")]
np.zeros_like(m, float, "C"), np.reshape(t.T, -1, order="A"), np.ravel(t.mT, "K"), np.stack([u, u], dtype=float)
np.zeros(2, like=s), np.ones((2, 1), int, like=s), np.empty(0, like=s), np.full(3, s, like=s), np.eye(2, 3, 1, like=s)
np.identity(2, like=s), np.tri(2, like=s), np.arange(3, like=s), np.ascontiguousarray(m.T, like=m)
np.array([[s, 1], u[:2]], like=s), np.array(u, ndmin=2, like=u), np.asarray(m, like=m), np.asanyarray([s], like=s)
v * np.size(t) * np.ndim(t) * np.shape(t)[0] * np.size(t, 1) * len(m), v.astype(np.result_type(v, 1))
""".strip().splitlines()
NEURAL = {
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": special.expit,
    "softplus": lambda x: -special.log_expit(-x),
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "gelu": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "logsumexp": special.logsumexp,
    "softmax": lambda x: special.softmax(x, -1),
    "log_softmax": lambda x: special.log_softmax(x, -1),
}


def case(expression, dtype=np.float64, seed=0):
    """The expression as a function of the variables in it, and values for them."""
    code = compile(expression, "<expression>", "eval")
    names = sorted(SHAPES.keys() & set(expression.translate(str.maketrans("()[],.+-*=", " " * 10)).split()))
    rng = np.random.default_rng(seed)
    args = [(rng.uniform(0.5, 1.5, SHAPES[name]) + (3 * np.eye(3) if name == "q" else 0)) for name in names]
    f = lambda *xs: flatten(eval(code, {"np": np, **dict(zip(names, xs))}))[0]
    return f, [np.array(x, dtype) for x in args]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_values_are_numpys(expression, dtype, same):
    f, args = case(expression, dtype)
    results = f(*(mg.Tensor(x, requires_grad=True) for x in args))
    assert all(isinstance(y, mg.Tensor) for y in results)
    same(results, f(*args))


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_derivatives(expression):
    mg.check_grads(*case(expression), order=2)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_vmap(expression, same):
    (f, first), (_, second) = case(expression), case(expression, seed=1)
    batched = mg.vmap(f, -1)(*(np.stack(pair, -1) for pair in zip(first, second)))
    same(batched, [np.stack(pair) for pair in zip(f(*first), f(*second))])


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_compiled(expression, same):
    f, args = case(expression)
    same(mg.jit(f)(*args), f(*args))


def test_every_function_that_numpy_dispatches_has_an_expression():
    text = " ".join(EXPRESSIONS)
    not_numpys = {"array_function", "array_ufunc", "at", "backward", "getitem", "stop_gradient"}
    not_numpys |= {"call_method", "from_elements", "gather", "in_place", "setitem"}
    tested_in_library = ON_NEED | WRITERS | {"expit", "psi"}
    names = FUNCTIONS.keys() - OPS.keys() - not_numpys - tested_in_library - {"as_array"}
    assert [name for name in names if f".{name}(" not in text] == []


@pytest.mark.parametrize("name", NEURAL)
def test_network_functions(name, run, same):
    x = np.array([[-800, -30, -1.5, 0.1], [0.5, 2, 30, 800]])
    same(run(getattr(mg, name))(x), NEURAL[name](x))
    same(run(getattr(mg, name))(x.astype(np.float32)), NEURAL[name](x).astype(np.float32))
    mg.check_grads(getattr(mg, name), (x[:, 1:3],))
    gradient = mg.grad(lambda x: getattr(mg, name)(x).reshape(-1)[-1])
    same(run(gradient)(x[:, :3]), gradient(x[:, :3]))


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_logsumexp_along_axes_with_infinities(axis, keepdims, same):
    x = np.random.default_rng(0).choice([-np.inf, -np.inf, 1000.0, 999.0], (2, 3, 2))
    same(mg.logsumexp(x, axis, keepdims=keepdims), special.logsumexp(x, axis, keepdims=keepdims))


@pytest.mark.parametrize(
    "expression",
    [
        "i / 2, i // 2, i % 3, i**2, 2**abs(i), abs(i) ** abs(i), i * 0.5, np.sqrt(abs(i)), i @ i, -i",
        "i * x, b * x, b + 1, b * 2.5, x * np.float64(2), x * np.float32(2), x * 2, x**2, x + True, x ** np.int64(3)",
        "k + 1, k + i, k.sum(), k.mean(), k.prod(), k.cumsum(), k > -1, k == 300, k & 1, ~k, k / 300",
        "b.sum(), b.mean(), b.max(), b + b, b * b, b @ b, b.argmax(), np.where(b, i, x), np.where(i, k, 7)",
        "np.maximum(i, 0.5), np.clip(i, 0, 1), np.stack([i, x]), np.einsum('i,i', i, x), i.var(), np.sign(i)",
    ],
)
def test_promotion_is_numpys(expression, run, same):
    values = {"i": np.array([-3, 0, 2]), "k": np.uint8([1, 200, 255]), "b": np.array([True, False, True])}
    values["x"] = np.float32([0.5, 1.5, -2])
    f = lambda values: eval(expression, {"np": np, **values})
    same(run(f)(mg.tree_map(mg.Tensor, values)), f(values))


@pytest.mark.parametrize(
    "expression",
    [
        "m + u", "m @ m", "s @ s", "t @ t[:, :, :3].T", "m.reshape(5)", "m.sum(2)", "m.sum((0, 0))", "m.transpose(0)",
        "m.squeeze(0)", "np.broadcast_to(m, (4,))", "np.concatenate([m, q])", "np.stack([u, v])", "m[:0].max()",
        "m[:0].argmax()", "np.diag(t)", "np.einsum('ij,jk', m, m)", "np.einsum('i->ii', u)", "np.dot(m, u)",
        "np.linalg.solve(m, u)", "np.linalg.solve(q, v)", "np.linalg.cholesky(-q)", "np.linalg.solve(0 * q, u)",
        "np.pad(v, -1)", "np.diff(v, -1)", "np.tensordot(m, m, 1)",
    ],
)  # fmt: skip
def test_what_numpy_refuses_is_refused(expression, run):
    f, args = case(expression)
    with pytest.raises(ValueError):
        f(*args)
    with pytest.raises(ValueError):
        run(f)(*map(mg.Tensor, args))


def test_a_shape_error_names_the_shapes(run):
    for f in (mg.add, mg.matmul):
        with pytest.raises(ValueError, match=r"\(2, ?3\).*\(4,\)"):
            run(f)(np.ones((2, 3)), np.ones(4))


def test_long_float32_sums_stay_accurate(run):
    x = np.full((1_000_000, 2), 0.1, np.float32)
    np.testing.assert_allclose(run(lambda x: mg.mean(x, 0))(x), [0.1, 0.1], rtol=1e-6)


def test_numpy_may_inspect_a_tracked_tensor(equals):
    equals(mg.grad(lambda x: x[np.argsort(x)] @ np.arange(3.0))(np.array([5.0, 1.0, 3.0])), [2, 0, 1])
    assert np.allclose(mg.Tensor([1.0], requires_grad=True), 1)
    equals(np.sort(mg.Tensor([2.0, 1.0])), [1, 2])  # untracked, so any function works
