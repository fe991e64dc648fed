"""Rewrite scans, so that a backward pass does not run the forward one again.

Each scan is first dissolved into the graph around it. Its body's nodes then stand for "the value in iteration t", and
refer to the arrays outside directly. So what no iteration changes is outside already, and what two loops both compute
is one node. The loops are then put together anew, each with just what is asked of it.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minigrad.compiler.passes.rewriter import Params, Rewriter, Rule
from minigrad.compiler.schedule.fusion import CHEAP, VIEWS
from minigrad.core.context import using
from minigrad.core.graph import BUNDLE, NO_PARAMS, Node, Op, Shape, Spec, ancestors
from minigrad.ops.base import OPS, PICK
from minigrad.ops.indexing import EMBED, SLICE
from minigrad.ops.pointwise import ASTYPE
from minigrad.ops.products import MATMUL
from minigrad.ops.reductions import SUM
from minigrad.ops.shapes import RESHAPE, TRANSPOSE
from minigrad.transforms.control import SCAN
from minigrad.transforms.graphs import Graph, Simplified

KEPT_BYTES = 1 << 26  # for a loop, beyond its carries. A longer one computes its body again instead

# In a loop: a row of an array, and a carry. After it: a carry's last value, and a node's values in all iterations.
ROW, CARRY, LAST, STACK = (Op(name, None, None) for name in ("row", "carry", "last", "stack"))


@dataclass(eq=False)
class Scan:
    number: int  # from 1; a loop uses only those before it
    length: int
    backwards: bool  # whether it starts at the last row
    starts: dict[Node, Node] = field(default_factory=dict)  # by carry
    updates: dict[Node, Node] = field(default_factory=dict)


@dataclass
class _Facts:
    varies: bool = False  # from one iteration to the next
    home: int = 0  # the last loop whose carries it depends on
    after: int = 0  # the last loop that must have ended


class ScanRewriter(Rewriter):
    """A rewriter that dissolves each scan that it meets, and puts the loops together at the end."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        super().__init__(rules)
        self.loops: list[Scan] = []
        self.facts: dict[Node, _Facts] = defaultdict(_Facts)
        self.inside: Scan | None = None

    def emit(self, op: Op, inputs: Sequence[Node], params: Params, shape: Shape, dtype: np.dtype) -> Any:
        if op is SCAN and not isinstance(params["body"], Simplified):
            if self.inside:  # a rule has made it, in the body of another
                return super().emit(op, inputs, params | {"backwards": False}, shape, dtype)
            return self.dissolve(list(inputs), self.rewrite_inner(params["body"]), params["counts"])
        return super().emit(op, inputs, params, shape, dtype)

    def constant(self, value: np.ndarray | np.generic, weak: bool = False) -> Node:
        value = np.asarray(value)
        if value.ndim and len(value) > 1 and value.strides[0] < 0:
            return self.flip(self.constant(np.flip(value, 0)))  # by this a backward pass finds the forward one's rows
        return super().constant(value, weak)

    def key(self, op: Op, inputs: Sequence[Node], params: Params, dtype: np.dtype) -> Hashable:
        """An op with several results stays in its loop, so loops of other lengths cannot share it."""
        length = self.inside.length if self.inside and dtype is BUNDLE else None
        return super().key(op, inputs, params, dtype), length

    def made(self, node: Node) -> None:
        super().made(node)
        if self.loops or node.op is ROW:
            self.note(node)

    def note(self, node: Node) -> None:
        facts = [self.facts[x] for x in node.inputs]
        if node.op in (LAST, STACK):
            facts = [_Facts(after=node.params["loop"].number)]
        elif node.op is ROW:
            facts.append(_Facts(varies=True))
        elif node.op is CARRY or (node.dtype is BUNDLE and self.inside):  # a callback, say, stays in its loop
            facts.append(_Facts(varies=True, home=self.inside.number if self.inside else 0))
        varies, home, after = (max(column) for column in zip(*(vars(x).values() for x in facts or [_Facts()])))
        self.facts[node] = _Facts(varies, home, after)

    # Dissolving

    def dissolve(self, inputs: list[Node], body: Graph, counts: tuple[int, int]) -> list[Node]:
        """The results of a scan."""
        n, m = counts[0], sum(counts)
        telling = [x for x in inputs[n:m] if _is_history(x.inputs[0] if _is_flip(x) else x)] or inputs[n:m]
        loop = Scan(len(self.loops) + 1, inputs[n].shape[0], _is_flip(telling[0]))
        in_order = self.flip if loop.backwards else lambda x: x
        arrays = [*map(in_order, inputs[n:m])]
        rows = [x.params["node"] if _is_history(x) else self.node(ROW, [x], x.shape[1:], x.dtype) for x in arrays]

        def inline(loop: Scan) -> list[Node]:
            self.inside = loop
            results = self.inline(body, [*loop.starts, *rows, *inputs[m:]])
            self.inside = None
            return results

        for earlier in self.loops:  # the same recurrence again, as a derivative runs it for its history
            if (earlier.length, earlier.backwards, [*earlier.starts.values()]) == (
                loop.length,
                loop.backwards,
                inputs[:n],
            ):
                results = inline(earlier)
                if results[:n] == [*earlier.updates.values()] and all(self.fits(y, earlier) for y in results[n:]):
                    loop = earlier
                    break
        else:
            self.loops.append(loop)
            self.inside = loop
            loop.starts = {self.node(CARRY, [], x.shape, x.dtype, loop=loop, i=i): x for i, x in enumerate(inputs[:n])}
            results = inline(loop)
            loop.updates = dict(zip(loop.starts, results))
        lasts = [self.node(LAST, [], x.shape, x.dtype, loop=loop, node=x) for x in loop.starts]
        if any(map(_is_history, arrays)):
            lasts = self.with_sums_sunk(loop, lasts, body)
        return lasts + [in_order(self.stack(y, loop)) for y in results[n:]]

    def node(self, op: Op, inputs: list[Node], shape: Shape, dtype: np.dtype, **params: object) -> Node:
        return self.shared(op, inputs, params, shape, dtype)

    def stack(self, x: Node, loop: Scan) -> Node:
        """A node's values in the order of the rows, from the first loop that can give them."""
        if x.op is ROW:
            return x.inputs[0]
        home = self.loops[self.facts[x].home - 1]
        loop = home if self.facts[x].home and self.fits(x, home) else loop
        return self.node(STACK, [], (loop.length, *x.shape), x.dtype, loop=loop, node=x)

    def fits(self, x: Node, loop: Scan) -> bool:
        """Whether that loop could compute x."""
        return self.facts[x].after < loop.number >= self.facts[x].home

    def flip(self, x: Node) -> Node:
        return x.inputs[0] if _is_flip(x) else self.node(SLICE, [x], x.shape, x.dtype, window=_flip(x))

    def with_sums_sunk(self, loop: Scan, lasts: list[Node], body: Graph) -> list[Node]:
        """A total to which each iteration adds a product, as a weight's gradient is, is one product after the loop."""
        uses = Counter(x for node in body.nodes for x in node.inputs) + Counter(body.outputs)
        sunk, stacked = list(lasts), set[Node]()
        for i, (carry, update) in enumerate(loop.updates.items()):
            is_total = update.op is OPS["add"] and update.inputs[0] is carry and uses[body.inputs[i]] == 1
            if is_total and uses[body.outputs[i]] == 1 and (total := self.summed(update.inputs[1], loop, stacked)):
                sunk[i] = self.emit(update.op, [loop.starts[carry], total], NO_PARAMS, carry.shape, carry.dtype)
        return sunk if _bytes(stacked) <= KEPT_BYTES else lasts

    def summed(self, x: Node, loop: Scan, stacked: set[Node]) -> Node | None:
        """The sum of x over all iterations, if x is made of products and sums."""
        if x.op in (OPS["add"], OPS["negative"], ASTYPE, RESHAPE, TRANSPOSE, EMBED) and x.dtype.kind == "f":
            parts: list[Any] = [self.summed(part, loop, stacked) for part in x.inputs]
            return self.emit(x.op, parts, x.params, x.shape, x.dtype) if all(parts) else None
        if x.op in (OPS["multiply"], OPS["chain"]) and sum(self.facts[y].varies for y in x.inputs) == 1:
            parts = [self.summed(y, loop, stacked) if self.facts[y].varies else y for y in x.inputs]
            return self.emit(x.op, parts, x.params, x.shape, x.dtype) if all(parts) else None
        if x.op is MATMUL and len(x.shape) == 2 and x.inputs[0].op is TRANSPOSE:
            parts, rows = [x.inputs[0].inputs[0], x.inputs[1]], loop.length * x.inputs[1].shape[0]
            total = lambda a, b: a.reshape(rows, -1).T @ b.reshape(rows, -1)
        elif x.op is SUM and x.dtype.kind == "f":
            (terms,) = x.inputs
            parts, axes = [terms.inputs[0] if terms.op is ASTYPE else terms], (0, *x.params["axes"])
            total = lambda a: a.astype(x.dtype).sum(axes).reshape(x.shape)  # type: ignore[assignment,misc]
        else:
            return None
        stacks = [self.stack(part, loop) for part in parts]
        stacked.update(stacks)
        return self.expand(total, *stacks)

    # Putting the loops together

    def assemble(self, inputs: list[Node], outputs: list[Node]) -> Graph:
        if not self.loops:
            return super().assemble(inputs, outputs)
        live: set[Node] = set()
        asked: dict[Scan, list[Node]] = defaultdict(list)

        def need(roots: Iterable[Node]) -> None:
            for node in ancestors(roots, lambda node: node not in live):
                if node.op in (LAST, STACK) and node not in live:
                    asked[node.params["loop"]].append(node)
                live.add(node)

        need(outputs)
        scans = {}
        for loop in reversed(self.loops):
            if asked[loop]:
                scans[loop] = self.scan(loop, asked[loop])
                need(scans[loop][0].inputs)
        new = {x: x for x in live if x.op is None}
        nodes: list[Node] = []
        for node in sorted(live - new.keys(), key=lambda x: (self.facts[x].after, x.op not in (LAST, STACK), x.order)):
            if node.op not in (LAST, STACK):
                nodes.append(self.copy(node, new))
                continue
            scan, indices = scans[node.params["loop"]]
            if scan not in new:
                nodes.append(self.copy(scan, new))
            params = {"index": indices[node], "spec": Spec(node.shape, node.dtype)}
            new[node] = Node(None, node.shape, node.dtype, op=PICK, inputs=(new[scan],), params=params)
            nodes.append(new[node])
        return Simplified(inputs, nodes, [new[y] for y in outputs])

    def copy(self, node: Node, new: dict[Node, Node]) -> Node:
        inputs = tuple(new.get(x, x) for x in node.inputs)
        new[node] = Node(None, node.shape, node.dtype, op=node.op, inputs=inputs, params=node.params)
        if self.observer is not None:
            with using(redoing=node):
                self.observer.made(new[node])
        return new[node]

    def scan(self, loop: Scan, asked: list[Node]) -> tuple[Node, dict[Node, int]]:
        """The loop as a node, and the index of each result that is asked of it."""
        ys = [node.params["node"] for node in asked if node.op is STACK]
        roots = [*ys, *(node.params["node"] for node in asked if node.op is LAST)]
        carries: list[Node] = []
        inner = lambda x: self.facts[x].varies and x.op is not ROW
        while more := [x for x in ancestors(roots, inner) if x in loop.starts and x not in carries]:
            carries += more
            roots += [loop.updates[x] for x in more]
        kept = self.kept(loop, roots, ancestors(roots, inner))
        reached = ancestors(roots, lambda x: inner(x) and x not in kept)
        rows = {x: self.stack(x, loop) for x in reached if x.op is ROW or x in kept}
        if not rows:  # a scan takes its length from an array
            rows[Node(None, (), np.dtype(bool))] = self.constant(np.broadcast_to(False, loop.length))
        fixed = [x for x in reached if not self.facts[x].varies and (x.value is None or x.shape)]

        new = {x: Node(None, x.shape, x.dtype) for x in [*carries, *rows, *fixed]}
        arguments = list(new.values())
        nodes = [self.copy(x, new) for x in reached if x not in new and x.op is not None]
        results = [*map(loop.updates.__getitem__, carries), *ys]
        specs = [Spec(y.shape if i < len(carries) else (loop.length, *y.shape), y.dtype) for i, y in enumerate(results)]
        body = Simplified(arguments, nodes, [new.get(y, y) for y in results])
        params = {"body": body, "counts": (len(carries), len(rows)), "specs": tuple(specs), "backwards": loop.backwards}
        inputs = *map(loop.starts.__getitem__, carries), *rows.values(), *fixed
        index = lambda x, op: carries.index(x) if op is LAST else len(carries) + ys.index(x)
        scan = Node(None, (), BUNDLE, op=SCAN, inputs=inputs, params=params)
        return scan, {node: index(node.params["node"], node.op) for node in asked}

    def kept(self, loop: Scan, roots: Sequence[Node], nodes: list[Node]) -> set[Node]:
        """The nodes that earlier loops store for this one: their carries, and what it would cost more to compute."""
        is_earlier = lambda x: 0 < (home := self.facts[x].home) < loop.number and self.fits(x, self.loops[home - 1])
        histories = {x for x in nodes if x.op is CARRY and x not in loop.starts}
        wanted = {x for node in nodes if not is_earlier(node) for x in node.inputs} | set(roots)
        for node in reversed(nodes):  # in place of a view, the array behind it
            if node in wanted and node.op in VIEWS and node.op is not PICK:
                wanted.add(node.inputs[0])
        kept, at_hand = set(histories), set(histories)
        for node in filter(is_earlier, nodes):
            is_cheap = (node.op in VIEWS and node.op is not PICK) or node.op.name in CHEAP  # type: ignore[union-attr]
            if is_cheap and all(x in at_hand or not is_earlier(x) for x in node.inputs):
                at_hand.add(node)
            elif node in wanted and node.dtype is not BUNDLE:
                kept.add(node)
                at_hand.add(node)
        return kept if loop.length * _bytes(kept - histories) <= KEPT_BYTES else histories


def _bytes(nodes: Iterable[Node]) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in nodes)


def _flip(x: Node) -> tuple[range, ...]:
    return range(x.shape[0])[::-1], *map(range, x.shape[1:])


def _is_flip(x: Node) -> bool:
    return x.op is SLICE and x.shape == x.inputs[0].shape and x.params["window"] == _flip(x)


def _is_history(x: Node) -> bool:
    return x.op is STACK and x.params["node"].op is CARRY
