"""Mark a class, and write down the results: a table for the teacher, and feedback for each student."""

import csv
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tutorials import marking
from tutorials.grading import Verdict, exercises, explained
from tutorials.hand_ins import HandIn


@dataclass(frozen=True)
class Marked:
    """How a file did on a lesson."""

    file: HandIn
    lesson: str
    verdicts: list[Verdict]
    notes: list[str]

    @property
    def passed(self) -> int:
        return sum(verdict.problem is None for verdict in self.verdicts)


def lesson_to_mark(file: HandIn, chosen: list[str]) -> str | None:
    """If one lesson is being marked, a Python file that answers none is a failed attempt at it."""
    if file.lesson is None and len(chosen) == 1 and not file.fault:
        is_loose_script = file.path.suffix.lower() == ".py" and ".zip/" not in file.name.lower()
        return chosen[0] if is_loose_script else None
    return file.lesson if file.lesson in chosen else None


def why_not_marked(file: HandIn) -> str:
    return file.fault or (f"it answers lesson {file.lesson[:2]}" if file.lesson else "it answers no lesson")


def mark_class(files: list[HandIn], chosen: list[str], timeout: float) -> list[Marked]:
    """Mark each file that answers one of the chosen lessons, and print a line for every file."""
    results = []
    for file in files:
        if lesson := lesson_to_mark(file, chosen):
            result = Marked(file, lesson, *marking.mark(lesson, file.path, timeout))
            results.append(result)
            line = f"{result.passed} of {len(result.verdicts)}  {file.name}" + "".join(f"  ({n})" for n in result.notes)
        else:
            line = f"not marked: {file.name}  ({why_not_marked(file)})"
        print(printable(line), flush=True)
    return results


def by_student(files: list[HandIn], results: list[Marked]) -> dict[str, dict[str, Marked]]:
    """Each student's best file for each lesson. One who has handed in nothing that could be marked is there too."""
    students: dict[str, dict[str, Marked]] = {student: {} for student in sorted({file.student for file in files})}
    started = lambda result: sum(verdict.started for verdict in result.verdicts)
    for result in sorted(results, key=lambda result: (result.passed, started(result))):
        students[result.file.student][result.lesson] = result
    return students


def write_marks(path: Path, lesson: str, results: list[Marked]) -> None:
    """A row for each file, with 1 or 0 for each exercise."""
    names = [item.name for item in exercises(lesson)]
    rows = [
        [result.file.name, result.passed, len(names), *(int(verdict.problem is None) for verdict in result.verdicts)]
        for result in results
    ]
    write_table(path, ["file", "passed", "total", *names], rows)


def write_gradebook(path: Path, chosen: list[str], students: dict[str, dict[str, Marked]]) -> None:
    """A row for each student, with the exercises passed in each lesson, or an empty cell if it was not handed in."""
    total = sum(len(exercises(lesson)) for lesson in chosen)
    rows = []
    for student, best in students.items():
        marks = [best[lesson].passed if lesson in best else "" for lesson in chosen]
        rows.append([student, sum(result.passed for result in best.values()), total, *marks])
    write_table(path, ["student", "passed", "total", *(Path(lesson).stem for lesson in chosen)], rows)


def write_feedback(
    folder: Path, chosen: list[str], files: list[HandIn], students: dict[str, dict[str, Marked]]
) -> None:
    """A text file for each student, with what the grader would have told them."""
    for student, best in students.items():
        lines = []
        for lesson in chosen:
            if result := best.get(lesson):
                lines.append(f"{Path(lesson).stem}: {result.file.name}")
                lines += [*(f"  ({note})" for note in result.notes), *explained(result.verdicts), ""]
            else:
                lines += [f"{Path(lesson).stem}: nothing to mark", ""]
        for file in files:
            if file.student == student and not lesson_to_mark(file, chosen):
                lines.append(f"not marked: {file.name}  ({why_not_marked(file)})")
        (folder / f"{student}.txt").write_text("".join(printable(line) + "\n" for line in lines), encoding="utf-8")


def printable(text: str) -> str:
    """The text with control characters, and bytes that are not UTF-8, written as escapes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def write_table(path: Path, header: list[str], rows: Iterable[list]) -> None:
    """Write a CSV file whose first column is the students' own text."""
    with path.open("w", newline="", encoding="utf-8") as table:
        csv.writer(table).writerow(header)
        writer = csv.writer(table, quoting=csv.QUOTE_NONNUMERIC)  # some spreadsheets also split at a bare semicolon
        for name, *marks in rows:
            text = printable(name)
            is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
            is_number = not any(letter.isalpha() and letter not in "eE" for letter in text)  # 007, 3-4 or 1e5
            writer.writerow(["'" + text if is_formula or (is_number and any(map(str.isdigit, text))) else text, *marks])
