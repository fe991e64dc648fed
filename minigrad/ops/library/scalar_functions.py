"""A Python function of numbers as an op. numba compiles it to a ufunc for arrays, and to a C function for kernels."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np

from minigrad.core.tensor import Array, Tensor, bind
from minigrad.ops.pointwise import BOOL, Elementwise, require
from minigrad.transforms.forks import lock

Function = Callable[..., object]
_LIBRARIES = ("numpy", "scipy", "numba")  # their functions are no helpers of the user's

# A C function cannot raise. It returns a NaN with these bits, which no arithmetic makes, and the kernel raises.
_FAILURE_BITS = 0x7FF8_0000_0BAD_0BAD
_HAS_RETURNED = Elementwise(
    "has_returned",
    lambda x: x.view(np.int64) != _FAILURE_BITS,
    [],
    lambda k, x: x.view(np.int64) != _FAILURE_BITS,
    dtype=BOOL,
)
_WRAPPERS = """
def plain({xs}):
    return float(f({xs}))

def catching({xs}):
    try:
        return float(f({xs}))
    except Exception:
        return failure
"""


class ScalarFunction:
    """f, on each element of arrays or Tensors. numba freezes what f reads from outside, so a change recompiles."""

    def __init__(self, f: Function, arity: int, name: str) -> None:
        self.f = f
        self.arity = arity
        self.name = name
        self._frozen = self._state()
        self._op, self.refusal = _compile(f, arity, name)

    def __call__(self, *xs: Array) -> Array:
        if (state := self._state()) != self._frozen:
            self._op, self.refusal = _compile(self.f, self.arity, self.name)
            self._frozen = state
        result = bind(self._op, *(x.astype(np.float64) for x in xs))
        if isinstance(result, Tensor):
            message = f"{self.name} raised an exception in compiled code; call it without jit to see which"
            result = require(result, bind(_HAS_RETURNED, result), message)
        return result.astype(xs[0].dtype)

    def _state(self) -> list[object]:
        return list(_contents(self.f, set()))


def _is_helper(x: object) -> bool:
    return isinstance(x, FunctionType) and (x.__module__ or "").partition(".")[0] not in _LIBRARIES


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


def _contents(x: object, seen: set[int]) -> Iterator[object]:
    """All that numba would freeze of x, in a form that can be compared."""
    if isinstance(x, (np.ndarray, np.generic, float, int)):
        yield np.shape(x), type(x), np.asarray(x).tobytes()
    elif isinstance(x, (tuple, list)):
        for item in x:
            yield from _contents(item, seen)
    elif isinstance(x, FunctionType) and _is_helper(x) and id(x) not in seen:
        seen.add(id(x))
        names = list(_names(x.__code__))
        outside = [x.__globals__.get(name) for name in names] + [cell.cell_contents for cell in x.__closure__ or ()]
        attributes = [vars(y).get(name) for y in outside if isinstance(y, ModuleType) for name in names]
        yield x.__code__
        yield from _contents([x.__defaults__, *outside, *attributes], seen)
    else:
        yield x if isinstance(x, str) or callable(x) else None


def _jitted(x: object, done: dict[int, object]) -> object:
    """A user's function as numba's, and so the helpers that it calls. Anything else stays as it is."""
    import numba

    if not (isinstance(x, FunctionType) and _is_helper(x)):
        return x
    if id(x) not in done:
        namespace = dict(x.__globals__)
        cells = tuple(CellType() for _ in x.__closure__ or ())
        twin = FunctionType(x.__code__, namespace, x.__name__, x.__defaults__, cells)
        done[id(x)] = numba.njit(twin, error_model="numpy", boundscheck=True)  # first, since it may call itself
        namespace.update({name: _jitted(namespace[name], done) for name in _names(x.__code__) if name in namespace})
        for cell, original in zip(cells, x.__closure__ or ()):
            cell.cell_contents = _jitted(original.cell_contents, done)
    return done[id(x)]


def _compile(f: Function, arity: int, name: str) -> tuple[Elementwise, str | None]:
    """The op; and if Python has to run it because numba refuses, the reason."""

    def no_derivative(*args: Array) -> NoReturn:
        raise TypeError(
            f"the partial derivative {name} is a function of numbers, and has no derivative of its own. "
            "Write it in tensor ops, or give it one with mg.elementwise"
        )

    partials = [no_derivative] * arity
    interpreted = Elementwise(name, np.vectorize(f, [np.float64]), partials)
    with lock:
        import numba

        if getattr(numba.config, "DISABLE_JIT", False):
            return interpreted, None
        signature = numba.float64(*[numba.float64] * arity)
        wrappers: dict[str, Any] = {"f": _jitted(f, {}), "failure": np.int64(_FAILURE_BITS).view(np.float64)}
        exec(_WRAPPERS.format(xs=", ".join(f"x{i}" for i in range(arity))), wrappers)  # numba takes no *args here
        try:
            ufunc = numba.vectorize([signature])(wrappers["plain"]).ufunc
        except Exception as error:  # numba's errors have no common class
            return interpreted, str(error)

    @cache  # which also keeps the machine code alive
    def c_function() -> numba.core.ccallback.CFunc:
        with lock:
            return numba.cfunc(signature)(wrappers["catching"])

    return Elementwise(name, ufunc, partials, lower=lambda k, *xs: k.foreign(c_function().address, *xs)), None
