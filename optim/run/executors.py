"""Two ways to take a `Step` many times: a Python loop and a compiled one. sparse.py has a third.

Each keeps the state in NumPy buffers that are written in place, and writes them only inside `commit(steps)`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor, extend
from optim.data.sources import Batch, Draws
from optim.leaves import to_numpy
from optim.methods.first_order.base import State
from optim.run import reuse
from optim.run.step import Step

Commit = Callable[[int], Any]  # gives a context in which so many steps count as taken


class Eager:
    """The Python loop, and the base of the others."""

    gathers = False  # whether its draws must bring the rows along, where they cannot be read in place
    is_lazy = False  # whether reading `state` costs work

    def __init__(self, step: Step, state: State) -> None:
        self.step, self._state = step, state
        self.buffers, self.structure = extend.flatten(state | {"table": []})

    @property
    def state(self) -> State:
        return self._state

    def take(self, draws: Draws, commit: Commit) -> None:
        tables, (arrays, entries) = self.state["table"], extend.flatten(draws)
        with np.errstate(all="ignore"), mg.no_grad():
            for draw in map(entries.build, zip(*arrays)):
                old = self.structure.build(map(Tensor, self.buffers)) | {
                    "table": [table[draw["rows"]] for table in tables]
                }
                new = self.step(old, draw, self.step.source.fixed)
                with commit(1):
                    for table, rows in zip(tables, new["table"]):
                        table[draw["rows"]] = to_numpy(rows)
                    for buffer, leaf in zip(self.buffers, extend.flatten(new | {"table": []})[0]):
                        buffer[...] = to_numpy(leaf)

    def retrace(self) -> None:
        """Take in what the functions close over now."""

    def reload(self, own: Any = None) -> None:
        """Told that `state` has been written from outside. `own` is what `own_form` once gave."""

    def own_form(self) -> Any:
        """What it holds beside `state`, and needs in order to go on with the same bits."""


class Compiled(Eager):
    """The gradient, the update and the loop around them in machine code."""

    gathers = True

    def __init__(self, step: Step, state: State, draws: Draws, check: Callable[[], None]) -> None:
        def turn(state: State, draw: Draws, fixed: Batch) -> State:
            """The step sees only the drawn rows of a table, so that it costs the same however many there are."""
            new = step(state | {"table": [table[draw["rows"]] for table in state["table"]]}, draw, fixed)
            return new | {"table": [old.at[draw["rows"]].set(rows) for old, rows in zip(state["table"], new["table"])]}

        fixed, outline = step.source.fixed, None
        if reuse.applies(step.objective.problem, step.method):
            outline = reuse.outline(step, check)
        else:  # a user's rule must be vetted as well
            check()
            if reason := extend.why_not_compilable(turn, state, mg.tree_map(lambda array: array[0], draws), fixed):
                raise mg.TraceError(reason)
        self.loop = extend.Loop(turn, state, draws, fixed, outline)
        super().__init__(step, self.loop.state)

    def take(self, draws: Draws, commit: Commit) -> None:
        if "batch" in draws and draws["batch"][0].shape[1] != self.step.source.batch_size:
            return super().take(draws, commit)  # a stream's last batch is short
        with commit(len(draws["k"])):
            self.loop.run(draws)

    def retrace(self) -> None:
        self.loop.retrace()
