"""Every function that NumPy hands to us gives NumPy's values and dtype, for every dtype, eagerly and compiled."""

import itertools

import numpy as np
import pytest

import minigrad as mg
from minigrad.core.tensor import FUNCTIONS
from minigrad.extend import flatten
from minigrad.ops.dispatch import ON_NEED

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DTYPES = [np.dtype(code) for code in "?bhilBHILfd"]
COMPILED = [np.dtype(code) for code in "?Blf"]  # one of each kind, since every dtype needs kernels of its own
MAKING_AND_WRITING = "array asarray asanyarray ascontiguousarray zeros ones empty full eye identity tri arange copyto"
MAKING_AND_WRITING += " fill_diagonal put putmask place put_along_axis"  # tested with assignment
NAMES = FUNCTIONS.keys() - ON_NEED - set(MAKING_AND_WRITING.split())  # ON_NEED has its table in test_library.py
UFUNCS = sorted(name for name in NAMES if isinstance(getattr(np, name, None), np.ufunc) and name != "matmul")
# In a vector v, a matrix m and a square matrix q, all of one dtype.
CALLS = """
np.sum(m); m.sum(0, m.dtype); np.sum(m, 1, where=v > 1, initial=1); np.prod(m, 0); m.prod(1, m.dtype); np.cumsum(m, 1)
np.mean(m); np.mean(m, 0, np.float32); m.mean(1, np.int64); np.var(m, 0, correction=1); np.std(m, 1, correction=1)
np.var(m, mean=np.mean(m, keepdims=True)); np.std(m, where=v > 0); np.average(m, 1, v > 0)
np.average(m, 0, returned=True)
np.average(m[None], (2, 1), np.arange(12).reshape(4, 3), True); np.average(q, weights=q, keepdims=True)
np.max(m, 0); np.amax(m); np.min(m, 1); np.amin(m, initial=1); np.argmax(m, 1); np.argmin(m); np.any(m, 0); np.all(m)
np.any(m, 1, where=v > 1); np.all(m, where=v > 0); np.inner(m, v[0])
np.add.reduce(m); np.maximum.reduce(m); np.add.accumulate(v); np.multiply.outer(v, v); np.diff(m)
np.clip(m, -5, 300); np.clip(m, 1, 2.5); np.clip(m, v, None); np.where(m, v, 1); np.where(v, m, 0.5)
np.where(v, m, True)
m**2; m**3; m**0.5; m**3.0; np.power(m, 2.0); 2**(m > 1); m // 2; m % 3; m / 2; m + True; m * 1.5; abs(m); -m; +m; ~m
m > -1; m == 300; m < 2**63; m >= -(2**70); m != 0.5
q @ m; np.dot(m, v); np.dot(v, 2); np.inner(v, v); np.inner(2, m)
np.vdot(m, m); np.outer(v, v); np.tensordot(q, m, 1)
np.einsum("ij,j", m, v); np.einsum("ij->", m); np.einsum("ii", q); np.trace(m); np.diagonal(m); np.diag(v, 1)
np.tril(m); np.triu(m, 1); np.tril(v); np.where(np.logical_not(np.tril(m)), 0, m)
np.linalg.norm(m); np.linalg.norm(v, 1); np.linalg.norm(v, 3); np.linalg.norm(v, 0); np.linalg.norm(m, np.inf)
np.linalg.det(q); np.linalg.slogdet(q); np.linalg.inv(q); np.linalg.solve(q, np.float32([1, 2, 3]))
np.linalg.cholesky(q)
np.reshape(m, -1); np.ravel(m); np.transpose(m); np.matrix_transpose(m); np.swapaxes(m, 0, 1); np.moveaxis(m, 0, 1)
np.squeeze(m[:1]); np.expand_dims(v, 0); np.broadcast_to(v, (2, 4)); np.atleast_1d(v[0]); np.atleast_2d(v); np.copy(v)
np.concatenate([m, q], 1); np.concat([v, v > 1]); np.stack([v, v]); np.vstack([m, v]); np.hstack([v, 1])
np.column_stack([v, v]); np.append(v, 300); np.append(v, 0.5); np.split(v, 2); np.unstack(m); np.tile(v, 2)
np.repeat(v, 2); np.flip(m); np.roll(v, 1); np.pad(m, 1); np.pad(v, 1, constant_values=1); np.pad(v, 2, "reflect")
np.take(m, [1, 5]); np.take_along_axis(m, np.argmax(m, 1, keepdims=True), 1); np.astype(m > 1, m.dtype)
np.zeros_like(m); np.ones_like(v); np.full_like(v, 2.5); np.shape(m); np.ndim(m); np.size(m)
v.astype(np.result_type(v, 1))
""".strip().replace("\n", "; ").split("; ")  # fmt: skip


def operands(dtype):
    """Small numbers, and for integers the ends of their range."""
    m = np.array([[3, 0, 1, 2], [1, 5, 0, 7], [2, 2, 100, 1]]).astype(dtype)
    if dtype.kind in "if":
        m[1, :2] *= -1
    if dtype.kind in "iu" and dtype.itemsize < 4:
        m[1, 2:] = np.iinfo(dtype).min, np.iinfo(dtype).max
    return {"v": m[0].copy(), "m": m, "q": np.array([[90, 0, 0], [1, 80, 0], [0, 0, 3]]).astype(dtype)}


def in_numpy(call, values):
    """NumPy's result, or None if it refuses. A function such as sin gives float64 for every integer type."""
    try:
        result = eval(call, {"np": np, **values})
    except (TypeError, ValueError, OverflowError):
        return None
    function = getattr(np, call[3:].partition("(")[0], None)
    if isinstance(function, np.ufunc) and result.dtype.kind == "f":
        used = eval(f"[{call.partition('(')[2][:-1]}]", dict(values))
        dtype = np.result_type(*used)
        if dtype.kind != "f":
            return function(*(np.asarray(x, float) for x in used))
    return result


def assert_agree(calls, values, run):
    """All the calls that NumPy takes, in one function, which compiles far faster than each alone."""
    expected = {call: result for call in calls if (result := in_numpy(call, values)) is not None}
    tensors = {name: mg.Tensor(x) for name, x in values.items()}
    found = run(lambda values: {call: eval(call, {"np": np, **values}) for call in expected})(tensors)
    wrong = []
    for call in expected:
        for a, b in zip(*(map(np.asarray, flatten(tree[call])[0]) for tree in (found, expected)), strict=True):
            tolerance = 1e-5 if b.dtype == np.float32 else 1e-12
            alike = (a.shape, a.dtype) == (b.shape, b.dtype)
            if not alike or not (np.allclose(a, b, tolerance, 0, True) if b.dtype.kind == "f" else (a == b).all()):
                wrong.append(f"{call}: {a!r} for {b!r}")
    assert expected and not wrong, "\n".join(wrong)


def ufunc_calls(*forms):
    calls = [f"np.{name}({form})" for name in UFUNCS for form in forms if getattr(np, name).nin == 1 + form.count(",")]
    return [call.replace("reciprocal(m)", "reciprocal(m[2])") for call in calls]  # an integer 1 / 0 is undefined


def test_the_tables_have_every_function():
    owner = lambda name: np.linalg if name.startswith("linalg.") else np
    numpys = [name for name in NAMES if hasattr(owner(name), name.removeprefix("linalg."))]
    assert [name for name in numpys if name not in [*UFUNCS, "matmul"] and f"np.{name}(" not in "".join(CALLS)] == []


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_function_eagerly(dtype):
    assert_agree(CALLS + ufunc_calls("m", "m, v", "m, 2", "1.5, m", "m, True"), operands(dtype), lambda f: f)


@pytest.mark.parametrize("dtype", COMPILED, ids=str)
def test_every_function_compiled(dtype):
    assert_agree(CALLS + ufunc_calls("m", "m, v"), operands(dtype), mg.jit)


def test_every_pair_of_dtypes():
    calls = [*ufunc_calls("m, v"), "m @ v", "np.where(m > 1, m, v)", "np.vstack([m, v])", "np.average(m, 1, v)"]
    for first, second in itertools.permutations(DTYPES, 2):
        assert_agree(calls, {"m": operands(first)["m"], "v": operands(second)["v"]}, lambda f: f)


def test_huge_integers_of_both_signs_compare_exactly(run):
    values = {"i": np.int64([2**62 + 1, -1, 5]), "u": np.uint64([2**62, 2**64 - 1, 5])}
    assert_agree(["i == u", "i < u", "u <= i", "u > -1"], values, run)


STEPS = """
{} + {}; {} - {}; {} * {}; {} // {}; {} % {}; {} & {}; {} | {}; {} ^ {}; {} < {}; {} == {}; {} @ {}; ~{}; -{}; abs({})
np.maximum({}, {}); np.where({}, {}, {}); np.tril({}); np.clip({}, -5, 300); np.sign({}); np.ceil({}); np.square({})
{} + 3; {} * True; {} * 0.5; {}.T; {}[::-1]; {}.cumsum(0); {}.max(0) + {}; {}.sum(1) * {}; {}.any(0) ^ {}
np.diag({}[0])
""".strip().replace("\n", "; ").split("; ")  # fmt: skip


@pytest.mark.parametrize("seeds, run", [(range(60), lambda f: f), (range(1), mg.jit)], ids=["eager", "compiled"])
def test_random_programs(seeds, run):
    for seed in seeds:
        rng = np.random.default_rng(seed)
        values = {f"x{i}": rng.integers(-4, 5, (3, 3)).astype(code) for i, code in enumerate("??bBhlfd")}
        terms = list(values)
        while len(terms) < 30:
            term = f"({rng.choice(STEPS).format(*rng.choice(terms, 3))})"
            result = in_numpy(term, values)
            if result is not None and (result.dtype.kind != "f" or abs(result).max() < 1000):  # so nothing is rounded
                terms.append(term)
        assert_agree(terms, values, run)


@pytest.mark.parametrize(
    "f",
    [
        lambda k, n: k + n,
        lambda k, n: np.maximum(n, k),
        lambda k, n: k * (n - 301),
        lambda k, n: k.at[0].set(n),
        lambda k, n: np.full_like(k, n),
    ],
)
def test_a_python_int_that_does_not_fit_is_refused(f, run):
    with pytest.raises(OverflowError, match="out of bounds for uint8"):
        run(f)(mg.Tensor(np.uint8([10])), 300)


def test_python_integers_never_wrap_round():
    top = 2**63 - 1
    cases = [(lambda n: n * n, 2**40), (lambda n: n**3, 2**21), (lambda n: n + 1, top), (lambda n: -(-n - 1), top)]
    for f, n in cases:
        with pytest.raises(OverflowError):
            mg.jit(f)(n)
        assert mg.jit(f)(3).item() == f(3) and mg.jit(f)(3).dtype == np.int64
    assert mg.jit(lambda n: n + 1)(top - 1) == top
    with pytest.raises(ZeroDivisionError):
        mg.jit(lambda n: 7 // n)(0)


def test_python_numbers_as_arguments(run, same):
    f = lambda k, n, a, b: [k + n // 2, k < n, np.clip(k, -n, n), a + b, a - b, -a, a * b, a // b, a & b, k + (a + b)]
    k = np.uint8([10])
    same(run(f)(mg.Tensor(k), 300, True, True), f(k, 300, True, True))
    same(run(np.add)(True, True), np.True_)


def test_logarithms_are_exact_at_powers_of_their_base(run):
    assert run(np.log10)(mg.Tensor(10.0 ** np.arange(23))).tolist() == list(range(23))
    assert run(np.log2)(mg.Tensor(2.0 ** np.arange(-1000, 1000))).tolist() == list(range(-1000, 1000))


def test_weights_that_sum_to_zero_are_refused(run):
    with pytest.raises(ZeroDivisionError):
        run(lambda x, w: np.average(x, weights=w))(mg.Tensor([1.0, 2.0]), mg.Tensor([1, -1]))
