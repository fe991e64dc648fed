"""The derivatives of a minimizer and of a minimum, by the implicit function theorem.

At the minimum ∇ₓf(x*, θ) = 0 for every θ. Differentiating that gives dx*/dθ = −H⁻¹·∂∇ₓf/∂θ, where H is the Hessian
in x. So the solver's steps are never differentiated, and any method will do. The rules are written in tensor ops, and
so have derivatives of their own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import chain, require
from optim.leaves import as_tensor
from optim.methods.search.control import finite_or_zero
from optim.methods.search.newton import DENSE_SIZE

Loss = Callable[[Tensor, Sequence[Tensor]], Tensor]  # of a flat x, and of all else that may be differentiated

_SINGULAR = (
    "the Hessian is singular or indefinite at this point, so the minimizer is not a differentiable function. Columns "
    "may be collinear, or parameters redundant, as a softmax's are: drop one, or add an L2 penalty"
)
_DEFINITE_ULPS = 32  # of the greatest eigenvalue: the least must be more, when the diagonal is scaled to 1


class Minimum(NamedTuple):
    """What a solver has found."""

    x: Tensor
    value: Tensor
    steps: Tensor
    converged: Tensor


class Implicit(NamedTuple):
    """How to differentiate the minima of a loss. Where there is no derivative it is NaN, unless that `raises`."""

    loss: Loss
    eps: float
    raises: bool
    minimize: Callable[[Callable[[Tensor], Tensor], np.ndarray], Minimum]  # for linear systems too large to form

    def attach(self, found: Minimum, others: Sequence[Tensor], limits: Sequence[Tensor]) -> Minimum:
        """The minimum as a function of the `others` and of its bounds, if it has any."""
        if limits:
            return self._attach_within(found, others, *limits)
        x = mg.custom_vjp(lambda x, converged, others: x, self._pull_x)(found.x, found.converged, list(others))
        value = mg.custom_vjp(lambda value, x, others: value, self._pull_value)(found.value, x, list(others))
        return found._replace(x=x, value=value)

    def _attach_within(self, found: Minimum, others: Sequence[Tensor], low: Tensor, high: Tensor) -> Minimum:
        """A variable on a bound follows it. In its place the loss gets a stand-in whose minimum is at 0."""

        def bounded(z: Tensor, rest: Sequence[Tensor]) -> Tensor:
            is_low, is_high, low, high = rest[:4]
            return mg.where(is_low, low, mg.where(is_high, high, z))

        def loss(z: Tensor, rest: Sequence[Tensor]) -> Tensor:
            stand_ins = mg.where(rest[0] | rest[1], z, 0)
            return self.loss(bounded(z, rest), rest[4:]) + stand_ins @ stand_ins / 2

        rest = [found.x <= low, found.x >= high, low, high, *others]
        free = found._replace(x=mg.where(rest[0] | rest[1], 0, found.x))
        free = self._replace(loss=loss).attach(free, rest, ())
        return free._replace(x=bounded(free.x, rest))

    def _pull_value(
        self, g: Tensor, out: Tensor, value: Tensor, x: Tensor, others: list[Tensor]
    ) -> tuple[None, None, list[Tensor | None]]:
        """The slope in x is 0, so only the direct dependence counts."""
        return None, None, _gradient(lambda others: g * self.loss(x, others), others)

    def _pull_x(
        self, g: Tensor, x: Tensor, found: Tensor, converged: Tensor, others: list[Tensor]
    ) -> tuple[None, None, list[Tensor | None]]:
        """−(H⁻¹g)ᵀ·∂∇ₓf/∂θ."""
        divide = self._divide if x.size <= DENSE_SIZE else self._divide_by_products
        u, is_definite = divide(partial(_of_x, self.loss, others), x, g, converged)
        if self.raises:
            u = require(u, is_definite | ~converged, _SINGULAR)
        else:  # an example that has failed adds nothing, as long as nothing depends on its x
            u = as_tensor(chain(u, mg.where(is_definite, np.ones(x.size), np.nan)))
        slopes = _gradient(lambda others: -mg.grad(self.loss)(x, others) @ u, others)
        if not self.raises:
            return None, None, slopes
        zero = 0 * (u @ x)  # keeps the checks in compiled code whose result does not need x
        return None, None, [None if slope is None else slope + zero.astype(slope.dtype) for slope in slopes]

    def _divide(self, f: Callable[[Tensor], Tensor], x: Tensor, g: Tensor, converged: Tensor) -> tuple[Tensor, Tensor]:
        """H⁻¹g for the Hessian of f at x, and whether that is positive definite, in whatever units."""
        hessian = as_tensor(mg.hessian(f)(x))
        diagonal = mg.stop_gradient(np.diagonal(hessian))
        units = mg.sqrt(mg.where(diagonal > 0, diagonal, 1))
        scaled = lambda matrix: matrix / units / units[:, None]
        eigenvalues = lambda matrix: mg.linalg.eigvalsh(finite_or_zero(scaled(mg.stop_gradient(matrix))))
        values = eigenvalues(hessian)
        is_definite = (values[0] > _DEFINITE_ULPS * self.eps * values[-1]) & mg.isfinite(hessian).all() & converged
        stand_in = np.eye(x.size) + np.pi  # regular, and it spreads any g over all variables
        divide = lambda is_regular, v: (
            mg.linalg.solve(mg.where(is_regular, scaled(hessian), stand_in), v / units) / units
        )

        # Beside a curve of minima, the least eigenvalue is only as large as x is far from it. A Newton step tells.
        nearer = mg.stop_gradient(x - divide(is_definite, mg.grad(f)(x)))
        is_definite = is_definite & (eigenvalues(mg.hessian(f)(mg.where(is_definite, nearer, x)))[0] > values[0] / 2)
        return divide(is_definite, g), is_definite

    def _divide_by_products(
        self, f: Callable[[Tensor], Tensor], x: Tensor, g: Tensor, converged: Tensor
    ) -> tuple[Tensor, Tensor]:
        """H⁻¹g is itself a minimizer, which needs only products with H."""
        found = self.minimize(lambda u: mg.hvp(f, x, u) @ u / 2 - g @ u, np.zeros(x.size))
        return found.x, found.converged & converged


def _of_x(loss: Loss, others: Sequence[Tensor], x: Tensor) -> Tensor:
    return loss(x, others)


def _gradient(f: Callable[[list[Tensor]], Tensor], arguments: list[Tensor]) -> list[Tensor | None]:
    """In each argument that holds floats."""
    moving = [i for i, argument in enumerate(arguments) if argument.dtype.kind == "f"]
    of_floats = lambda floats: f(list((dict(enumerate(arguments)) | dict(zip(moving, floats))).values()))
    found = dict(zip(moving, mg.grad(of_floats)([arguments[i] for i in moving])))
    return [found.get(i) for i in range(len(arguments))]
