"""What a leaf of x is to the model that holds it. A rule may treat a bias, a matrix and a table differently."""

from typing import Any, NamedTuple

import numpy as np

from minigrad.extend import Container, flatten


class Role(NamedTuple):
    """What a rule may know of a leaf, apart from its values."""

    name: str  # dotted, as in "layers.0.weight"
    rank: int  # its axes, without those that are `stacked`
    decays: bool = True  # whether weight decay applies
    stacked: int = 0  # the leading axes that run over the members of an ensemble
    is_table: bool | None = None  # whether its rows are looked up by id. None if its layer does not say
    is_frozen: bool = False


def roles_of(tree: Any, buffers: bool = False) -> list[Role]:
    """The role of each leaf of `flatten(tree, buffers)`. Weight decay skips a module's vectors and scalars.

    A module says in `_ranks` how many axes its parameters were made with, and in `_holds_tables` how it uses them.
    """
    leaves, structure = flatten(tree, buffers)
    roles = []
    for leaf, name, place in zip(leaves, structure.paths, structure.places):
        axes = len(leaf.shape) if hasattr(leaf, "shape") else np.ndim(leaf)
        module, attribute = _holder(tree, place)
        if module is None:
            roles.append(Role(name, axes))
            continue
        rank = min(getattr(module, "_ranks", {}).get(attribute, axes), axes)
        roles.append(Role(name, rank, rank > 1, axes - rank, getattr(module, "_holds_tables", None)))
    return roles


def _holder(tree: Any, place: tuple[Any, ...]) -> tuple[Container | None, str]:
    """The innermost module on the way to a place, and the dotted name of the place within it."""
    module, depth = None, 0
    for i, key in enumerate(place):
        if isinstance(tree, Container):
            module, depth = tree, i
        is_attribute = isinstance(tree, Container) or hasattr(tree, "_fields")
        tree = getattr(tree, key) if is_attribute else tree[key]
    return module, ".".join(map(str, place[depth:]))
