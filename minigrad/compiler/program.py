"""A plan as something that runs: a tape of kernel calls, an arena, and a table of addresses."""

from __future__ import annotations

import ctypes
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np

from minigrad.compiler.cpu import cache, entry, signals, threads
from minigrad.compiler.cpu.entry import Entry
from minigrad.compiler.cpu.ir import (
    ARENA,
    CONSTANTS,
    POSITION,
    SIGNALS,
    THREADS,
    Kernel,
)
from minigrad.compiler.kernels.steps import Step
from minigrad.compiler.kernels.views import View
from minigrad.compiler.passes.simplify import simplify
from minigrad.compiler.schedule import inlining, pieces
from minigrad.compiler.schedule.lowering import lower
from minigrad.compiler.schedule.memory import aligned_empty, lay_out
from minigrad.compiler.schedule.pieces import Pieces
from minigrad.compiler.schedule.plan import Plan
from minigrad.core.graph import Spec
from minigrad.transforms.cache import remembered
from minigrad.transforms.graphs import Graph

BYTE = np.dtype(np.uint8)
OWN_ARENA = 1 << 20  # bytes. Programs that need more share their arenas
STEP_BYTES = 4000  # roughly, of the Python objects that describe a step and its nodes


class Frame:
    """The memory of one running call: the arena, and the address in each slot."""

    def __init__(self, plan: Plan, arena_bytes: int) -> None:
        self.arena = aligned_empty((arena_bytes,), BYTE)
        self.slots = (ctypes.c_int64 * plan.slots)()
        self.address = ctypes.addressof(self.slots)
        self.signals = signals.Record()
        self.slots[SIGNALS] = ctypes.addressof(self.signals)
        self.slots[THREADS] = 1
        self.pool = aligned_empty((len(plan.pool),), BYTE)
        self.pool[:] = plan.pool
        for slot, array in [(ARENA, self.arena), (CONSTANTS, self.pool), *plan.constants.items()]:
            self.slots[slot] = array.ctypes.data

    def array(self, view: View) -> np.ndarray:
        """A view as NumPy sees it."""
        size, root = view.dtype.itemsize, view.buffer.root
        address = self.slots[root.slot] + root.offset + view.offset * size
        strides = tuple(stride * size for stride in view.strides)
        interface = {"data": (address, False), "shape": view.shape, "strides": strides, "typestr": view.dtype.str}
        return np.asarray(SimpleNamespace(__array_interface__={**interface, "version": 3}))

    def point_at(self, first_slot: int, arrays: Sequence[np.ndarray | np.generic]) -> object:
        """Put the addresses of arrays in consecutive slots. Keep the result alive for the run."""
        if first_slot + len(arrays) > len(self.slots):
            raise ValueError("more arrays than the program has slots for")
        if entry.locator()((np.ndarray, *arrays), self.address + 8 * first_slot):
            return self.point_at(first_slot, entry.plain(arrays))
        return arrays


def _arguments(step: Step) -> list[int]:
    words: list[int] = []
    for view in step.reads + step.writes:
        root = view.buffer.root
        words += root.slot, root.offset + view.offset * view.dtype.itemsize
    return words + step.numbers


def _fail(error: Callable[[], Exception], frame: Frame) -> None:
    raise error()


def _run_in_python(step: Step, frame: Frame) -> None:
    step.code(*map(frame.array, step.reads + step.writes))


class Tape:
    """The machine code for a plan. It never changes, so threads can share it, each with a frame of its own.

    `after(step)` may give words to put after a step's call, as a profile does.
    """

    def __init__(self, plan: Plan, after: Callable[[Step], list[int]] = lambda step: []) -> None:
        self.plan, self._after = plan, after
        self.steps = pieces.share(inlining.inline([step for step in plan.steps if not step.is_idle]), plan.slots)
        self.arena_bytes = lay_out(self.steps)
        self.is_shared = any(isinstance(step.code, Pieces) for step in self.steps)
        self.needs_python = any(callable(step.code) for step in self.steps)
        with cache.compiling(self._kernels()):
            if self.is_shared:
                threads.allowed()  # its first call takes a while, which need not add to the wait
        # What Python does when the driver comes back with 1, 2, …
        self._events: list[Callable[[Frame], None]] = [lambda frame: threads.call_helpers(frame.slots[THREADS])]
        calls = {step: self._shared(step) if isinstance(step.code, Pieces) else self._call(step) for step in self.steps}
        self.words = np.array(self._joined(calls), np.int64)
        self.driver, self.address = cache.address(threads.drive()), self.words.ctypes.data
        self._drive = threads.KERNEL(self.driver)

    def _kernels(self) -> list[Kernel]:
        sharing = [threads.roll_call(), threads.share(), threads.help_out()] if self.is_shared else []
        own = [step.code for step in self.all_steps() if isinstance(step.code, Kernel)]
        return [*own, threads.drive(), entry.enter(), *sharing]

    def all_steps(self) -> Iterator[Step]:
        """In order, with the steps of a run in its place."""
        for step in self.steps:
            yield from (member.step for member in step.code.members) if isinstance(step.code, Pieces) else [step]

    def _joined(self, calls: dict[Step, list[int]]) -> list[int]:
        """A tape of these calls, with the distances of its jumps."""
        words: list[int] = []
        spans: dict[Step, tuple[int, int]] = {}
        for step, call in calls.items():
            spans[step] = len(words), len(words) + len(call)
            words += call + self._after(step)
        for step, (start, end) in spans.items():
            if step.jumps_to is not None:
                words[start + 2] = spans[step.jumps_to][1] - end
        return [*words, 0]

    def _call(self, step: Step) -> list[int]:
        args, first_event = _arguments(step), len(self._events)
        if isinstance(step.code, Kernel):
            self._events += [partial(_fail, error) for error in step.errors]
            return [cache.address(step.code), threads.HEADER + len(args), first_event, *args]
        self._events.append(partial(_run_in_python, step))
        return [threads.IN_PYTHON, threads.HEADER, first_event]

    def _shared(self, step: Step) -> list[int]:
        """A roll call, and a call of `share` that holds a tape for each piece."""
        run: Pieces = step.code
        tapes = self._tasks(run) if run.members[0].piece is not None else self._slices(run)
        job = [threads.BOARD, run.count, run.threads, cache.address(threads.drive())]
        args = [*_arguments(step), *job, self.plan.slots, run.slot_bytes, run.own_bytes, tapes.shape[1]]
        args += tapes.ravel().tolist()
        roll_call = [cache.address(threads.roll_call()), threads.HEADER + 1, 0, threads.BOARD]
        return [*roll_call, cache.address(threads.share()), threads.HEADER + len(args), 0, *args]

    def _slices(self, run: Pieces) -> np.ndarray:
        """The same calls for each piece, on other rows."""
        calls = {member.step: self._call(member.step) for member in run.members}
        words, start = self._joined(calls), 0
        by_row, by_piece, by_length = np.zeros((3, len(words)), np.int64)  # how the words differ from piece to piece
        for member in run.members:
            end = start + threads.HEADER + 2 * len(member.moves)
            offsets = slice(start + threads.HEADER + 1, end, 2)
            by_row[offsets], by_piece[offsets] = member.moves, member.piece_moves
            if member.number is not None:
                words[end + member.number], by_length[end + member.number] = 0, member.scale
            start += len(calls[member.step]) + len(self._after(member.step))
        starts, lengths, piece = run.edges[:-1], np.diff(run.edges), range(run.count)
        return words + np.outer(starts, by_row) + np.outer(piece, by_piece) + np.outer(lengths, by_length)

    def _tasks(self, run: Pieces) -> np.ndarray:
        """Other calls for each piece. Zeros fill up the shorter tapes."""
        own = lambda i: {member.step: self._call(member.step) for member in run.members if member.piece == i}
        tapes = [self._joined(own(i)) for i in range(run.count)]
        return np.array([*itertools.zip_longest(*tapes, fillvalue=0)], np.int64).T

    @property
    def nbytes(self) -> int:
        """The memory that it and one frame hold, but for an arena that is shared, and for machine code."""
        constants = len(self.plan.pool) + sum(array.nbytes for array in self.plan.constants.values())
        own_arena = self.arena_bytes if self.arena_bytes <= OWN_ARENA else 0
        return self.words.nbytes + constants + own_arena + STEP_BYTES * len(self.plan.steps)

    def frame(self) -> Frame:
        return Frame(self.plan, self.arena_bytes)

    def run(self, frame: Frame, most_threads: int = threads.MOST_THREADS) -> None:
        slots = frame.slots
        slots[POSITION] = 0
        if self.is_shared:
            slots[THREADS] = min(most_threads, threads.allowed())
        self.go_on(frame, self._drive(self.address, frame.address))

    def go_on(self, frame: Frame, event: int) -> None:
        """Do what the driver came back for, and let it go on, until it is through."""
        while event:
            if event >= signals.INTERRUPTED:
                signals.reraise(frame.signals)
            self._events[event - 1](frame)
            event = self._drive(self.address, frame.address)


def plan_for(graph: Graph) -> Plan:
    """The plan of a simplified graph. Its inputs and then its outputs have the slots from `FIRST` on."""
    plan = Plan()
    inputs = [plan.external(x.shape, x.dtype) for x in graph.inputs]
    lower(plan, graph, inputs, [plan.external(y.shape, y.dtype) for y in graph.outputs])
    return plan


def loop_tape(graph: Graph, carried: int, scanned: int) -> Tape:
    """A loop that updates its carry in place. The graph goes from the carry, a row and the rest to the next carry.

    The slots from `FIRST` on hold the number of iterations, the arrays of rows, the carry and the rest. One tape serves
    any number of iterations, so a run gives the same bits however it is cut.
    """
    plan = Plan()
    count = plan.external((), np.dtype(np.int64))
    arrays = [plan.external((1, *x.shape), x.dtype) for x in graph.inputs[carried : carried + scanned]]
    carry = [plan.external(x.shape, x.dtype) for x in graph.inputs[:carried]]
    fixed = [plan.external(x.shape, x.dtype) for x in graph.inputs[carried + scanned :]]
    with plan.loop(count, carry, arrays, fixed) as rows:
        lower(plan, simplify(graph), carry + rows + fixed, carry)
    return Tape(plan)


def tape_for(graph: Graph) -> Tape:
    return remembered(graph, "call", lambda: Tape(plan_for(simplify(graph))))


_idle_arenas: list[np.ndarray] = []  # one for each call that ever ran at the same time as others


def _drop_arenas(size: int) -> None:
    """A program is gone, and with it the reason for arenas of its size."""
    if any(len(arena) == size for arena in _idle_arenas):
        _idle_arenas.clear()


class Program:
    """A compiled graph: arrays in, new arrays out."""

    def __init__(self, graph: Graph) -> None:
        self.tape = tape_for(graph)
        self._inputs = len(graph.inputs)
        self._results = [Spec(y.shape, y.dtype) for y in graph.outputs]
        self._idle: list[tuple[Frame, Entry]] = []  # a call that finds none, in another thread say, makes one
        self._borrows = self.tape.arena_bytes > OWN_ARENA
        if self._borrows:
            weakref.finalize(self, _drop_arenas, self.tape.arena_bytes)

    def __call__(self, *inputs: np.ndarray | np.generic) -> list[np.ndarray]:
        try:
            frame, door = idle = self._idle.pop()
        except IndexError:
            frame = Frame(self.tape.plan, 0 if self._borrows else self.tape.arena_bytes)
            frame, door = idle = frame, Entry(self.tape.address, frame.address, self._inputs, self._results)
        if self.tape.is_shared:
            frame.slots[THREADS] = threads.allowed()
        if self._borrows:
            arena = _borrow_arena(self.tape.arena_bytes)
            frame.slots[ARENA] = arena.ctypes.data
        if (results := door.run(*inputs)) is None:
            copies = entry.plain(inputs)
            if (results := door.run(*copies)) is None:
                raise ValueError(f"the program takes {self._inputs} arrays, but got {len(inputs)}")
        if event := door.words[entry.EVENT]:
            self.tape.go_on(frame, event)
        if self._borrows:
            _idle_arenas.append(arena)
        self._idle.append(idle)
        return results


def _borrow_arena(size: int) -> np.ndarray:
    with suppress(IndexError):
        if len(arena := _idle_arenas.pop()) >= size:
            return arena
        del arena  # before its successor is made
    return aligned_empty((size,), BYTE)
