"""Sparse steps that cost the entries of their rows, and not the dimension.

A step moves every coordinate j, in the batch or not: w ← soft(w − γ(m + l2·w), γ·l1), where m is the remembered
mean gradient (0 for SGD). But mⱼ changes only when a row with column j is drawn, so these moves can be put
off and made up, in closed form, just in time. Write w = scale·u, with scale the product of all (1 − γ·l2).
Then a move is u ← soft(u − c·m, c·l1) with c = γ/scale, and a *clock* that adds up the c's tells how much
each coordinate has missed since its *stamp*.

This loop is written by hand. The slope of the loss still comes from the engine. It serves a rule whose own
class has `sparse_form`, the a in its step along m + a·(the drawn rows' gradient, less what is remembered of it).
"""

from typing import Any

import numpy as np

import minigrad as mg
from minigrad import extend
from minigrad.extend import invoke, prefetch
from optim.data.checks import as_plain, is_sparse
from optim.data.rows import Table
from optim.data.sources import Draws
from optim.methods.first_order.base import Method, State
from optim.problems.objective import Objective
from optim.run.executors import Commit, Eager
from optim.run.step import Step

Array = np.ndarray

# The four numbers of a weight lie side by side, so that one cache line brings them all.
_U, _MEAN, _STAMP, _ANCHOR = range(4)
_LEAST_SCALE = 1e-100  # below it, the scale is multiplied into the weights


def applies(objective: Objective, method: Method) -> bool:
    rows = objective.problem.rows
    has_form = "sparse_form" in vars(type(method))  # a subclass may step otherwise
    if not (has_form and isinstance(rows, Table) and is_sparse(rows.data[0])):
        return False
    return method.sparse_form() is not None and objective.penalty.is_elastic_net  # type: ignore[attr-defined]


def attempt(step: Step, state: State, strict: bool) -> "Lazy | None":
    """None for a loss that the loop below cannot call, such as one that draws random numbers."""
    try:
        return Lazy(step, state, strict)
    except mg.TraceError:
        return None


class Lazy(Eager):
    """The lazy form is the truth. The buffers of the state are brought up to date whenever someone looks."""

    is_lazy = True

    def __init__(self, step: Step, state: State, strict: bool) -> None:
        super().__init__(step, state | {"table": [np.asarray(table, np.float64) for table in state["table"]]})
        problem: Any = step.objective.problem  # a `LinearSum`
        self.problem = problem
        self.X, *rest = problem.data
        self.y, *self.weights = map(as_plain, rest)
        w, b = step.objective.layout.start[0], step.source.batch_size
        self.outputs = w[0].size
        l1 = step.objective.penalty.l1
        self.l1 = np.ascontiguousarray(np.broadcast_to(l1, w.shape) if np.ndim(l1) else l1, np.float64)
        derivative = mg.value_and_grad if "running" in state else mg.grad
        examples = tuple(array[np.zeros(b, int)] for array in (self.y, *self.weights))
        self.loss = extend.export(derivative(problem.outer), np.zeros((b, *w.shape[1:])), examples, strict=strict)
        self.reload()
        self._call(self.cells, self.now, {})  # compiles the loop now, while Ctrl-C is still heard

    def reload(self, own: list[Array] | None = None) -> None:
        """Make the lazy form from the buffers. The intercept is one more row of weights, which is never behind."""
        d, memory = self.X.shape[1], self._state["memory"]
        self.cells = np.zeros((d + 1, self.outputs, 4))
        for slot, leaves in (
            (_U, self._state["method"]["x"]),
            (_MEAN, memory.get("mean")),
            (_ANCHOR, memory.get("anchor")),
        ):
            for rows, leaf in zip((self.cells[:-1], self.cells[-1:]), leaves or []):
                rows[..., slot] = leaf.reshape(-1, self.outputs)
        self.clock = np.zeros(max(d, 4096) + 1)  # so long that resetting it costs O(1) a step
        self.now = np.array([0.0, 1.0])  # the place on the clock, and the scale
        self.is_settled = True
        for buffer, saved in zip(self.own_form(), own or []):
            buffer[...] = saved

    def own_form(self) -> list[Array]:
        return [self.cells, self.clock, self.now]

    def retrace(self) -> None:
        self.loss.retrace()

    def take(self, draws: Draws, commit: Commit) -> None:
        with commit(len(draws["k"])):
            self.is_settled = False
            if "first_loss" in self._state and np.isnan(self._state["first_loss"]):
                self._call(self.cells, self.now, {name: array[:1] for name, array in draws.items()})
                self._state["first_loss"][...] = self.loss.outputs[0] / self.step.source.batch_size
                draws = {name: array[1:] for name, array in draws.items()}
            if len(draws["k"]):
                self._call(self.cells, self.now, draws)

    @property
    def state(self) -> State:
        """Filled from a caught-up copy. Catching up the original would change how later steps round."""
        state = self._state
        if not self.is_settled:
            cells = self.cells.copy()
            self._call(cells, self.now.copy(), {})
            for leaves, slot in ((state["method"]["x"], _U), (state["memory"].get("mean", []), _MEAN)):
                for rows, leaf in zip((cells[:-1], cells[-1:]), leaves):
                    with np.errstate(all="ignore"):
                        leaf[...] = rows[..., slot].reshape(leaf.shape)
            self.is_settled = True
        return state

    def _call(self, cells: Array, now: Array, draws: Draws) -> None:
        """Take the steps of `draws` or, if there are none, catch every coordinate up."""
        state, problem, b = self._state, self.problem, self.step.source.batch_size
        unused = np.zeros(1)
        z, targets, *row_weights = self.loss.inputs
        *values, slopes = self.loss.outputs
        lrs = draws.get("lr", unused[:0])
        # fmt: off
        has_failed = _steps(
            self.X.indptr, self.X.indices, self.X.data, _as_bytes(self.y), (self.weights or [unused])[0],
            draws.get("rows", np.zeros(0, np.int64)), lrs, _as_bytes(draws.get("first", np.ones(1, bool))), len(lrs),
            cells, self.clock, now, (state["table"] or [unused])[0], state.get("running", unused),
            self.loss.handle, z, _as_bytes(targets), (row_weights or [unused])[0], (values or [unused])[0], slopes,
            np.zeros((2, b, self.outputs)), b, *self.X.shape, self.outputs, self.y[0].nbytes, len(self.clock),
            len(self.weights), problem.intercept, "anchor" in state["memory"], len(state["table"]),
            self.l1, self.l1.size > 1, float(self.step.objective.penalty.l2), self.step.method.sparse_form(),  # type: ignore[attr-defined]
        )
        # fmt: on
        if has_failed:
            self.loss()  # raises what the loss raised


def _as_bytes(array: Array) -> Array:
    """The loop only copies labels, so their bytes serve for any dtype."""
    return array.view(np.uint8)


# fmt: off
@extend.native
def _steps(
    indptr: Array, columns: Array, entries: Array, y: Array, weights: Array,  # the data
    rows: Array, lrs: Array, first: Array, steps: int,  # the draws
    cells: Array, clock: Array, now: Array, table: Array, running: Array,  # the state
    loss: Array, z: Array, targets: Array, row_weights: Array, value: Array, slopes: Array,  # a call of the loss
    work: Array, b: int, n: int, d: int, outputs: int, y_bytes: int, clock_size: int,
    weighted: int, intercept: int, anchored: int, tabled: int,
    l1s: Array, l1_stride: int, l2: float, fresh: float,
) -> int:
    # fmt: on
    bias = 4 * d * outputs  # where the intercept's cells begin

    def catch_up(cell: int, t: int) -> float:
        u, m, stamp = cells[cell + _U], cells[cell + _MEAN], cells[cell + _STAMP]
        missed = clock[t] - stamp
        l1 = l1s[l1_stride * (cell >> 2)]
        if l1 == 0:
            u -= missed * m
        elif missed > 0:
            sign = 1.0 if u > 0 or (u == 0 and m < 0) else -1.0  # by symmetry, let u be positive
            u, m = sign * u, sign * m
            if not u < missed * (m + l1):  # it does not reach 0
                u -= missed * (m + l1)
            elif m <= l1:  # it reaches 0, and the penalty holds it there
                u = 0.0
            else:  # it passes through 0: find the step at which it does
                low, high = 0, t
                while high - low > 1:
                    middle = (low + high) // 2
                    if u < (clock[middle] - stamp) * (m + l1):
                        high = middle
                    else:
                        low = middle
                u -= (clock[low] - stamp) * (m + l1)
                u = min(u - (clock[high] - clock[low]) * (m - l1), 0.0) - (clock[t] - clock[high]) * (m - l1)
            u = sign * u + 0.0
        cells[cell + _U], cells[cell + _STAMP] = u, clock[t]
        return u

    def reset(t: int, scale: float) -> None:
        for cell in range(0, bias, 4):
            cells[cell + _U] = scale * catch_up(cell, t)
            cells[cell + _STAMP] = 0.0

    t, scale = int(now[0]), now[1]
    for step in range(steps):
        # The predictions at x, and at the anchor if there is one.
        for i in range(b):
            place = step * b + i
            row = rows[place]
            if place + 6 < steps * b:  # random rows are bound by memory latency, so fetch ahead, link by link
                far, near, following = rows[place + 6], rows[place + 3], rows[place + 1]
                prefetch(indptr, far)
                prefetch(y, far * y_bytes)
                prefetch(table, far * outputs)
                for p in range(indptr[near], indptr[near + 1], 8):
                    prefetch(columns, p)
                    prefetch(entries, p)
                for p in range(indptr[following], indptr[following + 1]):
                    prefetch(cells, 4 * columns[p] * outputs)
            for c in range(outputs):
                at_x, at_anchor = 0.0, 0.0
                for p in range(indptr[row], indptr[row + 1]):
                    cell = 4 * (columns[p] * outputs + c)
                    at_x += entries[p] * catch_up(cell, t)
                    at_anchor += entries[p] * cells[cell + _ANCHOR]
                z[i * outputs + c] = scale * at_x + cells[bias + 4 * c + _U]
                work[(b + i) * outputs + c] = at_anchor + cells[bias + 4 * c + _ANCHOR]
            for c in range(y_bytes):
                targets[i * y_bytes + c] = y[row * y_bytes + c]
            if weighted:
                row_weights[i] = weights[row]

        # Each row's slope, less what is remembered of it.
        if invoke(loss):
            return 1
        running[0] += value[0] / b
        for i in range(b * outputs):
            work[i] = slopes[i]
        if anchored:
            for i in range(b * outputs):
                z[i] = work[b * outputs + i]
            if invoke(loss):
                return 1
            for i in range(b * outputs):
                work[i] -= slopes[i]
        elif tabled:
            for i in range(b * outputs):
                work[b * outputs + i] = work[i]
                work[i] -= table[rows[step * b + i // outputs] * outputs + i % outputs]
            for i in range(b * outputs):
                table[rows[step * b + i // outputs] * outputs + i % outputs] = work[b * outputs + i]

        lr = lrs[step]
        scale *= 1 - lr * l2
        if scale < _LEAST_SCALE or t + 1 == clock_size:
            reset(t, scale)
            t, scale = 0, 1.0
        clock[t + 1] = clock[t] + lr / scale
        t += 1

        # The rows' own part of the step. The mean's part is put off, so it will be taken with the new mean.
        for i in range(b):
            row = rows[step * b + i]
            to_mean = 1 / n if tabled and (b == 1 or first[step * b + i]) else 0.0
            direct = fresh * (1 / b - to_mean)
            for c in range(outputs):
                move, remembered = lr * direct * work[i * outputs + c], to_mean * work[i * outputs + c]
                scaled = move / scale
                for p in range(indptr[row], indptr[row + 1]):
                    cell = 4 * (columns[p] * outputs + c)
                    cells[cell + _U] -= scaled * entries[p]
                    cells[cell + _MEAN] += remembered * entries[p]
                if intercept:
                    cells[bias + 4 * c + _U] -= move
                    cells[bias + 4 * c + _MEAN] += remembered
        for c in range(outputs * intercept):
            cells[bias + 4 * c + _U] -= lr * cells[bias + 4 * c + _MEAN]

    if steps == 0:
        reset(t, scale)
    now[0], now[1] = t, scale
    return 0
