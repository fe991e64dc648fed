"""What the classifiers share: labels, class weights, and the way from scores to probabilities."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

import minigrad as mg
import optim
from models.base import Estimator, check_number


class Classifier(ClassifierMixin, Estimator):
    """A model of the classes' log-probabilities: one score for two classes, and one for each if there are more."""

    class_weight: Any
    classes_: np.ndarray
    _scores: Callable[[Any], np.ndarray]

    def decision_function(self, X: Any) -> np.ndarray:
        """The log-odds of `classes_[1]`, shape (rows,), or with more than two classes the logits, (rows, classes)."""
        return self._scores(X)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each row."""
        best = self._logits(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, in the order of `classes_`."""
        return np.array(mg.softmax(self._logits(X)))

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`, accurate also where that rounds to 0."""
        return np.array(mg.log_softmax(self._logits(X)))

    def _logits(self, X: Any) -> np.ndarray:
        scores = self._scores(X)
        return np.column_stack([np.zeros_like(scores), scores]) if scores.ndim == 1 else scores

    def _loss(self) -> Callable[..., Any]:
        return optim.losses.logistic if len(self.classes_) == 2 else optim.losses.cross_entropy

    def _score_shape(self) -> tuple[int, ...]:
        return () if len(self.classes_) == 2 else (len(self.classes_),)

    def _labelled_data(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, np.ndarray, Any]:
        """For `fit`: X, the class numbers, and the weights with those of the classes included. Sets `classes_`."""
        X, y, weights = self._training_data(X, y, sample_weight)
        check_classification_targets(y)
        self.classes_, numbers = np.unique(y, return_inverse=True)
        weights = self._with_class_weights(numbers, weights)
        present = self.classes_[np.bincount(numbers, weights) > 0].tolist()
        if len(present) < 2:
            raise ValueError(f"a classifier needs two classes or more, but only one class has any weight: {present}")
        return X, numbers, weights

    def _labelled_part(self, X: Any, y: Any, sample_weight: Any, classes: Any) -> tuple[Any, np.ndarray, Any]:
        """The same for `partial_fit`, where the rows at hand need not show all classes."""
        first = not hasattr(self, "classes_")
        if isinstance(self.class_weight, str):
            raise ValueError(f"partial_fit cannot see all labels, so class_weight={self.class_weight!r} must be a dict")
        if first and (classes is None or len(np.unique(classes)) < 2):
            raise ValueError("the first call of partial_fit needs `classes`, a list of all labels (two or more)")
        X, y, weights = self._training_data(X, y, sample_weight, reset=first)
        if first:
            self.classes_ = np.unique(classes)
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes={classes!r} differs from those of the earlier fit, {self.classes_.tolist()}")
        if unknown := set(y.tolist()) - set(self.classes_.tolist()):
            raise ValueError(f"y has the labels {list(unknown)[:5]}, which are not in classes={self.classes_.tolist()}")
        numbers = np.searchsorted(self.classes_, y)
        weights = self._with_class_weights(numbers, weights)
        if weights is not None and not weights.any():
            raise ValueError("class_weight gives all of these rows the weight zero, so there is nothing to fit")
        return X, numbers, weights

    def _with_class_weights(self, numbers: np.ndarray, weights: Any) -> Any:
        if self.class_weight is None:
            return weights
        if isinstance(self.class_weight, Mapping):
            for label, factor in self.class_weight.items():
                check_number(f"class_weight[{label!r}]", factor)
            factors = compute_class_weight(dict(self.class_weight), classes=self.classes_, y=self.classes_)
        elif isinstance(self.class_weight, str) and self.class_weight == "balanced":
            totals = np.bincount(numbers, weights)
            factors = totals[totals > 0].mean() / np.where(totals > 0, totals, np.inf)
        else:
            raise ValueError(f'class_weight must be None, "balanced" or a dict by label, not {self.class_weight!r}')
        return factors[numbers] if weights is None else factors[numbers] * weights
