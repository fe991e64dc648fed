"""The command `python -m tutorials.check`, as a reader meets it."""

import subprocess
import sys

import numpy as np
import pytest

import minigrad as mg
from tutorials.check import main
from tutorials.grading import ROOT, Mistake, expect_close, parts

SOLUTION = (ROOT / "solutions" / "01_graphs.py").read_text(encoding="utf-8")


@pytest.fixture
def check(tmp_path, capsys):
    """Grade some text as the answers to lesson 1, and return the exit status and the output as one line."""

    def run(text):
        path = tmp_path / "answers.py"
        path.write_text(text, encoding="utf-8")
        return main(["01", "--file", str(path)]), " ".join(capsys.readouterr().out.split())

    return run


@pytest.mark.parametrize(
    ("arguments", "status", "count"),
    [(["--file", "tests/tutorials/wrong/01_graphs.py"], 1, "0 of 3"), (["--solutions"], 0, "3 of 3")],
)
def test_the_exit_status_says_whether_all_passed(arguments, status, count):
    command = [sys.executable, "-m", "tutorials.check", "01", *arguments]
    run = subprocess.run(command, cwd=ROOT.parent, capture_output=True)
    assert run.returncode == status and count.encode() in run.stdout and not run.stderr


@pytest.mark.parametrize("name", ["1", "01", "01_graphs", "tutorials/exercises/01_graphs.py"])
def test_a_lesson_has_several_names(name):
    assert main([name, "--solutions"]) == 0


@pytest.mark.parametrize("arguments", [["99"], ["graphs"], ["--file", "answers.py"]])
def test_a_bad_command_is_refused(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 2 and "lesson" in capsys.readouterr().err.splitlines()[-1]


def test_the_exercises_are_graded_by_default(monkeypatch):
    graded = []
    monkeypatch.setattr("tutorials.check.report", lambda lesson, path: graded.append(path))
    assert main(["01"]) == 1 and graded == [ROOT / "exercises" / "01_graphs.py"]


def test_a_missing_file_is_named(tmp_path, capsys):
    assert main(["01", "--file", str(tmp_path / "lost.py")]) == 1
    assert "There is no file" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("raise NotImplementedError", "Fill in the blank on line"),
        ("raise NotImplementedError()  # later", "Fill in the blank on line"),
        ("pass", "Is a `return` missing?"),
        ("return 'three'", "not this str"),
        ("return [[1], [2, 3]]", "not this list"),
        ("return gradient", "has shape (2, 3), but should have shape (3,)"),
        ("return gradient[0] * float('nan')", "is nan at index [0]"),
        ("return 1 / 0", "`return 1 / 0`, raised ZeroDivisionError"),
        ("return unbroadcast(gradient, shape)", "raised RecursionError"),
        ("raise SystemExit(0)", "raised SystemExit"),
    ],
)
def test_one_bad_answer_is_explained_and_the_rest_are_graded(check, body, message):
    status, output = check(f"{SOLUTION}\ndef unbroadcast(gradient, shape):\n    {body}\n")
    assert status == 1 and message in output and "Hint:" in output and "2 of 3 passed" in output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def unbroadcast(:\n", "line 1"),
        ("x = 1\nimport not_a_module\n", "Line 2, `import not_a_module`, raised ModuleNotFoundError"),
        ("raise SystemExit(0)\n", "stopped while loading"),
        ("", "no function or class `unbroadcast`"),
        ("def unbroadcast(): pass\n", "Does it take and return what its docstring says?"),
    ],
)
def test_a_broken_file_is_explained(check, text, message):
    status, output = check(text)
    assert status == 1 and message in output


def test_a_readers_own_experiments_are_not_run(check):
    assert check(f"{SOLUTION}\nif __name__ == '__main__':\n    1 / 0\n")[0] == 0


@pytest.mark.parametrize("value", [[1, 2], (1.0, 2.0), np.float32([1, 2]), mg.Tensor([1.0, 2.0], requires_grad=True)])
def test_any_kind_of_array_is_compared_by_its_values(value):
    expect_close(value, [1, 2], "it")
    with pytest.raises(Mistake, match=r"it is 2 at index \[1\], but should be 3"):
        expect_close(value, [1, 3], "it")


def test_a_wrong_number_of_results_is_named():
    with pytest.raises(Mistake, match="a tuple of 3 results"):
        parts((1, 2), 3, "it")
