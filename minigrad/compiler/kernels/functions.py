"""A function that does the work of many small steps, with all shapes fixed.

Small arrays lie on its stack. Short loops are unrolled, so their indices are constants, and LLVM then keeps those
arrays in registers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Set
from contextlib import AbstractContextManager
from typing import TypeVar

import numpy as np

from minigrad.compiler.cpu import ir, signals
from minigrad.compiler.cpu.ir import Index, Kernel, Pointer, Value
from minigrad.compiler.kernels.views import Buffer, View

T = TypeVar("T")

STACK_BYTES = 512  # a larger temporary stays in the arena
COPIED_BYTES = 256  # a smaller array from outside is copied in before the loops, and out after them
MASK_SIZE = 64  # numbers; a constant of so few zeros and ones, such as an identity matrix, becomes part of the code


def offset_of(indices: Iterable[Index], strides: Iterable[int], start: Index = 0) -> Index:
    """start + Σ index · stride, with the constant terms added up here and now."""
    terms = [start, *(i if stride == 1 else i * stride for i, stride in zip(indices, strides) if stride)]
    constant = sum(term for term in terms if not isinstance(term, Value))
    unknown = [term for term in terms if isinstance(term, Value)]
    if not unknown:
        return constant
    return sum([*unknown[1:], *[constant] * bool(constant)], unknown[0])


class Function(Kernel):
    """A kernel that finds its arrays by their views, and collects its arguments while it is written.

    `private` are the buffers that no other step uses, and `written` those that it changes. It answers signals after
    every `period` iterations; a function without loops has None.
    """

    def __init__(self, private: Set[Buffer], written: Set[Buffer], scanned: Set[Buffer], period: int | None) -> None:
        super().__init__("inlined")
        self.private, self.written, self.scanned = private, written, scanned
        self.views: list[View] = []  # for its arrays
        self.arguments: list[int] = []  # for its numbers
        self.errors: list[Callable[[], Exception]] = []
        self.remaining: dict[int, Value] = {}  # by the slot of a loop's counter: its iterations from this one on
        self._pointers: dict[Buffer, Pointer] = {}
        self._prologue: list[ir.Statement] = []
        self._epilogue: list[ir.Statement] = []
        self._open: list[AbstractContextManager[object]] = []
        self._serial = itertools.count()
        self._has_loops = period is not None
        if period is not None:
            self._period = self.argument(period)
            self._countdown = self.variable("countdown", self._period)

    def unique(self, name: str) -> str:
        return f"{name}_{next(self._serial)}"

    def finish(self) -> tuple[list[View], list[View]]:
        """The arrays that it only reads, and those that it writes. That is the order of its arguments."""
        self.body = self._prologue + self.body + self._epilogue
        is_written = [view.buffer in self.written for view in self.views]
        self.arrays = [array for _, array in sorted(zip(is_written, self.arrays), key=lambda pair: pair[0])]
        reads = [view for view, changes in zip(self.views, is_written) if not changes]
        return reads, [*itertools.compress(self.views, is_written)]

    def argument(self, number: int) -> Value:
        """A number that stays out of the code, so that another one compiles nothing."""
        self.arguments.append(number)
        return self.number(self.unique("n"))

    # Memory

    def pointer(self, view: View, is_index: bool = False) -> Pointer:
        """The start of a view's buffer. Constant indices become part of the code."""
        buffer = view.buffer.root
        if buffer not in self._pointers:
            with self.into(self._prologue):
                self._pointers[buffer] = self._place(buffer, view.dtype, is_index)
        return self._pointers[buffer]

    def _place(self, buffer: Buffer, dtype: np.dtype, is_index: bool) -> Pointer:
        size, constant = buffer.nbytes // dtype.itemsize, buffer.value
        if constant is not None and size <= MASK_SIZE and (is_index or _is_mask(constant)):
            local = self.local("constant", dtype, size)
            for i, number in enumerate(constant.flat):
                self.store(local, i, ir.value(number, dtype))
            return local
        is_whole = buffer.nbytes and buffer not in self.scanned  # a cursor has no size, and rows may go on beyond it
        if is_whole and buffer in self.private and buffer.nbytes <= STACK_BYTES:
            return self.local("t", dtype, size)
        array = self.array(self.unique("x"), dtype)
        self.views.append(View(buffer, dtype, (size,), (1,)))
        if not (is_whole and self._has_loops and buffer.nbytes <= COPIED_BYTES):
            return array
        local = self.local("t", dtype, size)
        self.copy(array, local, size)
        if buffer in self.written:
            with self.into(self._epilogue):
                self.copy(local, array, size)
        return local

    def point(self, view: View, address: Pointer) -> View:
        """From here on, the view's buffer starts at this address."""
        self._pointers[view.buffer] = self.let("row", address)
        return view

    def row(self, matrix: View, i: Index) -> View:
        start = self.pointer(matrix).at(offset_of([i], matrix.strides, matrix.offset))
        return self.point(View(Buffer(0), matrix.dtype, matrix.shape[1:], matrix.strides[1:]), start)

    def get(self, view: View, *indices: Index) -> Value:
        return self.let("a", self.pointer(view)[offset_of(indices, view.strides, view.offset)])

    def put(self, view: View, indices: Iterable[Index], x: Value | float) -> None:
        self.store(self.pointer(view), offset_of(indices, view.strides, view.offset), x)

    def copy(self, source: Pointer, target: Pointer, size: int) -> None:
        """This leaves it to LLVM whether the numbers move one by one or as vectors."""
        self.do(ir.call("memcpy", target, source, ir.value(size * source.dtype.itemsize), returns=None))

    # Control

    def count(self, start: Index, stop: Index, unrolled: bool, step: int = 1) -> Iterable[Index]:
        if unrolled:
            assert not isinstance(start, Value) and not isinstance(stop, Value)
            return range(start, stop, step)
        return self.range("i", stop, start, step)

    def fail_if(self, condition: Value, error: Callable[[], Exception]) -> None:
        self.errors.append(error)
        with self.rarely(condition):
            self.leave(len(self.errors))

    def enter(self, block: AbstractContextManager[T]) -> T:
        """Open a loop or a branch, which a later step closes."""
        self._open.append(block)
        return block.__enter__()

    def close_branch(self) -> None:
        self._open.pop().__exit__(None, None, None)

    def close_loop(self) -> None:
        self.set(self._countdown, self._countdown - 1)
        with self.rarely(self._countdown == 0):
            self.set(self._countdown, self._period)
            interrupted = signals.poll(self)
            with self.when(interrupted > 0):
                self.leave(interrupted)
        self.close_branch()


def _is_mask(constant: np.ndarray) -> bool:
    return constant.size > 1 and bool(np.isin(constant, (0, 1)).all())
