"""The caller's arrays: no call changes them, and changing them later changes no result."""

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse

import minigrad as mg
from minigrad.extend import borrow, flatten

VIEWS = {
    "broadcast": lambda a: np.broadcast_to(a[0, :2], (3, 2)),
    "broadcast far": lambda a: np.broadcast_to(a[0, :2], (200_000, 2)),
    "a column of a large array": lambda a: np.broadcast_to(a[:, 0], len(a)),
    "windows": lambda a: sliding_window_view(a[:9].ravel()[::-1], 100),
    "pandas": lambda a: pd.DataFrame(a[:3], copy=False).to_numpy(),
    "a large broadcast": lambda a: np.broadcast_to(a, (2, *a.shape)),
    "many windows": lambda a: sliding_window_view(a.ravel(), 3),
    "a large frame": lambda a: pd.DataFrame(a, copy=False).to_numpy(),
    "a buffer": lambda a: np.frombuffer(memoryview(a[0]).toreadonly()),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_of_writable_memory_is_copied(name, run, equals):
    a = np.arange(250_000.0).reshape(500, 500)
    view, w = VIEWS[name](a), mg.Tensor(1.0, requires_grad=True)
    y, expected = run(lambda w, view: np.sum(w * view))(w, view), view.sum()
    a *= 10
    y.backward()
    equals(w.grad, expected)


def test_a_copy_of_overlapping_elements_takes_no_more_memory_than_they_do():
    line = np.ones(100_000)
    for x in np.broadcast_to(line, (10**7, len(line))), sliding_window_view(line, 50_000):
        low, high = np.lib.array_utils.byte_bounds(mg.Tensor(x).numpy())
        assert high - low == line.nbytes


def test_only_memory_that_cannot_change_is_borrowed(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(3))
    value = mg.Tensor(np.ones(200_000)).numpy()
    for x in (value, np.load(tmp_path / "x.npy", mmap_mode="r")[1:], borrow(np.ones((3, 2)))[1:].T):
        assert np.shares_memory(mg.Tensor(x).numpy(), x) and not x.flags.writeable
    writable = np.load(tmp_path / "x.npy", mmap_mode="r+")
    assert not np.shares_memory(mg.Tensor(np.broadcast_to(writable, (2, 3))).numpy(), writable)


def train(x):
    w = mg.Tensor(x, requires_grad=True)
    w.grad = x
    (w + 0).backward(x)
    with mg.no_grad():
        w -= x
    return w.grad


LOSS = lambda x: np.sum(np.tanh(x) * x[0])
STEP = lambda carry, row: (carry.at[0].add(row), row)
IMAGE = lambda x: x[None, :, :, None]
CALLS = {
    "State": lambda x: [(state := mg.State(x)).value, setattr(state, "value", x), state.value],
    "callback": lambda x: mg.callback(lambda x: x, x, mg.Tensor(x)),
    "checkpoint": lambda x: mg.grad(mg.checkpoint(LOSS))(x),
    "cond": lambda x: mg.jit(mg.cond, (1, 2))(True, lambda x: x.at[0].set(1), lambda x: x, x),
    "while_loop": lambda x: mg.jit(lambda x: mg.while_loop(lambda c: c[0, 0] < 23, lambda c: c.at[0].add(1), x))(x),
    "random": lambda x: [mg.random.categorical(x), mg.random.bernoulli(x > 0)],
    "special": lambda x: [mg.special.gammaln(x), mg.special.xlogy(x, x)],
    "convolve": lambda x: mg.convolve(x[0], x[1]),
    "interp": lambda x: mg.interp(x, x[0], x[1]),
    "meshgrid": lambda x: mg.meshgrid(x[0], x[1]),
    "one_hot": lambda x: mg.one_hot(x, 22),
    "quantile": lambda x: mg.quantile(x, 0.3),
    "searchsorted": lambda x: mg.searchsorted(x[0], x),
    "sliding_window_view": lambda x: mg.sliding_window_view(x, 2, 0),
    "einsum": lambda x: mg.einsum("ij,jk", x, x),
    "Tensor": train,
    "astype": lambda x: mg.astype(x, x.dtype),
    "broadcast_to": lambda x: mg.broadcast_to(x, (2, *x.shape)),
    "check_grads": lambda x: mg.check_grads(LOSS, (x,), order=1),
    "clip": lambda x: mg.clip(x, x, 1),
    "custom_vjp": lambda x: mg.vjp(mg.custom_vjp(lambda x: x, lambda g, out, x: (g,)), x)[1](x),
    "draw": lambda x: mg.draw(LOSS, x).source and None,
    "elementwise": lambda x: mg.elementwise(lambda x: x, lambda out, x: 1)(x),
    "hvp": lambda x: mg.hvp(LOSS, x, x),
    "jit": lambda x: mg.jit(lambda x: (x, x.at[0].set(x[1]), mg.scan(STEP, x, x)))(x),
    "jvp": lambda x: mg.jvp(lambda x: x.at[0].set(1).at[1].add(x[2]), (x,), (x,)),
    "linalg": lambda x: [mg.linalg.norm(x), mg.linalg.slogdet(x), mg.linalg.solve(x, x), mg.linalg.cholesky(x)],
    "pad": lambda x: mg.pad(x, 0),
    "scan": lambda x: mg.scan(STEP, x, x),
    "take_along_axis": lambda x: mg.take_along_axis(x, np.zeros((len(x), 1), int)),
    "tree_map": lambda x: mg.tree_map(mg.square, [x]),
    "vjp": lambda x: mg.vjp(lambda x: x.at[0].set(x[1]), x)[1](x),
    "vmap": lambda x: mg.vmap(lambda row: row)(x),
    "Sparse": lambda x: mg.Sparse(sparse.csr_array(np.eye(len(x)))) @ x,
    "numeric": lambda x: mg.numeric(lambda x: x)(x),
    "odeint": lambda x: mg.odeint(lambda t, y: -y, x, np.array([0, 0.01])),
    "stats": lambda x: mg.stats.norm.logpdf(x, x),
    "tap": lambda x: mg.tap(len, mg.Tensor(x)),
    "where": lambda x: mg.where(x, x, x),
}
CALLS.update({name: lambda x, name=name: getattr(mg, name)(x, -1) for name in ["reshape", "roll", "expand_dims"]})
for name in ["grad", "value_and_grad", "jacfwd", "jacrev", "hessian"]:
    CALLS[name] = lambda x, name=name: getattr(mg, name)(LOSS)(x)
for name in ["conv", "conv_transpose"]:
    CALLS[name] = lambda x, name=name: getattr(mg, name)(IMAGE(x), x[:2, :2, None, None])
for name in ["avg_pool", "max_pool"]:
    CALLS[name] = lambda x, name=name: getattr(mg, name)(IMAGE(x), (1, 1))
TAKE_NO_ARRAY = {"TraceError", "detect_anomaly", "load", "no_grad", "to_onnx"}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", sorted({*mg.__all__, *mg._NOT_STARRED} - TAKE_NO_ARRAY))
def test_no_public_call_changes_its_input(name, tmp_path):
    arity = 2 if name in ("dot", "outer", "kron") else getattr(getattr(np, name, None), "nin", 1)
    call = {**CALLS, "save": lambda x: mg.save(tmp_path / "x", x)}.get(name)
    for dtype in (np.float64, np.float32, ">f8", np.int16):
        for layout in (lambda a: a, lambda a: a.T, lambda a: a[::-1, ::-1]):
            memory = (np.random.default_rng(0).integers(0, 2, (18, 18)) + 20 * np.eye(18)).astype(dtype)
            x, before = layout(memory), memory.tobytes()
            for y in flatten(call(x) if call else getattr(mg, name)(*[x] * arity))[0]:
                assert not np.shares_memory(y.numpy() if isinstance(y, mg.Tensor) else y, memory)
            assert memory.tobytes() == before and x.flags.writeable and x.dtype == dtype
