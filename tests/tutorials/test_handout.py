"""The handout works on its own, and gives no answer away."""

import os
import shutil
import subprocess
import sys

import nbformat
import pytest

from tutorials import handout, sealing
from tutorials.grading import ROOT, Mistake, grade

LESSON = "06_descent.py"
SOLUTION = (ROOT / "solutions" / LESSON).read_text(encoding="utf-8")
NAMES = ["logistic_smoothness", "lojasiewicz_constant", "gradient_flow", "backtrack"]
BLANK = "".join(f"def {name}(*args):\n    raise NotImplementedError\n" for name in NAMES)


def test_it_works_outside_the_checkout_and_holds_no_solution(tmp_path, monkeypatch):
    monkeypatch.setattr(handout, "committed", lambda lesson: BLANK)
    folder, installed = tmp_path / "handout", tmp_path / "installed"
    handout.build(folder, [LESSON])

    text = "".join(path.read_text("utf-8") for path in folder.rglob("*.py"))
    for giveaway in ["expm", "eigvalsh", "trials", "matrix_rank"]:  # from the grader's worked answers, and the solution
        assert giveaway not in text
    notebook = nbformat.read(folder / "tutorials" / "lessons" / "06_descent.ipynb", as_version=4)
    nbformat.validate(notebook)
    assert notebook.cells[0].source.startswith("# 6.") and "def backtrack" in notebook.cells[-2].source
    assert not list(folder.rglob("on_paper*"))

    installed.mkdir()
    for package in ("minigrad", "optim", "models"):
        (installed / package).symlink_to(ROOT.parent / package)

    def check(*arguments):
        command = [sys.executable, "-m", "tutorials.check", *arguments]
        environment = {**os.environ, "PYTHONPATH": str(installed)}
        run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        return run.stdout + run.stderr

    assert "0 of 4 passed" in check() and "has no solutions" in check("--solutions")
    (folder / "tutorials" / "exercises" / LESSON).write_text(SOLUTION, encoding="utf-8")
    assert "4 of 4 passed" in check("06")


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_owners_answers_stay_out_of_it(tmp_path, monkeypatch):
    monkeypatch.setattr(handout, "ROOT", tmp_path)
    (tmp_path / "exercises").mkdir()
    (tmp_path / "exercises" / LESSON).write_text(BLANK)
    for command in ["init", "add .", "-c user.name=test -c user.email=test@example.org commit -m Blank"]:
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "exercises" / LESSON).write_text(SOLUTION, encoding="utf-8")
    assert handout.blank(LESSON) == BLANK


def test_committed_answers_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(handout, "committed", lambda lesson: SOLUTION)
    with pytest.raises(Mistake, match="is not blank"):
        handout.build(tmp_path / "handout", [LESSON])
    assert not (tmp_path / "handout").exists()


GRADER = """
import numpy as np
from tutorials.grading import exercise, expect_close

def secret(x):
    return x * x

@exercise(hint="")
def square(answer):
    rng = np.random.default_rng(0)
    for _ in range(3):
        noise = rng.normal()
        x = rng.normal()
        middle = secret(x) + 0 * noise
        wanted = middle
        expect_close(abs(answer(x)), wanted, "it")
        got = answer(x)
        wanted_again = got
        expect_close(answer(-x), wanted_again, "its mirror image")
"""


def test_sealing_keeps_random_draws_and_what_depends_on_the_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(sealing, "ROOT", tmp_path)
    files = {"graders/a.py": GRADER, "solutions/a.py": "square = lambda x: x * x"}
    files |= {"right.py": "square = lambda x: -x * x", "wrong.py": "square = abs"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    sealing.seal("a.py", tmp_path)
    assert "secret" not in (tmp_path / "a.py").read_text()
    assert grade("a.py", tmp_path / "right.py", tmp_path)[0].problem is None
    assert "should be" in grade("a.py", tmp_path / "wrong.py", tmp_path)[0].problem
