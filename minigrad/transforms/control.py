"""`scan`: a loop that stays a loop when it is traced, differentiated and batched."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.core.graph import IDENTITY, MODE, Op, Parts, Spec
from minigrad.core.tensor import Tensor, as_tensor, bind, release
from minigrad.ops.base import infer_bundle, unbundle
from minigrad.ops.pointwise import astype, stored_as
from minigrad.ops.shapes import moveaxis, or_zeros, stack, with_batch
from minigrad.transforms.tracing import Graph, Trace, trace
from minigrad.transforms.vmap import replay_batched
from minigrad.trees import flatten


def scan(f: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each row x of xs; return the last carry and the stacked ys.

    All three may be trees, and y may be None. The carry must keep its shapes and dtypes. Under `jit`, f is traced
    once and becomes a real loop, however long; so does its derivative.

    >>> scan(lambda total, x: (total + x, total), 0.0, np.array([1.0, 2.0, 3.0]))
    (array(6.), array([0., 1., 3.]))
    """
    leaves, state = flatten(carry, buffers=True)
    carried = [as_tensor(x) for x in leaves]
    leaves, row = flatten(xs)
    scanned = [as_tensor(x) for x in leaves]
    length = common_length(scanned)

    def step(*flat: Tensor) -> tuple[list[Tensor], Any]:
        result = f(state.build(flat[: len(carried)]), row.build(flat[len(carried) :]))
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError("the function given to scan must return a pair, (carry, y)")
        return same_kind(state.leaves_of(result[0]), flat, state.paths), result[1]

    if MODE.get().stage is None and length:
        rows = []
        for x in zip(*scanned):
            carried, y = step(*carried, *x)
            rows.append(y)
        outputs = flatten(rows[0])[1]
        ys = outputs.build(release(stack(column)) for column in zip(*map(outputs.leaves_of, rows)))
        return state.build(map(release, carried)), ys

    carried, traced = _trace_step(step, carried, [Spec(x.shape[1:], x.dtype) for x in scanned])
    ends = traced.graph.outputs
    specs = tuple(Spec(y.shape if i < len(carried) else (length, *y.shape), y.dtype) for i, y in enumerate(ends))
    inputs = [*carried, *scanned, *traced.captured]
    if length:
        counts = len(carried), len(scanned)
        results = unbundle(bind(SCAN, *inputs, body=traced.graph, counts=counts, specs=specs), specs)
    else:
        results = carried + [or_zeros(None, spec) for spec in specs[len(carried) :]]
    last, ys = traced.structure.build(map(release, results))
    return state.build(last), ys


def common_length(arrays: Sequence[Any]) -> int:
    """The length of the leading axis that the arrays share."""
    shapes = [x.shape for x in arrays]
    if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
        raise ValueError(f"a loop needs arrays with one common leading axis to run over, but the shapes are {shapes}")
    return shapes[0][0]


def same_kind(new: Sequence[Any], old: Sequence[Tensor], paths: Sequence[str]) -> list[Tensor]:
    """The next carry, checked against the last. Only a Python number may yet settle on a dtype."""
    checked = []
    for y, x, path in zip(map(as_tensor, new), old, paths):
        if y.node.weak and np.result_type(x.dtype, y.dtype.type(0).item()) == x.dtype and not x.node.weak:
            y = stored_as(y, x.dtype)
        if y.shape != x.shape or (y.dtype != x.dtype and not x.node.weak):
            raise TypeError(
                f"the carry {path} must keep its shape and dtype, but went from {x.dtype}{list(x.shape)} "
                f"to {y.dtype}{list(y.shape)}"
            )
        checked.append(y)
    return checked


def _trace_step(step: Callable[..., Any], carried: list[Tensor], rows: list[Spec]) -> tuple[list[Tensor], Trace]:
    """Trace the step, again and again while a Python number in the carry takes the dtype of its successor."""
    while True:
        traced = trace(step, [Spec(x.shape, x.dtype, x.node.weak) for x in carried] + rows)
        changed = [(x.dtype, x.node.weak) != (y.dtype, y.weak) for x, y in zip(carried, traced.graph.outputs)]
        if not any(changed):
            return carried, traced
        carried = [astype(x, y.dtype) if c else x for x, y, c in zip(carried, traced.graph.outputs, changed)]


def _split(items: Sequence[Any], counts: tuple[int, int]) -> tuple[list[Any], list[Any], list[Any]]:
    """A scan's inputs, or anything parallel to them, as (carried, scanned, fixed)."""
    return list(items[: counts[0]]), list(items[counts[0] : sum(counts)]), list(items[sum(counts) :])


def _scan_flat(step: Callable[[list[Any]], list[Any]], inputs: Sequence[Any], counts: tuple[int, int]) -> list[Any]:
    carried, scanned, fixed = _split([*map(as_tensor, inputs)], counts)

    def f(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        results = step([*carry, *x, *fixed])
        return results[: len(carry)], results[len(carry) :]

    last, ys = scan(f, carried, scanned)
    return [as_tensor(y) for y in last + ys]


def _pull(g: Parts, out: Any, inputs: Any, wanted: Any, body: Graph, counts: Any, specs: Any) -> list[Any]:
    """Run the loop again to keep every carry, then run the pullback of its body backwards."""
    n = counts[0]
    carried, scanned, fixed = _split(inputs, counts)
    history = _scan_flat(lambda args: body.replay(args)[:n] + args[:n], inputs, counts)[n:]
    moving = [i for i, x in enumerate(inputs) if x.dtype.kind == "f" and (i < n or wanted[i])]
    seeded = [i for i, spec in enumerate(specs) if spec.dtype.kind == "f" and (i < n or i in g)]

    def step(totals: dict[int, Any], row: Any) -> tuple[dict[int, Any], dict[int, Any]]:
        args = [bind(IDENTITY, as_tensor(x)) if i in moving else x for i, x in enumerate([*row[0], *fixed])]
        cotangents = [totals[i] if i < n else row[1][i] for i in seeded]
        pulled = dict(zip(moving, body.pull(args, moving, seeded, cotangents)))
        totals = {i: pulled[i] if i < n else total + pulled[i] for i, total in totals.items()}
        return totals, {i: pulled[i] for i in moving if i not in totals}

    totals = {i: or_zeros(g.get(i) if i < n else None, inputs[i]) for i in moving if not n <= i < sum(counts)}
    rows = [x[::-1] for x in history + scanned], {i: g[i][::-1] for i in seeded if i >= n}
    totals, g_xs = scan(step, totals, rows)
    return [totals[i] if i in totals else g_xs[i][::-1] if i in g_xs else None for i in range(len(inputs))]


def _batch(inputs: Any, batched: Any, size: int, body: Graph, counts: Any, specs: Any) -> list[Tensor]:
    n = counts[0]
    carried, scanned, fixed = _split(inputs, counts)
    scanned = [moveaxis(x, 0, 1) if has else x for x, has in zip(scanned, batched[n:])]

    def step(args: list[Any]) -> list[Tensor]:
        results = replay_batched(body, args, [True] * n + batched[n:], size)
        return with_batch([y for y, _ in results], [has for _, has in results], size)

    results = _scan_flat(step, [*with_batch(carried, batched, size), *scanned, *fixed], counts)
    return results[:n] + [moveaxis(y, 1, 0) for y in results[n:]]


def _lower(to: Any, *inputs: Any, body: Graph, counts: Any, specs: Any) -> list[Any]:
    carried, scanned, fixed = _split(inputs, counts)
    carry, ys = [to.copied(x) for x in carried], [to.new(y.shape, y.dtype) for y in specs[counts[0] :]]
    with to.plan.loop(to.plan.constant(np.int64(scanned[0].shape[0])), carry, scanned + ys, fixed) as rows:
        to.run(body, carry + rows[: len(scanned)] + fixed, carry + rows[len(scanned) :])
    return carry + ys


SCAN = Op(
    "scan",
    value=None,  # it exists only in traced graphs, and a replay outside a trace is a loop in Python
    infer=infer_bundle,
    pull=_pull,
    batch=_batch,
    lower=_lower,
    replay=lambda *inputs, body, counts, specs: _scan_flat(body.replay, inputs, counts),
)
