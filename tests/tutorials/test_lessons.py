"""Every lesson runs, and every grader tells a right answer from a blank and from a typical wrong one."""

import ast
import os
import re
from pathlib import Path

import pytest

from tutorials import handout, recording
from tutorials.grading import ROOT, exercises, grade
from tutorials.sealing import seal

WRONG = Path(__file__).parent / "wrong"
each_lesson = pytest.mark.parametrize("lesson", sorted(path.name for path in (ROOT / "lessons").glob("*.py")))


def skip_if_answered(lesson):
    """A reader may work in exercises/. That a commit holds no answers is checked by `make handout`."""
    text = (ROOT / "exercises" / lesson).read_text(encoding="utf-8")
    if text != (handout.committed(lesson) or text):
        pytest.skip("someone is working on these exercises")
    sources = {getattr(node, "name", None): ast.unparse(node) for node in ast.parse(text).body}
    if any(item.name in sources and "NotImplementedError" not in sources[item.name] for item in exercises(lesson)):
        pytest.skip("someone has answered some of these exercises")


@pytest.mark.parametrize(
    "folder", [ROOT / "exercises", ROOT / "solutions", ROOT / "graders", WRONG], ids=lambda p: p.name
)
def test_no_file_is_missing_or_left_over(folder):
    files, lessons = ({path.name for path in each.glob("*.py")} for each in (folder, ROOT / "lessons"))
    assert files >= lessons if folder.name == "exercises" else files == lessons  # a reader may keep drafts there


@each_lesson
def test_the_lesson_runs_without_warnings_and_saves_its_figures(lesson, tmp_path):
    run = recording.record(ROOT / "lessons" / lesson, Path(os.environ.get("RECORDINGS", tmp_path)))
    assert "Warning" not in run.stderr
    figures = [figure for cell in run.cells for figure in cell.figures]
    assert figures and all(name.startswith(f"out/{lesson[:3]}") for name in figures)


@each_lesson
def test_the_lesson_suits_a_notebook_in_any_folder(lesson):
    text = (ROOT / "lessons" / lesson).read_text(encoding="utf-8")
    assert text.startswith("# %% [markdown]\n")
    for unfit in ["__file__", "plt.show(", "import tutorials", "from tutorials"]:
        assert unfit not in text


@each_lesson
def test_two_problems_on_paper_have_their_solutions(lesson):
    text = (ROOT / "lessons" / lesson).read_text(encoding="utf-8")
    problems = text.partition("# ## On paper")[2].partition("# ## ")[0]
    title = text.splitlines()[1].removeprefix("# ")
    solutions = (ROOT / "solutions" / "on_paper.md").read_text("utf-8").partition(f"#{title}\n")[2].partition("## ")[0]
    for part in (problems, solutions):
        assert re.findall(r"^(?:# )?(\d)\. ", part, re.MULTILINE) == ["1", "2"]


@each_lesson
def test_the_solution_passes(lesson):
    verdicts = grade(lesson, ROOT / "solutions" / lesson)
    assert len(verdicts) >= 3
    assert [verdict.problem for verdict in verdicts] == [None] * len(verdicts)


@each_lesson
def test_every_blank_fails(lesson):
    skip_if_answered(lesson)
    for verdict in grade(lesson, ROOT / "exercises" / lesson):
        assert verdict.problem and not verdict.started, verdict


@each_lesson
def test_every_wrong_answer_fails_for_its_mathematics_in_the_handout_too(lesson, tmp_path):
    seal(lesson, tmp_path)
    for verdict, sealed in zip(grade(lesson, WRONG / lesson), grade(lesson, WRONG / lesson, tmp_path), strict=True):
        assert sealed.problem == verdict.problem
        assert verdict.problem and verdict.started, verdict
        for accident in ["has no function", ", raised ", "could not be used", "to the library"]:
            assert accident not in verdict.problem, verdict


@each_lesson
def test_blank_and_solution_have_the_same_signatures(lesson):
    skip_if_answered(lesson)

    def signatures(folder):
        tree = ast.parse((ROOT / folder / lesson).read_text(encoding="utf-8"))
        functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
        return {node.name: [argument.arg for argument in node.args.args] for node in functions}

    blank, solution = signatures("exercises"), signatures("solutions")
    for item in exercises(lesson):
        assert blank.get(item.name) == solution.get(item.name)


def test_the_index_links_to_every_lesson_and_to_nothing_missing():
    links = {ROOT / link for link in re.findall(r"\]\((.+?)\)", (ROOT / "README.md").read_text(encoding="utf-8"))}
    assert {
        ROOT / folder / path.name for path in ROOT.glob("lessons/*.py") for folder in ("lessons", "exercises")
    } <= links
    assert all(link.exists() for link in links)
