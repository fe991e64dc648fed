"""What all estimators share: nested parameters, warnings, and a fit that succeeds or changes nothing."""

import dataclasses
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from traceback import walk_stack
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

import models
import optim
from minigrad import Tensor
from minigrad.extend import publish
from models.estimators.export import exported

if TYPE_CHECKING:
    import onnx

# What an estimator keeps in private: the name in a file or a pickle, which never changes, and the attribute, which may.
MEMORY = {"seen": "_seen_", "x_units": "_x_units_", "y_units": "_y_units_", "progress": "_progress_"}

RandomState = int | np.random.RandomState | np.random.Generator | None
Method = TypeVar("Method", bound=Callable[..., Any])


class Estimator(BaseEstimator):
    """The base of the estimators.

    A subclass is a dataclass of its arguments. All that a fit learns is in attributes whose names end in an underscore.
    """

    _reads_blocks = False  # whether `fit` takes Dask arrays and memory maps without loading them
    result_: optim.Result
    n_features_in_: int
    # What `predict` returns, from float columns and in tensor ops. A classifier gives the numbers of the predicted
    # classes, and then the probabilities.
    _forward: Callable[[Tensor], Tensor | tuple[Tensor, Tensor]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__name__ in models.__all__:  # these files load late, after the package has published its other names
            publish("models", [(cls.__name__, cls)])

    def __getstate__(self) -> dict[str, Any]:
        """The parts that docs/reference/files.md states. What a subclass or scikit-learn adds is an attribute."""
        attributes = dict(vars(self))
        fields = {name: attributes.pop(name) for name in arguments(self) if name in attributes}
        memory = {name: attributes.pop(attribute) for name, attribute in MEMORY.items() if attribute in attributes}
        return {"fields": fields, "attributes": attributes, "memory": memory}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.keys() == {"fields", "attributes", "memory"}:  # the first two releases pickled the attributes as such
            state = state["fields"] | state["attributes"] | {MEMORY[name]: x for name, x in state["memory"].items()}
        self.__dict__.update(state)
        seen = state.get("_seen_", {})
        if "precision" in seen:  # the first release kept a network's default penalty times the weight of its rows
            seen["l2"] = seen.pop("precision") / seen["weight"]

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The arguments of the constructor and, with `deep`, their fields, such as `solver__lr`."""
        params = super().get_params(deep)
        return params | dict(_nested(params)) if deep else params

    def set_params(self, **params: object) -> Self:
        """Change arguments or their fields. A method or kernel is immutable, so it is replaced by a changed copy."""
        own = super().get_params(deep=False)
        return super().set_params(**_changed(own, params, self))

    def to_onnx(self, path: str | os.PathLike[str] | None = None) -> "onnx.ModelProto":
        """`predict`, and after it any `predict_proba`, as an ONNX model of the raw columns `X`. See `mg.to_onnx`."""
        check_is_fitted(self)
        return exported(self, path)  # type: ignore[arg-type]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _kept_by_fit(self) -> tuple[str, ...]:
        """The learned attributes that the next `fit` starts from."""
        return ()


def all_or_nothing(fit: Method) -> Method:
    """Decorate `fit` or `partial_fit`, so that an exception leaves the estimator as it was before the call.

    `fit` starts with nothing learned, but for a warm start. The method must assign new values to attributes, not write
    into the old ones.
    """

    @functools.wraps(fit)
    def guarded(self: Estimator, *args: object, **kwargs: object) -> Estimator:
        before = dict(vars(self))
        try:
            if fit.__name__ == "fit":
                for name in learned(self).keys() - self._kept_by_fit():
                    delattr(self, name)
            return fit(self, *args, **kwargs)
        except BaseException:
            self.__dict__ = before
            raise

    return guarded  # type: ignore[return-value]


def learned(estimator: Estimator) -> dict[str, Any]:
    """The attributes that fitting has set, private ones such as `_scale_` included."""
    return {name: value for name, value in vars(estimator).items() if name.endswith("_") and not name.endswith("__")}


def report(estimator: Estimator, result: optim.Result, advice: str = "Raise `epochs` or `tol`.") -> None:
    """Warn, as scikit-learn's estimators do, if the run fell short."""
    if not result.success:
        warn(f"{type(estimator).__name__}: {result.message} {advice}", ConvergenceWarning)


@contextmanager
def gathered_shortfalls(estimator: Estimator, message: str) -> Iterator[None]:
    """One such warning in place of those of all the runs inside."""
    with warnings.catch_warnings(record=True, action="always", category=optim.ConvergenceWarning) as caught:
        yield
    others = [entry for entry in caught if entry.category is not optim.ConvergenceWarning]
    for entry in others:
        warnings.warn_explicit(entry.message, entry.category, entry.filename, entry.lineno)
    if len(others) < len(caught):
        warn(f"{type(estimator).__name__}: {message}", ConvergenceWarning)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line."""
    is_ours = lambda entry: entry[0].f_globals.get("__name__", "").startswith((__package__, "contextlib"))
    depth = len(list(takewhile(is_ours, walk_stack(sys._getframe()))))
    warnings.warn(message, category, stacklevel=depth + 1)


def draw_seed(random_state: RandomState) -> int:
    """A seed from None, an integer, or either kind of NumPy generator."""
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    return int(check_random_state(random_state).randint(2**31 - 1))


def arguments(value: object) -> dict[str, Any]:
    """The arguments that an estimator, a method or a kernel was made with; nothing for any other value."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return {}
    names = [field.name for field in dataclasses.fields(value) if field.init and not field.name.startswith("_")]
    return {name: getattr(value, name) for name in names}


def _nested(params: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in params.items():
        fields = {f"{name}__{field}": inner for field, inner in arguments(value).items()}
        yield from fields.items()
        yield from _nested(fields)


def _changed(current: dict[str, Any], changes: dict[str, Any], owner: object) -> dict[str, Any]:
    """The new value of each argument that `changes` sets, as a whole or in one of its fields."""
    values = {}
    for name in dict.fromkeys(key.partition("__")[0] for key in changes):
        if name not in current:
            raise ValueError(f"Invalid parameter {name!r} for {owner!r}. Valid parameters are: {list(current)}.")
        value = changes.get(name, current[name])
        prefix = f"{name}__"
        inner = {key.removeprefix(prefix): new for key, new in changes.items() if key.startswith(prefix)}
        if inner and not arguments(value):
            raise ValueError(f"cannot set {prefix}{next(iter(inner))} while {name}={value!r}: give {name} an object")
        values[name] = dataclasses.replace(value, **_changed(arguments(value), inner, value)) if inner else value
    return values
