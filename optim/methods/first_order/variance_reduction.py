"""Gradient estimates for finite sums whose variance vanishes at the optimum, so that a constant step converges.

Each corrects the drawn rows' gradient by what it remembers of them. In that memory, "mean" is the mean of the
remembered gradients over all rows.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from optim.data.checks import as_count
from optim.data.rows import Table
from optim.leaves import Leaves, number
from optim.methods.first_order.base import LearningRate, Rows, State
from optim.methods.first_order.descent import Descent

MAX_TABLE_BYTES = 2**31


class VarianceReduced(Descent):
    default_batch: ClassVar[int | None] = 1
    reduces_variance = True

    def check(self, objective: Any, batch_size: int | None, sampling: str) -> None:
        if not isinstance(objective.problem.rows, Table):
            raise ValueError(
                f"{type(self).__name__} remembers the gradients of a fixed set of rows, so it needs a FiniteSum or a "
                "LinearSum; use SGD on noisy gradients, or LBFGS on exact ones"
            )

    def safe_step(self, smoothness: Any) -> float:
        return 1 / (3 * smoothness.of_batch())

    def first_memory(self, x: Leaves) -> State:
        return {"mean": [np.zeros_like(leaf) for leaf in x]}


@dataclass(frozen=True)
class SVRG(VarianceReduced):
    """Step along ∇fⱼ(x) − ∇fⱼ(x̃) + ∇f(x̃) (Johnson and Zhang, 2013).

    The anchor x̃ moves to the latest iterate every `epoch_length` steps, by default once an epoch, at the
    cost of a full gradient. Nothing is stored per row.
    """

    lr: LearningRate = None
    epoch_length: int | None = None
    gradients_per_row = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epoch_length is not None:
            as_count("epoch_length", self.epoch_length)

    def estimate(self, x: Leaves, rows: Rows, memory: State) -> tuple[Leaves, State]:
        terms = zip(rows.gradient(x), rows.gradient(memory["anchor"]), memory["mean"])
        return [now - then + mean for now, then, mean in terms], memory

    def first_memory(self, x: Leaves) -> State:
        return {"anchor": x} | super().first_memory(x)

    def renewal_period(self, n: int, batch_size: int) -> int:
        return int(self.epoch_length or math.ceil(n / batch_size))

    def renew(self, x: Leaves, gradient: Leaves, memory: State) -> State:
        return {"anchor": x, "mean": gradient}

    def sparse_form(self) -> float:
        return 1.0


class Tabled(VarianceReduced):
    """Remembers the last gradient tⱼ of every row, from zero. memory["stored"] has those of the drawn rows."""

    keeps_table = True

    def check(self, objective: Any, batch_size: int | None, sampling: str) -> None:
        super().check(objective, batch_size, sampling)
        n, size = objective.problem.n, objective.problem.table_size(objective.layout.start)
        if size > MAX_TABLE_BYTES:
            raise ValueError(
                f"{type(self).__name__} would store a gradient for each of {n:,} rows, {size / 2**30:,.1f} GiB, "
                f"and the limit is {MAX_TABLE_BYTES // 2**30} GiB. Use SVRG, which stores none, or a LinearSum if the "
                "model is linear"
            )

    def remember(self, x: Leaves, rows: Rows, memory: State) -> tuple[Leaves, State]:
        """Σⱼ ∇fⱼ(x) − tⱼ over the drawn rows, and the memory with tⱼ = ∇fⱼ(x)."""
        fresh, add_up = rows.row_gradients(x)
        changes = [new - old for new, old in zip(fresh, memory["stored"])]
        change = add_up(changes)
        # A row that is drawn twice counts twice in the estimate, but has one place in the table.
        table_change = change if rows.size == 1 else add_up(rows.distinct(changes))
        mean = [old + number(1 / rows.n) * part for old, part in zip(memory["mean"], table_change)]
        return change, {"stored": fresh, "mean": mean}


@dataclass(frozen=True)
class SAGA(Tabled):
    """Step along ∇fⱼ(x) − tⱼ + mean(t), then store tⱼ = ∇fⱼ(x) (Defazio, Bach and Lacoste-Julien, 2014).

    The table has one number a row (and class) for a `LinearSum`, and a whole gradient a row otherwise.

    >>> import optim
    >>> problem = optim.LinearSum(optim.losses.squared, [[1.0], [2.0]], [2.0, 4.0], penalty=optim.L2(2.5))
    >>> optim.minimize(problem, [0.0], SAGA()).x.round(4)
    array([1.])
    """

    lr: LearningRate = None

    def estimate(self, x: Leaves, rows: Rows, memory: State) -> tuple[Leaves, State]:
        change, updated = self.remember(x, rows, memory)
        if rows.size > 1:
            change = [number(1 / rows.size) * part for part in change]
        return [part + mean for part, mean in zip(change, memory["mean"])], updated

    def sparse_form(self) -> float:
        return 1.0


@dataclass(frozen=True)
class SAG(Tabled):
    """Store tⱼ = ∇fⱼ(x), then step along mean(t) (Le Roux, Schmidt and Bach, 2012).

    The estimate is biased, and needs rows drawn with replacement.
    """

    lr: LearningRate = None

    def estimate(self, x: Leaves, rows: Rows, memory: State) -> tuple[Leaves, State]:
        _, updated = self.remember(x, rows, memory)
        return updated["mean"], updated

    def check(self, objective: Any, batch_size: int | None, sampling: str) -> None:
        super().check(objective, batch_size, sampling)
        if sampling != "replace":
            raise ValueError(f'SAG can diverge with sampling="{sampling}": draw rows with replacement, or use SAGA')

    def safe_step(self, smoothness: Any) -> float:
        """Its steps are stale gradients of single rows, whatever the batch. Only 1/(16L) is proved; but where the
        curvature fades as the fit improves, 1/L is both safe and fast.
        """
        return 1 / (smoothness.of_batch(1) * (1 if smoothness.saturates else 16))

    def sparse_form(self) -> float:
        return 0.0
