"""Run a lesson or an example, and keep what each of its cells prints and draws.

The tests record the lessons as they run them, and the site shows the recordings, so that one run serves both.
"""

import ast
import contextlib
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import types
from dataclasses import asdict, dataclass, field
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
PACKAGES = ("minigrad", "optim", "models")


@dataclass
class Cell:
    """A cell of a script in the percent format. A script without marks is one cell of code."""

    source: str
    line: int
    is_prose: bool
    printed: str = ""
    figures: list[str] = field(default_factory=list)


@dataclass
class Recording:
    """A finished run. The paths of the figures start from `folder`."""

    folder: Path
    cells: list[Cell]
    stderr: str


def cells(script: Path) -> list[Cell]:
    found = [Cell("", 1, False)]
    for number, line in enumerate(script.read_text(encoding="utf-8").splitlines(True), start=1):
        if re.match(r"# %%(\s|$)", line):
            found.append(Cell("", number + 1, "[markdown]" in line))
        else:
            found[-1].source += line
    return [cell for cell in found if cell.source.strip()]


def record(script: Path, shelf: Path) -> Recording:
    """Run the script in an empty folder under `shelf`. If it fails, raise RuntimeError with its traceback."""
    folder = _folder(script, shelf)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    environment = {**os.environ, "PYTHONPATH": str(CHECKOUT), "MPLBACKEND": "Agg"}
    command = [sys.executable, "-m", "tutorials.recording", script.resolve()]
    version = _version(script)
    run = subprocess.run(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(f"{script} failed:\n{run.stderr}")
    (folder / "stderr.txt").write_text(run.stderr, encoding="utf-8")
    (folder / "version.txt").write_text(version)
    return _read(folder)


def find(script: Path, shelf: Path) -> Recording | None:
    """The script's recording, unless it has none or the script or the packages have changed since."""
    folder = _folder(script, shelf)
    version = folder / "version.txt"
    return _read(folder) if version.exists() and version.read_text() == _version(script) else None


def _folder(script: Path, shelf: Path) -> Path:
    return shelf.resolve() / script.parent.name / script.stem


def _version(script: Path) -> str:
    sources = [script, *sorted(path for package in PACKAGES for path in (CHECKOUT / package).rglob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _read(folder: Path) -> Recording:
    done = [Cell(**cell) for cell in json.loads((folder / "cells.json").read_text())]
    return Recording(folder, done, (folder / "stderr.txt").read_text(encoding="utf-8"))


def _pictures() -> dict[str, int]:
    paths = (path for path in Path().rglob("*") if path.suffix in (".png", ".svg", ".gif", ".jpg", ".html"))
    return {path.as_posix(): path.stat().st_mtime_ns for path in paths}


def _play(script: Path) -> None:
    """Run the cells as `python script` would, and write what they did to cells.json."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = str(script)
    sys.argv, sys.path[0] = [str(script)], str(script.parent)
    log, done = Path("cells.json").resolve(), cells(script)
    for cell in done:
        code = compile(ast.increment_lineno(ast.parse(cell.source), cell.line - 1), script, "exec")
        before = _pictures()
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                exec(code, vars(main))
            except SystemExit as stop:
                if stop.code:
                    raise
        after = _pictures()
        cell.printed = printed.getvalue()
        cell.figures = sorted((name for name in after if after[name] != before.get(name)), key=after.__getitem__)
    log.write_text(json.dumps([asdict(cell) for cell in done]))


if __name__ == "__main__":
    _play(Path(sys.argv[1]))
