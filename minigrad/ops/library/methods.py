"""An array's methods for the functions of this folder. They are attached here, so that the core need not list them."""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from minigrad.core.tensor import Tensor, _method


def _in_place(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError("a Tensor cannot be changed in place; write x = np.sort(x) or x = np.partition(x, kth)")


_METHODS = {
    **{name: _method(name) for name in ("argpartition", "argsort", "conjugate", "cumprod", "round", "searchsorted")},
    **{name: property(_method(name)) for name in ("real", "imag")},
    "conj": _method("conjugate"),
    "nonzero": lambda self: np.nonzero(self),
    "sort": _in_place,
    "partition": _in_place,
}
for _name, _attribute in _METHODS.items():
    setattr(Tensor, _name, _attribute)
