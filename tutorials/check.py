"""Grade exercises: `python -m tutorials.check 03` for one lesson, or with no number for all of them.

With `--dir`, it marks a folder of hand-ins.
"""

import argparse
import os
import sys
import textwrap
from pathlib import Path

from tutorials import marking
from tutorials.grading import ROOT, Mistake, exercises, grade, lessons


def report(lesson: str, path: Path) -> bool:
    """Grade the file at `path`, print how each exercise went, and return whether all passed."""
    print(os.path.relpath(path) if path.is_relative_to(Path.cwd()) else path)
    try:
        verdicts = grade(lesson, path)
    except Mistake as mistake:
        print(textwrap.indent(str(mistake), "  "), end="\n\n")
        return False
    for verdict in verdicts:
        if verdict.problem is None:
            print(f"  pass   {verdict.exercise.name}")
            continue
        print(f"  {'WRONG' if verdict.started else 'to do'}  {verdict.exercise.name}")
        for line in [*verdict.problem.splitlines(), f"Hint: {verdict.exercise.hint}"]:
            print(textwrap.fill(line, width=100, initial_indent=" " * 9, subsequent_indent=" " * 9))
    passed = sum(verdict.problem is None for verdict in verdicts)
    print(f"  {passed} of {len(verdicts)} passed\n")
    return passed == len(verdicts)


def report_class(lesson: str, folder: Path, timeout: float, table: Path | None) -> bool:
    """Mark each hand-in, print a line for it, write the table if one is asked for, and return whether all passed."""
    names = [item.name for item in exercises(lesson)]
    files, others = marking.hand_ins(folder, lesson)
    for name in others:
        print(f"not marked, as it is no Python file for this lesson: {marking.printable(name)}")
    marks = {}
    for name in files:
        marks[name], notes = marking.mark(lesson, folder / name, timeout)
        line = f"{sum(marks[name].values())} of {len(names)}  {name}" + "".join(f"  ({note})" for note in notes)
        print(marking.printable(line), flush=True)
    if table:
        marking.write_table(table, names, marks)
    return all(all(row.values()) for row in marks.values())


def main(argv: list[str] | None = None) -> int:
    """Run the command line, and return its exit status: 0 only if every exercise passed."""
    parser = argparse.ArgumentParser(prog="python -m tutorials.check", description="Grade a lesson's exercises.")
    parser.add_argument("lesson", nargs="*", help="a lesson's number, such as 03 (default: every lesson)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--solutions", action="store_true", help="grade our solutions instead of your answers")
    source.add_argument("--file", type=Path, help="grade this file instead of the one in tutorials/exercises")
    source.add_argument("--dir", type=Path, help="mark every .py file under this folder; this is no sandbox")
    parser.add_argument("--timeout", type=float, help="with --dir: the seconds that each file may take (default: 60)")
    parser.add_argument("--csv", type=Path, help="with --dir: write the marks to this file")
    options = parser.parse_args(argv)

    known = lessons()
    chosen = []
    for word in options.lesson or known:
        number = Path(word).stem.split("_")[0].zfill(2)  # 3, 03 and 03_networks.py name the same lesson
        if number not in known:
            parser.error(f"there is no lesson {word!r}; choose from {', '.join(known)}")
        chosen.append(known[number])
    if (options.file or options.dir) and len(chosen) != 1:
        parser.error("--file and --dir need the number of exactly one lesson")
    if options.solutions and not (ROOT / "solutions").is_dir():
        parser.error("this copy of the course has no solutions")

    if options.dir:
        timeout = 60 if options.timeout is None else options.timeout
        if not timeout > 0:
            parser.error("--timeout must be a positive number of seconds")
        if not options.dir.is_dir() or not marking.hand_ins(options.dir, chosen[0])[0]:
            parser.error(f"{options.dir} is not a folder with .py files for this lesson")
        if options.csv:
            try:
                options.csv.open("a").close()  # find out before the marking, and keep any earlier marks until after it
            except OSError as error:
                parser.error(f"cannot write {options.csv}: {error.strerror}")
        return 0 if report_class(chosen[0], options.dir, timeout, options.csv) else 1
    if options.csv or options.timeout is not None:
        parser.error("--csv and --timeout need --dir")

    folder = ROOT / ("solutions" if options.solutions else "exercises")
    passed = [report(lesson, options.file or folder / lesson) for lesson in chosen]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
