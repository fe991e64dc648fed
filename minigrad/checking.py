"""Finding wrong derivatives, and the origin of a NaN."""

from __future__ import annotations

import inspect
import linecache
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from minigrad.autodiff import jvp, vjp
from minigrad.graph import BUNDLE, IDENTITY, MODE, NO_BACKWARD, Node, using
from minigrad.ops.pointwise import as_float
from minigrad.tensor import Tensor, as_tensor
from minigrad.trees import flatten


def check_grads(f: Callable[..., Any], args: Sequence[Any], order: int = 2) -> None:
    """Compare the derivatives of f at `args` with finite differences, in both modes, up to the given order.

    Raises AssertionError on a mismatch. Directions are random but seeded. The check runs in float64, whatever
    the arguments' dtype, and cannot pass at a kink.

    >>> check_grads(lambda x, y: np.tanh(x) * y, (np.array([0.5, 1.0]), 2.0))
    """
    if not isinstance(args, (tuple, list)):
        raise TypeError("check_grads takes the arguments of f as a tuple, such as (x,)")
    if order < 1:
        raise ValueError(f"order must be at least 1, not {order}")
    leaves, structure = flatten(tuple(args))
    given = [as_float(x).numpy() for x in leaves]

    def flat_f(*xs: Any) -> list[Tensor]:
        results = map(as_tensor, flatten(f(*structure.build(map(as_tensor, xs))))[0])
        return [y for y in results if y.dtype.kind == "f"]

    with using(recording=False):
        # f may round to float32 inside, as a layer does; then the steps must be much longer.
        point = [x.astype(np.float64) for x in given]
        with using(observer=(precision := _PrecisionWatch())):
            if not flat_f(*point):
                raise TypeError("check_grads has nothing to check: f returns no floating-point value")
        _check(flat_f, point, order, precision.single, np.random.default_rng(0), [])


class _PrecisionWatch:
    """Notes whether any op gives float32."""

    single = False

    def made(self, node: Node) -> None:
        self.single |= node.dtype == np.float32

    def derived(self, node: Node, derivative: Any) -> None:
        pass


def _check(f: Any, xs: list[Any], order: int, single: bool, rng: np.random.Generator, modes: list[str]) -> None:
    random_like = lambda arrays: [rng.standard_normal(x.shape) for x in arrays]
    inner = lambda left, right: sum(float(np.sum(a * b)) for a, b in zip(left, right))
    values, pullback = vjp(f, *xs)
    g = random_like(values)
    gradients = pullback(g)
    magnitude = inner(map(np.abs, values), map(np.abs, g))

    def compare(i: int, direction: Any, reach: float) -> bool:
        """Check one direction in input i; false if finite differences have no answer there."""
        v = [direction if j == i else np.zeros_like(x) for j, x in enumerate(xs)]
        at = lambda t: inner([as_tensor(y).numpy() for y in f(*(x + t * d for x, d in zip(xs, v)))], g)
        expected, tolerance = _slope(at, magnitude, reach, single)
        if not np.isfinite(expected):
            return False
        for mode, slope in {"forward": inner(jvp(f, xs, v)[1], g), "reverse": inner(gradients, v)}.items():
            if not abs(slope - expected) <= tolerance:
                raise AssertionError(
                    f"the derivative of order {len(modes) + 1} ({' over '.join([mode, *modes])} mode) in input {i} is "
                    f"{slope:.9g} along a random direction, but finite differences give {expected:.9g}"
                )
        return True

    # So that nothing large hides something small: one input at a time, with its elements moving alike, and then
    # each in proportion to its size.
    for i, (x, direction) in enumerate(zip(xs, random_like(xs))):
        sizes = np.where(np.isfinite(x), np.abs(x), 0)
        largest = float(np.max(sizes, initial=0)) or 1.0
        if not any([compare(i, direction, largest), compare(i, direction * sizes / largest, largest)]):
            raise AssertionError(f"f is not finite around input {i}, so its derivative cannot be checked there")
    if order > 1:
        v = random_like(xs)
        _check(lambda *xs: jvp(f, xs, v)[1], xs, order - 1, single, rng, ["forward", *modes])
        _check(lambda *xs: list(vjp(f, *xs)[1](g)), xs, order - 1, single, rng, ["reverse", *modes])


def _slope(f: Callable[[float], float], magnitude: float, scale: float, single: bool) -> tuple[float, float]:
    """The slope of f at 0 and a tolerance. No one step suits all functions: take the one whose error looks least."""
    best = (np.inf, np.nan)
    rounding = np.finfo(np.float32 if single else np.float64).eps * magnitude
    with np.errstate(all="ignore"):
        for step in {size * 10.0**-k for size in (1.0, scale or 1.0) for k in range(2, 5 if single else 8)}:
            try:
                wide, narrow = (f(step) - f(-step)) / (2 * step), (f(step / 2) - f(-step / 2)) / step
            except np.linalg.LinAlgError:  # the step left the domain
                continue
            if (error := abs(wide - narrow) + rounding / step) < best[0]:
                best = (error, (4 * narrow - wide) / 3)
    return best[1], 10 * best[0] + (1e-3 if single else 1e-6) * abs(best[1]) + (1e-6 if single else 1e-11)


class _AnomalyWatch:
    def __init__(self) -> None:
        self.lines: dict[int, str] = {}  # by node number, so that no graph is kept alive

    def made(self, node: Node) -> None:
        if node.tags:
            self.lines[node.order] = _users_line()
        # Inside a derivative rule a NaN may yet meet a zero, so only the rule's result counts.
        if MODE.get().sweep is None and node.dtype is not BUNDLE and _has_nan(node.value):
            what = "an argument" if node.op in (IDENTITY, NO_BACKWARD) else f"the result of {node.op.name}"
            raise FloatingPointError(f"NaN in {what}, at {_users_line()}")

    def derived(self, node: Node, derivative: Any) -> None:
        if not isinstance(derivative, dict) and _has_nan(as_tensor(derivative).node.value):
            line = self.lines.get(node.order, "a line that ran outside detect_anomaly")
            raise FloatingPointError(f"NaN in the derivative of {node.op.name}, at {line}")


def _has_nan(value: Any) -> bool:
    return value is not None and bool(np.isnan(value).any())


def _users_line() -> str:
    libraries = tuple(os.path.dirname(file) + os.sep for file in (__file__, np.__file__))
    frame: Any = inspect.currentframe()
    while frame.f_back and frame.f_code.co_filename.startswith(libraries):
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
