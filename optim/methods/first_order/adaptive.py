"""Rules that give each coordinate its own step, from the size of its past gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import nonzero_rows
from optim.data.checks import check_number
from optim.leaves import Leaves, number
from optim.methods.first_order.base import Clock, LearningRate, Oracle, Rule, State
from optim.methods.first_order.descent import flush
from optim.methods.first_order.roles import Role


@dataclass(frozen=True)
class AdaGrad(Rule):
    """x ← x − γG/(ε + √ΣG²), summing over all steps so far (Duchi, Hazan and Singer, 2011)."""

    lr: LearningRate = 0.1
    eps: float = 1e-10
    keeps = "a sum of squares"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("eps", self.eps)

    def init(self, x: Tensor) -> Any:
        return mg.zeros_like(x)

    def update(self, x: Tensor, g: Tensor, state: Any, lr: Tensor, k: Tensor) -> tuple[Tensor, Any]:
        total = state + g * g
        return x - lr * g / _divisor(mg.sqrt(total), self.eps), total


@dataclass(frozen=True)
class RMSProp(Rule):
    """v ← ρv + (1 − ρ)G², x ← x − γG/(ε + √v), where ρ is `decay` (Tieleman and Hinton, 2012)."""

    lr: LearningRate = 1e-3
    decay: float = 0.9
    eps: float = 1e-8
    keeps = "a mean square"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("decay", self.decay, below=1)
        check_number("eps", self.eps)

    def init(self, x: Tensor) -> Any:
        return mg.zeros_like(x)

    def update(self, x: Tensor, g: Tensor, state: Any, lr: Tensor, k: Tensor) -> tuple[Tensor, Any]:
        v = moving_average(state, g * g, self.decay)
        return x - lr * g / _divisor(mg.sqrt(v), self.eps), v


@dataclass(frozen=True)
class Adam(Rule):
    """x ← x − γm̂/(ε + √v̂) − γλx (Kingma and Ba, 2015).

    m and v are moving averages of G and G², and the hats undo their start from zero. The decay λ is
    decoupled from them (Loshchilov and Hutter, 2019), and skips a module's one-dimensional parameters.

    With `lazy`, a row of a table whose gradient is zero stays as it is, with its moments, so that a compiled step of
    `minimize` costs only the rows that it looked up. Any parameter counts as a table, but for those of `Linear`, `Conv`
    and the other layers that use all of theirs.

    >>> import optim
    >>> round(float(optim.minimize(lambda x: 1e6 * x, 0.0, Adam(0.1), steps=1).x), 6)  # whatever the slope
    -0.1
    """

    lr: LearningRate = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    lazy: bool = False
    keeps = "two moments"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_betas(self.betas)
        check_number("eps", self.eps)
        check_number("weight_decay", self.weight_decay)
        if self.lazy not in (True, False):
            raise TypeError(f"lazy must be True or False, not {self.lazy!r}")

    def init(self, x: Tensor) -> Any:
        return mg.zeros_like(x), mg.zeros_like(x)

    def update(self, x: Tensor, g: Tensor, state: Any, lr: Tensor, k: Tensor) -> tuple[Tensor, Any]:
        def step(x: Tensor, m: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, ...]:
            m = moving_average(m, g, self.betas[0])
            v = moving_average(v, g * g, self.betas[1])
            return decayed(x, lr, self.weight_decay) - adam_step(m, v, lr, k + 1, self.betas, self.eps), m, v

        m, v = state
        x, m, v = _on_touched_rows(step, (x, m, v), g) if self.lazy else step(x, m, v, g)
        return x, (m, v)

    def without_decay(self) -> Rule:
        return replace(self, weight_decay=0) if self.weight_decay else self

    def for_leaf(self, role: Role) -> Rule:
        if self.lazy and (role.is_table is False or not role.rank):
            return replace(self, lazy=False).for_leaf(role)
        if self.lazy and role.stacked:
            raise ValueError(f"lazy=True cannot follow the rows of {role.name!r}, a stack of tables; use lazy=False")
        return super().for_leaf(role)


def _on_touched_rows(step: Callable[..., Sequence[Tensor]], arrays: Sequence[Tensor], g: Tensor) -> list[Tensor]:
    """The arrays after `step(*arrays, g)` on just those rows in which g is not zero."""
    rows, g = nonzero_rows(g)
    old = arrays if rows is None else [array[rows] for array in arrays]
    is_touched = (g != 0).any(tuple(range(1, g.ndim)), keepdims=True)
    new = [mg.where(is_touched, now, was) for now, was in zip(step(*old, g), old)]
    return new if rows is None else [array.at[rows].set(part) for array, part in zip(arrays, new)]


@dataclass(frozen=True)
class Lion(Rule):
    """x ← x − γ·sign(β₁m + (1 − β₁)G) − γλx, then m ← β₂m + (1 − β₂)G (Chen et al., 2023).

    Every coordinate moves by the whole γ, which should be 3 to 10 times smaller than Adam's.

    >>> import optim
    >>> float(optim.minimize(lambda x: 1e6 * x, 0.0, Lion(0.25), steps=2).x)
    -0.5
    """

    lr: LearningRate = 1e-4
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0
    keeps = "a mean"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_betas(self.betas)
        check_number("weight_decay", self.weight_decay)

    def init(self, x: Tensor) -> Any:
        return mg.zeros_like(x)

    def update(self, x: Tensor, g: Tensor, state: Any, lr: Tensor, k: Tensor) -> tuple[Tensor, Any]:
        direction = mg.sign(moving_average(state, g, self.betas[0]))
        return decayed(x, lr, self.weight_decay) - lr * direction, moving_average(state, g, self.betas[1])

    def without_decay(self) -> Rule:
        return replace(self, weight_decay=0) if self.weight_decay else self


@dataclass(frozen=True)
class ScheduleFree(Rule):
    """Adam in which an average takes the place of momentum and of a falling step (Defazio et al., 2024).

    The gradient is taken at y = (1 − β₁)z + β₁x. Then z ← z − γG/(ε + √v̂) − γλy, and x is the mean of all z so far,
    each weighted by the square of the largest step up to then. x is the result, and `opt.average()` of an `Optimizer`.
    A run needs no length in advance. For a warm-up, give `schedules.warmup(lr, steps)` as the step.

    >>> import optim
    >>> round(float(optim.minimize(lambda x: x, 0.0, ScheduleFree(1.0), steps=3).x), 6)  # of -1, -2 and -3
    -2.0
    """

    lr: LearningRate = 2.5e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    keeps = "a mean square and a lead"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_betas(self.betas)
        check_number("eps", self.eps)
        check_number("weight_decay", self.weight_decay)

    def init(self, x: Tensor) -> Any:
        # The leaf holds y. With the lead z − x, that gives both x and z.
        return {"lead": mg.zeros_like(x), "v": mg.zeros_like(x), "largest": 0.0, "weight": 0.0}

    def update(self, x: Tensor, g: Tensor, state: Any, lr: Tensor, k: Tensor) -> tuple[Tensor, Any]:
        """From y to the next z. The state carries x as far as `look_ahead`, since z may yet be projected."""
        v = moving_average(state["v"], g * g, self.betas[1])
        step = adam_step(g, v, lr, k + 1, (0, self.betas[1]), self.eps)
        if self.weight_decay:
            step = step + lr * number(self.weight_decay) * x
        z = x + number(self.betas[0]) * state["lead"]
        return z - step, state | {"v": v, "mean": self._mean(x, state)}

    def look_ahead(self, x: Tensor, state: Any, lr: Tensor, k: Tensor) -> tuple[Tensor, Any]:
        """From z to the next y."""
        largest = mg.maximum(state["largest"], lr)
        weight = state["weight"] + largest * largest
        share = largest * largest / mg.where(weight == 0, 1, weight)
        lead = number(1 - share) * (x - state["mean"])
        return x - number(self.betas[0]) * lead, {"lead": lead, "v": state["v"], "largest": largest, "weight": weight}

    def next_state(self, state: State, oracle: Oracle, clock: Clock) -> State:
        new = super().next_state(state, oracle, clock)
        return new | {"x": oracle.prox(new["x"], number(0))}  # y lies within any bounds, but for rounding

    def answer(self, state: State) -> Leaves:
        return list(map(self._mean, state["x"], state["rule"]))

    def _mean(self, y: Tensor, state: Any) -> Tensor:
        return y - (1 - float(self.betas[0])) * state["lead"]

    def without_decay(self) -> Rule:
        return replace(self, weight_decay=0) if self.weight_decay else self


def check_betas(betas: object) -> None:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise TypeError(f"betas must be a pair of numbers, not {betas!r}")
    for beta in betas:
        check_number("each of betas", beta, below=1)


def moving_average(average: Tensor, value: Tensor, decay: float) -> Tensor:
    return flush(number(decay) * average + number(1 - decay) * value)


def decayed(x: Tensor, lr: Tensor, weight_decay: float) -> Tensor:
    return x * (1 - lr * number(weight_decay)) if weight_decay else x


def adam_step(m: Tensor, v: Tensor, lr: Tensor, count: Tensor, betas: tuple[float, float], eps: float) -> Tensor:
    """γm̂/(ε + √v̂), for moving averages of `count` gradients."""
    # The corrections are scalars, so they are worked out apart from the arrays.
    m_gain, v_gain = (1 / (1 - number(beta) ** count) for beta in betas)
    return (lr * m_gain) * m / _divisor(mg.sqrt(v * v_gain), eps)


def _divisor(size: Tensor, eps: float) -> Tensor:
    """ε + size. With ε = 0, a coordinate that has had no gradient still stays where it is."""
    return size + number(eps) if eps else mg.where(size == 0, 1, size)
