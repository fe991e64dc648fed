"""How a picture learns which module made which nodes, although the engine knows nothing of modules."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Call:
    """One call of a part of a model. The calls made inside it form a tree."""

    part: Any = None
    outer: Call | None = None
    inner: list[Call] = field(default_factory=list)
    result: Any = None


RUNNING: ContextVar[Call | None] = ContextVar("minigrad_call", default=None)  # None unless a picture is being made


def call_as(part: Any, f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`f(*args, **kwargs)`, whose ops `draw` puts in one box with the class of `part`, a `Container`, and its path."""
    outer = RUNNING.get()
    if outer is None:
        return f(*args, **kwargs)
    call = Call(part, outer)
    outer.inner.append(call)
    token = RUNNING.set(call)
    try:
        call.result = f(*args, **kwargs)
    finally:
        RUNNING.reset(token)
    return call.result
