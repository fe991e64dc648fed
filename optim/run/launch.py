"""Turn a plan into a run: settle the step size, and choose between the backends."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import extend
from optim.data.checks import as_dense
from optim.data.sources import ChunkSource, NoiseSource, RowSource, SampleSource, Source
from optim.methods.first_order.descent import GD, Nesterov
from optim.methods.first_order.variance_reduction import Tabled, VarianceReduced
from optim.methods.first_order.wrappers import local_steps
from optim.methods.search.backtracking import Backtracking
from optim.methods.search.base import Search
from optim.problems.base import Equation, FiniteSum, LinearSum, Noisy, Problem, Stream, check_mean
from optim.problems.objective import Objective
from optim.run import sparse
from optim.run.base import Run, SearchRun
from optim.run.first_order import FirstOrderRun, table_specs
from optim.run.local import LocalRun
from optim.run.plan import Plan
from optim.run.step_sizes import decaying, derive_lr, has_fresh_noise, is_globally_smooth

_LOADING_SECONDS = 0.2


def launch(objective: Objective, plan: Plan, jit: bool | str, state: Any, chosen: bool) -> tuple[Run, Plan]:
    """The run, and the plan with its step size filled in. `chosen` says that the user left the method to us."""
    if jit not in (True, False, "auto"):
        raise ValueError(f'jit must be True, False or "auto", not {jit!r}')
    problem, method = objective.problem, plan.method
    start = objective.layout.join(objective.layout.start)
    if not objective.penalty.l1:
        start = objective.prox(start, 0.0)  # into the constraint
    check_loss(objective, start)
    if isinstance(method, Search) or _backtracks(objective, plan):
        if state is not None:
            raise ValueError("only a first-order method with a step size can continue from a state; start from its x")
        return _search_run(objective, plan, jit, start), plan

    source = _source(objective, plan)
    if isinstance(problem, Stream) and not isinstance(problem, Equation):
        check_mean(problem.loss, _points(objective, start), [source.head()])
    table_specs(objective, method.rule)
    if method.rule.lr is None:
        lr: Any = derive_lr(objective, plan, start, source)
        plan = replace(plan, method=method.with_lr(decaying(lr) if chosen and has_fresh_noise(problem) else lr))
    return _first_order_run(objective, plan, jit, start, source, state), plan


def check_loss(objective: Objective, start: np.ndarray) -> None:
    problem, points = objective.problem, _points(objective, start)
    if isinstance(problem, FiniteSum):

        def check(part: Any) -> None:
            blocks = (block[: len(part.arrays)] for block in chain([part.rows(slice(2))], part.blocks(256)))
            check_mean(part.row_loss, points, map(as_dense, blocks))

        problem.probe(check)


def _points(objective: Objective, start: np.ndarray) -> list[Any]:
    return [objective.unflatten(v) for v in (start, objective.layout.nearby(start))]


def _backtracks(objective: Objective, plan: Plan) -> bool:
    method = plan.method
    is_open = type(method) in (GD, Nesterov) and method.lr is None and plan.batch_size is None
    return is_open and not is_globally_smooth(objective.problem, objective.layout.tree(objective.layout.start))


def _search_run(objective: Objective, plan: Plan, jit: bool | str, start: np.ndarray) -> Run:
    method = plan.method
    if not isinstance(method, Search):
        method = Backtracking(method if isinstance(method, Nesterov) else None)

    def compile() -> None:
        objective.use_jit(_compiles(jit, lambda: _why_loss_is_eager(objective)) and jit)

    # Nobody knows how many passes a search will take. Compile at once if a few dozen would repay it, and otherwise
    # when the eager passes have cost twice what compiling will.
    affordable = _LOADING_SECONDS / objective.pass_seconds()
    eager_passes = 0 if affordable < min(plan.steps, 30) else 2 * affordable
    return SearchRun(
        objective,
        method,
        start,
        compile,
        eager_passes if jit == "auto" else 0 if jit else math.inf,
        not plan.has_method,
    )


def _first_order_run(
    objective: Objective, plan: Plan, jit: bool | str, start: np.ndarray, source: Source, state: Any
) -> Run:
    wanted = _repays(objective, plan, source) if jit == "auto" else jit
    is_lazy = wanted and sparse.applies(objective, plan)
    kind = LocalRun if local_steps(plan.method) else sparse.SparseRun if is_lazy else FirstOrderRun
    run = kind(objective, plan, source, start)
    if state is not None:
        run.take_over(state)
    if jit == "auto" and not is_lazy and _is_too_wide(objective, plan):
        wanted = False
    # Our own rules are known to compile. Then it is enough, and quicker, to try the loss and not the whole step.
    is_known = type(run.rule).__module__.startswith("optim.") and not isinstance(objective.problem, Stream)

    def compile() -> str | None:
        reason = _why_loss_is_eager(objective) if is_known or run.step.in_blocks else run.why_not_compilable()
        return reason or run.compile()  # type: ignore[func-returns-value]

    run.jit = jit
    if wanted and _compiles(jit, compile):
        objective.use_jit(jit)
    else:
        run.loop = None
    return run


def _repays(objective: Objective, plan: Plan, source: Source) -> bool:
    """Whether the eager run would take longer than loading the compiler and its cached kernels."""
    steps = plan.steps
    if not plan.has_budget and (plan.batch_size is None or isinstance(plan.method.rule, VarianceReduced)):
        steps = min(steps, max(30 * plan.epoch, 500))  # these meet their tolerance, as a rule long before the budget
    if isinstance(source, ChunkSource):
        steps = min(plan.steps, source.expected_steps)
    if plan.batch_size is None:
        return steps * objective.pass_seconds() > _LOADING_SECONDS
    if local_steps(plan.method):
        steps *= local_steps(plan.method) * objective.problem.parts
    return steps * (objective.sweep_seconds + 1e-8 * objective.size) > _LOADING_SECONDS


def _is_too_wide(objective: Objective, plan: Plan) -> bool:
    """A compiled loop takes sparse batches in dense form. When that is large, eager steps on the entries win."""
    problem = objective.problem
    return isinstance(problem, LinearSum) and problem.sparse and (plan.batch_size or 0) * problem.X.shape[1] > 2**18


def _why_loss_is_eager(objective: Objective) -> str | None:
    problem, layout = objective.problem, objective.layout
    is_sparse = isinstance(problem, LinearSum) and problem.sparse

    def why(part: Problem) -> str | None:
        rows = as_dense(next(part.blocks(2 if is_sparse else 256)))  # enough that two random masks will differ
        total = lambda x, rows: part.total(layout.structure.build(x), rows)
        return extend.why_not_compilable(total, layout.start, rows)

    return problem.probe(why)


def _compiles(jit: bool | str, attempt: Callable[[], str | None]) -> bool:
    try:
        if reason := attempt():
            raise mg.TraceError(reason)
    except Exception as error:  # a real fault comes back when the step is taken eagerly
        if jit == "auto":
            return False
        if isinstance(error, mg.TraceError):
            raise mg.TraceError(f"jit=True, but the problem or the method cannot be compiled: {error}") from None
        raise
    return True


def _source(objective: Objective, plan: Plan) -> Source:
    problem, b = objective.problem, plan.batch_size
    if b is not None and isinstance(problem, FiniteSum) and not local_steps(plan.method):
        return RowSource(problem, b, plan.sampling, plan.seed, mark_repeats=isinstance(plan.method.rule, Tabled))
    if b is not None and isinstance(problem, Noisy):
        return NoiseSource(problem, objective.layout.start, b, plan.seed)
    if b is not None and isinstance(problem, Stream):
        return SampleSource(problem, b, plan.seed) if callable(problem.sample) else ChunkSource(problem, b)
    return Source(problem)
