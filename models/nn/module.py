"""The base class of networks."""

from typing import Any

import numpy as np

import minigrad as mg
from minigrad.core.tensor import is_parameter
from minigrad.extend import Container, assign, call_as, flatten
from models.checks import check_flag
from models.nn.parts import require_finite


class Module(Container):
    """A function with parameters. A subclass sets its attributes in `__init__` and defines `forward`.

    The parameters are the Tensors with `requires_grad=True` in the attributes, also inside lists, tuples, dicts
    and other modules. A module is a tree, so every transform takes it.

    Set `requires_grad` on a parameter, or on a module for all of its parameters, to freeze or thaw them. An array
    assigned to a parameter's attribute becomes its value, and goes on training.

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

    _constants: frozenset[str] = frozenset()  # the attributes that were given a Tensor that was no parameter

    def __setattr__(self, name: str, value: Any) -> None:
        old: Any = vars(self).get(name)
        if name == "requires_grad":
            check_flag(name, value)
            _set_trainable(self, value)
        elif isinstance(value, (np.ndarray, np.generic)) and is_parameter(old):
            if value.shape == old.shape:
                return assign(old, value)  # in place, so that an optimizer and tied layers follow
            value = mg.Tensor(value, requires_grad=True, name=old.name, dtype=old.dtype)
        elif isinstance(value, mg.Tensor) and not value.requires_grad and name not in vars(self):
            self._constants |= {name}
        super().__setattr__(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the output, in tensor ops."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x)")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_as(self, self.forward, *args, **kwargs)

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


def _set_trainable(part: Any, wanted: bool) -> None:
    if isinstance(part, mg.Tensor) and part.dtype.kind == "f":
        part.requires_grad = wanted
    elif isinstance(part, Container):
        constants = getattr(part, "_constants", ()) if wanted else ()
        _set_trainable([value for name, value in vars(part).items() if name not in constants], wanted)
    elif isinstance(part, (list, tuple, dict)):
        for value in part.values() if isinstance(part, dict) else part:
            _set_trainable(value, wanted)
