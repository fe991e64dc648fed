"""Turn a simplified graph into steps: views become strides, and fused groups become loops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from minigrad.compiler import templates
from minigrad.compiler.fusion import REDUCTIONS, VIEWS, fuse, is_fusable, loop_shape, same_elements, squeezed
from minigrad.compiler.kernels import products
from minigrad.compiler.kernels.loops import FusedLoop, Result, copy, fill
from minigrad.compiler.memory import ALIGNMENT, ARENA, Buffer, Lifetimes, Step, View
from minigrad.compiler.simplify import literal
from minigrad.core.graph import Node, Shape
from minigrad.ops.pointwise import REQUIRE, Elementwise
from minigrad.ops.reductions import reduced_shape
from minigrad.transforms.tracing import Graph

CACHED_TABLE = 1 << 19  # bytes; the rows of a larger table are worth prefetching


class Plan:
    """The steps of a program, and the slots that they address memory through."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.slots = ARENA + 1
        self.constants: dict[int, np.ndarray] = {}  # by slot
        self.cursors: dict[int, tuple[int, int]] = {}  # slot -> its loop's counter, and the elements it moves a turn

    def slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def external(self, shape: Shape, dtype: np.dtype) -> View:
        """A contiguous array whose address is given at each call."""
        return View.new(shape, dtype, self.slot())

    def constant(self, value: Any) -> View:
        array = np.require(value, requirements=["C", "A"])
        view = self.external(array.shape, array.dtype)
        self.constants[view.buffer.slot] = array
        return view

    def copied(self, view: View) -> View:
        fresh = View.new(view.shape, view.dtype)
        self.steps += copy(view, fresh)
        return fresh

    def reshaped(self, view: View, shape: Shape) -> View:
        return view.reshaped(shape) or self.reshaped(self.copied(view), shape)

    def run(self, graph: Graph, inputs: Sequence[View], targets: Sequence[View]) -> None:
        """Add the steps that compute a graph into the targets, which may be among its inputs."""
        start = len(self.steps)
        block = _Block(self, graph, inputs)
        results = [block.view(y) for y in graph.outputs]
        # Each result gets a whole buffer of its own, which can then be merged with its target.
        pending: dict[Buffer, tuple[View, View]] = {}
        for result, target in zip(results, targets):
            if not target.size or (result.buffer is target.buffer and result.layout == target.layout):
                continue
            if result.buffer not in block.buffers or result.buffer in pending or not result.is_whole:
                result = self.copied(result)
            pending[result.buffer] = result, target
        steps = self.steps[start:]
        lifetimes = Lifetimes(steps, [result for result, _ in pending.values()])
        for step in steps:  # a copy that is the last use of its source needs no new buffer: scatters work in place
            whole = step.copies and step.reads[0].is_whole and step.writes[0].is_whole
            if whole and step.reads[0].buffer in block.buffers and step.writes[0].buffer.root.slot == ARENA:
                lifetimes.overwrite(step.reads[0].buffer.root, step.writes[0].buffer.root)
        for result, target in pending.values():
            if not lifetimes.overwrite(target.buffer.root, result.buffer.root):
                self.steps += copy(result, target)

    def loop(
        self, body: Graph, turns: View, carry: list[View], xs: list[View], fixed: list[View], ys: list[View]
    ) -> None:
        """Add a loop of one or more turns that updates `carry` in place, reads rows of xs and writes rows of ys."""
        counter, rows = self.slot(), []
        for view in xs + ys:
            slot = self.slot()
            self.cursors[slot] = counter, view.strides[0]
            self.steps.append(Step(templates.POINT, [view], [], [slot]))
            rows.append(View(Buffer(0, slot), view.dtype, view.shape[1:], view.strides[1:]))
        opening = Step(templates.OPEN_LOOP, [turns], [], [counter], keeps=carry)
        self.steps.append(opening)
        self.run(body, carry + rows[: len(xs)] + fixed, carry + rows[len(xs) :])
        moves = [view.strides[0] * view.dtype.itemsize for view in xs + ys]
        keeps = carry + xs + fixed + ys
        self.steps.append(
            Step(templates.CLOSE_LOOP, [], [], [counter, len(moves), *moves], keeps=keeps, jumps_to=opening)
        )


class _Block:
    """The lowering of one graph. An op that is not fused has a method `lower_<its name>`, or is left to NumPy."""

    def __init__(self, plan: Plan, graph: Graph, inputs: Sequence[View]) -> None:
        self.plan = plan
        self.views: dict[Node, Any] = dict(zip(graph.inputs, inputs))
        self.buffers: set[Buffer] = set()  # those made here, which nothing outside knows
        groups = fuse(graph)
        group_of = {node: number for number, group in enumerate(groups) for node in group}
        self.stored = {same_elements(y) for y in graph.outputs}
        for node in graph.nodes:
            if same_elements(node) is node:
                sources = map(same_elements, node.inputs)
                self.stored.update(x for x in sources if group_of.get(x) != group_of.get(node))
        for group in groups:
            if is_fusable(group[0]):
                self.lower_fused(group)
            else:
                (node,) = group
                name = "in_numpy" if isinstance(node.op, Elementwise) else node.op.name  # a user's op may have any name
                lower = getattr(self, f"lower_{name}", self.lower_in_numpy)
                self.views[node] = lower(node, *map(self.view, node.inputs), **node.params)

    def new(self, shape: Shape, dtype: np.dtype) -> View:
        view = View.new(shape, dtype)
        self.buffers.add(view.buffer)
        return view

    def new_copy(self, source: View) -> View:
        view = self.plan.copied(source)
        self.buffers.add(view.buffer)
        return view

    def view(self, node: Node) -> Any:
        chain = [node]
        while chain[-1] not in self.views and chain[-1].op in VIEWS:
            chain.append(chain[-1].inputs[0])
        if chain[-1] not in self.views:
            self.views[chain[-1]] = self.plan.constant(chain[-1].value)
        for viewer in reversed(chain[:-1]):
            base, params = self.views[viewer.inputs[0]], viewer.params
            match viewer.op.name:
                case "reshape":
                    self.views[viewer] = self.plan.reshaped(base, viewer.shape)
                case "transpose":
                    self.views[viewer] = base.transposed(params["axes"])
                case "broadcast_to":
                    self.views[viewer] = base.broadcast(viewer.shape)
                case "slice":
                    self.views[viewer] = base.sliced(params["window"])
                case "pick":
                    self.views[viewer] = base[params["index"]]
        return self.views[node]

    def lower_fused(self, group: list[Node]) -> None:
        loop = FusedLoop(squeezed(loop_shape(group[0])))
        names: dict[Node, str] = {}

        def in_loop(view: View, shape: Shape) -> View:
            return view.broadcast(shape).sliced([0 if n == 1 else range(n) for n in shape])

        def name(x: Node, user: Node) -> str:
            if same_elements(x) in names:
                return names[same_elements(x)]
            if (number := literal(x)) is not None and x.dtype.kind != "b":  # it takes its dtype from another operand
                typed = any(other.dtype == x.dtype and literal(other) is None for other in user.inputs[-2:])
                text = repr(number).removesuffix(".0") if number else repr(number)
                return (f"({text})" if text[0] == "-" else text) if typed else f"{x.dtype}({text})"
            if x.value is not None and not x.shape:  # an operand for each use: numbers that happen to be equal
                return loop.read(in_loop(self.plan.constant(x.value), loop_shape(user)))  # must not change the source
            return loop.read(in_loop(self.view(x), loop_shape(user)))

        for node in group:
            operands = [name(x, node) for x in node.inputs]
            if node.op in REDUCTIONS:
                self.views[node] = self.new(node.shape, node.dtype)
                kept = self.plan.reshaped(self.views[node], reduced_shape(loop_shape(node), node.params["axes"]))
                loop.results.append(Result(in_loop(kept, loop_shape(node)), operands[0], node.op.name))
                continue
            if node.op is REQUIRE:
                loop.check(operands[0], partial(node.params["error"], node.params["message"]))
            names[node] = loop.compute(node.op.code.format(*operands, dtype=node.dtype))
            if node in self.stored:
                self.views[node] = self.new(node.shape, node.dtype)
                loop.results.append(Result(in_loop(self.views[node], node.shape), names[node]))
        self.plan.steps += loop.steps()

    def lower_in_numpy(self, node: Node, *inputs: View, **params: Any) -> View:
        def run(*arrays: np.ndarray) -> None:
            with np.errstate(all="ignore"):
                arrays[-1][...] = node.op.value(*arrays[:-1], **params)

        out = self.new(node.shape, node.dtype)
        self.plan.steps.append(Step(run, list(inputs), [out]))
        return out

    def lower_concatenate(self, node: Node, *parts: View, axis: int) -> View:
        out, start = self.new(node.shape, node.dtype), 0
        for part in parts:
            self.plan.steps += copy(part, out.along(axis, range(start, start := start + part.shape[axis])))
        return out

    def lower_embed(self, node: Node, x: View, window: Any, shape: Shape) -> View:
        out = self.new(node.shape, node.dtype)
        self.plan.steps += fill(out, 0) + copy(x, out.sliced(window))
        return out

    def lower_cumsum(self, node: Node, x: View, axis: int) -> View:
        out = self.new_copy(x)
        if (n := node.shape[axis]) > 1:
            later = out.along(axis, range(1, n))
            loop = FusedLoop(later.shape)
            total = loop.compute(f"{loop.read(out.along(axis, range(n - 1)))} + {loop.read(later)}")
            loop.results.append(Result(later, total))
            self.plan.steps += loop.steps(in_order=True)
        return out

    def _rows(self, view: View, count: int, width: int) -> View:
        """The view as a matrix with contiguous rows."""
        matrix = self.plan.reshaped(view, (count, width))
        return matrix if matrix.strides[1] == 1 or width == 1 else self.plan.copied(matrix)

    def lower_take(self, node: Node, table: View, rows: View) -> View:
        out, length, width = self.new(node.shape, node.dtype), table.shape[0], math.prod(table.shape[1:])
        table, rows = self._rows(table, length, width), self._rows(rows, 1, rows.size)
        counter, move = self.plan.cursors.get(rows.buffer.slot, (0, 0))
        turns_ahead = max(1, 4 // rows.size) if move and table.size * table.dtype.itemsize > CACHED_TABLE else 0
        source = templates.TAKE.format(dtype=node.dtype, line=ALIGNMENT // node.dtype.itemsize, **_row_walk(width))
        numbers = [rows.size, length, width, table.strides[0], counter, turns_ahead, turns_ahead * move]
        self.plan.steps.append(Step(source, [table, rows], [out], numbers, [_bad_index(length)]))
        return out

    def lower_scatter(self, node: Node, x: View, rows: View, values: View, add: bool) -> View:
        length, width = x.shape[0], math.prod(x.shape[1:])
        if not rows.size:
            return x
        values, rows = self._rows(values, rows.size, width), self._rows(rows, 1, rows.size)
        out = self.new_copy(x)
        source = templates.SCATTER.format(dtype=node.dtype, result="old + new" if add else "new", **_row_walk(width))
        numbers = [rows.size, length, width, values.strides[0]]
        self.plan.steps.append(Step(source, [values, rows], [out], numbers, [_bad_index(length)]))
        return out

    def lower_matmul(self, node: Node, a: View, b: View) -> View:
        def stacked(view: View) -> View:
            lead, matrix = node.shape[:-2], view.shape[-2:]
            stack = self.plan.reshaped(view.broadcast(lead + matrix), (math.prod(lead), *matrix))
            return stack if products.blas_layout(stack) else stacked(self.plan.copied(view))

        if max(*a.shape[-2:], b.shape[-1]) >= 2**31:
            return self.lower_in_numpy(node, a, b)
        a, b, out = stacked(a), stacked(b), self.new(node.shape, node.dtype)
        if products.suits_tiles(a, b):
            self.plan.steps.append(products.tiled_product(a, b, out))
        else:
            self.plan.steps.append(products.blas_product(a, b, self.plan.constant(np.array([1, 0], node.dtype)), out))
        return out

    def lower_scan(self, node: Node, *inputs: View, body: Graph, counts: tuple[int, int], specs: Any) -> list[View]:
        carry = [self.new_copy(x) for x in inputs[: counts[0]]]
        xs, fixed = list(inputs[counts[0] : sum(counts)]), list(inputs[sum(counts) :])
        ys = [self.new(spec.shape, spec.dtype) for spec in specs[counts[0] :]]
        self.plan.loop(body, self.plan.constant(np.int64(xs[0].shape[0])), carry, xs, fixed, ys)
        return carry + ys


def _row_walk(width: int) -> dict[str, str]:
    """How a template goes along a row. A lone number gets no mask: a load must wait long for a masked store."""
    return {"lanes": "LANES", "live": ", width - j"} if width > 1 else {"lanes": "1", "live": ""}


def _bad_index(length: int) -> Any:
    return partial(IndexError, f"an index is out of bounds for an axis of size {length}")
