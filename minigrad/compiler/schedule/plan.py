"""A plan: the steps of a program in order, with its constants, its loops and its branches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minigrad.compiler.cpu.ir import CONSTANTS, FIRST
from minigrad.compiler.kernels import control
from minigrad.compiler.kernels.moves import copy
from minigrad.compiler.kernels.steps import Region, Step
from minigrad.compiler.kernels.views import Buffer, View
from minigrad.core.graph import Shape

POOLED_BYTES = 1 << 12  # smaller constants share one slot; larger ones are used where they are


@dataclass
class Scope:
    """A loop's body or a branch. What it makes cannot be used after it, since it may never have run."""

    fixed: set[Buffer]  # what no iteration changes
    repeats: bool = False
    made: dict[Any, View] = field(default_factory=dict)  # copies that may be used again
    before: list[Step] = field(default_factory=list)  # steps that were moved out of it


class Plan:
    """Kernels address memory through slots: words that hold an address, or a loop's counter."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.slots = FIRST
        self.pool = bytearray()
        self.constants: dict[int, np.ndarray] = {}  # by slot
        self.cursors: dict[int, tuple[int, int]] = {}  # slot -> its loop's counter, and the elements it moves each time
        self.tables: dict[tuple[Shape, Shape], View] = {}
        self.scopes = [Scope(set())]

    def slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def external(self, shape: Shape, dtype: np.dtype) -> View:
        """A contiguous array whose address is given at each call."""
        return View.new(shape, dtype, self.slot())

    def constant(self, value: np.ndarray | np.generic) -> View:
        array = np.require(value, requirements=["C", "A"])
        if array.nbytes > POOLED_BYTES:
            view = self.external(array.shape, array.dtype)
            self.constants[view.buffer.slot] = array
        else:
            view = View.new(array.shape, array.dtype, CONSTANTS)
            self.pool += bytes(-len(self.pool) % (64 if array.nbytes >= 64 else 8))
            view.buffer.offset = len(self.pool)
            view.buffer.value = array
            self.pool += array.tobytes()
        for scope in self.scopes[1:]:
            scope.fixed.add(view.buffer)
        return view

    def offsets(self, shape: Shape, strides: Shape) -> View:
        """A table of where each element of such a view is, in C order."""
        if (shape, strides) not in self.tables:
            terms = map(np.multiply, np.indices(shape, np.int64, sparse=True), strides)
            self.tables[shape, strides] = self.constant(np.ravel(sum(terms)))
        return self.tables[shape, strides]

    def packed(self, b: View, width: int) -> View:
        """A stack of matrices cut into panels of `width` columns, each contiguous: (n0, n1, panels, rows, width).

        It is copied once for all products that need it, and before any loop that does not change it.
        """
        depth = len(self.scopes) - 1
        while b.buffer in self.scopes[depth].fixed:
            depth -= 1
        key, made = (b, width), self.scopes[depth].made
        if key not in made:
            source = b._replace(shape=(*(n if s else 1 for n, s in zip(b.shape[:2], b.strides)), *b.shape[2:]))
            (*stack, rows, n), (*steps, down, across) = source.shape, source.strides
            whole, width = max(1, n // width), min(n, width)
            to = View.new((*stack, -(-n // width), rows, width), b.dtype)
            panels = source._replace(shape=(*stack, whole, rows, width), strides=(*steps, width * across, down, across))
            copies = copy(panels, to.along(2, range(whole)))
            if rest := range(whole * width, n):
                copies += copy(source.along(3, rest), to.along(2, whole).along(3, range(len(rest))))
            for step in copies:
                step.copies = False  # its buffer must stay its own
            (self.steps if depth == len(self.scopes) - 1 else self.scopes[depth + 1].before).extend(copies)
            made[key] = to.broadcast(b.shape[:2] + to.shape[2:])
        return made[key]

    @property
    def is_in_loop(self) -> bool:
        return any(scope.repeats for scope in self.scopes)

    def is_fixed(self, view: View) -> bool:
        """Whether no iteration of the current loop changes the array."""
        return view.buffer in self.scopes[-1].fixed

    def changed(self, views: Sequence[View]) -> None:
        """Copies of these arrays are out of date."""
        buffers = {view.buffer for view in views}
        for scope in self.scopes:
            scope.made = {key: view for key, view in scope.made.items() if key[0].buffer not in buffers}

    def fence(self) -> None:
        """No step is moved across this place, and no run of pieces spans it. No copy is kept for after it."""
        self.steps.append(Step(control.fence(), [], [], is_fence=True))
        self.scopes[-1].made = {}

    @contextmanager
    def _scope(self, head: Sequence[Step], region: Region, fixed: Sequence[View] = ()) -> Iterator[None]:
        start, closing = len(self.steps), region.last
        scope = Scope({view.buffer for view in fixed}, repeats=region.iterations != 1)
        for step in *head, closing:
            step.is_fence = True
        head[0].region = region
        self.scopes.append(scope)
        self.steps += head
        yield
        self.scopes.pop()
        outside = [view for made in self.scopes for view in made.made.values()]
        inside = {view.buffer for step in self.steps[start:] for view in step.reads} if outside else set()
        closing.keeps += [view for view in outside if view.buffer in inside]
        self.steps[start:start] = scope.before
        self.steps.append(closing)

    @contextmanager
    def loop(
        self, iterations: int | View, carry: list[View], scanned: list[View], fixed: list[View]
    ) -> Iterator[list[View]]:
        """The steps added in this block run so many times, at least once. It gives the current rows of `scanned`."""
        counter = self.slot()
        rows = [View(Buffer(0, self.slot()), view.dtype, view.shape[1:], view.strides[1:]) for view in scanned]
        self.cursors.update((row.buffer.slot, (counter, view.strides[0])) for row, view in zip(rows, scanned))
        known = None if isinstance(iterations, View) else iterations
        head, closing = control.counted_loop(iterations, counter, scanned, rows)
        head[-1].keeps = carry
        closing.keeps = carry + scanned + fixed
        with self._scope(head, Region(len(head), closing, known, is_parallel=not carry), fixed):
            yield rows

    def only_if(self, test: View) -> AbstractContextManager[None]:
        """The steps added in this block run only if a boolean is true."""
        head, closing = control.branch(test)
        return self._scope(head, Region(len(head), closing, 1))

    def as_long_as(self, test: View, carry: list[View], fixed: list[View]) -> AbstractContextManager[None]:
        """The steps added in this block run while a boolean is true; they must write it anew."""
        head, closing = control.while_loop(test)
        head[0].keeps = [test, *carry]
        closing.keeps = [test, *carry, *fixed]
        return self._scope(head, Region(len(head), closing, None), fixed)
