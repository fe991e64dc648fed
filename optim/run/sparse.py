"""Sparse steps that cost the entries of their rows, and not the dimension.

A step moves every coordinate j, in the batch or not: w ← soft(w − γ(m + l2·w), γ·l1), where m is the remembered
mean gradient (0 for SGD). But mⱼ changes only when a row with column j is drawn, so these moves can be put
off and made up, in closed form, just in time. Write w = scale·u, with scale the product of all (1 − γ·l2).
Then a move is u ← soft(u − c·m, c·l1) with c = γ/scale, and a *clock* that adds up the c's tells how much
each coordinate has missed since its *stamp*.

This is the one loop written by hand. The slope of the loss still comes from the engine.
"""

from typing import Any

import numpy as np

import minigrad as mg
from minigrad import extend
from minigrad.extend import invoke, prefetch
from optim.data.checks import as_plain
from optim.data.sources import Draws
from optim.methods.first_order.descent import SGD
from optim.methods.first_order.variance_reduction import SAG, SAGA, SVRG
from optim.penalties import Constraint
from optim.problems.base import LinearSum
from optim.problems.objective import Objective
from optim.run.base import uninterrupted
from optim.run.first_order import FirstOrderRun
from optim.run.plan import Plan

_KINDS: dict[type, int] = {SGD: 0, SVRG: 1, SAGA: 2, SAG: 3}
# The four numbers of a weight lie side by side, so that one cache line brings them all.
_U, _MEAN, _STAMP, _ANCHOR = range(4)


def applies(objective: Objective, plan: Plan) -> bool:
    problem, method = objective.problem, plan.method
    is_plain_step = type(method) in _KINDS and not getattr(method, "momentum", 0)
    is_sparse = isinstance(problem, LinearSum) and problem.sparse
    return is_sparse and is_plain_step and not isinstance(objective.penalty, Constraint)


class SparseRun(FirstOrderRun):
    """The lazy form is the truth. The buffers of the base class are brought up to date whenever someone looks."""

    def compile(self) -> None:
        problem: Any = self.objective.problem
        w = self.objective.layout.start[0]
        self.d, self.outputs = len(w), w[0].size
        b = self.source.batch_size
        example = np.zeros((b, *w.shape[1:])), as_plain(problem.y[np.zeros(b, int)])
        # Row weights multiply the slopes in the loop, but only the weighted sum insists on one loss a row.
        ones = (np.ones(b),) if problem.weights is not None else ()
        slopes = mg.grad(lambda z, y: problem.outer(z, (y, *ones)))
        self.loop = extend.export(slopes, *example)
        self.y = as_plain(problem.y)
        self.table = [table.astype(np.float64) for table in self.table]
        self._wind_up()
        self._call(self.cells, self.now, {})  # compiles the loop now, while Ctrl-C is still heard

    def _remember(self, draws: Draws) -> None:
        """A copy of x would cost more than the steps."""

    def _wind_up(self) -> None:
        """Make the lazy form from the buffers. The intercept is one more row of weights, which is never behind."""
        self.cells = np.zeros((self.d + 1, self.outputs, 4))
        self._store(_U, self.state["method"]["x"])
        self._store_memory()
        self.clock = np.zeros(max(self.d, 4096) + 1)  # so long that resetting it costs O(1) a step
        self.now = np.array([0.0, 1.0])  # the place on the clock, and the scale
        self.settled_at = self.steps

    def _store(self, slot: int, leaves: list[np.ndarray]) -> None:
        for rows, leaf in zip((self.cells[:-1], self.cells[-1:]), leaves):
            rows[..., slot] = leaf.reshape(-1, self.outputs)

    def _store_memory(self) -> None:
        for name, slot in (("mean", _MEAN), ("anchor", _ANCHOR)):
            self._store(slot, self.state["memory"].get(name, []))

    def _call(self, cells: np.ndarray, now: np.ndarray, draws: Draws) -> None:
        """Take the steps of `draws` or, if there are none, catch every coordinate up."""
        problem: Any = self.objective.problem
        X, penalty, b = problem.X, self.objective.penalty, self.source.batch_size
        rows, lr = draws.get("rows", np.zeros(0, np.int64)), draws.get("lr", np.zeros(0))
        weighted = problem.weights is not None
        data = X.indptr, X.indices, X.data, self.y, problem.data[-1] if weighted else np.ones(1)
        draw = rows, lr, draws.get("first", np.ones(1, bool)).view(np.uint8)
        state = cells, self.clock, now, self.table[0] if self.table else np.zeros(1), np.zeros((2, b, self.outputs))
        loss = self.loop.handle, *self.loop.inputs, *self.loop.outputs
        sizes = len(lr), b, problem.n, self.d, self.outputs, self.y[0].size, len(self.clock)
        options = _KINDS[type(self.rule)], int(weighted), int(problem.intercept), float(penalty.l1), float(penalty.l2)
        if _steps(*data, *draw, *state, *loss, *sizes, *options):
            self.loop()  # raises what the loss raised

    def _take(self, count: int, draws: Draws) -> None:
        if self.loop is None:
            return super()._take(count, draws)
        with uninterrupted():
            self.is_torn = True
            self._call(self.cells, self.now, draws)
            self.steps, self.is_torn = self.steps + count, False

    def _settle(self) -> None:
        """Fill the buffers from a caught-up copy. Catching up the original would change how later steps round."""
        if self.loop is None or self.settled_at == self.steps:
            return
        cells = self.cells.copy()
        self._call(cells, self.now.copy(), {})
        for leaves, slot in ((self.state["method"]["x"], _U), (self.state["memory"].get("mean", []), _MEAN)):
            for rows, leaf in zip((cells[:-1], cells[-1:]), leaves):
                with np.errstate(all="ignore"):
                    leaf[...] = rows[..., slot].reshape(leaf.shape)
        self.settled_at = self.steps

    def _move_anchor(self) -> None:
        self._settle()
        super()._move_anchor()
        if self.loop is not None:
            with uninterrupted():
                self._wind_up()

    def answer(self) -> np.ndarray:
        self._settle()
        return super().answer()

    iterate = answer

    def details(self) -> dict[str, Any]:
        self._settle()
        return super().details()

    def snapshot(self) -> dict[str, Any]:
        self._settle()
        return super().snapshot() | ({} if self.loop is None else {"lazy": [self.cells, self.clock, self.now]})

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        if self.loop is not None:
            self._wind_up()
            for buffer, saved in zip((self.cells, self.clock, self.now), snapshot.get("lazy", [])):
                buffer[...] = saved


# fmt: off
@extend.native
def _steps(
    indptr: Any, columns: Any, entries: Any, y: Any, weights: Any,
    rows: Any, lrs: Any, first: Any,
    cells: Any, clock: Any, now: Any, table: Any, work: Any,
    loss: Any, z: Any, targets: Any, slopes: Any,
    steps: int, b: int, n: int, d: int, outputs: int, y_width: int, clock_size: int,
    kind: int, weighted: int, intercept: int, l1: float, l2: float,
) -> int:
    # fmt: on
    U, MEAN, STAMP, ANCHOR = 0, 1, 2, 3
    SVRG, SAGA, SAG = 1, 2, 3
    bias = 4 * d * outputs  # where the intercept's cells begin

    def catch_up(cell: int, t: int) -> float:
        u, m, stamp = cells[cell + U], cells[cell + MEAN], cells[cell + STAMP]
        missed = clock[t] - stamp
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
        cells[cell + U], cells[cell + STAMP] = u, clock[t]
        return u

    def reset(t: int, scale: float) -> None:
        for cell in range(0, bias, 4):
            cells[cell + U] = scale * catch_up(cell, t)
            cells[cell + STAMP] = 0.0

    t, scale = int(now[0]), now[1]
    for step in range(steps):
        # The predictions at x, and for SVRG at the anchor.
        for i in range(b):
            place = step * b + i
            row = rows[place]
            if place + 6 < steps * b:  # random rows are bound by memory latency, so fetch ahead, link by link
                far, near, following = rows[place + 6], rows[place + 3], rows[place + 1]
                prefetch(indptr, far)
                prefetch(y, far * y_width)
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
                    at_anchor += entries[p] * cells[cell + ANCHOR]
                z[i * outputs + c] = scale * at_x + cells[bias + 4 * c + U]
                work[(b + i) * outputs + c] = at_anchor + cells[bias + 4 * c + ANCHOR]
            for c in range(y_width):
                targets[i * y_width + c] = y[row * y_width + c]

        # Each row's slope, less what is remembered of it.
        if invoke(loss):
            return 1
        for i in range(b):
            row = rows[step * b + i]
            for c in range(outputs):
                work[i * outputs + c] = slopes[i * outputs + c] * (weights[row] if weighted else 1.0)
        if kind == SVRG:
            for i in range(b * outputs):
                z[i] = work[b * outputs + i]
            if invoke(loss):
                return 1
            for i in range(b * outputs):
                work[i] -= slopes[i] * (weights[rows[step * b + i // outputs]] if weighted else 1.0)
        elif kind >= SAGA:
            for i in range(b * outputs):
                work[b * outputs + i] = work[i]
                work[i] -= table[rows[step * b + i // outputs] * outputs + i % outputs]
            for i in range(b * outputs):
                table[rows[step * b + i // outputs] * outputs + i % outputs] = work[b * outputs + i]

        lr = lrs[step]
        scale *= 1 - lr * l2
        if scale < 1e-100 or t + 1 == clock_size:
            reset(t, scale)
            t, scale = 0, 1.0
        clock[t + 1] = clock[t] + lr / scale
        t += 1

        # The rows' own part of the step. The mean's part is put off, so it will be taken with the new mean.
        for i in range(b):
            row = rows[step * b + i]
            to_mean = 1 / n if kind >= SAGA and (b == 1 or first[step * b + i]) else 0.0
            direct = 0.0 if kind == SAG else 1 / b - to_mean
            for c in range(outputs):
                move, remembered = lr * direct * work[i * outputs + c], to_mean * work[i * outputs + c]
                scaled = move / scale
                for p in range(indptr[row], indptr[row + 1]):
                    cell = 4 * (columns[p] * outputs + c)
                    cells[cell + U] -= scaled * entries[p]
                    cells[cell + MEAN] += remembered * entries[p]
                if intercept:
                    cells[bias + 4 * c + U] -= move
                    cells[bias + 4 * c + MEAN] += remembered
        for c in range(outputs * intercept):
            cells[bias + 4 * c + U] -= lr * cells[bias + 4 * c + MEAN]

    if steps == 0:
        reset(t, scale)
    now[0], now[1] = t, scale
    return 0
