"""A fused loop: the order of its axes, which of them is vectorized, and whether threads share it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from minigrad.compiler.kernels.nests import Nest, neutral
from minigrad.compiler.lanes import LANES
from minigrad.compiler.memory import Split, Step, View
from minigrad.core.graph import Shape

SHARED_WORK = 1_000_000  # elements times statements; about 0.1 ms, which repays calling another thread
PIECES = 16  # of a shared loop. A fixed number, so that sums round alike on any number of cores
CACHED_ROWS = 256  # walking down this many rows at a time does not leave the cache


@dataclass
class Result:
    """A value that a loop stores. A reduction's view has stride 0 along the reduced axes."""

    view: View
    value: str
    reduction: str | None = None


class FusedLoop:
    """Collects the reads, statements and results of one loop over `shape`, and turns them into steps."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.reads: dict[View, str] = {}
        self.statements: list[str] = []
        self.results: list[Result] = []
        self.errors: list[Callable[[], Exception]] = []

    def read(self, view: View) -> str:
        return self.reads.setdefault(view, f"a{len(self.reads)}")

    def compute(self, expression: str) -> str:
        name = f"v{len(self.statements)}"
        self.statements.append(f"{name} = {expression}")
        return name

    def check(self, ok: str, error: Callable[[], Exception]) -> None:
        self.errors.append(error)
        self.statements.append(f"if fails({ok}{', live' if self.shape else ''}): return {len(self.errors)}")

    def steps(self, in_order: bool = False, alone: bool = False) -> list[Step]:
        """The loop's step, with any that it needs around it. `in_order` visits one element at a time, in C order;
        `alone` keeps it to one thread."""
        views = [*self.reads, *(result.view for result in self.results)]
        axes = _axes(self.shape, views, in_order)
        vector = None if in_order or not axes else len(axes) - 1
        if vector == 1 and self._by_columns(axes):
            axes, vector = axes[::-1], 0
        lengths = [n for n, _ in axes]
        walks = [tuple(strides[i] for _, strides in axes) for i in range(len(views))]
        split = None if vector is None or alone else self._split(lengths, vector, views, walks)

        nest, before, after = Nest(lengths, vector), [], []
        for (view, name), walk in zip(self.reads.items(), walks):
            nest.read(name, view.dtype, walk)
        nest.body += self.statements
        for i, result in enumerate(self.results, len(self.reads)):
            if result.reduction is None:
                nest.write(result.value, result.view.dtype, walks[i])
                continue
            if split and not walks[i][split.level]:  # each piece gets totals of its own, combined afterwards
                views[i], combine = _totals_by_piece(result, split.pieces)
                split.moves[i] = result.view.buffer.nbytes
                after += combine
            # Outer loops may come back to an element, and then add to it. One that turns just once does not.
            turns = [-(-n // LANES) if level == vector else n for level, n in enumerate(lengths)]
            revisits = any(n > 1 and not stride for n, stride in zip(turns[:-1], walks[i]))
            if revisits:
                before += fill(_flat(views[i]), neutral(result.reduction, result.view.dtype))
            nest.reduce(result.reduction, result.value, result.view.dtype, walks[i], revisits)
        reads, writes = views[: len(self.reads)], views[len(self.reads) :]
        step = Step(nest.text(), reads, writes, nest.numbers, self.errors, in_place=not in_order, split=split)
        return [*before, step, *after]

    def _by_columns(self, axes: list[tuple[int, list[int]]]) -> bool:
        """Whether a matrix is better walked down its columns, a vector wide: if its rows fit one vector, or if the
        totals of its columns can then stay in registers."""
        (rows, down), (width, _) = axes
        totals = [stride for stride, result in zip(down[len(self.reads) :], self.results) if result.reduction]
        return width <= LANES or (rows <= CACHED_ROWS and bool(totals) and not any(totals))

    def _split(self, lengths: list[int], vector: int, views: list[View], walks: list[Shape]) -> Split | None:
        level = int(vector == 0 and len(lengths) == 2 and lengths[0] <= LANES)
        if math.prod(lengths) * (len(self.statements) + len(self.reads) + len(self.results)) < SHARED_WORK:
            return None
        strides = [walk[level] * view.dtype.itemsize for view, walk in zip(views, walks)]
        split = Split.of(level, lengths[level], -(-lengths[level] // PIECES), LANES if level == vector else 1, strides)
        return split if split.pieces > 1 else None


def _flat(view: View) -> View:
    """All of a view's buffer."""
    return replace(View.new((view.buffer.nbytes // view.dtype.itemsize,), view.dtype), buffer=view.buffer)


def _totals_by_piece(result: Result, pieces: int) -> tuple[View, list[Step]]:
    """Where the first piece of a shared loop puts its totals, and the steps that combine those of all pieces."""
    whole = _flat(result.view)
    totals = View.new((pieces, whole.size), whole.dtype)
    loop = FusedLoop(totals.shape)
    loop.results.append(Result(whole.broadcast(totals.shape), loop.read(totals), result.reduction))
    return replace(result.view, buffer=totals.buffer), loop.steps(alone=True)


def fill(view: View, value: float) -> list[Step]:
    loop = FusedLoop(view.shape)
    loop.results.append(Result(view, str(value)))
    return loop.steps()


def copy(source: View, target: View) -> list[Step]:
    if not target.size:
        return []
    loop = FusedLoop(target.shape)
    loop.results.append(Result(target, loop.read(source)))
    return [replace(step, copies=True) for step in loop.steps()]


def _axes(shape: Shape, views: list[View], in_order: bool) -> list[tuple[int, list[int]]]:
    """The nested loops, outermost first: the length of each, and every view's stride in it."""
    axes = [(n, [view.strides[axis] for view in views]) for axis, n in enumerate(shape) if n != 1]
    if not in_order:  # innermost goes the axis along which the most arrays are contiguous
        scattered = lambda strides: sum(stride not in (0, 1) for stride in strides)
        axes.sort(key=lambda axis: (-scattered(axis[1]), -sum(map(abs, axis[1]))))
    merged = axes[:1]
    for n, strides in axes[1:]:
        if merged[-1][1] == [n * stride for stride in strides]:  # two loops that walk like one
            n *= merged.pop()[0]
        merged.append((n, strides))
    return merged
