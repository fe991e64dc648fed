"""Derivatives as transforms of functions: record the function under a fresh tag, then sweep."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any

import numpy as np

from minigrad.core.arrays import SMALL, or_zeros
from minigrad.core.cells import check_training, open_scopes
from minigrad.core.context import is_tracing, using
from minigrad.core.errors import explain
from minigrad.core.graph import BACKWARD, Node, Tag, clock
from minigrad.core.sweeps import forward, reverse, watch
from minigrad.core.tensor import (
    FUNCTIONS,
    RETAINED,
    Array,
    Tensor,
    TensorLike,
    as_node,
    as_tensor,
    copy_of,
    handle_of,
    holds_tensors,
    release,
    wrap,
)
from minigrad.core.trees import Structure, flatten, substituted

Argnums = int | Sequence[int]


class Recording:
    """One run of `f(*args)`, kept so that either sweep can go over it any number of times."""

    def __init__(self, f: Callable[..., Any], args: tuple[object, ...], has_aux: bool = False) -> None:
        leaves, self.arguments = flatten(args)
        began = next(clock)
        with Tag() as self.tag, using(copying="a derivative"):
            self.starts = [watch(leaf, self.tag) for leaf in leaves]
            try:
                result = f(*self.arguments.build(map(wrap, self.starts)))
            except Exception as error:
                explain(error, began)
                raise
            # A view or an array of objects may get its node only now, so the tag must still be live.
            if has_aux:
                if not isinstance(result, (tuple, list)) or len(result) != 2:
                    raise TypeError("with has_aux=True the function must return a pair, (value, aux)")
                result, aux = result
                extras, structure = flatten(aux)
                extras = [as_node(x) if isinstance(x, Tensor) or holds_tensors(x) else x for x in extras]
            leaves, self.result = flatten(result)
            self.outputs = [as_node(leaf) for leaf in leaves]
        if has_aux:
            self.aux = structure.build(release(wrap(x)) if isinstance(x, Node) else x for x in extras)

    def value(self) -> Any:
        """What f returned."""
        return self.result.build(release(wrap(node)) for node in self.outputs)

    def by_argument(self, leaves: Iterable[object], argnums: Argnums) -> Any:
        """One tree for each argument, or the only one if `argnums` is no sequence."""
        trees = self.arguments.build(leaves)
        return trees if isinstance(argnums, Sequence) else trees[0]

    def pull(self, cotangents: Sequence[Array]) -> list[Any]:
        """Reverse mode: from a cotangent for each leaf of the result, one for each leaf of the arguments."""
        reached = reverse(self.tag, self.outputs, cotangents, set(self.starts))
        return [release(or_zeros(reached.get(start), start)) for start in self.starts]

    def push(self, tangents: Sequence[Array]) -> list[Any]:
        """Forward mode: from a tangent for each leaf of the arguments, one for each leaf of the result."""
        results = forward(self.tag, self.starts, tangents, self.outputs)
        return [release(or_zeros(t, node)) for t, node in zip(results, self.outputs)]


def _seed(x: TensorLike, like: Node, what: str) -> Any:
    """A tangent or cotangent from the user, checked against the value that it belongs to."""
    x = as_tensor(x)
    if x.shape != like.shape:
        raise ValueError(f"the {what} has shape {x.shape}, but its value has shape {like.shape}")
    return release(x.astype(like.dtype) if like.dtype.kind == "f" else x)


def _seeds(tree: object, structure: Structure, nodes: list[Node], what: str) -> list[Any]:
    return [_seed(x, node, what) for x, node in zip(structure.leaves_of(tree), nodes)]


def parameter_gradients(
    y: Tensor, cotangent: TensorLike | None = None, keep: Container[Node] | bool = ()
) -> dict[Node, Any]:
    """The reverse sweep behind `backward`: a gradient for each parameter's node, and for those to `keep`."""
    if not y.requires_grad:
        raise ValueError("this Tensor depends on no Tensor with requires_grad=True, or was computed under no_grad")
    if cotangent is None and y.size != 1:
        raise ValueError(f"backward() needs a scalar, not shape {y.shape}; sum it first, or pass a cotangent")
    node = y.node
    with using(recording=False):
        seed = np.array(1, node.dtype, ndmin=y.ndim) if cotangent is None else _seed(cotangent, node, "cotangent")
        return reverse(BACKWARD, [node], [seed], keep=keep)


def backward(y: Tensor, cotangent: TensorLike | None = None) -> None:
    """`y.backward(cotangent)`."""
    check_training("backward()")
    traced = is_tracing()
    for scope in open_scopes():
        scope.losses.append(y.node)
    retained = {x.node: x for x in list(RETAINED.values())} if RETAINED and not traced else {}
    for node, g in parameter_gradients(y, cotangent, retained).items():
        receiver = retained[node] if node in retained else node.owner and node.owner()
        if receiver is None:
            continue
        if traced:
            receiver.grad = g if receiver.grad is None else receiver.grad + g
        else:
            g = np.array(g.numpy() if isinstance(g, Tensor) else g, order="C")
            receiver._grad = g if receiver._grad is None else np.add(receiver._grad, g, out=g)


FUNCTIONS["backward"] = backward


def record(
    f: Callable[..., Any], argnums: Argnums, args: Sequence[object], kwargs: Mapping[str, object], has_aux: bool = False
) -> Recording:
    """Record f as a function of the chosen arguments alone."""
    chosen = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(-len(args) <= operator.index(i) < len(args) for i in chosen):
        raise TypeError(f"argnums={argnums}, but the function got {len(args)} positional argument(s)")
    chosen = [i % len(args) for i in chosen]
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"argnums={argnums} names an argument twice")
    others = [None if i in chosen else _protected(x) for i, x in enumerate(args)]
    named = {name: _protected(x) for name, x in kwargs.items()}
    of_chosen = lambda *values: f(*substituted(others, chosen, values), **named)
    return Recording(of_chosen, tuple(args[i] for i in chosen), has_aux)


def _protected(x: object) -> object:
    """An argument that is not differentiated, in a form through which f cannot change the caller's array.

    A large one is read-only and no copy, since f may look at only a few of its rows.
    """
    if isinstance(x, Tensor):
        return x if handle_of(x.node) is x else copy_of(x)
    if type(x) is np.ndarray and x.flags.writeable:
        if x.nbytes <= SMALL:
            return x.copy("K")
        x = x.view()
        x.flags.writeable = False
    return tuple(map(_protected, x)) if type(x) is tuple else x


def value_and_grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that returns `(f(...), gradient)`, or `((value, aux), gradient)` with `has_aux`. See `grad`."""

    @wraps(f, updated=())
    def value_and_gradient(*args: Any, **kwargs: Any) -> Any:
        recording = record(f, argnums, args, kwargs, has_aux)
        gradient = _gradient(recording, argnums)
        return ((recording.value(), recording.aux) if has_aux else recording.value()), gradient

    return value_and_gradient


def _gradient(recording: Recording, argnums: Argnums) -> Any:
    is_leaf = recording.result.places == [()]
    if not is_leaf or recording.outputs[0].shape:
        got = f"shape {recording.outputs[0].shape}" if is_leaf else "a tree or None"
        raise TypeError(f"grad needs a function that returns one scalar, not {got}; sum it, or use jacrev or has_aux")
    return recording.by_argument(recording.pull([np.array(1, recording.outputs[0].dtype)]), argnums)


def grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The gradient of a scalar function, by one reverse sweep, as a function of the same arguments.

    It has the structure of the argument `argnums`, or is a tuple if `argnums` is one. With `has_aux`, f returns
    `(value, aux)` and the result is `(gradient, aux)`.

    >>> grad(lambda x: np.sum(x**3))(np.array([1.0, 2.0]))
    array([ 3., 12.])
    """

    @wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        recording = record(f, argnums, args, kwargs, has_aux)
        result = _gradient(recording, argnums)
        return (result, recording.aux) if has_aux else result

    return gradient


def vjp(f: Callable[..., Any], *primals: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Reverse mode: `f(*primals)`, and the pullback g -> Jᵀg, which returns one cotangent per argument.

    >>> value, pullback = vjp(lambda x, y: x * y, 2.0, 3.0)
    >>> pullback(1.0)
    (array(3.), array(2.))
    """
    recording = Recording(f, primals)

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        seeds = _seeds(cotangent, recording.result, recording.outputs, "cotangent")
        return recording.arguments.build(recording.pull(seeds))

    return recording.value(), pullback


def jvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """Forward mode: `f(*primals)`, and its derivative Jv in the direction of the tangents.

    >>> jvp(lambda x, y: x * y, (2.0, 3.0), (1.0, 0.0))
    (array(6.), array(3.))
    """
    if not isinstance(primals, (tuple, list)) or not isinstance(tangents, (tuple, list)):
        raise TypeError("jvp takes its primals and tangents as tuples, with one entry for each argument of f")
    recording = Recording(f, tuple(primals))
    seeds = _seeds(tuple(tangents), recording.arguments, recording.starts, "tangent")
    return recording.value(), recording.result.build(recording.push(seeds))


def hvp(f: Callable[..., Any], x: Any, v: Any) -> Any:
    """The Hessian of f at x times v, for the price of a few gradients: forward mode over reverse mode."""
    return jvp(grad(f), (x,), (v,))[1]
