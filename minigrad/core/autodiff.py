"""Derivatives as transforms of functions: record the function under a fresh tag, then sweep."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np

from minigrad.core.arrays import or_zeros
from minigrad.core.cells import check_training, open_scopes
from minigrad.core.context import current, using
from minigrad.core.graph import BACKWARD, Node, Tag
from minigrad.core.sweeps import forward, reverse, watch
from minigrad.core.tensor import FUNCTIONS, Tensor, as_node, as_tensor, release, wrap
from minigrad.core.trees import Structure, flatten, substituted

Argnums = int | Sequence[int]


class Recording:
    """One run of `f(*args)`, kept so that either sweep can go over it any number of times."""

    def __init__(self, f: Callable[..., Any], args: tuple[Any, ...], has_aux: bool = False) -> None:
        leaves, self.arguments = flatten(args)
        with Tag() as self.tag, using(copying="a derivative"):
            self.starts = [watch(leaf, self.tag) for leaf in leaves]
            result = f(*self.arguments.build(map(wrap, self.starts)))
        if has_aux:
            if not isinstance(result, (tuple, list)) or len(result) != 2:
                raise TypeError("with has_aux=True the function must return a pair, (value, aux)")
            result, aux = result
            leaves, structure = flatten(aux)
            self.aux = structure.build(release(x) if isinstance(x, Tensor) else x for x in leaves)
        leaves, self.result = flatten(result)
        self.outputs = [as_node(leaf) for leaf in leaves]

    def value(self) -> Any:
        return self.result.build(release(wrap(node)) for node in self.outputs)

    def by_argument(self, leaves: Any, argnums: Argnums) -> Any:
        trees = self.arguments.build(leaves)
        return trees if isinstance(argnums, Sequence) else trees[0]

    def pull(self, cotangents: Sequence[Any]) -> list[Any]:
        reached = reverse(self.tag, self.outputs, cotangents, set(self.starts))
        return [release(or_zeros(reached.get(start), start)) for start in self.starts]

    def push(self, tangents: Sequence[Any]) -> list[Any]:
        results = forward(self.tag, self.starts, tangents, self.outputs)
        return [release(or_zeros(t, node)) for t, node in zip(results, self.outputs)]


def _seed(x: Any, like: Node, what: str) -> Any:
    """A tangent or cotangent from the user, checked against the value that it belongs to."""
    x = as_tensor(x)
    if x.shape != like.shape:
        raise ValueError(f"the {what} has shape {x.shape}, but its value has shape {like.shape}")
    return release(x.astype(like.dtype) if like.dtype.kind == "f" else x)


def _seeds(tree: Any, structure: Structure, nodes: list[Node], what: str) -> list[Any]:
    return [_seed(x, node, what) for x, node in zip(structure.leaves_of(tree), nodes)]


def parameter_gradients(y: Tensor, cotangent: Any = None, keep: bool = False) -> dict[Node, Any]:
    """The reverse sweep behind `backward`: a gradient for each parameter's node or, with `keep`, for every node."""
    if not y.requires_grad:
        raise ValueError("this Tensor depends on no Tensor with requires_grad=True, or was computed under no_grad")
    if cotangent is None and y.size != 1:
        raise ValueError(f"backward() needs a scalar, not shape {y.shape}; sum it first, or pass a cotangent")
    with using(recording=False):
        seed = np.array(1, y.dtype, ndmin=y.ndim) if cotangent is None else _seed(cotangent, y.node, "cotangent")
        return reverse(BACKWARD, [y.node], [seed], keep=keep)


def backward(y: Tensor, cotangent: Any = None) -> None:
    check_training("backward()")
    traced = current().stage is not None
    for scope in open_scopes():
        scope.losses.append(y.node)
    for node, g in parameter_gradients(y, cotangent).items():
        parameter = node.owner and node.owner()
        if parameter is None:
            continue
        if traced:
            parameter.grad = g if parameter.grad is None else parameter.grad + g
        else:
            g = np.array(g.numpy() if isinstance(g, Tensor) else g, order="C")
            parameter._grad = g if parameter._grad is None else np.add(parameter._grad, g, out=g)


FUNCTIONS["backward"] = backward


def record(f: Callable[..., Any], argnums: Argnums, args: Any, kwargs: Any, has_aux: bool = False) -> Recording:
    """Record f as a function of the chosen arguments alone."""
    chosen = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(-len(args) <= operator.index(i) < len(args) for i in chosen):
        raise TypeError(f"argnums={argnums}, but the function got {len(args)} positional argument(s)")
    chosen = [i % len(args) for i in chosen]
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"argnums={argnums} names an argument twice")
    of_chosen = lambda *values: f(*substituted(args, chosen, values), **kwargs)
    return Recording(of_chosen, tuple(args[i] for i in chosen), has_aux)


def value_and_grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that returns `(f(...), gradient)`, or `((value, aux), gradient)` with `has_aux`. See `grad`."""

    @wraps(f, updated=())
    def value_and_gradient(*args: Any, **kwargs: Any) -> Any:
        recording = record(f, argnums, args, kwargs, has_aux)
        if recording.result.places != [()] or recording.outputs[0].shape:
            got = f"shape {recording.outputs[0].shape}" if recording.result.places == [()] else "a tree or None"
            raise TypeError(
                f"grad needs a function that returns one scalar, not {got}; sum it, or use jacrev or has_aux"
            )
        gradient = recording.by_argument(recording.pull([np.ones((), recording.outputs[0].dtype)]), argnums)
        return ((recording.value(), recording.aux) if has_aux else recording.value()), gradient

    return value_and_gradient


def grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The gradient of a scalar function, by one reverse sweep, as a function of the same arguments.

    It has the structure of the argument `argnums`, or is a tuple if `argnums` is one. With `has_aux`, f returns
    `(value, aux)` and the result is `(gradient, aux)`.

    >>> grad(lambda x: np.sum(x**3))(np.array([1.0, 2.0]))
    array([ 3., 12.])
    """
    both = value_and_grad(f, argnums, has_aux)

    @wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, result = both(*args, **kwargs)
        return (result, value[1]) if has_aux else result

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
