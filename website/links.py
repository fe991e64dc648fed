"""Check a built site: each link within it leads to a file and an anchor, and nothing is loaded from the network."""

from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Page(HTMLParser):
    """The anchors of an HTML file, and each address in it with its tag."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.anchors: set[str | None] = set()
        self.addresses: set[tuple[str, str]] = set()
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.anchors.add(dict(attrs).get("id"))
        self.addresses |= {(tag, value) for key, value in attrs if key in ("href", "src") and value}


def broken_links(site: Path) -> list[str]:
    """A line for each fault."""
    pages, problems = {path.resolve(): Page(path) for path in sorted(site.rglob("*.html"))}, []
    for path, page in pages.items():
        for tag, address in sorted(page.addresses):
            parts, where = urlsplit(address), f"{path.relative_to(site.resolve())}: {address}"
            if parts.scheme or parts.netloc:
                if tag != "a" and parts.scheme != "data":
                    problems.append(f"{where} would be loaded from the network")
                continue
            target = (path.parent / unquote(parts.path)).resolve() if parts.path else path
            if not (target.is_file() and target.is_relative_to(site.resolve())):
                problems.append(f"{where} leads to no file of the site")
            elif parts.fragment and target in pages and unquote(parts.fragment) not in pages[target].anchors:
                problems.append(f"{where} leads to no anchor")
    return problems
