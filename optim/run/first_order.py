"""The run of a first-order method: a Python loop over its step, or a compiled one.

Either way the state lives in NumPy buffers that are written in place.
"""

import math
import re
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor, extend
from optim.data.checks import is_plain
from optim.data.sources import ChunkSource, Draws, RowSource, Source, timetable
from optim.leaves import Leaves, to_numpy
from optim.methods.first_order.base import State
from optim.methods.first_order.variance_reduction import SVRG, Tabled
from optim.methods.first_order.wrappers import Averaged, Clipped, layers
from optim.problems.base import Batch, FiniteSum, LinearSum, Stream
from optim.problems.objective import Objective
from optim.run.base import Point, Run, uninterrupted
from optim.run.plan import Plan
from optim.run.step import DrawnRows, Step, as_buffer

MAX_TABLE_BYTES = 2**31
_LEAF = re.compile(r"\b(x|rule|mean|spread)\.(\d+)")  # where the name of a state's array has the number of its leaf


class FirstOrderRun(Run):
    """Starts out eager; see `compile`."""

    def __init__(self, objective: Objective, plan: Plan, source: Source, start: np.ndarray) -> None:
        super().__init__(objective)
        self.method: Any = plan.method
        self.rule, self.source = self.method.rule, source
        problem = objective.problem
        in_blocks = plan.batch_size is None and isinstance(problem, FiniteSum)
        if in_blocks and isinstance(problem, FiniteSum) and _is_one_block(problem):
            in_blocks, source.fixed = False, problem.data
        self.step = Step(objective, self.method, source, in_blocks)
        self.loop: Any = None
        self.jit: bool | str = False
        self.budget = plan.steps

        x = objective.layout.split(start)
        self.table = [np.zeros(*spec) for spec in table_specs(objective, self.rule)]
        state = {"method": self.method.initial_state([Tensor(leaf) for leaf in x]), "memory": self._first_memory(x)}
        if isinstance(problem, Stream):
            state["running"] = np.zeros(np.shape(self._seen_at_head(x)))
        self.state: State = mg.tree_map(as_buffer, state)
        self.running_since = 0

        self.before: Any = None  # the latest steps that began at a finite state: that state, and their draws
        self.needs_next_lr = any(isinstance(m, Averaged) and m.weights == "lr" for m in layers(self.method))
        self.epoch_length = 0
        if isinstance(self.rule, SVRG):
            self.epoch_length = int(self.rule.epoch_length or math.ceil(problem.n / source.batch_size))
        self.first_k = 0  # the steps of earlier runs that this one continues
        # Rows in order start at the top of this run's data; random draws go on where the earlier runs stopped.
        self.restarts_data = (
            plan.sampling == "order" and isinstance(source, RowSource) or isinstance(source, ChunkSource)
        )

    def _first_memory(self, x: Leaves) -> State:
        if isinstance(self.rule, SVRG):
            return {"anchor": x, "mean": [np.zeros_like(leaf) for leaf in x]}
        return {"mean": [np.zeros_like(leaf) for leaf in x]} if self.table else {}

    def why_not_compilable(self) -> str | None:
        draw = mg.tree_map(lambda array: array[0], self._draw(1, compiled=True)[1])
        return extend.why_not_compilable(self._step_with_table, (self.state, self.table), draw, self.source.fixed)

    def compile(self) -> None:
        """Compile the loop over steps. A step in blocks stays in Python: its time goes into the objective's passes."""
        if not self.step.in_blocks:
            _, draws = self._draw(1, compiled=True)
            self.loop = extend.Loop(self._step_with_table, (self.state, self.table), draws, self.source.fixed)
            self.state, self.table = self.loop.state

    def _step_with_table(self, both: tuple[State, Leaves], draw: Draws, fixed: Batch) -> tuple[State, Leaves]:
        state, stored = self._step_on_rows(both[0], [table[draw["rows"]] for table in both[1]], draw, fixed)
        return state, [table.at[draw["rows"]].set(rows) for table, rows in zip(both[1], stored)]

    def _step_on_rows(self, state: State, stored: Leaves, draw: Draws, fixed: Batch) -> tuple[State, Leaves]:
        """The step sees only the drawn rows of the table, so that it costs the same however many there are."""
        if not stored:
            return self.step(state, draw, fixed), []
        state = self.step(state | {"memory": state["memory"] | {"stored": stored}}, draw, fixed)
        return state, state["memory"].pop("stored")

    def advance(self, count: int) -> None:
        if self.epoch_length:
            if self.steps % self.epoch_length == 0:
                self._move_anchor()
            count = min(count, self.epoch_length - self.steps % self.epoch_length)
        count, draws = self._draw(min(count, self.source.most_steps), isinstance(self.loop, extend.Loop))
        if count == 0:
            self.ended = "budget"
        else:
            self._remember(draws)
            self._take(count, draws)

    def _remember(self, draws: Draws) -> None:
        if not self.table and np.isfinite(self.iterate()).all():  # a table is too large to copy
            self.before = [buffer.copy() for buffer in extend.flatten(self.state)[0]], draws

    def last_finite(self) -> Point:
        x, steps = self.iterate(), self.steps
        if self.before and not np.isfinite(x).all():  # NaN leaves no clue, so take the fatal steps again, one by one
            buffers, draws = self.before
            _write(extend.flatten(self.state)[0], buffers)
            arrays, structure = extend.flatten(draws)
            for row in zip(*arrays):
                x = self.iterate()
                self._take(1, structure.build(entry[None] for entry in row))
                if not np.isfinite(self.iterate()).all():
                    break
        self.steps = steps
        if isinstance(self.objective.problem, Stream):
            return Point(x, float(np.sum(self._seen_at_head(self.objective.layout.split(x)))), 0.0)
        return evaluate(self.objective, x)

    def refresh(self) -> None:
        super().refresh()
        if self.loop is not None and self.steps < self.budget:
            try:
                self.loop.retrace()
            except Exception:
                if self.jit != "auto":
                    raise
                self.answer()
                self.loop = None
                self.objective.use_jit(False)

    def _take(self, count: int, draws: Draws) -> None:
        is_short = "batch" in draws and draws["batch"][0].shape[1] != self.source.batch_size
        if self.loop is None or is_short:
            arrays, structure = extend.flatten(draws)
            with np.errstate(all="ignore"), mg.no_grad():
                for row in zip(*arrays):
                    self._take_eagerly(structure.build(row))
        else:
            with uninterrupted():
                self.is_torn = True
                self.loop.run(draws)
                self.steps, self.is_torn = self.steps + count, False

    def _take_eagerly(self, draw: Draws) -> None:
        buffers, structure = extend.flatten(self.state)
        stored = [table[draw["rows"]] for table in self.table]
        state, stored = self._step_on_rows(structure.build(map(Tensor, buffers)), stored, draw, self.source.fixed)
        with uninterrupted():
            for buffer, leaf in zip(buffers, extend.flatten(state)[0]):
                buffer[...] = to_numpy(leaf)
            for table, rows in zip(self.table, stored):
                table[draw["rows"]] = to_numpy(rows)
            self.steps += 1

    def _draw(self, count: int, compiled: bool) -> tuple[int, Draws]:
        k = self.first_k + self.steps
        count, draws = self.source.draw(self.steps if self.restarts_data else k, count, compiled)
        if count:
            draws |= {
                "k": np.arange(k, k + count, dtype=np.float64),
                "lr": timetable("the step size lr", self.rule.lr, k, k + count),
            }
            if self.needs_next_lr:
                draws["next_lr"] = timetable("the step size lr", self.rule.lr, k + 1, k + 1 + count)
        return count, draws

    def _move_anchor(self) -> None:
        anchor = self.method.iterate(self.state["method"])
        _, mean = self.objective.data_term(anchor)
        _write(self.state["memory"], {"anchor": anchor, "mean": mean})

    def answer(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.objective.layout.join(self.method.answer(self.state["method"]))

    def iterate(self) -> np.ndarray:
        return self.objective.layout.join(self.method.iterate(self.state["method"]))

    def measure(self) -> Point:
        objective, x = self.objective, self.answer()
        if not isinstance(objective.problem, Stream):
            return evaluate(objective, x)
        count = self.steps - self.running_since
        seen = self.state["running"] / count if count else self._seen_at_head(objective.layout.split(x))
        with np.errstate(all="ignore"):
            if np.ndim(seen):  # the mean of h
                return Point(x, float(np.linalg.norm(seen)), float(np.linalg.norm(seen)))
            return Point(x, float(seen) + objective.ridge(x) + objective.kink(x), math.nan)

    def _seen_at_head(self, x: Leaves) -> np.ndarray:
        """What a stream's first rows show at x, for want of a running loss."""
        rows = DrawnRows(self.objective, self.source.head())
        with np.errstate(all="ignore"), mg.no_grad():
            rows.gradient([Tensor(leaf) for leaf in x])
        return to_numpy(rows.seen[0])

    def recorded(self) -> None:
        if "running" in self.state:
            self.state["running"][...] = 0
            self.running_since = self.steps

    def passes(self) -> float:
        sampled = self.steps * self.source.batch_size / self.objective.problem.n
        return 2 * sampled + math.ceil(self.steps / self.epoch_length) if self.epoch_length else sampled

    def details(self) -> dict[str, Any]:
        k = self.first_k + self.steps
        details: dict[str, Any] = {"state": {"k": k, "method": _by_name(self.state["method"])}}
        details["state"] |= {"names": list(self.objective.layout.structure.paths), "keeps": self.rule.keeps}
        outer = next((m for m in layers(self.method) if not isinstance(m, Clipped)), None)
        if isinstance(outer, Averaged):
            with np.errstate(all="ignore"):
                scaling, details["averaged_steps"] = outer.scaling(self.state["method"], k)
            details["scaling"] = scaling and self.objective.layout.structure.build(scaling)
        return details

    def take_over(self, state: Any) -> None:
        """Continue from the `state` of an earlier result."""
        if not isinstance(state, dict) or not state.keys() >= {"k", "method"}:
            raise TypeError("state must be the `state` of an earlier result")
        ours = list(self.objective.layout.structure.paths)
        theirs = list(state.get("names", ours))
        if sorted(ours) != sorted(theirs):
            raise ValueError(f"state comes from an x of another shape, with the leaves {theirs} and not {ours}")
        renumber = lambda match: f"{match[1]}.{ours.index(theirs[int(match[2])])}"
        saved = {name if ours == theirs else _LEAF.sub(renumber, name, 1): a for name, a in state["method"].items()}
        buffers, structure = extend.flatten(self.state["method"])
        is_foreign = state.get("keeps", self.rule.keeps) != self.rule.keeps and any("rule." in name for name in saved)
        shapes = {name: np.shape(array) for name, array in saved.items()}
        if is_foreign or shapes != {name: buffer.shape for name, buffer in zip(structure.paths, buffers)}:
            raise ValueError("state comes from another kind of method, or from an x of another shape")
        _write(buffers, [saved[name] for name in structure.paths])
        self.first_k = int(state["k"])

    def snapshot(self) -> dict[str, Any]:
        buffers = extend.flatten((self.state, self.table))[0]
        return {"steps": self.steps, "running_since": self.running_since, "buffers": buffers}

    def restore(self, snapshot: dict[str, Any]) -> None:
        _write(extend.flatten((self.state, self.table))[0], snapshot["buffers"])
        self.steps, self.running_since = snapshot["steps"], snapshot["running_since"]


def evaluate(objective: Objective, x: np.ndarray) -> Point:
    value, grad = objective.value_and_grad(x)
    return Point(x, value + objective.kink(x), objective.grad_norm(x, grad), grad)


def table_specs(objective: Objective, rule: Any) -> list[tuple[tuple[int, ...], Any]]:
    """The shape and dtype of each per-row table. Refuses, before anything is allocated, what would not fit."""
    if not isinstance(rule, Tabled):
        return []
    problem, x = objective.problem, objective.layout.start
    if isinstance(problem, LinearSum):
        slopes = np.result_type(*x, problem.X.dtype if problem.X.dtype.kind == "f" else np.float32)
        return [((problem.n, *x[0].shape[1:]), slopes)]
    if (size := problem.n * sum(leaf.nbytes for leaf in x)) > MAX_TABLE_BYTES:
        raise ValueError(
            f"{type(rule).__name__} would store a gradient for each of {problem.n:,} rows, {size / 2**30:,.1f} GiB, "
            f"and the limit is {MAX_TABLE_BYTES // 2**30} GiB. Use SVRG, which stores none, or a LinearSum if the "
            "model is linear"
        )
    return [((problem.n, *leaf.shape), leaf.dtype) for leaf in x]


def _is_one_block(problem: FiniteSum) -> bool:
    return problem.n <= problem.block_rows and all(is_plain(array) for array in problem.data)


def _by_name(tree: Any) -> dict[str, np.ndarray]:
    leaves, structure = extend.flatten(tree)
    return {name: leaf.copy() for name, leaf in zip(structure.paths, leaves)}


def _write(buffers: Any, values: Any) -> None:
    with np.errstate(all="ignore"):
        mg.tree_map(lambda buffer, value: np.copyto(buffer, value, casting="unsafe"), buffers, values)
