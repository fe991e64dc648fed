"""A function whose gradients come with noise of a known size."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from optim.data.checks import check_number
from optim.data.sources import BLOCK, Batch, Blocks, Draws, Source, timetable
from optim.leaves import Leaves
from optim.problems.base import Function, Problem, as_problem
from optim.schedules import Schedule


class Noisy(Function):
    """f, seen through its gradient plus Gaussian noise of deviation `sigma` in each coordinate.

    `sigma` is a number or a function of the step count k. A batch of b averages b such gradients.
    In d dimensions the noise has the total deviation σ·√(d/b), which is what `theory.bound` calls `sigma`.
    """

    is_exact = False

    def __init__(self, f: Callable[[Any], Any], sigma: float | Schedule) -> None:
        self.exact = as_problem(f)
        if self.exact.penalty and not self.exact.penalty.smooth:
            raise ValueError("Noisy differentiates f as a whole, so f cannot have a non-smooth penalty")
        super().__init__(f)
        if not callable(sigma):
            check_number("sigma", sigma)
        self.sigma = sigma

    def batch_size(self, asked: int | None, default: int | None) -> int:
        return asked or 1

    def source(self, x: Leaves, batch_size: int, sampling: str, seed: int) -> Source:
        return NoiseSource(self.sigma, x, batch_size, seed)

    def stand_in(self, head: Batch = ()) -> Problem:
        return self.exact  # noise leaves the curvature as it is

    def fingerprint(self, head: Batch) -> dict[str, Any]:
        return super().fingerprint(head) | {"noise": self.sigma}


class NoiseSource(Source):
    """The noise of a `Noisy` problem."""

    def __init__(self, sigma: float | Schedule, x: Leaves, batch_size: int, seed: int) -> None:
        super().__init__(batch_size)
        self.sigma = sigma
        steps = self.most_steps = max(BLOCK // sum(leaf.size for leaf in x), 1)

        def make(block: int) -> Batch:
            rng = np.random.default_rng([seed, block])
            return tuple(rng.standard_normal((steps, *leaf.shape)).astype(leaf.dtype) for leaf in x)

        self.noise = Blocks(make, steps)

    def draw(self, start: int, count: int, compiled: bool = False) -> tuple[int, Draws]:
        sigma = timetable("sigma", self.sigma, start, start + count) / math.sqrt(self.batch_size)
        return count, {"noise": list(self.noise.take(start, start + count)), "sigma": sigma}
