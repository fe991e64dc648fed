"""Gradient estimates for finite sums whose variance vanishes at the optimum, so that a constant step converges.

Each corrects the drawn rows' gradient by what it remembers of them. The driver keeps that memory:
"mean" is the mean of the remembered gradients over all rows.
"""

from dataclasses import dataclass
from typing import ClassVar

from optim.data.checks import as_count
from optim.leaves import Leaves, number
from optim.methods.first_order.base import LearningRate, Rows, State
from optim.methods.first_order.descent import Descent


class VarianceReduced(Descent):
    default_batch: ClassVar[int | None] = 1


@dataclass(frozen=True)
class SVRG(VarianceReduced):
    """Step along ∇fⱼ(x) − ∇fⱼ(x̃) + ∇f(x̃) (Johnson and Zhang, 2013).

    The anchor x̃ moves to the latest iterate every `epoch_length` steps, by default once an epoch, at the
    cost of a full gradient. Nothing is stored per row.
    """

    lr: LearningRate = None
    epoch_length: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epoch_length is not None:
            as_count("epoch_length", self.epoch_length)

    def estimate(self, x: Leaves, rows: Rows, memory: State) -> tuple[Leaves, State]:
        terms = zip(rows.gradient(x), rows.gradient(memory["anchor"]), memory["mean"])
        return [now - then + mean for now, then, mean in terms], memory


class Tabled(VarianceReduced):
    """Remembers the last gradient tⱼ of every row, from zero. memory["stored"] has those of the drawn rows."""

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


@dataclass(frozen=True)
class SAG(Tabled):
    """Store tⱼ = ∇fⱼ(x), then step along mean(t) (Le Roux, Schmidt and Bach, 2012).

    The estimate is biased, and needs rows drawn with replacement.
    """

    lr: LearningRate = None

    def estimate(self, x: Leaves, rows: Rows, memory: State) -> tuple[Leaves, State]:
        _, updated = self.remember(x, rows, memory)
        return updated["mean"], updated
