"""Steps are taken in pieces, so that Ctrl-C is heard, checkpoints are saved and a progress bar moves."""

import sys
import time
from typing import Any

from optim.run.history import History

PIECE_SECONDS = 0.1  # a compiled loop cannot see Ctrl-C, so it comes back this often


class Pace:
    """Sizes the pieces by the clock. A run gives the same bits however it is cut."""

    def __init__(self, history: History, progress: bool | None) -> None:
        self.run, self.history, self.progress = history.run, history, progress
        self.piece, self.began = 1, time.monotonic()
        self.bar: Any = None

    def advance(self, stop: float) -> None:
        """Take one piece of the steps up to `stop`."""
        run, before, start = self.run, self.run.steps, time.monotonic()
        run.advance(int(min(self.piece, stop - run.steps)))
        now = time.monotonic()
        run.seconds += now - start
        affordable = (run.steps - before) * PIECE_SECONDS / max(now - start, 1e-6)
        self.piece = max(int(min(affordable, 256 * self.piece, 2**30)), 1)
        if self.progress or (self.progress is None and now - self.began > 2 and _has_audience()):
            self._show()

    def _show(self) -> None:
        if self.bar is None:
            from tqdm.auto import tqdm

            total = self.run.plan.steps if self.run.plan.has_budget else None
            self.bar = tqdm(
                total=total, initial=self.run.steps, unit="step", unit_scale=True, leave=bool(self.progress)
            )
        if self.history.latest:
            self.bar.set_postfix(value=f"{self.history.latest['value']:.4g}", refresh=False)
        self.bar.update(self.run.steps - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def _has_audience() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
