"""Make one function of a loop or a stretch of small steps, where calling them costs more than their work.

Such a function has its shapes fixed, so each new shape compiles anew. A cost model decides whether that pays.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from minigrad.compiler.cpu.ir import ARENA
from minigrad.compiler.kernels.functions import Function
from minigrad.compiler.kernels.steps import Step
from minigrad.compiler.kernels.views import Buffer
from minigrad.compiler.schedule import pieces
from minigrad.compiler.schedule.regions import Cost, cost_of, iterations_of, parts, statements_of, users_of

LEAST_SAVING = 4000  # cycles in a call; less is lost beside what Python spends on that call
LEAST_SHARE = 0.15  # of the time of the loop's body in which it is saved
BEATS_THREADS = 0.5  # a smaller share is worth less than a second core
FUNCTION_SIZE = 40_000  # instructions; LLVM's time grows faster than a function does
PROGRAM_SIZE = 60_000  # instructions in all functions, which bounds the first call
ONCE_STEPS = 500  # code that runs once in a call has the least to gain, and a longer stretch would not repay compiling
POLL_CYCLES = 10**7  # between two looks at the clock, at most


def inline(steps: list[Step]) -> list[Step]:
    """The steps, with those that are better off together replaced by functions."""
    return _Inliner(steps).block(steps, runs=1)


def _pays(cost: Cost, runs: int) -> bool:
    return runs * cost.saving >= LEAST_SAVING and cost.saving >= LEAST_SHARE * cost.cycles


def _stretches(statements: list[list[Step]]) -> Iterator[list[list[Step]]]:
    """Consecutive statements that fit one function, and each of the others alone."""
    stretch: list[list[Step]] = []
    size = 0.0
    for statement in statements:
        is_for_threads = _is_better_cut(statement) or pieces.shares_iterations(statement)
        own = float("inf") if is_for_threads else cost_of(statement).size
        if stretch and size + own > FUNCTION_SIZE:
            yield stretch
            stretch, size = [], 0
        stretch.append(statement)
        size += own
    if stretch:
        yield stretch


def _is_better_cut(statement: list[Step]) -> bool:
    """Whether it is a loop that gains more if each thread takes some of its rows."""
    cost = cost_of(statement)
    return cost.saving < BEATS_THREADS * cost.cycles and pieces.as_one_run(statement) is not None


class _Inliner:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.users = users_of(steps)
        self.room = float(PROGRAM_SIZE)

    def block(self, steps: Sequence[Step], runs: int) -> list[Step]:
        """The body of a loop or a branch, or the whole program, which runs so often in a call."""
        statements = [*statements_of(steps)]
        plain = cost_of([first for first, *rest in statements if not rest])
        is_too_long = runs == 1 and len(statements) > ONCE_STEPS
        if is_too_long or not _pays(plain, runs):
            return [step for statement in statements for step in self.statement(statement, runs)]
        done: list[Step] = []
        for stretch in _stretches(statements):
            joined = [*itertools.chain(*stretch)]
            cost = cost_of(joined)
            if len(stretch) > 1 and cost.size <= self.room and cost.saving >= LEAST_SHARE * cost.cycles:
                done.append(self.function(joined))
            else:
                done += [step for statement in stretch for step in self.statement(statement, runs)]
        return done

    def statement(self, steps: list[Step], runs: int) -> list[Step]:
        """A loop or a branch as one function, or else with functions inside."""
        cost = cost_of(steps)
        if len(steps) == 1:  # such as the factorization of a stack of small matrices
            return [self.function(steps)] if cost.saving >= LEAST_SAVING else steps
        if _is_better_cut(steps):
            return steps
        fits = cost.size <= min(FUNCTION_SIZE, self.room) and not pieces.shares_iterations(steps)
        if fits and _pays(cost, runs):
            return [self.function(steps)]
        head, body, closing = parts(steps)
        return [*head, *self.block(body, runs * iterations_of(steps)), closing]

    def function(self, steps: Sequence[Step]) -> Step:
        cost, inside = cost_of(steps), users_of(steps)
        self.room -= cost.size
        private = {buffer for buffer, count in inside.items() if buffer.slot == ARENA and count == self.users[buffer]}
        written = {view.buffer.root for step in steps for view in step.writes}
        scanned = set[Buffer]()
        for step in reversed(steps):
            if step.code.name == "point":  # a write through a cursor goes to the array that it runs over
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
        return Step(f, reads, writes, f.arguments, f.errors, cost.cycles - cost.saving, nodes=nodes)
