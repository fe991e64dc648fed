"""Compiled code for solvers: a loop that keeps its state in place, and functions that hand-written loops can call."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from minigrad.compiler.cpu.ir import FIRST
from minigrad.compiler.listing import source
from minigrad.compiler.program import loop_tape
from minigrad.compiler.schedule.memory import aligned_empty
from minigrad.core.graph import TraceError
from minigrad.core.tensor import Tensor, as_node, copy_of
from minigrad.core.trees import flatten
from minigrad.transforms import forks
from minigrad.transforms.cache import remembered
from minigrad.transforms.control import common_length, same_kind
from minigrad.transforms.graphs import Graph
from minigrad.transforms.prepared import Prepared, prepare
from minigrad.transforms.taps import Token

Step = Callable[[Any, Any, Any], Any]
KEPT_ARENA = 1 << 23  # bytes of scratch memory that one loop may leave to the next


def _own_copy(x: Any) -> np.ndarray:
    value = as_node(x, copy=False).value
    array = aligned_empty(value.shape, value.dtype)
    array[...] = value
    return array


def _pure(f: Callable[..., Any], args: tuple[Any, ...], strict: bool) -> Prepared:
    found = prepare(f, *args, strict=strict)
    signature = found.variant.signature
    if signature.draws or any(place.kind is not Token for place in signature.written):
        raise TraceError("this function must be pure, but it assigns a State or a gradient, or calls mg.random")
    return found


def _iteration(step: Step, state: Any, x: Any, fixed: Any) -> list[Tensor]:
    old, structure = flatten(state)
    return same_kind(structure.leaves_of(step(structure.build(map(copy_of, old)), x, fixed)), old, structure.paths)


class Loop:
    """A compiled `scan` whose carry is donated: `for x in xs: state = step(state, x, fixed)`, any number at a time.

    `state` is copied once into buffers, which `.state` shows and every iteration updates in place. `xs` is an example
    of the trees that `run` will get. The arrays of `fixed` are borrowed, and not copied if they are C-contiguous.
    `strict` is as for `prepare`. Without `copy`, the state's own arrays are the buffers, and must be C-contiguous.

    >>> loop = Loop(lambda total, x, scale: total + scale * x, 0.0, np.ones(1), fixed=10.0)
    >>> loop.run(np.array([1.0, 2.0]))
    >>> loop.run(np.array([3.0]))
    >>> loop.state
    array(60.)
    """

    def __init__(
        self, step: Step, state: Any, xs: Any, fixed: Any = (), strict: bool = False, copy: bool = True
    ) -> None:
        self._tape: Any = None
        if copy:
            leaves, structure = flatten(state)
            state = structure.build(map(_own_copy, leaves))
        self.state = state
        is_flat = type(xs) is list and all(type(x) is np.ndarray for x in xs)  # which saves a walk at each run
        self._xs = None if is_flat else flatten(xs)[1]
        examples = self._xs.leaves_of(xs) if self._xs else xs
        self._rows = [(x.shape[1:], x.dtype) for x in map(np.asarray, examples)]
        row = [np.empty(*kind) for kind in self._rows]
        self._call = partial(_iteration, step), (state, self._xs.build(row) if self._xs else row, fixed), strict
        self.retrace()

    def retrace(self) -> None:
        """Look the step up again, so that later iterations see what it reaches as it is now. The state stays."""
        found = _pure(*self._call)
        graph, inputs, signature = found.graph, found.inputs(), found.variant.signature
        carry = self.buffers = inputs[: len(graph.outputs) - len(signature.written)]
        if signature.written:  # the token of the taps joins the carry
            token = len(inputs) - len(signature.read) + signature.read.index(signature.written[0])
            order = sorted(range(len(inputs)), key=lambda i: i >= len(carry) and i != token)
            graph = Graph([graph.inputs[i] for i in order], graph.nodes, graph.outputs)
            inputs, carry = [inputs[i] for i in order], [*carry, _own_copy(inputs[token])]
        counts = len(carry), len(self._rows)
        if "loop" not in found.notes:
            with forks.lock:
                found.notes["loop"] = remembered(graph, ("loop", counts), lambda: loop_tape(graph, *counts))
            found.variant.note_size(found.notes["loop"].nbytes + min(found.notes["loop"].arena_bytes, KEPT_ARENA))
        if found.notes["loop"] is not self._tape:
            self._idle = found.notes.setdefault("frames", [])
            self._tape = found.notes["loop"]
            try:
                self._frame = self._idle.pop()
            except IndexError:
                self._frame = self._tape.frame()
        self._alive = self._frame.point_at(FIRST + 1 + len(self._rows), carry + inputs[sum(counts) :])

    def __del__(self) -> None:
        """Leave a small frame to the next loop: making one takes as long as a short run."""
        if self._tape is not None and self._tape.arena_bytes <= KEPT_ARENA:
            self._idle.append(self._frame)

    def run(self, xs: Any) -> None:
        """Do one iteration for each row of xs."""
        arrays = [np.asarray(x) for x in self._xs.leaves_of(xs)] if self._xs else xs
        if [(x.shape[1:], x.dtype) for x in arrays] != self._rows:
            raise ValueError(
                "the rows of xs must have the shapes and dtypes of the example that the loop was built with"
            )
        if count := common_length(arrays):
            arrays = self._frame.point_at(FIRST, [np.array(count, np.int64), *arrays])
            self._tape.run(self._frame)

    def source(self) -> str:
        """The generated code."""
        return source(self._tape)


class Exported:
    """A compiled function with fixed arrays `.inputs` and `.outputs`. Call it here, or `invoke(handle)` in a kernel."""

    def __init__(self, f: Callable[..., Any], examples: tuple[Any, ...], strict: bool) -> None:
        leaves, structure = flatten(examples)
        self.inputs = [_own_copy(x) for x in leaves]
        self.outputs: list[np.ndarray] = []
        self.handle = np.zeros(3, np.int64)
        self._call = f, structure.build(self.inputs), strict
        self.retrace()

    def retrace(self) -> None:
        """Look the function up again, to see what it reaches as it is now. The arrays and the handle stay."""
        found = _pure(*self._call)
        tape, ends = found.variant.compiled.program.tape, found.graph.outputs
        if tape.needs_python:
            raise TraceError("the function needs NumPy between its kernels, so a kernel cannot call it")
        self.outputs = self.outputs or [aligned_empty(y.shape, y.dtype) for y in ends]
        if [(y.shape, y.dtype) for y in ends] != [(y.shape, y.dtype) for y in self.outputs]:
            raise TraceError("the function's results no longer have the shapes and dtypes that it was exported with")
        self._tape, self._frame = tape, tape.frame()
        self._alive = self._frame.point_at(FIRST, found.inputs() + self.outputs)
        self.handle[:] = tape.driver, tape.address, ctypes.addressof(self._frame.slots)

    def __call__(self) -> None:
        self._tape.run(self._frame, most_threads=1)  # as from a kernel, which cannot call helpers


def export(f: Callable[..., Any], *examples: Any, strict: bool = False) -> Exported:
    """Compile f for arrays like the examples, so that a `native` function can call it. `strict` is as for `prepare`."""
    return Exported(f, examples, strict)
