"""A module's arrays by name: copied out, and loaded back in place."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

import minigrad as mg
from minigrad.extend import Container, as_scalar, assign, named_arrays, number_places, replaced, walk


class Unmatched(NamedTuple):
    """The names that only the module has, and those that only the state has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def copied(module: Container) -> dict[str, np.ndarray]:
    return {name: as_array(x) for name, x in named_arrays(module).items()}


def load(module: Container, state: Mapping[str, Any], strict: bool) -> Unmatched:
    own, numbers = named_arrays(module), number_places(module)
    unmatched = matched(module, state, [name for name in own if name not in numbers], numbers, strict)
    values = {name: as_array(state[name]) for name in own if name in state and name not in numbers}
    for name, new in values.items():
        check_entry(module, name, own[name], new)
    scalars = {name: as_scalar(name, as_array(state[name]), own.get(name)) for name in numbers if name in state}

    for name, new in values.items():
        old = own[name]
        if isinstance(old, mg.State):
            old.value = new
        elif isinstance(old, mg.Tensor):
            assign(old, new)
        else:  # a plain array is replaced, since it may be the caller's
            new = new.astype(old.dtype) if old.dtype.kind == "f" else new
            for place in [place for place, part in walk(module) if part is old]:
                replaced(module, place, new)
    for name, scalar in scalars.items():
        replaced(module, numbers[name], scalar)
    return unmatched


def matched(
    module: Container, state: Collection[str], needed: Collection[str], optional: Collection[str], strict: bool
) -> Unmatched:
    """The names that one side lacks. If `strict`, there must be none."""
    unmatched = Unmatched(
        [name for name in needed if name not in state],
        [name for name in state if name not in needed and name not in optional],
    )
    if strict and any(unmatched):
        causes = [f"{verb} {names}" for verb, names in zip(["lacks", "has the unknown names"], unmatched) if names]
        owner = type(module).__name__
        raise ValueError(f"the state is not one of this {owner}: it {' and '.join(causes)}; strict=False skips those")
    return unmatched


def check_entry(module: Container, name: str, old: np.ndarray | mg.Tensor | mg.State, new: np.ndarray) -> None:
    owner = type(module).__name__
    if new.shape != old.shape:
        raise ValueError(f"{name!r} has shape {old.shape} in this {owner}, but {new.shape} in the state")
    if new.dtype.kind != old.dtype.kind:
        raise ValueError(f"{name!r} has dtype {old.dtype} in this {owner}, but {new.dtype} in the state")


def as_array(x: Any) -> np.ndarray:
    """A copy in C order, since some writers of files ignore strides. It may be of PyTorch's tensor, of any float."""
    x = x.value if isinstance(x, mg.State) else x
    if isinstance(x, mg.Tensor):
        x = x.numpy()
    elif hasattr(x, "detach"):
        x = x.detach().cpu()
        x = (x.float() if x.is_floating_point() and x.element_size() < 4 else x).numpy()
    array = np.array(x, order="C")
    is_foreign_float = "float" in array.dtype.name and not issubclass(array.dtype.type, np.floating)  # as bfloat16 is
    return array.astype(np.float32) if is_foreign_float else array
