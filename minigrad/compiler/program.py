"""A plan as something that runs: a tape of kernel calls, an arena, and a table of addresses."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from minigrad.compiler import templates
from minigrad.compiler.cpu import cache, threads
from minigrad.compiler.lowering import Plan
from minigrad.compiler.memo import remembered
from minigrad.compiler.memory import ARENA, Split, Step, View, aligned_empty, lay_out
from minigrad.compiler.simplify import simplify
from minigrad.transforms.tracing import Graph

_DRIVER = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)  # releases the GIL


class Frame:
    """The memory of one running call: the arena, and the address in each slot."""

    def __init__(self, plan: Plan, arena_bytes: int) -> None:
        self.arena = aligned_empty((arena_bytes,), np.dtype(np.uint8))
        self.slots = (ctypes.c_int64 * plan.slots)()
        for slot, array in [(ARENA, self.arena), *plan.constants.items()]:
            self.slots[slot] = array.ctypes.data

    def array(self, view: View) -> np.ndarray:
        """A view as NumPy sees it."""
        size, root = view.dtype.itemsize, view.buffer.root
        address = self.slots[root.slot] + root.offset + view.offset * size
        strides = tuple(stride * size for stride in view.strides)
        interface = {"data": (address, False), "shape": view.shape, "strides": strides, "typestr": view.dtype.str}
        return np.asarray(SimpleNamespace(__array_interface__={**interface, "version": 3}))


def _cut(args: list[int], split: Split) -> Iterator[int]:
    """The arguments of each piece of a shared step, one piece after the other."""
    length_at = 2 * len(split.moves) + split.level
    for piece in range(split.pieces):
        moved = list(args)
        for array, move in enumerate(split.moves):
            moved[2 * array + 1] += piece * move
        moved[length_at] = min(split.length, args[length_at] - piece * split.length)
        yield from moved


class Tape:
    """The machine code for a plan. It never changes, so threads can share it, each with a frame of its own."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.arena_bytes = lay_out(plan.steps)
        self.steps: dict[int, Step] = {}  # by position
        words: list[int] = []
        ends: dict[Step, int] = {}
        for step in plan.steps:
            if step.is_idle:
                continue
            places = [(x.buffer.root, x.offset * x.dtype.itemsize) for x in step.reads + step.writes]
            args = [word for root, offset in places for word in (root.slot, root.offset + offset)] + step.numbers
            if step.jumps_to is not None:
                args.append(ends[step.jumps_to] - len(words))
            address = cache.kernel(step.code) if isinstance(step.code, str) else 0
            if step.split is not None:
                words += [cache.kernel(threads.ROLL_CALL), 3, threads.BOARD]
                args = [threads.BOARD, address, step.split.pieces, len(args), *_cut(args, step.split)]
                address = cache.kernel(threads.SHARE)
            self.steps[len(words)] = step
            words += [address, len(args) + 2, *args]
            ends[step] = len(words)
        self.words = (ctypes.c_int64 * (len(words) + 2))(*words)  # the zeros at the end stop the driver
        self.driver = cache.kernel(templates.DRIVE)
        self._drive = _DRIVER(self.driver)

    def frame(self) -> Frame:
        return Frame(self.plan, self.arena_bytes)

    def run(self, frame: Frame) -> None:
        position = 0
        while outcome := self._drive(self.words, frame.slots, position):
            position, status = divmod(outcome, 1 << 16)
            if (step := self.steps.get(position)) is None:  # the roll call before a shared step
                threads.call_helpers()
            elif callable(step.code):
                step.code(*map(frame.array, step.reads + step.writes))
            else:
                raise step.errors[status - 1]()
            position += self.words[position + 1]

    def source(self) -> str:
        """Each distinct kernel, then the calls in order."""
        names: dict[str, str] = {}
        calls, depth = [], 0
        for step in self.steps.values():
            name = "numpy"
            if isinstance(step.code, str):
                name = names.setdefault(step.code, f"{step.code[4 : step.code.index('(')]}_{len(names)}")
            depth -= step.jumps_to is not None
            arrays = [", ".join(map(self._describe, views)) for views in (step.reads, step.writes)]
            calls.append(f"# {'    ' * depth}{name}({arrays[0]})" + f" -> {arrays[1]}" * bool(step.writes))
            calls[-1] += f" in {step.split.pieces} pieces" if step.split else ""
            depth += step.code is templates.OPEN_LOOP
        kernels = [f"def {name}{source[source.index('(') :]}" for source, name in names.items()]
        heading = f"# The calls, in order. Their arena takes {self.arena_bytes} bytes."
        return "\n\n".join([*kernels, "\n".join([heading, *calls, ""])])

    @staticmethod
    def _describe(view: View) -> str:
        root = view.buffer.root
        where = f"arena+{root.offset}" if root.slot == ARENA else f"slot{root.slot}"
        shape = [n for n, stride in zip(view.shape, view.strides) if stride and n != 1]  # what is really stored
        return f"{view.dtype}{shape}@{where}".replace(" ", "")


def point_at(frame: Frame, first_slot: int, arrays: Sequence[Any]) -> list[np.ndarray]:
    """Put the arrays' addresses in consecutive slots. Keep the returned arrays alive while the tape runs."""
    arrays = [x if x.flags.c_contiguous and x.flags.aligned else x.copy() for x in map(np.asarray, arrays)]
    frame.slots[first_slot : first_slot + len(arrays)] = [x.ctypes.data for x in arrays]
    return arrays


def tape_for(graph: Graph) -> Tape:
    """The tape of a graph. Its inputs and then its outputs have the slots from `ARENA + 1` on."""

    def build() -> Tape:
        plan = Plan()
        inputs = [plan.external(x.shape, x.dtype) for x in graph.inputs]
        plan.run(simplify(graph), inputs, [plan.external(y.shape, y.dtype) for y in graph.outputs])
        return Tape(plan)

    return remembered(graph, "call", build)


class Program:
    """A compiled graph: arrays in, new arrays out."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.tape = graph, tape_for(graph)
        self._idle: list[Frame] = []  # frames are reused; a call that finds none, in another thread say, makes one

    def __call__(self, *inputs: Any) -> list[np.ndarray]:
        outputs = [np.empty(y.shape, y.dtype) for y in self.graph.outputs]
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = self.tape.frame()
        alive = point_at(frame, ARENA + 1, [*inputs, *outputs])
        self.tape.run(frame)
        self._idle.append(frame)
        return alive[len(inputs) :]

    def source(self) -> str:
        return self.tape.source()
