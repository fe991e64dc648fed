"""`argmin`: a minimizer as a differentiable function of the problem's other arguments.

At the minimum ∇ₓf(x*, θ) = 0 for every θ. Differentiating that gives dx*/dθ = −H⁻¹·∂∇ₓf/∂θ, where H is the Hessian
in x. So the solver's steps are never differentiated, and any method will do.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.extend import flatten, is_tracing, without_closure
from optim.leaves import Leaves, as_tensor, lists_as_arrays
from optim.methods.search.newton import DENSE_SIZE, Newton
from optim.minimize import minimize
from optim.problems.base import Function, as_function
from optim.problems.smoothness import check_definite
from optim.result import ConvergenceWarning

Pure = Callable[[Leaves, Leaves], Any]  # f as a function of x's leaves, and of all else that may be differentiated


def argmin(f: Callable[..., Any], x0: Any, *args: Any, method: Any = None) -> Any:
    """The x that minimizes f(x, *args), found from x0 by `method`, which is `Newton()` by default.

    The result is a tree like x0. It is differentiable in `args`, and in whatever f closes over, in both modes and to
    any order, also under `vmap` and `jit`. f is traced as under `jit`, and must be smooth. A run that does not
    converge raises RuntimeError, and a derivative at a minimum that is not strict raises ValueError.

    >>> root = lambda a: argmin(lambda x, a: x**3 / 3 - a * x, 1.0, a)
    >>> print(root(4.0).round(9), mg.grad(root)(4.0).round(9))
    2.0 0.25
    """
    as_function("f", f)
    leaves, structure = flatten(lists_as_arrays(x0))
    start = [mg.stop_gradient(x if x.dtype.kind == "f" else x.astype(np.float64)) for x in map(as_tensor, leaves)]
    scalar = Function(lambda x: f(structure.build(x), *args))
    try:
        pure, others = without_closure(lambda x: scalar.total(x, ()), start)
    except mg.TraceError as error:
        raise mg.TraceError(f"argmin traces f, as jit does: {error}") from None

    def solve(start: Leaves, others: Leaves) -> Leaves:
        return mg.callback(partial(_solve, pure, method), start, start, others)

    x = mg.custom_vjp(solve, partial(_pullback, pure))(start, others)
    if others or is_tracing() or any(structure.in_container):
        return structure.build(x)
    return structure.build([np.array(leaf.numpy())[()] for leaf in x])


def _solve(pure: Pure, method: Any, start: Leaves, others: Leaves) -> Leaves:
    """On plain arrays, outside every transform."""
    f = lambda x: pure(list(x), others)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = minimize(f, tuple(start), method or Newton(), record=2)
        if result.status != "converged":
            raise RuntimeError(f"argmin did not converge, so it has no minimizer to return. {result.message}")
        if method is None and result.grad_norm:  # a step or two more give all the digits, which derivatives inherit
            result = minimize(f, result.x, Newton(), steps=3, tol=1e-4 * result.grad_norm, jit=False)
    return list(result.x)


def _pullback(pure: Pure, g: Leaves, x: Leaves, start: Leaves, others: Leaves) -> tuple[None, Leaves]:
    """−(H⁻¹g)ᵀ·∂∇ₓf/∂θ, in tensor ops, so that it has derivatives of its own."""
    u = _divide(lambda x: pure(x, others), x, g)
    moving = [i for i, other in enumerate(others) if other.dtype.kind == "f"]

    def slope(floats: Leaves) -> Any:
        changed = dict(enumerate(others)) | dict(zip(moving, floats))
        return -_dot(mg.grad(pure)(x, list(changed.values())), u)

    zero = 0 * _dot(u, x)  # keeps the solver, and so its errors, in compiled code whose result does not need x
    found = {i: part + zero for i, part in zip(moving, mg.grad(slope)([others[i] for i in moving]))}
    return None, [found.get(i) for i in range(len(others))]


def _divide(f: Callable[[Leaves], Any], x: Leaves, g: Leaves) -> Leaves:
    """H⁻¹g, where H is the Hessian of f at x."""
    ends = np.cumsum([leaf.size for leaf in x]).tolist()
    if ends[-1] > DENSE_SIZE:  # it is itself a minimizer, which needs only products with H
        return argmin(lambda u: _dot(mg.hvp(f, x, u), u) / 2 - _dot(g, u), [np.zeros(a.shape, a.dtype) for a in x])
    join = lambda leaves: mg.concatenate([leaf.reshape(-1) for leaf in leaves])
    split = lambda v: [v[end - a.size : end].reshape(a.shape).astype(a.dtype) for a, end in zip(x, ends)]
    v = join(x)
    hessian = as_tensor(mg.hessian(lambda v: f(split(v)))(v))
    units = mg.callback(partial(_units, max(np.finfo(a.dtype).eps for a in x)), v, mg.stop_gradient(hessian))
    return split(mg.linalg.solve(hessian / units / units[:, None], join(g) / units) / units)


def _units(eps: float, hessian: np.ndarray) -> np.ndarray:
    check_definite(hessian, eps, "the minimizer is not a differentiable function")
    return np.sqrt(np.diag(hessian))


def _dot(a: Leaves, b: Leaves) -> Any:
    return sum(mg.sum(p * q) for p, q in zip(a, b))
