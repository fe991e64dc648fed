"""A fitted estimator as an ONNX model."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import flatten, require, write_model

if TYPE_CHECKING:
    import onnx

EXAMPLE_ROWS = 8


class Fitted(Protocol):
    n_features_in_: int
    _forward: Callable[[Tensor], Tensor | tuple[Tensor, Tensor]]  # for a classifier, class numbers and probabilities


def exported(estimator: Fitted, path: str | os.PathLike[str] | None) -> onnx.ModelProto:
    """The model of `Estimator.to_onnx`."""

    def outputs(X: Tensor) -> dict[str, Tensor]:
        results = estimator._forward(require(X, np.isfinite(X), "X holds NaN or infinity"))
        return dict(zip(["predict", "predict_proba"], results if isinstance(results, tuple) else [results]))

    example = np.random.default_rng(0).random((EXAMPLE_ROWS, estimator.n_features_in_))
    model = mg.to_onnx(outputs, example.astype(_precision(estimator)))
    model.graph.name = type(estimator).__name__
    if hasattr(estimator, "feature_names_in_"):
        model.graph.input[0].doc_string = f"The columns {estimator.feature_names_in_.tolist()}"
    if hasattr(estimator, "classes_"):
        _name_classes(model.graph, estimator.classes_)
    write_model(model, path)
    return model


def _precision(estimator: Fitted) -> np.dtype:
    """That of the fitted parameters. A kernel regressor computes in float64."""
    if hasattr(estimator, "dual_coef_"):
        return np.dtype(np.float64)
    return flatten(estimator.coef_ if hasattr(estimator, "coef_") else vars(estimator)["result_"].x)[0][0].dtype


def _name_classes(graph: onnx.GraphProto, classes: np.ndarray) -> None:
    """Make the first output the labels themselves, in place of their numbers."""
    from onnx import helper, numpy_helper

    labels = np.array(classes.tolist()) if classes.dtype == object else classes
    if labels.dtype.kind not in "biufUS":
        raise ValueError(f"to_onnx cannot export labels of dtype {classes.dtype}: ONNX has numbers and text")
    table = numpy_helper.from_array(labels.astype(object) if labels.dtype.kind in "US" else labels, "classes_")
    output = graph.output[0]
    last = next(node for node in graph.node if output.name in node.output)
    last.CopyFrom(helper.make_node("Gather", [table.name, *last.input], [output.name]))
    graph.initializer.append(table)
    output.type.tensor_type.elem_type = table.data_type
