"""Rules that give each coordinate its own step, from the size of its past gradients."""

from dataclasses import dataclass, replace
from typing import Any

import minigrad as mg
from minigrad import Tensor
from optim.data.checks import check_number
from optim.leaves import number
from optim.methods.first_order.base import LearningRate, Rule
from optim.methods.first_order.descent import flush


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
        v = _moving_average(state, g * g, self.decay)
        return x - lr * g / _divisor(mg.sqrt(v), self.eps), v


@dataclass(frozen=True)
class Adam(Rule):
    """x ← x − γm̂/(ε + √v̂) − γλx (Kingma and Ba, 2015).

    m and v are moving averages of G and G², and the hats undo their start from zero. The decay λ is
    decoupled from them (Loshchilov and Hutter, 2019), and skips a module's one-dimensional parameters.

    >>> import optim
    >>> round(float(optim.minimize(lambda x: 1e6 * x, 0.0, Adam(0.1), steps=1).x), 6)  # whatever the slope
    -0.1
    """

    lr: LearningRate = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    keeps = "two moments"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise TypeError(f"betas must be a pair of numbers, not {self.betas!r}")
        for beta in self.betas:
            check_number("each of betas", beta, below=1)
        check_number("eps", self.eps)
        check_number("weight_decay", self.weight_decay)

    def init(self, x: Tensor) -> Any:
        return mg.zeros_like(x), mg.zeros_like(x)

    def update(self, x: Tensor, g: Tensor, state: Any, lr: Tensor, k: Tensor) -> tuple[Tensor, Any]:
        m = _moving_average(state[0], g, self.betas[0])
        v = _moving_average(state[1], g * g, self.betas[1])
        # The corrections are scalars, so they are worked out apart from the arrays.
        m_gain, v_gain = (1 / (1 - number(beta) ** (k + 1)) for beta in self.betas)
        if self.weight_decay:
            x = x * (1 - lr * number(self.weight_decay))
        return x - (lr * m_gain) * m / _divisor(mg.sqrt(v * v_gain), self.eps), (m, v)

    def without_decay(self) -> Rule:
        return replace(self, weight_decay=0) if self.weight_decay else self


def _moving_average(average: Tensor, value: Tensor, decay: float) -> Tensor:
    return flush(number(decay) * average + number(1 - decay) * value)


def _divisor(size: Tensor, eps: float) -> Tensor:
    """ε + size. With ε = 0, a coordinate that has had no gradient still stays where it is."""
    return size + number(eps) if eps else mg.where(size == 0, 1, size)
