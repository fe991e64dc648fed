"""The search behind `solve`: a part of the caller's compiled graph if it can be, and else called back from it."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import Compiled, Graph, is_compiling, remembered, trace
from optim.graphs import has_loops, may_raise, with_constants_as_inputs
from optim.implicit import Minimum
from optim.leaves import Layout, as_tensor
from optim.methods import LBFGS, LevenbergMarquardt, Method, Newton, SearchMethod
from optim.methods.search.control import Array
from optim.methods.search.functional import Data, FunctionalObjective, Passes
from optim.methods.search.state import CONVERGED, OUTSIDE_DOMAIN
from optim.methods.search.stopping import Tolerance, default_tol
from optim.minimize import minimize
from optim.result import ConvergenceWarning

Loss = Callable[..., Any]  # a number or a vector of residuals, from a flat x and a list of data
Found = Sequence[Any]  # the fields of a `Minimum`

_STEPS = 10_000  # the default budget, as in `minimize`
_EAGER_CALLS = 6  # as for the first examples of a `vmap`; those that follow are compiled
_BYTES_A_NODE = 4000  # roughly, of the compiled derivatives of a graph


class Options(NamedTuple):
    """The settings of `solve`."""

    method: Method | SearchMethod[Any] | None
    steps: int | None
    tol: float | None
    raises: bool


class EmbeddedSearch:
    """The search for the minimum of a loss, whose graph is given if it can be traced."""

    def __init__(self, loss: Loss, has_residuals: bool, layout: Layout, options: Options, graph: Graph | None) -> None:
        self.graph, self.options, self.has_residuals = graph, options, has_residuals
        self.size, self.eps = layout.size, layout.eps
        for_residuals = LevenbergMarquardt() if self.size <= LevenbergMarquardt.most_parameters else LBFGS()
        self.method: Method | SearchMethod[Any] = options.method or (for_residuals if has_residuals else Newton())
        self.is_traceable = isinstance(self.method, SearchMethod) and self.method.is_traceable
        self.total = partial(_total, loss, has_residuals)
        self.passes = self._passes(loss)
        self.calls = 0  # from Python
        self.compiled: Compiled | None = None

    def can_join_graph(self) -> bool:
        """Not if the loss may raise: compiled code could not back off from that."""
        return self.is_traceable and self.graph is not None and not may_raise(self.graph)

    def __call__(self, x: Tensor, limits: list[Tensor], data: list[Tensor]) -> Minimum:
        if is_compiling() and self.can_join_graph():
            return Minimum(*map(as_tensor, self._search(self.passes, x, limits, data)))  # type: ignore[arg-type]
        like = [np.zeros(self.size), np.float64(0), np.int64(0), np.False_]
        return Minimum(*mg.callback(self._from_python, like, x, limits, data))

    def _passes(self, loss: Loss) -> Passes:
        if isinstance(self.method, LevenbergMarquardt):
            return Passes.of_residuals(loss)
        return Passes.of_total(partial(_total, loss, self.has_residuals))

    def _search(self, passes: Passes, x: Array, limits: Sequence[Array], data: Data) -> Found:
        method, options = self.method, self.options
        assert isinstance(method, SearchMethod)
        box = (limits[0], limits[1]) if limits else None
        objective = FunctionalObjective(passes, data, self.size, self.eps, limits=box)
        # A step or two more give Newton's method all the digits, which derivatives inherit.
        default = self.eps**0.875 if isinstance(method, Newton) else default_tol(self.eps)
        tol = Tolerance(default, False) if options.tol is None else Tolerance(options.tol, True)
        state = method.init(objective, objective.inside(x))
        state = method.search(objective, state, tol, _STEPS if options.steps is None else options.steps)
        converged = (state.status == CONVERGED) & ((box[0] <= box[1]).all() if box else True)
        return [state.at.x, state.at.value, state.progress.steps, converged]

    def _from_python(self, x: Array, limits: list[Array], data: list[Array]) -> Found:
        if not self.is_traceable:
            return self._by_minimize(x, limits, data)
        self.calls += 1
        passes = self.passes
        if self.graph and has_loops(self.graph):
            passes, constants = self._compiled_passes
            data = [*data, *constants]
        elif self.graph and self.calls > _EAGER_CALLS:
            with suppress(*OUTSIDE_DOMAIN):
                return self._whole(self.graph, len(limits)).program(x, *limits, *data)
        try:
            return self._search(passes, x, limits, data)
        except OUTSIDE_DOMAIN:  # at the start
            return [x, np.nan, 0, False]

    def _whole(self, graph: Graph, sides: int) -> Compiled:
        if self.compiled is None:
            vector, *data = [x.spec for x in graph.inputs]
            search = lambda x, *rest: self._search(self.passes, x, rest[:sides], rest[sides:])
            self.compiled = Compiled(trace(search, [vector] * (1 + sides) + data).graph)
        return self.compiled

    @cached_property
    def _compiled_passes(self) -> tuple[Passes, list[Array]]:
        """They serve later calls too, so they take the loss's constants as further data."""
        assert self.graph
        graph, constants = with_constants_as_inputs(self.graph)
        passes = self._passes(lambda x, data: graph.replay([x, *data])[0])
        purpose = "passes", isinstance(self.method, LevenbergMarquardt)
        return remembered(graph, purpose, partial(_CompiledPasses, passes, graph)).passes, constants

    def _by_minimize(self, x: Array, limits: list[Array], data: list[Array]) -> Found:
        _, steps, tol, _ = self.options
        if tol is None and self.eps > np.finfo(np.float64).eps:  # `minimize` sees only the flat x, in float64
            tol = default_tol(self.eps)
        bounds = (limits[0], limits[1]) if limits else None
        f = partial(self.total, data=data)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            result = minimize(f, x, self.method, bounds=bounds, steps=steps, tol=tol, record=2)
        return [result.x, result.value, result.steps, result.status == "converged"]


class _CompiledPasses:
    """Each is compiled at its first use: most searches never need the Hessian."""

    def __init__(self, passes: Passes, graph: Graph) -> None:
        self.specs = [x.spec for x in graph.inputs]
        self.nbytes = _BYTES_A_NODE * sum(len(body.nodes) for body in graph.with_bodies())
        self.programs: dict[Loss, tuple[Compiled, Any]] = {}
        self.passes = Passes(*(f and partial(self._run, f) for f in passes))  # type: ignore[arg-type]

    def _run(self, f: Loss, *args: Any) -> Any:
        *vectors, data = args
        if f not in self.programs:
            count = len(vectors)
            traced = trace(lambda *flat: f(*flat[:count], flat[count:]), self.specs[:1] * count + self.specs[1:])
            self.programs[f] = Compiled(traced.graph), traced.structure
        compiled, structure = self.programs[f]
        return structure.build(y[()] for y in compiled.program(*vectors, *data))


def _total(loss: Loss, has_residuals: bool, x: Array | Tensor, data: Sequence[Array | Tensor]) -> Any:
    y = loss(x, data)
    return (y * y).sum() / 2 if has_residuals else y
