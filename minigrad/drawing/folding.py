"""From a scene to what fits a page: fold boxes into nodes, and cut what is still too much."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from minigrad.core.graph import Node
from minigrad.drawing.scene import Link, Scene, sweep_of
from minigrad.transforms.marks import Box, Place

MAX_NODES = 150
# At the size of their letters, so many nodes fill a slide: ops and their parameters, or layers, and so many in a line.
READABLE_OPS, READABLE_LAYERS, READABLE_LENGTH = 24, 36, 12

Links = dict[Node, list[Link]]
Item = Node | Place  # a folded box goes by its place, since a module has one box in each sweep


@dataclass
class View:
    """The items of a picture, each with the edges that lead to it."""

    edges: dict[Item, list[tuple[Item, str]]] = field(default_factory=dict)
    places: dict[Item, Place] = field(default_factory=dict)  # the boxes round each
    members: dict[Item, list[Node]] = field(default_factory=lambda: defaultdict(list))
    results: dict[Item, list[Node]] = field(default_factory=lambda: defaultdict(list))  # the members used outside
    runs: dict[Item, list[Box]] = field(default_factory=dict)  # the equal boxes that follow one, and that it stands for
    deepest: int | None = None  # if something is folded, the depth at which nothing is
    omitted: int = 0
    hides_saved: bool = False  # whether the edges from the function's own run to a sweep are left out

    def age(self, item: Item) -> int:
        """When its last op ran. An assignment to a State is noted later, and does not count."""
        return max((node.order for node in self.members[item] if node is item or node.op is not None), default=0)


def view_of(scene: Scene, depth: int | None, opened: Sequence[str] | None) -> View:
    """The scene with the named boxes open, or folded to `depth`, or else no further than it takes to fit a page."""
    links = scene.walk()
    places = places_of(scene, links)
    deepest = max(map(_level, places.values()))
    if opened is not None:
        ways = [(deepest, _closed(scene, opened), 0)]
    else:
        ways = _ways(scene, deepest) if depth is None else [(depth, set(), 0)]
    for tried, closed, limit in ways:
        view = _folded(scene, links, places, tried, closed)
        if any(not isinstance(item, Node) and item[-1].kind != "random" for item in view.edges):
            view.deepest = deepest
            if scene.held:  # they would cross all of a network's picture
                _hide_saved(scene, view)
        if depth is None and not scene.gradients and not scene.tangents:  # these differ from block to block
            _merge_runs(scene, view)
        fits = not scene.held or limit == READABLE_OPS or _length(view) <= READABLE_LENGTH
        if fits and sum(not is_number(scene, item) for item in view.edges) <= limit:
            break
    return _trimmed(view)


def _closed(scene: Scene, opened: Sequence[str]) -> set[Box]:
    """All boxes but the named ones and those round them. A name may leave out the argument that holds the module."""
    kept: set[Box] = set()
    for name in opened:
        is_named = lambda box, name=name: any(fnmatchcase(box.name or box.title, p) for p in (name, f"*.{name}"))
        exact = [box for box in scene.boxes if fnmatchcase(box.name or box.title, name)]
        found = exact or [*filter(is_named, scene.boxes)]
        if not found:
            names = sorted({box.name or box.title for box in scene.boxes if box is not scene.whole})
            raise ValueError(f"there is no box {name!r} to open; the boxes are {', '.join(names) or 'none'}")
        kept.update(box for inner in found for box in (*scene.boxes[inner], inner))
    return set(scene.boxes) - kept


def _merge_runs(scene: Scene, view: View) -> None:
    """Show equal modules that feed one another as one node."""
    users: dict[Item, set[Item]] = defaultdict(set)
    for item, edges in view.edges.items():
        for source, _ in edges:
            users[source].add(item)
    modules = [item for item in view.edges if not isinstance(item, Node) and item[-1].kind == "module"]
    kinds = {item: (item[:-1], repr(item[-1].part), [y.shape for y in view.results[item]]) for item in modules}
    sources = lambda item: {source for source, _ in view.edges[item]}
    for first in sorted(modules, key=view.age):
        while first in view.edges and len(users[first]) == 1:
            (following,) = users[first]
            if isinstance(following, Node) or kinds.get(following) != kinds[first]:
                break
            if not sources(following) <= {first, *sources(first)}:
                break
            view.runs.setdefault(first, []).append(following[-1])
            view.results[first] = view.results[following]
            users[first] = users[following]
            del view.edges[following]
            for user in users[first]:
                view.edges[user] = [(first if x == following else x, label) for x, label in view.edges[user]]


def _length(view: View) -> int:
    """The number of items on the longest path."""
    lengths: dict[Item, int] = {}
    for item in sorted(view.edges, key=view.age):
        lengths[item] = 1 + max((lengths.get(x, 0) for x, _ in view.edges[item]), default=0)
    return max(lengths.values())


def _trimmed(view: View) -> View:
    view.omitted = max(len(view.edges) - MAX_NODES, 0)
    view.edges = dict(itertools.islice(view.edges.items(), MAX_NODES))
    return view


def _ways(scene: Scene, deepest: int) -> list[tuple[int, set[Box], int]]:
    """Ever more folded ways to show a scene: the depth, the boxes closed anyway, and how many nodes may be left."""
    if not scene.held:
        return [(depth, set(), MAX_NODES) for depth in range(deepest, -1, -1)]
    functions = {box for box in scene.boxes if box.kind == "function"}
    layers = set(scene.held) - {box for inner in scene.held for box in scene.boxes[inner]}
    in_ops = [(deepest, set(), READABLE_OPS), (deepest, functions, READABLE_OPS)]
    return in_ops + [(depth, functions | layers, READABLE_LAYERS) for depth in range(deepest, -1, -1)]


def _hide_saved(scene: Scene, view: View) -> None:
    for item, edges in view.edges.items():
        if sweep_of(view.places[item]):
            kept = [(x, label) for x, label in edges if not is_saved(scene, view, x)]
            view.hides_saved |= kept != edges
            edges[:] = kept


def is_saved(scene: Scene, view: View, item: Item) -> bool:
    """Whether an input of a sweep was kept from the function's own run."""
    return not sweep_of(view.places[item]) and not (isinstance(item, Node) and scene.role(item) == "constant")


def is_number(scene: Scene, item: Item) -> bool:
    """A bare number is drawn once for each use, beside the op that uses it."""
    if not isinstance(item, Node):
        return False
    return scene.role(item) == "constant" and not (item.shape or scene.name(item) or item in scene.roots)


def _level(place: Place) -> int:
    return sum(box.kind in ("module", "function", "control", "kernel") for box in place)


def places_of(scene: Scene, links: Links) -> dict[Node, Place]:
    """The place of each node. A leaf goes with its users, into the module that holds it."""
    users = defaultdict(list)
    for node, inputs in links.items():
        for x, _ in inputs:
            users[x].append(scene.places.get(node, ()))
    places = {}
    for node in links:
        if node in scene.places or scene.role(node) == "input":
            places[node] = scene.places.get(node, ())
            continue
        forward = [place for place in users[node] if not sweep_of(place)]
        place = _shared(forward or users[node])
        if scene.role(node) == "constant" and not scene.name(node):
            fits = [box.kind in ("module", "function", "random") for box in place]
        else:
            fits = [node in scene.held.get(box, ()) for box in place]
        place = place[: max(itertools.compress(itertools.count(1), fits), default=0)]
        places[node] = place
    return places


def _shared(places: list[Place]) -> Place:
    """The boxes that lie round all the places."""
    return tuple(boxes[0] for boxes in itertools.takewhile(lambda boxes: len(set(boxes)) == 1, zip(*places)))


def _folded(scene: Scene, links: Links, places: dict[Node, Place], depth: int, closed: set[Box]) -> View:
    def outermost_fold(place: Place) -> Place:
        for i, box in enumerate(place, 1):
            if _level(place[:i]) > depth or box in closed or box.kind == "random":
                return place[:i]
        return ()

    folds = {place: outermost_fold(place) for place in set(places.values())}
    items: dict[Node, Item] = {node: folds[place] or node for node, place in places.items()}
    view, used, swallowed = View(), set(), set()
    for node, inputs in links.items():
        item = items[node]
        edges = view.edges.setdefault(item, [])
        view.places[item] = places[node] if item is node else folds[places[node]][:-1]
        view.members[item].append(node)
        inside = places[node][len(view.places[item]) :]
        for x, label in inputs:
            source = items[x]
            if source == item and item is not node:
                continue
            # A folded module stands for all that it holds, even if another call shares it.
            if inside and (is_number(scene, source) or any(x in scene.held.get(box, ()) for box in inside)):
                swallowed.add(source)
                continue
            used.add(source)
            if sweep_of(places[x]) == sweep_of(places[node]) and x not in view.results[source]:
                view.results[source].append(x)
            edge = (source, label if item is node else "")
            if edge not in edges or (item is node and len(inputs) == 2):  # x * x has two edges
                edges.append(edge)
    for node in scene.roots:
        if node not in view.results[items[node]]:
            view.results[items[node]].append(node)
    if any(map(_level, folds.values())):  # the parameters of a module that was not called would be clutter
        swallowed |= {node for node, inputs in links.items() if not inputs and scene.role(node) != "input"}
    for item in swallowed - used - set(scene.roots):
        if isinstance(item, Node):
            view.edges.pop(item, None)
    return view
