"""Tell the statements of a script that only draw from those that carry its idea."""

import ast
import re


class Plotting:
    """Follows a script's figures, axes and lines from cell to cell, by the names that hold them."""

    def __init__(self) -> None:
        self.names = {"plt", "OUT"}

    def removed_from(self, source: str) -> str:
        """The code without the statements that only draw."""
        hidden: set[int] = set()
        self._hide(ast.parse(source).body, hidden)
        if not hidden:
            return source
        kept = "\n".join(line for number, line in enumerate(source.splitlines(), start=1) if number not in hidden)
        return re.sub(r"\n{3,}", "\n\n", kept).strip("\n")

    def _hide(self, statements: list[ast.stmt], hidden: set[int]) -> bool:
        """Add the lines of those that only draw, and return whether all do."""
        verdicts = [self._only_draws(statement, hidden) for statement in statements]
        for statement, draws in zip(statements, verdicts):
            if draws:
                hidden.update(range(statement.lineno, statement.end_lineno + 1))
        return all(verdicts)

    def _only_draws(self, statement: ast.stmt, hidden: set[int]) -> bool:
        match statement:
            case ast.Expr(value):
                return self._is_drawing(value)
            case ast.Assign([target], value):
                return self._bind(target, value)
            case ast.For(target, ast.Call(ast.Name("zip"), sequences)) if isinstance(target, ast.Tuple):
                for part, sequence in zip(target.elts, sequences):
                    self._bind(part, sequence)
            case ast.For(target, sequence):
                self._bind(target, sequence)
            case ast.If():
                pass
            case _:
                return False
        return not statement.orelse and self._hide(statement.body, hidden)

    def _bind(self, target: ast.expr, value: ast.expr) -> bool:
        names = {node.id for node in ast.walk(target) if isinstance(node, ast.Name)}
        draws = self._is_drawing(value)
        self.names = self.names | names if draws else self.names - (names - {"OUT"})
        return draws

    def _is_drawing(self, value: ast.expr) -> bool:
        """Whether it starts from a figure's name, as `axes[0].plot(x)` does."""
        while isinstance(value, ast.Call | ast.Attribute | ast.Subscript):
            value = value.func if isinstance(value, ast.Call) else value.value
        return isinstance(value, ast.Name) and value.id in self.names
