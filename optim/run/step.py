"""One step of a first-order method, as a pure function of tensors. Every executor runs this same function."""

from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor
from optim.data.sources import Batch, Draws, Source
from optim.leaves import Leaves, as_tensor, number
from optim.methods.first_order.base import Clock, Method, Oracle, Rows, State
from optim.problems.objective import Objective


class AllRows(Rows):
    """A full batch that is too large to be taken in one piece."""

    def gradient(self, x: Leaves) -> Leaves:
        _, g = self.objective.data_term([leaf.numpy() for leaf in x], step=int(self.key[1]))
        return [part.astype(leaf.dtype) for part, leaf in zip(g, x)]


class Step:
    """`step(state, draw, fixed) -> state`. Of the state, "method" is the method's own, "memory" is its
    estimate's, "table" has the drawn rows of its tables, "cells" the values of the States in x, and "running"
    adds up what a stream has seen.
    """

    def __init__(self, objective: Objective, method: Method, source: Source) -> None:
        self.objective, self.method, self.source = objective, method, source
        layout = objective.layout
        self.penalized = len(objective.problem.penalized(layout.start))

    def __call__(self, state: State, draw: Draws, fixed: Batch) -> State:
        objective, batch = self.objective, self.source.batch(draw, fixed)
        kind = AllRows if self.source.in_blocks else Rows
        rows = kind(objective, batch, draw.get("first"), self.key(draw), state["cells"])
        new = dict(state)

        def gradient(x: Leaves) -> Leaves:
            stored = {"stored": state["table"]} if state["table"] else {}
            g, memory = self.method.rule.estimate(x, rows, state["memory"] | stored)
            new["memory"] = {name: part for name, part in memory.items() if name not in stored}
            new["table"] = memory["stored"] if stored else []
            g = [as_tensor(part) for part in g]
            if "noise" in draw:
                g = [part + number(draw["sigma"]) * noise for part, noise in zip(g, draw["noise"])]
            if "l2" in draw:
                l2 = draw["l2"]
                g[: self.penalized] = [part + number(l2) * leaf for part, leaf in zip(g[: self.penalized], x)]
            return g

        clock = Clock(number(draw["k"]), number(draw["lr"]), number(draw.get("next_lr", draw["lr"])), draw.get("rates"))
        new["method"] = self.method.next_state(state["method"], Oracle(gradient, self.prox), clock)
        if "running" in state:
            new["running"] = state["running"] + rows.seen[0][0]
        if rows.seen:
            new["cells"] = rows.seen[0][1]
        return conform(new, state)

    def key(self, draw: Draws) -> tuple[Any, ...]:
        """What decides a step's random draws: the seed, the step, the chunk and the block."""
        return self.objective.seed, draw["k"].astype(np.int64), draw.get("chunk", 0), 0

    def prox(self, x: Leaves, lr: Tensor) -> Leaves:
        moved = self.objective.penalty.prox(self.objective.problem.constrained(x), lr)
        return [*moved, *x[len(moved) :]]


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


def as_buffer(value: Any) -> np.ndarray:
    """An array of its own. A Python number in a rule's first state may well go on to be fractional."""
    if isinstance(value, Tensor):
        return np.array(value.numpy(), order="C")
    return np.array(value, np.float64 if type(value) is int else None, order="C")
