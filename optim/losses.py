"""Losses of a prediction z against a target y, one value for each row.

Shapes must match exactly: `(b, 1)` against `(b,)` is refused, where NumPy would make it `(b, b)`.
A row of several outputs gets the sum of their losses.
"""

import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, SupportsIndex

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import TensorLike, call_as, require
from optim.data.checks import check_number

__all__ = ["Loss", "absolute", "cross_entropy", "gamma", "hinge", "huber", "logistic", "poisson", "squared"]


@dataclass(eq=False, repr=False)
class Loss:
    """A function f(z, y) that states its shape in z, from which a `LinearSum` derives steps and picks methods.

    curvature        the least and the greatest second derivative, over all predictions and targets
    strictly_convex  it is smooth, and nowhere straight
    saturates        its curvature vanishes as a prediction gets better, as a classifier's does
    shift_invariant  adding one number to all the outputs of a row changes nothing
    check_targets    refuses a column of targets that the loss would misread
    likelihood       for `summary(cov="model")`: "exact" if it is a negative log-likelihood, "scaled" if it is one up to
                     an unknown dispersion and its expected curvature is 1, and "none" if it is neither

    `functools.partial` keeps the statement, so it must hold for any keywords. A plain function is measured instead.

    >>> log_cosh = Loss(lambda z, y: mg.softplus(2 * (z - y)) - (z - y), curvature=(0, 1), strictly_convex=True)
    >>> log_cosh.convex
    True
    """

    f: Callable[..., Any]
    curvature: tuple[float, float] = (-math.inf, math.inf)
    strictly_convex: bool = False
    saturates: bool = False
    shift_invariant: bool = False
    check_targets: Callable[[Any], None] | None = None
    likelihood: str | None = None

    def __post_init__(self) -> None:
        if len(self.curvature) != 2 or not self.curvature[0] <= self.curvature[1]:
            raise ValueError(f"curvature must be the pair (least, greatest), not {self.curvature}")
        if self.likelihood not in (None, "exact", "scaled", "none"):
            raise ValueError(f'likelihood must be "exact", "scaled", "none" or None, not {self.likelihood!r}')
        functools.update_wrapper(self, self.f, updated=())

    @property
    def convex(self) -> bool:
        return self.strictly_convex or self.curvature[0] >= 0

    def __call__(self, *args: Any, **options: Any) -> Tensor:
        return call_as(getattr(self, "__name__", "loss"), self.f, *args, **options)

    def __repr__(self) -> str:
        return f"Loss({getattr(self, '__name__', self.f)}, curvature={self.curvature})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        name = getattr(self, "__qualname__", "")  # a loss that has taken its function's name pickles by that name
        is_named = self.__module__ != "__main__" and getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_named else super().__reduce_ex__(protocol)


def stated(loss: Callable[..., Any]) -> Loss | None:
    """What a loss states of itself, if anything."""
    if isinstance(loss, functools.partial):
        if loss.func is cross_entropy and loss.keywords.get("class_weight") is not None:  # it scales the curvature
            greatest = cross_entropy.curvature[1] * float(np.max(loss.keywords["class_weight"]))
            return replace(cross_entropy, curvature=(0.0, greatest), likelihood="none")
        loss = loss.func
    return loss if isinstance(loss, Loss) else None


def _states(**shape: Any) -> Callable[[Callable[..., Any]], Loss]:
    return functools.partial(Loss, **shape)


def _check_signs(y: np.ndarray) -> None:
    if y.min() < 0 and not y.all():
        raise ValueError("the labels of the logistic loss and the hinge must be 0 and 1, or -1 and 1, but y mixes both")


@_states(curvature=(1.0, 1.0), strictly_convex=True, likelihood="scaled")
def squared(z: TensorLike, y: TensorLike) -> Tensor:
    """½(z − y)².

    >>> squared([1.0, 4.0], [1.0, 2.0]).numpy()
    array([0., 2.])
    """
    z, y = _pair("squared", z, y)
    error = z - y
    return _per_row(0.5 * error * error)


@_states(curvature=(0.0, 0.25), strictly_convex=True, saturates=True, check_targets=_check_signs, likelihood="exact")
def logistic(z: TensorLike, y: TensorLike) -> Tensor:
    """−y·log σ(z) − (1 − y)·log σ(−z) for the logit z and a label or a probability y in [0, 1]. −1 stands for 0."""
    is_hard = _tensor(y).dtype.kind != "f"
    z, y = _pair("logistic", z, y)
    known = mg.abs(y) <= 1 if is_hard else (y == -1) | ((y >= 0) & (y <= 1))
    z = require(z, known, "the labels of the logistic loss must be in [0, 1], or -1 and 1")
    against = mg.where(y > 0.5, -z, z)  # the logit of the less likely label, so that a small loss keeps its digits
    if is_hard:
        return _per_row(mg.softplus(against))
    return _per_row(mg.softplus(against) - _weighted(mg.where(y > 0.5, 1 - y, mg.where(y < 0, 0, y)), against))


@_states(curvature=(0.0, 0.5), strictly_convex=True, saturates=True, shift_invariant=True, likelihood="exact")
def cross_entropy(
    logits: TensorLike,
    labels: TensorLike,
    smoothing: float = 0,
    class_weight: TensorLike | None = None,
    ignore: int | None = None,
    reduce: Literal["sum", "mean"] | None = "sum",
) -> Tensor:
    """−Σ p·log softmax(logits), for logits of shape (rows, …, classes).

    Labels 0, 1, … of shape (rows, …) put all of p on one class. Labels shaped like the logits are p itself, and a
    probability of 0 adds 0, even at a logit of −inf.

    smoothing     the share of p that is spread over all classes
    class_weight  a factor on the term of each class
    ignore        a label that adds nothing, such as that of padding: one of the classes, or a negative number
    reduce        what becomes of a row's further axes: their "sum", their "mean" over the labels that count, each by
                  its class's weight, or None to keep them. A row in which none counts has the loss 0

    >>> round(cross_entropy([[0.0, 0.0]], [1]).item(), 4)  # log 2
    0.6931
    >>> cross_entropy(np.zeros((1, 3, 2)), [[1, 0, -1]], ignore=-1, reduce="mean").numpy().round(4)
    array([0.6931])
    """
    check_number("smoothing", smoothing)
    if smoothing > 1:
        raise ValueError(f"smoothing is a share, so it must be at most 1, not {smoothing}")
    if reduce not in ("sum", "mean", None):
        raise ValueError(f'reduce must be "sum", "mean" or None, not {reduce!r}')
    # Labels that are no Tensor stay an array: eagerly, NumPy alone checks them in a fraction of the time.
    logits, labels = _floating(logits), labels if isinstance(labels, Tensor) else _tensor(labels).numpy()
    if logits.ndim == 0 or labels.shape not in (logits.shape[:-1], logits.shape):
        raise ValueError(
            "cross_entropy takes logits of shape (rows, classes), and one label or one row of probabilities for each "
            f"row, but got shapes {logits.shape} and {labels.shape}"
        )
    classes, is_soft, counts = logits.shape[-1], labels.shape == logits.shape, None
    if ignore is not None:
        _check_ignore(ignore, classes, is_soft)
        counts = labels != ignore
        labels, logits = labels * counts, mg.where(counts[..., None], logits, 0)  # padding may hold NaN
    labels, logs = labels.astype(logits.dtype), mg.log_softmax(logits, axis=-1)
    # The checks are put on the labels, which the gradient needs too: compiled code may drop a value that is not used.
    if is_soft:
        known = (labels.min(axis=-1) >= 0) & (mg.abs(labels.sum(axis=-1) - 1) <= 0.02)  # as when rounded to two digits
        message = "labels shaped like the logits are probabilities: none may be negative, and each row must sum to 1"
        shares = require(labels, known[..., None], message)
        terms = _weighted(shares, logs)
    else:
        shares = _chosen(labels, classes)
        terms = mg.where(shares, logs, 0)
    if smoothing:
        terms = (1 - float(smoothing)) * terms + float(smoothing) / classes * logs
    weights = None if class_weight is None else _class_weights(class_weight, classes, logits.dtype)
    losses = -(terms if weights is None else _weighted(weights, terms)).sum(axis=-1)
    losses = losses if counts is None else mg.where(counts, losses, 0)
    if reduce != "mean" or losses.ndim < 2:
        return losses if reduce is None else _per_row(losses)
    sizes = mg.ones_like(losses) if weights is None or is_soft else (shares * weights).sum(axis=-1)
    total = _per_row(sizes if counts is None else sizes * counts)
    return _per_row(losses) / mg.where(total == 0, 1, total)


def _check_ignore(ignore: int, classes: int, is_soft: bool) -> None:
    if is_soft:
        raise ValueError("ignore names a label, but labels shaped like the logits are probabilities")
    if isinstance(ignore, bool) or not isinstance(ignore, Integral) or ignore >= classes:
        raise ValueError(
            f"ignore={ignore!r} is an unknown class: give one from 0 to {classes - 1}, or a negative label"
        )


def _class_weights(class_weight: TensorLike, classes: int, dtype: np.dtype) -> Tensor:
    if isinstance(class_weight, (dict, str)) or np.shape(class_weight) != (classes,):
        raise ValueError(f"class_weight must be an array with a number for each of the {classes} classes")
    weights = _tensor(class_weight).astype(dtype)
    return require(weights, (weights >= 0) & (weights < math.inf), "class_weight must be non-negative and finite")


def _chosen(labels: Tensor | np.ndarray, classes: int) -> Any:
    """For each label, a row of booleans that is true at its class."""
    message = f"a label is out of range: with {classes} classes, labels are whole numbers from 0 to {classes - 1}"
    if isinstance(labels, Tensor):
        labels = require(labels, (labels >= 0) & (labels < classes) & (labels == np.floor(labels)), message)
    chosen = labels[..., None] == np.arange(classes, dtype=labels.dtype)
    if not isinstance(labels, Tensor) and np.count_nonzero(chosen) < labels.size:
        raise ValueError(message)
    return chosen


@_states(curvature=(0.0, math.inf), likelihood="none")
def absolute(z: TensorLike, y: TensorLike) -> Tensor:
    """|z − y|, which is least at the median.

    >>> absolute([1.0, 4.0], [2.0, 2.0]).numpy()
    array([1., 2.])
    """
    z, y = _pair("absolute", z, y)
    return _per_row(mg.abs(z - y))


@_states(curvature=(0.0, math.inf), check_targets=_check_signs, likelihood="none")
def hinge(z: TensorLike, y: TensorLike) -> Tensor:
    """max(0, 1 − yz), the loss of a support vector machine, for labels −1 and 1. 0 stands for −1.

    >>> hinge([2.0, 0.5, 0.5], [1, 1, -1]).numpy()
    array([0. , 0.5, 1.5])
    """
    z, y = _pair("hinge", z, y)
    z = require(z, (y == 0) | (mg.abs(y) == 1), "the labels of the hinge loss must be 0 and 1, or -1 and 1")
    return _per_row(mg.relu(1 - mg.where(y > 0, z, -z)))


@_states(curvature=(0.0, 1.0), likelihood="none")
def huber(z: TensorLike, y: TensorLike, delta: float = 1.0) -> Tensor:
    """½(z − y)² while |z − y| ≤ δ, and δ(|z − y| − δ/2) beyond, so that outliers pull less (Huber, 1964)."""
    check_number("delta", delta, positive=True)
    z, y = _pair("huber", z, y)
    error, delta = z - y, float(delta)
    return _per_row(mg.where(mg.abs(error) <= delta, 0.5 * error * error, delta * (mg.abs(error) - delta / 2)))


@_states(curvature=(0.0, math.inf), strictly_convex=True, likelihood="exact")
def poisson(z: TensorLike, y: TensorLike) -> Tensor:
    """exp(z) − yz, for a count y whose mean is exp(z)."""
    z, y = _pair("poisson", z, y)
    z = require(z, y >= 0, "the targets of the poisson loss must not be negative")
    return _per_row(mg.exp(z) - y * z)


@_states(curvature=(0.0, math.inf), strictly_convex=True, likelihood="scaled")
def gamma(z: TensorLike, y: TensorLike) -> Tensor:
    """y·exp(−z) + z, for a positive amount y whose mean is exp(z), and whose spread grows with its mean."""
    z, y = _pair("gamma", z, y)
    z = require(z, y > 0, "the targets of the gamma loss must be positive")
    return _per_row(y * mg.exp(-z) + z)


def _tensor(data: TensorLike) -> Tensor:
    return data if isinstance(data, Tensor) else mg.Tensor(np.asarray(data))


def _floating(data: TensorLike) -> Tensor:
    tensor = _tensor(data)
    return tensor if tensor.dtype.kind == "f" else tensor.astype(np.float64)


def _pair(name: str, z: TensorLike, y: TensorLike) -> tuple[Tensor, Tensor]:
    z, y = _floating(z), _tensor(y)
    if z.shape != y.shape:
        raise ValueError(
            f"the {name} loss got predictions of shape {z.shape} and targets of shape {y.shape}; "
            "the shapes must be equal, so reshape one of them"
        )
    return z, y.astype(z.dtype)


def _weighted(probabilities: Tensor, logs: Tensor) -> Tensor:
    """Their product, in which 0·(−inf) is 0."""
    return probabilities * mg.where((probabilities == 0) & (logs == -np.inf), 0, logs)


def _per_row(losses: Tensor) -> Tensor:
    return losses.sum(axis=tuple(range(1, losses.ndim))) if losses.ndim > 1 else losses
