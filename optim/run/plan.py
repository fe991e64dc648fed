"""From the arguments of `minimize` to a plan: what was left open is filled in, and what cannot work is refused."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from optim import losses
from optim.data.checks import as_count, check_number
from optim.methods.first_order.adaptive import Adam
from optim.methods.first_order.base import Method
from optim.methods.first_order.descent import SGD, Nesterov
from optim.methods.first_order.variance_reduction import SAG, SAGA, SVRG, VarianceReduced
from optim.methods.first_order.wrappers import Averaged, AveragedAccelerated, LocalSGD, Richardson, layers, local_steps
from optim.methods.search.backtracking import Backtracking
from optim.methods.search.base import Search
from optim.methods.search.newton import Newton
from optim.methods.search.proximal_newton import ProximalNewton
from optim.methods.search.quasi_newton import LBFGS
from optim.problems.base import Equation, FiniteSum, LinearSum, Noisy, Stream
from optim.problems.objective import Objective
from optim.schedules import power

_CURVED_CONVEX = (losses.squared, losses.logistic, losses.cross_entropy, losses.poisson)


@dataclass(frozen=True)
class Plan:
    method: Any
    batch_size: int | None  # None is all rows
    sampling: str
    seed: int
    steps: float  # the budget; infinite for a stream that is read to its end
    has_budget: bool  # whether the user set it
    epoch: float  # steps in an epoch
    tol: float
    has_tol: bool  # whether the user set it, so that it is taken literally
    has_method: bool
    is_noisy: bool


def make_plan(
    objective: Objective, method: Any, steps: Any, epochs: Any, batch_size: Any, sampling: str, tol: Any, seed: Any
) -> Plan:
    problem = objective.problem
    if sampling not in ("replace", "shuffle", "order"):
        raise ValueError(f'sampling must be "replace", "shuffle" or "order", not {sampling!r}')
    if batch_size is not None:
        batch_size = as_count("batch_size", batch_size)
    has_method = method is not None
    if method is None:
        method = default_method(objective, batch_size)
    if not isinstance(method, Method | Search):
        hint = f"{method.__name__}(), with its brackets" if isinstance(method, type) else "optim.Adam(1e-3)"
        raise TypeError(f"method must be an object such as {hint}, not {method!r}")
    batch_size = _batch_size(objective, method, batch_size)
    if isinstance(method, Method):
        _check_first_order(objective, method, batch_size, sampling)
    _check_penalty(objective, method)

    has_budget = steps is not None or epochs is not None
    epoch = problem.n / batch_size if batch_size and isinstance(problem, FiniteSum) else 1.0
    if local_steps(method):  # a step is a round, in which every chunk takes its local steps
        epoch /= local_steps(method) * problem.parts
    samples = batch_size is not None
    has_tol = tol is not None
    if tol is None:
        tol = 0.0 if samples and (has_budget or isinstance(problem, Stream)) else default_tol(objective)
    check_number("tol", tol)
    if tol and isinstance(problem, Stream):
        raise ValueError("tol bounds the full gradient, which a stream does not have; give steps, or validation")
    budget = _budget(objective, method, steps, epochs, epoch, samples)
    seed = int(np.random.default_rng().integers(2**63)) if seed is None else as_count("seed", seed, least=0)
    return Plan(
        method,
        batch_size,
        sampling,
        seed,
        budget,
        has_budget,
        epoch,
        float(tol),
        has_tol,
        has_method,
        isinstance(problem, Stream | Noisy),
    )


def default_tol(objective: Objective) -> float:
    """About the square root of the precision, so that the value is as good as the numbers allow."""
    return 1e-8 if objective.eps < 1e-10 else 1e-4


def default_method(objective: Objective, batch_size: int | None) -> Method | Search:
    problem, smooth = objective.problem, objective.penalty.smooth
    is_network = any(objective.layout.structure.in_container)
    if isinstance(problem, Equation):
        return Averaged(SGD(power(1.0, 0.6)), weights="linear")
    if is_network and smooth and isinstance(problem, FiniteSum | Stream):
        return LocalSGD(Adam()) if problem.chunked else Adam()
    if isinstance(problem, Stream | Noisy):
        return Averaged(SGD())
    if problem.chunked and batch_size:
        return LocalSGD(SVRG())
    if isinstance(problem, FiniteSum) and batch_size:
        return SAGA() if isinstance(problem, LinearSum) else SVRG()
    is_convex_linear = isinstance(problem, LinearSum) and problem.loss in _CURVED_CONVEX
    if is_convex_linear and (objective.penalty.l1 or (smooth and _has_uneven_columns(problem))):
        return ProximalNewton()
    if not smooth:
        return Backtracking(Nesterov(), restart=True)
    # Newton is indifferent to the scale and correlation of columns, so it wins wherever a Hessian is cheap.
    hessian_is_cheap = objective.size <= 200 and problem.n * objective.size**2 <= 1e8
    return Newton() if isinstance(problem, LinearSum) and hessian_is_cheap else LBFGS()


def _has_uneven_columns(problem: Any) -> bool:
    """Whether a large sparse X has common and rare columns, as text has. Scaling by the curvature pays then."""
    if not problem.sparse or problem.X.nnz < 10**5:
        return False
    counts = np.bincount(problem.X.indices[:: 1 + problem.X.nnz // 10**5])  # a sample is enough
    return counts.max() > 10 * max(counts.mean(), 3)


def _batch_size(objective: Objective, method: Method | Search, asked: int | None) -> int | None:
    problem, name = objective.problem, type(method).__name__
    if isinstance(method, Search):
        if isinstance(problem, Stream | Noisy):
            raise ValueError(f"{name} needs exact values and gradients; on a {type(problem).__name__} use SGD or Adam")
        if asked is not None:
            raise ValueError(f"{name} uses all rows at every step, so it takes no batch_size; use SAGA, SGD or Adam")
        return None
    default = method.rule.default_batch
    if isinstance(problem, FiniteSum):
        return asked or (default and min(default, problem.n))
    if isinstance(problem, Stream):
        if not (asked or default):
            raise ValueError(f"{name} uses all rows at every step, and a Stream has no end; use SGD or Adam")
        return asked or default
    if isinstance(problem, Noisy):
        return asked or 1
    if asked is not None:
        raise ValueError("a plain function has no rows to put in batches; drop batch_size, or use a FiniteSum")
    return default and 1


def _check_first_order(objective: Objective, method: Method, batch_size: int | None, sampling: str) -> None:
    problem, rule = objective.problem, method.rule
    if not hasattr(rule, "lr"):
        raise TypeError(f"{type(rule).__name__} needs a field lr, its step size")
    if rule.lr is not None and not callable(rule.lr):
        check_number("the step size lr", rule.lr, positive=True)
    if local_steps(method) and not isinstance(problem, FiniteSum):
        raise ValueError("LocalSGD shares out a fixed set of rows, so it needs a FiniteSum or a LinearSum")
    if problem.chunked and batch_size and not local_steps(method):
        raise ValueError(
            f"{type(method).__name__} draws rows from all the data at each step, so it cannot run on Dask arrays. "
            "These can: LBFGS, Newton, ProximalNewton, GD and Nesterov on all rows, and LocalSGD(method, local_steps) "
            "around SGD, Adam, SVRG or another sampling method, but not SAG or SAGA"
        )
    if isinstance(rule, VarianceReduced) and not isinstance(problem, FiniteSum):
        raise ValueError(
            f"{type(rule).__name__} remembers the gradients of a fixed set of rows, so it needs a FiniteSum or a "
            "LinearSum; use SGD on noisy gradients, or LBFGS on exact ones"
        )
    if isinstance(rule, SAG) and sampling != "replace":
        raise ValueError(f'SAG can diverge with sampling="{sampling}": it needs rows drawn with replacement; use SAGA')
    kinds = tuple(type(layer) for layer in layers(method))
    is_whole = sampling != "replace" and batch_size == problem.n
    if AveragedAccelerated in kinds and isinstance(problem, LinearSum) and not is_whole:
        raise ValueError(
            "AveragedAccelerated needs additive noise. The noise of a sampled row grows with the distance to the "
            "optimum, and with momentum that diverges; use Averaged(SGD()), or a loss built on the exact covariance"
        )
    if Richardson in kinds and callable(rule.lr):
        raise ValueError("Richardson cancels the bias of a constant step; give lr as a number, or use Averaged")


def _check_penalty(objective: Objective, method: Method | Search) -> None:
    penalty = objective.penalty
    honours = method.honours(penalty) if isinstance(method, Method) else getattr(method, "proximal", False)
    if not penalty.smooth and not honours:
        raise ValueError(
            f"{method!r} cannot honour the non-smooth penalty {penalty!r}; "
            "use a proximal method: GD, Nesterov, SGD without momentum, SVRG, SAGA or, for L1, ProximalNewton"
        )


def _budget(objective: Objective, method: Any, steps: Any, epochs: Any, epoch: float, samples: bool) -> float:
    problem = objective.problem
    if steps is not None and epochs is not None:
        raise ValueError("give the budget in steps or in epochs, not both")
    if steps is not None:
        return as_count("steps", steps, least=0)
    if isinstance(problem, Stream):
        if epochs is not None:
            raise ValueError("a Stream has no epochs; give the budget in steps")
        if callable(problem.sample):
            raise ValueError("this stream never ends, so give a budget: steps=...")
        return math.inf
    if epochs is None:
        if not (samples and isinstance(problem, FiniteSum)):
            return 10_000
        epochs = max(1000, 10_000 / epoch) if isinstance(method.rule, VarianceReduced) else 100
    check_number("epochs", epochs)
    return steps_in(epochs, epoch)


def steps_in(epochs: float, epoch: float) -> int:
    """The fewest steps that make so many epochs. Rounding in the product must not add one."""
    return math.ceil(epochs * epoch * (1 - 1e-15))
