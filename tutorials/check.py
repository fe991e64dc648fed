"""Grade exercises: `python -m tutorials.check 03` for one lesson, or with no number for all of them."""

import argparse
import os
import sys
import textwrap
from pathlib import Path

from tutorials.grading import ROOT, Mistake, grade, lessons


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


def main(argv: list[str] | None = None) -> int:
    """Run the command line, and return its exit status: 0 only if every exercise passed."""
    parser = argparse.ArgumentParser(prog="python -m tutorials.check", description="Grade a lesson's exercises.")
    parser.add_argument("lesson", nargs="*", help="a lesson's number, such as 03 (default: every lesson)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--solutions", action="store_true", help="grade our solutions instead of your answers")
    source.add_argument("--file", type=Path, help="grade this file instead of the one in tutorials/exercises")
    options = parser.parse_args(argv)

    known = lessons()
    chosen = []
    for word in options.lesson or known:
        number = Path(word).stem.split("_")[0].zfill(2)  # 3, 03 and 03_networks.py name the same lesson
        if number not in known:
            parser.error(f"there is no lesson {word!r}; choose from {', '.join(known)}")
        chosen.append(known[number])
    if options.file and len(chosen) != 1:
        parser.error("--file needs the number of exactly one lesson")

    folder = ROOT / ("solutions" if options.solutions else "exercises")
    passed = [report(lesson, options.file or folder / lesson) for lesson in chosen]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
