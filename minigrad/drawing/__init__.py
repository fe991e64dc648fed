"""`draw`: the DAG as a picture.

`subjects` records a `Scene`, in which `bodies` opens the loops and `sweeps` explains a derivative. `folding` makes it
fit a page, and `dot` and `labels` put that in Graphviz's language. `explorer` shows the same scene in a browser.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad.core.graph import Node
from minigrad.core.tensor import Tensor, as_tensor
from minigrad.core.trees import walk
from minigrad.drawing import local
from minigrad.drawing.folding import view_of
from minigrad.drawing.scene import Scene
from minigrad.drawing.subjects import compiled_scene, function_scene, tensor_scene
from minigrad.transforms.jit import Jitted

if TYPE_CHECKING:
    from minigrad.drawing.picture import Picture


def draw(
    subject: Any,
    *args: Any,
    grads: bool = False,
    slopes: bool = False,
    tangents: Any = None,
    depth: int | None = None,
    open: Sequence[str] | None = None,
    direction: str = "LR",
    values: bool = True,
) -> Picture:
    """A picture of how a Tensor was computed, or of what a function or module does with the given arguments.

    With `grads=True` each node shows the gradient of the scalar result in it; no `.grad` changes. The ops that
    derivative rules ran, as in `draw(grad(f), x)`, are set apart, and a jitted function shows its kernels as boxes.

    `slopes=True` writes the local derivative on each edge. `tangents` shows forward mode's tangent beside each value:
    give one for the first argument, or a tuple for several; for a Tensor, a dict by the names of its parameters.

    Each submodule and loop is a box, and those deeper than `depth` are one node: at 0, even the outermost. `open` lists
    the only boxes to open, by their dotted names. By default a network is folded as far as a slide needs, and equal
    blocks in a row are one. Of more than 150 nodes, those nearest to the result are shown.
    `direction` is "LR", "TB", "RL" or "BT". `values=False` leaves out the numbers in small arrays.

    The result is a `graphviz.Digraph` that shows itself in a notebook and has `.write(path)`. Written as .html, or
    by `.explore()`, it can be searched, entered and stepped through in both directions.

    >>> x = Tensor(3.0, requires_grad=True, name="x")
    >>> "grad 6" in draw(x * x, grads=True).source
    True
    """
    from minigrad.drawing.dot import picture  # graphviz loads at first use

    if depth is not None and operator.index(depth) < 0:
        raise ValueError(f"depth counts levels of submodules from 0, so it cannot be {depth}")
    if direction not in ("LR", "TB", "RL", "BT"):
        raise ValueError(f'direction must be "LR", "TB", "RL" or "BT", not {direction!r}')
    if depth is not None and open is not None:
        raise ValueError("give depth or open, not both")
    opened = [open] if isinstance(open, str) else open
    scene = _scene(subject, args, grads, by_module=depth is not None or opened is not None)
    if (slopes or tangents is not None) and any(scene.value(y) is None for y in scene.roots):
        raise ValueError("a compiled graph holds no values; draw the plain function for its slopes or tangents")
    if tangents is not None:
        scene.tangents = local.tangents(scene, _seeds(scene, tangents, len(args)))
    return picture(scene, view_of(scene, depth, opened), direction, values, slopes)


def _seeds(scene: Scene, tangents: Any, count: int) -> dict[Node, np.ndarray]:
    """The given tangents, by the nodes that they belong to."""
    if count:
        starts = scene.arguments
        is_for_several = isinstance(tangents, tuple) and (len(tangents) == count or (0,) in starts)
        tangents = tangents if is_for_several else (tangents,)
    else:
        leaves = [node for node in scene.walk() if scene.role(node) in ("parameter", "input")]
        starts = {(scene.name(node),): node for node in leaves}
        starts = {(): leaves[0]} if len(leaves) == 1 and not isinstance(tangents, dict) else starts
    seeds = {}
    for place, tangent in walk(tangents):
        if place in starts and tangent is not None:
            node, seed = starts[place], as_tensor(tangent).numpy()
            if seed.shape != node.shape:
                raise ValueError(f"the tangent of {scene.name(node)} has shape {seed.shape}, and not {node.shape}")
            seeds[scene.visible(node)] = seed.astype(node.dtype if node.dtype.kind == "f" else float)
    if not seeds:
        raise ValueError(f"tangents must match the inputs: {', '.join(scene.name(x) for x in starts.values())}")
    return seeds


def _scene(subject: Any, args: tuple[Any, ...], grads: bool, by_module: bool) -> Scene:
    if isinstance(subject, Tensor):
        if args:
            raise TypeError("arguments go with a function, as in draw(f, x); a Tensor takes only keywords")
        return tensor_scene(subject, grads)
    if not callable(subject):
        raise TypeError(
            f"draw needs a Tensor, or a function and its arguments, not {type(subject).__name__}; "
            "for a derivative, write draw(grad(f), x)"
        )
    if isinstance(subject, Jitted):
        if grads:
            raise ValueError("a compiled graph holds no values; draw the plain function with grads=True")
        return compiled_scene(subject, args, by_module)
    return function_scene(subject, args, grads)
