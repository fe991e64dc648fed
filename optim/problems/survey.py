"""A first look at a loss: what it costs, whether its rows may be cut into blocks, and whether it has a known slip."""

import inspect
import math
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import Node, RowUse, analyze_rows, ancestors, evaluating, notes, tally, using
from optim.data.sources import Batch
from optim.leaves import FIXED, Layout, to_numpy

Loss = Callable[..., Any]  # loss(x, *batch)
Shape = tuple[int, ...]

ACTIVATIONS = 2**21  # numbers that the loss may compute on one block, unless x itself is larger
# To try a loss on. Primes, so that an array's size tells whether it grows with the rows.
TRIAL_ROWS, MORE_TRIAL_ROWS = 13, 17
_NO_VALUE = (ValueError, ArithmeticError, mg.TraceError)  # at x0 the run itself will report these
_IS_SUM = "the loss returns the sum over the batch; return one loss a row, or their mean"


class Survey(NamedTuple):
    """What one evaluation of a loss showed."""

    ops: int = 0
    numbers: float = 0  # that the ops compute for each row
    writes_state: bool = False
    is_scalar: bool = False  # whether it returns one number for the whole batch
    cuts_gradient: bool = False  # whether it takes plain numbers from x, as by `.item()`
    notes: dict[Hashable, Any] = {}  # noqa: RUF012 (each that is `remembered` has its own) what else is known of the loss

    def block_rows(self, size: int, most: int) -> int:
        """How many rows a block may have for x of this size, so that what the loss computes takes little memory."""
        return min(32 * max(int(max(ACTIVATIONS, size) / self.numbers / 32), 1), most) if self.numbers else most


def remembered(loss: Loss, total: Loss, layout: Layout, batch: Batch, look: Callable[[], Survey]) -> Survey:
    """What `look()` gave for the same loss, x and kind of rows, as long as all that they reach is the same."""
    kinds = tuple([(array.shape[1:], array.dtype) for array in batch])
    known = notes(partial(loss, total, layout), kinds)  # never called: it is known by the loss's code
    if "survey" in known:
        return known["survey"]
    survey = look()._replace(notes={})
    if survey.ops:  # or it failed, and may not with other rows
        known["survey"] = survey
    return survey


def survey_function(f: Loss, layout: Layout, batch: Batch = (), held: Collection[Shape] = ()) -> Survey:
    """Of a loss that takes a batch as it is, or none. `held` are the shapes of the arrays that it closes over.

    It has no rows that we know of, so all pairs may be meant. They are refused only if they are added up whole, and
    either are squared differences, which could only match two means, or come from a column that it did not make.
    """
    survey, nodes = _evaluate(f, layout, batch)
    for node, column in _stretched_columns(nodes):
        if path := _path_to_total(node, nodes):
            is_least_squares = (
                node.op.name == "subtract" and _is_square(path[0], node) and all(map(_is_scaling, path[1:]))
            )
            if is_least_squares or column.inputs or column.shape in held:
                raise _mismatch(column.shape[0])
    return survey


def shapes_held_by(f: object) -> set[Shape]:
    """Of the arrays that a function names in its closure, its globals and its defaults."""
    values: list[object] = [*f.args, *f.keywords.values()] if isinstance(f, partial) else []
    if inspect.isfunction(f):
        with suppress(ValueError):  # a variable that is not yet assigned
            outside = inspect.getclosurevars(f)
            values = [*outside.nonlocals.values(), *outside.globals.values(), *(f.__defaults__ or ())]
    return {value.shape for value in values if isinstance(value, np.ndarray | Tensor)}


def survey_rows(loss: Loss, layout: Layout, rows: Batch, n: int) -> Survey:
    """Of a loss that takes any number of rows, out of n. It is tried on the MORE_TRIAL_ROWS `rows`."""

    def stretches_a_column(nodes: list[Node], count: int) -> bool:
        # NumPy's own ops are not seen, so a constant column may be on purpose, unless the data has one.
        has_column = any(array.shape[1:] == (1,) for array in rows)
        return any(
            column.shape[0] == count and (column.inputs or has_column) for _, column in _stretched_columns(nodes)
        )

    survey, nodes = _evaluate(loss, layout, tuple(array[:TRIAL_ROWS] for array in rows))
    if stretches_a_column(nodes, TRIAL_ROWS) and stretches_a_column(_evaluate(loss, layout, rows)[1], MORE_TRIAL_ROWS):
        raise _mismatch(n)
    if survey.is_scalar:
        use = row_use(loss, layout, rows)
        if use is RowUse.SUM or (use in (None, RowUse.MIXED) and _doubles_with_its_rows(loss, layout, rows)):
            raise ValueError(_IS_SUM)
    return survey


def row_use(loss: Loss, layout: Layout, rows: Batch) -> RowUse | None:
    """How the loss depends on rows like these, by its graph. None if it cannot be traced."""

    def of_leaves(rows: Batch, x: list[Tensor]) -> Any:
        with layout.isolated():
            return loss(layout.build(x), *rows)

    try:
        with np.errstate(all="ignore"):
            return analyze_rows(of_leaves, rows, layout.start).uses[0]
    except Exception:  # a real fault comes back when the loss is run
        return None


def adds_up(total: Callable[[Any, Batch], Any], layout: Layout, rows: Batch) -> bool:
    """Whether the total loss of these rows is that of their first few plus that of the others, at x0 and near it."""
    cut = len(rows[0]) // 4 + 1
    batches = rows, tuple(array[:cut] for array in rows), tuple(array[cut:] for array in rows)
    totals = [[_number(total, layout, x, batch) for batch in batches] for x in _trial_points(layout)]
    return all(abs(whole - a - b) <= 1000 * layout.eps * (abs(a) + abs(b)) for whole, a, b in totals)


def _evaluate(loss: Loss, layout: Layout, batch: Batch) -> tuple[Survey, list[Node]]:
    """Run the loss at x0. Also returns the ops that lead from x to its result."""
    results: list[Any] = []
    cuts: list[str] = []

    def recorded(x: list[Tensor]) -> float:
        with tally() as shapes, using(on_cut=cuts.append):
            result = loss(layout.build(x), *batch)
        results.extend([shapes, result, ancestors([result.node]) if isinstance(result, Tensor) else []])
        return 0.0

    with np.errstate(all="ignore"), mg.no_grad(), layout.isolated((0, FIXED)) as box, suppress(*_NO_VALUE):
        mg.vjp(recorded, layout.start)
    if not results:
        return Survey(), []
    shapes, result, nodes = results
    count = batch[0].shape[0] if batch else 1
    numbers = sum(size / count for size in map(math.prod, shapes) if size % count == 0)
    is_scalar = isinstance(result, Tensor | np.generic | np.ndarray | float) and not np.ndim(result)
    return Survey(len(shapes), numbers, bool(box.written), is_scalar, bool(cuts)), nodes


def _trial_points(layout: Layout) -> Iterator[list[np.ndarray]]:
    yield layout.start
    yield layout.split(layout.nearby(layout.join(layout.start)))


def _number(loss: Loss, layout: Layout, x: list[np.ndarray], *batch: Any) -> float:
    """A scalar loss at x, in evaluation mode, since dropout would blur any comparison."""
    with suppress(*_NO_VALUE), np.errstate(all="ignore"), mg.no_grad(), layout.isolated((0, FIXED)), evaluating():
        return float(to_numpy(loss(layout.build([Tensor(leaf) for leaf in x]), *batch)))
    return math.nan


def _doubles_with_its_rows(loss: Loss, layout: Layout, rows: Batch) -> bool:
    twice = [np.concatenate([array, array]) for array in rows]
    for x in _trial_points(layout):
        if 0 < abs(once := _number(loss, layout, x, *rows)) < math.inf:  # a loss of 0 does not tell
            return math.isclose(_number(loss, layout, x, *twice), 2 * once, rel_tol=1e-4)
    return False


def _stretched_columns(nodes: list[Node]) -> Iterator[tuple[Node, Node]]:
    """Each op that broadcasts shapes (n, 1) and (n,) to (n, n), with its column, unless that was made on purpose."""
    for node in nodes:
        if len(node.inputs) == 2 and len(node.shape) == 2 and (n := node.shape[0]) == node.shape[1] > 1:
            vector, column = sorted(node.inputs, key=lambda x: len(x.shape))
            is_stretched = (vector.shape, column.shape) == ((n,), (n, 1))
            if is_stretched and column not in vector.inputs and not _was_a_vector(column):
                yield node, column


def _was_a_vector(column: Node) -> bool:
    """Whether it comes from a vector that was given an axis, as by `v[:, None]`."""
    sources = ancestors([column], lambda node: node.shape == column.shape)
    return any(node.shape == column.shape[:1] for node in sources)


def _path_to_total(pairs: Node, nodes: list[Node]) -> list[Node]:
    """The ops that use a matrix, up to those that reduce all of it. Empty if anything else is made of it."""
    path = [pairs]
    for node in nodes:
        if any(x in path and x.shape == pairs.shape for x in node.inputs):
            if math.prod(node.shape) > 1 and (node.shape != pairs.shape or node.op.name == "matmul"):
                return []
            path.append(node)
    return path[1:]


def _is_square(node: Node, of: Node) -> bool:
    if node.op.name == "power":
        return np.array_equal(node.inputs[1].value, 2)
    return node.op.name in ("square", "norm") or node.inputs == (of, of)


def _is_scaling(node: Node) -> bool:
    return node.op.name == "sum" or (node.op.name in ("multiply", "divide") and any(not x.shape for x in node.inputs))


def _mismatch(n: int) -> ValueError:
    return ValueError(
        f"the loss combines an array of shape ({n}, 1) with one of shape ({n},), which broadcast to ({n}, {n}), so "
        "that every row meets every other. Give both one shape, as with y.ravel(); if all pairs are meant, index the "
        "second with [None, :]"
    )
