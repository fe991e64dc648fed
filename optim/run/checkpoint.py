"""Saving a run, and resuming it. docs/reference/files.md states what the file holds."""

import math
import os
import time
import warnings
from contextlib import suppress
from typing import Any

import numpy as np

import minigrad as mg
from optim.data.rows import Streamed
from optim.leaves import Leaves
from optim.run.base import Point, Run
from optim.run.fingerprint import Fingerprint
from optim.run.history import History
from optim.run.states import FORMAT, check_format

KIND = "optim checkpoint"
INTERVAL = 3.0  # seconds between saves, unless saving is so slow that this would cost more than
SAVING_SHARE = 0.05  # of the run


class Checkpoint:
    """A file that holds a run and its history, beside the fingerprint of their call. With no path, it does nothing."""

    def __init__(self, path: str | os.PathLike[str] | None, history: History, state: dict[str, Any] | None) -> None:
        self.run = history.run
        self.history = history
        self.due = math.inf if path is None else 0.0
        self.path = None if path is None else os.fspath(path)
        if self.path is not None:
            self.fingerprint = Fingerprint(self.run, history.observers, state)
            if os.path.exists(self.path):
                self._resume(mg.load(self.path))
            self.save(essential=True)  # a path that cannot be written is found out before any work

    def _resume(self, saved: object) -> None:
        """A checkpoint of anything else is refused, and left alone."""
        if not isinstance(saved, dict) or saved.get("kind") != KIND:
            raise ValueError(f"{self.path} is not a checkpoint; choose another path")
        if check_format(saved, f"the checkpoint {self.path}") == 1:
            saved = _from_format_1(saved)
            if self.run.objective.layout.limits:
                _forget_outside(saved, self.run)
        run, history, steps = self.run, self.history, saved["steps"]
        if different := self.fingerprint.differences(saved):
            raise ValueError(
                f"the checkpoint {self.path} belongs to a run with another {' and '.join(different)}; "
                "repeat that call to resume it, with whatever its callback had changed, or choose another path"
            )
        if steps > run.plan.steps:
            raise ValueError(f"the checkpoint {self.path} is at step {steps}, past the budget of {run.plan.steps}")
        run.steps, run.seconds, kept = steps, saved["seconds"], saved["history"]
        run.restore(saved["run"])
        history.rows, history.latest = kept["rows"], kept["latest"]
        history.offered, history.stride = kept["offered"], kept["stride"]
        history.best_score, history.waited = kept["best_score"], kept["waited"]
        first, history.finite, history.best = (p and _as_point(run, *p) for p in kept["points"])
        history.first = first and first._replace(is_exact=True)  # the start of a run that is saved has had its pass
        # A running loss cannot be measured again.
        if history.finite and history.is_current() and run.plan.has_running_loss:
            run.measured = steps, history.finite

    def save(self, essential: bool = False) -> None:
        """Write atomically. Unless the save is `essential`, a failure costs a warning and not the run."""
        run, history, began = self.run, self.history, time.monotonic()
        if self.path is None or run.is_torn or run.source.is_cut_short or not run.is_finite():
            return
        kept: dict[str, Any] = {"rows": history.rows, "offered": history.offered, "stride": history.stride}
        kept |= {"latest": history.latest, "best_score": history.best_score, "waited": history.waited}
        kept["points"] = [
            p and [p.x, p.value, p.grad_norm, p.cells] for p in (history.first, history.finite, history.best)
        ]
        contents = {"kind": KIND, "format": FORMAT, "steps": run.steps, "seconds": run.seconds}
        try:
            mg.save(
                self.path,
                contents | self.fingerprint.at(run.steps, run.answer()) | {"run": run.snapshot(), "history": kept},
            )
        except OSError as error:
            if essential:
                raise
            warnings.warn(f"step {run.steps} was not saved, so {self.path} is out of date: {error}", RuntimeWarning, 2)
        now = time.monotonic()
        self.due = now + max(INTERVAL, (now - began) / SAVING_SHARE)

    def save_if_due(self) -> None:
        if time.monotonic() > self.due:
            self.save()

    def save_after_error(self) -> None:
        with suppress(Exception):  # the first error is the one to report
            self.save()


def _as_point(run: Run, x: np.ndarray, value: float, grad_norm: float, cells: Leaves | None = None) -> Point:
    """A saved point without a gradient may have the mean loss of some steps for its value."""
    if not math.isnan(grad_norm):
        return Point(x, value, grad_norm, cells)
    is_stream = isinstance(run.objective.problem.rows, Streamed)
    return Point(x, value, grad_norm, cells, has_gradient=False, is_exact=is_stream)


def _from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    old = saved["snapshot"]
    history = old | dict(zip(("rows", "offered", "stride"), old["history"]))
    run = old["run"] | {"arrays": old["run"].get("buffers")}  # without names, in their order
    return saved | {"seconds": old["seconds"], "run": run, "history": history}


def _forget_outside(saved: dict[str, Any], run: Run) -> None:
    """Format 1 knew a loss by values outside its `Box`, and had another default method, from whose x ours goes on."""
    del saved["loss"]
    is_default = not run.plan.has_method and saved["call"]["method"]["class"] == "Backtracking"
    for name in ["validation", "validation loss", *["method"] * is_default]:
        saved["call"].pop(name, None)
