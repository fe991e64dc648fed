"""`detect_anomaly`: finding the origin of a NaN."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from minigrad.core.context import current, using
from minigrad.core.graph import BUNDLE, IDENTITY, NO_BACKWARD, Node
from minigrad.core.tensor import as_node


class _AnomalyWatch:
    def __init__(self) -> None:
        # What to blame for a NaN in a node, and the user's line; by node number, so that no graph is kept alive.
        self.origins: dict[int, tuple[str | None, str]] = {}

    def made(self, node: Node) -> None:
        context = current()
        if context.redoing is not None and context.redoing.order in self.origins:
            self.check(node, *self.origins[context.redoing.order])
        elif context.sweep is not None:  # inside a rule a NaN may yet meet a zero, so only the rule's result counts
            self.check(node, None, users_line())
        else:
            what = "an argument" if node.op in (IDENTITY, NO_BACKWARD) else f"the result of {node.op.name}"
            self.check(node, what, users_line())

    def derived(self, node: Node, derivative: object) -> None:
        if not isinstance(derivative, dict):
            result = as_node(derivative, copy=False)
            what = self.origins.get(result.order, (None,))[0]
            if what is None or result.value is not None:  # a rule may hand on what another computed
                line = self.origins.get(node.order, (None, "a line that ran outside detect_anomaly"))[1]
                self.check(result, f"the derivative of {node.op.name}", line)

    def check(self, node: Node, what: str | None, line: str) -> None:
        if node.tags or node.value is None:
            self.origins[node.order] = what, line
        if what and node.value is not None and node.dtype is not BUNDLE and np.isnan(node.value).any():
            raise FloatingPointError(f"NaN in {what}, at {line}")


_LIBRARIES = ("minigrad", "optim", "models", "numpy", "scipy")


def users_line() -> str:
    """The file, number and text of the innermost running line that is the user's own."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    return f"{file}, line {line}: {linecache.getline(file, line).strip()}".removesuffix(": ")


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """A block in which the first NaN, in a value or a derivative, raises FloatingPointError with the op and your line.

    Jitted functions run eagerly inside it, and everything is slower.
    """
    with using(observer=_AnomalyWatch()), np.errstate(invalid="ignore"):
        yield
