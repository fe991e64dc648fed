"""Take the worked answers out of a grader, for the handout.

A grader is seeded, so each statement `wanted = ...` gives the same values in every run. We note them while it grades
the solution, and then replace the statement by a look-up. Whatever served only to compute them is dropped.
"""

import ast
import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import minigrad as mg
from tutorials.grading import ROOT, Exercise, judge, load

LOOK_UP = """
from pathlib import Path as _Path
from minigrad import load as _load
_values = [iter(values) for values in _load(_Path(__file__).with_suffix(".npz"))]
"""


def seal(lesson: str, folder: Path) -> None:
    """Write the lesson's grader to `folder` without its worked answers, and their values beside it."""
    tree = ast.parse((ROOT / "graders" / lesson).read_text(encoding="utf-8"))
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    worked = [statement for function in functions for statement in _worked_answers(function)]
    mg.save((folder / lesson).with_suffix(".npz"), _values(lesson, tree, worked))

    needed = {scope: _names([scope], ast.Load) for scope in [*functions, tree]}
    for i, statement in enumerate(worked):
        statement.value = ast.parse(f"next(_values[{i}])", mode="eval").body
    for scope, names in needed.items():
        while _drop_unused(scope, names - _names([scope], ast.Load)):
            pass
    start = 1 if ast.get_docstring(tree) else 0
    tree.body[start:start] = ast.parse(LOOK_UP).body
    (folder / lesson).write_text(ast.unparse(tree) + "\n", encoding="utf-8")


def _names(nodes: Iterable[ast.AST], use: type) -> set[str]:
    found = (inner for node in nodes for inner in ast.walk(node))
    return {inner.id for inner in found if isinstance(inner, ast.Name) and isinstance(inner.ctx, use)}


def _from_reader(scope: ast.AST) -> set[str]:
    """The names whose values may depend on the reader's answer."""
    names, count = {"answer"}, 0
    while count < len(names):
        count = len(names)
        for node in ast.walk(scope):
            if isinstance(node, ast.Assign) and names & _names([node.value], ast.Load):
                names |= _names(node.targets, ast.Store)
            if isinstance(node, ast.For) and names & _names([node.iter], ast.Load):
                names |= _names([node.target], ast.Store)
    return names


def _worked_answers(function: ast.FunctionDef) -> list[ast.Assign]:
    """The assignments to `wanted...` that are the same for every reader."""
    varying, found = _from_reader(function), []
    for node in ast.walk(function):
        if isinstance(node, ast.Assign) and not varying & _names([node.value], ast.Load):
            targets = _names(node.targets, ast.Store)
            if targets and all(name.startswith("wanted") for name in targets):
                found.append(node)
    return found


def _values(lesson: str, tree: ast.Module, worked: list[ast.Assign]) -> list[list[Any]]:
    """Every value that each of those statements takes while the solution is graded."""
    values: list[list[Any]] = [[] for _ in worked]

    def note(i: int, value: Any) -> Any:
        value = tuple(value) if hasattr(value, "__next__") else value
        values[i].append(copy.deepcopy(value))
        return value

    tree, worked = copy.deepcopy((tree, worked))
    for i, statement in enumerate(worked):
        statement.value = ast.Call(ast.Name("_note", ast.Load()), [ast.Constant(i), statement.value], [])
    grader = {"_note": note, "__name__": __name__}
    exec(compile(ast.fix_missing_locations(tree), lesson, "exec"), grader)
    answers = load(ROOT / "solutions" / lesson)
    for item in list(grader.values()):
        if isinstance(item, Exercise):
            judge(item, answers)
    return values


def _drop_unused(scope: ast.AST, unused: set[str]) -> bool:
    """Remove the statements that define only `unused` names, and say whether there were any."""
    # Drawing a random number, or calling the answer, matters even if the result does not.
    effects = _from_reader(scope) | {"rng"}

    def is_idle(node: ast.stmt) -> bool:
        if isinstance(node, ast.FunctionDef):
            return node.name in unused and not node.decorator_list
        if isinstance(node, ast.Import | ast.ImportFrom):
            return {alias.asname or alias.name for alias in node.names} <= unused
        if isinstance(node, ast.Assign) and not effects & _names([node.value], ast.Load):
            targets = _names(node.targets, ast.Store)
            return bool(targets) and targets <= unused
        return False

    dropped = False
    for node in [scope] if isinstance(scope, ast.Module) else list(ast.walk(scope)):
        if isinstance(getattr(node, "body", None), list) and any(map(is_idle, node.body)):
            node.body = [statement for statement in node.body if not is_idle(statement)] or [ast.Pass()]
            dropped = True
    return dropped
