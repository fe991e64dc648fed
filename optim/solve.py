"""`solve` and `argmin`: a minimizer as a function that can be compiled, batched and differentiated."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import (
    Spec,
    auto_jit,
    flatten,
    is_differentiated,
    is_tracing,
    require,
    trace,
)
from optim.data.checks import as_count, check_number
from optim.graphs import has_loops
from optim.implicit import Implicit, Minimum
from optim.leaves import Layout, Tree, as_tensor, lists_as_arrays
from optim.methods import LevenbergMarquardt, Method, SearchMethod
from optim.methods.search.control import Array
from optim.problems.base import as_function
from optim.problems.bounds import Side, flat_bounds, rounded_inwards
from optim.problems.least_squares import joined
from optim.problems.lost_gradient import refuse_lost_gradient
from optim.run.embedded import EmbeddedSearch, Options
from optim.run.whole import CALL_SECONDS

Function = Callable[..., Any]

_NOT_CONVERGED = (
    "argmin did not converge, so it has no minimizer to return. f may have a kink or no minimum; "
    "optim.solve returns the last point, and optim.minimize says what went wrong"
)


class Solution(NamedTuple):
    """What `solve` returns."""

    x: Any  # a tree like x0
    value: Any
    steps: Any
    converged: Any


def solve(
    f: Function,
    x0: Tree,
    *args: Any,
    method: Method | SearchMethod[Any] | None = None,
    bounds: Sequence[Side] | None = None,
    steps: int | None = None,
    tol: float | None = None,
) -> Solution:
    """Minimize f(x, *args) from x0, also inside `jit` and `vmap`. The result has `x`, `value`, `steps` and `converged`.

    f returns a number, which `Newton()` minimizes by default, or an array of residuals r, for ½‖r‖² by
    `LevenbergMarquardt()`. The other arguments are those of `minimize`. A search that fails only has `converged` false.

    x and the value are differentiable in `args`, in the bounds and in whatever f closes over, in both modes and to any
    order. At a minimum that is not strict, and after a failure, the derivative of x is NaN.

    >>> t = np.linspace(0, 1, 5)
    >>> fit = lambda y: solve(lambda p, y: p[0] * np.exp(-p[1] * t) - y, [1.0, 1.0], y)
    >>> fits = mg.vmap(fit)(np.array([2 * np.exp(-3 * t), 5 * np.exp(-t / 2)]))
    >>> fits.x.round(6), fits.converged
    (array([[2. , 3. ],
           [5. , 0.5]]), array([ True,  True]))
    """
    return _solve(f, x0, args, bounds, _checked(method, steps, tol, raises=False))


def argmin(
    f: Function,
    x0: Tree,
    *args: Any,
    method: Method | SearchMethod[Any] | None = None,
    bounds: Sequence[Side] | None = None,
    steps: int | None = None,
    tol: float | None = None,
) -> Tree:
    """The x of `solve`. It raises RuntimeError if the search fails, and ValueError where x has no derivative.

    An array of one element counts as a number here, unless the method is `LevenbergMarquardt()`.

    >>> root = lambda a: argmin(lambda x, a: x**3 / 3 - a * x, 1.0, a)
    >>> print(root(4.0).round(9), mg.grad(root)(4.0).round(9))
    2.0 0.25
    """
    return _solve(f, x0, args, bounds, _checked(method, steps, tol, raises=True)).x


def _checked(method: Method | SearchMethod[Any] | None, steps: int | None, tol: float | None, raises: bool) -> Options:
    if not isinstance(method, Method | SearchMethod | None):
        raise TypeError(f"method must be an object such as optim.LBFGS(), with its brackets, not {method!r}")
    if tol is not None:
        check_number("tol", tol)
    return Options(method, None if steps is None else as_count("steps", steps, least=0), tol, raises)


def _solve(f: Function, x0: Tree, args: tuple[Any, ...], bounds: Sequence[Side] | None, options: Options) -> Solution:
    """A series of plain calls is compiled, once that repays."""
    as_function("f", f)
    x0 = lists_as_arrays(x0)
    limits: Sequence[Array] = ()
    if bounds is not None:
        layout = Layout.like(x0)
        limits = rounded_inwards(layout, flat_bounds(layout, bounds))
    leaves, structure = flatten((x0, limits, args))
    is_plain = not is_tracing() and not any(structure.in_container) and all(map(_is_plain, leaves))
    leaves, structure = flatten((_in_series if is_plain else _solution)(f, options, x0, limits, args))
    return structure.build(x[()] if isinstance(x, np.ndarray) else x for x in leaves)


def _is_plain(x: object) -> bool:
    return isinstance(x, float | int) or (isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biuf")


def _solution(
    f: Function, options: Options, x0: Tree, limits: Sequence[Array], args: tuple[Any, ...], is_series: bool = False
) -> Solution:
    layout = Layout.like(x0)
    leaves = layout.structure.leaves_of(x0)
    start = mg.stop_gradient(mg.concatenate([as_tensor(leaf).astype(np.float64).reshape(-1) for leaf in leaves]))
    returned = lambda v: _number_or_residuals(f(layout.build(layout.split(v)), *args), options)
    try:
        traced = trace(returned, [Spec(start.shape, start.dtype)])
    except mg.TraceError as error:
        search, others = _search_untraced(returned, start, args, layout, options, error), []
    else:
        graph, others = traced.graph, traced.captured
        loss = lambda v, others: graph.replay([v, *others])[0]
        search = EmbeddedSearch(loss, bool(graph.outputs[0].shape), layout, options, graph)
        if is_series and is_tracing() and (has_loops(graph) or not search.can_join_graph()):
            raise mg.TraceError("this search is better driven from Python")  # which `auto_jit` then does

    constants = [[mg.stop_gradient(x) for x in part] for part in (limits, others)]
    found = search(start, *constants)
    if options.raises:
        found = found._replace(x=require(found.x, found.converged, _NOT_CONVERGED, RuntimeError))
    if not (is_tracing() or others or any(isinstance(side, Tensor) for side in limits)):
        x, value, steps, converged = (np.array(part.numpy()) for part in found)
        return Solution(layout.tree(layout.split(x)), value, steps, converged)
    inner = lambda f, x: Minimum(*map(as_tensor, _solution(f, _checked(None, None, None, options.raises), x, (), ())))
    found = Implicit(search.total, layout.eps, options.raises, inner).attach(found, others, [*map(as_tensor, limits)])
    return Solution(layout.structure.build(layout.split(found.x)), *found[1:])


_in_series = auto_jit(partial(_solution, is_series=True), CALL_SECONDS, static_argnums=(0, 1))


def _number_or_residuals(returned: Any, options: Options) -> Tensor:
    if returned is None or isinstance(returned, dict | str):
        raise ValueError(f"f must return a scalar or an array of residuals, not {type(returned).__name__}")
    y = joined(returned) if isinstance(returned, tuple | list) else as_tensor(returned)
    if isinstance(options.method, LevenbergMarquardt):
        if not y.shape:
            raise ValueError(
                "LevenbergMarquardt needs the residuals, so f must return them, neither squared nor summed"
            )
    elif options.raises and y.size == 1:
        y = y.reshape(())
    return y.astype(np.float64).reshape(-1 if y.shape else ())


def _search_untraced(
    returned: Callable[[Tensor], Tensor],
    start: Tensor,
    args: tuple[Any, ...],
    layout: Layout,
    options: Options,
    error: mg.TraceError,
) -> EmbeddedSearch:
    """A function that cannot be traced can still be minimized, if nothing is asked but the answer."""
    is_plain = not is_tracing() and not any(isinstance(leaf, Tensor) for leaf in flatten(args)[0])
    if not is_plain or is_differentiated(y := returned(start)):
        raise mg.TraceError(f"{'argmin' if options.raises else 'solve'} traces f, as jit does: {error}") from None
    search = EmbeddedSearch(lambda v, others: returned(v), bool(y.shape), layout, options, None)
    refuse_lost_gradient(lambda v: search.total(v, ()), layout, start.numpy())
    return search
