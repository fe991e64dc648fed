"""The context: all that an op's meaning depends on besides its inputs. Each thread has its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from minigrad.core.cells import Scope
    from minigrad.core.graph import Node, Tag


class Observer(Protocol):
    """Sees each node as it is made, and each derivative as a sweep computes it."""

    def made(self, node: Node) -> None: ...

    def derived(self, node: Node, derivative: Any) -> None: ...


@dataclass(frozen=True, eq=False)
class Context:
    """What is running in this thread. It changes only through `using`, so an exception leaves nothing behind."""

    # What becomes of an op.
    recording: bool = True  # false under `no_grad`
    stage: Callable[[], None] | None = None  # set while tracing, and called for every op that is put off

    # What becomes of a write.
    scope: Scope | None = None  # takes the reads and writes of cells
    copying: str | None = None  # the innermost transform that gave its function copies of the parameters
    boundary: int = -1  # when the innermost loop body, branch or trace began, on the nodes' clock

    # The sweep whose rules are running.
    sweep: Literal["reverse", "forward"] | None = None
    swept: Tag | None = None
    for_backward: bool = False  # whether a stored graph is being replayed for `backward` to sweep

    # For those who watch: pictures, profiles, `detect_anomaly` and solvers.
    observer: Observer | None = None
    redoing: Node | None = None  # the node of a stored graph that is being replayed
    place: tuple[Any, ...] | None = None  # the boxes that a picture will draw round an op, outermost first
    on_cut: Callable[[str], None] | None = None  # hears, by name, of each `.item()` or kin that cuts off a derivative

    # Kept for the layers above the core, which never reads them.
    stream: Any = None  # of random keys; None for the global one
    evaluating: bool = False  # whether every module counts as in evaluation mode


EAGER = Context()
_CURRENT = ContextVar("minigrad", default=EAGER)
current: Callable[[], Context] = _CURRENT.get


class using:
    """A block in which some fields of the context are changed, or in which another context is current.

    >>> with using(recording=False):
    ...     current().recording
    False
    """

    __slots__ = ("_base", "_changes", "_token")

    def __init__(self, base: Context | None = None, /, **changes: object) -> None:
        self._base = base
        self._changes = changes

    def __enter__(self) -> None:
        context = object.__new__(Context)  # `dataclasses.replace` would cost as much as an op
        object.__setattr__(context, "__dict__", (self._base or current()).__dict__ | self._changes)
        self._token = _CURRENT.set(context)

    def __exit__(self, *exception: object) -> None:
        _CURRENT.reset(self._token)


def is_tracing() -> bool:
    """Whether ops are being put off for `jit`, `vmap` or a compiled loop, so that Python cannot read their results."""
    return current().stage is not None


@contextmanager
def no_grad() -> Iterator[None]:
    """A block, or a decorator, in which nothing is recorded for `backward`. `grad` and `jvp` still work inside.

    >>> from minigrad import Tensor
    >>> w = Tensor([1.0, 2.0], requires_grad=True)
    >>> with no_grad():
    ...     (2 * w).requires_grad
    False
    """
    with using(recording=False):
        yield
