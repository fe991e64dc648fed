"""Two ways to take a `Step` many times: a Python loop and a compiled one. sparse.py has a third.

Each keeps the state in NumPy buffers that are written in place, and writes them only inside `commit(steps)`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property, partial

import numpy as np

import minigrad as mg
from minigrad import Tensor, extend
from optim.data.sources import Draws
from optim.leaves import to_numpy
from optim.methods.first_order.base import State
from optim.run.step import Fixed, Step

Commit = Callable[[int], AbstractContextManager[None]]  # gives a block in which so many steps count as taken


class Eager:
    """The Python loop, and the base of the others."""

    gathers = False  # whether its draws must bring the rows along, where they cannot be read in place
    is_lazy = False  # whether reading `state` costs work

    def __init__(self, step: Step, state: State) -> None:
        self.step = step
        self._state = state

    @property
    def state(self) -> State:
        return self._state

    @cached_property
    def buffers(self) -> list[np.ndarray]:
        """The arrays of the state, without the tables."""
        return extend.flatten(self._state | {"table": []})[0]

    def take(self, draws: Draws, commit: Commit) -> None:
        tables, fixed = self.state["table"], self.step.fixed
        buffers, structure = extend.flatten(self.state | {"table": []})
        arrays, entries = extend.flatten(draws)
        with np.errstate(all="ignore"), mg.no_grad():
            for draw in map(entries.build, zip(*arrays)):
                drawn = [table[draw["rows"]] for table in tables]
                new = self.step(structure.build(map(Tensor, buffers)) | {"table": drawn}, draw, fixed)
                with commit(1):
                    for table, rows in zip(tables, new["table"]):
                        table[draw["rows"]] = to_numpy(rows)
                    for buffer, leaf in zip(buffers, extend.flatten(new | {"table": []})[0]):
                        buffer[...] = to_numpy(leaf)

    def retrace(self) -> None:
        """Take in what the functions reach now."""

    def reload(self, own: list[np.ndarray] | None = None) -> None:
        """Told that `state` has been written from outside. `own` is what `own_form` once gave."""

    def own_form(self) -> list[np.ndarray] | None:
        """What it holds beside `state`, and needs in order to go on with the same bits."""


class Compiled(Eager):
    """The gradient, the update and the loop around them in machine code. `draws` is an example of what it will take."""

    gathers = True

    def __init__(self, step: Step, state: State, draws: Draws, strict: bool) -> None:
        super().__init__(step, state)
        self.strict = strict
        self._compile_for(draws)

    def _compile_for(self, draws: Draws) -> None:
        self.loop = extend.Loop(partial(_iteration, self.step), self._state, draws, self.step.fixed, strict=self.strict)
        self.shapes = _batch_shapes(draws)
        self._state = self.loop.state
        vars(self).pop("buffers", None)

    def take(self, draws: Draws, commit: Commit) -> None:
        if (shapes := _batch_shapes(draws)) != self.shapes:
            if shapes[0][0] != self.step.source.batch_size:  # a stream's short batch
                return super().take(draws, commit)
            self._compile_for(draws)
        with commit(len(draws["k"])):
            self.loop.run(draws)

    def retrace(self) -> None:
        self.loop.retrace()


def _iteration(step: Step, state: State, draw: Draws, fixed: Fixed) -> State:
    """The step sees only the drawn rows of a table, so that it costs the same however many there are."""
    new = step(state | {"table": [table[draw["rows"]] for table in state["table"]]}, draw, fixed)
    return new | {"table": [old.at[draw["rows"]].set(rows) for old, rows in zip(state["table"], new["table"])]}


def _batch_shapes(draws: Draws) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in draws.get("batch", ())]
