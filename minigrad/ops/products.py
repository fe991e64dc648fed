"""Matrix products: one primitive, and the contractions that reduce to it."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minigrad.core.graph import Node, Shape, apply
from minigrad.core.tensor import Array, ShapeLike, Tensor, TensorLike, as_tensor, bind, unchanged, wrap
from minigrad.ops.base import primitive, register
from minigrad.ops.dispatch import on_need
from minigrad.ops.pointwise import promote
from minigrad.ops.selection import diagonal
from minigrad.ops.shapes import moveaxis, reshape, squeeze, transpose, with_rank

if TYPE_CHECKING:
    from minigrad.ops.sparse import Sparse


def _product_shape(a: Node, b: Node) -> tuple[Shape, np.dtype]:
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    return np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + a.shape[-2:-1] + columns, a.dtype


def _pull(g: Array, out: Array, inputs: Sequence[Array], wanted: Sequence[bool]) -> list[Array | None]:
    a, b = inputs
    if b.ndim == 1:  # `matmul` leaves a vector only beside a vector or a matrix
        return [g[..., None] * b if wanted[0] else None, (g * a if a.ndim == 1 else g @ a) if wanted[1] else None]
    if a.ndim == 1:
        return [b @ g if wanted[0] else None, a[:, None] * g if wanted[1] else None]
    return [g @ b.mT if wanted[0] else None, a.mT @ g if wanted[1] else None]


def _push(tangents: Sequence[Array | None], out: Array, inputs: Sequence[Array]) -> Array:
    (a, b), (da, db) = inputs, tangents
    return da @ b if db is None else a @ db if da is None else da @ b + a @ db


def _batch(inputs: Sequence[Tensor], batched: Sequence[bool], size: int) -> Tensor:
    a, b = inputs
    ranks = a.ndim - batched[0], b.ndim - batched[1]
    if ranks[1] == 1 and not batched[0]:
        return b @ a.T
    a, b = a[..., None, :] if ranks[0] == 1 else a, b[..., None] if ranks[1] == 1 else b
    a, b = (with_rank(x, max(2, *ranks)) if has else x for x, has in zip((a, b), batched))
    return squeeze(a @ b, tuple(axis for axis, rank in zip((-2, -1), ranks) if rank == 1))


MATMUL = primitive(
    "matmul",
    value=np.matmul,
    infer=_product_shape,
    pull=_pull,
    push=_push,
    batch=_batch,
    lower=lambda to, a, b: to.product(a, b),
)


def _is_sparse(x: object) -> bool:
    return type(x) is not Tensor and (hasattr(x, "tocsr") or hasattr(x, "indptr"))  # SciPy's, or ours


def _as_sparse(x: object) -> Sparse:
    from minigrad.ops.sparse import Sparse

    return Sparse(x)


@register()
def matmul(x1: TensorLike, x2: TensorLike) -> Tensor:
    """The matrix product `x1 @ x2`, over the last two axes; leading axes broadcast. One factor may be sparse."""
    if type(x1) is not Tensor and _is_sparse(x1):
        return _as_sparse(x1) @ x2
    if type(x2) is not Tensor and _is_sparse(x2):
        return _as_sparse(x2).__rmatmul__(x1)
    left, right = nodes = promote([x1, x2])[0]
    if 0 < len(left.shape) <= 2 and 0 < len(right.shape) <= 2 and left.shape[-1] == right.shape[0]:  # the usual cases
        return wrap(apply(MATMUL, nodes))
    a, b = wrap(left), wrap(right)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} do not match; the inner lengths must be equal")
    if a.ndim > 2 >= b.ndim:  # a stack of matrices times one is a single tall product
        return reshape(reshape(a, (math.prod(a.shape[:-1]), a.shape[-1])) @ b, a.shape[:-1] + b.shape[1:])
    if a.ndim == 1 and b.ndim > 2:
        return squeeze(a[None] @ b, -2)
    return bind(MATMUL, a, b)


@register()
def tensordot(a: TensorLike, b: TensorLike, axes: int | Sequence[ShapeLike] = 2) -> Tensor:
    a, b = as_tensor(a), as_tensor(b)
    left, right = (range(-axes, 0), range(axes)) if isinstance(axes, (int, np.integer)) else axes
    left, right = normalize_axis_tuple(left, a.ndim), normalize_axis_tuple(right, b.ndim)
    if [a.shape[i] for i in left] != [b.shape[i] for i in right]:
        raise ValueError(f"shapes {a.shape} and {b.shape} do not match on the summed axes {left} and {right}")
    own: list[Name] = list(range(a.ndim))
    names: list[Name] = [left[right.index(i)] if i in right else a.ndim + i for i in range(b.ndim)]
    kept = [name for name in own + names if name not in left]
    return _arrange(*_contract((a, own), (b, names), set(kept)), kept)


@register()
def dot(a: TensorLike, b: TensorLike) -> Tensor:
    """Sum products over the last axis of a and the second-to-last of b (its only one, for a vector)."""
    if _is_sparse(a) or _is_sparse(b):
        return matmul(a, b)
    a, b = as_tensor(a), as_tensor(b)
    if not a.ndim or not b.ndim:
        return unchanged(a) * unchanged(b)  # NumPy makes arrays of Python's numbers here
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@on_need("linalg.multi_dot")
def multi_dot(arrays: Sequence[TensorLike]) -> Tensor:
    """The product of several matrices, in the cheapest order. The first and the last may be vectors."""
    factors = [as_tensor(x) for x in arrays]
    if len(factors) < 2:
        raise ValueError(f"multi_dot needs two arrays or more, not {len(factors)}")
    if len(factors) == 2:
        return dot(*factors)
    if any(x.ndim != 2 for x in factors[1:-1]) or not {factors[0].ndim, factors[-1].ndim} <= {1, 2}:
        raise np.linalg.LinAlgError(f"multi_dot needs matrices, but the shapes are {[x.shape for x in factors]}")
    lengths = [math.prod(factors[0].shape[:-1]), *map(len, factors[1:]), math.prod(factors[-1].shape[1:])]

    @cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """The multiplications that these factors need, and where they are cut in two."""
        cost = lambda cut: (
            cheapest(start, cut)[0] + cheapest(cut, stop)[0] + lengths[start] * lengths[cut] * lengths[stop]
        )
        return min(((cost(cut), cut) for cut in range(start + 1, stop)), default=(0, start))

    def product(start: int, stop: int) -> Tensor:
        cut = cheapest(start, stop)[1]
        return factors[start] if stop == start + 1 else product(start, cut) @ product(cut, stop)

    return product(0, len(factors))


@register()
def outer(a: TensorLike, b: TensorLike) -> Tensor:
    """The matrix of all products a[i] * b[j]."""
    return reshape(a, -1)[:, None] * reshape(b, -1)


@register()
def trace(a: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The sum of a diagonal."""
    return diagonal(a, offset, axis1, axis2).sum(-1)


Name = str | int  # of an axis
Term = tuple[Tensor, list[Name]]  # an operand of einsum, and a name for each of its axes


def _arrange(x: Tensor, names: list[Name], order: list[Name]) -> Tensor:
    """Sum over the axes that `order` lacks, and put the others in that order."""
    summed = tuple(axis for axis, name in enumerate(names) if name not in order)
    left = [name for name in names if name in order]
    return transpose(x.sum(summed, x.dtype) if summed else x, [left.index(name) for name in order])


def _contract(first: Term, second: Term, kept: set[Name]) -> Term:
    """Multiply two terms and sum over the names that are not kept, as one (stacked) matrix product."""
    (a, a_names), (b, b_names) = first, second
    length = dict(zip(a_names + b_names, a.shape + b.shape))
    stacked = [name for name in a_names if name in b_names and name in kept]
    summed = [name for name in a_names if name in b_names and name not in kept]
    rows = [name for name in a_names if name not in b_names and name in kept]
    columns = [name for name in b_names if name not in a_names and name in kept]
    sizes = lambda *groups: [length[name] for name in stacked] + [math.prod(map(length.__getitem__, g)) for g in groups]
    a = reshape(_arrange(a, a_names, stacked + rows + summed), sizes(rows, summed))
    b = reshape(_arrange(b, b_names, stacked + summed + columns), sizes(summed, columns))
    names = stacked + rows + columns
    return reshape(a @ b, [length[name] for name in names]), names


def _names(subscripts: str, ndim: int) -> list[Name]:
    """One name for each axis: its letter, or a negative number for an axis under the ellipsis."""
    before, dots, after = subscripts.partition("...")
    hidden = ndim - len(before + after)
    if hidden < 0 or (hidden and not dots) or not all(map(str.isalpha, before + after)):
        raise ValueError(f"einsum: the subscripts {subscripts!r} do not fit an array with {ndim} axes")
    return [*before, *range(-hidden, 0), *after]


@register()
def einsum(subscripts: str, *operands: TensorLike, optimize: object = None) -> Tensor:
    """Sums of products in Einstein's notation, such as "ij,jk->ik". The smallest products are always taken first."""
    if not isinstance(subscripts, str):
        raise TypeError("einsum takes its subscripts as one string, such as 'ij,jk->ik'")
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if len(inputs.split(",")) != len(operands):
        raise ValueError(f"einsum: {subscripts!r} does not describe {len(operands)} operand(s)")
    terms = [(wrap(x), _names(text, len(x.shape))) for text, x in zip(inputs.split(","), promote(operands)[0])]
    length: dict[Name, int] = {}
    for x, names in terms:
        for name, n in zip(names, x.shape):
            if length.setdefault(name, n) == 1:
                length[name] = n
            elif n not in (1, length[name]):
                raise ValueError(f"einsum: the axis {name!r} has lengths {length[name]} and {n}")
    if not arrow:
        output = "..." + "".join(sorted(name for name, n in Counter(inputs).items() if n == 1 and name.isalpha()))
    order = _names(output, len(output.replace("...", "")) + sum(isinstance(name, int) for name in length))
    if len(set(order)) < len(order) or not set(order) <= set(length):
        raise ValueError(f"einsum: the output {output!r} must name distinct axes of the inputs")

    terms = [_simplified(x, names, length) for x, names in terms]
    while len(terms) > 1:
        choices = []
        for i, j in itertools.combinations(range(len(terms)), 2):
            others = terms[:i] + terms[i + 1 : j] + terms[j + 1 :]
            kept = set(order).union(*(names for _, names in others)) & {*terms[i][1], *terms[j][1]}
            choices.append((math.prod(length[name] for name in kept), i, j, kept, others))
        _, i, j, kept, others = min(choices, key=lambda choice: choice[0])
        terms = [_contract(terms[i], terms[j], kept), *others]
    return _arrange(*terms[0], order)


def _simplified(x: Tensor, names: list[Name], length: dict[Name, int]) -> Term:
    """The term without axes that only broadcast, and with the diagonal of each repeated name."""
    idle = tuple(axis for axis, name in enumerate(names) if x.shape[axis] != length[name])
    x, names = squeeze(x, idle), [name for axis, name in enumerate(names) if axis not in idle]
    while repeated := [name for name in names if names.count(name) > 1]:
        pair = [axis for axis, name in enumerate(names) if name == repeated[0]][:2]
        x, names = diagonal(x, 0, *pair), [name for axis, name in enumerate(names) if axis not in pair] + repeated[:1]
    return x, names


@register()
def inner(a: TensorLike, b: TensorLike) -> Tensor:
    return dot(a, moveaxis(b, -1, -2) if np.ndim(a) and np.ndim(b) > 1 else b)


@register()
def vdot(a: TensorLike, b: TensorLike) -> Tensor:
    return matmul(reshape(a, -1), reshape(b, -1))
