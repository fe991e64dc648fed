"""The derivative and batching rules that all loops share. Each rule is again a loop of the same kind.

A loop's inputs are its first carry, the arrays whose rows it scans, and what is fixed. Its body maps
`[*carry, *row, *fixed]` to `[*carry, *y]`, and its results are the last carry and the stacked ys.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from minigrad.core.arrays import or_zeros
from minigrad.core.graph import IDENTITY, Parts
from minigrad.core.tensor import Array, Tensor, as_tensor, bind
from minigrad.ops.shapes import moveaxis, with_batch
from minigrad.transforms.control.carries import Step
from minigrad.transforms.graphs import Graph
from minigrad.transforms.vmap import batched_outputs, run_batched

T = TypeVar("T")
Counts = tuple[int, int]  # how many of a loop's inputs are carried, and how many are scanned


class Runner(Protocol):
    """Runs a pure step as a loop of one kind."""

    def __call__(
        self, step: Step, carried: Sequence[Array], scanned: Sequence[Array], reverse: bool = False
    ) -> list[Tensor]: ...


def split(items: Sequence[T], counts: Counts) -> tuple[list[T], list[T], list[T]]:
    """A loop's inputs, or anything parallel to them, as (carried, scanned, fixed)."""
    return list(items[: counts[0]]), list(items[counts[0] : sum(counts)]), list(items[sum(counts) :])


@dataclass
class Loop:
    """A loop op with its inputs, and the way to run others like it."""

    run: Runner
    body: Graph
    counts: Counts
    inputs: Sequence[Array]

    def __post_init__(self) -> None:
        self.carried, self.scanned, self.fixed = split([as_tensor(x) for x in self.inputs], self.counts)

    def replay(self) -> list[Tensor]:
        return self.run(lambda args: self.body.replay(args + self.fixed), self.carried, self.scanned)

    def pull(self, g: Parts, wanted: Sequence[bool]) -> list[Array | None]:
        """Run the loop again to keep every carry, then run the pullback of its body backwards."""
        n, m = self.counts[0], sum(self.counts)
        keeping = lambda args: self.body.replay(args + self.fixed)[:n] + args[:n]
        history = self.run(keeping, self.carried, self.scanned)[n:]

        moving = [i for i, x in enumerate(self.inputs) if x.dtype.kind == "f" and (i < n or wanted[i])]
        # The backward loop carries the cotangents of the carry and sums those of what is fixed. A row's are stacked.
        carried = [i for i in moving if not n <= i < m]
        stacked = [i for i in moving if n <= i < m]
        seeded_carry = [i for i in moving if i < n]
        seeded_ys = [i for i in sorted(g) if i >= n and self.body.outputs[i].dtype.kind == "f"]

        def step(flat: list[Tensor]) -> list[Array]:
            so_far, row, g_ys = split(flat, (len(carried), m))
            totals = dict(zip(carried, so_far))
            args = [bind(IDENTITY, x) if i in moving else x for i, x in enumerate(row + self.fixed)]
            cotangents = [totals[i] for i in seeded_carry] + g_ys
            pulled = dict(zip(moving, self.body.pull(args, moving, seeded_carry + seeded_ys, cotangents)))
            return [pulled[i] if i < n else totals[i] + pulled[i] for i in carried] + [pulled[i] for i in stacked]

        totals = [or_zeros(g.get(i) if i < n else None, self.inputs[i]) for i in carried]
        results = self.run(step, totals, history + self.scanned + [g[i] for i in seeded_ys], reverse=True)
        found = dict(zip(carried + stacked, results))
        return [found.get(i) for i in range(len(self.inputs))]

    def push(self, tangents: Sequence[Array | None]) -> Parts:
        """One loop that carries the values and their tangents."""
        n, m = self.counts[0], sum(self.counts)
        given = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
        floats = [i for i, y in enumerate(self.body.outputs) if y.dtype.kind == "f"]
        carried = [i for i in floats if i < n]
        scanned = [i for i in given if n <= i < m]

        def step(flat: list[Tensor]) -> list[Array]:
            carry, carry_tangents, rest = split(flat, (n, len(carried)))
            row, row_tangents = rest[: m - n], rest[m - n :]
            moving = given | dict(zip(carried + scanned, carry_tangents + row_tangents))
            values, moved = self.body.push(carry + row + self.fixed, moving, floats)
            return values[:n] + moved

        start = [*self.carried, *(or_zeros(tangents[i], self.inputs[i]) for i in carried)]
        results = self.run(step, start, [*self.scanned, *(given[i] for i in scanned)])
        return Parts(zip(floats, results[n:]))

    def batch(self, batched: Sequence[bool], size: int) -> list[Tensor]:
        """One loop for all examples, which must all take the same number of iterations."""
        n = self.counts[0]
        flags, results_have = batched_carry(self.body, batched, n)
        carried = with_batch(self.carried, [has or not needs for has, needs in zip(batched, flags)], size)
        scanned = [moveaxis(x, 0, 1) if has else x for x, has in zip(self.scanned, batched[n:])]
        step = lambda args: run_batched(self.body, args + self.fixed, flags, size, results_have)
        results = self.run(step, carried, scanned)
        return results[:n] + [moveaxis(y, 1, 0) if has else y for y, has in zip(results[n:], results_have[n:])]


def batched_carry(body: Graph, batched: Sequence[bool], n: int) -> tuple[list[bool], list[bool]]:
    """Which inputs and outputs of a loop's body have a batch axis, once it has spread through the n carried values."""
    flags = list(batched)
    while True:
        outputs = batched_outputs(body, flags)
        spread = [before or after for before, after in zip(flags[:n], outputs)]
        if spread == flags[:n]:
            return flags, spread + outputs[n:]
        flags[:n] = spread
