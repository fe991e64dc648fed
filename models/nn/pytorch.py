"""State dicts with PyTorch's names and axes.

Only the way out is written down. Each entry just rearranges our numbers, so running it on their positions shows
where each number of a loaded entry belongs.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from minigrad.extend import children_of, named_arrays, number_places
from models.nn import state_dicts
from models.nn.attention import Attention, TransformerBlock
from models.nn.convolution import Conv, ConvTranspose
from models.nn.flattening import Orders, feature_orders
from models.nn.layers import MLP, Linear, Sequential
from models.nn.module import Module
from models.nn.normalization import BatchNorm, Norm
from models.nn.recurrent import Recurrent, suffix

BATCH_COUNT = "num_batches_tracked"  # PyTorch's batch norm needs it only without a momentum


class Entry(NamedTuple):
    """One of PyTorch's arrays, as a function of some of ours."""

    sources: list[Any]
    arrange: Callable[..., np.ndarray] = lambda array: array


def exported(module: Module, example: object) -> dict[str, np.ndarray]:
    entries = _entries(module, example).items()
    return {name: np.array(e.arrange(*map(state_dicts.as_array, e.sources)), order="C") for name, e in entries}


def load(module: Module, state: Mapping[str, Any], strict: bool, example: object) -> state_dicts.Unmatched:
    entries, numbers = _entries(module, example), number_places(module)
    own_names = {id(x): name for name, x in named_arrays(module).items()}
    values: dict[str, np.ndarray] = {}
    first_names: dict[int, str] = {}
    for name, entry in entries.items():
        if name not in state or not entry.sources:
            continue
        for source, new in zip(entry.sources, _taken_apart(module, name, entry, state[name])):
            first = first_names.setdefault(id(source), name)
            if not np.array_equal(values.setdefault(own_names[id(source)], new), new, equal_nan=True):
                raise _badly_tied(first, name, state)

    # A tied array has several names, of which a safetensors file holds one.
    is_settled = lambda source: own_names[id(source)] in values or own_names[id(source)] in numbers
    needed = [name for name, entry in entries.items() if not all(map(is_settled, entry.sources))]
    unmatched = state_dicts.matched(module, state, needed, entries, strict)
    state_dicts.load(module, values, strict=False)
    return unmatched


def _badly_tied(first: str, second: str, state: Mapping[str, Any]) -> ValueError:
    tie = f"{first!r} and {second!r} are tied in this module"
    if not np.array_equal(state_dicts.as_array(state[first]), state_dicts.as_array(state[second]), equal_nan=True):
        return ValueError(f"{tie}, but differ in the state; give each layer a parameter of its own")
    return ValueError(
        f"{tie} and equal in the state, but PyTorch arranges the axes of the two layers differently, so its tie is "
        "another. For an output layer, compute `h @ self.embedding.weight.T` in forward, and load with strict=False"
    )


def _taken_apart(module: Module, name: str, entry: Entry, given: object) -> list[np.ndarray]:
    """The arrays of which the entry would make the given one."""
    sizes = [int(np.prod(source.shape)) for source in entry.sources]
    cut = lambda flat: [a.reshape(x.shape) for a, x in zip(np.split(flat, np.cumsum(sizes)[:-1]), entry.sources)]
    positions, array = entry.arrange(*cut(np.arange(sum(sizes)))), state_dicts.as_array(given)
    state_dicts.check_entry(module, name, np.broadcast_to(np.zeros((), entry.sources[0].dtype), positions.shape), array)
    flat = np.empty(array.size, array.dtype)
    flat[positions] = array
    return cut(flat)


def _entries(module: Module, example: object) -> dict[str, Entry]:
    arrays, orders = {id(x) for x in named_arrays(module).values()}, feature_orders(module, example)

    def visit(part: object, place: tuple[object, ...]) -> Iterator[tuple[str, Entry]]:
        entry = part if isinstance(part, Entry) else Entry([part])
        if all(id(source) in arrays for source in entry.sources):
            yield ".".join(map(str, place)), entry
        elif entry is not part:  # unlike `walk`, this goes into a shared layer under each of its names
            for key, child in _children(part, orders).items():
                yield from visit(child, (*place, key))

    return dict(visit(module, ()))


def _children(part: object, orders: Orders) -> dict[Any, Any]:
    """What a part holds, under PyTorch's names. Whatever a subclass of a layer adds keeps its own."""
    children = dict(children_of(part) or {})
    inputs, outputs = orders.get(id(part), (slice(None), slice(None)))
    of_features = lambda name: Entry([children.pop(name)], lambda vector: vector[inputs])
    new: dict[Any, Any] = {}
    match part:
        case Sequential():
            new = dict(enumerate(children.pop("layers")))
        case MLP():  # a Sequential with the activations between its layers
            activation = children.pop("activation")
            new = dict(enumerate([step for layer in children.pop("layers") for step in (layer, activation)][:-1]))
        case Linear():
            new["weight"] = Entry([children.pop("weight")], lambda w: w[inputs][:, outputs].T)
            new["bias"] = Entry([children.pop("bias")], lambda b: b[outputs])
        case Conv():
            channels = (-2, -1) if isinstance(part, ConvTranspose) else (-1, -2)
            new["weight"] = Entry([children.pop("weight")], lambda w: np.moveaxis(w, channels, (0, 1)))
        case Norm():
            new = {name: of_features(name) for name in ("weight", "bias") if name in children}
            if isinstance(part, BatchNorm):
                new |= {"running_mean": of_features("mean"), "running_var": of_features("var")}
                new[BATCH_COUNT] = Entry([], lambda: np.zeros((), np.int64))
        case Recurrent():
            for layer, is_reversed in part._sweeps():
                for ours, theirs in zip(Recurrent._ranks, ["weight_ih", "weight_hh", "bias_ih", "bias_hh"]):
                    source = children.pop(ours + suffix(layer, is_reversed))
                    arrange = (lambda w: w[inputs].T) if (ours, layer) == ("weight_in", 0) else np.transpose
                    new[f"{theirs}_l{layer}{suffix(0, is_reversed)}"] = Entry([source], arrange)
        case Attention():
            layers = [children.pop(name) for name in ("query", "key", "value")]
            new["in_proj_weight"] = Entry([layer.weight for layer in layers], lambda *weights: np.hstack(weights).T)
            new["in_proj_bias"] = Entry([layer.bias for layer in layers], lambda *biases: np.hstack(biases))
            new["out_proj"] = children.pop("out")
        case TransformerBlock():
            new["self_attn"] = children.pop("attention")
    return new | children
