"""The run of a first-order method. It draws what the steps need, and has an executor take them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor
from optim.data.sources import Draws, Source, constant, timetable
from optim.leaves import FIXED, to_numpy
from optim.methods.first_order.base import State
from optim.problems.objective import Objective
from optim.run import sparse, states
from optim.run.base import Point, Run, uninterrupted
from optim.run.executors import Compiled, Eager
from optim.run.plan import Plan
from optim.run.step import Step, as_buffer


class FirstOrderRun(Run):
    """Starts out eager; see `compile`."""

    def __init__(self, objective: Objective, plan: Plan, source: Source, start: np.ndarray) -> None:
        super().__init__(objective, plan, source)
        self.method, self.rule = plan.method, plan.method.rule
        problem: Any = objective.problem
        x = objective.layout.split(start)
        state = {"method": self.method.initial_state(list(map(Tensor, x))), "memory": self.rule.first_memory(x)}
        if problem.is_endless:
            state["running"] = np.zeros(np.shape(self._seen_at_head(start)))
        state["cells"] = objective.layout.cells()
        state = mg.tree_map(as_buffer, state) | {"table": problem.new_table(x) if self.rule.keeps_table else []}
        self.step = Step(objective, self.method, source)
        self.executor = Eager(self.step, state)
        self.period = self.rule.renewal_period(problem.n, source.batch_size)
        self.running_since = 0
        self.chunk: int | None = None  # the first row of the part that it runs on, under `LocalSGD`
        self.before: list[np.ndarray] = []
        self.since: list[Draws] = []
        self.copy_due = 0.0

    @property
    def state(self) -> State:
        return self.executor.state

    def compile(self, jit: bool | str, check: Callable[[], None]) -> None:
        """A step in blocks stays in Python: its time goes into the objective's passes."""
        if jit and type(self.executor) is not Eager:
            self.executor.retrace()
        elif not jit or self.source.in_blocks:
            super().compile(jit, check)
            self.executor = Eager(self.step, self.state)
        else:
            lazy = sparse.applies(self.objective, self.method) and sparse.attempt(self.step, self.state, check)
            self.executor = lazy or Compiled(self.step, self.state, self.draw(1, gathers=True)[1], check)

    def advance(self, count: int) -> None:
        if self.period:
            if self.steps % self.period == 0:
                self.renew()
            count = min(count, self.period - self.steps % self.period)
        count, draws = self.draw(min(count, self.source.most_steps), self.executor.gathers)
        if count == 0:
            self.ended = "budget"
            return
        # With a table or on sparse rows a copy would cost more than the steps, and a chunk's run is never judged.
        if not (self.rule.keeps_table or self.executor.is_lazy) and self.chunk is None:
            self._remember(draws)
        self.executor.take(draws, self.commit)

    def _remember(self, draws: Draws) -> None:
        """Keep a finite state and the draws since, for `last_finite`. Copying takes under 5% of the time."""
        if self.seconds >= self.copy_due and self.is_finite():
            self.before, self.since = [buffer.copy() for buffer in self.executor.buffers], []
            self.copy_due = self.seconds + 5e-8 * sum(buffer.size for buffer in self.before)
        if self.seconds <= self.copy_due:
            self.since.append(draws)

    def is_finite(self) -> bool:
        with np.errstate(all="ignore"):
            return all(np.isfinite(to_numpy(leaf)).all() for leaf in self.method.answer(self.state["method"]))

    @contextmanager
    def commit(self, count: int) -> Iterator[None]:
        with uninterrupted():
            self.is_torn = True
            yield
            self.steps, self.is_torn = self.steps + count, False

    def draw(self, count: int, gathers: bool) -> tuple[int, Draws]:
        k = self.first_k + self.steps  # random draws go on where earlier runs stopped
        count, draws = self.source.draw(self.steps if self.source.in_order else k, count, gathers)
        if count:
            draws["k"] = np.arange(k, k + count, dtype=np.float64)
            draws["lr"] = timetable("the step size lr", self.rule.lr, k, k + count)
            if rates := [timetable("the step size lr", lr, k, k + count) for lr in self.rule.schedules]:
                draws["rates"] = np.stack(rates, axis=1)
            if self.method.needs_next_lr:
                draws["next_lr"] = timetable("the step size lr", self.rule.lr, k + 1, k + 1 + count)
            if l2 := self.objective.penalty.l2:  # no constant, so that one loop serves every strength
                draws["l2"] = constant(float(l2), count)
            if self.chunk is not None:
                draws["chunk"] = np.full(count, self.chunk)
            if self.rule.keeps_table and self.source.batch_size > 1:
                draws["first"] = _first_copies(draws["rows"])
        return count, draws

    def renew(self) -> None:
        """Give the gradient estimate a full pass."""
        x, memory = self.method.iterate(self.state["method"]), self.state["memory"]
        renewed = self.rule.renew(x, self.objective.data_term(x)[1], memory)
        with self.commit(0):
            states.write(memory, states.by_name(renewed))
            self.executor.reload()
        self.copy_due = 0.0

    def answer(self) -> np.ndarray:
        layout = self.objective.layout
        with np.errstate(all="ignore"):  # and an average may round to past a bound
            return layout.inside(layout.join(self.method.answer(self.state["method"])))

    def iterate(self) -> np.ndarray:
        return self.objective.layout.join(self.method.iterate(self.state["method"]))

    def cells(self) -> Any:
        return [cell.copy() for cell in self.state["cells"]]

    def measure(self) -> Point:
        count = self.steps - self.running_since
        return self._evaluate(self.answer(), self.state["running"] / count if count and self.is_stream else None)

    @property
    def is_stream(self) -> bool:
        return self.objective.problem.is_endless

    @np.errstate(all="ignore")
    def _evaluate(self, x: np.ndarray, running: Any = None) -> Point:
        objective = self.objective
        objective.cells = cells = self.cells()
        if not self.is_stream:
            value, grad = objective.value_and_grad(x)
            return Point(x, value + objective.kink(x), objective.grad_norm(x, grad), cells, grad)
        seen = self._seen_at_head(x) if running is None else running
        if np.ndim(seen):  # the mean of an equation's h
            return Point(x, float(np.linalg.norm(seen)), float(np.linalg.norm(seen)), cells)
        return Point(x, float(seen) + objective.ridge(x) + objective.kink(x), math.nan, cells)

    def _seen_at_head(self, x: np.ndarray) -> np.ndarray:
        """What a stream's first rows show at x, for want of a running loss."""
        problem, layout = self.objective.problem, self.objective.layout
        head = next(problem.first_blocks(self.source.head(), self.objective.load.block_rows(layout.size, 1024)))
        with np.errstate(all="ignore"), mg.no_grad(), layout.isolated((self.plan.seed, FIXED), self.objective.cells):
            return to_numpy(problem.gradient(layout, list(map(Tensor, layout.split(x))), head)[0])

    def last_finite(self) -> Point:
        x, steps = self.iterate(), self.steps
        if self.before and not np.isfinite(x).all():  # NaN leaves no clue, so take the fatal steps again, one by one
            states.write(self.state, self.before)
            for draws, i in [(piece, i) for piece in self.since for i in range(len(piece["k"]))]:
                x = self.iterate()
                self.executor.take(mg.tree_map(itemgetter(slice(i, i + 1)), draws), self.commit)
                if not np.isfinite(self.iterate()).all():
                    break
        self.steps = steps
        point = self._evaluate(x)
        return point._replace(grad_norm=0.0) if self.is_stream else point

    def recorded(self) -> None:
        if self.is_stream:
            self.state["running"][...] = 0
            self.running_since = self.steps

    def passes(self) -> float:
        sampled = self.rule.gradients_per_row * self.steps * self.source.batch_size / self.objective.problem.n
        return sampled + (self.period and math.ceil(self.steps / self.period))

    def details(self) -> dict[str, Any]:
        k = self.first_k + self.steps
        with np.errstate(all="ignore"):
            scaling, count = self.method.scaling(self.state["method"], k)
        scaling = scaling and self.objective.layout.structure.build(scaling)
        return {"state": states.state_of(self, k), "scaling": scaling, "averaged_steps": count}

    def snapshot(self) -> dict[str, Any]:
        own = self.executor.own_form()
        return {"arrays": states.by_name(self.state), "running_since": self.running_since, "lazy": own}

    def restore(self, snapshot: dict[str, Any]) -> None:
        states.write(self.state, snapshot["arrays"])
        self.running_since = snapshot["running_since"]
        self.executor.reload(snapshot.get("lazy"))


def _first_copies(rows: np.ndarray) -> np.ndarray:
    """For each drawn row, whether it is its first copy in its batch."""
    order = np.argsort(rows, axis=1, kind="stable")
    is_new = np.diff(np.take_along_axis(rows, order, axis=1), axis=1, prepend=-1) != 0
    first = np.empty(rows.shape, bool)
    np.put_along_axis(first, order, is_new, axis=1)
    return first
