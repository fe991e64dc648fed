"""The loops and branches among a program's steps, and what they cost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minigrad.compiler.kernels.steps import CALL_CYCLES, Step
from minigrad.compiler.kernels.views import Buffer

UNKNOWN_ITERATIONS = 1000  # assumed of a loop whose length only the running program knows


class Cost(NamedTuple):
    """Of running some steps once."""

    cycles: float
    saving: float  # the cycles that inlining would save
    size: float  # instructions; infinite if some step cannot be inlined


def statements_of(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """Each step alone, but a loop or a branch with all that is inside."""
    remaining = iter(steps)
    for step in remaining:
        if step.region is None:
            yield [step]
        else:
            yield [step, *iter(remaining.__next__, step.region.last), step.region.last]


def iterations_of(statement: Sequence[Step]) -> int:
    region = statement[0].region
    return 1 if region is None else region.iterations or UNKNOWN_ITERATIONS


def cost_of(steps: Sequence[Step]) -> Cost:
    cycles = saving = size = 0.0
    repeats: list[tuple[Step | None, int]] = [(None, 1)]  # for each open region: its last step, and how often it runs
    for step in steps:
        if step.region:
            repeats.append((step.region.last, repeats[-1][1] * iterations_of([step])))
        last, count = repeats[-1]
        overhead = step.inline.saving if step.inline else CALL_CYCLES
        cycles += count * (step.work + overhead)
        saving += count * overhead * bool(step.inline)
        size += step.inline.size if step.inline else float("inf")
        if step is last:
            repeats.pop()
    return Cost(cycles, saving, size)


def users_of(steps: Sequence[Step]) -> Counter[Buffer]:
    """How often each buffer is used."""
    return Counter(view.buffer.root for step in steps for view in step.views)


def parts(region: Sequence[Step]) -> tuple[list[Step], list[Step], Step]:
    """The steps that open a loop or a branch, its body, and the step that closes it."""
    assert region[0].region is not None
    count = region[0].region.head
    return list(region[:count]), list(region[count:-1]), region[-1]
