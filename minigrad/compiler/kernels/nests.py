"""The kernel of a fused loop. Sizes and strides are arguments, so one kernel serves many shapes."""

from __future__ import annotations

import itertools
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minigrad.compiler.cpu import ir
from minigrad.compiler.cpu.arithmetic import ACROSS_LANES, COMBINE
from minigrad.compiler.cpu.ir import Kernel, Value
from minigrad.compiler.kernels import bodies
from minigrad.compiler.kernels.bodies import Name, Operation, literal_value, neutral

STILL, NEXT, FAR = 0, 1, 2  # an array's stride in a loop: 0, 1, or one that the kernel gets as an argument
Axis = tuple[int, list[int]]  # a loop's length, and the stride of each array in it


class Array(NamedTuple):
    dtype: np.dtype
    strides: tuple[int, ...]  # STILL, NEXT or FAR, for each loop
    value: Name | None = None  # what is written to it
    reduction: str | None = None
    revisited: bool = False  # whether an outer loop comes back to an element of a reduction


class Nest(NamedTuple):
    """All that shapes the kernel: `depth` loops, of which number `vector` takes `lanes` elements at a time."""

    depth: int
    vector: int | None
    lanes: int
    arrays: tuple[Array, ...]
    operations: tuple[Operation, ...]
    name: str  # "loop", unless it is the compiler's own, which a listing need not spell out


@lru_cache(maxsize=4096)
def kernel(nest: Nest) -> tuple[Kernel, float]:
    """The kernel, and a guess at the cycles of one iteration. Its numbers are the lengths, and then each FAR stride."""
    writer = _Writer(nest)
    return writer.k, writer.cycles


class _Writer:
    def __init__(self, nest: Nest) -> None:
        self.nest, self.cycles = nest, 1.0 + len(nest.arrays)
        self.k = k = Kernel(nest.name, plumbing=nest.name != "loop")
        self.pointers = [k.array(f"{'xy'[x.value is not None]}{i}", x.dtype) for i, x in enumerate(nest.arrays)]
        self.lengths = [k.number(f"n{level}") for level in range(nest.depth)]
        far = lambda: k.number(f"s{len(k.numbers) - nest.depth}")
        self.strides = [[far() if stride == FAR else stride for stride in x.strides] for x in nest.arrays]
        self.counters: list[Value] = []
        self.values: dict[Name, Value] = {}
        self.live: Any = None
        self.level()

    def level(self) -> None:
        """Write what stands inside the loops that are open. An array is read as soon as its position is known."""
        k, nest, level = self.k, self.nest, len(self.counters)
        for i, array in enumerate(nest.arrays):
            if array.value is None and f"a{i}" not in self.values and not any(array.strides[level:]):
                self.values[f"a{i}"] = k.let(f"a{i}", self.load(i))
        results = [(i, array) for i, array in enumerate(nest.arrays) if array.value is not None]
        gathered = [(i, array) for i, array in results if array.reduction and not array.strides[-1]]
        if level == nest.depth:
            self.compute()
            for i, array in results:
                self.result(i, array)
            return
        for i, array in gathered if level == nest.depth - 1 else ():  # the innermost loop keeps totals in registers
            start = neutral(array.reduction or "", array.dtype).spread(nest.lanes)
            self.values[f"total{i}"] = k.variable(f"total{i}", start)
        is_vector = level == nest.vector
        for counter in k.range("j" if is_vector else f"i{level}", self.lengths[level], 0, nest.lanes**is_vector):
            self.counters.append(counter)
            if is_vector:
                self.live = k.let("live", self.lengths[level] - counter)
            self.level()
        for i, array in gathered if level == nest.depth - 1 else ():
            self.store_total(i, array, self.values[f"total{i}"])

    def place(self, i: int) -> tuple[Value, Any, Any]:
        """The index of an array's current element and, if it is the first of a vector, `live` and the stride."""
        terms = [
            counter if stride is NEXT else counter * stride
            for counter, stride in zip(self.counters, self.strides[i])
            if stride is not STILL
        ]
        index = sum(terms[1:], terms[0]) if terms else ir.value(0)
        stride = STILL if self.nest.vector is None else self.strides[i][self.nest.vector]
        return index, None if stride is STILL else self.live, stride if isinstance(stride, Value) else None

    def load(self, i: int) -> Value:
        index, live, stride = self.place(i)
        self.cycles += self.nest.lanes * (stride is not None)
        return self.pointers[i].load(index, 1 if live is None else self.nest.lanes, live, stride)

    def store(self, i: int, x: Value) -> None:
        index, live, stride = self.place(i)
        self.k.store(self.pointers[i], index, x if live is None else x.spread(self.nest.lanes), live, stride)

    def get(self, name: Name) -> Value:
        return self.values[name] if isinstance(name, str) else literal_value(name)

    def compute(self) -> None:
        statuses = itertools.count(1)

        def check(ok: Value) -> None:
            with self.k.rarely((~ok if ok.lanes == 1 else ~ok & ir.first(self.live, ok.lanes)).any()):
                self.k.leave(next(statuses))

        wanted = [array.value for array in self.nest.arrays if array.value is not None]
        self.cycles += bodies.compute(self.k, self.nest.operations, self.values, wanted, check)

    def result(self, i: int, array: Array) -> None:
        x = self.get(array.value or "")
        if array.reduction is None:
            return self.store(i, x)
        if self.place(i)[1] is None:  # the lanes will be combined, so those past the end must not count
            masked = ir.where(ir.first(self.live, self.nest.lanes), x, neutral(array.reduction, array.dtype))
            is_one_long_row = self.nest.depth == 1 and x.lanes > 1
            x = ir.seldom(self.live < self.nest.lanes, masked, x) if is_one_long_row else masked
        if array.strides[-1]:
            return self.store_total(i, array, x)
        total = self.values[f"total{i}"]
        self.k.set(total, COMBINE[array.reduction](total, x))

    def store_total(self, i: int, array: Array, total: Value) -> None:
        reduction = array.reduction or ""
        if self.place(i)[1] is None:
            total = ACROSS_LANES[reduction](total)
        if array.revisited:
            returns = [counter for counter, stride in zip(self.counters[:-1], array.strides) if not stride]
            earlier = ir.where(sum(returns[1:], returns[0]) > 0, self.load(i), neutral(reduction, array.dtype))
            total = COMBINE[reduction](earlier, total)
        self.store(i, total)
