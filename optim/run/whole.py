"""A search as one compiled program: the loss, its derivatives, the method and the stopping rule.

The program takes the loss's data as inputs, and with them every array and number that the loss closes over. So it
serves a series of fits, however each gets its new data.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

import minigrad as mg
from minigrad.extend import Compiled, Graph, Spec, flatten, prepare, remembered, repays, trace
from optim.data.sources import Batch
from optim.graphs import has_loops, with_constants_as_inputs
from optim.leaves import FIXED, Layout
from optim.methods import LevenbergMarquardt, SearchMethod
from optim.methods.search.control import Array, branch, choose
from optim.methods.search.functional import FunctionalObjective, Passes
from optim.methods.search.state import SearchState
from optim.methods.search.stopping import Tolerance
from optim.problems.objective import Objective

MOST_VARIABLES = 100
MOST_NUMBERS = 10**6  # that a pass computes; beyond that, driving the steps from Python costs nothing to speak of
TRAIL = 256  # steps that one call can record
CALL_SECONDS = 0.025  # what a small search costs on bare arrays
_CHEAP_PROGRAMS = 3  # of one loss; if it needs more, as for ever new numbers of rows, each has to wait longer

_programs_built: Counter[Hashable] = Counter()  # by the code of the loss


class Stretch(NamedTuple):
    """What a call of the program gives."""

    summary: Array  # the status, the steps, the passes of this call, the value and the norm; then x
    packed: Array  # the whole state
    trail: Array  # a row for each step: the passes, the value and the norm; then x


class _Kind(NamedTuple):
    """All that a program depends on, besides the graph of its loss."""

    method: SearchMethod[Any]
    eps: float
    row_count: int
    is_tol_literal: bool
    has_limits: bool
    has_l1: bool
    has_l2: bool


class _Program:
    """The steps of one kind of search on one loss, from a packed state or from a new x, up to a given step."""

    def __init__(self, loss: Graph, kind: _Kind) -> None:
        self.loss, self.kind = loss, kind
        self.size = loss.inputs[0].shape[0]
        vector = loss.inputs[0].spec
        inputs = [vector] * (2 * kind.has_limits + kind.has_l1 + kind.has_l2) + [x.spec for x in loss.inputs[1:]]

        first = trace(lambda x, *inputs: kind.method.init(self._objective(inputs), x), [vector, *inputs])
        self.structure = first.structure
        self.specs = [y.spec for y in first.results]
        self.ends = list(accumulate(math.prod(spec.shape) for spec in self.specs))
        self.nothing = np.zeros(self.ends[-1])

        floats = lambda count: Spec((count,), np.dtype(np.float64))
        graph = trace(self._steps, [floats(3), floats(self.ends[-1]), vector, *inputs], effects=True).graph
        self.run = Compiled(graph).program
        self.nbytes = self.run.tape.nbytes

    def pack(self, state: SearchState[Any]) -> Array:
        return np.concatenate([np.reshape(leaf, -1) for leaf in flatten(state)[0]], dtype=np.float64)

    def unpack(self, packed: Array) -> SearchState[Any]:
        parts = [packed[start:end] for start, end in zip([0, *self.ends], self.ends)]
        return self.structure.build(
            (a if like.shape else a[0]).reshape(like.shape).astype(like.dtype) for a, like in zip(parts, self.specs)
        )

    def _objective(self, inputs: Sequence[Array], counter: mg.State | None = None) -> FunctionalObjective:
        kind, rest = self.kind, iter(inputs)
        limits = (next(rest), next(rest)) if kind.has_limits else None
        l1 = next(rest) if kind.has_l1 else None
        l2 = next(rest) if kind.has_l2 else None
        loss = lambda x, data: self.loss.replay([x, *data])[0]
        passes = Passes.of_residuals(loss) if isinstance(kind.method, LevenbergMarquardt) else Passes.of_total(loss)
        return FunctionalObjective(passes, list(rest), self.size, kind.eps, kind.row_count, limits, l1, l2, counter)

    def _steps(self, settings: Array, packed: Array, x: Array, *inputs: Array) -> Stretch:
        tol, stop, is_new = settings
        passes = mg.State(np.float64(0))
        trail = mg.State(np.zeros((TRAIL + 1, 3 + self.size)))
        method, objective = self.kind.method, self._objective(inputs, passes)

        def row(state: SearchState[Any]) -> Array:
            numbers = passes.value, state.at.value + objective.kink(state.at.x), state.progress.norm
            return np.concatenate([np.stack(numbers), state.at.x])

        def record(state: SearchState[Any]) -> None:
            step = np.minimum(state.progress.steps, TRAIL)
            old = trail.value[step]
            trail.value = trail.value.at[step].set(choose(old[0] == 0, row(state), old))  # only on arrival

        state = branch(is_new != 0, lambda: method.init(objective, x), lambda: self.unpack(packed))
        state = method.search(objective, state, Tolerance(tol, self.kind.is_tol_literal), stop, record)
        counts = np.stack([state.status, state.progress.steps])
        return Stretch(np.concatenate([counts, row(state)]), self.pack(state), trail.value)  # type: ignore[arg-type]


class WholeSearch:
    """A program, with the inputs of one run."""

    def __init__(self, program: _Program, inputs: list[Array], tol: float) -> None:
        self.program, self.inputs, self.tol = program, inputs, tol

    def from_start(self, x: Array, stop: float) -> Stretch:
        settings = np.array([self.tol, stop, 1.0])
        return Stretch(*self.program.run(settings, self.program.nothing, x, *self.inputs))

    def go_on(self, state: SearchState[Any], stop: float) -> Stretch:
        settings = np.array([self.tol, stop, 0.0])
        return Stretch(*self.program.run(settings, self.program.pack(state), state.at.x, *self.inputs))


def suits(objective: Objective, method: SearchMethod[Any]) -> bool:
    """Whether the search is one that gains by being compiled whole."""
    sweeps = objective.size if isinstance(method, LevenbergMarquardt) else 1
    is_small = (
        objective.size <= MOST_VARIABLES and sweeps * objective.survey.numbers * objective.row_count <= MOST_NUMBERS
    )
    return method.is_traceable and is_small and not objective.layout.states


def is_in_series(objective: Objective, method: SearchMethod[Any]) -> bool:
    """Count a call. Whether calls on a loss with this code have been enough to look at its graph."""
    return repays((_code_of_loss(objective), type(method)), 3 * CALL_SECONDS)


def whole_search(
    objective: Objective, method: SearchMethod[Any], tol: Tolerance, block: Batch, jit: bool | str
) -> WholeSearch | None:
    """The search on these rows, unless it is better driven from Python. A loss that cannot be traced is a TraceError.

    Under "auto" it is compiled only once the calls with the same graph have repaid that.
    """
    problem, layout = objective.problem, objective.layout
    is_fit = isinstance(method, LevenbergMarquardt)
    loss = problem.residuals if is_fit else problem.total  # type: ignore[attr-defined]
    flat_loss = partial(_flat_loss, loss, layout, objective.seed)
    prepared = prepare(flat_loss, np.zeros(objective.size), block, strict=jit == "auto")
    kind = _Kind(
        method, objective.eps, problem.n, tol.is_literal, bool(objective.limits), objective.has_l1, objective.has_l2
    )
    if (found := prepared.notes.get((kind, jit))) is None:
        if has_loops(prepared.graph):
            return None
        graph, constants = with_constants_as_inputs(prepared.graph)
        if (key := graph.key()) is None or (jit == "auto" and not _is_due(objective, hash((key, kind)))):
            return None
        found = prepared.notes[kind, jit] = remembered(graph, kind, partial(_build, objective, graph, kind)), constants
    program, constants = found
    penalties = [*(objective.limits or ()), *[objective.l1] * objective.has_l1, *[objective.l2] * objective.has_l2]
    return WholeSearch(program, [*penalties, *prepared.inputs()[1:], *constants], tol.norm)


def _is_due(objective: Objective, account: int) -> bool:
    is_changeable = _programs_built[_code_of_loss(objective)] >= _CHEAP_PROGRAMS
    return repays(account, CALL_SECONDS / (10 if is_changeable else 1))


def _build(objective: Objective, graph: Graph, kind: _Kind) -> _Program:
    _programs_built[_code_of_loss(objective)] += 1
    return _Program(graph, kind)


def _code_of_loss(objective: Objective) -> Hashable:
    problem = objective.problem
    function = getattr(problem, "residual", None) or getattr(problem, "loss", None) or getattr(problem, "f", problem)
    return getattr(function, "__code__", type(function).__qualname__)


def _flat_loss(loss: Callable[[Any, Batch], Any], layout: Layout, seed: int, v: Array, block: Batch) -> Any:
    with layout.isolated((seed, FIXED, 0, 0)):  # the draws that `Problem.reduce` gives the first block
        return loss(layout.build(layout.split(v)), block)
