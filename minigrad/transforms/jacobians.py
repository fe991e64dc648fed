"""Whole matrices of derivatives: a sweep of either mode, batched over all unit vectors."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from minigrad.core.autodiff import Argnums, record
from minigrad.core.graph import Node
from minigrad.transforms.vmap import mapping


def _on_unit_vectors(sweep: Callable[[list[Any]], list[Any]], nodes: list[Node], axis: int) -> list[list[Any]]:
    """Batch a sweep over all unit vectors of the space of `nodes`; `blocks[i][j]` is result j for those of node i."""
    edges = np.cumsum([0, *(math.prod(node.shape) for node in nodes)])
    units = [
        np.eye(edges[-1], stop - start, -start, node.dtype).reshape(edges[-1], *node.shape)
        for node, start, stop in zip(nodes, edges, edges[1:])
    ]
    results = mapping(sweep, out_axes=axis)(units) if nodes else []

    def block(y: Any, node: Node, rows: slice) -> Any:
        shape = node.shape + y.shape[1:] if axis == 0 else y.shape[:-1] + node.shape
        return (y[rows] if axis == 0 else y[..., rows]).reshape(shape)

    return [[block(y, node, slice(*rows)) for y in results] for node, rows in zip(nodes, zip(edges, edges[1:]))]


def _jacobian(f: Callable[..., Any], argnums: Argnums, has_aux: bool, by_columns: bool) -> Callable[..., Any]:
    @wraps(f, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        recording = record(f, argnums, args, kwargs, has_aux)
        if by_columns:
            columns = _on_unit_vectors(recording.push, recording.starts, -1)
            rows = [[column[i] for column in columns] for i in range(len(recording.outputs))]
        else:
            rows = _on_unit_vectors(recording.pull, recording.outputs, 0)
        result = recording.result.build(recording.by_argument(row, argnums) for row in rows)
        return (result, recording.aux) if has_aux else result

    return jacobian


def jacfwd(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The Jacobian, of shape `output.shape + input.shape`, by one batched forward sweep. Best for few inputs.

    With `has_aux`, f returns `(value, aux)` and the result is `(jacobian, aux)`.
    """
    return _jacobian(f, argnums, has_aux, by_columns=True)


def jacrev(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The Jacobian, of shape `output.shape + input.shape`, by one batched reverse sweep. Best for few outputs.

    With `has_aux`, f returns `(value, aux)` and the result is `(jacobian, aux)`.
    """
    return _jacobian(f, argnums, has_aux, by_columns=False)


def hessian(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """The matrix of second derivatives, as `jacfwd(jacrev(f))`.

    >>> hessian(lambda x: x[0] * x[1] ** 2)(np.array([1.0, 2.0]))
    array([[0., 4.],
           [4., 2.]])
    """
    return jacfwd(jacrev(f, argnums), argnums)
