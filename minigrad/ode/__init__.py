"""`odeint`: ordinary differential equations, solved in tensor ops so that every transform applies."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, wraps
from numbers import Real
from typing import Any

import numpy as np

from minigrad.core.autodiff import record
from minigrad.core.context import is_tracing
from minigrad.core.graph import Op, Shape, Spec, live_tags
from minigrad.core.tensor import Array, Tensor, TensorLike, as_tensor, bind, boundary, copy_of, release, wrap
from minigrad.core.trees import Structure, flatten, substituted
from minigrad.ode.adaptive import Accuracy, integrate
from minigrad.ode.dormand_prince import Field
from minigrad.ode.sensitivity import recorded
from minigrad.ops.pointwise import as_float, require, where
from minigrad.ops.shapes import concatenate
from minigrad.transforms.graphs import Graph
from minigrad.transforms.marks import marked
from minigrad.transforms.prepared import auto_jit
from minigrad.transforms.tracing import trace
from minigrad.transforms.vmap import mapping

EAGER_SECONDS = 0.1  # a typical solution in Python, so the second one is compiled


@marked("control")
def odeint(
    f: Callable[..., Any],
    y0: Any,
    t: TensorLike,
    *args: Any,
    rtol: float = 1e-6,
    atol: float = 1e-9,
    max_steps: int = 100_000,
) -> Any:
    """Solve dy/dt = f(t, y, *args) from y0 at t[0], and return y with one row for each of the times t.

    y0 is any tree, in which a list of numbers is a vector. The times run forward or backward. The method is adaptive
    Runge-Kutta (Dormand-Prince) with dense output: each step's error stays below atol + rtol·|y|, and many times cost
    no further steps. From where the solution blows up or f gives NaN, the rows are NaN. More than `max_steps` steps
    raise RuntimeError, as they do for a stiff equation.

    Derivatives in y0, t, args and whatever f closes over are those of the steps taken, which are then chosen to suit
    the derivative too. An equation that is solved again is compiled, if it can be traced.

    >>> from minigrad import grad
    >>> decay = lambda k: odeint(lambda t, y: -k * y, 1.0, [0, 1, 2])
    >>> decay(0.5).round(5)
    array([1.     , 0.60653, 0.36788])
    >>> print(grad(lambda k: decay(k)[-1])(0.5).round(5))
    -0.73576
    """
    if not (0 <= rtol < 1 and 0 <= atol < math.inf and rtol + atol > 0):
        raise ValueError(f"odeint needs 0 ≤ rtol < 1 and atol ≥ 0, not both 0, but got rtol={rtol} and atol={atol}")
    if operator.index(max_steps) < 1:
        raise ValueError(f"max_steps must be at least 1, not {max_steps}")
    accuracy = Accuracy(float(rtol), float(atol), operator.index(max_steps))
    # Numbers are passed in, so that new values find the same compiled program. The rest is closed over.
    leaves, structure = flatten(args)
    numbers = [i for i, x in enumerate(leaves) if isinstance(x, (Tensor, np.ndarray, np.floating, float))]
    others = substituted(leaves, numbers, [None] * len(numbers))

    @wraps(f, updated=())  # so that each equation has its own count of calls
    def solve(y0: Any, t: Tensor, *values: TensorLike) -> Any:
        return _solve(f, y0, t, structure.build(substituted(others, numbers, values)), accuracy)

    inputs = _with_vectors(y0), as_tensor(t), *(leaves[i] for i in numbers)
    order = len(live_tags(x.node for x in flatten(inputs)[0] if isinstance(x, Tensor)))
    return (solve if order > 1 else auto_jit(solve, EAGER_SECONDS))(*inputs)  # higher derivatives compile slowly


def _solve(f: Callable[..., Any], y0: Any, t: Tensor, args: tuple[Any, ...], accuracy: Accuracy) -> Any:
    direction, elapsed = _elapsed(t)
    time_dtype = as_float(t).dtype
    leaves, structure = flatten(y0)
    parts = [as_float(leaf) for leaf in leaves]
    if not sum(part.size for part in parts):
        raise ValueError("odeint needs a y0 that holds at least one number")
    start = _joined(parts)

    def field(elapsed: Tensor, y: Tensor) -> Tensor:
        with boundary():
            time = (t[0] + direction * elapsed).astype(time_dtype)
            try:
                slopes = f(time, structure.build(_split(copy_of(y), parts)), *args)
            except (IndexError, TypeError) as error:
                error.add_note("odeint calls f(t, y, *args), with the time first, as SciPy's solve_ivp does")
                raise
        return direction.astype(y.dtype) * _joined(_slopes(slopes, structure, parts)).astype(y.dtype)

    if is_tracing():
        traced = trace(field, [Spec((), elapsed.dtype), Spec(start.shape, start.dtype)])
        rows = _bind(start, elapsed, *traced.captured, field=traced.graph, accuracy=accuracy, mapped=())
    else:
        rows = _eagerly(field, start, elapsed, accuracy)
    return structure.build(map(release, _split(rows, parts)))


def _elapsed(t: Tensor) -> tuple[Tensor, Tensor]:
    """The direction of time, ±1, and how far each time lies from the first."""
    if t.ndim != 1 or not t.size:
        raise ValueError(f"odeint needs a list of one time or more, not shape {t.shape}; the call is odeint(f, y0, t)")
    exact = t.astype(np.float64 if t.dtype.kind == "f" else np.int64)
    offsets = (exact - exact[0]).astype(np.float64)
    direction = where(offsets[-1] < 0, np.float64(-1), np.float64(1))
    elapsed = direction * offsets
    is_in_order = (elapsed[1:] >= elapsed[:-1]).all() & np.isfinite(elapsed[-1])
    return direction, require(elapsed, is_in_order, "the times of odeint must be finite, and all rise or all fall")


def _with_vectors(tree: Any) -> Any:
    is_number = lambda x: isinstance(x, Real) or (isinstance(x, (Tensor, np.ndarray)) and not x.shape)
    if type(tree) is list:
        entries = [_with_vectors(x) for x in tree]
        is_matrix = all(type(x) is list and len(x) == len(tree[0]) and type(y) is Tensor for x, y in zip(tree, entries))
        return as_tensor(np.stack(entries)) if tree and (all(map(is_number, tree)) or is_matrix) else entries
    if type(tree) is dict:
        return {key: _with_vectors(x) for key, x in tree.items()}
    return tuple(map(_with_vectors, tree)) if type(tree) is tuple else tree


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return concatenate([part.reshape(-1) for part in parts])


def _split(y: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """The leaves in the last axis of y."""
    edges = itertools.pairwise(itertools.accumulate((part.size for part in like), initial=0))
    return [y[..., a:b].reshape(y.shape[:-1] + part.shape).astype(part.dtype) for (a, b), part in zip(edges, like)]


def _slopes(result: Any, structure: Structure, like: Sequence[Tensor]) -> list[Tensor]:
    if result is None:
        raise TypeError("the function given to odeint must return dy/dt, but it returned None")
    if structure.places != [()] and isinstance(result, (Tensor, np.ndarray)) and result.ndim:
        result = list(result)  # one array for a tuple of like parts
    slopes = [as_tensor(x) for x in structure.leaves_of(result)]
    for slope, part, path in zip(slopes, like, structure.paths):
        if slope.shape != part.shape:
            raise ValueError(
                f"odeint: {path or 'y'} has shape {part.shape}, but f(t, y) gave it a slope of shape {slope.shape}"
            )
    return slopes


def _is_tracked(*values: Tensor) -> bool:
    return any(tag.differentiates for tag in live_tags(x.node for x in values))


def _eagerly(f: Field, y0: Tensor, times: Tensor, accuracy: Accuracy) -> Tensor:
    if not _is_tracked(y0, times, wrap(recorded(f, as_tensor(np.float64(0)), y0)[1])):
        rows = integrate(f, y0, times, accuracy, for_derivative=False)
        if not _is_tracked(rows):  # f may first meet a parameter at a later time
            return rows
    return integrate(f, y0, times, accuracy, for_derivative=True)


# Under a trace nobody knows yet whether a derivative will be asked for. So the solution is one op, which becomes loops
# only in its rules. Its inputs are y0, the times, and what the field closes over. `mapped` has an entry for each `vmap`
# around it, which says what inputs that one maps.
Mapped = tuple[tuple[bool, ...], ...]


def _as_loops(*inputs: Array, field: Graph, accuracy: Accuracy, mapped: Mapped, for_derivative: bool = False) -> Array:
    if mapped:
        inner = partial(_as_loops, field=field, accuracy=accuracy, mapped=mapped[:-1], for_derivative=for_derivative)
        return mapping(inner, tuple(0 if has_axis else None for has_axis in mapped[-1]), may_loop=True)(*inputs)
    y0, times, *others = map(as_tensor, inputs)
    return integrate(lambda t, y: field.replay([t, y, *others])[0], y0, times, accuracy, for_derivative)


def _bind(*inputs: Tensor, **params: Any) -> Tensor:
    if is_tracing():
        return bind(ODE, *inputs, **params)
    with np.errstate(all="ignore"):
        return as_tensor(_as_loops(*inputs, **params, for_derivative=_is_tracked(*inputs)))


def _infer(*inputs: Spec, field: Graph, accuracy: Accuracy, mapped: Mapped) -> tuple[Shape, np.dtype]:
    shapes = [list(x.shape) for x in inputs]
    sizes = [[shape.pop(0) for shape in itertools.compress(shapes, flags)][0] for flags in reversed(mapped)]
    return (*sizes, *shapes[1], *shapes[0]), inputs[0].dtype


def _pull(g: Array, out: Tensor, inputs: list[Tensor], wanted: list[bool], **params: Any) -> list[Array | None]:
    moving = [i for i, x in enumerate(inputs) if wanted[i] and x.dtype.kind == "f"]
    recording = record(partial(_as_loops, **params, for_derivative=True), moving, inputs, {})
    found = dict(zip(moving, recording.pull([g])))
    return [found.get(i) for i in range(len(inputs))]


def _push(tangents: list[Array | None], out: Tensor, inputs: list[Tensor], **params: Any) -> Array:
    given = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
    recording = record(partial(_as_loops, **params, for_derivative=True), list(given), inputs, {})
    return recording.push(list(given.values()))[0]


def _batch(inputs: list[Tensor], batched: list[bool], size: int, mapped: Mapped, **params: Any) -> Tensor:
    return _bind(*inputs, mapped=(*mapped, tuple(batched)), **params)


ODE = Op("odeint", None, _infer, _pull, _push, _batch, code=_as_loops, replay=_bind)
