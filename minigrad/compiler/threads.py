"""Share the pieces of a large loop between cores. Kernels release the GIL, so plain threads will do."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any


@cache
def _helpers(process: int) -> tuple[ThreadPoolExecutor, int]:
    """One pool for each process, since threads do not survive a fork. NUMBA_NUM_THREADS sets its size."""
    from numba import config

    threads = config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    return ThreadPoolExecutor(threads, "minigrad"), threads - 1


def share(run: Callable[[Any], int], pieces: Sequence[Any]) -> int:
    """Run every piece, in this thread and in those that are free. Returns the largest status."""
    pool, helpers = _helpers(os.getpid())
    remaining = iter(pieces)  # each piece goes to whoever asks first
    work = lambda: max(map(run, remaining), default=0)
    jobs = []
    try:
        with suppress(RuntimeError):  # the interpreter is exiting, and starts no more work
            for _ in range(min(helpers, len(pieces) - 1)):
                jobs.append(pool.submit(work))
        status = work()
    finally:  # also on Ctrl-C: the caller may free the memory only when nobody writes to it
        statuses = [job.result() for job in jobs if not job.cancel()]
    return max([status, *statuses])
