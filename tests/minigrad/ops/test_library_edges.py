"""Ties, zeros and tails in the rest of NumPy and SciPy; what is refused; and `callback`."""

import math

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from scipy import special

import minigrad as mg

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def each(f, order=1):
    """A derivative of an elementwise function."""
    return f if order == 0 else each(mg.grad(lambda x: f(x).sum()), order - 1)


def test_tied_elements_keep_their_order(run, equals):
    x = np.array([2.0, 1, 2, 1, 2])
    for jacobian in (mg.jacfwd, mg.jacrev):
        equals(run(jacobian(np.sort))(x), np.eye(5)[[1, 3, 0, 2, 4]])
        equals(run(jacobian(np.median))(x), [1, 0, 0, 0, 0])
        equals(run(jacobian(np.median))(np.ones(4)), [0, 0.5, 0.5, 0])


@pytest.mark.parametrize("dtype", [np.float64, np.int16, np.uint64, bool])
def test_sorting_and_searching_any_length_with_ties_and_nan(dtype, run, same):
    rng = np.random.default_rng(0)
    pool = np.array([0, 1, 2, 3, 70] + [-0.0, -1, np.inf, -np.inf, np.nan] * (np.dtype(dtype).kind == "f"), dtype)
    f = lambda x: (mg.argsort(x), mg.sort(x, 0), *(mg.searchsorted(mg.sort(x[0]), pool, s) for s in ("left", "right")))
    for n in (1, 2, 7, 16, 1000):
        x = rng.choice(pool, (3, n))
        places = [np.searchsorted(np.sort(x[0]), pool, side) for side in ("left", "right")]
        same(run(f)(x), (np.argsort(x, stable=True), np.sort(x, 0), *places))


def test_a_partition_of_many(run):
    x = np.random.default_rng(0).permutation(1000) * 1.0
    parts = run(mg.vmap(lambda x: np.partition(x, 300)))(x[None])[0]
    assert parts[300] == 300 and set(parts[:300]) == set(range(300))


def test_nan_reaches_a_median_or_a_quantile(run, same):
    x = np.array([[1, np.nan, 3, 0], [1, 2, 3, np.inf]])
    same(run(lambda x: (mg.median(x, 1), mg.quantile(x, 0.2, 1)))(x), (np.median(x, 1), np.quantile(x, 0.2, 1)))


def test_interp_at_its_knots_and_beyond(run, same):
    x = np.array([-np.inf, -1, 0, 0.5, 1, 1.5, 2, 2.5, 3, 4, np.inf, np.nan])
    for xp, fp in [([0, 1, 1, 3], [1, 2, 5, 7]), ([0, 0, 3, 3], [1, 2, 5, 7]), ([0, 1, 2, 3], [1, np.inf, np.inf, 7])]:
        same(run(mg.interp)(x, np.array(xp), np.array(fp)), np.interp(x, xp, fp))
    slopes = run(each(lambda x: np.interp(x, [0, 1, 3], [0, 2, 3])))(x[:-1])
    same(slopes, np.array([0, 0, 2, 2, 0.5, 0.5, 0.5, 0.5, 0.5, 0, 0]))


@pytest.mark.parametrize("x", [[2, 0, 3, 4, 5], [0, 0, 3, 0, 5], [2, 3, 4, 5, 0], [0]])
def test_cumprod_at_zeros(x, run, equals):
    x = np.array(x, float)
    mg.check_grads(np.cumprod, (x,), order=3)
    expected = [[np.prod(np.delete(x[: i + 1], j)) if j <= i else 0 for j in range(len(x))] for i in range(len(x))]
    equals(run(mg.jacrev(np.cumprod))(x), expected)


def test_cumprod_multiplies_from_the_left(run, equals):
    equals(run(mg.cumprod)(np.array([1e-200, 1e200, 1e200, 0, 1e300, 1e300])), [1e-200, 1, 1e200, 0, 0, 0])


def test_sinc_is_smooth_at_zero(run):
    for order, expected in enumerate([1, 0, -(math.pi**2) / 3, 0]):
        np.testing.assert_allclose(run(each(np.sinc, order))(np.array([0, 1e-12])), [expected] * 2, atol=1e-10)


def test_nan_and_infinities_are_skipped_or_replaced(run, same):
    x = np.array([np.nan, np.inf, -np.inf, 1.0, 2000])
    f = lambda x: [np.fmax(x, x[:, None]), np.fmin(x, 0), np.logaddexp2(x, x[:, None]), np.nan_to_num(x, posinf=3)]
    same(run(lambda x: mg.jvp(f, (x,), (x,))[0])(x), f(x))
    same(run(each(lambda x: np.nan_to_num(x) / 2 + np.fmax(x, 5)))(x), np.array([0, 1, 0, 0.5, 1.5]))


@pytest.mark.parametrize("dtype, rtol", [(np.float64, 1e-11), (np.float32, 1e-4)])
def test_the_far_tails_of_the_normal_law(dtype, rtol, run):
    z = np.array([60, 1e3, 1e5, 1e9], dtype)
    found = [run(each(mg.special.log_ndtr, order))(-z) for order in range(3)]
    z = z.astype(float)
    # From the asymptotic series of Mills' ratio.
    np.testing.assert_allclose(found[0], special.log_ndtr(-z), rtol)
    np.testing.assert_allclose(found[1], z + 1 / z - 2 / z**3 + 10 / z**5, rtol)
    np.testing.assert_allclose(found[2], -1 + 1 / z**2 - 6 / z**4 + 50 / z**6, rtol)
    mg.check_grads(special.log_ndtr, (np.array([-21.0, -19.0, -5.0, 6.0]),), order=3)

    x = np.array([5, 9] if dtype is np.float32 else [5, 26], dtype)
    bell = np.exp(-(x.astype(float) ** 2))
    np.testing.assert_allclose(run(mg.special.erfc)(x), [math.erfc(v) for v in x], rtol)
    np.testing.assert_allclose(run(each(special.erfc))(x), -2 / math.sqrt(math.pi) * bell, rtol)
    np.testing.assert_allclose(run(each(special.log_ndtr))(x), np.sqrt(bell / 2 / math.pi) / special.ndtr(x), rtol)
    assert run(each(special.log_ndtr, 2))(np.array([50, np.inf], dtype)).tolist() == [0, 0]


def test_xlogy_at_zero(run, equals):
    for f, edge in [(special.xlogy, 0.0), (special.xlog1py, -1.0)]:
        value, (in_x, in_y) = run(mg.value_and_grad(f, (0, 1)))(0.0, edge)
        assert (value, in_x, in_y) == (0, -np.inf, 0)
    counts = np.array([0.0, 2.0])
    equals(run(each(lambda p: special.xlogy(counts, p)))(np.array([0.0, 0.5])), [0, 4])
    equals(run(each(lambda p: special.xlogy(counts, p), 2))(np.array([0.0, 0.5])), [0, -8])


@pytest.mark.parametrize("n", [0, 1, 2, 3, 6, 25])
def test_polygamma_over_its_range(n, run):
    x = np.concatenate([np.geomspace(1e-6, 1e9, 60), -np.geomspace(0.01, 300, 20) - 0.003, [np.inf, np.nan]])
    np.testing.assert_allclose(run(lambda x: mg.special.polygamma(n, x))(x), special.polygamma(n, x), 1e-11)


def test_untracked_tensors_are_still_numpys_to_handle():
    x = mg.Tensor([[2.0, 1.0], [1.0, 3.0]])
    results = [np.sort(x), np.arcsinh(x), special.erf(x), special.expm1(x), *np.linalg.eigh(x), np.round(x)]
    assert {type(y) for y in [*results, np.quantile(x, [0.5], method="hazen")]} == {np.ndarray}
    x.requires_grad = True
    assert type(np.argsort(x)) is np.ndarray and np.allclose(x, x) is True and np.sort(x).requires_grad
    with mg.no_grad():
        assert type(np.sort(x)) is np.ndarray


@pytest.mark.parametrize(
    "call, name",
    [
        ("np.sort(x, order='a')", "order"), ("np.sort(x, kind='bogo')", "kind"), ("np.partition(x, 7)", "kth"),
        ("np.quantile(x, 0.5, method='hazen')", "method"), ("np.quantile(x, 0.5, weights=x)", "weights"),
        ("np.quantile(x, 1.5)", "range"), ("np.cumprod(x, out=np.ones(4))", "out="),
        ("np.linalg.svd(x, hermitian=True)", "hermitian"),
        ("np.linalg.qr(x, 'raw')", "mode"), ("np.arcsinh(x, where=True)", "where="), ("np.linalg.eig(x)", "eig"),
        ("np.convolve(x[0], x[0], 'wide')", "mode"),
        ("np.lib.stride_tricks.sliding_window_view(x, 1, 0, writeable=True)", "writeable"),
        ("np.cov(x, fweights=[0.5, 1])", "fweights"), ("np.cov(x, aweights=[-1, 1])", "aweights"),
        ("mg.special.polygamma(-1, x)", "orders"), ("mg.linalg.cho_solve(x, x)", "pair"),
        # What cannot dispatch names its stand-in.
        ("special.logsumexp(x)", "mg.logsumexp"), ("special.softmax(x)", "mg.softmax"),
        ("special.polygamma(1, x)", "mg.special.polygamma"),
        ("scipy.linalg.solve_triangular(x, x)", "mg.linalg.solve_triangular"),
        ("scipy.linalg.cho_solve((x, True), x)", "mg.linalg.cho_solve"),
        ("scipy.linalg.cho_factor(x)", "mg.linalg.cholesky"), ("scipy.linalg.cholesky(x)", "mg.linalg.cholesky"),
        ("scipy.linalg.eigh(x)", "mg.linalg.eigh"), ("scipy.linalg.solve(x, x)", "mg.linalg.solve"),
        ("scipy.stats.norm.logpdf(x)", "mg.stats"), ("scipy.linalg.expm(x)", "mg.linalg.expm"),
        ("scipy.linalg.sqrtm(x)", "mg.numeric"),
    ],
)  # fmt: skip
def test_a_refusal_names_the_cause(call, name, run):
    f = lambda x: eval(call, {"np": np, "mg": mg, "special": special, "scipy": scipy, "x": x}).sum()
    with pytest.raises((TypeError, ValueError), match=name):
        run(mg.value_and_grad(f))(np.eye(2))


def test_callback_with_trees_under_every_transform(run, same):
    seen = []

    def host(data, power, label):
        seen.append((type(data["x"]), label))
        data["x"] **= power  # its own copy
        return {"powers": data["x"], "count": (data["x"] > 2).sum()}

    f = lambda x: (mg.callback(host, {"count": 0, "powers": x}, {"x": x + 0}, 2, "text"), x + 0)
    x = np.array([[1.0, 2.0], [3.0, 4.0]])
    same(run(f)(mg.Tensor(x)), ({"count": np.int64(3), "powers": x**2}, x))
    same(run(mg.vmap(f))(x), ({"count": np.array([1, 2]), "powers": x**2}, x))
    step = lambda total, row: (total + mg.callback(np.cbrt, row, row), None)
    same(run(lambda x: mg.scan(step, np.zeros(2), x)[0])(x), np.cbrt(x).sum(0))
    assert set(seen) == {(np.ndarray, "text")}


def test_callback_runs_at_each_call_and_may_use_minigrad(equals):
    inner = mg.jit(mg.grad(lambda x: (x**3).sum()))
    f = mg.jit(lambda x: mg.callback(inner, x, x) + mg.callback(inner, x, np.ones(2)))
    equals([f(np.array([1.0, 2.0])), f(np.array([3.0, 0.0]))], [[6, 15], [30, 3]])


def test_custom_vjp_gives_a_callback_its_derivatives(run, same):
    i0 = mg.custom_vjp(lambda x: mg.callback(special.i0, x, x), lambda g, out, x: (g * i1(x),))
    i1 = mg.custom_vjp(lambda x: mg.callback(special.i1, x, x), lambda g, out, x: (g * (i0(x) - out / x),))
    x = np.array([0.5, 2.0])
    mg.check_grads(i0, (x,))
    same(run(mg.vmap(mg.grad(i0)))(x), special.i1(x))


def test_what_a_callback_gets_wrong_is_reported(run):
    x = mg.Tensor([1.0, 2.0])
    with pytest.raises(ValueError, match=r"shape \(\).*\(2,\)"):
        run(lambda x: mg.callback(np.sum, x, x))(x)
    with pytest.raises(TypeError, match="float64.*int64"):
        run(lambda x: mg.callback(np.sum, 0, x))(x)
    with pytest.raises(TypeError, match="`like` must be"):
        run(lambda x: mg.callback(np.sum, np.float64, x))(x)
    with pytest.raises(ZeroDivisionError):
        run(lambda x: mg.callback(lambda x: 1 / 0, x, x))(x)
    for jacobian in (mg.jacfwd, mg.jacrev):
        with pytest.raises(TypeError, match="custom_vjp"):
            run(jacobian(lambda x: mg.callback(np.cbrt, x, x)))(x)


@pytest.mark.parametrize("mode", ["full", "same"])
def test_the_margins_of_a_convolution_meet_no_infinity(mode, run, same):
    a, v = np.array([1.0, 2, 3, 4]), np.array([np.inf, 1, 2])
    same(run(lambda a, v: mg.convolve(a, v, mode))(a, v), np.convolve(a, v, mode))
    rows = np.stack([v, v[::-1]])
    same(mg.vmap(lambda v: mg.convolve(v, a, mode))(rows), np.array([np.convolve(v, a, mode) for v in rows]))


def test_cross_of_plane_vectors(equals):
    a, b = mg.Tensor([1.0, 2.0], requires_grad=True), np.array([np.inf, 4.0, 5.0])
    equals(np.cross(a, [3.0, 4.0]), -2)
    equals(np.cross(a, b), [10, -5, -np.inf])
    equals(np.cross(b, a), [-10, 5, np.inf])


@pytest.mark.parametrize("dtype, rtol", [(np.float64, 1e-11), (np.float32, 1e-6)])
def test_the_slopes_of_betaln_do_not_cancel(dtype, rtol, run):
    a = np.geomspace(0.1, 1e15, 33).astype(dtype)
    slopes = [run(each(lambda a: special.betaln(a, dtype(2)), order))(a) for order in (1, 2)]
    a = a.astype(float)  # B(a, 2) is 1 / (a (a + 1))
    np.testing.assert_allclose(slopes, [-1 / a - 1 / (a + 1), 1 / a**2 + 1 / (a + 1) ** 2], rtol)
