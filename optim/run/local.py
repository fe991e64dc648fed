"""The run of `LocalSGD`. A step of it is a round: every chunk advances the same state, and the results are averaged.

A round is a pure function of the state, the seed and the rows. Nothing else lives on a worker, so any may be lost.
"""

from functools import partial
from typing import cast

import numpy as np

from minigrad import extend
from optim.data.checks import as_plain
from optim.data.chunks import Resident
from optim.data.sources import Source
from optim.leaves import Leaves
from optim.methods import local_steps
from optim.problems.objective import Objective
from optim.problems.sums import FiniteSum
from optim.result import Makers
from optim.run import states
from optim.run.executors import Compiled
from optim.run.first_order import FirstOrderRun
from optim.run.plan import Plan


class LocalRun(FirstOrderRun):
    """Holds the common state. The steps are taken where the rows are."""

    def __init__(self, objective: Objective, plan: Plan, source: Source, start: np.ndarray) -> None:
        super().__init__(objective, plan, source, start)
        self.runner = ChunkRunner(objective, plan, False)

    def compile(self, jit: bool | str) -> None:
        self.begin()
        self.runner = ChunkRunner(self.objective, self.plan, jit)
        if jit:
            cast(FiniteSum, self.objective.problem).probe(self.runner.try_out)

    def advance(self, count: int) -> None:
        if self.period:  # an anchor on all the rows also corrects for chunks that are unlike each other
            self.renew()
        buffers = extend.flatten(self.state)[0]
        on_chunk = partial(self.runner.take_round, buffers, self.first_k, self.steps * local_steps(self.method))
        weight, *sums = self.objective.problem.fold(on_chunk)
        with self.commit(1), np.errstate(all="ignore"):
            for buffer, total in zip(buffers, sums):
                buffer[...] = total / weight if buffer.dtype.kind == "f" else np.rint(total / weight)

    def answer(self) -> np.ndarray:
        x = super().answer()
        return self.objective.prox(x, 0.0)  # a mean may round to past a wall

    def passes(self) -> float:
        return self.rule.gradients_per_row * self.steps / self.plan.epoch + (self.period and self.steps)

    def _summed_steps(self) -> int:
        return super()._summed_steps() * local_steps(self.method)

    def total_steps(self) -> int:
        return self.first_k + self.steps * local_steps(self.method)

    def details(self, is_final: bool) -> Makers:
        """A mean of several chains has no interval by random scaling."""
        return {name: maker for name, maker in super().details(is_final).items() if name in ("last", "state")}


class ChunkRunner(Resident):
    """Takes the local steps on any chunk. It lends each thread a run, whose compiled loop serves every round."""

    def __init__(self, objective: Objective, plan: Plan, jit: bool | str) -> None:
        self.objective = objective
        self.plan = plan
        self.jit = jit
        self.idle: dict[tuple[np.dtype, ...], list[FirstOrderRun]] = {}  # by the dtypes of the rows

    def try_out(self, part: FiniteSum) -> None:
        self._new_run(self._source(part))

    def take_round(self, state: Leaves, first_k: int, done: int, part: FiniteSum) -> Leaves:
        """The chunk's weight, followed by the state after the local steps times that weight."""
        weight = np.float64(part.n if part.weights is None else as_plain(part.weights).sum())
        if weight == 0:
            return [weight, *(np.zeros(leaf.shape) for leaf in state)]
        if part.weights is not None:  # of mean 1 within the chunk, so that the steps are as long as elsewhere
            part = part.part((*part.arrays, part.weights * (part.n / weight)), part.rows.first_row)
        source = self._source(part)
        idle = self.idle.setdefault(tuple(array.dtype for array in part.data), [])
        try:
            run = idle.pop()
        except IndexError:
            run = self._new_run(source)
        run.source = run.step.source = source
        run.first_k, run.steps, run.chunk = first_k, done, part.rows.first_row
        states.write(run.state, state)
        while (left := done + local_steps(run.method) - run.steps) > 0:
            run.advance(left)
        weighted = [weight * leaf.astype(np.float64) for leaf in extend.flatten(run.state)[0]]
        run.source = run.step.source = Source(source.batch_size)  # let go of the chunk
        idle.append(run)
        return [weight, *weighted]

    def _source(self, part: FiniteSum) -> Source:
        plan = self.plan
        assert plan.batch_size
        # Each chunk draws rows of its own, and the first draws those of the plain method.
        source = part.source([], plan.batch_size, plan.sampling, plan.seed + (part.rows.first_row << 64))
        source.fixed = ()  # a loop that read the rows in place would be tied to this chunk
        return source

    def _new_run(self, source: Source) -> FirstOrderRun:
        layout = self.objective.layout
        run = FirstOrderRun(self.objective, self.plan, source, layout.join(layout.start))
        run.begin()
        run.chunk, run.period = 0, 0  # a renewed memory comes with the state
        if self.jit:
            run.executor = Compiled(run.step, run.state, run.example_draws(), strict=self.jit == "auto")
        return run
