"""The value and the derivatives of a loss on one block of rows, eager or compiled."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.extend import auto_jit, prepare
from optim.data.checks import as_dense
from optim.data.chunks import Resident
from optim.data.sources import Batch
from optim.leaves import Layout, Leaves, Tree, as_tensor, to_numpy

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]  # compiles a function, or leaves it as it is


def wrap_for(jit: bool | str) -> Wrap:
    """Under "auto", a function that compiled code could not stand in for runs eagerly."""
    return partial(auto_jit, seconds=math.inf) if jit == "auto" else mg.jit if jit else lambda f: f


class Terms(Resident):
    """What one block of rows adds to each kind of pass. It holds no data."""

    draws = False  # whether the loss was seen to call `mg.random`

    def __init__(self, total: Callable[[Tree, Batch], Any], layout: Layout, wrap: Wrap) -> None:
        self.f = lambda x, block: total(layout.build(x), block)
        self.layout = layout
        self.wrap = wrap

    @cached_property
    def _value(self) -> Callable[..., Any]:
        f = self.f
        return self.wrap(lambda x, block: f([as_tensor(leaf) for leaf in x], block))

    @cached_property
    def _value_and_grad(self) -> Callable[..., Any]:
        return self.wrap(mg.value_and_grad(self.f))

    @cached_property
    def _hvp(self) -> Callable[..., Any]:
        f = self.f
        return self.wrap(lambda x, u, block: mg.hvp(lambda x: f(x, block), x, u))

    @cached_property
    def _hessian(self) -> Callable[..., Any]:
        f, layout = self.f, self.layout
        return self.wrap(mg.hessian(lambda v, block: f(layout.split(v), block)))

    def __call__(self, block: Batch, name: str, cells: Leaves | None, *args: object) -> Leaves:
        with self.layout.isolated(cells=cells) as box:
            parts = getattr(self, name)(block, *args)
        self.draws = box.drew
        return parts

    def check(self, block: Batch, strict: bool) -> None:
        """Raise TraceError if the loss cannot be compiled for blocks like this one."""
        prepare(self.f, self.layout.start, block, strict=strict)

    def cells_after(self, block: Batch, x: Leaves, cells: Leaves, key: tuple[int, ...]) -> Leaves:
        """What the loss leaves in the States of x."""
        with mg.no_grad(), self.layout.isolated(key, cells):
            self._value(x, block)
            return [to_numpy(cell) for cell in self.layout.cells()]

    def value(self, block: Batch, x: Leaves) -> Leaves:
        return [to_numpy(self._value(x, block))]

    def value_and_grad(self, block: Batch, x: Leaves) -> Leaves:
        value, grad = self._value_and_grad(x, block)
        return [value, *grad]

    def hvp(self, block: Batch, x: Leaves, u: Leaves) -> Leaves:
        return self._hvp(x, u, block)

    def hessian(self, block: Batch, v: np.ndarray) -> Leaves:
        return [self._hessian(v, as_dense(block))]
