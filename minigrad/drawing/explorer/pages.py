"""One page for each box: its own nodes, its inner boxes as single nodes, and where Graphviz puts them."""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache

from minigrad.core.graph import Node
from minigrad.drawing import labels
from minigrad.drawing.explorer.facts import Facts, Json
from minigrad.drawing.folding import Item, Links, places_of
from minigrad.drawing.picture import Picture
from minigrad.drawing.scene import NEXT_TURN, Scene
from minigrad.transforms.marks import Box, Place

PAGE_ITEMS = 120  # a page with more is cut into runs, since Graphviz slows down and nobody could read it
LETTER, LINE, MARGIN, MAX_LETTERS = 7.8, 19, 16, 28  # in pixels; they match the sizes in explorer.css
POINTS = 72  # in an inch, Graphviz's unit

Size = tuple[int, int]


def pages_of(scene: Scene, links: Links, facts: Facts, nodes: list[Json]) -> list[Json]:
    """The pages, outermost first. Each of `nodes` is told which is its own."""
    places = _with_runs({node: place for node, place in places_of(scene, links).items() if node in facts.numbers})
    inside: dict[Place, list[Node]] = defaultdict(list)
    for node in facts.shown:
        for depth in range(len(places[node]) + 1):
            inside[places[node][:depth]].append(node)
    numbers = {place: i for i, place in enumerate(inside)}
    for node, described in zip(facts.shown, nodes):
        described["page"] = numbers[places[node]]

    def page(place: Place) -> Json:
        def item_of(node: Node) -> Item:
            is_deeper = places[node][: len(place)] == place != places[node]
            return places[node][: len(place) + 1] if is_deeper else node

        items: dict[Item, int] = {}
        edges: dict[tuple[int, int], str] = {}
        for node in inside[place]:
            target = item_of(node)
            sources = [(item_of(x), label) for x, label in links[node] if x in places]
            for item in [*(source for source, _ in sources), target]:
                items.setdefault(item, len(items))
            for source, label in sources:
                if source != target:
                    edges.setdefault((items[source], items[target]), label if target is node else "")
        listed = [{"node": facts.numbers[x]} if isinstance(x, Node) else {"page": numbers[x]} for x in items]
        lines = [_lines(nodes[facts.numbers[x]]) if isinstance(x, Node) else _title(scene, x, inside[x]) for x in items]
        backward = tuple(pair for pair, label in edges.items() if label == NEXT_TURN)
        layout = _layout(tuple(map(_size, lines)), tuple(edges), backward)
        return {
            "title": _title(scene, place, inside[place]),
            "kind": place[-1].kind if place else "",
            "parent": numbers[place[:-1]] if place else None,
            "size": layout["size"],
            "items": [item | {"box": box} for item, box in zip(listed, layout["boxes"])],
            "edges": [{"ends": pair, "label": label, "path": layout["paths"][pair]} for pair, label in edges.items()],
        }

    return [*map(page, inside)]


def _with_runs(places: dict[Node, Place], depth: int = 0) -> dict[Node, Place]:
    """The places, with further boxes round runs of ops wherever a page would have too many items."""
    items: dict[object, list[Node]] = defaultdict(list)
    for node in sorted(places, key=lambda node: node.order):
        items[places[node][depth] if len(places[node]) > depth else node].append(node)
    if len(items) > PAGE_ITEMS:
        groups = list(items.values())
        length = max(PAGE_ITEMS // 3, -(-len(groups) // PAGE_ITEMS))
        for start in range(0, len(groups), length):
            run = Box("function", f"parts {start + 1} to {min(start + length, len(groups))}")
            for node in (node for group in groups[start : start + length] for node in group):
                places[node] = (*places[node][:depth], run, *places[node][depth:])
        return _with_runs(places, depth)
    for item, members in items.items():
        if isinstance(item, Box):
            places |= _with_runs({node: places[node] for node in members}, depth + 1)
    return places


def _title(scene: Scene, place: Place, members: list[Node]) -> list[str]:
    box = place[-1] if place else scene.whole
    if box is None:
        return ["Graph"]
    result = max(
        (node for node in members if node not in scene.rewired or node.op), key=lambda x: x.order, default=None
    )
    shape = str(result.shape or "scalar") if result and place else ""
    return [line for line in (box.name, labels.class_and_settings(box), shape, labels.parameter_count(box)) if line]


def _lines(node: Json) -> list[str]:
    """The text that the script writes into a node, at its longest."""
    lines = [node["name"], node["op"]] + [node["shape"]] * (node["shape"] != "scalar")
    prefixes = {"value": "", "tangent": "tangent ", "gradient": "grad   "}
    return [*filter(None, lines), *(prefix + node[key]["brief"] for key, prefix in prefixes.items() if key in node)]


def _size(lines: list[str]) -> Size:
    letters = min(max(map(len, lines)), MAX_LETTERS)
    return round(LETTER * (letters + letters % 2)) + MARGIN, LINE * len(lines) + MARGIN // 2


@lru_cache(maxsize=64)  # equal layers are laid out once
def _layout(sizes: tuple[Size, ...], edges: tuple[tuple[int, int], ...], backward: tuple[tuple[int, int], ...]) -> Json:
    """The boxes and curves, in pixels from the top left. Graphviz sees only sizes, and none of the user's text."""
    graph = Picture(graph_attr={"rankdir": "LR", "nodesep": "0.3", "ranksep": "0.75"}, edge_attr={"arrowhead": "none"})
    for i, (width, height) in enumerate(sizes):
        graph.node(str(i), "", shape="box", fixedsize="true", width=str(width / POINTS), height=str(height / POINTS))
    for pair in edges:
        graph.edge(*map(str, pair), constraint=str(pair not in backward).lower())
    rows = [line.split() for line in graph.pipe("plain", encoding="utf-8").replace("\\\n", "").splitlines()]
    pixels = lambda words: [round(float(word) * POINTS) for word in words]
    width, height = pixels(rows[0][2:4])
    boxes: list[list[int]] = [[]] * len(sizes)
    paths = {}
    for kind, *words in filter(None, rows):
        if kind == "node":
            x, y, w, h = pixels(words[1:5])
            boxes[int(words[0])] = [x - w // 2, height - y - h // 2, w, h]
        elif kind == "edge":
            points = pixels(words[3 : 3 + 2 * int(words[2])])
            paths[int(words[0]), int(words[1])] = [height - n if i % 2 else n for i, n in enumerate(points)]
    return {"size": [width, height], "boxes": boxes, "paths": defaultdict(list, paths)}
