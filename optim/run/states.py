"""A first-order method's state as arrays by name, which is how results and checkpoints hold it.

docs/reference/files.md states the names. They are the keys of the methods' states, and not the names in the code.
"""

import re
from typing import Any

import numpy as np

from minigrad.extend import flatten
from optim.leaves import Layout, Leaves, Tree, to_numpy
from optim.methods.first_order.base import Method, Rule, State

FORMAT = 3
_LEAF = re.compile(r"\b(x|rule|mean|spread)\.(\d+)")  # where the name of a state's array has the number of its leaf


def check_format(saved: dict[str, Any], what: str) -> int:
    """The format of a checkpoint or a state. The first had no number."""
    if (found := saved.get("format", 1)) > FORMAT:
        raise ValueError(f"{what} is in the newer format {found}; upgrade minigrad")
    return found


def by_name(tree: Tree, copy: bool = False) -> dict[str, np.ndarray]:
    leaves, structure = flatten(tree)
    return {name: leaf.copy() if copy else leaf for name, leaf in zip(structure.paths, leaves)}


def write(tree: Tree, arrays: dict[str, Any] | list[Any]) -> None:
    """Copy arrays into a tree of buffers, by name or else in order. A buffer that has none stays as it is."""
    buffers = by_name(tree)
    _copy(buffers, arrays if isinstance(arrays, dict) else dict(zip(buffers, arrays)))


@np.errstate(all="ignore")
def _copy(buffers: dict[str, np.ndarray], arrays: dict[str, Any]) -> None:
    for name, array in arrays.items():
        np.copyto(buffers[name], to_numpy(array), casting="unsafe")


def state_of(method: Method, layout: Layout, own: State, cells: Leaves, k: int) -> dict[str, Any]:
    """The `state` of a result."""
    return {
        "format": FORMAT,
        "k": k,
        "method": by_name(own, copy=True),
        "names": list(layout.structure.paths),
        "keeps": method.rule.keeps,
        "cells": dict(zip(layout.structure.state_paths, cells)),
    }


def steps_in_state(state: object) -> int:
    """How many steps have led to the `state` of a result."""
    if not isinstance(state, dict) or not state.keys() >= {"k", "method"}:
        raise TypeError("state must be the `state` of an earlier result")
    check_format(state, "this state")
    return int(state["k"])


def take_over(state: dict[str, Any], into: State, rule: Rule, layout: Layout) -> None:
    """Write the `state` of an earlier result into the first state of a run."""
    ours = list(layout.structure.paths)
    theirs = list(state.get("names", ours))
    if sorted(ours) != sorted(theirs):
        raise ValueError(f"state comes from an x of another shape, with the leaves {theirs} and not {ours}")
    renumber = lambda match: f"{match[1]}.{ours.index(theirs[int(match[2])])}"
    saved = {name if ours == theirs else _LEAF.sub(renumber, name, 1): a for name, a in state["method"].items()}
    buffers = by_name(into["method"])
    is_foreign = state.get("keeps", rule.keeps) != rule.keeps and any("rule." in name for name in saved)
    if is_foreign or _shapes(saved) != _shapes(buffers):
        raise ValueError("state comes from another kind of method, or from an x of another shape")
    cells = dict(zip(layout.structure.state_paths, into["cells"]))
    saved_cells = state.get("cells", cells)
    if _shapes(saved_cells) != _shapes(cells):
        raise ValueError(f"state comes from an x with the States {_shapes(saved_cells)}, not {_shapes(cells)}")
    _copy(buffers, saved)
    _copy(cells, saved_cells)
    for name, buffer in buffers.items():  # the earlier run may have had other bounds
        if layout.limits and (leaf := re.search(r"\bx\.(\d+)$", name)):
            np.clip(buffer, *(layout.split(side)[int(leaf[1])] for side in layout.limits), out=buffer)


def _shapes(arrays: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: np.shape(array) for name, array in arrays.items()}
