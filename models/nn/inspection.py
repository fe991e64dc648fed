"""Looking into a network: the tree of its layers, and what each of them gives."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.extend import children_of, evaluating, flatten, is_tracing, sandbox, walk
from models.nn.layers import MLP, Sequential
from models.nn.module import Module, intercepting


class Table(str):
    """Text that a prompt or a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def tree(module: Module, above: tuple[int, ...] = ()) -> str:
    """A line for each layer, indented by its depth."""
    lines, above = [_label(module)], (*above, id(module))
    outside_layers = lambda part: None if isinstance(part, Module) and part is not module else children_of(part)
    for place, part in walk(module, outside_layers):
        name = ".".join(map(str, place))
        if isinstance(part, Module) and id(part) not in above:
            lines.append(f"{name}: {tree(part, above)}")
        elif place and isinstance(module, Sequential) and place[0] == "layers" and callable(part):
            lines.append(f"{name}: {getattr(part, '__name__', part)}")
    return "\n".join(lines).replace("\n", "\n  ")


def _label(module: Module) -> str:
    """A layer with its settings, but without the layers in it."""
    if isinstance(module, MLP):
        return f"MLP(activation={getattr(module.activation, '__name__', module.activation)!r})"
    has_settings = type(module).__repr__ not in (Module.__repr__, Sequential.__repr__)
    return repr(module) if has_settings else type(module).__name__


def calls(module: Module, *args: Any, **kwargs: Any) -> list[tuple[str, Module, Any]]:
    """Evaluate a module. For it and each call of a layer in it, as they began: the name, the layer and its output."""
    names = {id(layer): name for name, layer in Module.named_modules(module)}
    found: list[list[Any]] = []
    counts: Counter[str] = Counter()

    def note(layer: Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if id(layer) not in names or is_tracing():  # under a transform it is a copy, or has no values
            return forward(*args, **kwargs)
        counts[name := names[id(layer)]] += 1
        found.append(row := [name if counts[name] == 1 else f"{name} ({counts[name]})", layer])
        output = forward(*args, **kwargs)
        row.append(mg.tree_map(lambda y: np.array(y.numpy()) if isinstance(y, mg.Tensor) else y, output))
        return output

    with mg.no_grad(), evaluating(), sandbox(), intercepting(note):
        module(*args, **kwargs)
    return [(row[0], row[1], row[2]) for row in found if len(row) == 3]


def summary(module: Module, *args: Any, **kwargs: Any) -> Table:
    rows = [("name", "layer", "output", "parameters")]
    for name, layer, output in calls(module, *args, **kwargs):
        shapes = ", ".join(str(np.shape(y)) for y in flatten(output)[0])
        rows.append((name, _label(layer), shapes, f"{_size(layer):,}"))
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows]
    total, trained = _size(module), sum(p.size for p in Module.parameters(module))
    return Table("\n".join([*lines, f"{total:,} parameters" + f", of which {trained:,} train" * (trained < total)]))


def _size(module: Module) -> int:
    """The numbers in its parameters, frozen or not. A shared one counts once."""
    return sum({id(p): p.size for p in Module._weights(module)}.values())
