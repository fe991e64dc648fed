"""The kernels that steer the tape through loops and branches. A loop keeps its counter and its cursors in slots."""

from __future__ import annotations

import numpy as np

from minigrad.compiler.cpu.ir import ARGS, BOOL, INT64, JUMP, SLOTS, Kernel, plumbing


@plumbing
def point(k: Kernel) -> None:
    """Start a cursor: a slot through which a loop sees one row of an array."""
    k.store(SLOTS, k.number("cursor"), k.array("rows", np.dtype(np.uint8)).address)


@plumbing
def open_loop(k: Kernel) -> None:
    k.store(SLOTS, k.number("counter"), k.array("turns", INT64)[0])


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
