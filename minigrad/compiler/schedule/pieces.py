"""Cut runs of steps into pieces, which stay in the cache and which threads can share.

Most steps of a network treat each row of the batch alone. A run of such steps can take a few rows through all of them,
and then the next few. What lives only within the run then needs room for one piece, a product's result is used while it
is still in the cache, and threads meet once for the whole run. A sum over the rows, such as a weight's gradient, gets a
total for each piece; these are added up afterwards.

A loop whose body is one such run, as in a recurrent network, is cut whole: each piece takes its rows through all
iterations. A loop without a carry is cut the other way: each piece takes some of the iterations.
Small chains of steps that share nothing, such as the update of each weight, are not cut: each is a task for one thread.

The pieces depend on the shapes alone, so results do not depend on the number of threads.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from minigrad.compiler.cpu import threads
from minigrad.compiler.cpu.ir import ARENA, SCRATCH, Kernel
from minigrad.compiler.kernels.loops import FusedLoop
from minigrad.compiler.kernels.steps import Cut, Step
from minigrad.compiler.kernels.views import ALIGNMENT, Buffer, View
from minigrad.compiler.schedule.memory import lay_out
from minigrad.compiler.schedule.regions import cost_of, iterations_of, parts, statements_of

SHARED_WORK = 40_000  # cycles. Below this, calling another thread does not pay
CALL_WORK = 1500  # cycles that a piece should have for each of its steps, beside which calling them costs little
ITERATION_WORK = 300  # cycles. A loop without a carry whose iterations take fewer gains more from inlining
ITERATION_BYTES = 1 << 26  # that such an iteration may write, since each thread needs its own
TASKS_WORK = 8000  # cycles. Tasks need less, since they add no calls and no totals
LARGEST_TASK = 80_000  # cycles; a longer chain is better cut
TRIFLE = 100  # cycles
MOST_PIECES = 16
STRETCH = 1000  # steps that are looked at together, so that planning stays linear
HORIZON = 60  # steps in its way, after which a run looks no further

# How the pieces of a step meet a buffer. A positive number is a period: piece i of n has the i-th nth of each period.
WHOLE, TANGLED, TOTALS = 0, -1, -2


class Member(NamedTuple):
    """A step of a run. With each slice of the run, its length grows by `scale` and its arrays move by `moves` bytes."""

    step: Step
    number: int | None  # where its length stands; the steps that steer a loop have none
    scale: int
    moves: list[int]
    piece_moves: list[int]  # from piece to piece, which only totals do
    piece: int | None = None  # the only one that runs it, if the pieces are tasks


@dataclass
class Pieces:
    """The code of a step that runs its members for some slices at a time."""

    members: list[Member]
    edges: list[int]  # the first slice of each piece, and the end
    threads: int
    own_bytes: int  # for each thread
    slot_bytes: int  # of those, for its copy of the slots

    @property
    def count(self) -> int:
        return len(self.edges) - 1


def share(steps: list[Step], slots: int) -> list[Step]:
    """The steps, in an order that is as good, with each large run of them made one."""
    users = Counter(buffer for step in steps for buffer in _Access.of(step).touched)
    shared: list[Step] = []
    for is_fence, group in itertools.groupby(_with_loops_cut(steps, users, slots), lambda step: step.is_fence):
        stretch = list(group)
        for start in range(0, len(stretch), STRETCH):
            part = stretch[start : start + STRETCH]
            shared += part if is_fence else _form_runs(part, users, slots)
    return shared


def _with_loops_cut(steps: Sequence[Step], users: Counter[Buffer], slots: int) -> list[Step]:
    done: list[Step] = []
    for statement in statements_of(steps):
        if len(statement) == 1:
            done += statement
            continue
        head, body, closing = parts(statement)
        if shares_iterations(statement):
            done.append(_by_iterations(statement, users, slots))
        elif run := as_one_run(statement):
            done += run.finish(users, slots, head, [closing])
        else:
            done += [*head, *_with_loops_cut(body, users, slots), closing]
    return done


def as_one_run(loop: Sequence[Step]) -> _Run | None:
    """The body of a loop of known length, if threads can each take some of its rows through all iterations."""
    region = loop[0].region
    if region is None or region.iterations is None or region.last.jumps_to is None:
        return None
    body = parts(loop)[1]
    if any(step.is_fence for step in body) or region.iterations * sum(step.work for step in body) < SHARED_WORK:
        return None
    return _whole_run(body)


def shares_iterations(loop: Sequence[Step]) -> bool:
    """Whether it is a loop without a carry, such as one over examples, of which threads should each take a part."""
    region = loop[0].region
    if region is None or not region.is_parallel or (region.iterations or 0) < 2:
        return False
    body = parts(loop)[1]
    if not all(isinstance(step.code, Kernel) for step in body):
        return False
    cost = cost_of(body)
    work = cost.cycles - cost.saving
    written = sum(buffer.nbytes for buffer in {view.buffer.root for step in body for view in step.writes})
    return work >= ITERATION_WORK and iterations_of(loop) * work >= SHARED_WORK and written <= ITERATION_BYTES


def _by_iterations(loop: Sequence[Step], users: Counter[Buffer], slots: int) -> Step:
    (*points, opening), body, closing = parts(loop)
    iterations = iterations_of(loop)
    inside = Counter(buffer for step in body for buffer in _Access.of(step).touched)
    for buffer, count in inside.items():
        if buffer.slot == ARENA and count == users[buffer]:
            buffer.slot = SCRATCH
    members = [Member(step, None, 0, [step.reads[0].strides[0] * step.reads[0].dtype.itemsize], [0]) for step in points]
    members += [Member(opening, 0, 1, [], []), *map(_unmoved, [*body, closing])]
    count = min(iterations, MOST_PIECES)
    return _shared_step(members, [i * iterations // count for i in range(count + 1)], slots, is_fence=True)


def _unmoved(step: Step) -> Member:
    still = [0] * (len(step.reads) + len(step.writes))
    return Member(step, None, 0, still, still)


def _shared_step(members: list[Member], edges: list[int], slots: int, is_fence: bool) -> Step:
    slot_bytes = -(-slots * 8 // ALIGNMENT) * ALIGNMENT
    own_bytes = slot_bytes + lay_out([member.step for member in members], SCRATCH)
    pieces = Pieces(members, edges, min(len(edges) - 1, threads.most()), own_bytes, slot_bytes)
    scratch = View.new((pieces.threads * own_bytes,), np.dtype(np.uint8))
    keeps = [view for member in members for view in member.step.views if view.buffer.root.slot != SCRATCH]
    return Step(pieces, [], [scratch], keeps=keeps, is_fence=is_fence)


def _whole_run(steps: list[Step]) -> _Run | None:
    """All the steps as one run in their own order, unless some cannot join or add up its rows."""
    # Two pieces will do: a step that stayed out would leave the whole loop to one core.
    run, waiting = _Run({step: _Access.of(step) for step in steps}, _Cuts(), least=2), list(steps)
    seed = max(steps, key=lambda step: step.work)
    for step in steps:
        run.cuts[step] = [choice for choice in run.cuts[step] if TOTALS not in choice[1]]
    admitted = [seed] if run.start(seed) else []
    while admitted:
        waiting = [step for step in waiting if step not in admitted]
        admitted = [step for step in waiting if any(run.admit(step, *choice, True) for choice in run.cuts[step])]
    run.steps.sort(key=lambda member: steps.index(member[0]))
    return None if waiting else run


def _form_runs(steps: list[Step], users: Counter[Buffer], slots: int) -> Iterator[Step]:
    """Grow a run around the largest step, and do the same with what is left before it and after it."""
    accesses = {step: _Access.of(step) for step in steps}
    cuts = _Cuts()
    pending = [(steps, False)]
    while pending:
        part, is_settled = pending.pop()
        works = [] if is_settled else [step.work for step in part]
        are_small = sum(works) >= TASKS_WORK and max(works) <= LARGEST_TASK
        if are_small and (tasks := _as_tasks(part, accesses, slots)):
            yield from tasks
        elif sum(works) >= SHARED_WORK and max(works) >= CALL_WORK:
            seed = part[works.index(max(works))]
            least = 2 if sum(works) < 8 * SHARED_WORK else 4  # so little work makes few pieces anyway
            run, place = _Run(accesses, cuts, least), part.index(seed)
            before, after = part[:place], part[place + 1 :]
            for _ in range(2 * run.start(seed)):
                after, earlier = run.grow(after, forward=True)
                before, later = run.grow((before + earlier)[::-1], forward=False)
                before, after = before[::-1], later[::-1] + after
            made = run.finish(users, slots) or [seed]
            sums = made[1:] if isinstance(made[0].code, Pieces) else []  # these may join the run of what uses them
            accesses.update((step, _Access.of(step)) for step in sums)
            pending += [(sums + after, False), (made[: len(made) - len(sums)], True), (before, False)]
        else:
            yield from part


def _as_tasks(steps: list[Step], accesses: dict[Step, _Access], slots: int) -> list[Step] | None:
    """The steps with their independent chains side by side, if there are several and none is worth cutting."""
    before, rest = _trifles_first(steps, accesses)
    after, rest = (part[::-1] for part in _trifles_first(rest[::-1], accesses))
    if not all(isinstance(step.code, Kernel) for step in rest):
        return None
    chains: list[tuple[_Access, list[Step]]] = []
    for step in rest:
        access, chain = _Access(set(), set()), [step]
        access.add(accesses[step])
        for other in [other for other in chains if other[0].meets(access)]:
            access.add(other[0])
            chain = other[1] + chain
            chains = [x for x in chains if x is not other]
        chains.append((access, chain))
    work = lambda steps: sum(step.work for step in steps)
    ordered = sorted((chain for _, chain in chains), key=work, reverse=True)
    if not ordered or work(ordered[0]) > LARGEST_TASK or work(rest) - work(ordered[0]) < TASKS_WORK / 2:
        return None
    count = int(min(len(ordered), MOST_PIECES, max(2, work(rest) / work(ordered[0]))))
    tasks: list[list[Step]] = [[] for _ in range(count)]
    for chain in ordered:
        min(tasks, key=work).extend(chain)
    members = [_unmoved(step)._replace(piece=i) for i, task in enumerate(tasks) for step in task]
    return [*before, _shared_step(members, [*range(count + 1)], slots, is_fence=False), *after]


def _trifles_first(steps: list[Step], accesses: dict[Step, _Access]) -> tuple[list[Step], list[Step]]:
    """The tiny steps that can go ahead of all others, and the others. A step size would tie all chains together."""
    first, others, blocked = list[Step](), list[Step](), _Access(set(), set())
    for step in steps:
        if step.work < TRIFLE and not accesses[step].meets(blocked):
            first.append(step)
        else:
            others.append(step)
            blocked.add(accesses[step])
    return first, others


class _Access(NamedTuple):
    """The buffers that some steps use, and those of them that they write."""

    touched: set[Buffer]
    written: set[Buffer]

    @classmethod
    def of(cls, step: Step) -> _Access:
        return cls({view.buffer.root for view in step.views}, {view.buffer.root for view in step.writes})

    def meets(self, other: _Access) -> bool:
        """Whether the order of the two matters."""
        return not (self.written.isdisjoint(other.touched) and self.touched.isdisjoint(other.written))

    def add(self, other: _Access) -> None:
        self.touched.update(other.touched)
        self.written.update(other.written)


class _Cuts(dict[Step, list[tuple[Cut, list[int]]]]):
    """A step's cuts, each with how it meets each of the step's arrays."""

    def __missing__(self, step: Step) -> list[tuple[Cut, list[int]]]:
        self[step] = []
        for cut in step.cuts():
            if cut.slices < 2:
                continue
            periods = [_period(view, axis) for view, axis in zip(step.reads + step.writes, cut.axes)]
            for i, view in enumerate(step.writes, len(step.reads)):
                if periods[i] == WHOLE:  # the totals of all pieces must be few beside what the step reads
                    read = sum(min(x.distinct.size, x.buffer.nbytes or x.size) for x in step.reads)
                    periods[i], cut = TOTALS, cut._replace(most=min(cut.most, read // (2 * view.distinct.size)))
            if cut.most > 1:
                self[step].append((cut, periods))
        return self[step]


def _period(view: View, axis: int | None) -> int:
    if axis is None:
        return WHOLE
    stride = view.strides[axis]
    period = view.shape[axis] * stride
    if stride < 0:
        return TANGLED
    reaches = [(n - 1) * s for i, (n, s) in enumerate(zip(view.shape, view.strides)) if i != axis and s % period]
    start = view.offset % period
    low, high = start + sum(min(reach, 0) for reach in reaches), start + sum(max(reach, 0) for reach in reaches)
    return period if low >= 0 and high < stride else TANGLED


class _Run:
    def __init__(self, accesses: dict[Step, _Access], cuts: _Cuts, least: int) -> None:
        """No step may join that would leave fewer than `least` pieces."""
        self.accesses, self.cuts, self.least = accesses, cuts, least
        self.steps: list[tuple[Step, Cut, list[int]]] = []
        self.access = _Access(set(), set())
        self.periods: dict[Buffer, set[int]] = {}
        self.slices, self.most = 0, MOST_PIECES

    def start(self, seed: Step) -> bool:
        by_merit = sorted(self.cuts[seed], key=lambda choice: -min(choice[0].slices, choice[0].most, 2))
        return any(self.admit(seed, cut, periods, True) for cut, periods in by_merit)

    def grow(self, others: list[Step], forward: bool) -> tuple[list[Step], list[Step]]:
        """Take in what can join, nearest first. Returns the steps that stay, and those that cross the run."""
        staying, crossing, blocked = list[Step](), list[Step](), _Access(set(), set())
        for i, step in enumerate(others):
            if len(staying) > HORIZON:
                return staying + others[i:], crossing
            access = self.accesses[step]
            is_free = not access.meets(blocked)
            is_related = is_free and not access.touched.isdisjoint(self.access.touched)
            if is_related and any(self.admit(step, cut, periods, forward) for cut, periods in self.cuts[step]):
                continue
            if is_free and not access.meets(self.access):
                crossing.append(step)
            else:
                staying.append(step)
                blocked.add(access)
        return staying, crossing

    def admit(self, step: Step, cut: Cut, periods: list[int], forward: bool) -> bool:
        """Add a step, if each of its pieces would meet only the same piece of the others."""
        slices = math.gcd(self.slices, cut.slices)
        mine: dict[Buffer, list[int]] = {}
        for view, period in zip(step.reads + step.writes, periods):
            mine.setdefault(view.buffer.root, []).append(period)
        is_linked = not self.steps
        for buffer, own in mine.items():
            theirs = self.periods.get(buffer, set())
            is_linked |= own[0] > 0 and own[0] in theirs
            if buffer in self.access.written or buffer in self.accesses[step].written:
                is_alone = len(own) == 1 and not theirs
                if not is_alone and (len({*own, *theirs}) > 1 or own[0] in (WHOLE, TANGLED)):
                    return False
        if not is_linked or min(slices, cut.most) < min(self.slices, self.most, self.least):
            return False
        self.steps.insert(len(self.steps) if forward else 0, (step, cut, periods))
        self.access.add(self.accesses[step])
        for buffer, own in mine.items():
            self.periods.setdefault(buffer, set()).update(own)
        self.slices, self.most = slices, min(self.most, cut.most)
        return True

    def finish(
        self, users: Counter[Buffer], slots: int, head: Sequence[Step] = (), tail: Sequence[Step] = ()
    ) -> list[Step]:
        """The run as one step, and those that add up its totals; or the steps as they were, if they are too small.

        `head` and `tail` are the steps that make a loop of it.
        """
        steps = [step for step, _, _ in self.steps]
        work = sum(step.work for step in steps)
        if work < SHARED_WORK and not head:
            return steps
        most = min(self.slices, self.most, max(2, work / max(SHARED_WORK / 2, CALL_WORK * len(steps))))
        count = 2 ** int(math.log2(most))
        grain = 16 if self.slices >= 256 * count else 1  # whole vectors
        edges = [*(i * self.slices // count // grain * grain for i in range(count)), self.slices]
        length = max(b - a for a, b in itertools.pairwise(edges))

        inside = Counter(buffer for step in steps for buffer in self.accesses[step].touched)
        members, sums = [], []
        private: dict[Buffer, Buffer] = {}
        for step, cut, periods in self.steps:
            views, moves, piece_moves = [], [], []
            for i, (view, axis, period) in enumerate(zip(step.reads + step.writes, cut.axes, periods)):
                root, size = view.buffer.root, view.dtype.itemsize
                move = 0 if axis is None else view.shape[axis] * view.strides[axis] * size // self.slices
                if root.slot == ARENA and inside[root] == users[root] and period * size == root.nbytes:
                    own = private.setdefault(root, Buffer(move * length, SCRATCH))
                    view, move = view._replace(buffer=own), 0
                elif period == TOTALS:
                    view, total = _totals(view, count, cut.totals[i - len(step.reads)])
                    sums.append(total)
                    total.nodes = step.nodes
                views.append(view)
                moves.append(move)
                piece_moves.append(view.buffer.nbytes // count if period == TOTALS else 0)
            moved = replace(step, reads=views[: len(step.reads)], writes=views[len(step.reads) :])
            members.append(Member(moved, cut.number, step.numbers[cut.number] // self.slices, moves, piece_moves))

        members = [*map(_unmoved, head), *members, *map(_unmoved, tail)]
        return [_shared_step(members, edges, slots, is_fence=bool(head)), *sums]


def _totals(view: View, count: int, reduction: str | None) -> tuple[View, Step]:
    """Where the first piece puts its share of a reduction, and the step that combines those of all pieces."""
    result = view.distinct
    span = 1 + sum((n - 1) * stride for n, stride in zip(result.shape, result.strides))
    span += -span % (ALIGNMENT // view.dtype.itemsize)  # so that two threads never write to one cache line
    buffer = Buffer(count * span * view.dtype.itemsize)
    totals = View(buffer, view.dtype, (count, *result.shape), (span, *result.strides))
    loop = FusedLoop(totals.shape, "join_pieces")
    loop.write(result.broadcast(totals.shape), loop.read(totals), reduction)
    return view._replace(buffer=buffer, offset=0), loop.step()
