"""The base of the estimators that minimize a loss over rows with `optim`, all at once or piece by piece."""

from collections.abc import Callable
from typing import Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin

import optim
from minigrad import Tensor
from models.estimators import inputs
from models.estimators.base import Estimator, all_or_nothing
from models.estimators.inputs import Data
from models.runs import Solver, run
from models.tables import Table
from optim.leaves import Tree

Loss = Callable[..., Tensor]


class Minimizer(Estimator):
    """A model (linear, neural) supplies the fits and the scores, and a task (`Regressor`, `Classifier`) the loss."""

    _fit: Callable[[Data], None]
    _partial_fit: Callable[[Data], None]
    _scores: Callable[[Table], np.ndarray]  # from rows as a user holds them
    _forward_scores: Callable[[Tensor], Tensor]  # the same from float columns, in tensor ops
    _score_shape: Callable[[], tuple[int, ...]]  # for one row, once fitted
    _loss: Callable[[], Loss]
    _seen_: dict  # docs/reference/files.md lists its keys

    def _count(self, data: Data) -> None:
        """Add these rows to the tally of all that were seen."""
        seen, n = {"rows": 0, "weight": 0.0} | getattr(self, "_seen_", {}), len(data.y)
        weight = float(n if data.weights is None else data.weights.sum())
        self._seen_ = seen | {"rows": seen["rows"] + n, "weight": seen["weight"] + weight}

    def _mean_weight(self) -> float:
        """Of all rows so far. Across calls the size of the weights matters, so a piece's penalty counts by this."""
        return self._seen_["weight"] / self._seen_["rows"]

    def _state_for(self, method: Solver) -> dict | None:
        """The step count, moments and average of the last call, unless the solver is of another kind."""
        last = getattr(self, "result_", None)
        return last.state if last is not None and _kind(last.method) == _kind(method) else None

    def _pass_over(self, piece: optim.Problem, x: Tree, method: Solver, batch_size: int, state: dict | None) -> None:
        """One pass over the rows, in order."""
        self.result_ = run(piece, x, method, state=state, sampling="order", epochs=1, batch_size=batch_size)


class Regressor(MultiOutputMixin, RegressorMixin, Minimizer):
    """A model of one number for each row, or several."""

    @all_or_nothing
    def fit(self, X: Table, y: Table, sample_weight: Table | None = None) -> Self:
        """Learn afresh from the rows of X and the targets y. A row of weight 2 counts as two rows."""
        self._fit(inputs.for_training(self, X, y, sample_weight, chunks=self._reads_blocks))
        return self

    @all_or_nothing
    def partial_fit(self, X: Table, y: Table, sample_weight: Table | None = None) -> Self:
        """Go on with one pass over these rows, in order. Scale the columns first, and for a network y too."""
        first = not hasattr(self, "result_")
        data = inputs.for_training(self, X, y, sample_weight, reset=first)
        if not first and data.shape != self._score_shape():
            raise ValueError(f"the rows of y have shape {data.shape}, but in the earlier fit {self._score_shape()}")
        self._partial_fit(data)
        return self

    def _forward(self, X: Tensor) -> Tensor:
        return self._forward_scores(X)

    def _loss(self) -> Loss:
        return optim.losses.squared


def _kind(method: Solver) -> list[object]:
    """What decides which arrays a method's state has."""
    if not hasattr(method, "method"):
        return [type(method), getattr(method, "keeps", None), bool(getattr(method, "momentum", 0))]
    return [
        type(method),
        *(getattr(method, name, None) for name in ("weights", "decay", "chains")),
        *_kind(method.method),
    ]
