"""`check_grads`: forward mode against finite differences, element by element, and reverse mode against forward."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minigrad.core.autodiff import jvp, vjp
from minigrad.core.context import using
from minigrad.core.graph import Node
from minigrad.core.tensor import Array, Tensor, as_tensor, copy_of
from minigrad.core.trees import flatten
from minigrad.ops.pointwise import as_float
from minigrad.transforms.state import sandbox


def check_grads(f: Callable[..., Any], args: Sequence[Any], order: int = 2) -> None:
    """Compare the derivatives of f at `args` with finite differences, in both modes, up to the given order.

    Raises AssertionError on a mismatch. Directions are random but seeded. The check runs in float64, whatever the
    arguments' dtype, and sees relative errors of 1e-5, or of 1e-2 if f rounds to float32 inside. It cannot pass
    at a kink.

    >>> check_grads(lambda x, y: np.tanh(x) * y, (np.array([0.5, 1.0]), 2.0))
    """
    if not isinstance(args, (tuple, list)):
        raise TypeError("check_grads takes the arguments of f as a tuple, such as (x,)")
    if order < 1:
        raise ValueError(f"order must be at least 1, not {order}")
    leaves, structure = flatten(tuple(args))
    point = [as_float(x).numpy().astype(np.float64) for x in leaves]

    def flat_f(*xs: Array) -> list[Tensor]:
        with sandbox():  # every evaluation sees the same States and draws
            results = map(as_tensor, flatten(f(*structure.build(copy_of(as_tensor(x)) for x in xs)))[0])
        return [y for y in results if y.dtype.kind == "f"]

    with using(recording=False), np.errstate(all="ignore"):
        with using(observer=(precision := _Precision())):
            if not point or not flat_f(*point):
                raise TypeError("check_grads has nothing to check: f needs an argument and a floating-point result")
        _check(flat_f, point, order, precision, np.random.default_rng(0), [])


@dataclass
class _Precision:
    """How closely numbers can be expected to agree. It watches one run of f for any op in float32."""

    eps: float = 2.0**-52
    relative: float = 1e-6
    absolute: float = 1e-12

    def made(self, node: Node) -> None:
        if node.dtype == np.float32:
            self.eps, self.relative, self.absolute = 2.0**-23, 1e-3, 1e-6

    def derived(self, node: Node, derivative: object) -> None:
        pass


def _joined(arrays: Sequence[Array]) -> np.ndarray:
    return np.concatenate([as_tensor(x).numpy().ravel() for x in arrays], dtype=np.float64)


def _check(
    f: Callable[..., Sequence[Array]],
    xs: list[np.ndarray],
    order: int,
    precision: _Precision,
    rng: np.random.Generator,
    modes: list[str],
) -> None:
    values, pullback = vjp(f, *xs)
    g = [np.where(np.isinf(y), 0, rng.standard_normal(y.shape)) for y in values]
    value, weights, gradients = _joined(values), _joined(g), pullback(g)
    rounding = 100 * precision.eps * np.nansum(abs(weights * value)) + precision.absolute

    def compare(i: int, direction: np.ndarray, steps: list[float]) -> None:
        def fail(mode: str, found: float, expected: float) -> None:
            raise AssertionError(
                f"the derivative of order {len(modes) + 1} ({' over '.join([mode, *modes])} mode) in input {i} is "
                f"{found:.9g} along a random direction, but finite differences give {expected:.9g}"
                + ("" if math.isfinite(expected) else ": f is not finite around this point")
            )

        v = [direction if j == i else np.zeros_like(x) for j, x in enumerate(xs)]
        slopes = np.where(np.isinf(value), 0, _joined(jvp(f, xs, v)[1]))
        moved = lambda t: _joined(f(*(x + t * d for x, d in zip(xs, v))))
        if mismatch := _first_mismatch(moved, value, slopes, steps, precision):
            fail("forward", *mismatch)
        # Now that Jv is right, Jᵀg must satisfy (Jᵀg)·v = g·(Jv).
        found, expected = gradients[i] * direction, weights * slopes
        if not abs(found.sum() - expected.sum()) <= precision.relative * abs(expected).sum() + rounding:
            fail("reverse", found.sum(), expected.sum())

    # So that nothing large hides something small: one input at a time, with its elements moving alike, and then
    # each in proportion to its size. No one step suits all functions, so the steps cover every scale in the input.
    for i, x in enumerate(xs):
        sizes = np.where(np.isfinite(x), abs(x), 0)
        largest, smallest = np.max(sizes, initial=1), np.min(sizes, initial=1, where=sizes > 0)
        steps = [10.0**k for k in range(round(math.log10(largest)) - 1, round(math.log10(smallest)) - 9, -1)]
        direction = rng.standard_normal(x.shape)
        compare(i, direction, steps)
        compare(i, direction * sizes / largest, steps)

    if order > 1:
        precision = replace(precision, absolute=rounding)  # a derivative inherits the rounding of its function
        v = [rng.standard_normal(x.shape) for x in xs]
        _check(lambda *xs: jvp(f, xs, v)[1], xs, order - 1, precision, rng, ["forward", *modes])
        _check(lambda *xs: list(vjp(f, *xs)[1](g)), xs, order - 1, precision, rng, ["reverse", *modes])


def _first_mismatch(
    f: Callable[[float], np.ndarray], value: np.ndarray, slopes: np.ndarray, steps: list[float], precision: _Precision
) -> tuple[float, float] | None:
    """A claimed slope of f at 0 that central differences contradict, and what they give instead."""
    confirmed = np.isinf(value)
    rows = []
    for step in steps:
        try:
            rows.append((f(step) - f(-step)) / (2 * step))
        except (ValueError, ArithmeticError):  # the step left f's domain
            rows.append(np.full_like(value, np.nan))
        confirmed |= abs(rows[-1] - slopes) < precision.relative * abs(slopes)  # too close to be chance
        if confirmed.all():
            return None

    # The rest may be zero, or lost in rounding. Judge each by the step whose error looks least: what it differs from
    # the step before, and the noise in f that any shorter step shows.
    estimates, lengths = np.array(rows[1:]), np.array(steps[1:])[:, None]
    changes = abs(np.diff(rows, axis=0))
    noise = np.fmax.accumulate((changes * lengths)[::-1])[::-1] + precision.eps * abs(value)
    errors = np.nan_to_num(changes + noise / lengths, nan=np.inf, posinf=np.inf)
    best = errors.argmin(0), np.arange(len(value))
    tolerance = 10 * errors[best] + precision.absolute
    confirmed |= (abs(estimates[best] - slopes) <= tolerance) & np.isfinite(tolerance)
    return next(zip(slopes[~confirmed], estimates[best][~confirmed]), None)
