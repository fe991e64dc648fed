"""What a search method sees of a problem: functions of one flat float64 vector."""

from abc import ABC, abstractmethod

import numpy as np

from optim.methods.search.control import ZERO, Array, Number, norm

Limits = tuple[Array, Array]  # the least and the greatest value of each variable


class FlatObjective(ABC):
    """A smooth function, which includes any L2 penalty, and beside it an L1 penalty and bounds.

    `problems.objective.Objective` computes it by passes over the rows, and `FunctionalObjective` in
    tensor ops on one batch.
    """

    size: int
    eps: float  # the precision of x as the function sees it
    row_count: int  # that a pass goes over
    limits: Limits | None  # the bounds, outside which nothing is evaluated
    has_l1: bool
    has_l2: bool
    is_separable = True  # whether L1 and bounds are all that is not smooth

    @property
    @abstractmethod
    def l1(self) -> Array:
        """The strength of the L1 penalty on each variable."""

    @property
    @abstractmethod
    def l2(self) -> Array: ...

    @abstractmethod
    def uncounted(self) -> "FlatObjective":
        """The same objective, for passes that are not to count as the method's."""

    # The passes over the data, without any penalty

    @abstractmethod
    def _value_and_grad(self, x: Array) -> tuple[Number, Array]: ...

    @abstractmethod
    def _hvp(self, x: Array, u: Array) -> Array: ...

    @abstractmethod
    def _hessian(self, x: Array) -> Array: ...

    @abstractmethod
    def _gauss_newton(self, x: Array) -> tuple[Number, Array, Array]: ...

    @abstractmethod
    def _linearized(self, x: Array) -> tuple[Array, Array]: ...

    # The smooth part

    def value_and_grad(self, x: Array) -> tuple[Number, Array]:
        return self._with_ridge(x, *self._value_and_grad(x))

    def hvp(self, x: Array, u: Array) -> Array:
        product = self._hvp(x, u)
        return product + self.l2 * u if self.has_l2 else product

    def hessian(self, x: Array) -> Array:
        return self._plus_ridge(self._hessian(x))

    def gauss_newton(self, x: Array) -> tuple[Number, Array, Array]:
        """The value, the gradient and JᵀJ of a least-squares problem, where J is the Jacobian of its residuals."""
        value, grad, gram = self._gauss_newton(x)
        return *self._with_ridge(x, value, grad), self._plus_ridge(gram)

    def linearized(self, x: Array) -> tuple[Array, Array]:
        """A and c such that the value at x + d is about ½‖Ad + c‖² plus a constant. A has all the digits of J."""
        jacobian, residuals = self._linearized(x)
        if not self.has_l2:
            return jacobian, residuals
        roots = np.sqrt(self.l2)  # the penalty is just more residuals
        return np.concatenate([jacobian, np.eye(self.size) * roots]), np.concatenate([residuals, roots * x])

    @np.errstate(all="ignore")
    def ridge(self, x: Array) -> Number:
        """The value of the L2 penalty."""
        return (self.l2 * x * x).sum() / 2 if self.has_l2 else ZERO

    def _with_ridge(self, x: Array, value: Number, grad: Array) -> tuple[Number, Array]:
        if self.has_l2:
            value, grad = value + self.ridge(x), grad + self.l2 * x
        if self.limits:  # on a bound, an infinite slope like that of √x at 0 says no more than a steep one
            is_steep = (abs(grad) == np.inf) & ((x == self.limits[0]) | (x == self.limits[1]))
            steepest = np.maximum(np.where(is_steep, 0.0, abs(grad)).max(), 1.0)
            grad = np.where(is_steep, np.sign(grad) * steepest, grad)
        return value, grad

    def _plus_ridge(self, matrix: Array) -> Array:
        return matrix + np.eye(self.size) * self.l2 if self.has_l2 else matrix

    # The rest

    def kink(self, x: Array) -> Number:
        """The value of the part of the penalty that is not smooth."""
        return (self.l1 * abs(x)).sum() if self.has_l1 else ZERO

    def inside(self, x: Array) -> Array:
        """The nearest point that satisfies the constraint."""
        return np.clip(x, *self.limits) if self.limits else x

    def residual(self, x: Array, grad: Array, step: float = 1.0) -> Array:
        """∇f or, with a kink or a wall, (x − prox(x − step·∇f))/step. It is zero at an optimum.

        It is written so that a large x cannot swallow the gradient.
        """
        if self.has_l1:
            grad = np.clip(x / step, grad - self.l1, grad + self.l1)
        if limits := self.limits:
            grad = np.clip(grad, (x - limits[1]) / step, (x - limits[0]) / step)
        return grad

    @np.errstate(all="ignore")
    def grad_norm(self, x: Array, grad: Array) -> Number:
        return norm(self.residual(x, grad))
