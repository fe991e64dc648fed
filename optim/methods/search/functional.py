"""An objective that is given by functions in tensor ops, so that a search over it can be traced."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

import minigrad as mg
from optim.methods.search.control import Array, Number, finite_or_zero
from optim.methods.search.flat import FlatObjective, Limits

Total = TypeVar("Total", Array, Number)
Data = Sequence[Array]  # all that a loss takes besides x


def normal_equations(jacobian: Array, residuals: Array) -> tuple[Number, Array, Array]:
    """½‖r‖², Jᵀr and JᵀJ."""
    slopes = np.where(residuals[:, None] == 0, 0.0, jacobian * residuals[:, None])  # even where J is infinite
    return (residuals * residuals).sum() / 2, slopes.sum(axis=0), jacobian.T @ jacobian


class Passes(NamedTuple):
    """The sum of the rows' losses and its derivatives, as functions of a flat x and the data."""

    value_and_grad: Callable[..., tuple[Number, Array]]
    hvp: Callable[..., Array]
    hessian: Callable[..., Array]
    jacobian: Callable[..., tuple[Array, Array]] | None = None  # with the residuals, if the loss is half their squares

    @classmethod
    def of_total(cls, total: Callable[[Array, Data], Number]) -> "Passes":
        hvp = lambda x, u, data: mg.hvp(lambda x: total(x, data), x, u)
        return cls(mg.value_and_grad(total), hvp, mg.hessian(total))

    @classmethod
    def of_residuals(cls, residuals: Callable[[Array, Data], Array]) -> "Passes":
        """Everything comes from their Jacobian, so that a fit of few parameters needs forward mode alone."""

        def twice(x: Array, data: Data) -> tuple[Array, Array]:
            flat = residuals(x, data).reshape(-1).astype(np.float64)
            return flat, flat

        jacobian = mg.jacfwd(twice, has_aux=True)
        value_and_grad = lambda x, data: normal_equations(*jacobian(x, data))[:2]
        grad = lambda x, data: value_and_grad(x, data)[1]
        hvp = lambda x, u, data: mg.jvp(lambda x: grad(x, data), (x,), (u,))[1]
        return cls(value_and_grad, hvp, mg.jacfwd(grad), jacobian)


class FunctionalObjective(FlatObjective):
    """The mean of `passes` over so many rows, which are all in `data`. `counter` counts them, if it is given."""

    def __init__(
        self,
        passes: Passes,
        data: Data,
        size: int,
        eps: float,
        row_count: int = 1,
        limits: Limits | None = None,
        l1: Array | None = None,
        l2: Array | None = None,
        counter: mg.State | None = None,
    ) -> None:
        self.passes, self.data, self.counter = passes, data, counter
        self.size, self.eps, self.row_count, self.limits = size, eps, row_count, limits
        self.has_l1, self.has_l2 = l1 is not None, l2 is not None
        self._l1, self._l2 = l1, l2

    @property
    def l1(self) -> Array:
        return np.zeros(self.size) if self._l1 is None else self._l1

    @property
    def l2(self) -> Array:
        return np.zeros(self.size) if self._l2 is None else self._l2

    def uncounted(self) -> "FunctionalObjective":
        twin = copy.copy(self)
        twin.counter = None
        return twin

    def _value_and_grad(self, x: Array) -> tuple[Number, Array]:
        value, grad = self.passes.value_and_grad(x, self._counted_data())
        return self._mean(value), self._mean(grad)

    def _hvp(self, x: Array, u: Array) -> Array:
        return self._mean(self.passes.hvp(x, u, self._counted_data()))

    def _hessian(self, x: Array) -> Array:
        return self._mean(self.passes.hessian(x, self._counted_data()))

    def _gauss_newton(self, x: Array) -> tuple[Number, Array, Array]:
        value, grad, gram = normal_equations(*self._jacobian(x))
        return self._mean(value), self._mean(grad), self._mean(gram)

    def _linearized(self, x: Array) -> tuple[Array, Array]:
        jacobian, residuals = self._jacobian(x)
        return finite_or_zero(jacobian) / self.row_count**0.5, residuals / self.row_count**0.5

    def _jacobian(self, x: Array) -> tuple[Array, Array]:
        assert self.passes.jacobian, "only residuals have one"
        return self.passes.jacobian(x, self._counted_data())

    def _counted_data(self) -> Data:
        if self.counter is not None:
            self.counter.value = self.counter.value + 1
        return self.data

    def _mean(self, total: Total) -> Total:
        return total.astype(np.float64) / self.row_count
