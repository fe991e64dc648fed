"""`jitted.profile`: where the time of one compiled call goes."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from minigrad.compiler.cpu import cache, ir, signals, threads
from minigrad.compiler.cpu.ir import FIRST, Kernel, plumbing
from minigrad.compiler.kernels.control import end_if
from minigrad.compiler.kernels.steps import Step
from minigrad.compiler.listing import kernel_names, name_of, stored_shape
from minigrad.compiler.passes.simplify import simplify
from minigrad.compiler.program import Tape, plan_for
from minigrad.core.context import current, using
from minigrad.core.graph import Node
from minigrad.debug.anomaly import users_line
from minigrad.transforms.graphs import Graph

SECONDS = 0.05  # a quicker call is repeated for so long


class Row(NamedTuple):
    """One step of a program. In a loop, or in pieces, it is called several times; `seconds` is their sum."""

    seconds: float
    calls: int
    kernel: str
    shapes: str
    ops: str
    line: str


class Profile(list[Row]):
    """The steps of one call, in their order. It prints as a table."""

    @property
    def seconds(self) -> float:
        return sum(row.seconds for row in self)

    def __repr__(self) -> str:
        total = self.seconds or 1
        table = [("time (µs)", "share", "calls", "kernel", "shapes", "ops", "line")]
        table += [(f"{x.seconds * 1e6:.1f}", f"{x.seconds / total:.0%}", str(x.calls), *x[2:]) for x in self]
        table.append((f"{self.seconds * 1e6:.1f}", "", "", "in all, on one thread", "", "", ""))
        widths = [max(map(len, column)) for column in zip(*table)]
        cell = lambda i, text: text.rjust(widths[i]) if i < 3 else text.ljust(widths[i])
        return "\n".join("  ".join(map(cell, range(7), row)).rstrip() for row in table)


class _Lines:
    """Notes the user's line behind each node. A derivative belongs to the line of its op."""

    def __init__(self) -> None:
        self.lines: dict[int, str] = {}
        self.unclaimed: list[int] = []

    def made(self, node: Node) -> None:
        mode = current()
        if mode.redoing is not None and mode.redoing.order in self.lines:
            self.lines[node.order] = self.lines[mode.redoing.order]
        else:
            self.lines[node.order] = users_line()
            self.unclaimed += [node.order] * (mode.sweep is not None)

    def derived(self, node: Node, derivative: object) -> None:
        if node.order in self.lines:
            self.lines.update(dict.fromkeys(self.unclaimed, self.lines[node.order]))
        self.unclaimed.clear()


@plumbing
def tick(k: Kernel) -> None:
    """Add the time since the last tick to a tally, and count the call."""
    last, tally = ir.pointer(k.number("last")), ir.pointer(k.number("tally"))
    now = signals.now(k)
    k.store(tally, 0, tally[0] + now - last[0])
    k.store(tally, 1, tally[1] + 1)
    k.store(last, 0, now)


def profile(traced: Callable[[], tuple[Graph, Sequence[np.ndarray]]]) -> Profile:
    """Time the graph that `traced()` makes, on the values that it gives. The results are dropped."""
    with using(observer=(watch := _Lines())):
        graph, values = traced()
        plan = plan_for(simplify(graph))
    # The first of some empty steps starts the clock, and the others show what reading it costs.
    plan.steps[:0] = idle = [Step(end_if(), [], [], is_fence=True) for _ in range(4)]
    clock, tallies = np.zeros(1, np.int64), dict[Step, np.ndarray]()

    def ticks(step: Step) -> list[int]:
        tally = tallies.setdefault(step, np.zeros(2, np.int64))
        places = clock.ctypes.data, tally.ctypes.data
        return [cache.address(tick()), threads.HEADER + 2, 0, *places]

    tape = Tape(plan, after=ticks)
    frame = tape.frame()
    alive = frame.point_at(FIRST, [*values, *(np.empty(y.shape, y.dtype) for y in graph.outputs)])
    totals, end = [np.array([*tallies.values()])], time.perf_counter() + SECONDS
    while len(totals) < 4 or time.perf_counter() < end:
        tape.run(frame, most_threads=1)
        totals.append(np.array([*tallies.values()]))
    del alive
    found, names, rows = dict(zip(tallies, np.diff(totals, axis=0).min(0).tolist())), kernel_names(tape), Profile()
    own_cost = min(found[step][0] for step in idle[1:])
    for step in tape.all_steps():
        if callable(step.code) or not step.is_fence:
            spent, calls = found[step]
            shapes = [_counted(stored_shape(view) for view in views) for views in (step.reads, step.writes)]
            ops = "copy" if step.copies else _counted(node.op.name for node in step.nodes)
            lines = Counter(watch.lines[node.order] for node in step.nodes if node.order in watch.lines)
            line = lines.most_common(1)[0][0] if lines else ""
            seconds = max(0, spent - calls * own_cost) / signals.ticks_a_second()
            rows.append(Row(seconds, calls, name_of(step, names), " -> ".join(shapes), ops, _short(line)))
    return rows


def _counted(names: Iterable[str]) -> str:
    text = " ".join(name if count == 1 else f"{count}×{name}" for name, count in Counter(names).items())
    return text if len(text) <= 60 else text[:59] + "…"


def _short(line: str) -> str:
    """A line without the folder of its file."""
    path, *rest = line.partition(", line ")
    return os.path.basename(path) + "".join(rest)
