"""What the classifiers share: labels, class weights, and the way from scores to probabilities."""

from collections.abc import Mapping
from functools import partial
from typing import Self, TypeVar, cast

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

import minigrad as mg
import optim
from minigrad import Tensor
from models.checks import check_number
from models.estimators import blockwise, inputs
from models.estimators.base import all_or_nothing
from models.estimators.inputs import Data, check_no_gaps
from models.estimators.minimizer import Loss, Minimizer
from models.tables import Column, Table

Scores = TypeVar("Scores", np.ndarray, Tensor)
ClassWeight = str | Mapping[object, float] | None


class Classifier(ClassifierMixin, Minimizer):
    """A model of the classes' log-probabilities: one score for two classes, and one for each if there are more."""

    class_weight: ClassWeight
    classes_: np.ndarray

    @all_or_nothing
    def fit(self, X: Table, y: Table, sample_weight: Table | None = None) -> Self:
        """Learn afresh from the rows of X and the labels y. A row of weight 2 counts as two rows."""
        if self._reads_blocks and blockwise.is_chunked(X, y, sample_weight):
            self.classes_ = _classes(_as_labels(y))
            data = inputs.for_training(self, X, self._numbers(y), sample_weight, chunks=True)
            numbers = data.y
        else:
            data = inputs.for_training(self, X, y, sample_weight)
            self.classes_ = _distinct(data.y)
            numbers = self.classes_.searchsorted(data.y)
        data = self._by_class(data, numbers)
        present = self.classes_[self._totals(numbers, data.weights) > 0].tolist()
        if len(present) < 2:
            raise ValueError(f"a classifier needs two classes or more, but only one class has any weight: {present}")
        self._fit(data)
        return self

    @all_or_nothing
    def partial_fit(self, X: Table, y: Table, classes: Table = None, sample_weight: Table | None = None) -> Self:
        """Go on with one pass over these rows, in order. Scale the columns first. The first call lists `classes`."""
        first = not hasattr(self, "classes_")
        if isinstance(self.class_weight, str):
            raise ValueError(f"partial_fit cannot see all labels, so class_weight={self.class_weight!r} must be a dict")
        if first and (classes is None or len(np.unique(classes)) < 2):
            raise ValueError("the first call of partial_fit needs `classes`, a list of all labels (two or more)")
        data = inputs.for_training(self, X, y, sample_weight, reset=first)
        if first:
            self.classes_ = np.unique(classes)
        known = self.classes_.tolist()
        if not first and classes is not None and set(np.ravel(classes).tolist()) != set(known):
            raise ValueError(f"classes={classes!r} differs from those of the earlier fit, {known}")
        if unknown := set(data.y.tolist()).difference(known):
            raise ValueError(f"y has the labels {list(unknown)[:5]}, which are not in classes={known}")
        data = self._by_class(data, self.classes_.searchsorted(data.y))
        if data.weights is not None and not data.weights.any():
            raise ValueError("class_weight gives all of these rows the weight zero, so there is nothing to fit")
        self._partial_fit(data)
        return self

    @blockwise.by_blocks
    def decision_function(self, X: Table) -> np.ndarray:
        """The log-odds of `classes_[1]`, shape (rows,), or with more than two classes the logits, (rows, classes)."""
        return self._scores(X)

    @blockwise.by_blocks
    def predict(self, X: Table) -> np.ndarray:
        """The most probable label of each row."""
        best = _best(self._scores(X))
        return self.classes_[best]

    @blockwise.by_blocks
    def predict_proba(self, X: Table) -> np.ndarray:
        """The probability of each class, in the order of `classes_`."""
        return np.array(mg.softmax(_logits(self._scores(X))))

    @blockwise.by_blocks
    def predict_log_proba(self, X: Table) -> np.ndarray:
        """The logarithm of `predict_proba`, accurate also where that rounds to 0."""
        return np.array(mg.log_softmax(_logits(self._scores(X))))

    def score(self, X: Table, y: Table, sample_weight: Table | None = None) -> float:
        """The share of the rows, by weight, whose label is predicted."""
        if blockwise.is_chunked(X, y, sample_weight):
            guesses, numbers, weights = blockwise.aligned(self.predict_log_proba(X), self._numbers(y), sample_weight)
            return float(np.average(guesses.argmax(axis=1) == numbers, weights=weights))
        guesses = self.predict(X)
        is_plain = guesses.dtype.kind != "f" and inputs.is_plain_column(y, len(guesses), guesses.dtype.kind)
        if is_plain and sample_weight is None:  # scikit-learn's checks take as long as a small fit
            return np.count_nonzero(guesses == y) / len(y)
        return accuracy_score(y, guesses, sample_weight=sample_weight)

    def _forward(self, X: Tensor) -> tuple[Tensor, Tensor]:
        scores = self._forward_scores(X)
        return _best(scores), mg.softmax(_logits(scores))

    def _numbers(self, y: Table) -> Column:
        return blockwise.each_chunk(partial(_positions, self.classes_), _as_labels(y), np.intp)

    def _loss(self) -> Loss:
        return optim.losses.logistic if len(self.classes_) == 2 else optim.losses.cross_entropy

    def _score_shape(self) -> tuple[int, ...]:
        return () if len(self.classes_) == 2 else (len(self.classes_),)

    def _by_class(self, data: Data, numbers: Column) -> Data:
        """The data with the classes' numbers for y, and with their weights included."""
        data, weights = data._replace(y=numbers, shape=self._score_shape()), data.weights
        if self.class_weight is None:
            return data
        if isinstance(self.class_weight, Mapping):
            for label, factor in self.class_weight.items():
                check_number(f"class_weight[{label!r}]", factor)
            factors = compute_class_weight(dict(self.class_weight), classes=self.classes_, y=self.classes_)
        elif isinstance(self.class_weight, str) and self.class_weight == "balanced":
            totals = self._totals(numbers, weights)
            factors = totals[totals > 0].mean() / np.where(totals > 0, totals, np.inf)
        else:
            raise ValueError(f'class_weight must be None, "balanced" or a dict by label, not {self.class_weight!r}')
        by_row = blockwise.each_chunk(factors.take, numbers, float)
        return data._replace(weights=by_row if weights is None else by_row * weights, class_factors=factors)

    def _totals(self, numbers: Column, weights: Column | None) -> np.ndarray:
        """The weight of each class."""
        return np.asarray(np.bincount(numbers, weights, len(self.classes_)))


def _best(scores: Scores) -> Scores:
    """The number of each row's most probable class."""
    return (scores > 0).astype(np.int64) if scores.ndim == 1 else scores.argmax(axis=1)


def _logits(scores: Scores) -> Scores:
    return cast(Scores, np.stack([np.zeros_like(scores), scores], axis=1)) if scores.ndim == 1 else scores


def _distinct(y: np.ndarray) -> np.ndarray:
    """The sorted labels. Only floats and objects can be something else, such as the targets of a regression."""
    if y.dtype.kind not in "biuU" and (y.dtype.kind != "f" or (y % 1).any()):
        check_classification_targets(y)
    return np.unique(y)


def _as_labels(y: Table) -> Column:
    """y as a vector, which stays lazy if it is in Dask."""
    if not blockwise.is_chunked(y):
        check_no_gaps(y)
        return column_or_1d(y, warn=True)
    y = blockwise.as_array(y)
    if y.ndim == 0 or y.shape[1:] not in ((), (1,)):
        raise ValueError(f"y must hold one label for each row, but has shape {y.shape}")
    return y if y.ndim == 1 else y[:, 0]


def _classes(y: Table) -> np.ndarray:
    """The sorted labels. Each chunk reports its own, as objects, so that no text is cut to the length of another."""

    def distinct(chunk: np.ndarray) -> np.ndarray:
        if len(chunk):
            check_no_gaps(chunk)
            check_classification_targets(check_array(chunk, dtype=None, ensure_2d=False, input_name="y"))
        return np.unique(chunk).astype(object)

    found = np.asarray(blockwise.each_chunk(distinct, y, object))
    return np.unique(found.astype(str if y.dtype.kind == "U" else y.dtype))


def _positions(classes: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The number of each label among the classes, or -1."""
    if len(y) and isinstance(y[0], str) != isinstance(classes[0], str):
        raise ValueError(f"y has labels such as {y[0]!r}, but the classes are {classes.tolist()}")
    check_no_gaps(y)
    return np.where(np.isin(y, classes), np.searchsorted(classes, y), -1)
