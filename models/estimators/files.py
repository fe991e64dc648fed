"""Saving estimators, in the format of `minigrad.save`.

An estimator becomes a plain tree. Every object in it is a dict {"type": name, "fields": {...}}, and loading calls
only the constructors in a fixed table, so a file can name no code to run.
"""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import numpy as np

import minigrad as mg
import optim
from models import kernels
from models.estimators.base import Estimator, learned
from models.estimators.kernel import KernelRegressor
from models.estimators.linear import LinearRegression, LogisticRegression
from models.estimators.neural import MLPClassifier, MLPRegressor
from models.nn.layers import MLP

FORMAT, VERSION = "minigrad estimator", 1

_EXPORTED = [getattr(package, name) for package in (optim, kernels) for name in package.__all__]
_DATACLASSES: list[Any] = [kind for kind in _EXPORTED if dataclasses.is_dataclass(kind)]
_SCHEDULES = [optim.schedules.Power, optim.schedules.Cosine, optim.schedules.Warmup]
_ESTIMATORS = [LinearRegression, LogisticRegression, MLPClassifier, MLPRegressor, KernelRegressor]
_CLASSES: dict[str, Any] = {kind.__name__: kind for kind in [*_DATACLASSES, *_SCHEDULES, *_ESTIMATORS]}


def save(path: str | os.PathLike[str], estimator: Estimator) -> None:
    """Write an estimator, with its arguments and all that it has learned, to exactly `path`.

    The write is atomic. A function or a class of your own is refused. The training data is not stored,
    except for the rows that a `KernelRegressor` keeps as its centres.
    """
    if type(estimator) not in _ESTIMATORS:
        raise TypeError(
            f"models.save(path, estimator) takes one of this package's estimators, not a {type(estimator).__name__}; "
            "use minigrad.save for a module, and joblib for a pipeline or a subclass"
        )
    fields = estimator.get_params(deep=False) | learned(estimator)
    mg.save(path, {"format": FORMAT, "version": VERSION, "estimator": _tagged(type(estimator).__name__, fields, "")})


def load(path: str | os.PathLike[str]) -> Any:
    """Read an estimator that `save` wrote. A damaged, foreign or newer file raises ValueError."""
    match mg.load(path):
        case {"format": str(name), "version": int(version), "estimator": tree} if name == FORMAT:
            if version > VERSION:
                raise ValueError(f"{path} holds an estimator in the newer format {version}; upgrade minigrad")
        case _:
            raise ValueError(f"{path} holds no estimator; minigrad.load reads other trees")
    try:
        estimator = _decode(tree)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or was written by a newer minigrad: {error!r}") from error
    if type(estimator) not in _ESTIMATORS:
        raise ValueError(f"{path} is damaged: it holds a {type(estimator).__name__} in place of an estimator")
    return estimator


def _tagged(name: str, fields: dict[Any, Any], place: str) -> dict[str, Any]:
    return {"type": name, "fields": {key: _encode(x, f"{place}.{key}".lstrip(".")) for key, x in fields.items()}}


def _encode(x: Any, place: str) -> Any:
    if isinstance(x, np.ndarray) and x.dtype == object:  # column names, and labels from a data frame
        return _tagged("objects", {"items": x.tolist()}, place)
    if x is None or type(x) in (bool, int, float, str) or isinstance(x, (np.ndarray, np.generic)):
        return x
    if type(x) in (list, tuple):
        return type(x)(_encode(item, place) for item in x)
    if isinstance(x, dict):
        return _tagged("dict", x, place)
    if type(x) is MLP:
        layers = [tuple(mg.stop_gradient(p).numpy() for p in (layer.weight, layer.bias)) for layer in x.layers]
        return _tagged("MLP", {"activation": x.activation, "layers": layers}, place)
    if isinstance(x, (np.random.RandomState, np.random.Generator)):
        return None  # it has served its purpose, and had no fixed value to begin with
    if _CLASSES.get(type(x).__name__) is type(x) and dataclasses.is_dataclass(x):
        fields = {field.name: getattr(x, field.name) for field in dataclasses.fields(x) if field.init}
        return _tagged(type(x).__name__, fields | {"problem": None} if type(x) is optim.Result else fields, place)
    raise TypeError(
        f"cannot save {place} = {x!r}: a file holds no code, so a function or a class of your own is refused. "
        "Use a built-in one, or pickle the estimator with joblib"
    )


def _decode(x: Any) -> Any:
    if isinstance(x, (list, tuple)):
        return type(x)(_decode(item) for item in x)
    if not isinstance(x, dict):
        return x
    name, fields = x["type"], {key: _decode(value) for key, value in x["fields"].items()}
    if name == "dict":
        return fields
    if name == "objects":
        return np.array(fields["items"], dtype=object)
    if name == "MLP":
        return _network(**fields)
    if _CLASSES[name] not in _ESTIMATORS:
        return _CLASSES[name](**fields)
    estimator = _CLASSES[name](**{key: value for key, value in fields.items() if not key.endswith("_")})
    vars(estimator).update(fields)
    return estimator


def _network(activation: str, layers: list[tuple[np.ndarray, np.ndarray]]) -> MLP:
    network = MLP([1] * (len(layers) + 1), activation)
    for layer, (weight, bias) in zip(network.layers, layers):
        layer.weight, layer.bias = mg.Tensor(weight, requires_grad=True), mg.Tensor(bias, requires_grad=True)
    return network
