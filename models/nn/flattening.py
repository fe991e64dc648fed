"""Which layers read or write flattened images, whose features PyTorch has in another order.

Here the channels of a flattened image vary fastest, and there slowest. To see where that matters, `forward` runs once
with stand-ins for the built-in layers. The graph that is left shows how the code between them hands arrays on.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.extend import Node, ancestors, evaluating, flatten, sandbox
from models.nn.attention import Attention
from models.nn.convolution import Conv, Pool, Upsample
from models.nn.layers import Embedding, Flatten, Linear
from models.nn.module import Module, intercepting
from models.nn.normalization import BatchNorm, GroupNorm, Norm
from models.nn.parts import as_input
from models.nn.recurrent import Recurrent

Order = np.ndarray | slice  # our features, in PyTorch's order
Orders = dict[int, tuple[Order, Order]]  # of the inputs and of the outputs of a layer, by its id

SPATIAL = Conv, Pool, Upsample
TRIAL_SIDES = {1: (64, 4096), 2: (32, 256), 3: (16, 64)}  # by the axes of space; a deep network needs the larger
EXAMPLE = "pass example=x, one input of the module with its channels last"
BY_HAND = "flatten them as PyTorch does, with np.moveaxis(x, -1, 1).reshape(len(x), -1)"


def feature_orders(module: Module, example: object) -> Orders:
    """For each `Linear` and each norm, the order in which PyTorch has its features. `example` is an input, or None."""
    layers = [layer for _, layer in Module.named_modules(module)]
    has = lambda kinds: any(isinstance(layer, kinds) for layer in layers)
    if not has((Linear, Norm)) or (example is None and not has((*SPATIAL, Flatten))):
        return {}
    if example is not None:
        return _Trial(module, example if isinstance(example, tuple) else (example,), is_made_up=False).orders(layers)
    failure = None
    for x, is_image in _made_up_inputs(layers):
        try:
            trial = _Trial(module, (x,), is_made_up=not is_image)
        except Exception as error:  # the module's own code, on an input that it may not be meant for
            failure = error
        else:
            return trial.orders(layers)
    raise ValueError(f"cannot tell whether this {type(module).__name__} flattens images; {EXAMPLE}") from failure


def _made_up_inputs(layers: list[Module]) -> Iterator[tuple[np.ndarray, bool]]:
    """Inputs that the first layer of each kind takes, and whether they are images.

    Their size does not matter, since the stand-in for a `Linear` takes any.
    """
    firsts = {type(layer): layer for layer in reversed(layers)}
    for layer in [layer for layer in layers if firsts[type(layer)] is layer]:
        match layer:
            case Conv(window=window, n_in=n_in):
                yield from ((np.ones((3, *[side] * len(window), n_in)), True) for side in TRIAL_SIDES[len(window)])
            case Embedding():
                yield from ((np.zeros((3, length), int), False) for length in (64, 1))
            case Linear(weight=weight) | Recurrent(weight_in=weight):
                yield from ((np.ones((3, *time, len(weight))), False) for time in [(), (64,)])


class _Trial:
    """One run of a module, and its arrays in groups whose last axes mean the same."""

    def __init__(self, module: Module, inputs: tuple[Any, ...], is_made_up: bool) -> None:
        self.sources: list[Node] = []  # the inputs, and what the stand-ins returned
        self.images: list[Node] = []  # that PyTorch has with their channels first
        self.sequences: list[Node] = []  # that it has with their features last
        self.uses: list[tuple[Module, Node, Node]] = []  # a layer, its input and its output
        self.owner = type(module).__name__
        inputs = mg.tree_map(self._tracked, tuple(np.asarray(x) if type(x) is list else x for x in inputs))
        self.made_up = self.sources.copy() if is_made_up else []  # inputs whose channels, if any, are not known
        self.flattened: list[Node] = []
        with np.errstate(all="ignore"), evaluating(), sandbox(), intercepting(self._stand_in):
            results = [y.node for y in flatten(module(*inputs))[0] if isinstance(y, mg.Tensor)]
        self._group(ancestors(results + self.images + self.sequences + [x for _, x, _ in self.uses]))

    def _tracked(self, x: Any) -> Any:
        """A new start of the graph in place of an array of floats."""
        if not isinstance(x, (mg.Tensor, np.ndarray)) or x.dtype.kind != "f":
            return x
        start = mg.Tensor(np.ones(x.shape, np.float32), requires_grad=True)
        self.sources.append(start.node)
        return start

    def _stand_in(self, layer: Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not isinstance(layer, (*SPATIAL, Flatten, Linear, Norm, Embedding, Recurrent, Attention)) or not args:
            return forward(*args, **kwargs)
        x = as_input(args[0], layer)
        if isinstance(layer, Flatten):
            self.flattened.append(x.node)
            return forward(x if x.requires_grad else self._tracked(x.astype(float)))
        if isinstance(layer, Linear):
            y = self._tracked(np.empty((*x.shape[:-1], layer.weight.shape[-1])))
        else:
            y = x if isinstance(layer, Norm) else mg.tree_map(self._tracked, forward(*args, **kwargs))
        nodes = [x.node, flatten(y)[0][0].node]
        if isinstance(layer, (Linear, Norm)):
            self.uses.append((layer, nodes[0], nodes[1]))
        kind = self.images if isinstance(layer, (*SPATIAL, BatchNorm, GroupNorm)) else self.sequences
        kind += [node for node in nodes if len(node.shape) > 2 and not isinstance(layer, Embedding)]
        return y

    def _group(self, nodes: list[Node]) -> None:
        self.groups: dict[Node, set[Node]] = defaultdict(set, {node: {node} for node in self.sources})
        self.reshapes: list[tuple[Node, Node]] = []  # that change the last axis: the side with more axes, and the other
        self.transposed: set[Node] = set()
        for node in nodes:
            for x in [x for x in node.inputs if x in self.groups]:
                self.groups[node].add(node)
                is_reshape = node.op.name == "reshape"
                if node.op.name == "transpose":
                    self.transposed |= {x, node}
                elif is_reshape and x.shape[-1:] != node.shape[-1:]:
                    self.reshapes.append((x, node) if len(x.shape) > len(node.shape) else (node, x))
                elif is_reshape or len(x.shape) == len(node.shape):
                    joined = self.groups[x] | self.groups[node]
                    self.groups.update(dict.fromkeys(joined, joined))
        self.data = set(self.groups)

    def _channels(self) -> dict[Node, int]:
        """For each array that holds flattened images, the number of their channels."""
        found: dict[Node, int] = {}
        for whole, flat in self.reshapes:
            group, is_flattening = self.groups[whole], flat.shape[-1:] == (math.prod(whole.shape[1:]),)
            looks_like_images = is_flattening and len(whole.shape) > 3 and group.isdisjoint(self.transposed)
            if group.isdisjoint(self.images) and not looks_like_images:
                continue
            if whole.shape[-1] == 1 or not any(x in self.groups[flat] for _, *ends in self.uses for x in ends):
                continue
            is_clear = (
                is_flattening and group.isdisjoint(self.sequences) and all(map(self._keeps_order, self.groups[flat]))
            )
            if not is_clear or any(found.setdefault(x, whole.shape[-1]) != whole.shape[-1] for x in self.groups[flat]):
                raise ValueError(f"cannot follow the features of the images that this {self.owner} flattens; {BY_HAND}")
        return found

    def _keeps_order(self, node: Node) -> bool:
        """Whether an op treats all features alike."""
        if node.op is not None and node.op.name in ("concatenate", "slice", "matmul", "cumsum"):
            return False
        return node not in self.transposed and all(x in self.data or x.shape[-1:] <= (1,) for x in node.inputs)

    def orders(self, layers: list[Module]) -> Orders:
        if any(not self.groups[x].isdisjoint(self.made_up) for x in self.flattened + self.images):
            raise ValueError(f"this {self.owner} may flatten an input with channels; {EXAMPLE}")
        channels = self._channels()
        found: dict[int, tuple[int, int]] = {}
        for layer, x, y in self.uses:
            counts = channels.get(x, 1), channels.get(y, 1)
            if found.setdefault(id(layer), counts) != counts:
                raise ValueError(f"{layer!r} meets flattened images of different kinds; {BY_HAND}")
        convolutions = [layer for layer in layers if isinstance(layer, Conv)]
        orders = {}
        for layer in layers:
            if isinstance(layer, (Linear, Norm)) and (layer_id := id(layer)) in found:
                sizes = layer.weight.shape[0], layer.weight.shape[-1]
                orders[layer_id] = _order(sizes[0], found[layer_id][0]), _order(sizes[1], found[layer_id][1])
            elif isinstance(layer, Linear) and any(_may_meet(layer, conv) for conv in convolutions):
                raise ValueError(f"{layer!r} did not run, so it may read flattened images; convert each part by itself")
        return orders


def _order(features: int, channels: int) -> Order:
    if features % channels:
        raise ValueError(f"{features} features cannot be an image with {channels} channels; {EXAMPLE}")
    return np.arange(features).reshape(-1, channels).T.ravel()


def _may_meet(layer: Linear, conv: Conv) -> bool:
    """Whether the layer's sizes would let it read the convolution's flattened output, or write its input."""
    pairs = zip(layer.weight.shape, (conv.n_out, conv.n_in))
    return any(1 < channels < features and features % channels == 0 for features, channels in pairs)
