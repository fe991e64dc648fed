"""The base class of networks."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad.extend import (
    Container,
    assign,
    call_as,
    children_of,
    containers,
    flatten,
    is_copy,
    is_parameter,
    set_training,
    walk,
)
from models.checks import check_flag
from models.nn import prediction, state_dicts

M = TypeVar("M", bound="Module")
Layout = Literal["minigrad", "torch"]


class Running(NamedTuple):
    """What the modules that run within one outermost call share."""

    journal: list[tuple[mg.State, object]]  # the States of those called so far, each with the value that it had
    interceptor: Callable[..., Any] = call_as  # runs each of them: `interceptor(module, forward, *args, **kwargs)`


_RUNNING: ContextVar[Running | None] = ContextVar("models", default=None)


@contextmanager
def intercepting(interceptor: Callable[..., Any]) -> Iterator[None]:
    """A block in which each call of a module goes through `interceptor(module, forward, *args, **kwargs)`."""
    token = _RUNNING.set(Running([], interceptor))
    try:
        yield
    finally:
        _RUNNING.reset(token)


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
        if _RUNNING.get() is not None and is_copy(self) and value is not old:
            warnings.warn(
                f"{type(self).__name__}.{name} is assigned on a copy of the module that a transform made, and will be "
                "lost; keep a value that `forward` changes in an mg.State, or return it",
                stacklevel=2,
            )
        if isinstance(value, mg.Tensor) and _would_untie(value, old):
            raise TypeError(
                f"{type(self).__name__}.{name} is given a Tensor that was computed from a parameter, and would not "
                "follow it. To tie them, compute it in forward, as in `h @ self.embedding.weight.T`; to copy the "
                "values, assign its .numpy()"
            )
        if name == "requires_grad":
            check_flag(name, value)
            for tensor in Module._weights(self, constants=not value):
                tensor.requires_grad = value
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
        running, token = _RUNNING.get(), None
        if running is None:
            token = _RUNNING.set(running := Running([]))
        journal, start = running.journal, len(running.journal)
        for value in vars(self).values():
            if type(value) is mg.State:
                journal.append((value, value.read()))
        try:
            return running.interceptor(self, self.forward, *args, **kwargs)
        except BaseException as error:
            for state, before in reversed(journal[start:]):  # if a late layer fails, the early ones forget the batch
                if state.read() is not before:
                    state.write(before)
            _locate(error, self)
            raise
        finally:
            if token is not None:
                _RUNNING.reset(token)

    def predict(self, X: Any, *args: Any, **kwargs: Any) -> Any:
        """The output in evaluation mode, as NumPy arrays. For a classifier these are logits, not labels.

        X is an array, or a dict or a tuple of them. Calls are compiled once that repays. Many rows go through in
        blocks, if the graph of `forward` shows that each row of the output depends on its own row of the input alone.
        Sparse rows reach `forward` dense, a block at a time, as they do in training.
        """
        return prediction.predict(self, X, args, kwargs)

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

    def named_modules(self) -> list[tuple[str, "Module"]]:
        """This module, under the name "", and each one in it, once, under its dotted name."""
        return [(name, part) for name, part in containers(self) if isinstance(part, Module)]

    def _weights(self, constants: bool = False) -> list[mg.Tensor]:
        """The parameters, frozen or not. With `constants`, also the Tensors of floats that never were any."""

        def children(part: object) -> dict[Any, Any] | None:
            skipped = part._constants if isinstance(part, Module) and not constants else ()
            return {k: x for k, x in vars(part).items() if k not in skipped} if skipped else children_of(part)

        return [x for _, x in walk(self, children) if isinstance(x, mg.Tensor) and x.dtype.kind == "f"]

    def astype(self, dtype: DTypeLike) -> Self:
        """A copy whose parameters, States and other arrays of floats are float32 or float64."""
        if np.dtype(dtype) not in (np.float32, np.float64):
            raise ValueError(f"a module computes in float32 or float64, not in {np.dtype(dtype)}")

        def converted(x: mg.Tensor | mg.State | np.ndarray) -> Any:
            if isinstance(x, mg.State):
                return x.holding(converted(x.value))
            kept = dtype if x.dtype.kind == "f" else x.dtype
            return mg.Tensor(x.numpy(), x.requires_grad, x.name, kept) if isinstance(x, mg.Tensor) else x.astype(kept)

        leaves, structure = flatten(self, buffers=True)
        return structure.build(map(converted, leaves))

    def state_dict(self, layout: Layout = "minigrad", example: object = None) -> dict[str, np.ndarray]:
        """Copies of the parameters, frozen arrays and states, by the dotted names that `mg.save` gives them.

        With layout="torch", the names and axes are those of the same network in PyTorch. Where it cannot tell how the
        module flattens images, it asks for an `example`: one input of `forward`, or a tuple of its arguments.
        """
        from models.nn import pytorch

        return pytorch.exported(self, example) if _is_torch(layout) else state_dicts.copied(self)

    def load_state_dict(
        self, state: Mapping[str, Any], strict: bool = True, layout: Layout = "minigrad", example: object = None
    ) -> state_dicts.Unmatched:
        """Take the values of a `state_dict`, in place. If a name, shape or kind of dtype differs, nothing changes.

        With `strict=False`, names that only one side has are skipped. They are returned. `layout` and `example` are
        those of `state_dict`.
        """
        from models.nn import pytorch

        if not isinstance(state, Mapping):
            owner, given = type(self).__name__, type(state).__name__
            raise TypeError(f"{owner} loads a dict of arrays by name, as `state_dict` gives, not a {given}")
        check_flag("strict", strict)
        return (
            pytorch.load(self, state, strict, example) if _is_torch(layout) else state_dicts.load(self, state, strict)
        )

    def activations(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The output of each submodule in evaluation mode, as arrays, by its dotted name.

        A second call of the same one is under "name (2)". Calls inside `vmap`, `jit` or a compiled loop are left out.
        """
        from models.nn import inspection

        return {name: output for name, _, output in inspection.calls(self, *args, **kwargs) if name}

    def summary(self, *args: Any, **kwargs: Any) -> str:
        """A table of the layers as they run on this input, with the shapes of their outputs and their sizes.

        >>> from models import MLP
        >>> MLP([4, 16, 3]).summary(np.ones((5, 4)))
        name      layer                   output   parameters
                  MLP(activation='relu')  (5, 3)          131
        layers.0  Linear(4, 16)           (5, 16)          80
        layers.1  Linear(16, 3)           (5, 3)           51
        131 parameters
        """
        from models.nn import inspection

        return inspection.summary(self, *args, **kwargs)

    def __str__(self) -> str:
        from models.nn import inspection

        return inspection.tree(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} with {sum(p.size for p in Module.parameters(self)):,} parameters>"


def _is_torch(layout: Layout) -> bool:
    if layout not in ("minigrad", "torch"):
        raise ValueError(f'layout must be "minigrad" or "torch", not {layout!r}')
    return layout == "torch"


def _listed(module: Module, entries: Iterable[object]) -> Listed:
    listed = Listed(entries)
    listed.module = module
    return listed


def _would_untie(value: mg.Tensor, old: object) -> bool:
    """Whether a computed Tensor is to stand for a parameter: in the place of one, or as a view of one that is kept."""
    if not value.requires_grad or is_parameter(value):
        return False
    source = value.node
    while source.op is not None and source.op.name in ("transpose", "reshape", "slice"):
        source = source.inputs[0]
    is_view = source.owner is not None and source.owner() is not None
    return is_parameter(old) or (is_view and _RUNNING.get() is None)


def _ranks_in(value: object, name: str) -> Iterator[tuple[str, int]]:
    """The dotted name and the number of axes of each parameter that an attribute holds outside any module."""
    for place, part in walk(value, lambda part: None if isinstance(part, Container) else children_of(part)):
        if isinstance(part, mg.Tensor) and part.requires_grad:
            yield ".".join(map(str, (name, *place))), part.ndim


def _locate(error: BaseException, module: Module) -> None:
    """End an error's message with the layer that raised it. Each module that the error passes lengthens the path."""
    if type(error) not in (ValueError, TypeError, IndexError) or len(error.args) != 1:
        return
    # The layer goes by its id: an error is pickled on its way out of a worker, and a module may not be.
    layer, kind, message = vars(error).setdefault("_origin", (id(module), type(module).__name__, error.args[0]))
    path = next((path for path, part in containers(module) if id(part) == layer), None)
    if path:
        error.args = (f"{message} (in the {kind} at {path!r} of {type(module).__name__})",)
    elif layer == id(module) and kind not in str(message):
        error.args = (f"{message} (in {kind})",)


def _in_mode(module: M, training: bool) -> M:
    for _, part in Module.named_modules(module):
        set_training(part, training)
    return module
