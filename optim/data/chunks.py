"""Rows in the chunks of Dask arrays. This is the only module that imports Dask.

`as_chunks` lines the arrays up, and `fold` sends a function to every chunk and combines what comes back.
Where and when the tasks run, and what happens when a worker dies, is left to Dask.
"""

import io
import math
import os
import pickle
import platform
import uuid
from collections.abc import Callable
from functools import cached_property, lru_cache, partial, reduce
from types import SimpleNamespace
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.extend import borrow
from optim.data.checks import as_rows, check_lengths, is_sparse

_FAN_IN = 8  # results that one task combines. The tree is fixed, so no sum depends on which task ends first.
_MAX_JOINED_BYTES = 2**28  # of a chunk that is joined from column chunks
_KEPT_SHARE = 0.25  # of the workers' memory. Dask spills at 0.6, and an estimator may hold a centred copy too.


def is_chunked(data: Any) -> bool:
    """Whether this is a Dask collection, which NumPy would compute whole without a word."""
    return hasattr(data, "__dask_graph__") and data.__dask_graph__() is not None


def as_chunks(arrays: dict[str, Any]) -> tuple[Any, ...]:
    """The named arrays as checked Dask arrays that are cut at the same rows, and nowhere else."""
    import dask.array as da

    table = {name: _as_dask(name, a) if is_chunked(a) else as_rows(name, a) for name, a in arrays.items()}
    check_lengths(table)
    if not all(is_chunked(array) or isinstance(array, np.ndarray) for array in table.values()):
        raise TypeError("a sparse matrix cannot be used beside Dask arrays; compute those, if they fit in memory")
    cuts = _row_cuts(max(filter(is_chunked, table.values()), key=lambda array: array.nbytes))
    aligned = []
    for array in table.values():
        chunks = (cuts, *array.shape[1:])
        aligned.append(array.rechunk(chunks, method="tasks") if is_chunked(array) else da.from_array(array, chunks))
    data = _place(aligned)
    shapes = {name: array.shape[1:] for name, array in table.items()}
    _compute(data, partial(_check_chunk, shapes), lambda a, b: None, range(len(cuts)))
    return data


def _as_dask(name: str, data: Any) -> Any:
    """A Dask array of real numbers, with chunks of known sizes."""
    import dask.array as da

    array = data.to_dask_array() if hasattr(data, "to_dask_array") else getattr(data, "data", data)
    if not isinstance(array, da.Array):
        raise TypeError(f"{name} must be a Dask array or data frame, not a {type(data).__name__}")
    if array.dtype.kind not in "biufO":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}; encode text and labels as numbers")
    if array.ndim == 0:
        raise ValueError(f"{name} must have one entry or row for each example, but it is a single number")
    if array.dtype.kind == "O":  # a data frame of mixed number types
        array = array.map_blocks(lambda block: as_rows(name, block).astype(float), meta=np.empty((0,) * array.ndim))
    if math.isnan(array.size):
        array = array.copy().compute_chunk_sizes()  # that works in place, and the array is the user's
    return array


def _row_cuts(array: Any) -> tuple[int, ...]:
    """The lengths of the chunks: the array's own, without empty ones, unless whole rows would make them too large."""
    longest = max(array.chunks[0])
    if array.npartitions > array.numblocks[0] and array.nbytes * longest > _MAX_JOINED_BYTES * len(array):
        array = array.rechunk(("auto", *array.shape[1:]), method="tasks")
    return tuple(int(length) for length in array.chunks[0] if length)


def _place(arrays: list[Any]) -> tuple[Any, ...]:
    """On a cluster, keep what fits in the workers' memory, or each pass would send or compute it anew."""
    import dask
    import dask.array as da

    client: Any = getattr(dask.base.get_scheduler(), "__self__", None)
    if not hasattr(client, "persist"):  # a local scheduler: to keep the arrays would be to load them whole
        return tuple(arrays)
    from distributed import wait

    limits = client.run(lambda dask_worker: dask_worker.memory_manager.memory_limit or math.inf, on_error="ignore")
    room = _KEPT_SHARE * sum(limits.values())
    if sum(array.nbytes for array in arrays) > room:
        return tuple(array.persist() if array.nbytes * len(arrays) <= room else array for array in arrays)
    arrays = list(dask.persist(*arrays))
    wait(arrays)  # while some workers are busy, Dask would rather move the large chunks to the small ones
    largest = max(arrays, key=lambda array: array.nbytes)

    def beside_largest(array: Any) -> Any:
        """A task runs where most of its input is, so depending on the largest array brings the rows together."""
        axes, others = tuple(range(array.ndim)), (0, *range(-1, -largest.ndim, -1))
        return da.blockwise(_first, axes, array, axes, largest, others, meta=np.empty((0,) * array.ndim, array.dtype))

    return dask.persist(*(array if array is largest else beside_largest(array) for array in arrays))


def _first(block: Any, _: Any) -> Any:
    return block


def _check_chunk(shapes: dict[str, tuple[int, ...]], rows: range, *blocks: Any) -> None:
    for (name, shape), block in zip(shapes.items(), blocks):
        name = f"the chunk of {name} at rows {rows.start} to {rows.stop - 1}"
        if is_sparse(block):
            raise TypeError(f"{name} is sparse, but chunks must be NumPy arrays; convert them with map_blocks")
        if np.shape(block) != (len(rows), *shape):
            raise ValueError(f"{name} has shape {np.shape(block)}, but its Dask array declares {(len(rows), *shape)}")
        as_rows(name, block, rows.start)


def fold(problem: Any, f: Callable[[Any], Any], combine: Callable[[Any, Any], Any] | None) -> Any:
    """f of each chunk, as a problem of its own, combined in the order of the rows. With no `combine`, of one chunk."""
    lengths = problem.data[0].chunks[0]
    which = range(len(lengths)) if combine else [int(np.argmax(lengths))]
    dtypes = [array.dtype for array in problem.data]
    return _compute(problem.data, partial(_visit, _pack((problem, f)), dtypes), combine, which)


def _visit(packed: bytes, dtypes: list[np.dtype], rows: range, *blocks: Any) -> Any:
    problem, f = pickle.loads(packed)
    # What comes off a network may lie at any address, and NumPy would then add it up in another order.
    batch = tuple(
        borrow(np.require(block, _at_least(block, dtype), ["A", "E"])) for block, dtype in zip(blocks, dtypes)
    )
    with np.errstate(all="ignore"), mg.no_grad():
        return f(problem.part(batch, rows.start))


def _at_least(block: Any, dtype: np.dtype) -> np.dtype:
    """Dask does not hold a chunk to the dtype that its array declares, and casting down would lose digits."""
    return np.result_type(np.asarray(block).dtype, dtype)


def _compute(data: tuple[Any, ...], visit: Callable[..., Any], combine: Any, which: Any) -> Any:
    """Run visit(rows, *blocks) on the chunks with these numbers, and a tree of `combine` over the results."""
    from dask.delayed import Delayed
    from dask.highlevelgraph import HighLevelGraph

    token = uuid.uuid4().hex
    tasks: dict[Any, Any] = {}
    starts = np.cumsum((0, *data[0].chunks[0])).tolist()
    for i in which:
        blocks = [(array.name, i, *[0] * (array.ndim - 1)) for array in data]
        tasks[f"rows-{token}", i] = (partial(visit, range(starts[i], starts[i + 1])), *blocks)
    keys = list(tasks)
    while len(keys) > 1:
        groups = [keys[i : i + _FAN_IN] for i in range(0, len(keys), _FAN_IN)]
        keys = [(f"combine-{token}", len(tasks) + i) for i in range(len(groups))]
        tasks.update({key: (partial(reduce, combine), group) for key, group in zip(keys, groups)})
    graph = HighLevelGraph.from_collections(token, tasks, dependencies=data)
    return Delayed(keys[0], graph, layer=token).compute()


def _pack(thing: Any) -> bytes:
    """A pickle, of functions too, in which a Dask array is only its shape: its graph may hold all the data."""
    import cloudpickle
    import dask.array as da

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, da.Array):
                return SimpleNamespace, (), {"shape": part.shape, "dtype": part.dtype}
            return super().reducer_override(part)

    file = io.BytesIO()
    Pickler(file).dump(thing)
    return file.getvalue()


class Remote:
    """Tells whether workers would get anything new. Those in other processes know only what is pickled for them."""

    def __init__(self, problem: Any) -> None:
        place = lambda _: (platform.node(), os.getpid())
        self.is_apart, self.sent = problem.probe(place) != place(None), b""

    def has_news(self, functions: Any) -> bool:
        if not self.is_apart:  # they share our globals
            return True
        before, self.sent = self.sent, _pack(functions)
        return self.sent != before


class Resident:
    """An object that each worker unpickles once, and so keeps with all that it has compiled.

    Workers see it as it was when it was first sent.
    """

    @cached_property
    def _packed(self) -> bytes:
        # Equal pickles may mean different things, when a loss reads a global that has changed. So each is unique.
        return _pack((type(self), vars(self) | {"_id": uuid.uuid4()}))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self._packed,)


@lru_cache(maxsize=16)
def _unpack(packed: bytes) -> Any:
    kind, attributes = pickle.loads(packed)
    resident = object.__new__(kind)
    vars(resident).update(attributes)
    return resident
