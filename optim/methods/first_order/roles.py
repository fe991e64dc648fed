"""What a leaf of x is to the model that holds it. A rule may treat a bias, a matrix and a table differently."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad import State, Tensor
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


def parameters_of_tree(tree: object) -> tuple[list[Tensor], list[Role]]:
    """For an `Optimizer`: each parameter of a module or a dict once, frozen or not, and its role."""
    leaves, structure = flatten(tree, buffers=True)
    has_matrices = any(isinstance(leaf, Tensor) and leaf.requires_grad and leaf.ndim > 1 for leaf in leaves)
    found: dict[int, tuple[Tensor, Role]] = {}
    for leaf, role, in_module in zip(leaves, roles_of(tree, buffers=True), structure.in_container):
        if isinstance(leaf, Tensor) and leaf.dtype.kind == "f":
            role = role._replace(decays=role.rank > 1 or not has_matrices, is_frozen=not leaf.requires_grad)
            found.setdefault(id(leaf), (leaf, role))
        elif not in_module and not isinstance(leaf, State):
            raise ValueError(f"Optimizer needs Tensors with requires_grad=True, but {role.name!r} is none")
    return [leaf for leaf, _ in found.values()], [role for _, role in found.values()]


def parameters_of_list(parameters: Any) -> tuple[list[Tensor], list[Role]]:
    """The same for a list, which may have names, and may know the module that it came from."""
    names: dict[Tensor, str | None] = {}
    for entry in [parameters] if isinstance(parameters, Tensor) else parameters:
        is_named = isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[0], str)
        name = str(entry[0]) if is_named else None
        p = entry[1] if is_named else entry
        if not isinstance(p, Tensor) or not p.requires_grad:
            raise ValueError("Optimizer needs Tensors with requires_grad=True, such as model.parameters()")
        names.setdefault(p, name)
    known = dict(zip(*parameters_of_tree(getattr(parameters, "module", None))))
    roles = loose_roles(list(names.values()), list(names))
    return list(names), [known.get(p, role)._replace(name=role.name) for p, role in zip(names, roles)]


def loose_roles(names: Sequence[str | None], parameters: list[Tensor]) -> list[Role]:
    """The roles of parameters that no module holds. Weight decay skips the vectors, if there are matrices too."""
    has_matrices = any(p.ndim > 1 for p in parameters)
    return [Role(name or "", p.ndim, decays=p.ndim > 1 or not has_matrices) for name, p in zip(names, parameters)]
