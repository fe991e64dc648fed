"""Several methods on one problem, side by side with what theory promises for each."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from optim.data.rows import Table
from optim.leaves import Tree
from optim.methods.first_order.base import Method
from optim.methods.first_order.descent import GD, Nesterov
from optim.methods.search.base import SearchMethod
from optim.methods.search.quasi_newton import LBFGS
from optim.minimize import minimize
from optim.pictures import animate_paths, plot_paths
from optim.problems.base import Problem, as_problem
from optim.problems.noisy import Noisy
from optim.problems.objective import Objective
from optim.problems.smoothness import constants
from optim.problems.stream import Stream
from optim.result import Result
from optim.run.history import DEFAULT_POINTS
from optim.run.plots import check_axis, plot_runs
from optim.theory.bounds import bound, check_measure
from optim.theory.theorems import NoBound

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_REFERENCE_STEPS = 1000
_LEAST_INTERVALS = 20  # of a curve


def compare(
    problem: Problem | Callable[[Tree], Any], x0: Tree, methods: Mapping[str, Method | SearchMethod | None], **same: Any
) -> "Comparison":
    """Run each of `{name: method}` from x0 with the same arguments of `minimize`, and so the same seed.

    Returns a mapping from the names to their results, which prints as a table and has `.plot()`.

    >>> runs = compare(lambda x: x * x / 2, 8.0, {"slow": GD(0.5), "fast": GD(0.75)}, steps=2, tol=0)
    >>> float(runs["slow"].x), float(runs["fast"].x)
    (2.0, 0.5)
    """
    if not isinstance(methods, Mapping) or not methods:
        raise ValueError('methods must map names to methods, as in {"SAGA": optim.SAGA()}')
    if same.get("checkpoint") is not None:
        raise ValueError("one checkpoint cannot serve several methods; call minimize with a path for each")
    if isinstance(problem, Stream) and isinstance(problem.sample, Iterator) and len(methods) > 1:
        raise ValueError("the first method would use this Stream up; give it a function sample(rng, n) or a list")
    results = {
        name: minimize(problem, x0, method, **_with_exact_points(method, same)) for name, method in methods.items()
    }
    return Comparison(problem, x0, results)


def _with_exact_points(method: object, options: dict[str, Any]) -> dict[str, Any]:
    """Curves of gaps need the objective itself, which a sampling method records only if it is asked to."""
    has_budget = options.get("steps") is not None or options.get("epochs") is not None
    is_left_open = options.get("record") is None and options.get("patience") is None
    is_sampled = options.get("batch_size") or getattr(method, "default_batch", None) or method is None
    points = min(max(int(options.get("epochs") or DEFAULT_POINTS), _LEAST_INTERVALS) + 1, DEFAULT_POINTS)
    return options | {"record": points} if has_budget and is_left_open and is_sampled else options


class Comparison(Mapping[str, Result]):
    """The results of `compare`, by name."""

    def __init__(self, problem: Problem | Callable[[Tree], Any], x0: Tree, results: dict[str, Result]) -> None:
        self._problem = as_problem(problem)
        self._results = results
        self._is_stream = isinstance(problem, Stream)
        self._objective = Objective(problem, x0)
        self._start = self._objective.layout.join(self._objective.layout.start)

    def __getitem__(self, name: str) -> Result:
        return self._results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        width = max(len(str(name)) for name in self)
        lines = [f"{'':{width}}  {'value':>16}  {'grad_norm':>9}  {'steps':>9}  {'passes':>8}  status"]
        for name, run in self.items():
            numbers = f"{run.value:16.10g}  {run.grad_norm:9.2e}  {run.steps:9}  {run.history['passes'][-1]:8.6g}"
            lines.append(f"{name!s:{width}}  {numbers}  {run.status}")
        return "\n".join(lines)

    def plot(
        self, x: str = "passes", optimum: float | None = None, ax: Any = None, *, on: str = "gap", **known: Any
    ) -> Any:
        """Draw each gap f(x) − min f on a log scale against "passes", "time" or "step". Returns the axes.

        `optimum` is min f; by default the best run is carried on to find it. A `Stream` has only a running loss,
        which is drawn as it is unless `optimum` is given. A method's bound is dashed where a theorem covers the
        run. Its constants are computed where they hold everywhere; others can be stated as for `theory.bound`,
        as in `plot(L=4.0, D=1.0)`. With `on="gradient"` the curves are the least ‖∇f‖² recorded so far.
        """
        check_axis(x)
        check_measure(on)
        if on == "gradient" and self._is_stream:
            raise ValueError("a Stream has no exact gradient to draw")
        if optimum is None and not self._is_stream:
            recorded = np.concatenate([run.history["value"] for run in self.values()])
            optimum = np.nanmin([self._reference.value, *recorded])
        elif optimum is not None and not (np.ndim(optimum) == 0 and np.isfinite(optimum)):
            raise ValueError(f"optimum must be the least value of the objective, a finite number, not {optimum!r}")

        bounds = {}
        for name, run in self.items():
            if optimum is not None and isinstance(run.method, Method) and self._objective.penalty.smooth:
                facts = self._constants(run, float(optimum)) | known
                try:
                    bounds[name] = self._bound(run, on, facts)
                except NoBound:
                    continue
        return plot_runs({name: run.history for name, run in self.items()}, bounds, x, on, optimum, ax)

    def plot_path(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the path of each run on the objective's contours. Returns the axes."""
        return plot_paths(self, ax)

    def animate(self, path: str | os.PathLike[str]) -> Path:
        """Write a GIF file in which the paths of `plot_path` grow."""
        return animate_paths(self, path)

    @cached_property
    def _reference(self) -> Result:
        """The best run, carried on for as long as it improves."""
        best = min(self.values(), key=lambda run: np.nan_to_num(run.value, nan=np.inf))
        method = LBFGS() if self._objective.penalty.smooth else None
        with warnings.catch_warnings(action="ignore"):
            return minimize(self._problem.stand_in(), best.x, method, steps=_REFERENCE_STEPS, tol=0, progress=False)

    @cached_property
    def _global_constants(self) -> dict[str, float]:
        """What is known for certain. A problem with global constants is convex, so D belongs to them."""
        if self._is_stream:
            return {}
        found = constants(self._problem, self._objective.unflatten(self._start))
        if not found.is_global or found.L == 0:
            return {}
        return {**found, "D": float(np.linalg.norm(self._objective.flatten(self._reference.x) - self._start))}

    def _constants(self, run: Result, optimum: float) -> dict[str, Any]:
        facts: dict[str, Any] = dict(self._global_constants)
        if np.isfinite(first := run.history["value"][0]) and not self._is_stream:
            facts["gap"] = max(first - optimum, 0.0)
        if run.batch_size is not None:
            facts["batch_size"] = run.batch_size
        if isinstance(self._problem, Noisy):
            sigma, scale = self._problem.sigma, np.sqrt(self._objective.size / (run.batch_size or 1))
            facts["sigma"] = (lambda k: scale * sigma(k)) if callable(sigma) else scale * sigma
        elif not self._is_sampled(run):
            facts["sigma"] = 0.0
        return facts

    def _is_sampled(self, run: Result) -> bool:
        return not self._problem.is_exact or (isinstance(self._problem.rows, Table) and run.batch_size is not None)

    def _bound(self, run: Result, on: str, facts: dict[str, Any]) -> np.ndarray:
        if run.method.rule.lr is None:
            raise NoBound("the steps were found by backtracking")
        if self._is_sampled(run) and isinstance(run.method, GD | Nesterov) and "sigma" not in facts:
            raise NoBound("the gradients were not exact, and their noise is unknown")
        if isinstance(self._problem.rows, Table) and self._is_sampled(run) and run.sampling != "replace":
            raise NoBound("the theorems draw rows independently")
        return bound(run.method, run.history["step"], on=on, **facts)
