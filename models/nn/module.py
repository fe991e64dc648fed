"""The base class of networks."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, ClassVar, Self

import numpy as np

import minigrad as mg
from minigrad.extend import Container, assign, call_as, evaluating, flatten, is_copy, is_parameter, set_training
from models.checks import check_flag
from models.nn import state_dicts
from models.nn.parts import require_finite

# While a module runs: the States of the modules called so far, each with the value that it had before.
_JOURNAL: ContextVar[list[tuple[mg.State, mg.Tensor]] | None] = ContextVar("models_journal", default=None)


class Listed(list):
    """Parameters, with or without their names. It keeps their `module`, which knows what each is to its layer."""

    module: "Module | None" = None

    def __reduce__(self) -> tuple[object, ...]:
        return list, (list(self),)


class Module(Container):
    """A function with parameters. A subclass sets its attributes in `__init__` and defines `forward`.

    The parameters are the Tensors with `requires_grad=True` in the attributes, also inside lists, tuples, dicts
    and other modules. A module is a tree, so every transform takes it. What `forward` is to change belongs in an
    `mg.State`.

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

    # Subclasses call no `__init__`, so these are defaults. They may also use names such as `train` or `training` for
    # their own ends, so nothing here calls a public method of a submodule.
    _training = True
    _constants: frozenset[str] = frozenset()  # the attributes that were given a Tensor that was no parameter
    # For update rules: the axes that each parameter was made with, to which an ensemble adds its own; and whether the
    # parameters are tables whose rows are looked up, if that is known.
    _ranks: ClassVar[Mapping[str, int]] = {}
    _holds_tables: ClassVar[bool | None] = None

    def __setattr__(self, name: str, value: Any) -> None:
        old: Any = vars(self).get(name)
        if isinstance(old, mg.State) and isinstance(value, (mg.Tensor, np.ndarray, np.generic, int, float)):
            old.value = value
            return
        if _JOURNAL.get() is not None and is_copy(self) and value is not old:
            warnings.warn(
                f"{type(self).__name__}.{name} is assigned on a copy of the module that a transform made, and will be "
                "lost; keep a value that `forward` changes in an mg.State, or return it",
                stacklevel=2,
            )
        if name == "requires_grad":
            check_flag(name, value)
            _set_trainable(self, value)
        elif isinstance(value, (np.ndarray, np.generic)) and is_parameter(old):
            if value.shape == old.shape:
                return assign(old, value)  # in place, so that an optimizer and tied layers follow
            value = mg.Tensor(value, requires_grad=True, name=old.name, dtype=old.dtype)
        elif isinstance(value, mg.Tensor) and not value.requires_grad and name not in vars(self):
            vars(self)["_constants"] = self._constants | {name}
        if ranks := {path: rank for path, rank in _ranks_in(value, name) if path not in self._ranks}:
            vars(self)["_ranks"] = {**self._ranks, **ranks}
        super().__setattr__(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the output, in tensor ops."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x)")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        journal, token = _JOURNAL.get(), None
        if journal is None:
            token = _JOURNAL.set(journal := [])
        start = len(journal)
        for value in vars(self).values():
            if type(value) is mg.State:
                journal.append((value, value.value))
        try:
            return call_as(self, self.forward, *args, **kwargs)
        except BaseException as error:
            for state, before in reversed(journal[start:]):  # if a late layer fails, the early ones forget the batch
                if state.value.node is not before.node:
                    state.value = before
            _locate(error, self, is_outermost=token is not None)
            raise
        finally:
            if token is not None:
                _JOURNAL.reset(token)

    def predict(self, X: Any, *args: Any, **kwargs: Any) -> Any:
        """The output in evaluation mode, as a NumPy array. For a classifier these are logits, not labels."""
        X = mg.Tensor(X).numpy()
        with mg.no_grad(), evaluating():
            output = mg.tree_map(np.array, self(X, *args, **kwargs))
        # A module may handle missing values itself, so they are refused only if they reach the output.
        if not all(np.isfinite(part).all() for part in flatten(output)[0]):
            require_finite(X, self)
        return output

    def train(self, mode: bool = True) -> Self:
        """Put this module and its submodules in training mode, in which they start. With False, the same as `eval`."""
        check_flag("mode", mode)
        return _in_mode(self, mode)

    def eval(self) -> Self:
        """Put this module and its submodules in evaluation mode: no dropout, and running statistics in batch norm."""
        return _in_mode(self, False)

    def freeze(self) -> Self:
        """Turn all parameters into constants, which no method moves. Setting `requires_grad = True` thaws them."""
        self.requires_grad = False
        return self

    def parameters(self) -> list[mg.Tensor]:
        """The trainable Tensors. One that is shared between layers appears once."""
        return _listed(self, flatten(self)[0])

    def named_parameters(self) -> list[tuple[str, mg.Tensor]]:
        """Pairs of a dotted name, such as "layers.0.weight", and a parameter."""
        leaves, structure = flatten(self)
        return _listed(self, zip(structure.paths, leaves))

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the parameters, frozen arrays and states, by the dotted names that `mg.save` gives them."""
        return state_dicts.copied(self)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> state_dicts.Unmatched:
        """Take the values of a `state_dict`, in place. If a name, shape or kind of dtype differs, nothing changes.

        With `strict=False`, names that only one side has are skipped. They are returned.
        """
        return state_dicts.load(self, state, strict)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} with {sum(p.size for p in Module.parameters(self)):,} parameters>"


def _listed(module: Module, entries: Iterable[object]) -> Listed:
    listed = Listed(entries)
    listed.module = module
    return listed


def _ranks_in(value: object, name: str) -> Iterator[tuple[str, int]]:
    """The dotted name and the number of axes of each parameter that an attribute holds outside any module."""
    if isinstance(value, mg.Tensor) and value.requires_grad:
        yield name, value.ndim
    elif isinstance(value, (list, tuple, dict)):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _ranks_in(part, f"{name}.{key}")


def _submodules(part: Any, place: tuple[Any, ...], seen: set[int]) -> Iterator[tuple[str, Module]]:
    """Each module in a tree, once, with its dotted name."""
    if id(part) in seen or not isinstance(part, (Container, dict, list, tuple)):
        return
    seen.add(id(part))
    if isinstance(part, Module):
        yield ".".join(map(str, place)), part
    children = vars(part) if isinstance(part, Container) else part
    pairs = (
        children.items()
        if isinstance(children, dict)
        else zip(getattr(part, "_fields", range(len(children))), children)
    )
    for key, child in pairs:
        yield from _submodules(child, (*place, key), seen)


def _locate(error: BaseException, module: Module, is_outermost: bool) -> None:
    """End an error's message with the layer that raised it. Each module that the error passes lengthens the path."""
    if type(error) not in (ValueError, TypeError, IndexError) or len(error.args) != 1:
        return
    layer, message = vars(error).get("_origin", (module, error.args[0]))
    vars(error)["_origin"] = layer, message
    path = next((path for path, part in _submodules(module, (), set()) if part is layer), None)
    if path:
        error.args = (f"{message} (in the {type(layer).__name__} at {path!r} of {type(module).__name__})",)
    elif layer is module and type(layer).__name__ not in str(message):
        error.args = (f"{message} (in {type(layer).__name__})",)
    if is_outermost:
        del vars(error)["_origin"]  # an error is pickled on its way out of a worker, and a module may not be


def _in_mode(module: Any, training: bool) -> Any:
    for _, part in _submodules(module, (), set()):
        set_training(part, training)
    return module


def _set_trainable(part: Any, wanted: bool) -> None:
    if isinstance(part, mg.Tensor) and part.dtype.kind == "f":
        part.requires_grad = wanted
    elif isinstance(part, Container):
        constants = getattr(part, "_constants", ()) if wanted else ()
        _set_trainable([value for name, value in vars(part).items() if name not in constants], wanted)
    elif isinstance(part, (list, tuple, dict)):
        for value in part.values() if isinstance(part, dict) else part:
            _set_trainable(value, wanted)
