"""A scene in Graphviz's DOT language, and DOT as an image."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any

import graphviz

from minigrad.core.graph import Node
from minigrad.drawing import labels
from minigrad.drawing.folding import MAX_NODES, Item, View, is_number, is_saved
from minigrad.drawing.labels import FAINT, INK, PLUM, RED
from minigrad.drawing.rows import laid_out
from minigrad.drawing.scene import NEXT_TURN, Scene, sweep_of
from minigrad.transforms.marks import Place

FONT = "Helvetica,Arial,sans-serif"
VIOLET, ORANGE = "#6d4bc3", "#b45309"
GRAPH = {"fontname": FONT, "nodesep": "0.22", "ranksep": "0.28", "pad": "0.15"}
NODE = {
    "shape": "box", "style": "rounded,filled", "fillcolor": "white", "color": FAINT, "fontname": FONT,
    "margin": "0.1,0.05", "width": "0.3", "height": "0.3",
}  # fmt: skip
EDGE = {"color": FAINT, "arrowsize": "0.7", "fontname": FONT, "fontsize": "9", "fontcolor": FAINT}
POINT = {"shape": "point", "width": "0.01", "height": "0.01"}
ROLES = {  # fill and border; shapes differ too, for print in grey
    "input": {"fillcolor": "#dbeafe", "color": "#2563eb", "style": "filled"},
    "parameter": {"fillcolor": "#fef3c7", "color": "#d97706", "style": "filled", "penwidth": "2"},
    "state": {"fillcolor": "#fae8ff", "color": PLUM, "style": "filled,diagonals"},
    "output": {"fillcolor": "#d1fae5", "color": "#059669", "peripheries": "2"},
    "constant": {"fillcolor": "#f1f3f5", "color": "#c3c9d0", "style": "filled"},
    "op": {},
}
BOXES = {  # fill and line
    "module": ("#6d4bc312", VIOLET),  # nearly clear, so that each level is a shade darker
    "function": ("#6d4bc312", VIOLET),
    "kernel": ("#f3effc", VIOLET),
    "control": ("#fff7ed", ORANGE),
    "branch": ("white", ORANGE),
    "random": ("white", FAINT),
    "reverse": ("#fdf0ee", RED),
    "forward": ("#eef8f8", "#0f766e"),
}


class Picture(graphviz.Digraph):
    """A `graphviz.Digraph` that renders through Graphviz's `dot` if that is installed, or else through pygraphviz."""

    def write(self, path: str | os.PathLike[str]) -> None:
        """Save as .svg, .png, .pdf or .dot, according to the suffix."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".svg", ".png", ".pdf", ".dot"):
            raise ValueError(f"a picture is written as .svg, .png, .pdf or .dot, not as {os.fspath(path)!r}")
        Path(path).write_bytes(self.source.encode() if suffix == ".dot" else self.pipe(suffix[1:]))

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

    def _repr_svg_(self) -> str:
        return self.pipe("svg", encoding="utf-8")

    def _repr_mimebundle_(self, *args: Any, **kwargs: Any) -> dict[str, str]:
        return {"image/svg+xml": self._repr_svg_()}


def picture(scene: Scene, depth: int | None, direction: str, values: bool) -> Picture:
    view, rows = laid_out(scene, depth, wraps=scene.has_modules and direction in ("LR", "RL"))
    ids = {item: f"n{i}" for i, item in enumerate(view.edges) if not is_number(scene, item)}
    dot = Picture(graph_attr={"rankdir": direction, **GRAPH}, node_attr=NODE, edge_attr=EDGE)
    clusters = _clusters(dot, view, {item: rows[item] for item in ids})
    edges, roles = [], set()
    returns: dict[tuple[int, str], dict[str, str]] = {}  # the values that go on in a later row, with their style
    for item, name in ids.items():
        cluster, role = clusters[rows[item], view.places[item]], _role(scene, view, item)
        roles.add(role)
        if isinstance(item, Node):
            cluster.node(name, labels.of_node(scene, item, values), **ROLES[role])
        else:
            label = labels.of_folded(scene, item, view.members[item], view.results[item], values)
            cluster.node(name, label, **_folded_style(item, role))
        drawn = set()
        for position, (x, label) in enumerate(view.edges[item], 1):
            source = ids.get(x, "omitted")
            if isinstance(x, Node) and x in view.edges and is_number(scene, x):
                source = f"{name}_{position}"
                cluster.node(source, labels.table([labels.text(labels.numbers(x.value))]), shape="plain", style="")
            if source not in drawn or len(view.edges[item]) == 2:  # x * x has two edges, a long concatenation does not
                drawn.add(source)
                style = _edge_style(scene, view, x, item, label)
                if x in ids and rows[x] != rows[item] and label != NEXT_TURN:
                    earlier, source = source, f"{source}_row{rows[item]}"
                    if isinstance(x, Node) and not x.inputs and x not in scene.rewired:  # a leaf is drawn again
                        dot.node(source, labels.of_node(scene, x, values), **ROLES[scene.role(x)])
                    else:
                        returns[rows[item], earlier] = style
                edges.append((source, name, style))
    for row, place in reversed(clusters):  # a subgraph is copied, so the inner ones go first
        if place:
            clusters[row, place[:-1]].subgraph(clusters[row, place])
    if any(rows.values()):
        _add_margin(dot, returns, {rows[item]: ids[item] for item in reversed(rows) if item in ids})
    for source, target, style in edges:
        dot.edge(source, target, **style)
    if view.omitted:
        dot.node("omitted", f"{view.omitted:,} more nodes", style="dashed")
    dot.attr(label=_legend(scene, view, roles))
    return dot


def _clusters(dot: Picture, view: View, rows: dict[Item, int]) -> dict[tuple[int, Place], graphviz.Digraph]:
    """A subgraph for each box, and for each further row on which it goes on."""
    clusters: dict[tuple[int, Place], graphviz.Digraph] = {(row, ()): dot for row in rows.values()}
    for item in sorted(rows, key=lambda item: (rows[item], -max(node.order for node in view.members[item]))):
        for end in range(1, len(view.places[item]) + 1):
            row, place = rows[item], view.places[item][:end]
            if (row, place) not in clusters:
                fill, line = BOXES[place[-1].kind]
                label = labels.of_box(place[-1], line, continued=(row - 1, place) in clusters)
                look = {"style": "rounded,filled", "fillcolor": fill, "color": line, "fontcolor": line}
                side = "r" if place[-1].kind == "module" else "l"  # away from where a residual edge comes in
                title = {"label": label, "labeljust": side, "fontsize": "12"}
                clusters[row, place] = graphviz.Digraph(f"cluster_{len(clusters)}", graph_attr=look | title)
    return clusters


def _add_margin(dot: Picture, returns: dict[tuple[int, str], dict[str, str]], firsts: dict[int, str]) -> None:
    """Graphviz knows no rows. A value goes back to a point in the margin, and the points hold the rows in order."""
    margin, above = graphviz.Digraph(graph_attr={"rank": "min"}), None
    for row, first in sorted(firsts.items()):
        sources = [source for other, source in returns if other == row]
        for source in sources:  # it comes back above the row, and goes down to its start
            style = returns[row, source] | {"label": "", "arrowhead": "none", "weight": "1"}
            dot.edge(source, f"{source}_back{row}", **style)
            margin.edge(f"{source}_back{row}", f"{source}_row{row}", **style)
        points = [f"{source}_{part}{row}" for source in sources for part in ("back", "row")] or [f"start{row}"]
        if not sources:
            dot.edge(points[0], first, style="invis")
        for point in points:
            margin.node(point, **POINT, style="filled" if sources else "invis")
        for upper, lower in zip([above, *points[1::2]], points[::2]):
            if upper:
                margin.edge(upper, lower, style="invis")
        above = points[-1]
    dot.graph_attr["newrank"] = "true"  # ranks the nodes of all boxes together
    dot.subgraph(margin)


def _role(scene: Scene, view: View, item: Item) -> str:
    if isinstance(item, Node):
        return scene.role(item)
    return "output" if any(node in scene.roots for node in view.results[item]) else "op"


def _folded_style(place: Place, role: str) -> dict[str, str]:
    line = BOXES[sweep_of(place) or place[-1].kind][1]
    return {"fillcolor": "#ede9fe" if line == VIOLET else "white", "color": line, "penwidth": "1.6"} | ROLES[role]


def _edge_style(scene: Scene, view: View, source: Item, target: Item, label: str) -> dict[str, str]:
    is_leaf = view.edges.get(source) == []
    style = {} if is_leaf else {"weight": "8"}  # keeps the chain of ops straight, with the leaves beside it
    if label:
        style["label"] = label
    if label == NEXT_TURN:
        return style | {"color": ORANGE, "fontcolor": ORANGE, "constraint": "false"}
    if kind := sweep_of(view.places[target]):
        saved = is_saved(scene, view, source)
        style.update({"style": "dashed", "color": "#a9b1ba", "weight": "1"} if saved else {"color": BOXES[kind][1]})
    return style


def _legend(scene: Scene, view: View, roles: set[str]) -> str:
    cells = [
        f'<TD BORDER="1" COLOR="{style["color"]}" BGCOLOR="{style["fillcolor"]}">{labels.text(role, INK, 10)}</TD>'
        for role, style in ROLES.items()
        if role in roles and style
    ]
    remarks = [": ".join(filter(None, [scene.whole.title, labels.parameter_count(scene.whole)]))] if scene.whole else []
    if view.deepest is not None:
        remarks.append(f"Boxes are folded; depth={view.deepest} opens them all")
    remarks += ["Values kept for the derivative have no edges"] * view.hides_saved
    cells += [f"<TD>{labels.text('. '.join(remarks) + '.', INK, 11)}</TD>"] if remarks else []
    note = scene.note
    if view.omitted:
        note = f"Cut to the {MAX_NODES} nodes nearest to the result; {view.omitted:,} more are not shown."
    cells += [f"<TD>{labels.text(note, RED, 11)}</TD>"] if note else []
    return f'<<TABLE BORDER="0" CELLSPACING="6" CELLPADDING="3"><TR>{"".join(cells)}</TR></TABLE>>' if cells else ""
