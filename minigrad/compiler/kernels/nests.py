"""The text of a nest of loops. Sizes and strides are arguments, so one kernel serves many shapes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from minigrad.core.graph import Shape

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
class _Place:
    """Where an array's current element is."""

    pointer: str
    index: str
    lanes: str  # the further arguments of a vector's load or store; empty where all lanes share one element
    depth: int  # how many loops are open where the index is known

    def load(self) -> str:
        return f"load({self.pointer}, {self.index}{self.lanes})"

    def store(self, value: str) -> str:
        return f"store({self.pointer}, {self.index}, {value}{self.lanes})"


class Nest:
    """Loops of the given lengths, outermost first, of which number `vector` steps by whole vectors."""

    def __init__(self, lengths: list[int], vector: int | None) -> None:
        self.depth, self.vector = len(lengths), vector
        self.counters = ["j" if level == vector else f"i{level}" for level in range(self.depth)]
        self.names = [f"n{level}" for level in range(self.depth)]
        self.numbers = list(lengths)
        self.pointers: list[str] = []
        self.lines: dict[int, list[str]] = defaultdict(list)  # by depth: what comes before the next loop opens
        self.body = self.lines[self.depth]
        self.closing: list[str] = []  # what follows the innermost loop

    def _place(self, pointer: str, dtype: np.dtype, strides: Shape) -> _Place:
        self.pointers.append(f"{pointer} = operand(args, slots, {len(self.pointers)}, {dtype})")
        terms, lanes, depth = [], "", 0
        for level, stride in enumerate(strides):
            if not stride:
                continue
            term, step, depth = self.counters[level], "", level + 1
            if stride != 1:
                step = f"s{len(self.names) - self.depth}"
                self.names.append(step)
                self.numbers.append(stride)
            terms.append(f"{term} * {step}" if step else term)
            if level == self.vector:
                lanes = f", live, {step}" if step else ", live"
        return _Place(pointer, " + ".join(terms) or "0", lanes, depth)

    def read(self, name: str, dtype: np.dtype, strides: Shape) -> None:
        place = self._place(f"x{len(self.pointers)}", dtype, strides)
        self.lines[place.depth].append(f"{name} = {place.load()}")

    def write(self, value: str, dtype: np.dtype, strides: Shape) -> None:
        self.body.append(self._place(f"y{len(self.pointers)}", dtype, strides).store(value))

    def reduce(self, reduction: str, value: str, dtype: np.dtype, strides: Shape, onto_old: bool) -> None:
        """Combine the values along the loops in which the stride is 0; with `onto_old`, with what is there too."""
        place = self._place(f"y{len(self.pointers)}", dtype, strides)
        combine, start = COMBINE[reduction].format, f"{dtype}({neutral(reduction, dtype)})"
        lines = self.body
        if not place.lanes:
            value = f"blend({value}, {start}, live)"
        if not strides[-1]:  # gather the innermost loop's values in a register
            total = f"total{len(self.pointers) - 1}"
            self.lines[self.depth - 1].append(f"{total} = spread({start})")
            self.body.append(f"{total} = {combine(total, value)}")
            value, lines = total, self.closing
        if not place.lanes:
            value = f"{reduction}_of_lanes({value})"
        lines.append(place.store(combine(place.load(), value) if onto_old else value))

    def text(self) -> str:
        lines = ["def loop(args, slots):", *(f"    {line}" for line in self.pointers)]
        if self.names:
            fetches = (f"args[{2 * len(self.pointers) + i}]" for i in range(len(self.names)))
            lines.append(f"    {', '.join(self.names)} = {', '.join(fetches)}")
        for level in range(self.depth + 1):
            indent = "    " * (level + 1)
            lines += [indent + line for line in self.lines[level]]
            if level == self.vector:
                lines += [f"{indent}for j in range(0, n{level}, LANES):", f"{indent}    live = n{level} - j"]
            elif level < self.depth:
                lines.append(f"{indent}for {self.counters[level]} in range(n{level}):")
        lines += ["    " * self.depth + line for line in self.closing]
        return "\n".join([*lines, "    return 0", ""])
