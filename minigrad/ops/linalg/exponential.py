"""The matrix exponential, by scaling and squaring: exp(A) = exp(A / 2ˢ) squared s times (Higham, 2005)."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from minigrad.core.graph import Op
from minigrad.core.tensor import Array, Tensor, TensorLike, as_tensor, bind
from minigrad.ops.arithmetic import stop_gradient
from minigrad.ops.base import primitive
from minigrad.ops.linalg.systems import identity_like, square_matrices
from minigrad.ops.pointwise import astype

_DEGREE = 13
_PADE = [math.comb(_DEGREE, k) / math.perm(2 * _DEGREE, k) for k in range(_DEGREE + 1)]
_REACH = 4.0  # for matrices up to this size, the approximant and its derivative are right to the last digit

# The functions down to the declaration run on arrays eagerly, and on Tensors when they are compiled.


def _pade(a: Array) -> Array:
    """p(a) / p(-a), from the even and the odd terms of the polynomial p."""
    square = a @ a
    fourth = square @ square
    sixth = fourth @ square

    def in_squares(c: Sequence[float]) -> Array:
        low = c[0] * identity_like(a) + c[1] * square + c[2] * fourth + c[3] * sixth
        return low + sixth @ (c[4] * square + c[5] * fourth + c[6] * sixth)

    even, odd = in_squares(_PADE[::2]), a @ in_squares(_PADE[1::2])
    return identity_like(a) + np.linalg.solve(even - odd, 2 * odd)


def _exponential(a: Array, squarings: Array) -> Array:
    from minigrad.transforms.control import while_loop  # here, since the transforms are built on the ops

    def square(state: tuple[Array, Array]) -> tuple[Array, Array]:
        power, left = state
        return np.where(left > 0, power @ power, power), left - 1

    state = _pade(a * np.exp2(-squarings)), squarings
    goes_on = lambda state: (state[1] > 0).any()
    if isinstance(a, Tensor):
        return while_loop(goes_on, square, state)[0]
    while goes_on(state):
        state = square(state)
    return state[0]


def _derivative(a: Array, direction: Array, squarings: Array) -> Array:
    """The derivative of exp at A in the direction E is the upper right block of exp([[A, E], [0, A]])."""
    n, a = a.shape[-1], np.broadcast_to(a, direction.shape)
    upper, lower = np.concatenate([a, direction], -1), np.concatenate([np.zeros_like(a), a], -1)
    return bind(EXPM, np.concatenate([upper, lower], -2), squarings)[..., :n, n:]


# The number of squarings is an input, so that the derivative takes A's own, however large E is.
EXPM: Op = primitive(
    "expm",
    value=_exponential,
    infer=lambda a, squarings: (a.shape, a.dtype),
    pull=lambda g, out, inputs, wanted: [_derivative(inputs[0].mT, g, inputs[1]), None],
    push=lambda tangents, out, inputs: _derivative(inputs[0], tangents[0], inputs[1]),
    code=_exponential,
)


def _squarings(a: Tensor) -> Tensor:
    """From the size of a's powers, which is far below its norm if it is far from normal (Al-Mohy and Higham, 2009)."""
    norm = lambda x: abs(x).sum(-2, keepdims=True).max(-1, keepdims=True, initial=0)
    scale = norm(a)
    square = (a / scale) @ (a / scale)
    fourth = square @ square
    size = scale * np.maximum(norm(fourth) ** (1 / 4), norm(fourth @ square) ** (1 / 6))
    return as_tensor(np.where((size > _REACH) & (size < math.inf), np.ceil(np.log2(size / _REACH)), 0))


def expm(A: TensorLike) -> Tensor:
    """The matrix exponential I + A + A²/2 + …, of a square matrix or a stack of them.

    >>> expm([[0.0, 2.0], [0.0, 0.0]])
    Tensor([[1., 2.],
            [0., 1.]])
    """
    A = as_tensor(A)
    A = square_matrices(A.reshape(1, 1) if A.size == 1 and A.ndim < 2 else A)
    wide = astype(A, np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):
        squarings = _squarings(stop_gradient(wide))
    return astype(bind(EXPM, wide, squarings), A.dtype)
