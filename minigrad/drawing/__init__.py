"""`draw`: the DAG as a picture.

`subjects` records a `Scene`, in which `bodies` opens the loops. `folding` and `rows` make it fit a page, and `dot`
and `labels` put that in Graphviz's language.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from minigrad.core.tensor import Tensor
from minigrad.drawing.scene import Scene
from minigrad.drawing.subjects import compiled_scene, function_scene, tensor_scene
from minigrad.transforms.jit import Jitted

if TYPE_CHECKING:
    from minigrad.drawing.dot import Picture


def draw(
    subject: Any, *args: Any, grads: bool = False, depth: int | None = None, direction: str = "LR", values: bool = True
) -> Picture:
    """A picture of how a Tensor was computed, or of what a function or module does with the given arguments.

    With `grads=True` each node shows the gradient of the scalar result in it; no `.grad` changes. The ops that
    derivative rules ran, as in `draw(grad(f), x)`, are set apart, and a jitted function shows its kernels as boxes.

    Each submodule and loop is a box, and those deeper than `depth` are one node: at 0, even the outermost. By default
    a network is folded as far as a slide needs. Of more than 150 nodes, those nearest to the result are shown.
    `direction` is "LR", "TB", "RL" or "BT". `values=False` leaves out the numbers in small arrays.

    The result is a `graphviz.Digraph` that shows itself in a notebook and has `.write(path)`.

    >>> x = Tensor(3.0, requires_grad=True, name="x")
    >>> "grad 6" in draw(x * x, grads=True).source
    True
    """
    from minigrad.drawing.dot import picture  # graphviz loads at first use

    if depth is not None and operator.index(depth) < 0:
        raise ValueError(f"depth counts levels of submodules from 0, so it cannot be {depth}")
    if direction not in ("LR", "TB", "RL", "BT"):
        raise ValueError(f'direction must be "LR", "TB", "RL" or "BT", not {direction!r}')
    return picture(_scene(subject, args, grads, depth), depth, direction, values)


def _scene(subject: Any, args: tuple[Any, ...], grads: bool, depth: int | None) -> Scene:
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
        return compiled_scene(subject, args, by_module=depth is not None)
    return function_scene(subject, args, grads)
