"""How much work some eager code does, counted and not timed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from minigrad.core.context import using
from minigrad.core.graph import Node, Shape


class _Shapes(list[Shape]):
    def made(self, node: Node) -> None:
        self.append(node.shape)

    def derived(self, node: Node, derivative: object) -> None:
        pass


@contextmanager
def tally() -> Iterator[list[Shape]]:
    """A list that gets the shape of the result of each op in the block.

    >>> from minigrad import Tensor
    >>> with tally() as shapes:
    ...     total = (Tensor([1.0, 2.0]) * 3).sum()
    >>> shapes
    [(2,), ()]
    """
    with using(observer=(shapes := _Shapes())):
        yield shapes
