"""Saving a run, and making sure that what is resumed is the same run."""

import os
import time
import warnings
import zlib
from dataclasses import fields, is_dataclass
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.extend import flatten
from optim.data.checks import as_plain, is_sparse
from optim.leaves import Layout, to_numpy
from optim.problems.base import Batch, Equation, Problem, Stream
from optim.problems.objective import Objective
from optim.run.plan import Plan
from optim.run.step import DrawnRows

KIND = "optim checkpoint"
INTERVAL = 3.0  # seconds between saves, unless saving is so slow that this would cost over 5% of the run


class Checkpoint:
    """A file that holds a run's snapshot, beside a description of the call that it belongs to."""

    def __init__(
        self,
        path: Any,
        objective: Objective,
        validation: Objective | None,
        plan: Plan,
        head: Batch,
        settings: dict[str, Any],
    ) -> None:
        self.path = os.fspath(path)
        self.plan, self.problem = plan, objective.problem
        self.exact = {
            "kind of problem": type(self.problem).__name__,
            "data": _checksum([head]) if isinstance(self.problem, Stream) else _checksum_of_rows(self.problem),
            "penalty": _describe(self.problem.penalty, []),
            "starting point": [list(objective.layout.structure.paths), _checksum([objective.layout.start])],
            "seed": plan.seed,
            "batch size": plan.batch_size,
            "sampling": plan.sampling,
        } | {name: _describe(value, []) for name, value in settings.items()}
        self.layout, self.head = objective.layout, head
        start = self.layout.join(self.layout.start)
        self.exact["validation"] = validation and _describe(validation.value(start), [])
        self.exact["validation data"] = validation and _checksum_of_rows(validation.problem)
        self.exact["validation loss"] = validation and validation.problem.probe(partial(_probe, self.layout, ()))
        self.due = 0.0

    def _call(self, steps: int) -> dict[str, Any]:
        """Schedules are known by their values at some of the steps taken, since functions cannot be compared."""
        ks = sorted({int(k) for k in np.geomspace(1, steps, 24) - 1}) if steps else []
        sigma = getattr(self.problem, "sigma", None)
        noise = np.array([sigma(k) for k in ks]) if callable(sigma) else sigma
        return self.exact | {"method": _describe(self.plan.method, ks), "noise": _describe(noise, ks)}

    def load(self) -> dict[str, Any] | None:
        """The saved run, or None if there is none yet. A checkpoint of anything else is refused and left alone."""
        if not os.path.exists(self.path):
            return None
        saved = mg.load(self.path)
        if not isinstance(saved, dict) or saved.get("kind") != KIND:
            raise ValueError(f"{self.path} is not a checkpoint; choose another path")
        steps = saved["steps"]
        call = self._call(steps)
        different = [name for name, was in saved["call"].items() if not _same(call.get(name), was)]
        if not different and not self._has_loss(saved):
            different = ["loss"]
        if different:
            raise ValueError(
                f"the checkpoint {self.path} belongs to a run with another {' and '.join(different)}; "
                "repeat that call to resume it, with whatever its callback had changed, or choose another path"
            )
        if steps > self.plan.steps:
            raise ValueError(f"the checkpoint {self.path} is at step {steps}, past the budget of {self.plan.steps}")
        return saved["snapshot"]

    def _has_loss(self, saved: dict[str, Any]) -> bool:
        if not _same(self.problem.probe(partial(_probe, self.layout, self.head)), saved["loss"], rtol=1e-5):
            return False
        if saved["loss"] is None or "witness" not in saved:
            return True
        x, was = saved["witness"]
        now, first = self._witness(x), self._witness(self.layout.join(self.layout.start))
        # Near an optimum the gradient is all rounding, which another machine would not repeat.
        rounding = 100 * self.layout.eps * np.nan_to_num(np.abs(first[[0, 1, 1]]))
        return bool(np.allclose(now, was, rtol=1e-5, atol=rounding, equal_nan=True))

    def _witness(self, v: np.ndarray) -> np.ndarray:
        return self.problem.probe(partial(_witness, self.layout, self.head, v))

    def save(self, snapshot: dict[str, Any], steps: int, x: np.ndarray, essential: bool = False) -> None:
        """Write atomically. Unless the save is `essential`, a failure costs a warning and not the run."""
        began = time.monotonic()
        try:
            contents = {"kind": KIND, "steps": steps, "call": self._call(steps), "witness": [x, self._witness(x)]}
            contents["loss"] = self.problem.probe(partial(_probe, self.layout, self.head))
            mg.save(self.path, contents | {"snapshot": snapshot})
        except OSError as error:
            if essential:
                raise
            warnings.warn(f"step {steps} was not saved, so {self.path} is out of date: {error}", RuntimeWarning, 2)
        now = time.monotonic()
        self.due = now + max(INTERVAL, 20 * (now - began))


def _checksum(blocks: Any) -> int:
    crc = 0
    for block in blocks:
        for array in block:
            crc = zlib.crc32(f"{array.dtype}{array.shape}".encode(), crc)
            for part in (array.indptr, array.indices, array.data) if is_sparse(array) else (array,):
                crc = zlib.crc32(as_plain(part).reshape(-1).view(np.uint8).data, crc)
    return crc


def _checksum_of_rows(problem: Problem) -> int:
    """Where chunks are cut counts too, since that changes the rounding of a sum."""
    return problem.fold(lambda part: _checksum(part.blocks()), lambda crc, more: zlib.crc32(more.to_bytes(4), crc))


def _describe(thing: Any, ks: list[int]) -> Any:
    """A method or a penalty in terms that a file can hold."""
    if thing is None or isinstance(thing, str | bool):
        return thing
    if isinstance(thing, int | float | np.number | np.ndarray | mg.Tensor):
        return to_numpy(thing).astype(np.float64)
    if isinstance(thing, tuple | list):
        return [_describe(part, ks) for part in thing]
    if isinstance(thing, dict):
        return {str(name): _describe(part, ks) for name, part in thing.items()}
    if callable(thing):
        return "a function"
    parts = (
        {f.name: getattr(thing, f.name) for f in fields(thing)}
        if is_dataclass(thing)
        else getattr(thing, "__dict__", {})
    )
    if callable(lr := parts.get("lr")):
        parts = parts | {"lr": np.array([lr(k) for k in ks])}
    return {"class": type(thing).__name__, "fields": _describe(parts, ks)}


def _probe(layout: Layout, head: Batch, problem: Problem) -> list[Any] | None:
    """A loss is known by what it returns on the first rows, at and near x0. None if it draws random numbers."""
    start = layout.join(layout.start)
    nearby = layout.nearby(start)
    rows = head if isinstance(problem, Stream) else next(problem.blocks(1024))

    def output(v: np.ndarray) -> list[np.ndarray] | None:
        x = layout.structure.build(map(mg.Tensor, layout.split(v)))
        try:
            with np.errstate(all="ignore"), mg.no_grad():
                returned = problem.loss(x, *rows) if isinstance(problem, Equation) else problem.total(x, rows)
        except (ValueError, ArithmeticError):  # outside the domain; at x0 the run itself will report that
            return None
        return [to_numpy(leaf) for leaf in flatten(returned)[0]]

    first, second = ([output(start), output(nearby)] for _ in range(2))
    return first if _same(first, second) else None


def _witness(layout: Layout, head: Batch, v: np.ndarray, problem: Problem) -> np.ndarray:
    """The loss of the first rows at v, with the length of its gradient and one projection of it."""
    value, grad = 0.0, np.zeros(layout.size)
    try:
        with np.errstate(all="ignore"), mg.no_grad():
            for rows in [head] if isinstance(problem, Stream) else islice(problem.blocks(1024), 16):
                drawn = DrawnRows(SimpleNamespace(problem=problem, layout=layout), rows)  # type: ignore[arg-type]
                grad += layout.join(drawn.gradient([mg.Tensor(leaf) for leaf in layout.split(v)]))
                value += float(to_numpy(drawn.seen[0]).sum())
    except (ValueError, ArithmeticError):
        return np.full(3, np.nan)
    return np.array([value, np.linalg.norm(grad), grad @ np.cos(np.arange(layout.size)) / np.sqrt(layout.size)])


def _same(a: Any, b: Any, rtol: float = 1e-12) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key], rtol) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(_same(x, y, rtol) for x, y in zip(a, b))
    if isinstance(a, np.ndarray):
        is_array = isinstance(b, np.ndarray | np.generic)
        return is_array and a.shape == b.shape and np.allclose(a, b, rtol, atol=0, equal_nan=True)
    return type(a) is type(b) and a == b
