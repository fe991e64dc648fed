"""The base of the methods that use all the rows, and try several points for each step.

A search is `init`, and then `step` and `terminate` in turns, on a `SearchState`. A method only says how to `start` and
to `move`. When a search has stalled, and whether it has converged, is decided here for all of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic

import numpy as np

from optim.methods.search import stopping
from optim.methods.search.control import NO, NONE, ONE, YES, ZERO, Array, Count, Flag, Number, branch, choose, loop
from optim.methods.search.flat import FlatObjective
from optim.methods.search.state import (
    CONVERGED,
    DETOUR,
    DIVERGED,
    MOVED,
    RETRY,
    RUNNING,
    SOLVED,
    STALLED,
    STUCK,
    Iterate,
    Memory,
    Move,
    Progress,
    SearchState,
    rounding,
)
from optim.methods.search.stopping import Model, Tolerance
from optim.penalties import Penalty

if TYPE_CHECKING:  # problems import the methods, to name their defaults
    from optim.problems.objective import Objective

ENDLESS = 2**62  # the patience of a method that goes uphill on purpose
_BOTTOMLESS = -1e200  # a line search that gets this low would go on until f overflows
_RECORD = 0.9  # of the norm: a smaller gain is no progress
_MOST_RESCUES = 8


@dataclass(frozen=True)
class SearchMethod(ABC, Generic[Memory]):
    """A full-batch method. All that it remembers is in its state, and no call changes the state that it is given."""

    patience: ClassVar[int]  # how many steps in a row may fail to improve on the best value and the best gradient
    is_traceable: ClassVar[bool] = False  # whether it is written in the loops and branches of control.py
    ends_by_itself: ClassVar[bool] = False  # whether it says when it has SOLVED the problem, whatever the gradient
    leaves_saddles: ClassVar[bool] = False  # also where the user's tolerance is met

    def check(self, objective: "Objective", batch_size: int | None, sampling: str) -> None:
        """Refuse a call in which the method would go wrong."""
        name, kind = type(self).__name__, type(objective.problem).__name__
        if not objective.problem.is_exact:
            raise ValueError(f"{name} needs exact values and gradients; on a {kind} use SGD or Adam")
        if batch_size is not None:
            raise ValueError(f"{name} uses all rows at every step, so it takes no batch_size; use SAGA, SGD or Adam")

    def honours(self, penalty: Penalty) -> bool:
        """Whether it leads to the optimum under this non-smooth penalty."""
        return False

    @abstractmethod
    def start(self, objective: Any, x: Array) -> tuple[Iterate, Memory]:
        """The objective at x, which may not be finite, and the method's first memory."""

    @abstractmethod
    def move(self, objective: Any, state: SearchState[Memory]) -> Move[Memory]:
        """One attempt at a better point."""

    def own_norm(self, memory: Memory) -> Number | float | None:
        """The Newton decrement √(gᵀH⁻¹g), if `tol` is to bound that and not the norm of the gradient."""
        return None

    def predicted_decrease(self, objective: Any, state: SearchState[Memory]) -> Number | float | None:
        """What its second-order model promises, if it has one and the objective is convex. No other is then formed."""
        return None

    def model(self, objective: FlatObjective, state: SearchState[Memory]) -> Model:
        """The second-order model by which convergence is judged."""
        if (decrease := self.predicted_decrease(objective, state)) is not None:
            nothing = np.zeros(objective.size)
            return Model(np.float64(decrease), nothing, nothing, YES, NO, nothing)
        return stopping.second_order_model(objective, state.at, state.progress.first, state.progress.steps)

    def saved(self, memory: Memory) -> Any:
        """The memory as a tree for `mg.save`."""
        return memory

    @abstractmethod
    def restored(self, objective: Any, saved: Any) -> Memory:
        """The memory from what `mg.load` makes of that tree, in which named tuples have lost their classes."""

    @np.errstate(all="ignore")
    def init(self, objective: FlatObjective, x: Array, past: Progress | None = None) -> SearchState[Memory]:
        """The state at x, with nothing in its memory. It may go on from a search that has a `past`."""
        at, memory = self.start(objective, x)
        first = at._replace(value=at.value + objective.kink(at.x))
        progress = Progress.at_start(first, self._norm(objective, at, memory))
        if past is not None:
            progress = progress._replace(first=past.first, steps=past.steps, rescues=past.rescues)
        return SearchState(at, memory, progress, RUNNING)

    @np.errstate(all="ignore")  # trial points may overflow; the methods back off from them
    def step(self, objective: FlatObjective, state: SearchState[Memory]) -> SearchState[Memory]:
        """The state after one attempt at a better point. Only one that finds it counts among the steps."""
        past = state.progress
        take_detour = lambda: self.init(objective, past.detour, past._replace(steps=past.steps + 1))
        return branch(past.outcome == DETOUR, take_detour, lambda: self._attempt(objective, state))

    @np.errstate(all="ignore")
    def search(
        self,
        objective: FlatObjective,
        state: SearchState[Memory],
        tol: Tolerance,
        stop: Count | int,
        record: Callable[[SearchState[Memory]], None] = lambda state: None,
    ) -> SearchState[Memory]:
        """The state at the end of the search, or at the step `stop`. `record` sees each one on the way."""

        def judge_and_step(carry: tuple[SearchState[Memory], Flag]) -> tuple[SearchState[Memory], Flag]:
            state = self.terminate(objective, carry[0], tol)
            record(state)
            goes_on = (state.status == RUNNING) & (state.progress.steps < stop)
            return branch(goes_on, lambda: self.step(objective, state), lambda: state), goes_on

        return loop(lambda carry: carry[1], judge_and_step, (state, YES))[0]

    def _attempt(self, objective: FlatObjective, state: SearchState[Memory]) -> SearchState[Memory]:
        at, memory, outcome = self.move(objective, state)
        has_moved = (outcome == MOVED) | ((outcome == SOLVED) & (at.x != state.at.x).any())
        norm = self._norm(objective, at, memory)
        progress = choose(has_moved, _after_step(objective, state, at, norm), state.progress)
        state = SearchState(at, memory, progress._replace(outcome=outcome, norm=norm), RUNNING)

        is_stalling = (outcome == STUCK) | ((outcome == MOVED) & (state.tries_left(self.patience) < 0))
        noise, outcome = branch(is_stalling, lambda: _stall(objective, state), lambda: (progress.noise, outcome))
        return state._replace(progress=state.progress._replace(noise=noise, outcome=outcome))

    @np.errstate(all="ignore")
    def terminate(self, objective: FlatObjective, state: SearchState[Memory], tol: Tolerance) -> SearchState[Memory]:
        """The state with its status. On a saddle, or stalled short of the minimum, it gets a detour instead."""
        at, progress = state.at, state.progress
        is_lost = ~at.is_finite() | (at.value < _BOTTOMLESS)
        has_ended = progress.outcome >= STUCK
        is_solved = progress.outcome == SOLVED
        is_small = (progress.norm <= tol.norm) & (tol.norm > 0) & (progress.outcome != DETOUR)

        if not tol.is_literal:
            is_due = NO if self.ends_by_itself else is_small & (progress.norm <= progress.next_test)
            is_sure, is_in_doubt = is_solved, (has_ended | is_due) & ~is_solved
        elif self.own_norm(state.memory) is not None:  # a decrement that is down to rounding meets any tolerance
            is_sure = is_small | (is_solved & (tol.norm > 0))
            is_in_doubt = has_ended & ~is_sure & (tol.norm > 0)
        else:
            is_sure, is_in_doubt = is_small, is_small if self.leaves_saddles else NO

        status = choose(is_lost, DIVERGED, choose(is_sure, CONVERGED, choose(has_ended, STALLED, RUNNING)))
        if is_in_doubt is not NO:
            examine = lambda: self._examine(objective.uncounted(), state, tol)
            status, progress = branch(is_in_doubt & ~is_lost, examine, lambda: (status, progress))
        return SearchState(at, state.memory, progress, status)

    def _examine(self, objective: FlatObjective, state: SearchState[Memory], tol: Tolerance) -> tuple[Count, Progress]:
        """The status by the second-order model, and the progress with any detour that the model leads to."""
        at, progress, first = state.at, state.progress, state.progress.first
        model = self.model(objective, state)
        has_ended = progress.outcome >= STUCK
        has_own_model = self.predicted_decrease(objective, state) is not None
        is_small = has_own_model or progress.norm <= tol.norm
        level = stopping.negligible(objective, at, progress, model.curvatures, is_small)
        last_level = stopping.negligible(objective, at, progress, model.curvatures, is_small, has_ended)
        if tol.is_literal and not has_own_model:  # the tolerance is met, and only a saddle is in question
            model = model._replace(decrease=ZERO)

        is_level = model.decrease <= level
        is_unbounded = has_ended & ~model.is_definite & stopping.is_far_down(objective, at, first)
        can_rescue = stopping.affords_hessian(objective) and not has_own_model
        may_rescue = has_ended & (progress.rescues < _MOST_RESCUES) & can_rescue
        look_down = lambda: stopping.way_down(objective, at, first, model, level)
        is_steep = NO if has_own_model else has_ended & is_level & (progress.norm > tol.norm) & objective.is_separable
        look_aside = lambda: branch(
            is_steep, lambda: stopping.steepest_way_down(objective, at, level), lambda: (at.x, NO)
        )
        lower, is_lower = branch(choose(is_level, model.is_concave, may_rescue), look_down, look_aside)

        is_minimum = model.decrease <= last_level
        if not has_own_model:
            is_minimum = is_minimum | (has_ended & stopping.is_step_lost(objective, at, first, model))
        status = choose(is_lower, RUNNING, choose(is_minimum, CONVERGED, choose(has_ended, STALLED, RUNNING)))
        # The promise falls with the square of the gradient, which tells when it is worth looking again.
        fall = np.minimum(np.maximum(np.sqrt(level / model.decrease), objective.eps**0.25), 0.5)
        waiting = progress._replace(next_test=choose(is_minimum, progress.next_test, fall * progress.norm))
        leaving = progress._replace(outcome=DETOUR, detour=lower, rescues=progress.rescues + ~is_level)
        return choose(is_unbounded, DIVERGED, status), choose(is_lower, leaving, waiting)

    def _norm(self, objective: FlatObjective, at: Iterate, memory: Memory) -> Number:
        own = self.own_norm(memory)
        return objective.grad_norm(at.x, at.grad) if own is None else np.float64(own)


def _after_step(objective: FlatObjective, state: SearchState[Any], at: Iterate, norm: Number) -> Progress:
    """Count the steps since the last record. Near a minimum only the gradient can still set one."""
    old = state.progress
    noise = old.noise * choose(abs(at.value) < abs(state.at.value), abs(at.value / state.at.value), ONE)
    value = at.value + objective.kink(at.x)
    is_lowest = value < old.best_value - rounding(objective, at, noise)
    is_record = is_lowest | (norm < _RECORD * old.best_norm)
    idle: Count = choose(is_record, NONE, old.idle + 1)
    return old._replace(
        steps=old.steps + 1,
        norm=norm,
        best_value=choose(is_lowest, value, old.best_value),
        best_norm=choose(is_record, norm, old.best_norm),
        idle=idle,
        noise=noise,
        steep_value=choose(norm > stopping.default_tol(objective.eps), value, old.steep_value),
    )


def _stall(objective: FlatObjective, state: SearchState[Any]) -> tuple[Number, Count]:
    """The noise in the value, and the outcome. If the noise is news, a move that failed is tried again."""
    old = state.progress
    noise = stopping.measure_noise(objective, state.at, old.first)
    is_news = (old.outcome == STUCK) & (noise > 2 * old.noise)
    return np.maximum(noise, old.noise), choose(is_news, RETRY, STUCK)
