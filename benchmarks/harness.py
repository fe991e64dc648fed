"""How a race is run: same answer first, then interleaved rounds, then ratios."""

from __future__ import annotations

import gc
import importlib.util
import multiprocessing
import os
import statistics
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from typing import Any

OURS = "minigrad"
MODULES = {"PyTorch": "torch", "scikit-learn": "sklearn"}  # the others go by their names
SETTLE = 0.25  # seconds between runs: the last library's worker threads spin for a while before they sleep
# With this flag XLA compiles a loop as one function, which is quicker for a small loop and slower for a large one.
SMALL_LOOPS = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=10000000"


@dataclass
class Race:
    """`entrants` maps a name to a function that sets up, and returns the function to time."""

    title: str
    entrants: dict[str, Callable[[], Callable[[], Any]]]
    check: Callable[[dict[str, Any]], None]  # raises unless the entrants' answers agree
    targets: dict[str, float] = field(default_factory=dict)  # the ratio that we aim at, by peer
    units: int | dict[str, int] = 1  # steps, ops or epochs in a run, by entrant if they differ; times are for one
    rounds: int = 9
    kind: str = ""  # of model; the races of the nine kinds are summed up together
    multiplications: float = 0  # in a unit, for the rate of arithmetic


def installed(entrant: str) -> bool:
    library = entrant.split()[0]
    return entrant == OURS or importlib.util.find_spec(MODULES.get(library, library.lower())) is not None


def _set_flag() -> None:
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {SMALL_LOOPS}"


@cache
def _flagged_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_flag)


def with_flag(run: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    """`run(*args)` in a process where JAX has SMALL_LOOPS, since it reads its flags once. `run` caches its set-up."""
    return lambda: _flagged_process().submit(run, *args).result()


def seconds(run: Callable[[], Any]) -> float:
    gc.collect()
    time.sleep(SETTLE)
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def peak_bytes(run: Callable[[], Any]) -> int:
    """The most that Python and NumPy hold during a call, beyond what they held before. Our kernels allocate nothing."""
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def run_race(race: Race) -> dict[str, Any]:
    runs = {name: set_up() for name, set_up in race.entrants.items() if installed(name)}
    race.check({name: run() for name, run in runs.items()})  # this is also the warm-up
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(race.rounds):
        for name, run in runs.items():
            times[name].append(seconds(run) / (race.units if isinstance(race.units, int) else race.units[name]))
    peers = {}
    for name in list(runs)[1:]:
        ratios = [theirs / ours for theirs, ours in zip(times[name], times[OURS])]
        peers[name] = {
            "seconds": statistics.median(times[name]),
            "ratio": statistics.median(ratios),
            "spread": (min(ratios), max(ratios)),
            "target": race.targets.get(name),
        }
    return {
        "title": race.title,
        "kind": race.kind,
        "multiplications": race.multiplications,
        "seconds": statistics.median(times[OURS]),
        "peak": peak_bytes(runs[OURS]),
        "peers": peers,
        "skipped": [name for name in race.entrants if name not in runs],
    }
