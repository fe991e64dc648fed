"""First and second derivatives of a black box, by differences on five points.

No step suits every function: a parameter may be 1e-9, or a date of 1e9 on a peak of width 1. So each coordinate gets
its own, and the higher differences on the same five points tell whether it is short enough.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

Flat = Callable[[np.ndarray], np.ndarray]  # from a vector to a vector

CENTRAL, FORWARD, BACKWARD = (-2, -1, 0, 1, 2), (0, 1, 2, 3, 4), (0, -1, -2, -3, -4)
SLACK = 4  # a step may be this many times the ideal one
SHRINK = 4  # from one trial step to the next
TRIALS = 26  # which span sixteen decades
REACH = 64  # times longer than usual a step may become, if rounding hides the curvature
WANTED_DIGITS = {1: 0.65, 2: 0.45}  # the share of the function's digits that rounding must leave to each derivative


@cache
def _weights(points: tuple[int, ...]) -> np.ndarray:
    """Row n gives the n-th derivative at 0 of the polynomial through the values at these points."""
    powers = np.vander(points, increasing=True) / [math.factorial(n) for n in range(len(points))]
    return np.linalg.inv(powers)


class Stencil(NamedTuple):
    """Five points along one coordinate, and what the function's values there say."""

    step: float
    points: tuple[int, ...]  # in steps
    differences: np.ndarray  # row n is the n-th derivative times stepⁿ
    roughness: float  # about the step over the length on which the function bends. The error is its fourth power


class Differences:
    """The derivatives of f at x, where f's results are rounded to the relative precision eps."""

    def __init__(self, f: Flat, x: np.ndarray, value: np.ndarray, eps: float) -> None:
        self.f = f
        self.x = x
        self.value = value
        self.eps = eps
        self.ideal = eps ** (1 / 6)  # the roughness at which rounding and truncation cost a second derivative alike
        self.counts = np.isfinite(value)
        self.rounding = eps * np.max(abs(value), initial=0, where=self.counts)

    def jacobian(self) -> np.ndarray:
        result = np.empty((len(self.value), len(self.x)))
        for j in range(len(self.x)):
            stencil = self._stencil(j, order=1)
            result[:, j] = stencil.differences[1] / stencil.step
        return result

    def hessian(self, rows: range, columns: range) -> np.ndarray:
        """The second derivatives in these coordinates, for each result."""
        stencils = {j: self._stencil(j, order=2) for j in {*rows, *columns}}

        @cache
        def entry(i: int, j: int) -> np.ndarray:
            a, b = stencils[i], stencils[j]
            if i == j:
                return a.differences[2] / a.step**2
            total = np.zeros(len(self.value))
            for p, u in zip(a.points, _weights(a.points)[1]):
                for q, v in zip(b.points, _weights(b.points)[1]):
                    if abs(u * v) > 1e-9:  # the centre has weight 0
                        total += u * v * self._rise({i: p * a.step, j: q * b.step})
            return total / (a.step * b.step)

        result = np.empty((len(self.value), len(rows), len(columns)))
        for i in rows:
            for j in columns:
                result[:, i - rows.start, j - columns.start] = entry(min(i, j), max(i, j))
        return result

    def _rise(self, moves: dict[int, float]) -> np.ndarray:
        """How much f changes as these coordinates move; NaN outside its domain."""
        point = self.x.copy()
        point[list(moves)] += list(moves.values())
        try:
            return self.f(point) - self.value
        except (ValueError, ArithmeticError):
            return np.full(len(self.value), math.nan)

    def _stencil(self, j: int, order: int) -> Stencil:
        """A step in proportion to the coordinate is nearly always right. If not, try from long to short."""
        size = abs(self.x[j])
        first = best = self._try(j, self.ideal * (size or 1))
        is_smooth = lambda stencil: stencil.roughness <= SLACK * self.ideal
        signal = self._largest(first.differences[order])
        if is_smooth(first) and self.rounding <= self.eps ** WANTED_DIGITS[order] * signal:
            return first
        step = self.ideal * max(size, 1) * (REACH if order == 2 and is_smooth(first) else 1)
        for _ in range(TRIALS):
            if step < SHRINK * np.spacing(size):
                break
            trial = first if _rounded(step) == first.step else self._try(j, step)
            if is_smooth(trial):
                return trial
            if trial.roughness < best.roughness / 2:
                best = trial
            elif best.roughness < 0.25 and trial.step < best.step:  # noise in f has taken over
                break
            step /= SHRINK
        return best

    def _try(self, j: int, step: float) -> Stencil:
        """Central differences, or at the edge of f's domain those to one side."""
        step = _rounded(step)
        rise = cache(lambda point: self._rise({j: point * step}) if point else self.value - self.value)
        for points in CENTRAL, FORWARD, BACKWARD:
            if all(np.isfinite(rise(point)[self.counts]).all() for point in points):
                differences = _weights(points) @ np.array([rise(point) for point in points])
                return Stencil(step, points, differences, self._roughness(differences))
        return Stencil(step, CENTRAL, np.full((len(CENTRAL), len(self.value)), math.nan), math.inf)

    def _largest(self, values: np.ndarray) -> float:
        return np.max(abs(values), initial=0, where=self.counts)

    def _roughness(self, differences: np.ndarray) -> float:
        """Each difference is about the roughness times the one before. Slope or curvature may happen to be 0."""
        sizes = [self._largest(row) for row in differences]
        roughness = 0.0
        for n in 3, 4:
            if sizes[n] > 2**n * self.rounding:
                roughness = max(roughness, min((sizes[n] / sizes[m]) ** (1 / (n - m)) for m in (1, 2)))
        return min(roughness, 1)


def _rounded(step: float) -> float:
    """A power of 2, which adds to x without rounding."""
    return math.ldexp(0.5, math.frexp(step)[1])
