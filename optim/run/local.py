"""The run of `LocalSGD`. A step of it is a round: every chunk advances the same state, and the results are averaged.

A round is a pure function of the state, the seed and the rows. Nothing else lives on a worker, so any may be lost.
"""

from functools import partial
from typing import Any

import numpy as np

from minigrad import TraceError, extend
from optim.data.checks import as_plain
from optim.data.chunks import Resident
from optim.data.sources import RowSource, Source
from optim.leaves import Leaves
from optim.methods.first_order.wrappers import local_steps
from optim.problems.base import FiniteSum
from optim.problems.objective import Objective
from optim.run.base import uninterrupted
from optim.run.first_order import FirstOrderRun
from optim.run.plan import Plan


class LocalRun(FirstOrderRun):
    """Holds the common state. The steps are taken where the rows are."""

    def __init__(self, objective: Objective, plan: Plan, source: Source, start: np.ndarray) -> None:
        super().__init__(objective, plan, source, start)
        self.plan = plan
        self.walker = Walker(objective, plan, compiled=False)

    def why_not_compilable(self) -> str | None:
        return self.objective.problem.probe(self.walker.why_not_compilable)

    def compile(self) -> None:
        if reason := self.why_not_compilable():
            raise TraceError(reason)
        self.walker = Walker(self.objective, self.plan, compiled=True)

    def refresh(self) -> None:
        super().refresh()
        self.walker = Walker(self.objective, self.plan, self.walker.compiled)

    def advance(self, count: int) -> None:
        if self.epoch_length:  # SVRG: an anchor on all the rows also corrects for chunks that are unlike each other
            self._move_anchor()
        buffers = extend.flatten(self.state)[0]
        walk = partial(self.walker.walk, buffers, self.first_k, self.steps * local_steps(self.method))
        weight, *sums = self.objective.problem.fold(walk)
        with uninterrupted(), np.errstate(all="ignore"):
            for buffer, total in zip(buffers, sums):
                buffer[...] = total / weight if buffer.dtype.kind == "f" else np.rint(total / weight)
            self.steps += 1

    def answer(self) -> np.ndarray:
        x = super().answer()
        return x if self.objective.penalty.l1 else self.objective.prox(x, 0.0)  # a mean may round to past a wall

    def passes(self) -> float:
        sampled = self.steps / self.plan.epoch
        return 2 * sampled + self.steps if self.epoch_length else sampled

    def details(self) -> dict[str, Any]:
        k = self.first_k + self.steps * local_steps(self.method)
        return {"state": super().details()["state"] | {"k": k}}


class Walker(Resident):
    """Takes the local steps on any chunk. It lends each thread a run, whose compiled loop serves every round."""

    def __init__(self, objective: Objective, plan: Plan, compiled: bool) -> None:
        self.objective, self.plan, self.compiled = objective, plan, compiled
        self.idle: dict[tuple[np.dtype, ...], list[FirstOrderRun]] = {}  # by the dtypes of the rows

    def why_not_compilable(self, part: FiniteSum) -> str | None:
        return self._new_run(self._source(part), compiled=False).why_not_compilable()

    def walk(self, state: Leaves, first_k: int, done: int, part: FiniteSum) -> Leaves:
        """The chunk's weight, followed by the state after the local steps times that weight."""
        weight = np.float64(part.n if part.weights is None else as_plain(part.weights).sum())
        if weight == 0:
            return [weight, *(np.zeros(leaf.shape) for leaf in state)]
        if part.weights is not None:  # of mean 1 within the chunk, so that the steps are as long as elsewhere
            part = part.part((*part.arrays, part.weights * (part.n / weight)), part.first_row)
        source = self._source(part)
        idle = self.idle.setdefault(tuple(array.dtype for array in part.data), [])
        try:
            run = idle.pop()
        except IndexError:
            run = self._new_run(source, self.compiled)
        run.source = run.step.source = source
        run.first_k = first_k
        run.restore({"steps": done, "running_since": 0, "buffers": state})
        while (left := done + local_steps(run.method) - run.steps) > 0:
            run.advance(left)
        weighted = [weight * leaf.astype(np.float64) for leaf in run.snapshot()["buffers"]]
        run.source = run.step.source = Source(self.objective.problem)  # let go of the chunk
        idle.append(run)
        return [weight, *weighted]

    def _source(self, part: FiniteSum) -> Source:
        plan = self.plan
        assert plan.batch_size
        # Each chunk draws rows of its own, and the first draws those of the plain method.
        source = RowSource(part, plan.batch_size, plan.sampling, plan.seed + (part.first_row << 64), False)
        source.fixed = ()  # a loop that read the rows in place would be tied to this chunk
        return source

    def _new_run(self, source: Source, compiled: bool) -> FirstOrderRun:
        layout = self.objective.layout
        run = FirstOrderRun(self.objective, self.plan, source, layout.join(layout.start))
        run.epoch_length = 0  # SVRG's anchor comes with the state
        if compiled:
            run.compile()
        return run
