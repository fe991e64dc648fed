"""The convergence theorems, each as a function that checks its assumptions and returns its bound.

Δₖ is f(xₖ) − min f, and γᵢ and σᵢ are the step and the noise that lead from xᵢ to xᵢ₊₁. Most of the proofs start from
the descent lemma, which for one step of SGD gives

    E f(xᵢ₊₁) ≤ f(xᵢ) − ρᵢ‖∇f(xᵢ)‖² + Lγᵢ²σᵢ²/2,  with ρᵢ = γᵢ(1 − γᵢ(1 + δ)L/2).
"""

import itertools
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from optim.data.sources import timetable
from optim.methods.first_order.base import Method
from optim.methods.first_order.descent import GD, SGD, AcceleratedSGD, Nesterov
from optim.methods.first_order.variance_reduction import SVRG
from optim.methods.first_order.wrappers import Averaged, AveragedAccelerated
from optim.schedules import Schedule

_MOST_TERMS = 10**7  # of a sum over the steps, which is held in memory

Steps = np.ndarray  # counts of steps, as floats
Noise = float | Schedule  # σ


class NoBound(ValueError):
    """No theorem covers this method with these constants."""


def _need(condition: object, what: str) -> None:
    if not condition:
        raise NoBound(what)


def _short_steps(lr: float | np.ndarray, limit: float, formula: str) -> None:
    _need(np.all(lr <= limit * (1 + 1e-9)), f"a step of at most {formula} = {limit:.6g}")


def _constant_step(method: Method, limit: float, formula: str) -> float:
    if (lr := method.rule.lr) is None or callable(lr):
        raise NoBound("a constant step, given as a number")
    _short_steps(lr, limit, formula)
    return lr


def _sequences(method: Method, sigma: Noise, count: Steps | int) -> tuple[np.ndarray, np.ndarray]:
    """γᵢ and σᵢ, for as many steps as the greatest count."""
    if (lr := method.rule.lr) is None:
        raise NoBound("a step, given as a number or a schedule")
    length = int(np.max(count, initial=1))
    _need(length <= _MOST_TERMS + 1, f"k of at most {_MOST_TERMS:,}, since it sums over the steps")
    return timetable("lr", lr, 0, length), timetable("sigma", sigma, 0, length)


def _sum(terms: np.ndarray, count: Steps) -> np.ndarray:
    """The sum of the first `count` terms, for each count."""
    return np.append(0, np.cumsum(terms))[count.astype(int)]


def _is_steady(method: Method, sigma: Noise) -> bool:
    return not callable(method.rule.lr) and not callable(sigma)


def _steps_and_total(method: Method, sigma: Noise, count: Steps) -> tuple[np.ndarray, np.ndarray, Callable[..., Any]]:
    """γᵢ, σᵢ, and the function that sums terms made of them. If neither varies, one term serves for any count."""
    if _is_steady(method, sigma):
        return *_sequences(method, sigma, 1), lambda terms: count * terms[0]
    return *_sequences(method, sigma, count), lambda terms: _sum(terms, count)


def _plain(method: Method) -> None:
    is_plain = type(method) is GD or (type(method) is SGD and not method.momentum and not method.weight_decay)
    _need(is_plain, "plain steps, without momentum or weight decay")


def _exact(sigma: Noise, delta: float) -> None:
    _need(sigma == 0 and delta == 0, "exact gradients")


def _gd_convex(method: GD, k: Steps, L: float, D: float, sigma: Noise, delta: float = 0) -> np.ndarray:
    """For convex f: D²/(2γk)."""
    _exact(sigma, delta)
    return D**2 / (2 * _constant_step(method, 1 / L, "1/L") * k)


def _sgd_gradient(method: GD | SGD, k: Steps, L: float, gap: float, sigma: Noise, delta: float = 0) -> np.ndarray:
    """For any smooth f: (Δ₀ + LΣγᵢ²σᵢ²/2)/Σρᵢ, with ρᵢ = γᵢ(1 − γᵢ(1 + δ)L/2).

    Sum the descent lemma over i < k: f cannot fall by more than Δ₀.
    """
    _plain(method)
    lr, noise, total = _steps_and_total(method, sigma, k)
    limit = 2 / ((1 + delta) * L)
    _need(lr.max() < limit, f"a step below {'2/((1 + δ)L)' if delta else '2/L'} = {limit:.6g}")
    return (gap + L * total((lr * noise) ** 2) / 2) / total(lr * (1 - lr / limit))


def _sgd_floor(
    method: GD | SGD, k: Steps, L: float, mu: float, gap: float, sigma: Noise, delta: float = 0
) -> np.ndarray:
    """Under PL(μ): (1 − γμ)ᵏΔ₀ + γLσ²/(2μ)."""
    _plain(method)
    _need(mu > 0, "mu > 0")
    _need(not callable(sigma), "a constant sigma")
    lr = _constant_step(method, 1 / ((1 + delta) * L), "1/((1 + δ)L)")
    return max(1 - lr * mu, 0) ** k * gap + lr * L * cast(float, sigma) ** 2 / (2 * mu)


def _sgd_scheduled(
    method: GD | SGD, k: Steps, L: float, mu: float, gap: float, sigma: Noise, delta: float = 0
) -> np.ndarray:
    """Under PL(μ), with a schedule: rₖ, where r₀ = Δ₀ and rᵢ₊₁ = (1 − 2μρᵢ)rᵢ + Lγᵢ²σᵢ²/2.

    This is the descent lemma with 2μΔᵢ for ‖∇f‖². Chung's lemma would only estimate what is computed here: with
    γᵢ = c/(i + k₀) and 2μc > 1, k·rₖ tends to Lc²σ²/(2(2μc − 1)).
    """
    _plain(method)
    _need(mu > 0, "mu > 0")
    _need(not _is_steady(method, sigma), "a step or a sigma that is a function of k")
    lr, noise = _sequences(method, sigma, k)
    limit = 2 / ((1 + delta) * L)
    _short_steps(lr, limit, "2/((1 + δ)L)")
    kept, added = np.maximum(1 - 2 * mu * lr * (1 - lr / limit), 0), L * (lr * noise) ** 2 / 2
    levels = itertools.accumulate(zip(kept, added), lambda r, step: step[0] * r + step[1], initial=gap)
    return np.fromiter(levels, np.float64)[k.astype(int)]


def _sgd_last_iterate(method: SGD, k: Steps, L: float, D: float, sigma: Noise, delta: float = 0) -> np.ndarray:
    """For convex f: (D² + Σγᵢ²σᵢ²(1 + LTᵢ₊₁))/(2Tₖ), with Tₖ = γ₀ + … + γₖ₋₁.

    In expectation, step i adds at most γᵢ²σᵢ²(1 + LTᵢ₊₁)/2 to the energy TᵢΔᵢ + ‖xᵢ − x*‖²/2.
    """
    _plain(method)
    lr, noise = _sequences(method, sigma, k)
    _short_steps(lr, 1 / ((1 + delta) * L), "1/((1 + δ)L)")
    return (D**2 + _sum((lr * noise) ** 2 * (1 + L * np.cumsum(lr)), k)) / (2 * _sum(lr, k))


def _accelerated_sgd(
    method: AcceleratedSGD, k: Steps, L: float, D: float, sigma: Noise, delta: float = 0
) -> np.ndarray:
    """For convex f: (cD² + Σγᵢ²σᵢ²tᵢ₊₁²(1 + Lγᵢ))/(2γₖ₋₁tₖ²), with tₖ = 1 + k/(α − 1) and c = 1 + 1/(α − 1)².

    The energy is γᵢ₋₁tᵢ²Δᵢ + ‖xᵢ₋₁ + tᵢ(xᵢ − xᵢ₋₁) − x*‖²/2. Exact steps leave it at most cD²/2 after the first, and
    never raise it. The noise is unbiased, so it adds only its variance, through the descent lemma and the square.
    """
    _need(delta == 0 and method.alpha >= 3, "delta = 0 and alpha >= 3")
    lr, noise = _sequences(method, sigma, k)
    _short_steps(lr, 1 / L, "1/L")
    _need(np.all(np.diff(lr) <= 0), "steps that never grow")
    t = lambda k: 1 + k / (method.alpha - 1)
    added = (lr * noise * t(np.arange(1, len(lr) + 1))) ** 2 * (1 + L * lr)
    energy = (1 + 1 / (method.alpha - 1) ** 2) * D**2 + _sum(added, k)
    return energy / (2 * lr[np.maximum(k - 1, 0).astype(int)] * t(k) ** 2)


def _nesterov_convex(method: Nesterov, k: Steps, L: float, D: float, sigma: Noise, delta: float = 0) -> np.ndarray:
    """For convex f: (α − 1)²D²/(2γ(k + α − 2)²)."""
    _exact(sigma, delta)
    _need(method.mu is None and method.alpha >= 3, "alpha >= 3, and no mu in the method")
    return ((method.alpha - 1) * D / (k + method.alpha - 2)) ** 2 / (2 * _constant_step(method, 1 / L, "1/L"))


def _nesterov_linear(
    method: Nesterov, k: Steps, L: float, D: float, gap: float, sigma: Noise, mu: float = np.inf, delta: float = 0
) -> Any:
    """For μ-strongly convex f: (1 − √(γμ))ᵏ(Δ₀ + μD²/2)."""
    _exact(sigma, delta)
    assumed = method.mu or 0.0
    _need(0 < assumed <= min(mu, L) * (1 + 1e-9), "a mu in the method, no larger than that of f")
    lr = _constant_step(method, 1 / L, "1/L")
    return max(1 - np.sqrt(lr * assumed), 0) ** k * (gap + assumed * D**2 / 2)


def _is_whole(method: Averaged) -> bool:
    """Whether an average forgets none of the iterates."""
    return method.start == 0 and method.decay is None


def _averaged_convex(method: Averaged, k: Steps, L: float, D: float, sigma: Noise, delta: float = 0) -> np.ndarray:
    """For convex f: (D² + Σγᵢ²σᵢ²)/(2Σγᵢ)."""
    _plain(method.method)
    by_step = method.weights == "lr" or (method.weights == "uniform" and not callable(method.lr))
    _need(by_step and _is_whole(method), 'an average of all iterates with weights="lr"')
    lr, noise, total = _steps_and_total(method, sigma, k + 1)
    _short_steps(lr, 1 / ((1 + delta) * L), "1/((1 + δ)L)")
    return (D**2 + total((lr * noise) ** 2)) / (2 * total(lr))


def _averaged_least_squares(
    method: Averaged,
    k: Steps,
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
    _need(method.weights == "uniform" and _is_whole(method), "a uniform average of all iterates")
    _need(r <= 0.5, "r <= 1/2")
    _need(not callable(sigma), "a constant sigma")
    lr = _constant_step(method, 1 / (4 * R2), "1/(4R²)")
    # How many directions the noise has reached after k steps. d is the limit of the other form as a grows.
    directions = np.full(k.shape, np.inf if d is None else d)
    if trace is not None and a is not None and a > 1:
        directions = np.minimum(directions, trace * (lr * k) ** (1 / a))
    _need(np.isfinite(directions).all(), "d, or trace = tr Σ^(1/a) with a > 1")
    return 4 * sigma**2 * directions / k + 4 * D**2 / (lr * k) ** (2 * r)


def _averaged_accelerated(
    method: AveragedAccelerated, k: Steps, L: float, D: float, tau: float, d: float
) -> np.ndarray:
    """For least squares with additive noise: 8τ²d/(k + 1) + 36D²/(γ(k + 1)²)."""
    _need(method.momentum == 1 and method.reg == 0, "momentum=1 and reg=0")
    return 8 * tau**2 * d / (k + 1) + 36 * D**2 / (_constant_step(method, 1 / L, "1/L") * (k + 1) ** 2)


def _svrg_epochs(method: SVRG, k: Steps, L_max: float, batch_size: float) -> tuple[float, int, Any]:
    """The step γ, the epoch length J, and how many epochs S are complete after k steps."""
    J = method.epoch_length or 0
    _need(J > 0, "an epoch_length")
    eta = 2 / (1 + np.sqrt(1 + 16 * J**2 / batch_size))  # solves 4η²J²/b + η = 1
    return _constant_step(method, eta / L_max, "η/L_max, where 4η²J²/b + η = 1,"), J, k // J


def _svrg_linear(method: SVRG, k: Steps, L_max: float, mu: float, gap: float, batch_size: float = 1) -> np.ndarray:
    """Under PL(μ), after S epochs: (1 − γμ)^S Δ₀."""
    _need(mu > 0, "mu > 0")
    lr, _, epochs = _svrg_epochs(method, k, L_max, batch_size)
    return (1 - lr * mu) ** epochs * gap


def _svrg_gradient(method: SVRG, k: Steps, L_max: float, gap: float, batch_size: float = 1) -> np.ndarray:
    """For any smooth rows, after S epochs of J steps: 2Δ₀/(γJS)."""
    lr, J, epochs = _svrg_epochs(method, k, L_max, batch_size)
    return 2 * gap / (lr * J * epochs)


def _svrg_average(method: Averaged, k: Steps, L_max: float, D: float, batch_size: float = 1) -> np.ndarray:
    """For SVRG on convex rows: D²/(2γ(k + 1)(1 − 2η(J − 1)/b)), with η = γ·L_max.

    The estimate's variance is at most 4·L_max(Δᵢ + the anchor's Δ)/b, and 0 at the anchor. So the step from the anchor
    lowers E‖x − x*‖² by 2γ times its gap, of which each of the epoch's other steps takes back the share 2η/b.
    """
    svrg: Any = method.method
    _need(type(svrg) is SVRG and svrg.epoch_length, "SVRG with an epoch_length")
    _need(method.weights in ("uniform", "lr") and _is_whole(method), "a uniform average of all iterates")
    lr = _constant_step(method, 1 / L_max, "1/L_max")
    taken_back = 2 * lr * L_max * (svrg.epoch_length - 1) / batch_size
    _need(taken_back < 1, "2η(J − 1) < b")
    return D**2 / (2 * lr * (k + 1) * (1 - taken_back))


THEOREMS: dict[tuple[type, str], list[Callable[..., Any]]] = {
    (GD, "gap"): [_gd_convex, _sgd_floor, _sgd_scheduled],
    (GD, "gradient"): [_sgd_gradient],
    (Nesterov, "gap"): [_nesterov_convex, _nesterov_linear],
    (SGD, "gap"): [_sgd_floor, _sgd_scheduled, _sgd_last_iterate],
    (SGD, "gradient"): [_sgd_gradient],
    (AcceleratedSGD, "gap"): [_accelerated_sgd],
    (Averaged, "gap"): [_averaged_convex, _averaged_least_squares, _svrg_average],
    (AveragedAccelerated, "gap"): [_averaged_accelerated],
    (SVRG, "gap"): [_svrg_linear],
    (SVRG, "gradient"): [_svrg_gradient],
}
