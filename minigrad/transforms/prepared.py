"""The cache, for solvers: a call that is looked up once and run many times, and compiling only when that repays."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from types import CodeType
from typing import Any, cast

import numpy as np

from minigrad.core.autodiff import Argnums
from minigrad.core.context import current
from minigrad.core.graph import TraceError
from minigrad.core.tensor import Tensor, release
from minigrad.core.trees import flatten
from minigrad.transforms import cache
from minigrad.transforms.guards.arguments import Static
from minigrad.transforms.guards.checks import Check
from minigrad.transforms.guards.reach import Reach
from minigrad.transforms.lookup import Function, code_of, find, key_of
from minigrad.transforms.variants import Fetched, Variant

COMPILING_SECONDS = 0.15  # a process's first program: loading the compiler, and reading kernels from the disk cache
TRACING_CALLS = 30  # eager calls that cost as much as one trace with its guards and its plan
FREE_TRACES = 8  # of one account, for its modes and dtypes
MOST_ACCOUNTS = 4096

_accounts: dict[Hashable, float] = {}  # seconds of eager work
_traces: dict[Hashable, int] = {}  # that `auto_jit` has made, by account


class Prepared:
    """A function, looked up for arguments of one kind. See `prepare`."""

    def __init__(self, f: Function, args: tuple[Any, ...], strict: bool) -> None:
        self.variant, fetched, self.is_new = find(f, args, {}, strict)
        self.graph = self.variant.compiled.graph
        self.notes = self.variant.notes
        self._fetched = Fetched(*fetched)
        self._closed = self._fetched.arrays[self.variant.signature.arguments :]

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        fetched: Any = [*arrays, *self._closed], *self._fetched[1:]
        return cast("list[np.ndarray]", self.variant.run(fetched, may_record=False))

    def build(self, leaves: Sequence[np.ndarray]) -> Any:
        """The function's result, from the leaves that a call gave."""
        return self.variant.build(list(leaves), self._fetched.objects)

    def inputs(self) -> list[np.ndarray]:
        """The graph's inputs: the given arguments, the arrays that the function closes over, and the cells it reads."""
        cells = [place.cell(self._fetched.objects) for place in self.variant.signature.read]
        return self._fetched.arrays + [cell.read().value for cell in cells]


def prepare(f: Function, *args: Any, strict: bool = True) -> Prepared:
    """Look f up, or trace it, for arguments like these. The result takes and gives flat arrays, and checks nothing.

    It takes the leaves of the arguments that are neither parameters nor States, and compiles at its first call. `notes`
    is a dict that lives as long as the trace. If `strict`, a function that cannot be traced, or that changes something
    that it reaches, raises `TraceError` and leaves all as it was, so that it can be run eagerly instead.

    >>> scale = 2.0
    >>> double = prepare(lambda x: scale * x, np.zeros(2))
    >>> double(np.array([3.0, 4.0]))
    [array([6., 8.])]
    """
    return Prepared(f, args, strict)


class _Notes(cache.Entry):
    def __init__(self, key: Hashable, check: Check) -> None:
        super().__init__(key, check)
        self.notes: dict[Hashable, Any] = {}


def notes(f: object, key: Hashable = None) -> dict[Hashable, Any]:
    """A dict that is the same for every f with this code and this key, as long as all that f reaches is the same."""
    key = id(code_of(f)), "notes", key
    if found := cache.find(key, f, (), {}):  # type: ignore[arg-type]
        return found[0].notes
    reach = Reach()
    reach.start(f)
    reach.close()
    entry = _Notes(key, reach.guards.compile())
    if reach.hazards.unpredictable is None:
        cache.add(entry, reach.guards)
    return entry.notes


def repays(what: object, seconds: float) -> bool:
    """Add a call's eager cost to an account, and say whether all of them together would have paid for compiling.

    `what` names the account: a function, which is known by its code, a hashable value, or a tuple of these. The
    seconds should be an estimate and no measurement, so that a program compiles at the same call in every run.

    >>> [repays("an example", 0.1) for call in range(3)]
    [False, True, True]
    """
    key = _account(what)
    total = _accounts.get(key, 0.0)
    if total < COMPILING_SECONDS:
        if len(_accounts) > MOST_ACCOUNTS:
            _accounts.clear()
            _traces.clear()
        total = _accounts[key] = total + seconds
    return total >= COMPILING_SECONDS


def _account(what: object) -> Hashable:
    if type(what) is tuple:
        return tuple([_account(part) for part in what])
    if type(what) in (int, str, bool, float) or isinstance(what, (type, np.dtype, CodeType)) or what is None:
        return what
    return code_of(what)


def auto_jit(f: Function, seconds: float | Callable[..., float], static_argnums: Argnums = ()) -> Function:
    """f, run eagerly until its calls with these shapes `repays` compiling, and for ever if it cannot be compiled.

    `seconds` estimates one eager call: a number, or a function of the arguments. The results are arrays either way.
    """
    static = [static_argnums] if isinstance(static_argnums, int) else list(static_argnums)

    def call(*args: Any) -> Any:
        context = current()
        if context.stage is None and context.observer is None:
            marked = list(args)
            for i in static:
                marked[i] = Static(args[i])
            if found := _find_if_repaid(f, tuple(marked), lambda: seconds(*args) if callable(seconds) else seconds):
                return found[0](found[1])
        leaves, structure = flatten(f(*args))
        return structure.build(release(x) if isinstance(x, Tensor) else x for x in leaves)

    return call


def _find_if_repaid(f: Function, args: tuple[Any, ...], cost: Callable[[], float]) -> tuple[Variant, Fetched] | None:
    if found := cache.find(key_of(f, args, True), f, args, {}):
        return found if type(found[0]) is Variant else None
    account = _account((f, *[x.value if type(x) is Static else getattr(x, "shape", None) for x in args]))
    if not repays(account, cost()):
        return None
    # A function whose closure changes at every call would be traced at every call, so its traces are charged for.
    traces = _traces[account] = _traces.get(account, 0) + 1
    if traces > FREE_TRACES:
        _accounts[account] = COMPILING_SECONDS - traces / FREE_TRACES * TRACING_CALLS * cost()
    try:
        return find(f, args, {}, strict=True)[:2]
    except TraceError:
        return None


def is_compiling() -> bool:
    """Whether the running trace is to become machine code, unlike that of a plain `vmap`."""
    return getattr(current().stage, "limited", False)


def is_observed() -> bool:
    """Whether `detect_anomaly` or `draw` watches each op, so that nothing should run as compiled code."""
    return current().observer is not None
