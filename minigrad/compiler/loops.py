"""Write the source of a fused loop. Sizes and strides are arguments, so one kernel serves every shape."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from minigrad.compiler.memory import Step, View
from minigrad.graph import Shape

COMBINE = {"sum": "{} + {}", "max": "maximum({}, {})", "min": "minimum({}, {})"}


def neutral(reduction: str, dtype: np.dtype) -> float:
    """Where a reduction starts."""
    if reduction == "sum":
        return 0
    if dtype.kind == "b":
        return int(reduction == "min")
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    return low if reduction == "max" else high


@dataclass
class Result:
    """A value that a loop stores. A reduction's view has stride 0 along the reduced axes."""

    view: View
    value: str
    reduction: str | None = None


class FusedLoop:
    """Collects the reads, statements and results of one loop over `shape`, and turns them into a step."""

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
        self.statements.append(f"if fails({ok}, live): return {len(self.errors)}")

    def steps(self, in_order: bool = False) -> list[Step]:
        """The loop's step, after any that it needs first. `in_order` visits one element at a time, in C order."""
        views = [*self.reads, *(result.view for result in self.results)]
        lengths, strides = _nest(self.shape, views, in_order)
        source = _Source(lengths, vector=bool(lengths) and not in_order)
        for (view, name), walk in zip(self.reads.items(), strides):
            place = source.place(f"x{name[1:]}", view, walk)
            source.lines[place.depth].append(f"{name} = {place.load()}")
        source.lines[len(lengths)] += self.statements
        first: list[Step] = []
        for number, (result, walk) in enumerate(zip(self.results, strides[len(self.reads) :])):
            source.write(source.place(f"y{number}", result.view, walk), result, f"total{number}")
            if result.reduction and 0 in walk[:-1]:  # the loop comes back to each element, and adds to it
                whole = View.new((result.view.buffer.nbytes // result.view.dtype.itemsize,), result.view.dtype)
                first += fill(replace(whole, buffer=result.view.buffer), neutral(result.reduction, whole.dtype))
        writes = views[len(self.reads) :]
        return [
            *first,
            Step(source.text(), list(self.reads), writes, source.numbers, self.errors, in_place=not in_order),
        ]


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


def _nest(shape: Shape, views: list[View], in_order: bool) -> tuple[list[int], list[Shape]]:
    """The lengths of the nested loops, outermost first, and each view's stride in each."""
    axes = [(n, [view.strides[axis] for view in views]) for axis, n in enumerate(shape) if n != 1]
    if not in_order:  # innermost goes the axis along which the most arrays are contiguous
        scattered = lambda strides: sum(stride not in (0, 1) for stride in strides)
        axes.sort(key=lambda axis: (-scattered(axis[1]), -sum(map(abs, axis[1]))))
    merged = axes[:1]
    for n, strides in axes[1:]:
        if merged[-1][1] == [n * stride for stride in strides]:  # two loops that walk like one
            n *= merged.pop()[0]
        merged.append((n, strides))
    return [n for n, _ in merged], [tuple(strides[i] for _, strides in merged) for i in range(len(views))]


@dataclass
class _Place:
    """Where an array's current element is."""

    pointer: str
    index: str
    lanes: str  # the further arguments of a vector's load or store
    depth: int  # how many loops are open where the index is known

    def load(self) -> str:
        return f"load({self.pointer}, {self.index}{self.lanes})"

    def store(self, value: str) -> str:
        return f"store({self.pointer}, {self.index}, {value}{self.lanes})"


class _Source:
    def __init__(self, lengths: list[int], vector: bool) -> None:
        self.depth, self.vector = len(lengths), vector
        self.counters = [*(f"i{depth}" for depth in range(self.depth - 1)), "j"][: self.depth]
        self.names = [f"n{depth}" for depth in range(self.depth)]
        self.numbers = list(lengths)
        self.pointers: list[str] = []
        self.lines: dict[int, list[str]] = defaultdict(list)  # by depth: what comes before the next loop opens
        self.closing: list[str] = []  # what follows the innermost loop

    def number(self, value: int) -> str:
        self.names.append(f"s{len(self.names) - self.depth}")
        self.numbers.append(value)
        return self.names[-1]

    def place(self, pointer: str, view: View, strides: Shape) -> _Place:
        self.pointers.append(f"{pointer} = operand(args, slots, {len(self.pointers)}, {view.dtype})")
        terms, lanes, depth = [], "", 0
        for level, (counter, stride) in enumerate(zip(self.counters, strides), 1):
            if stride:
                step = "" if stride == 1 else self.number(stride)
                terms.append(f"{counter} * {step}" if step else counter)
                depth = level
                if level == self.depth and self.vector:
                    lanes = f", live, {step}" if step else ", live"
        return _Place(pointer, " + ".join(terms) or "0", lanes, depth)

    def write(self, place: _Place, result: Result, total: str) -> None:
        body = self.lines[self.depth]
        if result.reduction is None:
            body.append(place.store(result.value))
            return
        combine = COMBINE[result.reduction].format
        if place.lanes:
            body.append(place.store(combine(place.load(), result.value)))
            return
        # The innermost axis is reduced: gather it in a register, one total a lane.
        start = f"spread({result.view.dtype}({neutral(result.reduction, result.view.dtype)}))"
        self.lines[self.depth - 1].append(f"{total} = {start}")
        body.append(f"{total} = blend({combine(total, result.value)}, {total}, live)")
        value = f"{result.reduction}_of_lanes({total})"
        revisited = place.index.count("i") < self.depth - 1
        self.closing.append(place.store(combine(place.load(), value) if revisited else value))

    def text(self) -> str:
        lines = ["def loop(args, slots):", *(f"    {line}" for line in self.pointers)]
        if self.names:
            fetches = (f"args[{2 * len(self.pointers) + i}]" for i in range(len(self.names)))
            lines.append(f"    {', '.join(self.names)} = {', '.join(fetches)}")
        for depth in range(self.depth + 1):
            indent = "    " * (depth + 1)
            if depth == self.depth and any("live" in line for line in self.lines[depth]):
                lines.append(f"{indent}live = n{depth - 1} - j" if self.vector else f"{indent}live = 1")
            lines += [indent + line for line in self.lines[depth]]
            if depth < self.depth:
                bounds = f"0, n{depth}, LANES" if self.vector and depth == self.depth - 1 else f"n{depth}"
                lines.append(f"{indent}for {self.counters[depth]} in range({bounds}):")
        lines += ["    " * self.depth + line for line in self.closing]
        return "\n".join([*lines, "    return 0", ""])
