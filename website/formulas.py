"""Typeset the formulas that a sentence holds as plain text, such as Δₖ ≤ D²/(2γk) or k^(−2μc), in HTML.

Variables become italic, and indices and powers true sub- and superscripts. A formula still wraps like text.
"""

import html
import re
import unicodedata
from itertools import groupby
from operator import itemgetter

FUNCTIONS = "arg|max|min|sup|log|exp|sinh|cosh|tanh|sin|cos|tr|Var|Cov|dist|sign|mean|relu|Rad"
SHORT_WORDS = "a|am|an|as|at|be|by|do|go|he|if|in|is|it|me|my|no|of|on|or|so|th|to|up|us|we|ba|le|su"  # and surnames
OPERATORS = set("=<>≤≥≈≠+−×·←→±∈")
SUBSCRIPTS = "₀-₎ₐ-ₜᵢ-ᵪⱼ"
SUPERSCRIPTS = "⁰ⁱ⁴-ⁿ¹²³ᴬ-ᵡʰ-ʸˢˣᶜ"
SYMBOL = re.compile(rf"[Α-ω{SUBSCRIPTS}{SUPERSCRIPTS}∇∂√‖|⟨⟩∞ℓẋ^=+−·′½¼\u0300-\u036f]")
PIECE = re.compile(
    rf"\^\((?P<power>(?:[^()]|\([^()]*\))*)\)|\^(?P<short_power>[\w.]*\w|½)|_(?P<index>[a-z]+)"
    rf"|(?P<low>[{SUBSCRIPTS}]+)|(?P<high>[{SUPERSCRIPTS}]+|\*)|(?P<name>{FUNCTIONS})"
    r"|(?P<letter>[A-Za-zα-ωẋē][\u0300-\u036f]?)|."
)


def typeset(sentence: str) -> str:
    """The text as HTML."""
    words = re.split(r"(\s+|-)", sentence)  # the odd ones are what lies between words
    padded = ["", "", *words, "", ""]
    in_formula = [i % 2 == 0 and _is_formula(word, padded[i], padded[i + 4]) for i, word in enumerate(words)]
    for i in range(1, len(words), 2):  # a formula goes on across a space, so that a power may hold one
        in_formula[i] = words[i] != "-" and in_formula[i - 1] and in_formula[i + 1]
    parts = []
    for is_formula, run in groupby(zip(words, in_formula), key=itemgetter(1)):
        text = "".join(word for word, _ in run)
        parts.append(f'<span class="inline">{_marked_up(text)}</span>' if is_formula else html.escape(text))
    return "".join(parts)


def _is_formula(word: str, before: str, after: str) -> bool:
    if not word or re.search(r"[\"'À-ÖØ-öø-ÿ]", word):
        return False
    if word in OPERATORS:
        return True
    is_operand = before in OPERATORS or after in OPERATORS
    core = word.strip("(),.;:?!")
    if re.fullmatch(FUNCTIONS, core):
        return is_operand or (core != "mean" and core != "sign" and len(after.strip(",.")) == 1 and after != "a")
    letters = re.findall("[A-Za-z]+", re.sub(FUNCTIONS, " ", word))
    has_symbol = bool(SYMBOL.search(word))
    if any(len(run) > (3 if has_symbol else 2) for run in letters):
        return False
    if has_symbol:
        return True
    if core.isalpha() and len(core) > 2:
        return False
    if not letters or re.fullmatch(SHORT_WORDS, core.lower()) or core == "I":
        return is_operand and len(letters) <= 1 and all(len(run) == 1 for run in letters)
    return True


def _marked_up(formula: str) -> str:
    def piece(found: re.Match[str]) -> str:
        text = found[found.lastgroup or 0]
        match found.lastgroup:
            case "power" | "short_power":
                return f"<sup>{_marked_up(text)}</sup>"
            case "high":
                return f"<sup>{'∗' if text == '*' else _marked_up(unicodedata.normalize('NFKC', text))}</sup>"
            case "index" | "low":
                return f"<sub>{_marked_up(unicodedata.normalize('NFKC', text))}</sub>"
            case "letter":
                return f"<i>{text}</i>"
        return html.escape(text)

    return PIECE.sub(piece, formula)
