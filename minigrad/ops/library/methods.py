"""An array's rarer methods. They are attached here, so that the core need not list them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from minigrad.core.tensor import Tensor, TensorLike, array_method
from minigrad.ops.assignment import Flat, overwrite

# On an array of objects, NumPy's `np.sin` calls the method `sin` of each element.
_UFUNCS = """
arccos arccosh arcsin arcsinh arctan arctan2 arctanh cbrt cos cosh deg2rad degrees exp exp2 expm1 fabs fmod hypot log
log10 log1p log2 rad2deg radians rint sin sinh sqrt tan tanh
"""


def _as_method(ufunc: np.ufunc) -> Callable[..., Tensor]:
    def method(self: Tensor, *others: TensorLike) -> Tensor:
        return ufunc(self, *others)

    method.__doc__ = f"The same as `np.{ufunc.__name__}(self)`."
    return method


def _in_place(function: Callable[..., TensorLike]) -> Callable[..., None]:
    def method(self: Tensor, *args: object, **kwargs: object) -> None:
        overwrite(self, function(self, *args, **kwargs))

    method.__doc__ = f"Overwrite the Tensor with `np.{function.__name__}(self, ...)`."
    return method


def _round(self: Tensor, ndigits: int | None = None) -> TensorLike:
    return np.round(self).astype(np.int64) if ndigits is None else np.round(self, ndigits)


_METHODS = {
    **{name: array_method(name) for name in ("argpartition", "argsort", "cumprod", "put", "round", "searchsorted")},
    **{name: _as_method(getattr(np, name)) for name in _UFUNCS.split()},
    "conj": _as_method(np.conjugate),
    "conjugate": _as_method(np.conjugate),
    "real": property(np.real, doc="The Tensor itself, as a view."),
    "imag": property(np.imag, doc="Zeros."),
    "flat": property(Flat, overwrite, doc="The elements in C order, to read and to write."),
    "itemsize": property(lambda self: self.dtype.itemsize, doc="The bytes of one element."),
    "nbytes": property(lambda self: self.size * self.dtype.itemsize, doc="The bytes of all elements."),
    "nonzero": lambda self: np.nonzero(self),
    "fill": overwrite,
    "sort": _in_place(np.sort),
    "partition": _in_place(np.partition),
    "__round__": _round,
    "__floor__": _as_method(np.floor),
    "__ceil__": _as_method(np.ceil),
    "__divmod__": lambda self, other: (self // other, self % other),
}
for _name, _attribute in _METHODS.items():
    setattr(Tensor, _name, _attribute)
