"""What `summary` returns, and how it is shown."""

import textwrap
from dataclasses import dataclass
from html import escape

import numpy as np


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """A table with a row for each parameter. It prints as text, and a notebook shows it as a table.

    names, estimate, stderr  flat arrays, in the order of x's leaves
    pvalue                   two-sided, for the hypothesis that the parameter is 0
    low, high                the ends of the interval at `level`
    cov                      the covariance matrix of the estimates
    df                       the degrees of freedom of Student's t; infinite where the normal distribution is used
    title, notes             how the errors were found, and what to know before trusting them
    """

    names: np.ndarray
    estimate: np.ndarray
    stderr: np.ndarray
    pvalue: np.ndarray
    low: np.ndarray
    high: np.ndarray
    cov: np.ndarray
    level: float
    df: float
    title: str
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        cells = self._cells()
        first, *widths = (max(map(len, column)) for column in zip(*cells))
        lines = ["  ".join([name.ljust(first), *map(str.rjust, numbers, widths)]) for name, *numbers in cells]
        return "\n".join([self.title, *lines, *(textwrap.fill(note, 100) for note in self.notes)])

    def _repr_html_(self) -> str:
        tagged = lambda tag, texts: "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)
        header, *cells = self._cells()
        body = "".join(f"<tr>{tagged('th', row[:1])}{tagged('td', row[1:])}</tr>" for row in cells)
        table = f"<table><thead><tr>{tagged('th', header)}</tr></thead><tbody>{body}</tbody></table>"
        # The classes keep a notebook from reading a dollar sign in a name as the start of a formula.
        content = tagged("p", [self.title]) + table + tagged("p", self.notes)
        return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'

    def _cells(self) -> list[list[str]]:
        tail = 50 * (1 - self.level)
        cells = [["", "estimate", "stderr", "p-value", f"{tail:.6g}%", f"{100 - tail:.6g}%"]]
        for name, x, error, p, *ends in zip(self.names, self.estimate, self.stderr, self.pvalue, self.low, self.high):
            # Enough digits that a small error beside a large estimate still shows.
            digits = int(np.clip(np.log10(abs(x) / error) + 3, 5, 12)) if x and error else 5
            x, low, high = (f"{number:.{digits}g}" for number in (x, *ends))
            cells.append([" ".join(name.splitlines()), x, f"{error:.4g}", f"{p:.3g}", low, high])
        return cells


def listed(names: np.ndarray) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(names[:8]) + more
