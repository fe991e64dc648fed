"""A scene in Graphviz's DOT language."""

from __future__ import annotations

import graphviz

from minigrad.core.graph import Node
from minigrad.drawing import labels, local
from minigrad.drawing.folding import MAX_NODES, Item, View, is_number, is_saved
from minigrad.drawing.labels import FAINT, INK, PLUM, RED, TEAL
from minigrad.drawing.picture import Picture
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
    "forward": ("#eef8f8", TEAL),
}


def picture(scene: Scene, view: View, direction: str, values: bool, slopes: bool) -> Picture:
    loose = _loose_constants(scene, view)
    ids = {item: f"n{i}" for i, item in enumerate(view.edges) if not is_number(scene, item) and item not in loose}
    dot = Picture(graph_attr={"rankdir": direction, **GRAPH}, node_attr=NODE, edge_attr=EDGE)
    dot.scene = scene
    clusters = _clusters(dot, view, list(ids))
    edges, roles = [], set()
    for item, name in ids.items():
        cluster, role = clusters[view.places[item]], _role(scene, view, item)
        roles.add(role)
        written = _written_in(scene, view, item)
        if isinstance(item, Node):
            cluster.node(name, labels.of_node(scene, item, values, written), **ROLES[role])
        else:
            run = view.runs.get(item, [])
            label = labels.of_folded(scene, item, view.members[item], view.results[item], values, run)
            cluster.node(name, label, **_folded_style(item, role))
        drawn = set()
        for position, (x, label) in enumerate(view.edges[item]):
            if x in written:
                continue
            source = ids.get(x, "omitted")
            is_plain = label.isdigit() and (slopes or (written and len(view.edges[item]) == 2))  # no operand's number
            style = _edge_style(scene, view, x, item, "" if is_plain else label)
            if isinstance(x, Node) and x in view.edges and is_number(scene, x):
                source = f"{name}_{position + 1}"
                cluster.node(source, labels.table([labels.text(labels.numbers(x.value))]), shape="plain", style="")
            elif slopes and isinstance(item, Node):
                style |= _slope_style(scene, item, x, position)
            if source not in drawn or len(view.edges[item]) == 2:  # x * x has two edges, a long concatenation does not
                drawn.add(source)
                edges.append((source, name, style))
    for place in reversed(clusters):  # a subgraph is copied, so the inner ones go first
        if place:
            clusters[place[:-1]].subgraph(clusters[place])
    for source, target, style in edges:
        dot.edge(source, target, **style)
    if view.omitted:
        dot.node("omitted", f"{view.omitted:,} more nodes", style="dashed")
    dot.attr(label=_legend(scene, view, roles, slopes))
    return dot


def _written_in(scene: Scene, view: View, item: Item) -> list[Node]:
    """The constants of a derivative rule are written into its ops. Drawn apart, they would litter the sweep."""
    if not sweep_of(view.places[item]):
        return []
    is_constant = lambda x: isinstance(x, Node) and scene.role(x) == "constant" and not scene.name(x)
    return [x for x, _ in view.edges[item] if isinstance(x, Node) and is_constant(x) and x.value is not None]


def _loose_constants(scene: Scene, view: View) -> set[Item]:
    """Those that only such ops use."""
    written = {item: _written_in(scene, view, item) for item in view.edges}
    drawn = {x for item, edges in view.edges.items() for x, _ in edges if x not in written[item]}
    return {x for constants in written.values() for x in constants if x not in drawn and x not in scene.roots}


def _slope_style(scene: Scene, node: Node, source: Item, position: int) -> dict[str, str]:
    operands = local.operands(scene, node)
    is_shown_as_computed = node not in scene.rewired and len(operands) == len(scene.recipe(node)[1])
    if not is_shown_as_computed or position >= len(operands) or not local.is_computed(scene, node):
        return {}
    if isinstance(source, Node) and scene.role(source) == "constant":
        return {}
    if node.dtype.kind != "f" or operands[position].dtype.kind != "f":
        return {}

    def name(operand: Node) -> str:
        x = scene.visible(operand)
        return str(scene.name(x) or scene.recipe(x)[0] or (x.op.name if x.inputs else "constant"))

    return {"label": f"<{labels.text(labels.of_slope(scene, node, position, name), VIOLET, 12)}>"}


def _clusters(dot: Picture, view: View, items: list[Item]) -> dict[Place, graphviz.Digraph]:
    """A subgraph for each box."""
    clusters: dict[Place, graphviz.Digraph] = {(): dot}
    for item in sorted(items, key=lambda item: -max(node.order for node in view.members[item])):
        for end in range(1, len(view.places[item]) + 1):
            place = view.places[item][:end]
            if place not in clusters:
                fill, line = BOXES[place[-1].kind]
                look = {"style": "rounded,filled", "fillcolor": fill, "color": line, "fontcolor": line}
                side = "r" if place[-1].kind == "module" else "l"  # away from where a residual edge comes in
                title = {"label": labels.of_box(place[-1], line), "labeljust": side, "fontsize": "12"}
                clusters[place] = graphviz.Digraph(f"cluster_{len(clusters)}", graph_attr=look | title)
    return clusters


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


def _legend(scene: Scene, view: View, roles: set[str], slopes: bool) -> str:
    cells = [
        f'<TD BORDER="1" COLOR="{style["color"]}" BGCOLOR="{style["fillcolor"]}">{labels.text(role, INK, 10)}</TD>'
        for role, style in ROLES.items()
        if role in roles and style
    ]
    remarks = [": ".join(filter(None, [scene.whole.title, labels.parameter_count(scene.whole)]))] if scene.whole else []
    if view.deepest is not None:
        remarks.append(f"Boxes are folded; depth={view.deepest} opens them all")
    remarks += ["On each edge: the slope of its head in its tail"] * slopes
    remarks += ["Values kept for the derivative have no edges"] * view.hides_saved
    cells += [f"<TD>{labels.text('. '.join(remarks) + '.', INK, 11)}</TD>"] if remarks else []
    note = scene.note
    if view.omitted:
        note = f"Cut to the {MAX_NODES} nodes nearest to the result; {view.omitted:,} more are not shown."
    cells += [f"<TD>{labels.text(note, RED, 11)}</TD>"] if note else []
    return f'<<TABLE BORDER="0" CELLSPACING="6" CELLPADDING="3"><TR>{"".join(cells)}</TR></TABLE>>' if cells else ""
