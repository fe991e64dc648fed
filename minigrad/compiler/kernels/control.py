"""The steps that steer the tape through loops and branches. A loop keeps its counter and its cursors in slots.

Inside a `Function` the same steps become its own loops and branches.
"""

from __future__ import annotations

from contextlib import contextmanager

import numpy as np

from minigrad.compiler.cpu.ir import ARGS, BOOL, INT64, JUMP, SLOTS, Kernel, plumbing
from minigrad.compiler.kernels.functions import Function
from minigrad.compiler.kernels.steps import Inline, Step
from minigrad.compiler.kernels.views import View

Steering = tuple[list[Step], Step]  # the steps before a body, and the one after it
_NOTHING = Inline(lambda f: None, saving=0)
_JUMP_CYCLES = 10
_CLOSE_LOOP = Inline(Function.close_loop, size=40, saving=80)  # the driver reads the clock here


def counted_loop(count: int | View, counter: int, scanned: list[View], rows: list[View]) -> Steering:
    def write(f: Function) -> None:
        iterations = f.get(count) if isinstance(count, View) else f.argument(count)
        starts = [f.let("rows", f.pointer(view).at(f.argument(view.offset))) for view in scanned]
        i = f.enter(contextmanager(f.range)("i", iterations))
        f.remaining[counter] = iterations - i
        for row, start, view in zip(rows, starts, scanned):
            f.point(row, start.at(i * view.strides[0]))

    points = [Step(point(), [view], [], [row.buffer.slot], inline=_NOTHING) for view, row in zip(scanned, rows)]
    if isinstance(count, View):
        opening = Step(open_loop_of_given_length(), [count], [], [counter], inline=Inline(write, saving=0))
    else:
        opening = Step(open_loop(), [], [], [count, counter], inline=Inline(write, saving=0))
    numbers = [counter, len(scanned), *(view.strides[0] * view.dtype.itemsize for view in scanned)]
    return [*points, opening], Step(close_loop(), [], [], numbers, jumps_to=opening, inline=_CLOSE_LOOP)


def while_loop(test: View) -> Steering:
    opening = Step(open_while(), [], [], inline=_NOTHING)
    closing = Step(close_while(), [], [], jumps_to=opening, inline=_CLOSE_LOOP)
    write = lambda f: f.enter(f.as_long_as(f.pointer(test)[test.offset]))
    return [opening, Step(only_if(), [test], [], jumps_to=closing, inline=Inline(write, saving=_JUMP_CYCLES))], closing


def branch(test: View) -> Steering:
    end = Step(end_if(), [], [], inline=Inline(Function.close_branch, saving=_JUMP_CYCLES))
    write = lambda f: f.enter(f.when(f.get(test)))
    return [Step(only_if(), [test], [], jumps_to=end, inline=Inline(write, saving=_JUMP_CYCLES))], end


@plumbing
def point(k: Kernel) -> None:
    """Start a cursor: a slot through which a loop sees one row of an array."""
    k.store(SLOTS, k.number("cursor"), k.array("rows", np.dtype(np.uint8)).address)


@plumbing
def open_loop(k: Kernel) -> None:
    iterations = k.number("iterations")
    k.store(SLOTS, k.number("counter"), iterations)


@plumbing
def open_loop_of_given_length(k: Kernel) -> None:
    k.store(SLOTS, k.number("counter"), k.array("iterations", INT64)[0])


@plumbing
def close_loop(k: Kernel) -> None:
    """The cursors follow the counter, and the bytes that each moves follow the named numbers."""
    counter, cursors = k.number("counter"), k.number("cursors")
    for i in k.range("i", cursors):
        k.store(SLOTS, counter + 1 + i, SLOTS[counter + 1 + i] + ARGS[2 + i])
    k.store(SLOTS, counter, SLOTS[counter] - 1)
    with k.when(SLOTS[counter] > 0):
        k.leave(JUMP)


@plumbing
def only_if(k: Kernel) -> None:
    with k.when(~k.array("test", BOOL)[0]):
        k.leave(JUMP)


@plumbing
def fence(k: Kernel) -> None:
    """Only its place among the steps matters."""


@plumbing
def end_if(k: Kernel) -> None:
    """A place to jump to."""


@plumbing
def open_while(k: Kernel) -> None:
    """A place to jump to."""


@plumbing
def close_while(k: Kernel) -> None:
    k.leave(JUMP)
