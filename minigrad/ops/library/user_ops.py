"""`elementwise`: a user's own op, from a function of arrays or of numbers."""

from __future__ import annotations

import dis
import itertools
import warnings
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from minigrad.core.arrays import check_dtype
from minigrad.core.tensor import NUMBERS, Array, Tensor, TensorLike, as_tensor, copy_of
from minigrad.ops.pointwise import Elementwise, lift

if TYPE_CHECKING:
    from minigrad.ops.library.scalar_functions import ScalarFunction

Function = Callable[..., TensorLike]

# What is learned of a function is kept apart from it, so that `jit` guards only the user's code, and not numba's.
_compiled: WeakKeyDictionary[_UserFunction, ScalarFunction] = WeakKeyDictionary()
_failed_on_arrays: WeakSet[_UserFunction] = WeakSet()


def elementwise(value: Function, *partials: Function) -> Callable[..., Tensor]:
    """Declare an elementwise op that works under every transform.

    `value(*xs)` computes it, and each input has its derivative `partial(out, *xs)`. Write the partials in tensor ops,
    or make them ops in turn, to have derivatives of every order.

    A function of numbers, with branches, loops and `math`, is compiled by numba together with the helpers that it
    calls. It gets float64, and `jit` calls it from inside the fused kernel. A function of arrays is fused like a
    built-in op if it is written in supported ops, and otherwise runs between kernels.

    >>> from minigrad import grad
    >>> def huber(x):
    ...     return x * x / 2 if abs(x) < 1 else abs(x) - 0.5
    >>> op = elementwise(huber, lambda out, x: np.clip(x, -1, 1))
    >>> grad(lambda x: op(x).sum())(np.array([0.5, 3.0]))
    array([0.5, 1. ])
    """
    if not partials or not all(map(callable, (value, *partials))):
        raise TypeError("elementwise takes the op's function, then one function per input for its partial derivative")
    function = _UserFunction(value, len(partials))
    op = Elementwise(function.name, function.value, [_UserFunction(p, len(partials) + 1).partial for p in partials])
    return lift(op, len(partials), "float")


def _updates_in_place(f: Function) -> bool:
    """Whether f has a `total += term`. On arrays that would change whatever else `total` names, but not on numbers."""
    steps = itertools.pairwise(dis.get_instructions(f)) if isinstance(f, FunctionType) else ()
    return any(a.opname == "BINARY_OP" and a.argrepr.endswith("=") and "STORE_FAST" in b.opname for a, b in steps)


class _UserFunction:
    """A function of arrays or of numbers. It counts as one of numbers once it has failed on arrays."""

    def __init__(self, f: Function, arity: int) -> None:
        self.f = f
        self.arity = arity
        self.name = getattr(f, "__name__", "<lambda>").replace("<lambda>", "elementwise")
        self.is_numbas = type(f).__module__.startswith("numba.")
        self.prefers_numba = _updates_in_place(f)

    def value(self, *xs: Array) -> Array:
        """On arrays; or on Tensors, when the compiler tries to trace it."""
        shape = np.broadcast_shapes(*(x.shape for x in xs))
        result: Array
        if isinstance(xs[0], Tensor):
            result = as_tensor(self._call([copy_of(as_tensor(x)) for x in xs], self._takes_arrays))
        else:
            result = np.asarray(self._call([np.broadcast_to(x, shape) for x in xs]))  # read-only: nodes are immutable
        if result.shape != shape and (result.shape or max(shape) > 1):  # a function of numbers takes one element too
            raise ValueError(f"an elementwise op must keep the shape {shape}, but its value has shape {result.shape}")
        check_dtype(result.dtype)
        return result.astype(xs[0].dtype).reshape(shape)

    def partial(self, *args: Array) -> Array | float:
        result = self._call([copy_of(as_tensor(x)) for x in args])
        return result if isinstance(result, NUMBERS) and type(result) in NUMBERS else as_tensor(result)

    def _call(self, args: Sequence[Array], stays_in_numpy: Callable[[], bool] = lambda: False) -> TensorLike:
        if self.is_numbas or self in _failed_on_arrays or (self.prefers_numba and self.scalar.refusal is None):
            return self.scalar(*args)
        try:
            return self.f(*args)
        except Exception:
            if isinstance(self.f, np.ufunc) or stays_in_numpy():
                raise
        result = self.scalar(*args)
        _failed_on_arrays.add(self)
        if self.scalar.refusal is not None:
            message = f"numba cannot compile {self.name}, so Python calls it for each element: {self.scalar.refusal}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return result

    def _takes_arrays(self) -> bool:
        try:
            with np.errstate(all="ignore"):
                self.f(*(np.full(2, 0.5) for _ in range(self.arity)))
        except Exception:
            return False
        return True

    @property
    def scalar(self) -> ScalarFunction:
        if self not in _compiled:
            from minigrad.ops.library.scalar_functions import ScalarFunction

            _compiled[self] = ScalarFunction(self.f, self.arity, self.name)
        return _compiled[self]
