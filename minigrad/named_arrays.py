"""A module's arrays by their dotted names, which is how files and state dicts hold it."""

from __future__ import annotations

from typing import Any

import numpy as np

from minigrad.core.trees import Container, Path, children_of, dotted, flatten, walk


def named_arrays(module: Container) -> dict[str, Any]:
    """Its Tensors, States and arrays, in the order of `flatten`, and then its NumPy scalars."""
    leaves, structure = flatten(module, buffers=True)
    scalars = [(dotted(place), x) for place, x in _numbers(module) if isinstance(x, np.generic)]
    pairs = [*zip(structure.paths, leaves), *(pair for pair in scalars if pair[0] not in structure.paths)]
    if len(named := dict(pairs)) < len(pairs):
        raise ValueError(f"two arrays of the module have the same dotted name, among {[name for name, _ in pairs]}")
    return named


def number_places(module: Container) -> dict[str, Path]:
    """Where a module holds a plain number, Python's or NumPy's. A saved scalar may go there, but none must."""
    leaves = set(flatten(module, buffers=True)[1].places)
    return {dotted(place): place for place, _ in _numbers(module) if place not in leaves}


def _numbers(module: Container) -> list[tuple[Path, Any]]:
    return [(place, x) for place, x in walk(module) if isinstance(x, (int, float, np.integer, np.floating, np.bool_))]


def as_scalar(name: str, saved: Any, like: object) -> np.generic:
    """A saved value as the scalar that takes the place of `like`, in like's dtype if both are NumPy's floats."""
    saved = np.asarray(saved)
    if saved.shape or saved.dtype.kind not in "biuf":
        raise ValueError(f"{name!r} is a number in the module, but {saved.dtype}{list(saved.shape)} was saved")
    return like.dtype.type(saved) if isinstance(like, np.floating) else saved[()]


def replaced(part: Any, place: Path, value: object) -> Any:
    """The part with a value at a place. A module changes in place. A list or a dict may be shared, so it is new."""
    if not place:
        return value
    children = dict(children_of(part) or {})
    children[place[0]] = new = replaced(children[place[0]], place[1:], value)
    if isinstance(part, Container):
        vars(part)[str(place[0])] = new
        return part
    if isinstance(part, dict):
        part = part.copy()
        part[place[0]] = new
        return part
    return getattr(part, "_make", type(part))(children.values())
