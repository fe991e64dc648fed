"""Methods made from other methods: they change what is returned, or what the rule sees."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

import minigrad as mg
from minigrad import Tensor
from optim.data.checks import as_count, check_number
from optim.data.rows import Table
from optim.leaves import Leaves, length, number, to_numpy
from optim.methods.first_order.base import Clock, LearningRate, Method, Oracle, Rule, State
from optim.methods.first_order.descent import SGD, Inertial
from optim.methods.first_order.roles import Role
from optim.penalties import Penalty

_SCALING_SIZE = 4096  # beyond this many parameters, an average does not pay for the variance of its intervals


@dataclass(frozen=True)
class Wrapper(Method):
    """Behaves as `method` does, until a subclass says otherwise."""

    method: Method = SGD()

    def __post_init__(self) -> None:
        if not isinstance(self.method, Method):
            raise TypeError(f"{type(self).__name__} wraps a first-order method, such as SGD(), not {self.method!r}")

    @property
    def rule(self) -> Rule:
        return self.method.rule

    @property
    def lr(self) -> LearningRate:
        return self.rule.lr

    @property
    def default_batch(self) -> int | None:
        return self.rule.default_batch

    @property
    def needs_next_lr(self) -> bool:
        return self.method.needs_next_lr

    def check(self, objective: Any, batch_size: int | None, sampling: str) -> None:
        self.method.check(objective, batch_size, sampling)

    def derived_lr(self, smoothness: Any) -> Any:
        return self.method.derived_lr(smoothness)

    def for_leaves(self, roles: Sequence[Role]) -> Self:
        return self._around(self.method.for_leaves(roles))

    def among(self, places: Sequence[int]) -> Self:
        return self._around(self.method.among(places))

    def _around(self, inner: Method) -> Self:
        return self if inner is self.method else replace(self, method=inner)

    def with_lr(self, lr: LearningRate) -> Self:
        return replace(self, method=self.method.with_lr(lr))

    def honours(self, penalty: Penalty) -> bool:
        return self.method.honours(penalty)

    def initial_state(self, x: Leaves) -> State:
        return self.method.initial_state(x)

    def iterate(self, state: State) -> Leaves:
        return self.method.iterate(state)

    def answer(self, state: State) -> Leaves:
        return self.method.answer(state)


@dataclass(frozen=True)
class Clipped(Wrapper):
    """Shrink each gradient, all leaves together, to a norm of at most `max_norm` before `method` sees it."""

    max_norm: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("max_norm", self.max_norm, positive=True)

    def next_state(self, state: State, oracle: Oracle, clock: Clock) -> State:
        def clipped(x: Leaves) -> Leaves:
            g, limit = oracle.gradient(x), number(self.max_norm)
            shrink = number(limit / mg.maximum(length(g), limit))
            return [shrink * leaf for leaf in g]

        return self.method.next_state(state, oracle._replace(gradient=clipped), clock)

    def scaling(self, state: State, steps: int) -> tuple[Leaves | None, int]:
        return self.method.scaling(state, steps)


@dataclass(frozen=True)
class Averaged(Wrapper):
    """Return the mean of the iterates xᵢ, i = `start`, …, k (Polyak and Juditsky, 1992).

    `weights` gives xᵢ the weight 1 ("uniform"), γᵢ ("lr") or i − start + 1 ("linear"). With `decay` ρ the average
    is exponential instead, as is usual for networks: it starts at x_start, and each step makes it ρx̄ + (1 − ρ)x.

    >>> import optim
    >>> float(optim.minimize(lambda x: x * x / 2, 12.0, Averaged(SGD(0.5)), steps=2).x)  # of 12, 6 and 3
    7.0
    """

    weights: str = "uniform"
    start: int = 0
    decay: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights not in ("uniform", "lr", "linear"):
            raise ValueError(f'weights must be "uniform", "lr" or "linear", not {self.weights!r}')
        as_count("start", self.start, least=0)
        if self.decay is not None:
            check_number("decay", self.decay, below=1)
        if self.decay is not None and self.weights != "uniform":
            raise ValueError(f'decay sets the weights of the average, so it cannot go with weights="{self.weights}"')
        if self.weights == "lr" and self.rule.schedules:
            raise ValueError('weights="lr" needs one step size, and each group has its own')

    @property
    def needs_next_lr(self) -> bool:
        return self.weights == "lr" or self.method.needs_next_lr

    def initial_state(self, x: Leaves) -> State:
        # In float32 a mean over millions of steps would stop moving.
        mean = [leaf.astype(np.float64) for leaf in x]
        state: State = {"inner": self.method.initial_state(x), "mean": mean}
        if self.weights == "lr":
            state["weight"] = 0.0
        if self.weights == "uniform" and self.decay is None and sum(leaf.size for leaf in mean) <= _SCALING_SIZE:
            state["spread"] = [(leaf, mg.zeros_like(leaf)) for leaf in mean]
        return state

    def next_state(self, state: State, oracle: Oracle, clock: Clock) -> State:
        new: State = {"inner": self.method.next_state(state["inner"], oracle, clock)}
        share, weight = self.share(state.get("weight"), clock)
        if "weight" in state:
            new["weight"] = weight
        new["mean"] = [mean + share * (x - mean) for mean, x in zip(state["mean"], self.method.answer(new["inner"]))]
        if "spread" in state:
            count = self._count(clock)
            new["spread"] = [_note_spread(old, mean, count) for old, mean in zip(state["spread"], new["mean"])]
        return new

    def share(self, weight: Any, clock: Clock) -> tuple[Tensor, Any]:
        """How far this step moves the mean to the new iterate; and, for weights="lr", their new sum."""
        count = self._count(clock)
        if self.weights == "lr":
            weight = mg.where(count <= 2, clock.lr, weight) + clock.next_lr
            return mg.where(count == 1, 1, clock.next_lr / mg.maximum(weight, 1e-300)), weight
        if self.decay is not None:
            return mg.where(count == 1, 1, number(1 - self.decay)), weight
        return 1 / count if self.weights == "uniform" else 2 / (count + 1), weight

    def _count(self, clock: Clock) -> Tensor:
        """The iterates in the mean, the new one included."""
        return mg.maximum(clock.k + 2 - number(self.start), 1)

    def iterate(self, state: State) -> Leaves:
        return self.method.iterate(state["inner"])

    def answer(self, state: State) -> Leaves:
        return state["mean"]

    def scaling(self, state: State, steps: int) -> tuple[Leaves | None, int]:
        """V = Σⱼ j²(meanⱼ − meanₙ)²/n², the variance of random scaling (Lee et al., 2022), and n."""
        n = max(steps + 1 - int(self.start), 1)
        if "spread" not in state:
            return None, n
        weight = n * (n + 1) * (2 * n + 1) / 6  # Σj²
        parts = [map(to_numpy, (*spread, mean)) for spread, mean in zip(state["spread"], state["mean"])]
        return [(squares + weight * (centre - mean) ** 2) / n**2 for centre, squares, mean in parts], n


def _note_spread(spread: tuple[Tensor, Tensor], mean: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Welford's update of the centre of the running means and their squared distances from it, weighted by j²."""
    centre, squares = spread
    share = 6 * count / ((count + 1) * (2 * count + 1))  # j² over Σj²
    gap = mean - centre
    return centre + share * gap, squares + count * count * (1 - share) * gap * gap


@dataclass(frozen=True)
class Richardson(Wrapper):
    """Cancel the bias of a constant step (Dieuleveut, Durmus and Bach, 2020).

    The average x̄(γ) misses the optimum by γΔ + O(γ²). Chains with steps γ, 2γ and perhaps 4γ run on the
    same rows, and the result is 2x̄(γ) − x̄(2γ), or (8/3)x̄(γ) − 2x̄(2γ) + (1/3)x̄(4γ). Each chain is
    averaged uniformly, unless `method` is an `Averaged` that says how.
    """

    chains: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chains not in (2, 3):
            raise ValueError(f"chains must be 2 or 3, not {self.chains!r}")
        if self.rule.remembers:
            raise ValueError(f"{type(self.rule).__name__} has no bias for Richardson to cancel; use it alone")

    @property
    def _chain(self) -> Method:
        return self.method if isinstance(self.method, Averaged) else Averaged(self.method)

    def honours(self, penalty: Penalty) -> bool:
        return False  # at a kink or a wall the bias is not linear in the step

    def check(self, objective: Any, batch_size: int | None, sampling: str) -> None:
        super().check(objective, batch_size, sampling)
        if any(map(callable, [self.lr, *self.rule.schedules])):
            raise ValueError("Richardson cancels the bias of a constant step; give lr as a number, or use Averaged")

    def derived_lr(self, smoothness: Any) -> Any:
        lr = super().derived_lr(smoothness)
        is_limit = self.rule.is_proportional and not callable(lr)
        return lr / 2 ** (self.chains - 1) if is_limit else lr  # the longest chain must be stable too

    def initial_state(self, x: Leaves) -> State:
        state = self._chain.initial_state(x)
        state.pop("spread", None)
        return {"chains": [state] * int(self.chains)}

    def next_state(self, state: State, oracle: Oracle, clock: Clock) -> State:
        clocks = [clock._replace(lr=2**i * clock.lr, next_lr=2**i * clock.next_lr) for i in range(int(self.chains))]
        return {"chains": [self._chain.next_state(chain, oracle, own) for chain, own in zip(state["chains"], clocks)]}

    def iterate(self, state: State) -> Leaves:
        return self._chain.iterate(state["chains"][0])

    def answer(self, state: State) -> Leaves:
        factors = (2, -1) if self.chains == 2 else (8 / 3, -2, 1 / 3)
        means = zip(*(self._chain.answer(chain) for chain in state["chains"]))
        return [sum(factor * mean for factor, mean in zip(factors, leaf)) for leaf in means]


@dataclass(frozen=True)
class LocalSGD(Wrapper):
    """Run `method` on every chunk of a Dask array side by side, and average after each `local_steps` (Stich, 2019).

    One step of `minimize` is one such round. The whole state is averaged, momentum and moments too, and a chunk
    counts by the weight of its rows. A schedule sees the number of local steps. Other data is a single chunk.

    >>> import dask.array as da
    >>> import optim
    >>> problem = optim.FiniteSum(lambda m, y: (m - y) ** 2 / 2, da.from_array([0.0, 0.0, 0.0, 8.0], chunks=3))
    >>> float(optim.minimize(problem, 0.0, LocalSGD(SGD(0.5), local_steps=2), steps=1).x)  # ¾ of 0 and ¼ of 6
    1.5
    """

    local_steps: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        as_count("local_steps", self.local_steps)
        if local_steps(self.method):
            raise ValueError("LocalSGD cannot wrap another LocalSGD")
        if self.rule.keeps_table or self.rule.default_batch is None:
            raise ValueError(
                "LocalSGD wraps a sampling method that stores nothing for each row, such as SGD, Adam or SVRG, "
                f"not {type(self.rule).__name__}"
            )
        if getattr(self.rule, "epoch_length", None) is not None:
            raise ValueError("under LocalSGD, SVRG renews its anchor every round; drop epoch_length")

    def check(self, objective: Any, batch_size: int | None, sampling: str) -> None:
        if not isinstance(objective.problem.rows, Table):
            raise ValueError("LocalSGD shares out a fixed set of rows, so it needs a FiniteSum or a LinearSum")
        super().check(objective, batch_size, sampling)

    def next_state(self, state: State, oracle: Oracle, clock: Clock) -> State:
        return self.method.next_state(state, oracle, clock)


def local_steps(method: Any) -> int:
    """The steps in a round if the method is or wraps a `LocalSGD`, and otherwise 0."""
    return next((int(layer.local_steps) for layer in layers(method) if isinstance(layer, LocalSGD)), 0)


@dataclass(frozen=True)
class _Tethered(Inertial):
    """Constant inertia, and a pull of strength `reg` back to the start."""

    lr: LearningRate
    momentum: float
    reg: float
    default_batch: ClassVar[int | None] = 1

    def init(self, x: Tensor) -> Any:
        return {"x": x, "origin": x}

    def update(self, x: Tensor, g: Tensor, state: Any, lr: Tensor, k: Tensor) -> tuple[Tensor, Any]:
        return x - lr * (g + number(self.reg) * (x - state["origin"])), state

    def inertia(self, lr: Any, k: Any) -> Any:
        return self.momentum


@dataclass(frozen=True)
class AveragedAccelerated(Method):
    """Averaged accelerated SGD, for least squares with additive noise (Dieuleveut, Flammarion and Bach, 2017).

    θₙ = ν − γG(ν) − γλ(ν − θ₀) and ν = θₙ + δ(θₙ − θₙ₋₁), where δ is `momentum` and λ is `reg`. It returns the
    mean of θ₀, …, θₙ, which forgets the start as 1/n² and averages the noise out as 1/n.
    """

    lr: LearningRate = None
    momentum: float = 1
    reg: float = 0
    default_batch: ClassVar[int] = 1

    def __post_init__(self) -> None:
        check_number("momentum", self.momentum)
        check_number("reg", self.reg)
        if self.momentum > 1:
            raise ValueError(f"momentum must be at most 1, not {self.momentum}")
        self.rule.__post_init__()

    @property
    def rule(self) -> Rule:
        return _Tethered(self.lr, self.momentum, self.reg)

    def with_lr(self, lr: LearningRate) -> Self:
        return replace(self, lr=lr)

    def honours(self, penalty: Penalty) -> bool:
        return False

    def check(self, objective: Any, batch_size: int | None, sampling: str) -> None:
        problem = objective.problem
        is_sampled = isinstance(problem.rows, Table) and (sampling == "replace" or batch_size != problem.n)
        if is_sampled and problem.global_constants() is not None:
            raise ValueError(
                "AveragedAccelerated needs additive noise. The noise of a sampled row grows with the distance to the "
                "optimum, and with momentum that diverges; use Averaged(SGD()), or a loss built on the exact covariance"
            )

    def initial_state(self, x: Leaves) -> State:
        state = Averaged(self.rule).initial_state(x)
        state.pop("spread", None)
        return state

    def next_state(self, state: State, oracle: Oracle, clock: Clock) -> State:
        return Averaged(self.rule).next_state(state, oracle, clock)

    def iterate(self, state: State) -> Leaves:
        return self.rule.iterate(state["inner"])

    def answer(self, state: State) -> Leaves:
        return state["mean"]


def layers(method: Method) -> list[Method]:
    """The method and all that it wraps, outermost first."""
    return [method, *layers(method.method)] if isinstance(method, Wrapper) else [method]
