"""One step of a first-order method, as a pure function of tensors. Both backends run this same function."""

from collections.abc import Callable
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor
from optim.data.sources import Draws, Source
from optim.leaves import Leaves, number
from optim.methods.first_order.base import Clock, Method, Oracle, State
from optim.problems.base import Batch, Equation, LinearSum, Stream
from optim.problems.objective import Objective


class DrawnRows:
    """The derivatives of one batch; see `Rows`."""

    def __init__(self, objective: Objective, batch: Batch, first: Any = None) -> None:
        self.problem: Any = objective.problem
        self.structure = objective.layout.structure
        self.batch, self.first = batch, first
        self.size = batch[0].shape[0] if batch else 1
        self.n = self.problem.n
        self.seen: list[Any] = []  # the mean loss, or the mean of h, wherever a gradient was taken

    def gradient(self, x: Leaves) -> Leaves:
        if isinstance(self.problem, Equation):
            h = self.structure.leaves_of(self.problem.loss(self.structure.build(x), *self.batch))
            g = [_mean_row(part, leaf, self.size) for part, leaf in zip(h, x)]
            self.seen.append(mg.concatenate([part.reshape(-1) for part in g]))
            return g
        value, g = mg.value_and_grad(lambda x: self._mean(self._total(x, self.batch)))(x)
        self.seen.append(value)
        return g

    def row_gradients(self, x: Leaves) -> tuple[Leaves, Callable[[Leaves], Leaves]]:
        if isinstance(self.problem, LinearSum):
            # A row's gradient is the row itself times the slope of its loss, so the slope is all there is to keep.
            z, pullback = mg.vjp(lambda x: self.problem.predict(self.structure.build(x), self.batch[0]), x)
            return [mg.grad(self.problem.outer)(z, self.batch[1:])], lambda slopes: pullback(slopes[0])[0]
        gradient = mg.grad(self._total)
        if self.size == 1:  # without vmap, the loss is free to branch on values
            return [leaf[None] for leaf in gradient(x, self.batch)], lambda rows: [leaf[0] for leaf in rows]
        each = mg.vmap(lambda *row: gradient(x, tuple(array[None] for array in row)))(*self.batch)
        return each, lambda rows: [leaf.sum(axis=0) for leaf in rows]

    def distinct(self, per_row: Leaves) -> Leaves:
        return [mg.where(self.first.reshape(-1, *[1] * (leaf.ndim - 1)), leaf, 0) for leaf in per_row]

    def _total(self, x: Leaves, batch: Batch) -> Any:
        return self.problem.total(self.structure.build(x), batch)

    def _mean(self, total: Any) -> Any:
        return total if self.size == 1 else total * number(1 / self.size)


class AllRows(DrawnRows):
    """A full batch that is too large to be taken in one piece."""

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective, ())
        self.objective = objective

    def gradient(self, x: Leaves) -> Leaves:
        _, g = self.objective.data_term([leaf.numpy() for leaf in x])
        return [part.astype(leaf.dtype) for part, leaf in zip(g, x)]


class Step:
    """`step(state, draw, fixed) -> state`. Of the state, "method" is the method's own, "memory" is its
    estimate's, and "running" adds up what a stream has seen.
    """

    def __init__(self, objective: Objective, method: Method, source: Source, in_blocks: bool) -> None:
        self.objective, self.method, self.source, self.in_blocks = objective, method, source, in_blocks
        layout = objective.layout
        self.penalized = len(objective.problem.penalized(layout.start))
        skipped = [in_module and leaf.ndim < 2 for leaf, in_module in zip(layout.start, layout.structure.in_container)]
        self.decays = [i < self.penalized and not skip for i, skip in enumerate(skipped)]

    def __call__(self, state: State, draw: Draws, fixed: Batch) -> State:
        if self.in_blocks:
            rows: DrawnRows = AllRows(self.objective)
        else:
            rows = DrawnRows(self.objective, self.source.batch(draw, fixed), draw.get("first"))
        new = dict(state)

        def gradient(x: Leaves) -> Leaves:
            g, new["memory"] = self.method.rule.estimate(x, rows, state["memory"])
            g = [as_tensor(part) for part in g]
            if "noise" in draw:
                g = [part + number(draw["sigma"]) * noise for part, noise in zip(g, draw["noise"])]
            if l2 := self.objective.penalty.l2:
                g[: self.penalized] = [part + number(l2) * leaf for part, leaf in zip(g[: self.penalized], x)]
            return g

        clock = Clock(number(draw["k"]), number(draw["lr"]), number(draw.get("next_lr", draw["lr"])))
        new["method"] = self.method.next_state(state["method"], Oracle(gradient, self._prox, self.decays), clock)
        if isinstance(self.objective.problem, Stream):
            new["running"] = state["running"] + rows.seen[0]
        return conform(new, state)

    def _prox(self, x: Leaves, lr: Tensor) -> Leaves:
        return [*self.objective.penalty.prox(x[: self.penalized], lr), *x[self.penalized :]]


def as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor(value)


def conform(new: Any, old: Any) -> Any:
    """The new state in the shapes and dtypes of the old one."""

    def fit(was: Any, now: Any) -> Tensor:
        now = as_tensor(now)
        if now.shape != was.shape:
            raise ValueError(
                f"an update must keep the shapes of x and its state, but {was.shape} became {now.shape}; "
                "start a state of one number a coordinate from mg.zeros_like(x)"
            )
        return now if now.dtype == was.dtype else now.astype(was.dtype)

    return mg.tree_map(fit, old, new)


def _mean_row(h: Any, x: Tensor, rows: int) -> Tensor:
    h = as_tensor(h).astype(x.dtype)
    if h.shape == (rows, *x.shape) or (x.size == 1 and h.shape == (rows,)):
        return h.reshape(rows, *x.shape).mean(axis=0)
    if h.shape != x.shape:
        raise ValueError(f"h must return one value like x for each row, shape {(rows, *x.shape)}, not {h.shape}")
    return h


def as_buffer(value: Any) -> np.ndarray:
    """An array of its own. A Python number in a rule's first state may well go on to be fractional."""
    if isinstance(value, Tensor):
        return np.array(value.numpy(), order="C")
    return np.array(value, np.float64 if type(value) is int else None, order="C")
