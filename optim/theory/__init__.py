"""What theory says about a run: a problem's constants, a method's bound, and the drift of a constant step."""

import numpy as np

import minigrad as mg
from optim.data.checks import as_dense
from optim.data.sources import Batch
from optim.leaves import Tree
from optim.problems.base import Problem, as_problem
from optim.problems.noisy import Noisy
from optim.problems.objective import Objective
from optim.problems.rowwise import gradient_covariance
from optim.problems.smoothness import check_definite, constants, surveyed
from optim.problems.stream import Equation, Stream
from optim.problems.sums import FiniteSum
from optim.theory.bounds import bound

__all__ = ["bound", "constants", "drift"]

_STREAM_ROWS = 2**18  # which leave a sampling error of about 1% in the drift
_MAX_SIZE = 1000


def drift(problem: Problem, x_star: Tree) -> Tree:
    """Δ, shaped like x, such that the average of SGD with a constant step γ tends to x* + γΔ + O(γ²).

    Δ = −½H⁻¹f‴(x*)[S], where H is the Hessian at the minimum `x_star`, C is the covariance of one sampled
    gradient there, and HS + SH = C, so that γS is the covariance of the iterates (Dieuleveut, Durmus and
    Bach, 2020). Batches of b rows divide it by b. A `Stream` is judged by a large, fixed sample.

    >>> print(drift(Noisy(lambda x: np.exp(x) - x, sigma=1.0), 0.0))  # the steep side pushes harder
    -0.25
    """
    problem = as_problem(problem)
    if isinstance(problem, Equation) or (problem.is_exact and problem.rows is None):
        raise TypeError("drift comes from gradient noise, so it needs a Noisy, FiniteSum, LinearSum or Stream problem")
    if isinstance(problem, Noisy) and callable(problem.sigma):
        raise ValueError("drift needs noise of a constant size, not a schedule")
    objective = surveyed(problem.sample_of(_STREAM_ROWS) if isinstance(problem, Stream) else problem, x_star)
    if isinstance(objective.problem, FiniteSum) and objective.problem.mixes_rows(objective.layout):
        raise ValueError("drift needs a loss for each row that depends on that row alone")
    if not objective.penalty.smooth:
        raise ValueError(f"drift needs a smooth objective, which {problem.penalty!r} is not")
    if objective.size > _MAX_SIZE:
        raise ValueError(f"drift forms the Hessian, so it takes at most {_MAX_SIZE} parameters, not {objective.size}")

    v = objective.flatten(x_star)
    hessian = objective.hessian(v)
    check_definite(hessian, objective.eps, "there is no drift")
    if isinstance(problem, Noisy):
        noise = np.square(problem.sigma) * np.eye(v.size)  # type: ignore[arg-type]
    else:
        noise = gradient_covariance(objective, v, as_sampled=True)

    # In the basis of H's eigenvectors, HS + SH = C is solved entry by entry.
    values, vectors = np.linalg.eigh(hessian)
    spread = vectors @ (vectors.T @ noise @ vectors / np.add.outer(values, values)) @ vectors.T
    return objective.unflatten(-0.5 * np.linalg.solve(hessian, _third_derivative(objective, v, spread)))


def _third_derivative(objective: Objective, v: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """f‴(v)[S], which is the gradient of ⟨∇²f, S⟩. An L2 penalty has none."""
    problem, layout = objective.problem, objective.layout

    def term(block: Batch) -> list[np.ndarray]:
        block = as_dense(block)
        hessian = mg.hessian(lambda v: problem.total(layout.structure.build(layout.split(v)), block))
        return [mg.grad(lambda v: (hessian(v) * spread).sum())(v)]

    with mg.no_grad():
        return problem.reduce(term, rows=max(1, 2**18 // v.size))[0] / problem.n
