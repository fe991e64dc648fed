"""A fused loop: the order of its axes, and which of them is vectorized."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from minigrad.compiler.cpu.target import target
from minigrad.compiler.kernels import nests, unrolling
from minigrad.compiler.kernels.bodies import Literal, Name, Operation, Result
from minigrad.compiler.kernels.functions import Function
from minigrad.compiler.kernels.nests import FAR, Array, Axis, Nest
from minigrad.compiler.kernels.steps import Cut, Inline, Step
from minigrad.compiler.kernels.views import View
from minigrad.core.graph import Shape

CACHED_BYTES = 1 << 18  # a matrix of this size can be walked down its columns without leaving the cache
INLINED_SIZE = 2048  # elements; beside the work of a longer loop, its call costs nothing


class FusedLoop:
    """Collects the reads, operations and results of one loop over `shape`, and turns them into a step."""

    def __init__(self, shape: Shape, name: str = "loop") -> None:
        self.shape, self.name = shape, name
        self.reads: dict[View, str] = {}
        self.operations: list[Operation] = []
        self.results: list[Result] = []
        self.is_long = False  # whether it has an elementary function
        self.errors: list[Callable[[], Exception]] = []

    def read(self, view: View) -> str:
        return self.reads.setdefault(view, f"a{len(self.reads)}")

    def compute(self, lower: Callable[..., Any], *operands: Name, **params: Any) -> str:
        self.operations.append(Operation(lower, operands, tuple(params.items())))
        return f"v{len(self.operations) - 1}"

    def check(self, ok: Name, error: Callable[[], Exception]) -> None:
        self.errors.append(error)
        self.operations.append(Operation(None, (ok,)))

    def write(self, view: View, value: Name, reduction: str | None = None) -> None:
        self.results.append(Result(view, value, reduction))

    def step(self, in_order: bool = False) -> Step:
        """`in_order` visits one element at a time, in C order."""
        views = [*self.reads, *(result.view for result in self.results)]
        axes = merged_axes(self.shape, views, in_order)
        outermost_first, vector, lanes = axes, None, 1
        if axes and not in_order:
            axes, vector, lanes = self._vectorized(axes)
            lanes = self._interleaved(axes, lanes) if vector == len(axes) - 1 else lanes
        lengths = tuple(n for n, _ in axes)
        walks = list(zip(*(strides for _, strides in axes))) or [()] * len(views)
        iterations = [-(-n // lanes) if level == vector else n for level, n in enumerate(lengths)]

        arrays, roles = [], [(None, None)] * len(self.reads) + [result[1:] for result in self.results]
        for view, walk, (value, reduction) in zip(views, walks, roles):
            revisited = bool(reduction) and any(n > 1 and not stride for n, stride in zip(iterations[:-1], walk))
            kinds = tuple([int(stride) if stride in (0, 1) else FAR for stride in walk])
            arrays.append(Array(view.dtype, kinds, value, reduction, revisited))
        kernel, cycles = nests.kernel(Nest(len(axes), vector, lanes, tuple(arrays), tuple(self.operations), self.name))
        numbers = [*lengths, *(stride for walk in walks for stride in walk if stride not in (0, 1))]
        views = [View(view.buffer, view.dtype, lengths, walk, view.offset) for view, walk in zip(views, walks)]
        reductions = [result.reduction for result in self.results]

        def cuts() -> list[Cut]:
            levels = [] if in_order else [[axis is other for other in axes].index(True) for axis in outermost_first]
            return [
                Cut(level, lengths[level], [level if walk[level] else None for walk in walks], totals=reductions)
                for level in levels
            ]

        reads, writes = views[: len(self.reads)], views[len(self.reads) :]
        registers = max(1, lanes * max((view.dtype.itemsize for view in views), default=0) / target().vector_bytes)
        work = math.prod(iterations) * cycles * registers
        step = Step(kernel, reads, writes, numbers, self.errors, work, cuts, in_place=not (in_order or any(reductions)))
        if (size := math.prod(self.shape)) <= INLINED_SIZE:
            write = partial(self.write_into, cycles=cycles, in_order=in_order)
            step.inline = Inline(write, unrolling.instructions(size, cycles))
        return step

    def write_into(self, f: Function, cycles: float, in_order: bool = False) -> None:
        """Write the loop with its shapes fixed. Its body takes so many cycles."""
        axes = merged_axes(self.shape, [*self.reads, *(result.view for result in self.results)], in_order)
        unrolling.FixedNest(f, [*self.reads], self.operations, self.results, self.errors).write(axes, cycles, in_order)

    def _vectorized(self, axes: list[Axis]) -> tuple[list[Axis], int, int]:
        """The loops in their order, which of them takes vectors, and how long those are."""
        *outer, (width, across) = axes
        lanes = max(8, target().lanes(np.dtype(np.float32)))  # with narrow registers, two at a time hide their latency
        if not outer:
            return axes, 0, lanes
        if width <= lanes:  # rows of one vector need no loop of their own; the longer loop goes inside
            if len(outer) > 1 and outer[-1][0] < min(8, outer[-2][0]):
                outer[-2:] = outer[-1], outer[-2]
            return [axes[-1], *outer], 0, lanes if width > 8 else 8 if width > 4 else 4
        rows, down = outer[-1]
        totals = [stride for stride, result in zip(down[len(self.reads) :], self.results) if result.reduction]
        if totals and not any(totals) and rows * max(map(abs, down)) * 4 <= CACHED_BYTES:
            return [*outer[:-1], axes[-1], outer[-1]], len(outer) - 1, lanes  # columns' totals then stay in registers
        return axes, len(outer), lanes

    def _interleaved(self, axes: list[Axis], lanes: int) -> int:
        """An elementary function is a long chain of dependent steps, and the processor can overlap a few of those."""
        width, most = axes[-1][0], 128 // max((view.dtype.itemsize for view in self.reads), default=8)
        if not self.is_long:
            return lanes
        if len(axes) == 1 and width >= 512:
            return max(lanes, most)
        return max(lanes, most // 2) if len(axes) > 1 and -width % 16 <= width // 8 else lanes


def merged_axes(shape: Shape, views: Sequence[View], in_order: bool = True) -> list[Axis]:
    """The fewest nested loops that walk the views, outermost first."""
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


def fill(view: View, number: int) -> Step:
    loop = FusedLoop(view.shape)
    loop.write(view, Literal(str(number), view.dtype))
    return loop.step()
