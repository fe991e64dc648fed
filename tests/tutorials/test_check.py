"""The command `python -m tutorials.check`, as a reader meets it."""

import subprocess
import sys

import nbformat
import numpy as np
import pytest

import minigrad as mg
from tutorials import notebooks
from tutorials.check import main
from tutorials.grading import ROOT, Mistake, exercises, expect_close, judge, load, parts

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


def test_a_notebook_is_graded_alike_from_outside_and_from_within(tmp_path, capsys, monkeypatch):
    book = notebooks.notebook("01_graphs.py", SOLUTION)
    nbformat.validate(book)
    sources = [cell.source for cell in book.cells]
    own = sources[sources.index("%reset -f") + 1 :]
    book.cells.insert(0, nbformat.v4.new_code_cell(f"open({str(tmp_path / 'ran')!r}, 'w')"))
    book.cells += map(nbformat.v4.new_code_cell, ["!ls\n%time 1", "1 / 0", "def ("])
    nbformat.write(book, tmp_path / "mine.ipynb")
    assert main(["01", "--file", str(tmp_path / "mine.ipynb")]) == 0 and not (tmp_path / "ran").exists()

    capsys.readouterr()
    monkeypatch.setattr(sys, "path", list(sys.path))
    exec("\n".join(own), {"__name__": "__main__"})
    assert "3 of 3 passed" in capsys.readouterr().out


HANDED_OVER = [
    ("01_graphs", "unbroadcast", "lambda g, shape: mg.vjp(lambda x: x + 0 * g, np.zeros(shape))[1](g)[0]"),
    ("02_modes", "solve_pullback", "lambda g, x, A: helper(mg.linalg.solve, A, A @ x)[1](g)"),
    ("03_networks", "cross_entropy", "optim.losses.cross_entropy"),
    ("03_networks", "cross_entropy", "lambda z, y: -mg.log_softmax(z).numpy()[np.arange(len(y)), y]"),
    ("04_kernels", "sinc", "lambda x: np.sinc(mg.exp(0 * x) * x / np.pi)"),
    ("07_inertia", "nesterov", "lambda f, x, a, b, k: optim.minimize(f, x, optim.Nesterov(a, b), steps=k, tol=0)"),
    ("12_markov_chain", "drift", "lambda f, x, z: optim.theory.drift(optim.FiniteSum(f, z), x)"),
    ("13_convolutions", "convolve", "lambda x, w, s, p: mg.conv(x, w, stride=s, padding=p)"),
]


@pytest.mark.parametrize(("lesson", "name", "answer"), HANDED_OVER)
def test_an_answer_may_not_hand_its_exercise_to_the_library(lesson, name, answer, tmp_path):
    imports = "import numpy as np, minigrad as mg, optim\nfrom minigrad import vjp as helper\n"
    (tmp_path / "a.py").write_text(f"{imports}{name} = {answer}\n")
    (item,) = (each for each in exercises(f"{lesson}.py") if each.name == name)
    assert "hands the exercise to the library" in judge(item, load(tmp_path / "a.py")).problem


def test_dual_numbers_may_use_ops_but_not_jvp(tmp_path):
    solution = (ROOT / "solutions" / "02_modes.py").read_text(encoding="utf-8")
    rule = "Dual.__mul__ = lambda a, b: Dual(*{})"
    by_hand = rule.format("(mg.multiply(a.value, b.value).item(), a.tangent * b.value + a.value * b.tangent)")
    by_engine = rule.format("mg.jvp(mg.multiply, (a.value, b.value), (a.tangent, b.tangent))")
    for line, passes in [(by_hand, True), (by_engine, False)]:
        (tmp_path / "a.py").write_text(f"{solution}\nmg.grad(mg.sin)(1.0)\n{line}\n", encoding="utf-8")
        assert (judge(exercises("02_modes.py")[0], load(tmp_path / "a.py")).problem is None) == passes


def test_a_wrong_number_of_results_is_named():
    with pytest.raises(Mistake, match="a tuple of 3 results"):
        parts((1, 2), 3, "it")
