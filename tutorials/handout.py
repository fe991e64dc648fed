"""Make the folder that a class is given: `python -m tutorials.handout out/handout`.

It holds the lessons as notebooks, the blank exercises and the graders, and no solutions.
"""

import argparse
import shutil
import subprocess
import tempfile
from pathlib import Path

import jupytext

from tutorials.grading import ROOT, Mistake, expect, grade, lessons
from tutorials.notebooks import notebook
from tutorials.sealing import seal

TOOLS = ["__init__.py", "check.py", "gradebook.py", "grading.py", "hand_ins.py", "marking.py", "own_work.py"]
README = """\
# A course on automatic differentiation and stochastic optimization

You need Python 3.11 or later, Jupyter, and minigrad with its extra `plot`: in a clone of minigrad, run
`pip install ".[plot]" notebook`.

Read and run a lesson. Its notebook ends with exercises, and a cell that grades them. If you prefer an editor, the same
exercises are in a Python file, which you grade from this folder:

```sh
jupyter notebook tutorials/lessons
python -m tutorials.check 01
```

The grader says what is wrong, and gives a hint. It skips what is under `if __name__ == "__main__":`, so put your own
experiments there. Hand in your notebooks or Python files, singly or in one `.zip` file.

| Lesson | Exercises |
|---|---|
"""


def committed(lesson: str) -> str | None:
    """The lesson's exercises as git last recorded them, if it has."""
    if not shutil.which("git"):
        return None
    shown = subprocess.run(["git", "show", f"HEAD:./exercises/{lesson}"], cwd=ROOT, capture_output=True)
    return shown.stdout.decode("utf-8") if shown.returncode == 0 else None


def blank(lesson: str) -> str:
    """The exercises to hand out. A checkout may hold its owner's answers, so the committed file comes first."""
    own = (ROOT / "exercises" / lesson).read_text(encoding="utf-8")
    text = committed(lesson) or own
    if text != own:
        print(f"exercises/{lesson} has changes. The handout gets the committed file.")
    return text


def add_lesson(lesson: str, course: Path) -> str:
    """Write one lesson's notebook, exercises and grader, try them out, and return its row of the README."""
    text = blank(lesson)
    book, name = notebook(lesson, text), Path(lesson).with_suffix(".ipynb")
    jupytext.write(book, course / "lessons" / name)

    exercises, graders = course / "exercises" / lesson, course / "graders"
    exercises.write_text(text, encoding="utf-8")
    seal(lesson, graders)
    for verdict in grade(lesson, exercises, graders):
        expect(not verdict.started, f"`{verdict.exercise.name}` in exercises/{lesson} is not blank.")
    for verdict in grade(lesson, ROOT / "solutions" / lesson, graders):
        expect(not verdict.problem, f"The handout's grader rejects solutions/{lesson}: {verdict.problem}")

    title = book.cells[0].source.splitlines()[0].lstrip("# ")
    return f"| [{title}](tutorials/lessons/{name}) | [{lesson}](tutorials/exercises/{lesson}) |\n"


def build(folder: Path, chosen: list[str]) -> None:
    """Write the handout of these lessons to a new folder, whole or not at all."""
    with tempfile.TemporaryDirectory() as scratch:
        course = Path(scratch, "handout", "tutorials")
        for part in ("lessons", "exercises", "graders"):
            (course / part).mkdir(parents=True)
        for tool in TOOLS:
            shutil.copy(ROOT / tool, course)
        rows = [add_lesson(lesson, course) for lesson in chosen]
        (course.parent / "README.md").write_text(README + "".join(rows), encoding="utf-8")
        shutil.copytree(course.parent, folder)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tutorials.handout", description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write it; must not exist yet")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists already")
    try:
        build(folder, list(lessons().values()))
    except Mistake as mistake:
        raise SystemExit(f"No handout was made. {mistake}") from None
    print(f"The handout is in {folder}")


if __name__ == "__main__":
    main()
