"""The base class of networks."""

from __future__ import annotations

from typing import Any

import numpy as np

import minigrad as mg
from minigrad.extend import Container, flatten


class Module(Container):
    """A function with parameters. A subclass sets its attributes in `__init__` and defines `forward`.

    The parameters are the Tensors with `requires_grad=True` in the attributes, also inside lists, tuples, dicts
    and other modules. Set `requires_grad` to False to freeze one. A module is a tree, so every transform takes it.

    >>> class Scale(Module):
    ...     def __init__(self):
    ...         self.factor = mg.Tensor(2.0, requires_grad=True)
    ...     def forward(self, x):
    ...         return self.factor * x
    >>> Scale().predict([1.0, 3.0])
    array([2., 6.])
    >>> float(mg.grad(lambda m: m(5.0))(Scale()).factor)
    5.0
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the output, in tensor ops."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x)")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def parameters(self) -> list[mg.Tensor]:
        """The trainable Tensors. One that is shared between layers appears once."""
        return flatten(self)[0]

    def named_parameters(self) -> list[tuple[str, mg.Tensor]]:
        """Pairs of a dotted name, such as "layers.0.weight", and a parameter."""
        leaves, structure = flatten(self)
        return list(zip(structure.paths, leaves))

    def predict(self, X: Any) -> np.ndarray:
        """The output as a NumPy array, with nothing recorded. For a classifier these are logits, not labels."""
        X = mg.Tensor(X).numpy()
        with mg.no_grad():
            output = mg.tree_map(np.array, self(X))
        # A module may handle missing values itself, so they are refused only if they reach the output.
        if not all(np.isfinite(part).all() for part in flatten(output)[0]):
            require_finite(X, self)
        return output

    def __repr__(self) -> str:
        return f"<{type(self).__name__} with {sum(p.size for p in self.parameters()):,} parameters>"


def require_finite(x: np.ndarray, module: Module) -> None:
    """Refuse an input with NaN or infinity, and say where the first one is."""
    finite = np.isfinite(x)
    if not finite.all():
        index = tuple(int(i) for i in np.argwhere(~finite)[0])
        found = "NaN" if np.isnan(x[index]) else f"infinity, or a number too large for {x.dtype},"
        raise ValueError(f"the input of {module!r} has {found} at index {index}; drop or fill in such values")
