"""`Module.predict`: evaluation that is compiled once that repays, on as many rows at a time as fit the cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial, reduce
from itertools import compress
from operator import and_
from typing import TYPE_CHECKING, Any

import numpy as np

import minigrad as mg
from minigrad.extend import (
    FEW_ROWS,
    auto_jit,
    evaluating,
    flatten,
    is_observed,
    is_parameter,
    is_tracing,
    prepare,
    repays,
    require,
    to_array,
    treats_rows_apart,
    walk,
)
from models.nn.parts import as_scipy, is_any_sparse, require_finite

if TYPE_CHECKING:
    from optim.data.rows import Expanded

Network = Callable[..., Any]
Arrays = list["np.ndarray | Expanded"]

BLOCK_BYTES = 1 << 21  # of the largest array in the pass over one block
SMALL_INPUT = 1 << 10  # numbers, which are not worth a look at the layers
FEW_NUMBERS = 1 << 22  # in the input times the widest layer. Up to here, all rows go in one piece
MOST_DENSE = 1 << 27  # numbers of a sparse input that cannot be cut into blocks
# Of eager evaluation: for each parameter of a module, for each op, and for each number that an op gives.
PARAMETER_SECONDS, OP_SECONDS, NUMBER_SECONDS = 2.5e-5, 1e-5, 1e-9
USUAL_TYPES = "fdlqB"  # of an array that needs no conversion
LARGEST = float(np.finfo(np.float32).max)

_seconds: dict[tuple[str, tuple[int, ...]], float] = {}  # by the name of a module's class and the shape of a row


class _Unusual(Exception):
    """The input holds NaN or a huge number. Whether that is an error is left to the eager layers, which say where."""


def predict(module: Network, X: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_tracing():
        raise mg.TraceError("predict gives arrays, so it cannot be traced; call the module itself, after .eval()")
    arrays: Arrays
    if type(X) is np.ndarray and X.dtype.char in USUAL_TYPES and not args and not kwargs:
        template, arrays = None, [X]
    else:
        template, arrays = _split((_as_arrays(X), args, kwargs))
    for x in arrays:
        if _is_large(module, x) and x.shape[:1] == arrays[0].shape[:1]:
            return _in_blocks(module, template, arrays)
    return _in_one_piece(module, template, arrays)


def _as_arrays(X: Any) -> Any:
    """Dicts and tuples of arrays stay trees. Anything else, such as a list of rows or a data frame, is one array."""
    if isinstance(X, dict):
        return {key: part if part is None or isinstance(part, str) else _as_arrays(part) for key, part in X.items()}
    if isinstance(X, (tuple, list)) and all(isinstance(part, dict) or getattr(part, "ndim", 0) for part in X):
        is_stack = isinstance(X, list) and len({getattr(part, "shape", id(part)) for part in X}) < 2
        if X and not is_stack:
            return getattr(X, "_make", type(X))(map(_as_arrays, X))
    return _as_array(X)


def _as_array(x: object) -> np.ndarray | Expanded:
    if is_any_sparse(x):
        from optim.data.rows import Expanded  # a program that only predicts need not load the solvers

        return Expanded("X", as_scipy(x))
    x = x.numpy() if isinstance(x, mg.Tensor) else x
    return to_array(x, np.float32 if getattr(x, "dtype", None) == np.float16 else None, copy=False)


def _split(call: tuple[Any, ...]) -> tuple[Any, Arrays]:
    """The arguments with the class `np.ndarray` in the place of each array, and the arrays."""
    leaves, structure = flatten(call)
    is_dense = lambda x: isinstance(x, (np.ndarray, mg.Tensor)) and x.dtype.kind in "biuf" and not is_parameter(x)
    is_array = lambda x: is_dense(x) or hasattr(x, "rows_on_demand")
    arrays = [_as_array(x) if is_dense(x) else x for x in leaves if is_array(x)]
    return structure.build(np.ndarray if is_array(x) else x for x in leaves), arrays


def _forward(module: Network, template: Any, arrays: Sequence[Any]) -> tuple[Any, Any]:
    """X and the output, for the call of which `_split` gave the template and the arrays."""
    if template is None:
        X, args, kwargs = arrays[0], (), {}
    else:
        (leaves, structure), given = flatten(template), iter(arrays)
        X, args, kwargs = structure.build(next(given) if x is np.ndarray else x for x in leaves)
    with mg.no_grad(), evaluating():
        return X, module(X, *args, **kwargs)


def _evaluate(module: Network, template: Any, *arrays: Any) -> Any:
    # Eagerly it gets copies, since `forward` may write to its input.
    X, output = _forward(module, template, arrays if is_tracing() else [x.copy() for x in arrays])
    if is_tracing():
        is_usual = reduce(and_, [(abs(x) <= LARGEST).all() for x in arrays if x.dtype.kind == "f"], np.True_)
        return mg.tree_map(lambda y: require(mg.stop_gradient(y), is_usual, "", _Unusual), output)
    leaves, structure = flatten(output)
    leaves = [np.array(y.numpy() if isinstance(y, mg.Tensor) else y) for y in leaves]
    # A module may handle missing values itself, so they are refused only if they reach the output.
    if not all(np.isfinite(y).all() for y in leaves if y.dtype.kind == "f"):
        for x in flatten(X)[0]:
            if isinstance(x, np.ndarray):
                require_finite(x, module)
    return structure.build(leaves)


def _eager_seconds(module: Network, template: Any, *arrays: np.ndarray) -> float:
    """An estimate. It is remembered, since counting the parameters takes longer than a compiled call."""
    key = type(module).__name__, arrays[0].shape[1:] if arrays else ()
    if key not in _seconds:
        _seconds[key] = PARAMETER_SECONDS * (1 + len(_tensors(module)))
    return _seconds[key]


_evaluate_often = auto_jit(_evaluate, _eager_seconds, static_argnums=(0, 1))


def _in_one_piece(module: Network, template: Any, arrays: Arrays) -> Any:
    if template is not None:
        arrays = [_whole(x) for x in arrays]
    try:
        return _evaluate_often(module, template, *arrays)
    except _Unusual:
        pass  # so that an error of the eager pass does not show this one as its cause
    return _evaluate(module, template, *arrays)


def _whole(x: np.ndarray | Expanded) -> np.ndarray:
    if isinstance(x, np.ndarray):
        return x
    if x.size > MOST_DENSE:
        raise ValueError(
            f"this module does not take sparse rows of shape {x.shape} a block at a time, and they are too large to "
            "be dense at once; check their width, or call module.eval()(X), in which a Linear layer keeps them sparse"
        )
    return x[:]


def _tensors(module: Network) -> list[mg.Tensor]:
    return [part for _, part in walk(module) if isinstance(part, mg.Tensor)]


def _is_large(module: Network, x: np.ndarray | Expanded) -> bool:
    """A guess that errs towards yes: each number of the input may turn into as many as the widest layer has."""
    if x.size <= SMALL_INPUT or len(x) <= FEW_ROWS:
        return False
    return x.size * max((p.shape[-1] for p in _tensors(module) if p.ndim), default=1) > FEW_NUMBERS


def _in_blocks(module: Network, template: Any, arrays: Arrays) -> Any:
    """The same as in one piece. Rows are cut only if the graph shows that they are apart, and that nothing changes."""
    f, n = partial(_evaluate, module, template), len(arrays[0])
    has_rows = [x.shape[:1] == (n,) for x in arrays]
    rows = list(compress(arrays, has_rows))
    whole = [x if has else _whole(x) for x, has in zip(arrays, has_rows)]

    def with_rows(rows: Iterable[Any]) -> list[Any]:
        given = iter(rows)
        return [next(given) if has else x for x, has in zip(whole, has_rows)]

    try:
        few = prepare(f, *with_rows(x[:FEW_ROWS] for x in rows))
    except (mg.TraceError, ValueError, IndexError):  # it may take no other number of rows, as on a graph
        return _in_one_piece(module, template, arrays)
    if n not in few.notes:
        is_apart = treats_rows_apart(lambda *rows: _forward(module, template, with_rows(rows))[1], *rows)
        of_rows = few.graph.dependents(has_rows)
        row_bytes = max(math.prod(node.shape) * node.dtype.itemsize for node in of_rows) / FEW_ROWS
        size = min(max(int(BLOCK_BYTES / max(row_bytes, 1)), 1), n) if is_apart else n
        numbers = sum(math.prod(node.shape) for node in of_rows) / FEW_ROWS
        few.notes[n] = size, OP_SECONDS * len(of_rows) * n / size + NUMBER_SECONDS * numbers * n
    size, seconds = few.notes[n]
    is_compiled = not is_observed() and repays((predict, type(module), arrays[0].shape[1:]), seconds)
    compiled = prepare(f, *with_rows(x[:size] for x in rows)) if is_compiled else None

    def block(start: int) -> Any:
        parts = with_rows(x[start : start + size] if size < n else _whole(x) for x in rows)
        if compiled is not None:
            with suppress(_Unusual):
                return compiled.build(compiled(*parts))
        try:
            return f(*parts)
        except ValueError:
            if isinstance(arrays[0], np.ndarray):
                require_finite(arrays[0], module)  # which counts the rows from the first block
            raise

    leaves, structure = flatten(block(0))
    outputs = leaves if size == n else [np.resize(y, (n, *y.shape[1:])) for y in leaves]
    for start in range(size, n, size):
        start = min(start, n - size)  # the last block overlaps, so that all have one shape
        for output, y in zip(outputs, flatten(block(start))[0]):
            output[start : start + size] = y
    return structure.build(outputs)
