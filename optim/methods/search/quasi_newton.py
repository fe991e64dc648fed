"""Quasi-Newton methods: Newton's direction, estimated from how the gradient has changed."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from optim.methods.search import box
from optim.methods.search.base import SearchMethod
from optim.methods.search.control import NO, ONE, YES, Array, Flag, Number, branch, choose, norm
from optim.methods.search.flat import FlatObjective
from optim.methods.search.hessian import update_diagonal
from optim.methods.search.line_search import wolfe_search
from optim.methods.search.state import MOVED, RETRY, STUCK, Iterate, Move, SearchState
from optim.penalties import Penalty

if TYPE_CHECKING:
    from optim.problems.objective import Objective

Inverse = TypeVar("Inverse")  # an estimate of the inverse Hessian

_LAST_TRIES = 5  # a run that is about to stall spends these on a fresh start
_LEAST_MISMATCH = 1e-8  # of yᵀBy·sᵀB⁻¹s/(s·y)² over 1; below it, By is along s and all updates agree
_ROUNDS = 6  # of the search for the model's minimum within bounds


class Estimate(NamedTuple, Generic[Inverse]):
    """The memory of a quasi-Newton method."""

    inverse: Inverse
    units: Array  # of the variables, for a step down the gradient
    is_fresh: Flag  # whether nothing has been learned since they were set


class Pair(NamedTuple):
    """A step s and the change y of the gradient along it, scaled so that s·y = 1. A pair of zeros says nothing."""

    step: Array
    change: Array


@dataclass(frozen=True)
class QuasiNewton(SearchMethod[Estimate[Inverse]]):
    """x ← x − tB∇f(x), with t from a strong Wolfe line search. After each step B is updated so that By = s."""

    patience = 20
    is_traceable = True

    @abstractmethod
    def _diagonal(self, diagonal: Array) -> Inverse:
        """The B that has this diagonal and nothing else."""

    @abstractmethod
    def _newton_step(self, inverse: Inverse, region: box.Region) -> Array:
        """The step that minimizes the model in the region."""

    @abstractmethod
    def _update(self, objective: FlatObjective, memory: Estimate[Inverse], pair: Pair, overshoot: Number) -> Inverse:
        """B once it has learned the pair. `overshoot` is the model's curvature along the step, over the true one."""

    def honours(self, penalty: Penalty) -> bool:
        return penalty.is_box

    def start(self, objective: FlatObjective, x: Array) -> tuple[Iterate, Estimate[Inverse]]:
        return Iterate(x, *objective.value_and_grad(x)), self._afresh(np.ones(objective.size))

    def move(self, objective: FlatObjective, state: SearchState[Estimate[Inverse]]) -> Move[Estimate[Inverse]]:
        at, memory, region = state.at, state.memory, box.region(objective, state.at)
        step = branch(
            memory.is_fresh, lambda: _downhill(region, memory.units), lambda: self._newton_step(memory.inverse, region)
        )
        direction = region.direction(step)
        t, new = wolfe_search(objective, at, direction, state.progress.noise, limits=objective.limits)

        s, y = new.x - at.x, new.grad - at.grad
        curvature = s @ y
        is_misled = ~memory.is_fresh & ((t == 0) | (state.tries_left(self.patience) == _LAST_TRIES))

        def learn() -> Estimate[Inverse]:
            pair = Pair(s / np.sqrt(curvature), y / np.sqrt(curvature))
            return Estimate(self._update(objective, memory, pair, -t * (at.grad @ s) / curvature), memory.units, NO)

        def forget() -> Estimate[Inverse]:
            # After a failure, the sizes that the variables have reached are the best guess at their units.
            return choose(is_misled, self._afresh(np.where(new.x != 0, abs(new.x), 1.0)), memory)

        # A positive curvature keeps B positive definite, and so the next direction downhill.
        learns = (curvature > 0) & (curvature < np.inf) & ~is_misled
        return Move(new, branch(learns, learn, forget), choose(t > 0, MOVED, choose(memory.is_fresh, STUCK, RETRY)))

    def _afresh(self, units: Array) -> Estimate[Inverse]:
        return Estimate(self._diagonal(units**2), units, YES)


def _downhill(region: box.Region, units: Array) -> Array:
    """A step down the gradient, of length 1 in these units."""
    downhill = np.where(region.free(), -region.slope * units, 0.0)
    downhill = downhill / abs(downhill).max()  # so that the norm cannot overflow
    return units * downhill / norm(downhill)


class Recent(NamedTuple):
    """The B of L-BFGS: a diagonal matrix after a BFGS update for each pair, the oldest first."""

    diagonal: Array
    pairs: tuple[Pair, ...]


@dataclass(frozen=True)
class LBFGS(QuasiNewton[Recent]):
    """Limited-memory BFGS with a strong Wolfe line search (Liu and Nocedal, 1989).

    The step is x ← x − tB∇f(x), where B estimates the inverse Hessian from the last `memory` steps s
    and changes of gradient y, so that By = s for the newest. B starts from a diagonal that is learned
    as the run goes, which copes with variables of very different scales. An iteration takes about
    one gradient, and O(memory·d) time and storage. It needs a smooth, deterministic objective.

    Within bounds, the step minimizes the same quadratic model inside the box, as in Byrd, Lu, Nocedal and Zhu (1995).

    >>> import optim
    >>> rosenbrock = lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
    >>> optim.minimize(rosenbrock, np.array([-1.2, 1.0]), optim.LBFGS()).x.round(4)
    array([1., 1.])
    """

    memory: int = 10

    def __post_init__(self) -> None:
        if not isinstance(self.memory, Integral) or self.memory < 1:
            raise ValueError(f"memory must be a positive integer, not {self.memory!r}")

    def _diagonal(self, diagonal: Array) -> Recent:
        nothing = np.zeros(diagonal.shape)
        return Recent(diagonal, (Pair(nothing, nothing),) * self.memory)

    def _newton_step(self, inverse: Recent, region: box.Region) -> Array:
        step = -two_loops(region.slope, inverse.pairs, lambda v: inverse.diagonal * v)
        return region.within(step, lambda: compact_hessian(inverse), _ROUNDS)

    def _update(self, objective: FlatObjective, memory: Estimate[Recent], pair: Pair, overshoot: Number) -> Recent:
        (s, y), old = pair, memory.inverse
        seen = y * (s != 0) if objective.limits else y  # a variable that a bound held shows nothing of its curvature
        return Recent(update_diagonal(old.diagonal, s, seen), (*old.pairs[1:], pair))

    def restored(self, objective: FlatObjective, saved: Any) -> Estimate[Recent]:
        (diagonal, pairs), units, is_fresh = saved
        return Estimate(Recent(diagonal, tuple(Pair(*pair) for pair in pairs)), units, is_fresh)


def two_loops(v: Array, pairs: Sequence[Pair], first: Callable[[Array], Array]) -> Array:
    """Bv, where B is the linear map `first` after a BFGS update for each pair (Nocedal, 1980)."""
    weights = []
    for s, y in reversed(pairs):
        weights.append(s @ v)
        v = v - weights[-1] * y
    v = first(v)
    for s, y in pairs:
        v = v + (weights.pop() - y @ v) * s
    return v


def compact_hessian(inverse: Recent) -> tuple[box.Times, box.Solve]:
    """The inverse of L-BFGS's B, as D⁻¹ − WᵀK⁻¹W with a small K (Byrd, Nocedal and Schnabel, 1994).

    Bounds need this form, since the inverse of one block of a matrix is not that block of its inverse.
    """
    diagonal, identity = inverse.diagonal, np.eye(len(inverse.pairs))
    S, Y = (np.stack(vectors) for vectors in zip(*inverse.pairs))
    later = np.tril(S @ Y.T, -1)
    corner = S / diagonal @ S.T + identity * (S == 0).all(axis=1)  # an unused pair gets a 1, and W ignores it
    K = np.concatenate([np.concatenate([corner, later], 1), np.concatenate([later.T, -identity], 1)])
    W = np.concatenate([S / diagonal, Y])
    inverse_K = _inverse(K)

    def solve(free: Array, v: Array) -> Array:  # by Woodbury's identity
        scaled = W * (diagonal * free)
        return diagonal * free * v + _inverse(K - scaled @ W.T) @ (scaled @ v) @ scaled

    return lambda v: v / diagonal - inverse_K @ (W @ v) @ W, solve


def _inverse(matrix: Array) -> Array:
    """NaN if there is none, which the line search takes as a misleading direction."""
    is_singular = np.linalg.slogdet(matrix)[0] == 0
    return np.linalg.inv(choose(is_singular, np.eye(len(matrix)), matrix)) * choose(is_singular, ONE * np.nan, ONE)


@dataclass(frozen=True)
class BFGS(QuasiNewton[Array]):
    """A dense, self-scaled quasi-Newton method of the BFGS family (SSBroyden in Urbán, Stefanou and Pons, 2025).

    The step is x ← x − tB∇f(x), with a strong Wolfe line search. With the step s and the change of gradient y,

        B ← (B − ByyᵀB/yᵀBy + φ·yᵀBy·vvᵀ)/τ + ssᵀ/sᵀy,   v = s/sᵀy − By/yᵀBy.

    Plain BFGS has φ = τ = 1. It is quick to learn that a step was too long, and slow to learn that it was too short.
    Choosing φ and τ at each step makes up for that, and gives many more digits on ill-conditioned problems such as
    physics-informed networks. A step costs about one gradient and O(d²), or O(d³) while a bound is in the way. It
    takes up to 10,000 parameters.

    >>> import optim
    >>> rosenbrock = lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
    >>> optim.minimize(rosenbrock, np.array([-1.2, 1.0]), optim.BFGS()).x.round(4)
    array([1., 1.])
    """

    most_parameters: ClassVar[int] = 10_000  # the matrix then takes 800 MB

    def check(self, objective: "Objective", batch_size: int | None, sampling: str) -> None:
        super().check(objective, batch_size, sampling)
        if objective.size > self.most_parameters:
            raise ValueError(
                f"BFGS keeps a square matrix, so it takes at most {self.most_parameters} parameters, "
                f"not {objective.size}; use LBFGS()"
            )

    def _diagonal(self, diagonal: Array) -> Array:
        return np.eye(len(diagonal)) * diagonal

    def _newton_step(self, inverse: Array, region: box.Region) -> Array:
        def model() -> tuple[box.Times, box.Solve]:
            scale = 1 / np.sqrt(abs(np.diagonal(inverse)))
            return box.dense(_inverse(box.regularized(inverse * scale * scale[:, None])), scale)

        return region.within(-(inverse @ region.slope), model, _ROUNDS)

    def _update(self, objective: FlatObjective, memory: Estimate[Array], pair: Pair, overshoot: Number) -> Array:
        (s, y), inverse = pair, memory.inverse
        image = inverse @ y
        along_y = y @ image
        # At first B has no size of its own. A step that bounds have bent does not tell its overshoot.
        is_plain = memory.is_fresh | (along_y * overshoot < 1 + _LEAST_MISMATCH) | bool(objective.limits or len(s) == 1)
        plain = choose(memory.is_fresh, along_y, np.minimum(1 / overshoot, 1.0)), ONE
        tau, phi = branch(is_plain, lambda: plain, lambda: _self_scaling(along_y, overshoot, len(s)))
        v = s - image / along_y
        weighted = np.stack([-image / (tau * along_y), phi * along_y / tau * v, s], 1)
        return inverse / tau + weighted @ np.stack([image, v, s])

    def restored(self, objective: FlatObjective, saved: Any) -> Estimate[Array]:
        return Estimate(*saved)


def _self_scaling(h: Number, b: Number, size: int) -> tuple[Number, Number]:
    """τ and φ of the self-scaled Broyden update, from h = yᵀBy and b = sᵀB⁻¹s, where s·y = 1."""
    a = h * b - 1
    least_rho = np.minimum(h * (1 - np.sqrt(a / (1 + a))), 1.0)
    theta = np.maximum((least_rho - 1) / a, np.minimum(1 / least_rho, (1 - b) / b))
    sigma = 1 + theta * a
    rho = np.minimum(1 / b, 1.0)
    root = abs(sigma) ** (1 / min(1 - size, -1))
    tau = choose(theta <= 0, np.minimum(rho * root, sigma), rho * np.minimum(root, 1 / theta))
    phi = (1 - theta) / sigma
    return choose((tau > 0) & np.isfinite(phi), (tau, phi), (rho, ONE))
