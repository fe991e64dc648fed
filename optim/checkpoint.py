"""Saving a run, and making sure that what is resumed is the same run."""

import os
import time
import warnings
import zlib
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.extend import flatten
from optim.checks import as_plain, is_sparse
from optim.leaves import Layout, to_numpy
from optim.objective import Objective
from optim.plan import Plan
from optim.problems import Batch, Equation, Problem, Stream

KIND = "optim checkpoint"
INTERVAL = 3.0  # seconds between saves, unless saving is so slow that this would cost over 5% of the run


class Checkpoint:
    """A file that holds a run's snapshot, beside a description of the call that it belongs to."""

    def __init__(self, path: Any, objective: Objective, plan: Plan, head: Batch, settings: dict[str, Any]) -> None:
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
        self.loss = self.problem.probe(partial(_probe, objective.layout, head))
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
        different = [name for name, now in self._call(steps).items() if not _same(now, saved["call"].get(name))]
        if not different and not _same(self.loss, saved["loss"], rtol=1e-5):
            different = ["loss"]
        if different:
            raise ValueError(
                f"the checkpoint {self.path} belongs to a run with another {' and '.join(different)}; "
                "repeat that call to resume it, or choose another path to start afresh"
            )
        if steps > self.plan.steps:
            raise ValueError(f"the checkpoint {self.path} is at step {steps}, past the budget of {self.plan.steps}")
        return saved["snapshot"]

    def save(self, snapshot: dict[str, Any], steps: int, essential: bool = False) -> None:
        """Write atomically. Unless the save is `essential`, a failure costs a warning and not the run."""
        began = time.monotonic()
        try:
            contents = {"kind": KIND, "steps": steps, "call": self._call(steps), "loss": self.loss}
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
    nearby = start + 0.25 * (1 + abs(start)) * np.cos(np.arange(layout.size))  # at 0, many losses agree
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


def _same(a: Any, b: Any, rtol: float = 1e-12) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key], rtol) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(_same(x, y, rtol) for x, y in zip(a, b))
    if isinstance(a, np.ndarray):
        is_array = isinstance(b, np.ndarray | np.generic)
        return is_array and a.shape == b.shape and np.allclose(a, b, rtol, atol=0, equal_nan=True)
    return type(a) is type(b) and a == b
