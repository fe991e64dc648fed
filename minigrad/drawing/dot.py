"""A scene in Graphviz's DOT language, and DOT as an image."""

from __future__ import annotations

import html
import os
import shutil
from pathlib import Path
from typing import Any

import graphviz
import numpy as np

from minigrad.core.graph import BUNDLE, Node
from minigrad.drawing.scene import MAX_NODES, Scene

FONT = "Helvetica,Arial,sans-serif"
INK, FAINT, RED = "#1f2933", "#66717e", "#b3261e"
GRAPH = {"rankdir": "LR", "fontname": FONT, "nodesep": "0.22", "ranksep": "0.28", "pad": "0.15"}
NODE = {
    "shape": "box", "style": "rounded,filled", "fillcolor": "white", "color": FAINT, "fontname": FONT,
    "margin": "0.1,0.05", "width": "0.3", "height": "0.3",
}  # fmt: skip
EDGE = {"color": FAINT, "arrowsize": "0.7", "fontname": FONT, "fontsize": "9", "fontcolor": FAINT}
ROLES = {  # fill and border; shapes differ too, for print in grey
    "input": {"fillcolor": "#dbeafe", "color": "#2563eb", "style": "filled"},
    "parameter": {"fillcolor": "#fef3c7", "color": "#d97706", "style": "filled", "penwidth": "2"},
    "output": {"fillcolor": "#d1fae5", "color": "#059669", "peripheries": "2"},
    "constant": {"fillcolor": "#f1f3f5", "color": "#c3c9d0", "style": "filled"},
    "op": {},
}
GROUPS = {  # title, fill and line
    "reverse": ("backward pass", "#fdf0ee", RED),
    "forward": ("tangents (forward mode)", "#eef8f8", "#0f766e"),
    "kernel": ("kernel", "#f3effc", "#6d4bc3"),
}
_SYMMETRIC = {"add", "multiply", "chain", "maximum", "minimum", "equal", "not_equal", "logaddexp", "hypot"}
_MAX_VALUES = 6
_MAX_LETTERS = 200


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


def picture(scene: Scene) -> Picture:
    inputs, omitted = scene.walk()
    # A bare number is drawn once for each use, beside the op that uses it.
    numbers = {x for x in inputs if scene.role(x) == "constant" and not x.shape and x not in scene.roots}
    ids = {node: f"n{i}" for i, node in enumerate(inputs) if node not in numbers}
    dot = Picture(graph_attr=GRAPH, node_attr=NODE, edge_attr=EDGE)
    boxes = {group: _box(*group) for group in sorted({scene.groups[node] for node in ids if node in scene.groups})}
    edges = []
    for node, name in ids.items():
        box = boxes[scene.groups[node]] if node in scene.groups else dot
        box.node(name, _label(scene, node), **ROLES[scene.role(node)])
        drawn = set()
        for position, x in enumerate(inputs[node], 1):
            source = f"{name}_{position}" if x in numbers else ids.get(x, "omitted")
            if x in numbers:
                box.node(source, _table([_text(_values(x.value))]), shape="plain", style="")
            if source not in drawn or len(inputs[node]) == 2:  # x * x has two edges, a long concatenation does not
                drawn.add(source)
                edges.append((source, name, _edge_style(scene, x, node, position)))
    for box in boxes.values():
        dot.subgraph(box)
    for source, target, style in edges:
        dot.edge(source, target, **style)

    note = scene.note
    if omitted:
        dot.node("omitted", f"{omitted:,} more nodes", style="dashed")
        note = f"Cut to the {MAX_NODES} nodes nearest to the result; {omitted:,} more are not shown."
    dot.attr(label=_legend({scene.role(node) for node in ids}, note))
    return dot


def _edge_style(scene: Scene, source: Node, target: Node, position: int) -> dict[str, str]:
    style = {"weight": "8"} if source.inputs else {}  # keeps the chain of ops straight, with the leaves beside it
    if len(scene.recipe(target)[1]) > 1 and target.op.name not in _SYMMETRIC:
        style["label"] = str(position)
    kind = scene.groups.get(target, ("",))[0]
    if kind in ("reverse", "forward"):
        saved = source not in scene.groups and scene.role(source) != "constant"  # kept from the function's own run
        style.update({"style": "dashed", "color": "#a9b1ba", "weight": "1"} if saved else {"color": GROUPS[kind][2]})
    return style


def _box(kind: str, number: int) -> graphviz.Digraph:
    title, fill, line = GROUPS[kind]
    style = {"style": "rounded,filled", "fillcolor": fill, "color": line, "fontcolor": line, "fontsize": "12"}
    label = f"{title} {number}" if number else title
    return graphviz.Digraph(f"cluster_{kind}_{number}", graph_attr={"label": label, "labeljust": "l", **style})


def _label(scene: Scene, node: Node) -> str:
    rows = []
    if name := node.name or scene.names.get(node):
        rows.append(f"<B>{_text(str(name))}</B>")
    if node.inputs:
        rows.append(_text(scene.recipe(node)[0] or _operation(node)))
    elif not name:
        rows.append(_text(scene.role(node), FAINT))
    if node.dtype is not BUNDLE:
        rows.append(
            _text(str(node.shape or "scalar") + ("" if node.dtype.kind == "f" else f" {node.dtype}"), FAINT, 10)
        )
        if node.value is not None and 0 < node.value.size <= _MAX_VALUES:
            rows.append(_text(_values(node.value), INK, 11))
        elif node.value is not None and node.value.size and not node.inputs and node.value.min() == node.value.max():
            rows.append(_text(f"all {_values(node.value.min())}", INK, 11))
    if node in scene.gradients:
        g = scene.gradients[node]
        g = np.asarray(g.numpy() if hasattr(g, "numpy") else g)
        rows.append(
            _text(f"grad {_values(g)}" if g.size <= _MAX_VALUES else f"|grad| {np.linalg.norm(g):.3g}", RED, 11)
        )
    return _table(rows)


def _operation(node: Node) -> str:
    """The op's name, with the parameters that the shapes do not give away."""
    name, params = node.op.name, node.params
    if name == "chain":  # the product of the chain rule
        return "multiply"
    if name == "pick":
        return f"result {params['index']}"
    if name == "scatter":
        return "at[ ].add" if params["add"] else "at[ ].set"
    if "window" in params:
        lengths = params.get("shape") or node.inputs[0].shape[len(node.inputs[0].shape) - len(params["window"]) :]
        return f"{name} [{', '.join(map(_index, params['window'], lengths))}]"
    if "dtype" in params:
        return f"{name} {params['dtype']}"
    rank = len(node.inputs[0].shape)
    axes = params.get("axes", (params["axis"],) if "axis" in params else ())
    if axes and (len(axes) < rank or (name == "transpose" and rank > 2)):
        return f"{name}, axis {', '.join(str(axis % rank) for axis in axes)}"
    return name


def _index(part: int | range, length: int) -> str:
    if isinstance(part, int):
        return str(part)
    if part == range(length):
        return ":"
    return f"{part.start}:{part.stop if part.stop >= 0 else ''}" + (f":{part.step}" if part.step != 1 else "")


def _values(value: Any) -> str:
    if np.ndim(value):
        return f"[{', '.join(map(_values, value))}]"
    return f"{value + 0.0:.4g}" if value.dtype.kind == "f" else str(value)  # + 0.0 turns -0 into 0


def _text(text: str, colour: str = INK, size: int = 13) -> str:
    """Any text, safe in an HTML-like label, where Graphviz gives a meaning to backslashes too."""
    text = text if len(text) <= _MAX_LETTERS else text[:_MAX_LETTERS] + "…"
    text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    escaped = html.escape(text).replace("\\", "\\\\")
    return f'<FONT COLOR="{colour}" POINT-SIZE="{size}">{escaped}</FONT>'


def _table(rows: list[str]) -> str:
    cells = "".join(f"<TR><TD>{row}</TD></TR>" for row in rows)
    return f'<<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="1">{cells}</TABLE>>'


def _legend(roles: set[str], note: str) -> str:
    cells = [
        f'<TD BORDER="1" COLOR="{style["color"]}" BGCOLOR="{style["fillcolor"]}">{_text(role, INK, 10)}</TD>'
        for role, style in ROLES.items()
        if role in roles and style
    ]
    cells += [f"<TD>{_text(note, RED, 11)}</TD>"] if note else []
    return f'<<TABLE BORDER="0" CELLSPACING="6" CELLPADDING="3"><TR>{"".join(cells)}</TR></TABLE>>' if cells else ""
