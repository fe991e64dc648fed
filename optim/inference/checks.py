"""What a summary and a confidence interval both ask of a result."""

from typing import Any

import numpy as np

from optim.data.checks import check_number
from optim.result import Result

MAX_SIZE = 2000  # a covariance is made of d × d matrices


def sampled_problem(caller: str, result: Result, level: float, weights: str) -> Any:
    """The problem of a result that has a sampling error."""
    check_number("level", level, positive=True, below=1)
    if weights not in ("frequency", "sampling"):
        raise ValueError(f'weights must be "frequency" or "sampling", not {weights!r}')
    if not isinstance(result, Result):
        raise TypeError(f"{caller} takes the Result of a run, not {type(result).__name__}")
    problem = result.problem
    if problem is None:
        raise ValueError("a result that was pickled or loaded no longer has its data, which an interval needs")
    if problem.is_exact and not problem.has_rows:
        raise ValueError("a plain function involves no sampling, so its minimum has no confidence interval")
    if result.status == "diverged":
        raise ValueError("the run diverged, so there is no estimate to put an interval around")
    return problem


def count_rows(problem: Any, size: int, weights: str) -> float:
    """The number of observations behind the covariance of so many parameters."""
    if size > MAX_SIZE:
        raise ValueError(f"the interval forms the Hessian, so it takes at most {MAX_SIZE} parameters, not {size}")
    if problem.weights is None:
        return float(problem.n)
    return float((problem.weights > 0).sum() if weights == "sampling" else problem.weights.sum(dtype=np.float64))
