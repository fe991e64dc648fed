"""Make one function of a loop or a stretch of small steps, where calling them costs more than their work.

Such a function has its shapes fixed, so each new shape compiles anew. A cost model decides whether that pays.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minigrad.compiler.cpu.ir import ARENA
from minigrad.compiler.kernels import control
from minigrad.compiler.kernels.functions import Function
from minigrad.compiler.kernels.steps import CALL_CYCLES, Step
from minigrad.compiler.kernels.views import Buffer
from minigrad.compiler.schedule import pieces

LEAST_SAVING = 4000  # cycles in a call; less is lost beside what Python spends on that call
LEAST_SHARE = 0.15  # of the time of the loop's body in which it is saved
BEATS_THREADS = 0.5  # a smaller share is worth less than a second core
UNKNOWN_ITERATIONS = 1000  # assumed of a loop whose length only the running program knows
FUNCTION_SIZE = 40_000  # instructions; LLVM's time grows faster than a function does
PROGRAM_SIZE = 100_000  # instructions in all functions, which bounds the first call
POLL_CYCLES = 10**7  # between two looks at the clock, at most


class Cost(NamedTuple):
    """Of running some steps once."""

    cycles: float
    saving: float  # the cycles that inlining would save
    size: float  # instructions; infinite if some step cannot be inlined


def inline(steps: list[Step]) -> list[Step]:
    """The steps, with those that are better off together replaced by functions."""
    return _Inliner(steps).block(steps, runs=1)


def _statements(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """Each step alone, but a loop or a branch with all that is inside."""
    remaining = iter(steps)
    for step in remaining:
        if step.region is None:
            yield [step]
        else:
            last = step.region.last
            yield [step, *itertools.takewhile(lambda inner, last=last: inner is not last, remaining), last]  # type: ignore[misc]


def _iterations(statement: Sequence[Step]) -> int:
    region = statement[0].region
    return 1 if region is None else region.iterations or UNKNOWN_ITERATIONS


def _cost(steps: Sequence[Step]) -> Cost:
    cycles = saving = size = 0.0
    repeats: list[tuple[Step | None, int]] = [(None, 1)]  # for each open region: its last step, and how often it runs
    for step in steps:
        if step.region:
            repeats.append((step.region.last, repeats[-1][1] * _iterations([step])))
        last, count = repeats[-1]
        overhead = step.inline.saving if step.inline else CALL_CYCLES
        cycles += count * (step.work + overhead)
        saving += count * overhead * bool(step.inline)
        size += step.inline.size if step.inline else float("inf")
        if step is last:
            repeats.pop()
    return Cost(cycles, saving, size)


class _Inliner:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.users = _users(steps)
        self.room = float(PROGRAM_SIZE)

    def block(self, steps: Sequence[Step], runs: int) -> list[Step]:
        """The body of a loop or a branch, or the whole program, which runs so often in a call."""
        statements = [*_statements(steps)]
        plain = _cost([first for first, *rest in statements if not rest])
        if not self.pays(plain, runs):
            return [step for statement in statements for step in self.statement(statement, runs)]
        done: list[Step] = []
        for stretch in self.stretches(statements, runs):
            joined = [*itertools.chain(*stretch)]
            cost = _cost(joined)
            if len(stretch) > 1 and cost.size <= self.room and cost.saving >= LEAST_SHARE * cost.cycles:
                done.append(self.function(joined))
            else:
                done += [step for statement in stretch for step in self.statement(statement, runs)]
        return done

    def pays(self, cost: Cost, runs: int) -> bool:
        """Code that runs once in a call has the least to gain, so it must at least fit one function."""
        is_repaid = runs > 1 or cost.saving / CALL_CYCLES * 50 <= FUNCTION_SIZE
        return is_repaid and runs * cost.saving >= LEAST_SAVING and cost.saving >= LEAST_SHARE * cost.cycles

    def stretches(self, statements: list[list[Step]], runs: int) -> Iterator[list[list[Step]]]:
        """Consecutive statements that fit one function, and each of the others alone."""
        stretch: list[list[Step]] = []
        size = 0.0
        for statement in statements:
            own = float("inf") if self.is_for_threads(statement) else _cost(statement).size
            if stretch and size + own > FUNCTION_SIZE:
                yield stretch
                stretch, size = [], 0
            stretch.append(statement)
            size += own
        if stretch:
            yield stretch

    def is_for_threads(self, statement: list[Step]) -> bool:
        cost = _cost(statement)
        return cost.saving < BEATS_THREADS * cost.cycles and pieces.as_one_run(statement) is not None

    def statement(self, steps: list[Step], runs: int) -> list[Step]:
        """A loop or a branch as one function, or else with functions inside."""
        if len(steps) == 1 and not (steps[0].inline and steps[0].inline.saving >= LEAST_SAVING):
            return steps
        if self.is_for_threads(steps):
            return steps
        cost = _cost(steps)
        if cost.size <= min(FUNCTION_SIZE, self.room) and self.pays(cost, max(2, runs)):
            return [self.function(steps)]
        if len(steps) == 1:
            return steps
        head = 1 + sum(1 for _ in itertools.takewhile(lambda x: x.is_fence and not x.region, steps[1:-1]))
        return [*steps[:head], *self.block(steps[head:-1], runs * _iterations(steps)), steps[-1]]

    def function(self, steps: Sequence[Step]) -> Step:
        cost, inside = _cost(steps), _users(steps)
        self.room -= cost.size
        private = {buffer for buffer, count in inside.items() if buffer.slot == ARENA and count == self.users[buffer]}
        written = {view.buffer.root for step in steps for view in step.writes}
        scanned = set[Buffer]()
        for step in reversed(steps):
            if step.code is control.point():  # a write through a cursor goes to the array that it runs over
                scanned.add(array := step.reads[0].buffer.root)
                if any(buffer.slot == step.numbers[0] for buffer in written):
                    written.add(array)
        has_loops = any(step.region and step.region.last.jumps_to for step in steps)
        period = max(1, int(POLL_CYCLES / sum(step.work + 1 for step in steps))) if has_loops else None
        f = Function(private, written, scanned, period)
        for step in steps:
            assert step.inline is not None
            step.inline.write(f)
        reads, writes = f.finish()
        nodes = [*dict.fromkeys(node for step in steps for node in step.nodes)]
        return Step(f, reads, writes, f.arguments, f.errors, nodes=nodes)


def _users(steps: Sequence[Step]) -> Counter[Buffer]:
    return Counter(view.buffer.root for step in steps for view in step.views)
