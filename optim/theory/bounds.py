"""`bound`: find the theorems that cover a method, hand each the constants that it names, and keep the best."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from optim.data.checks import check_number
from optim.methods.first_order.base import Method
from optim.methods.first_order.descent import GD, Nesterov
from optim.theory.theorems import THEOREMS, NoBound

_CONSTANTS = ("L", "L_max", "mu", "D", "gap", "sigma", "delta", "batch_size", "R2", "tau", "d", "trace", "a", "r")


def bound(method: Method, k: ArrayLike, *, on: str = "gap", **constants: Any) -> Any:
    """The least upper bound that the theorems give on E f(xₖ) − min f after k steps; k may be an array.

    With `on="gradient"` it bounds instead the least E‖∇f(xᵢ)‖² over i < k, and f need not be convex.
    Where no theorem applies, a ValueError says what each one lacks. To give a constant is to assert it:

        L, L_max    f, and each of its rows, is that smooth
        D           f is convex (for SVRG, so is each row), and ‖x₀ − x*‖ ≤ D
        mu          ‖∇f‖² ≥ 2μ(f − min f); for `Nesterov(mu=...)`, f is μ-strongly convex
        gap         f(x₀) − min f; by default LD²/2
        sigma       E‖G − ∇f‖² ≤ σ² + δ‖∇f‖², with `delta` 0 by default. σ is the total over all coordinates:
                    for `Noisy(f, s)` in d dimensions, it is s·√(d/batch_size). It may be a function of the step
        R2, tau     f is least squares, with E[‖x‖²xxᵀ] ≼ R²Σ, or with additive noise of covariance ≼ τ²Σ

    docs/reference/theory.md lists the theorems. `GD` and `Nesterov` with `lr=None` count as taking the step 1/L.

    >>> bound(GD(0.5), [1, 10, 100], L=2.0, D=1.0)
    array([1.  , 0.1 , 0.01])
    """
    steps = np.asarray(k, np.float64)
    if not np.all(np.isfinite(steps) & (steps >= 0) & (steps == np.floor(steps))):
        raise ValueError(f"k must hold step counts, whole numbers from 0, not {k!r}")
    check_measure(on)
    for name, value in constants.items():
        if name not in _CONSTANTS:
            raise TypeError(f"unknown constant {name!r}; the theorems use {', '.join(_CONSTANTS)}")
        if name != "sigma" or not callable(value):
            check_number(name, value, positive=name in ("L", "L_max", "R2", "batch_size"))
    if constants.get("mu", 0) > constants.get("L", np.inf) * (1 + 1e-9):
        raise ValueError(f"mu = {constants['mu']} cannot exceed L = {constants['L']}")
    if "L" in constants and "D" in constants:
        constants.setdefault("gap", constants["L"] * constants["D"] ** 2 / 2)
    if type(method) in (GD, Nesterov):
        constants.setdefault("sigma", 0.0)
        if method.rule.lr is None and "L" in constants:
            method = method.with_lr(1 / constants["L"])

    found, reasons = [], []
    for theorem in THEOREMS.get((type(method), on), []):
        try:
            found.append(_apply(theorem, method, steps, constants))
        except NoBound as reason:
            reasons.append(f"{str(theorem.__doc__).splitlines()[0]} It needs {reason}.")
    if not found:
        raise NoBound("\n  ".join([f"no bound on the {on} is known for {method!r}", *reasons]))
    return np.min(found, axis=0)


def check_measure(on: str) -> None:
    if on not in ("gap", "gradient"):
        raise ValueError(f'on must be "gap" or "gradient", not {on!r}')


def _apply(theorem: Callable[..., Any], method: Method, k: np.ndarray, constants: dict[str, Any]) -> np.ndarray:
    """A theorem's signature, after the method and k, names the constants that it uses."""
    used = list(inspect.signature(theorem).parameters.values())[2:]
    missing = [p.name for p in used if p.default is p.empty and p.name not in constants]
    if missing:
        raise NoBound(" and ".join(missing))
    with np.errstate(divide="ignore", invalid="ignore"):
        values = theorem(method, k, **{p.name: constants[p.name] for p in used if p.name in constants})
    return np.where(np.isnan(values), np.inf, values)  # 0/0: a rate in 1/k says nothing at k = 0
