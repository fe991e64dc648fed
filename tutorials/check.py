"""Grade exercises: `python -m tutorials.check 03` for one lesson, or with no number for all of them.

With `--dir`, it marks a class's hand-ins.
"""

import argparse
import os
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any

from tutorials import gradebook, hand_ins
from tutorials.grading import ROOT, Mistake, exercises, expect, explained, grade, judge, lessons


def report(lesson: str, path: Path) -> bool:
    """Grade the file at `path`, print how each exercise went, and return whether all passed."""
    print(os.path.relpath(path) if path.is_relative_to(Path.cwd()) else path)
    try:
        verdicts = grade(lesson, path)
    except Mistake as mistake:
        print(textwrap.indent(str(mistake), "  "), end="\n\n")
        return False
    print(*explained(verdicts), sep="\n", end="\n\n")
    return all(verdict.problem is None for verdict in verdicts)


def check(number: str, answers: dict[str, Any]) -> None:
    """Grade a notebook from within, as in `check("03", globals())`."""
    print(*explained([judge(item, answers) for item in exercises(lessons()[number])]), sep="\n")


def report_class(chosen: list[str], source: Path, timeout: float, table: Path | None, feedback: Path | None) -> bool:
    """Mark the hand-ins, write what is asked for, and return whether all passed. A `Mistake` comes before any work."""
    with tempfile.TemporaryDirectory() as scratch:
        files = hand_ins.collect(source, Path(scratch)) if source.exists() else []
        has_work = any(gradebook.lesson_to_mark(file, chosen) for file in files)
        expect(has_work, "it is not a folder with answers to these lessons, nor a .zip file of one")
        try:
            if table:
                table.open("a").close()  # find out now, and keep any earlier marks until the new ones are ready
            if feedback:
                feedback.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Mistake(f"cannot write {error.filename}: {error.strerror}") from None
        results = gradebook.mark_class(files, chosen, timeout)
    students = gradebook.by_student(files, results)
    if table and len(chosen) == 1:
        gradebook.write_marks(table, chosen[0], results)
    elif table:
        gradebook.write_gradebook(table, chosen, students)
    if feedback:
        gradebook.write_feedback(feedback, chosen, files, students)
    return all(result.passed == len(result.verdicts) for result in results)


def main(argv: list[str] | None = None) -> int:
    """Run the command line, and return its exit status: 0 only if every exercise passed."""
    parser = argparse.ArgumentParser(prog="python -m tutorials.check", description="Grade a lesson's exercises.")
    parser.add_argument("lesson", nargs="*", help="a lesson's number, such as 03 (default: every lesson)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--solutions", action="store_true", help="grade our solutions instead of your answers")
    source.add_argument("--file", type=Path, help="grade this .py or .ipynb file instead of the one in exercises/")
    source.add_argument("--dir", type=Path, help="mark the hand-ins in this folder or .zip file; this is no sandbox")
    parser.add_argument("--timeout", type=float, help="with --dir: the seconds that each file may take (default: 60)")
    parser.add_argument("--csv", type=Path, help="with --dir: write the marks to this file")
    parser.add_argument("--feedback", type=Path, help="with --dir: write a report for each student to this folder")
    options = parser.parse_args(argv)

    known = lessons()
    chosen = []
    for word in options.lesson or known:
        number = Path(word).stem.split("_")[0].zfill(2)  # 3, 03 and 03_networks.py name the same lesson
        if number not in known:
            parser.error(f"there is no lesson {word!r}; choose from {', '.join(known)}")
        chosen.append(known[number])
    chosen = list(dict.fromkeys(chosen))
    if options.file and len(chosen) != 1:
        parser.error("--file needs the number of exactly one lesson")
    if options.solutions and not (ROOT / "solutions").is_dir():
        parser.error("this copy of the course has no solutions")

    if options.dir:
        timeout = 60 if options.timeout is None else options.timeout
        if not timeout > 0:
            parser.error("--timeout must be a positive number of seconds")
        try:
            return 0 if report_class(chosen, options.dir, timeout, options.csv, options.feedback) else 1
        except Mistake as mistake:
            parser.error(f"{options.dir} was not marked: {mistake}")
    if options.csv or options.feedback or options.timeout is not None:
        parser.error("--csv, --feedback and --timeout need --dir")

    folder = ROOT / ("solutions" if options.solutions else "exercises")
    passed = [report(lesson, options.file or folder / lesson) for lesson in chosen]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
