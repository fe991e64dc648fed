"""What graders are written with, and how a file of answers is graded.

A grader file has one function for each exercise, under the name of the function or class that the reader writes:

    @exercise(hint="What does the chain rule say about a square?")
    def slope(answer):
        for x in (0.0, 1.5, -2.0):
            expect_close(answer(x), 2 * x, f"slope({x})")

A check often has to work out the right answer, which readers should not find in it. Assign that to a name that starts
with `wanted`, in one statement that draws no random numbers, with the help of a function if it is long. The handout's
graders hold only the values of such statements: see `sealing.py`.
"""

import json
import linecache
import re
import runpy
import sys
import textwrap
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import minigrad as mg
from tutorials.own_work import TENSORS, Tools, borrowings, is_from_library

ROOT = Path(__file__).resolve().parent
READER = "answers"  # the name of the module that a file of answers becomes


class Mistake(Exception):
    """What is wrong with an answer, in words for the reader."""


@dataclass(frozen=True)
class Exercise:
    """A check that takes the reader's function or class and raises `Mistake`, and a hint to give if it does."""

    name: str
    check: Callable[[Any], None]
    hint: str
    tools: Tools


@dataclass(frozen=True)
class Verdict:
    """How one exercise went. `problem` is None if it passed."""

    exercise: Exercise
    problem: str | None = None
    started: bool = True


def exercise(hint: str, tools: Tools = TENSORS) -> Callable[[Callable[[Any], None]], Exercise]:
    """Declare the decorated function as the check of the answer that has its name, and that may use these `tools`."""
    return lambda check: Exercise(check.__name__, check, hint, tools)


def expect(ok: Any, problem: str) -> None:
    """Fail the exercise with the message `problem` unless `ok`."""
    if not ok:
        raise Mistake(problem)


def numbers(value: Any, what: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """The reader's number, list, array or Tensor as a float array. `what` names it in messages."""
    expect(value is not None, f"{what} is None. Is a `return` missing?")
    not_numeric = f"{what} should be a number or an array of numbers, not this {type(value).__name__}: {value!r:.80}"
    try:
        array = np.asarray(value.numpy() if isinstance(value, mg.Tensor) else value)
    except (TypeError, ValueError):
        raise Mistake(not_numeric) from None
    expect(array.dtype.kind in "biuf", not_numeric)
    expect(shape is None or array.shape == shape, f"{what} has shape {array.shape}, but should have shape {shape}.")
    return array.astype(float)


def parts(value: Any, count: int, what: str) -> tuple[Any, ...]:
    """The `count` results of a function that returns several."""
    expect(value is not None, f"{what} is None. Is a `return` missing?")
    ok = isinstance(value, tuple | list) and len(value) == count
    expect(ok, f"{what} should be a tuple of {count} results, not this {type(value).__name__}: {value!r:.80}")
    return tuple(value)


def expect_close(got: Any, wanted: Any, what: str, rtol: float = 1e-6, atol: float = 1e-9) -> None:
    """Fail unless `got` has the shape of `wanted` and its values. The message shows the first entry that differs."""
    wanted = np.asarray(wanted, dtype=float)
    got = numbers(got, what, wanted.shape)
    wrong = np.argwhere(~np.isclose(got, wanted, rtol=rtol, atol=atol))
    if len(wrong):
        index = tuple(wrong[0].tolist())
        place = f" at index {list(index)}" if index else ""
        raise Mistake(f"{what} is {got[index]:.8g}{place}, but should be {wanted[index]:.8g}.")


def lessons() -> dict[str, str]:
    """The file name of each lesson that has a grader, by its number."""
    return {path.name[:2]: path.name for path in sorted((ROOT / "graders").glob("[0-9][0-9]_*.py"))}


def exercises(lesson: str, graders: Path = ROOT / "graders") -> list[Exercise]:
    """The exercises of the lesson with this file name, in order."""
    names = runpy.run_path(str(graders / lesson))
    return [value for value in names.values() if isinstance(value, Exercise)]


def grade(lesson: str, path: Path, graders: Path = ROOT / "graders") -> list[Verdict]:
    """Grade the answers in the file at `path`. Raises `Mistake` if that file does not run at all."""
    answers = load(path)
    return [judge(item, answers) for item in exercises(lesson, graders)]


def load(path: Path) -> dict[str, Any]:
    """Run the reader's Python file or notebook, and return what it defines."""
    expect(path.is_file(), f"There is no file {path}.")
    if path.suffix.lower() == ".ipynb":
        return _load_notebook(path)
    try:
        return runpy.run_path(str(path), run_name=READER)
    except SyntaxError as error:
        shown = "".join(traceback.format_exception_only(error)).rstrip()
        raise Mistake(f"Python cannot read your file, so nothing was graded:\n{shown}") from None
    except (Exception, SystemExit) as error:
        raise Mistake(f"Your file stopped while loading, so nothing was graded.\n{_explain(error, READER)}") from None


def answer_cells(path: Path) -> dict[int, str]:
    """A notebook's code cells by their numbers, from its first `%reset` on if it has one."""
    try:
        cells = enumerate(json.loads(path.read_bytes())["cells"], start=1)
        code = {number: "".join(cell["source"]) for number, cell in cells if cell["cell_type"] == "code"}
    except (ValueError, KeyError, TypeError):
        raise Mistake("The file is no Jupyter notebook.") from None
    first = min((number for number, source in code.items() if re.search(r"^%reset\b", source, re.MULTILINE)), default=0)
    return {number: source for number, source in code.items() if number >= first}


def _load_notebook(path: Path) -> dict[str, Any]:
    """As in Jupyter, a cell that fails leaves the others to run. Magics and shell commands are passed over."""
    module = sys.modules[READER] = types.ModuleType(READER)
    failures = vars(module)["__failures__"] = []
    for number, source in answer_cells(path).items():
        source = re.sub(r"^( *)(%%?[a-z]|![^=]).*", r"\1pass", source, flags=re.MULTILINE)
        name = f"cell {number} of {path.name}"
        linecache.cache[name] = len(source), None, source.splitlines(True), name  # for the lines in messages
        try:
            exec(compile(source, name, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            failures.append(f"Cell {number} raised {type(error).__name__}: {error}")
    return vars(module)


def judge(item: Exercise, answers: dict[str, Any]) -> Verdict:
    """Grade one exercise of the `answers`, which are the globals of a file or of a notebook."""
    answer, reader = answers.get(item.name), answers["__name__"]
    if not callable(answer):
        missing = f"Your file has no function or class `{item.name}`. Was it renamed?"
        return Verdict(item, "\n".join([missing, *answers.get("__failures__", [])]))
    rule = f"hands the exercise to the library. Use {item.tools.words}."
    if is_from_library(answer):
        return Verdict(item, f"Your answer {rule}")
    with borrowings(item.tools, reader, item.check.__globals__) as lines:
        verdict = _try_out(item, answer, reader)
    return Verdict(item, f"Line {lines[0]} {rule}") if lines else verdict


def explained(verdicts: list[Verdict]) -> list[str]:
    """The lines of a report: how each exercise went, with a hint where it failed, and the count."""
    lines = []
    for verdict in verdicts:
        if verdict.problem is None:
            lines.append(f"  pass   {verdict.exercise.name}")
            continue
        lines.append(f"  {'WRONG' if verdict.started else 'to do'}  {verdict.exercise.name}")
        for line in [*verdict.problem.splitlines(), f"Hint: {verdict.exercise.hint}"]:
            lines += textwrap.wrap(line, width=100, initial_indent=" " * 9, subsequent_indent=" " * 9)
    passed = sum(verdict.problem is None for verdict in verdicts)
    return [*lines, f"  {passed} of {len(verdicts)} passed"]


def _try_out(item: Exercise, answer: Any, reader: str) -> Verdict:
    try:
        with np.errstate(all="ignore"):  # an overflow shows in the message about the wrong value
            item.check(answer)
    except Mistake as mistake:
        return Verdict(item, str(mistake))
    except (Exception, SystemExit) as error:
        lines = _own_lines(error, reader)
        if lines and (lines[-1].line or "").startswith("raise NotImplementedError"):
            return Verdict(item, f"Fill in the blank on line {lines[-1].lineno}.", started=False)
        return Verdict(item, _explain(error, reader))
    return Verdict(item)


def _own_lines(error: BaseException, reader: str) -> list[traceback.FrameSummary]:
    """The part of the traceback that lies in the reader's module."""
    frames = traceback.walk_tb(error.__traceback__)
    return traceback.StackSummary.extract(pair for pair in frames if pair[0].f_globals.get("__name__") == reader)


def _explain(error: BaseException, reader: str) -> str:
    summary = f"{type(error).__name__}: {error}"
    lines = _own_lines(error, reader)
    if lines:
        return f"Line {lines[-1].lineno}, `{lines[-1].line}`, raised {summary}"
    return f"Your answer could not be used. Does it take and return what its docstring says?\n{summary}"
