"""The text of a picture's nodes and boxes, in Graphviz's HTML-like labels."""

from __future__ import annotations

import html
import math
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.core.graph import BUNDLE, Node
from minigrad.core.tensor import Tensor, as_node
from minigrad.core.trees import flatten
from minigrad.drawing import local
from minigrad.drawing.scene import Scene, sweep_of
from minigrad.transforms.marks import Box, Place

INK, FAINT, RED, PLUM, TEAL = "#1f2933", "#66717e", "#b3261e", "#a21caf", "#0f766e"
_MAX_VALUES, _BRIEF_VALUES = 6, 3
_MOVES = {"sum", "reshape", "transpose", "broadcast_to", "concatenate", "slice", "embed", "take"}
_MAX_LISTED = 3  # shapes or ops, in a folded box
_LONG_NAME, _MAX_LETTERS = 24, 200


def of_node(scene: Scene, node: Node, values: bool, constants: Sequence[Node] = ()) -> str:
    """`constants` are operands that are written into the node, and not drawn."""
    title, inputs = scene.recipe(node)
    rows = [f"<B>{text(str(name))}</B>"] if (name := scene.name(node)) else []
    if title or inputs:
        rows.append(text(with_constants(title or operation(node), [scene.visible(x) for x, _ in inputs], constants)))
    elif not name:
        rows.append(text(scene.role(node), FAINT))
    if node in scene.serves:
        kind = sweep_of(scene.places[node])
        rows.append(text(f"for {operation(scene.serves[node])}", TEAL if kind == "forward" else RED, 11))
    if node.dtype is not BUNDLE:
        rows.append(_shape(node))
        value = scene.value(node) if values else None
        if value is not None and 0 < value.size <= _MAX_VALUES:
            rows.append(text(numbers(value), INK, 11))
        elif value is not None and value.size and not inputs and value.min() == value.max():
            rows.append(text(f"all {numbers(value.min())}", INK, 11))
    if node in scene.tangents:
        rows.append(text(f"tangent {brief(scene.tangents[node])}", TEAL, 11))
    if node in scene.gradients:
        g = as_node(scene.gradients[node], copy=False).value
        is_short = g.size <= _MAX_VALUES and (values or g.size == 1)
        rows.append(text(f"grad {numbers(g)}" if is_short else f"|grad| {_norm([g]):.3g}", RED, 11))
    return table(rows)


def of_folded(
    scene: Scene, place: Place, members: list[Node], results: list[Node], values: bool, run: list[Box]
) -> str:
    """A box as one node: what it is, what comes out of it, and its parameters. `run` has the equal boxes after it."""
    box, is_sweep = place[-1], sweep_of(place) is not None
    results = sorted(results, key=lambda node: node.order) or [max(members, key=lambda node: node.order)]
    name, outer = box.name, place[-2].name if len(place) > 1 else ""
    if len(name) > _LONG_NAME and outer and name.startswith(f"{outer}."):  # the box round it says the rest
        name = name.replace(f"{outer}.", "…", 1)
    name += f" … {run[-1].name.rpartition('.')[2]}" if run else ""
    rows = [f"<B>{text(name)}</B>"] if name else []
    title = f"random.{box.title}" if box.kind == "random" else box.title
    settings = "" if is_sweep else settings_of(box)
    if settings and len(title + settings) < _LONG_NAME and not run:
        rows.append(text(class_and_settings(box)))
    else:
        rows.append(text(title + f" × {len(run) + 1}" * bool(run)))
        rows += [text(line, INK, 11) for line in textwrap.wrap(settings, _LONG_NAME)]
    if box.kind == "kernel":
        ops = Counter(operation(node).split(",")[0] for node in members if node.inputs)
        listed = [name for name, _ in ops.most_common(_MAX_LISTED)] + ["…"] * (len(ops) > _MAX_LISTED)
        rows.append(text(", ".join(listed), FAINT, 10))
    shapes = [_shape(node) for node in results if node.dtype is not BUNDLE]
    rows += shapes if len(shapes) <= _MAX_LISTED else [shapes[0], text(f"and {len(shapes) - 1} more", FAINT, 10)]
    value = scene.value(results[0])
    if values and len(results) == 1 and isinstance(value, np.ndarray | np.generic) and 0 < value.size <= _MAX_VALUES:
        rows.append(text(numbers(value), INK, 11))
    if not is_sweep and (count := parameter_count(box)):
        rows.append(text(count + " each" * bool(run), INK, 10))
    if any(scene.role(node) == "state" and node in scene.rewired for node in members):
        rows.append(text("updates its state", PLUM, 10))
    if len(results) == 1 and results[0] in scene.tangents:
        rows.append(text(f"tangent {brief(scene.tangents[results[0]])}", TEAL, 11))
    parameters = [node for node in scene.held.get(box, ()) if scene.role(node) == "parameter" and not is_sweep]
    for nodes, what in [(parameters, ""), (results, "of output ")]:
        if found := [as_node(scene.gradients[x], copy=False).value for x in nodes if x in scene.gradients]:
            rows.append(text(f"|grad| {what}{_norm(found):.3g}", RED, 11))
    return table(rows)


def of_box(box: Box, colour: str) -> str:
    title = (f"{box.name}: " if box.name else "") + box.title
    return f"<{text(title, colour, 12)}>" if box.kind in ("module", "function") else title  # the rest are our words


def with_constants(title: str, operands: Sequence[Node], constants: Sequence[Node]) -> str:
    """An op with its constant operands written in, as in "subtract(1, ·)"."""
    written = [brief(x.value) if x in constants else "·" for x in operands]
    return f"{title}({', '.join(written)})" if constants and len(operands) <= _MAX_LISTED else title


def settings_of(box: Box) -> str:
    """What a layer was made with, as printing it shows."""
    first_line = "" if box.part is None else repr(box.part).partition("\n")[0]
    return first_line[len(box.title) + 1 : -1] if first_line.startswith(f"{box.title}(") else ""


def class_and_settings(box: Box) -> str:
    return f"{box.title}({settings_of(box)})" if settings_of(box) else box.title


def of_slope(scene: Scene, node: Node, position: int, name: Callable[[Node], str]) -> str:
    """The derivative of a node in one operand: its numbers, or else in words."""
    slope = local.slope(scene, node, position)
    title = scene.recipe(node)[0] or operation(node)
    if slope is not None:
        return brief(slope)
    if title == "matmul":
        other = name(node.inputs[1 - position])
        return f"{other}ᵀ on the {'left' if position else 'right'}"
    return "1 for each element" if node.op.name in _MOVES and title == operation(node) else f"the Jacobian of {title}"


def brief(value: object) -> str:
    """An array in a few letters: its numbers, or their range."""
    if value is None:
        return "?"
    x = np.asarray(value)
    if x.size <= _BRIEF_VALUES:
        return numbers(x)
    low, high = x.min(), x.max()
    return (
        "has NaN" if low != low else f"all {numbers(low)}" if low == high else f"{numbers(low, 3)} … {numbers(high, 3)}"
    )


def parameter_count(box: Box) -> str:
    if box.part is None:
        return ""
    size = lambda leaves: sum(x.size for x in leaves if isinstance(x, Tensor) and x.dtype.kind == "f")
    trained = size(flatten(box.part)[0])
    frozen = size(flatten(box.part, buffers=True)[0]) - trained
    counts = [f"{trained:,} parameter{'s' * (trained != 1)}"] * bool(trained) + [f"{frozen:,} frozen"] * bool(frozen)
    return ", ".join(counts)


def _shape(node: Node) -> str:
    return text(str(node.shape or "scalar") + ("" if node.dtype.kind == "f" else f" {node.dtype}"), FAINT, 10)


def _norm(arrays: list[Any]) -> float:
    return math.hypot(*sorted(np.linalg.norm(np.asarray(x, np.float64).ravel()) for x in arrays))


def operation(node: Node) -> str:
    """The op's name, with the parameters that the shapes do not give away."""
    name, params = node.op.name, node.params
    if name == "chain":  # the product of the chain rule
        return "multiply"
    if name == "pick":
        return f"result {params['index']}"
    if name == "scatter":
        return "at[ ].add" if params["add"] else "at[ ].set"
    if not node.inputs or name == "windows":
        return name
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


def numbers(value: Any, digits: int = 4) -> str:
    if np.ndim(value):
        return f"[{', '.join(map(numbers, value))}]"
    return f"{value + 0.0:.{digits}g}" if value.dtype.kind == "f" else str(value)  # + 0.0 turns -0 into 0


def text(words: str, colour: str = INK, size: int = 13) -> str:
    """Any text, safe in an HTML-like label, where Graphviz gives a meaning to backslashes too."""
    words = words if len(words) <= _MAX_LETTERS else words[:_MAX_LETTERS] + "…"
    words = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in words)
    escaped = html.escape(words).replace("\\", "\\\\")
    return f'<FONT COLOR="{colour}" POINT-SIZE="{size}">{escaped}</FONT>'


def table(rows: list[str]) -> str:
    cells = "".join(f"<TR><TD>{row}</TD></TR>" for row in rows)
    return f'<<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="1">{cells}</TABLE>>'
