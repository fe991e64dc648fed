"""Marks for pictures: which call of a module, a loop or a random draw made which nodes. They do nothing otherwise."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar, cast

from minigrad.core.context import current, using

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(eq=False)
class Box:
    """A part of a computation that a picture draws as a box round its ops, or folds into one node."""

    kind: str  # "module", "function", "control", "branch", "random", "kernel", or the sweep "reverse" or "forward"
    title: str
    part: Any = None  # the module
    name: str = ""  # its dotted name


Place = tuple[Box, ...]  # outermost first


def call_as(part: object, f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`f(*args, **kwargs)`, whose ops `draw` puts in one box. `part` is the box's title, or the module that runs."""
    place = current().place
    if place is None:
        return f(*args, **kwargs)
    box = Box("function", part) if isinstance(part, str) else Box("module", type(part).__name__, part)
    with using(place=(*place, box)):
        return f(*args, **kwargs)


def marked(kind: str) -> Callable[[F], F]:
    """Give each call of a function a box of this kind, under the function's name."""

    def decorate(f: F) -> F:
        @wraps(f)
        def call(*args: Any, **kwargs: Any) -> Any:
            place = current().place
            if place is None:
                return f(*args, **kwargs)
            with using(place=(*place, Box(kind, f.__name__))):
                return f(*args, **kwargs)

        return cast(F, call)

    return decorate
