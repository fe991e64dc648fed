"""The Tensor: a handle to a node, which looks like a NumPy array to Python and to NumPy."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from minigrad.core.arrays import SMALL, borrow, is_foreign, to_array
from minigrad.core.cells import Gradient, Parameter, check_training, depends_on
from minigrad.core.context import (  # noqa: F401
    EAGER,
    current,
    is_tracing,
    no_grad,  # BRIDGE
    using,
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
_ARITHMETIC = {"add", "subtract", "multiply", "floor_divide", "remainder", "power"}


def _method(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return FUNCTIONS[name](self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"The same as `{name}(self, ...)`."
    return method


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(x: Tensor, y: Any) -> Any:
        if type(y) is not Tensor and type(y) not in NUMBERS:
            if getattr(y, "__array_ufunc__", True) is None:  # it asks to be left its own operators (NEP 13)
                return NotImplemented
            if is_foreign(type(y), "__array_ufunc__"):
                return getattr(np, name)(*((y, x) if reflected else (x, y)))
        elif x.node.weak and name in _ARITHMETIC and (type(y) is not Tensor or y.node.weak):
            x = _counted(x)
        return FUNCTIONS[name](y, x) if reflected else FUNCTIONS[name](x, y)

    return method


def _operators(name: str) -> tuple[Callable[[Any, Any], Tensor], Callable[[Any, Any], Tensor]]:
    return _operator(name), _operator(name, reflected=True)


def _unary(name: str) -> Callable[[Any], Tensor]:
    return lambda x: FUNCTIONS[name](_counted(x))


def _counted(x: Tensor) -> Tensor:
    """Among Python's numbers a bool counts as an int: True + True is 2, where NumPy has True."""
    return FUNCTIONS["add"](x, 0) if x.node.weak and x.dtype.kind == "b" else x


def _in_place(name: str) -> Callable[[Any, Any], Tensor]:
    operate = _operator(name)

    def method(x: Tensor, y: Any) -> Tensor:
        result = operate(x, y)
        if x.node.owner is None or _stands_in(x) or result is NotImplemented:
            return result
        if current().recording or live_tags([result.node]):  # rebinding the name would train nothing, in silence
            raise ValueError("a parameter changes in place only under mg.no_grad(); otherwise write w = w + v")
        assign(x, result)  # `w -= lr * w.grad` under `no_grad` is a training step
        return x

    return method


class Tensor:
    """An immutable array that remembers how it was computed, if that can matter to a derivative.

    With `requires_grad=True` it is a parameter: `backward` adds its gradient to `.grad`.

    >>> x = Tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad
    array([2., 4.])
    """

    __slots__ = ("__weakref__", "_grad", "node")
    __pandas_priority__ = 5000  # above a DataFrame's, so that pandas leaves its operators to us
    _thaws = 0  # how often a constant got a new value or became a parameter; a trace from before has the old one
    node: Node
    _grad: Any

    def __init__(self, data: Any, requires_grad: bool = False, name: str | None = None, dtype: Any = None) -> None:
        value = to_array(data, dtype)
        if requires_grad and dtype is None and value.dtype.kind != "f":
            value = value.astype(np.float64)
        _report_copy(value, data)
        self.node = Node(value, value.shape, value.dtype)
        self._grad = None
        self.name = name
        if requires_grad:
            self._become_leaf(True)

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self.node.shape

    @property
    def dtype(self) -> np.dtype:
        """NumPy's type of the elements."""
        return self.node.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.node.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.node.shape)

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
        node = Gradient(self).read()
        return node and wrap(node)

    @grad.setter
    def grad(self, g: Any) -> None:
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
                "requires_grad can be changed only on a leaf that no transform tracks; .detach() gives one. "
                "Freeze and thaw parameters outside a jitted function."
            )
        self._become_leaf(bool(wanted))
        Tensor._thaws += bool(wanted) and type(old) is not Frozen

    def _become_leaf(self, wanted: bool) -> None:
        old = self.node
        if wanted and old.dtype.kind != "f":
            raise TypeError(f"only float32 and float64 tensors can require a gradient, not {old.dtype}")
        if wanted:
            self.node = Node(old.value, old.shape, old.dtype, tags=(BACKWARD,))
            self.node.owner = weakref.ref(self)
        else:
            self.node = Frozen(old.value, old.shape, old.dtype)
            self.node.handle = weakref.ref(self)
        self.node.name = old.name

    def numpy(self) -> np.ndarray:
        """The value as a read-only array, cut off from any derivative."""
        value = self._known("its value as an array")
        if value.nbytes > SMALL:
            return borrow(value)  # so that an op takes it back without a copy
        view = value.view()
        view.flags.writeable = False
        return view

    def item(self) -> Any:
        """The only element as a Python number, cut off from any derivative."""
        return self._known("its value as a number").item()

    def tolist(self) -> Any:
        """The value as nested lists, cut off from any derivative."""
        return self.numpy().tolist()

    def backward(self, cotangent: Any = None) -> None:
        """Add to `.grad` of each parameter the gradient of this scalar, or of `(self * cotangent).sum()`."""
        FUNCTIONS["backward"](self, cotangent)

    def reshape(self, *shape: Any, order: str = "C") -> Tensor:
        """The same elements in another shape, given as a tuple or as separate lengths."""
        return FUNCTIONS["reshape"](self, shape[0] if len(shape) == 1 else shape, order)

    def transpose(self, *axes: Any) -> Tensor:
        """Permute the axes; by default, reverse them."""
        return FUNCTIONS["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    T = property(transpose)
    mT = property(_method("matrix_transpose"))
    at = property(_method("at"), doc="`x.at[i].set(v)` and `x.at[i].add(v)` give a changed copy of x.")
    detach = _method("stop_gradient")
    sum, mean, prod, var, std, cumsum = map(_method, ["sum", "mean", "prod", "var", "std", "cumsum"])
    max, min, argmax, argmin, any, all = map(_method, ["max", "min", "argmax", "argmin", "any", "all"])
    astype, copy, clip, dot, trace, diagonal = map(_method, ["astype", "copy", "clip", "dot", "trace", "diagonal"])
    squeeze, swapaxes, ravel, flatten = map(_method, ["squeeze", "swapaxes", "ravel", "ravel"])
    take, repeat = map(_method, ["take", "repeat"])

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    _power, __rpow__ = _operators("power")
    __matmul__, __rmatmul__ = _operators("matmul")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ["less", "less_equal", "greater", "greater_equal"])
    __iadd__, __isub__, __imul__, __itruediv__ = map(_in_place, ["add", "subtract", "multiply", "divide"])
    __neg__, __pos__, __abs__ = map(_unary, ["negative", "positive", "absolute"])
    __invert__, __getitem__ = map(_method, ["invert", "getitem"])
    __array__, __array_ufunc__, __array_function__ = map(_method, ["as_array", "array_ufunc", "array_function"])
    __hash__ = object.__hash__

    def __pow__(self, other: Any) -> Tensor:  # as in NumPy, where the two differ in dtype for booleans
        return FUNCTIONS["square"](_counted(self)) if type(other) is int and other == 2 else self._power(other)

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else _operator("equal")(self, other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else _operator("not_equal")(self, other)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("a Tensor cannot be changed in place; write x = x.at[i].set(v) or x = x.at[i].add(v)")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d Tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(FUNCTIONS["unstack"](self))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def _known(self, what: str) -> Any:
        value = known_value(self.node)
        if value is None:
            raise TraceError(
                f"Python asked a traced Tensor for {what}, but values are unknown under jit, vmap and a compiled scan. "
                "Use mg.where or mg.cond in place of `if` and masks, mg.while_loop in place of `while`, "
                "mg.Tensor(A)[i] in place of A[i], and static_argnums for an argument that sets a shape or a branch."
            )
        return np.asarray(value)

    def _untracked(self, what: str, way_out: str) -> Any:
        value = self._known(what)
        if is_differentiated(self):
            raise TypeError(f"{what} would lose the gradient of a tracked Tensor. {way_out}")
        return value

    def __bool__(self) -> bool:
        return bool(self._known("a truth value (`if`, `while`, `and`, `or`, `min`, `max`)"))

    def __int__(self) -> int:
        return int(self._known("int()").item())

    def __index__(self) -> int:
        return operator.index(self._known("an index or a size"))

    def __float__(self) -> float:
        return float(self._untracked("float()", "Stay with mg's or NumPy's functions, or call .item().").item())

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies and pickles hold the value, not the graph behind it.
        state = (borrow(self.numpy()), self.node.owner is not None, self.name)
        return Tensor, state, {"grad": self._grad}

    def __setstate__(self, state: dict[str, Any] | tuple[None, dict[str, Any]]) -> None:
        if isinstance(state, tuple):  # as the first two releases wrote it
            state = state[1]
        self._grad = state.get("grad", state.get("_grad"))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        if self.node.value is None:
            return f"Tensor(traced, shape={self.shape}, dtype={self.dtype})"
        parts = [np.array2string(np.asarray(self.node.value), separator=", ", prefix="Tensor(")]
        parts += [f"dtype={self.dtype}"] * (self.dtype.name not in ("float64", "int64", "bool"))
        parts += ["requires_grad=True"] * self.requires_grad + [f"name={self.name!r}"] * (self.name is not None)
        return f"Tensor({', '.join(parts)})"


TensorLike: TypeAlias = Tensor | ArrayLike  # what a user may pass to an op
Array: TypeAlias = Tensor | np.ndarray  # what a derivative rule sees
Axis: TypeAlias = int | Sequence[int] | None
ShapeLike: TypeAlias = int | Sequence[int]


def wrap(node: Node) -> Tensor:
    """A new handle to a node."""
    tensor = object.__new__(Tensor)
    tensor.node, tensor._grad = node, None
    return tensor


def as_node(x: Any, copy: bool = True) -> Node:
    """The node of a Tensor, or a constant for anything else."""
    if isinstance(x, Tensor):
        return x.node
    value = to_array(x, copy=copy)
    _report_copy(value, x)
    return Node(value, value.shape, value.dtype, weak=type(x) in NUMBERS)


def _report_copy(value: np.ndarray, data: object) -> None:
    scope = current().scope
    if scope is not None and isinstance(data, np.ndarray) and value is not data:
        scope.copied(value, data)


def as_tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else wrap(as_node(x))


def unchanged(x: Any) -> Tensor:
    """The result of an op that has nothing to do: x itself, unless that could be told from a new value.

    It could for a parameter, whose handle will move on, for a Python number, and under `no_grad`.
    """
    x = as_tensor(x)
    if x.node.owner is None and not x.node.weak and current().recording:
        return x
    return wrap(apply(IDENTITY, (x.node,)))


def is_differentiated(x: Tensor) -> bool:
    return any(tag.differentiates for tag in live_tags([x.node]))


def is_parameter(x: Any) -> bool:
    """Whether x is a leaf that asked for gradients, and not a value computed from one."""
    return isinstance(x, Tensor) and x.node.owner is not None


def handle_of(node: Node) -> Tensor | None:
    """The parameter, frozen or not, whose value a node is or was."""
    return node.handle() if type(node) is Frozen else node.owner and node.owner()


def _stands_in(x: Tensor) -> bool:
    """Whether x is a trace's placeholder for a parameter."""
    return x.node.value is None and x.node.owner is not None and x.node.owner() is None


def detached(node: Node) -> Node:
    """A new node with the same value, which nothing tracks: what a cell may hold."""
    if not is_traced(node):
        return Node(node.value, node.shape, node.dtype, node.weak)
    return apply(STOP_GRADIENT, (node,), weak=node.weak)


def bind(op: Op, *args: Any, **params: Any) -> Any:
    """Apply a primitive. On plain arrays it gives a plain array, which keeps first-order sweeps cheap."""
    for x in args:
        if isinstance(x, Tensor):
            return wrap(apply(op, (x.node,) if len(args) == 1 else tuple(map(as_node, args)), params))
    return op.value(*args, **params)


def release(x: Any) -> Any:
    """What a transform returns: an array of the caller's own, unless something outside still tracks the value."""
    if isinstance(x, Tensor):
        if is_traced(x.node) or live_tags([x.node]):
            return x
        x = x.node.value
    return np.array(x, order="C")


def assign(parameter: Tensor, value: Any) -> None:
    """Point a Tensor at a new value of the same shape and dtype. Graphs built earlier keep the old one."""
    old = parameter.node
    if handle_of(old) is parameter and current().stage is not None:
        check_training("an assignment to a parameter")
        return Parameter(parameter).write(_fitted(value, parameter, "value"))
    if old.inputs or old.value is None:
        raise ValueError("only a leaf Tensor can be given a new value")
    Parameter(parameter).store(_fitted(value.numpy() if isinstance(value, Tensor) else value, parameter, "value"))
    Tensor._thaws += handle_of(old) is None


def _fitted(x: Any, like: Tensor, what: str) -> Node:
    """x as a new node with the shape and dtype of `like`."""
    node = detached(x.astype(like.dtype).node if isinstance(x, Tensor) else as_node(to_array(x, like.dtype), False))
    if node.shape != like.shape:
        raise ValueError(f"cannot assign a {what} of shape {node.shape} to a Tensor of shape {like.shape}")
    node.weak = False
    return node


def copy_of(x: Tensor) -> Tensor:
    """A Tensor with x's value that no write to x reaches, and whose writes leave x alone. It copies no memory.

    A copy of a parameter depends on it, but is no parameter itself.
    """
    node = x.node
    return wrap(node if handle_of(node) is None else apply(IDENTITY, (node,)))


class boundary(using):
    """A block, such as a loop's body or a trace, that may read the Tensors made before it, but not write to them."""

    def __init__(self, **changes: object) -> None:
        super().__init__(boundary=next(clock), **changes)


def known_value(node: Node) -> np.ndarray | None:
    """The value that Python may read, or None if it is unknown until a traced function is called.

    What rests on frozen parameters and constants alone is computed here. The open traces then hold only while
    those parameters stay as they are.
    """
    if not is_traced(node):
        return node.value
    nodes = ancestors([node], lambda x: x.value is None)
    sources = [x for x in nodes if x.value is not None or x.op is None]
    frozen = [x for x in sources if type(x) is Frozen and x.value is not None]
    if not is_tracing() or sum(map(is_traced, sources)) > len(frozen):
        return None
    for x in frozen:
        depends_on(partial(_is_current, x))
    results = {x: wrap(x) for x in sources}
    with using(EAGER):
        for x in nodes:
            if x not in results:
                results[x] = redo(x, [results[parent] for parent in x.inputs])
    return results[node].node.value


def _is_current(node: Node) -> bool:
    handle = handle_of(node)
    return handle is not None and handle.node is node


def redo(node: Node, inputs: Sequence[Any]) -> Any:
    """Apply a node's op to other inputs. An op with several results may give a list of them."""
    if node.op is NO_BACKWARD and current().for_backward:  # what was computed under `no_grad` is constant
        return wrap(apply(STOP_GRADIENT, (as_node(inputs[0]),), weak=node.weak))
    if node.op.replay is not None:
        return node.op.replay(*inputs, **node.params)
    weak = node.weak and not any(x.shape for x in inputs)  # a batch of Python numbers is an array
    return wrap(apply(node.op, tuple(map(as_node, inputs)), node.params, weak))
