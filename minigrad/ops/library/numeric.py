"""`numeric`: a black box as an op. Its derivative is the same op, one order higher, so both modes follow."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np

from minigrad.core.graph import Op, Parts, Spec, TraceError
from minigrad.core.tensor import Array, Tensor, as_tensor, bind
from minigrad.ops.base import infer_bundle, unbundle
from minigrad.ops.library.callback import Host, checked_leaves, described, of_arrays
from minigrad.ops.library.differences import Differences
from minigrad.ops.shapes import with_batch


def numeric(f: Callable[..., Any], like: Any = None) -> Callable[..., Any]:
    """Any function of NumPy arrays, with first and second derivatives by differences.

    f may call a simulator or SciPy's solvers. Its arguments and result may be trees, and it gets each Tensor as an
    array. Under `jit` and `vmap` it needs `like`, an example of the result. It must depend on its arguments alone.

    A gradient costs about four calls of f for each number that it is taken in, and a Hessian sixteen for each pair.
    The steps adapt to the scale of each number, and stay on one side where f raises ValueError or is not finite on
    the other. For a smooth f, slopes are right to about ten digits and curvatures to seven.

    >>> import math
    >>> from minigrad import grad
    >>> grad(numeric(math.gamma))(1.0).round(8)  # minus Euler's constant
    np.float64(-0.57721566)
    """
    if not callable(f):
        raise TypeError(f"numeric takes a function, not {f!r}")
    description = None if like is None else described(like)

    @wraps(f, updated=())
    def with_differences(*args: Any, **kwargs: Any) -> Any:
        call, inputs = of_arrays(lambda args, kwargs: f(*args, **kwargs), (args, kwargs))
        if description is not None:
            specs, structure = description
        elif any(x.node.value is None for x in inputs):
            raise TraceError(
                "mg.numeric cannot know the result's shape under jit, vmap and a compiled loop. "
                "Give an example of it, as in mg.numeric(f, like=0.0)"
            )
        else:
            returned = call(*(x.node.value for x in inputs))
            returned = np.asarray(returned) if hasattr(returned, "__array__") else returned
            specs, structure = described(returned)

        # The call that found the shapes also gives the value, unless a trace puts the op off.
        ready = [returned] if description is None else []
        host = lambda *arrays: checked_leaves(ready.pop() if ready else call(*arrays), specs, structure)
        results = _apply(*inputs, host=host, by=(), batch_axes=0, specs=specs)
        ready.clear()
        return structure.build(map(as_tensor, results))

    return with_differences


def _apply(*inputs: Array, host: Host, by: tuple[int, ...], batch_axes: int, specs: tuple[Spec, ...]) -> list[Array]:
    return unbundle(bind(NUMERIC, *inputs, host=host, by=by, batch_axes=batch_axes, specs=specs), specs)


def _derivatives(host: Host, arrays: Sequence[np.ndarray], by: tuple[int, ...]) -> Sequence[np.ndarray]:
    """Each result's derivative in the inputs with these numbers, of which there may be none, one or two."""
    if not by:
        return host(*arrays)
    moving = sorted(set(by))
    edges = list(itertools.accumulate((arrays[i].size for i in moving), initial=0))
    spans = {i: range(start, stop) for i, start, stop in zip(moving, edges, edges[1:])}

    def results_at(x: np.ndarray) -> tuple[np.ndarray, ...]:
        return host(*(x[spans[i]].reshape(a.shape) if i in spans else a for i, a in enumerate(arrays)))

    def joined(results: Sequence[np.ndarray]) -> np.ndarray:  # integers, such as a count of steps, have no slope
        return np.concatenate([y if y.dtype.kind == "f" else np.zeros(y.shape) for y in results], None, dtype=float)

    x = np.concatenate([arrays[i] for i in moving], None, dtype=float)
    results = results_at(x)
    eps = max(float(np.finfo(y.dtype if y.dtype.kind == "f" else float).eps) for y in results)
    with np.errstate(all="ignore"):
        differences = Differences(lambda x: joined(results_at(x)), x, joined(results), eps)
        found = differences.jacobian() if len(by) == 1 else differences.hessian(spans[by[0]], spans[by[1]])
    return np.split(found, np.cumsum([y.size for y in results])[:-1])


def _value(
    *arrays: np.ndarray, host: Host, by: tuple[int, ...], batch_axes: int, specs: tuple[Spec, ...]
) -> tuple[np.ndarray, ...]:
    results = tuple(np.empty(spec.shape, spec.dtype) for spec in specs)
    for example in np.ndindex(arrays[0].shape[:batch_axes] if arrays else ()):
        for result, found in zip(results, _derivatives(host, [np.asarray(x[example]) for x in arrays], by)):
            result[example] = found.reshape(result.shape[batch_axes:])
    return results


def _pull(
    g: Parts,
    out: object,
    inputs: Sequence[Array],
    wanted: Sequence[bool],
    host: Host,
    by: tuple[int, ...],
    batch_axes: int,
    specs: tuple[Spec, ...],
) -> list[Array | None]:
    if len(by) == 2:
        raise TypeError("mg.numeric has two derivatives: differences would leave few digits of a third")

    def to_input(i: int) -> Array:
        batch, shape = inputs[i].shape[:batch_axes], inputs[i].shape[batch_axes:]
        wider = tuple(Spec(spec.shape + shape, spec.dtype) for spec in specs)
        jacobians = _apply(*inputs, host=host, by=(*by, i), batch_axes=batch_axes, specs=wider)
        terms = []
        for r, cotangent in g.items():
            rows = math.prod(specs[r].shape[batch_axes:])
            terms.append(cotangent.reshape((*batch, 1, rows)) @ jacobians[r].reshape((*batch, rows, math.prod(shape))))
        return sum(terms[1:], terms[0]).reshape(inputs[i].shape)

    return [to_input(i) if want else None for i, want in enumerate(wanted)]


def _batch(
    inputs: Sequence[Tensor],
    batched: Sequence[bool],
    size: int,
    host: Host,
    by: tuple[int, ...],
    batch_axes: int,
    specs: tuple[Spec, ...],
) -> list[Array]:
    specs = tuple(Spec((size, *spec.shape), spec.dtype) for spec in specs)
    return _apply(*with_batch(inputs, batched, size), host=host, by=by, batch_axes=batch_axes + 1, specs=specs)


NUMERIC = Op("numeric", value=_value, infer=infer_bundle, pull=_pull, batch=_batch, replay=_apply)
