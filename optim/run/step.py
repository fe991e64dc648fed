"""One step of a first-order method, as a pure function of tensors. Every executor runs this same function."""

from typing import Any, NamedTuple

import numpy as np

import minigrad as mg
from minigrad import Tensor
from optim.data.sources import Batch, Draws, Source
from optim.leaves import Leaves, Tree, as_tensor, number
from optim.methods.first_order.base import Clock, Method, Oracle, Rows, Rule, State
from optim.problems.objective import Objective

_PLAIN = (int, float, bool, str, type(None))


class Fixed(NamedTuple):
    """What all steps of a run read. It is an argument and no constant, so that one compiled loop serves every run."""

    rows: Batch
    seed: np.ndarray
    l2: np.ndarray | None


class AllRows(Rows):
    """A full batch that is too large to be taken in one piece."""

    def gradient(self, x: Leaves) -> Leaves:
        _, g = self.objective.data_term([leaf.numpy() for leaf in x], step=int(self.key[1]))
        return [part.astype(leaf.dtype) for part, leaf in zip(g, x)]


class Step:
    """`step(state, draw, fixed) -> state`. The state has these parts:

    method      the method's own state
    memory      that of its gradient estimate
    table       the drawn rows of the estimate's tables
    cells       the values of the States in x
    running     the sum of the steps' losses since the last recorded point, if the history needs it
    first_loss  the loss of the first batch, likewise
    """

    def __init__(self, objective: Objective, method: Method, source: Source) -> None:
        self.objective = objective
        self.method = method
        self.source = source
        self.settings = Settings(method)
        self.penalized = len(objective.problem.penalized(objective.layout.start))
        problem, penalty = objective.problem, objective.penalty
        self._reached = [
            type(problem),
            problem.total if _is_ours(problem) else problem,
            type(source).batch,
            objective.layout,
            self.settings,
            penalty.l1 if penalty.is_elastic_net else penalty,
            self.penalized,
            type(method.rule).estimate is not Rule.estimate and problem.n,
        ]

    def __reaches__(self) -> list[object]:
        """All that a trace of the step depends on, for the guards. Data and step sizes are arguments."""
        return self._reached

    @property
    def fixed(self) -> Fixed:
        l2 = self.objective.penalty.l2
        seed = np.array(self.objective.seed % 2**64, np.uint64)
        return Fixed(self.source.fixed, seed, np.array(l2, np.float64) if l2 else None)

    def __call__(self, state: State, draw: Draws, fixed: Fixed) -> State:
        key = fixed.seed, draw["k"].astype(np.int64), draw.get("chunk", 0), 0  # what decides the random draws
        kind = AllRows if self.source.in_blocks else Rows
        rows = kind(self.objective, self.source.batch(draw, fixed.rows), draw.get("first"), key, state["cells"])
        new = dict(state)
        points = []  # at which the method has asked for a gradient

        def gradient(x: Leaves) -> Leaves:
            points.append(x)
            stored = {"stored": state["table"]} if state["table"] else {}
            g, memory = self.method.rule.estimate(x, rows, state["memory"] | stored)
            new["memory"] = {name: part for name, part in memory.items() if name not in stored}
            new["table"] = memory["stored"] if stored else []
            g = [as_tensor(part) for part in g]
            if "noise" in draw:
                g = [part + number(draw["sigma"]) * noise for part, noise in zip(g, draw["noise"])]
            if fixed.l2 is not None:
                g[: self.penalized] = [part + number(fixed.l2) * leaf for part, leaf in zip(g[: self.penalized], x)]
            return g

        clock = Clock(
            number(draw["k"]),
            number(draw["lr"]),
            number(draw["next_lr" if "next_lr" in draw else "lr"]),
            draw.get("rates"),
        )
        new["method"] = self.method.next_state(state["method"], Oracle(gradient, self.prox), clock)
        if rows.seen:
            new["cells"] = rows.seen[0][1]
        if "running" in state:
            loss = rows.seen[0][0] if rows.seen else self._loss(points[0], rows)
            new["running"] = state["running"] + loss
            if "first_loss" in state:
                new["first_loss"] = mg.where(np.isnan(state["first_loss"]), loss, state["first_loss"])
        return conform(new, state)

    def _loss(self, x: Leaves, rows: Rows) -> Tensor:
        """The mean loss of the rows, where the estimate did not see it. Compiled code shares the forward pass."""
        layout = self.objective.layout
        with layout.isolated(rows.key, rows.cells):
            return self.objective.problem.total(layout.build(x), rows.batch) / rows.size

    def prox(self, x: Leaves, lr: Tensor) -> Leaves:
        moved = self.objective.penalty.prox(self.objective.problem.constrained(x), lr)
        return [*moved, *x[len(moved) :]]


def _is_ours(thing: object) -> bool:
    """Whether we know what its methods read. Those of a user's subclass may read anything."""
    return type(thing).__module__.partition(".")[0] == "optim"


class Settings:
    """A method, which guards know by all but its step sizes."""

    def __init__(self, method: Method) -> None:
        self.method = method
        self._parts: list[object] = []
        self._take_apart(method)

    def __reaches__(self) -> list[object]:
        return self._parts

    def _take_apart(self, part: object) -> None:
        if type(part) is tuple or type(part) is dict:
            self._parts += part if type(part) is dict else [len(part)]
            for entry in part.values() if type(part) is dict else part:
                self._take_apart(entry)
        elif type(part) not in _PLAIN and isinstance(part, Method) and _is_ours(part):
            self._parts.append(type(part))
            self._take_apart(vars(part) | {"lr": None})
        else:
            self._parts.append(part)

    def first_state(self, x: list[Tensor]) -> State:
        """The method's own state and its estimate's memory, before the first step."""
        state = {"method": self.method.initial_state(x), "memory": self.method.rule.first_memory(x)}
        return mg.tree_map(lambda leaf: leaf if isinstance(leaf, Tensor) else as_buffer(leaf), state)


def conform(new: Tree, old: Tree) -> Tree:
    """The new state in the shapes and dtypes of the old one."""

    def fit(was: Tensor, now: Any) -> Tensor:
        now = as_tensor(now)
        if now.shape != was.shape:
            raise ValueError(
                f"an update must keep the shapes of x and its state, but {was.shape} became {now.shape}; "
                "start a state of one number a coordinate from mg.zeros_like(x)"
            )
        return now if now.dtype == was.dtype else now.astype(was.dtype)

    return mg.tree_map(fit, old, new)


def as_buffer(value: Tensor | np.ndarray | float) -> np.ndarray:
    """An array of its own. A Python number in a rule's first state may well go on to be fractional."""
    if isinstance(value, Tensor):
        return np.array(value.numpy(), order="C")
    return np.array(value, np.float64 if type(value) is int else None, order="C")
