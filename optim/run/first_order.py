"""The run of a first-order method. It draws what the steps need, and has an executor take them."""

import math
from itertools import islice
from operator import itemgetter
from types import TracebackType
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import prepare
from optim.data.rows import Streamed
from optim.data.sources import RECENT, Draws, Source, timetable
from optim.leaves import FIXED, Leaves, to_numpy
from optim.methods.first_order.base import Method, State
from optim.problems.objective import Objective
from optim.result import Makers
from optim.run import sparse, states, statistics
from optim.run.base import Point, Run, evaluated, uninterrupted
from optim.run.executors import Compiled, Eager
from optim.run.plan import Plan
from optim.run.step import Step, as_buffer

_COPY_SECONDS = 5e-8  # of steps between two copies of the state, for each of its numbers: 20 times what a copy takes
_FIRST_COPY_SECONDS = 0.002  # until then the first state serves, which can be made again


class FirstOrderRun(Run):
    """It has a state once `compile` or `begin` has been called."""

    executor: Eager
    earlier: dict[str, Any] | None = None  # the `state` of a result that it continues
    chunk: int | None = None  # the first row of the part that it runs on, under `LocalSGD`

    def __init__(self, objective: Objective, plan: Plan, source: Source, start: np.ndarray) -> None:
        super().__init__(objective, plan, source)
        self.method: Method = plan.method
        self.rule = self.method.rule
        self.is_stream = isinstance(objective.problem.rows, Streamed)
        self.period = self.rule.renewal_period(objective.problem.n, source.batch_size)
        self.step = Step(objective, self.method, source)
        self.start = start
        self.running_since = 0  # the step from which the losses in the state have been added up
        # For `last_finite`: a copy of a finite state (none of the first), the draws since, and when to copy again.
        self.finite_state: list[np.ndarray] = []
        self.draws_since: list[Draws] = []
        self.copy_due = _COPY_SECONDS * objective.size + _FIRST_COPY_SECONDS

    def _first_state(self, jit: bool | str) -> State:
        """Compiled code makes it ten times as fast, which a short run notices."""
        problem: Any = self.objective.problem
        layout = self.objective.layout
        x = layout.split(self.start)
        make = self.step.settings.first_state
        try:
            compiled = prepare(make, x) if jit else None
        except mg.TraceError:
            compiled = None
        state = compiled.build(compiled(*x)) if compiled else mg.tree_map(as_buffer, make(list(map(Tensor, x))))
        if self.is_stream:
            self.loss_at_start = self._loss_at_head(self.start)
            state["running"] = np.zeros(self.loss_at_start.shape)
        elif self.plan.has_running_loss:
            state["running"] = np.zeros(())
            state["first_loss"] = np.full((), np.nan)
        state["cells"] = [as_buffer(cell) for cell in layout.cells()]
        state["table"] = problem.new_table(x) if self.rule.keeps_table else []
        if self.earlier is not None:
            states.take_over(self.earlier, state, self.rule, layout)
        return state

    def begin(self, jit: bool | str = False) -> None:
        if not hasattr(self, "executor"):
            self.executor = Eager(self.step, self._first_state(jit))

    @property
    def state(self) -> State:
        return self.executor.state

    # Steps

    def compile(self, jit: bool | str) -> None:
        self.begin(jit)
        strict = jit == "auto"
        if jit and type(self.executor) is not Eager:
            self.executor.retrace()
        elif not jit or self.source.in_blocks:  # a step in blocks stays in Python: its time goes into the passes
            super().compile(jit)
            self.executor = Eager(self.step, self.state)
        else:
            lazy = sparse.applies(self.objective, self.method) and sparse.attempt(self.step, self.state, strict)
            self.executor = lazy or Compiled(self.step, self.state, self.example_draws(), strict)

    def example_draws(self) -> Draws:
        """Of a step with a full batch, even where a stream has none left."""
        head, size = self.source.head(), self.source.batch_size
        if not head:
            return self.draw(1, gathers=True)[1]
        return self._timed({"batch": tuple(np.empty((1, size, *array.shape[1:]), array.dtype) for array in head)}, 1)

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
        if self.seconds >= self.copy_due and self.is_finite():
            self.finite_state = [buffer.copy() for buffer in self.executor.buffers]
            self.draws_since = []
            self.copy_due = self.seconds + _COPY_SECONDS * sum(array.size for array in self.finite_state)
        if self.seconds <= self.copy_due:
            self.draws_since.append(draws)

    def commit(self, count: int) -> "_Commit":
        return _Commit(self, count)

    def draw(self, count: int, gathers: bool) -> tuple[int, Draws]:
        count, draws = self.source.draw(self._place(), count, gathers)
        return count, self._timed(draws, count) if count else draws

    def _place(self) -> int:
        """Where the run is in its source. Random draws go on where earlier runs stopped."""
        return self.steps if self.source.in_order else self.first_k + self.steps

    def _timed(self, draws: Draws, count: int) -> Draws:
        """The draws of the next steps, with their numbers and step sizes."""
        k = self.first_k + self.steps
        draws["k"] = np.arange(k, k + count, dtype=np.float64)
        draws["lr"] = timetable("the step size lr", self.rule.lr, k, k + count)
        if rates := [timetable("the step size lr", lr, k, k + count) for lr in self.rule.schedules]:
            draws["rates"] = np.stack(rates, axis=1)
        if self.method.needs_next_lr:
            draws["next_lr"] = timetable("the step size lr", self.rule.lr, k + 1, k + 1 + count)
        if self.chunk is not None:
            draws["chunk"] = np.full(count, self.chunk)
        if self.rule.keeps_table and self.source.batch_size > 1:
            draws["first"] = _first_copies(draws["rows"])
        return draws

    def renew(self) -> None:
        """Give the gradient estimate a full pass."""
        x, memory = self.method.iterate(self.state["method"]), self.state["memory"]
        renewed = self.rule.renew(x, self.objective.data_term(x)[1], memory)
        with self.commit(0):
            states.write(memory, states.by_name(renewed))
            self.executor.reload()
        self.copy_due = 0.0

    # Looking at it

    def answer(self) -> np.ndarray:
        if not self.steps and self.earlier is None:
            return self.start
        layout = self.objective.layout
        with np.errstate(all="ignore"):  # and an average may round to past a bound
            return layout.inside(layout.join(self.method.answer(self.state["method"]), self.start.dtype))

    def iterate(self) -> np.ndarray:
        return self.objective.layout.join(self.method.iterate(self.state["method"]), self.start.dtype)

    def cells(self) -> Leaves:
        return [cell.copy() for cell in self.state["cells"]]

    def with_statistics(self, point: Point) -> Point:
        objective = self.objective
        if not (objective.survey.writes_state and self.steps) or np.array_equal(point.x, iterate := self.iterate()):
            return point
        source = self.source
        batches = list(islice(objective.problem.blocks(), RECENT)) if source.in_blocks else source.recent(self._place())
        return point._replace(cells=statistics.estimated_at(objective, point.x, iterate, self.cells(), batches))

    def measure(self) -> Point:
        x, cells = self.answer(), self.cells()
        if self.plan.has_exact_points:
            return evaluated(self.objective, x, cells, with_gradient=True)
        if "running" in self.state and (count := self._summed_steps()):
            return self._estimate(x, cells, self.state["running"] / count)
        if self.is_stream:
            return self._estimate(x, cells, self._loss_at_head(x) if self.steps or self.first_k else self.loss_at_start)
        if self.steps:
            return evaluated(self.objective, x, cells, with_gradient=False)
        return Point(x, math.nan, math.nan, cells, has_gradient=False, is_exact=False)

    def _summed_steps(self) -> int:
        return self.steps - self.running_since

    def _estimate(self, x: np.ndarray, cells: Leaves, loss: np.ndarray) -> Point:
        """A point whose value comes from the loss of some batches. Nothing is more exact for a stream."""
        if loss.ndim:  # the mean of an equation's h
            size = float(np.linalg.norm(loss))
            return Point(x, size, size, cells, has_gradient=False)
        value = float(loss + self.objective.ridge(x) + self.objective.kink(x))
        return Point(x, value, math.nan, cells, has_gradient=False, is_exact=self.is_stream)

    def first_loss(self) -> float:
        return float(self.state.get("first_loss", math.nan))

    def _loss_at_head(self, x: np.ndarray) -> np.ndarray:
        """What a stream's first rows show at x, for want of a running loss."""
        problem, layout = self.objective.problem, self.objective.layout
        head = next(problem.first_blocks(self.source.head(), self.objective.survey.block_rows(layout.size, 1024)))
        with np.errstate(all="ignore"), mg.no_grad(), layout.isolated((self.plan.seed, FIXED), self.objective.cells):
            return to_numpy(problem.gradient(layout, list(map(Tensor, layout.split(x))), head)[0])

    def last_finite(self) -> Point:
        x, steps = self.iterate(), self.steps
        if self.draws_since and not np.isfinite(x).all():  # NaN leaves no clue, so take the fatal steps again
            states.write(self.state, self.finite_state or states.by_name(self._first_state(jit=False)))
            for draws, i in [(each, i) for each in self.draws_since for i in range(len(each["k"]))]:
                x = self.iterate()
                self.executor.take(mg.tree_map(itemgetter(slice(i, i + 1)), draws), self.commit)
                if not np.isfinite(self.iterate()).all():
                    break
        self.steps = steps
        if self.is_stream:
            return self._estimate(x, self.cells(), self._loss_at_head(x))._replace(grad_norm=0.0)
        return evaluated(self.objective, x, self.cells(), with_gradient=True)

    def recorded(self) -> None:
        if self.plan.has_running_loss:
            self.state["running"][...] = 0
            self.running_since = self.steps

    def passes(self) -> float:
        sampled = self.rule.gradients_per_row * self.steps * self.source.batch_size / self.objective.problem.n
        return sampled + (self.period and math.ceil(self.steps / self.period))

    def epochs(self) -> float:
        return self.source.epochs_at(self.steps) if self.plan.stream_epochs else super().epochs()

    def total_steps(self) -> int:
        """That the method has taken, in this run and in those that it continues."""
        return self.first_k + self.steps

    def details(self, is_final: bool) -> Makers:
        method, layout, k = self.method, self.objective.layout, self.total_steps()
        own, cells = self.state["method"], self.cells()
        if not is_final:
            own = mg.tree_map(np.copy, own)

        @np.errstate(all="ignore")
        def scaling(_: object) -> Any:
            variances = method.scaling(own, k)[0]
            return variances and layout.structure.build(variances)

        return {
            "last": lambda _: layout.tree(method.iterate(own), cells),
            "state": lambda _: states.state_of(method, layout, own, cells, k),
            "scaling": scaling,
            "averaged_steps": lambda _: method.scaling(own, k)[1],
        }

    def _saved_arrays(self) -> dict[str, np.ndarray]:
        """Without those that depend on `record`, which a resuming call may change."""
        left_out = () if self.is_stream else ("running", "first_loss")
        return states.by_name({name: part for name, part in self.state.items() if name not in left_out})

    def snapshot(self) -> dict[str, Any]:
        snapshot = {
            "arrays": self._saved_arrays(),
            "running_since": self.running_since,
            "lazy": self.executor.own_form(),
        }
        return snapshot if self.is_stream else snapshot | {"running": self.state.get("running")}

    def restore(self, snapshot: dict[str, Any]) -> None:
        states.write(self._saved_arrays(), snapshot["arrays"])
        running = snapshot.get("running")
        self.running_since = snapshot["running_since"] if self.is_stream or running is not None else self.steps
        if running is not None and "running" in self.state:
            self.state["running"][...] = running
        self.executor.reload(snapshot.get("lazy"))
        self.copy_due = 0.0


class _Commit(uninterrupted):
    """A block that writes the state. At its end so many steps count as taken; after an error the run is torn."""

    def __init__(self, run: Run, count: int) -> None:
        self.run = run
        self.count = count

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if kind is None:
            self.run.steps += self.count
        self.run.is_torn = kind is not None
        super().__exit__(kind, error, None)


def _first_copies(rows: np.ndarray) -> np.ndarray:
    """For each drawn row, whether it is its first copy in its batch."""
    order = np.argsort(rows, axis=1, kind="stable")
    is_new = np.diff(np.take_along_axis(rows, order, axis=1), axis=1, prepend=-1) != 0
    first = np.empty(rows.shape, bool)
    np.put_along_axis(first, order, is_new, axis=1)
    return first
