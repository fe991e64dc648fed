"""Every row of the map of the sources is whole, and what it names exists."""

import pkgutil
import re

from tutorials.recording import CHECKOUT

(PATH,) = CHECKOUT.glob("docs/**/sources.md")
PAGE = PATH.read_text("utf-8").partition("## Where we depart")[0]
LINES = [line for line in PAGE.splitlines() if line.startswith("| ") and not line.startswith("| Result")]
RESULTS, FUNCTIONS, TESTS, LESSONS = zip(*(line[2:-2].split(" | ") for line in LINES), strict=True)


def names(cells, excuses):
    assert all(cell in excuses or re.fullmatch(r"`[\w.]+`(, `[\w.]+`)*", cell) for cell in cells)
    return set(re.findall(r"`(.+?)`", " ".join(cells)))


def test_the_functions_exist():
    for name in names(FUNCTIONS, ["explained only"]):
        assert callable(pkgutil.resolve_name(name.replace(".", ":", 1)))


def test_the_tests_exist():
    source = "".join(path.read_text("utf-8") for path in CHECKOUT.glob("tests/**/test_*.py"))
    defined = set(re.findall(r"^def (test_\w+)", source, re.MULTILINE))
    assert names(TESTS, ["explained only", "asserted in the lesson"]) - defined == set()


def test_the_lessons_have_the_sections():
    for test, cell in zip(TESTS, LESSONS):
        number, path, heading = re.fullmatch(r"\[(\d+)\]\((.+?)\): (.+)", cell).groups()
        text = (PATH.parent / path).read_text("utf-8")
        section = text.partition(f"# ## {heading}\n")[2].partition("# ## ")[0]
        assert f"# # {number}. " in text and section, cell
        assert test != "asserted in the lesson" or "assert " in section, cell
