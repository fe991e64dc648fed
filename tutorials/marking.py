"""Mark a class's hand-ins, each in a process of its own, so that a file that hangs or crashes harms no other.

This guards against accidents. It is no sandbox: a hand-in can do whatever its marker can.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tutorials.grading import ROOT, Mistake, Verdict, exercises, judge, load

MOST_LETTERS = 2000  # of what is said about one exercise, which may quote the hand-in's own error


def mark(lesson: str, path: Path, timeout: float) -> tuple[list[Verdict], list[str]]:
    """How each exercise of the file went within `timeout` seconds in all, and notes on what cut it short."""
    items = {item.name: item for item in exercises(lesson)}
    verdicts = {name: Verdict(item, "The grader could not finish this exercise.") for name, item in items.items()}
    waiting, notes = list(items), []
    while waiting:
        events, status, seconds = _attempt(lesson, path, waiting, timeout)
        timeout -= seconds
        verdicts |= {name: Verdict(items[name], *events[name]) for name in waiting if name in events}
        waiting = [name for name in waiting if name not in events]
        if not waiting:
            break
        if "did not load" in events:
            notes.append(events["did not load"])
            break
        where = f"in {waiting.pop(0)}" if "has loaded" in events else "while loading"
        notes.append(f"ran out of time {where}" if status is None else f"ended with status {status} {where}")
        if status is None or "has loaded" not in events:
            break
        # The crash costs one exercise: a new process takes up the rest.
    return list(verdicts.values()), notes


def _attempt(lesson: str, path: Path, names: list[str], timeout: float) -> tuple[dict, int | None, float]:
    """Run `_work` in a new process. Return what it logged, its exit status (None if time ran out) and its time."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        log, desk = Path(scratch, "log"), Path(scratch, "desk")
        log.touch()
        desk.mkdir()
        search_path = os.pathsep.join([str(ROOT.parent), *map(os.path.abspath, sys.path)])
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tutorials.marking", lesson, path.absolute(), log, *names],
            cwd=desk,
            env={**os.environ, "PYTHONPATH": search_path, "MPLBACKEND": "Agg"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # so that its children can be ended with it
        )
        status = None
        try:
            while not log.stat().st_size and process.poll() is None:  # our own imports are not on the student's clock
                time.sleep(0.01)
            start = time.monotonic()
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(timeout)
            seconds = time.monotonic() - start
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        events = dict(map(json.loads, log.read_text().split("\n")[:-1]))
    if not events:
        raise RuntimeError(f"The grader did not start. Try `python -m tutorials.check {lesson[:2]}` to see why.")
    return events, status, seconds


def _work(lesson: str, file: str, log: str, *names: str) -> None:
    """Grade the named exercises, and log each event at once, since the next moment may be this process's last."""

    def tell(event: str, value: object = True) -> None:
        with open(log, "a") as lines:
            lines.write(json.dumps([event, value]) + "\n")

    items, path = [item for item in exercises(lesson) if item.name in names], Path(file)
    tell("has started")
    try:
        answers = load(path)
    except Mistake as mistake:
        tell("did not load", f"did not load: {str(mistake).splitlines()[-1]:.200}")
        return
    tell("has loaded")
    for item in items:
        verdict = judge(item, answers)
        tell(item.name, [verdict.problem and verdict.problem[:MOST_LETTERS], verdict.started])


if __name__ == "__main__":
    _work(*sys.argv[1:])
    os._exit(0)  # without waiting for threads or children that the hand-in left running
