"""`cond`: a branch of which only one side runs, also when it is traced and differentiated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from minigrad.core.arrays import filled
from minigrad.core.cells import Cell
from minigrad.core.graph import IDENTITY, Node, Op, Parts, Spec, TraceError, apply, is_traced
from minigrad.core.tensor import Tensor, as_tensor, bind, release, wrap
from minigrad.core.trees import flatten, substituted
from minigrad.ops.base import infer_bundle, unbundle
from minigrad.ops.pointwise import astype, promote, where
from minigrad.ops.shapes import with_rank
from minigrad.transforms.control.carries import as_truth, is_numeric, start_of
from minigrad.transforms.marks import marked
from minigrad.transforms.streams import Stream, take
from minigrad.transforms.tracing import Graph, Trace, commit, trace
from minigrad.transforms.vmap import batched_outputs, run_batched

Branch = Callable[[list[Tensor]], list[Any]]


@marked("control")
def cond(pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *args: Any) -> Any:
    """`if_true(*args) if pred else if_false(*args)`, for a scalar that may be traced. Only one of them runs.

    Both must return trees of the same structure, shapes and dtypes. Under `vmap` with a predicate that differs
    between examples, both run and `where` chooses; they may then not assign a State.

    >>> from minigrad import jit
    >>> jit(lambda x: cond(x > 0, lambda x: x**0.5, lambda x: -x, x))(-4.0)
    array(4.)
    """
    if not callable(if_true) or not callable(if_false):
        raise TypeError("cond takes a predicate, two functions and their arguments; for two values, use mg.where")
    pred, position = as_truth(pred, "the predicate of cond"), take()
    leaves, structure = flatten(args)
    leaves = [as_tensor(x) if is_numeric(x) else x for x in leaves]
    if not is_traced(pred.node):
        with Stream(partial(position.child, int(not pred))):
            results, returned = flatten((if_true if pred else if_false)(*structure.build(leaves)), buffers=True)
        return returned.build(_released(as_tensor(x)) if isinstance(x, Tensor) or is_numeric(x) else x for x in results)

    # The branches close over what is traced. Constants get placeholders, or their ops would run here and now.
    constant = [i for i, x in enumerate(leaves) if isinstance(x, Tensor) and not is_traced(x.node)]
    operands = [leaves[i] for i in constant]

    def traced(f: Callable[..., Any]) -> Trace:
        call = lambda *values: f(*structure.build(substituted(leaves, constant, values)))
        return trace(call, [x.node.spec for x in operands], buffers=True, effects=True)

    first, second = traces = traced(if_true), traced(if_false)
    order = _matching(first, second)
    specs = [_common(a, second.results[j], path) for a, j, path in zip(first.results, order, first.structure.paths)]
    cells, cleared = _written(first, second)

    def branch(number: int, places: Sequence[int], flat: list[Tensor]) -> list[Tensor]:
        values = dict(zip(cells, flat[len(operands) :]))
        results = traces[number].run(flat[: len(operands)], values, keys[number])
        return [*(astype(results[j], spec.dtype) for j, spec in zip(places, specs)), *values.values()]

    keys = [position.child(number) if one.draws else None for number, one in enumerate(traces)]
    for one in traces:
        one.check_arguments([x.node for x in operands])
    branches = partial(branch, 0, range(len(order))), partial(branch, 1, order)
    outputs = cond_flat(pred, *branches, operands + start_of(cells, *traces))
    commit(cells, outputs[len(specs) :], cleared)
    results = [wrap(apply(IDENTITY, (y.node,), weak=True)) if spec.weak else y for y, spec in zip(outputs, specs)]
    for i, state in first.states.items():
        results[i] = state if state is second.states[order[i]] else state.holding(results[i])
    return first.structure.build(results)


def _released(y: Tensor) -> Any:
    """A Python number stays one to the ops that meet it, as it cannot know the other branch's dtype."""
    return y if y.node.weak else release(y)


def _matching(first: Trace, second: Trace) -> list[int]:
    """For each leaf of the first branch's result, its number in the second's."""
    kinds = [{place: i in one.states for i, place in enumerate(one.structure.places)} for one in (first, second)]
    if kinds[0] != kinds[1]:
        described = lambda one: [path or "one array" for path in one.structure.paths] or "no array"
        raise TypeError(
            f"the branches of cond must return trees of one structure, but if_true has {described(first)} "
            f"and if_false has {described(second)}"
        )
    numbers = {place: i for i, place in enumerate(second.structure.places)}
    return [numbers[place] for place in first.structure.places]


def _common(a: Node, b: Node, path: str) -> Spec:
    """What both branches give at one place. A Python number takes the other's dtype."""
    (x, _), weak = promote([wrap(a), wrap(b)])
    if a.shape != b.shape or any(node.dtype != x.dtype and not node.weak for node in (a, b)):
        raise TypeError(
            f"the branches of cond must return the same shapes and dtypes, but {path or 'the result'} is "
            f"{a.dtype}{list(a.shape)} in if_true and {b.dtype}{list(b.shape)} in if_false"
        )
    return Spec(a.shape, x.dtype, weak)


def _written(first: Trace, second: Trace) -> tuple[list[Cell], list[Cell]]:
    """The cells that either branch assigns, and the gradients that they leave as None. On these they must agree."""
    cells = list(dict.fromkeys(first.written + second.written))
    cleared = list(dict.fromkeys(first.cleared + second.cleared))
    is_none = lambda cell, one: cell in one.cleared or (cell not in one.written and cell.read() is None)
    if any(is_none(cell, first) != is_none(cell, second) for cell in cells + cleared):
        raise TraceError(
            "one branch of cond leaves a parameter's .grad as None and the other does not, which compiled code cannot "
            "decide as it runs; set it to mg.zeros_like(p) in place of None"
        )
    return cells, cleared


def cond_flat(pred: Tensor, if_true: Branch, if_false: Branch, args: Sequence[Any]) -> list[Tensor]:
    """The branch itself, for pure functions from one list to lists that are alike."""
    args = [as_tensor(x) for x in args]
    if not is_traced(pred.node):
        return [as_tensor(y) for y in (if_true if pred else if_false)(args)]
    specs = [Spec(x.shape, x.dtype) for x in args]
    first, second = (trace(lambda *flat, f=f: f(list(flat)), specs) for f in (if_true, if_false))
    # Both graphs get the same inputs: the arguments, what the first captured, and what the second did.
    n, (a, b) = len(args), (first.graph, second.graph)
    unused = lambda nodes: [Node(None, x.shape, x.dtype) for x in nodes]
    graphs = {
        "if_true": Graph(a.inputs + unused(b.inputs[n:]), a.nodes, a.outputs),
        "if_false": Graph(b.inputs[:n] + unused(a.inputs[n:]) + b.inputs[n:], b.nodes, b.outputs),
    }
    results = tuple(Spec(y.shape, y.dtype) for y in a.outputs)
    inputs = [pred, ~pred, *args, *first.captured, *second.captured]
    return unbundle(bind(COND, *inputs, **graphs, specs=results), results)


def _replay(pred: Any, opposite: Any, *args: Any, if_true: Graph, if_false: Graph, specs: Any) -> list[Tensor]:
    return cond_flat(as_tensor(pred), if_true.replay, if_false.replay, args)


def _pull(g: Parts, out: Any, inputs: Any, wanted: Any, if_true: Graph, if_false: Graph, specs: Any) -> list[Any]:
    pred, _, *args = inputs
    n, seeded = len(args), sorted(g)
    moving = [i for i, x in enumerate(args) if wanted[i + 2] and x.dtype.kind == "f"]
    pull = lambda graph: lambda flat: graph.pull(flat[:n], moving, seeded, flat[n:])
    found = dict(zip(moving, cond_flat(pred, pull(if_true), pull(if_false), args + [g[i] for i in seeded])))
    return [None, None, *map(found.get, range(n))]


def _push(tangents: Any, out: Any, inputs: Any, if_true: Graph, if_false: Graph, specs: Any) -> Parts:
    pred, _, *args = inputs
    n, moving = len(args), {i: t for i, t in enumerate(tangents[2:]) if t is not None}
    floats = [i for i, spec in enumerate(specs) if spec.dtype.kind == "f"]
    push = lambda graph: lambda flat: graph.push(flat[:n], dict(zip(moving, flat[n:])), floats)[1]
    return Parts(zip(floats, cond_flat(pred, push(if_true), push(if_false), [*args, *moving.values()])))


def _batch(inputs: Any, batched: Any, size: int, if_true: Graph, if_false: Graph, specs: Any) -> list[Tensor]:
    (pred, opposite, *args), flags = inputs, batched[2:]
    if not batched[0]:
        wanted = [a or b for a, b in zip(batched_outputs(if_true, flags), batched_outputs(if_false, flags))]
        run = lambda graph: lambda flat: run_batched(graph, flat, flags, size, wanted)
        return cond_flat(pred, run(if_true), run(if_false), args)

    def side(graph: Graph, takes: Tensor) -> list[Tensor]:
        # An example that takes the other side may hold an index that is out of bounds on this one. It borrows its
        # integers from an example that takes this side; and if none does, this side is skipped.
        def run(flat: list[Tensor]) -> list[Tensor]:
            is_index = [has and x.ndim == 1 and x.dtype.kind in "iu" and size for x, has in zip(flat, flags)]
            safe = [where(takes, x, x[takes.argmax()]) if index else x for x, index in zip(flat, is_index)]
            return run_batched(graph, safe, flags, size, [True] * len(specs))

        return cond_flat(takes.any(), run, lambda flat: [filled((size, *y.shape), 0, y.dtype) for y in specs], args)

    return [where(with_rank(pred, a.ndim - 1), a, b) for a, b in zip(side(if_true, pred), side(if_false, opposite))]


def _lower(to: Any, pred: Any, opposite: Any, *args: Any, if_true: Graph, if_false: Graph, specs: Any) -> list[Any]:
    results = [to.new(y.shape, y.dtype) for y in specs]
    for test, graph in (pred, if_true), (opposite, if_false):
        with to.plan.only_if(test):
            to.run(graph, args, results)
    return results


# Its inputs are the predicate, its opposite, and those of both graphs.
COND = Op("cond", None, infer_bundle, pull=_pull, push=_push, batch=_batch, lower=_lower, replay=_replay)
