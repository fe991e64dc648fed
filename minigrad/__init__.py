"""minigrad: a tensor DAG with forward and reverse mode, batching, a compiler and pictures."""

# ruff: noqa: I001  (the sorter would give each op a line)
import importlib as _importlib
import typing as _typing

from minigrad.core.context import no_grad
from minigrad.debug.anomaly import detect_anomaly
from minigrad.core.autodiff import grad, hvp, jvp, value_and_grad, vjp
from minigrad.core.graph import TraceError
from minigrad.transforms.forks import lock as _fork_lock
from minigrad.transforms.state import State
from minigrad.transforms.taps import tap
from minigrad.pickles import publish as _publish
from minigrad.ops import linalg
from minigrad.ops.arithmetic import (
    absolute, add, arccos, arcsin, arctan, arctan2, clip, cos, cosh, divide, equal, exp, expm1, floor, floor_divide,
    greater, greater_equal, isfinite, isnan, less, less_equal, log, log1p, logical_and, logical_not, logical_or,
    logical_xor, maximum, minimum, multiply, negative, not_equal, power, remainder, sign, sin, sinh, sqrt, square,
    stop_gradient, subtract, tan, tanh,
)  # fmt: skip
from minigrad.ops.convolution import avg_pool, conv, conv_transpose, max_pool
from minigrad.ops.library import special  # noqa: F401
from minigrad.ops.library.arrangement import kron, meshgrid, sliding_window_view
from minigrad.ops.library.callback import callback
from minigrad.ops.library.elementary import round  # noqa: F401
from minigrad.ops.library.order import argsort, interp, median, quantile, searchsorted, sort
from minigrad.ops.library.sequences import convolve, cov, cumprod
from minigrad.ops.neural import (
    elu, gelu, leaky_relu, log_softmax, logaddexp, logsumexp, one_hot, relu, sigmoid, silu, softmax, softplus,
)  # fmt: skip
from minigrad.ops.pointwise import astype, where
from minigrad.ops.products import dot, einsum, matmul, outer, trace
from minigrad.ops.reductions import argmax, argmin, cumsum, max, mean, min, prod, std, sum, var
from minigrad.ops.selection import diag, take_along_axis
from minigrad.ops.shapes import (
    broadcast_to, concatenate, expand_dims, ones_like, pad, reshape, roll, squeeze, stack, transpose, zeros_like,
)  # fmt: skip
from minigrad.core.tensor import Tensor
from minigrad.core.mapping import tree_map

if _typing.TYPE_CHECKING:
    from minigrad import random, stats  # noqa: F401
    from minigrad.debug.checking import check_grads
    from minigrad.drawing import draw
    from minigrad.files import load, save
    from minigrad.export import to_onnx
    from minigrad.ode import odeint
    from minigrad.ops.library.user_ops import elementwise
    from minigrad.ops.library.numeric import numeric
    from minigrad.ops.sparse import Sparse
    from minigrad.transforms.jacobians import hessian, jacfwd, jacrev
    from minigrad.transforms.vmap import vmap
    from minigrad.transforms.control import checkpoint, cond, scan, while_loop
    from minigrad.transforms.custom import custom_vjp
    from minigrad.transforms.jit import jit

# What not every program needs is loaded from its module at first use.
_LAZY = {
    "Sparse": "ops.sparse", "check_grads": "debug.checking", "draw": "drawing", "elementwise": "ops.library.user_ops",
    "load": "files", "numeric": "ops.library.numeric", "odeint": "ode", "save": "files", "stats": "stats",
    "custom_vjp": "transforms.custom", "jit": "transforms.jit", "random": "random", "to_onnx": "export",
    "vmap": "transforms.vmap",
}  # fmt: skip
_LAZY |= dict.fromkeys(["hessian", "jacfwd", "jacrev"], "transforms.jacobians")
_LAZY |= dict.fromkeys(["checkpoint", "cond", "scan", "while_loop"], "transforms.control")

abs = absolute

# Public too, but left out of `import *`, where they would hide Python's `random` and `round`, and SciPy's modules.
_NOT_STARRED = ["random", "round", "special", "stats"]
__all__ = [
    # Tensors and transforms
    "Tensor", "TraceError", "check_grads", "custom_vjp", "detect_anomaly", "draw", "elementwise", "grad", "hessian",
    "hvp", "jacfwd", "jacrev", "jit", "jvp", "load", "no_grad", "save", "stop_gradient", "to_onnx", "tap",
    "tree_map", "value_and_grad", "vjp", "vmap",
    # Control flow, state and randomness
    "State", "checkpoint", "cond", "odeint", "scan", "while_loop",
    # Elementwise ops
    "abs", "add", "arccos", "arcsin", "arctan", "arctan2", "clip", "cos", "cosh", "divide", "exp", "expm1", "floor",
    "floor_divide", "log", "log1p", "logaddexp", "maximum", "minimum", "multiply", "negative", "power", "remainder",
    "sign", "sin", "sinh", "sqrt", "square", "subtract", "tan", "tanh", "where",
    # Comparisons and logic
    "equal", "greater", "greater_equal", "isfinite", "isnan", "less", "less_equal", "logical_and", "logical_not",
    "logical_or", "logical_xor", "not_equal",
    # Reductions and products
    "argmax", "argmin", "cumsum", "diag", "dot", "einsum", "linalg", "matmul", "max", "mean", "min", "outer", "prod",
    "std", "sum", "trace", "var",
    # Shapes
    "astype", "broadcast_to", "concatenate", "expand_dims", "ones_like", "pad", "reshape", "roll", "squeeze", "stack",
    "take_along_axis", "transpose", "zeros_like",
    # More of NumPy and SciPy
    "Sparse", "argsort", "callback", "convolve", "cov", "cumprod", "interp", "kron", "median", "meshgrid",
    "numeric", "quantile", "searchsorted", "sliding_window_view", "sort",
    # Networks
    "avg_pool", "conv", "conv_transpose", "elu", "gelu", "leaky_relu", "log_softmax", "logsumexp", "max_pool",
    "one_hot", "relu", "sigmoid", "silu", "softmax", "softplus",
]  # fmt: skip

_publish(__name__, [(name, globals()[name]) for name in [*__all__, *_NOT_STARRED] if name not in _LAZY])


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _fork_lock:  # a child that is forked in the middle of an import would wait for it for ever
        module = _importlib.import_module(f"{__name__}.{_LAZY[name]}")
    globals()[name] = value = getattr(module, name, module)
    _publish(__name__, [(name, value)])
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
