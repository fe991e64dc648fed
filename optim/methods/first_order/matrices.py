"""Rules that treat a layer's weight as a matrix, and not as so many separate numbers.

A weight of shape (…, n_out), such as a convolution's, is the matrix with n_out columns. What is no matrix gets Adam.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

import minigrad as mg
from minigrad import Tensor
from optim.data.checks import as_count, check_number
from optim.leaves import number
from optim.methods.first_order.adaptive import Adam, adam_step, check_betas, decayed, moving_average
from optim.methods.first_order.base import LearningRate, Rule
from optim.methods.first_order.roles import Role
from optim.penalties import Penalty

NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # Jordan's quintic, which is steep at 0 and settles between 0.7 and 1.2
NEWTON_SCHULZ_STEPS = 5


class MatrixRule(Rule):
    """The rule of one leaf knows which of its axes run over the members of an ensemble."""

    stacked = 0

    def for_matrix(self, role: Role) -> Self:
        return self.changed(stacked=role.stacked, **({} if role.decays else {"weight_decay": 0}))

    def as_matrix(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[: self.stacked], math.prod(x.shape[self.stacked : -1]), x.shape[-1])

    def honours(self, penalty: Penalty) -> bool:
        return False  # the step mixes the coordinates, so even clipping to a box would settle at the wrong point


@dataclass(frozen=True)
class Muon(MatrixRule):
    """Momentum, made orthogonal (Jordan et al., 2024): x ← x − γ√max(1, n_out/n_in)·UVᵀ − γλx.

    USVᵀ is the singular value decomposition of Nesterov's momentum. UVᵀ gives every direction the same weight, and
    five Newton-Schulz iterations come near enough to it. Vectors and an `Embedding` get `Adam(lr)`; give them another
    step with `Groups`.

    >>> import optim
    >>> slopes = np.diag([100.0, 1.0])
    >>> optim.minimize(lambda x: (slopes * x).sum(), np.zeros((2, 2)), Muon(1.0), steps=1).x.diagonal().round(1)
    array([-0.7, -0.7])
    """

    lr: LearningRate = 0.02
    momentum: float = 0.95
    weight_decay: float = 0
    keeps = "a velocity for each matrix"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("momentum", self.momentum, below=1)
        check_number("weight_decay", self.weight_decay)

    def for_leaf(self, role: Role) -> Rule:
        if role.rank < 2 or role.is_table:
            return Adam(weight_decay=self.weight_decay).for_leaf(role)
        return self.for_matrix(role)

    def init(self, x: Tensor) -> Any:
        return mg.zeros_like(x)

    def update(self, x: Tensor, g: Tensor, state: Any, lr: Tensor, k: Tensor) -> tuple[Tensor, Any]:
        velocity = moving_average(state, g, self.momentum)
        ahead = self.as_matrix(moving_average(velocity, g, self.momentum))
        n_in, n_out = ahead.shape[-2:]
        gain = number(math.sqrt(max(1, n_out / max(n_in, 1))))
        return decayed(x, lr, self.weight_decay) - (lr * gain) * orthogonalized(ahead).reshape(x.shape), velocity


def orthogonalized(matrix: Tensor) -> Tensor:
    """The matrix with its singular vectors kept, and its singular values brought near 1. Zero stays zero."""
    if matrix.shape[-2] > matrix.shape[-1]:  # the products below are cheaper on the shorter side
        return orthogonalized(matrix.mT).mT
    length = mg.sqrt(mg.square(matrix.astype(np.float64)).sum((-2, -1), keepdims=True))
    matrix = matrix / mg.where(length == 0, 1, length).astype(matrix.dtype)  # now no singular value is above 1
    a, b, c = NEWTON_SCHULZ
    for _ in range(NEWTON_SCHULZ_STEPS):  # each turns s into as + bs³ + cs⁵
        gram = matrix @ matrix.mT
        matrix = a * matrix + (b * gram + c * (gram @ gram)) @ matrix
    return matrix


@dataclass(frozen=True)
class SOAP(MatrixRule):
    """Adam in the eigenbasis of Shampoo's preconditioner (Vyas et al., 2024).

    With L and R the moving averages of GGᵀ and GᵀG, and P and Q their eigenvectors, Adam sees PᵀGQ, and its step is
    turned back. A matrix does not move in its first step, which finds P and Q. They are renewed by one power iteration
    after `every` steps. A side longer than `max_side` is not turned. Vectors get Adam with the same settings.
    """

    lr: LearningRate = 3e-3
    betas: tuple[float, float] = (0.95, 0.95)
    eps: float = 1e-8
    weight_decay: float = 0
    every: int = 10
    max_side: int = 1024
    keeps = "two moments and their bases"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_betas(self.betas)
        check_number("eps", self.eps)
        check_number("weight_decay", self.weight_decay)
        as_count("every", self.every)
        as_count("max_side", self.max_side)

    def for_leaf(self, role: Role) -> Rule:
        if role.rank < 2:
            return Adam(betas=self.betas, eps=self.eps, weight_decay=self.weight_decay).for_leaf(role)
        return self.for_matrix(role)

    def init(self, x: Tensor) -> Any:
        zeros = mg.zeros_like(self.as_matrix(x))
        sides = {"left": zeros.shape[-2], "right": zeros.shape[-1]}
        squares = {
            side: mg.zeros_like(x, shape=(*zeros.shape[:-2], n, n)) for side, n in sides.items() if n <= self.max_side
        }
        return {"m": zeros, "v": zeros, "grams": squares, "bases": dict(squares)}

    def update(self, x: Tensor, g: Tensor, state: Any, lr: Tensor, k: Tensor) -> tuple[Tensor, Any]:
        g, bases, is_first = self.as_matrix(g), state["bases"], k == 0
        turned = _turned(g, bases)
        m = mg.where(is_first, 0, moving_average(state["m"], g, self.betas[0]))  # in the original basis
        v = mg.where(is_first, 0, moving_average(state["v"], turned * turned, self.betas[1]))
        step = adam_step(_turned(m, bases), v, lr, mg.maximum(k, 1), self.betas, self.eps)
        step = _turned(step, {side: basis.mT for side, basis in bases.items()}).reshape(x.shape)
        x = mg.where(is_first, x, decayed(x, lr, self.weight_decay) - step)

        grams = {
            side: moving_average(gram, g @ g.mT if side == "left" else g.mT @ g, self.betas[1])
            for side, gram in state["grams"].items()
        }
        renewed = lambda: mg.cond(is_first, lambda: (_eigenvectors(grams), v), lambda: _renewed(grams, bases, v))
        bases, v = mg.cond(k % number(self.every) == 0, renewed, lambda: (bases, v))
        return x, {"m": m, "v": v, "grams": grams, "bases": bases}


Sides = dict[str, Tensor]  # a square matrix for the "left", for the "right", or for both


def _turned(matrix: Tensor, bases: Sides) -> Tensor:
    matrix = bases["left"].mT @ matrix if "left" in bases else matrix
    return matrix @ bases["right"] if "right" in bases else matrix


def _finite(matrix: Tensor) -> Tensor:
    """LAPACK would raise on NaN, where a run should end as diverged."""
    return mg.where(mg.isfinite(matrix), matrix, 0)


def _eigenvectors(grams: Sides) -> Sides:
    return {side: mg.linalg.eigh(_finite(gram))[1][..., ::-1] for side, gram in grams.items()}


def _renewed(grams: Sides, bases: Sides, v: Tensor) -> tuple[Sides, Tensor]:
    """One power iteration. The vectors are first sorted by their eigenvalues, and the entries of v go with them."""
    new = {}
    for side, basis in bases.items():
        product = _finite(grams[side] @ basis)
        order = mg.argsort(-(basis * product).sum(-2))
        new[side] = mg.linalg.qr(mg.take_along_axis(product, order[..., None, :], -1))[0]
        if side == "left":
            v = mg.take_along_axis(v, order[..., None], -2)
        else:
            v = mg.take_along_axis(v, order[..., None, :], -1)
    return new, v
