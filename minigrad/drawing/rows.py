"""Break a long picture into rows, as a line of text is broken, so that it has the shape of a page."""

from __future__ import annotations

import itertools
import math

from minigrad.drawing.folding import Item, View, views
from minigrad.drawing.scene import NEXT_TURN, Scene, sweep_of

ROW, LONGEST_ROW = 9, 14  # nodes: what fills the width of a slide, and what can still be read there
MOST_CARRIED = 2  # values, from one row to the next


def laid_out(scene: Scene, depth: int | None, wraps: bool) -> tuple[View, dict[Item, int]]:
    """The least folded view whose rows are short enough, and the row of each item in it."""
    for view in views(scene, depth):
        rows, longest = _rows(view) if wraps else (dict.fromkeys(view.edges, 0), 0)
        if longest <= LONGEST_ROW:
            break
    return view, rows


def _rows(view: View) -> tuple[dict[Item, int], int]:
    """The row of each item, from left to right, and the length of the longest. A sweep starts a row of its own."""
    sweeps: dict[str | None, list[Item]] = {None: []}
    for item in sorted(view.edges, key=lambda item: _age(view, item)):
        if view.edges[item] or sweep_of(view.places[item]):
            sweeps.setdefault(sweep_of(view.places[item]), []).append(item)
    rows: dict[Item, int] = {}
    longest = 0
    if len(sweeps) == 1 or view.hides_saved:
        for items in sweeps.values():
            first, columns = max(rows.values(), default=-1) + 1, _columns(view, items)
            cuts = _cuts(view, columns)
            ends = [0, *cuts, max(columns.values(), default=0)]
            longest = max(longest, *(end - start for start, end in itertools.pairwise(ends)))
            for item in sorted(columns, key=columns.__getitem__):
                leaves = [x for x, _ in view.edges[item] if view.edges.get(x) == [] and x not in columns]
                for x in [*leaves, item]:  # a leaf goes with its first user
                    rows.setdefault(x, first + sum(columns[item] > cut for cut in cuts))
    return rows | {item: 0 for item in view.edges if item not in rows}, longest


def _age(view: View, item: Item) -> int:
    return max((node.order for node in view.members[item] if node is item or node.op is not None), default=0)


def _columns(view: View, items: list[Item]) -> dict[Item, int]:
    """Each item comes after its inputs, and then moves up to its first user."""
    columns: dict[Item, int] = {}
    users: dict[Item, list[Item]] = {item: [] for item in items}
    for item in items:
        inputs = [x for x, label in view.edges[item] if x in columns and label != NEXT_TURN]
        columns[item] = 1 + max(map(columns.__getitem__, inputs), default=0)
        for x in inputs:
            users[x].append(item)
    for item in reversed(items):
        columns[item] = min((columns[user] - 1 for user in users[item]), default=columns[item])
    return columns


def _cuts(view: View, columns: dict[Item, int]) -> list[int]:
    """The columns that end a row: where few boxes and edges are cut, and no loop."""
    width, costs = max(columns.values(), default=0), {}
    if width <= LONGEST_ROW and len(columns) > 1.5 * width:  # it has branches side by side, and is tall enough
        return []
    for cut in range(1, width - 2):
        after = [item for item, column in columns.items() if column > cut]
        before = {box for item, column in columns.items() if column <= cut for box in view.places[item]}
        split = before & {box for item in after for box in view.places[item]}
        carried = {x for item in after for x, _ in view.edges[item] if columns.get(x, width) <= cut}
        if len(carried) <= MOST_CARRIED and all(box.kind != "control" for box in split):
            costs[cut] = len(split), len(carried)

    cuts = [0]
    while (left := width - cuts[-1]) > ROW + 1:  # one more is better than a row of one
        later = [cut for cut in costs if cut >= cuts[-1] + ROW // 2]
        if not later:
            break
        even = cuts[-1] + left / math.ceil(left / ROW)
        fitting = [cut for cut in later if cut <= cuts[-1] + ROW] or later[:1]
        cuts.append(min((costs[cut], abs(cut - even), cut) for cut in fitting)[-1])
    return cuts[1:]
