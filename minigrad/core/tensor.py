"""The Tensor: a handle to a node, which looks like a NumPy array to Python and to NumPy.

Nodes never change. A write to a Tensor moves the handle to a new node, so an older graph keeps its values.
"""

from __future__ import annotations

import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad.core.arrays import SMALL, borrow, is_foreign, to_array
from minigrad.core.cells import Cell, Gradient, Parameter, check_training, depends_on
from minigrad.core.context import EAGER, current, is_tracing, using
from minigrad.core.errors import (
    BLACK_BOX,
    TO_FILL,
    UNKNOWN,
    LostGradient,
    check_comparison_with_nan,
    explain,
    has_unpacked,
)
from minigrad.core.graph import (
    BACKWARD,
    IDENTITY,
    NO_BACKWARD,
    STOP_GRADIENT,
    Frozen,
    Node,
    Op,
    Shape,
    TraceError,
    ancestors,
    apply,
    clock,
    is_traced,
    live_tags,
)

# The ops enter themselves here under their NumPy names. Operators, methods and NumPy's dispatch all look them up.
FUNCTIONS: dict[str, Callable[..., Any]] = {}
NUMBERS = (float, int, bool)
RETAINED: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # by id; see `retain_grad`
_ARITHMETIC = {"add", "subtract", "multiply", "floor_divide", "remainder", "power"}

_Operator: TypeAlias = "Callable[[Tensor, Any], Tensor]"


def _hook(name: str) -> Callable[..., Any]:
    """A method that leaves everything to the function of this name."""

    def method(self: Tensor, *args: object, **kwargs: object) -> Any:
        return FUNCTIONS[name](self, *args, **kwargs)

    return method


def array_method(name: str, by_dispatch: bool = False) -> Callable[..., Any]:
    """The method that an array has under this name. `ops.dispatch` knows `out=`, other options, and views."""

    def method(*args: object, **kwargs: object) -> Any:
        if not by_dispatch:  # the usual call needs none of that
            try:
                return FUNCTIONS[name](*args, **kwargs)
            except (TypeError, ValueError):
                pass
        return FUNCTIONS["call_method"](name, args, kwargs)

    method.__name__ = name
    method.__doc__ = f"As NumPy's `ndarray.{name}`."
    return method


def _operator(name: str, reflected: bool = False) -> _Operator:
    def method(x: Tensor, y: Any) -> Tensor:
        kind = type(y)
        if kind is not Tensor and kind not in NUMBERS and kind is not np.ndarray:
            if getattr(y, "__array_ufunc__", True) is None:  # it asks to be left its own operators (NEP 13)
                return NotImplemented
            if is_foreign(kind, "__array_ufunc__"):
                return getattr(np, name)(*((y, x) if reflected else (x, y)))
            if name == "multiply" and isinstance(y, np.matrix) and x.shape:
                raise TypeError("`*` with an np.matrix is ambiguous: write `@`, or np.multiply for each element")
        if x.node.weak:
            if name in _ARITHMETIC and (y.node.weak if kind is Tensor else kind in NUMBERS):
                x = _counted(x)
            if name in ("add", "subtract") and not reflected:
                y = _term_for(x, y)
        return FUNCTIONS[name](y, x) if reflected else FUNCTIONS[name](x, y)

    return method


def _operators(name: str) -> tuple[_Operator, _Operator, _Operator]:
    """The methods for `x + y`, `y + x` and `x += y`."""
    operate = _operator(name)
    in_place = lambda x, y: FUNCTIONS["in_place"](x, operate, y if x._shape else _term_for(x, y))
    return operate, _operator(name, reflected=True), in_place


def _comparison(name: str) -> _Operator:
    compare = _operator(name)

    def method(x: Tensor, y: Any) -> Tensor:
        if not x._shape and has_unpacked() and isinstance(y, (Tensor, *NUMBERS)) and (_is_nan(x) or _is_nan(y)):
            check_comparison_with_nan(name, [x.node, as_node(y)], sys._getframe(1))
        return compare(x, y)

    return method


def _is_nan(x: Tensor | float) -> bool:
    if isinstance(x, Tensor):
        return not x._shape and x.node.value is not None and math.isnan(x.node.value)
    return x != x


def _term_for(total: Tensor, y: Any) -> Any:
    """A State that began as a Python float takes in a float32 scalar without being rounded to float32 itself."""
    is_total = type(total._source) is Held and total.node.weak and total.dtype.kind == "f"
    if is_total and getattr(y, "dtype", None) == np.float32 and not y.shape:
        return wrap(apply(IDENTITY, (as_tensor(y).astype(total.dtype).node,), weak=True))
    return y


def _unary(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: FUNCTIONS[name](_counted(x))


def _counted(x: Tensor) -> Tensor:
    """Among Python's numbers a bool counts as an int: True + True is 2, where NumPy has True."""
    return FUNCTIONS["add"](x, 0) if x.node.weak and x.dtype.kind == "b" else x


class Tensor:
    """An array that remembers how it was computed, if that can matter to a derivative.

    With `requires_grad=True` it is a parameter: `backward` adds its gradient to `.grad`.

    >>> x = Tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad
    array([2., 4.])
    """

    __slots__ = ("__weakref__", "_born", "_grad", "_shape", "_source", "_views", "node")
    __pandas_priority__ = 5000  # above a DataFrame's, so that pandas leaves its operators to us

    node: Node  # unset on a view whose base has been written to, until `__getattr__` is asked for it
    _shape: Shape
    _grad: Any
    _born: int  # on the nodes' clock
    _source: Any  # what a write must reach too: the `View` of another Tensor that this is, a `Held` cell, or None
    _views: Any  # the views of the same base, once there is one

    def __init__(
        self, data: TensorLike, requires_grad: bool = False, name: str | None = None, dtype: DTypeLike | None = None
    ) -> None:
        if isinstance(data, Tensor) or holds_tensors(data):
            way_out = "Write t.copy() for a copy of t, and np.stack([t, u]) to join Tensors."
            data = read_only(as_tensor(data)._untracked("mg.Tensor(...)", way_out))
        value = to_array(data, dtype)
        if requires_grad and dtype is None and value.dtype.kind != "f":
            value = value.astype(np.float64)
        self.node = _constant(value, data)
        self.node.name = name
        self._shape = value.shape
        self._born = self.node.order
        self._grad = self._source = self._views = None
        if requires_grad:
            self._become_leaf(True)

    if not TYPE_CHECKING:  # or every name would pass for an attribute

        def __getattr__(self, name: str) -> Node:
            return self._source.refreshed(self) if name == "node" else object.__getattribute__(self, name)

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        """NumPy's type of the elements."""
        return self.node.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def name(self) -> str | None:
        """The label that `draw` shows."""
        return self.node.name

    @name.setter
    def name(self, name: str | None) -> None:
        self.node.name = name

    @property
    def grad(self) -> Any:
        """What `backward` has added up for this parameter: None or an array, which under `jit` is a traced Tensor."""
        if current().stage is None:
            return self._grad
        if _stands_in(self):
            check_training(".grad")
        cell = Gradient(self)
        return cell.read() and held_in(cell)

    @grad.setter
    def grad(self, g: TensorLike | None) -> None:
        if current().stage is None:
            self._grad = g
            return
        check_training("an assignment to .grad")
        Gradient(self).write(None if g is None else _fitted(g, self, "gradient"))

    def stored_grad(self) -> np.ndarray | None:
        """`.grad` as an array of the parameter's shape and dtype, whatever was assigned to it."""
        g, node = self._grad, self.node
        if g is None or (type(g) is np.ndarray and g.dtype is node.dtype and g.shape == node.shape):
            return g
        return np.broadcast_to(to_array(g, node.dtype), node.shape)

    @property
    def requires_grad(self) -> bool:
        """Whether this is a parameter or depends on one. Setting it makes or freezes a parameter."""
        return BACKWARD in self.node.tags

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        old = self.node
        if bool(wanted) == self.requires_grad:
            return
        if is_traced(old) or any(old.inputs or tag is not BACKWARD for tag in live_tags([old])):
            raise ValueError(
                "requires_grad can be changed only on a leaf that no transform tracks, such as mg.Tensor(array). "
                "Freeze and thaw parameters outside a jitted function."
            )
        self._become_leaf(bool(wanted))

    def _become_leaf(self, wanted: bool) -> None:
        old = self.node
        if wanted and old.dtype.kind != "f":
            raise TypeError(f"only float32 and float64 tensors can require a gradient, not {old.dtype}")
        if wanted:
            self.node = Node(np.asarray(old.value), old.shape, old.dtype, tags=(BACKWARD,))
            self.node.owner = weakref.ref(self)
        else:
            self.node = Frozen(old.value, old.shape, old.dtype)
            self.node.handle = weakref.ref(self)
        self.node.name = old.name
        self._source = None  # a parameter has memory of its own

    def backward(self, cotangent: TensorLike | None = None) -> None:
        """Add to `.grad` of each parameter the gradient of this scalar, or of `(self * cotangent).sum()`."""
        FUNCTIONS["backward"](self, cotangent)

    def retain_grad(self) -> None:
        """Have `backward` add to `.grad` of this intermediate result too, as it does for a parameter."""
        if is_tracing():
            raise TraceError("retain_grad works only eagerly; under jit, use mg.vjp or mg.grad")
        if not self.requires_grad:
            raise ValueError("this Tensor depends on no Tensor with requires_grad=True")
        if not is_parameter(self):
            RETAINED[id(self)] = self

    # The value, for Python.

    def numpy(self) -> np.ndarray:
        """The value as a read-only array, cut off from any derivative. Later writes to the Tensor leave it alone."""
        return read_only(self._cut(".numpy()"))

    def item(self) -> Any:
        """The only element as a Python number, cut off from any derivative."""
        return self._cut(".item()").item()

    def tolist(self) -> Any:
        """The value as nested lists, cut off from any derivative."""
        return self._cut(".tolist()").tolist()

    def _known(self, what: str, way_out: str = "") -> np.ndarray:
        node = self.node
        value = node.value if node.value is not None and current().stage is None else known_value(node)
        if value is None:
            way_out = way_out or (
                "Use mg.where or mg.cond in place of `if` and masks, np.minimum or np.stack([t, u]).min() in place of "
                "`min`, mg.while_loop in place of `while`, "
                "static_argnums for an argument that sets a shape or a branch, and mg.numeric for a black box."
            )
            raise TraceError(f"Python asked a traced Tensor for {what}, but {UNKNOWN}. {way_out}")
        return np.asarray(value)

    def _cut(self, what: str) -> np.ndarray:
        on_cut = current().on_cut
        if on_cut is not None and is_differentiated(self):
            on_cut(what)
        return self._known("its value", _STAY_IN_OPS)

    def _untracked(self, what: str, way_out: str) -> np.ndarray:
        value = self._known(what, way_out)
        if is_differentiated(self):
            raise LostGradient(f"{what} would lose the gradient of a tracked Tensor. {way_out}")
        return value

    def __bool__(self) -> bool:
        return bool(self._known("a truth value (`if`, `while`, `and`, `or`, `min`, `max`)"))

    def __int__(self) -> int:
        return int(self._known("int()").item())

    def __index__(self) -> int:
        return operator.index(self._known("an index or a size", _TRACED_INDEX))

    def __float__(self) -> float:
        way_out = f"Use NumPy's functions in place of math's; print or format it to log it. {TO_FILL} {BLACK_BOX}"
        return float(self._untracked("float()", way_out).item())

    def __format__(self, spec: str) -> str:
        return format(self._known("a number to format", _STAY_IN_OPS).item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        if self.node.value is None:
            return f"Tensor(traced, shape={self.shape}, dtype={self.dtype})"
        parts = [np.array2string(np.asarray(self.node.value), separator=", ", prefix="Tensor(")]
        if self.dtype.name not in ("float64", "int64", "bool"):
            parts.append(f"dtype={self.dtype}")
        if self.requires_grad:
            parts.append("requires_grad=True")
        if self.name is not None:
            parts.append(f"name={self.name!r}")
        return f"Tensor({', '.join(parts)})"

    def __copy__(self) -> Tensor:
        return self.__deepcopy__(None)

    def __deepcopy__(self, memo: dict[int, Any] | None) -> Tensor:
        """The copy of a parameter is a parameter of its own. That of a tracked value stays tracked."""
        if not is_parameter(self) and (known_value(self.node) is None or is_differentiated(self)):
            return self.copy()
        twin = Tensor(borrow(self._known("a copy")), is_parameter(self), self.name)
        twin._grad = deepcopy(self._grad, memo)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle holds the value, not the graph behind it.
        return Tensor, (borrow(self._cut("pickle")), is_parameter(self), self.name), {"grad": self._grad}

    def __setstate__(self, state: dict[str, Any] | tuple[None, dict[str, Any]]) -> None:
        if isinstance(state, tuple):  # as the first two releases wrote it
            state = state[1]
        self._grad = state.get("grad", state.get("_grad"))

    # What an array can do. `ops/library/methods.py` adds the rarer methods.

    def reshape(self, *shape: ShapeLike, order: str = "C", copy: bool | None = None) -> Tensor:
        """The same elements in another shape, given as a tuple or as separate lengths."""
        return FUNCTIONS["reshape"](self, shape[0] if len(shape) == 1 else shape, order, copy=copy)

    def transpose(self, *axes: Axis) -> Tensor:
        """Permute the axes; by default, reverse them."""
        return FUNCTIONS["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Tensor:
        """Convert to another dtype. The derivative passes between float types, and stops at integers."""
        if not copy and dtype == self.dtype and not self.node.weak:
            return self
        return FUNCTIONS["astype"](self, dtype)

    def copy(self, order: str = "C") -> Tensor:
        """A Tensor with the same value and derivative, which shares no writes with this one."""
        return unchanged(self) if self.ndim < 2 else FUNCTIONS["copy"](self, order)

    def detach(self) -> Tensor:
        """A copy that is constant for every derivative."""
        return FUNCTIONS["stop_gradient"](self)

    @property
    def T(self) -> Tensor:
        """The axes, reversed."""
        return FUNCTIONS["transpose"](self)

    mT = property(_hook("matrix_transpose"), doc="The last two axes, swapped.")
    at = property(_hook("at"), doc="`x.at[i].set(v)`, `.add(v)`, `.max(v)` and `.min(v)` give a changed copy of x.")
    sum, mean, prod, var, std, cumsum = map(array_method, ["sum", "mean", "prod", "var", "std", "cumsum"])
    max, min, argmax, argmin, any, all = map(array_method, ["max", "min", "argmax", "argmin", "any", "all"])
    clip, dot, trace, flatten = map(array_method, ["clip", "dot", "trace", "flatten"])
    squeeze, swapaxes, ravel = map(array_method, ["squeeze", "swapaxes", "ravel"])
    take, repeat, diagonal = (array_method(name, by_dispatch=True) for name in ["take", "repeat", "diagonal"])

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    _power, __rpow__, __ipow__ = _operators("power")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ["less", "less_equal", "greater", "greater_equal"])
    _equal, _not_equal = map(_operator, ["equal", "not_equal"])
    __neg__, __pos__, __abs__ = map(_unary, ["negative", "positive", "absolute"])
    __invert__ = _hook("invert")
    __array__, __array_ufunc__, __array_function__ = map(_hook, ["as_array", "array_ufunc", "array_function"])
    __hash__ = object.__hash__

    def __pow__(self, other: TensorLike) -> Tensor:  # as in NumPy, where the two differ in dtype for booleans
        return FUNCTIONS["square"](_counted(self)) if type(other) is int and other == 2 else self._power(other)

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else self._equal(other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else self._not_equal(other)

    def __getitem__(self, index: object) -> Tensor:
        return FUNCTIONS["getitem"](self, index)

    def __setitem__(self, index: object, values: TensorLike) -> None:
        FUNCTIONS["setitem"](self, index, values)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a 0-d Tensor has no length")
        return self._shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))  # each row is read in its turn, after the writes before it

    def __contains__(self, value: TensorLike) -> bool:
        return bool((self == value).any())


_STAY_IN_OPS = f"Compute with the Tensor itself, and log it with mg.tap. {BLACK_BOX}"
_TRACED_INDEX = (
    "For x[i : i + 4] write x[i + np.arange(4)], and for A[i] of an array mg.Tensor(A)[i]. "
    "An argument that sets a size belongs in static_argnums, and a loop of unknown length in mg.while_loop."
)

TensorLike: TypeAlias = Tensor | ArrayLike  # what a user may pass to an op
Array: TypeAlias = Tensor | np.ndarray  # what a derivative rule sees
Axis: TypeAlias = int | Sequence[int] | None
ShapeLike: TypeAlias = int | Sequence[int]


# Between Tensors, nodes and arrays.


def wrap(node: Node) -> Tensor:
    """A new handle to a node."""
    tensor = _new(Tensor)
    tensor.node = node
    tensor._shape = node.shape
    tensor._born = next(clock)
    tensor._grad = tensor._source = tensor._views = None
    return tensor


_new = object.__new__


def as_node(x: object, copy: bool = True) -> Node:
    """The node of a Tensor, or of the Tensors in a list or an array of objects; a constant for anything else."""
    if isinstance(x, Tensor):
        return x.node
    if type(x) in NUMBERS:
        value = to_array(x)
        return Node(value, (), value.dtype, True)
    if holds_tensors(x):
        return FUNCTIONS["from_elements"](x).node
    return _constant(to_array(x, None, copy), x)


def as_tensor(x: object) -> Tensor:
    """x itself if it is a Tensor, and else a new one."""
    return x if isinstance(x, Tensor) else wrap(as_node(x))


def _constant(value: np.ndarray, data: object) -> Node:
    scope = current().scope
    if scope is not None and isinstance(data, np.ndarray) and value is not data:
        scope.copied(value, data)
    return Node(value, value.shape, value.dtype)


def holds_tensors(x: object) -> bool:
    """Whether x is a list, a tuple or an array of objects with a Tensor in it, at any depth."""
    if type(x) is np.ndarray and x.dtype.kind != "O":  # the usual case first
        return False
    if not isinstance(x, (list, tuple)):
        if getattr(x, "dtype", None) != np.object_:
            return False
        x = np.asarray(x).ravel().tolist()
    if set(map(type, x)).issubset(NUMBERS):
        return False
    return any(isinstance(item, Tensor) or holds_tensors(item) for item in x)


def read_only(value: np.ndarray) -> np.ndarray:
    """A node's value, as it may be shown outside."""
    if value.nbytes > SMALL:
        return borrow(value)  # so that an op takes it back without a copy
    view = value.view()
    view.setflags(write=False)
    return view


def bind(op: Op, *args: object, **params: object) -> Any:
    """Apply a primitive. On plain arrays it gives a plain array, which keeps first-order sweeps cheap."""
    for x in args:
        if isinstance(x, Tensor):
            return wrap(apply(op, (x.node,) if len(args) == 1 else tuple(map(as_node, args)), params))
    return op.value(*args, **params)


def redo(node: Node, inputs: Sequence[Any]) -> Any:
    """Apply a node's op to other inputs. An op with several results may give a list of them."""
    if node.op is NO_BACKWARD and current().for_backward:  # what was computed under `no_grad` is constant
        return wrap(apply(STOP_GRADIENT, (as_node(inputs[0]),), weak=node.weak))
    if node.op.replay is not None:
        return node.op.replay(*inputs, **node.params)
    weak = node.weak and not any(x.shape for x in inputs)  # a batch of Python numbers is an array
    return wrap(apply(node.op, tuple(map(as_node, inputs)), node.params, weak))


def known_value(node: Node) -> np.ndarray | None:
    """The value that Python may read, or None if it is unknown until a traced function is called.

    What rests on frozen parameters and constants alone is computed here. The open traces then hold only while
    those parameters stay as they are.
    """
    if not is_traced(node):
        return node.value
    nodes = ancestors([node], lambda x: x.value is None)
    sources = [x for x in nodes if x.value is not None or x.op is None]
    frozen = [x for x in sources if type(x) is Frozen and x.op is None]  # one with an op was assigned in this trace
    if not is_tracing() or sum(map(is_traced, sources)) > len(frozen):
        return None
    for parameter in frozen:
        depends_on(partial(_is_current, parameter))
    results = {x: wrap(x) for x in sources}
    with using(EAGER):
        for x in nodes:
            if x not in results:
                results[x] = redo(x, [results[parent] for parent in x.inputs])
    return results[node].node.value


def _is_current(node: Node) -> bool:
    handle = handle_of(node)
    return handle is not None and handle.node is node


def is_differentiated(x: Tensor) -> bool:
    """Whether a running derivative, or `backward`, tracks x."""
    return any(tag.differentiates for tag in live_tags([x.node]))


# Copies. None of them copies memory, since nodes never change.


def copy_of(x: Tensor) -> Tensor:
    """A Tensor with x's value that no write to x reaches, and whose writes leave x alone.

    A copy of a parameter depends on it, but is no parameter itself.
    """
    node = x.node
    return wrap(node if node.owner is None and type(node) is Node else apply(IDENTITY, (node,)))


def unchanged(x: object) -> Tensor:
    """The result of an op that has nothing to do: a copy, which is no Python number and obeys `no_grad`."""
    node = x.node if type(x) is Tensor else as_node(x)
    is_plain = node.owner is None and type(node) is Node and not node.weak
    return wrap(node if is_plain and current().recording else apply(IDENTITY, (node,)))


def detached(node: Node) -> Node:
    """A new node with the same value, which nothing tracks: what a cell may hold."""
    if not is_traced(node):
        return Node(node.value, node.shape, node.dtype, node.weak)
    return apply(STOP_GRADIENT, (node,), weak=node.weak)


def release(x: Array) -> Any:
    """What a transform returns: an array of the caller's own, unless something outside still tracks the value."""
    if isinstance(x, Tensor):
        node = x.node
        if is_traced(node) or (node.tags and live_tags([node])):
            return x if handle_of(node) is x else wrap(node)
        x = node.value
    return np.array(x, order="C")


class boundary(using):
    """The block in which a loop's body, a branch or a traced function runs. It cannot write to older Tensors.

    Such code may run any number of times without Python, which alone could move their handles.
    """

    __slots__ = ("began",)

    def __init__(self, **changes: object) -> None:
        self.began = next(clock)
        super().__init__(boundary=self.began, **changes)

    def __exit__(self, *exception: object) -> None:
        try:
            if isinstance(error := exception[1], Exception):
                explain(error, self.began)
        finally:
            super().__exit__()


# Parameters, and Tensors that cells hold.


def is_parameter(x: object) -> bool:
    """Whether x is a leaf that asked for gradients, and not a value computed from one."""
    return isinstance(x, Tensor) and x.node.owner is not None


def handle_of(node: Node) -> Tensor | None:
    """The parameter, frozen or not, whose value a node is or was."""
    return node.handle() if type(node) is Frozen else node.owner and node.owner()


def _stands_in(x: Tensor) -> bool:
    """Whether x is a trace's placeholder for a parameter."""
    return x.node.value is None and x.node.owner is not None and x.node.owner() is None


def assign(parameter: Tensor, value: TensorLike) -> None:
    """Point a Tensor at a new value of the same shape and dtype. Graphs and views made earlier keep the old one."""
    old = parameter.node
    if handle_of(old) is parameter and current().stage is not None:
        check_training("an assignment to a parameter")
        return Parameter(parameter).write(_fitted(value, parameter, "value"))
    if old.inputs or old.value is None:
        raise ValueError("only a leaf Tensor can be given a new value")
    if isinstance(value, Tensor) and is_traced(value.node):
        value = value.numpy()  # it raises, unless the value rests on frozen parameters alone
    Parameter(parameter).store(_fitted(value, parameter, "value"))


def _fitted(x: TensorLike, like: Tensor, what: str) -> Node:
    """x as a new node with the shape and dtype of `like`."""
    node = detached(x.astype(like.dtype).node if isinstance(x, Tensor) else as_node(to_array(x, like.dtype), False))
    if node.shape != like.shape:
        raise ValueError(f"cannot assign a {what} of shape {node.shape} to a Tensor of shape {like.shape}")
    node.weak = False
    return node


class Held:
    """Ties a Tensor to the cell that it was read from, so that `state.value[i] = v` reaches the State."""

    __slots__ = ("cell", "node")

    def __init__(self, cell: Cell, node: Node) -> None:
        self.cell = cell
        self.node = node

    def write(self, new: Node) -> None:
        """Pass a write on, unless the cell has been given another value since."""
        now = self.cell.read()
        if now is self.node or (now is not None and now.value is not None and now.value is self.node.value):
            if type(self.cell) is Gradient:
                check_training("a write to .grad")
            self.cell.write(detached(new))
            self.node = self.cell.read()


def held_in(cell: Cell) -> Tensor:
    """A cell's value, as a Tensor that passes writes on to it."""
    tensor = wrap(cell.read())
    tensor._source = Held(cell, tensor.node)
    return tensor
