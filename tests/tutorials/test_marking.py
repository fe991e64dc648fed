"""`python -m tutorials.check --dir`, on the files that a class hands in."""

import csv
import fcntl
import os
import time
import zipfile

import nbformat
import pytest

from tutorials import gradebook, marking, notebooks
from tutorials.check import main
from tutorials.grading import ROOT

LESSON = "01_graphs.py"
SOLUTION = (ROOT / "solutions" / LESSON).read_text(encoding="utf-8")
NAMES = ["topological_order", "backpropagate", "unbroadcast"]


def second_does(statement):
    return f"{SOLUTION}\nimport os, sys, time\ndef backpropagate(*args):\n    {statement}\n"


def read(table):
    with table.open(newline="", encoding="utf-8") as lines:
        return list(csv.reader(lines))


def test_each_file_loses_only_its_own_marks(tmp_path, capfd, monkeypatch):
    files = {
        "=1+1.py": (SOLUTION, [1, 1, 1]),
        "Zoë, 'Z' O/01_graphs.py": (f"print('chatter' * 10**6)\nopen('litter', 'w')\n{SOLUTION}", [1, 1, 1]),
        "asks.py": (second_does("input()"), [1, 0, 1]),
        "exits.py": (second_does("os._exit(0)"), [1, 0, 1]),
        "killed.py": (second_does("os.kill(os.getpid(), 9)"), [1, 0, 1]),
        "numpy.py": (f"import threading, time\nthreading.Timer(999, print).start()\n{SOLUTION}", [1, 1, 1]),
        "quits.py": ("import os\nos._exit(0)", [0, 0, 0]),
        "syntax.PY": ("def unbroadcast(:\n", [0, 0, 0]),
    }
    ignored = ["notes.ipynb", "02_modes.py", "._asks.py", "__MACOSX/a.py"]
    monkeypatch.chdir(tmp_path)
    for name, (text, _) in (files | dict.fromkeys(ignored, ("", None))).items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text(text, encoding="utf-8")

    assert main(["01", "--dir", "in", "--csv", "marks.csv"]) == 1
    rows = [[name.replace("=", "'="), *map(str, [sum(row), 3, *row])] for name, (_, row) in files.items()]
    assert read(tmp_path / "marks.csv") == [["file", "passed", "total", *NAMES], *rows]
    shown = capfd.readouterr().out
    assert "chatter" not in shown and not list(tmp_path.rglob("litter"))
    assert all(words in shown for words in ["notes.ipynb", "SyntaxError", "status -9 in backpropagate"])


@pytest.mark.parametrize(
    ("last_line", "marks"), [("time.sleep(999)", [True, False, False]), ("0", [True, False, True])]
)
def test_a_file_ends_with_its_children_whether_or_not_it_hangs(last_line, marks, tmp_path):
    lock = tmp_path / "lock"  # held for as long as the hand-in or its child lives
    start = f"import fcntl, subprocess; held = open({str(lock)!r}, 'w'); fcntl.flock(held, fcntl.LOCK_EX)"
    child = "subprocess.Popen(['sleep', '120'], stdout=held)"
    (tmp_path / "a.py").write_text(second_does(f"{start}; {child}; {last_line}"), encoding="utf-8")
    got, notes = marking.mark(LESSON, tmp_path / "a.py", timeout=60 if marks[-1] else 4)
    assert [verdict.problem is None for verdict in got] == marks
    assert notes == ([] if marks[-1] else ["ran out of time in backpropagate"])
    with lock.open() as free:
        for _ in range(200):  # a signal takes a moment to arrive
            try:
                return fcntl.flock(free, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.05)
    pytest.fail("the child still runs")


def test_a_gradebook_and_feedback_for_folders_archives_and_notebooks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    last = (ROOT / "solutions" / "15_curvature.py").read_text(encoding="utf-8")
    with zipfile.ZipFile("ada.zip", "w") as ada:
        ada.writestr("work/Untitled.ipynb", nbformat.writes(notebooks.notebook("15_curvature.py", last)))
        ada.writestr("work/tutorials/graders/15_curvature.py", "def inverse_times(answer): pass")
        ada.writestr("work/first.py", SOLUTION)
        ada.writestr("work/old.py", second_does("pass"))
    with zipfile.ZipFile("class.zip", "w") as whole:
        whole.write("ada.zip", "class/ada.zip")
        whole.writestr("class/=bob_01.py", second_does("1 / 0"))
        whole.writestr("class/cy.zip", "cut short")

    assert main(["01", "15", "--dir", "class.zip", "--csv", "marks.csv", "--feedback", "notes"]) == 1
    assert read(tmp_path / "marks.csv") == [
        ["student", "passed", "total", "01_graphs", "15_curvature"],
        ["'=bob", "2", "8", "2", ""],
        ["ada", "8", "8", "3", "5"],
        ["cy", "0", "8", "", ""],
    ]
    notes = {path.stem: path.read_text("utf-8") for path in (tmp_path / "notes").iterdir()}
    assert "ZeroDivisionError" in notes["=bob"] and "Hint:" in notes["=bob"] and "ada" not in notes["=bob"]
    assert "first.py" in notes["ada"] and "cannot be unpacked" in notes["cy"]


def test_names_stay_text(tmp_path):
    names = {"+1.py": "'+1.py", " @a.py": "' @a.py", "-2.py": "'-2.py", 'a;"b",c.py': 'a;"b",c.py'}
    names |= {"\t=a\n.py": r"\t=a\n.py", os.fsdecode(b"caf\xe9.py"): r"caf\udce9.py", "李.py": "李.py"}
    names |= {"007": "'007", "3-4": "'3-4", "1e5": "'1e5", "Ee": "Ee"}
    gradebook.write_table(tmp_path / "t.csv", ["name", "mark"], [[name, 1] for name in names])
    assert read(tmp_path / "t.csv")[1:] == [[name, "1"] for name in names.values()]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--dir .", "not a folder with"),
        ("01 --dir a.py", "cannot be unpacked"),
        ("01 --dir . --feedback a.py", "cannot write"),
        ("01 --dir lost", "not a folder with"),
        ("01 --dir . --timeout 0", "positive"),
        ("01 --dir . --csv lost/marks.csv", "cannot write"),
        ("01 --csv marks.csv", "need --dir"),
    ],
)
def test_a_bad_command_is_refused_before_any_marking(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").touch()
    with pytest.raises(SystemExit):
        main(arguments.split())
    shown = capsys.readouterr()
    assert message in shown.err and not shown.out
