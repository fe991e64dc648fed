"""`callback`: any Python function of arrays as an op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.core.arrays import check_dtype
from minigrad.core.context import EAGER, using
from minigrad.core.graph import Op, Spec
from minigrad.core.tensor import Tensor, as_tensor, bind
from minigrad.core.trees import flatten
from minigrad.ops.base import infer_bundle, unbundle


def _call(*inputs: Any, host: Callable[..., Any], specs: tuple[Spec, ...]) -> list[Any]:
    return unbundle(bind(CALLBACK, *inputs, host=host, specs=specs), specs)


def _batch(inputs: Any, batched: Any, size: int, host: Any, specs: Any) -> list[Any]:
    def on_each(*arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        results = tuple(np.empty((size, *spec.shape), spec.dtype) for spec in specs)
        for i in range(size):
            for result, row in zip(results, host(*(x[i] if has else x for x, has in zip(arrays, batched)))):
                result[i] = row
        return results

    return _call(*inputs, host=on_each, specs=tuple(Spec((size, *spec.shape), spec.dtype) for spec in specs))


def _no_derivative(*args: Any, **params: Any) -> Any:
    raise TypeError(
        "mg.callback has no derivative. Give it one with mg.custom_vjp, or pass its arguments through mg.stop_gradient"
    )


CALLBACK = Op(
    "callback",
    value=lambda *arrays, host, specs: host(*arrays),
    infer=infer_bundle,
    pull=_no_derivative,
    push=_no_derivative,
    batch=_batch,
    replay=_call,
)


def _fitted(result: Any, spec: Spec) -> np.ndarray:
    result = np.asarray(result)
    if result.shape != spec.shape:
        raise ValueError(f"the callback returned shape {result.shape}, where `like` has shape {spec.shape}")
    if not np.can_cast(result.dtype, spec.dtype, "same_kind"):
        raise TypeError(f"the callback returned {result.dtype}, where `like` has {spec.dtype}")
    return result.astype(spec.dtype)  # a copy: f may keep what it returned, and change it


def callback(f: Callable[..., Any], like: Any, *args: Any) -> Any:
    """`f(*args)` for any Python function of NumPy arrays, also under `jit`, `vmap` and `scan`.

    `like` is an array, or a tree of them, with the shapes and dtypes of the result. The arguments may be trees; f
    gets a copy of each Tensor as an array, and everything else as it is. Under `vmap` it is called once for each
    example. f must depend on its arguments alone: a call may be dropped, merged with another or made while tracing.
    `custom_vjp` gives it a derivative.

    >>> from minigrad import jit
    >>> jit(lambda x: callback(np.cbrt, x, x) + 1)(np.array([8.0, 27.0]))
    array([3., 4.])
    """
    if not callable(f):
        raise TypeError(f"callback takes a function, then `like`, then its arguments, but the first is {f!r}")
    leaves, arguments = flatten(args)
    examples, result = flatten(like)
    if not all(isinstance(x, (Tensor, np.ndarray, np.generic, float, int)) for x in examples):
        raise TypeError(f"`like` must be an array or a number like the result, or a tree of them, not {like!r}")
    specs = tuple(Spec(np.shape(x), check_dtype(np.result_type(x))) for x in examples)
    moving = [i for i, x in enumerate(leaves) if isinstance(x, Tensor)]
    fixed = [None if isinstance(x, Tensor) else x for x in leaves]

    def host(*arrays: Any) -> tuple[np.ndarray, ...]:
        replaced = dict(zip(moving, map(np.array, arrays)))  # copies, since compiled code reuses its memory
        with using(EAGER):  # f may use minigrad itself, apart from any trace that is running
            returned = f(*arguments.build(replaced.get(i, x) for i, x in enumerate(fixed)))
        return tuple(map(_fitted, result.leaves_of(returned), specs))

    return result.build(map(as_tensor, _call(*(leaves[i] for i in moving), host=host, specs=specs)))
