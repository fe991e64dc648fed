"""`Picture`: what `draw` returns, and the ways to write and show it."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import graphviz

if TYPE_CHECKING:
    from minigrad.drawing.explorer import Explorer
    from minigrad.drawing.scene import Scene

SUFFIXES = ".svg", ".png", ".pdf", ".dot", ".html"


class Picture(graphviz.Digraph):
    """A `graphviz.Digraph` that renders through Graphviz's `dot` if that is installed, or else through pygraphviz."""

    scene: Scene

    def write(self, path: str | os.PathLike[str]) -> None:
        """Save as .svg, .png, .pdf or .dot, according to the suffix; or as .html, which is the explorer."""
        suffix = Path(path).suffix.lower()
        if suffix not in SUFFIXES:
            raise ValueError(f"a picture is written as one of {', '.join(SUFFIXES)}, not as {os.fspath(path)!r}")
        if suffix == ".html":
            content = self.explore().html.encode()
        else:
            content = self.source.encode() if suffix == ".dot" else self.pipe(suffix[1:])
        Path(path).write_bytes(content)

    def explore(self, height: int = 560) -> Explorer:
        """The graph to search, enter and step through. It shows itself in a notebook, so many pixels high."""
        from minigrad.drawing.explorer import explorer

        return explorer(self.scene, height)

    def pipe(self, format: str | None = None, *args: Any, **options: Any) -> Any:
        """The rendered picture, as bytes or, with `encoding`, as text. The arguments are those of `Digraph.pipe`."""
        if shutil.which("dot"):
            return super().pipe(format, *args, **options)
        try:
            import pygraphviz
        except ImportError:
            raise ImportError(
                "rendering a picture needs Graphviz's `dot` program or pygraphviz (pip install 'minigrad[plot]'); "
                "writing a .dot file needs neither"
            ) from None
        image = pygraphviz.AGraph(string=self.source).draw(
            format=format or self.format, prog=options.get("engine") or self.engine
        )
        return image.decode(options["encoding"]) if options.get("encoding") else image

    def _render(self, engine: str, format: str, filepath: str, *, outfile: str | None = None, **options: object) -> str:
        """What `Digraph.render` and `view` call once they have saved the source."""
        outfile = outfile or f"{filepath}.{format}"
        Path(outfile).write_bytes(self.pipe(format, engine=engine))
        return os.fspath(outfile)

    def _repr_svg_(self) -> str:
        return self.pipe("svg", encoding="utf-8")

    def _repr_mimebundle_(self, *args: object, **kwargs: object) -> dict[str, str]:
        return {"image/svg+xml": self._repr_svg_()}
