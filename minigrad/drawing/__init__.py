"""`draw`: the DAG as a picture. `scene` chooses what to show, and `dot` turns that into Graphviz's language."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from minigrad.core.tensor import Tensor
from minigrad.drawing.scene import compiled_scene, function_scene, tensor_scene
from minigrad.transforms.jit import Jitted

if TYPE_CHECKING:
    from minigrad.drawing.dot import Picture


def draw(subject: Any, *args: Any, grads: bool = False) -> Picture:
    """A picture of how a Tensor was computed, or of what a function does with the given arguments.

    With `grads=True` each node shows the gradient of the scalar result in it; no `.grad` changes. The ops that
    derivative rules ran, as in `draw(grad(f), x)`, are set apart, and a jitted function shows its kernels as boxes.
    Of a graph with more than 150 nodes, those nearest to the result are shown.

    The result is a `graphviz.Digraph` that shows itself in a notebook and has `.write(path)`.

    >>> x = Tensor(3.0, requires_grad=True, name="x")
    >>> "grad 6" in draw(x * x, grads=True).source
    True
    """
    from minigrad.drawing.dot import picture  # graphviz loads at first use

    if isinstance(subject, Tensor):
        if args:
            raise TypeError("arguments go with a function, as in draw(f, x); a Tensor takes only grads=True")
        return picture(tensor_scene(subject, grads))
    if not callable(subject):
        raise TypeError(
            f"draw needs a Tensor, or a function and its arguments, not {type(subject).__name__}; "
            "for a derivative, write draw(grad(f), x)"
        )
    if isinstance(subject, Jitted):
        if grads:
            raise ValueError("a compiled graph holds no values; draw the plain function with grads=True")
        return picture(compiled_scene(subject, args))
    return picture(function_scene(subject, args, grads))
