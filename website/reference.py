"""The reference: a page for each public module, from its `__all__` and its docstrings."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from tutorials.recording import CHECKOUT, PACKAGES


def pages() -> Iterator[tuple[Path, str]]:
    """The path and the Markdown of each page."""
    for package in PACKAGES:
        module = import_module(package)
        yield from _pages(package, module)
        # A module at the top of a package is public too if it says what it offers and the manual names it.
        manual = "".join(page.read_text("utf-8") for page in CHECKOUT.glob("docs/**/*.md"))
        for path in sorted((CHECKOUT / package).glob("[!_]*.py")):
            name = f"{package}.{path.stem}"
            if path.stem not in public_names(module) and name in manual and hasattr(import_module(name), "__all__"):
                yield from _pages(name, import_module(name))


def public_names(module: ModuleType) -> list[str]:
    return [*module.__all__, *getattr(module, "_NOT_STARRED", ())]


def _pages(name: str, module: ModuleType) -> Iterator[tuple[Path, str]]:
    offered = {key: getattr(module, key) for key in sorted(public_names(module), key=str.lower)}
    modules = {key: value for key, value in offered.items() if inspect.ismodule(value)}
    parts = [f"# {name}", f"```{{py:module}} {name}\n```", markdown(inspect.getdoc(module))]
    if modules:
        parts.append("Its modules: " + ", ".join(f"[{key}]({name}.{key}.md)" for key in modules) + ".")
    parts += [_entry(key, value, offered) for key, value in offered.items() if key not in modules]
    yield Path("api", f"{name}.md"), "\n\n".join(parts)
    for key, value in modules.items():
        yield from _pages(f"{name}.{key}", value)


def _is_ours(value: Any) -> bool:
    return (getattr(value, "__module__", None) or "").split(".")[0] in PACKAGES


def _entry(name: str, value: Any, offered: dict[str, Any]) -> str:
    if not inspect.isclass(value):
        kind = "function" if callable(value) else "data"
        return _directive(kind, name + _signature(value), markdown(inspect.getdoc(value) if callable(value) else ""))
    parts = [markdown(inspect.getdoc(value))]
    # What comes from a class on the same page is told once, there.
    told = [base for base in value.__mro__[1:] if offered.get(base.__name__) is base]
    bases = [base for base in reversed(value.__mro__) if _is_ours(base) and not any(issubclass(x, base) for x in told)]
    members = {key: member for base in bases for key, member in vars(base).items()}
    parts += [f"It has the methods of {{py:class}}`{base.__name__}`." for base in told[:1]]
    for key, member in sorted(members.items()):
        if key.startswith("_") and key != "__call__":
            continue
        if isinstance(member, property) and member.__doc__:
            parts.append(_directive("property", key, markdown(inspect.getdoc(member))))
        elif inspect.isroutine(member) and _is_ours(member) and member.__doc__:
            parts.append(_directive("method", key + _signature(getattr(value, key)), markdown(inspect.getdoc(member))))
    return _directive("class", name + _signature(value), "\n\n".join(parts))


def _signature(value: Any) -> str:
    """The parameters and their defaults. The annotations are mostly `Any`, and would bury them."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):  # not callable, or an exception class
        return ""
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return re.sub(r"<function (\S+) at \w+>|<class '(\S+)'>", r"\1\2", str(inspect.Signature(bare)))


def _directive(kind: str, signature: str, body: str) -> str:
    return fenced(f"{{py:{kind}}} {signature}", "\n" + body)


def fenced(kind: str, text: str) -> str:
    """A fenced block, with a longer fence than any in the text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{kind}\n{text.rstrip()}\n{fence}"


def markdown(docstring: str | None) -> str:
    """A docstring as Markdown. Examples and aligned lines keep their layout, and the * of x* stays a star."""
    parts = []
    for paragraph in re.split(r"\n\s*\n", docstring or ""):
        prose, prompt, example = paragraph.partition(">>> ")
        if re.search(r"^    |\S   +\S", prose, re.MULTILINE):
            parts.append(fenced("text", textwrap.dedent(prose)))
        else:
            parts.append(re.sub(r"(`[^`]*`)|([*_<>\[\]$\\|#])", lambda found: found[1] or "\\" + found[2], prose))
        if prompt:
            parts.append(fenced("pycon", prompt + example))
    return "\n\n".join(parts)
