"""A fused loop with fixed shapes, inside a `Function`: unrolled if it is short, and with vectors of exact widths."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from minigrad.compiler.cpu import ir
from minigrad.compiler.cpu.arithmetic import ACROSS_LANES, COMBINE
from minigrad.compiler.cpu.ir import Index, Pointer, Value
from minigrad.compiler.cpu.target import target
from minigrad.compiler.kernels import bodies
from minigrad.compiler.kernels.bodies import Name, Operation, Result, literal_value, neutral
from minigrad.compiler.kernels.functions import COPIED_BYTES, Function, offset_of
from minigrad.compiler.kernels.nests import Axis
from minigrad.compiler.kernels.views import View

UNROLLED = 200  # instructions that unrolling may make of one loop
TOTALS = 16  # so many running totals fit the registers


class Level(NamedTuple):
    """One loop of the nest."""

    length: int
    strides: list[int]  # of each array
    lanes: int = 1
    unrolled: bool = True

    @property
    def copies(self) -> int:
        """Of its body, if it is unrolled."""
        return -(-self.length // self.lanes)


class Position(NamedTuple):
    """Where the open loops are, and how many elements the body takes at a time."""

    counters: tuple[Index, ...] = ()
    width: int = 1


class Totals(NamedTuple):
    """The running totals of a reduction, from its outermost reduced loop on."""

    array: Pointer
    strides: list[int]  # for each loop


def instructions(size: int, cycles: float) -> float:
    """An estimate of the code for a loop over `size` elements, whose body takes so many cycles."""
    return min(size * 2 * cycles, UNROLLED + 2 * cycles)


class FixedNest:
    """Writes the loop. Its arrays are the reads and then the results."""

    def __init__(
        self,
        f: Function,
        reads: Sequence[View],
        operations: Sequence[Operation],
        results: Sequence[Result],
        errors: Sequence[Callable[[], Exception]],
    ) -> None:
        self.f, self.operations, self.errors = f, operations, errors
        self.views = [*reads, *(result.view for result in results)]
        self.results = dict(enumerate(results, len(reads)))
        self.reductions = {i: result.reduction for i, result in self.results.items() if result.reduction}
        self.totals: dict[int, Totals] = {}
        self.levels: list[Level] = []

    def write(self, axes: list[Axis], cycles: float, in_order: bool) -> None:
        if not in_order and self._is_small_copy(axes):
            source, to = (self.f.pointer(view).at(view.offset) for view in self.views)
            self.f.copy(source, to, axes[0][0])
            return
        levels = [Level(*axis) for axis in axes]
        if not in_order:
            levels = self._ordered(self._vectorized(levels, cycles))
        self.levels = _with_unrolling(levels, 2 * cycles)
        self._nest(Position(), {})

    # Choices

    def _is_small_copy(self, axes: list[Axis]) -> bool:
        is_copy = not self.operations and not self.reductions and len(self.results) == 1
        is_contiguous = [strides for _, strides in axes] == [[1, 1]]
        return is_copy and is_contiguous and axes[0][0] * self.views[0].dtype.itemsize <= COPIED_BYTES

    def _vectorized(self, levels: list[Level], cycles: float) -> list[Level]:
        """The same loops, of which the best takes vectors, unless single numbers are cheaper."""
        size = math.prod(level.length for level in levels)
        arithmetic = max(0.5, cycles - 1 - len(self.views))
        register = max(2, target().vector_bytes // max((view.dtype.itemsize for view in self.views), default=8))
        best, least = levels, size * (arithmetic + len(self.views) / 4)
        for place, level in enumerate(levels):
            is_long = level.length >= 4 * register  # then two registers at a time hide each other's latency
            level = level._replace(lanes=min(level.length, register * (1 + is_long)))
            moves = sum(0.5 if stride in (0, 1) else level.lanes for stride in level.strides)
            cost = size / level.length * level.copies * (arithmetic * (1 + is_long) + moves)
            cost += 2 * len(self.views)  # its neighbours may hold the numbers one by one
            for i in self.reductions:
                if not level.strides[i]:
                    cost += 2 * math.log2(level.lanes) * math.prod(x.length for x in levels if x.strides[i])
            if cost < least:
                best, least = [*levels[:place], level, *levels[place + 1 :]], cost
        return best

    def _ordered(self, levels: list[Level]) -> list[Level]:
        """A few totals grow side by side, inside the reduced loops. Of many, each is finished before the next."""
        if not self.reductions:
            return levels
        first = next(iter(self.reductions))
        kept = [level for level in levels if level.strides[first]]
        reduced = [level for level in levels if not level.strides[first]]
        split = len(kept)
        while split and math.prod(level.copies for level in kept[split - 1 :]) <= TOTALS:
            split -= 1
        return kept[:split] + reduced + kept[split:]

    # Writing

    def _iterate(self, level: Level, at: Position) -> Iterator[Position]:
        whole = level.length - level.length % level.lanes
        for i in self.f.count(0, whole, level.unrolled, level.lanes):
            yield Position((*at.counters, i), max(at.width, level.lanes))
        if whole < level.length:
            yield Position((*at.counters, whole), level.length - whole)

    def _nest(self, at: Position, values: dict[Name, Value]) -> None:
        """Write what stands inside the loops that are open. An array is read as soon as its position is known."""
        depth, values = len(at.counters), dict(values)
        for i in range(len(self.views) - len(self.results)):
            if f"a{i}" not in values and not any(level.strides[i] for level in self.levels[depth:]):
                values[f"a{i}"] = self._load(i, at)
        if depth == len(self.levels):
            self._compute(at, values)
            return
        starting = [i for i in self.reductions if i not in self.totals and not self.levels[depth].strides[i]]
        for i in starting:
            self._start_totals(i, at)
        for inner in self._iterate(self.levels[depth], at):
            self._nest(inner, values)
        for i in starting:
            self._store_totals(i, at)

    def _compute(self, at: Position, values: dict[Name, Value]) -> None:
        get = lambda name: values[name] if isinstance(name, str) else literal_value(name)
        errors = iter(self.errors)
        check = lambda ok: self.f.fail_if((~ok).any(), next(errors))
        bodies.compute(self.f, self.operations, values, [result.value for result in self.results.values()], check)
        for i, result in self.results.items():
            if i not in self.totals:
                self._store(i, at, get(result.value))
                continue
            array, strides = self.totals[i]
            index = offset_of(at.counters, strides)
            total = COMBINE[self.reductions[i]](array.load(index, at.width), get(result.value).spread(at.width))
            self.f.store(array, index, total)

    def _kept(self, i: int, at: Position) -> Iterator[Position]:
        """The places of a reduction's totals. A reduced loop stays at its start, with all its lanes."""
        if len(at.counters) == len(self.levels):
            yield at
            return
        level = self.levels[len(at.counters)]
        for inner in self._iterate(
            level if level.strides[i] else level._replace(length=level.lanes, unrolled=True), at
        ):
            yield from self._kept(i, inner)

    def _start_totals(self, i: int, at: Position) -> None:
        depth, strides, size = len(at.counters), [0] * len(self.levels), at.width
        for place, level in sorted(enumerate(self.levels[depth:], depth), key=lambda pair: -pair[1].lanes):
            strides[place] = size if level.strides[i] else 0
            size *= level.length if level.strides[i] else level.lanes
        dtype, reduction = self.views[i].dtype, self.reductions[i]
        self.totals[i] = Totals(self.f.local("totals", dtype, size), strides)
        start = neutral(reduction, dtype)
        for inner in self._kept(i, at):
            self.f.store(self.totals[i].array, offset_of(inner.counters, strides), start.spread(inner.width))

    def _store_totals(self, i: int, at: Position) -> None:
        array, strides = self.totals.pop(i)
        for place in self._kept(i, at):
            total = self.f.let("total", array.load(offset_of(place.counters, strides), place.width))
            if place.width > 1 and not self._lane_stride(i):
                total = ACROSS_LANES[self.reductions[i]](total)
            self._store(i, place, total)

    def _lane_stride(self, i: int) -> int:
        return next((level.strides[i] for level in self.levels if level.lanes > 1), 0)

    def _index(self, i: int, at: Position) -> Index:
        return offset_of(at.counters, (level.strides[i] for level in self.levels), self.views[i].offset)

    def _load(self, i: int, at: Position) -> Value:
        array, index, stride = self.f.pointer(self.views[i]), self._index(i, at), self._lane_stride(i)
        if stride in (0, 1) or at.width == 1:
            return self.f.let("a", array.load(index, at.width if stride else 1))
        return self.f.let("a", ir.pack([array[index + lane * stride] for lane in range(at.width)]))

    def _store(self, i: int, at: Position, x: Value) -> None:
        array, index, stride = self.f.pointer(self.views[i]), self._index(i, at), self._lane_stride(i)
        if stride in (0, 1) or at.width == 1:
            self.f.store(array, index, x.spread(at.width) if stride else x)
            return
        for lane in range(at.width):
            self.f.store(array, index + lane * stride, x.shuffle([lane]) if x.lanes > 1 else x)


def _with_unrolling(levels: list[Level], size: float) -> list[Level]:
    """From the inside out, loops are unrolled while their code stays small."""
    marked, unrolled = [], True
    for level in reversed(levels):
        size *= level.copies
        unrolled = unrolled and size <= UNROLLED
        marked.append(level._replace(unrolled=unrolled or level.length < 2 * level.lanes))
    return marked[::-1]
