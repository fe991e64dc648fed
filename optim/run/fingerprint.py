"""What a call of `minimize` is known by, so that a checkpoint resumes the run that it came from and no other."""

from dataclasses import MISSING, fields, is_dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.extend import flatten
from optim.data.checks import checksum
from optim.data.sources import Batch
from optim.leaves import FIXED, Layout, to_numpy
from optim.problems.base import Problem
from optim.run.base import Run
from optim.run.observers import Observers


class Fingerprint:
    """Functions cannot be compared, so a schedule and a loss are known by their values."""

    def __init__(self, run: Run, observers: Observers, state: dict[str, Any] | None) -> None:
        self.plan, self.problem, self.layout = run.plan, run.objective.problem, run.objective.layout
        self.rows = run.objective.survey.block_rows(self.layout.size, 1024)  # in a block that the loss is tried on
        self.head, self.start = run.source.head(), self.layout.join(self.layout.start)
        validation, cells = observers.validation, list(map(to_numpy, self.layout.cells()))
        self.validation = validation
        self.given = self.problem.fingerprint(self.head) | {"method": run.plan.method}
        self.exact = {
            "data": self.given.pop("data"),
            "kind of problem": _saved_name(self.problem),
            "starting point": [list(self.layout.structure.paths), checksum([self.layout.given + cells])],
            "seed": run.plan.seed,
            "batch size": run.plan.batch_size,
            "sampling": run.plan.sampling,
            "monitor": sorted(map(str, observers.monitor)),
            "use of patience": observers.patience is not None,
            "state": state and _describe({"k": state["k"], "method": state["method"]}, []),
            "validation": validation and _describe(float(validation.value(self.start)), []),
            "validation data": validation and validation.problem.fingerprint(())["data"],
        }

    def at(self, steps: int, x: np.ndarray) -> dict[str, Any]:
        """The entries of a checkpoint that has come to x in so many steps."""
        ks = sorted({int(k) for k in np.geomspace(1, steps, 24) - 1}) if steps else []
        loss = self.problem.probe(partial(_probe, self.layout, self.head, self.rows))
        call, held_out = self.exact | _describe(self.given, ks), self.validation
        call["validation loss"] = held_out and held_out.problem.probe(partial(_probe, held_out.layout, (), self.rows))
        return {"call": call, "rows": self.rows, "loss": loss, "witness": [x, self._slope_at(x)]}

    def differences(self, saved: dict[str, Any]) -> list[str]:
        """In what this call differs from a checkpoint's. A check that lacks its data in the file is skipped."""
        self.rows = saved.get("rows", 1024)
        now = self.at(saved["steps"], self.start)
        if different := [name for name, was in saved["call"].items() if not _same(now["call"].get(name), was)]:
            return different
        is_same = "loss" not in saved or _same(now["loss"], saved["loss"], rtol=1e-5)
        if is_same and saved.get("loss") is not None and "witness" in saved:
            # Near an optimum the gradient is all rounding, which another machine would not repeat.
            rounding = 100 * self.layout.eps * np.nan_to_num(np.abs(now["witness"][1][[0, 1, 1]]))
            x, was = saved["witness"]
            is_same = np.allclose(self._slope_at(x), was, rtol=1e-5, atol=rounding, equal_nan=True)
        return [] if is_same else ["loss"]

    def _slope_at(self, v: np.ndarray) -> np.ndarray:
        return self.problem.probe(partial(_value_and_slope, self.layout, self.head, self.rows, v))


class _Fields(dict[str, Any]):
    """The fields of a method or a penalty. Those that an older file lacks count as having their `defaults`."""

    defaults: dict[str, Any]


def _saved_name(thing: object) -> str:
    """A public class goes by its name, which stays. Any other says what it is `saved_as`."""
    return vars(type(thing)).get("saved_as", type(thing).__name__)


def _describe(thing: object, ks: list[int], name: str = "") -> Any:
    """A method or a penalty in terms that a file can hold. Schedules are evaluated at the steps `ks`."""
    if thing is None or isinstance(thing, str | bool):
        return thing
    if isinstance(thing, int | float | np.number | np.ndarray | mg.Tensor):
        return to_numpy(thing).astype(np.float64)
    if isinstance(thing, tuple | list):
        return [_describe(part, ks) for part in thing]
    if isinstance(thing, dict):
        return {str(key): _describe(part, ks, key) for key, part in thing.items()}
    if callable(thing):
        return np.array([thing(k) for k in ks], np.float64) if name in ("lr", "noise") else "a function"
    declared = fields(thing) if is_dataclass(thing) else ()
    parts = _Fields(_describe({f.name: getattr(thing, f.name) for f in declared} or getattr(thing, "__dict__", {}), ks))
    parts.defaults = {f.name: _describe(f.default, ks) for f in declared if f.default is not MISSING}
    return {"class": _saved_name(thing), "fields": parts}


def _probe(layout: Layout, head: Batch, count: int, problem: Problem) -> list[Any] | None:
    """A loss is known by what it returns on the first rows, at and near x0. None if it has randomness of its own."""
    start, rows = layout.join(layout.start), next(problem.first_blocks(head, count))

    def output(v: np.ndarray) -> list[np.ndarray] | None:
        try:
            with np.errstate(all="ignore"), mg.no_grad(), layout.isolated((0, FIXED)):
                returned = problem.total(layout.build(list(map(mg.Tensor, layout.split(v)))), rows)
        except (ValueError, ArithmeticError):  # outside the domain; at x0 the run itself will report that
            return None
        return [to_numpy(leaf) for leaf in flatten(returned)[0]]

    first, second = ([output(start), output(layout.nearby(start))] for _ in range(2))
    return first if _same(first, second) else None


def _value_and_slope(layout: Layout, head: Batch, count: int, v: np.ndarray, problem: Problem) -> np.ndarray:
    """The loss of the first rows at v, with the length of its gradient and one projection of it."""
    value, grad = 0.0, np.zeros(layout.size)
    try:
        with np.errstate(all="ignore"), mg.no_grad(), layout.isolated((0, FIXED)):
            for rows in islice(problem.first_blocks(head, count), 16):
                seen, g = problem.gradient(layout, list(map(mg.Tensor, layout.split(v))), rows)
                value, grad = value + float(to_numpy(seen).sum()), grad + layout.join(g)
    except (ValueError, ArithmeticError):
        return np.full(3, np.nan)
    return np.array([value, np.linalg.norm(grad), grad @ np.cos(np.arange(layout.size)) / np.sqrt(layout.size)])


def _same(a: Any, b: Any, rtol: float = 1e-12) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        b = getattr(a, "defaults", {}) | b
        return a.keys() == b.keys() and all(_same(a[key], b[key], rtol) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(_same(x, y, rtol) for x, y in zip(a, b))
    if isinstance(a, np.ndarray):
        is_array = isinstance(b, np.ndarray | np.generic)
        return is_array and a.shape == b.shape and np.allclose(a, b, rtol, atol=0, equal_nan=True)
    return type(a) is type(b) and a == b
