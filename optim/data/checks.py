"""Refusals of bad arguments and bad data, each with a message that names the cause."""

import math
import sys
import zlib
from numbers import Integral, Real
from typing import Any

import numpy as np

from minigrad.extend import borrow

_SCAN = 2**20  # numbers looked at in one go, so that checking needs no memory to speak of
_SMALL = 2**12  # numbers; so few are quickest to look at one by one
_PLAIN = frozenset(map(np.dtype, "?bBhHiIlLqQfd"))


def check_number(name: str, value: Any, *, positive: bool = False, below: float = math.inf) -> None:
    """Refuse anything but a finite number in [0, below), or in (0, below) if `positive`."""
    value = value[()] if isinstance(value, np.ndarray) else value
    if not isinstance(value, (float, int, Real)) or isinstance(value, bool):  # the test for `Real` alone is slow
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < below or (positive and value == 0):
        sign = "positive" if positive else "non-negative"
        limit = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{name} must be {sign} and {limit}, not {value}")


def as_count(name: str, value: Any, least: int = 1) -> int:
    """A whole number of at least `least`, which may be written as a float, like 1e6."""
    if type(value) is int and value >= least:  # the test for `Integral` is slow
        return value
    whole = isinstance(value, Integral) or (isinstance(value, Real) and float(value).is_integer())
    if not whole or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def is_sparse(data: object) -> bool:
    """Whether this is a SciPy sparse matrix. Whoever has one has imported SciPy, so we need not."""
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(data)


def as_dense(arrays: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(array.toarray() if is_sparse(array) else array for array in arrays)


def as_table(arrays: dict[str, Any]) -> tuple[Any, ...]:
    """The named arrays as finite, read-only arrays with the same, positive number of rows."""
    table = {name: as_rows(name, array) for name, array in arrays.items()}
    check_lengths(table)
    return tuple(table.values())


def check_lengths(table: dict[str, Any]) -> None:
    lengths = {name: array.shape[0] for name, array in table.items()}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ValueError(f"the arrays must have the same number of rows, but {listed}")
    if 0 in lengths.values():
        raise ValueError("the data is empty: there must be at least one row")


def as_rows(name: str, data: Any, first_row: int = 0) -> Any:
    """A read-only view of `data` with contiguous rows. A memory-mapped array is never copied."""
    if is_sparse(data):
        return _as_csr(name, data)
    if getattr(data, "rows_on_demand", False):  # it has a shape and a dtype, and computes the rows that are indexed
        if not is_sparse(getattr(data, "matrix", None)):  # which has been checked as it is
            _check_finite(name, data, first_row)
        return data
    array = data if is_plain(data) and data.ndim else _as_numbers(name, data)
    _check_finite(name, array, first_row, getattr(data, "columns", None))
    if array.size > _SMALL and not is_mapped(array):
        return borrow(array)  # or ops would copy each block
    view = array.view()
    view.setflags(write=False)
    return view


def _as_numbers(name: str, data: Any) -> np.ndarray:
    if np.ma.is_masked(data):
        raise ValueError(f"{name} has masked entries; fill them in or drop their rows")
    if _is_frame(data) and (columns := [column for column, kind in data.dtypes.items() if str(kind) == "category"]):
        raise ValueError(
            f"the column {columns[0]!r} of {name} is categorical; encode it, as with pandas.get_dummies, "
            "or convert it with .astype(float) if it holds quantities"
        )
    try:
        array = np.asarray(data)
    except ValueError:
        raise ValueError(f"the rows of {name} differ in length; pad them to one length") from None
    if array.dtype.kind == "O" and not any(isinstance(entry, str | bytes) for entry in array.flat):
        try:
            array = array.astype(np.float64)  # a data frame of mixed number types
        except (TypeError, ValueError) as error:
            where = f", in column {gaps.idxmax()!r}" if _is_frame(data) and (gaps := data.isna().any()).any() else ""
            raise ValueError(f"{name} has entries that are missing or are not numbers{where}: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}; encode text and labels as numbers")
    if array.ndim == 0:
        raise ValueError(f"{name} must have one entry or row for each example, but it is a single number")
    return array if is_mapped(array) else as_plain(array)


def as_plain(array: np.ndarray) -> np.ndarray:
    """The array as kernels read it: C order, aligned, native bytes, no exotic float. A copy only if need be."""
    if is_plain(array):
        return array
    dtype = array.dtype.newbyteorder("=")
    if dtype.kind == "f":
        dtype = np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    plain = np.ascontiguousarray(array, dtype)
    # What comes off a network may lie at any address, and NumPy would then add it up in another order.
    return plain if plain.flags.aligned else plain.copy()


def is_plain(array: object) -> bool:
    """Whether kernels can read this array where it lies."""
    return type(array) is np.ndarray and array.dtype in _PLAIN and (flags := array.flags).c_contiguous and flags.aligned


def _is_frame(data: object) -> bool:
    return hasattr(data, "columns") and hasattr(data, "isna")


def is_mapped(array: object) -> bool:
    while isinstance(array, np.ndarray) and not isinstance(array, np.memmap):
        array = array.base
    return isinstance(array, np.memmap)


def _check_finite(name: str, array: np.ndarray, first_row: int, columns: Any = None) -> None:
    if array.dtype.kind != "f":
        return
    if array.size <= _SMALL and np.count_nonzero(np.isfinite(array[:])) == array.size:
        return
    rows = max(1, _SCAN * len(array) // array.size)
    for start in range(0, len(array), rows):
        block = array[start : start + rows]
        # Overflow is a false alarm. BLAS would be quicker, but its threads would then spin beside the compiled steps.
        if math.isfinite(np.einsum(block, range(block.ndim), [])):
            continue
        if len(bad := np.argwhere(~np.isfinite(block))):
            column = "" if columns is None else f", column {list(columns)[bad[0, 1]]!r}"
            raise ValueError(f"{name} contains NaN or infinity, first in row {first_row + start + bad[0, 0]}{column}")


def _as_csr(name: str, data: Any) -> Any:
    from scipy.sparse import csr_array

    if data.ndim != 2 or data.dtype.kind not in "biuf":
        raise ValueError(f"a sparse {name} must be a matrix of real numbers")
    matrix = csr_array(data)  # it may share the caller's arrays, which SciPy sorts in place at every opportunity
    matrix.check_format()  # the compiled step trusts the indices
    if not (data if data.format == "csr" else matrix).has_canonical_format:  # which SciPy remembers
        matrix = matrix.copy()
        matrix.sum_duplicates()
    matrix = matrix.astype(np.float32 if data.dtype == np.float32 else np.float64, copy=False)
    if not np.isfinite(matrix.data).all():
        row = np.searchsorted(matrix.indptr, np.argmin(np.isfinite(matrix.data)), side="right") - 1
        raise ValueError(f"{name} contains NaN or infinity, first in row {row}")
    return matrix


def checksum(blocks: Any) -> int:
    """Of the types, shapes and numbers in some tuples of arrays."""
    crc = 0
    for block in blocks:
        for array in block:
            crc = zlib.crc32(f"{array.dtype}{array.shape}".encode(), crc)
            for part in (array.indptr, array.indices, array.data) if is_sparse(array) else (array,):
                crc = zlib.crc32(as_plain(part).reshape(-1).view(np.uint8).data, crc)
    return crc


def column_names(arrays: Any) -> list[list[Any] | None]:
    """The columns of each data frame among the arrays, and None for the others."""
    return [list(array.columns) if hasattr(type(array), "columns") else None for array in arrays]


def in_order(data: Any, names: list[Any] | None) -> Any:
    """A data frame with its columns in the order of `names`. Anything else is taken by position."""
    if names is None or not hasattr(type(data), "columns") or list(data.columns) == names:
        return data
    if len(set(names)) != len(names) or set(data.columns) != set(names):
        raise ValueError(f"the columns changed from {names} to {list(data.columns)}")
    return data[names]
