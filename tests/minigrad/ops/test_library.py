"""The rest of NumPy and SciPy, run on Tensors: their values, shapes and dtypes, and right under every transform."""

import re
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
from scipy import special

import minigrad as mg
from minigrad.core.tensor import FUNCTIONS
from minigrad.extend import flatten
from minigrad.ops.dispatch import ON_NEED

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

# Expressions in a scalar s, vectors u, v and w, a matrix m, a square matrix q, and stacks t and r.
SHAPES = {"s": (), "u": (3,), "v": (4,), "w": (7,), "m": (3, 4), "q": (3, 3), "t": (2, 3, 4), "r": (2, 3, 3)}
EXPRESSIONS = """
np.arcsinh(m), np.arccosh(m + 1), np.arctanh(m / 2), np.sinc(m), np.sinc(v / 9), np.logaddexp2(m, v)
np.deg2rad(v), np.radians(v), np.rad2deg(v), np.degrees(s), np.fmax(m, v), np.fmin(m, 1)
np.round(3 * m), np.around(m, 1), (90 * v).round(-1), np.rint(3 * v), np.trunc(9 - 9 * m), np.fix(9 - 9 * v)
np.real(v), np.imag(v), np.conjugate(v), v.conj(), v.conjugate(), v.real, v.imag, np.real_if_close(v)
np.angle(v - 1), np.angle(1 - v, deg=True), np.nan_to_num(v), np.select([m > 1.2, v > 1], [m, v], s)
np.isclose(m, v, 0.1), np.allclose(m, m), np.array_equal(m, v), np.array_equal(m, m), np.array_equiv(m, v), m
np.isposinf(v), np.isneginf(v), np.isreal(v), np.iscomplex(v), np.iscomplexobj(v), np.empty_like(v) > np.inf, v
np.count_nonzero(m * (m > 1)), np.count_nonzero(m * (m > 1), 0, keepdims=True), m
np.atleast_3d(s), np.atleast_3d(v, m, t), np.rollaxis(t, 2), np.rollaxis(t, 0, 3), np.rollaxis(t, 0, -1)
np.rot90(m), np.rot90(t, -1, (2, 1)), np.rot90(m, 2), np.rot90(m, 4), np.fliplr(t), np.flipud(v)
np.array_split(w, 3), np.array_split(m, 6, 1), np.array_split(w, [2, 9]), np.array_split(v, 1)
np.broadcast_arrays(m, v, 1), np.hsplit(v, 2), np.hsplit(t, [1]), np.vsplit(m, 3), np.dsplit(t, 2)
np.meshgrid(u, v), np.meshgrid(u, v, s, indexing="ij"), np.meshgrid(u, [1, 2], m, sparse=True), np.meshgrid(u)
np.lib.stride_tricks.sliding_window_view(w, 3), np.lib.stride_tricks.sliding_window_view(m, (2, 3))
np.lib.stride_tricks.sliding_window_view(t, (2, 2, 2), (-1, 1, 2))
np.kron(m, q), np.kron(u, t), np.kron(m, u), np.kron(s, u), np.kron(np.eye(2, dtype=u.dtype), u)
np.cross(u, q), np.cross(t, u, axisa=1, axisc=0), np.cross(q, q.T, axis=0)
np.sort(w), np.sort(t, 1), np.sort(m, None), np.sort(m, kind="stable"), np.sort(m[:0]), np.sort(m[:, :0])
np.argsort(m, 0, stable=True), m.argsort(None, "stable"), np.argsort(s), np.partition(w, 3)[3], w[w.argpartition(2)[2]]
np.partition(m, (0, 2), 0), np.take_along_axis(m, np.argpartition(m, 1, 0), 0)
np.searchsorted(np.sort(w), m), np.sort(w).searchsorted(w, "right"), np.searchsorted(w, s, sorter=w.argsort()), w
np.median(w), np.median(m), np.median(t, 1, keepdims=True), np.median(t, (2, 0)), np.median(s)
np.quantile(w, 0.3), np.quantile(m, [0, 0.4, 1], 1), np.quantile(t, [[0.2], [0.9]], (0, 2), keepdims=True)
np.quantile(w, u / 2), np.quantile(s, 0.5), np.quantile(m, np.float32(0.3), 0)
[np.quantile(m, [0.1, 0.5, 1], 1, method=how) for how in ("lower", "higher", "nearest", "midpoint")]
np.interp(m, np.sort(u), u**2), np.interp(w, [0.7, 1, 1.2], u, -1, s), np.interp(s, [1], u[:1])
np.interp(9 * w, 9 * v, v, period=2.5), np.interp([0.9, 1.1], np.sort(w), np.arange(7))
np.cumprod(w), np.cumprod(t, 1), m.cumprod(), np.cumprod(s), np.cumprod(m[:0], 0), np.cumprod(m[:1], 0)
[(np.convolve(w, v, mode), np.convolve(u, w, mode), np.convolve(v, v**2, mode)) for mode in ("full", "same", "valid")]
[(np.correlate(w, v, mode), np.correlate(v, w, mode), np.correlate(u, v, mode)) for mode in ("full", "same", "valid")]
np.convolve(s, u), np.convolve(w, [1, -1]), np.cov(m), np.cov(v), np.cov(v, v**2, bias=True), np.cov(m, rowvar=False)
np.cov(m, v, ddof=2), np.cov(m, fweights=[1, 0, 2, 3]), np.cov(m, aweights=v), np.cov(m, None, 1, 0, 1, [1, 1, 2, 3], v)
np.cov(m[:2], rowvar=False, ddof=0), np.cov(m.T, q[:1].T[[0, 1, 2, 0]], False), np.cov(m, dtype=m.dtype)
np.linspace(s, 3, 5), np.linspace(u, 2 * q, 4, False, True, axis=-1), np.linspace(0, s, 1), np.linspace(s, 1, 0)
np.ptp(w), np.ptp(t, (0, 2), keepdims=True), np.logspace(s, 1, 3), np.logspace(0, s, 3, False, u, axis=-1)
np.apply_along_axis(np.outer, 1, m[None, :2, :2], u), np.apply_along_axis(np.sum, 0, m), np.apply_along_axis(np.sin, 0, u)
np.gradient(w), np.gradient(m, 0.5), np.gradient(m, s, v.cumsum()), np.gradient(t, u.cumsum(), axis=1, edge_order=2)
np.gradient(w, s, edge_order=2), np.gradient(t, axis=0)
special.erf(m - 1), special.erfc(3 * m), special.erfinv(m - 1), special.expit(m), special.logit(m / 2)
special.gamma(3 * m), special.gammaln(9 * m), special.gammaln(-3 * v), special.digamma(m), special.psi(-3 * v)
special.betaln(m, v), special.xlogy(m, v), special.xlog1py(s, m), special.ndtr(m - 1), special.log_ndtr(9 - 9 * m)
special.ndtri(v / 2), special.erfcinv(m), special.beta(m, v), np.i0(v), special.i0(v - 1), special.i1(9 * v)
special.j0(9 * v), special.j1(-v), special.i0e(60 * v), special.i1e(-60 * v), special.i0e(-v)
special.gammainc(s, v), special.gammaincc(9 * v, 9 * s), special.betainc(s, 3, v / 2), special.betaincc(2, v, s / 2)
logsumexp(m), logsumexp(m, 1, v, True), logsumexp(t, (0, 2), v - 1, return_sign=True), logsumexp(s, b=u)
expm(q / 4), expm(9 * (r - r.mT)), expm(q[:1, :1]), np.linalg.multi_dot([u, m, m.T, q]), np.linalg.multi_dot([q, m, v])
[f(m + np.diag([np.nan] * 4)[:3].astype(m.dtype), 1) for f in (np.nansum, np.nanprod, np.nanmean, np.nanmin, np.nanmax)]
np.nanvar(np.where(m > 0.7, m, np.nan), ddof=1), np.nanstd(np.where(t > 0.6, t, np.nan), (0, 2), keepdims=True)
np.nansum(m), np.nanprod(v), np.nanmean(m, 0), np.nanmin(m, initial=1), np.nanmax(t, (0, 1), keepdims=True)
np.polyval(u, m), np.polyval([1, 2], v), np.polyval(v, 2.0), np.polyval(m, v), np.vander(v), np.vander(u, 5, True)
np.block([[q, m], [u, v]]), np.block([u, s, 1]), np.block([[[s]], [[s]]]), np.delete(m, [0, -1], 1), np.delete(m, 5)
np.delete(w, slice(1, 5, 2)), np.insert(v, 1, s), np.insert(m, 1, u, 1), np.insert(m, [0, 3], v, 0), np.insert(m, 2, 7)
np.corrcoef(m), np.corrcoef(v, v**2), np.corrcoef(m.T, rowvar=False), np.corrcoef(v), np.bincount([0, 3, 3], u)
np.trapezoid(m), np.trapezoid(m, u, axis=0), np.trapezoid(t, dx=s), np.trapezoid(m, m**2), np.bincount([1, 0, 1], u, 5)
np.percentile(w, 30), np.percentile(m, [0, 40], 1), np.cumulative_sum(v), np.cumulative_prod(m, axis=1)
np.cumulative_sum(m, axis=0, include_initial=True), np.cumulative_prod(v, include_initial=True)
polygamma(0, v), polygamma(1, 9 * m), polygamma(2, -3 * v), polygamma([[1], [4]], v)
np.linalg.eigh(q), np.linalg.eigh(r, "U"), np.linalg.eigvalsh(r), np.linalg.eigvalsh(q, UPLO="U"), np.linalg.eigh(q[:1, :1])
np.linalg.svd(q), np.linalg.svd(m), np.linalg.svd(t.mT), np.linalg.svd(t, compute_uv=False)
np.linalg.svd(m[:2], False), np.linalg.svd(t.mT[..., :2], full_matrices=False), np.linalg.svd(m[:1]).S
np.linalg.qr(q), np.linalg.qr(t), np.linalg.qr(m.T), np.linalg.qr(t.mT, "complete"), np.linalg.qr(m.T, mode="r")
np.linalg.pinv(q), np.linalg.pinv(m), np.linalg.pinv(t.mT), np.linalg.pinv(q, hermitian=True)
np.linalg.pinv(m, 0.5), np.linalg.pinv(t.mT, rtol=0.5), np.linalg.pinv(m, rtol=None)
np.linalg.lstsq(m.T, v), np.linalg.lstsq(m, q, rcond=None), np.linalg.lstsq(m.T, t[0].T, -1), np.linalg.lstsq(m, u, 0.5)
[np.linalg.matrix_power(r, n) for n in (0, 1, 2, 5, -3)]
[np.linalg.norm(m, order) for order in (2, -2, "nuc")], np.linalg.norm(t, 2, (2, 0), True)
np.linalg.matrix_norm(t), np.linalg.matrix_norm(t, ord="nuc", keepdims=True), np.linalg.vector_norm(t)
np.linalg.vector_norm(t, axis=(0, 2), ord=1, keepdims=True), np.linalg.vector_norm(m, axis=1, ord=np.inf)
solve_triangular(q, u), solve_triangular(q, m, lower=True), solve_triangular(q, m, "T"), solve_triangular(q, u, 1, True)
solve_triangular(q, m, unit_diagonal=True, check_finite=False), solve_triangular(r, t, 1), solve_triangular(r, m, 0, True)
cho_solve((q, True), u), cho_solve((q, False), m), cho_solve((np.linalg.cholesky(r), True), t), cho_solve((q, True), t)
""".strip().splitlines()  # noqa: E501
# SciPy cannot dispatch these, so they are called by our names.
SPECIAL, LINALG = ("polygamma", "logsumexp"), ("solve_triangular", "cho_solve", "expm")
OURS = {f: getattr(mg.special, f) for f in SPECIAL} | {f: getattr(mg.linalg, f) for f in LINALG}


def on_stacks(solve, a, b):
    """SciPy 1.14 solves one system at a time."""
    return solve(a, b) if b.ndim == 1 else np.vectorize(solve, signature="(n,n),(n,k)->(n,k)")(a, b)


SCIPYS = {f: getattr(special, f) for f in SPECIAL} | {
    "expm": scipy.linalg.expm,
    "cho_solve": lambda pair, b: on_stacks(lambda c, b: scipy.linalg.cho_solve((c, pair[1]), b), pair[0], b),
    "solve_triangular": lambda a, b, *options, **more: on_stacks(
        lambda a, b: scipy.linalg.solve_triangular(a, b, *options, **more), a, b
    ),
}


def case(expression, dtype=np.float64, seed=0):
    """The expression as a function of the variables in it, and values for them."""
    code = compile(expression, "<expression>", "eval")
    names = sorted(SHAPES.keys() & set(re.findall(r'(?<![\w"])\w(?![\w"])', expression)))
    rng = np.random.default_rng(seed)
    args = [rng.uniform(0.5, 1.5, SHAPES[name]) + (np.diag([2, 3, 5]) if name in "qr" else 0) for name in names]

    def f(*xs):
        functions = OURS if isinstance(xs[0], mg.Tensor) else SCIPYS
        return flatten(eval(code, {"np": np, "special": special, **functions, **dict(zip(names, xs))}))[0]

    return f, [np.array(x, dtype) for x in args]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_values_are_numpys(expression, dtype):
    f, args = case(expression, dtype)
    tolerance = 1e-4 if dtype is np.float32 else 1e-11
    for found, expected in zip(f(*(mg.Tensor(x, requires_grad=True) for x in args)), f(*args), strict=True):
        found = found.numpy() if isinstance(found, mg.Tensor) else found
        np.testing.assert_allclose(np.asarray(found), np.asarray(expected), tolerance, tolerance, strict=True)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_derivatives(expression):
    f, args = case(expression)
    ends = np.cumsum([x.size for x in args])  # as one input, which is checked several times sooner
    of_one = lambda x: f(*(part.reshape(like.shape) for part, like in zip(np.split(x, ends), args)))
    mg.check_grads(of_one, (np.concatenate(args, None),), order=2)


def with_derivatives(f):
    def all_three(*xs):
        floats = lambda *xs: [y for y in map(mg.Tensor.copy, map(as_tensor, f(*xs))) if y.dtype.kind == "f"]
        values, pullback = mg.vjp(floats, *xs)
        return f(*xs), pullback([y * y for y in values]), mg.jvp(floats, xs, [x * x for x in xs])[1]

    return all_three


def as_tensor(x):
    return x if isinstance(x, mg.Tensor) else mg.Tensor(x)


def assert_close(found, expected):
    for a, b in zip(flatten(found)[0], flatten(expected)[0], strict=True):
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), 1e-9, 1e-10, strict=True)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_batched_and_compiled_with_derivatives(expression):
    (f, first), (_, second) = case(expression), case(expression, seed=1)
    f = with_derivatives(f)
    rows = [f(*map(mg.Tensor, args)) for args in (first, second)]
    expected = [np.stack(list(map(np.asarray, pair))) for pair in zip(*(flatten(row)[0] for row in rows))]
    batch = [np.stack(pair, -1) for pair in zip(first, second)]
    assert_close(mg.vmap(f, -1)(*batch), expected)
    compiled = mg.jit(f)
    assert_close(compiled(*first), rows[0])
    assert "numpy" not in compiled.source(*first)


def test_every_function_has_an_expression():
    text = " ".join(EXPRESSIONS)
    assert [name for name in [*ON_NEED, *mg.special.__all__] if f"{name}(" not in text] == []


def test_the_manual_lists_what_the_table_holds():
    page = (
        (Path(mg.__file__).parents[1] / "docs/reference/ops.md").read_text("utf-8").partition("### What is missing")[0]
    )
    rows = [line for line in page.splitlines() if line.startswith("|") and not line.startswith("| Kind")]
    spans = [span for row in rows for span in row.split("|", 2)[2].split("`")[1::2]]
    listed = {name for span in spans for name in span.split() if name.isidentifier()}
    ours = {*mg.__all__, *mg.linalg.__all__, *mg.special.__all__}
    numpys = {name.rpartition(".")[2] for name in FUNCTIONS if "." in name or hasattr(np, name)}
    other_names = {"absolute", "amax", "amin", "concat", "bitwise_and", "bitwise_or", "bitwise_xor", "invert"}
    assert numpys - other_names | set(mg.linalg.__all__ + mg.special.__all__) <= listed <= numpys | ours | {"psi"}


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, bool])
def test_integers_and_booleans(dtype):
    calls = """
    np.sort(m); np.argsort(m, stable=True); np.searchsorted(np.sort(v), m); np.searchsorted(np.sort(v), 1.5)
    np.median(m, 0); np.quantile(m, 0.3); np.quantile(m, 0.3, method="lower"); np.interp(m, [0, 9], [1, 2])
    np.cumprod(m, 1); np.convolve(v, v); np.cov(m); np.kron(v, m); np.meshgrid(v, v); np.cross(m[:, :3], v[:3])
    np.round(m + 0); np.round(9 * m, -1); np.trunc(m); np.fmax(m, v); np.nan_to_num(m); np.conj(m); np.imag(m)
    np.sinc(m); np.gradient(m); np.linspace(v, 9, 4); np.linspace(0, v, 4, dtype=int); np.isclose(m, v)
    np.linalg.matrix_power(m[:, :3], 3); np.linalg.eigvalsh(m[:, :3]); np.linalg.pinv(m); np.linalg.norm(m, 2)
    """.strip().replace("\n    ", "; ").split("; ")  # fmt: skip
    m = np.array([[3, 0, 1, 2], [1, 5, 0, 7], [2, 2, 20, 1]]).astype(dtype)
    for call in calls:
        f = lambda m, call=call: eval(call, {"np": np, "m": m, "v": m[0]})
        try:
            expected = f(m)
        except TypeError:  # such as the difference of booleans
            continue
        assert_close(mg.tree_map(lambda y: y[0], mg.vmap(f)(m[None])), expected)
