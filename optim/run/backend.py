"""Whether and when a run is compiled: the one cost model.

It goes by sizes alone, never by the clock or by what the process has done before, so a call always gets the same
backend and the same bits. Its seconds need only be right within a factor of two or so. They were measured on a 2 GHz
core, with a quadratic, a logistic regression and a 20-32-2 network, by timing `minimize(..., record=2)`:

- with `jit=True, steps=1` in a new process: 0.06 to 0.13 s from the disk cache, and 0.25 to 0.5 s with an empty one;
- the same call again: 3 to 8 ms, or with a user's rule, whose whole step is traced, 9 to 22 ms;
- with `jit=False, steps=200`: 0.4 to 0.7 ms a step for one leaf, and 1.5 to 3 ms for the network's four.
"""

import math

import minigrad as mg
from optim.data.chunks import Remote
from optim.methods import local_steps
from optim.problems.objective import Objective
from optim.run import reuse, sparse
from optim.run.base import Run

LOADING_SECONDS = 0.15  # a process's first program: planning it, and reading its kernels from the disk cache
TRACING_STEPS = 10  # a later one costs about so many eager steps, unless it can be reused
SERIES = 100  # the runs still to come in a long series, each continuing the last, which load the compiler once
EAGER_SECONDS = 2e-4  # Python's part of an eager gradient and update, once and again for each leaf of x
OP_SECONDS = 4e-5  # or for each op of the loss, forward and back
ROW_SECONDS = 1e-9  # for each number that it computes, forward and back, in kernels
CALL_SECONDS = 1e-4  # of a compiled gradient
NUMBER_SECONDS = 1e-8  # the handling of one parameter
EAGER_SLOWNESS = 2.5  # of NumPy's arithmetic, beside fused kernels
DENSE_NUMBERS = 2**18  # a compiled step makes a sparse batch dense; past this, that costs what an eager one does


def pass_seconds(objective: Objective) -> float:
    """A rough cost of one full pass, on the present backend."""
    blocks, arithmetic = objective.problem.pass_cost(objective.size)
    arithmetic += NUMBER_SECONDS * objective.size + ROW_SECONDS * objective.load.numbers * objective.problem.n
    if objective.jit:
        return blocks * CALL_SECONDS + arithmetic
    return blocks * _python_seconds(objective) + EAGER_SLOWNESS * arithmetic


def _python_seconds(objective: Objective) -> float:
    """Of an eager step. It goes by the ops of the loss where those have been counted and are many."""
    return max(EAGER_SECONDS * (1 + len(objective.layout.start)), OP_SECONDS * objective.load.ops)


class Backend:
    """Compiles a run once that is due, and keeps the `reason` for the result."""

    def __init__(self, run: Run, jit: bool | str) -> None:
        if jit not in (True, False, "auto"):
            raise ValueError(f'jit must be True, False or "auto", not {jit!r}')
        self.run, self.jit = run, jit
        # `due` is the number of eager passes after which to compile.
        self.due, self._reason = _weigh(run) if jit == "auto" else (0 if jit else math.inf, f"jit={jit} was given")
        self.is_compiled = False
        self.remote: Remote | None = None
        self.review()

    @property
    def reason(self) -> str:
        return "a full pass failed to compile" if self.is_compiled and not self.run.objective.jit else self._reason

    def review(self) -> None:
        if self.run.objective.passes >= self.due:
            if self.due:
                self._reason = f"the search proved long, so it was compiled after {self.due:.0f} passes"
            self.due = math.inf
            self._compile()

    def refresh(self) -> None:
        """A callback may have changed what the functions close over."""
        if (problem := self.run.objective.problem).chunked:
            self.remote = self.remote or Remote(problem)
            if not self.remote.has_news((problem.total, self.run.plan.method)):
                return
        if self.is_compiled and self.run.steps < self.run.plan.steps:
            self._compile()
        else:  # workers too keep a function as it was when they first saw it
            self._use(self.run.objective.jit, steps=False)

    def _compile(self) -> None:
        try:
            self._use(self.jit, steps=self.jit)
        except Exception as error:  # a real fault comes back when the step is taken eagerly
            if self.jit != "auto" and isinstance(error, mg.TraceError):
                raise mg.TraceError(f"jit=True, but the problem or the method cannot be compiled: {error}") from None
            if self.jit != "auto":
                raise
            self._reason = f"it cannot be compiled: {error}"
            self._use(False, steps=False)

    def _check_loss(self) -> None:
        problem, layout, head = self.run.objective.problem, self.run.objective.layout, self.run.source.head()
        if not self.is_compiled and (reason := problem.probe(lambda part: part.why_not_compilable(layout, head))):
            raise mg.TraceError(reason)

    def _use(self, passes: bool | str, steps: bool | str) -> None:
        self.run.compile(steps, self._check_loss)
        self.run.objective.use_jit(passes)
        self.is_compiled = bool(passes)


def _weigh(run: Run) -> tuple[float, str]:
    """After how many eager passes compiling repays itself, and why."""
    objective, plan = run.objective, run.plan
    steps, each = min(plan.steps, run.source.expected_steps), pass_seconds(objective)
    if run.knows_point:
        # Nobody knows how many passes a search will take. Compile at once if a few dozen would repay it, and otherwise
        # when the eager passes have cost twice what compiling will.
        if each * min(steps, 30) > LOADING_SECONDS:
            return 0, f"an eager pass would take about {each:.2g} s"
        return 2 * LOADING_SECONDS / each, "the search ended before compiling would have repaid itself"

    if not plan.has_budget and (plan.batch_size is None or plan.method.rule.reduces_variance):
        steps = min(steps, max(30 * plan.epoch, 500))  # these meet their tolerance, as a rule long before the budget
    if plan.batch_size is not None:
        arithmetic = plan.batch_size * ROW_SECONDS * objective.load.numbers
        each = _python_seconds(objective) + NUMBER_SECONDS * objective.size + EAGER_SLOWNESS * arithmetic
        steps *= local_steps(plan.method) * objective.problem.parts or 1
        is_wide = objective.problem.sparse and plan.batch_size * len(objective.layout.start[0]) > DENSE_NUMBERS
        if is_wide and not sparse.applies(objective, plan.method):
            return math.inf, "a compiled step would make its sparse rows dense, which costs more than an eager step"
    seconds = each * steps if steps >= TRACING_STEPS or plan.batch_size is None else 0.0
    # A short series stays on the backend that its steps would get in one call. A longer one is taken to go on.
    is_series = objective.problem.is_piece or each * run.first_k > LOADING_SECONDS / 5
    if is_series and (steps >= TRACING_STEPS or reuse.applies(objective.problem, plan.method)):
        seconds = each * (run.first_k + SERIES * steps)
    if seconds > LOADING_SECONDS:
        return 0, f"eager steps would take about {seconds:.2g} s, and compiling about {LOADING_SECONDS} s"
    return math.inf, f"eager steps take about {each * steps:.2g} s, too little to repay compiling"
