"""Parameters come as any tree. Inside a method they are the list of its leaves."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import TensorLike, as_number, evaluating, flatten, sandbox

Tree = Any  # a user's x: an array, a number, a module, or any nest of them
Leaves = list[Any]  # arrays or Tensors

FIXED = -1  # in the key of a draw, in place of the step: the one draw by which the objective is measured
_EPS = {char: float(np.finfo(char).eps) for char in "fd"}


def number(value: TensorLike) -> Tensor:
    """A scalar that leaves float32 alone, as a Python number does, but never enters generated source."""
    return as_number(value if isinstance(value, Tensor) else Tensor(np.asarray(value, np.float64)))


def as_tensor(value: TensorLike) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor(value)


def to_numpy(value: TensorLike) -> np.ndarray:
    return value.numpy() if isinstance(value, Tensor) else np.asarray(value)


def length(x: Leaves) -> Tensor:
    """The Euclidean norm of all leaves together."""
    return number(mg.sqrt(sum(mg.square(leaf.astype(np.float64)).sum() for leaf in x)))


def lists_as_arrays(tree: Tree) -> Tree:
    """Read a list of numbers, like [-1.2, 1], as the vector it stands for, and not as a tree of scalars."""
    if type(tree) is list and tree and all(type(entry) is float or isinstance(entry, Real) for entry in tree):
        return np.array(tree)
    if type(tree) is list and tree and all(type(row) is list for row in tree):
        rows = [lists_as_arrays(row) for row in tree]
        is_matrix = all(isinstance(leaf, Real) for leaf in flatten(tree)[0]) and len({len(row) for row in tree}) == 1
        return np.array(rows) if is_matrix else rows
    if type(tree) is tuple:
        return tuple(lists_as_arrays(part) for part in tree)
    if type(tree) is dict:
        return {key: lists_as_arrays(part) for key, part in tree.items()}
    return tree


class Layout:
    """Converts between the three forms of a point: the user's tree, its leaves, and one flat float64 vector.

    The tree's `mg.State`s are in none of these. Their values, the *cells*, travel beside a point.
    """

    limits: tuple[np.ndarray, np.ndarray] | None = None  # the flat bounds, outside which nothing is evaluated
    evaluates = False  # whether modules are put in evaluation mode
    refusal = ""  # why the run cannot carry what is written to the States, if it cannot

    def __init__(self, x0: Tree) -> None:
        leaves, self.structure = flatten(lists_as_arrays(x0), tied=True)
        self.given = self.start = [_as_parameter(leaf) for leaf in leaves]
        self.kinds = repr([(leaf.shape, leaf.dtype.char) for leaf in self.start])  # guards compare text quickest
        self.size = sum([leaf.size for leaf in self.start])
        if self.size == 0:
            raise ValueError("x0 has no parameters to optimize")
        self.eps = max([_EPS[leaf.dtype.char] for leaf in self.start])
        self.states = [copy.copy(state) for state in self.structure.states]  # assigned only in `isolated`
        self.is_network = any(self.structure.in_container)

    @classmethod
    def like(cls, x: Tree) -> "Layout":
        """Of a point whose values may be traced, or not finite."""
        leaves, structure = flatten(x)
        return cls(structure.build([np.ones(np.shape(leaf), as_tensor(leaf).dtype) for leaf in leaves]))

    def __reaches__(self) -> list[object]:
        """All that a traced function of the leaves depends on, for the guards. The values of x0 are no part of it."""
        return [self.structure.root, self.states, self.kinds, self.evaluates, self.refusal]

    def confine(self, limits: tuple[np.ndarray, np.ndarray] | None) -> None:
        """Move the `start` from the x0 that was `given` into these bounds, and keep later points there."""
        if limits:
            self.limits = limits
            self.start = self.split(self.inside(self.join(self.given)))

    def inside(self, v: np.ndarray) -> np.ndarray:
        return np.clip(v, *self.limits) if self.limits else v

    def names(self) -> list[str]:
        """Of each entry of the flat vector."""
        stems = [f"x[{path}]" if path.isdigit() else path or "x" for path in self.structure.paths]
        return [f"{stem}{list(at) or ''}" for stem, leaf in zip(stems, self.start) for at in np.ndindex(leaf.shape)]

    def build(self, leaves: Leaves) -> Tree:
        """The tree that the user's functions see, inside `isolated`."""
        return self.structure.build(leaves, self.states)

    def cells(self) -> Leaves:
        """What the States hold here: their first values, or those of the block that is `isolated`."""
        return [state.value for state in self.states]

    @contextmanager
    def isolated(self, key: tuple[TensorLike, ...] | None = None, cells: Leaves | None = None) -> Iterator[sandbox]:
        """A block for the user's functions, in which the States hold `cells` and draws are those of `key`.

        Nothing outside changes. A write that would be lost without a word is refused.
        """
        with sandbox(key) as box, evaluating() if self.evaluates else nullcontext():
            for state, value in zip(self.states, cells or ()):
                state.value = value
            with sandbox() if cells else nullcontext(box) as box:  # to tell the function's writes from these
                yield box
        if box.written and not set(box.written) <= set(self.states):
            raise ValueError(
                "the function assigns an mg.State that is no part of x0, and minimize would lose what it writes; put "
                "the State or its module in x0, call .eval() on that module, or assign the State in a callback"
            )
        if box.written and self.refusal:
            name = self.structure.state_paths[self.states.index(box.written[0])]
            raise ValueError(f"the function assigns the mg.State {name!r}, but {self.refusal}")

    def leaves(self, tree: Tree) -> Leaves:
        return [to_numpy(leaf) for leaf in self.structure.leaves_of(lists_as_arrays(tree))]

    def tree(self, leaves: Leaves, cells: Leaves | None = None) -> Tree:
        """A point for the user to keep: it shares nothing with the run, and a module in it can be trained further."""
        own: Leaves = []
        for leaf, like, in_module in zip(map(to_numpy, leaves), self.start, self.structure.in_container):
            array = leaf.astype(like.dtype, copy=not in_module)
            own.append(Tensor(array, requires_grad=True) if in_module else array[()])
        return self.structure.build(own, [s.holding(value) for s, value in zip(self.states, cells or self.cells())])

    def nearby(self, v: np.ndarray) -> np.ndarray:
        """Another point at which to try a function out. At a start such as 0, many losses agree, or vanish."""
        step = 0.25 * (1 + abs(v)) * np.cos(np.arange(self.size))
        if not self.limits:
            return v + step
        step = np.where(self.inside(v + step) == v, -step, step)
        return (v + self.inside(v + step)) / 2  # a function is often singular on its bounds

    def join(self, leaves: Leaves, dtype: DTypeLike = np.float64) -> np.ndarray:
        if len(leaves) == 1:
            return to_numpy(leaves[0]).astype(dtype).ravel()
        return np.concatenate([to_numpy(leaf).ravel() for leaf in leaves], dtype=dtype, casting="unsafe")

    def split(self, vector: np.ndarray | Tensor, dtype: DTypeLike | None = None) -> Leaves:
        """The leaves, in their own dtypes unless one is given. They may be views of the vector."""
        leaves, end = [], 0
        for like in self.start:
            start, end = end, end + like.size
            leaf = vector[start:end].reshape(like.shape)
            leaves.append(leaf if leaf.dtype == (dtype or like.dtype) else leaf.astype(dtype or like.dtype))
        return leaves


def _as_parameter(leaf: TensorLike) -> np.ndarray:
    array = to_numpy(leaf)
    if array.dtype.kind not in "biu" and array.dtype.char not in _EPS:
        raise TypeError(f"x0 must hold float32 or float64 numbers, not {array.dtype}")
    if np.count_nonzero(np.isfinite(array)) < array.size:
        raise ValueError("x0 contains NaN or infinity")
    return np.array(array, array.dtype.char if array.dtype.kind == "f" else np.float64, order="C")
