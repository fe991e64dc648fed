"""Every primitive in the table, under every transform. A new elementwise op is tested with no change here."""

import inspect
import itertools

import numpy as np
import pytest
from scipy.sparse import csr_array

import minigrad as mg
from minigrad.core.graph import Spec
from minigrad.core.tensor import FUNCTIONS, bind
from minigrad.extend import require
from minigrad.ops import sparse  # noqa: F401 (it is loaded at first use, and declares an op)
from minigrad.ops.base import OPS
from minigrad.ops.pointwise import chain
from minigrad.transforms.tracing import trace

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def positive_definite(a):
    return a @ a.mT + np.eye(3, dtype=a.dtype)


# A function that uses the op, and the shapes of its arguments, for the ops that `declare` did not make.
EXAMPLES = {
    "astype": (lambda x: x.astype(np.float64) * x.astype(np.int32).astype(x.dtype) + x, (2, 3)),
    "chain": (lambda x, y: chain(x, y * 1.0), (2, 3), (3,)),
    "where": (lambda x, y: mg.where(x > y, x, y), (2, 3), (3,)),
    "require": (lambda x: require(x, x == x, "NaN"), (2, 3)),
    "reshape": (lambda x: x.reshape(3, 2), (2, 3)),
    "transpose": (lambda x: x.transpose(2, 0, 1), (2, 3, 4)),
    "broadcast_to": (lambda x: mg.broadcast_to(x, (2, 3, 4)), (3, 1)),
    "concatenate": (lambda x, y: mg.concatenate([x, y, x], 1), (2, 3), (2, 1)),
    "slice": (lambda x: x[1, ::-2], (2, 5)),
    "embed": (lambda x: mg.diag(x, -1), (3,)),
    "take": (lambda x: x[np.array([[2, 0], [-1, 2]])], (3, 2)),
    "scatter": (lambda x, v: x.at[[2, 0, 2]].set(v).at[[1, 1, 0]].add(v), (4, 2), (3, 2)),
    "sum": (lambda x: x.sum((0, 2)), (2, 3, 4)),
    "log_softmax": (lambda x: bind(OPS["log_softmax"], x * 1.0, axis=-2), (2, 3)),
    "max": (lambda x: x.max(0), (2, 3)),
    "min": (lambda x: x.min(-1, keepdims=True), (2, 3)),
    "cumsum": (lambda x: x.cumsum(0), (3, 2)),
    "matmul": (mg.matmul, (2, 1, 2, 3), (2, 3, 2)),
    "depthwise_conv": (lambda x, w: mg.conv(x, w, padding=(1, 0), groups=2), (2, 3, 3, 2), (2, 2, 1, 2)),
    "conv": (lambda x, w: mg.conv(x, w, padding=(1, 0)), (2, 3, 3, 2), (2, 2, 2, 3)),
    "windows": (lambda x: mg.avg_pool(x, (2, 3), (1, 2)), (2, 3, 6, 2)),
    "overlap_add": (lambda x, w: mg.conv_transpose(x, w, 2), (2, 3, 2), (3, 2, 2)),
    "solve": (lambda a, b: mg.linalg.solve(positive_definite(a) + np.tril(a), b), (3, 3), (2, 3, 2)),
    "cholesky": (lambda a: mg.linalg.cholesky(positive_definite(a)), (2, 3, 3)),
    "logdet": (lambda a: mg.linalg.slogdet(positive_definite(a) - 9 * np.tril(a)).logabsdet, (2, 3, 3)),
    "tanh_slope": (lambda x: bind(OPS["tanh_slope"], np.tanh(x), x), (2, 3)),
    "norm": (lambda x: mg.linalg.norm(x, axis=0) + mg.linalg.norm(x, 3, 0) + x.std(), (2, 3)),
    "det": (np.linalg.det, (2, 3, 3)),
    "cofactors": (lambda a: bind(OPS["cofactors"], a), (2, 3, 3)),
    "cofactor_slope": (lambda a, e: bind(OPS["cofactor_slope"], a, e), (3, 3), (2, 3, 3)),
    "solve_triangular": (lambda a, b: mg.linalg.solve_triangular(positive_definite(a), b), (3, 3), (2, 3, 2)),
    "eigh": (lambda a: mg.linalg.eigh(a)[1] * mg.linalg.eigh(a)[0][:, None], (2, 3, 3)),
    "svd": (lambda a: mg.concatenate(mg.linalg.svd(a), None), (2, 3, 2)),
    "qr": (lambda a: mg.concatenate(mg.linalg.qr(a), None), (2, 3, 2)),
    "unless_used": (lambda g: bind(OPS["unless_used"], g, np.ones(3, g.dtype)), (2, 3)),
    "expm": (lambda a: mg.linalg.expm(9 * (a - a.mT) + a), (2, 3, 3)),
    "sparse_product": (lambda x: mg.Sparse(csr_array(np.tri(2, 3, 1, x.dtype))) @ x, (3, 2)),
    "pinv": (mg.linalg.pinv, (2, 3, 2)),
    "argsort": (lambda x: mg.sort(x, 0), (3, 2)),
    "searchsorted": (lambda a, v: v * mg.searchsorted(mg.sort(a), v).astype(v.dtype), (4,), (2, 3)),
    "cumprod": (lambda x: mg.cumprod(x, 0), (5, 2)),
    "correlate": (mg.convolve, (5,), (3,)),
    "normal_hazard": (lambda x: bind(OPS["normal_hazard"], x), (2, 3)),
    "det_sign": (lambda a: mg.linalg.slogdet(-positive_definite(a)).sign * a.sum(), (3, 3)),
}
DECLARED = sorted(OPS.keys() - EXAMPLES.keys())
BITWISE = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert"}
FLOATING = sorted(OPS.keys() - BITWISE)
FLOATS_ONLY = {"tanh_slope", "solve", "cholesky", "logdet", "det_sign", "det", "cofactors", "cofactor_slope"}
FLOATS_ONLY |= {"solve_triangular", "eigh", "svd", "qr", "pinv", "normal_hazard", "unless_used", "expm"}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-30, 1e30, -1e30, 800.0, -800.0, np.inf, -np.inf, np.nan]


def arity(name):
    value = OPS[name].value
    return value.nin if isinstance(value, np.ufunc) else len(inspect.signature(value).parameters)


def example(name, dtype=np.float64, batch=()):
    f, *shapes = EXAMPLES[name] if name in EXAMPLES else (FUNCTIONS[name], *[(2, 3), (3,), (3,)][: arity(name)])
    rng = np.random.default_rng(0)
    values = [rng.uniform(0.1, 0.9, batch + shape) for shape in shapes]
    if name == "arccosh":
        values = [1 + x for x in values]
    if np.dtype(dtype).kind != "f":
        values = [rng.integers(-3, 4, batch + shape) for shape in shapes]
    return (lambda *xs: f(*map(mg.Tensor.copy, xs))), [x.astype(dtype) for x in values]


def derivatives(f):
    """The value, and a derivative in each mode."""

    def all_three(*xs):
        value, pullback = mg.vjp(f, *xs)
        return value, pullback(value), mg.jvp(f, xs, xs)[1]

    return all_three


@pytest.mark.parametrize("name", sorted(OPS))
def test_the_example_uses_the_op_and_shapes_are_inferred(name):
    f, args = example(name, int if name in BITWISE else np.float32)
    graph = trace(f, [Spec(x.shape, x.dtype) for x in args]).graph
    assert OPS[name] in [node.op for node in graph.nodes]
    assert (graph.outputs[0].shape, graph.outputs[0].dtype) == (f(*args).shape, f(*args).dtype)


@pytest.mark.parametrize("name", FLOATING)
def test_derivatives_match_finite_differences(name):
    f, args = example(name)
    mg.check_grads(lambda *xs: mg.sin(f(*xs)), args, order=2)  # so that linear ops have a second derivative


@pytest.mark.parametrize("name", sorted(OPS))
def test_vmap_equals_a_loop(name, same):
    f, args = example(name, int if name in BITWISE else float, batch=(2,))
    f = f if name in BITWISE else derivatives(f)
    for axes in list(itertools.product([0, None], repeat=len(args)))[:-1]:
        rows = [f(*(x[i if axis == 0 else 0] for x, axis in zip(args, axes))) for i in range(2)]
        batched = mg.vmap(f, axes)(*(x if axis == 0 else x[0] for x, axis in zip(args, axes)))
        same(batched, mg.tree_map(lambda *ys: np.stack(ys), *rows))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FLOATING)
def test_compiled_equals_eager(name, dtype, same):
    f, args = example(name, dtype)
    value, cotangents, tangent = derivatives(f)(*args)
    assert {g.dtype for g in cotangents} == {np.dtype(dtype)}
    assert value.dtype in (dtype, bool) or name == "astype"
    same(mg.jit(derivatives(f))(*args), (value, cotangents, tangent))


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, bool])
@pytest.mark.parametrize("name", sorted(OPS.keys() - FLOATS_ONLY))
def test_compiled_equals_eager_on_integers_and_booleans(name, dtype, same):
    f, args = example(name, dtype)
    try:
        expected = f(*args)
    except (TypeError, ValueError) as refusal:  # such as `-mask`, or an integer to a negative power
        with pytest.raises(type(refusal)):
            mg.jit(f)(*args)
    else:
        same(mg.jit(f)(*args), expected)


@pytest.mark.parametrize("name", sorted(BITWISE))
def test_bitwise_ops_refuse_floats(name, run):
    f, args = example(name)
    with pytest.raises(TypeError):
        run(f)(*args)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", sorted({*DECLARED, "chain", "where"} - BITWISE))
def test_special_values(name, dtype, same):
    f, args = example(name, dtype)
    special = np.array(SPECIAL, dtype)
    args = [np.repeat(special[:, None], len(special), 1), special, special / 4][: len(args)]
    if hasattr(np, name) and name in DECLARED:
        same(f(*args), getattr(np, name)(*args))
    same(mg.jit(derivatives(f))(*args), derivatives(f)(*args))


@pytest.mark.parametrize("name", ["sum", "max", "min", "cumsum", "prod", "argmax", "argmin", "mean"])
def test_special_values_in_reductions(name, run, same):
    x = np.array(list(itertools.product([0.0, -2.0, np.inf, -np.inf, np.nan], repeat=3)))
    same(run(lambda x: getattr(mg, name)(x, 1))(x), getattr(np, name)(x, 1))


def test_a_zero_among_huge_factors(run):
    assert run(mg.prod)(np.r_[0.0, np.full(300, 1e3)]).item() == 0
