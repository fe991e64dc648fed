"""How NumPy's functions and SciPy's ufuncs, called on a Tensor, reach the ops of the same name (NEP 13 and 18)."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from minigrad.core.arrays import is_foreign
from minigrad.core.graph import Node, TraceError, is_traced, live_tags
from minigrad.core.tensor import FUNCTIONS, Tensor, as_tensor, is_differentiated, known_value
from minigrad.ops.base import F, register

_UFUNC_METHODS = {
    "add.reduce": "sum",
    "multiply.reduce": "prod",
    "maximum.reduce": "max",
    "minimum.reduce": "min",
    "add.accumulate": "cumsum",
}
# These give integers or booleans, so NumPy may have the values: there is no gradient to lose.
INSPECTIONS = {
    "allclose", "argpartition", "argsort", "argwhere", "array_equal", "array_equiv", "count_nonzero", "flatnonzero",
    "isclose", "iscomplex", "iscomplexobj", "isneginf", "isposinf", "isreal", "nonzero", "searchsorted",
}  # fmt: skip
ON_NEED: set[str] = set()


def on_need(*names: str) -> Callable[[F], F]:
    """Like `register`, for a function that takes over only where NumPy's own would lose something.

    On Tensors that nothing tracks or traces, NumPy's runs: it takes every argument and returns plain arrays.
    """

    def decorate(function: F) -> F:
        ON_NEED.update(names or [function.__name__])
        return register(*names)(function)

    return decorate


def all_on_need(**functions: Callable[..., Any]) -> None:
    ON_NEED.update(functions)
    FUNCTIONS.update(functions)


def _nodes(items: Any) -> list[Node]:
    """Of the Tensors among some arguments, which may be nested in lists."""
    nested = [node for x in items if type(x) in (list, tuple) for node in _nodes(x)]
    return [x.node for x in items if isinstance(x, Tensor)] + nested


def _is_needed(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    nodes = _nodes([*args, *kwargs.values()])
    return any(map(is_traced, nodes)) or (name not in INSPECTIONS and bool(live_tags(nodes)))


def _is_ours(ufunc: np.ufunc, args: Any) -> bool:
    """Whether to run our op of the ufunc's name. Another library's ufunc may share the name but not the meaning."""
    name = ufunc.__name__
    if getattr(np, name, None) is ufunc:
        return name in FUNCTIONS and (name not in ON_NEED or _is_needed(name, args, {}))
    is_scipys = getattr(sys.modules.get("scipy.special"), name, None) is ufunc
    return is_scipys and name in FUNCTIONS and _is_needed(name, args, {})


@register()
def array_ufunc(tensor: Tensor, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    if any(is_foreign(type(x), "__array_ufunc__") for x in (*args, *kwargs.get("out", ()))):
        return NotImplemented
    if method == "at" and isinstance(args[0], Tensor):
        raise TypeError(f"np.{name} cannot change a Tensor in place; write x = x.at[i].add(v)")
    if name in _UFUNC_METHODS and "out" not in kwargs:
        return FUNCTIONS[_UFUNC_METHODS[name]](*args, **{"axis": 0, **kwargs})
    if not kwargs and _is_ours(ufunc, args):
        if method == "__call__":
            return FUNCTIONS[name](*args)
        if method == "outer":
            x, y = map(as_tensor, args)
            return ufunc(x.reshape(x.shape + (1,) * y.ndim), y)
    return _in_numpy(getattr(ufunc, method), name, args, kwargs)


@register()
def array_function(tensor: Tensor, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if any(is_foreign(kind, "__array_function__") for kind in types):
        return NotImplemented
    name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
    if name in FUNCTIONS and kwargs.get("out") is None and (name not in ON_NEED or _is_needed(name, args, kwargs)):
        kwargs.pop("out", None)
        return FUNCTIONS[name](*args, **kwargs)
    return _in_numpy(function, name, args, kwargs)


def _in_numpy(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Leave a function that we lack to NumPy, which is safe as long as nothing is tracked."""
    keywords = ", ".join(f"{key}=" for key in kwargs)
    lack = f"minigrad has no {name}" + (f" with these keywords ({keywords})" if name in FUNCTIONS else "")
    advice = "Write it with supported ops, or declare it with mg.elementwise or mg.custom_vjp"
    if kwargs.get("out") is not None:
        lack, advice = "minigrad has no `arr += t` or out=", "Write arr = arr + t or mg.add(arr, t)"

    def plain(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return type(x)(map(plain, x)) if type(x) in (list, tuple) else x
        if known_value(x.node) is None:
            raise TraceError(
                f"{lack}, and NumPy cannot take over: values are unknown under jit, vmap and a compiled scan. "
                "Call it through mg.callback, or outside, or use supported ops such as mg.where, mg.max and mg.argmax."
            )
        if name not in INSPECTIONS and is_differentiated(x):
            raise TypeError(f"{lack}, and NumPy would lose the gradient. {advice}; or call .detach() first.")
        return x.numpy()

    return function(*map(plain, args), **{key: plain(value) for key, value in kwargs.items()})


# The functions that convert their arguments before a Tensor can have a say, and what to call in their place.
_STAND_INS = {
    **{name: f"mg.{name}" for name in ("logsumexp", "softmax", "log_softmax", "convolve")},
    **{name: f"mg.linalg.{name}" for name in ("cho_solve", "cholesky", "det", "eigh", "eigvalsh", "inv", "lstsq")},
    **{name: f"mg.linalg.{name}" for name in ("norm", "pinv", "qr", "solve", "solve_triangular", "svd")},
    "cho_factor": "(mg.linalg.cholesky(a), True), with mg.linalg.cho_solve",
    "svdvals": "mg.linalg.svd(a, compute_uv=False)",
    "polygamma": "mg.special.polygamma",
    "multigammaln": "a sum of mg.special.gammaln",
    "full": "mg.broadcast_to",
}


def _advice() -> str | None:
    """What to write instead, if it is a function of NumPy or SciPy that asks for an array. The stack tells."""
    advice = None
    for frame, _ in traceback.walk_stack(sys._getframe(3)):  # from the caller of `__array__` outward
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("numpy", "scipy"):
            break
        decorated = [frame.f_locals.get(name) for name in frame.f_code.co_freevars]  # a wrapper may convert first
        names = [frame.f_code.co_name, *(f.__name__ for f in decorated if isinstance(f, FunctionType))]
        if name := next((name for name in names if name in _STAND_INS), None):
            advice = f"{name} of {package} takes only arrays: use {_STAND_INS[name]}."
        elif package == "scipy" and advice is None:
            advice = "This function of SciPy takes only arrays: write it with mg.special and mg.linalg, or call it "
            advice += "through mg.callback, with mg.custom_vjp for its derivative."
    return advice


@register()
def as_array(tensor: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    if is_traced(tensor.node) or is_differentiated(tensor):
        advice = _advice()
        if advice and known_value(tensor.node) is None:
            raise TraceError(f"values are unknown under jit, vmap and a compiled scan. {advice}")
        tensor._untracked(
            "conversion to a NumPy array",
            advice
            or "Use mg.stack([t, u]) for np.array([t, u]) and mg.matmul(A, t), with a dense A, for A.dot(t) or a "
            "product with a sparse matrix or data frame; or call .numpy() or .detach() to drop the gradient.",
        )
    return np.array(tensor.numpy(), dtype=dtype, copy=copy)
