"""Kernel regression on Friedman's first problem."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.datasets import make_friedman1
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import models
from benchmarks.harness import OURS, Race

GAMMA, ALPHA = 0.1, 2e-4  # the best of a grid search for KernelRidge; the peers get them for free


def friedman(tuned: bool) -> Race:
    """With `tuned`, we are told the bandwidth and the penalty too. Otherwise choosing them is part of our time."""
    (X, X_test), (y, y_test) = (np.split(a, [10_000]) for a in make_friedman1(15_000, noise=1.0, random_state=0))
    error = lambda model: float(np.mean((model.predict(X_test) - y_test) ** 2))
    exact = KernelRidge(kernel="rbf", gamma=GAMMA, alpha=ALPHA)
    allowed = 1.02 * error(exact.fit(X, y))

    def smallest(make: Callable[[int, int], Any]) -> Callable[[], Any]:
        """A fit with the fewest components that are enough for most seeds: one lucky draw must not decide."""
        for size in range(300, 3000, 100):
            if len(good := [seed for seed in range(7) if error(make(size, seed).fit(X, y)) <= allowed]) > 3:
                break
        print(f"  {type(make(size, 0)).__name__}: {size} components", file=sys.stderr)
        return lambda: make(size, good[0]).fit(X, y)

    def ours(size: int, seed: int) -> Any:
        kernel = models.kernels.Gaussian((2 * GAMMA) ** -0.5)
        return models.KernelRegressor(kernel, l2=ALPHA / len(X), solver="nystrom", n_components=size, random_state=seed)

    def nystrom(size: int, seed: int) -> Any:
        return make_pipeline(Nystroem(gamma=GAMMA, n_components=size, random_state=seed), Ridge(ALPHA))

    def check(fitted: dict[str, Any]) -> None:
        errors = {name: error(model) for name, model in fitted.items()}
        assert max(errors.values()) <= allowed, errors

    return Race(
        "Kernel regression, Friedman 1, 10,000 rows, within 2% of kernel ridge's test error; "
        + ("all tuned in advance" if tuned else "our defaults against tuned peers"),
        {
            OURS: lambda: smallest(ours) if tuned else lambda: models.KernelRegressor(random_state=0).fit(X, y),
            "scikit-learn KernelRidge": lambda: lambda: exact.fit(X, y),
            "scikit-learn Nystroem": lambda: smallest(nystrom),
        },
        check,
        {"scikit-learn KernelRidge": 15, "scikit-learn Nystroem": 1},
        rounds=3,
    )
