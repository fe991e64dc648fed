"""Apply a function of two rows to all pairs of rows, one tile at a time, compiled if the job repays it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor
from models.tables import spans

Pair = Callable[[Tensor, Tensor], Tensor]

TILE = 256  # rows of Y in a tile, which the processor's cache holds
_TILE_NUMBERS = 2**19  # at most this many in an intermediate value of shape (rows, TILE, columns)
_COMPILE_FROM = 3e7  # pairs times columns; NumPy does fewer in less time than the compiler takes to start


class Pairwise:
    """`pair(s, t)` for every row s of one array and t of another.

    `pairs`, the number that will be asked for in all, and `columns` decide whether to compile.
    """

    def __init__(self, pair: Pair, pairs: int, columns: int) -> None:
        self.pair = pair
        self.height = min(max(_TILE_NUMBERS // (TILE * columns), 1), TILE)
        self.compiled = pairs * columns >= _COMPILE_FROM
        self._evaluate = mg.jit(self._tile) if self.compiled else self._tile

    def _tile(self, rows: np.ndarray, columns: np.ndarray) -> Any:
        # The second array comes transposed, so that the long axis is the contiguous one and its loop vectorizes.
        one_row = mg.vmap(self.pair, in_axes=(None, 1))
        return mg.vmap(one_row, in_axes=(0, None))(rows, columns)

    def _tiles(self, X: np.ndarray, Y: np.ndarray) -> Iterator[tuple[slice, slice, np.ndarray]]:
        # Run eagerly, a tile may have any shape, so a few rows meet many columns at once.
        width = TILE if self.compiled else max(_TILE_NUMBERS // X.size, TILE)
        for across in spans(len(Y), width):
            columns = np.ascontiguousarray(self._padded(Y[across], TILE).T)
            for down in spans(len(X), self.height):
                with np.errstate(all="ignore"):  # the callers raise an error instead
                    tile = self._evaluate(self._padded(X[down], self.height), columns)
                tile = tile.numpy() if isinstance(tile, Tensor) else tile  # the function may use a module
                yield down, across, tile[: down.stop - down.start, : across.stop - across.start]

    def _padded(self, rows: np.ndarray, count: int) -> np.ndarray:
        """Fill a short tile by repeating its rows, so that one compiled shape serves all."""
        return np.resize(rows, (count, rows.shape[1])) if self.compiled and len(rows) < count else rows

    def matrix(self, X: np.ndarray, Y: np.ndarray) -> np.ndarray:
        """The matrix of pair(X[i], Y[j])."""
        result = np.empty((len(X), len(Y)), X.dtype)
        for down, across, tile in self._tiles(X, Y):
            result[down, across] = tile
        return _finite(result)

    def times(self, X: np.ndarray, Y: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """`matrix(X, Y) @ coef`, without ever holding the matrix."""
        result = np.zeros((len(X), *coef.shape[1:]))
        for down, across, tile in self._tiles(X, Y):
            result[down] += tile @ coef[across]
        return _finite(result)


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values.sum(dtype=np.float64)):
        raise ValueError("the kernel is NaN or infinite on some pairs of rows; if it overflows, scale the columns")
    return values
