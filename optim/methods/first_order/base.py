"""What a first-order method is.

It composes three independent things: how the gradient is estimated (`Rule.estimate`), how x is
updated (`Rule.update`), and what is returned (the wrappers). All three are pure tensor code, so the
same lines run eagerly, in a compiled loop and in `Optimizer`.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from minigrad import Tensor
from optim.data.checks import check_number
from optim.leaves import Leaves
from optim.penalties import Box, Penalty
from optim.schedules import Schedule

LearningRate = float | Schedule | None
State = dict[str, Any]


class Clock(NamedTuple):
    """The step count, and the step size now and at the next step."""

    k: Tensor
    lr: Tensor
    next_lr: Tensor


class Oracle(NamedTuple):
    """All that a step may ask of the problem."""

    gradient: Callable[[Leaves], Leaves]
    prox: Callable[[Leaves, Tensor], Leaves]
    decays: list[bool]  # for each leaf, whether weight decay applies to it


class Rows(Protocol):
    """The rows drawn for one step, as a gradient estimate sees them."""

    size: int  # b, the number of rows drawn
    n: int  # the number of rows that they were drawn from

    def gradient(self, x: Leaves) -> Leaves:
        """The mean gradient of these rows."""

    def row_gradients(self, x: Leaves) -> tuple[Leaves, Callable[[Leaves], Leaves]]:
        """Each row's gradient in its most compact form, and the linear function that adds such rows up."""

    def distinct(self, per_row: Leaves) -> Leaves:
        """The same, but zero for a row that has already appeared in this batch."""


class Method(ABC):
    """A first-order method: a state, and a pure function that takes it one step further."""

    @property
    @abstractmethod
    def rule(self) -> "Rule":
        """The update rule inside any wrappers."""

    @abstractmethod
    def with_lr(self, lr: LearningRate) -> Self:
        """The same method with another step size."""

    @abstractmethod
    def honours(self, penalty: Penalty) -> bool:
        """Whether a proximal step after the update leads to the optimum under this non-smooth penalty."""

    @abstractmethod
    def initial_state(self, x: Leaves) -> State: ...

    @abstractmethod
    def next_state(self, state: State, oracle: Oracle, clock: Clock) -> State: ...

    @abstractmethod
    def iterate(self, state: State) -> Leaves:
        """The latest iterate."""

    def answer(self, state: State) -> Leaves:
        """The point that the method would return now."""
        return self.iterate(state)


class Rule(Method):
    """An update rule, applied to each leaf of x. Subclass it to write an optimizer of your own.

    Give it a field `lr`, `init` if it has a state, and `update`, written in tensor ops:

    >>> from dataclasses import dataclass
    >>> import minigrad as mg
    >>> import optim
    >>> @dataclass(frozen=True)
    ... class SignDescent(optim.Rule):
    ...     lr: float = 0.25
    ...
    ...     def update(self, x, g, state, lr, k):
    ...         return x - lr * mg.sign(g), state
    >>> float(optim.minimize(lambda x: x * x, 1.0, SignDescent(), steps=3).x)
    0.25
    """

    lr: LearningRate
    default_batch: ClassVar[int | None] = 32  # None is all rows
    is_proportional: ClassVar[bool] = False  # whether the step grows with the gradient, so that it can be unstable

    def __post_init__(self) -> None:
        if self.lr is not None and not callable(self.lr):
            check_number("the step size lr", self.lr, positive=True)

    def init(self, x: Tensor) -> Any:
        """The state of the leaf x before the first step: a tensor, or any tree of them."""
        return ()

    @abstractmethod
    def update(self, x: Tensor, g: Tensor, state: Any, lr: Tensor, k: Tensor) -> tuple[Tensor, Any]:
        """The leaf and its state after step k = 0, 1, …, given its gradient g."""

    def estimate(self, x: Leaves, rows: Rows, memory: State) -> tuple[Leaves, State]:
        """The gradient to step along, and what to remember for later estimates."""
        return rows.gradient(x), memory

    def look_ahead(self, x: Tensor, state: Any, lr: Tensor, k: Tensor) -> tuple[Tensor, Any]:
        """Where to take the next gradient, once step k and any proximal step have led to x."""
        return x, state

    @property
    def keeps(self) -> str:
        """What the state means, in words that are saved with it. Only a rule that keeps the same can go on from it."""
        return type(self).__name__

    def without_decay(self) -> "Rule":
        """The rule for a leaf that weight decay skips."""
        return self

    @property
    def rule(self) -> "Rule":
        return self

    def with_lr(self, lr: LearningRate) -> Self:
        changed = copy.copy(self)  # a user's rule need not be a dataclass
        object.__setattr__(changed, "lr", lr)
        return changed

    def honours(self, penalty: Penalty) -> bool:
        # A rule may scale each coordinate in its own way, and only a box is indifferent to that.
        return isinstance(penalty, Box)

    def initial_state(self, x: Leaves) -> State:
        return {"x": x, "rule": [self.init(leaf) for leaf in x]}

    def next_state(self, state: State, oracle: Oracle, clock: Clock) -> State:
        x, states = [], []
        for leaf, g, old, decays in zip(state["x"], oracle.gradient(state["x"]), state["rule"], oracle.decays):
            updated = (self if decays else self.without_decay()).update(leaf, g, old, clock.lr, clock.k)
            if not isinstance(updated, tuple) or len(updated) != 2:
                raise TypeError(f"{type(self).__name__}.update must return the pair (x, state)")
            x.append(updated[0])
            states.append(updated[1])
        ahead = [self.look_ahead(leaf, new, clock.lr, clock.k) for leaf, new in zip(oracle.prox(x, clock.lr), states)]
        return {"x": [leaf for leaf, _ in ahead], "rule": [new for _, new in ahead]}

    def iterate(self, state: State) -> Leaves:
        return state["x"]
