"""Whether and when a run is compiled: the one cost model.

It goes by sizes and by counts of calls, never by the clock, so a program gets the same backends and the same bits
each time it is run. Its seconds need only be right within a factor of two or so. They were measured on a 2 GHz core,
with a quadratic, a logistic regression and a 20-32-2 network, by timing `minimize(..., record=2)`:

- with `jit=True, steps=1` in a new process: 0.06 to 0.13 s from the disk cache, and 0.25 to 0.5 s with an empty one;
- with `jit=False, steps=200`: 0.4 to 0.7 ms a step for one leaf, and 1.5 to 3 ms for the network's four.
"""

import math
from dataclasses import dataclass

import minigrad as mg
from minigrad.extend import is_observed
from optim.data.checks import is_sparse
from optim.data.chunks import Remote
from optim.data.rows import InMemory, OnDask, Table
from optim.methods import local_steps
from optim.problems.objective import Objective
from optim.problems.sums import FiniteSum
from optim.run import sparse
from optim.run.base import Run

LOADING_SECONDS = 0.15  # a process's first program: planning it, and reading its kernels from the disk cache
EAGER_SECONDS = 2e-4  # Python's part of an eager gradient and update, once and again for each leaf of x
OP_SECONDS = 4e-5  # or for each op of the loss, forward and back
ROW_SECONDS = 1e-9  # for each number that it computes, forward and back, in kernels
PRODUCT_SECONDS = 1e-10  # for each parameter that a row meets
ITERATION_SECONDS = 5e-8  # of a compiled loop
CALL_SECONDS = 1e-4  # of a compiled gradient
NUMBER_SECONDS = 1e-8  # the handling of one parameter
EAGER_SLOWNESS = 2.5  # of NumPy's arithmetic, beside fused kernels
DENSE_NUMBERS = 2**18  # a compiled step makes a sparse batch dense; past this, that costs what an eager one does
SEARCH_PASSES = 30  # that a search typically takes
END_PASSES = 10  # what an eager run spends apart from its steps, in steps
PIECES = 100  # the runs still to come in a long series, each continuing the last
REPEATS = 5  # how much longer a series waits to be compiled, if each call repeats the last


def pass_seconds(objective: Objective, is_compiled: bool) -> float:
    """A rough cost of one full pass."""
    blocks, arithmetic = objective.problem.pass_cost(objective.size)
    arithmetic += NUMBER_SECONDS * objective.size + ROW_SECONDS * objective.survey.numbers * objective.problem.n
    if is_compiled:
        return blocks * CALL_SECONDS + arithmetic
    return blocks * _python_seconds(objective) + EAGER_SLOWNESS * arithmetic


def step_seconds(run: Run) -> float:
    """A rough cost of one eager step."""
    objective, batch_size = run.objective, run.plan.batch_size
    if batch_size is None:
        return pass_seconds(objective, is_compiled=False)
    arithmetic = EAGER_SLOWNESS * ROW_SECONDS * batch_size * objective.survey.numbers
    seconds = _python_seconds(objective) + NUMBER_SECONDS * objective.size + arithmetic
    rows = objective.problem.rows
    return seconds * (local_steps(run.plan.method) * rows.chunks or 1) if isinstance(rows, Table) else seconds


def compiled_step_seconds(run: Run) -> float:
    objective, rows = run.objective, run.plan.batch_size or 1
    of_rows = rows * (ROW_SECONDS * objective.survey.numbers + PRODUCT_SECONDS * objective.size)
    return ITERATION_SECONDS + ROW_SECONDS * objective.size + of_rows


def point_seconds(objective: Objective) -> float:
    """Of stopping a compiled loop to record a point that needs no pass."""
    return CALL_SECONDS + 2 * ROW_SECONDS * objective.size


def _python_seconds(objective: Objective) -> float:
    return max(EAGER_SECONDS * (1 + len(objective.layout.start)), OP_SECONDS * objective.survey.ops)


@dataclass
class Series:
    """Calls of one method on one loss and on data of one shape, each too short to repay compiling."""

    seconds: float = 0.0
    last_call: object = None
    is_compiled: bool = False

    def add(self, seconds: float, call: object) -> None:
        """Whoever repeats a call may be comparing bits, so that waits longer."""
        self.seconds += seconds
        self.is_compiled = self.seconds > LOADING_SECONDS * (REPEATS if call == self.last_call else 1)
        self.last_call = call


def _series_of(run: Run) -> Series:
    """It lasts as long as the loss reaches the same values, since only then does compiled code serve again."""
    key = "series", type(run.plan.method).__name__, run.plan.batch_size, run.objective.problem.n
    return run.objective.survey.notes.setdefault(key, Series())


class Backend:
    """Compiles a run once that is due, and keeps the `reason` for the result."""

    remote: Remote | None = None
    due = math.inf  # the number of eager passes after which to compile

    def __init__(self, run: Run, jit: bool | str) -> None:
        if jit not in (True, False, "auto"):
            raise ValueError(f'jit must be True, False or "auto", not {jit!r}')
        self.run = run
        self.jit = jit
        run.is_one_of_many = isinstance(problem := run.objective.problem, FiniteSum) and problem.is_piece
        if is_observed():
            self.reason = "detect_anomaly needs to see each op"
        elif jit != "auto":
            self.due, self.reason = 0 if jit else math.inf, f"jit={jit} was given"
        elif run.repays_compiling_whole() or (series := _series_of(run)).is_compiled:
            self.due, self.reason = 0, "calls like this one have been many"
            run.is_one_of_many = True
        else:
            self.due, self.reason = _weigh(run, series)

    def review(self) -> None:
        if self.run.objective.passes >= self.due:
            if self.due:
                self.reason = f"the search proved long, so it was compiled after {self.due:.0f} passes"
            self.due = math.inf
            self._compile()

    def refresh(self) -> None:
        """A callback may have changed what the functions reach."""
        objective = self.run.objective
        if isinstance(objective.problem.rows, OnDask):
            self.remote = self.remote or Remote(objective.problem)
            if not self.remote.has_news((objective.problem.total, self.run.plan.method)):
                return
        if objective.jit:
            self._compile()
        else:  # workers too keep a function as it was when they first saw it
            self._use(False)

    def _compile(self) -> None:
        try:
            self._use(self.jit)
        except mg.TraceError as error:
            self.give_up(error)

    def give_up(self, error: mg.TraceError) -> None:
        """Go on eagerly, since a function cannot be traced."""
        if self.jit != "auto":
            raise mg.TraceError(f"jit=True, but the problem or the method cannot be compiled: {error}") from error
        self.due, self.reason = math.inf, f"it cannot be compiled: {error}"
        self._use(False)

    def _use(self, jit: bool | str) -> None:
        self.run.compile(jit)
        self.run.objective.use_jit(jit)


def _weigh(run: Run, series: Series) -> tuple[float, str]:
    """After how many eager passes compiling repays itself, and why."""
    plan = run.plan
    steps = min(plan.steps, run.source.expected_steps * (plan.stream_epochs or 1))
    each = step_seconds(run)
    if run.knows_point:
        # Nobody knows how many passes a search will take. Compile at once if a few dozen would repay it, and otherwise
        # when the eager passes have cost twice what compiling will.
        steps = min(steps, SEARCH_PASSES)
        due, reason = 2 * LOADING_SECONDS / each, "the search ended before compiling would have repaid itself"
    else:
        if not plan.has_budget and (plan.batch_size is None or plan.method.rule.reduces_variance):
            steps = min(
                steps, max(30 * plan.epoch, 500)
            )  # these meet their tolerance, as a rule long before the budget
        due, reason = math.inf, f"eager steps take about {each * steps:.2g} s, too little to repay compiling"
        if _would_expand_wide_rows(run):
            return due, "a compiled step would make its sparse rows dense, which costs more than an eager step"
    seconds = each * steps
    # A few pieces stay on the backend that their steps would get in one call. More are taken to go on.
    spent = each * run.first_k / (local_steps(plan.method) or 1) if run.first_k else 0.0
    if run.is_one_of_many or spent > LOADING_SECONDS / 5:
        seconds = spent + each * PIECES * max(steps, END_PASSES)
    if seconds > LOADING_SECONDS:
        return 0, f"eager steps would take about {seconds:.2g} s, and compiling about {LOADING_SECONDS} s"
    if not plan.is_watched:  # this call is still eager: the next one reaps
        series.add(each * (steps + END_PASSES), _sample_of_call(run))
    return due, reason


def _would_expand_wide_rows(run: Run) -> bool:
    objective, plan = run.objective, run.plan
    rows = objective.problem.rows
    if not (plan.batch_size and isinstance(rows, Table) and is_sparse(rows.data[0])):
        return False
    return plan.batch_size * rows.data[0].shape[1] > DENSE_NUMBERS and not sparse.applies(objective, plan.method)


def _sample_of_call(run: Run) -> object:
    """Enough to tell most calls apart."""
    rows = run.objective.problem.rows
    arrays = [array for array in rows[:64] if not is_sparse(array)] if isinstance(rows, InMemory) else []
    return run.plan.seed, [hash(array.tobytes()) for array in (*arrays, *run.objective.layout.start)]
