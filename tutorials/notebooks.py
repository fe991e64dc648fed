"""Write each lesson as a notebook that ends with its exercises: `python -m tutorials.notebooks out/notebooks`."""

import argparse
import ast
from pathlib import Path

import jupytext
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell

from tutorials.grading import ROOT, lessons

KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
INSTRUCTIONS = """\
## Your answers

Replace each `raise NotImplementedError` below, and run the last cell to be graded. You can hand in this notebook.

The next cell clears the lesson's variables. Keep it: only the cells after it are marked."""
CHECK = """\
if __name__ == "__main__":
    import sys

    sys.path.append("../..")  # the folder that holds tutorials/
    from tutorials.check import check

    check("{number}", globals())"""


def notebook(lesson: str, exercises: str) -> NotebookNode:
    """The lesson, then a cell for each definition in the text of its `exercises`, and one that grades them."""
    book = jupytext.read(ROOT / "lessons" / lesson)
    book.metadata = {"kernelspec": KERNEL}
    lines, tree = exercises.splitlines(), ast.parse(exercises)
    definitions = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    starts = [min(part.lineno for part in [node, *node.decorator_list]) - 1 for node in definitions]
    sources = ["\n".join(lines[start:end]).strip() for start, end in zip([0, *starts], [*starts, None])]
    sources = ["%reset -f", *filter(None, sources), CHECK.format(number=lesson[:2])]
    book.cells += [new_markdown_cell(INSTRUCTIONS), *map(new_code_cell, sources)]
    return book


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tutorials.notebooks", description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write them, two levels below the checkout")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for lesson in lessons().values():
        path = (folder / lesson).with_suffix(".ipynb")
        if path.exists():
            print(f"{path} may hold your answers, so it stays. Delete it to get a new one.")
        else:
            jupytext.write(notebook(lesson, (ROOT / "exercises" / lesson).read_text(encoding="utf-8")), path)


if __name__ == "__main__":
    main()
