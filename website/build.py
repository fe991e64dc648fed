"""Build the site in out/site: `python -m website.build`. Pages, lessons, examples and public names are all discovered.

The pages are gathered as Markdown in a copy of the checkout's layout, so that their links hold. Sphinx does the rest.
"""

import argparse
import ast
import html
import os
import re
import shutil
import tempfile
from pathlib import Path

from sphinx.cmd.build import build_main

from tutorials import recording
from tutorials.recording import CHECKOUT
from website import reference
from website.folding import Plotting
from website.links import broken_links
from website.reference import fenced, markdown

LINK = re.compile(r"```.*?```|`[^`]*`|\]\((?!\w+:)([^)#\s]+)(#[^)\s]*)?\)", re.DOTALL)  # code is matched, to pass it by


class Pages:
    """The folder of Markdown files that Sphinx reads. Paths start from the checkout."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write(self, path: Path, text: str) -> Path:
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(text + "\n", encoding="utf-8")
        return path

    def add(self, path: Path) -> Path:
        """Add a Markdown file of the checkout, with whatever it links to."""
        page = self.write(Path("index.md") if path == Path("README.md") else path, "")  # links may lead back here
        return self.write(page, self.with_links((CHECKOUT / path).read_text("utf-8"), path.parent))

    def with_links(self, text: str, folder: Path) -> str:
        """The text, with each link to a file of the checkout leading to its counterpart on the site."""

        def relink(link: re.Match[str]) -> str:
            if not link[1] or not (CHECKOUT / folder / link[1]).exists():
                return link[0]  # Sphinx reports a broken one
            target = Path(os.path.normpath(folder / link[1]))
            anchor = link[2] if link[2] and target.suffix == ".md" else ""
            return f"]({Path(os.path.relpath(self.counterpart(target), folder)).as_posix()}{anchor})"

        return LINK.sub(relink, text)

    def counterpart(self, path: Path) -> Path:
        """The page or picture that stands for a file or folder of the checkout, added if it is not there yet."""
        source = CHECKOUT / path
        if source.is_dir():
            if (source / "README.md").exists():
                return self.counterpart(path / "README.md")
            names = sorted(each.name for each in source.glob("[!_.]*") if each.suffix in (".py", ".md"))
            listing = "\n".join(f"- [{name}]({name})" for name in names)
            return self.write(path / "index.md", f"# {path.as_posix()}/\n\n{self.with_links(listing, path)}")
        if path.suffix == ".md":
            page = Path("index.md") if path == Path("README.md") else path
            return page if (self.folder / page).exists() else self.add(path)
        if path.suffix == ".py":
            page = path.with_suffix(".md")
            if not (self.folder / page).exists():
                self.write(page, f"# {path.as_posix()}\n\n{fenced('python', source.read_text('utf-8'))}")
            return page
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, self.folder / path)
        return path

    def add_script(self, path: Path, run: recording.Recording | None) -> Path:
        """Add a lesson or an example: its prose and code, and after each cell what it printed and drew."""
        parts, cells = [], run.cells if run else recording.cells(CHECKOUT / path)
        if not cells[0].is_prose:
            tree = ast.parse(cells[0].source)
            parts += [f"# {path.name}", markdown(ast.get_docstring(tree))]
            if ast.get_docstring(tree):
                cells[0].source = "".join(cells[0].source.splitlines(True)[tree.body[0].end_lineno :])
        plotting = Plotting()
        for cell in cells:
            if cell.is_prose:
                parts.append(self.with_links(re.sub(r"^# ?", "", cell.source, flags=re.MULTILINE), path.parent))
            elif cell.source.strip():
                parts += _code(cell.source.strip("\n"), plotting)
            if cell.printed.strip():
                parts.append(fenced("{code-block} text", f":class: printed\n\n{cell.printed}"))
            for figure in {Path(name).with_suffix(""): name for name in cell.figures}.values():  # one format of each
                if figure.endswith(".html"):
                    parts.append(_explorer(run.folder / figure))
                    continue
                picture = Path(path.stem, f"{path.stem}-{Path(figure).name}")
                (self.folder / path.parent / path.stem).mkdir(parents=True, exist_ok=True)
                shutil.copy(run.folder / figure, self.folder / path.parent / picture)
                parts.append(f"![{markdown(Path(figure).stem)}](<{picture.as_posix()}>)")
        return self.write(path.with_suffix(".md"), "\n\n".join(parts))


def _code(source: str, plotting: Plotting) -> list[str]:
    """A cell's code without its plotting, and under it the whole cell, folded."""
    essence = plotting.removed_from(source)
    if essence == source:
        return [fenced("python", source)]
    shown = [fenced("python", essence)] if essence else []
    summary = "The same, with its plotting code" if essence else "The plotting code"
    return [*shown, f"<details><summary>{summary}</summary>", fenced("python", source), "</details>"]


def _explorer(page: Path) -> str:
    document = html.escape(page.read_text("utf-8"))
    attributes = f'class="explorer" title="{html.escape(page.stem)}" sandbox="allow-scripts" srcdoc="{document}"'
    return fenced("{raw} html", f"<iframe {attributes}></iframe>")


def manual(checkout: Path) -> dict[str, list[Path]]:
    """The pages under docs/, in a section for each folder, in the order in which the manual's index links to them."""
    index = Path("docs/README.md") if (checkout / "docs/README.md").exists() else Path("README.md")
    links = [link[1] for link in LINK.finditer((checkout / index).read_text("utf-8")) if link[1]]
    linked = [index, *(Path(os.path.normpath(index.parent / link)) for link in links)]
    found = sorted(path.relative_to(checkout) for path in checkout.glob("docs/**/*.md"))
    sections: dict[str, list[Path]] = {}
    for path in sorted(found, key=[*linked, *found].index):  # those without a link come last
        sections.setdefault(path.parts[1].capitalize() if len(path.parts) > 2 else "Manual", []).append(path)
    return sections


def in_checkout(pattern: str) -> list[Path]:
    return sorted(path.relative_to(CHECKOUT) for path in CHECKOUT.glob(pattern))


def gather(pages: Pages, shelf: Path, may_run: bool) -> None:
    """Write every page, and the table of contents."""

    def script(path: Path) -> Path:
        run = recording.find(CHECKOUT / path, shelf)
        if not run:
            print(f"running {path}" if may_run else f"{path} has no recording, so it shows no results", flush=True)
            run = recording.record(CHECKOUT / path, shelf) if may_run else None
        return pages.add_script(path, run)

    sections = {caption: [pages.add(path) for path in paths] for caption, paths in manual(CHECKOUT).items()}
    sections |= {
        "Course": [*map(pages.add, in_checkout("tutorials/*.md")), *map(script, in_checkout("tutorials/lessons/*.py"))],
        "Examples": [*map(pages.add, in_checkout("examples/*.md")), *map(script, in_checkout("examples/**/[!_]*.py"))],
        "API": [pages.write(path, text) for path, text in reference.pages()],
    }
    index = pages.folder / pages.add(Path("README.md"))
    with index.open("a", encoding="utf-8") as text:
        for caption, paths in sections.items():
            if paths:
                entries = "\n".join(path.as_posix() for path in paths)
                print("\n" + fenced("{toctree}", f":hidden:\n:caption: {caption}\n\n{entries}"), file=text)

    listed = {index, *(pages.folder / path for paths in sections.values() for path in paths)}
    for page in set(pages.folder.rglob("*.md")) - listed:  # reached by links alone
        page.write_text("---\norphan: true\n---\n" + page.read_text("utf-8"), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m website.build", description="Build the site in out/site.")
    parser.add_argument("--no-run", action="store_true", help="run no script, and show only recorded results")
    options = parser.parse_args()
    shelf, site = Path(os.environ.get("RECORDINGS", CHECKOUT / "out" / "recordings")), CHECKOUT / "out" / "site"

    with tempfile.TemporaryDirectory() as scratch:
        pages = Pages(Path(scratch, "pages"))
        gather(pages, shelf, may_run=not options.no_run)
        shutil.rmtree(site, ignore_errors=True)
        settings = ["--conf-dir", str(CHECKOUT / "website"), "--doctree-dir", str(Path(scratch, "trees"))]
        failed = build_main([str(pages.folder), str(site), *settings, "--quiet", "--fail-on-warning"])
    problems = broken_links(site)
    if failed or problems:
        raise SystemExit("\n".join([*problems, "The site has faults: see above."]))
    print(f"The site is at {site / 'index.html'}")


if __name__ == "__main__":
    main()
