"""Losses of a prediction z against a target y, one value for each row.

Shapes must match exactly: `(b, 1)` against `(b,)` is refused, where NumPy would make it `(b, b)`.
A row of several outputs gets the sum of their losses.
"""

from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import require
from optim.data.checks import check_number

__all__ = ["cross_entropy", "huber", "logistic", "poisson", "squared"]


def squared(z: Any, y: Any) -> Tensor:
    """½(z − y)².

    >>> squared([1.0, 4.0], [1.0, 2.0]).numpy()
    array([0., 2.])
    """
    z, y = _pair("squared", z, y)
    error = z - y
    return _per_row(0.5 * error * error)


def logistic(z: Any, y: Any) -> Tensor:
    """log(1 + exp(−yz)) for the logit z, with labels ±1, or 0 and 1."""
    z, y = _pair("logistic", z, y)
    z = require(z, (y == 0) | (mg.abs(y) == 1), "the labels of the logistic loss must be 0 and 1, or -1 and 1")
    return _per_row(mg.softplus(mg.where(y > 0, -z, z)))


def cross_entropy(logits: Any, labels: Any) -> Tensor:
    """−log softmax(logits)[label], for logits of shape (b, classes) and labels 0, 1, … of shape (b,).

    >>> round(cross_entropy([[0.0, 0.0]], [1]).item(), 4)  # log 2
    0.6931
    """
    logits, labels = _floating(logits), _tensor(labels)
    if logits.ndim == 0 or labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"cross_entropy takes logits of shape (rows, classes) and one label a row, but got shapes "
            f"{logits.shape} and {labels.shape}; turn one-hot labels into class numbers with argmax"
        )
    classes = logits.shape[-1]
    labels = labels.astype(logits.dtype)
    known = (labels >= 0) & (labels < classes) & (labels == mg.floor(labels))
    chosen = mg.expand_dims(labels, -1) == np.arange(classes, dtype=logits.dtype)
    losses = -mg.where(chosen, mg.log_softmax(logits, axis=-1), 0).sum(axis=-1)
    message = f"a label is out of range: with {classes} classes, labels are whole numbers from 0 to {classes - 1}"
    return _per_row(require(losses, known, message))


def huber(z: Any, y: Any, delta: float = 1.0) -> Tensor:
    """½(z − y)² while |z − y| ≤ δ, and δ(|z − y| − δ/2) beyond, so that outliers pull less (Huber, 1964)."""
    check_number("delta", delta, positive=True)
    z, y = _pair("huber", z, y)
    error, delta = z - y, float(delta)
    return _per_row(mg.where(mg.abs(error) <= delta, 0.5 * error * error, delta * (mg.abs(error) - delta / 2)))


def poisson(z: Any, y: Any) -> Tensor:
    """exp(z) − yz, for a count y whose mean is exp(z)."""
    z, y = _pair("poisson", z, y)
    z = require(z, y >= 0, "the targets of the poisson loss must not be negative")
    return _per_row(mg.exp(z) - y * z)


def _tensor(data: Any) -> Tensor:
    return data if isinstance(data, Tensor) else mg.Tensor(np.asarray(data))


def _floating(data: Any) -> Tensor:
    tensor = _tensor(data)
    return tensor if tensor.dtype.kind == "f" else tensor.astype(np.float64)


def _pair(name: str, z: Any, y: Any) -> tuple[Tensor, Tensor]:
    z, y = _floating(z), _tensor(y)
    if z.shape != y.shape:
        raise ValueError(
            f"the {name} loss got predictions of shape {z.shape} and targets of shape {y.shape}; "
            "the shapes must be equal, so reshape one of them"
        )
    return z, y.astype(z.dtype)


def _per_row(losses: Tensor) -> Tensor:
    return losses.sum(axis=tuple(range(1, losses.ndim))) if losses.ndim > 1 else losses
