"""Export to ONNX: one more sweep over the graph (`writer.py`), whose result onnxruntime checks (`runtime.py`)."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from minigrad.files import replacing

if TYPE_CHECKING:
    import onnx


def to_onnx(f: Callable[..., Any], *args: Any, path: str | os.PathLike[str] | None = None) -> onnx.ModelProto:
    """A module in evaluation mode, or any function of ops, as an ONNX model. With `path`, it is written there too.

    `args` are examples. Their arrays and floats become the inputs, named after f's parameters; integers, flags and
    modules are fixed. The first axis is free where f treats rows apart. Before the model is returned, onnxruntime
    has reproduced f's results, at other batch sizes too. What cannot be exported raises a ValueError with the op's
    name and your line, and leaves `path` as it was.

    >>> import numpy as np
    >>> model = to_onnx(lambda x: np.tanh(x).sum(axis=1), np.ones((2, 3)))
    >>> [node.op_type for node in model.graph.node]
    ['Tanh', 'ReduceSum', 'Identity']
    """
    if not callable(f):
        raise TypeError(f"to_onnx takes a module or a function and then its arguments, not a {type(f).__name__}")
    try:
        from minigrad.export.model import checked_model
    except ModuleNotFoundError as error:
        raise ImportError(
            f"to_onnx needs the packages onnx and onnxruntime, but {error.name} is missing. "
            'The extra "minigrad[onnx]" brings them, or: pip install onnx onnxruntime'
        ) from error
    model = checked_model(f, args)
    write_model(model, path)
    return model


def write_model(model: onnx.ModelProto, path: str | os.PathLike[str] | None) -> None:
    """Write an ONNX model atomically, if there is a path."""
    if path is not None:
        with replacing(path) as file:
            file.write(model.SerializeToString())
