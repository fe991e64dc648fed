"""The convergence theorems, each as a function that checks its assumptions and returns its bound."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from optim.data.checks import check_number
from optim.leaves import to_numpy
from optim.methods.first_order.descent import GD, SGD, Nesterov
from optim.methods.first_order.variance_reduction import SVRG
from optim.methods.first_order.wrappers import Averaged, AveragedAccelerated

_CONSTANTS = ("L", "L_max", "mu", "D", "gap", "sigma", "delta", "batch_size", "R2", "tau", "d", "trace", "a", "r")


class NoBound(ValueError):
    """No theorem covers this method with these constants."""


def bound(method: Any, k: Any, *, on: str = "gap", **constants: float) -> Any:
    """The least upper bound that the theorems give on E f(xₖ) − min f after k steps; k may be an array.

    With `on="gradient"` it bounds instead the least E‖∇f(xᵢ)‖² over i < k, and f need not be convex.
    Where no theorem applies, a ValueError says what each one lacks. To give a constant is to assert it:

        L, L_max    f, and each of its rows, is that smooth
        D           f is convex, and ‖x₀ − x*‖ ≤ D
        mu          ‖∇f‖² ≥ 2μ(f − min f); for `Nesterov(mu=...)`, f is μ-strongly convex
        gap         f(x₀) − min f; by default LD²/2
        sigma       E‖G − ∇f‖² ≤ σ² + δ‖∇f‖², with `delta` 0 by default. σ is the total over all coordinates:
                    for `Noisy(f, s)` in d dimensions, it is s·√(d/batch_size)
        R2, tau     f is least squares, with E[‖x‖²xxᵀ] ≼ R²Σ, or with additive noise of covariance ≼ τ²Σ

    docs/theory.md lists the theorems. `GD` and `Nesterov` with `lr=None` count as taking the step 1/L.

    >>> bound(GD(0.5), [1, 10, 100], L=2.0, D=1.0)
    array([1.  , 0.1 , 0.01])
    """
    steps = np.asarray(k, np.float64)
    if not np.all(np.isfinite(steps) & (steps >= 0) & (steps == np.floor(steps))):
        raise ValueError(f"k must hold step counts, whole numbers from 0, not {k!r}")
    if on not in ("gap", "gradient"):
        raise ValueError(f'on must be "gap" or "gradient", not {on!r}')
    for name, value in constants.items():
        if name not in _CONSTANTS:
            raise TypeError(f"unknown constant {name!r}; the theorems use {', '.join(_CONSTANTS)}")
        check_number(name, value, positive=name in ("L", "L_max", "R2", "batch_size"))
    if constants.get("mu", 0) > constants.get("L", np.inf) * (1 + 1e-9):
        raise ValueError(f"mu = {constants['mu']} cannot exceed L = {constants['L']}")
    if "L" in constants and "D" in constants:
        constants.setdefault("gap", constants["L"] * constants["D"] ** 2 / 2)
    if type(method) in (GD, Nesterov) and method.lr is None and "L" in constants:
        method = method.with_lr(1 / constants["L"])

    found, reasons = [], []
    for theorem in _THEOREMS.get((type(method), on), []):
        try:
            found.append(_apply(theorem, method, steps, constants))
        except NoBound as reason:
            reasons.append(f"{theorem.__doc__} It needs {reason}.")
    if not found:
        raise NoBound("\n  ".join([f"no bound on the {on} is known for {method!r}", *reasons]))
    return np.min(found, axis=0)


def _apply(theorem: Callable[..., Any], method: Any, k: np.ndarray, constants: dict[str, float]) -> np.ndarray:
    """A theorem's signature, after the method and k, names the constants that it uses."""
    used = list(inspect.signature(theorem).parameters.values())[2:]
    missing = [p.name for p in used if p.default is p.empty and p.name not in constants]
    _need(not missing, " and ".join(missing))
    with np.errstate(divide="ignore", invalid="ignore"):
        values = theorem(method, k, **{p.name: constants[p.name] for p in used if p.name in constants})
    return np.where(np.isnan(values), np.inf, values)  # 0/0: a rate in 1/k says nothing at k = 0


def _need(condition: Any, what: str) -> None:
    if not condition:
        raise NoBound(what)


def _constant_step(method: Any, limit: float, formula: str) -> float:
    lr = method.lr
    _need(lr is not None and not callable(lr), "a constant step, given as a number")
    _need(lr <= limit * (1 + 1e-9), f"a step of at most {formula} = {limit:.6g}")
    return lr


def _plain(method: Any) -> None:
    _need(type(method) in (GD, SGD) and not getattr(method, "momentum", 0), "plain steps, without momentum")


def _exact(sigma: float, delta: float) -> None:
    _need(sigma == 0 and delta == 0, "exact gradients")


def _gd_convex(method: GD, k: Any, L: float, D: float, sigma: float = 0, delta: float = 0) -> Any:
    """For convex f: D²/(2γk)."""
    _exact(sigma, delta)
    return D**2 / (2 * _constant_step(method, 1 / L, "1/L") * k)


def _gd_gradient(method: GD, k: Any, L: float, gap: float, sigma: float = 0, delta: float = 0) -> Any:
    """For any smooth f: Δ₀/(kγ(1 − γL/2))."""
    _exact(sigma, delta)
    lr = _constant_step(method, 2 / L, "2/L")
    _need(lr * L < 2, "a step below 2/L")
    return gap / (k * lr * (1 - lr * L / 2))


def _gd_linear(method: GD, k: Any, L: float, mu: float, gap: float, sigma: float = 0, delta: float = 0) -> Any:
    """Under PL(μ): (1 − γμ)ᵏΔ₀."""
    return _sgd_floor(method, k, L, mu, gap, sigma, delta)


def _sgd_floor(method: Any, k: Any, L: float, mu: float, gap: float, sigma: float, delta: float = 0) -> Any:
    """Under PL(μ): (1 − γμ)ᵏΔ₀ + γLσ²/(2μ)."""
    _plain(method)
    _need(mu > 0, "mu > 0")
    lr = _constant_step(method, 1 / ((1 + delta) * L), "1/((1 + δ)L)")
    return max(1 - lr * mu, 0) ** k * gap + lr * L * sigma**2 / (2 * mu)


def _nesterov_convex(method: Nesterov, k: Any, L: float, D: float, sigma: float = 0, delta: float = 0) -> Any:
    """For convex f: (α − 1)²D²/(2γ(k + α − 2)²)."""
    _exact(sigma, delta)
    _need(method.mu is None and method.alpha >= 3, "alpha >= 3, and no mu in the method")
    return ((method.alpha - 1) * D / (k + method.alpha - 2)) ** 2 / (2 * _constant_step(method, 1 / L, "1/L"))


def _nesterov_linear(
    method: Nesterov, k: Any, L: float, D: float, gap: float, mu: float = np.inf, sigma: float = 0, delta: float = 0
) -> Any:
    """For μ-strongly convex f: (1 − √(γμ))ᵏ(Δ₀ + μD²/2)."""
    _exact(sigma, delta)
    assumed = method.mu or 0.0
    _need(0 < assumed <= min(mu, L) * (1 + 1e-9), "a mu in the method, no larger than that of f")
    lr = _constant_step(method, 1 / L, "1/L")
    return max(1 - np.sqrt(lr * assumed), 0) ** k * (gap + assumed * D**2 / 2)


def _averaged_convex(method: Averaged, k: Any, L: float, D: float, sigma: float, delta: float = 0) -> Any:
    """For convex f: (D² + σ²Σγᵢ²)/(2Σγᵢ)."""
    _plain(method.method)
    lr, limit = method.lr, 1 / ((1 + delta) * L)
    by_step = method.weights == "lr" or (method.weights == "uniform" and not callable(lr))
    _need(by_step and method.start == 0, 'an average of all iterates with weights="lr"')
    if callable(lr):
        steps = np.array([to_numpy(lr(i)) for i in range(int(k.max(initial=0)) + 1)], np.float64)
        _need(steps.min() >= 0 and steps.max() <= limit * (1 + 1e-9), f"steps of at most 1/((1 + δ)L) = {limit:.6g}")
        total, squares = np.cumsum(steps)[k.astype(int)], np.cumsum(steps**2)[k.astype(int)]
    else:
        lr = _constant_step(method, limit, "1/((1 + δ)L)")
        total, squares = (k + 1) * lr, (k + 1) * lr**2
    return (D**2 + sigma**2 * squares) / (2 * total)


def _averaged_least_squares(
    method: Averaged,
    k: Any,
    R2: float,
    sigma: float,
    D: float,
    d: float | None = None,
    trace: float | None = None,
    a: float | None = None,
    r: float = 0.5,
) -> Any:
    """For least squares: 4σ²d/k + 4D²/(γk)."""
    _plain(method.method)
    _need(method.weights == "uniform" and method.start == 0, "a uniform average of all iterates")
    _need(r <= 0.5, "r <= 1/2")
    lr = _constant_step(method, 1 / (4 * R2), "1/(4R²)")
    # How many directions the noise has reached after k steps. d is the limit of the other form as a grows.
    directions = np.full(k.shape, np.inf if d is None else d)
    if trace is not None and a is not None and a > 1:
        directions = np.minimum(directions, trace * (lr * k) ** (1 / a))
    _need(np.isfinite(directions).all(), "d, or trace = tr Σ^(1/a) with a > 1")
    return 4 * sigma**2 * directions / k + 4 * D**2 / (lr * k) ** (2 * r)


def _averaged_accelerated(method: AveragedAccelerated, k: Any, L: float, D: float, tau: float, d: float) -> Any:
    """For least squares with additive noise: 8τ²d/(k + 1) + 36D²/(γ(k + 1)²)."""
    _need(method.momentum == 1 and method.reg == 0, "momentum=1 and reg=0")
    return 8 * tau**2 * d / (k + 1) + 36 * D**2 / (_constant_step(method, 1 / L, "1/L") * (k + 1) ** 2)


def _svrg_epochs(method: SVRG, k: Any, L_max: float, batch_size: float) -> tuple[float, int, Any]:
    """The step γ, the epoch length J, and how many epochs S are complete after k steps."""
    J = method.epoch_length or 0
    _need(J > 0, "an epoch_length")
    eta = 2 / (1 + np.sqrt(1 + 16 * J**2 / batch_size))  # solves 4η²J²/b + η = 1
    return _constant_step(method, eta / L_max, "η/L_max, where 4η²J²/b + η = 1,"), J, k // J


def _svrg_linear(method: SVRG, k: Any, L_max: float, mu: float, gap: float, batch_size: float = 1) -> Any:
    """Under PL(μ), after S epochs: (1 − γμ)^S Δ₀."""
    _need(mu > 0, "mu > 0")
    lr, _, epochs = _svrg_epochs(method, k, L_max, batch_size)
    return (1 - lr * mu) ** epochs * gap


def _svrg_gradient(method: SVRG, k: Any, L_max: float, gap: float, batch_size: float = 1) -> Any:
    """For any smooth rows, after S epochs of J steps: 2Δ₀/(γJS)."""
    lr, J, epochs = _svrg_epochs(method, k, L_max, batch_size)
    return 2 * gap / (lr * J * epochs)


_THEOREMS: dict[tuple[type, str], list[Callable[..., Any]]] = {
    (GD, "gap"): [_gd_convex, _gd_linear],
    (GD, "gradient"): [_gd_gradient],
    (Nesterov, "gap"): [_nesterov_convex, _nesterov_linear],
    (SGD, "gap"): [_sgd_floor],
    (Averaged, "gap"): [_averaged_convex, _averaged_least_squares],
    (AveragedAccelerated, "gap"): [_averaged_accelerated],
    (SVRG, "gap"): [_svrg_linear],
    (SVRG, "gradient"): [_svrg_gradient],
}
