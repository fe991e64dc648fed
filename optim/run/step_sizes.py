"""What `lr=None` means: a step derived from the smoothness of the problem."""

import math
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from optim import losses
from optim.methods.first_order.descent import SGD, Descent
from optim.methods.first_order.variance_reduction import SAG, VarianceReduced
from optim.methods.first_order.wrappers import Richardson, layers
from optim.problems import smoothness
from optim.problems.base import Equation, FiniteSum, LinearSum, Noisy, Problem, Stream
from optim.problems.objective import Objective
from optim.run.plan import Plan
from optim.schedules import Schedule, power


def is_globally_smooth(problem: Problem, x: Any) -> bool:
    """Whether one smoothness constant is known to hold at every x."""
    return smoothness.constants(problem, x).is_global


def derive_lr(objective: Objective, plan: Plan, start: np.ndarray, source: Any) -> float | Schedule:
    rule, problem = plan.method.rule, objective.problem
    if not isinstance(rule, Descent):
        return _declared_lr(rule)
    if isinstance(problem, Equation):
        return power(1.0, 0.6)  # h need not be a gradient, so there is no smoothness to go by
    rows = problem
    if isinstance(problem, Stream):
        rows = FiniteSum(problem.loss, *source.head(), penalty=problem.penalty)
    # SAG's steps are stale gradients of single rows, whatever the batch.
    L = _batch_smoothness(rows, objective.unflatten(start), 1 if isinstance(rule, SAG) else plan.batch_size)

    if isinstance(rule, SAG):  # only 1/(16L) is proved, but on these two losses 1/L is both safe and fast
        is_classifier = isinstance(problem, LinearSum) and problem.loss in (losses.logistic, losses.cross_entropy)
        return 1 / L if is_classifier else 1 / (16 * L)
    if isinstance(rule, VarianceReduced):
        return 1 / (3 * L)
    lr = (1 - rule.momentum) / (4 * L) if isinstance(rule, SGD) else 1 / L
    for layer in layers(plan.method):
        if isinstance(layer, Richardson):
            return lr / 2 ** (layer.chains - 1)  # the longest chain must be stable too
    return lr


def decaying(lr: float) -> Schedule:
    """From `lr` down as k^-0.505: slow enough to forget the start, fast enough to leave an average unbiased."""
    return power(lr * 100**0.505, 0.505, offset=100)


def has_fresh_noise(problem: Problem) -> bool:
    return isinstance(problem, Stream | Noisy) and not isinstance(problem, Equation)


def _batch_smoothness(problem: Problem, x: Any, batch_size: int | None) -> float:
    """The expected smoothness of a batch, between that of the worst row and that of the mean (Gower et al., 2019)."""
    constants = smoothness.constants(problem, x)
    if batch_size is None or not isinstance(problem, FiniteSum):
        L = float(constants.L)
    elif batch_size == 1:
        L = float(constants.L_max)
    else:
        L = constants.L_max / batch_size + constants.L * (1 - 1 / batch_size)
    if L == 0 and constants.is_global:
        return 1.0  # X is zero, and any step will do
    if not 0 < L < math.inf:
        raise ValueError(f"no step size can be derived from a curvature of {L} at x0; give the method an lr")
    return L


def _declared_lr(rule: Any) -> float:
    """An adaptive rule's step has the units of x, and owes nothing to the smoothness: take the class's default."""
    declared = (
        next((field.default for field in fields(rule) if field.name == "lr"), None) if is_dataclass(rule) else None
    )
    if not isinstance(declared, int | float):
        raise ValueError(f"no step size can be derived for {type(rule).__name__}; give it an lr")
    return declared
