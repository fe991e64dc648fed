"""Steps are taken in short stretches, so that Ctrl-C is heard, checkpoints are saved and a progress bar moves."""

import sys
import time
from typing import TYPE_CHECKING

from optim.run.history import History

if TYPE_CHECKING:
    from tqdm.auto import tqdm

STRETCH_SECONDS = 0.1  # Ctrl-C waits for the end of a stretch of compiled steps
MOST_GROWTH = 256  # from one stretch to the next
QUIET_SECONDS = 2  # before a bar appears that nobody asked for


class Progress:
    """Sizes the stretches by the clock. A run gives the same bits however it is cut."""

    bar: "tqdm | None" = None

    def __init__(self, history: History, shows_bar: bool | None, step_seconds: float) -> None:
        self.run = history.run
        self.history = history
        self.shows_bar = shows_bar
        self.stretch = max(int(STRETCH_SECONDS / step_seconds), 1)
        self.began = time.monotonic()

    def advance(self, stop: float) -> None:
        """Take one stretch of the steps up to `stop`."""
        run = self.run
        before = run.steps
        start = time.monotonic()
        run.advance(int(min(self.stretch, stop - before)))
        now = time.monotonic()
        run.seconds += now - start
        affordable = (run.steps - before) * STRETCH_SECONDS / max(now - start, 1e-6)
        self.stretch = max(int(min(affordable, MOST_GROWTH * self.stretch, 2**30)), 1)
        if self.shows_bar or (self.shows_bar is None and now - self.began > QUIET_SECONDS and _has_audience()):
            self._show()

    def _show(self) -> None:
        run = self.run
        if self.bar is None:
            from tqdm.auto import tqdm

            total = run.plan.steps if run.plan.has_budget else None
            self.bar = tqdm(total=total, initial=run.steps, unit="step", unit_scale=True, leave=bool(self.shows_bar))
        if self.history.latest and self.history.latest["step"]:
            self.bar.set_postfix(value=f"{self.history.latest['value']:.4g}", refresh=False)
        self.bar.update(run.steps - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def _has_audience() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
