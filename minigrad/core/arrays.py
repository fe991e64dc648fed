"""Users' data as arrays: which dtypes are taken, and when memory is copied or borrowed."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import DTypeLike

SMALL = 1 << 20  # bytes; so much is cheap to copy or compare at every use
DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQfd"))
_LONG_SUM = 4096  # terms; up to here, adding float32 one by one loses about two digits at most


class Shaped(Protocol):
    """Anything with a shape and a dtype: an array, a Tensor, a node or a `Spec`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...


def check_dtype(dtype: Any) -> np.dtype:
    """The dtype in native byte order, if the engine supports it."""
    dtype = np.dtype(dtype)
    if dtype in DTYPES:
        return dtype
    if dtype.kind not in "biu" and dtype.char not in "fd":
        hint = ". If a function that must give plain arrays closes over a tracked Tensor, make that an argument"
        raise TypeError(
            f"minigrad works on float32, float64, integers and booleans, not {dtype}" + hint * dtype.hasobject
        )
    return dtype.newbyteorder("=")


def is_foreign(kind: type, protocol: str) -> bool:
    """Whether a type answers NumPy's calls itself and, unlike a data frame, offers no plain array."""
    return hasattr(kind, protocol) and not hasattr(kind, "__array__")


def to_array(data: object, dtype: DTypeLike | None = None, copy: bool = True) -> np.ndarray:
    """User data as an array. With `copy`, one that nobody can change later."""
    if type(data) is np.ndarray:
        if dtype is None and data.dtype in DTYPES and (not copy or data.flags.writeable):  # the usual case first
            return data.copy("K") if copy else data
    elif not isinstance(data, (np.generic, float, int)):
        if hasattr(data, "tocsr"):
            raise TypeError("a Tensor is dense: wrap the sparse matrix in mg.Sparse, or call .toarray()")
        if np.ma.is_masked(data):
            raise TypeError("a masked array would lose its mask: call .filled(value) or .compressed() first")
    array = np.asarray(data)
    if array.dtype == object and array.size:  # numbers of mixed types, as in some data frames
        array = np.array(array.tolist())
    if dtype is None or array.dtype.kind not in "biuf":
        check_dtype(array.dtype)
    dtype = check_dtype(array.dtype if dtype is None else dtype)
    if copy and dtype == array.dtype and not array.flags.writeable:
        return array if _never_changes(array) else _compact_copy(array)
    return array.astype(dtype, copy=copy)


class _Loan:
    """Stands between a borrowed view and the owner of its memory, so that views of that view are known too."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, True)}


def borrow(array: np.ndarray) -> np.ndarray:
    """A read-only view that ops never copy, nor any slice of it. The caller promises to leave the memory alone.

    >>> x = np.ones(3)
    >>> np.shares_memory(to_array(borrow(x)[1:]), x)
    True
    """
    return np.asarray(_Loan(array))


def _never_changes(view: np.ndarray) -> bool:
    """Whether a read-only array shows memory that is locked too: by its owner, as a loan, or as a mapped file."""
    owner: object = view
    while (base := owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)) is not None:
        owner = base
    if isinstance(owner, mmap.mmap):
        return memoryview(owner).readonly
    return not owner.flags.writeable if isinstance(owner, np.ndarray) else isinstance(owner, (_Loan, bytes))


def _compact_copy(view: np.ndarray) -> np.ndarray:
    """A copy in which elements that shared memory, as those of a broadcast or of sliding windows do, still do."""
    if view.flags.forc:
        return view.copy("K")
    distinct = view[tuple(slice(None) if stride else slice(1) for stride in view.strides)]
    low, high = byte_bounds(view)
    if distinct.nbytes <= high - low:
        return np.broadcast_to(distinct.copy("K"), view.shape)
    lowest = view[tuple(slice(-1, None) if stride < 0 else slice(1) for stride in view.strides)]
    stretch = np.lib.stride_tricks.as_strided(lowest.reshape(1).view(np.uint8), (high - low,), (1,)).copy()
    return np.ndarray(view.shape, view.dtype, stretch, view.ctypes.data - low, view.strides)


def filled(shape: tuple[int, ...], value: float | np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """A constant array that takes the memory of one element."""
    element = np.array(value, dtype)
    element.setflags(write=False)
    return np.ndarray(shape, element.dtype, element, 0, (0,) * len(shape))  # `np.broadcast_to`, in a third of its time


def or_zeros(derivative: Any, like: Shaped) -> Any:
    """A derivative, with the zero that sweeps leave as None spelled out."""
    return filled(like.shape, 0, like.dtype) if derivative is None else derivative


_add_up: Callable[..., Any] = np.add.reduce


def accurate_sum(x: np.ndarray, axes: tuple[int, ...], keepdims: bool = False) -> Any:
    """The sum in x's dtype. NumPy adds pairwise only along the contiguous axis, so much float32 is added as float64."""
    if x.size > _LONG_SUM and x.dtype == np.float32:
        return _add_up(x, axes, np.float64, None, keepdims).astype(np.float32)
    return _add_up(x, axes, x.dtype, None, keepdims)
