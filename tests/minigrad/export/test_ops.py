"""Every op in the table either runs in onnxruntime as it does here, or is refused by name."""

import itertools

import numpy as np
import pytest

import minigrad as mg
from minigrad import to_onnx
from minigrad.core.tensor import FUNCTIONS
from minigrad.ops.base import OPS
from tests.minigrad.ops.test_ops import BITWISE, DECLARED, SPECIAL, arity, derivatives, example
from tests.minigrad.test_random_programs import random_program, with_gradient

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# What networks and their gradients are made of must export in both precisions.
ESSENTIAL = """add subtract multiply divide negative square sqrt power exp expm1 log log1p sin cos tanh tanh_slope
absolute sign floor maximum minimum relu sigmoid softplus logaddexp where chain require astype reshape transpose
broadcast_to concatenate slice embed take scatter sum max min cumsum cumprod matmul conv windows overlap_add norm
log_softmax argsort searchsorted less equal isnan isfinite remainder floor_divide hypot"""


def run(model, *args):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {x.name: np.array(value) for x, value in zip(model.graph.input, args)})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", sorted(OPS))
def test_an_op_exports_or_is_refused_by_name(name, dtype, same):
    f, args = example(name, int if name in BITWISE else dtype)
    is_essential = name in ESSENTIAL.split()
    f = derivatives(f) if is_essential and f(*args).dtype.kind == "f" else f
    try:
        model = to_onnx(f, *args)
    except ValueError as error:
        assert (
            not is_essential and str(error).startswith("to_onnx cannot export ") and "test_ops.py, line" in str(error)
        )
        return
    others = [x[::-1] for x in args]
    same(run(model, *others), f(*others))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.uint8, bool])
@pytest.mark.parametrize("name", [name for name in DECLARED if name in FUNCTIONS and arity(name) < 3])
def test_an_elementwise_op_keeps_its_edges(name, dtype):
    f = FUNCTIONS[name]
    numbers = [*SPECIAL, 1e-7, 0.3, -20.0] if np.dtype(dtype).kind == "f" else [0, 1, 2, 3, -1, -7, 100]
    args = [np.array(x).astype(dtype) for x in zip(*itertools.product(numbers, repeat=arity(name)))]
    try:
        expected = f(*map(mg.Tensor, args)).numpy()
        model = to_onnx(f, *(np.ones(2, dtype) for _ in args))
    except (TypeError, ValueError) as error:
        assert "does not give" not in str(error)
        return
    (found,) = run(model, *args)
    assert found.dtype == expected.dtype
    tolerance = {"float32": 2e-5, "float64": 1e-13}.get(found.dtype.name, 0)
    floor = 1e-37 * bool(tolerance)
    np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol=tolerance, atol=floor)


@pytest.mark.parametrize("seed", range(15))
def test_a_random_program_with_loops_branches_and_gradients(seed, same):
    program, args, _ = random_program(seed, ties=seed % 2)
    args = [x.astype(np.float32) for x in args]
    total = lambda x, y, z: sum(np.sum(np.sin(part)) for part in program(x, y, z))

    def f(x, y, z):
        step = lambda x, a: (mg.cond(a > 0, lambda: x * np.cos(total(x, y, z)), lambda: x + a), x.sum())
        x, sums = mg.scan(step, x, np.float32([-0.25, 1]), reverse=seed % 3 == 0)
        y = mg.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, np.sin(c[1]) * sums[0]), (0, y), 3)[1]
        return [x, y, sums]

    f = with_gradient(f if seed % 3 else program)
    for found, expected in zip(run(to_onnx(f, *args), *args), mg.tree_map(np.asarray, [*f(*args)[0], *f(*args)[1]])):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)
