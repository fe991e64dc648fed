"""A step: one call on a tape, and what the scheduler needs to know of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minigrad.compiler.kernels.functions import Function
from minigrad.compiler.kernels.views import View
from minigrad.core.graph import Node

CALL_CYCLES = 40  # what a step costs beyond its work: the call, its arguments, and its values' way through memory


class Inline(NamedTuple):
    """How a step is written into a larger function, with its shapes fixed."""

    write: Callable[[Function], object]
    size: float = 2  # instructions, roughly
    saving: float = CALL_CYCLES


class Region(NamedTuple):
    """A loop or a branch, as its first step knows it."""

    head: int  # how many steps come before its body
    last: Step
    iterations: int | None  # None if only the running program knows
    is_parallel: bool = False  # whether it is a loop whose iterations do not depend on each other


class Cut(NamedTuple):
    """A loop of a step whose iterations do not depend on each other, so that it can be run in pieces."""

    number: int  # where its length stands among the step's numbers
    slices: int  # how finely it may be cut; this divides that length
    axes: Sequence[int | None]  # the axis that it runs along in each array of the step, if any
    most: int = 1 << 30  # pieces; with more, the step would be slow
    totals: Sequence[str | None] = ()  # for each result: the reduction along this loop, if any


@dataclass(eq=False)
class Step:
    """One call: of a kernel, of a Python function of the arrays, or of `Pieces` of other steps."""

    code: Any
    reads: list[View]
    writes: list[View]
    numbers: list[int] = field(default_factory=list)
    errors: list[Callable[[], Exception]] = field(default_factory=list)  # for the statuses 1, 2, … of the kernel
    work: float = 0  # a guess at its time, in processor cycles
    cuts: Callable[[], list[Cut]] = list  # the best first; a function, since few steps are ever asked
    in_place: bool = False  # it reads each element before it writes the same one
    copies: bool = False
    keeps: list[View] = field(default_factory=list)  # not arguments, but needed until this step
    jumps_to: Step | None = None  # if the kernel returns JUMP, the tape goes on after that step
    region: Region | None = None  # the one that begins here
    inline: Inline | None = None  # None for a step that is too large, or that needs Python
    is_fence: bool = False  # it opens or closes a loop or a branch, so no step may be moved past it
    nodes: Sequence[Node] = ()  # what it computes, for a profile

    @property
    def views(self) -> list[View]:
        return self.reads + self.writes + self.keeps

    @property
    def is_idle(self) -> bool:
        """Whether it copies something onto itself."""
        source, target = self.reads[:1], self.writes[:1]
        return self.copies and source[0].buffer.root is target[0].buffer.root and source[0].layout == target[0].layout
