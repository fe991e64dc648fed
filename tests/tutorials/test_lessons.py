"""Every lesson runs, and every grader tells a right answer from a blank and from a typical wrong one."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tutorials.grading import ROOT, exercises, grade

WRONG = Path(__file__).parent / "wrong"
each_lesson = pytest.mark.parametrize("lesson", sorted(path.name for path in (ROOT / "lessons").glob("*.py")))


@pytest.mark.parametrize(
    "folder", [ROOT / "exercises", ROOT / "solutions", ROOT / "graders", WRONG], ids=lambda p: p.name
)
def test_no_file_is_missing_or_left_over(folder):
    assert {path.name for path in folder.glob("*.py")} == {path.name for path in (ROOT / "lessons").glob("*.py")}


@each_lesson
def test_the_lesson_runs_without_warnings_and_saves_its_figures(lesson, tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(ROOT.parent), "MPLBACKEND": "Agg"}
    command = [sys.executable, str(ROOT / "lessons" / lesson)]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "Warning" not in run.stderr
    figures = list((tmp_path / "out").iterdir())
    assert figures and all(path.name.startswith(lesson[:3]) for path in figures)


@each_lesson
def test_the_lesson_suits_a_notebook_in_any_folder(lesson):
    text = (ROOT / "lessons" / lesson).read_text(encoding="utf-8")
    assert text.startswith("# %% [markdown]\n")
    for unfit in ["__file__", "plt.show(", "import tutorials", "from tutorials"]:
        assert unfit not in text


@each_lesson
def test_the_solution_passes(lesson):
    verdicts = grade(lesson, ROOT / "solutions" / lesson)
    assert len(verdicts) >= 3
    assert [verdict.problem for verdict in verdicts] == [None] * len(verdicts)


@each_lesson
def test_every_blank_fails(lesson):
    for verdict in grade(lesson, ROOT / "exercises" / lesson):
        assert verdict.problem and not verdict.started, verdict


@each_lesson
def test_every_wrong_answer_fails_for_its_mathematics(lesson):
    for verdict in grade(lesson, WRONG / lesson):
        assert verdict.problem and verdict.started, verdict
        for accident in ["has no function", ", raised ", "could not be used"]:
            assert accident not in verdict.problem, verdict


@each_lesson
def test_blank_and_solution_have_the_same_signatures(lesson):
    def signatures(folder):
        tree = ast.parse((ROOT / folder / lesson).read_text(encoding="utf-8"))
        functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
        return {node.name: [argument.arg for argument in node.args.args] for node in functions}

    blank, solution = signatures("exercises"), signatures("solutions")
    for item in exercises(lesson):
        assert blank.get(item.name) == solution.get(item.name)


def test_the_index_links_to_every_lesson_and_to_nothing_missing():
    links = {ROOT / link for link in re.findall(r"\]\((.+?)\)", (ROOT / "README.md").read_text(encoding="utf-8"))}
    assert {*ROOT.glob("lessons/*.py"), *ROOT.glob("exercises/*.py")} <= links
    assert all(link.exists() for link in links)
