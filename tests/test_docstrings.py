"""Every example in a docstring runs, with the names of its file.

They are found in the source: doctest's own search would skip whatever bears its public package's name.
"""

import ast
import doctest
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def examples():
    for path in sorted(path for package in ("minigrad", "optim", "models") for path in (ROOT / package).rglob("*.py")):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and ">>> " in node.value:
                yield pytest.param(module, path, node, id=f"{module}:{node.lineno}")


@pytest.mark.parametrize(("module", "path", "text"), list(examples()))
def test_a_docstring_shows_what_happens(module, path, text):
    names = dict(vars(import_module(module)))
    example = doctest.DocTestParser().get_doctest(text.value, names, module, str(path), text.lineno - 1)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    assert runner.run(example).failed == 0
