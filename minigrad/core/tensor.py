"""The Tensor: a handle to a node, which looks like a NumPy array to Python and to NumPy."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from minigrad.core.graph import (
    BACKWARD,
    IDENTITY,
    MODE,
    Node,
    Op,
    Shape,
    TraceError,
    apply,
    is_traced,
    live_tags,
    using,
)

# The ops enter themselves here under their NumPy names. Operators, methods and NumPy's dispatch all look them up.
FUNCTIONS: dict[str, Callable[..., Any]] = {}
_UFUNC_METHODS = {
    "add.reduce": "sum",
    "multiply.reduce": "prod",
    "maximum.reduce": "max",
    "minimum.reduce": "min",
    "add.accumulate": "cumsum",
}
# These give integers or booleans, so NumPy may have the values: there is no gradient to lose.
_INSPECTIONS = {
    "allclose", "argsort", "array_equal", "count_nonzero", "flatnonzero", "isclose", "iscomplexobj", "nonzero",
    "searchsorted",
}  # fmt: skip
NUMBERS = (float, int, bool)


def _method(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return FUNCTIONS[name](self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"The same as `{name}(self, ...)`."
    return method


def _operator(name: str) -> tuple[Callable[[Any, Any], Tensor], Callable[[Any, Any], Tensor]]:
    return (lambda x, y: FUNCTIONS[name](x, y)), (lambda x, y: FUNCTIONS[name](y, x))


def _in_place(name: str) -> Callable[[Any, Any], Tensor]:
    def method(x: Tensor, y: Any) -> Tensor:
        result = FUNCTIONS[name](x, y)
        if x.node.owner is None or x.node.value is None:
            return result
        if MODE.get().recording or live_tags([result.node]):  # rebinding the name would train nothing, in silence
            raise ValueError("a parameter changes in place only under mg.no_grad(); otherwise write w = w + v")
        assign(x, result.numpy())  # `w -= lr * w.grad` under `no_grad` is a training step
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

    __slots__ = ("__weakref__", "grad", "node")
    __pandas_priority__ = 5000  # above a DataFrame's, so that pandas leaves its operators to us
    _thaws = 0  # how often a constant became a parameter; a trace from before may have frozen its value
    node: Node
    grad: np.ndarray | None

    def __init__(self, data: Any, requires_grad: bool = False, name: str | None = None, dtype: Any = None) -> None:
        value = to_array(data, dtype)
        if requires_grad and dtype is None and value.dtype.kind != "f":
            value = value.astype(np.float64)
        self.node = Node(value, value.shape, value.dtype)
        self.grad = None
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
                "requires_grad can be changed only on a leaf that no transform tracks; .detach() gives one"
            )
        self._become_leaf(bool(wanted))
        Tensor._thaws += bool(wanted)

    def _become_leaf(self, wanted: bool) -> None:
        old = self.node
        if wanted and old.dtype.kind != "f":
            raise TypeError(f"only float32 and float64 tensors can require a gradient, not {old.dtype}")
        self.node = Node(old.value, old.shape, old.dtype, tags=(BACKWARD,) if wanted else ())
        self.node.name, self.node.owner = old.name, weakref.ref(self) if wanted else None

    def numpy(self) -> np.ndarray:
        """The value as a read-only array, cut off from any derivative."""
        view = np.asarray(self._known("its value as an array")).view()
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

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("subtract")
    __mul__, __rmul__ = _operator("multiply")
    __truediv__, __rtruediv__ = _operator("divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide")
    __mod__, __rmod__ = _operator("remainder")
    __pow__, __rpow__ = _operator("power")
    __matmul__, __rmatmul__ = _operator("matmul")
    __and__, __rand__ = _operator("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor")
    __lt__, __le__, __gt__, __ge__ = map(_method, ["less", "less_equal", "greater", "greater_equal"])
    __iadd__, __isub__, __imul__, __itruediv__ = map(_in_place, ["add", "subtract", "multiply", "divide"])
    __neg__, __pos__, __abs__, __invert__ = map(_method, ["negative", "positive", "absolute", "invert"])
    __getitem__ = _method("getitem")
    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else FUNCTIONS["equal"](self, other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else FUNCTIONS["not_equal"](self, other)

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
        if is_traced(self.node):
            raise TraceError(
                f"Python asked a traced Tensor for {what}, but values are unknown under jit, vmap and a compiled scan. "
                "Use mg.where in place of `if`, `while` and masks, mg.Tensor(A)[i] in place of A[i], "
                "and static_argnums for an argument that sets a shape or a branch."
            )
        return self.node.value

    def _untracked(self, what: str, way_out: str) -> Any:
        value = self._known(what)
        if any(tag.differentiates for tag in live_tags([self.node])):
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

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self._untracked(
            "conversion to a NumPy array",
            "Use mg.stack([t, u]) for np.array([t, u]) and mg.matmul(A, t), with a dense A, for A.dot(t) or a "
            "product with a sparse matrix or data frame; or call .numpy() or .detach() to drop the gradient.",
        )
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if "out" in kwargs:
            return _in_numpy(getattr(ufunc, method), "writing into a NumPy array (`arr += t`, out=)", args, kwargs)
        if name in _UFUNC_METHODS:
            return FUNCTIONS[_UFUNC_METHODS[name]](*args, **{"axis": 0, **kwargs})
        if ufunc.__name__ in FUNCTIONS and not kwargs and getattr(np, ufunc.__name__, None) is ufunc:
            if method == "__call__":
                return FUNCTIONS[name](*args)
            if method == "outer":
                x, y = map(as_tensor, args)
                return ufunc(x.reshape(x.shape + (1,) * y.ndim), y)
        return _in_numpy(getattr(ufunc, method), f"{name}, which minigrad does not have in this form,", args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        if name in FUNCTIONS and kwargs.get("out") is None:
            kwargs.pop("out", None)
            return FUNCTIONS[name](*args, **kwargs)
        if name in _INSPECTIONS:
            args = tuple(x.detach() if isinstance(x, Tensor) else x for x in args)
        return _in_numpy(function, f"np.{name}, which minigrad does not have in this form,", args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies and pickles hold the value, not the graph behind it.
        state = (self.numpy(), self.node.owner is not None, self.name)
        return Tensor, state, (None, {"grad": self.grad})

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        if self.node.value is None:
            return f"Tensor(traced, shape={self.shape}, dtype={self.dtype})"
        parts = [np.array2string(np.asarray(self.node.value), separator=", ", prefix="Tensor(")]
        parts += [f"dtype={self.dtype}"] * (self.dtype.name not in ("float64", "int64", "bool"))
        parts += ["requires_grad=True"] * self.requires_grad + [f"name={self.name!r}"] * (self.name is not None)
        return f"Tensor({', '.join(parts)})"


def _in_numpy(function: Any, what: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Leave a function that we lack to NumPy, which is safe as long as nothing is tracked."""
    way_out = "Write it with supported ops (`arr = arr + t`), declare it with mg.elementwise, or call .detach() first."

    def plain(x: Any) -> Any:
        if isinstance(x, Tensor):
            x._untracked(what, way_out)
            return x.numpy()
        return type(x)(map(plain, x)) if type(x) in (list, tuple) else x

    return function(*map(plain, args), **{key: plain(value) for key, value in kwargs.items()})


def check_dtype(dtype: Any) -> np.dtype:
    """The dtype in native byte order, if the engine supports it."""
    dtype = np.dtype(dtype)
    if dtype.kind not in "biu" and dtype.char not in "fd":
        raise TypeError(f"minigrad works on float32, float64, integers and booleans, not {dtype}")
    return dtype if dtype.isnative else dtype.newbyteorder()


def to_array(data: Any, dtype: Any = None, copy: bool = True) -> np.ndarray:
    """User data as an array. With `copy`, one that nobody can change later: only a read-only array is borrowed."""
    if type(data) is not np.ndarray:
        if hasattr(data, "tocsr"):
            raise TypeError("a Tensor is dense: call .toarray() on the sparse matrix, or give it to optim.LinearSum")
        if np.ma.is_masked(data):
            raise TypeError("a masked array would lose its mask: call .filled(value) or .compressed() first")
    array = np.asarray(data)
    if array.dtype == object and array.size:  # numbers of mixed types, as in some data frames
        array = np.array(array.tolist())
    if dtype is None or array.dtype.kind not in "biuf":
        check_dtype(array.dtype)
    borrowed = not copy or (isinstance(data, np.ndarray) and not data.flags.writeable)
    return array.astype(check_dtype(array.dtype if dtype is None else dtype), copy=not borrowed)


def wrap(node: Node) -> Tensor:
    """A new handle to a node."""
    tensor = object.__new__(Tensor)
    tensor.node, tensor.grad = node, None
    return tensor


def as_node(x: Any, copy: bool = True) -> Node:
    """The node of a Tensor, or a constant for anything else."""
    if isinstance(x, Tensor):
        return x.node
    value = to_array(x, copy=copy)
    return Node(value, value.shape, value.dtype, weak=type(x) in NUMBERS)


def as_tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else wrap(as_node(x))


def unchanged(x: Any) -> Tensor:
    """The result of an op that has nothing to do: x itself, unless that could be told from a new value.

    It could for a parameter, whose handle will move on, for a Python number, and under `no_grad`.
    """
    x = as_tensor(x)
    if x.node.owner is None and not x.node.weak and MODE.get().recording:
        return x
    return wrap(apply(IDENTITY, (x.node,)))


def is_parameter(x: Any) -> bool:
    return isinstance(x, Tensor) and x.node.owner is not None


def bind(op: Op, *args: Any, **params: Any) -> Any:
    """Apply a primitive. On plain arrays it gives a plain array, which keeps first-order sweeps cheap."""
    for x in args:
        if isinstance(x, Tensor):
            return wrap(apply(op, tuple(map(as_node, args)), params))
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
    old, array = parameter.node, to_array(value, parameter.dtype)
    if old.inputs or old.value is None:
        raise ValueError("only a leaf Tensor can be given a new value")
    if array.shape != old.shape:
        raise ValueError(f"cannot assign a value of shape {array.shape} to a Tensor of shape {old.shape}")
    parameter.node = Node(array, old.shape, old.dtype, tags=old.tags)
    parameter.node.name, parameter.node.owner = old.name, old.owner


@contextmanager
def no_grad() -> Iterator[None]:
    """A block, or a decorator, in which nothing is recorded for `backward`. `grad` and `jvp` still work inside.

    >>> w = Tensor([1.0, 2.0], requires_grad=True)
    >>> with no_grad():
    ...     (2 * w).requires_grad
    False
    """
    with using(recording=False):
        yield
