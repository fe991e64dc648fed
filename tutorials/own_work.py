"""Notice an answer that hands its exercise to the library.

We watch the calls that the answer makes as it runs, so neither an alias nor a helper hides one, and the reader's
other code may use what it likes. This keeps an honest reader on the exercise. It does not stop a determined cheat.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

PACKAGES = ("minigrad", "optim", "models")
RULE_BASE = "optim.methods.first_order.base"  # a reader's own `optim.Rule` inherits from here


@dataclass(frozen=True)
class Tools:
    """What an answer may use: in words, and as the modules and functions that it must do without."""

    words: str
    without_modules: tuple[str, ...]
    without_functions: tuple[str, ...] = ()


NUMPY = Tools("plain NumPy", PACKAGES)
TENSORS = Tools("NumPy or tensor operations, but no autodiff", ("minigrad.core.autodiff", "optim", "models"))
AUTODIFF = Tools("NumPy and minigrad, but neither optim nor models", ("optim", "models"))


def is_from_library(answer: Any) -> bool:
    """Whether the answer is one of the library's functions under another name."""
    return str(getattr(getattr(answer, "func", answer), "__module__", "")).split(".")[0] in PACKAGES


@contextmanager
def borrowings(tools: Tools, reader: str, grader: dict[str, Any]) -> Iterator[list[int]]:
    """Collect the lines at which the module named `reader` goes beyond its tools.

    `grader` holds the grader's globals. What its functions do is not the reader's doing, even if the answer calls them.
    """
    lines: list[int] = []
    prefixes = tuple(f"{module}." for module in tools.without_modules)

    def on_event(frame: FrameType, event: str, _: object) -> None:
        if event != "call" or lines:
            return
        module = f"{frame.f_globals.get('__name__')}."
        is_named = frame.f_code.co_name in tools.without_functions and module.startswith(PACKAGES)
        if not (is_named or module.startswith(prefixes)):
            return
        while (caller := frame.f_back) and caller.f_globals is not grader:
            if caller.f_globals.get("__name__") == reader:
                is_import = frame.f_code.co_filename.startswith("<frozen importlib")
                if not is_import and frame.f_globals.get("__name__") != RULE_BASE:
                    lines.append(caller.f_lineno)
                return
            frame = caller

    previous, was_collecting = sys.getprofile(), gc.isenabled()
    gc.disable()  # the collector calls into the library from whatever line it interrupts
    sys.setprofile(on_event)
    try:
        yield lines
    finally:
        sys.setprofile(previous)
        if was_collecting:
            gc.enable()
