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
_SEVERAL = ("batch", "noise")  # the draws that are several arrays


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
        """The arrays of the state."""
        return extend.flatten(self._state)[0]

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
        arrays, names = _flat(draws)
        iteration = partial(_iteration, self.step, names)
        self.loop = extend.Loop(iteration, self._state, arrays, self.step.fixed, strict=self.strict, copy=False)
        self.buffers = self.loop.buffers
        self.shapes = _batch_shapes(draws)

    def take(self, draws: Draws, commit: Commit) -> None:
        if (shapes := _batch_shapes(draws)) != self.shapes:
            if shapes[0][0] != self.step.source.batch_size:  # a stream's short batch
                return super().take(draws, commit)
            self._compile_for(draws)
        elif self.step.source.runs_users_code:
            self.retrace()
        with commit(len(draws["k"])):
            self.loop.run(_flat(draws)[0])

    def retrace(self) -> None:
        self.loop.retrace()


def _flat(draws: Draws) -> tuple[list[np.ndarray], list[str]]:
    """The arrays of some draws, each with its name. Those of a batch or of noise share one."""
    named = [(name, array) for name, part in draws.items() for array in (part if name in _SEVERAL else [part])]
    return [array for _, array in named], [name for name, _ in named]


def _iteration(step: Step, names: list[str], state: State, arrays: list[Tensor], fixed: Fixed) -> State:
    """The step sees only the drawn rows of a table, so that it costs the same however many there are."""
    draw: Draws = {}
    for name, array in zip(names, arrays):
        draw[name] = (*draw.get(name, ()), array) if name in _SEVERAL else array
    new = step(state | {"table": [table[draw["rows"]] for table in state["table"]]}, draw, fixed)
    return new | {"table": [old.at[draw["rows"]].set(rows) for old, rows in zip(state["table"], new["table"])]}


def _batch_shapes(draws: Draws) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in draws.get("batch", ())]
