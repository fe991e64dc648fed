"""Run the examples of a page, and check the values that it states. `test_docs.py` describes the convention."""

import ast
import contextlib
import io
import linecache
import re
import sys
import tokenize
from decimal import Decimal
from pathlib import Path

import numpy as np

EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
LITERAL = rf"(?:{NUMBER}|True|False|None|nan|-?inf|'[^']*'|\"[^\"]*\")"
TOKEN = re.compile(rf"\.\.\.|<[a-z ]+>|{NUMBER}|\w+|[^\s,'\"]")
VALUE = re.compile(r"(?:(?P<name>[\w.\[\]()'\"]+) is )?(?P<about>about |≈ ?)?(?P<text>.+)")
DATA = re.compile(rf"[\[({{]*{LITERAL}(?:[\s,:\[\](){{}}]+(?:{LITERAL}|\.\.\.))*[,\])}}]*(?=$|[,:;] )")

unchecked = {}  # what each line states, until the program gets there


def is_wildcard(token):
    return token == "..." or (token.startswith("<") and len(token) > 1)


def same(stated, seen, about):
    if not (re.fullmatch(NUMBER, stated) and re.fullmatch(NUMBER, seen)):
        return stated == seen
    last_digit = 10.0 ** Decimal(stated).as_tuple().exponent
    if about:
        room = max(last_digit / 2, abs(float(stated)) / 10)
    else:
        room = 1e-6 if re.fullmatch(r"[-+]?\d+\.?", stated) else last_digit / 2
    return abs(float(seen) - float(stated)) <= room * (1 + 1e-9)


def agrees(stated, seen, about=False):
    """Whether two texts have the same words and brackets, and the same numbers to the digits that are stated."""
    seen = TOKEN.findall(seen)
    places = {0}  # how much of `seen` the tokens so far can account for
    for token in TOKEN.findall(stated):
        if places and is_wildcard(token):
            places = set(range(min(places), len(seen) + 1))
        else:
            places = {i + 1 for i in places if i < len(seen) and same(token, seen[i], about)}
    return len(seen) in places


def plain(value):
    """Tensors, arrays and NumPy's scalars as Python's lists and numbers."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if hasattr(value, "numpy"):
        value = value.numpy()
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value


def check(line, stated, about, value):
    unchecked.pop(line, None)
    seen = str(plain(value))
    assert agrees(stated, seen, about), f"Line {line} states {stated}, but the code gives {seen}"


def printed(*args, **options):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        print(*args, **options)
    return text.getvalue()


class Checks(ast.NodeTransformer):
    """Add a call of `check` to each statement whose comment states a value."""

    def __init__(self, program):
        tokens = tokenize.generate_tokens(io.StringIO(program).readline)
        self.comments = {
            t.start[0]: t.string[1:].strip().replace("−", "-") for t in tokens if t.type == tokenize.COMMENT
        }

    def visit_Expr(self, node):
        line = node.end_lineno
        comment = VALUE.fullmatch(self.comments.get(line, ""))
        if not comment:
            return node
        data, code = DATA.match(comment["text"]), ast.unparse(node)
        if comment["name"] and data and comment["name"] not in ("it", "this", "that", "which"):
            before, subject, stated = [node], comment["name"], data[0]
        elif code.startswith("print("):
            stated = data[0] if data else self.comments[line]
            tokens = TOKEN.findall(stated)
            if not (data or len(tokens) == 1 or re.match(rf"[\[(]*{NUMBER}", stated) or any(map(is_wildcard, tokens))):
                return node
            before, subject = [], "stated_values.printed" + code.removeprefix("print")
        elif not data:
            return node
        elif isinstance(node, ast.Expr):
            before, subject, stated = [], code, data[0]
        else:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            before, subject, stated = [node], ast.unparse(target), data[0]
            if isinstance(target, ast.Tuple) and not stated.startswith("("):
                stated = f"({stated})"
        unchecked[line] = stated
        call = f"stated_values.check({line}, {stated!r}, {bool(comment['about'])}, ({subject}))"
        return [*before, ast.increment_lineno(ast.parse(call), line - 1).body[0]]

    visit_Assign = visit_AugAssign = visit_Expr


def run(page):
    """Run the examples as one program in `__main__`, with the line numbers that they have in the page."""
    text, program = Path(page).read_text("utf-8"), ""
    for example in EXAMPLE.finditer(text):
        program += "\n" * (text.count("\n", 0, example.start(1)) - program.count("\n")) + example[1]
    linecache.cache["<page>"] = (len(program), None, program.splitlines(True), "<page>")  # as a notebook does
    exec(compile(Checks(program).visit(ast.parse(program)), "<page>", "exec"), vars(sys.modules["__main__"]))
    assert not unchecked, f"These lines state a value, but never ran: {unchecked}"
