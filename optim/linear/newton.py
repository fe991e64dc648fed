"""The outer loop: minimize a quadratic model of the loss plus the penalty, search along that line, and go on.

A model's curvature is kept for as long as it serves. The Hessian is formed anew at each step where that is cheap, and
otherwise once the steps since the last one have cost as much as a new one would.
"""

import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optim.linear import lasso, quasi_newton
from optim.linear.active_set import l1_change
from optim.linear.lasso import MAX_SIZE, WorkingSet
from optim.linear.passes import Passes
from optim.linear.quasi_newton import Aim, Diagonal, Factor, Inverse, Pairs
from optim.methods.search.line_search import DECREASE, TRIALS, wolfe_search
from optim.methods.search.state import MOVED, RETRY, STUCK, Iterate, Move, evaluate

# The price of a Hessian is in gradients.
_FREE = 2  # up to this price, every step has a new one
_CHEAP = 15  # and up to this, the first step has one
_CHEAP_FOR_GOOD = 30  # the same in least squares, where it is the only one
_SLOW = 0.2  # a step that leaves more than this share of the decrement may need a better curvature
_PAIRS = 10  # that L-BFGS keeps
_FIRST_DAMPING, _LEAST_DAMPING = 1e-2, 1e-10  # as shares of the loss's greatest curvature
_MOST_PRODUCTS = 500  # of conjugate gradients in one step
_NO_COLUMNS = np.arange(0)


class Memory(NamedTuple):
    """What the loop knows at a point, besides the value and the gradient."""

    curvature: Inverse | WorkingSet
    aim: Aim
    pairs: Pairs = ()
    steps: int = 0
    age: int = 0  # the steps since the curvature was measured
    spent: int = 0  # the passes since a Hessian was formed
    damping: float = 0.0


class Solver:
    """Minimizes the mean loss + l2/2·‖w‖² + Σ l1·|x|, where `l1` has an entry for each of x's.

    Inner solvers work until the decrement would be below `tol`. With `by_sweeps`, they are coordinate descent.
    """

    eps = float(np.finfo(float).eps)

    def __init__(self, passes: Passes, l1: np.ndarray, l2: float, tol: float = 0.0, by_sweeps: bool = False) -> None:
        self.passes, self.tol, self.by_sweeps = passes, tol, by_sweeps
        self.coefficients = passes.d * passes.k  # the entries of x that come before the intercept
        stated = passes.loss.stated
        self.is_strictly_convex = stated is not None and stated.strictly_convex
        self.usual_curvature = passes.loss.greatest_curvature or 1.0
        self.penalize(l1, l2)

    def penalize(self, l1: np.ndarray, l2: float) -> None:
        self.l1, self.l2, self.has_l1 = l1, l2, bool(l1.any())
        self.ridge = np.zeros(self.passes.size)
        self.ridge[: self.coefficients] = l2

    def value_and_grad(self, x: np.ndarray) -> tuple[np.float64, np.ndarray]:
        """Of the smooth part."""
        value, grad = self.passes.value_and_grad(x)
        if not self.l2:
            return value, grad
        pull = self.ridge * x
        return value + pull @ x / 2, grad + pull

    def start(self, x: np.ndarray, damping: float | None = None) -> tuple[Iterate, Memory]:
        passes = self.passes
        if passes.is_softmax and not self.has_l1:
            # Adding a number to every class changes no probability, so the optimum is where the classes sum to 0.
            by_class = x.reshape(-1, passes.k)
            x = (by_class - by_class.mean(axis=1, keepdims=True)).ravel()
        at = Iterate(x, *self.value_and_grad(x))
        if damping is None:
            damping = 0.0 if self.is_strictly_convex else _FIRST_DAMPING
        memory = Memory(Diagonal(x[:0], x[:0]), Aim(x, math.nan), damping=damping)
        if not (math.isfinite(at.value) and np.isfinite(at.grad).all()):
            return at, memory
        price, cheap = self._price(at), _CHEAP_FOR_GOOD if passes.is_quadratic else _CHEAP
        return at, self.renewed(at, memory, whole=price <= cheap or (price < np.inf and self._is_wide))

    def descend(self, at: Iterate, memory: Memory, most: int) -> Iterator[tuple[Iterate, Memory]]:
        """This point and those of further steps, until the decrement is below `tol` or no step helps."""
        yield at, memory
        for _ in range(most):
            if not memory.aim.decrement > self.tol:
                return
            at, memory, outcome = self.move(at, memory)
            if outcome == STUCK:
                return
            yield at, memory

    def solve(self, at: Iterate, memory: Memory, most: int) -> tuple[Iterate, Memory]:
        """The last of those."""
        return deque(self.descend(at, memory, most), maxlen=1)[0]

    def has_converged(self, at: Iterate, memory: Memory) -> bool:
        """Whether the decrement is below `tol`, or the model promises no more than rounding."""
        decrement = memory.aim.decrement
        return decrement <= self.tol or decrement**2 <= self.eps**0.75 * abs(at.value)

    def move(self, at: Iterate, memory: Memory) -> Move:
        """One step."""
        passes, before = self.passes, memory
        direction, products = memory.aim.direction, 0
        if passes.is_quadratic and not (self.has_l1 or self._has_hessian(memory)):
            assert isinstance(memory.curvature, Inverse)
            decrement = memory.aim.decrement
            goal = min(max(0.7 * self.tol, self.eps**0.75 * decrement), 0.1 * decrement)
            most = min(max(self._price(at) - memory.spent, 1), _MOST_PRODUCTS)
            direction, products = quasi_newton.conjugate_gradients(
                passes, self.ridge, memory.curvature, at.grad, goal, most
            )
        t, moved = self._search(at, direction, memory)
        if t == 0:
            return Move(at, memory, STUCK) if self._is_best(at, memory) else Move(at, self.best(at, memory), RETRY)

        pairs = () if products else (*memory.pairs, (moved.x - at.x, moved.grad - at.grad))[-_PAIRS:]
        # Where few rows are curved, as far out in Huber's loss, steps are too long. Damping shortens them.
        least = 0.0 if t == 1 and self.is_strictly_convex else _LEAST_DAMPING
        damping = min(max(memory.damping / t / 10, least), 1.0)
        spent = memory.spent + 1 + products
        memory = Memory(memory.curvature, memory.aim, pairs, memory.steps + 1, memory.age + 1, spent, damping)
        memory = self._reviewed(moved, memory, was_cut=t < 1)

        is_idle = memory.aim.decrement > 0.9 * before.aim.decrement
        if is_idle and self._has_hessian(before) and self._is_best(at, before) and self.has_converged(at, before):
            return Move(at, before, STUCK)  # all that is left is rounding
        return Move(moved, memory, MOVED)

    # The line search

    def _search(self, at: Iterate, direction: np.ndarray, memory: Memory) -> tuple[float, Iterate]:
        """The length of a step that helps, or 0, and where it leads."""
        if memory.aim.is_straight:  # the model gives no length, so go to the lowest point
            return wolfe_search(self, at, direction, flatter=1e-3)
        stops_at_zero = self.has_l1 and isinstance(memory.curvature, Diagonal)
        t = 1.0
        for _ in range(TRIALS):
            x = at.x + t * direction
            if stops_at_zero:  # a diagonal model knows of no other signs
                x[(self.l1 > 0) & (x * at.x < 0)] = 0
            move = x - at.x
            # The smooth part and the penalty together must fall by a share of what their slopes promise.
            penalty = l1_change(at.x, move, self.l1) if self.has_l1 else 0.0
            promised = at.grad @ move + penalty
            if promised < 0:
                trial = evaluate(self, x)
                rise = trial.value - at.value
                if abs(rise + penalty) <= self.eps**0.5 * abs(at.value):  # the slopes outlast the value's rounding
                    rise = (at.grad + trial.grad) @ move / 2
                if rise + penalty <= DECREASE * promised:
                    return t, trial
            elif not stops_at_zero:
                break
            t /= 2
        return 0.0, at

    # The model

    def aimed(self, at: Iterate, memory: Memory) -> Memory:
        """The memory with the inner solver's answer at this point."""
        curvature = memory.curvature
        if isinstance(curvature, WorkingSet):
            return self._aimed_on_working_set(at, memory, curvature)
        if self.has_l1:
            assert isinstance(curvature, Diagonal)
            return memory._replace(aim=quasi_newton.aim_in_orthant(curvature, memory.pairs, at.x, at.grad, self.l1))
        aim = quasi_newton.aim(curvature, memory.pairs, at.grad)
        if isinstance(curvature, Factor) and curvature.flat.size:
            aim = quasi_newton.along_flat(aim, curvature.flat, *at, self.coefficients)
        return memory._replace(aim=aim)

    def _aimed_on_working_set(self, at: Iterate, memory: Memory, model: WorkingSet) -> Memory:
        passes, aim = self.passes, None
        while True:
            joining = lasso.newcomers(passes, model.columns, at.x, at.grad, self.l1)
            if joining.size:
                if not self.by_sweeps and (model.columns.size + joining.size) * passes.k > MAX_SIZE:
                    return self.renewed(at, memory, whole=False)
                model = lasso.extended(passes, model, joining, self.by_sweeps)
            elif aim is not None:
                break
            aim = lasso.aim(passes, model, at.x, at.grad, self.l1, self.l2, self.tol if self.by_sweeps else None)
            if aim.decrement > self.tol or not joining.size:  # else there may be others that are yet to join
                break
        return memory._replace(curvature=model, aim=aim)

    def _reviewed(self, at: Iterate, memory: Memory, was_cut: bool) -> Memory:
        """The memory for a new point, with a new curvature if that is worth its price."""
        passes, before = self.passes, memory.aim
        if passes.is_quadratic and self._has_hessian(memory):
            return self.aimed(at, memory)
        price = self._price(at)
        is_nearly_there = before.decrement**2 <= self.tol * abs(at.value) ** 0.5  # convergence is quadratic
        if (price <= _FREE and not is_nearly_there) or before.is_straight or (was_cut and self.by_sweeps):
            return self.renewed(at, memory, whole=True)
        memory = self.aimed(at, memory)
        if memory.aim.decrement <= max(_SLOW * before.decrement, self.tol):
            return memory
        if self.by_sweeps or memory.spent >= price:
            return self.renewed(at, memory, whole=True)
        # D settles as the run converges, so a cheap curvature is measured again ever more rarely.
        is_stale = memory.age >= max(5, 0.7 * memory.steps) or passes.is_quadratic
        return self.renewed(at, memory, whole=False) if is_stale and not self._has_hessian(memory) else memory

    def renewed(self, at: Iterate, memory: Memory, whole: bool) -> Memory:
        """The memory with the curvature at this point: the `whole` Hessian, or else a pooled one or its diagonal."""
        passes, x = self.passes, at.x
        curvature: Inverse | WorkingSet | None = None
        if self.by_sweeps or (whole and self.has_l1):
            columns = lasso.newcomers(passes, _NO_COLUMNS, x, at.grad, self.l1)
            curvature = lasso.working_set(passes, x, columns, memory.damping * self.usual_curvature, self.by_sweeps)
        elif not whole and self._may_pool(memory):
            curvature = quasi_newton.pool(passes, x, self.l2)
            whole = curvature is None and self._price(at) < np.inf  # of many optima, the Hessian finds the shortest
        if curvature is None and whole:
            curvature = quasi_newton.factorize(passes, x, self.ridge)
        if curvature is None:
            curvature = quasi_newton.measure_diagonal(passes, x, self.l2, self.has_l1)
        pairs, spent = ((), 0) if whole else (memory.pairs, memory.spent)
        return self.aimed(at, Memory(curvature, memory.aim, pairs, memory.steps, 0, spent, memory.damping))

    def best(self, at: Iterate, memory: Memory) -> Memory:
        """The memory with the best curvature that can be had, as a last try."""
        return self.renewed(at, memory._replace(pairs=()), whole=self._price(at) < np.inf)

    def _is_best(self, at: Iterate, memory: Memory) -> bool:
        if self._has_hessian(memory):
            return memory.age == 0 or self.passes.is_quadratic
        return memory.age == 0 and not memory.pairs and self._price(at) == np.inf

    @staticmethod
    def _has_hessian(memory: Memory) -> bool:
        return isinstance(memory.curvature, Factor | WorkingSet)

    # What a curvature costs

    @property
    def _is_wide(self) -> bool:
        """Whether this is a lasso on few rows: its optimum has few nonzeros, and first-order steps find them slowly."""
        return self.has_l1 and self.passes.n < self.passes.d and 2 * self.passes.n <= MAX_SIZE

    def _price(self, at: Iterate) -> float:
        """About how many gradients cost as much as forming a Hessian and solving with it."""
        passes, k, columns = self.passes, self.passes.k, self.passes.d
        if self.has_l1 and self.coefficients > lasso.FEW:
            columns = lasso.newcomers(passes, _NO_COLUMNS, at.x, at.grad, self.l1).size
            if not self._is_wide:  # then most of those that are waiting will join
                is_free = (at.x != 0) | (np.abs(at.grad) >= self.l1)
                columns = max(columns, np.count_nonzero(is_free[: self.coefficients].reshape(-1, k).any(axis=1)))
        if columns * k > MAX_SIZE:
            return np.inf
        solving = (columns * k) ** 3 / (4 if self.has_l1 else 20)
        return (k * (k + 1) / 2 * passes.products_time(columns) + solving) / passes.gradient_time() + (k > 1) * k

    def _may_pool(self, memory: Memory) -> bool:
        """Whether there are several outputs, and a Hessian that they share is cheap or has been paid for."""
        passes = self.passes
        if passes.k == 1 or self.has_l1 or passes.d > MAX_SIZE:
            return False
        time = passes.products_time(passes.d) + passes.d**3 / 4
        return time <= max(_CHEAP, memory.spent) * passes.gradient_time()
