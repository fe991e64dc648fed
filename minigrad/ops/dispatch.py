"""How NumPy's functions, called on a Tensor, reach the ops of the same name (NEP 13 and 18)."""

from __future__ import annotations

from typing import Any

import numpy as np

from minigrad.arrays import is_foreign
from minigrad.core.graph import TraceError, is_traced
from minigrad.core.tensor import FUNCTIONS, Tensor, as_tensor, is_differentiated
from minigrad.ops.base import register

_UFUNC_METHODS = {
    "add.reduce": "sum",
    "multiply.reduce": "prod",
    "maximum.reduce": "max",
    "minimum.reduce": "min",
    "add.accumulate": "cumsum",
}
# These give integers or booleans, so NumPy may have the values: there is no gradient to lose.
_INSPECTIONS = {
    "allclose", "argsort", "array_equal", "count_nonzero", "flatnonzero", "isclose", "iscomplexobj", "nonzero",
    "searchsorted",
}  # fmt: skip


@register()
def array_ufunc(tensor: Tensor, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    if any(is_foreign(type(x), "__array_ufunc__") for x in (*args, *kwargs.get("out", ()))):
        return NotImplemented
    if method == "at" and isinstance(args[0], Tensor):
        raise TypeError(f"np.{name} cannot change a Tensor in place; write x = x.at[i].add(v)")
    if name in _UFUNC_METHODS and "out" not in kwargs:
        return FUNCTIONS[_UFUNC_METHODS[name]](*args, **{"axis": 0, **kwargs})
    if ufunc.__name__ in FUNCTIONS and not kwargs and getattr(np, ufunc.__name__, None) is ufunc:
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
    if name in FUNCTIONS and kwargs.get("out") is None:
        kwargs.pop("out", None)
        return FUNCTIONS[name](*args, **kwargs)
    return _in_numpy(function, name, args, kwargs)


def _in_numpy(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Leave a function that we lack to NumPy, which is safe as long as nothing is tracked."""
    lack = f"minigrad has no {name}" + (" with these keywords" if name in FUNCTIONS else "")
    advice = "Write it with supported ops, or declare it with mg.elementwise or mg.custom_vjp"
    if kwargs.get("out") is not None:
        lack, advice = "minigrad has no `arr += t` or out=", "Write arr = arr + t or mg.add(arr, t)"
    elif name == "sort":
        advice = "Write mg.take_along_axis(x, np.argsort(x))"

    def plain(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return type(x)(map(plain, x)) if type(x) in (list, tuple) else x
        if is_traced(x.node):
            raise TraceError(
                f"{lack}, and NumPy cannot take over: values are unknown under jit, vmap and a compiled scan. "
                "Call it outside and pass the result in, or use supported ops such as mg.where, mg.max and mg.argmax."
            )
        if name not in _INSPECTIONS and is_differentiated(x):
            raise TypeError(f"{lack}, and NumPy would lose the gradient. {advice}; or call .detach() first.")
        return x.numpy()

    return function(*map(plain, args), **{key: plain(value) for key, value in kwargs.items()})
