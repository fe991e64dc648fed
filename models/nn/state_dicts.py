"""A module's arrays by name: copied out, and loaded back in place."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import minigrad as mg
from minigrad.extend import Container, assign, flatten


class Unmatched(NamedTuple):
    """The names that only the module has, and those that only the state has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def copied(module: Container) -> dict[str, np.ndarray]:
    return {name: _as_array(x) for name, x in _by_name(module).items()}


def load(module: Container, state: Mapping[str, Any], strict: bool) -> Unmatched:
    owner, own = type(module).__name__, _by_name(module)
    if not isinstance(state, Mapping):
        raise TypeError(f"{owner} loads a dict of arrays by name, as `state_dict` gives, not a {type(state).__name__}")
    unmatched = Unmatched([name for name in own if name not in state], [name for name in state if name not in own])
    if strict and any(unmatched):
        causes = [f"{verb} {names}" for verb, names in zip(["lacks", "has the unknown names"], unmatched) if names]
        raise ValueError(f"the state is not one of this {owner}: it {' and '.join(causes)}; strict=False skips those")
    values = {name: _as_array(state[name]) for name in own if name in state}
    for name, new in values.items():
        if new.shape != own[name].shape:
            raise ValueError(f"{name!r} has shape {own[name].shape} in this {owner}, but {new.shape} in the state")
        if new.dtype.kind != own[name].dtype.kind:
            raise ValueError(f"{name!r} has dtype {own[name].dtype} in this {owner}, but {new.dtype} in the state")

    arrays = {}  # plain ones are replaced, since they may be the caller's
    for name, new in values.items():
        old = own[name]
        if isinstance(old, mg.State):
            old.value = new
        elif isinstance(old, mg.Tensor):
            assign(old, new)
        else:
            arrays[id(old)] = new.astype(old.dtype) if old.dtype.kind == "f" else new
    if arrays:
        _replaced(module, arrays)
    return unmatched


def _by_name(module: Container) -> dict[str, Any]:
    leaves, structure = flatten(module, buffers=True)
    if len(set(structure.paths)) < len(leaves):
        raise ValueError(f"two arrays of the module have the same dotted name, among {structure.paths}")
    return dict(zip(structure.paths, leaves))


def _as_array(x: Any) -> np.ndarray:
    x = x.value if isinstance(x, mg.State) else x
    return np.array(x.numpy() if isinstance(x, mg.Tensor) else x)


def _replaced(part: Any, arrays: dict[int, np.ndarray]) -> Any:
    """The part with new arrays for those of these ids. Modules change in place; lists, tuples and dicts are new."""
    if isinstance(part, Container):
        vars(part).update(_replaced(vars(part), arrays))
    elif isinstance(part, dict):
        items, part = part.items(), part.copy()
        part.update({key: _replaced(value, arrays) for key, value in items})
    elif isinstance(part, (list, tuple)):
        return getattr(part, "_make", type(part))(_replaced(value, arrays) for value in part)
    return arrays.get(id(part), part)
