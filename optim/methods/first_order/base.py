"""What a first-order method is.

It composes three independent things: how the gradient is estimated (`Rule.estimate`), how x is
updated (`Rule.update`), and what is returned (the wrappers). All three are pure tensor code, so the
same lines run eagerly, in a compiled loop and in `Optimizer`.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, ClassVar, NamedTuple, Self

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import copy_of
from optim.data.checks import check_number
from optim.leaves import Leaves
from optim.methods.first_order.roles import Role
from optim.penalties import Penalty
from optim.schedules import Schedule

LearningRate = float | Schedule | None
State = dict[str, Any]


class Clock(NamedTuple):
    """The step count, and the step size now and at the next step."""

    k: Tensor
    lr: Tensor
    next_lr: Tensor
    rates: Any = None  # the present value of each of the rule's `schedules`
    counts: Sequence[Tensor] | None = None  # the steps that each leaf has taken, if some have missed a few


class Oracle(NamedTuple):
    """All that a step may ask of the problem."""

    gradient: Callable[[Leaves], Leaves]
    prox: Callable[[Leaves, Tensor], Leaves]


class Rows:
    """The `size` rows drawn for one step, out of `n`, as a gradient estimate sees them.

    Every gradient of a step gets the same random draws, those of `key`, and States that hold the same `cells`.
    """

    def __init__(self, objective: Any, batch: tuple[Any, ...], first: Any, key: tuple[Any, ...], cells: Leaves) -> None:
        self.objective, self.problem, self.layout = objective, objective.problem, objective.layout
        self.batch, self.first, self.key, self.cells = batch, first, key, cells
        self.size, self.n = batch[0].shape[0] if batch else 1, self.problem.n
        self.seen: list[tuple[Any, Leaves]] = []  # wherever a gradient was taken, the mean loss and the new cells

    def gradient(self, x: Leaves) -> Leaves:
        """The mean gradient of these rows."""
        with self.layout.isolated(self.key, self.cells):
            value, g = self.problem.gradient(self.layout, x, self.batch)
            self.seen.append((value, self.layout.cells()))
        return g

    def row_gradients(self, x: Leaves) -> tuple[Leaves, Callable[[Leaves], Leaves]]:
        """Each row's gradient in its most compact form, and the linear function that adds such rows up."""
        with self.layout.isolated(self.key, self.cells):
            return self.problem.row_gradients(self.layout, x, self.batch)

    def distinct(self, per_row: Leaves) -> Leaves:
        """The same, but zero for a row that has already appeared in this batch."""
        return [mg.where(self.first.reshape(-1, *[1] * (leaf.ndim - 1)), leaf, 0) for leaf in per_row]


class Method(ABC):
    """A first-order method: a state, and a pure function that takes it one step further."""

    needs_next_lr: Any = False  # whether a step reads `Clock.next_lr`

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

    def check(self, objective: Any, batch_size: int | None, sampling: str) -> None:
        """Refuse a call in which the method would go wrong."""
        self.rule.check(objective, batch_size, sampling)

    def for_leaves(self, roles: Sequence[Role]) -> Self:
        """The method for an x whose leaves have these roles."""
        return self

    def among(self, places: Sequence[int]) -> Self:
        """The method for a step on those leaves alone."""
        return self

    def derived_lr(self, smoothness: Any) -> float | Schedule:
        """What `lr=None` means, given the problem's `Smoothness`."""
        return self.rule.derived_lr(smoothness)

    def scaling(self, state: State, steps: int) -> tuple[Leaves | None, int]:
        """The variance that a confidence interval is made from, if the answer is an average, and of how many."""
        return None, 0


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

    A gradient estimate of your own overrides `estimate` and, if it remembers anything, the hooks that follow that.
    """

    lr: LearningRate
    default_batch: ClassVar[int | None] = 32  # None is all rows
    is_proportional: ClassVar[bool] = False  # whether the step grows with the gradient, so that it can be unstable
    reduces_variance: ClassVar[bool] = False  # whether a constant step on sampled rows reaches the optimum
    gradients_per_row: ClassVar[int] = 1  # that `estimate` asks for
    keeps_table: ClassVar[bool] = False  # then memory["stored"] has an entry like `row_gradients` for each drawn row
    by_leaf: tuple["Rule", ...] = ()  # the rule of each leaf of x, unless all follow this one

    def __post_init__(self) -> None:
        if not hasattr(self, "lr"):
            raise TypeError(f"{type(self).__name__} needs a field lr, its step size")
        if self.lr is not None and not callable(self.lr):
            check_number("the step size lr", self.lr, positive=True)

    def check(self, objective: Any, batch_size: int | None, sampling: str) -> None:
        Rule.__post_init__(self)  # a user's rule need not be a dataclass

    def derived_lr(self, smoothness: Any) -> float | Schedule:
        """An adaptive rule's step has the units of x, and owes nothing to the smoothness: take the class's default."""
        if not isinstance(declared := getattr(type(self), "lr", None), int | float):
            raise ValueError(f"no step size can be derived for {type(self).__name__}; give it an lr")
        return declared

    def init(self, x: Tensor) -> Any:
        """The state of the leaf x before the first step: a tensor, or any tree of them."""
        return ()

    @abstractmethod
    def update(self, x: Tensor, g: Tensor, state: Any, lr: Tensor, k: Tensor) -> tuple[Tensor, Any]:
        """The leaf and its state after step k = 0, 1, …, given its gradient g."""

    def estimate(self, x: Leaves, rows: Rows, memory: State) -> tuple[Leaves, State]:
        """The gradient to step along, and what to remember for later estimates."""
        return rows.gradient(x), memory

    def first_memory(self, x: Leaves) -> State:
        """What `estimate` remembers before the first step: arrays by name."""
        return {}

    def renewal_period(self, n: int, batch_size: int) -> int:
        """Every so many steps, from the first, `renew` gets a full pass. 0 is never."""
        return 0

    def renew(self, x: Leaves, gradient: Leaves, memory: State) -> State:
        """The memory after a full pass, which found this gradient of the mean loss at x."""
        return memory

    @property
    def remembers(self) -> bool:
        return self.keeps_table or type(self).first_memory is not Rule.first_memory

    def look_ahead(self, x: Tensor, state: Any, lr: Tensor, k: Tensor) -> tuple[Tensor, Any]:
        """Where to take the next gradient, once step k and any proximal step have led to x."""
        return x, state

    @property
    def keeps(self) -> str:
        """What the state means, in words that are saved with it. Only a rule that keeps the same can go on from it."""
        return type(self).__name__

    @property
    def schedules(self) -> list[Any]:
        """Further step sizes, numbers or functions of k, that a step finds in `Clock.rates`."""
        return []

    def without_decay(self) -> "Rule":
        """The rule for a leaf that weight decay skips."""
        return self

    def for_leaf(self, role: Role) -> "Rule":
        """The rule that a leaf of this role follows. It takes its step size from this one."""
        return self if role.decays else self.without_decay()

    def for_leaves(self, roles: Sequence[Role]) -> Self:
        unbound = self.changed(by_leaf=()) if self.by_leaf else self
        rules = tuple(map(unbound.for_leaf, roles))
        return unbound if all(rule is unbound for rule in rules) else unbound.changed(by_leaf=rules)

    def among(self, places: Sequence[int]) -> Self:
        return self.changed(by_leaf=tuple(self.by_leaf[place] for place in places)) if self.by_leaf else self

    def changed(self, **attributes: object) -> Self:
        """A copy with other attributes, which need be no fields."""
        changed = copy.copy(self)
        for name, value in attributes.items():
            object.__setattr__(changed, name, value)
        return changed

    @property
    def rule(self) -> "Rule":
        return self

    def with_lr(self, lr: LearningRate) -> Self:
        return self.changed(lr=lr)

    def honours(self, penalty: Penalty) -> bool:
        # A rule may scale each coordinate in its own way, and only a box is indifferent to that.
        return penalty.is_box

    def initial_state(self, x: Leaves) -> State:
        return {"x": x, "rule": [rule.init(leaf) for rule, leaf in zip(self.by_leaf or repeat(self), x)]}

    def next_state(self, state: State, oracle: Oracle, clock: Clock) -> State:
        rules = self.by_leaf or [self] * len(state["x"])
        counts = clock.counts or [clock.k] * len(rules)
        x, states = [], []
        for rule, leaf, g, old, k in zip(rules, state["x"], oracle.gradient(state["x"]), state["rule"], counts):
            updated = rule.update(*_copies((leaf, g, old, clock.lr, k)))
            if not isinstance(updated, tuple) or len(updated) != 2:
                raise TypeError(f"{type(self).__name__}.update must return the pair (x, state)")
            x.append(updated[0])
            states.append(updated[1])
        x = oracle.prox(x, clock.lr)
        ahead = [rule.look_ahead(leaf, new, clock.lr, k) for rule, leaf, new, k in zip(rules, x, states, counts)]
        return {"x": [leaf for leaf, _ in ahead], "rule": [new for _, new in ahead]}

    def iterate(self, state: State) -> Leaves:
        return state["x"]


def _copies(tree: Any) -> Any:
    """Other handles to the same values, so that a rule may write `x -= lr * g`."""
    return mg.tree_map(lambda x: copy_of(x) if isinstance(x, Tensor) else x, tree)
