"""`State`, the cell that users make, and `sandbox`, in which writes to States can be tried and dropped."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, reduce
from typing import Any, NamedTuple, Self

import numpy as np

from minigrad.core.cells import Cell, Scope
from minigrad.core.context import current
from minigrad.core.graph import Node, Shape, Spec, clock
from minigrad.core.tensor import Tensor, TensorLike, as_tensor, detached, held_in, wrap
from minigrad.ops.pointwise import stored_as
from minigrad.transforms import claims
from minigrad.transforms.streams import Position, Stream, current_stream, mixed


class _Kind(NamedTuple):
    """All that a trace assumes of a State. Equal kinds are one object, so that a guard need only ask `is`."""

    spec: Spec
    rank: int  # it stays when States are stacked


_kind = cache(_Kind)


class State(Cell):
    """A value that functions may read and assign, also under `jit`, `scan`, `cond` and `while_loop`.

    It keeps its shape and dtype, and no gradient flows into it. In a module it is saved, but is no parameter. One
    that starts as a Python number promotes like one: times a float32 array, it gives float32.

    >>> from minigrad import jit
    >>> total = State(0.0)
    >>> @jit
    ... def add(x):
    ...     total.value += x
    >>> add(1.0); add(2.0)
    >>> total.value
    Tensor(3.)
    """

    __slots__ = ("__weakref__", "_array", "_kind", "_traced", "born", "writes")

    def __init__(self, value: TensorLike) -> None:
        self.born = next(clock)
        self.writes = 0
        node = detached(as_tensor(value).node)
        self._kind = _kind(node.spec, len(node.shape))
        self._hold(node)

    def _hold(self, node: Node) -> None:
        """Between two compiled calls, as a rule nobody needs a node, so a value that is known is kept bare."""
        self._array = None if node.value is None else np.asarray(node.value)
        self._traced = node if node.value is None else None

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._kind.spec.shape

    @property
    def dtype(self) -> np.dtype:
        """NumPy's type of the elements."""
        return self._kind.spec.dtype

    @property
    def stacked(self) -> int:
        """How many of its axes run over the members of an ensemble. `vmap` and `scan` take such a State apart."""
        return len(self.shape) - self._kind.rank

    @property
    def value(self) -> Tensor:
        """The current value. Assign one of the same shape, or write to it as to an array."""
        return held_in(self)

    @value.setter
    def value(self, value: TensorLike) -> None:
        value = as_tensor(value)
        if value.shape != self.shape:
            raise ValueError(f"a State keeps its shape {self.shape}, but was assigned a value of shape {value.shape}")
        if "bif".index(value.dtype.kind.replace("u", "i")) > "bif".index(self.dtype.kind.replace("u", "i")):
            raise TypeError(
                f"a State keeps its dtype {self.dtype}, which cannot hold a value of {value.dtype}; "
                "start it from a value of that kind, or convert with .astype"
            )
        self.write(detached(stored_as(value, self.dtype).node))

    def holding(self, value: TensorLike) -> State:
        """A new State of the same kind, which holds `value`. Any further axes of that are `stacked`."""
        node = detached(as_tensor(value).node)
        node.weak = self._kind.spec.weak and not node.shape
        new = State(wrap(node))
        new._kind = _kind(new._kind.spec, min(new._kind.rank, self._kind.rank))
        return new

    def stand_in(self) -> State:
        """A new State of the same kind that holds no value."""
        new = State(False)
        new._kind = self._kind
        new._hold(Node(None, self.shape, self.dtype, self._kind.spec.weak))
        return new

    def stored(self) -> Node:
        spec = self._kind.spec
        return self._traced or Node(self._array, spec.shape, spec.dtype, spec.weak)

    def store(self, node: Any) -> None:
        self._hold(node)
        self.writes += 1

    def keep(self, array: np.ndarray) -> None:
        self._array, self._traced = array, None
        self.writes += 1

    def write(self, node: Any) -> None:
        node.weak = self._kind.spec.weak
        if current().scope is not None:
            return super().write(node)
        claim = claims.claim([self])  # or a compiled call in another thread would overwrite it
        self.store(node)
        claims.release(claim)

    def __copy__(self) -> State:
        return self.holding(self.value)

    def __reduce__(self) -> tuple[Any, ...]:
        value = self.value.item() if self._kind.spec.weak else self.value.numpy().copy()
        return State, (value,), {"rank": self._kind.rank} if self.stacked else None

    def __setstate__(self, state: dict[str, int] | tuple[None, dict[str, int]]) -> None:
        rank = state[1]["_rank"] if isinstance(state, tuple) else state["rank"]  # the second release wrote a tuple
        self._kind = _kind(self._kind.spec, rank)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        raise TypeError("a State is a place for an array, not an array; compute with its .value")

    def __bool__(self) -> bool:
        raise TypeError("a State has no truth value; test its .value")

    def __repr__(self) -> str:
        return "State" + repr(self.value).removeprefix("Tensor").replace("\n ", "\n")


class sandbox(Scope):
    """A block whose writes to the States outside it are dropped at its end, and whose draws move no stream outside.

    With a `key`, a sequence of integers that may be traced, the draws are those of that key. Afterwards `.written`
    lists the States that were assigned, `.drew` says whether anything was drawn, and `.commit()` keeps it all.

    >>> count = State(0)
    >>> with sandbox() as box:
    ...     count.value += 1
    >>> count.value.item(), box.written == [count]
    (0, True)
    """

    def __init__(self, key: Sequence[Any] | None = None) -> None:
        super().__init__()
        self._outside = current_stream() if key is None else None
        if self._outside is not None:
            self._stream = Stream(Position(self._outside.first, self._outside.taken).key)
        else:
            self._stream = Stream(lambda: reduce(mixed, key or (), Tensor(np.uint64(0))))

    @property
    def written(self) -> list[Cell]:
        return list(self.writes)

    @property
    def drew(self) -> bool:
        return self._stream.key is not None

    def commit(self) -> None:
        for cell, node in self.writes.items():
            cell.write(node)
        if self._outside is not None:
            self._outside.take(self._stream.taken)

    def read(self, cell: Cell) -> Node | None:
        if cell in self.writes:
            return self.writes[cell]
        return cell.stored() if self.outer is None or cell.born > self.began else self.outer.read(cell)

    def write(self, cell: Cell, node: Node | None) -> None:
        if isinstance(cell, State):
            return super().write(cell, node)
        cell.store(node) if self.outer is None else self.outer.write(cell, node)  # training goes on, as it does eagerly

    def copied(self, value: np.ndarray, source: np.ndarray) -> None:
        if self.outer is not None:
            self.outer.copied(value, source)

    def __enter__(self) -> Self:
        self._stream.__enter__()
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        self._stream.__exit__()
