"""What all estimators share: nested parameters, checks of the data, and a fit that succeeds or changes nothing."""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import takewhile
from numbers import Real
from traceback import walk_stack
from typing import Any, Self, TypeVar

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import assert_all_finite, check_array, check_random_state, column_or_1d, get_tags
from sklearn.utils.validation import check_is_fitted, validate_data

import minigrad as mg
import optim
from models.estimators import blockwise

Method = TypeVar("Method", bound=Callable[..., Any])


class Estimator(BaseEstimator):
    """The base of the estimators. All that a fit learns is in attributes whose names end in an underscore."""

    _fits_chunks = False  # whether `fit` takes Dask arrays

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The arguments of the constructor and, with `deep`, their fields, such as `solver__lr`."""
        params = super().get_params(deep)
        return params | dict(_nested(params)) if deep else params

    def set_params(self, **params: Any) -> Self:
        """Change arguments or their fields. A method or kernel is immutable, so it is replaced by a changed copy."""
        own = super().get_params(deep=False)
        return super().set_params(**_changed(own, params, self))

    def _training_data(self, X: Any, y: Any, sample_weight: Any, reset: bool = True) -> tuple[Any, np.ndarray, Any]:
        """X as floats, y as floats or labels, and the weights or None. With `reset`, remember X's columns."""
        tags = get_tags(self)
        _refuse_dask(X, y, sample_weight)
        if y is not None:
            check_no_gaps(y)
        X, y = validate_data(self, _canonical(X), y, reset=reset, multi_output=True, **self._format(X))
        self._check_finite(X)
        if hasattr(y, "toarray"):
            raise TypeError("y must be dense; call y.toarray()")
        if not tags.target_tags.multi_output:
            y = column_or_1d(y, warn=True)
        if tags.estimator_type == "regressor":
            if y.dtype.kind in "OUS" and not _holds_numbers(y):
                raise ValueError("y holds text, but a regressor predicts numbers; use a classifier for labels")
            y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        return X, y, _weights(sample_weight, X.shape[0])

    def _chunked_data(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        """The same where any of them is in Dask, for a y of numbers. All three come back as Dask arrays."""
        arrays = blockwise.aligned(X, y, sample_weight)
        blockwise.check_columns(self, X if hasattr(X, "columns") else arrays[0], reset=True)
        return arrays

    def _prediction_data(self, X: Any) -> Any:
        """X as floats, if the estimator is fitted and the columns are those that it saw."""
        check_is_fitted(self)
        _refuse_dask(X)
        X = validate_data(self, _canonical(X), reset=False, **self._format(X))
        self._check_finite(X)
        return X

    def _check_finite(self, X: Any) -> None:
        try:
            assert_all_finite(X)
        except ValueError:
            with np.errstate(invalid="ignore"):
                column = int(np.isnan(np.zeros(X.shape[0], X.dtype) @ X).argmax())  # 0·inf is NaN too
            name = getattr(self, "feature_names_in_", range(X.shape[1]))[column]
            raise ValueError(
                f"column {name!r} of X contains NaN or infinity; fill them in or drop their rows"
            ) from None

    def _format(self, X: Any) -> dict[str, Any]:
        """How scikit-learn is to convert X, after the checks for which its own messages name no cause."""
        if np.ma.is_masked(X):
            raise ValueError("X has masked entries; fill them in or drop their rows")
        for name, dtype in getattr(getattr(X, "dtypes", None), "items", tuple)():
            if dtype.kind not in "biuf" and not _holds_numbers(X[name]):
                raise ValueError(
                    f"column {name!r} of X holds text or other values that are not numbers ({dtype}); "
                    "encode it, for example with sklearn.preprocessing.OneHotEncoder, or drop it"
                )
        return {"dtype": [np.float64, np.float32], "accept_sparse": "csr", "ensure_all_finite": False}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def all_or_nothing(fit: Method) -> Method:
    """Decorate `fit` or `partial_fit`, so that an exception leaves the estimator as it was before the call.

    `fit` starts with nothing learned. The method must assign new values to attributes, not write into the old ones.
    """

    @functools.wraps(fit)
    def guarded(self: Estimator, *args: Any, **kwargs: Any) -> Any:
        before = dict(vars(self))
        try:
            if fit.__name__ == "fit":
                for name in learned(self):
                    delattr(self, name)
            return fit(self, *args, **kwargs)
        except BaseException:
            self.__dict__ = before
            raise

    return guarded  # type: ignore[return-value]


def learned(estimator: Estimator) -> dict[str, Any]:
    """The attributes that fitting has set, private ones such as `_scale_` included."""
    return {name: value for name, value in vars(estimator).items() if name.endswith("_") and not name.endswith("__")}


def run(problem: Any, x0: Any, method: Any, **options: Any) -> optim.Result:
    """`optim.minimize` for an estimator: divergence raises, and the result keeps no data. See also `report`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optim.ConvergenceWarning)
        result = optim.minimize(problem, x0, method, **options)
    if result.status == "diverged":
        raise ValueError(f"the fit failed: {result.message}")
    return dataclasses.replace(result, problem=None)


def run_again(problem: Any, x0: Any, method: Any, repays: bool, **options: Any) -> optim.Result:
    """`run` for one of many short runs, which together may repay the compiler though `optim` sees only this one."""
    if repays:
        with suppress(mg.TraceError):  # a user's rule or activation may branch on values
            return run(problem, x0, method, jit=True, **options)
    return run(problem, x0, method, **options)


def report(estimator: Estimator, result: optim.Result, advice: str = "Raise `epochs` or `tol`.") -> None:
    """Warn, as scikit-learn's estimators do, if the run fell short."""
    if not result.success:
        message = f"{type(estimator).__name__}: {result.message} {advice}"
        ours = takewhile(lambda entry: entry[0].f_globals.get("__package__") == "models", walk_stack(sys._getframe()))
        warnings.warn(message, ConvergenceWarning, stacklevel=len(list(ours)) + 1)  # points at the user's line


def draw_seed(random_state: Any) -> int:
    """A seed from None, an integer, or either kind of NumPy generator."""
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    return int(check_random_state(random_state).randint(2**31 - 1))


def _canonical(X: Any) -> Any:
    """A sparse X with sorted indices and no duplicates. Many of SciPy's operations would make it so in place."""
    if not sparse.issparse(X):
        return X
    rows = X.tocsr()
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return rows


def _weights(sample_weight: Any, n: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Real):
        sample_weight = np.full(n, sample_weight)
    weights = check_array(sample_weight, dtype=np.float64, ensure_2d=False, input_name="sample_weight")
    if weights.shape != (n,):
        raise ValueError(f"sample_weight must have one number for each of the {n} rows, not shape {weights.shape}")
    if weights.min() < 0:
        raise ValueError("sample_weight must not be negative")
    if weights.max() > 1e150 or 0 < weights.max() < 1e-150:
        raise ValueError("sample_weight is too large or too small (beyond 1e±150); rescale it")
    if not weights.any():
        raise ValueError("the weights in sample_weight are all zero, so there is nothing to fit")
    return weights


def _refuse_dask(*arrays: Any) -> None:
    if blockwise.is_chunked(*arrays):
        raise TypeError(
            "this would load a Dask array whole; call .compute() on it if it fits. Dask arrays go to the fit of "
            "LinearRegression and LogisticRegression, or to optim.FiniteSum, which trains a network with LocalSGD"
        )


def check_no_gaps(y: Any) -> None:
    if _has_gaps(y):
        where = f"column {y.isna().any().idxmax()!r} of y" if hasattr(y, "columns") else "y"
        raise ValueError(f"{where} has missing values (NaN or None); drop those rows")


def _has_gaps(y: Any) -> bool:
    if np.ma.is_masked(y):
        return True
    if hasattr(y, "isna"):
        return bool(np.any(y.isna()))
    if isinstance(y, np.ndarray) and y.dtype != object:
        return False  # scikit-learn finds NaN among numbers, but among text it would become the label "nan"
    return any(
        value is None or (isinstance(value, float) and math.isnan(value)) for value in np.asarray(y, object).flat
    )


def _holds_numbers(column: Any) -> bool:
    return all(value is None or isinstance(value, (Real, np.bool_)) for value in np.asarray(column, object).flat)


def _fields(value: Any) -> dict[str, Any]:
    """The arguments that a method or a kernel was made with; nothing for any other value."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return {}
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}


def _nested(params: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in params.items():
        fields = {f"{name}__{field}": inner for field, inner in _fields(value).items()}
        yield from fields.items()
        yield from _nested(fields)


def _changed(current: dict[str, Any], changes: dict[str, Any], owner: Any) -> dict[str, Any]:
    """The new value of each argument that `changes` sets, as a whole or in one of its fields."""
    values = {}
    for name in dict.fromkeys(key.partition("__")[0] for key in changes):
        if name not in current:
            raise ValueError(f"Invalid parameter {name!r} for {owner!r}. Valid parameters are: {list(current)}.")
        value = changes.get(name, current[name])
        prefix = f"{name}__"
        inner = {key.removeprefix(prefix): new for key, new in changes.items() if key.startswith(prefix)}
        if inner and not _fields(value):
            raise ValueError(f"cannot set {prefix}{next(iter(inner))} while {name}={value!r}: give {name} an object")
        values[name] = dataclasses.replace(value, **_changed(_fields(value), inner, value)) if inner else value
    return values
