"""Whether a function treats the rows of its input apart, so that they may be cut into blocks.

The function is traced with two numbers of rows. An axis whose length differs between the two graphs runs over the
rows, and a constant that differs was computed from their number. One sweep then checks that no op works along such an
axis. Whatever it does not recognize counts as mixing the rows, so a "yes" can be trusted.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from minigrad.core.graph import BUNDLE, Node, Spec
from minigrad.core.tensor import as_node
from minigrad.core.trees import flatten
from minigrad.ops.pointwise import Elementwise
from minigrad.transforms.graphs import Graph
from minigrad.transforms.tracing import Trace, trace

FEW_ROWS = 5  # in the smaller trace
# The larger has the real number of rows, so that `x[:100]` shows what it does; but constants may grow with it.
LEAST_ROWS, MOST_ROWS = 13, 4096


class RowUse(Enum):
    """How a value depends on the rows."""

    SHARED = "not at all"
    APART = "each part of it depends on one row"
    MEAN = "it is a mean of one term for each row"
    SUM = "it is a sum of such terms"
    POSITIONS = "it is made of row numbers, as in x[arange(n), labels]"
    MIXED = "in any other way"


class RowAnalysis(NamedTuple):
    """What `analyze_rows` found."""

    uses: list[RowUse]  # of each leaf of the result. It is APART only if its first axis has one entry for each row
    many: Trace  # the trace with the larger number of rows


def analyze_rows(f: Callable[..., Any], rows: Any, *shared: Any) -> RowAnalysis:
    """How the result of `f(rows, *shared)` depends on `rows`, a tree of arrays that have the rows on their first axis.

    Only the shapes and dtypes of the rows are read. If f cannot be traced, its error is raised.

    >>> analyze_rows(lambda x: (2 * x, x.mean(), x - x.mean()), np.ones(9)).uses == [
    ...     RowUse.APART, RowUse.MEAN, RowUse.MIXED]
    True
    """
    arrays, row_structure = flatten(rows)
    others, shared_structure = flatten(shared)
    shared_specs = [as_node(x, copy=False).spec for x in others]

    def of_leaves(*leaves: Any) -> Any:
        return f(row_structure.build(leaves[: len(arrays)]), *shared_structure.build(leaves[len(arrays) :]))

    def trace_with(count: int) -> Trace:
        row_specs = [Spec((count, *array.shape[1:]), array.dtype) for array in arrays]
        return trace(of_leaves, row_specs + shared_specs, limited=True, effects=True)

    count = min(max(arrays[0].shape[0], LEAST_ROWS), MOST_ROWS)
    few, many = trace_with(FEW_ROWS), trace_with(count)
    forms = [_Form(RowUse.APART, 1)] * len(arrays) + [_SHARED] * (len(many.graph.inputs) - len(arrays) - many.draws)
    found = _Sweep(few.graph, many.graph, count).run(forms + [_RANDOM] * many.draws)
    return RowAnalysis([_use(form, y, count) for form, y in zip(found, many.results)], many)


def treats_rows_apart(f: Callable[..., Any], *rows: Any) -> bool:
    """Whether row i of each result of `f(*rows)` is sure to depend on row i of the arguments alone.

    >>> treats_rows_apart(lambda x: x - x.mean(axis=1, keepdims=True), np.ones((9, 3)))
    True
    >>> treats_rows_apart(lambda x: x - x.mean(axis=0), np.ones((9, 3)))
    False
    """
    try:
        analysis = analyze_rows(lambda rows: f(*rows), rows)
    except Exception:  # it cannot be traced, or takes only one number of rows
        return False
    return all(use is RowUse.APART for use in analysis.uses) and not analysis.many.written


class _Form(NamedTuple):
    """What the sweep knows of a value."""

    use: RowUse
    stride: int | None = None  # entry i of the row axis belongs to row (i // stride) % n. None: all are alike
    power: int | None = 0  # the value is as `use` says, times n to this power. None: it is 0
    is_random: bool = False  # whether it is drawn by `mg.random`, and owes nothing to any other input


_SHARED, _MIXED = _Form(RowUse.SHARED), _Form(RowUse.MIXED)
_RANDOM = _Form(RowUse.SHARED, is_random=True)

# Ops by name. Each broadcasts over leading axes, and works along so many last ones, or those that its parameters name.
_LAST_AXES = dict.fromkeys(["argsort", "searchsorted", "cumprod", "correlate"], 1)
_LAST_AXES |= dict.fromkeys(["cholesky", "eigh", "svd", "qr", "pinv", "det", "det_sign", "logdet"], 2)
_LAST_AXES |= dict.fromkeys(["cofactors", "cofactor_slope"], 2)
_NAMED_AXES = {"sum", "max", "min", "norm", "cumsum", "log_softmax", "concatenate"}
_UNCHANGED = {"identity", "stop_gradient", "no_grad", "broadcast_to", "pick", "custom_vjp", "barrier"}
_WINDOWED = {"slice", "embed", "update"}
_MOVES = {"reshape", "transpose", "broadcast_to"}
_LINEAR = _MOVES | {"identity", "astype", "negative", "add", "subtract", "sum", "slice", "concatenate"}


def _use(form: _Form, node: Node, count: int) -> RowUse:
    if form.use is RowUse.MEAN and form.power == 1:
        return RowUse.SUM
    is_misplaced = form.use is RowUse.APART and node.shape[0] != count
    return RowUse.MIXED if form.power or is_misplaced or form.use is RowUse.POSITIONS else form.use


class _Sweep:
    """Gives each node of a graph its `_Form`, by comparing it with its twin in the graph of few rows."""

    def __init__(self, few: Graph, many: Graph, count: int) -> None:
        self.few, self.many, self.count = few, many, count
        self.twins = dict(zip(many.inputs, few.inputs))
        self.forms: dict[Node, _Form] = {}

    def run(self, inputs: Sequence[_Form]) -> list[_Form]:
        """The forms of the outputs, given those of the inputs."""
        self.forms.update(zip(self.many.inputs, inputs))
        keys = [form.is_random for form in inputs]
        # How random numbers are made varies with their count, so those nodes are taken for inputs.
        self.random, few_random = _drawn(self.many, keys), _drawn(self.few, keys)
        nodes = [node for node in self.many.nodes if node not in self.random]
        twins = [node for node in self.few.nodes if node not in few_random]
        signature = lambda graph, nodes: (
            len(graph.inputs),
            len(graph.outputs),
            [(x.op.name, len(x.inputs)) for x in nodes],
        )
        if signature(self.many, nodes) != signature(self.few, twins):
            return [_MIXED] * len(self.many.outputs)
        for node, twin in zip(nodes, twins):
            self.twins[node] = twin
            self.forms[node] = self._of_op(node, [*map(self._of_input, node.inputs, twin.inputs)])
        return [*map(self._of_input, self.many.outputs, self.few.outputs)]

    def _row_axes(self, node: Node) -> list[int] | None:
        """The axes, counted from the end, whose length goes with the rows. None if the shape varies in another way."""
        shape, small = node.shape, self.twins[node].shape
        if len(shape) != len(small):
            return None
        axes = [axis for axis in range(-len(shape), 0) if shape[axis] != small[axis]]
        is_proportional = all(shape[axis] * FEW_ROWS == small[axis] * self.count for axis in axes)
        return axes if is_proportional and len(axes) <= 1 and all(shape[a] % self.count == 0 for a in axes) else None

    def _of_input(self, node: Node, twin: Node) -> _Form:
        if node in self.forms and node not in self.random:
            return self.forms[node] if self.twins[node] is twin else _MIXED
        self.twins[node] = twin
        if (axes := self._row_axes(node)) is None:
            return _MIXED
        if node in self.random:
            return _Form(RowUse.APART if axes else RowUse.SHARED, is_random=True)
        if node.value is None or twin.value is None:
            return _MIXED
        return self._of_constant(np.asarray(node.value), np.asarray(twin.value), axes)

    def _of_constant(self, value: np.ndarray, small: np.ndarray, axes: list[int]) -> _Form:
        if axes:
            first, small_first = value.take([0], axes[0]), small.take([0], axes[0])
            if not (np.all(value == first) and np.all(small == small_first)):
                return _Form(RowUse.POSITIONS) if value.dtype.kind in "iu" else _MIXED
            value, small = first, small_first
        use = RowUse.APART if axes else RowUse.SHARED
        if value is small or np.array_equal(value, small, equal_nan=value.dtype.kind == "f"):
            return _Form(use, power=0 if value.any() else None)
        for power in (1, -1):
            if np.allclose(value, small * (self.count / FEW_ROWS) ** power, rtol=1e-6, atol=0):
                return _Form(use, power=power)
        return _MIXED

    def _of_op(self, node: Node, inputs: list[_Form]) -> _Form:
        name, axes = node.op.name, self._row_axes(node)
        uses = {form.use for form in inputs} - {RowUse.SHARED}
        if axes is None or RowUse.MIXED in uses:
            return _MIXED
        if RowUse.POSITIONS in uses:
            return self._of_positions(node, inputs)
        twin = self.twins[node].params
        if bodies := [(body, twin[key]) for key, body in node.params.items() if isinstance(body, Graph)]:
            return self._of_control(node, inputs, bodies)
        if name in _WINDOWED and sum(map(operator.ne, node.params["window"], twin["window"])) > len(axes):
            return _MIXED  # as in w[len(x) % 2]
        power = _power(name, inputs)
        if power is NotImplemented:
            return _MIXED
        if RowUse.APART not in uses:
            if axes:
                return _Form(RowUse.APART, None, power) if name == "broadcast_to" and not uses else _MIXED
            return _Form(RowUse.MEAN if uses else RowUse.SHARED, None, power)

        strides = {form.stride for form in inputs} - {None}
        if RowUse.MEAN in uses or len(strides) > 1:
            return _MIXED
        stride = strides.pop() if strides else None
        by_row = [(i, x) for i, x in enumerate(node.inputs) if inputs[i].use is RowUse.APART and x.dtype is not BUNDLE]
        if any(self._works_along(node, i, axis) for i, x in by_row for axis in self._row_axes(x) or ()):
            adds_up = not axes and (name == "sum" or (name == "matmul" and len(by_row) == 2))
            return _Form(RowUse.MEAN, None, None if power is None else power + 1) if adds_up else _MIXED
        if not axes and node.dtype is not BUNDLE:
            return _SHARED if name == "pick" else _MIXED
        return self._of_reshape(node, stride, power) if name == "reshape" else _Form(RowUse.APART, stride, power)

    def _of_reshape(self, node: Node, stride: int | None, power: int | None) -> _Form:
        """Rows lie as far apart in memory as before, and must still fall within one axis."""
        (x,) = node.inputs
        before, after = (self._row_axes(x) or []) + (self._row_axes(node) or [])
        stride = stride or x.shape[before] // self.count
        stride, rest = divmod(stride * math.prod(x.shape[before:][1:]), math.prod(node.shape[after:][1:]) or 1)
        fits = stride and not rest and node.shape[after] % (stride * self.count) == 0
        return _Form(RowUse.APART, stride, power) if fits else _MIXED

    def _works_along(self, node: Node, place: int, axis: int) -> bool:
        """Whether an op may combine or reorder the entries along this axis of its input at `place`."""
        name, params, shape = node.op.name, node.params, node.inputs[place].shape
        if isinstance(node.op, Elementwise) or name in _UNCHANGED | _MOVES:
            return False
        if name in _NAMED_AXES:
            return axis in params.get("axes", (params.get("axis"),))
        if name in _WINDOWED:
            is_whole_array = name == "slice" or (name == "update" and place == 0)
            kept = [part for part in params["window"] if is_whole_array or isinstance(part, range)]
            return -axis <= len(kept) and kept[axis] != range(shape[axis])
        if name == "matmul":
            return axis == (-1 if place == 0 or len(shape) == 1 else -2)
        if name in ("solve", "solve_triangular"):  # each column of the right side is solved for alone
            return axis == -2 or (axis == -1 and (place == 0 or len(shape) == 1))
        if name == "take":
            return place == 0 and axis == -len(shape)
        if name == "scatter":
            return place == 1 or axis <= -len(node.shape)
        if name in ("conv", "depthwise_conv"):
            return place == 1 or axis != -len(shape)
        if name in ("windows", "overlap_add"):
            return axis != -len(shape) or len(shape) <= len(params["stride"]) * (1 + (name == "overlap_add")) + 1
        if name == "searchsorted" and place == 1:
            return False
        return -axis <= _LAST_AXES.get(name, len(shape))

    def _of_positions(self, node: Node, inputs: list[_Form]) -> _Form:
        """Row numbers may only be made into an index, by which each row reads or writes its own part of a table."""
        name = node.op.name
        strides = {form.stride for form in inputs[name in ("take", "scatter") :]} - {None}
        if len(strides) > 1 or any(form.power or form.use is RowUse.MEAN for form in inputs):
            return _MIXED
        stride = strides.pop() if strides else None
        if name == "add" or name in _MOVES:
            return _Form(RowUse.POSITIONS, stride) if name != "reshape" or stride is None else _MIXED
        if name not in ("take", "scatter") or any(
            form.use is RowUse.POSITIONS for form in inputs[::2]
        ):  # not the index
            return _MIXED
        table, index = node.inputs[:2]
        axes, span = self._row_axes(index), _span(index)
        if self._row_axes(table) != [-len(table.shape)] or not axes or span is None:
            return _MIXED
        length = index.shape[axes[0]]
        stride, pitch = stride or length // self.count, inputs[0].stride or table.shape[0] // self.count
        own_rows = (np.arange(length) // stride % self.count).reshape(-1, *[1] * (-axes[0] - 1))
        if not all(np.all(end // pitch % self.count == own_rows) and np.all(end >= 0) for end in span):
            return _MIXED
        return _Form(RowUse.APART, stride if name == "take" else pitch)

    def _of_control(self, node: Node, inputs: list[_Form], bodies: list[tuple[Graph, Graph]]) -> _Form:
        """A loop or a branch keeps rows apart if its bodies do, and every row takes the same way through it."""
        strides = {form.stride for form in inputs} - {None} or {1}
        if len(strides) > 1 or any(form.power or form.use is RowUse.MEAN for form in inputs):
            return _MIXED
        apart = _Form(RowUse.APART, strides.pop())
        for body, small in bodies:
            sweep = _Sweep(small, body, self.count)
            first = len(inputs) - len(body.inputs)  # before these come a branch's predicates
            if first < 0 or any(form.use is RowUse.APART for form in inputs[:first]):
                return _MIXED
            forms = []
            for form, x in zip(inputs[first:], body.inputs):
                if (form.use is RowUse.APART) != bool(sweep._row_axes(x)):
                    return _MIXED  # as when a scan runs over the rows
                is_key = form == _RANDOM and x.dtype == np.uint64
                forms.append(apart if form.use is RowUse.APART else _RANDOM if is_key else _SHARED)
            for form in sweep.run(forms):
                if (
                    form.power
                    or form.use not in (RowUse.APART, RowUse.SHARED)
                    or form.stride not in (None, apart.stride)
                ):
                    return _MIXED
        return apart


def _power(name: str, inputs: list[_Form]) -> Any:
    """The power of n in an op's result. NotImplemented if the op is not linear in a mean, or in such a factor."""
    powers = [form.power or 0 for form in inputs]
    means = [form.use is RowUse.MEAN for form in inputs]
    if not any(powers) and not any(means):
        return 0
    if name in ("multiply", "matmul") and not all(means):
        return sum(powers)
    if name == "divide" and not means[1]:
        return powers[0] - powers[1]
    found = {form.power for form in inputs} - {None} or {0}
    return found.pop() if name in _LINEAR and len(found) == 1 else NotImplemented


def _drawn(graph: Graph, keys: Sequence[bool]) -> set[Node]:
    """The nodes that depend on random keys, and on no other input."""
    return graph.dependents(keys) - graph.dependents([not is_key for is_key in keys])


def _span(index: Node) -> tuple[Any, Any] | None:
    """The least and the greatest value of each entry of an index, where indexing's own arithmetic shows them."""
    if index.value is not None:
        return index.value, index.value
    name = index.op and index.op.name
    if name == "where" and index.inputs[2].op and index.inputs[2].params.get("error") is IndexError:
        length = index.inputs[1].inputs[1].value  # a checked index is where(i < 0, i + length, i)
        return np.zeros(index.shape, int), np.full(index.shape, length - 1)
    spans = [_span(x) for x in index.inputs]
    if name not in _MOVES | {"add", "multiply"} or not all(span and np.all(span[0] >= 0) for span in spans):
        return None
    low, high = (index.op.value(*ends, **index.params) for ends in zip(*spans))
    return low, high
