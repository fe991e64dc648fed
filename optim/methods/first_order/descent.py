"""Steps along the gradient, with and without inertia. `lr=None` derives the step from the problem's smoothness."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import minigrad as mg
from minigrad import Tensor
from optim.data.checks import check_number
from optim.leaves import Leaves, number
from optim.methods.first_order.base import Clock, LearningRate, Oracle, Rule, State
from optim.penalties import Constraint, Penalty
from optim.schedules import Schedule, power


class Descent(Rule):
    """x ← x − γg. Its step is one number for all coordinates, so any proximal step may follow."""

    is_proportional = True

    def derived_lr(self, smoothness: Any) -> float | Schedule:
        # An equation's h need not be a gradient, so there is no smoothness to go by.
        return self.safe_step(smoothness) if smoothness.exists else power(1.0, 0.6)

    def safe_step(self, smoothness: Any) -> float:
        return 1 / smoothness.of_batch()

    def update(self, x: Tensor, g: Tensor, state: Any, lr: Tensor, k: Tensor) -> tuple[Tensor, Any]:
        return x - lr * g, state

    def honours(self, penalty: Penalty) -> bool:
        return True


@dataclass(frozen=True)
class GD(Descent):
    """Gradient descent, x ← x − γ∇f(x), followed by the penalty's proximal step.

    With `lr=None` the step is 1/L where L is known everywhere, and found by backtracking otherwise.

    >>> import optim
    >>> float(optim.minimize(lambda x: x * x / 2, 8.0, GD(0.5), steps=3, tol=0).x)
    1.0
    """

    lr: LearningRate = None
    default_batch: ClassVar[int | None] = None


@dataclass(frozen=True)
class SGD(Descent):
    """Stochastic gradient descent, x ← x − γG (Robbins and Monro, 1951).

    With `momentum` m it is the heavy ball (Polyak, 1964): v ← mv + G, x ← x − γv. With `nesterov` the step is along
    G + mv instead (Sutskever et al., 2013). `weight_decay` λ adds λx to G, but not for a module's vectors.
    """

    lr: LearningRate = None
    momentum: float = 0
    nesterov: bool = False
    weight_decay: float = 0
    keeps = "a velocity"
    default_batch: ClassVar[int | None] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("momentum", self.momentum, below=1)
        check_number("weight_decay", self.weight_decay)
        if self.nesterov not in (True, False):
            raise TypeError(f"nesterov must be True or False, not {self.nesterov!r}")
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov=True looks ahead along the momentum, so give one, such as momentum=0.9")

    def safe_step(self, smoothness: Any) -> float:
        return (1 - self.momentum) / (4 * (smoothness.of_batch() + self.weight_decay))

    def without_decay(self) -> Rule:
        return replace(self, weight_decay=0) if self.weight_decay else self

    def sparse_form(self) -> float | None:
        """See run/sparse.py."""
        return None if self.momentum or self.weight_decay else 1.0

    def init(self, x: Tensor) -> Any:
        return mg.zeros_like(x) if self.momentum else ()

    def update(self, x: Tensor, g: Tensor, state: Any, lr: Tensor, k: Tensor) -> tuple[Tensor, Any]:
        if self.weight_decay:
            g = g + number(self.weight_decay) * x
        if not self.momentum:
            return x - lr * g, state
        velocity = flush(number(self.momentum) * state + g)
        return x - lr * (g + number(self.momentum) * velocity if self.nesterov else velocity), velocity

    def honours(self, penalty: Penalty) -> bool:
        # The velocity settles at G/(1 − m), against which any penalty but a constraint would be too weak.
        return not self.momentum or (isinstance(penalty, Constraint) and not penalty.has_l1)


class Inertial(Descent):
    """xₖ₊₁ = y − γg(y), taken at y = xₖ + βₖ(xₖ − xₖ₋₁). The leaf holds y, and its state holds x."""

    keeps = "the iterate"

    def inertia(self, lr: Any, k: Any) -> Any:
        """βₖ."""
        raise NotImplementedError

    def init(self, x: Tensor) -> Any:
        return {"x": x}

    def look_ahead(self, x: Tensor, state: Any, lr: Tensor, k: Tensor) -> tuple[Tensor, Any]:
        return x + number(self.inertia(lr, k + 1)) * (x - state["x"]), state | {"x": x}

    def next_state(self, state: State, oracle: Oracle, clock: Clock) -> State:
        # f may be undefined outside a constraint. Projecting y moves it nearer to every point inside, so rates hold.
        new = super().next_state(state, oracle, clock)
        return new | {"x": oracle.prox(new["x"], number(0))}

    def iterate(self, state: State) -> Leaves:
        return [leaf["x"] for leaf in state["rule"]]


@dataclass(frozen=True)
class Nesterov(Inertial):
    """Accelerated gradient descent (Nesterov, 1983); with a proximal step, FISTA (Beck and Teboulle, 2009).

    y = xₖ + βₖ(xₖ − xₖ₋₁) and xₖ₊₁ = y − γ∇f(y), with βₖ = k/(k + α) or, given the strong convexity
    `mu`, β = (1 − √(γμ))/(1 + √(γμ)). The result is x, not y. `lr=None` is as for `GD`.
    """

    lr: LearningRate = None
    alpha: float = 3
    mu: float | None = None
    default_batch: ClassVar[int | None] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("alpha", self.alpha, positive=True)
        if self.mu is not None:
            check_number("mu", self.mu, positive=True)

    def inertia(self, lr: Any, k: Any) -> Any:
        if self.mu is None:
            return k / (k + number(self.alpha))
        root = mg.sqrt(lr * number(self.mu))
        return (1 - root) / (1 + root)


@dataclass(frozen=True)
class AcceleratedSGD(Inertial):
    """Nesterov's update, βₖ = k/(k + α), on a sampled gradient. It pays only if the noise dies away."""

    lr: LearningRate = None
    alpha: float = 3
    default_batch: ClassVar[int | None] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("alpha", self.alpha, positive=True)

    def inertia(self, lr: Any, k: Any) -> Any:
        return k / (k + number(self.alpha))


def flush(moment: Tensor) -> Tensor:
    """Zero in place of a vanishing moment, which under a dead unit would decay into slow subnormal numbers."""
    negligible = 1e-30 if moment.dtype.itemsize == 4 else 1e-290
    return mg.where(mg.abs(moment) < negligible, 0, moment)
