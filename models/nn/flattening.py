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
from minigrad.extend import Node, ancestors, call_as, evaluating, flatten, sandbox
from models.nn.attention import Attention
from models.nn.convolution import Conv, Pool, Upsample
from models.nn.layers import Embedding, Flatten, Linear
from models.nn.module import Module, intercepting
from models.nn.normalization import BatchNorm, GroupNorm, Norm
from models.nn.parts import as_input
from models.nn.recurrent import Recurrent

Order = np.ndarray | slice  # our features, in PyTorch's order
Orders = dict[int, tuple[Order, Order]]  # of the inputs and of the outputs of a layer, by its id
Parts = tuple[tuple[int, int], ...]  # that stand side by side on a last axis: the features and the channels of each

SPATIAL = Conv, Pool, Upsample
REORDERED = Linear, Norm, Recurrent
BY_POSITION = {"concatenate", "slice", "embed", "update", "matmul", "cumsum", "cumprod"}  # ops that tell features apart
TRIAL_SIDES = {1: (64, 4096), 2: (32, 256), 3: (16, 64)}  # by the axes of space; a deep network needs the larger
EXAMPLE = "pass example=x, one input of the module with its channels last"
BY_HAND = "move the channels to where PyTorch has them first, as in np.moveaxis(x, -1, 1).reshape(len(x), -1)"


def feature_orders(module: Module, example: object) -> Orders:
    """The order in which PyTorch has the features of each layer that needs one. `example` is an input, or None."""
    layers = [layer for _, layer in Module.named_modules(module)]
    has = lambda kinds: any(isinstance(layer, kinds) for layer in layers)
    if not has((*REORDERED, Conv)) or (example is None and not has((*SPATIAL, Flatten))):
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
        self.fixed: list[Node] = []  # that a layer reads or writes in an order that cannot be changed
        self.owner = type(module).__name__
        inputs = mg.tree_map(self._tracked, tuple(np.asarray(x) if type(x) is list else x for x in inputs))
        self.made_up = self.sources.copy() if is_made_up else []  # inputs whose channels, if any, are not known
        self.flattened: list[Node] = []
        with np.errstate(all="ignore"), evaluating(), sandbox(), intercepting(self._stand_in):
            results = _nodes(module(*inputs))
        self._group(ancestors(results + self.fixed + [x for _, x, _ in self.uses]))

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
        elif isinstance(layer, Norm):
            y = x
        else:
            with intercepting(call_as):
                y = mg.tree_map(self._tracked, forward(*args, **kwargs))
        self._note(layer, x.node, _nodes(y), _nodes((args[1:], kwargs)))
        return y

    def _note(self, layer: Module, x: Node, outputs: list[Node], further_inputs: list[Node]) -> None:
        y = outputs[0]
        self.uses += [(part, x, y) for _, part in Module.named_modules(layer) if isinstance(part, REORDERED)]
        if isinstance(layer, Recurrent):
            self.fixed += further_inputs + outputs
        elif isinstance(layer, (*SPATIAL, GroupNorm, Attention, Embedding)):
            self.fixed += [x, *further_inputs, *outputs]
        kind = self.images if isinstance(layer, (*SPATIAL, BatchNorm, GroupNorm)) else self.sequences
        kind += [node for node in (x, y) if len(node.shape) > 2 and not isinstance(layer, Embedding)]

    def _group(self, nodes: list[Node]) -> None:
        self.groups: dict[Node, set[Node]] = defaultdict(set, {node: {node} for node in self.sources})
        self.links: list[tuple[Node, Node]] = []  # an op's input and its result, if their last axes differ in meaning
        self.transposed: set[Node] = set()
        for node in nodes:
            for x in [x for x in node.inputs if x in self.groups]:
                self.groups[node].add(node)
                if node.op.name == "transpose":
                    self.transposed |= {x, node}
                if _keeps_last_axis(x, node):
                    joined = self.groups[x] | self.groups[node]
                    self.groups.update(dict.fromkeys(joined, joined))
                elif x.shape[-1:] > (1,) and -1 not in node.params.get("axes", ()):  # a sum of features has no order
                    self.links.append((x, node))
        self.data = set(self.groups)
        # Where the order of the features matters: at the layers, and at the module's own arrays.
        self.weighted = {x for _, *ends in self.uses for x in ends} | set(self.fixed)
        self.weighted |= set(filter(self._meets_array, self.data))

    def _meets_array(self, node: Node) -> bool:
        """Whether an op takes a constant or a parameter that tells features apart."""
        # A comparison leaves no graph, but its result has all the rows, as the mask in `leaky_relu` does.
        is_comparison = lambda x: x.dtype == bool and x.shape == node.shape and x.shape[:1] > (1,)
        others = [x for x in node.inputs if x not in self.data and not is_comparison(x)]
        return any(x.shape[-1:] > (1,) or node.op.name == "matmul" for x in others)

    def _parts(self) -> dict[Node, Parts]:
        """What each array that holds flattened images is made of. Whatever else is done to them is refused."""
        found: dict[Node, Parts] = {}
        concatenations, followed = set(), set()
        read = set(ancestors(self.weighted))
        for x, node in self.links:  # in the order of their making
            if node.op.name == "reshape":
                whole, flat = sorted((x, node), key=lambda end: end.shape[-1:])
                reach = self.groups[flat] | set(ancestors([x]) if flat is x else ())
                matters = (flat is node and flat in read) or not self.weighted.isdisjoint(reach)
                if not (matters and self._holds_images(whole, flat)):
                    continue
                self._require(self._is_whole_flattening(whole, flat))
                parts: Parts = ((flat.shape[-1], whole.shape[-1]),)
            elif node.op.name == "concatenate" and x in found:
                flat, parts = node, sum((found.get(part, ((part.shape[-1], 1),)) for part in node.inputs), ())
                concatenations.add(node)
            else:
                continue
            followed.add((x, node))
            self._require(all(found.setdefault(member, parts) == parts for member in self.groups[flat]))

        self._require(found.keys().isdisjoint(self.fixed))
        others = found.keys() - concatenations
        for x, node in set(self.links) - followed:
            self._require(x not in found and (node not in others or node.shape[-1] == 1))
        self._require(not any(self._meets_array(x) or (x.op is not None and x.op.name in BY_POSITION) for x in others))
        return found

    def _holds_images(self, whole: Node, flat: Node) -> bool:
        """Whether a reshape joins channels with other axes, which PyTorch would have behind them."""
        if len(whole.shape) < 3 or whole.shape[-1] == 1:
            return False
        group, is_flattening = self.groups[whole], flat.shape[-1] == math.prod(whole.shape[1:])
        looks_like_images = is_flattening and len(whole.shape) > 3 and group.isdisjoint(self.transposed)
        return looks_like_images or not group.isdisjoint(self.images)

    def _is_whole_flattening(self, whole: Node, flat: Node) -> bool:
        """Whether each image becomes one row. For only some of its axes, PyTorch has no one order."""
        group = self.groups[whole]
        has_batch = all(image.shape[0] == whole.shape[0] for image in group.intersection(self.images))
        return has_batch and flat.shape[-1] == math.prod(whole.shape[1:]) and group.isdisjoint(self.sequences)

    def _require(self, is_clear: bool) -> None:
        if not is_clear:
            raise ValueError(f"cannot follow the features of the images that this {self.owner} flattens; {BY_HAND}")

    def orders(self, layers: list[Module]) -> Orders:
        if any(not self.groups[x].isdisjoint(self.made_up) for x in self.flattened + self.images):
            raise ValueError(f"this {self.owner} may flatten an input with channels; {EXAMPLE}")
        parts = self._parts()
        found: dict[int, tuple[Parts, Parts]] = {}
        for layer, x, y in self.uses:
            ends = parts.get(x, ()), parts.get(y, ())
            if found.setdefault(id(layer), ends) != ends:
                raise ValueError(f"{layer!r} meets flattened images of different kinds; {BY_HAND}")
        convolutions = [layer for layer in layers if isinstance(layer, Conv)]
        orders = {}
        for layer in layers:
            if id(layer) in found:
                weight = vars(layer)["weight_in" if isinstance(layer, Recurrent) else "weight"]
                inputs, outputs = found[id(layer)]
                orders[id(layer)] = _order(weight.shape[0], inputs), _order(weight.shape[-1], outputs)
            elif isinstance(layer, Linear) and any(_may_meet(layer, conv) for conv in convolutions):
                raise ValueError(f"{layer!r} did not run, so it may read flattened images; convert each part by itself")
        return orders


def _nodes(tree: object) -> list[Node]:
    return [x.node for x in flatten(tree)[0] if isinstance(x, mg.Tensor)]


def _keeps_last_axis(x: Node, node: Node) -> bool:
    """Whether the last axis of an op's result means what that of its input does."""
    match node.op.name:
        case "reshape":
            return x.shape[-1:] == node.shape[-1:]
        case "transpose":
            return node.params["axes"][-1:] == (len(x.shape) - 1,)
        case "concatenate":  # more channels make an image still, but more features make another row
            return len(node.shape) != 2 or x.shape[-1] == node.shape[-1]
        case "sum" | "max" | "min" | "norm" if len(node.shape) > 2 and -1 not in node.params["axes"]:
            return True
    return len(x.shape) == len(node.shape)


def _order(features: int, parts: Parts) -> Order:
    if not parts:
        return slice(None)
    if len(parts) == 1:  # its size may be that of a made-up input
        parts = ((features, parts[0][1]),)
    sizes, channels = np.transpose(parts)
    if sizes.sum() != features or (sizes % channels).any():
        raise ValueError(f"the flattened images do not fit a layer of {features} features; {EXAMPLE}")
    places = np.split(np.arange(features), np.cumsum(sizes)[:-1])
    return np.concatenate([part.reshape(-1, count).T.ravel() for part, count in zip(places, channels)])


def _may_meet(layer: Linear, conv: Conv) -> bool:
    """Whether the layer's sizes would let it read the convolution's flattened output, or write its input."""
    pairs = zip(layer.weight.shape, (conv.n_out, conv.n_in))
    return any(1 < channels < features and features % channels == 0 for features, channels in pairs)
