"""`callback`: any Python function of arrays as an op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from minigrad.core.arrays import check_dtype
from minigrad.core.context import EAGER, using
from minigrad.core.graph import Op, Spec
from minigrad.core.tensor import Array, Tensor, as_tensor, bind
from minigrad.core.trees import Structure, flatten
from minigrad.ops.base import infer_bundle, unbundle

Host = Callable[..., tuple[np.ndarray, ...]]  # a flat function of arrays, which Python runs


def _call(*inputs: Array, host: Host, specs: tuple[Spec, ...]) -> list[Array]:
    return unbundle(bind(CALLBACK, *inputs, host=host, specs=specs), specs)


def _batch(
    inputs: Sequence[Tensor], batched: Sequence[bool], size: int, host: Host, specs: tuple[Spec, ...]
) -> list[Array]:
    def on_each(*arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        results = tuple(np.empty((size, *spec.shape), spec.dtype) for spec in specs)
        for i in range(size):
            for result, row in zip(results, host(*(x[i] if has else x for x, has in zip(arrays, batched)))):
                result[i] = row
        return results

    return _call(*inputs, host=on_each, specs=tuple(Spec((size, *spec.shape), spec.dtype) for spec in specs))


def _no_derivative(*args: object, **params: object) -> NoReturn:
    raise TypeError(
        "mg.callback has no derivative. Give it one with mg.custom_vjp, or use mg.numeric for one by differences; "
        "if the result is to count as a constant, pass the arguments through mg.stop_gradient"
    )


CALLBACK = Op(
    "callback",
    value=lambda *arrays, host, specs: tuple(y.astype(spec.dtype, copy=False) for y, spec in zip(host(*arrays), specs)),
    infer=infer_bundle,
    pull=_no_derivative,
    push=_no_derivative,
    batch=_batch,
    replay=_call,
)


def of_arrays(f: Callable[..., Any], args: object) -> tuple[Callable[..., Any], list[Tensor]]:
    """The Tensors in a tree of arguments, and f as a function of arrays in their place."""
    leaves, arguments = flatten(args)
    moving = [i for i, x in enumerate(leaves) if isinstance(x, Tensor)]
    fixed = [None if isinstance(x, Tensor) else x for x in leaves]

    def call(*arrays: np.ndarray) -> Any:
        replaced = dict(zip(moving, map(np.array, arrays)))  # copies, since compiled code reuses its memory
        with using(EAGER):  # f may use minigrad itself, apart from any trace that is running
            return f(*arguments.build(replaced.get(i, x) for i, x in enumerate(fixed)))

    return call, [leaves[i] for i in moving]


def described(like: object) -> tuple[tuple[Spec, ...], Structure]:
    """The shapes and dtypes in a tree, and its structure."""
    examples, structure = flatten(like)
    if not all(isinstance(x, (Tensor, np.ndarray, np.generic, float, int)) for x in examples):
        raise TypeError(f"`like` must be an array or a number like the result, or a tree of them, not {like!r}")
    return tuple(Spec(np.shape(x), check_dtype(np.result_type(x))) for x in examples), structure


def checked_leaves(returned: object, specs: Sequence[Spec], structure: Structure) -> tuple[np.ndarray, ...]:
    """Copies of what a function returned, which it may keep and change."""
    results = tuple(map(np.array, structure.leaves_of(returned)))
    for result, spec in zip(results, specs):
        if result.shape != spec.shape:
            raise ValueError(f"the function returned shape {result.shape}, where `like` has shape {spec.shape}")
        if not np.can_cast(result.dtype, spec.dtype, "same_kind"):
            raise TypeError(f"the function returned {result.dtype}, where `like` has {spec.dtype}")
    return results


def callback(f: Callable[..., Any], like: Any, *args: Any) -> Any:
    """`f(*args)` for any Python function of NumPy arrays, also under `jit`, `vmap` and `scan`.

    `like` is an array, or a tree of them, with the shapes and dtypes of the result. The arguments may be trees; f
    gets a copy of each Tensor as an array, and everything else as it is. Under `vmap` it is called once for each
    example. f must depend on its arguments alone: a call may be dropped, merged with another or made while tracing.
    `custom_vjp` gives it a derivative, and `numeric` is a callback with derivatives by differences.

    >>> from minigrad import jit
    >>> jit(lambda x: callback(np.cbrt, x, x) + 1)(np.array([8.0, 27.0]))
    array([3., 4.])
    """
    if not callable(f):
        raise TypeError(f"callback takes a function, then `like`, then its arguments, but the first is {f!r}")
    call, inputs = of_arrays(f, args)
    specs, structure = described(like)
    host = lambda *arrays: checked_leaves(call(*arrays), specs, structure)
    return structure.build(map(as_tensor, _call(*inputs, host=host, specs=specs)))
