"""The rows of a problem, by where they are: in memory, on disk, on Dask, or in a stream.

Whatever reads fixed rows is a function that `fold` takes to them, so rows on Dask never come to this process.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from minigrad.extend import flatten
from optim.data import chunks
from optim.data.checks import as_plain, as_rows, as_table, is_mapped, is_plain, is_sparse
from optim.data.sources import Batch

if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from optim.problems.base import Problem

T = TypeVar("T")
Index = slice | np.ndarray
Data = object  # rows as a user holds them: an array, a list, a data frame, or a dict or tuple of arrays
Nesting = tuple[object, ...]  # some dicts and tuples, with a number in the place of each array


class Table:
    """A fixed number of rows, in some arrays."""

    chunks = 1  # that `fold` visits

    def __init__(self, data: Batch, first_row: int = 0) -> None:
        self.data = data
        self.first_row = first_row  # of a chunk, in the whole
        self.n: int = data[0].shape[0]
        self.is_plain = all(map(is_plain, data))  # whether kernels can read the arrays where they lie

    @property
    def width(self) -> float:
        """How many numbers a row holds, on average."""
        return sum([array.size for array in self.data]) / self.n  # the size of a sparse matrix counts its entries

    def __getitem__(self, index: Index) -> Batch:
        return tuple(array[index] if is_sparse(array) else as_plain(array[index]) for array in self.data)

    def blocks(self, size: int, joins_last: bool = False) -> Iterator[Batch]:
        """All rows, so many at a time. With `joins_last`, a lone last row joins the block before."""
        if size >= self.n:  # a slice of a sparse matrix would be a copy
            yield self.data if self.is_plain else tuple(a if is_sparse(a) else as_plain(a[:]) for a in self.data)
            return
        for start in range(0, self.n - joins_last, size):
            yield self[start : None if joins_last and start + size == self.n - 1 else start + size]

    def fold(self, problem: "Problem", f: Callable[[Any], T], combine: Callable[[T, T], T] | None) -> T:
        """f of the problem on each chunk of the rows, combined. With no `combine`, f of one chunk."""
        return f(problem)


class InMemory(Table):
    """Rows in NumPy arrays or sparse matrices."""


class OnDisk(Table):
    """Rows of which some are in memory maps, and may be too many to read at once."""


class OnDask(Table):
    """Rows in Dask arrays that are cut at the same places."""

    def __init__(self, data: Batch) -> None:
        super().__init__(data)
        self.chunks = data[0].npartitions

    def fold(self, problem: "Problem", f: Callable[[Any], T], combine: Callable[[T, T], T] | None) -> T:
        return chunks.fold(problem, f, combine)


@dataclass(frozen=True)
class Streamed:
    """Fresh rows, from a function `sample(rng, n)` or from an iterable of chunks. There is no full pass over them."""

    sample: Callable[[np.random.Generator, int], Data] | Iterable[Data]

    @property
    def ends(self) -> bool:
        return not callable(self.sample)

    @property
    def can_be_reread(self) -> bool:
        return self.ends and not isinstance(self.sample, Iterator)


def checked(arrays: dict[str, Data]) -> Batch:
    """The named arrays, with finite numbers and equally many rows. If one is a Dask array, all become so."""
    return chunks.as_chunks(arrays) if any(map(chunks.is_chunked, arrays.values())) else as_table(arrays)


def table_of(data: Batch) -> Table:
    """The table of arrays that have been `checked`."""
    if chunks.is_chunked(data[0]):
        return OnDask(data)
    return OnDisk(data) if any(map(is_mapped, data)) else InMemory(data)


class Expanded:
    """A sparse matrix that is made dense a few rows at a time."""

    rows_on_demand = True
    ndim = 2

    def __init__(self, name: str, matrix: Data) -> None:
        self.matrix: csr_array = as_rows(name, matrix)
        self.shape, self.dtype = self.matrix.shape, self.matrix.dtype
        self.size = math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Index) -> np.ndarray:
        return self.matrix[index].toarray()


def take_apart(arguments: Sequence[Data]) -> tuple[dict[str, Data], Nesting | None]:
    """The arrays in a loss's arguments, by names that a message can show, and how they are nested if they are.

    >>> take_apart(({"ids": [1, 2]}, [0, 1]))
    ({"array 1['ids']": [1, 2], 'array 2': [0, 1]}, ({'ids': 0}, 1))
    """
    arrays: dict[str, Data] = {}
    nesting = tuple([_collect(arrays, f"array {i + 1}", data) for i, data in enumerate(arguments)])
    return arrays, None if nesting == tuple(range(len(nesting))) else nesting


def _collect(arrays: dict[str, Data], name: str, data: Data) -> object:
    if isinstance(data, dict):
        return {key: _collect(arrays, f"{name}[{key!r}]", part) for key, part in data.items()}
    if isinstance(data, tuple) and _holds_arrays(data):
        parts = [_collect(arrays, f"{name}[{i}]", part) for i, part in enumerate(data)]
        return getattr(data, "_make", tuple)(parts)
    arrays[name] = Expanded(name, data) if is_sparse(data) else data
    return len(arrays) - 1


def _holds_arrays(parts: tuple[Data, ...]) -> bool:
    """A tuple of numbers or of lists is one array, as it is for NumPy."""
    is_array = lambda part: isinstance(part, dict) or getattr(part, "shape", ()) != ()
    return any(is_array(part) or (isinstance(part, tuple) and _holds_arrays(part)) for part in parts)


def on_arrays(loss: Callable[..., T], nesting: Nesting | None) -> Callable[..., T]:
    """The loss as a function of x and the arrays that `take_apart` found."""
    return loss if nesting is None else partial(_call_nested, loss, nesting)


def _call_nested(loss: Callable[..., T], nesting: Nesting, x: Any, *arrays: np.ndarray) -> T:
    return loss(x, *flatten(nesting)[1].build(arrays))


def unnested(loss: Callable[..., T], arguments: Sequence[Data]) -> tuple[Callable[..., T], tuple[Data, ...]]:
    """For a subclass of `FiniteSum` that wraps the user's function: that function on flat arrays, and the arrays."""
    arrays, nesting = take_apart(arguments)
    if nesting is None:
        return loss, tuple(arguments)
    return on_arrays(loss, nesting), checked(arrays)  # while they still have their names
