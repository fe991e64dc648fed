"""Saving estimators, in the format of `minigrad.save`. docs/reference/files.md states the schema.

A file holds public names, and the few that are fixed here. Loading calls only the constructors in a fixed table,
so a file can name no code to run.
"""

import dataclasses
import os
from copy import copy
from inspect import signature
from typing import Any

import numpy as np
from sklearn.model_selection import KFold, StratifiedKFold, TimeSeriesSplit

import minigrad as mg
import models
import optim
from minigrad.extend import publish
from models.estimators.base import Estimator, arguments, learned
from models.nn.layers import MLP
from optim.schedules import cosine, power, warmup

FORMAT, VERSION = "minigrad estimator", 2

# The fields of a `Result` that are saved, each with its value where a file lacks it.
RESULT: dict[str, Any] = {
    "x": None, "value": np.nan, "grad_norm": np.nan, "steps": 0, "epochs": 0.0, "status": "budget", "success": True,
    "message": "", "history": {}, "last": None, "backend": "numpy", "method": None, "state": None,
    "x0": None, "batch_size": None, "sampling": "replace", "backend_reason": "",
}  # fmt: skip

_KEPT = [field.name for field in dataclasses.fields(optim.Result) if field.name in RESULT]
_EXPORTED = {name: getattr(package, name) for package in (optim, models.kernels) for name in package.__all__}
_EXPORTED |= {name: getattr(models, name) for name in models.__all__ if name[0].isupper()}
_CLASSES = {name: kind for name, kind in _EXPORTED.items() if dataclasses.is_dataclass(kind)}
_SCHEDULES = {"power": power(1, 1), "cosine": cosine(1, 1), "warmup": warmup(1, 1)}  # their classes are private
_CONSTRUCTORS: dict[str, Any] = _CLASSES | {name: getattr(optim.schedules, name) for name in _SCHEDULES}
_NAMES = {kind: name for name, kind in _CLASSES.items()} | {type(one): name for name, one in _SCHEDULES.items()}
_SPLITTERS = KFold, StratifiedKFold, TimeSeriesSplit  # for `cv`
_CONSTRUCTORS |= {kind.__name__: kind for kind in _SPLITTERS}


def save(path: str | os.PathLike[str], estimator: Estimator) -> None:
    """Write an estimator, with its arguments and all that it has learned, to exactly `path`.

    The write is atomic. A function or a class of your own is refused. The training data is not stored,
    except for the rows that a `KernelRegressor` keeps as its centres.
    """
    if type(estimator) not in _NAMES or not isinstance(estimator, Estimator):
        raise TypeError(
            f"models.save(path, estimator) takes one of this package's estimators, not a {type(estimator).__name__}; "
            "use minigrad.save for a module, and joblib for a pipeline or a subclass"
        )
    parts = estimator.__getstate__()
    parts["attributes"] = {name: x for name, x in parts["attributes"].items() if name in learned(estimator)}
    if private := [name for name in parts["attributes"] if name.startswith("_")]:
        raise TypeError(f"cannot save {private}: a file has no name for these private attributes")
    tree = {"type": _NAMES[type(estimator)]} | {name: _encode_all(part, "") for name, part in parts.items()}
    mg.save(path, {"format": FORMAT, "version": VERSION, "estimator": tree})


def load(path: str | os.PathLike[str]) -> Estimator:
    """Read an estimator that `save` wrote. A damaged, foreign or newer file raises ValueError."""
    match mg.load(path):
        case {"format": str(name), "version": int(version), "estimator": tree} if name == FORMAT:
            if version > VERSION:
                raise ValueError(f"{path} holds an estimator in the newer format {version}; upgrade minigrad")
        case _:
            raise ValueError(f"{path} holds no estimator; minigrad.load reads other trees")
    try:
        tree = _from_format_1(tree) if version == 1 else tree
        estimator = _decode(tree)
        if isinstance(estimator, Estimator):
            learned_parts = {part: _decode_all(tree.get(part, {})) for part in ("attributes", "memory")}
            estimator.__setstate__({"fields": {}} | learned_parts)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or was written by a newer minigrad: {error!r}") from error
    if not isinstance(estimator, Estimator):
        raise ValueError(f"{path} is damaged: it holds a {type(estimator).__name__} in place of an estimator")
    return estimator


publish("models", [("save", save), ("load", load)])


def _encode_all(fields: dict[Any, Any], place: str) -> dict[Any, Any]:
    return {key: _encode(x, f"{place}.{key}".lstrip(".")) for key, x in fields.items()}


def _encode(x: Any, place: str) -> Any:
    def tagged(name: str, fields: dict[Any, Any]) -> dict[str, Any]:
        return {"type": name, "fields": _encode_all(fields, place)}

    if isinstance(x, np.ndarray) and x.dtype == object:  # column names, and labels from a data frame
        return tagged("objects", {"items": x.tolist()})
    if x is None or type(x) in (bool, int, float, str) or isinstance(x, (np.ndarray, np.generic)):
        return x
    if type(x) in (list, tuple):
        return type(x)(_encode(item, place) for item in x)
    if isinstance(x, dict):
        return tagged("dict", x)
    if type(x) is MLP:
        layers = [tuple(mg.stop_gradient(p).numpy() for p in (layer.weight, layer.bias)) for layer in x.layers]
        return tagged("MLP", {"activation": x.activation, "layers": layers})
    if isinstance(x, (np.random.RandomState, np.random.Generator)):
        return None  # it has served its purpose, and had no fixed value to begin with
    if type(x) is optim.Result:
        return tagged("Result", {name: getattr(x, name) for name in _KEPT})
    if type(x) in _SPLITTERS:
        return tagged(type(x).__name__, {name: getattr(x, name) for name in signature(type(x)).parameters})
    if type(x) in _NAMES and not isinstance(x, Estimator):
        return tagged(_NAMES[type(x)], arguments(x))
    raise TypeError(
        f"cannot save {place} = {x!r}: a file holds no code, so a function or a class of your own is refused. "
        "Use a built-in one, or pickle the estimator with joblib"
    )


def _decode_all(fields: dict[Any, Any]) -> dict[Any, Any]:
    return {key: _decode(x) for key, x in fields.items()}


def _decode(x: Any) -> Any:
    if isinstance(x, (list, tuple)):
        return type(x)(_decode(item) for item in x)
    if not isinstance(x, dict):
        return x
    name, fields = x["type"], _decode_all(x.get("fields", {}))
    if name == "dict":
        return fields
    if name == "objects":
        return np.array(fields["items"], dtype=object)
    if name == "MLP":
        return _network(**fields)
    if name == "Result":
        return optim.Result(**{field: fields.get(field, copy(RESULT[field])) for field in _KEPT})
    return _CONSTRUCTORS[name](**fields)


def _network(activation: str, layers: list[tuple[np.ndarray, np.ndarray]]) -> MLP:
    network = MLP([1] * (len(layers) + 1), activation)
    for layer, (weight, bias) in zip(network.layers, layers):
        layer.weight, layer.bias = mg.Tensor(weight, requires_grad=True), mg.Tensor(bias, requires_grad=True)
    return network


def _from_format_1(x: Any) -> Any:
    """Format 1 named schedules by their classes, and held all of an estimator's attributes among its fields."""
    if isinstance(x, (list, tuple)):
        return type(x)(map(_from_format_1, x))
    if not isinstance(x, dict):
        return x
    name, fields = x["type"], {key: _from_format_1(value) for key, value in x["fields"].items()}
    if name == "dict" or "random_state" not in fields:
        return {"type": name.lower() if name in ("Power", "Cosine", "Warmup") else name, "fields": fields}
    memory = {key.strip("_"): fields.pop(key) for key in list(fields) if key.startswith("_")}
    attributes = {key: fields.pop(key) for key in list(fields) if key.endswith("_")}
    return {"type": name, "fields": fields, "attributes": attributes, "memory": memory}
