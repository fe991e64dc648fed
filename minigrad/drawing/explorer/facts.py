"""What the explorer says of each node, and of each step of the forward and the backward pass."""

from __future__ import annotations

import base64
import re
from typing import Any

import numpy as np

from minigrad.core.graph import BUNDLE, Node
from minigrad.drawing import labels, local
from minigrad.drawing.folding import Links, is_number
from minigrad.drawing.scene import Scene, sweep_of

Json = dict[str, Any]
HEAT_ROWS, HEAT_COLUMNS = 24, 32  # a larger array is sampled, so the file does not grow with the batch
TABLE_ROWS, TABLE_COLUMNS = 8, 5  # an array that fits is given number by number
LEVELS = 127  # of colour on each side of 0, in a signed byte. −128 stands for NaN


class Facts:
    def __init__(self, scene: Scene, links: Links) -> None:
        self.scene = scene
        # A bare number is written into the op that uses it.
        self.shown = sorted((node for node in links if not is_number(scene, node)), key=lambda node: node.order)
        self.numbers = {node: i for i, node in enumerate(self.shown)}
        self.links = links
        unnamed = (node for node in self.shown if not scene.name(node))
        self.names = {node: f"v{i}" for i, node in enumerate(unnamed, 1)}
        self.names |= {node: str(scene.name(node)) for node in self.shown if node not in self.names}

        self.seeds: dict[Node, np.ndarray] = {}
        if not any(sweep_of(place) for place in scene.places.values()):  # else the graph is a backward pass itself
            results = [y for y in scene.roots if y.dtype.kind == "f" and scene.value(y) is not None]
            self.seeds = {y: np.full(y.shape, results.count(y), y.dtype) for y in results}
        self.flows: list[local.Flow] = []
        self.obstacle = ""
        try:
            self.flows.extend(local.backward(scene, self.shown, self.seeds))
        except (TypeError, NotImplementedError) as error:  # an op with no derivative, such as a callback
            self.obstacle = f"The backward pass ends here: {error}"
        self.gradients = self.seeds | {flow.source: flow.total for flow in self.flows} if self.flows else {}

    def name(self, node: Node) -> str:
        node = self.scene.visible(node)
        return self.names[node] if node in self.names else labels.brief(self.scene.value(node))

    def nodes(self) -> list[Json]:
        return [self._node(node) for node in self.shown]

    def _node(self, node: Node) -> Json:
        scene = self.scene
        title, inputs = scene.recipe(node)
        operation = title or (labels.operation(node) if inputs else "")
        sources = [x for x, _ in self.links[node]]
        facts = {
            "name": self.names[node],
            "op": labels.with_constants(operation, sources, [x for x in sources if is_number(scene, x)]),
            "formula": f"{operation}({', '.join(map(self.name, sources))})" if inputs else "",
            "role": scene.role(node),
            "shape": "" if node.dtype is BUNDLE else str(node.shape or "scalar"),
            "dtype": "" if node.dtype is BUNDLE else str(node.dtype),
            "line": re.sub(r"^.*[/\\](?=[^/\\]*, line \d)", "", scene.lines.get(node, ""), count=1),  # no folders
        }
        arrays = {"value": scene.value(node), "gradient": self.gradients.get(node), "tangent": scene.tangents.get(node)}
        known = {
            key: _summary(np.asarray(x)) for key, x in arrays.items() if x is not None and node.dtype is not BUNDLE
        }
        return facts | known

    def steps(self) -> Json:
        computed = [
            x for x in self.shown if self.links[x] and self.scene.value(x) is not None and x.dtype is not BUNDLE
        ]
        return {
            "forward": [{"node": self.numbers[node], "text": self._forward_text(node)} for node in computed],
            "backward": [*map(self._seed, self.seeds), *map(self._flow, self.flows)] if self.flows else [],
            "nan": self._first_nan(),
            "note": self.obstacle or self.scene.note,
        }

    def _forward_text(self, node: Node) -> str:
        title, inputs = self.scene.recipe(node)
        sources = [x for x, _ in self.links[node]]
        call = lambda parts: f"{title or labels.operation(node)}({', '.join(parts)})"
        equal = [self.names[node], call(map(self.name, sources))]
        if all(not x.shape and self.scene.value(x) is not None for x in sources):
            equal.append(call(labels.numbers(self.scene.value(x)) for x in sources))
        return " = ".join([*dict.fromkeys(equal), labels.brief(self.scene.value(node))])

    def _seed(self, node: Node) -> Json:
        what = "itself" if len(self.seeds) == 1 and not node.shape else "the sum of all results"
        text = f"The backward pass starts at {self.names[node]}. Its gradient, the slope of {what} in it, is "
        total = labels.brief(self.seeds[node])
        return {"node": self.numbers[node], "source": self.numbers[node], "total": total, "text": f"{text}{total}."}

    def _flow(self, flow: local.Flow) -> Json:
        node, source = self.names[flow.node], self.names[flow.source]
        slope = labels.of_slope(self.scene, flow.node, flow.position, self.name)
        text = (
            f"The gradient of {node} is {labels.brief(self.gradients[flow.node])}. It meets the local slope "
            f"∂{node}/∂{source} = {slope}. That adds {labels.brief(flow.added)} to the gradient of {source}, "
            f"which is now {labels.brief(flow.total)}."
        )
        numbers = {"node": self.numbers[flow.node], "source": self.numbers[flow.source]}
        return numbers | {"total": labels.brief(flow.total), "slope": slope, "text": text}

    def _first_nan(self) -> Json | None:
        for node in self.shown:
            value = self.scene.value(node)
            if value is not None and node.dtype.kind == "f" and np.isnan(value).any():
                return {"node": self.numbers[node], "text": f"NaN begins in the value of {self.names[node]}"}
        for flow in self.flows:
            if np.isnan(flow.total).any():
                text = f"NaN begins in the derivative of {self.names[flow.node]}"
                return {"node": self.numbers[flow.node], "text": text}
        return None


def _summary(x: np.ndarray) -> Json:
    facts: Json = {"brief": labels.brief(x)}
    if not x.size:
        return facts
    numbers = x.astype(np.float64)
    finite = numbers[np.isfinite(numbers)]
    facts["nans"], facts["infinities"] = int(np.isnan(numbers).sum()), int(np.isinf(numbers).sum())
    if finite.size and x.size > 1:
        with np.errstate(over="ignore"):
            facts["range"] = f"{finite.min():.4g} to {finite.max():.4g}, mean {finite.mean():.4g}"
    matrix = np.atleast_2d(x[0] if x.ndim > 2 else x)  # of a batch of images or sequences, the first
    matrix = matrix.reshape(-1, matrix.shape[-1])
    if x.ndim <= 2 and len(matrix) <= TABLE_ROWS and matrix.shape[1] <= TABLE_COLUMNS:
        facts["table"] = [
            [f"{entry + 0.0:.6g}" if x.dtype.kind == "f" else str(entry) for entry in row] for row in matrix
        ]
    evenly = lambda length, most: np.linspace(0, length - 1, min(length, most)).round().astype(int)
    sample = matrix[np.ix_(evenly(len(matrix), HEAT_ROWS), evenly(matrix.shape[1], HEAT_COLUMNS))].astype(np.float64)
    scale = abs(sample[np.isfinite(sample)]).max(initial=0) or 1
    levels = np.where(np.isnan(sample), -LEVELS - 1, np.clip(sample / scale, -1, 1) * LEVELS).round().astype(np.int8)
    part = "The first example" if x.ndim > 2 else ""
    facts["heat"] = {
        "columns": sample.shape[1],
        "levels": base64.b64encode(levels.tobytes()).decode(),
        "caption": ", ".join(filter(None, [part, "sampled" * (sample.size < matrix.size), f"±{scale:.3g}"])),
    }
    return facts
