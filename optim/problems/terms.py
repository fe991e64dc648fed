"""The value and the derivatives of a loss on one block of rows, eager or compiled."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.extend import Outline, program
from optim.data.checks import as_dense
from optim.data.chunks import Resident
from optim.data.sources import Batch
from optim.leaves import Layout, Leaves, to_numpy


class Terms(Resident):
    """What one block of rows adds to each kind of pass. It holds no data."""

    def __init__(
        self, total: Callable[[Any, Batch], Any], layout: Layout, wrap: Callable[..., Any], name: Hashable = None
    ) -> None:
        def f(x: Leaves, block: Batch) -> Any:
            return total(layout.build(x), block)

        self.f, self.layout, self.name, self.draws = f, layout, name, False
        self.programs: dict[Any, Any] | None = {} if wrap is mg.jit else None  # by the kind of block
        self._value = wrap(f)
        self._value_and_grad = wrap(mg.value_and_grad(f))
        self._hvp = wrap(lambda x, u, block: mg.hvp(lambda x: f(x, block), x, u))
        self._hessian = wrap(mg.hessian(lambda v, block: f(layout.split(v), block)))

    def __call__(self, block: Batch, name: str, cells: Leaves | None, *args: Any) -> Leaves:
        with self.layout.isolated(cells=cells) as box:
            parts = getattr(self, name)(block, *args)
        self.draws = box.drew
        return parts

    def value(self, block: Batch, x: Leaves) -> Leaves:
        return [to_numpy(self._value([mg.Tensor(leaf) for leaf in x], block))]

    def value_and_grad(self, block: Batch, x: Leaves) -> Leaves:
        if self.programs is not None and (compiled := self._program(self.programs, x, block)):
            return compiled(*x, *block)
        value, grad = self._value_and_grad(x, block)
        return [value, *grad]

    def _program(self, programs: dict[Any, Any], x: Leaves, block: Batch) -> Any:
        """What `jit` would give for a pure loss. A later call of `minimize` finds it by the loss's graph alone."""
        kind = tuple((array.shape, array.dtype) for array in (*x, *block))
        if kind not in programs:
            f = lambda *arrays: self.f(list(arrays[: len(x)]), arrays[len(x) :])
            both = lambda *arrays: mg.value_and_grad(self.f)(list(arrays[: len(x)]), arrays[len(x) :])
            programs[kind] = program(both, Outline(f, ("value and gradient", len(x)), name=self.name), *x, *block)
        return programs[kind]

    def hvp(self, block: Batch, x: Leaves, u: Leaves) -> Leaves:
        return self._hvp(x, u, block)

    def hessian(self, block: Batch, v: np.ndarray) -> Leaves:
        return [self._hessian(v, as_dense(block))]
