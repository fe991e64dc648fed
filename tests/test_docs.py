"""The examples in the README and the manual run and give the values that they state, and every link leads somewhere.

A value is stated in the comment that ends a statement, and must be reached and be right each time:

    f(2.0)              # 4.0                     the value of an expression
    a = decay(x)        # about 2                 the value assigned; "about" allows 10%, or the last digit's rounding
    y.backward()        # x.grad is [1.18, 1.11]  the value of something else, after the statement
    print(w.shape, ok)  # (3, 2) True             what is printed
    print(error)        # NaN in <op>, at ...     the same, where <words> and ... stand for any text

A decimal must be right to the digits that are written, and a whole number to 1e-6. Spaces, commas and quotes do not
count. A remark may follow a value after a comma, colon or semicolon. Any other comment is prose, and is not checked:
one that does not start with a Python literal or, after `print`, is not one word and has no wildcard. So state a value
in one of these forms, or in an `assert`.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *sorted(
        page
        for top in ("docs", "tutorials", "examples")
        for page in ROOT.glob(f"{top}/**/*.md" if top == "docs" else f"{top}/*.md")
    ),
]
name = lambda page: str(page.relative_to(ROOT))


def run_examples(page, folder):
    """The examples of a page form one program. It runs as a notebook would run it: as a main module with no file."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "MPLBACKEND": "Agg"}
    start = f"import sys; sys.path.append({str(ROOT / 'tests')!r}); import stated_values; sys.path.pop()"
    command = [sys.executable, "-c", f"{start}; stated_values.run({str(page)!r})"]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("page", [page for page in PAGES if "```python\n" in page.read_text("utf-8")], ids=name)
def test_examples_run_and_give_the_stated_values(page, tmp_path):
    run = run_examples(page, tmp_path)
    assert run.returncode == 0, run.stderr


STATEMENTS = [  # the code, a right comment and a wrong one
    ("2 / 3", "0.67", "0.66"),
    ("2.2", "about 2", "2"),
    ("a = 3e-9", "about 3e-9, which is small", "about 3e-8, which is small"),
    ("a, b = 1, 'x'", "1, 'x'", "1, 'y'"),
    ("x = np.array([1.181, -1.109])", "x is [1.18, −1.11]", "x is [1.18, 1.11]"),
    ("np.ones((2, 1))", "[[1], [1]]", "[1, 1]"),
    ("print(np.ones((3, 2)).shape, True)", "(3, 2) True", "(3, 2) False"),
    ("print(np.arange(3.0))", "[0. 1. 2.]: three numbers", "[0. 1.]: two numbers"),
    ("print('converged')", "converged", "stalled"),
    ("print('NaN in log, at line 3: x')", "NaN in <op>, at ...", "inf in <op>, at ..."),
    ("if False:\n    print(1)", "this is prose", "1"),
]


def run_statements(statements, folder):
    blocks = "".join(f"Some prose.\n\n```python\n{code}  # {comment}\n```\n" for code, comment in statements)
    (folder / "page.md").write_text(f"```python\nimport numpy as np\n```\n{blocks}", "utf-8")
    return run_examples(folder / "page.md", folder)


def test_right_values_and_prose_pass(tmp_path):
    prose = [("n = 5", "3 layers and 2 more"), ("print(n)", "the count, then nothing"), ("n", "n is the count")]
    run = run_statements([(code, right) for code, right, _ in STATEMENTS] + prose, tmp_path)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize(("code", "wrong"), [(code, wrong) for code, _, wrong in STATEMENTS])
def test_a_wrong_stated_value_fails(code, wrong, tmp_path):
    assert re.search("Line 7 states|never ran", run_statements([(code, wrong)], tmp_path).stderr)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
