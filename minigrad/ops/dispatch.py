"""How NumPy's functions and SciPy's ufuncs, called on a Tensor, reach the ops of the same name (NEP 13 and 18).

Where we lack a function or one of its options, NumPy takes over, as long as that loses no derivative.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from types import FunctionType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from minigrad.core.arrays import is_foreign
from minigrad.core.errors import BLACK_BOX, TO_FILL, UNKNOWN, LostGradient
from minigrad.core.graph import Node, TraceError, is_traced, live_tags
from minigrad.core.tensor import (
    FUNCTIONS,
    Tensor,
    as_tensor,
    holds_tensors,
    is_differentiated,
    known_value,
    read_only,
    wrap,
)
from minigrad.ops import creation  # noqa: F401 (it registers its functions)
from minigrad.ops.assignment import WRITERS, ufunc_at, write_out
from minigrad.ops.base import F, register
from minigrad.ops.elements import MAX_ELEMENTS, stacked, to_elements
from minigrad.ops.views import Computed, in_c_order, layout_of, view_of, views_of

Args: TypeAlias = tuple[Any, ...]
Keywords: TypeAlias = dict[str, Any]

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
# These give views of their arguments, and are made of ops that do. The result of any other function is a copy.
VIEWS = {
    "array_split", "asanyarray", "asarray", "ascontiguousarray", "astype", "atleast_1d", "atleast_2d", "atleast_3d",
    "broadcast_arrays", "broadcast_to", "dsplit", "expand_dims", "flip", "fliplr", "flipud", "hsplit",
    "linalg.matrix_transpose", "matrix_transpose", "moveaxis", "ravel", "reshape", "rollaxis", "rot90", "split",
    "squeeze", "swapaxes", "transpose", "unstack", "vsplit",
}  # fmt: skip
# These may give a view too, but we compute it as a copy. NumPy says whether it is one, and of what kind.
_COMPUTED_VIEWS = {"diag", "diagonal", "einsum", "lib.stride_tricks.sliding_window_view", "linalg.diagonal", "real"}
# These make a Tensor to write to, in the memory order of their argument.
_CREATORS = {"array", "copy", "empty", "empty_like", "full", "full_like", "ones", "ones_like", "zeros", "zeros_like"}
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


def _nodes(items: Iterable[object]) -> list[Node]:
    """Of the Tensors among some arguments, which may be nested in lists."""
    nodes = []
    for x in map(stacked, items):
        if isinstance(x, Tensor):
            nodes.append(x.node)
        elif isinstance(x, (list, tuple)) and holds_tensors(x):
            nodes += _nodes(x)
    return nodes


def _is_needed(name: str, args: Args, kwargs: Mapping[str, object]) -> bool:
    """Whether NumPy's own function would lose a derivative, or lack a value."""
    nodes = _nodes([*args, *kwargs.values()])
    return any(map(is_traced, nodes)) or (name not in INSPECTIONS and bool(live_tags(nodes)))


def _is_ours(ufunc: np.ufunc, args: Args) -> bool:
    """Whether to run our op of the ufunc's name. Another library's ufunc may share the name but not the meaning."""
    name = ufunc.__name__
    if getattr(np, name, None) is ufunc:
        return name in FUNCTIONS and (name not in ON_NEED or _is_needed(name, args, {}))
    is_scipys = getattr(sys.modules.get("scipy.special"), name, None) is ufunc
    return is_scipys and name in FUNCTIONS and _is_needed(name, args, {})


@register()
def array_ufunc(tensor: Tensor, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    for x in (*args, *kwargs.get("out", ())) if kwargs else args:
        if type(x) is not Tensor and is_foreign(type(x), "__array_ufunc__"):
            return NotImplemented
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    if method == "__call__" and not kwargs and _is_ours(ufunc, args):  # the usual case first
        return _run(name, ufunc, args, kwargs)
    if method == "at":
        return ufunc_at(ufunc, *args) if isinstance(args[0], Tensor) else _into_array(ufunc.at, name, args, kwargs)
    if "out" in kwargs:
        return _ufunc_with_out(getattr(ufunc, method), name, args, kwargs)
    if name in _UFUNC_METHODS:
        return _run(_UFUNC_METHODS[name], getattr(ufunc, method), args, {"axis": 0, **kwargs})
    if method == "outer" and not kwargs and _is_ours(ufunc, args):
        x, y = map(as_tensor, args)
        return ufunc(x.reshape(x.shape + (1,) * y.ndim), y)
    if method == "__call__" and kwargs.keys() == {"dtype"} and _is_needed(name, args, kwargs):
        return ufunc(*(as_tensor(x).astype(kwargs["dtype"]) if kwargs["dtype"] else x for x in args))
    return _in_numpy(getattr(ufunc, method), name, args, kwargs)


def _ufunc_with_out(function: Callable[..., Any], name: str, args: Args, kwargs: Keywords) -> Any:
    (out, *more) = kwargs["out"]
    if more or not (isinstance(out, Tensor) or out.dtype == object):
        return _into_array(function, name, args, kwargs)
    del kwargs["out"]
    if not isinstance(out, Tensor):  # `x += t`, where x is `np.array([u, v])`
        out[...] = np.array(function(*args, **kwargs))
        return out
    casting = kwargs.pop("casting", "same_kind")
    mask = True if "." in name else kwargs.pop("where", True)  # a reduction's `where` chooses among its inputs
    with np.errstate(all=None if mask is True else "ignore"):  # NumPy would not compute what the mask leaves out
        return write_out(out, function(*args, **kwargs), mask, casting)


@register()
def array_function(
    tensor: Tensor, function: Callable[..., Any], types: Iterable[type], args: Args, kwargs: Keywords
) -> Any:
    for kind in types:
        if kind is not Tensor and is_foreign(kind, "__array_function__"):
            return NotImplemented
    name = _name_of(function)
    if name in WRITERS and args and not isinstance(args[0], Tensor):
        return _into_array(function, name, args, kwargs)
    return _call(name, function, args, kwargs, on_need=name in ON_NEED and name not in _CREATORS)


@lru_cache(maxsize=512)
def _name_of(function: Callable[..., Any]) -> str:
    return f"{function.__module__}.{function.__name__}".removeprefix("numpy.")


@register()
def call_method(name: str, args: Args, kwargs: Keywords) -> Any:
    """An array's method, such as `x.sum(0)`, with x first among the arguments."""
    return _call(name, getattr(np.ndarray, name), args, kwargs)


def _call(name: str, numpys: Callable[..., Any], args: Args, kwargs: Keywords, on_need: bool = False) -> Any:
    """Call our function of this name if there is one, and else NumPy's."""
    if kwargs and (out := kwargs.pop("out", None)) is not None:
        if isinstance(out, Tensor):
            return write_out(out, _call(name, numpys, args, kwargs))
        return _into_array(numpys, name, args, {**kwargs, "out": out})
    if name in _COMPUTED_VIEWS and (view := _computed_view(name, numpys, args, kwargs)) is not None:
        return view
    if name in VIEWS and name in FUNCTIONS:
        return _run(name, numpys, args, kwargs)
    if name not in FUNCTIONS or (on_need and not _is_needed(name, args, kwargs)):
        return _in_numpy(numpys, name, args, kwargs)
    result = _run(name, numpys, args, kwargs)
    if type(result) is Tensor:
        return _own(result, name, args)
    if type(result) in (list, tuple):
        return type(result)(_own(y, name, args) if type(y) is Tensor else y for y in result)
    return result


def _run(name: str, numpys: Callable[..., Any], args: Args, kwargs: Keywords) -> Any:
    """Call our function. If it refuses an option or a dtype, and nothing is tracked, NumPy's may yet take it."""
    try:
        return FUNCTIONS[name](*args, **kwargs)
    except (TypeError, ValueError, NotImplementedError) as error:
        if "unexpected keyword argument" in str(error):
            return _in_numpy(numpys, name, args, kwargs)  # which says what to do if something is tracked
        if name in WRITERS or _is_needed(name, args, kwargs):
            raise
        try:
            return _in_numpy(numpys, name, args, kwargs)
        except (TypeError, ValueError):
            raise error from None


def _own(result: Tensor, name: str, args: Args) -> Tensor:
    """A result that is neither an argument nor a view of one, as it would be by chance where nothing was to do."""
    if name in _CREATORS and not result.shape:  # a 0-d array, which unlike a scalar is changed by `+=`
        return result.reshape(1)[0, ...]
    if result._source is not None and name not in _CREATORS:
        return wrap(result.node) if name == "einsum" else in_c_order(result)
    for x in args:
        if x is result:
            return result.copy()
    return result


def _computed_view(name: str, numpys: Callable[..., Any], args: Args, kwargs: Keywords) -> Tensor | None:
    """The result of a function of one Tensor as a view of that, if NumPy's would be one."""
    place = 1 if name == "einsum" else 0
    x = args[place] if len(args) > place else None
    if not isinstance(x, Tensor) or not x.size or (name == "einsum" and len(args) != 2):
        return None

    def function(parent: Any) -> Any:
        run = FUNCTIONS[name] if isinstance(parent, Tensor) else numpys
        return run(*args[:place], parent, *args[place + 1 :], **kwargs)

    if name not in FUNCTIONS or (name == "diag" and x.ndim != 2):
        return None
    layout = layout_of(x)
    shown = function(layout)
    if not np.may_share_memory(shown, layout):
        return None
    return view_of(x, Computed(function, shown.flags.writeable), shown.shape)


def _into_array(function: Callable[..., Any], name: str, args: Args, kwargs: Keywords) -> Any:
    """A call that writes to a plain array, which cannot hold a derivative."""
    way_out = f"In place of `arr += t` or out=arr, write arr = arr + t. {TO_FILL}"
    return _in_numpy(function, name, args, kwargs, f"np.{name} cannot write a Tensor into a plain array", way_out)


def _in_numpy(
    function: Callable[..., Any], name: str, args: Args, kwargs: Keywords, lack: str = "", way_out: str = ""
) -> Any:
    """Leave a call to NumPy, which is safe as long as nothing is tracked."""

    def refusal(kind: type[Exception], reason: str) -> Exception:
        keywords = ", ".join(f"{key}=" for key in kwargs)
        what = lack or f"minigrad has no {name}" + (f" with these keywords ({keywords})" if name in FUNCTIONS else "")
        advice = way_out or f"Write it with supported ops, or give it a rule with mg.custom_vjp. {BLACK_BOX}"
        return kind(f"{what}, and {reason}. {advice}")

    def plain(x: Any) -> Any:
        x = stacked(x)
        if not isinstance(x, Tensor):
            return type(x)(map(plain, x)) if type(x) in (list, tuple) else x
        value = known_value(x.node)
        if value is None:
            hint = "" if way_out else ". Choose elements with mg.where, or run plain NumPy through mg.callback"
            raise refusal(TraceError, f"NumPy cannot take over: {UNKNOWN}{hint}")
        if name not in INSPECTIONS and is_differentiated(x):
            raise refusal(LostGradient, "NumPy would lose the gradient")
        return read_only(np.asarray(value))

    return function(*map(plain, args), **{key: plain(value) for key, value in kwargs.items()})


# The functions that convert their arguments before a Tensor can have a say, and what to call in their place.
_STAND_INS = {
    **{name: f"mg.{name}" for name in ("softmax", "log_softmax", "convolve")},
    **{name: f"mg.linalg.{name}" for name in ("cho_solve", "cholesky", "det", "eigh", "eigvalsh", "inv", "lstsq")},
    **{name: f"mg.linalg.{name}" for name in ("expm", "norm", "pinv", "qr", "solve", "solve_triangular", "svd")},
    **dict.fromkeys(("odeint", "solve_ivp"), "mg.odeint"),
    "cho_factor": "(mg.linalg.cholesky(a), True), with mg.linalg.cho_solve",
    "svdvals": "mg.linalg.svd(a, compute_uv=False)",
    "logsumexp": "mg.special.logsumexp, or mg.logsumexp",
    "polygamma": "mg.special.polygamma",
    "multigammaln": "a sum of mg.special.gammaln",
}
_BY_MODULE = {
    "scipy.sparse": "SciPy keeps a sparse matrix's products to itself: write mg.Sparse(A) @ t.",
    "scipy.stats": f"SciPy's distributions take only arrays: use those of mg.stats. {BLACK_BOX}",
    "scipy": f"This function of SciPy takes only arrays: write it with mg.special and mg.linalg. {BLACK_BOX}",
}


def _advice_for_scipy() -> str | None:
    """What to write instead, if it is a function of SciPy's that asks for an array. The stack tells."""
    advice = None
    for frame, _ in traceback.walk_stack(sys._getframe(3)):  # from the caller of `__array__` outward
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in ("numpy", "scipy"):
            break
        if module.startswith("scipy"):
            decorated = [frame.f_locals.get(name) for name in frame.f_code.co_freevars]  # a wrapper may convert first
            names = [frame.f_code.co_name, *(f.__name__ for f in decorated if isinstance(f, FunctionType))]
            if name := next((name for name in names if name in _STAND_INS), None):
                advice = f"{name} of scipy takes only arrays: use {_STAND_INS[name]}."
            elif advice is None or advice == _BY_MODULE["scipy"]:
                advice = next(text for prefix, text in _BY_MODULE.items() if module.startswith(prefix))
    return advice


@register()
def as_array(tensor: Tensor, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
    """`np.asarray(tensor)`: its value or, if that would lose something, its elements as objects."""
    value = known_value(tensor.node)
    if value is not None and not is_differentiated(tensor):
        return np.array(read_only(np.asarray(value)), dtype=dtype, copy=copy)
    advice = _advice_for_scipy()
    if advice is None and dtype is not None and np.dtype(dtype) != object:
        advice = (
            "Write t.astype(float) for np.asarray(t, float), np.array([t, u], like=t) for a list of Tensors, and "
            f"np.stack([t, u]).mean() for np.mean([t, u]). {TO_FILL} {BLACK_BOX}"
        )
    if advice is None and tensor.size > MAX_ELEMENTS:
        advice = (
            f"Only up to {MAX_ELEMENTS:,} elements can go as objects, and this has {tensor.size:,}. Write t itself or "
            "np.asarray(t, like=t), np.stack([t, u]) for np.array([t, u]), and A @ t for A.dot(t)."
        )
    if advice is not None:
        return tensor._untracked("conversion to a NumPy array", advice)
    elements = to_elements(tensor)
    if copy:
        return elements.reshape(tensor.shape)
    views_of(tensor).add(elements)  # `np.asarray(t)` would be t itself, but no write can pass between the two
    shown = elements.reshape(tensor.shape)
    shown.flags.writeable = False
    return shown
